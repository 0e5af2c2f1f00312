//! Short rows of any floating dtype, widened for kernels that add them up.

use std::ops::{AddAssign, Div};

use super::Isa;
use super::memory::Pointer;
use super::simd::{Bf16, Fp16, Fp32, dispatch};
use crate::error::{Error, Result};
use crate::ir::{DType, non_float};

/// What a row is computed in.
pub(super) trait Wide:
    Copy + Default + PartialOrd + AddAssign + Div<Output = Self> + From<f32>
{
    fn is_nan(self) -> bool {
        self.partial_cmp(&self).is_none()
    }
}

impl Wide for f32 {}
impl Wide for f64 {}

/// Copies `count` elements from the first pointer to the second.
type Convert = unsafe fn(*const u8, *mut u8, usize);

/// A dense tensor of floats. Its rows are read and written as f64 if it is fp64, and else as f32.
#[derive(Clone, Copy)]
pub(super) struct Rows {
    start: Pointer,
    size: usize,
    widen: Convert,
    narrow: Convert,
}

impl Rows {
    pub fn new(start: Pointer, dtype: DType, isa: Isa) -> Result<Self> {
        macro_rules! converters {
            ($format:ty) => {
                (
                    dispatch!(isa, |from: *const u8, to: *mut u8, count: usize| {
                        simd::decode::<V, $format>(from.cast(), to.cast(), count, false)
                    }),
                    dispatch!(isa, |from: *const u8, to: *mut u8, count: usize| {
                        simd::encode::<V, $format>(from.cast(), to.cast(), count)
                    }),
                )
            };
        }
        let (widen, narrow): (Convert, Convert) = match dtype {
            DType::Fp16 => converters!(Fp16),
            DType::Bf16 => converters!(Bf16),
            DType::Fp32 => converters!(Fp32),
            DType::Fp64 => (copy_doubles, copy_doubles),
            non_float!() => {
                return Err(Error::program(format!("rows of {dtype} cannot be added up; cast them to fp32")));
            }
        };
        Ok(Self { start, size: dtype.size(), widen, narrow })
    }

    pub fn is_double(&self) -> bool {
        self.size == 8
    }

    /// The elements from `first` on must lie in the tensor, and `W` must suit it.
    #[inline]
    pub unsafe fn read<W: Wide>(&self, first: usize, row: &mut [W]) {
        // SAFETY: the caller's conditions.
        unsafe { (self.widen)(self.start.at(first * self.size), row.as_mut_ptr().cast(), row.len()) }
    }

    /// The conditions of `read`; also, nobody else may be using the elements.
    #[inline]
    pub unsafe fn write<W: Wide>(&self, first: usize, row: &[W]) {
        // SAFETY: the caller's conditions.
        unsafe { (self.narrow)(row.as_ptr().cast(), self.start.at(first * self.size), row.len()) }
    }

    /// The conditions are those of `write`.
    #[inline]
    pub unsafe fn clear(&self, first: usize, count: usize) {
        // SAFETY: the caller's conditions.
        unsafe { self.start.at::<u8>(first * self.size).write_bytes(0, count * self.size) }
    }
}

unsafe fn copy_doubles(from: *const u8, to: *mut u8, count: usize) {
    // SAFETY: the caller vouches for `count` elements on each side.
    unsafe { to.copy_from_nonoverlapping(from, count * size_of::<f64>()) }
}

#[inline]
pub(super) fn add<W: Wide>(sums: &mut [W], terms: &[W]) {
    sums.iter_mut().zip(terms).for_each(|(sum, &term)| *sum += term);
}
