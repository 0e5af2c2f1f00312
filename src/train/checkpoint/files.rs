//! When checkpoints are written and under which names, so that the furthest healthy one is never lost.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::path::{Path, PathBuf};

use super::{Checkpoint, Header};
use crate::error::{Error, Result};
use crate::formats::folder_of;
use crate::setting::setting;
use crate::text;

const STEP: &str = "{step}";

/// The marks in the names of the files beside a checkpoint: for a run that ended early, for a state that has
/// diverged, and for a file that would have been lost.
const RESCUE: &str = "rescue";
const DIVERGED: &str = "diverged";
const KEPT: &str = "kept";

/// Writes the checkpoints of one run.
#[derive(Debug, Clone)]
pub(crate) struct Checkpointer {
    /// May hold `{step}`.
    pattern: PathBuf,
    every: Option<u64>,
    keep: Option<usize>,
    /// A periodic checkpoint is due, but waits for a step that is not skipped.
    overdue: bool,
    /// The step and file of the last regular one.
    last: Option<(u64, PathBuf)>,
    notes: Vec<String>,
}

impl Checkpointer {
    pub fn new(pattern: &Path, every: Option<u64>, keep: Option<usize>) -> Result<Self> {
        let this =
            Self { pattern: pattern.to_owned(), every, keep, overdue: false, last: None, notes: Vec::new() };
        let name = setting("checkpoint");
        if pattern.parent().is_some_and(|folder| folder.to_string_lossy().contains(STEP)) {
            return Err(Error::setting(format!(
                "{name}: put {STEP} in the file's name, not in its folder's"
            )));
        }
        if keep.is_some() && this.prefix().is_none() {
            let keep = setting("checkpoint_keep");
            return Err(Error::setting(format!("{keep} needs {STEP} in the name given to {name}")));
        }
        Ok(this)
    }

    /// Whether a checkpoint of this run could come to lie at `path`.
    pub fn may_write(&self, path: &Path, same_file: fn(&Path, &Path) -> bool) -> bool {
        let own = self.path(path.file_name().and_then(|name| self.step_in(name)).unwrap_or(0));
        [beside(&own, RESCUE), beside(&own, DIVERGED), own].iter().any(|own| same_file(own, path))
    }

    /// Whether to write after `step` steps. A run that is only skipping must not overwrite its one checkpoint.
    pub fn is_due(&mut self, step: u64, skipped: bool) -> bool {
        self.overdue |= self.every.is_some_and(|every| step.is_multiple_of(every));
        let waits = skipped && self.prefix().is_none() && self.pattern.exists();
        !waits && std::mem::take(&mut self.overdue)
    }

    /// What has become of other files since the last call.
    pub fn take_notes(&mut self) -> Vec<String> {
        std::mem::take(&mut self.notes)
    }

    /// Writes a regular checkpoint, and returns where. One that has diverged replaces and removes no healthy one.
    pub fn write(&mut self, checkpoint: &Checkpoint) -> Result<PathBuf> {
        let path = self.path(checkpoint.step());
        if checkpoint.has_diverged() {
            return self.replace(beside(&path, DIVERGED), checkpoint);
        }
        let path = self.replace(path, checkpoint)?;
        self.last = Some((checkpoint.step(), path.clone()));
        if checkpoint.progress().skips_in_a_row == 0 {
            self.remove_old(checkpoint);
        }
        Ok(path)
    }

    /// Saves a run that ends early, beside the last good checkpoint, and returns where.
    pub fn rescue(&mut self, checkpoint: &Checkpoint) -> Result<PathBuf> {
        let path = self.path(checkpoint.step());
        match &self.last {
            Some((step, written)) if *step == checkpoint.step() => Ok(written.clone()),
            _ if checkpoint.has_diverged() => self.write(checkpoint),
            _ => self.replace(if path.exists() { beside(&path, RESCUE) } else { path }, checkpoint),
        }
    }

