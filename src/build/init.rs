//! Initialisers, as ops of the startup program.

use crate::ir::{DType, Op, TensorType};
use crate::ops::OpResult;

/// How startup fills a parameter.
///
/// Fans follow Paddle's layouts: a matrix is `[inputs, outputs]`, and a filter `[outputs, inputs, ...]`.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub enum Init {
    /// One value everywhere.
    Constant(f64),
    /// Uniform between a lower and an upper bound.
    Uniform(f64, f64),
    /// Normal, with a mean and a standard deviation.
    Normal(f64, f64),
    /// Uniform with variance `2 / (fan_in + fan_out)`.
    Xavier,
    /// Normal with variance `2 / fan_in`, for a layer before a ReLU.
    Kaiming,
}

impl Init {
    /// torch's default for the weights and biases of linear and convolution layers.
    pub(super) fn for_layer(fan_in: f64) -> Self {
        Self::within(fan_in.sqrt().recip())
    }

    fn within(bound: f64) -> Self {
        Self::Uniform(-bound, bound)
    }

    /// The op that fills a tensor of this type, lacking its output.
    pub(super) fn op(self, ty: &TensorType) -> OpResult<Op> {
        let shaped = |kind| Op::new(kind).attr("shape", ty.shape.clone()).attr("dtype", ty.dtype);
        let fits = |number: f64| (number as f32).is_finite() && ty.dtype.round(number).is_finite();
        let (fan_in, fan_out) = fans(&ty.shape);
        match self {
            Self::Constant(value) if fits(value) => {
                let fill = shaped("fill_constant").attr("value", value as f32);
                // `value` is fp32, so wider numbers travel as text.
                let is_wider = ty.dtype.widened() != DType::Fp32 && f64::from(value as f32) != value;
                Ok(if is_wider { fill.attr("str_value", value.to_string()) } else { fill })
            }
            Self::Uniform(low, high) if fits(low) && fits(high) && low < high => {
                Ok(shaped("uniform_random").attr("min", low as f32).attr("max", high as f32))
            }
            Self::Normal(mean, deviation) if fits(mean) && fits(deviation) && deviation >= 0.0 => {
                Ok(shaped("gaussian_random").attr("mean", mean as f32).attr("std", deviation as f32))
            }
            Self::Xavier => Self::within((6.0 / (fan_in + fan_out)).sqrt()).op(ty),
            Self::Kaiming => Self::Normal(0.0, (2.0 / fan_in).sqrt()).op(ty),
            _ => Err(format!(
                "{self:?} cannot fill {ty}; give numbers that the dtype holds, \
                 the lower bound first, and no negative deviation"
            )),
        }
    }
}

fn fans(shape: &[i64]) -> (f64, f64) {
    let sizes: Vec<f64> = shape.iter().map(|&size| size.max(1) as f64).collect();
    match sizes[..] {
        [] => (1.0, 1.0),
        [size] => (size, size),
        [inputs, outputs] => (inputs, outputs),
        [outputs, inputs, ref window @ ..] => {
            let cells: f64 = window.iter().product();
            (inputs * cells, outputs * cells)
        }
    }
}
