//! The loop kernel: a small SSA program evaluated at every point of an index space.

use super::{BufferId, Scalar, Ty};
use crate::ir::{DType, NarrowFormat};

/// Evaluates `nodes` at every point of `shape` and writes `stores`.
///
/// A *row* is the set of points that differ only along `reduced` axes. A [`Node::Reduce`] folds a row and
/// gives each of its points the result, so later nodes and further reductions may use it: softmax is one loop.
///
/// A loop may store to the memory that it loads (in place, under the same or another buffer id) only if every point
/// loads exactly the element that it stores. Loads see the values from before the loop, so a back end finishes all
/// reductions of a row that need an element before it stores there.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct Loop {
    /// Axes from the slowest in memory to the fastest, as far as the operands agree. Empty for one point.
    pub shape: Vec<usize>,
    /// For each axis, whether reductions fold it.
    pub reduced: Vec<bool>,
    /// Each node uses only earlier ones.
    pub nodes: Vec<Node>,
    pub stores: Vec<Store>,
}

pub(crate) type NodeId = usize;

/// `offset + sum(point[axis] * strides[axis])`.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct Affine {
    pub offset: usize,
    pub strides: Vec<usize>,
}

/// One element of a buffer for each point.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct Access {
    pub buffer: BufferId,
    pub dtype: DType,
    pub at: Affine,
}

/// Writes a node, whose type is `Ty::of(to.dtype)`, rounding as [`Node::Round`] does.
///
/// Along an axis where `to` has stride 0 the value does not vary: so a row's result is stored.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct Store {
    pub to: Access,
    pub value: NodeId,
}

/// [`super::scalar`] defines what each node computes.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) enum Node {
    Const(Scalar),
    Load(Access),
    /// Loads `index * stride` elements past `from`, with the integer `index` clamped to `0..count`.
    Lookup {
        from: Access,
        index: NodeId,
        stride: usize,
        count: usize,
    },
    /// The integer itself.
    Position(Affine),
    /// An fp32 in `[0, 1)`: [`super::scalar::random`] of an integer `key` that is the same at every point.
    Random {
        key: NodeId,
        stream: u32,
        position: Affine,
    },
    Unary(Unary, NodeId),
    /// Both operands have one type.
    Binary(Binary, NodeId, NodeId),
    /// A bool, the value where it is true, and the value where it is false.
    Select(NodeId, NodeId, NodeId),
    Convert(Ty, NodeId),
    /// What storing the value as this dtype and loading it again would give.
    Round(DType, NodeId),
    /// Folds a row of numbers; never bools.
    Reduce(Reduce, NodeId),
}

/// `Neg` and `Abs` also take integers, and `Not` takes only bools; the rest take floats.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Unary {
    Neg,
    Abs,
    Not,
    Floor,
    Sqrt,
    Exp,
    Log,
    Log1p,
    Tanh,
    Erf,
    Sin,
    Cos,
    /// What the format holds of an fp32. It saturates.
    Narrow(NarrowFormat),
    /// The code of that, as an fp32.
    Encode(NarrowFormat),
    /// Takes only such a code.
    Decode(NarrowFormat),
}

/// `And` and `Or` take bools, `Eq` and `Ne` anything, `Pow` floats, and the rest any numbers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Binary {
    Add,
    Sub,
    Mul,
    Div,
    Max,
    Min,
    Pow,
    Eq,
    Ne,
    Lt,
    Le,
    And,
    Or,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Reduce {
    Sum,
    Max,
    Min,
}

impl Affine {
    /// Where it leads from the point of `shape` with this row-major position.
    pub fn locate(&self, shape: &[usize], point: usize) -> usize {
        self.offset + super::offset_of(shape, &self.strides, point)
    }
}

impl Binary {
    pub fn compares(self) -> bool {
        matches!(self, Self::Eq | Self::Ne | Self::Lt | Self::Le)
    }
}

