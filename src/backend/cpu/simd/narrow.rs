//! The formats below 16 bits, as `NarrowFormat` defines them. A code is a whole number in an fp32 lane.

use super::{SIGN, Vector};
use crate::ir::NarrowFormat;

const EXPONENT: u32 = 0x7f80_0000;
/// Added to a whole number below it, this leaves the number in the low bits.
const WHOLE: f32 = 8_388_608.0;
/// 2^-127, which is subnormal in fp32.
const LEAST_SCALE: u32 = 0x40_0000;

const fn power_of_two(exponent: i32) -> u32 {
    ((exponent + 127) as u32) << 23
}

/// The saturated magnitude, and a number whose last bit is worth that of the magnitude in the format.
#[inline(always)]
fn magnitude_and_carrier<V: Vector>(format: NarrowFormat, value: V) -> (V, V) {
    let magnitude = V::splat(format.largest()).lesser(value.abs());
    let binade = (magnitude & V::bits(EXPONENT)).greater(V::bits(power_of_two(format.min_exponent())));
    (magnitude, binade * V::bits(power_of_two(23 - format.mantissa_bits() as i32)))
}

#[inline(always)]
pub(in super::super) fn round<V: Vector>(format: NarrowFormat, value: V) -> V {
    if matches!(format, NarrowFormat::E8M0) {
        let magnitude = V::splat(format.largest()).lesser(value.abs());
        let above = magnitude.int_add(V::bits(0x7f_ffff)) & V::bits(EXPONENT);
        let scale = magnitude.int_lt(V::bits(LEAST_SCALE + 1)).select(V::bits(LEAST_SCALE), above);
        return value.is_nan().select(magnitude, scale);
    }
    let (magnitude, carrier) = magnitude_and_carrier(format, value);
    (magnitude + carrier - carrier) | (value & V::bits(SIGN))
}

#[inline(always)]
pub(in super::super) fn encode<V: Vector>(format: NarrowFormat, value: V) -> V {
    if matches!(format, NarrowFormat::E8M0) {
        return round(format, value).shr(23).int_to_float();
    }
    let (bits, (magnitude, carrier)) = (format.mantissa_bits(), magnitude_and_carrier(format, value));
    let steps = (magnitude + carrier).int_sub(carrier);
    let binades = carrier.int_sub(V::bits(power_of_two(format.min_exponent() + 23 - bits as i32)));
    let sign = (value & V::bits(SIGN)).shr(format.sign().leading_zeros());
    value
        .is_nan()
        .select(V::bits(format.sign() - 1), steps.int_add(binades.shr(23 - bits)) | sign)
        .int_to_float()
}

#[inline(always)]
pub(in super::super) fn decode<V: Vector>(format: NarrowFormat, code: V) -> V {
    let (code, bits) = (code + V::splat(WHOLE), format.mantissa_bits());
    let rest = code & V::bits(format.sign() - 1);
    if matches!(format, NarrowFormat::E8M0) {
        let is_end = rest.int_lt(V::bits(1)) | V::bits(0xfe).int_lt(rest);
        return rest.shl(23) | (is_end & V::bits(LEAST_SCALE));
    }
    let normal = rest.shl(23 - bits).int_add(V::bits(power_of_two(format.min_exponent() - 1)));
    let subnormal = rest.int_to_float() * V::bits(power_of_two(format.min_exponent() - bits as i32));
    let magnitude = rest.int_lt(V::bits(1 << bits)).select(subnormal, normal);
    // What lies beyond the largest number keeps its fraction, which tells an infinity from a NaN.
    let beyond = V::splat(format.largest()).lt(magnitude) & V::bits(EXPONENT);
    magnitude | beyond | (code & V::bits(format.sign())).shl(format.sign().leading_zeros())
}

/// The low byte of each value as a whole number, as a conversion to int64 and then to uint8 leaves it.
#[inline(always)]
pub(in super::super) fn low_byte<V: Vector>(value: V) -> V {
    let whole = value.abs().floor() | (value & V::bits(SIGN));
    let rest = whole - (whole * V::splat(1.0 / 256.0)).floor() * V::splat(256.0);
    let saturates = V::bits(power_of_two(63)).le(value);
    ((rest.greater(V::splat(0.0)) + V::splat(WHOLE)) | saturates) & V::bits(0xff)
}
