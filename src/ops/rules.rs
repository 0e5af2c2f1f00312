//! The checks and the arithmetic on sizes that shape rules share. A size of -1 is unknown.

use super::{Call, Infer, OpResult};
use crate::ir::{DType, TensorType};

impl<'a> Infer<'a> {
    fn input_of(&self, slot: &str, kind: &str, fits: fn(DType) -> bool) -> OpResult<&'a TensorType> {
        let ty = self.input(slot)?;
        if !fits(ty.dtype) {
            return Err(format!("{} must be {kind}; cast it", self.describe(slot)));
        }
        Ok(ty)
    }

    pub(super) fn floating(&self, slot: &str) -> OpResult<&'a TensorType> {
        self.input_of(slot, "floating", DType::is_float)
    }

    pub(super) fn indices(&self, slot: &str) -> OpResult<&'a TensorType> {
        self.input_of(slot, "int32, int64 or uint8", |dtype| !dtype.is_float() && dtype != DType::Bool)
    }

    pub(super) fn boolean(&self, slot: &str) -> OpResult<&'a TensorType> {
        self.input_of(slot, "bool", |dtype| dtype == DType::Bool)
    }

    /// The slot is empty or holds a tensor of one element.
    pub(super) fn one_number(&self, slot: &str) -> OpResult {
        if self.optional(slot).is_some_and(|ty| ty.elements_given(1) != 1) {
            return Err(format!("{} must hold one number", self.describe(slot)));
        }
        Ok(())
    }

    pub(super) fn same_dtype(&self, first: &str, second: &str) -> OpResult {
        if self.input(first)?.dtype != self.input(second)?.dtype {
            let (first, second) = (self.describe(first), self.describe(second));
            return Err(format!("{first} and {second} must have one dtype; cast one of them"));
        }
        Ok(())
    }

    /// The slot is empty or has this type, in any floating dtype if `expected` has one.
    pub(super) fn expect(&self, slot: &str, expected: &TensorType) -> OpResult {
        let Some(given) = self.optional(slot) else { return Ok(()) };
        if !given.shape_agrees(expected) {
            return Err(format!("{} should have the shape {:?}", self.describe(slot), expected.shape));
        }
        if given.dtype != expected.dtype && !(given.dtype.is_float() && expected.dtype.is_float()) {
            return Err(format!("{} should be {}; cast it", self.describe(slot), expected.dtype));
        }
        Ok(())
    }

    /// The one type of all tensors in a list slot, whose sizes may differ along `free_axis`.
    pub(super) fn common_type(&self, slot: &str, free_axis: Option<usize>) -> OpResult<TensorType> {
        let names = self.op.inputs.get(slot);
        let types = self.inputs(slot);
        if types.len() != names.len() {
            return Err(format!("every place in the input slot `{slot}` needs a tensor"));
        }
        let mut common = self.input(slot)?.clone();
        for (name, ty) in names.iter().zip(types) {
            let sizes = common.shape.iter().zip(&ty.shape).enumerate();
            let sizes =
                sizes.map(|(axis, (&a, &b))| if Some(axis) == free_axis { Some(a) } else { merged(a, b) });
            match sizes.collect() {
                Some(shape) if ty.dtype == common.dtype && ty.shape.len() == common.shape.len() => {
                    common.shape = shape;
                }
                _ => {
                    let first = self.describe(slot);
                    return Err(format!("`{name}` ({ty}) does not match {first}; reshape or cast it"));
                }
            }
        }
        Ok(common)
    }

    /// The axis of an input that an attribute names.
    pub(super) fn axis_of(&self, slot: &str, attr: &str) -> OpResult<usize> {
        self.axis(attr, self.input(slot)?.shape.len()).map_err(|why| self.about(slot, &why))
    }

    /// Says which input a message is about.
    pub(super) fn about(&self, slot: &str, message: &str) -> String {
        format!("for {}, {message}", self.describe(slot))
    }
}

impl<'a> Call<'a> {
    /// The axis that an attribute names, out of `rank`.
    pub(super) fn axis(&self, attr: &str, rank: usize) -> OpResult<usize> {
        wrap_axis(attr, self.int(attr), rank)
    }

    /// The distinct axes that an attribute lists, out of `rank`.
    pub(super) fn axes(&self, attr: &str, rank: usize) -> OpResult<Vec<usize>> {
        let mut axes = Vec::new();
        for axis in self.ints(attr) {
            let axis = wrap_axis(attr, axis, rank)?;
            if axes.contains(&axis) {
                return Err(format!("`{attr}` names axis {axis} twice; list it once"));
            }
            axes.push(axis);
        }
        axes.retain(|&axis| axis < rank);
        Ok(axes)
    }

