//! Attributes that no Paddle has. Each gives an op the meaning that it has in Paddle 3, PyTorch or ONNX.

use crate::ir::Attr;
use crate::ops::Call;

/// Elements that tie for an extreme share its gradient equally.
pub(in crate::ops) const SPLIT_TIES: &str = "split_ties";
/// An element that lies on a bound passes.
pub(in crate::ops) const INCLUSIVE: &str = "inclusive";
/// A power has no gradient where a base or an exponent of 0 would make that infinite or NaN.
pub(in crate::ops) const FINITE_AT_ZERO: &str = "finite_at_zero";
/// At 0, a leaky rectifier has the slope of its negative side.
pub(in crate::ops) const LEAKS_AT_ZERO: &str = "leaks_at_zero";
/// A negative index counts from the end of its axis.
pub(in crate::ops) const NEGATIVE_INDICES: &str = "negative_indices";

impl Call<'_> {
    /// Whether an attribute that the definition only tolerates is true.
    pub(in crate::ops) fn switch(&self, name: &str) -> bool {
        self.op.attrs.get(name).and_then(Attr::as_bool) == Some(true)
    }

    /// The number in an attribute that the definition only tolerates.
    pub(in crate::ops) fn extra(&self, name: &str) -> Option<f64> {
        self.op.attrs.get(name).and_then(Attr::as_float)
    }
}
