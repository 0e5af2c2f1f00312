//! A whole training run, as users set it up.

mod evaluation;
mod log;
mod outputs;
mod run;
mod saving;
mod trouble;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

pub use self::outputs::check_outputs;
use self::run::Run;
use crate::error::{Error, Result};
use crate::ir::{Template, Tensor};
use crate::onnx::OnnxModel;
use crate::setting::{setting, setting_at};
use crate::text;
use crate::train::health::{Health, MOST_BAD_STEPS, Progress};
use crate::train::source::DataOrder;
use crate::train::{Checkpoint, Data, Event, Observer, Session, StepReport, TrainReport};

/// When a [`Trainer`] stops, and what it writes. Start from `default()` and set fields.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct TrainOptions {
    /// Ends once this many steps are done, counting those before a resume. By default a run takes one epoch,
    /// 10 steps of synthetic data, or all of an iterator.
    pub steps: Option<u64>,
    /// Goes through the data this many times, if `steps` is not given.
    pub epochs: Option<u64>,
    /// Evaluates after every so many steps, and not only at the end.
    pub eval_every: Option<u64>,
    /// Where to write all that a resume needs, at the end and when stopped. The name may hold `{step}`.
    pub checkpoint: Option<PathBuf>,
    /// Also writes the checkpoint after every so many steps.
    pub checkpoint_every: Option<u64>,
    /// Keeps only so many of the newest checkpoints, whose name must hold `{step}`.
    pub checkpoint_keep: Option<usize>,
    /// Where to write [`Session::state`] at the end, as safetensors.
    pub save: Option<PathBuf>,
    /// Where to write [`Session::export`] at the end, as `.safetensors`, `.pdiparams` or `.onnx`.
    pub export: Option<PathBuf>,
    /// The model that an `.onnx` export is made from.
    pub onnx: Option<OnnxModel>,
    /// A folder for TensorBoard, which gets the loss, its scale, skips, the rate and the gradients' norm.
    pub log_dir: Option<PathBuf>,
    /// Set this from anywhere, a signal handler included, and the run writes its checkpoint, clears the
    /// flag and returns. It does not save, export or evaluate.
    pub stop: Arc<AtomicBool>,
}

/// Trains a session on data: it evaluates, writes checkpoints, and never lets a bad state replace a good one.
///
/// ```
/// use halfpass::*;
///
/// let net = Builder::new();
/// net.loss(net.data("x", DType::Fp32, &[-1, 4]).linear("layer", 1).mean());
/// let mut pipeline = Pipeline::default();
/// pipeline.minimize = Some(Minimize::new(Optimizer::new(OptimizerKind::Sgd, 0.1)));
/// let session = Session::new(&pipeline.apply(net.finish()?)?.0, SessionOptions::default())?;
///
/// let mut trainer = Trainer::new(session, TrainOptions::default());
/// let report = trainer.run(Data::synthetic(), None, |event| match event {
///     Event::Step { report, session, .. } => session.set_lr(0.1 / (report.step + 2) as f64),
///     _ => Ok(()),
/// })?;
/// assert_eq!(report.updates, 10);
/// # Ok::<(), Error>(())
/// ```
pub struct Trainer {
    /// What is trained.
    pub session: Session,
    /// They may change between runs, as when `steps` is raised to go on.
    pub options: TrainOptions,
    health: Health,
    /// That of the data so far.
    order: DataOrder,
    /// What a resume has to say, for the next run's observer.
    notes: Vec<String>,
    /// [`Self::step`] has given the advice that a run begins with.
    has_advised: bool,
}

impl Trainer {
    /// Takes a session whose weights are loaded.
    pub fn new(session: Session, options: TrainOptions) -> Self {
        let (health, order, notes, has_advised) = Default::default();
        Self { session, options, health, order, notes, has_advised }
    }

    /// Goes on from a checkpoint: bit for bit if the program, the data and [`Checkpoint::seed`] are the same.
    ///
    /// The next run's observer gets a note on each way in which they are not.
    ///
    /// # Errors
    /// If the checkpoint is of another model or optimizer.
    pub fn resume(&mut self, checkpoint: Checkpoint) -> Result<()> {
        if !self.session.program.trains() {
            return Err(Error::setting(format!(
                "{} needs the optimizer that wrote the checkpoint; to evaluate it, add {} {}",
                setting("resume"),
                setting_at("steps", 0),
                setting_at("eval", "FILE")
            )));
        }
        let (done, progress) = (text::count(checkpoint.step(), "step"), checkpoint.progress());
        let from = checkpoint.path().map_or_else(String::new, |path| format!(" from {},", path.display()));
        let (order, began_diverged, further) =
            (checkpoint.order(), checkpoint.has_diverged(), checkpoint.further());
        let differences = checkpoint.restore(&mut self.session, false)?;
        self.notes =
            [format!("resuming{from} after {done}")].into_iter().chain(differences).chain(further).collect();
        let always_updates =
            self.session.training.accumulation.is_none() && self.session.program.has_optimizer();
        let progress = Progress {
            // A run that died gets a new chance, since its settings or its data have presumably been mended.
            skips_in_a_row: progress.skips_in_a_row % MOST_BAD_STEPS,
            // The first release did not count them.
            updates: if always_updates { progress.applied } else { progress.updates },
            ..progress
        };
        (self.health, self.order) = (Health::resumed(progress, began_diverged), order);
        Ok(())
    }

