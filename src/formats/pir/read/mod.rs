//! Turns a file's top block into one of ours.
//!
//! PIR's values have numbers and never change, except under an op that works in place. Here a value is a variable
//! named `%ID`, and an op that overwrites one writes a new variable, which all ids of that value then stand for.

mod boundary;
mod carried;
mod overwriting;
mod regions;
mod roles;
mod rows;
mod special;

use indexmap::IndexMap;
use serde_json::Value as Json;

pub(super) use self::roles::infer_training;
use super::extras::{OpExtras, Packer, VarExtras};
use super::slots::array_kind;
use super::types::Type;
use super::wire::{self, ABSENT, damaged};
use super::{attr, table};
use crate::collections::{HashMap, HashSet};
use crate::formats::import::Outcome;
use crate::formats::import::graph::Graph;
use crate::formats::import::size::Size;
use crate::formats::import::value::{Contents, Value};
use crate::formats::limits::{self, excerpt};
use crate::formats::paddle::places;
use crate::ir::{Block, Dialect, Op, Slots, TensorType, Var, VarKind};

/// A block, and the variables that it fetches.
pub(super) struct File {
    pub block: Block,
    pub outputs: Vec<String>,
}

/// What a value is at this point of the program.
struct Cell {
    name: String,
    ty: Option<TensorType>,
    contents: Contents,
    /// How many regions are around the op that made it.
    depth: usize,
    /// Others know it by its name, so a write in place must keep that.
    is_pinned: bool,
}

#[derive(Clone)]
enum Held {
    Nothing,
    One(usize),
    List(Vec<Option<usize>>),
}

/// Why an op has no translation.
enum Misfit {
    /// Paddle could not run it either.
    Damaged(String),
    Unsupported(String),
}

struct Reader<'a> {
    /// Its main block is the one that is being read.
    graph: Graph,
    is_startup: bool,
    /// What the names of temporaries start with.
    prefix: &'static str,
    types: HashMap<i64, &'a Json>,
    readers: HashMap<i64, usize>,
    /// The ids that are in scope, in the order of their definitions.
    held: IndexMap<i64, Held>,
    cells: Vec<Cell>,
    depth: usize,
    /// Inputs and persistables, each with its cell once an op has declared it.
    named: IndexMap<String, (Var, Option<usize>)>,
    renames: HashMap<String, String>,
    fetches: Vec<(i64, String)>,
    /// Variables whose op goes if nothing reads them: mostly constants that have become attributes.
    dispensable: HashSet<String>,
    /// The cells in scope that share memory with others, each with the first of those.
    shared: Vec<(usize, usize)>,
    /// The cells that the current op has overwritten.
    overwritten: Vec<usize>,
    /// Results that are left for the verifier to infer.
    inferred: HashSet<String>,
    /// The positions of the open block's ops, by type and by a variable that they read or write.
    forward_ops: HashMap<(String, String), Vec<usize>>,
    packer: Packer,
}

pub(super) fn file(top: &wire::Block, is_startup: bool) -> Outcome<File> {
    let mut reader = Reader {
        graph: Graph::default(),
        is_startup,
        prefix: if is_startup { "%startup." } else { "%" },
        types: HashMap::default(),
        readers: HashMap::default(),
        held: IndexMap::new(),
        cells: Vec::new(),
        depth: 0,
        named: IndexMap::new(),
        renames: HashMap::default(),
        fetches: Vec::new(),
        dispensable: HashSet::default(),
        shared: Vec::new(),
        overwritten: Vec::new(),
        inferred: HashSet::default(),
        forward_ops: HashMap::default(),
        packer: Packer::default(),
    };
    top.visit(&mut |op| {
        op.operands().iter().for_each(|operand| *reader.readers.entry(operand.id).or_default() += 1);
        reader.types.extend(op.results().iter().map(|result| (result.id, &result.ty)));
        reader.types.extend(op.blocks().flat_map(|block| &block.args).map(|arg| (arg.id, &arg.ty)));
        boundary::name_in(op).into_iter().for_each(|name| _ = reader.graph.names.fresh(name));
    });
    reader.ops(&top.ops)?;
    Ok(reader.finish())
}

