//! What ONNX's type constraints allow a node, by opset.

use std::sync::LazyLock;

use crate::collections::HashMap;
use crate::formats::onnx::wire::NodeProto;
use crate::ir::DType;

/// How the type of an input or output relates to its node's precision.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Slot {
    Tied,
    /// Such as a mask, which may hold truth values instead.
    TiedIfFloat,
    AnyFloat,
    Kept,
}

/// A row of `signatures.txt`.
#[derive(Debug, Clone, Copy)]
pub(super) struct Signature {
    fp16_from: i64,
    bf16_from: i64,
    inputs: &'static str,
    outputs: &'static str,
}

/// The rows of each op, oldest first.
static TABLE: LazyLock<HashMap<&str, Vec<Signature>>> = LazyLock::new(|| {
    let mut table: HashMap<_, Vec<_>> = HashMap::default();
    for line in include_str!("signatures.txt").lines() {
        let words: Vec<&str> = line.split_whitespace().collect();
        if let [fp16, bf16, inputs, outputs, ref ops @ ..] = words[..]
            && let (Ok(fp16_from), Ok(bf16_from)) = (fp16.parse(), bf16.parse())
        {
            for &op in ops {
                table.entry(op).or_default().push(Signature { fp16_from, bf16_from, inputs, outputs });
            }
        }
    }
    table
});

impl Signature {
    /// `None` for a node that must stay exactly as it is.
    pub fn of(node: &NodeProto, opset: i64) -> Option<Self> {
        let rows = TABLE.get(node.op_type()).filter(|_| node.is_standard())?;
        rows.iter().rfind(|row| row.fp16_from <= opset).copied()
    }

    pub fn allows(self, dtype: DType, opset: i64) -> bool {
        dtype != DType::Bf16 || self.bf16_from <= opset
    }

    pub fn input(self, index: usize) -> Slot {
        slot(self.inputs, index)
    }

    pub fn tied_inputs(self, node: &NodeProto) -> impl Iterator<Item = &str> {
        tied(self.inputs, &node.input)
    }

    pub fn tied_outputs(self, node: &NodeProto) -> impl Iterator<Item = &str> {
        tied(self.outputs, &node.output)
    }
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
        _ => Slot::Kept,
    }
}

/// An empty name stands for an optional input or output that is left out.
fn tied<'a>(pattern: &'static str, names: &'a [String]) -> impl Iterator<Item = &'a str> {
    let is_tied =
        move |(index, name): &(usize, &String)| slot(pattern, *index) == Slot::Tied && !name.is_empty();
    names.iter().enumerate().filter(is_tied).map(|(_, name)| name.as_str())
}
