//! The floating formats: how many digits each has, how far it reaches, and how it rounds.

use half::{bf16, f16};

use super::DType;

/// A binary floating format, with subnormals and infinities as in IEEE 754.
#[derive(Debug, Clone, Copy)]
pub(crate) struct FloatFormat {
    exponent_bits: i32,
    /// The bits after the binary point.
    pub mantissa_bits: i32,
    /// To nearest, ties to even. The half types round by way of fp32, in which their ops compute.
    round: fn(f64) -> f64,
}

impl FloatFormat {
    pub const FP16: Self =
        Self { exponent_bits: 5, mantissa_bits: 10, round: |value| f16::from_f32(value as f32).to_f64() };
    pub const BF16: Self =
        Self { exponent_bits: 8, mantissa_bits: 7, round: |value| bf16::from_f32(value as f32).to_f64() };
    pub const FP32: Self = Self { exponent_bits: 8, mantissa_bits: 23, round: |value| (value as f32).into() };
    pub const FP64: Self = Self { exponent_bits: 11, mantissa_bits: 52, round: |value| value };

    /// The binary exponent of the largest finite number.
    pub fn max_exponent(self) -> i32 {
        (1 << (self.exponent_bits - 1)) - 1
    }

    /// The binary exponent of the smallest normal number.
    pub fn min_exponent(self) -> i32 {
        1 - self.max_exponent()
    }

    /// The largest finite number.
    #[cfg(feature = "run")]
    pub fn largest(self) -> f64 {
        (2.0 - 2f64.powi(-self.mantissa_bits)) * 2f64.powi(self.max_exponent())
    }

    #[cfg(feature = "run")]
    pub fn smallest_normal(self) -> f64 {
        2f64.powi(self.min_exponent())
    }
}

/// A pattern for the dtypes that are not floating.
///
/// Matches on a dtype use this where they might use `_`, so that a new format fails to compile until it is handled.
macro_rules! non_float {
    () => {
        $crate::ir::DType::Int32
            | $crate::ir::DType::Int64
            | $crate::ir::DType::Uint8
            | $crate::ir::DType::Bool
    };
}
#[cfg(feature = "run")]
pub(crate) use non_float;

impl DType {
    pub(crate) fn float_format(self) -> Option<FloatFormat> {
        match self {
            Self::Fp16 => Some(FloatFormat::FP16),
            Self::Bf16 => Some(FloatFormat::BF16),
            Self::Fp32 => Some(FloatFormat::FP32),
            Self::Fp64 => Some(FloatFormat::FP64),
            non_float!() => None,
        }
    }

    /// The format in which values of this type are judged: an integer's is fp32.
    pub(crate) fn format_or_fp32(self) -> FloatFormat {
        self.float_format().unwrap_or(FloatFormat::FP32)
    }

    /// Whether this floating type ends before fp32 does, so that values overflow and gradients need a loss scale.
    pub(crate) fn has_short_range(self) -> bool {
        self.float_format().is_some_and(|format| format.exponent_bits < FloatFormat::FP32.exponent_bits)
    }

    /// Whether storing changes some values of the type that kernels compute it in: fp32, fp64 or int64.
    pub(crate) fn rounds_on_store(self) -> bool {
        self.widened() != self || matches!(self, Self::Int32 | Self::Uint8)
    }

    /// The type that statistics and optimizer state have beside data of this type.
    pub(crate) fn widened(self) -> Self {
        if self.format_or_fp32().mantissa_bits < FloatFormat::FP32.mantissa_bits { Self::Fp32 } else { self }
    }

    /// Whether this floating type would flush or overflow a number that fp32 holds.
    pub(crate) fn loses(self, value: f64) -> bool {
        let (wide, narrow) = (Self::Fp32.round(value), self.round(value));
        wide != 0.0 && wide.is_finite() && (narrow == 0.0 || narrow.is_infinite())
    }

    /// The nearest value that this floating type holds, ties to even.
    pub(crate) fn round(self, value: f64) -> f64 {
        self.float_format().map_or(value, |format| (format.round)(value))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_limits_are_those_of_the_native_types() {
        let limits = |format: FloatFormat| [format.largest(), format.smallest_normal()];
        assert_eq!(limits(FloatFormat::FP16), [f16::MAX, f16::MIN_POSITIVE].map(f16::to_f64));
        assert_eq!(limits(FloatFormat::BF16), [bf16::MAX, bf16::MIN_POSITIVE].map(bf16::to_f64));
        assert_eq!(limits(FloatFormat::FP32), [f32::MAX, f32::MIN_POSITIVE].map(f64::from));
        assert_eq!(limits(FloatFormat::FP64), [f64::MAX, f64::MIN_POSITIVE]);
    }

    #[test]
    fn each_format_rounds_at_its_last_bit_with_ties_to_even() {
        for dtype in [DType::Fp16, DType::Bf16, DType::Fp32] {
            let step = 2f64.powi(-dtype.format_or_fp32().mantissa_bits);
            let rounded = [0.5, 1.0, 1.5].map(|steps| (dtype.round(1.0 + steps * step) - 1.0) / step);
            assert_eq!(rounded, [0.0, 1.0, 2.0], "{dtype}");
        }
    }
}