impl Reader<'_> {
    fn ops(&mut self, ops: &[wire::Op]) -> Outcome<()> {
        for (index, op) in ops.iter().enumerate() {
            let first = self.graph.program.main.ops.len();
            let done = self.op(op).and_then(|()| self.update_sharers());
            let place = places::place(|name| attr::texts(&op.attrs, name));
            for made in self.graph.program.main.ops.iter_mut().skip(first) {
                made.place = made.place.take().or_else(|| place.clone());
            }
            let done = done.map_err(|why| format!("op {index}, `{}`: {why}", excerpt(&op.name)));
            done.map_err(|why| if self.depth == 0 { damaged(why) } else { why })?;
        }
        Ok(())
    }

    fn op(&mut self, op: &wire::Op) -> Outcome<()> {
        limits::OP_FIELDS.check(op.attrs.len())?;
        self.graph.begin(&format!("{}{}", self.prefix, op.results().first().map_or(0, |result| result.id)));
        let translated = match op.name.as_str() {
            "p" => return self.parameter(op),
            "1.data" | "1.feed" => return self.data(op),
            "1.fetch" => return self.fetch(op),
            "0.combine" => return self.combine(op),
            "0.split" => return self.split(op),
            "0.set_parameter" | "0.shadow_output" => self.initialise(op),
            "1.assign_out_" => self.assign_out(op),
            "1.if" => self.branch(op),
            "1.while" => self.repeat(op),
            "1.shape64" => self.shape64(op),
            name => self.by_table(name.strip_prefix("1.").unwrap_or_default(), op),
        };
        match translated {
            Ok(()) => Ok(()),
            Err(Misfit::Damaged(why)) => Err(why),
            Err(Misfit::Unsupported(why)) => self.carry(op, why),
        }
    }

    /// A trailing underscore makes any op work in place.
    fn by_table(&mut self, name: &str, op: &wire::Op) -> Result<(), Misfit> {
        let (own, plain) = (table::rows_named(name), name.strip_suffix('_'));
        let rows = plain.filter(|_| own.is_empty()).map_or(own, table::rows_named);
        let mut outcome = Err(Misfit::Unsupported(String::new()));
        for row in rows.iter().filter(|_| op.regions.is_empty()) {
            outcome = self.translate(op, row, own.is_empty() && row.def.forward.is_none());
            if !matches!(outcome, Err(Misfit::Unsupported(_))) {
                break;
            }
        }
        outcome
    }

    fn combine(&mut self, op: &wire::Op) -> Outcome<()> {
        let cells = (0..op.operands().len()).map(|position| self.optional_cell(op, position));
        let list = Held::List(cells.collect::<Outcome<_>>()?);
        self.bind(only_result(op)?.id, list)
    }

    fn split(&mut self, op: &wire::Op) -> Outcome<()> {
        let cells = match self.operand(op, 0)? {
            Held::List(cells) if cells.len() == op.results().len() => cells,
            Held::Nothing => vec![None; op.results().len()],
            _ => return Err("its operand is no list with an element for each result".to_owned()),
        };
        for (result, cell) in op.results().iter().zip(cells) {
            self.bind(result.id, cell.map_or(Held::Nothing, Held::One))?;
        }
        Ok(())
    }

    fn operand(&self, op: &wire::Op, position: usize) -> Outcome<Held> {
        match op.operands().get(position).ok_or_else(|| format!("it lacks operand {position}"))?.id {
            ABSENT => Ok(Held::Nothing),
            id => self
                .held
                .get(&id)
                .cloned()
                .ok_or_else(|| format!("it reads %{id}, which no earlier op gives")),
        }
    }

    fn optional_cell(&self, op: &wire::Op, position: usize) -> Outcome<Option<usize>> {
        match self.operand(op, position)? {
            Held::Nothing => Ok(None),
            Held::One(cell) => Ok(Some(cell)),
            Held::List(_) => Err(format!("operand {position} is a list, where a tensor belongs")),
        }
    }

    fn cell(&self, op: &wire::Op, position: usize) -> Outcome<usize> {
        self.optional_cell(op, position)?.ok_or_else(|| format!("it lacks operand {position}"))
    }

    /// A tensor for the builder. Each unknown size stands for the batch's, so no result may depend on one.
    fn value(&self, cell: usize) -> Option<Value> {
        let Cell { name, ty, contents, .. } = &self.cells[cell];
        let ty = ty.as_ref()?;
        let shape = ty.shape.iter().map(|&size| if size < 0 { Size::BATCH } else { size.into() }).collect();
        Some(Value { name: name.clone(), dtype: ty.dtype, shape, contents: contents.clone() })
    }

    /// The same for building an op on it, which must read its variable even if its elements are known.
    fn computed(&self, cell: usize) -> Result<Value, Misfit> {
        let value = self.value(cell).ok_or_else(|| self.no_tensor(cell))?;
        Ok(Value { contents: Contents::Computed, ..value })
    }

    fn no_tensor(&self, cell: usize) -> Misfit {
        Misfit::Unsupported(format!("`{}` is no tensor of a dtype that halfpass has", self.cells[cell].name))
    }

    fn bind(&mut self, id: i64, held: Held) -> Outcome<()> {
        if id == ABSENT || self.held.insert(id, held).is_some() {
            return Err(format!("the id {id} is taken"));
        }
        Ok(())
    }

    /// A variable with this type, not yet declared.
    fn var(&mut self, name: String, kind: VarKind, tagged: &Json) -> Outcome<Var> {
        let (ty, paddle) = match Type::of(tagged)? {
            Type::Tensor(ty) => (Some(ty), None),
            _ => (None, self.packer.pack(&VarExtras { ty: Some(tagged.clone()), parameter: None })),
        };
        Ok(Var { name, kind, ty, stop_gradient: false, paddle })
    }

    fn new_cell(&mut self, var: &Var) -> usize {
        let (name, ty, is_pinned) = (var.name.clone(), var.ty.clone(), var.kind != VarKind::Temp);
        self.cells.push(Cell { name, ty, contents: Contents::Computed, depth: self.depth, is_pinned });
        self.cells.len() - 1
    }

    /// Declares a temporary in the open block.
    fn temporary(&mut self, stem: &str, tagged: &Json, stop_gradient: bool) -> Outcome<usize> {
        let name = self.graph.names.fresh(&format!("{}{stem}", self.prefix));
        let var = Var { stop_gradient, ..self.var(name, VarKind::Temp, tagged)? };
        let cell = self.new_cell(&var);
        self.graph.program.main.declare(var);
        Ok(cell)
    }

    /// Gives a result its variables. Those that it `overwrites` stand for it from now on.
    fn result(&mut self, op: &wire::Op, position: usize, overwrites: Held) -> Outcome<Held> {
        let wire::Output { id, ty } = &op.results()[position];
        // Paddle sets the flag on what comes out of any list, where the user has stopped nothing.
        let stop_gradient = flag(op, "stop_gradient", position) && array_kind(&op.name).is_none();
        let held = match (Type::of(ty)?, overwrites) {
            (_, Held::One(cell)) => Held::One(self.overwrite(cell, &id.to_string(), ty, stop_gradient)?),
            (Type::Null, _) => Held::Nothing,
            (Type::List(types), overwrites) => {
                let mut cells = Vec::new();
                for (place, ty) in types.iter().enumerate() {
                    let stem = format!("{id}.{place}");
                    cells.push(match overwrites.cells().get(place) {
                        _ if matches!(Type::of(ty)?, Type::Null) => None,
                        Some(&Some(cell)) => Some(self.overwrite(cell, &stem, ty, stop_gradient)?),
                        _ => Some(self.temporary(&stem, ty, stop_gradient)?),
                    });
                }
                Held::List(cells)
            }
            _ => Held::One(self.temporary(&id.to_string(), ty, stop_gradient)?),
        };
        self.bind(*id, held.clone()).map(|()| held)
    }

    fn fill(&self, slots: &mut Slots, slot: &str, held: &Held) {
        let name = |cell: Option<usize>| cell.map_or(crate::ir::EMPTY, |cell| &self.cells[cell].name);
        if !held.cells().is_empty() {
            slots.set(slot, held.cells().into_iter().map(name));
        }
    }

    fn push(&mut self, mut op: Op, extras: &OpExtras) {
        op.origin.dialect = Dialect::Paddle;
        op.paddle = self.packer.pack(extras);
        self.graph.program.main.ops.push(op);
    }

    fn finish(mut self) -> File {
        let mut read = std::mem::take(&mut self.graph.program.main);
        undeclare(&mut read, &|name| self.inferred.contains(name));
        rename(&mut read, &self.renames);
        let mut block = Block::default();
        self.named
            .into_values()
            .map(|(var, _)| var)
            .chain(read.vars().cloned())
            .for_each(|it| block.declare(it));
        block.ops = read.ops;
        self.fetches.sort_by_key(|(column, _)| *column);
        let outputs = Vec::from_iter(self.fetches.into_iter().map(|(_, name)| name));
        drop_unread(&mut block, &self.dispensable, &mut outputs.iter().cloned().collect());
        File { block, outputs }
    }
}

