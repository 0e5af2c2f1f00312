//! Checkpoints: all that a run needs to go on, in one safetensors file.
//!
//! The tensors are the program's persistables. The rest is JSON in the file's metadata, beside a checksum of
//! both. Random numbers and the order of the data follow from the seed and the step, so they need no state.

mod identity;
mod schedule;

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};

use self::identity::Identity;
pub(crate) use self::schedule::{Checkpointer, rescue_path};
use super::Session;
use super::trainer::{DataOrder, Progress};
use crate::error::{Error, ErrorKind, Result};
use crate::formats;
use crate::ir::Tensor;

const FORMAT: &str = "halfpass-checkpoint";
const VERSION: u32 = 1;

/// A run's state after some step.
pub(crate) struct Checkpoint {
    tensors: BTreeMap<String, Tensor>,
    run: Run,
    /// A trainable parameter is not finite, so the run cannot usefully go on from here.
    pub diverged: bool,
}

/// The `run` entry of the metadata. Within a version it may only gain optional keys.
#[derive(Debug, Serialize, Deserialize)]
struct Run {
    step: u64,
    seed: u64,
    progress: Progress,
    data: DataOrder,
    program: Identity,
    /// The bits of each setting's `f64`, as startup made it.
    settings: BTreeMap<String, u64>,
}

impl Checkpoint {
    pub fn capture(session: &mut Session, progress: Progress, data: DataOrder) -> Result<Self> {
        if session.spoiled {
            return Err(Error::new(ErrorKind::Training, "the step that failed may have changed the state"));
        }
        let mut tensors = session.state()?;
        tensors.extend(session.unrounded.clone());
        tensors.extend(session.sums_of_other_ranks()?);
        let settings = session.settings.iter().map(|(name, value)| (name.clone(), value.to_bits())).collect();
        let (step, seed, program) = (session.step, session.options.seed, Identity::of(session));
        let trained = session.program.params().filter(|var| var.is_trainable());
        let diverged =
            trained.filter_map(|var| tensors.get(&var.name)).any(|it| !it.values().all(f64::is_finite));
        Ok(Self { tensors, run: Run { step, seed, progress, data, program, settings }, diverged })
    }

    /// Replaces the file in one step, once the new one is on the disk.
    pub fn write(&self, path: &Path) -> Result<()> {
        let run = serde_json::to_string(&self.run).map_err(|error| Error::file(path, error))?;
        let metadata = [
            ("format", FORMAT.to_owned()),
            ("version", VERSION.to_string()),
            ("checksum", checksum(&run, &self.tensors)),
            ("run", run),
        ];
        formats::write_safetensors(
            path,
            &self.tensors,
            &metadata.map(|(key, text)| (key.to_owned(), text)).into(),
        )
    }

    pub fn read(path: &Path) -> Result<Self> {
        let (tensors, metadata) = formats::read_safetensors(path)?;
        let entry = |key: &str| metadata.get(key).map_or("", String::as_str);
        if entry("format") != FORMAT {
            return Err(Error::file(path, "this holds tensors but is no checkpoint; load it with --weights"));
        }
        if entry("version") != VERSION.to_string() {
            let found = entry("version");
            let message =
                format!("this is a version {found} checkpoint, and this release reads version {VERSION}");
            return Err(Error::file(path, format!("{message}; use the release that wrote it")));
        }
        if entry("checksum") != checksum(entry("run"), &tensors) {
            return Err(Error::file(
                path,
                "the checksum does not match, so the file is damaged; use another checkpoint",
            ));
        }
        let run = serde_json::from_str(entry("run"))
            .map_err(|error| Error::file(path, format!("the checkpoint's metadata is invalid: {error}")))?;
        Ok(Self { tensors, run, diverged: false })
    }

    pub fn step(&self) -> u64 {
        self.run.step
    }

    pub fn seed(&self) -> u64 {
        self.run.seed
    }

    pub fn progress(&self) -> Progress {
        self.run.progress
    }

    pub fn data(&self) -> DataOrder {
        self.run.data
    }

    /// The loss scale that the run had reached.
    pub fn loss_scale(&self) -> Option<f64> {
        let scaler = self.run.program.scaler.iter().filter_map(|name| self.tensors.get(name));
        scaler.filter(|tensor| tensor.dtype().is_float()).find_map(|tensor| tensor.values().next())
    }

    /// Puts only the step, the parameters and the statistics into `session`, whatever optimizer wrote them.
    pub fn restore_model(self, session: &mut Session) -> Result<()> {
        let Self { mut tensors, run, .. } = self;
        for (param, master) in &run.program.masters {
            if let Some(unrounded) = tensors.remove(master) {
                tensors.insert(param.clone(), unrounded);
            }
        }
        if let Some(var) = session.program.params().find(|var| !tensors.contains_key(&var.name)) {
            let name = &var.name;
            return Err(Error::data(format!(
                "this is a checkpoint of another program: it lacks `{name}`. Use the program that wrote it"
            )));
        }
        tensors.retain(|name, _| session.program.main.var(name).is_some_and(|var| var.is_persistable()));
        session.load_weights(&tensors)?;
        session.step = run.step;
        Ok(())
    }

    /// Puts the state into `session`, and returns a note on each way in which the run will differ.
    pub fn restore(self, session: &mut Session) -> Result<Vec<String>> {
        let Self { mut tensors, run, .. } = self;
        let (then, now) = (&run.program, Identity::of(session));
        if let Some(difference) = then.difference(&now) {
            return Err(Error::data(format!(
                "this is a checkpoint of another program: {difference}. Resume with the program and optimizer \
                 that wrote it, or carry only weights over, with --export and --weights"
            )));
        }
        let mut notes = Vec::new();
        if (&then.precision, &then.masters) != (&now.precision, &now.masters) {
            for (param, master) in &then.masters {
                if let Some(unrounded) = tensors.remove(master) {
                    tensors.insert(param.clone(), unrounded);
                }
            }
            let change = match (then.describe_precision(), now.describe_precision()) {
                (then, now) if then == now => {
                    "this run keeps other weights in fp32 than the checkpoint".to_owned()
                }
                (then, now) => format!("the checkpoint is {then} and this run is {now}"),
            };
            notes.push(format!("{change}, so the weights were rebuilt from its most precise copies"));
        }
        if then.scaler != now.scaler {
            tensors.retain(|name, _| !then.scaler.contains(name));
            notes.extend((!now.scaler.is_empty()).then(|| "the loss scale starts afresh".to_owned()));
        }
        for (name, value) in &session.settings {
            let old = run.settings.get(name).copied().map(f64::from_bits);
            if let Some(old) =
                old.filter(|old| old.to_bits() != value.to_bits() && tensors.contains_key(name))
            {
                tensors.remove(name);
                notes.push(format!("`{name}` was {} and is now {}", old as f32, *value as f32));
            }
        }
        if run.seed != session.options.seed {
            notes.push(format!("the seed was {} and is now {}", run.seed, session.options.seed));
        }
        session.pick_own_sums(&mut tensors)?;
        session.load_weights(&tensors)?;
        session.step = run.step;
        Ok(notes)
    }
}

/// CRC-32 of the `run` entry, then of each tensor's name, type and bytes, in order of name.
pub(crate) fn checksum(run: &str, tensors: &BTreeMap<String, Tensor>) -> String {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(run.as_bytes());
    for (name, tensor) in tensors {
        hasher.update(format!("\n{name}\n{}\n", tensor.ty()).as_bytes());
        hasher.update(tensor.bytes());
    }
    format!("crc32:{:08x}", hasher.finalize())
}
