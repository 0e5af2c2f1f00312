//! Values, and what can be done to them without parameters.

use std::fmt;
use std::ops::{Add, Div, Mul, Sub};

use super::draft::{binary, int, ints, unary};
use super::{Builder, Draft};
use crate::ir::{DType, Op, TensorType};
use crate::ops::OpResult;

/// A tensor in a [`Builder`]'s program. Its methods append ops, and so do `+`, `-`, `*` and `/`,
/// which take another value (with broadcasting) or a number.
///
/// A layer called `NAME` makes the parameters `NAME.weight` and `NAME.bias`, in the dtype of its input.
/// Using a name again shares them.
#[derive(Clone, Copy)]
pub struct Value<'a> {
    pub(super) builder: &'a Builder,
    pub(super) index: usize,
}

impl Value<'_> {
    /// The variable's name, for the slots of an [`Op`].
    pub fn name(self) -> String {
        self.builder.state.borrow().values[self.index].clone()
    }

    /// The dtype and shape; `None` if building has failed at or before this value.
    pub fn ty(self) -> Option<TensorType> {
        self.builder.state.borrow().draft.ty(&self.name()).ok()
    }

    /// Renames a computed value, so that it is easy to fetch.
    pub fn named(self, name: &str) -> Self {
        let old = self.name();
        let renamed = self.then(&format!("named `{name}`"), |draft, x| {
            if x != name {
                draft.rename(x, name)?;
            }
            Ok(name.to_owned())
        });
        let values = &mut self.builder.state.borrow_mut().values;
        let new = values[renamed.index].clone();
        values.iter_mut().filter(|value| **value == old).for_each(|value| value.clone_from(&new));
        renamed
    }

    /// Appends any op, with this value in its slot `X`, and returns its `Out`: `x.apply(Op::new("silu"))`.
    pub fn apply(self, mut op: Op) -> Self {
        let kind = op.kind.clone();
        self.then(&kind, |draft, x| {
            op.inputs.0.insert(0, ("X".to_owned(), Vec::new()));
            if op.inputs.iter().skip(1).any(|(slot, _)| slot == "X") {
                return Err("`apply` fills the slot `X`; to fill it yourself, use `Builder::op`".to_owned());
            }
            draft.reserve_outputs(&op)?;
            draft.compute(&kind, op.input("X", x))
        })
    }

    /// Converts to `dtype`. Layers that follow a cast to half precision are in half precision.
    pub fn cast(self, dtype: DType) -> Self {
        self.then("cast", |draft, x| draft.converted(x, dtype))
    }

    /// A copy that the backward pass does not go through.
    pub fn detach(self) -> Self {
        self.then("detach", |draft, x| {
            let copy = draft.compute(&format!("{x}.detached"), unary("assign", x))?;
            if let Some(var) = draft.program.main.var_mut(&copy) {
                var.stop_gradient = true;
            }
            Ok(copy)
        })
    }

    /// `max(x, 0)`.
    pub fn relu(self) -> Self {
        self.apply(Op::new("relu"))
    }

    /// The exact GELU, with `erf`.
    pub fn gelu(self) -> Self {
        self.apply(Op::new("gelu"))
    }

    /// The hyperbolic tangent.
    pub fn tanh(self) -> Self {
        self.apply(Op::new("tanh"))
    }

    /// `1 / (1 + exp(-x))`.
    pub fn sigmoid(self) -> Self {
        self.apply(Op::new("sigmoid"))
    }

    /// Softmax over the last axis.
    pub fn softmax(self) -> Self {
        self.apply(Op::new("softmax"))
    }

    /// The mean of all elements.
    pub fn mean(self) -> Self {
        self.apply(Op::new("reduce_mean").attr("reduce_all", true))
    }

    /// The matrix product over the last two axes; the others broadcast.
    pub fn matmul(self, other: Self) -> Self {
        self.combine("matmul", "matmul_v2", other)
    }

    /// The same elements in another shape, in which 0 copies the size of that axis and -1 takes what is left.
    pub fn reshape(self, shape: &[i64]) -> Self {
        self.then("reshape", |draft, x| {
            draft.compute("reshape", unary("reshape2", x).attr("shape", ints(shape)?))
        })
    }

    /// Merges all axes but the first.
    pub fn flatten(self) -> Self {
        self.then("flatten", |draft, x| {
            let op = unary("flatten_contiguous_range", x).attr("start_axis", 1).attr("stop_axis", -1);
            draft.compute("flatten", op)
        })
    }

    /// Reorders the axes: axis `i` of the result is axis `order[i]` of this value.
    pub fn transpose(self, order: &[usize]) -> Self {
        self.then("transpose", |draft, x| {
            draft.compute("transpose", unary("transpose2", x).attr("axis", ints(order)?))
        })
    }

    /// In training, zeroes each element with this probability and scales up the others.
    pub fn dropout(self, probability: f64) -> Self {
        self.then("dropout", |draft, x| {
            let op = unary("dropout", x).attr("dropout_prob", probability as f32);
            draft.compute("dropout", op.attr("dropout_implementation", "upscale_in_train"))
        })
    }

    /// The maximum of each square window of `[batch, channels, height, width]` images.
    pub fn max_pool2d(self, size: usize, stride: usize) -> Self {
        self.pool("max", size, stride)
    }

    /// The mean of each square window of `[batch, channels, height, width]` images.
    pub fn avg_pool2d(self, size: usize, stride: usize) -> Self {
        self.pool("avg", size, stride)
    }

    fn pool(self, mode: &str, size: usize, stride: usize) -> Self {
        self.then(&format!("{mode}_pool2d"), |draft, x| {
            let op = unary("pool2d", x).attr("pooling_type", mode).attr("ksize", vec![int(size)?; 2]);
            draft.compute("pool", op.attr("strides", vec![int(stride)?; 2]))
        })
    }

    pub(super) fn then(self, what: &str, edit: impl FnOnce(&mut Draft, &str) -> OpResult<String>) -> Self {
        self.builder.step(what, [self], |draft, [x]| edit(draft, x))
    }

    fn combine(self, stem: &str, kind: &str, other: Self) -> Self {
        self.builder.step(stem, [self, other], |draft, [x, y]| draft.compute(stem, binary(kind, x, y)))
    }
}

impl fmt::Debug for Value<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.ty() {
            Some(ty) => write!(f, "{}: {ty}", self.name()),
            None => write!(f, "(failed)"),
        }
    }
}

/// An operator between two values, and between a value and a number, which becomes an attribute of `scale`.
macro_rules! operator {
    ($operator:ident, $method:ident, $kind:literal, $attr:literal, $convert:expr) => {
        impl $operator for Value<'_> {
            type Output = Self;

            fn $method(self, other: Self) -> Self {
                self.combine(stringify!($method), $kind, other)
            }
        }

        impl $operator<f64> for Value<'_> {
            type Output = Self;

            fn $method(self, number: f64) -> Self {
                self.apply(Op::new("scale").attr($attr, $convert(number) as f32))
            }
        }
    };
}

operator!(Add, add, "elementwise_add", "bias", f64::from);
operator!(Sub, sub, "elementwise_sub", "bias", std::ops::Neg::neg);
operator!(Mul, mul, "elementwise_mul", "scale", f64::from);
operator!(Div, div, "elementwise_div", "scale", f64::recip);
