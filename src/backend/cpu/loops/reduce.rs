//! Reductions. Short runs of fp32 are summed in vectors, and their sums join 64-bit totals.

use std::ops::Range;

use super::super::Isa;
use super::super::memory::Pointer;
use super::super::simd::{Ahead, Bf16, Format, Fp16, Vector};
use super::instruction::{Frame, Instruction, Primitive, primitive};
use super::space::Sweep;
use crate::ir::DType;
use crate::kernel::{Reduce, Ty};

/// A sweep down the rows adds this many tiles lane by lane before it folds them into the totals.
pub(super) const RUN: usize = 32;

/// How far ahead a fold that reads a tensor itself asks for it.
const BYTES_AHEAD: usize = 8 << 10;

trait Fold {
    const IDENTITY: f32;

    fn vectors<V: Vector>(a: V, b: V) -> V;
    fn floats(a: f64, b: f64) -> f64;
    fn integers(a: i64, b: i64) -> i64;
}

macro_rules! folds {
    ($($name:ident $identity:expr, |$a:ident, $b:ident| $vectors:expr, $floats:expr, $integers:expr;)*) => {$(
        struct $name;

        impl Fold for $name {
            const IDENTITY: f32 = $identity;

            #[inline(always)]
            fn vectors<V: Vector>($a: V, $b: V) -> V {
                $vectors
            }

            #[inline(always)]
            fn floats($a: f64, $b: f64) -> f64 {
                $floats
            }

            #[inline(always)]
            fn integers($a: i64, $b: i64) -> i64 {
                $integers
            }
        }
    )*};
}

folds! {
    Sum 0.0, |a, b| a + b, a + b, a.wrapping_add(b);
    Max f32::NEG_INFINITY, |a, b| b.max(a), if a > b || a.is_nan() { a } else { b }, a.max(b);
    Min f32::INFINITY, |a, b| b.min(a), if a < b || a.is_nan() { a } else { b }, a.min(b);
}

/// Evaluates `$value` with `F` as the fold for `$op`.
macro_rules! for_fold {
    ($op:expr, $value:expr) => {
        for_fold!($op, $value, Sum, Max, Min)
    };
    ($op:expr, $value:expr, $($fold:ident),*) => {
        match $op {
            $(Reduce::$fold => {
                type F = $fold;
                $value
            })*
        }
    };
}

/// What a lane holds, and how it joins a total, which is an i64 or an f64.
trait Term: Copy {
    type Total: Copy;

    fn join<F: Fold>(self, total: Self::Total) -> Self::Total;
    fn of(total: Self::Total) -> Self;
}

macro_rules! terms {
    ($($term:ty => $total:ty, $join:ident);*) => {$(
        impl Term for $term {
            type Total = $total;

            #[inline(always)]
            fn join<F: Fold>(self, total: $total) -> $total {
                F::$join(total, self as $total)
            }

            #[inline(always)]
            fn of(total: $total) -> Self {
                total as Self
            }
        }
    )*};
}

terms!(f32 => f64, floats; f64 => f64, floats; i64 => i64, integers);

/// One reduction's totals, among all those of a unit.
pub(super) struct Totals {
    op: Reduce,
    integers: bool,
    identity: u64,
    pub cells: Range<usize>,
}

impl Totals {
    pub fn new(op: Reduce, ty: Ty, cells: Range<usize>) -> Self {
        let identity = op.identity(if ty == Ty::Int { ty } else { Ty::F64 }).bits();
        Self { op, integers: ty == Ty::Int, identity, cells }
    }

    /// `all` must have room for the unit's totals.
    #[inline]
    pub unsafe fn reset(&self, all: Pointer) {
        // SAFETY: the caller vouches for the cells.
        self.cells.clone().for_each(|cell| unsafe { *all.at(cell) = self.identity });
    }

    /// Joins the totals of a later part of a sweep to those in `all`.
    pub unsafe fn merge(&self, all: Pointer, part: Pointer) {
        let (first, count) = (self.cells.start, self.cells.len());
        // SAFETY: the caller vouches for the cells on both sides.
        unsafe {
            for_fold!(
                self.op,
                match self.integers {
                    true => join_each::<i64, F>(part.at(first), all.at(first), count),
                    false => join_each::<f64, F>(part.at(first), all.at(first), count),
                }
            )
        }
    }
}

#[inline(always)]
unsafe fn join_each<T: Term, F: Fold>(terms: *const T, totals: *mut T::Total, count: usize) {
    for at in 0..count {
        // SAFETY: the caller vouches for `count` of each.
        unsafe { *totals.add(at) = (*terms.add(at)).join::<F>(*totals.add(at)) }
    }
}