    /// A text attribute that must be one of `choices`.
    pub(super) fn choice(&self, attr: &str, choices: &[&str]) -> OpResult<&'a str> {
        let text = self.text(attr);
        if !choices.contains(&text) {
            return Err(format!("`{attr}` cannot be {text:?}; use one of {choices:?}"));
        }
        Ok(text)
    }

    /// A number attribute that must lie in `range`.
    pub(super) fn float_in(&self, attr: &str, range: std::ops::RangeInclusive<f64>) -> OpResult<f64> {
        let value = self.float(attr);
        if !range.contains(&value) {
            let (low, high) = range.into_inner();
            return Err(format!("`{attr}` cannot be {}; give a value from {low} to {high}", value as f32));
        }
        Ok(value)
    }

    /// The `shape` attribute of an op that makes a tensor from nothing.
    pub(super) fn fixed_shape(&self) -> OpResult<Vec<i64>> {
        let shape = self.ints("shape");
        if shape.iter().any(|&size| size < 0) {
            return Err(format!("`shape` cannot be {shape:?}; give every axis a size of 0 or more"));
        }
        product(&shape)?;
        Ok(shape)
    }
}

/// Negative axes count from the end. A 0-D tensor takes 0 and -1, and both give 0.
pub(super) fn wrap_axis(attr: &str, axis: i64, rank: usize) -> OpResult<usize> {
    let count = rank.max(1) as i64;
    if !(-count..count).contains(&axis) {
        return Err(format!("`{attr}` cannot be {axis}; give an axis from {} to {}", -count, count - 1));
    }
    Ok(axis.rem_euclid(count) as usize)
}

/// The number of elements, or -1 if that is unknown.
pub(super) fn product(shape: &[i64]) -> OpResult<i64> {
    let known = shape.iter().try_fold(1i64, |product, &size| product.checked_mul(size.max(1)));
    let known = known.ok_or_else(|| format!("the shape {shape:?} is too large; use smaller sizes"))?;
    Ok(match shape.iter().min() {
        _ if shape.contains(&0) => 0,
        Some(..0) => -1,
        _ => known,
    })
}

/// The size that two sizes both describe, if there is one.
pub(super) fn merged(a: i64, b: i64) -> Option<i64> {
    (a == b || a < 0 || b < 0).then_some(a.max(b))
}

/// The shape that two shapes broadcast to, last axes aligned.
pub(super) fn broadcast(a: &[i64], b: &[i64]) -> Option<Vec<i64>> {
    let rank = a.len().max(b.len());
    let sizes = padded(a, rank, 1).into_iter().zip(padded(b, rank, 1));
    sizes
        .map(|sizes| match sizes {
            (1, size) | (size, 1) => Some(size),
            (a, b) => merged(a, b),
        })
        .collect()
}

/// `shape` with `one` put before it until it has `rank` axes.
pub(super) fn padded<T: Copy>(shape: &[T], rank: usize, one: T) -> Vec<T> {
    [&vec![one; rank.saturating_sub(shape.len())], shape].concat()
}

/// `shape` with size 1 on `axes`.
pub(super) fn collapsed<T: Copy + From<u8>>(shape: &[T], axes: &[usize]) -> Vec<T> {
    let sizes = shape.iter().enumerate();
    sizes.map(|(axis, &size)| if axes.contains(&axis) { T::from(1) } else { size }).collect()
}

/// `shape` without `axes`.
pub(super) fn without<T: Copy>(shape: &[T], axes: &[usize]) -> Vec<T> {
    shape.iter().enumerate().filter(|(axis, _)| !axes.contains(axis)).map(|(_, &size)| size).collect()
}

/// A view's shape as shape rules write it.
pub(super) fn signed(shape: &[usize]) -> Vec<i64> {
    shape.iter().map(|&size| size as i64).collect()
}

pub(super) fn unsigned(shape: impl IntoIterator<Item = i64>) -> Vec<usize> {
    shape.into_iter().map(|size| size as usize).collect()
}

/// Whether a value broadcasts to `target` as Python assigns it: more axes may come first, if their size is 1.
pub(super) fn stretches(value: &[i64], target: &[i64]) -> bool {
    let target = padded(target, value.len(), 1);
    value.iter().rev().zip(target.iter().rev()).all(|(&own, &size)| own == 1 || merged(own, size).is_some())
}