impl Node {
    pub fn operands(&self) -> impl Iterator<Item = NodeId> + use<> {
        let ids = match *self {
            Self::Const(_) | Self::Load(_) | Self::Position(_) => [None; 3],
            Self::Lookup { index: a, .. } | Self::Random { key: a, .. } => [Some(a), None, None],
            Self::Unary(_, a) | Self::Convert(_, a) | Self::Round(_, a) | Self::Reduce(_, a) => {
                [Some(a), None, None]
            }
            Self::Binary(_, a, b) => [Some(a), Some(b), None],
            Self::Select(a, b, c) => [Some(a), Some(b), Some(c)],
        };
        ids.into_iter().flatten()
    }

    /// Replaces each operand by `new(operand)`.
    pub fn renumber(&mut self, new: impl Fn(NodeId) -> NodeId) {
        match self {
            Self::Const(_) | Self::Load(_) | Self::Position(_) => {}
            Self::Lookup { index: a, .. } | Self::Random { key: a, .. } => *a = new(*a),
            Self::Unary(_, a) | Self::Convert(_, a) | Self::Round(_, a) | Self::Reduce(_, a) => *a = new(*a),
            Self::Binary(_, a, b) => (*a, *b) = (new(*a), new(*b)),
            Self::Select(a, b, c) => (*a, *b, *c) = (new(*a), new(*b), new(*c)),
        }
    }

    /// What a load or lookup reads.
    pub fn source(&self) -> Option<&Access> {
        if let Self::Load(from) | Self::Lookup { from, .. } = self { Some(from) } else { None }
    }

    /// How the node itself depends on the point, apart from its operands.
    pub fn affine(&self) -> Option<&Affine> {
        match self {
            Self::Load(from) | Self::Lookup { from, .. } => Some(&from.at),
            Self::Position(position) | Self::Random { position, .. } => Some(position),
            _ => None,
        }
    }

    fn affine_mut(&mut self) -> Option<&mut Affine> {
        match self {
            Self::Load(from) | Self::Lookup { from, .. } => Some(&mut from.at),
            Self::Position(position) | Self::Random { position, .. } => Some(position),
            _ => None,
        }
    }

    /// The type of the result, given the types of operands.
    pub fn ty(&self, type_of: impl Fn(NodeId) -> Ty) -> Ty {
        match *self {
            Self::Const(value) => value.ty(),
            Self::Load(ref from) | Self::Lookup { ref from, .. } => Ty::of(from.dtype),
            Self::Position(_) => Ty::Int,
            Self::Random { .. } => Ty::F32,
            Self::Binary(op, ..) if op.compares() => Ty::Bool,
            Self::Convert(ty, _) => ty,
            Self::Unary(_, a) | Self::Binary(_, a, _) | Self::Select(_, a, _) => type_of(a),
            Self::Round(_, a) | Self::Reduce(_, a) => type_of(a),
        }
    }
}

impl Loop {
    /// The number of points.
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// The type of each node.
    pub fn types(&self) -> Vec<Ty> {
        let mut types: Vec<Ty> = Vec::with_capacity(self.nodes.len());
        for node in &self.nodes {
            types.push(node.ty(|operand| types[operand]));
        }
        types
    }

    /// For each node, how many reductions must finish, one after another, before it is known.
    pub fn phases(&self) -> Vec<usize> {
        let mut phases: Vec<usize> = Vec::with_capacity(self.nodes.len());
        for node in &self.nodes {
            let before = node.operands().map(|operand| phases[operand]).max().unwrap_or(0);
            phases.push(before + usize::from(matches!(node, Node::Reduce(..))));
        }
        phases
    }

    /// For each node, whether it may vary along `axis`.
    pub fn varying(&self, axis: usize) -> Vec<bool> {
        let mut varies: Vec<bool> = Vec::with_capacity(self.nodes.len());
        for node in &self.nodes {
            let folded = matches!(node, Node::Reduce(..)) && self.reduced[axis];
            let own = node.affine().is_some_and(|affine| affine.strides[axis] != 0);
            varies.push(!folded && (own || node.operands().any(|operand| varies[operand])));
        }
        varies
    }

