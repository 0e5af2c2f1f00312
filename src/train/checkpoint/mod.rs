//! Checkpoints: all that a run needs to go on, in one safetensors file.
//!
//! The tensors are the program's persistables. The rest is JSON in the file's metadata, beside a checksum of
//! both. Random numbers and the order of the data follow from the seed and the step, so they need no state.

mod files;
mod first_release;
mod identity;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

pub(crate) use self::files::Checkpointer;
use self::identity::Identity;
use super::Session;
use super::health::{Divergence, Health, Progress};
use super::source::DataOrder;
use crate::error::{Error, ErrorKind, Result};
use crate::formats::{self, Metadata};
use crate::ir::{Tensor, Var};
use crate::setting::setting;

const FORMAT: &str = "halfpass-checkpoint";
const VERSION: u32 = 1;

/// A run's state after some step. A [`Trainer`](crate::Trainer) makes it, and resumes from it.
///
/// ```no_run
/// use halfpass::{Checkpoint, Program, Session, SessionOptions, TrainOptions, Trainer};
///
/// let checkpoint = Checkpoint::read("run.safetensors")?;
/// let mut options = SessionOptions::default();
/// options.seed = checkpoint.seed();
/// let session = Session::new(&Program::load("half.json")?, options)?;
/// Trainer::new(session, TrainOptions::default()).resume(checkpoint)?;
/// # Ok::<(), halfpass::Error>(())
/// ```
#[derive(Clone)]
pub struct Checkpoint {
    tensors: BTreeMap<String, Tensor>,
    run: Header,
    /// The file that it was read from.
    path: Option<PathBuf>,
}

/// The `run` entry of the metadata. Within a version it may only gain optional keys.
#[derive(Debug, Clone, Serialize, Deserialize)]
struct Header {
    step: u64,
    seed: u64,
    progress: Progress,
    data: DataOrder,
    program: Identity,
    /// The bits of each setting's `f64`, as startup made it.
    settings: BTreeMap<String, u64>,
    /// The state, or the loss that it gives, is not finite.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    diverged: bool,
}

impl Header {
    /// Reads no tensor, and so cannot vouch for them.
    fn read(path: &Path) -> Result<Self> {
        Self::of(path, &header_of(path)?, None)
    }

    fn of(path: &Path, metadata: &Metadata, tensors: Option<&BTreeMap<String, Tensor>>) -> Result<Self> {
        let entry = |key: &str| metadata.get(key).map_or("", String::as_str);
        let message = if entry("format") != FORMAT {
            format!("this holds tensors but is no checkpoint; load it with {}", setting("weights"))
        } else if entry("version") != VERSION.to_string() {
            format!(
                "this is a version {} checkpoint, and this release reads version {VERSION}; \
                 use the release that wrote it",
                entry("version")
            )
        } else if tensors.is_some_and(|tensors| entry("checksum") != checksum(entry("run"), tensors)) {
            "the checksum does not match, so the file is damaged; use another checkpoint".to_owned()
        } else {
            return serde_json::from_str(entry("run")).map_err(|error| {
                Error::file(path, format!("the checkpoint's metadata is invalid: {error}")).with_source(error)
            });
        };
        Err(Error::file(path, message))
    }
}

/// The metadata of a regular file. A pipe would be used up.
fn header_of(path: &Path) -> Result<Metadata> {
    if path.is_file() { formats::read_safetensors_metadata(path) } else { Ok(Metadata::new()) }
}

/// Whether the file says that it is a checkpoint, of any version.
pub(crate) fn is_checkpoint(path: &Path) -> bool {
    header_of(path).is_ok_and(|metadata| metadata.get("format").is_some_and(|format| format == FORMAT))
}

