//! The state to start from, and the state to write.

use std::cell::RefCell;
use std::path::{Path, PathBuf};

use clap::Args;

use super::{ProgramFlags, at_least_one};
use crate::cli::console::Console;
use crate::error::{Error, Result};
use crate::formats;
use crate::onnx::OnnxModel;
use crate::train::Session;
use crate::train::checkpoint::Checkpointer;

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
    pub checkpoint: Option<PathBuf>,
    /// Also write the checkpoint every N steps
    #[arg(long, value_name = "N", requires = "checkpoint", value_parser = at_least_one::<u64>)]
    checkpoint_every: Option<u64>,
    /// Keep only the newest N checkpoints; needs {step} in their name
    #[arg(long, value_name = "N", requires = "checkpoint", value_parser = at_least_one::<usize>)]
    checkpoint_keep: Option<usize>,
    /// Go on from a checkpoint: bit for bit with the same flags, or in another dtype or on another device
    #[arg(long, value_name = "FILE")]
    pub resume: Option<PathBuf>,
    /// The model that an ONNX export is made from.
    #[arg(skip)]
    original: RefCell<Option<OnnxModel>>,
}

impl StateFlags {
    pub fn checkpointer(&self) -> Result<Option<Checkpointer>> {
        let new = |pattern| Checkpointer::new(pattern, self.checkpoint_every, self.checkpoint_keep);
        self.checkpoint.as_deref().map(new).transpose()
    }

    /// Whether the run leaves any file behind.
    pub fn writes(&self) -> bool {
        self.outputs().next().is_some()
    }

    /// Finds out before training whether its results could be written, and would destroy none of `inputs`.
    pub fn check_outputs(&self, inputs: &[&Path]) -> Result<()> {
        check_distinct(&Vec::from_iter(self.outputs()), inputs)?;
        let beside_checkpoint = self.outputs().filter(|(flag, _)| *flag != "--checkpoint");
        check_distinct(&Vec::from_iter(beside_checkpoint), self.resume.as_deref().as_slice())?;
        for (flag, path) in self.outputs() {
            let is_export =
                |extension: &str| flag == "--export" && ["pdiparams", "onnx"].contains(&extension);
            let other = ["onnx", "npz", "npy", "json", "pdmodel", "pdparams", "pdiparams"];
            if let Some(extension) = other.iter().find(|it| has_extension(path, it) && !is_export(it)) {
                let formats =
                    if flag == "--export" { ".safetensors, .pdiparams or .onnx" } else { ".safetensors" };
                return Err(Error::setting(format!("{flag} writes {formats}, not .{extension}")));
            }
        }
        self.save.iter().chain(&self.export).try_for_each(|path| formats::check_writable(path))?;
        self.checkpointer()?.iter().try_for_each(Checkpointer::check_writable)
    }

    /// Reads the graph that `--export F.onnx` needs now, since its file may change while the run lasts.
    pub fn load_original(&self, program: &ProgramFlags) -> Result<()> {
        let export = self.export.as_deref().filter(|path| has_extension(path, "onnx"));
        self.original.replace(export.map(|path| program.load_onnx(path)).transpose()?);
        Ok(())
    }

    pub fn load_weights(&self, session: &mut Session) -> Result<()> {
        let Some(path) = &self.weights else { return Ok(()) };
        session.load_weights(&formats::read_tensors(path)?).map_err(|error| error.context(path.display()))
    }

    /// Writes `--save` and `--export`. If one fails, the other is still tried.
    pub fn write(&self, session: &mut Session, console: &Console) -> Result<()> {
        let saved = self.save.iter().try_for_each(|path| formats::write_tensors(path, &session.state()?));
        let exported = self.export.iter().try_for_each(|path| self.write_export(path, session, console));
        saved.and(exported)
    }

    fn write_export(&self, path: &Path, session: &mut Session, console: &Console) -> Result<()> {
        if has_extension(path, "pdiparams") {
            return session
                .export_pdiparams(path)
                .map(|notes| notes.iter().for_each(|note| console.note(note)));
        }
        let weights = session.export()?;
        match self.original.borrow_mut().as_mut() {
            Some(model) => model.set_weights(&weights).and_then(|()| model.save(path)),
            None => formats::write_tensors(path, &weights),
        }
    }

    fn outputs(&self) -> impl Iterator<Item = (&'static str, &Path)> {
        let flags = [("--save", &self.save), ("--export", &self.export), ("--checkpoint", &self.checkpoint)];
        flags.into_iter().filter_map(|(flag, path)| Some((flag, path.as_deref()?)))
    }
}

/// Refuses flags that would write the same file, or write over one of `inputs`.
pub(in crate::cli) fn check_distinct(outputs: &[(&str, &Path)], inputs: &[&Path]) -> Result<()> {
    for (index, &(flag, path)) in outputs.iter().enumerate() {
        let shown = path.display();
        if let Some((other, _)) = outputs[..index].iter().find(|(_, other)| same_file(path, other)) {
            return Err(Error::setting(format!(
                "{other} and {flag} both write {shown}; give each its own file"
            )));
        }
        if inputs.iter().any(|input| same_file(path, input)) {
            return Err(Error::setting(format!(
                "{flag} would overwrite the input {shown}; give another file"
            )));
        }
    }
    Ok(())
}

fn has_extension(path: &Path, extension: &str) -> bool {
    path.extension().is_some_and(|own| own.eq_ignore_ascii_case(extension))
}

fn same_file(one: &Path, other: &Path) -> bool {
    let resolved = |path: &Path| path.canonicalize().or_else(|_| std::path::absolute(path)).ok();
    resolved(one).is_some_and(|one| Some(one) == resolved(other))
}
