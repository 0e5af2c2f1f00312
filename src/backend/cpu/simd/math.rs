//! Functions of fp32 lanes, within 3 ulp everywhere, subnormals included.
//!
//! The coefficients are published minimax fits: Cephes for exp and tanh, FreeBSD for log, and N. Juffa for erf.

use super::{SIGN, Vector};

/// ln 2 in two parts; a multiple of the first by any exponent is exact.
const LN_2_HIGH: f32 = 355.0 / 512.0;
const LN_2_LOW: f32 = -2.121_944_4e-4;

/// The highest power comes first.
macro_rules! polynomial {
    ($x:expr, $first:expr, $($next:expr),*) => {
        V::splat($first)$(.mul_add($x, V::splat($next)))*
    };
}

#[inline(always)]
pub(crate) fn exp<V: Vector>(x: V) -> V {
    let x = V::splat(89.0).lesser(V::splat(-104.0).greater(x));
    // Adding this leaves no bits for a fraction.
    let rounder = V::splat(12_582_912.0);
    let power = x.mul_add(V::splat(std::f32::consts::LOG2_E), rounder) - rounder;
    let rest = power.mul_add(V::splat(-LN_2_LOW), power.mul_add(V::splat(-LN_2_HIGH), x));
    let tail =
        polynomial!(rest, 1.987_569_1e-4, 1.398_199_9e-3, 8.333_452e-3, 4.166_579_6e-2, 0.166_666_66, 0.5);
    tail.mul_add(rest, V::splat(1.0)).mul_add(rest, V::splat(1.0)).scale(power)
}

#[inline(always)]
pub(crate) fn log<V: Vector>(x: V) -> V {
    let subnormal = x.lt(V::splat(f32::MIN_POSITIVE));
    let normal = subnormal.select(x * V::splat(8_388_608.0), x);
    // Splits into a power of two and a mantissa between the roots of 1/2 and 2.
    let lowest = V::splat(std::f32::consts::FRAC_1_SQRT_2);
    let shifted = normal.int_add(V::splat(1.0).int_sub(lowest));
    let power = shifted.shr(23).int_to_float() - subnormal.select(V::splat(150.0), V::splat(127.0));
    let excess = (shifted & V::bits(0x7f_ffff)).int_add(lowest) - V::splat(1.0);
    let ratio = excess / (V::splat(2.0) + excess);
    let square = ratio * ratio;
    let series = square * polynomial!(square, 0.242_790_79, 0.284_987_87, 0.400_009_72, 0.666_666_6);
    let half_square = V::splat(0.5) * excess * excess;
    let small = ratio.mul_add(half_square + series, power * V::splat(LN_2_LOW)) - half_square;
    let result = power.mul_add(V::splat(LN_2_HIGH), small + excess);
    let result = x.lt(V::splat(f32::INFINITY)).select(result, x);
    let result = x.eq(V::splat(0.0)).select(V::splat(f32::NEG_INFINITY), result);
    x.lt(V::splat(0.0)).select(V::splat(f32::NAN), result)
}

#[inline(always)]
pub(crate) fn log1p<V: Vector>(x: V) -> V {
    let one = V::splat(1.0);
    let sum = one + x;
    // What the addition lost, times the slope. It is NaN at -1 and at infinity, where nothing was lost.
    let lost = (x - (sum - one)) / sum;
    sum.eq(one).select(x, log(sum) + (lost & lost.eq(lost)))
}

#[inline(always)]
pub(crate) fn tanh<V: Vector>(x: V) -> V {
    let (magnitude, square, one) = (x.abs(), x * x, V::splat(1.0));
    let series =
        polynomial!(square, -5.704_988_7e-3, 2.063_908_8e-2, -5.373_971_5e-2, 0.133_314_42, -0.333_332_8);
    let near = (series * square).mul_add(magnitude, magnitude);
    let far = one - V::splat(2.0) / (exp(magnitude + magnitude) + one);
    magnitude.lt(V::splat(0.625)).select(near, far) | (x & V::bits(SIGN))
}

#[inline(always)]
pub(crate) fn erf<V: Vector>(x: V) -> V {
    let magnitude = V::splat(4.0).lesser(x.abs());
    let square = magnitude * magnitude;
    let near =
        polynomial!(square, -5.967_617e-4, 4.991_194e-3, -2.676_813_5e-2, 0.112_819_925, -0.376_125_34);
    let near = near.mul_add(square, V::splat(0.128_379_17)).mul_add(magnitude, magnitude);
    let far = polynomial!(
        magnitude,
        1.728_534_7e-5,
        -3.831_971_3e-4,
        3.883_964_4e-3,
        -2.425_462_2e-2,
        0.106_777_88
    );
    let far = far.mul_add(magnitude, V::splat(0.634_846_7)).mul_add(magnitude, V::splat(0.128_717_51));
    let far = V::splat(1.0) - exp(far.mul_add(magnitude, magnitude) ^ V::bits(SIGN));
    magnitude.le(V::splat(0.927_734_4)).select(near, far.abs()) | (x & V::bits(SIGN))
}

/// [`crate::kernel::scalar::random`] at positions below 2^32, given the key derived for its stream.
#[inline(always)]
pub(crate) fn random<V: Vector>(key: u64, position: V) -> V {
    let first = mix32(position.int_add(V::bits(key as u32)));
    let second = mix32(first ^ V::bits((key >> 32) as u32));
    second.shr(8).int_to_float() * V::splat(1.0 / (1 << 24) as f32)
}

#[inline(always)]
fn mix32<V: Vector>(value: V) -> V {
    let value = (value ^ value.shr(16)).int_mul(V::bits(0x85eb_ca6b));
    let value = (value ^ value.shr(13)).int_mul(V::bits(0xc2b2_ae35));
    value ^ value.shr(16)
}