    /// The state as it is now, with all that a resume needs. Of several ranks, all must call this.
    ///
    /// # Errors
    /// If the device fails, or has failed in a step.
    pub fn checkpoint(&mut self) -> Result<Checkpoint> {
        self.health.begin(&mut self.session)?;
        Checkpoint::capture(&mut self.session, &self.health, self.order).map(|(checkpoint, _)| checkpoint)
    }

    /// One step, for a caller that has a loop of its own. It counts in [`Self::checkpoint`], and `options` play no part.
    ///
    /// With a `template`, that gives the program, which [must share the state](Session::shares_state). If that one does
    /// not train, it is run without counting as a step.
    ///
    /// # Errors
    /// As [`Session::step`], and with the cause if 100 steps in a row are skipped.
    pub fn step(
        &mut self,
        template: Option<&Template>,
        batch: &BTreeMap<String, Tensor>,
        mut observer: impl FnMut(Event<'_>) -> Result<()>,
    ) -> Result<StepReport> {
        let Self { session, health, notes, has_advised, .. } = self;
        let mut observer = Observer { send: &mut observer, spelling: session.options.spelling };
        let batch = session.batch_of(("the batch", batch), template, |session| session.inputs.clone())?;
        notes.drain(..).try_for_each(|note| observer.note(note))?;
        if !std::mem::replace(has_advised, true) {
            observer.note_fallback(session.fell_back)?;
            session.advise(&mut observer)?;
        }
        observer.note_device(session)?;
        let report = session.train_on(&batch, &mut Vec::new)?;
        if session.step > report.step {
            health.record(batch, &report);
            trouble::check_alive(health, session, false)?;
        }
        observer.note_device(session).map(|()| report)
    }

    /// Trains on `data`, evaluates on `eval`, and writes the outputs. A program with no optimizer is only evaluated.
    ///
    /// # Errors
    /// If the options or the data are bad, every step is skipped, the run diverges, or an output cannot be written.
    /// The furthest healthy checkpoint is on the disk even then, and one output's failure does not stop the others.
    pub fn run(
        &mut self,
        data: Data<'_>,
        eval: Option<Data<'_>>,
        mut observer: impl FnMut(Event<'_>) -> Result<()>,
    ) -> Result<TrainReport> {
        self.check(&data, eval.is_some())?;
        let observer = Observer { send: &mut observer, spelling: self.session.options.spelling };
        match self.session.program.trains() {
            true => Run::new(self, observer)?.train(data, eval),
            false => Run::new(self, observer)?.evaluate(data, eval),
        }
    }

    /// Refuses outputs that could not be written, and settings that would do nothing.
    fn check(&self, data: &Data, has_eval: bool) -> Result<()> {
        let options = &self.options;
        self.session.world().on_first(|| options.check(&[]))?;
        options.check_export()?;
        let evaluates = !self.session.program.trains();
        let without = |name| format!("without {}", setting(name));
        let only_evaluated = format!(
            "here, since a program with no optimizer is only evaluated; give {}",
            setting("optimizer")
        );
        let idle = [
            ("shuffle", data.is_shuffled() && evaluates, &only_evaluated),
            ("eval_every", options.eval_every.is_some() && evaluates, &only_evaluated),
            ("checkpoint", options.checkpoint.is_some() && evaluates, &only_evaluated),
            ("eval_every", options.eval_every.is_some() && !has_eval, &without("eval")),
            ("epochs", options.epochs.is_some() && data.is_iterator(), &"for an iterator".to_owned()),
        ];
        match idle.into_iter().find(|(_, is_idle, _)| *is_idle) {
            Some((name, _, when)) => Err(Error::setting(format!("{} does nothing {when}", setting(name)))),
            None => Ok(()),
        }
    }
}

impl std::fmt::Debug for Trainer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Trainer").field("session", &self.session).finish_non_exhaustive()
    }
}
