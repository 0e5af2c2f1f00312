//! Floating-point formats and correctly rounded arithmetic in every rounding mode.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Format {
    /// These two are only read, by cuBLASLt.
    E4M3,
    E5M2,
    F16,
    Bf16,
    F32,
    F64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rounding {
    Nearest,
    Zero,
    Down,
    Up,
}

impl Rounding {
    #[inline(always)]
    pub fn to_integer(self, value: f64) -> f64 {
        match self {
            Self::Nearest => value.round_ties_even(),
            Self::Zero => value.trunc(),
            Self::Down => value.floor(),
            Self::Up => value.ceil(),
        }
    }
}

/// A real number, as the nearest `f64` and a residue of which only the sign matters.
#[derive(Clone, Copy)]
pub struct Exact(pub f64, pub f64);

impl Exact {
    #[inline(always)]
    pub fn sum(a: f64, b: f64) -> Self {
        let sum = a + b;
        let b_part = sum - a;
        Self(sum, (a - (sum - b_part)) + (b - b_part))
    }

    #[inline(always)]
    pub fn product(a: f64, b: f64) -> Self {
        Self(a * b, a.mul_add(b, -(a * b)))
    }

    /// The residue follows Boldo and Muller's error term of a fused multiply-add.
    #[inline(always)]
    pub fn fused(a: f64, b: f64, c: f64) -> Self {
        let result = a.mul_add(b, c);
        let product = Self::product(a, b);
        let low = Self::sum(c, product.1);
        let high = Self::sum(product.0, low.0);
        Self(result, (high.0 - result) + high.1 + low.1)
    }

    pub fn quotient(a: f64, b: f64) -> Self {
        Self(a / b, (a / b).mul_add(-b, a) * b.signum())
    }

    pub fn root(a: f64) -> Self {
        Self(a.sqrt(), a.sqrt().mul_add(-a.sqrt(), a))
    }

    pub fn integer(value: i128) -> Self {
        Self(value as f64, (value - value as f64 as i128) as f64)
    }

    /// The neighbouring `f64` on the side of the true value.
    #[inline(always)]
    fn neighbour(self) -> f64 {
        if self.1 > 0.0 {
            self.0.next_up()
        } else if self.1 < 0.0 {
            self.0.next_down()
        } else {
            self.0
        }
    }
}

#[inline(always)]
fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}

#[inline(always)]
fn half_value(bits: u64) -> f64 {
    let magnitude = match bits & 0x7fff {
        0x7c00 => f64::INFINITY,
        0x7c01.. => f64::NAN,
        small @ ..0x400 => f64::from(small as i32) * power_of_two(-24),
        normal => f64::from_bits((normal << 42) + ((1023 - 15) << 52)),
    };
    f64::from_bits(magnitude.to_bits() | (bits & 0x8000) << 48)
}

impl Format {
    pub fn bytes(self) -> usize {
        match self {
            Self::E4M3 | Self::E5M2 => 1,
            Self::F16 | Self::Bf16 => 2,
            Self::F32 => 4,
            Self::F64 => 8,
        }
    }

    /// Fraction bits, and the exponent of the smallest normal number.
    #[inline(always)]
    fn shape(self) -> (i32, i32) {
        match self {
            Self::E4M3 => (3, -6),
            Self::E5M2 => (2, -14),
            Self::F16 => (10, -14),
            Self::Bf16 => (7, -126),
            Self::F32 => (23, -126),
            Self::F64 => (52, -1022),
        }
    }

    #[inline(always)]
    pub fn largest(self) -> f64 {
        let (fraction, lowest) = self.shape();
        (2.0 - power_of_two(-fraction)) * power_of_two(1 - lowest)
    }

    /// Turns a subnormal number into a zero of the same sign.
    #[inline(always)]
    pub fn flush(self, value: f64) -> f64 {
        if value.abs() < power_of_two(self.shape().1) { 0f64.copysign(value) } else { value }
    }

    #[inline(always)]
    pub fn decode(self, bits: u64) -> f64 {
        match self {
            Self::F16 => half_value(bits),
            Self::E4M3 if bits & 0x7f == 0x7f => f64::NAN,
            // Each has the top bits of an fp16; E4M3 with one bit less of exponent, and a bias that is 8 less.
            Self::E4M3 => half_value((bits & 0x80) << 8 | (bits & 0x7f) << 7) * 256.0,
            Self::E5M2 => half_value(bits << 8),
            Self::Bf16 => f32::from_bits((bits as u32) << 16).into(),
            Self::F32 => f32::from_bits(bits as u32).into(),
            Self::F64 => f64::from_bits(bits),
        }
    }

