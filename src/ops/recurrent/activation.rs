//! The functions that a cell applies to its gates, under ONNX's names.

use crate::kernel::Expr;
use crate::ops::OpResult;
use crate::ops::activation::{sigmoid, softplus};

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Activation {
    Relu,
    Tanh,
    Sigmoid,
    Softsign,
    Softplus,
    LeakyRelu(f64),
    ThresholdedRelu(f64),
    Elu(f64),
    Affine(f64, f64),
    ScaledTanh(f64, f64),
    HardSigmoid(f64, f64),
}

impl Activation {
    pub fn named(
        name: &str,
        alphas: &mut impl Iterator<Item = f32>,
        betas: &mut impl Iterator<Item = f32>,
    ) -> OpResult<Self> {
        let mut alpha = |default: f32| f64::from(alphas.next().unwrap_or(default));
        let mut beta = |default: f32| f64::from(betas.next().unwrap_or(default));
        Ok(match name.to_ascii_lowercase().as_str() {
            "relu" => Self::Relu,
            "tanh" => Self::Tanh,
            "sigmoid" => Self::Sigmoid,
            "softsign" => Self::Softsign,
            "softplus" => Self::Softplus,
            "leakyrelu" => Self::LeakyRelu(alpha(0.01)),
            "thresholdedrelu" => Self::ThresholdedRelu(alpha(1.0)),
            "elu" => Self::Elu(alpha(1.0)),
            "affine" => Self::Affine(alpha(1.0), beta(0.0)),
            "scaledtanh" => Self::ScaledTanh(alpha(1.0), beta(1.0)),
            "hardsigmoid" => Self::HardSigmoid(alpha(0.2), beta(0.5)),
            _ => return Err(format!("`activations` cannot hold {name:?}; use one of ONNX's, such as Tanh")),
        })
    }

    /// The value at `x`, and the slope there.
    pub fn at(self, x: &Expr) -> (Expr, Expr) {
        let number = |value: f64| Expr::from(value).to(x.ty());
        match self {
            Self::Relu => (x.max(0.0), x.gt(0.0).to(x.ty())),
            Self::Tanh => (x.tanh(), 1.0 - x.tanh() * x.tanh()),
            Self::Sigmoid => (sigmoid(x), sigmoid(x) * (1.0 - sigmoid(x))),
            Self::Softsign => (x / (x.abs() + 1.0), 1.0 / ((x.abs() + 1.0) * (x.abs() + 1.0))),
            Self::Softplus => (softplus(x), sigmoid(x)),
            Self::LeakyRelu(alpha) => {
                let slope = x.lt(0.0).select(number(alpha), 1.0);
                (x * &slope, slope)
            }
            Self::ThresholdedRelu(alpha) => (x.le(alpha).select(0.0, x), x.gt(alpha).to(x.ty())),
            Self::Elu(alpha) => {
                (x.lt(0.0).select((x.exp() - 1.0) * alpha, x), x.lt(0.0).select(x.exp() * alpha, 1.0))
            }
            Self::Affine(alpha, beta) => (x * alpha + beta, number(alpha)),
            Self::ScaledTanh(alpha, beta) => {
                let (value, slope) = Self::Tanh.at(&(x * beta));
                (value * alpha, slope * (alpha * beta))
            }
            Self::HardSigmoid(alpha, beta) => {
                let line = x * alpha + beta;
                (line.max(0.0).min(1.0), line.gt(0.0).and(line.lt(1.0)).select(number(alpha), 0.0))
            }
        }
    }
}