/// Folds a tile into the totals at the instruction's offset in scratch memory.
pub(super) fn fold(isa: Isa, op: Reduce, ty: Ty, sweep: Sweep) -> Primitive {
    for_fold!(
        op,
        match (ty, sweep) {
            (Ty::F32, Sweep::Across) =>
                primitive!(isa, |instruction, frame| fold_rows::<V, F>(instruction, frame)),
            (Ty::F32, Sweep::Down) =>
                primitive!(isa, |instruction, frame| fold_down::<f32, F>(instruction, frame)),
            (Ty::Int, Sweep::Across) => {
                primitive!(isa, |instruction, frame| fold_across::<i64, F>(instruction, frame))
            }
            (Ty::Int, Sweep::Down) => fold_down::<i64, F>,
            (_, Sweep::Across) =>
                primitive!(isa, |instruction, frame| fold_across::<f64, F>(instruction, frame)),
            (_, Sweep::Down) => fold_down::<f64, F>,
        }
    )
}

/// Folds the largest magnitude in each row of halves, where they lie side by side, into the totals.
///
/// This is the overflow check. Without its sign, a float orders as its bits do and a NaN comes last.
pub(super) fn largest_magnitude(isa: Isa, dtype: DType) -> Option<Primitive> {
    #[inline(always)]
    unsafe fn run<V: Vector, F: Format>(instruction: &Instruction, frame: &Frame) {
        let (place, totals) = (&instruction.access().place, instruction.scratch::<f64>(frame));
        let start = instruction.access().first(frame);
        place.segments(
            frame.tile,
            false,
            #[inline(always)]
            |lane, offset, count| {
                let row = if frame.tile.height == 1 { 0 } else { lane / frame.tile.width };
                // SAFETY: the conditions of a primitive; there is a total for each row.
                unsafe {
                    let halves = std::slice::from_raw_parts(start.at::<i16>(offset), count);
                    if instruction.access().stream_bytes > 0 {
                        let mut ahead =
                            Ahead::starting_at(halves.as_ptr().wrapping_byte_add(BYTES_AHEAD).cast());
                        (0..count.div_ceil(32)).for_each(|_| ahead.pass(32));
                    }
                    let mut largest = 0;
                    for half in halves {
                        largest = largest.max(half & i16::MAX);
                    }
                    let largest = F::decode(V::bits(largest as u32)).first();
                    *totals.add(row) = largest.join::<Max>(*totals.add(row));
                }
            },
        );
    }
    match dtype {
        DType::Bf16 => Some(primitive!(isa, |instruction, frame| run::<V, Bf16>(instruction, frame))),
        DType::Fp16 => Some(primitive!(isa, |instruction, frame| run::<V, Fp16>(instruction, frame))),
        _ => None,
    }
}

/// Joins a tile of fp32 to a register, lane by lane.
pub(super) fn accumulate(isa: Isa, op: Reduce) -> Primitive {
    #[inline(always)]
    unsafe fn run<V: Vector, F: Fold>(instruction: &Instruction, frame: &Frame) {
        // SAFETY: the conditions of a primitive.
        unsafe {
            let (terms, sums) = (instruction.input::<u32>(0, frame).at(0), instruction.output::<u32>(frame));
            let (len, fresh, mut lane) = (frame.len, frame.fresh, 0);
            while lane + V::LANES <= len {
                let sum = if fresh { V::splat(F::IDENTITY) } else { V::read(sums.add(lane)) };
                F::vectors(sum, V::read(terms.add(lane))).write(sums.add(lane));
                lane += V::LANES;
            }
            if lane < len {
                let sum = if fresh { V::splat(F::IDENTITY) } else { V::read(sums.add(lane)) };
                F::vectors(sum, first_terms::<V, F>(terms.add(lane), len - lane)).write(sums.add(lane));
            }
        }
    }
    for_fold!(op, primitive!(isa, |instruction, frame| run::<V, F>(instruction, frame)))
}

/// Fewer terms than a vector holds, padded with the identity.
#[inline(always)]
unsafe fn first_terms<V: Vector, F: Fold>(terms: *const u32, count: usize) -> V {
    // SAFETY: the caller vouches for `count` lanes.
    let terms = unsafe { V::read_first(terms, count) };
    V::iota().int_lt(V::bits(count as u32)).select(terms, V::splat(F::IDENTITY))
}

