//! The flags of the passes ahead of the rewrite, which all commands with a pipeline share.

use clap::Args;
use halfpass::{Pipeline, Result};

use super::minimize::MinimizeFlags;
use super::refuse;
use super::update::UpdateFlags;

#[derive(Debug, Args)]
pub(in crate::cli) struct PipelineFlags {
    #[command(flatten)]
    pub minimize: MinimizeFlags,
    #[command(flatten)]
    update: UpdateFlags,
}

impl PipelineFlags {
    /// Finds the usage errors that show without reading the program.
    pub fn pipeline(&self) -> Result<Pipeline> {
        let mut pipeline = Pipeline::default();
        self.minimize.fill(&mut pipeline)?;
        pipeline.update = self.update.rule();
        pipeline.check().map(|()| pipeline)
    }

    /// Refuses every flag, for an output that can hold only a forward pass.
    pub fn refuse_all(&self, reason: &str) -> Result<()> {
        refuse(&self.minimize.given(), reason).and(refuse(&self.update.given(), reason))
    }
}
