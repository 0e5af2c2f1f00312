//! The table of translations, which serves reading and writing alike.
//!
//! A line of `ops.txt` is `NAMES | OPERANDS | ATTRIBUTES | RESULTS`, in PIR's order. An indented `grad` line
//! describes the gradients of the ops above it. Of several lines for one op, the first that fits is taken.
//!
//! | In | Word | Means |
//! |---|---|---|
//! | names | `add=elementwise_add` | PIR's name, then ours if that differs |
//! | operands | `X`, `X*` | our slot, and one that takes a list |
//! | | `#axis:i32`, `#min:f32/Min` | a constant that is our attribute, and the slot for one that is computed |
//! | | `_output` | an operand whose value does not matter |
//! | attributes | `perm>axis:[i32]` | PIR's name, ours if that differs, and its kind if that differs from our default's |
//! | | `seed>seed:i32=0` | the same, with the value to write if our op has none |
//! | | `sparse:bool=false` | one that we lack, with the only value that fits |
//! | | `dtype>:dtype`, `place` | the dtype of the result, and its device |
//! | | `+lower=true` | one that PIR lacks, with the only value that fits |
//! | | `^python_bounds=true` | Paddle 3's meaning at an edge, which reading sets and writing does not ask for |
//! | | `~in_dtype` | one of ours that PIR has no use for |
//! | | `*` | those of the forward op |
//! | results | `Out`, `Out*`, `ParamOut<Param` | our slot, and the operand that it overwrites |

use std::sync::LazyLock;

use super::attr::Kind;
use crate::collections::HashMap;
use crate::ir::Attr;
use crate::ops::{self, OpDef};

pub(super) struct Row {
    /// PIR's name, without its dialect.
    pub name: String,
    pub def: &'static OpDef,
    pub operands: Vec<Operand>,
    pub attrs: Vec<Field>,
    pub results: Vec<Output>,
    /// Our attributes that have no place in PIR. For a gradient, those of its forward op too.
    pub dropped: Vec<&'static str>,
}

#[derive(Clone, Copy)]
pub(super) enum Operand {
    Slot { name: &'static str, is_list: bool },
    Setting { attr: &'static str, kind: Kind, computed: Option<&'static str> },
    Ignored(&'static str),
}

#[derive(Clone)]
pub(super) enum Field {
    Mapped { theirs: &'static str, ours: &'static str, kind: Kind, absent: Option<Attr> },
    Theirs { name: &'static str, kind: Kind, value: Attr },
    Ours { name: &'static str, value: Attr, is_required: bool },
    ResultDType(&'static str),
    Place,
}

#[derive(Clone, Copy)]
pub(super) struct Output {
    pub slot: &'static str,
    pub is_list: bool,
    /// The position of the operand that it overwrites.
    pub overwrites: Option<usize>,
}

impl Operand {
    pub fn name(self) -> &'static str {
        match self {
            Self::Slot { name, .. } | Self::Setting { attr: name, .. } | Self::Ignored(name) => name,
        }
    }
}

impl Row {
    /// The operands that are slots, with their positions.
    pub fn slots(&self) -> impl Iterator<Item = (usize, &'static str)> {
        self.operands.iter().enumerate().filter_map(|(position, operand)| match operand {
            Operand::Slot { name, .. } => Some((position, *name)),
            _ => None,
        })
    }

    /// A row that overwrites what our op does not even read is only for reading.
    pub fn is_written(&self) -> bool {
        let mut overwritten = self.results.iter().filter_map(|result| result.overwrites);
        !overwritten.any(|position| matches!(self.operands[position], Operand::Ignored(_)))
    }

    /// The slots that can stand for a setting that is computed, each with whether it takes a list.
    pub fn computed_slots(&self, operand: Operand) -> impl Iterator<Item = (&'static str, bool)> {
        let stands_for = move |slot: &&ops::Slot| {
            matches!(operand, Operand::Setting { attr, computed, .. }
                if slot.sets == Some(attr) || computed == Some(slot.name.as_str()))
        };
        self.def.inputs.iter().filter(stands_for).map(|slot| (slot.name.as_str(), slot.list))
    }

    /// The attributes of ours that it accounts for.
    pub fn covered_attrs(&self) -> impl Iterator<Item = &'static str> {
        self.own_attrs().chain(self.dropped.iter().copied())
    }

    fn own_attrs(&self) -> impl Iterator<Item = &'static str> {
        let settings = self.operands.iter().filter_map(|operand| match operand {
            Operand::Setting { attr, .. } => Some(*attr),
            _ => None,
        });
        let fields = self.attrs.iter().filter_map(|field| match field {
            Field::Mapped { ours: name, .. } | Field::Ours { name, .. } => Some(*name),
            _ => None,
        });
        settings.chain(fields)
    }
}

#[derive(Default)]
struct Table {
    by_their_name: HashMap<&'static str, Vec<&'static Row>>,
    by_our_name: HashMap<&'static str, Vec<&'static Row>>,
}

static ROWS: LazyLock<Vec<Row>> = LazyLock::new(|| parse(include_str!("ops.txt")));

static TABLE: LazyLock<Table> = LazyLock::new(|| {
    let mut table = Table::default();
    for row in ROWS.iter() {
        table.by_their_name.entry(&row.name).or_default().push(row);
        table.by_our_name.entry(&row.def.name).or_default().push(row);
    }
    table
});

pub(super) fn rows_named(name: &str) -> &'static [&'static Row] {
    TABLE.by_their_name.get(name).map_or(&[], Vec::as_slice)
}

pub(super) fn rows_of_kind(kind: &str) -> &'static [&'static Row] {
    TABLE.by_our_name.get(kind).map_or(&[], Vec::as_slice)
}