impl Held {
    fn cells(&self) -> Vec<Option<usize>> {
        match self {
            Self::Nothing => Vec::new(),
            Self::One(cell) => vec![Some(*cell)],
            Self::List(cells) => cells.clone(),
        }
    }
}

impl From<String> for Misfit {
    fn from(why: String) -> Self {
        Self::Damaged(why)
    }
}

fn only_result(op: &wire::Op) -> Outcome<&wire::Output> {
    match op.results() {
        [result] => Ok(result),
        results => Err(format!("it has {} results, not one", results.len())),
    }
}

fn flag(op: &wire::Op, name: &str, position: usize) -> bool {
    attr::find(&op.flags, name).is_some_and(|flags| flags["D"][position]["D"] == true)
}

fn undeclare(block: &mut Block, is_gone: &dyn Fn(&str) -> bool) {
    block.retain_vars(|var| !is_gone(&var.name));
    block.ops.iter_mut().flat_map(|op| &mut op.blocks).for_each(|inner| undeclare(inner, is_gone));
}

/// Gives temporaries the names of variables that are declared elsewhere.
fn rename(block: &mut Block, names: &HashMap<String, String>) {
    undeclare(block, &|name| names.contains_key(name));
    block.ops.iter_mut().for_each(|op| op.rename_all(names));
}

/// Goes from the end, and gathers what is `read` on the way.
fn drop_unread(block: &mut Block, dispensable: &HashSet<String>, read: &mut HashSet<String>) {
    let mut dropped = HashSet::default();
    for mut op in std::mem::take(&mut block.ops).into_iter().rev() {
        let is_unread = |name: &str| dispensable.contains(name) && !read.contains(name);
        if op.outputs.names().next().is_some() && op.outputs.names().all(is_unread) {
            dropped.extend(op.outputs.names().map(str::to_owned));
            continue;
        }
        if op.blocks.is_empty() {
            read.extend(op.inputs.names().chain(op.outputs.names()).map(str::to_owned));
        } else {
            op.blocks.iter_mut().rev().for_each(|inner| drop_unread(inner, dispensable, read));
            if op.control().is_some() {
                op.list_outer_variables();
            }
            read.extend(op.inputs.names().map(str::to_owned));
        }
        block.ops.push(op);
    }
    block.ops.reverse();
    block.retain_vars(|var| !dropped.contains(&var.name));
}