    /// Writes to `path`. What is there gets a second name first, unless the checkpoint supersedes it.
    fn replace(&mut self, path: PathBuf, checkpoint: &Checkpoint) -> Result<PathBuf> {
        let held = match Header::read(&path) {
            _ if !fs::metadata(&path).is_ok_and(|file| file.is_file() && file.len() > 0) => None,
            Ok(old) => checkpoint.would_lose(&old),
            Err(_) => Some("no checkpoint that this release reads".to_owned()),
        };
        let Some(held) = held else { return checkpoint.write(&path).map(|()| path) };
        let mut kept = beside(&path, KEPT);
        for number in 2.. {
            if kept.symlink_metadata().is_err() {
                break;
            }
            kept = beside(&path, &format!("{KEPT}-{number}"));
        }
        // The name never stands empty, so that a run which is killed here still resumes.
        let linked = path
            .canonicalize()
            .and_then(|old| fs::hard_link(&old, &kept).or_else(|_| fs::copy(&old, &kept).map(drop)));
        let failed = |error: std::io::Error| {
            let message = format!("it holds {held}, and cannot be kept as {}: {error}", kept.display());
            Error::file(&path, message).with_source(error)
        };
        linked
            .map_err(failed)
            .and_then(|()| checkpoint.write(&path))
            .inspect_err(|_| drop(fs::remove_file(&kept)))?;
        self.notes.push(format!("{} held {held}; that file is now {}", path.display(), kept.display()));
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

    /// The file's name before `{step}`.
    fn prefix(&self) -> Option<&str> {
        Some(self.pattern.file_name()?.to_str()?.split_once(STEP)?.0)
    }

    /// The step whose checkpoint has this name.
    fn step_in(&self, name: &OsStr) -> Option<u64> {
        let rest = name.to_str()?.strip_prefix(self.prefix()?)?;
        let mut numbers = (1..=rest.len()).map_while(|end| rest.get(..end)?.parse::<u64>().ok());
        numbers.find(|&number| self.path(number).file_name() == Some(name))
    }

    /// Keeps the newest of the checkpoints that `newest` supersedes, those of the runs that this one resumes included.
    fn remove_old(&mut self, newest: &Checkpoint) {
        let Some(keep) = self.keep else { return };
        let entries = fs::read_dir(folder_of(&self.pattern)).into_iter().flatten().flatten();
        let mut steps: Vec<u64> = entries.filter_map(|entry| self.step_in(&entry.file_name())).collect();
        // A file that merely has such a name is not ours to remove, or to count.
        let is_superseded = |old: &Header| newest.would_lose(old).is_none();
        steps.retain(|&step| {
            Header::read(&self.path(step)).is_ok_and(|old| old.step == step && is_superseded(&old))
        });
        steps.sort_unstable();
        for old in Vec::from_iter(steps.into_iter().rev().skip(keep).map(|step| self.path(step))) {
            let failure = fs::remove_file(&old).err();
            self.notes.extend(failure.map(|error| format!("{}: cannot remove it: {error}", old.display())));
        }
    }
}

impl Checkpoint {
    /// What would be lost if this took the place of `old`.
    fn would_lose(&self, old: &Header) -> Option<String> {
        let new = &self.run;
        if old.diverged {
            None
        } else if new.diverged || new.step < old.step || new.progress.applied < old.progress.applied {
            Some(format!("a run that got further, to {}", text::count(old.step, "step")))
        } else {
            old.program.difference(&new.program).map(|_| "a run of another model or optimizer".to_owned())
        }
    }

    /// A note for one who resumes from this file, if a healthy one beside it has got further.
    pub(crate) fn further(&self) -> Option<String> {
        let path = self.path()?;
        let entries = fs::read_dir(folder_of(path)).ok()?.flatten();
        let others = entries.map(|entry| path.with_file_name(entry.file_name()));
        let read = |other: PathBuf| Some((Header::read(&other).ok()?, other));
        let (run, other) = (others.filter(|other| unmarked(other) == unmarked(path)).filter_map(read))
            .filter(|(run, _)| !run.diverged && run.step > self.step())
            .filter(|(run, _)| run.program.difference(&self.run.program).is_none())
            .max_by_key(|(run, _)| run.step)?;
        Some(format!("{} is from a run that got further, to {} steps", other.display(), run.step))
    }
}

/// The parts of a file's name that are no marks of ours.
fn unmarked(path: &Path) -> Vec<&str> {
    let is_mark = |part: &str| {
        [RESCUE, DIVERGED, KEPT].contains(&part.trim_end_matches(char::is_numeric).trim_end_matches('-'))
    };
    path.file_name()
        .and_then(OsStr::to_str)
        .unwrap_or_default()
        .split('.')
        .filter(|part| !is_mark(part))
        .collect()
}

/// `run.safetensors` with the mark `rescue` is `run.rescue.safetensors`.
fn beside(path: &Path, mark: &str) -> PathBuf {
    let mut extension = OsString::from(mark);
    if let Some(own) = path.extension() {
        extension.push(".");
        extension.push(own);
    }
    path.with_extension(extension)
}
