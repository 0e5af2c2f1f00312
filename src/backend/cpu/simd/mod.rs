//! Vectors of 32-bit lanes, so that one piece of code serves every instruction set.

pub(super) mod math;
mod memory;
pub(super) mod narrow;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Sub};

pub(super) use memory::{Ahead, get, prefetch, put};
#[cfg(target_arch = "aarch64")]
pub(super) use neon::Neon;
pub(super) use portable::Portable;
#[cfg(target_arch = "x86_64")]
pub(super) use x86::{Avx2, Avx512};

/// The most lanes that any vector has.
pub(super) const WIDEST: usize = 16;
pub(super) const SIGN: u32 = 1 << 31;

/// A lane is an fp32, an integer or a mask, which is all ones for true. The arithmetic operators are fp32.
///
/// Use a vector type only under [`dispatch`] or in an engine, which is what proves that the processor has its instructions.
pub(super) trait Vector:
    Copy
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
    + BitAnd<Output = Self>
    + BitOr<Output = Self>
    + BitXor<Output = Self>
{
    const LANES: usize;

    fn bits(bits: u32) -> Self;
    /// 0, 1, 2 and so on, as integers.
    fn iota() -> Self;

    /// Reads `LANES` words and extends them with zeros.
    unsafe fn read<W: Word>(from: *const W) -> Self;
    /// Writes `LANES` words; each lane must fit one.
    unsafe fn write<W: Word>(self, to: *mut W);

    fn sqrt(self) -> Self;
    fn floor(self) -> Self;
    /// `self * by + plus`, rounded once where the processor can.
    fn mul_add(self, by: Self, plus: Self) -> Self;
    /// `self` if it is greater, else `other`, even if one is NaN.
    fn greater(self, other: Self) -> Self;
    /// `self` if it is less, else `other`, even if one is NaN.
    fn lesser(self, other: Self) -> Self;

    fn lt(self, other: Self) -> Self;
    fn le(self, other: Self) -> Self;
    fn eq(self, other: Self) -> Self;
    fn ne(self, other: Self) -> Self;
    fn select(self, yes: Self, no: Self) -> Self;

    fn int_add(self, other: Self) -> Self;
    fn int_sub(self, other: Self) -> Self;
    fn int_mul(self, other: Self) -> Self;
    /// Compares as signed integers.
    fn int_lt(self, other: Self) -> Self;
    fn int_to_float(self) -> Self;
    fn shl(self, by: u32) -> Self;
    /// Shifts in zeros.
    fn shr(self, by: u32) -> Self;

    /// From the bits of an fp16 to an fp32.
    fn widen_fp16(self) -> Self;
    fn narrow_fp16(self) -> Self;

    /// Lane `i` takes lane `i ^ distance`, for a power of two below `LANES`.
    fn exchange(self, distance: usize) -> Self;
    fn first(self) -> f32;

    /// Each two lanes hold one fp64.
    fn splat_double(value: f64) -> Self;
    fn mul_add_doubles(self, by: Self, plus: Self) -> Self;

    /// Transposes the square of lanes in the first `LANES` vectors.
    #[inline(always)]
    fn transpose(square: &mut [Self; WIDEST]) {
        transpose_by_swaps::<Self, u32>(square);
    }

    /// Reads as many of `count` words as there are lanes for; the other lanes are zero.
    #[inline(always)]
    unsafe fn read_up_to<W: Word>(from: *const W, count: usize) -> Self {
        // SAFETY: the caller vouches for `count` words.
        unsafe { if count >= Self::LANES { Self::read(from) } else { Self::read_first(from, count) } }
    }

    #[inline(always)]
    unsafe fn write_up_to<W: Word>(self, to: *mut W, count: usize) {
        // SAFETY: the caller vouches for `count` words.
        unsafe { if count >= Self::LANES { self.write(to) } else { self.write_first(to, count) } }
    }

    #[inline(always)]
    fn splat(value: f32) -> Self {
        Self::bits(value.to_bits())
    }

    /// Reads fewer than `LANES` words; the other lanes are zero.
    #[inline(always)]
    unsafe fn read_first<W: Word>(from: *const W, count: usize) -> Self {
        let mut lanes = [0; WIDEST];
        // SAFETY: the caller vouches for `count` words, and no vector is wider than `lanes`.
        unsafe {
            for (index, lane) in lanes.iter_mut().enumerate().take(Self::LANES) {
                *lane = if index < count { (*from.add(index)).into() } else { 0 };
            }
            Self::read::<u32>(lanes.as_ptr())
        }
    }

    /// Writes fewer than `LANES` words.
    #[inline(always)]
    unsafe fn write_first<W: Word>(self, to: *mut W, count: usize) {
        let mut lanes = [0; WIDEST];
        // SAFETY: as for `read_first`.
        unsafe {
            self.write::<u32>(lanes.as_mut_ptr());
            for (index, &lane) in lanes.iter().enumerate().take(count) {
                *to.add(index) = W::truncate(lane);
            }
        }
    }

    /// `self * 2^power`, rounded once, for `self` near 1 and a whole `power` within 200 of zero.
    #[inline(always)]
    fn scale(self, power: Self) -> Self {
        // Two factors, since one could not reach the subnormals. Adding 2^23 leaves the integer in the low bits.
        let biased = power + Self::splat(8_388_608.0 + 254.0);
        let half = biased.shr(1);
        self * half.shl(23) * biased.int_sub(half).shl(23)
    }

    #[inline(always)]
    fn abs(self) -> Self {
        self & Self::bits(!SIGN)
    }

    #[inline(always)]
    fn is_nan(self) -> Self {
        self.ne(self)
    }

    /// Passes a NaN on.
    #[inline(always)]
    fn max(self, other: Self) -> Self {
        self.is_nan().select(self, self.greater(other))
    }

    /// Passes a NaN on.
    #[inline(always)]
    fn min(self, other: Self) -> Self {
        self.is_nan().select(self, self.lesser(other))
    }

    /// The nearest bf16 in the upper half of each lane, with anything in the lower.
    ///
    /// The instruction for this flushes subnormals, and is no faster once they are mended.
    #[inline(always)]
    fn nearest_bf16(self) -> Self {
        let rounded = self.int_add(Self::bits(0x7fff)).int_add(self.shr(16) & Self::bits(1));
        self.is_nan().select(self | Self::bits(0x40_0000), rounded)
    }
}

