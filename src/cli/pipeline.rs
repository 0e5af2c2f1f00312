//! The passes that commands share, in their order: loss and optimizer, update rule, mixed precision.

use clap::Args;

use super::flags::{MinimizeFlags, UpdateFlags, refuse};
use crate::error::Result;
use crate::ir::Program;
use crate::passes::Pass;

/// The passes ahead of the rewrite. Commands apply that themselves, once or for each of several modes.
#[derive(Debug, Args)]
pub(super) struct Pipeline {
    #[command(flatten)]
    minimize: MinimizeFlags,
    #[command(flatten)]
    update: UpdateFlags,
}

impl Pipeline {
    /// Finds the usage errors that show without reading the program.
    pub fn check(&self) -> Result<()> {
        self.minimize.check()?;
        self.update.rule().check()
    }

    /// Refuses every flag, for an output that can hold only a forward pass.
    pub fn refuse_all(&self, reason: &str) -> Result<()> {
        refuse(&[self.minimize.additions(), self.update.given()].concat(), reason)
    }

    /// Whether the update divides the gradients, in place of a mean over ranks.
    pub fn has_divisor(&self) -> bool {
        self.update.rule().grad_divisor.is_some()
    }

    /// Makes the program that goes into the rewrite. Whatever takes it next verifies it.
    pub fn apply(&self, program: &mut Program) -> Result<()> {
        self.minimize.apply(program)?;
        self.update.rule().run(program)
    }
}
