//! The steps that lowerings share.

pub(super) mod switches;

use self::switches::NEGATIVE_INDICES;
use super::rules::padded;
use super::{Lower, OpResult};
use crate::ir::DType;
use crate::kernel::{Emitter, Expr, Ty, View};

/// The most tensors that one loop of a long fold reads.
const FOLD_WIDTH: usize = 16;

impl Lower<'_> {
    /// Computes an output element by element, laid out like `model`, if the op has that output.
    pub(super) fn map(&mut self, slot: &str, model: &View, value: impl Into<Expr>) -> OpResult {
        if self.wants(slot) {
            let out = self.output_like(slot, model)?;
            self.emit.map(&out, value);
        }
        Ok(())
    }

    /// Computes a row-major output element by element, if the op has that output.
    pub(super) fn fill(&mut self, slot: &str, value: impl Into<Expr>) -> OpResult {
        if self.wants(slot) {
            let out = self.output(slot)?;
            self.emit.map(&out, value);
        }
        Ok(())
    }

    /// Gives an output the elements of `view` under its own shape, if the op has that output.
    pub(super) fn set_reshaped(&mut self, slot: &str, view: &View) -> OpResult {
        if self.wants(slot) {
            let (_, shape) = self.output_type(slot)?;
            let view = self.emit.reshape(view, &shape);
            self.set(slot, view);
        }
        Ok(())
    }

    /// Makes an output that a loop over `model`'s axes writes as `shape`; `None` if the op lacks that output.
    pub(super) fn output_as(&mut self, slot: &str, shape: &[usize], model: &View) -> OpResult<Option<View>> {
        if !self.wants(slot) {
            return Ok(None);
        }
        let (dtype, declared) = self.output_type(slot)?;
        let mut view = self.emit.alloc_like(dtype, shape, model);
        if view.reshaped(&declared).is_none() {
            // Nothing is written yet, so take the layout that needs no copy.
            view = View::dense(view.buffer, dtype, shape);
        }
        self.set_reshaped(slot, &view)?;
        Ok(Some(view))
    }

    /// Sums `value`, given over `model`'s shape, into an output that broadcasts to it from `shape`.
    pub(super) fn sum_into(&mut self, slot: &str, shape: &[usize], model: &View, value: Expr) -> OpResult {
        let shape = padded(shape, model.rank(), 1);
        let axes: Vec<usize> = (0..shape.len()).filter(|&axis| shape[axis] != model.shape[axis]).collect();
        if let Some(out) = self.output_as(slot, &shape, model)? {
            self.emit.run(&model.shape, &axes, &[(&out, if axes.is_empty() { value } else { value.sum() })]);
        }
        Ok(())
    }

    /// The gradient of a broadcast from `shape`: a view of `grad` unless there is something to sum.
    pub(super) fn unbroadcast(&mut self, slot: &str, shape: &[usize], grad: &View) -> OpResult {
        if padded(shape, grad.rank(), 1) == grad.shape {
            return self.set_reshaped(slot, grad);
        }
        self.sum_into(slot, shape, grad, grad.into())
    }

    /// The one number in an optional slot, or else an attribute.
    pub(super) fn number(&self, slot: &str, attr: &str, ty: Ty) -> Expr {
        let value = self.optional(slot).map_or_else(|| self.float(attr).into(), |view| scalar(&view));
        value.to(ty)
    }

    /// Fails the step if an index in `slot` is outside `0..limit` and is not `excused`.
    pub(super) fn check_indices(&mut self, slot: &str, limit: usize, excused: Option<i64>) -> OpResult {
        let indices = self.input(slot)?;
        let excused = excused.map(|value| Expr::load(&indices).equals(value));
        let variable = self.op.inputs.first(slot).unwrap_or(slot);
        self.emit.check_range(variable, &indices, limit, excused);
        Ok(())
    }

    /// The places along an axis of `size` that some indices from `slot` name. A forward op checks their range.
    pub(super) fn places(&mut self, slot: &str, indices: &View, size: usize, excused: Option<i64>) -> Expr {
        let variable = self.op.inputs.first(slot).unwrap_or(slot);
        if self.switch(NEGATIVE_INDICES) {
            return self.wrapped(variable, indices, size);
        }
        if self.def.forward.is_none() {
            let excused = excused.map(|value| Expr::load(indices).equals(value));
            self.emit.check_range(variable, indices, size, excused);
        }
        Expr::load(indices)
    }

    /// As [`Self::places`], where a negative index counts from the end.
    pub(super) fn wrapped(&mut self, variable: &str, indices: &View, size: usize) -> Expr {
        let index = Expr::load(indices);
        let from_end = index.lt(0).and(index.ge(-(size as i64)));
        if self.def.forward.is_none() {
            self.emit.check_range(variable, indices, size, Some(from_end.clone()));
        }
        from_end.select(&index + size as i64, index)
    }
}

/// A constant in the type that data of `dtype` is computed in.
pub(super) fn number(value: f64, dtype: DType) -> Expr {
    Expr::from(value).to(Ty::of(dtype))
}

/// A tensor of one element, seen as 0-D.
pub(super) fn only_element(view: &View) -> View {
    View { shape: Vec::new(), strides: Vec::new(), ..*view }
}

/// The value of a tensor of one element.
pub(super) fn scalar(view: &View) -> Expr {
    Expr::load(&only_element(view))
}

pub(super) fn is_finite(value: &Expr) -> Expr {
    value.abs().lt(f64::INFINITY)
}

/// The operand whose layout a result of `shape` should follow: the first of the largest, broadcast to it.
pub(super) fn largest<'v>(
    shape: &[usize],
    first: &'v View,
    others: impl IntoIterator<Item = &'v View>,
) -> View {
    let larger =
        |best: &'v View, view: &'v View| if view.distinct_len() > best.distinct_len() { view } else { best };
    others.into_iter().fold(first, larger).broadcast(shape)
}

/// The stores whose outputs exist.
pub(super) fn wanted<'v>(
    stores: impl IntoIterator<Item = (&'v Option<View>, Expr)>,
) -> Vec<(&'v View, Expr)> {
    stores.into_iter().filter_map(|(view, value)| Some((view.as_ref()?, value))).collect()
}

/// Joins tensors of one shape. Long lists go through wide temporaries, so that no loop grows large.
pub(super) fn fold(emit: &mut Emitter, views: &[View], join: fn(Expr, Expr) -> Expr) -> Option<Expr> {
    if views.len() <= FOLD_WIDTH {
        return views.iter().map(Expr::load).reduce(join);
    }
    let mut partials = Vec::new();
    for chunk in views.chunks(FOLD_WIDTH) {
        let partial = emit.alloc_like(chunk[0].dtype.widened(), &chunk[0].shape, &chunk[0]);
        let value = fold(emit, chunk, join)?;
        emit.map(&partial, value);
        partials.push(partial);
    }
    fold(emit, &partials, join)
}
