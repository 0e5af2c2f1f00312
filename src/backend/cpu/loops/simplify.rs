//! Rewrites that save work and change no result.

use indexmap::IndexSet;

use super::super::memory::extent;
use crate::ir::{DType, non_float};
use crate::kernel::{Affine, Binary, Loop, Node, NodeId, Scalar, Ty, Unary};

/// The same loop without needless nodes. It has reduced axes if and only if it has reductions.
pub(super) fn simplified(body: &Loop) -> Loop {
    let types = body.types();
    let folds = body.shape.iter().zip(&body.reduced).any(|(&size, &reduced)| reduced && size > 1);
    let is_small_position = |node: &Node| matches!(node, Node::Position(at) if end(body, at) < 1 << 24);
    let mut nodes = Nodes::default();
    let mut new_ids: Vec<NodeId> = Vec::with_capacity(body.nodes.len());
    for (node, &ty) in body.nodes.iter().zip(&types) {
        let mut new = node.clone();
        new.renumber(|operand| new_ids[operand]);
        new_ids.push(match new {
            Node::Convert(_, value) if node.operands().all(|operand| types[operand] == ty) => value,
            Node::Round(dtype, value) if nodes.fits(value, dtype) => value,
            Node::Binary(Binary::Pow, base, power) if nodes.list[power] == Node::Const(Scalar::F32(2.0)) => {
                nodes.add(Node::Binary(Binary::Mul, base, base))
            }
            Node::Binary(op, a, b)
                if op.compares() && [a, b].iter().any(|&at| is_small_position(&nodes.list[at])) =>
            {
                // Lanes are then half as wide. A number too large for an fp32 still rounds to beyond the positions.
                let [a, b] = [a, b].map(|operand| nodes.add(Node::Convert(Ty::F32, operand)));
                nodes.add(Node::Binary(op, a, b))
            }
            Node::Reduce(op, value) if !folds => {
                let identity = nodes.add(Node::Const(op.identity(ty)));
                nodes.add(Node::Binary(op.binary(), identity, value))
            }
            _ => nodes.add(new),
        });
    }
    let mut stores = body.stores.clone();
    for store in &mut stores {
        store.value = match nodes.list[new_ids[store.value]] {
            Node::Round(dtype, value) if dtype == store.to.dtype => value,
            _ => new_ids[store.value],
        };
    }
    let nodes = nodes.list.into_iter().collect();
    let mut body = Loop { shape: body.shape.clone(), reduced: body.reduced.clone(), nodes, stores };
    body.drop_unused_nodes();
    if !body.nodes.iter().any(|node| matches!(node, Node::Reduce(..))) {
        body.reduced.fill(false);
    }
    body
}

/// One more than the largest value of a position.
pub(super) fn end(body: &Loop, position: &Affine) -> usize {
    position.offset.saturating_add(extent(&body.shape, &position.strides))
}

#[derive(Default)]
struct Nodes {
    list: IndexSet<Node>,
    /// For each node, whether an fp16 and a bf16 are known to hold its value exactly.
    exact: Vec<[bool; 2]>,
}

impl Nodes {
    fn add(&mut self, node: Node) -> NodeId {
        let exact = [DType::Fp16, DType::Bf16].map(|half| match node {
            Node::Const(value) => value.ty() == Ty::F32 && value.round(half) == value,
            Node::Load(ref from) | Node::Lookup { ref from, .. } => from.dtype == half,
            Node::Round(dtype, _) => dtype == half,
            Node::Unary(Unary::Neg | Unary::Abs, value) => self.fits(value, half),
            Node::Binary(Binary::Max | Binary::Min, a, b) | Node::Select(_, a, b) => {
                self.fits(a, half) && self.fits(b, half)
            }
            _ => false,
        });
        let (id, new) = self.list.insert_full(node);
        self.exact.extend(new.then_some(exact));
        id
    }

    fn fits(&self, value: NodeId, dtype: DType) -> bool {
        match dtype {
            DType::Fp16 | DType::Bf16 => self.exact[value][usize::from(dtype == DType::Bf16)],
            DType::Fp32 | DType::Fp64 | non_float!() => !dtype.rounds_on_store(),
        }
    }
}