/// The text is part of the crate and every test of PIR reads it, so a slip in it is a panic.
fn parse(text: &'static str) -> Vec<Row> {
    let (mut rows, mut forward): (Vec<Row>, _) = (Vec::new(), 0..0);
    for line in text.lines().filter(|line| !line.is_empty() && !line.starts_with('#')) {
        let cells = Vec::from_iter(line.split('|').map(str::trim));
        let [names, operands, attrs, results] = cells[..] else { panic!("{line}: four cells are needed") };
        if names == "grad" {
            for index in forward.clone() {
                let of = &rows[index];
                let Some(def) = ops::find(&format!("{}_grad", of.def.name)) else { continue };
                let name = format!("{}_grad", of.name.trim_end_matches('_'));
                let mut grad = row(name, def, operands, attrs.trim_start_matches('*'), results);
                let is_shared =
                    |field: &&Field| attrs.starts_with('*') || matches!(field, Field::Ours { .. });
                grad.attrs.extend(of.attrs.iter().filter(is_shared).cloned());
                let lacking = of.covered_attrs().filter(|name| grad.own_attrs().all(|own| own != *name));
                grad.dropped = lacking.collect();
                rows.push(grad);
            }
            continue;
        }
        forward.start = rows.len();
        for word in names.split_whitespace() {
            let (theirs, ours) = word.split_once('=').unwrap_or((word, word));
            rows.push(row(theirs.to_owned(), ops::find(ours).expect(word), operands, attrs, results));
        }
        forward.end = rows.len();
    }
    rows
}

fn row(
    name: String,
    def: &'static OpDef,
    operands: &'static str,
    attrs: &'static str,
    results: &'static str,
) -> Row {
    let operands = Vec::from_iter(operands.split_whitespace().map(operand));
    let result = |word: &'static str| {
        let (slot, overwritten) = split(word, '<');
        let position = |name| operands.iter().position(|operand| operand.name() == name).expect(word);
        Output {
            slot: slot.trim_end_matches('*'),
            is_list: slot.ends_with('*'),
            overwrites: overwritten.map(position),
        }
    };
    let (dropped, fields): (Vec<_>, Vec<_>) =
        attrs.split_whitespace().partition(|word| word.starts_with('~'));
    Row {
        name,
        def,
        attrs: fields.into_iter().map(|word| field(word, def)).collect(),
        results: results.split_whitespace().map(result).collect(),
        dropped: dropped.into_iter().map(|word| &word[1..]).collect(),
        operands,
    }
}

fn operand(word: &'static str) -> Operand {
    match word.strip_prefix('#') {
        Some(setting) => {
            let (typed, computed) = split(setting, '/');
            let (attr, kind) = split(typed, ':');
            Operand::Setting { attr, kind: kind.and_then(Kind::named).expect(word), computed }
        }
        None if word.starts_with('_') => Operand::Ignored(word),
        None => Operand::Slot { name: word.trim_end_matches('*'), is_list: word.ends_with('*') },
    }
}

fn field(word: &'static str, def: &OpDef) -> Field {
    let (typed, value) = split(word, '=');
    let (names, kind) = split(typed, ':');
    let (name, ours) = split(names, '>');
    let (kind, value) = (kind.map(|kind| Kind::named(kind).expect(word)), value.map(literal));
    match (ours, value) {
        _ if word == "place" => Field::Place,
        (Some(""), _) => Field::ResultDType(name),
        (None, Some(value)) if name.starts_with(['+', '^']) => {
            Field::Ours { name: &name[1..], value, is_required: name.starts_with('+') }
        }
        (None, Some(value)) => Field::Theirs { name, kind: kind.expect(word), value },
        (_, absent) => {
            let ours = ours.unwrap_or(name);
            let kind = kind.or_else(|| Kind::of(def.default_attr(ours)?));
            let kind = kind.unwrap_or_else(|| panic!("`{}` has no attribute `{ours}`", def.name));
            Field::Mapped { theirs: name, ours, kind, absent }
        }
    }
}

fn split(word: &str, mark: char) -> (&str, Option<&str>) {
    word.split_once(mark).map_or((word, None), |(before, after)| (before, Some(after)))
}

fn literal(text: &str) -> Attr {
    let number = || text.parse::<i32>().map(Attr::from).or_else(|_| text.parse::<f64>().map(Attr::from)).ok();
    let empty = || (text == "[]").then(|| Attr::Ints(Vec::new()));
    text.parse::<bool>().ok().map(Attr::from).or_else(number).or_else(empty).expect(text)
}
