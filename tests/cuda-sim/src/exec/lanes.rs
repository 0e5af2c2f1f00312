//! Applies a scalar function to the lanes of a warp, with SIMD where the host has it.

use super::program::Step;

pub const WARP: usize = 32;

/// One register of every lane. Bits above the width of the value it holds mean nothing.
pub type Row = [u64; WARP];

/// Runs a step for the lanes in a mask.
pub type LaneOp = Box<dyn Fn(&mut [Row], &Step, u32) + Send + Sync>;

/// The lanes in a mask, lowest first.
#[inline(always)]
pub fn each(mut mask: u32) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (mask != 0).then(|| mask.trailing_zeros() as usize % WARP);
        mask &= mask.wrapping_sub(1);
        lane
    })
}

/// The lanes in which a predicate register is true.
#[inline(always)]
pub fn truth(row: &Row) -> u32 {
    row.iter().enumerate().fold(0, |mask, (lane, &value)| mask | (value as u32 & 1) << lane)
}

/// For a function that is costly or rare: runs on the active lanes alone.
pub fn scalar(function: impl Fn(u64, u64, u64) -> u64 + Send + Sync + 'static) -> LaneOp {
    Box::new(move |rows, step, mask| one_by_one(&function, rows, step, mask))
}

/// For a cheap function. It may also see the leftovers in inactive lanes, so it must never panic.
pub fn vector<A: Lane, R: Lane>(function: impl Fn(A, A, A) -> R + Send + Sync + 'static) -> LaneOp {
    let function = move |a, b, c| function(A::read(a), A::read(b), A::read(c)).bits();
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
        // SAFETY: the host has the features.
        return Box::new(move |rows, step, mask| unsafe { all_at_once(&function, rows, step, mask) });
    }
    scalar(function)
}

#[inline(always)]
fn one_by_one(function: &impl Fn(u64, u64, u64) -> u64, rows: &mut [Row], step: &Step, mask: u32) {
    let [a, b, c] = step.sources.map(|source| source as usize);
    for lane in each(mask) {
        rows[step.destination as usize][lane] = function(rows[a][lane], rows[b][lane], rows[c][lane]);
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,fma")]
fn all_at_once(function: &impl Fn(u64, u64, u64) -> u64, rows: &mut [Row], step: &Step, mask: u32) {
    let [a, b, c] = step.sources;
    let (a, b, c) = (&rows[a as usize], &rows[b as usize], &rows[c as usize]);
    let mut result = [0; WARP];
    for lane in 0..WARP {
        result[lane] = function(a[lane], b[lane], c[lane]);
    }
    merge(&mut rows[step.destination as usize], &result, mask);
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
#[inline(never)]
fn merge(row: &mut Row, result: &Row, mask: u32) {
    if mask == u32::MAX {
        *row = *result;
        return;
    }
    for lane in 0..WARP {
        let active = (u64::from(mask) >> lane & 1).wrapping_neg();
        row[lane] = result[lane] & active | row[lane] & !active;
    }
}

/// A value that a register can hold.
pub trait Lane {
    fn read(bits: u64) -> Self;
    fn bits(self) -> u64;
}

macro_rules! lanes {
    ($($ty:ty: $read:expr, $bits:expr;)*) => {$(
        impl Lane for $ty {
            #[inline(always)]
            fn read(bits: u64) -> Self {
                $read(bits)
            }

            #[inline(always)]
            fn bits(self) -> u64 {
                $bits(self)
            }
        }
    )*};
}

lanes! {
    bool: |bits| bits & 1 == 1, u64::from;
    u32: |bits| bits as u32, u64::from;
    i32: |bits| bits as i32, |value| value as u64;
    u64: u64::from, u64::from;
    i64: u64::cast_signed, i64::cast_unsigned;
    // A GPU's arithmetic gives only this NaN, which matters to code that rounds by adding to the bits.
    f32: |bits| f32::from_bits(bits as u32), |x: f32| u64::from(if x.is_nan() { 0x7fff_ffff } else { x.to_bits() });
    f64: f64::from_bits, f64::to_bits;
}
