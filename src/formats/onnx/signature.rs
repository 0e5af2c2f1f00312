//! What ONNX's type constraints allow a node, by opset.

use std::sync::LazyLock;

use super::wire::NodeProto;
use crate::collections::HashMap;
use crate::ir::DType;

/// How the type of an input or output relates to its node's precision.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Slot {
    Tied,
    /// Such as a mask, which may hold truth values instead.
    TiedIfFloat,
    AnyFloat,
    Kept,
    /// An output that always has this dtype.
    Always(DType),
}

/// A row of `signatures.txt`.
#[derive(Debug, Clone, Copy)]
pub(super) struct Signature {
    from: i64,
    bf16_from: Option<i64>,
    /// Whether the rewrite may give the node another precision.
    pub may_change: bool,
    inputs: &'static str,
    outputs: &'static str,
}

/// The rows of each op, oldest first.
static TABLE: LazyLock<HashMap<&str, Vec<Signature>>> = LazyLock::new(|| {
    let mut table: HashMap<_, Vec<_>> = HashMap::default();
    for line in include_str!("signatures.txt").lines() {
        let words: Vec<&str> = line.split_whitespace().collect();
        if let [from, bf16, inputs, outputs, ref ops @ ..] = words[..]
            && let Ok(from) = from.parse()
        {
            let row =
                Signature { from, bf16_from: bf16.parse().ok(), may_change: bf16 != "keep", inputs, outputs };
            ops.iter().for_each(|&op| table.entry(op).or_default().push(row));
        }
    }
    table
});

impl Signature {
    /// `None` for a node whose types we know nothing of.
    pub fn of(node: &NodeProto, opset: i64) -> Option<Self> {
        match node.is_standard() {
            true => Self::of_kind(node.op_type(), opset),
            false => Self::of_kind(&format!("{}.{}", node.domain(), node.op_type()), opset),
        }
    }

    pub fn of_kind(kind: &str, opset: i64) -> Option<Self> {
        TABLE.get(kind)?.iter().rfind(|row| row.from <= opset).copied()
    }

    pub fn allows(self, dtype: DType, opset: i64) -> bool {
        self.may_change && (dtype != DType::Bf16 || self.bf16_from.is_some_and(|from| from <= opset))
    }

    pub fn ties_all_inputs(self) -> bool {
        self.inputs == "T*"
    }

    pub fn input(self, index: usize) -> Slot {
        slot(self.inputs, index)
    }

    pub fn output(self, index: usize) -> Slot {
        slot(self.outputs, index)
    }

    /// The values that share the node's precision, inputs first.
    pub fn tied(self, node: &NodeProto) -> impl Iterator<Item = &str> {
        tied(self.inputs, &node.input).chain(self.tied_outputs(node))
    }

    pub fn tied_outputs(self, node: &NodeProto) -> impl Iterator<Item = &str> {
        tied(self.outputs, &node.output)
    }
}

/// Whether a node takes only the shape or the type of this input.
pub(super) fn measures(node: &NodeProto, position: usize) -> bool {
    node.is_one_of("Shape Size RandomNormalLike RandomUniformLike")
        || node.is_one_of("CastLike") && position == 1
}

fn slot(pattern: &str, index: usize) -> Slot {
    let letter = match pattern.as_bytes() {
        [letters @ .., b'*'] => letters.get(index).or(letters.last()),
        letters => letters.get(index),
    };
    match letter {
        Some(b'T') => Slot::Tied,
        Some(b'F') => Slot::TiedIfFloat,
        Some(b'A') => Slot::AnyFloat,
        Some(b'B') => Slot::Always(DType::Bool),
        Some(b'I') => Slot::Always(DType::Int64),
        _ => Slot::Kept,
    }
}

/// An empty name stands for an optional input or output that is left out.
fn tied<'a>(pattern: &'static str, names: &'a [String]) -> impl Iterator<Item = &'a str> {
    let is_tied =
        move |(index, name): &(usize, &String)| slot(pattern, *index) == Slot::Tied && !name.is_empty();
    names.iter().enumerate().filter(is_tied).map(|(_, name)| name.as_str())
}

#[cfg(test)]
#[test]
fn every_node_that_may_change_has_an_outline() {
    for (kind, _) in TABLE.iter().filter(|(_, rows)| rows.iter().any(|row| row.may_change)) {
        let kind = if kind.contains('.') { (*kind).to_owned() } else { format!("onnx.{kind}") };
        assert!(crate::ops::describe(&crate::ir::Op::new(&kind)).is_some(), "{kind}");
    }
}
