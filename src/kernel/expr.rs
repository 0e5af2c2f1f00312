//! Expressions: the readable way to write a loop's nodes.

use std::collections::HashMap;
use std::rc::Rc;

use indexmap::IndexSet;

use super::{Access, Affine, Binary, BufferId, Node, NodeId, Reduce, Scalar, Ty, Unary, View};
use crate::ir::DType;

/// A value at each point of a loop. Views inside it are broadcast to the loop's shape, last axes aligned.
///
/// Operands of two types are converted to the wider one; a plain number takes its partner's type.
/// Building and flattening recurse on the depth, so long chains are written as balanced trees.
#[derive(Debug, Clone)]
pub(crate) struct Expr(Rc<Term>);

#[derive(Debug)]
struct Term {
    /// Its operand ids index `operands`, and its strides cover only the loop's last axes.
    node: Node,
    operands: Vec<Expr>,
    ty: Ty,
    /// A plain number, still free to take another type.
    literal: bool,
}

impl Expr {
    fn new(node: Node, operands: Vec<Self>) -> Self {
        let ty = node.ty(|operand| operands[operand].ty());
        Self(Rc::new(Term { node, operands, ty, literal: false }))
    }

    pub fn ty(&self) -> Ty {
        self.0.ty
    }

    pub fn constant(value: Scalar) -> Self {
        Self::new(Node::Const(value), Vec::new())
    }

    pub fn load(view: &View) -> Self {
        Self::new(Node::Load(access(view)), Vec::new())
    }

    /// `table` with its `axis` replaced by `index`, clamped. The other axes align with the loop's,
    /// and that axis of the loop may have any size.
    pub fn lookup(table: &View, axis: usize, index: impl Into<Self>) -> Self {
        let (from, index) = (access(&table.sliced(axis, 0, 1, 1)), index.into().to(Ty::Int));
        let node = Node::Lookup { from, index: 0, stride: table.strides[axis], count: table.shape[axis] };
        Self::new(node, vec![index])
    }

    /// The coordinate along `axis` of a loop with `rank` axes.
    pub fn coordinate(axis: usize, rank: usize) -> Self {
        let strides = (0..rank).map(|other| usize::from(other == axis)).collect();
        Self::new(Node::Position(Affine { offset: 0, strides }), Vec::new())
    }

    /// The row-major position within `shape`.
    pub fn position(shape: &[usize]) -> Self {
        Self::new(Node::Position(row_major(shape)), Vec::new())
    }

    /// A uniform fp32 in `[0, 1)` for each row-major position within `shape`.
    pub fn random(key: Self, stream: u32, shape: &[usize]) -> Self {
        Self::new(Node::Random { key: 0, stream, position: row_major(shape) }, vec![key])
    }

    pub fn to(&self, ty: Ty) -> Self {
        match self.0.node {
            Node::Const(value) => Self::constant(value.convert(ty)),
            _ if self.ty() == ty => self.clone(),
            _ => Self::new(Node::Convert(ty, 0), vec![self.clone()]),
        }
    }

    /// The value as a tensor of `dtype` would hold it.
    pub fn round(&self, dtype: DType) -> Self {
        let value = self.to(Ty::of(dtype));
        if dtype.rounds_on_store() { Self::new(Node::Round(dtype, 0), vec![value]) } else { value }
    }

    pub fn unary(&self, op: Unary) -> Self {
        let ty = match op {
            Unary::Not => Ty::Bool,
            Unary::Neg | Unary::Abs => self.ty().max(Ty::Int),
            Unary::Narrow(_) | Unary::Encode(_) | Unary::Decode(_) => Ty::F32,
            _ => self.ty().max(Ty::F32),
        };
        Self::new(Node::Unary(op, 0), vec![self.to(ty)])
    }

    pub fn binary(&self, op: Binary, other: impl Into<Self>) -> Self {
        let other = other.into();
        let ty = match op {
            Binary::And | Binary::Or => Ty::Bool,
            Binary::Eq | Binary::Ne => common_type(self, &other),
            Binary::Pow => common_type(self, &other).max(Ty::F32),
            _ => common_type(self, &other).max(Ty::Int),
        };
        Self::new(Node::Binary(op, 0, 1), vec![self.to(ty), other.to(ty)])
    }

    /// `yes` where this is true, else `no`.
    pub fn select(&self, yes: impl Into<Self>, no: impl Into<Self>) -> Self {
        let (yes, no) = (yes.into(), no.into());
        let ty = common_type(&yes, &no);
        Self::new(Node::Select(0, 1, 2), vec![self.to(Ty::Bool), yes.to(ty), no.to(ty)])
    }

