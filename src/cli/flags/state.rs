//! The state to start from, and the state to write.

use std::path::{Path, PathBuf};

use clap::Args;
use halfpass::{Checkpoint, Result, Session, TrainOptions, escape_controls, read_tensors};

use super::{at_least_one, paths};
use crate::cli::console::Console;

#[derive(Debug, Args)]
#[command(next_help_heading = "State")]
pub(in crate::cli) struct StateFlags {
    /// Values for any parameters or other state, by name; loaded after startup
    #[arg(long, value_name = "FILE")]
    weights: Option<PathBuf>,
    /// Write every persistable variable as it is, as safetensors
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
    /// Write fp32 parameters and statistics under their original names, as .safetensors, .pdiparams or .onnx
    #[arg(long, value_name = "FILE")]
    export: Option<PathBuf>,
    /// Write all that --resume needs, at the end and when interrupted; the name may hold {step}
    #[arg(long, value_name = "FILE")]
    checkpoint: Option<PathBuf>,
    /// Also write the checkpoint every N steps
    #[arg(long, value_name = "N", requires = "checkpoint", value_parser = at_least_one::<u64>)]
    checkpoint_every: Option<u64>,
    /// Keep only the newest N checkpoints; needs {step} in their name
    #[arg(long, value_name = "N", requires = "checkpoint", value_parser = at_least_one::<usize>)]
    checkpoint_keep: Option<usize>,
    /// Go on from a checkpoint: bit for bit with the same flags, or in another dtype or on another device
    #[arg(long, value_name = "FILE")]
    resume: Option<PathBuf>,
    /// Write the loss, its scale, skips, the rate and the gradients' norm to this folder, for TensorBoard
    #[arg(long, value_name = "DIR")]
    log_dir: Option<PathBuf>,
}

impl StateFlags {
    pub fn options(&self) -> TrainOptions {
        let mut options = TrainOptions::default();
        options.save = self.save.clone();
        options.export = self.export.clone();
        options.log_dir = self.log_dir.clone();
        options.checkpoint.clone_from(&self.checkpoint);
        options.checkpoint_every = self.checkpoint_every;
        options.checkpoint_keep = self.checkpoint_keep;
        options
    }

    /// Whether the run leaves any file behind.
    pub fn writes(&self) -> bool {
        [&self.save, &self.export, &self.checkpoint, &self.log_dir].iter().any(|path| path.is_some())
    }

    /// Finds out before training whether its results could be written, and would destroy no input of another kind.
    ///
    /// `weights` came with the program. Only an export may replace them, as only weights may replace `--weights`.
    pub fn check_outputs(&self, inputs: &[&Path], weights: &[PathBuf]) -> Result<()> {
        let mut options = self.options();
        options.check(inputs)?;
        options.export = None;
        options.check(&paths(weights))?;
        options.save = None;
        options.check(&paths(&self.weights))
    }

    pub fn read_checkpoint(&self) -> Result<Option<Checkpoint>> {
        self.resume.as_ref().map(Checkpoint::read).transpose()
    }

    /// Returns whether there were any.
    pub fn load_weights(&self, session: &mut Session, console: &Console) -> Result<bool> {
        let Some(path) = &self.weights else { return Ok(false) };
        let report = session.load(&read_tensors(path)?).map_err(|error| error.context(path.display()))?;
        console.note(format_args!("{}: {report}", escape_controls(&path.to_string_lossy())));
        Ok(true)
    }
}