impl Checkpoint {
    /// Reads a checkpoint of this or an earlier release.
    ///
    /// # Errors
    /// If the file cannot be read, is no checkpoint, or is damaged.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let (tensors, metadata) = formats::read_safetensors(path)?;
        Ok(Self { run: Header::of(path, &metadata, Some(&tensors))?, tensors, path: Some(path.to_owned()) })
    }

    /// Replaces the file in one step, once the new one is on the disk.
    ///
    /// # Errors
    /// If the file cannot be written, which leaves it as it was.
    pub fn write(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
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

    /// The number of steps done.
    pub fn step(&self) -> u64 {
        self.run.step
    }

    /// The run's seed, which the session that goes on from here needs too.
    pub fn seed(&self) -> u64 {
        self.run.seed
    }

    /// Whether the state, or the loss that it gives, was found not to be finite.
    pub fn has_diverged(&self) -> bool {
        self.run.diverged
    }

    /// Also says how the state has diverged, if it has. All ranks must call it.
    pub(crate) fn capture(
        session: &mut Session,
        health: &Health,
        data: DataOrder,
    ) -> Result<(Self, Option<Divergence>)> {
        if session.spoiled {
            return Err(Error::new(
                ErrorKind::Training,
                "the step that failed may have changed the state, so it is not saved; resume from a checkpoint",
            ));
        }
        let mut tensors = session.state()?;
        let divergence = health.check(session, Some(&tensors))?;
        tensors.extend(session.unrounded.clone());
        tensors.extend(session.sums_of_other_ranks()?);
        let run = Header {
            step: session.step,
            seed: session.options.seed,
            progress: health.progress,
            data,
            program: Identity::of(session),
            settings: session.settings.iter().map(|(name, value)| (name.clone(), value.to_bits())).collect(),
            diverged: divergence.is_some(),
        };
        Ok((Self { tensors, run, path: None }, divergence))
    }

    pub(crate) fn path(&self) -> Option<&Path> {
        self.path.as_deref()
    }

    pub(crate) fn progress(&self) -> Progress {
        self.run.progress
    }

    pub(crate) fn order(&self) -> DataOrder {
        self.run.data
    }

    /// The loss scale that the run had reached.
    pub(crate) fn loss_scale(&self) -> Option<f64> {
        let scaler = self.run.program.scaler.iter().filter_map(|name| self.tensors.get(name));
        scaler.filter(|tensor| tensor.dtype().is_float()).find_map(|tensor| tensor.values().next())
    }

    /// Puts the state into `session`, and returns a note on each way in which the run will differ.
    ///
    /// With `only_model` that is the step, the parameters and the statistics, whatever optimizer wrote them.
    pub(crate) fn restore(mut self, session: &mut Session, only_model: bool) -> Result<Vec<String>> {
        let path = self.path.take();
        let now = Identity::of(session);
        let constants = self.run.program.constants(&now);
        self.tensors.retain(|name, _| !constants.contains(name));
        let notes = if only_model {
            self.restore_model(session, &constants).map(|()| Vec::new())
        } else {
            self.restore_all(session, &now)
        };
        notes.map_err(|error| path.iter().fold(error, |error, path| error.context(path.display())))
    }

    fn restore_model(self, session: &mut Session, constants: &BTreeSet<String>) -> Result<()> {
        let Self { mut tensors, run, .. } = self;
        for (param, master) in &run.program.masters {
            if let Some(unrounded) = tensors.remove(master) {
                tensors.insert(param.clone(), unrounded);
            }
        }
        let is_missing = |var: &&Var| !tensors.contains_key(&var.name) && !constants.contains(&var.name);
        if let Some(var) = session.program.params().find(is_missing) {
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

    fn restore_all(self, session: &mut Session, now: &Identity) -> Result<Vec<String>> {
        let Self { mut tensors, run, .. } = self;
        let then = &run.program;
        if let Some(difference) = then.difference(now) {
            return Err(Error::data(format!(
                "this is a checkpoint of another program: {difference}. Resume with the program and optimizer \
                 that wrote it, or carry only weights over, with {} and {}",
                setting("export"),
                setting("weights")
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
        if then.recipe != now.recipe {
            let [then, now] = [&then.recipe, &now.recipe].map(|it| it.as_deref().unwrap_or("no recipe"));
            notes.push(format!("the checkpoint was trained with {then}, and this run goes on with {now}"));
        }
        let dropped = Vec::from_iter(then.compensations.difference(&now.compensations));
        dropped.iter().for_each(|name| drop(tensors.remove(*name)));
        notes.extend(
            (!dropped.is_empty())
                .then(|| "what Kahan's summation still owed the weights is dropped".to_owned()),
        );
        if then.scaler != now.scaler {
            tensors.retain(|name, _| !then.scaler.contains(name));
            notes.extend((!now.scaler.is_empty()).then(|| "the loss scale starts afresh".to_owned()));
        }
        let was_scheduled = then.schedule.iter().any(|name| tensors.contains_key(name));
        if was_scheduled && now.schedule.is_empty() {
            let rate = session.training.learning_rate.as_ref();
            tensors.retain(|name, _| !then.schedule.contains(name) && Some(name) != rate);
            notes.push("the rate followed a schedule, and is now constant".to_owned());
        } else if now.schedule.iter().any(|name| !tensors.contains_key(name)) {
            tensors.retain(|name, _| !then.schedule.contains(name));
            notes.push("the rate's schedule starts afresh".to_owned());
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

impl fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Checkpoint")
            .field("step", &self.run.step)
            .field("path", &self.path)
            .finish_non_exhaustive()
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