    /// The bits of a value that the format can hold. A NaN becomes the GPU's canonical one.
    #[inline(always)]
    pub fn encode(self, value: f64) -> u64 {
        match self {
            Self::E4M3 | Self::E5M2 => unreachable!("no result is fp8"),
            Self::F64 => value.to_bits(),
            Self::F32 if value.is_nan() => 0x7fff_ffff,
            _ if value.is_nan() => 0x7fff,
            Self::F32 => (value as f32).to_bits().into(),
            Self::Bf16 => ((value as f32).to_bits() >> 16).into(),
            Self::F16 => {
                let magnitude = if value.abs() < power_of_two(-14) {
                    (value.abs() + power_of_two(28)).to_bits() & 0x3ff
                } else {
                    ((value.abs().to_bits() >> 42) - ((1023 - 15) << 10)).min(0x7c00)
                };
                magnitude | (value.to_bits() >> 48) & 0x8000
            }
        }
    }

    #[inline(always)]
    pub fn round(self, exact: Exact, rounding: Rounding) -> f64 {
        let Exact(nearest, residue) = exact;
        if !nearest.is_finite() {
            return nearest;
        }
        let inwards = |value: f64| match rounding {
            Rounding::Nearest => false,
            Rounding::Zero => true,
            Rounding::Down => value > 0.0,
            Rounding::Up => value < 0.0,
        };
        if self == Self::F64 {
            let beyond = (residue > 0.0) == (nearest > 0.0);
            let stays = rounding == Rounding::Nearest || inwards(nearest) == beyond;
            return if stays { nearest } else { exact.neighbour() };
        }
        // Rounding to an odd f64 first makes the second rounding see the residue.
        let value = if nearest.to_bits() & 1 == 0 { exact.neighbour() } else { nearest };
        let (fraction, lowest) = self.shape();
        let step = (((value.to_bits() >> 52) & 0x7ff) as i32 - 1023).max(lowest) - fraction;
        let rounded = rounding.to_integer(value * power_of_two(-step)) * power_of_two(step);
        if rounded.abs() <= self.largest() {
            rounded
        } else if inwards(value) {
            self.largest().copysign(value)
        } else {
            f64::INFINITY.copysign(value)
        }
    }

    #[inline(always)]
    pub fn nearest_bits(self, value: f64) -> u64 {
        self.encode(self.round(Exact(value, 0.0), Rounding::Nearest))
    }
}

#[cfg(test)]
mod tests {
    use half::{bf16, f16};

    use super::*;

    #[test]
    fn every_half_and_every_tie_between_two_matches_the_half_crate() {
        type Widen = fn(u16) -> f64;
        let formats: [(Format, Widen); 2] = [
            (Format::F16, |bits| f16::from_bits(bits).into()),
            (Format::Bf16, |bits| bf16::from_bits(bits).into()),
        ];
        for (format, widen) in formats {
            for bits in (0..u16::MAX).filter(|&bits| widen(bits + 1).is_finite() && widen(bits).is_finite()) {
                let (inner, outer) = (widen(bits), widen(bits + 1));
                assert_eq!(format.decode(bits.into()).to_bits(), inner.to_bits());
                assert_eq!(format.nearest_bits(inner), bits.into());
                let tie = (inner + outer) / 2.0;
                assert_eq!(format.nearest_bits(tie), bits.next_multiple_of(2).into());
                assert_eq!(format.round(Exact(tie, tie), Rounding::Nearest), outer);
                assert_eq!(format.round(Exact(tie, 0.0), Rounding::Zero), inner);
                assert_eq!(format.round(Exact(tie, 0.0), Rounding::Up), inner.max(outer));
            }
        }
    }

    #[test]
    fn directed_rounding_sees_what_an_f64_cannot_hold() {
        let bounds = |exact| [Rounding::Down, Rounding::Up].map(|mode| Format::F64.round(exact, mode));
        assert_eq!(bounds(Exact::sum(1.0, 1e-30)), [1.0, 1f64.next_up()]);
        assert_eq!(bounds(Exact::fused(1e-20, 1e-20, -1.0)), [-1.0, (-1f64).next_up()]);
        assert_eq!(bounds(Exact::product(1.5, 2.0)), [3.0, 3.0]);
        // The nearest f64 lies below a third, and above the root of two.
        assert_eq!(bounds(Exact::quotient(1.0, 3.0)), [1.0 / 3.0, (1f64 / 3.0).next_up()]);
        assert_eq!(bounds(Exact::root(2.0)), [2f64.sqrt().next_down(), 2f64.sqrt()]);
        assert_eq!(bounds(Exact::integer((1 << 53) + 1)), [2f64.powi(53), 2f64.powi(53) + 2.0]);
    }
}
