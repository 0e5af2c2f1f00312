//! The vector operations that the kernels are written in, and their portable form.

use std::mem::MaybeUninit;

use half::{bf16, f16};

use crate::ir::{DType, non_float};

/// The most lanes that any vector has.
pub(super) const MAX_LANES: usize = 16;

/// A vector of words. A word is one sum, or as many inputs as one lane multiplies at once.
///
/// Every method needs the CPU features of its implementation, and pointers that are valid for what it moves.
/// They need not be aligned.
pub(super) trait Simd {
    type Word: Copy;
    type Vector: Copy;
    const LANES: usize = size_of::<Self::Vector>() / size_of::<Self::Word>();
    /// Whether a word of bf16 inputs holds two of them, whose products are added together.
    const PAIRED: bool = false;

    unsafe fn splat(word: Self::Word) -> Self::Vector;

    unsafe fn add(a: Self::Vector, b: Self::Vector) -> Self::Vector;

    unsafe fn multiply_add(a: Self::Vector, b: Self::Vector, sum: Self::Vector) -> Self::Vector;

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
    unsafe fn transpose(square: &mut [Self::Vector; MAX_LANES]) {
        let words = square.as_mut_ptr().cast::<Self::Word>();
        for row in 0..Self::LANES {
            for column in 0..row {
                // SAFETY: a vector is `LANES` words, and both places are inside the square.
                unsafe { words.add(row * Self::LANES + column).swap(words.add(column * Self::LANES + row)) }
            }
        }
    }

    #[inline(always)]
    fn zero() -> Self::Vector {
        // SAFETY: vectors hold floats, for which zero bits are valid.
        unsafe { std::mem::zeroed() }
    }
}

/// Vectors whose lanes can alternate between two things. The contract is that of [`Simd`].
pub(super) trait Interleave: Simd {
    /// Repeats two adjacent words.
    unsafe fn splat_two(from: *const u8) -> Self::Vector;

    /// Puts each lane of `first` beside the same lane of `second`.
    unsafe fn interleave(first: Self::Vector, second: Self::Vector) -> [Self::Vector; 2];

    /// Undoes `interleave`.
    unsafe fn deinterleave(mixed: [Self::Vector; 2]) -> [Self::Vector; 2];
}

/// Shape rules let only floats be multiplied, and `Engine::new` picks vectors that hold them.
#[cold]
pub(super) fn wrong_engine() -> ! {
    unreachable!("a matmul engine was given a dtype that it cannot hold")
}

/// Unlike `read_unaligned`, going through this costs no call in a build with debug assertions.
#[repr(C, packed)]
struct Unaligned<T>(T);

#[inline(always)]
pub(super) unsafe fn get<T: Copy>(from: *const u8) -> T {
    // SAFETY: the caller's pointer is valid for a `T`.
    unsafe { (*from.cast::<Unaligned<T>>()).0 }
}

#[inline(always)]
pub(super) unsafe fn put<T: Copy>(to: *mut u8, value: T) {
    // SAFETY: the caller's pointer is valid for a `T`.
    unsafe { (*to.cast::<Unaligned<T>>()).0 = value }
}

/// Reads up to `bytes` of a vector of numbers, and fills it up with zeros.
#[inline(always)]
pub(super) unsafe fn get_prefix<T: Copy>(from: *const u8, bytes: usize) -> T {
    let mut value = MaybeUninit::<T>::zeroed();
    // SAFETY: at most `bytes` are read, and any bits are valid numbers.
    unsafe {
        if bytes >= size_of::<T>() {
            return get(from);
        }
        from.copy_to_nonoverlapping(value.as_mut_ptr().cast(), bytes);
        value.assume_init()
    }
}

/// Writes up to `bytes` of a vector.
#[inline(always)]
pub(super) unsafe fn put_prefix<T: Copy>(to: *mut u8, value: T, bytes: usize) {
    // SAFETY: at most `bytes` are written.
    unsafe {
        if bytes >= size_of::<T>() {
            put(to, value);
        } else {
            let copy = value;
            to.copy_from_nonoverlapping((&raw const copy).cast(), bytes);
        }
    }
}