    /// Folds the loop's reduced axes.
    pub fn reduce(&self, op: Reduce) -> Self {
        Self::new(Node::Reduce(op, 0), vec![self.to(self.ty().max(Ty::Int))])
    }

    pub fn sum(&self) -> Self {
        self.reduce(Reduce::Sum)
    }

    pub fn gt(&self, other: impl Into<Self>) -> Self {
        other.into().lt(self)
    }

    pub fn ge(&self, other: impl Into<Self>) -> Self {
        other.into().le(self)
    }
}

/// A plain float beside an integer gives fp32; otherwise a plain number never widens its partner.
fn common_type(a: &Expr, b: &Expr) -> Ty {
    let claim = |value: &Expr| if value.0.literal { value.ty().min(Ty::F32) } else { value.ty() };
    claim(a).max(claim(b))
}

pub(super) fn access(view: &View) -> Access {
    let at = Affine { offset: view.offset, strides: view.broadcast(&view.shape).strides };
    Access { buffer: view.buffer, dtype: view.dtype, at }
}

fn row_major(shape: &[usize]) -> Affine {
    access(&View::dense(BufferId(0), DType::Int64, shape)).at
}

/// Turns expressions into a list of nodes, sharing equal ones.
#[derive(Default)]
pub(super) struct Flattener {
    pub nodes: IndexSet<Node>,
    seen: HashMap<*const Term, NodeId>,
    /// Reductions have no points to fold.
    pub empty_rows: bool,
}

impl Flattener {
    /// `expr` must outlive the flattener, which remembers its address.
    pub fn add(&mut self, expr: &Expr) -> NodeId {
        if let Some(&id) = self.seen.get(&Rc::as_ptr(&expr.0)) {
            return id;
        }
        let mut node = expr.0.node.clone();
        if let (Node::Reduce(op, _), true) = (&node, self.empty_rows) {
            node = Node::Const(op.identity(expr.ty()));
        } else {
            let operands: Vec<NodeId> = expr.0.operands.iter().map(|operand| self.add(operand)).collect();
            node.renumber(|operand| operands[operand]);
        }
        let (id, _) = self.nodes.insert_full(node);
        self.seen.insert(Rc::as_ptr(&expr.0), id);
        id
    }
}

macro_rules! methods {
    (unary: $($name:ident $op:ident),*; binary: $($binary_name:ident $binary_op:ident),*) => {
        impl Expr {
            $(pub fn $name(&self) -> Self {
                self.unary(Unary::$op)
            })*
            $(pub fn $binary_name(&self, other: impl Into<Self>) -> Self {
                self.binary(Binary::$binary_op, other)
            })*
        }
    };
}

methods!(
    unary: abs Abs, not Not, floor Floor, sqrt Sqrt, exp Exp, log Log, log1p Log1p, tanh Tanh, erf Erf, sin Sin, cos Cos;
    binary: max Max, min Min, pow Pow, equals Eq, differs Ne, lt Lt, le Le, and And, or Or
);

macro_rules! operators {
    ($($trait:ident $method:ident),*) => {$(
        impl<T: Into<Expr>> std::ops::$trait<T> for Expr {
            type Output = Expr;
            fn $method(self, other: T) -> Expr {
                self.binary(Binary::$trait, other)
            }
        }
        impl<T: Into<Expr>> std::ops::$trait<T> for &Expr {
            type Output = Expr;
            fn $method(self, other: T) -> Expr {
                self.binary(Binary::$trait, other)
            }
        }
        impl std::ops::$trait<Expr> for f64 {
            type Output = Expr;
            fn $method(self, other: Expr) -> Expr {
                Expr::from(self).binary(Binary::$trait, other)
            }
        }
        impl std::ops::$trait<&Expr> for f64 {
            type Output = Expr;
            fn $method(self, other: &Expr) -> Expr {
                Expr::from(self).binary(Binary::$trait, other)
            }
        }
    )*};
}

operators!(Add add, Sub sub, Mul mul, Div div);

impl std::ops::Neg for Expr {
    type Output = Self;

    fn neg(self) -> Self {
        self.unary(Unary::Neg)
    }
}

impl From<f64> for Expr {
    fn from(value: f64) -> Self {
        Self(Rc::new(Term {
            node: Node::Const(Scalar::F64(value)),
            operands: Vec::new(),
            ty: Ty::F64,
            literal: true,
        }))
    }
}

impl From<i64> for Expr {
    fn from(value: i64) -> Self {
        Self::constant(Scalar::Int(value))
    }
}

impl From<&Expr> for Expr {
    fn from(expr: &Expr) -> Self {
        expr.clone()
    }
}

impl From<&View> for Expr {
    fn from(view: &View) -> Self {
        Self::load(view)
    }
}
