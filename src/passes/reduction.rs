//! Tells a loss that is a mean from one that is a sum.

use crate::ir::graph::{DefUse, OpId};
use crate::ir::{Block, Op};

/// How the loss combines its samples, and so how the losses of batches or ranks combine.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Reduction {
    Mean,
    /// The mean over the labels that are not ignored.
    MeanOfCounted,
    Sum,
}

impl Reduction {
    /// The block must have its temporaries declared.
    pub fn of(block: &Block, loss: Option<&str>) -> Self {
        let graph = DefUse::of(block);
        let writer = loss.and_then(|name| graph.writer(graph.last_value(name)?));
        writer.map_or(Self::Mean, |writer| reduction(block, &graph, writer.op))
    }
}

/// Follows the loss back along first operands to the op that reduces over the samples.
fn reduction(block: &Block, graph: &DefUse, mut id: OpId) -> Reduction {
    let is_one_number =
        |op: &Op| op.outputs.names().filter_map(|name| block.ty(name)).all(|ty| ty.elements_given(0) == 1);
    let mut found = Reduction::Sum;
    loop {
        let op = &block.ops[id.0];
        match op.kind.as_str() {
            "elementwise_div" => found = Reduction::MeanOfCounted,
            "assign" | "cast" | "reshape2" | "scale" | "squeeze2" | "unsqueeze2" => {}
            "reduce_sum" if is_one_number(op) => return found,
            _ => return Reduction::Mean,
        }
        let operand = graph.reads(id).into_iter().find(|read| read.slot == "X");
        match operand.and_then(|read| graph.writer(read.value)) {
            Some(writer) => id = writer.op,
            None => return Reduction::Mean,
        }
    }
}
