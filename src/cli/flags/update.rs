//! What happens to gradients before the optimizer gets them.

use clap::Args;
use halfpass::UpdateRule;

#[derive(Debug, Args)]
#[command(next_help_heading = "Update")]
pub(in crate::cli) struct UpdateFlags {
    /// Shrink the unscaled gradients, taken as one vector, to at most this length
    #[arg(long, value_name = "N")]
    clip_norm: Option<f64>,
    /// Update once every K clean steps, on the mean of their gradients
    #[arg(long, value_name = "K")]
    accumulate: Option<u32>,
    /// Divide every gradient by this
    #[arg(long, value_name = "N")]
    grad_divisor: Option<f64>,
}

impl UpdateFlags {
    pub fn given(&self) -> [(&'static str, bool); 3] {
        [
            ("--clip-norm", self.clip_norm.is_some()),
            ("--accumulate", self.accumulate.is_some()),
            ("--grad-divisor", self.grad_divisor.is_some()),
        ]
    }

    pub fn rule(&self) -> UpdateRule {
        let mut rule = UpdateRule::default();
        rule.grad_divisor = self.grad_divisor;
        rule.accumulate = self.accumulate;
        rule.clip_norm = self.clip_norm;
        rule
    }
}