/// Starts to bring a line into the second-level cache. The address need not be valid.
#[inline(always)]
pub(super) fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has the instruction, and it never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// Arrays of 16 bytes, which the compiler maps to whatever vectors the target always has.
pub(super) struct PortableSingle;

impl Simd for PortableSingle {
    type Word = f32;
    type Vector = [f32; 4];

    #[inline(always)]
    unsafe fn splat(word: f32) -> [f32; 4] {
        [word; 4]
    }

    #[inline(always)]
    unsafe fn add(a: [f32; 4], b: [f32; 4]) -> [f32; 4] {
        [a[0] + b[0], a[1] + b[1], a[2] + b[2], a[3] + b[3]]
    }

    #[inline(always)]
    unsafe fn multiply_add(a: [f32; 4], b: [f32; 4], sum: [f32; 4]) -> [f32; 4] {
        [sum[0] + a[0] * b[0], sum[1] + a[1] * b[1], sum[2] + a[2] * b[2], sum[3] + a[3] * b[3]]
    }

    #[inline]
    unsafe fn read(dtype: DType, from: *const u8, count: usize) -> [f32; 4] {
        // SAFETY: `count` elements are there to read.
        unsafe {
            match dtype {
                DType::Fp16 => get_prefix::<[f16; 4]>(from, 2 * count).map(f16::to_f32),
                DType::Bf16 => get_prefix::<[bf16; 4]>(from, 2 * count).map(bf16::to_f32),
                DType::Fp32 => get_prefix(from, 4 * count),
                DType::Fp64 | non_float!() => wrong_engine(),
            }
        }
    }

    #[inline]
    unsafe fn write(dtype: DType, to: *mut u8, sums: [f32; 4], count: usize) {
        // SAFETY: there is room for `count` elements.
        unsafe {
            match dtype {
                DType::Fp16 => put_prefix(to, sums.map(f16::from_f32), 2 * count),
                DType::Bf16 => put_prefix(to, sums.map(bf16::from_f32), 2 * count),
                DType::Fp32 => put_prefix(to, sums, 4 * count),
                DType::Fp64 | non_float!() => wrong_engine(),
            }
        }
    }
}

pub(super) struct PortableDouble;

impl Simd for PortableDouble {
    type Word = f64;
    type Vector = [f64; 2];

    #[inline(always)]
    unsafe fn splat(word: f64) -> [f64; 2] {
        [word; 2]
    }

    #[inline(always)]
    unsafe fn add(a: [f64; 2], b: [f64; 2]) -> [f64; 2] {
        [a[0] + b[0], a[1] + b[1]]
    }

    #[inline(always)]
    unsafe fn multiply_add(a: [f64; 2], b: [f64; 2], sum: [f64; 2]) -> [f64; 2] {
        [sum[0] + a[0] * b[0], sum[1] + a[1] * b[1]]
    }

    #[inline(always)]
    unsafe fn read(_: DType, from: *const u8, count: usize) -> [f64; 2] {
        // SAFETY: `count` elements are there to read.
        unsafe { get_prefix(from, 8 * count) }
    }

    #[inline(always)]
    unsafe fn write(_: DType, to: *mut u8, sums: [f64; 2], count: usize) {
        // SAFETY: there is room for `count` elements.
        unsafe { put_prefix(to, sums, 8 * count) }
    }
}

/// Repeats `$body` with a constant `$index` below `$count`, which is at most 16.
///
/// Arrays that are indexed this way stay in registers even where the optimiser does not unroll loops.
macro_rules! unroll {
    ($index:ident < $count:expr, $body:block) => {
        unroll!($index in [0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15] < $count, $body)
    };
    ($index:ident in [$($value:literal)*] < $count:expr, $body:block) => {
        $(if const { $value < $count } {
            const $index: usize = $value;
            $body
        })*
    };
}
pub(super) use unroll;
