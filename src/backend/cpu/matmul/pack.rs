//! Moves blocks between tensors and the workspace: widening, pairing, transposing and rounding.

use super::words::{Words, wrong_engine};
use super::workspace::CACHE_LINE;
use crate::backend::cpu::simd::{WIDEST, prefetch, put, unroll};
use crate::ir::{DType, non_float};

/// How many rows ahead a copy asks for its source; hardware does not prefetch across long strides.
const ROWS_AHEAD: usize = 8;
const LONG_STRIDE: usize = 1024;

/// Which two bf16 inputs share a word. Where a word holds one input, this has no effect.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Pairing {
    /// Neighbours in a row.
    Along,
    /// An element and the one this many bytes on.
    With(usize),
    /// An element and zero.
    Alone,
}

/// Rows of adjacent elements.
#[derive(Clone, Copy)]
pub(crate) struct Source {
    pub start: *const u8,
    pub dtype: DType,
    pub rows: usize,
    /// In bytes, as all strides here are.
    pub stride: usize,
    pub count: usize,
    pub pairing: Pairing,
}

/// Rows of words, cut into panels that lie apart. Rows are written in order, and in whole vectors that end
/// in zeros.
#[derive(Clone, Copy)]
pub(crate) struct Panels {
    pub start: *mut u8,
    pub stride: usize,
    /// How many vectors of each row a panel takes.
    pub vectors: usize,
    pub panel_stride: usize,
}

impl Panels {
    /// One panel of any width.
    pub fn plain(start: *mut u8, stride: usize) -> Self {
        Self { start, stride, vectors: usize::MAX, panel_stride: 0 }
    }
}

/// `to[row, i]` is the rounded total of `from[part, row, i]` over the parts, in order.
#[derive(Clone, Copy)]
pub(crate) struct Rounding {
    pub from: *const u8,
    pub from_stride: usize,
    pub parts: usize,
    pub part_stride: usize,
    pub rows: usize,
    pub count: usize,
    pub to: *mut u8,
    pub to_stride: usize,
    pub dtype: DType,
}

impl Source {
    #[inline(always)]
    fn elements_per_word<S: Words>(&self) -> usize {
        if S::PAIRED && self.dtype == DType::Bf16 && self.pairing == Pairing::Along { 2 } else { 1 }
    }

    /// One vector from `at`, where `count` elements of the row are left.
    #[inline(always)]
    unsafe fn read<S: Words>(&self, at: *const u8, count: usize) -> S::Vector {
        // SAFETY: the caller vouches for the row and its partner.
        unsafe {
            match self.pairing {
                Pairing::With(gap) if S::PAIRED => {
                    S::read_pairs(self.dtype, at, Some(at.wrapping_add(gap)), count)
                }
                Pairing::Alone if S::PAIRED => S::read_pairs(self.dtype, at, None, count),
                _ => S::read(self.dtype, at, count),
            }
        }
    }
}

/// Evaluates `$body` with `$from` bound to a copy whose dtype and kind of pairing are constants.
macro_rules! specialised {
    ($words:ty, $from:ident, $body:expr) => {{
        macro_rules! with {
            ($dtype:ident, $pairing:expr) => {{
                let $from = Source { dtype: DType::$dtype, pairing: $pairing, ..*$from };
                $body
            }};
        }
        match ($from.dtype, $from.pairing) {
            _ if const { <$words>::BYTES == 8 } => with!(Fp64, Pairing::Along),
            (DType::Bf16, Pairing::With(gap)) if <$words>::PAIRED => with!(Bf16, Pairing::With(gap)),
            (DType::Bf16, Pairing::Alone) if <$words>::PAIRED => with!(Bf16, Pairing::Alone),
            (DType::Bf16, _) => with!(Bf16, Pairing::Along),
            (DType::Fp16, _) if !<$words>::PAIRED => with!(Fp16, Pairing::Along),
            (DType::Fp32, _) => with!(Fp32, Pairing::Along),
            (DType::Fp16 | DType::Fp64 | non_float!(), _) => wrong_engine(),
        }
    }};
}

/// Each row of the source becomes a row of words.
#[inline(always)]
pub(super) unsafe fn copy<S: Words>(from: &Source, to: &Panels) {
    // SAFETY: the contract is the same.
    specialised!(S, from, unsafe { copy_rows::<S>(from, *to) })
}

