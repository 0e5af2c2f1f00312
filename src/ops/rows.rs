//! Loops whose reductions feed later work on the same rows, as in softmax and layer norm.

use super::rules::collapsed;
use crate::ir::DType;
use crate::kernel::{Emitter, Expr, Reduce, Ty, View};

/// Rows that lie side by side in memory are one loop. Others would stride through memory once per phase,
/// so each of their reductions is a loop of its own.
pub(super) struct Rows {
    model: View,
    axes: Vec<usize>,
    contiguous: bool,
}

impl Rows {
    /// The rows of `model` that run along `axes`. Outputs should be laid out like `model`.
    pub fn new(model: &View, axes: impl IntoIterator<Item = usize>) -> Self {
        let axes: Vec<usize> = axes.into_iter().filter(|&axis| axis < model.rank()).collect();
        let order = model.memory_order().into_iter().filter(|&axis| model.shape[axis] > 1);
        let contiguous = order.skip_while(|axis| !axes.contains(axis)).all(|axis| axes.contains(&axis));
        Self { model: model.clone(), axes, contiguous }
    }

    /// The shape of one value a row.
    pub fn shape(&self) -> Vec<usize> {
        collapsed(&self.model.shape, &self.axes)
    }

    pub fn reduce(&self, emit: &mut Emitter, op: Reduce, value: &Expr) -> Expr {
        let result = value.reduce(op);
        if self.contiguous {
            return result;
        }
        let dtype = match result.ty() {
            Ty::F32 => DType::Fp32,
            Ty::F64 => DType::Fp64,
            Ty::Bool | Ty::Int => DType::Int64,
        };
        let stored = emit.alloc_like(dtype, &self.shape(), &self.model);
        emit.run(&self.model.shape, &self.axes, &[(&stored, result)]);
        Expr::load(&stored)
    }

    pub fn sum(&self, emit: &mut Emitter, value: &Expr) -> Expr {
        self.reduce(emit, Reduce::Sum, value)
    }

    pub fn mean(&self, emit: &mut Emitter, value: &Expr) -> Expr {
        let count: usize = self.axes.iter().map(|&axis| self.model.shape[axis]).product();
        self.sum(emit, value) / count as f64
    }

    /// Writes results that have one value a row, and results that have one an element.
    pub fn store(&self, emit: &mut Emitter, per_row: &[(&View, Expr)], per_element: &[(&View, Expr)]) {
        if self.contiguous {
            emit.run(&self.model.shape, &self.axes, &[per_row, per_element].concat());
        } else {
            emit.run(&self.shape(), &[], per_row);
            emit.run(&self.model.shape, &[], per_element);
        }
    }
}
