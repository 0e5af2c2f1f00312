//! The files that a run writes besides its checkpoints, and the check that no output destroys another file.

use std::path::{Path, PathBuf};

use super::TrainOptions;
use crate::error::{Error, Result};
use crate::formats;
use crate::passes::require;
use crate::setting::setting;
use crate::train::Session;
use crate::train::checkpoint::{Checkpointer, is_checkpoint};

/// Finds out, before any long work, whether its outputs could be written and would destroy nothing.
///
/// Each output comes with the name of its setting. `inputs` are the files that none of them may replace.
///
/// # Errors
/// If two outputs are one file, or one is an input or a checkpoint, or cannot be written.
pub fn check_outputs(outputs: &[(&str, &Path)], inputs: &[&Path]) -> Result<()> {
    let companions =
        Vec::from_iter(outputs.iter().filter_map(|&(name, path)| Some((name, companion(path)?))));
    let outputs =
        Vec::from_iter(outputs.iter().copied().chain(companions.iter().map(|(name, it)| (*name, &**it))));
    for (index, &(name, path)) in outputs.iter().enumerate() {
        if let Some((other, _)) = outputs[..index].iter().find(|(_, other)| same_file(path, other)) {
            return Err(both_write(other, name, path));
        }
        let is_input = path.is_file() && inputs.iter().any(|input| same_file(path, input));
        if is_input || is_checkpoint(path) {
            let (name, what) = (setting(name), if is_input { "input" } else { "checkpoint" });
            return Err(Error::setting(format!(
                "{name} would overwrite the {what} {}; give another file",
                path.display()
            )));
        }
    }
    outputs[..outputs.len() - companions.len()].iter().try_for_each(|(_, path)| formats::check_writable(path))
}

/// The second file that an output of this name may need. Those of other formats see to it themselves.
fn companion(path: &Path) -> Option<PathBuf> {
    match &*formats::extension(path) {
        "pdiparams" => Some(formats::beside_pdiparams(path)),
        "onnx" => Some(path.with_added_extension("data")),
        _ => None,
    }
}

fn both_write(one: &str, other: &str, path: &Path) -> Error {
    let (one, other, path) = (setting(one), setting(other), path.display());
    Error::setting(format!("{one} and {other} both write {path}; give each its own file"))
}

fn same_file(one: &Path, other: &Path) -> bool {
    let resolved = |path: &Path| {
        let in_folder = || Some(formats::folder_of(path).canonicalize().ok()?.join(path.file_name()?));
        path.canonicalize().ok().or_else(in_folder).unwrap_or_else(|| path.to_owned())
    };
    resolved(one) == resolved(other)
}

impl TrainOptions {
    /// Finds out, before a model is loaded, whether the outputs could be written and would destroy none of `inputs`.
    ///
    /// Only a checkpoint may replace one of them, if that is a checkpoint too.
    ///
    /// # Errors
    /// As [`check_outputs`], and if an option is out of range or a file's extension names another format.
    pub fn check(&self, inputs: &[&Path]) -> Result<()> {
        let counts = [
            ("eval_every", self.eval_every),
            ("checkpoint_every", self.checkpoint_every),
            ("checkpoint_keep", self.checkpoint_keep.map(|keep| keep as u64)),
        ];
        for (name, count) in counts {
            require(count != Some(0), name, 0, "1 or more")?;
        }
        let checkpointer = self.checkpointer()?;
        let named = [("save", &self.save), ("export", &self.export), ("checkpoint", &self.checkpoint)];
        let outputs: Vec<(&str, &Path)> =
            named.iter().filter_map(|(name, path)| Some((*name, path.as_deref()?))).collect();
        for &(name, path) in &outputs {
            let (extension, own) = (formats::extension(path), setting(name));
            let is_export = name == "export" && ["pdiparams", "onnx"].contains(&&*extension);
            if !is_export
                && ["onnx", "npz", "npy", "json", "pdmodel", "pdparams", "pdiparams"].contains(&&*extension)
            {
                let formats =
                    if name == "export" { ".safetensors, .pdiparams or .onnx" } else { ".safetensors" };
                return Err(Error::setting(format!("{own} writes {formats}, not .{extension}")));
            }
            if name != "checkpoint" && checkpointer.as_ref().is_some_and(|it| it.may_write(path, same_file)) {
                return Err(both_write(name, "checkpoint", path));
            }
            if self.log_dir.iter().flat_map(|it| it.ancestors()).any(|folder| same_file(folder, path)) {
                return Err(both_write(name, "log_dir", path));
            }
        }
        // Nothing is lost when a checkpoint goes where another is, since the further one is kept.
        let (successors, others): (Vec<_>, Vec<_>) =
            outputs.into_iter().partition(|(name, path)| *name == "checkpoint" && is_checkpoint(path));
        check_outputs(&others, inputs)?;
        successors.iter().try_for_each(|(_, path)| formats::check_writable(path))
    }

    pub(super) fn checkpointer(&self) -> Result<Option<Checkpointer>> {
        if self.checkpoint.is_none() && (self.checkpoint_every.is_some() || self.checkpoint_keep.is_some()) {
            let [every, keep, name] = ["checkpoint_every", "checkpoint_keep", "checkpoint"].map(setting);
            return Err(Error::setting(format!("{every} and {keep} do nothing without {name}")));
        }
        let new = |pattern| Checkpointer::new(pattern, self.checkpoint_every, self.checkpoint_keep);
        self.checkpoint.as_deref().map(new).transpose()
    }

    /// Refuses an export that has no model to be made from.
    pub(super) fn check_export(&self) -> Result<()> {
        match self.export.as_deref().filter(|path| formats::extension(path) == "onnx" && self.onnx.is_none())
        {
            Some(path) => {
                Err(Error::setting("only an ONNX model can be written as ONNX; use .safetensors for weights")
                    .context(path.display()))
            }
            None => Ok(()),
        }
    }

    pub(super) fn writes_weights(&self) -> bool {
        self.save.is_some() || self.export.is_some()
    }

    /// Writes `save` and `export`, and returns what failed.
    pub(super) fn write_weights(&mut self, session: &mut Session, notes: &mut Vec<String>) -> Vec<Error> {
        let saved = self.save.as_ref().map(|path| formats::write_tensors(path, &session.state()?));
        let export = |path: &PathBuf| match (&*formats::extension(path), &mut self.onnx) {
            ("onnx", Some(model)) => model.set_weights(&session.export()?).and_then(|()| model.save(path)),
            ("pdiparams", _) => session.export_pdiparams(path).map(|said| notes.extend(said)),
            _ => formats::write_tensors(path, &session.export()?),
        };
        saved.into_iter().chain(self.export.as_ref().map(export)).filter_map(Result::err).collect()
    }
}