#[inline(always)]
unsafe fn copy_rows<S: Words>(mut from: Source, to: Panels) {
    let gapless = from.stride == from.count * from.dtype.size()
        && to.stride * from.elements_per_word::<S>() == from.count * S::BYTES;
    if gapless && to.vectors == usize::MAX {
        // One long row fills its vectors, however short the real ones are.
        (from.rows, from.count, from.stride) = (1, from.rows * from.count, 0);
    }
    let vector = size_of::<S::Vector>();
    let elements = S::LANES * from.elements_per_word::<S>();
    let (whole, rest, bytes) = (from.count / elements, from.count % elements, elements * from.dtype.size());
    let last = whole / to.vectors * to.panel_stride + whole % to.vectors * vector;
    let far = from.stride >= LONG_STRIDE;
    let ahead = ROWS_AHEAD * from.stride;
    for row in 0..from.rows {
        let mut at = from.start.wrapping_add(row * from.stride);
        let start = to.start.wrapping_add(row * to.stride);
        if far {
            let mut line = 0;
            while line < from.count * from.dtype.size() {
                prefetch::<false>(at.wrapping_add(ahead + line));
                if let Pairing::With(gap) = from.pairing {
                    prefetch::<false>(at.wrapping_add(ahead + gap + line));
                }
                line += CACHE_LINE;
            }
        }
        let (mut target, mut panel, mut room) = (start, start, to.vectors);
        // SAFETY: only the row's elements are read, and the panels have room for whole vectors.
        unsafe {
            for _ in 0..whole {
                put(target, from.read::<S>(at, elements));
                (at, target, room) = (at.wrapping_add(bytes), target.wrapping_add(vector), room - 1);
                if room == 0 {
                    panel = panel.wrapping_add(to.panel_stride);
                    (target, room) = (panel, to.vectors);
                }
            }
            if rest > 0 {
                put(start.wrapping_add(last), from.read::<S>(at, rest));
            }
        }
    }
}

/// Each row of the source becomes a column of words.
#[inline(always)]
pub(super) unsafe fn transpose<S: Words>(from: &Source, to: &Panels) {
    // SAFETY: the contract is the same.
    specialised!(S, from, unsafe { transpose_rows::<S>(from, *to) })
}

#[inline(always)]
unsafe fn transpose_rows<S: Words>(from: Source, to: Panels) {
    let per_word = from.elements_per_word::<S>();
    let (words, word_bytes) = (from.count.div_ceil(per_word), per_word * from.dtype.size());
    for group in 0..from.rows.div_ceil(S::LANES) {
        let rows = from.rows - group * S::LANES;
        let source = from.start.wrapping_add(group * S::LANES * from.stride);
        let column = group / to.vectors * to.panel_stride + group % to.vectors * size_of::<S::Vector>();
        for word in (0..words).step_by(S::LANES) {
            let mut square = [S::zero(); WIDEST];
            let mut at = source.wrapping_add(word * word_bytes);
            let mut target = to.start.wrapping_add(column + word * to.stride);
            // SAFETY: only rows and words that exist are read and written.
            unsafe {
                unroll!(ROW < S::LANES, {
                    if ROW < rows {
                        prefetch::<false>(at.wrapping_add(S::LANES * from.stride));
                        square[ROW] = from.read::<S>(at, from.count - word * per_word);
                    }
                    at = at.wrapping_add(from.stride);
                });
                S::transpose(&mut square);
                unroll!(ROW < S::LANES, {
                    if ROW < words - word {
                        put(target, square[ROW]);
                    }
                    target = target.wrapping_add(to.stride);
                });
            }
        }
    }
}

#[inline(always)]
pub(super) unsafe fn round<S: Words>(job: &Rounding) {
    let sum_dtype = job.dtype.widened();
    for row in 0..job.rows {
        for index in (0..job.count).step_by(S::LANES) {
            let from = job.from.wrapping_add(row * job.from_stride + index * S::BYTES);
            let to = job.to.wrapping_add(row * job.to_stride + index * job.dtype.size());
            let left = job.count - index;
            // SAFETY: `left` elements remain in the row of every part and of the target.
            unsafe {
                let mut total = S::read(sum_dtype, from, left);
                for part in 1..job.parts {
                    total =
                        S::add(total, S::read(sum_dtype, from.wrapping_add(part * job.part_stride), left));
                }
                S::write(job.dtype, to, total, left);
            }
        }
    }
}
