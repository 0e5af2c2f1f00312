//! `pow`, `sin` and `cos` of fp32. They are computed in fp64 without branches, so that the compiler makes vectors.
//!
//! A lane whose arguments are too large or not finite takes the library's function. Either way, its result
//! depends on that lane alone.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI, LN_2, LOG2_E};

use super::super::Isa;
use super::super::simd::WIDEST;
use super::instruction::{Frame, Instruction, Primitive, primitive};

/// Adding this leaves no bits for a fraction, and the nearest integer in the low ones.
const ROUNDER: f64 = (3_u64 << 51) as f64;
/// Up to here, an angle has fewer than 2^20 quarter turns.
const LARGEST_ARGUMENT: f32 = 1e6;
/// pi / 2 in two parts; the first has 33 bits, so its multiples are exact.
const QUARTER_TURN: [f64; 2] = [1.570_796_326_734_125_6, 6.077_100_506_506_192e-11];

/// `1 + x / first + x^2 / second + ...`
macro_rules! series {
    (@tail $x:expr, $last:expr) => { 1.0 / $last };
    (@tail $x:expr, $first:expr, $($next:expr),*) => { 1.0 / $first + $x * series!(@tail $x, $($next),*) };
    ($x:expr, $($divisor:expr),*) => { 1.0 + $x * series!(@tail $x, $($divisor),*) };
}

trait Function {
    const INPUTS: usize;

    fn is_ordinary(x: f32, y: f32) -> bool;
    fn ordinary(x: f64, y: f64) -> f64;
    fn any(x: f64, y: f64) -> f64;
}

struct Pow;

impl Function for Pow {
    const INPUTS: usize = 2;

    #[inline(always)]
    fn is_ordinary(x: f32, y: f32) -> bool {
        x.is_finite() & (y.abs() <= LARGEST_ARGUMENT)
    }

    #[inline(always)]
    fn ordinary(x: f64, y: f64) -> f64 {
        let magnitude = exp2(y * if x == 0.0 { -1e300 } else { log2(x.abs()) });
        let whole = y + ROUNDER;
        let signed = f64::from_bits(magnitude.to_bits() | (x.to_bits() & whole.to_bits() << 63));
        let of_fraction = if x < 0.0 { f64::NAN } else { magnitude };
        let result = if whole - ROUNDER == y { signed } else { of_fraction };
        // A constant 2 becomes a multiplication, so ties must round as they do there.
        if y == 2.0 { x * x } else { result }
    }

    fn any(x: f64, y: f64) -> f64 {
        x.powf(y)
    }
}

/// The sine of an angle that is `QUARTERS` quarter turns further on.
struct Wave<const QUARTERS: u64>;

impl<const QUARTERS: u64> Function for Wave<QUARTERS> {
    const INPUTS: usize = 1;

    #[inline(always)]
    fn is_ordinary(x: f32, _: f32) -> bool {
        x.abs() <= LARGEST_ARGUMENT
    }

    #[inline(always)]
    fn ordinary(x: f64, _: f64) -> f64 {
        let whole = x * FRAC_2_PI + ROUNDER;
        let rest = x - (whole - ROUNDER) * QUARTER_TURN[0] - (whole - ROUNDER) * QUARTER_TURN[1];
        let square = -rest * rest;
        let sine = rest * series!(square, 6.0, 120.0, 5040.0, 362_880.0, 39_916_800.0);
        let cosine = series!(square, 2.0, 24.0, 720.0, 40_320.0, 3_628_800.0, 479_001_600.0);
        let quarter = whole.to_bits().wrapping_add(QUARTERS);
        let value = if quarter & 1 == 0 { sine } else { cosine };
        f64::from_bits(value.to_bits() ^ (quarter & 2) << 62)
    }

    fn any(x: f64, _: f64) -> f64 {
        if QUARTERS == 0 { x.sin() } else { x.cos() }
    }
}

/// Of a positive, normal number.
#[inline(always)]
fn log2(x: f64) -> f64 {
    // Splits into a power of two and a mantissa between the roots of 1/2 and 2.
    let lowest = FRAC_1_SQRT_2.to_bits();
    let shifted = x.to_bits().wrapping_add(1_f64.to_bits() - lowest);
    let power = f64::from_bits(ROUNDER.to_bits() | shifted >> 52) - (ROUNDER + 1023.0);
    let mantissa = f64::from_bits((shifted & u64::MAX >> 12) + lowest);
    let ratio = (mantissa - 1.0) / (mantissa + 1.0);
    let square = ratio * ratio;
    power + 2.0 * LOG2_E * ratio * series!(square, 3.0, 5.0, 7.0, 9.0, 11.0, 13.0)
}

/// It stops just beyond the range of fp32.
#[inline(always)]
fn exp2(x: f64) -> f64 {
    let x = x.clamp(-160.0, 160.0);
    let whole = x + ROUNDER;
    let rest = (x - (whole - ROUNDER)) * LN_2;
    let near = series!(rest, 1.0, 2.0, 6.0, 24.0, 120.0, 720.0, 5040.0, 40_320.0, 362_880.0);
    f64::from_bits(near.to_bits().wrapping_add(whole.to_bits() << 52))
}

#[inline(always)]
unsafe fn run<F: Function>(instruction: &Instruction, frame: &Frame) {
    // SAFETY: the conditions of a primitive, by which operands have whole widest vectors.
    unsafe {
        let (xs, ys) = (instruction.input::<f32>(0, frame), instruction.input::<f32>(F::INPUTS - 1, frame));
        let out = instruction.output::<f32>(frame);
        for lane in (0..frame.len).step_by(WIDEST) {
            let (x, y) = (*xs.at(lane).cast::<[f32; WIDEST]>(), *ys.at(lane).cast::<[f32; WIDEST]>());
            let (mut results, mut all_ordinary) = ([0.0; WIDEST], true);
            for at in 0..WIDEST {
                results[at] = F::ordinary(x[at].into(), y[at].into()) as f32;
                all_ordinary &= F::is_ordinary(x[at], y[at]);
            }
            if !all_ordinary {
                for at in (0..WIDEST.min(frame.len - lane)).filter(|&at| !F::is_ordinary(x[at], y[at])) {
                    results[at] = F::any(x[at].into(), y[at].into()) as f32;
                }
            }
            *out.add(lane).cast() = results;
        }
    }
}

pub(super) fn pow(isa: Isa) -> Primitive {
    primitive!(isa, |instruction, frame| run::<Pow>(instruction, frame))
}

pub(super) fn sin(isa: Isa) -> Primitive {
    primitive!(isa, |instruction, frame| run::<Wave<0>>(instruction, frame))
}

pub(super) fn cos(isa: Isa) -> Primitive {
    primitive!(isa, |instruction, frame| run::<Wave<1>>(instruction, frame))
}
