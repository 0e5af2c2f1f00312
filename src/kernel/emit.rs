//! Collects the buffers and kernels that ops lower to.

use super::expr::{Flattener, access};
use super::{Buffer, BufferId, Expr, Kernel, Loop, QuantisedProduct, Reduce, Scalar, Store, Ty, View};
use crate::ir::{DType, Tensor};

/// Lowering writes only buffers that it has just made, each element once. The plan finds what may share memory.
#[derive(Debug, Default)]
pub(crate) struct Emitter {
    pub buffers: Vec<Buffer>,
    pub kernels: Vec<Kernel>,
    pub checks: Vec<RangeCheck>,
    /// What a forward op leaves for its gradient, under the buffer that passes between the two.
    pub traces: std::collections::HashMap<BufferId, std::rc::Rc<dyn std::any::Any>>,
    /// Whether the device has [`Kernel::Fp8Matmul`].
    pub multiplies_fp8: bool,
    /// The matmuls so far that followed a recipe.
    pub quantised: Vec<QuantisedProduct>,
}

/// A test of indices that runs on the device; the host reads its result after the step.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct RangeCheck {
    /// One int64: how many indices there are from the first bad one on, in row-major order; 0 if all are good.
    pub first_bad: BufferId,
    /// The variable that holds the indices, and its shape.
    pub variable: String,
    pub shape: Vec<usize>,
    /// Good indices are below this.
    pub limit: usize,
}

impl Emitter {
    /// A new row-major tensor.
    pub fn alloc(&mut self, dtype: DType, shape: &[usize]) -> View {
        self.buffers.push(Buffer { dtype, len: shape.iter().product(), constant: None });
        View::dense(BufferId(self.buffers.len() - 1), dtype, shape)
    }

    /// A new tensor whose axes lie in memory in the order of `model`'s, which has the same rank.
    ///
    /// This is how images stay channels-last between convolutions.
    pub fn alloc_like(&mut self, dtype: DType, shape: &[usize], model: &View) -> View {
        let order = model.memory_order();
        let stored: Vec<usize> = order.iter().map(|&axis| shape[axis]).collect();
        self.alloc(dtype, &stored).unpermuted(&order)
    }

    pub fn constant(&mut self, tensor: &Tensor) -> View {
        let view = self.alloc(tensor.dtype(), tensor.shape());
        self.buffers[view.buffer.0].constant = Some(tensor.bytes().to_vec());
        view
    }

    /// Computes every element of `out`.
    pub fn map(&mut self, out: &View, value: impl Into<Expr>) {
        self.run(&out.shape, &[], &[(out, value.into())]);
    }

    /// One loop over `shape` whose reductions fold the axes in `reduced`.
    ///
    /// A view that takes one result a row has size 1 on those axes. Values are converted to their views' dtypes.
    pub fn run(&mut self, shape: &[usize], reduced: &[usize], stores: &[(&View, Expr)]) {
        let stores = stores.iter().filter(|(view, _)| view.len() > 0);
        let stores: Vec<_> =
            stores.map(|(view, value)| (access(view), value.to(Ty::of(view.dtype)))).collect();
        let reduced: Vec<bool> = (0..shape.len()).map(|axis| reduced.contains(&axis)).collect();
        if stores.is_empty() || (0..shape.len()).any(|axis| shape[axis] == 0 && !reduced[axis]) {
            return;
        }
        let mut flattener = Flattener::default();
        flattener.empty_rows = shape.contains(&0);
        let stores =
            stores.iter().map(|(to, value)| Store { to: to.clone(), value: flattener.add(value) }).collect();
        let shape: Vec<usize> = shape.iter().map(|&size| size.max(1)).collect();
        let mut body =
            Loop { shape: shape.clone(), reduced, nodes: flattener.nodes.into_iter().collect(), stores };
        for affine in body.affines_mut() {
            affine.strides.splice(..0, vec![0; shape.len() - affine.strides.len()]);
        }
        // Walk memory in the order of the largest operand; among equals, the last store.
        let operands = body.loads().chain(body.stores.iter().map(|store| &store.to));
        let views = operands
            .map(|at| View { strides: at.at.strides.clone(), ..View::dense(at.buffer, at.dtype, &shape) });
        if let Some(largest) = views.max_by_key(View::distinct_len) {
            body.permute(&largest.memory_order());
        }
        body.coalesce();
        self.kernels.push(Kernel::Loop(body));
    }

    /// `view` itself if it is row-major, else a copy that is.
    pub fn dense(&mut self, view: &View) -> View {
        if view.is_dense() {
            return View { offset: view.offset, ..View::dense(view.buffer, view.dtype, &view.shape) };
        }
        let copy = self.alloc(view.dtype, &view.shape);
        self.map(&copy, view);
        copy
    }

    /// `view` under another shape, copied only if its strides do not allow that.
    pub fn reshape(&mut self, view: &View, shape: &[usize]) -> View {
        view.reshaped(shape).unwrap_or_else(|| {
            let dense = self.dense(view);
            View { offset: dense.offset, ..View::dense(dense.buffer, dense.dtype, shape) }
        })
    }

    /// Fails the step if an element of `indices` is outside `0..limit`, unless `excused` holds there.
    pub fn check_range(&mut self, variable: &str, indices: &View, limit: usize, excused: Option<Expr>) {
        let index = Expr::load(indices);
        let inside = index.ge(0).and(index.lt(limit as i64));
        let good = excused.map_or(inside.clone(), |excused| inside.or(excused));
        let first_bad = self.alloc(DType::Int64, &[]);
        let left = Expr::constant(Scalar::Int(indices.len() as i64)) - Expr::position(&indices.shape);
        let position = good.select(0, left).reduce(Reduce::Max);
        self.run(&indices.shape, &Vec::from_iter(0..indices.rank()), &[(&first_bad, position)]);
        let (variable, shape) = (variable.to_owned(), indices.shape.clone());
        self.checks.push(RangeCheck { first_bad: first_bad.buffer, variable, shape, limit });
    }
}
