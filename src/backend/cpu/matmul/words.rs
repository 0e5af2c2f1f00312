//! What a lane holds while it multiplies: an fp32, an fp64, or two bf16.

use std::marker::PhantomData;

#[cfg(target_arch = "x86_64")]
use crate::backend::cpu::simd::Avx512;
use crate::backend::cpu::simd::{Bf16, Format, Fp16, Vector, WIDEST, get};
use crate::ir::{DType, non_float};

/// Vectors seen as words. A word is one sum, or as many inputs as one lane multiplies at once.
///
/// Every method needs the CPU features of its vectors, and aligned pointers that are valid for what it moves.
pub(in crate::backend::cpu) trait Words {
    type Vector: Vector;
    const BYTES: usize = 4;
    const LANES: usize = size_of::<Self::Vector>() / Self::BYTES;
    /// Whether a word of bf16 inputs holds two of them, whose products are added together.
    const PAIRED: bool = false;

    /// Repeats the word at `from`, which need not be aligned.
    #[inline(always)]
    unsafe fn splat(from: *const u8) -> Self::Vector {
        // SAFETY: the caller vouches for the word.
        Self::Vector::splat(unsafe { get(from) })
    }

    #[inline(always)]
    fn add(a: Self::Vector, b: Self::Vector) -> Self::Vector {
        a + b
    }

    fn multiply_add(a: Self::Vector, b: Self::Vector, sum: Self::Vector) -> Self::Vector;

    /// As many of `count` elements as fit in a vector, then zeros.
    unsafe fn read(dtype: DType, from: *const u8, count: usize) -> Self::Vector;

    /// Like `read`, but pairs each element with one from `partner`, or with zero.
    /// Where a word holds a single input there is nothing to pair.
    #[inline(always)]
    unsafe fn read_pairs(dtype: DType, from: *const u8, _: Option<*const u8>, count: usize) -> Self::Vector {
        // SAFETY: the contract is that of `read`.
        unsafe { Self::read(dtype, from, count) }
    }

    /// Rounds and stores up to `count` sums.
    unsafe fn write(dtype: DType, to: *mut u8, sums: Self::Vector, count: usize);

    /// Transposes the square of words in the first `LANES` vectors.
    #[inline(always)]
    fn transpose(square: &mut [Self::Vector; WIDEST]) {
        Self::Vector::transpose(square);
    }

    #[inline(always)]
    fn zero() -> Self::Vector {
        Self::Vector::bits(0)
    }
}

/// Shape rules let only floats be multiplied, and `Engine::new` picks words that hold them.
#[cold]
pub(in crate::backend::cpu) fn wrong_engine() -> ! {
    unreachable!("a matmul engine was given a dtype that it cannot hold")
}

/// Halves are widened to these.
pub(in crate::backend::cpu) struct Singles<V>(PhantomData<V>);

impl<V: Vector> Words for Singles<V> {
    type Vector = V;

    #[inline(always)]
    fn multiply_add(a: V, b: V, sum: V) -> V {
        a.mul_add(b, sum)
    }

    #[inline(always)]
    unsafe fn read(dtype: DType, from: *const u8, count: usize) -> V {
        // SAFETY: `count` elements are there to read.
        unsafe {
            match dtype {
                DType::Fp16 => Fp16::decode(V::read_up_to::<u16>(from.cast(), count)),
                DType::Bf16 => Bf16::decode(V::read_up_to::<u16>(from.cast(), count)),
                DType::Fp32 => V::read_up_to::<u32>(from.cast(), count),
                DType::Fp64 | non_float!() => wrong_engine(),
            }
        }
    }

    #[inline(always)]
    unsafe fn write(dtype: DType, to: *mut u8, sums: V, count: usize) {
        // SAFETY: there is room for `count` elements.
        unsafe {
            match dtype {
                DType::Fp16 => Fp16::encode(sums).write_up_to::<u16>(to.cast(), count),
                DType::Bf16 => Bf16::encode(sums).write_up_to::<u16>(to.cast(), count),
                DType::Fp32 => sums.write_up_to::<u32>(to.cast(), count),
                DType::Fp64 | non_float!() => wrong_engine(),
            }
        }
    }
}

pub(in crate::backend::cpu) struct Doubles<V>(PhantomData<V>);

impl<V: Vector> Words for Doubles<V> {
    type Vector = V;
    const BYTES: usize = 8;

    #[inline(always)]
    unsafe fn splat(from: *const u8) -> V {
        // SAFETY: the caller vouches for the word.
        V::splat_double(unsafe { get(from) })
    }

    #[inline(always)]
    fn add(a: V, b: V) -> V {
        a.mul_add_doubles(V::splat_double(1.0), b)
    }

    #[inline(always)]
    fn multiply_add(a: V, b: V, sum: V) -> V {
        a.mul_add_doubles(b, sum)
    }

    #[inline(always)]
    unsafe fn read(_: DType, from: *const u8, count: usize) -> V {
        // SAFETY: `count` elements are there to read.
        unsafe { V::read_up_to::<u32>(from.cast(), 2 * count) }
    }

    #[inline(always)]
    unsafe fn write(_: DType, to: *mut u8, sums: V, count: usize) {
        // SAFETY: there is room for `count` elements.
        unsafe { sums.write_up_to::<u32>(to.cast(), 2 * count) }
    }

    #[inline(always)]
    fn transpose(square: &mut [V; WIDEST]) {
        crate::backend::cpu::simd::transpose_by_swaps::<V, [u32; 2]>(square);
    }
}

/// For `vdpbf16ps`.
#[cfg(target_arch = "x86_64")]
pub(in crate::backend::cpu) struct Pairs;

#[cfg(target_arch = "x86_64")]
impl Words for Pairs {
    type Vector = Avx512;
    const PAIRED: bool = true;

    #[inline(always)]
    fn multiply_add(a: Avx512, b: Avx512, sum: Avx512) -> Avx512 {
        // SAFETY: this type is used only where AVX-512 has bf16.
        unsafe { a.dot_pairs(b, sum) }
    }

    #[inline(always)]
    unsafe fn read(dtype: DType, from: *const u8, count: usize) -> Avx512 {
        // SAFETY: `count` elements are there to read.
        unsafe {
            match dtype {
                DType::Bf16 => Avx512::read_halves(from.cast(), count),
                _ => Singles::read(dtype, from, count),
            }
        }
    }

    #[inline(always)]
    unsafe fn read_pairs(_: DType, from: *const u8, partner: Option<*const u8>, count: usize) -> Avx512 {
        // SAFETY: `count` elements are there to read, at both places.
        unsafe {
            let low = Avx512::read_up_to::<u16>(from.cast(), count);
            match partner {
                Some(partner) => low | Avx512::read_up_to::<u16>(partner.cast(), count).shl(16),
                None => low,
            }
        }
    }

    #[inline(always)]
    unsafe fn write(dtype: DType, to: *mut u8, sums: Avx512, count: usize) {
        // SAFETY: there is room for `count` elements, and AVX-512 has bf16.
        unsafe {
            match dtype {
                DType::Bf16 => sums.write_flushed_bf16(to.cast(), count),
                _ => Singles::write(dtype, to, sums, count),
            }
        }
    }
}
