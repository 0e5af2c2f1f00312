//! Why half precision fails, and what to do about it.

use std::fmt;

use crate::ir::DType;
use crate::setting::{setting, setting_at};

/// Its `Display` opens a diagnosis.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Cause {
    BadData,
    BadWeights,
    ForwardOverflow,
    ScaleTooHigh,
    BackwardOverflow,
    GradientsLost,
    Constant,
    PrecisionLost,
    UpdatesLost,
    StateLost,
    UpdateNotFinite,
    /// These two are a recipe's.
    Outlier,
    TooFewBits,
    /// The program fails without any rewrite.
    NotFiniteInFp32,
}

impl Cause {
    /// The name in JSON.
    pub fn key(self) -> &'static str {
        match self {
            Self::BadData => "bad_data",
            Self::BadWeights => "bad_weights",
            Self::ForwardOverflow => "forward_overflow",
            Self::ScaleTooHigh => "scale_too_high",
            Self::BackwardOverflow => "backward_overflow",
            Self::GradientsLost => "gradients_lost",
            Self::Constant => "constant",
            Self::PrecisionLost => "precision_lost",
            Self::UpdatesLost => "updates_lost",
            Self::StateLost => "state_lost",
            Self::UpdateNotFinite => "update_not_finite",
            Self::Outlier => "outlier",
            Self::TooFewBits => "too_few_bits",
            Self::NotFiniteInFp32 => "not_finite_in_fp32",
        }
    }

    /// What to do about it, when the op at fault has the type `kind` and computes in `dtype`.
    pub fn remedy(self, kind: &str, dtype: Option<DType>) -> String {
        let kind = kind.trim_end_matches("_grad");
        let ops = if kind == "cast" { "the ops around it" } else { kind };
        let keep = setting("keep_fp32");
        match self {
            Self::BadData => "Mend or remove that row".to_owned(),
            Self::BadWeights => {
                "Start from finite values that its dtype can hold, and try a lower learning rate".to_owned()
            }
            Self::ForwardOverflow | Self::BackwardOverflow if dtype.is_some_and(DType::has_short_range) => {
                format!("Use bf16, keep {ops} in fp32 ({keep}), or make the values smaller")
            }
            Self::ForwardOverflow | Self::BackwardOverflow | Self::NotFiniteInFp32 => {
                "Check the op's inputs, and try a lower learning rate".to_owned()
            }
            Self::ScaleTooHigh => {
                let [fixed, first, least] = ["loss_scale", "init_scale", "min_scale"].map(setting);
                format!("Lower {fixed}, or {first} and {least}, to that")
            }
            Self::GradientsLost => {
                format!("No loss scale suits all gradients: use bf16, or keep the op in fp32 ({keep})")
            }
            Self::Constant => format!("Keep {ops} in fp32 ({keep}), or use a milder constant"),
            Self::PrecisionLost => {
                format!("Keep the op in fp32 ({keep}), with those that need its digits")
            }
            Self::StateLost => format!("Keep the ops that update it in fp32 ({keep})"),
            Self::UpdateNotFinite => "Use bf16, or a lower learning rate".to_owned(),
            Self::Outlier | Self::TooFewBits => {
                format!("Keep the layer in half precision ({})", setting("keep_half"))
            }
            Self::UpdatesLost => {
                format!("Use {}, whose fp32 masters keep small updates", setting_at("level", "o2"))
            }
        }
    }

    pub fn is_of_recipe(self) -> bool {
        matches!(self, Self::Outlier | Self::TooFewBits)
    }

    /// Whether it lies in the inputs or the program, so that no choice of precision helps.
    pub fn is_beyond_precision(self) -> bool {
        matches!(self, Self::BadData | Self::BadWeights | Self::NotFiniteInFp32)
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::BadData => "bad data",
            Self::BadWeights => "bad weights",
            Self::ForwardOverflow => "forward overflow, so loss scaling cannot help",
            Self::ScaleTooHigh => "loss scale too high",
            Self::BackwardOverflow => "a gradient is not finite whatever the loss scale",
            Self::GradientsLost => "gradients lost to zero",
            Self::Constant => "a constant that half precision cannot hold",
            Self::PrecisionLost => "precision lost",
            Self::UpdatesLost => "updates too small for o3",
            Self::StateLost => "state does not change as in fp32",
            Self::UpdateNotFinite => "the update is not finite",
            Self::Outlier => "an outlier under one scale with smaller values",
            Self::TooFewBits => "too few bits in too many layers",
            Self::NotFiniteInFp32 => "not finite even in fp32",
        })
    }
}
