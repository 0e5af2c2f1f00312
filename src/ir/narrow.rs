//! Below 16 bits: the formats, and the recipes that scale a matmul's operands into them.

use std::fmt;
use std::str::FromStr;

use serde::Serialize;

use crate::error::{Error, Result, suggest};

/// How the operands of matmuls with a weight are quantised below 16 bits.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Recipe {
    /// `fp8`: E4M3, with E5M2 for gradients, under one scale for each tensor.
    Fp8,
    /// `fp8-row`: E4M3, under a power of two for each vector along the summed axis.
    Fp8Row,
    /// `mxfp8`: E4M3, under a power of two for each 32 neighbours.
    Mxfp8,
    /// `nvfp4`: E2M1, under an E4M3 scale for each 16 neighbours and one scale for the tensor.
    Nvfp4,
}

/// One of the three matmuls that a layer has in training.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Product {
    Forward,
    InputGrad,
    WeightGrad,
}

/// What an operand of such a matmul is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Factor {
    Input,
    Weight,
    /// That of the layer's output.
    Gradient,
}

/// A float of 8 or 4 bits. A tensor holds its codes as bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum NarrowFormat {
    E4M3,
    E5M2,
    E2M1,
    /// Powers of two without a sign, for scales.
    E8M0,
}

impl Recipe {
    pub(crate) const ALL: [Self; 4] = [Self::Fp8, Self::Fp8Row, Self::Mxfp8, Self::Nvfp4];

    /// The name used in files and flags, such as `fp8-row`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Fp8 => "fp8",
            Self::Fp8Row => "fp8-row",
            Self::Mxfp8 => "mxfp8",
            Self::Nvfp4 => "nvfp4",
        }
    }

    pub(crate) fn format(self, factor: Factor) -> NarrowFormat {
        match (self, factor) {
            (Self::Fp8, Factor::Gradient) => NarrowFormat::E5M2,
            (Self::Fp8 | Self::Fp8Row | Self::Mxfp8, _) => NarrowFormat::E4M3,
            (Self::Nvfp4, _) => NarrowFormat::E2M1,
        }
    }
}

impl fmt::Display for Recipe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Recipe {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::ALL.into_iter().find(|recipe| recipe.name().eq_ignore_ascii_case(text)).ok_or_else(|| {
            let hint = suggest(text, Self::ALL.map(Self::name));
            Error::setting(format!("unknown recipe `{text}`: use fp8, fp8-row, mxfp8 or nvfp4{hint}"))
        })
    }
}

impl Product {
    pub const ALL: [Self; 3] = [Self::Forward, Self::InputGrad, Self::WeightGrad];

    /// The name in files and patterns.
    pub fn name(self) -> &'static str {
        match self {
            Self::Forward => "forward",
            Self::InputGrad => "input_grad",
            Self::WeightGrad => "weight_grad",
        }
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|product| product.name() == name)
    }
}

impl Factor {
    #[cfg(feature = "run")]
    pub fn name(self) -> &'static str {
        match self {
            Self::Input => "input",
            Self::Weight => "weight",
            Self::Gradient => "gradient",
        }
    }
}

impl NarrowFormat {
    /// The bits after the binary point, the exponent of the smallest normal number, and the largest number.
    const fn row(self) -> (u32, i32, f32) {
        match self {
            Self::E4M3 => (3, -6, 448.0),
            Self::E5M2 => (2, -14, 57344.0),
            Self::E2M1 => (1, 0, 6.0),
            Self::E8M0 => (0, -127, f32::from_bits(254 << 23)),
        }
    }

    pub const fn mantissa_bits(self) -> u32 {
        self.row().0
    }

    pub const fn min_exponent(self) -> i32 {
        self.row().1
    }

    pub const fn largest(self) -> f32 {
        self.row().2
    }

    /// The bit of a code that holds the sign. With all bits below it set, the code is a NaN if the format has one.
    pub const fn sign(self) -> u32 {
        match self {
            Self::E4M3 | Self::E5M2 => 0x80,
            Self::E2M1 => 0x8,
            Self::E8M0 => 0x100,
        }
    }

    /// The code of the nearest number, ties to even; for E8M0, of the next one up. It saturates.
    pub fn encode(self, value: f32) -> u8 {
        if value.is_nan() {
            return (self.sign() - 1) as u8;
        }
        let magnitude = f64::from(value.abs().min(self.largest()));
        let exponent = ((magnitude.to_bits() >> 52) as i32 - 1023).max(self.min_exponent());
        let steps = magnitude / power_of_two(exponent - self.mantissa_bits() as i32);
        let binades = (exponent - self.min_exponent()) as u32;
        match self {
            Self::E8M0 => binades as u8 + u8::from(steps > 1.0),
            _ => {
                let sign = if value.is_sign_negative() { self.sign() } else { 0 };
                (sign + (binades << self.mantissa_bits()) + steps.round_ties_even() as u32) as u8
            }
        }
    }

    pub fn decode(self, code: u8) -> f32 {
        let (bits, rest) = (self.mantissa_bits(), u32::from(code) & (self.sign() - 1));
        let magnitude = match (self, rest) {
            (Self::E5M2, 0x7c) => f64::INFINITY,
            (Self::E4M3, 0x7f) | (Self::E5M2, 0x7d..) | (Self::E8M0, 0xff) => f64::NAN,
            (Self::E8M0, _) => power_of_two(rest as i32 + self.min_exponent()),
            _ => {
                let binades = (rest >> bits).saturating_sub(1);
                f64::from(rest - (binades << bits))
                    * power_of_two(self.min_exponent() + binades as i32 - bits as i32)
            }
        };
        (if u32::from(code) & self.sign() == 0 { magnitude } else { -magnitude }) as f32
    }

    /// What a code would hold of the value. A NaN stays one, even in a format that has none.
    pub fn round(self, value: f32) -> f32 {
        if value.is_nan() { value } else { self.decode(self.encode(value)) }
    }
}

fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}

impl fmt::Display for NarrowFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::NarrowFormat::*;

    /// The expected codes are those of onnx's saturating casts.
    #[test]
    fn casts_are_the_oracles() {
        let file = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/narrow/casts.safetensors");
        let oracle = crate::read_tensors(file).unwrap();
        let same = |ours: f32, theirs: f64| {
            ours.to_bits() == (theirs as f32).to_bits() || ours.is_nan() && theirs.is_nan()
        };
        for (format, rule) in [(E4M3, "saturated"), (E5M2, "saturated"), (E2M1, "saturated"), (E8M0, "up")] {
            let of = |part: &str| oracle[&format!("{format}.{part}").to_lowercase()].to_f64();
            let numbers = of("decoded");
            for (code, &number) in numbers.iter().enumerate() {
                assert!(same(format.decode(code as u8), number), "{format}: code {code}");
            }
            for (input, code) in of("input").into_iter().zip(of(rule)) {
                let ours = format.decode(format.encode(input as f32));
                assert!(same(ours, numbers[code as usize]), "{format}: {input:e} gives {ours:e}");
            }
        }
    }
}
