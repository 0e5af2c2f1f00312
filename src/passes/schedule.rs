//! Learning-rate schedules, as ops inside the program.

use std::f64::consts::PI;
use std::str::FromStr;

use super::edit::{Editor, scale, unary};
use crate::error::{Error, Result};
use crate::ir::{DType, Op};
use crate::setting::setting;

/// How the learning rate falls after any warm-up. Only updates that are applied count, warm-up included.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Schedule {
    /// It stays.
    #[default]
    Constant,
    /// In a straight line, to reach 0 after this many updates.
    Linear(u64),
    /// Along half a cosine wave, to reach 0 after this many updates.
    Cosine(u64),
}

impl FromStr for Schedule {
    type Err = Error;

    /// Reads `constant`, `linear:N` or `cosine:N`.
    fn from_str(text: &str) -> Result<Self> {
        let lower = text.to_ascii_lowercase();
        match lower.split_once(':').map(|(kind, updates)| (kind, updates.parse())) {
            None if lower == "constant" => Ok(Self::Constant),
            Some(("linear", Ok(updates))) => Ok(Self::Linear(updates)),
            Some(("cosine", Ok(updates))) => Ok(Self::Cosine(updates)),
            _ => Err(Error::setting(format!(
                "unknown {} `{text}`: use constant, linear:N or cosine:N",
                setting("lr_schedule")
            ))),
        }
    }
}

impl Schedule {
    pub(super) fn end(self) -> Option<u64> {
        match self {
            Self::Constant => None,
            Self::Linear(updates) | Self::Cosine(updates) => Some(updates),
        }
    }

    /// Appends ops that write this update's rate to `rate` and count the update.
    ///
    /// Update `t`, from 0, gets `peak * (t + 1) / warmup` until the warm-up ends.
    pub(super) fn append(self, editor: &mut Editor, rate: &str, peak: f64, warmup: u64) {
        let counter = editor.state("lr_step_0", editor.ty(rate).with_dtype(DType::Int64), 0.0);
        let step = editor.converted(&counter, DType::Fp32);
        let within_unit = |x: &str| -> Op { unary("clip", x).attr("min", 0.0f32).attr("max", 1.0f32) };
        let mut factors = Vec::new();
        if warmup > 0 {
            let ramp = editor
                .apply("lr_ramp", scale(&step, 1.0 / warmup as f64, 1.0).attr("bias_after_scale", false));
            factors.push(editor.apply("lr_warmup", within_unit(&ramp)));
        }
        if let Some(end) = self.end() {
            let since_warmup = scale(&step, 1.0 / (end - warmup) as f64, -(warmup as f64));
            let progress = editor.apply("lr_elapsed", since_warmup.attr("bias_after_scale", false));
            let progress = editor.apply("lr_progress", within_unit(&progress));
            let decay = if let Self::Cosine(_) = self {
                let angle = editor.apply("lr_angle", scale(&progress, PI, 0.0));
                scale(&editor.apply("lr_cosine", unary("cos", &angle)), 0.5, 0.5)
            } else {
                scale(&progress, -1.0, 1.0)
            };
            factors.push(editor.apply("lr_decay", decay));
        }
        let product = factors
            .into_iter()
            .reduce(|a, b| editor.apply("lr_factor", super::edit::binary("elementwise_mul", &a, &b)));
        let factor = editor.converted(&product.unwrap_or(step), editor.ty(rate).dtype);
        editor.push(scale(&factor, peak, 0.0).output("Out", rate));
        editor.push(unary("increment", &counter).output("Out", &counter));
    }
}
