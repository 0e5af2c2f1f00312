//! Common expressions of fp32 that run as one instruction. Each of their nodes is still rounded.

use super::super::Isa;
use super::super::simd::{Vector, unroll};
use super::arithmetic::{inputs, vectors};
use super::instruction::{Frame, Instruction, Primitive, primitive};
use crate::kernel::{Binary, Node, NodeId, Unary};

/// A formula, found among a loop's nodes.
#[derive(Clone)]
pub(super) struct Formula {
    pub run: Primitive,
    pub operands: Vec<NodeId>,
    /// The nodes that it computes on the way.
    pub inner: Vec<NodeId>,
}

/// In prefix notation, where `r` is a square root and `.` an operand.
pub(super) fn patterns(isa: Isa) -> [(&'static str, Primitive); 5] {
    [
        // Adam: the step, the second moment and the first.
        ("-.*./.+r..", vectors!(isa, unrolled: false, |a, b, c, d, e| a - b * (c / (d.sqrt() + e)))),
        ("+*..**...", vectors!(isa, |a, b, c, d, e| a * b + c * d * e)),
        ("+*..*..", vectors!(isa, |a, b, c, d| a * b + c * d)),
        // A norm, and its gradient.
        ("+*-....", vectors!(isa, |a, b, c, d| (a - b) * c + d)),
        ("*--..*...", vectors!(isa, |a, b, c, d, e| (a - b - c * d) * e)),
    ]
}

/// The first formula that computes `root`, by way of nodes that `may_absorb` allows.
pub(super) fn find(
    isa: Isa,
    nodes: &[Node],
    root: NodeId,
    may_absorb: impl Fn(NodeId) -> bool,
) -> Option<Formula> {
    patterns(isa).into_iter().find_map(|(pattern, run)| {
        let mut formula = Formula { run, operands: Vec::new(), inner: Vec::new() };
        let mut pending = vec![root];
        for symbol in pattern.chars() {
            let id = pending.pop()?;
            match (symbol, &nodes[id]) {
                ('.', _) => {
                    formula.operands.push(id);
                    continue;
                }
                ('r', &Node::Unary(Unary::Sqrt, a)) => pending.push(a),
                ('+', &Node::Binary(Binary::Add, a, b))
                | ('-', &Node::Binary(Binary::Sub, a, b))
                | ('*', &Node::Binary(Binary::Mul, a, b))
                | ('/', &Node::Binary(Binary::Div, a, b)) => pending.extend([b, a]),
                _ => return None,
            }
            formula.inner.extend((id != root).then_some(id));
        }
        formula.inner.iter().all(|&id| may_absorb(id)).then_some(formula)
    })
}