/// Transposes the square of `Cell`s, which are lanes or runs of lanes, in the first vectors.
#[inline(always)]
pub(super) fn transpose_by_swaps<V: Vector, Cell>(square: &mut [V; WIDEST]) {
    let (cells, side) = (square.as_mut_ptr().cast::<Cell>(), size_of::<V>() / size_of::<Cell>());
    for row in 0..side {
        for column in 0..row {
            // SAFETY: a vector is `side` cells, and both places are inside the square.
            unsafe { cells.add(row * side + column).swap(cells.add(column * side + row)) }
        }
    }
}

/// Methods that are an expression of intrinsics, which may give any kind of vector.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! methods {
    ($($visibility:vis $name:ident($($argument:tt)*) $value:expr;)*) => {$(
        #[inline(always)]
        #[allow(clippy::missing_transmute_annotations, reason = "the source is any kind of vector")]
        $visibility fn $name($($argument)*) -> Self {
            // SAFETY: these types are used only where their instructions exist, and any bits are a valid vector.
            unsafe { transmute($value) }
        }
    )*};
}

/// Operators that are one intrinsic, of floats or of what a method makes of them.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! operators {
    ($vector:ident: $($trait:ident $name:ident $intrinsic:ident),*) => {$(
        impl std::ops::$trait for $vector {
            type Output = Self;
            methods!($name(self, other: Self) $intrinsic(self.0, other.0););
        }
    )*};
    ($vector:ident by $seen:ident: $($trait:ident $name:ident $intrinsic:ident),*) => {$(
        impl std::ops::$trait for $vector {
            type Output = Self;
            methods!($name(self, other: Self) $intrinsic(self.$seen(), other.$seen()););
        }
    )*};
}

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use {methods, operators};

/// An unsigned integer that fits a lane.
pub(super) trait Word: Copy + Into<u32> {
    fn truncate(lane: u32) -> Self;
}

macro_rules! words {
    ($($word:ty),*) => {$(
        impl Word for $word {
            #[inline(always)]
            fn truncate(lane: u32) -> Self {
                lane as Self
            }
        }
    )*};
}

words!(u8, u16, u32);

/// How a dtype lies in memory, and in a lane.
pub(super) trait Format {
    type Word: Word;

    fn decode<V: Vector>(word: V) -> V;
    fn encode<V: Vector>(value: V) -> V;
}

