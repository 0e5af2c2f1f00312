//! Builds a loop's nodes, sharing equal ones and dropping arithmetic that changes no bit.

use indexmap::IndexSet;

use crate::ir::DType;
use crate::kernel::{Binary, Loop, Node, NodeId, Scalar, Store, Ty, Unary};

#[derive(Default)]
pub(super) struct Nodes {
    nodes: IndexSet<Node>,
    types: Vec<Ty>,
    /// For each node, a narrow dtype that holds all its values exactly.
    held_by: Vec<Option<DType>>,
}

/// The loop, with its nodes built anew.
pub(super) fn simplified(body: &Loop) -> Loop {
    let mut nodes = Nodes::default();
    let stores = nodes.copy(body, |nodes, node| match node {
        // With rows of one point the loop is a map, and must not fold the rows of one that it joins.
        Node::Reduce(op, term) if !body.reduced.contains(&true) => {
            let nothing = nodes.add(Node::Const(op.identity(nodes.types[term])));
            Some(nodes.add(Node::Binary(op.binary(), nothing, term)))
        }
        _ => Some(nodes.add(node)),
    });
    nodes.into_loop(body, stores.unwrap_or_default())
}

impl Nodes {
    /// Passes each node of `body`, with its operands renumbered, to `add`; returns the stores, renumbered too.
    pub fn copy(
        &mut self,
        body: &Loop,
        mut add: impl FnMut(&mut Self, Node) -> Option<NodeId>,
    ) -> Option<Vec<Store>> {
        let mut ids = Vec::with_capacity(body.nodes.len());
        for mut node in body.nodes.iter().cloned() {
            node.renumber(|operand| ids[operand]);
            ids.push(add(self, node)?);
        }
        Some(
            body.stores.iter().map(|store| Store { to: store.to.clone(), value: ids[store.value] }).collect(),
        )
    }

    /// A loop over the points of `space`.
    pub fn into_loop(self, space: &Loop, mut stores: Vec<Store>) -> Loop {
        for store in &mut stores {
            if let Node::Round(dtype, unrounded) = self.nodes[store.value]
                && dtype == store.to.dtype
            {
                store.value = unrounded;
            }
        }
        let nodes = self.nodes.into_iter().collect();
        Loop { shape: space.shape.clone(), reduced: space.reduced.clone(), nodes, stores }
    }

    /// What a load as `dtype` would find after `store`.
    pub fn reload(&mut self, store: &Store, dtype: DType) -> Option<NodeId> {
        let stored = store.to.dtype;
        let rounded =
            if stored.rounds_on_store() { self.add(Node::Round(stored, store.value)) } else { store.value };
        let same_bits = stored == dtype || (stored.size(), dtype.size()) == (1, 1);
        same_bits.then(|| self.add(Node::Convert(Ty::of(dtype), rounded)))
    }

    pub fn add(&mut self, node: Node) -> NodeId {
        if let Some(id) = self.identity(&node) {
            return id;
        }
        let node = self.folded(&node).map(Node::Const).or_else(|| self.cheaper(&node)).unwrap_or(node);
        let (ty, held_by) = (node.ty(|operand| self.types[operand]), self.narrow_dtype(&node));
        let (id, is_new) = self.nodes.insert_full(node);
        if is_new {
            self.types.push(ty);
            self.held_by.push(held_by);
        }
        id
    }

    fn constant(&self, id: NodeId) -> Option<Scalar> {
        if let Node::Const(value) = self.nodes[id] { Some(value) } else { None }
    }

    /// Compares bits, so 0.0 is not -0.0.
    fn is(&self, id: NodeId, value: f64) -> bool {
        self.constant(id) == Some(Scalar::F64(value).convert(self.types[id]))
    }

    fn holds(&self, dtype: DType, id: NodeId) -> bool {
        self.held_by[id] == Some(dtype) || self.constant(id).is_some_and(|value| value.round(dtype) == value)
    }

    fn narrow_dtype(&self, node: &Node) -> Option<DType> {
        match *node {
            Node::Load(ref from) | Node::Lookup { ref from, .. } => {
                Some(from.dtype).filter(|&dtype| dtype.rounds_on_store())
            }
            Node::Round(dtype, _) => Some(dtype),
            Node::Convert(Ty::Int, a) if self.types[a] == Ty::Bool => Some(DType::Uint8),
            Node::Unary(Unary::Neg | Unary::Abs, a) => self.held_by[a].filter(|dtype| dtype.is_half()),
            Node::Select(_, a, b) | Node::Binary(Binary::Max | Binary::Min, a, b) => self.held_by[a]
                .or(self.held_by[b])
                .filter(|&dtype| self.holds(dtype, a) && self.holds(dtype, b)),
            _ => None,
        }
    }

    /// An earlier node that always has the same bits. `x + 0` has none, since it turns -0 into 0.
    fn identity(&self, node: &Node) -> Option<NodeId> {
        match *node {
            Node::Round(dtype, a) if self.holds(dtype, a) => Some(a),
            Node::Convert(ty, a) if self.types[a] == ty => Some(a),
            Node::Convert(ty, a) => match self.nodes[a] {
                Node::Convert(wide, first) if ty == Ty::Bool || (ty, wide) == (Ty::F32, Ty::F64) => {
                    Some(first).filter(|&first| self.types[first] == ty)
                }
                _ => None,
            },
            Node::Unary(op @ (Unary::Not | Unary::Neg), a) => match self.nodes[a] {
                Node::Unary(inner, first) if inner == op => Some(first),
                _ => None,
            },
            Node::Binary(Binary::Mul | Binary::Div, a, b) if self.is(b, 1.0) => Some(a),
            Node::Binary(Binary::Mul, a, b) if self.is(a, 1.0) => Some(b),
            Node::Binary(Binary::Sub, a, b) if self.is(b, 0.0) => Some(a),
            Node::Binary(Binary::Add, a, b) if self.is(b, -0.0) => Some(a),
            Node::Select(_, yes, no) if yes == no => Some(yes),
            Node::Select(condition, yes, no) => {
                Some(if self.constant(condition)?.is_true() { yes } else { no })
            }
            _ => None,
        }
    }

    /// Only operations that every device rounds correctly are folded.
    fn folded(&self, node: &Node) -> Option<Scalar> {
        let value = match *node {
            Node::Convert(ty, a) => self.constant(a)?.convert(ty),
            Node::Round(dtype, a) => self.constant(a)?.round(dtype),
            Node::Unary(op @ (Unary::Neg | Unary::Abs | Unary::Not | Unary::Floor), a) => {
                self.constant(a)?.unary(op)
            }
            Node::Binary(op, a, b) if op != Binary::Pow => self.constant(a)?.binary(op, self.constant(b)?),
            _ => return None,
        };
        (!value.to_f64().is_nan()).then_some(value)
    }

    fn cheaper(&mut self, node: &Node) -> Option<Node> {
        match *node {
            Node::Binary(Binary::Div, a, b) if self.types[b] >= Ty::F32 => {
                let divisor = self.constant(b)?.to_f64();
                let power_of_two = divisor.to_bits() << 12 == 0 && (1e-30..1e30).contains(&divisor.abs());
                let inverse = power_of_two.then(|| Scalar::F64(1.0 / divisor).convert(self.types[b]))?;
                Some(Node::Binary(Binary::Mul, a, self.add(Node::Const(inverse))))
            }
            Node::Convert(ty, a) => match self.nodes[a] {
                Node::Convert(_, first) if self.types[first] == Ty::Bool => Some(Node::Convert(ty, first)),
                _ => None,
            },
            _ => None,
        }
    }
}