#[inline(always)]
unsafe fn fold_rows<V: Vector, F: Fold>(instruction: &Instruction, frame: &Frame) {
    let (width, totals) = (frame.tile.width, instruction.scratch::<f64>(frame));
    // SAFETY: the conditions of a primitive; there is a total for each row.
    unsafe {
        let tile = instruction.input::<u32>(0, frame).at(0);
        for row in 0..frame.tile.height {
            let (terms, mut at, mut sum) = (tile.add(row * width), 0, V::splat(F::IDENTITY));
            if width >= 4 * V::LANES {
                // Four chains, so that none waits for its last result.
                let [mut a, mut b, mut c, mut d] = [sum; 4];
                while at + 4 * V::LANES <= width {
                    a = F::vectors(a, V::read(terms.add(at)));
                    b = F::vectors(b, V::read(terms.add(at + V::LANES)));
                    c = F::vectors(c, V::read(terms.add(at + 2 * V::LANES)));
                    d = F::vectors(d, V::read(terms.add(at + 3 * V::LANES)));
                    at += 4 * V::LANES;
                }
                sum = F::vectors(F::vectors(a, b), F::vectors(c, d));
            }
            while at + V::LANES <= width {
                sum = F::vectors(sum, V::read(terms.add(at)));
                at += V::LANES;
            }
            if at < width {
                sum = F::vectors(sum, first_terms::<V, F>(terms.add(at), width - at));
            }
            let mut distance = V::LANES / 2;
            while distance > 0 {
                sum = F::vectors(sum, sum.exchange(distance));
                distance /= 2;
            }
            *totals.add(row) = sum.first().join::<F>(*totals.add(row));
        }
    }
}

#[inline(always)]
unsafe fn fold_across<T: Term<Total = T>, F: Fold>(instruction: &Instruction, frame: &Frame) {
    let (width, totals) = (frame.tile.width, instruction.scratch::<T::Total>(frame));
    // SAFETY: the conditions of a primitive; there is a total for each row.
    unsafe {
        let tile = instruction.input::<T>(0, frame).at(0);
        for row in 0..frame.tile.height {
            let (blocks, rest) = std::slice::from_raw_parts(tile.add(row * width), width).as_chunks::<16>();
            let mut total = *totals.add(row);
            if let Some((&(mut sums), blocks)) = blocks.split_first() {
                for block in blocks {
                    for (sum, term) in sums.iter_mut().zip(block) {
                        *sum = term.join::<F>(*sum);
                    }
                }
                total = sums.iter().fold(total, |total, sum| sum.join::<F>(total));
            }
            *totals.add(row) = rest.iter().fold(total, |total, term| term.join::<F>(total));
        }
    }
}

#[inline(always)]
unsafe fn fold_down<T: Term, F: Fold>(instruction: &Instruction, frame: &Frame) {
    let (width, totals) = (frame.tile.width, instruction.scratch(frame));
    // SAFETY: the conditions of a primitive; there is a total for each column.
    unsafe {
        let tile = instruction.input::<T>(0, frame).at(0);
        for row in 0..frame.tile.height {
            join_each::<T, F>(tile.add(row * width), totals, width);
        }
    }
}

/// Gives each lane its total. The instruction's number is where the totals lie in scratch memory.
pub(super) fn result(isa: Isa, ty: Ty, sweep: Sweep) -> Primitive {
    #[inline(always)]
    unsafe fn across<T: Term>(instruction: &Instruction, frame: &Frame) {
        let (width, totals) = (frame.tile.width, frame.scratch.plus(instruction.number() as usize));
        // SAFETY: the conditions of a primitive. What a row spills, the next overwrites or the register has room for.
        unsafe {
            let out = instruction.output::<T>(frame);
            for row in 0..frame.tile.height {
                let block = [T::of(*totals.at(row)); 16];
                (0..width).step_by(block.len()).for_each(|at| *out.add(row * width + at).cast() = block);
            }
        }
    }
    #[inline(always)]
    unsafe fn down<T: Term>(instruction: &Instruction, frame: &Frame) {
        let (width, totals) = (frame.tile.width, frame.scratch.plus(instruction.number() as usize));
        // SAFETY: the conditions of a primitive.
        unsafe {
            let out = instruction.output::<T>(frame);
            for row in 0..frame.tile.height {
                (0..width).for_each(|column| *out.add(row * width + column) = T::of(*totals.at(column)));
            }
        }
    }
    match (ty, sweep) {
        (Ty::F32, Sweep::Across) => primitive!(isa, |instruction, frame| across::<f32>(instruction, frame)),
        (Ty::F32, Sweep::Down) => primitive!(isa, |instruction, frame| down::<f32>(instruction, frame)),
        (_, Sweep::Across) => across::<i64>,
        (_, Sweep::Down) => down::<i64>,
    }
}