    /// Whether it makes codes of a format below 16 bits.
    pub fn encodes(&self) -> bool {
        self.nodes.iter().any(|node| matches!(node, Node::Unary(Unary::Encode(_), _)))
    }

    pub fn decodes(&self) -> bool {
        self.nodes.iter().any(|node| matches!(node, Node::Unary(Unary::Decode(_), _)))
    }

    /// Whether it touches such a format in any way.
    pub fn is_narrow(&self) -> bool {
        self.encodes()
            || self.decodes()
            || self.nodes.iter().any(|node| matches!(node, Node::Unary(Unary::Narrow(_), _)))
    }

    /// Every load and lookup.
    pub fn loads(&self) -> impl Iterator<Item = &Access> {
        self.nodes.iter().filter_map(Node::source)
    }

    /// Every load, lookup and store.
    pub fn accesses_mut(&mut self) -> impl Iterator<Item = &mut Access> {
        let loads = self.nodes.iter_mut().filter_map(|node| match node {
            Node::Load(from) | Node::Lookup { from, .. } => Some(from),
            _ => None,
        });
        loads.chain(self.stores.iter_mut().map(|store| &mut store.to))
    }

    pub fn affines(&self) -> impl Iterator<Item = &Affine> {
        self.nodes.iter().filter_map(Node::affine).chain(self.stores.iter().map(|store| &store.to.at))
    }

    pub fn affines_mut(&mut self) -> impl Iterator<Item = &mut Affine> {
        let stores = self.stores.iter_mut().map(|store| &mut store.to.at);
        self.nodes.iter_mut().filter_map(Node::affine_mut).chain(stores)
    }

    /// Axis `i` becomes the old axis `order[i]`. Axes of size 1 may be left out.
    pub fn permute(&mut self, order: &[usize]) {
        self.shape = order.iter().map(|&axis| self.shape[axis]).collect();
        self.reduced = order.iter().map(|&axis| self.reduced[axis]).collect();
        for affine in self.affines_mut() {
            affine.strides = order.iter().map(|&axis| affine.strides[axis]).collect();
        }
    }

    /// Cuts an axis in two, of which the second has the size `inner`.
    pub fn split(&mut self, axis: usize, inner: usize) {
        self.shape.splice(axis..=axis, [self.shape[axis] / inner, inner]);
        self.reduced.insert(axis, self.reduced[axis]);
        self.affines_mut().for_each(|at| at.strides.insert(axis, at.strides[axis] * inner));
    }

    /// Removes the nodes that no store depends on.
    pub fn drop_unused_nodes(&mut self) {
        let mut used = vec![false; self.nodes.len()];
        self.stores.iter().for_each(|store| used[store.value] = true);
        for (id, node) in self.nodes.iter().enumerate().rev() {
            if used[id] {
                node.operands().for_each(|operand| used[operand] = true);
            }
        }
        let mut new_ids = Vec::with_capacity(used.len());
        for (mut node, used) in std::mem::take(&mut self.nodes).into_iter().zip(used) {
            new_ids.push(self.nodes.len());
            if used {
                node.renumber(|operand| new_ids[operand]);
                self.nodes.push(node);
            }
        }
        self.stores.iter_mut().for_each(|store| store.value = new_ids[store.value]);
    }

    /// Drops axes of size 1 and merges neighbours that every operand walks as one.
    pub fn coalesce(&mut self) {
        let mut kept: Vec<usize> = Vec::new();
        for axis in (0..self.shape.len()).rev() {
            let merges = |inner: usize| {
                self.reduced[axis] == self.reduced[inner]
                    && self.affines().all(|at| at.strides[axis] == at.strides[inner] * self.shape[inner])
            };
            match kept.last() {
                _ if self.shape[axis] == 1 => {}
                Some(&inner) if merges(inner) => self.shape[inner] *= self.shape[axis],
                _ => kept.push(axis),
            }
        }
        kept.reverse();
        self.permute(&kept);
    }
}