macro_rules! formats {
    ($($name:ident($word:ty): |$stored:ident| $decode:expr, |$value:ident| $encode:expr;)*) => {$(
        pub(super) struct $name;

        impl Format for $name {
            type Word = $word;

            #[inline(always)]
            fn decode<V: Vector>($stored: V) -> V {
                $decode
            }

            #[inline(always)]
            fn encode<V: Vector>($value: V) -> V {
                $encode
            }
        }
    )*};
}

formats! {
    Fp32(u32): |word| word, |value| value;
    Bf16(u16): |word| word.shl(16), |value| value.nearest_bf16().shr(16);
    Fp16(u16): |word| word.widen_fp16(), |value| value.narrow_fp16();
    Bool(u8): |word| V::bits(0).int_lt(word), |value| value.shr(31);
    // A uint8 that is converted from or to fp32.
    Byte(u8): |word| word.int_to_float(), |value| narrow::low_byte(value);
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

/// Recodes whole widest vectors. This is the common case, without the overhead of the two below.
#[inline(always)]
pub(super) unsafe fn recode<V: Vector, From: Format, To: Format>(
    from: *const From::Word,
    to: *mut To::Word,
    count: usize,
    mut ahead: Ahead,
) {
    let mut at = 0;
    // SAFETY: the caller vouches for `count` elements on both sides.
    unsafe {
        while V::LANES > 4 && at + 4 * V::LANES <= count {
            unroll!(TURN in [0 1 2 3] < 4, {
                let at = at + TURN * V::LANES;
                To::encode(From::decode(V::read(from.wrapping_add(at)))).write(to.wrapping_add(at));
            });
            (0..4 * V::LANES / 32).for_each(|_| ahead.pass(32));
            at += 4 * V::LANES;
        }
        while at < count {
            To::encode(From::decode(V::read(from.wrapping_add(at)))).write(to.wrapping_add(at));
            ahead.pass(V::LANES);
            at += V::LANES;
        }
    }
}

/// Decodes `count` words. With `spill`, it may write on to the end of the last vector.
#[inline(always)]
pub(super) unsafe fn decode<V: Vector, F: Format>(
    from: *const F::Word,
    to: *mut u32,
    count: usize,
    spill: bool,
) {
    // SAFETY: the caller vouches for `count` elements on both sides, and for the room to spill.
    unsafe {
        let mut at = 0;
        while at + V::LANES <= count {
            F::decode(V::read(from.add(at))).write(to.add(at));
            at += V::LANES;
        }
        if at < count {
            let last = F::decode(V::read_first(from.add(at), count - at));
            if spill { last.write(to.add(at)) } else { last.write_first(to.add(at), count - at) }
        }
    }
}

/// Encodes `count` lanes.
#[inline(always)]
pub(super) unsafe fn encode<V: Vector, F: Format>(from: *const u32, to: *mut F::Word, count: usize) {
    // SAFETY: the caller vouches for `count` elements on both sides.
    unsafe {
        let mut at = 0;
        while at + V::LANES <= count {
            F::encode(V::read(from.add(at))).write(to.add(at));
            at += V::LANES;
        }
        if at < count {
            F::encode(V::read_first(from.add(at), count - at)).write_first(to.add(at), count - at);
        }
    }
}

/// Compiles an unsafe function for each instruction set, with `V` as its vector type, and gives the one for `$isa`.
///
/// What the body calls must be `#[inline(always)]` to get the instructions too.
macro_rules! dispatch {
    ($isa:expr, |$($name:ident: $ty:ty),*| $body:expr) => {{
        use $crate::backend::cpu::simd;
        match $isa {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512 | Isa::Avx512Bf16 => simd::dispatch!(
                @one simd::Avx512, #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
                |$($name: $ty),*| $body
            ),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2 => simd::dispatch!(
                @one simd::Avx2, #[target_feature(enable = "avx2,fma,f16c")] |$($name: $ty),*| $body
            ),
            #[cfg(target_arch = "aarch64")]
            Isa::Neon => simd::dispatch!(@one simd::Neon, |$($name: $ty),*| $body),
            _ => simd::dispatch!(@one simd::Portable, |$($name: $ty),*| $body),
        }
    }};
    (@one $vector:ty, $(#[$features:meta])? |$($name:ident: $ty:ty),*| $body:expr) => {{
        $(#[$features])?
        unsafe fn compiled($($name: $ty),*) {
            #[allow(dead_code, reason = "some bodies leave vectorising to the compiler")]
            type V = $vector;
            // SAFETY: the caller meets the conditions of the body.
            unsafe { $body }
        }
        compiled as unsafe fn($($ty),*)
    }};
}

pub(super) use dispatch;
