//! When checkpoints are written, under which names, and which old ones are removed.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};

use super::Checkpoint;
use crate::error::{Error, Result};
use crate::formats;

const STEP: &str = "{step}";

/// Writes the checkpoints of one run.
#[derive(Debug, Clone)]
pub(crate) struct Checkpointer {
    /// May hold `{step}`.
    pattern: PathBuf,
    every: Option<u64>,
    keep: Option<usize>,
    /// A periodic checkpoint is due, but waits for a step that is not skipped.
    overdue: bool,
    /// The step and file of the last one written.
    last: Option<(u64, PathBuf)>,
}

impl Checkpointer {
    pub fn new(pattern: &Path, every: Option<u64>, keep: Option<usize>) -> Result<Self> {
        let this = Self { pattern: pattern.to_owned(), every, keep, overdue: false, last: None };
        if pattern.parent().is_some_and(|folder| folder.to_string_lossy().contains(STEP)) {
            return Err(Error::setting("--checkpoint: put {step} in the file's name, not in its folder's"));
        }
        if keep.is_some() && this.name_parts().is_none() {
            return Err(Error::setting("--checkpoint-keep needs {step} in the name given to --checkpoint"));
        }
        Ok(this)
    }

    pub fn check_writable(&self) -> Result<()> {
        formats::check_writable(&self.path(0))
    }

    /// Whether to write after `step` steps. A run that is only skipping must not overwrite its one checkpoint.
    pub fn is_due(&mut self, step: u64, skipped: bool) -> bool {
        self.overdue |= self.every.is_some_and(|every| step.is_multiple_of(every));
        let waits = skipped && self.name_parts().is_none() && self.pattern.exists();
        !waits && std::mem::take(&mut self.overdue)
    }

    /// Writes a regular checkpoint, and returns where. One with non-finite values replaces and removes none.
    pub fn write(&mut self, checkpoint: &Checkpoint) -> Result<PathBuf> {
        if checkpoint.diverged {
            return self.rescue(checkpoint);
        }
        let path = self.write_to(self.path(checkpoint.step()), checkpoint)?;
        if checkpoint.progress().skips_in_a_row == 0 {
            self.remove_old(checkpoint.step())?;
        }
        Ok(path)
    }

    /// Saves a run that ends early, beside the last good checkpoint, and returns where.
    pub fn rescue(&mut self, checkpoint: &Checkpoint) -> Result<PathBuf> {
        let path = self.path(checkpoint.step());
        self.write_to(if path.exists() { rescue_path(&path) } else { path }, checkpoint)
    }

    fn write_to(&mut self, path: PathBuf, checkpoint: &Checkpoint) -> Result<PathBuf> {
        if let Some((_, written)) = self.last.as_ref().filter(|(step, _)| *step == checkpoint.step()) {
            return Ok(written.clone());
        }
        checkpoint.write(&path)?;
        self.last = Some((checkpoint.step(), path.clone()));
        Ok(path)
    }

    fn path(&self, step: u64) -> PathBuf {
        match self.pattern.file_name().and_then(OsStr::to_str) {
            Some(name) if name.contains(STEP) => {
                self.pattern.with_file_name(name.replace(STEP, &step.to_string()))
            }
            _ => self.pattern.clone(),
        }
    }

    /// The file's name before and after `{step}`.
    fn name_parts(&self) -> Option<(&str, &str)> {
        self.pattern.file_name()?.to_str()?.split_once(STEP)
    }

    /// Keeps the newest of the checkpoints up to `step`, those of the runs that this one resumes included.
    fn remove_old(&self, step: u64) -> Result<()> {
        let (Some(keep), Some((prefix, _))) = (self.keep, self.name_parts()) else { return Ok(()) };
        let folder = self.pattern.parent().filter(|it| !it.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let step_of = |entry: fs::DirEntry| {
            let name = entry.file_name();
            let rest = name.to_str()?.strip_prefix(prefix)?;
            let mut numbers = (1..=rest.len()).map_while(|end| rest.get(..end)?.parse::<u64>().ok());
            numbers.find(|&number| number <= step && self.path(number).file_name() == Some(&name))
        };
        let entries = fs::read_dir(folder).map_err(|error| Error::file(folder, error))?;
        let mut steps: Vec<u64> = entries.flatten().filter_map(step_of).collect();
        steps.sort_unstable();
        for old in steps.into_iter().rev().skip(keep).map(|step| self.path(step)) {
            // A file that merely has such a name is not ours to remove.
            let metadata = formats::read_safetensors_metadata(&old).unwrap_or_default();
            if metadata.get("format").is_some_and(|format| format == super::FORMAT) {
                fs::remove_file(&old)
                    .map_err(|error| Error::file(&old, format!("cannot remove it: {error}")))?;
            }
        }
        Ok(())
    }
}

/// Where a run that ends early saves when `path` is taken: `run.safetensors` gives `run.rescue.safetensors`.
pub(crate) fn rescue_path(path: &Path) -> PathBuf {
    let mut extension = std::ffi::OsString::from("rescue");
    if let Some(own) = path.extension() {
        extension.push(".");
        extension.push(own);
    }
    path.with_extension(extension)
}
