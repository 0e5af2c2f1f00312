//! Stochastic rounding: up or down at random, so that the mean is exact.

use super::{Form, Lower, OpDef};
use crate::ir::{DType, NarrowFormat};
use crate::kernel::{Expr, Ty, Unary};

/// Random ops count their streams from 0. These lie far above, so that dropout keeps its masks.
const GRADIENT_STREAMS: u32 = 2 << 30;
const STATE_STREAMS: u32 = 3 << 30;

/// The random numbers for the rounding of one tensor.
#[derive(Clone)]
pub(super) struct Noise {
    key: Expr,
    stream: u32,
}

impl Noise {
    pub fn of_gradient(cx: &Lower, stream: u32) -> Self {
        Self { key: cx.random_key(), stream: GRADIENT_STREAMS + stream }
    }

    /// Rounds a tensor of `shape` to a format with these `mantissa_bits` and this exponent of its least normal number.
    pub fn round(&self, value: &Expr, shape: &[usize], mantissa_bits: i32, min_exponent: i32) -> Expr {
        let above = value.unary(Unary::Narrow(NarrowFormat::E8M0)).max(2f64.powi(min_exponent + 1));
        let step = above * 2f64.powi(-1 - mantissa_bits);
        let steps = value / &step;
        let below = steps.floor();
        // Adding the noise instead would round, and now and then move a number that the format holds.
        let goes_up = Expr::random(self.key.clone(), self.stream, shape).lt(steps - &below);
        (below + goes_up.to(Ty::F32)) * step
    }
}

pub(super) fn stochastic_round() -> OpDef {
    let summary = "Converts fp32 to the half type `out_dtype`, up or down at random so that the mean is exact. \
                   Each `stream` has its own random numbers, which are the same on all ranks.";
    OpDef::new("stochastic_round", summary)
        .not_in_paddle2()
        .same_on_all_ranks()
        .linear_form(Form::Cast)
        .input("X")
        .output("Out")
        .attr("out_dtype", DType::Bf16)
        .attr("stream", 0)
        .shape_rule(|cx| {
            let (x, dtype) = (cx.input("X")?, cx.dtype("out_dtype")?);
            if x.dtype != DType::Fp32 || !dtype.is_half() {
                return Err(format!("it cannot take {} to {dtype}; use `cast`", cx.describe("X")));
            }
            if !(0..1 << 30).contains(&cx.int("stream")) {
                return Err("`stream` must be from 0 to 2^30 - 1".to_owned());
            }
            cx.set("Out", x.with_dtype(dtype));
            Ok(())
        })
        .lowering(|cx| {
            let x = cx.input("X")?;
            let out = cx.output_like("Out", &x)?;
            let format = out.dtype.format_or_fp32();
            let noise = Noise { key: cx.random_key(), stream: STATE_STREAMS + cx.int("stream") as u32 };
            cx.emit.map(
                &out,
                noise.round(&Expr::load(&x), &x.shape, format.mantissa_bits, format.min_exponent()),
            );
            Ok(())
        })
}
