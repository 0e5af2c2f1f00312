//! What a run saves: as it goes, and when it ends, well or badly.

use super::Trainer;
use super::run::Run;
use crate::error::{Error, ErrorKind, Result};
use crate::setting::{setting, setting_at};
use crate::text;
use crate::train::health::Divergence;
use crate::train::{Checkpoint, Event, TrainReport};

impl Run<'_> {
    /// A checkpoint that cannot be written is no reason to throw away the run, since a later one may fit.
    pub(super) fn checkpoint_if_due(&mut self, skipped: bool) -> Result<()> {
        let Trainer { session, health, order, .. } = &mut *self.trainer;
        let Some(checkpointer) = &mut self.checkpointer else { return Ok(()) };
        let step = session.step;
        if !self.world.any(self.world.is_first() && checkpointer.is_due(step, skipped))? {
            return Ok(());
        }
        let (checkpoint, divergence) = Checkpoint::capture(session, health, *order)?;
        let trouble = match divergence {
            _ if !self.world.is_first() => None,
            Some(divergence) => Some(divergence.to_string()),
            None => checkpointer.write(&checkpoint).err().map(|error| error.message),
        };
        checkpointer.take_notes().iter().try_for_each(|note| self.observer.note(note))?;
        let was_in_trouble = std::mem::replace(&mut self.is_in_trouble, trouble.is_some());
        match trouble.filter(|_| !was_in_trouble) {
            Some(trouble) => self
                .observer
                .warn(format!("no checkpoint after step {step}, nor while this lasts: {trouble}")),
            None => Ok(()),
        }
    }

    /// Files come first, and each is tried even if another fails, so that as little work as possible is lost.
    pub(super) fn conclude(mut self) -> Result<TrainReport> {
        let Trainer { session, options, health, order, .. } = &mut *self.trainer;
        let checkpointer = &mut self.checkpointer;
        let drifted = session.drifted()?;
        let (checkpoint, divergence) = match checkpointer {
            Some(_) => Checkpoint::capture(session, health, *order).map(|(it, why)| (Some(it), why))?,
            None if options.writes_weights() => (None, health.check(session, None)?),
            // With no file at stake, only the weights themselves make a run a failure.
            None => {
                (None, health.check_state(session, None)?.filter(|it| matches!(it, Divergence::Weights(_))))
            }
        };
        let (mut failures, mut notes) = (Vec::new(), Vec::new());
        if let Some((checkpointer, checkpoint)) =
            checkpointer.as_mut().zip(checkpoint).filter(|_| self.world.is_first())
        {
            self.report.checkpoint =
                checkpointer.write(&checkpoint).map_err(|error| failures.push(error)).ok();
            notes = checkpointer.take_notes();
        }
        match divergence {
            Some(divergence) => failures.insert(0, self.diverged(&divergence)),
            None if self.world.is_first() => failures.extend(options.write_weights(session, &mut notes)),
            None => {}
        }
        notes.iter().try_for_each(|note| self.observer.note(note))?;
        if !drifted.is_empty() {
            let names = text::names(&drifted);
            self.observer.warn(format!("the ranks differ in {names}; some gradient is not all-reduced"))?;
        }
        if let Some(held_out) = self.held_out.as_ref().filter(|_| self.report.evaluation.is_none()) {
            match self.trainer.session.evaluate_all(held_out, &mut || Ok(())) {
                Ok(evaluation) => self.report.evaluation = Some(evaluation),
                Err(error) if self.world.is_cut_off_by(&error) => return Err(error),
                Err(error) => failures.push(error),
            }
            self.report.evaluation.iter().for_each(|it| self.log.evaluation(self.trainer.session.step, it));
        }
        failures.extend(self.log.finish().err());
        self.end()?;
        let TrainReport { applied, updates, .. } = self.report;
        if applied > 0 && updates == 0 && self.trainer.session.training.accumulation.is_some() {
            let (steps, name) = (text::count(applied, "step"), setting("accumulate"));
            self.observer.warn(format!("no update was made: {steps} did not fill one round of {name}"))?;
        }
        self.first_of(failures).map(|()| self.report)
    }

    fn diverged(&self, divergence: &Divergence) -> Error {
        let options = &self.trainer.options;
        let has_outputs = options.checkpoint.is_some() || options.writes_weights();
        let files = match &self.report.checkpoint {
            Some(path) => format!(". No file was replaced, and this state is in {}", path.display()),
            None if has_outputs => ". No file was written or replaced".to_owned(),
            None => String::new(),
        };
        let (done, lr) = (text::count(self.trainer.session.step, "step"), setting("lr"));
        let message =
            format!("the run has diverged: after {done} {divergence}{files}. Check the data, or lower {lr}");
        Error::new(ErrorKind::Training, message)
    }

    /// Saves what a run that ends early has achieved.
    pub(super) fn abandon(&mut self) -> Result<()> {
        self.report.evaluation = None;
        let Trainer { session, health, order, .. } = &mut *self.trainer;
        let checkpointer = &mut self.checkpointer;
        let (step, mut notes, mut saved) = (session.step, Vec::new(), Ok(()));
        if let Some(checkpointer) = checkpointer.as_mut().filter(|_| self.report.steps.is_some()) {
            let captured = Checkpoint::capture(session, health, *order);
            saved = self.world.on_first(|| {
                let (checkpoint, divergence) = captured?;
                let path = self.report.checkpoint.insert(checkpointer.rescue(&checkpoint)?).display();
                notes = checkpointer.take_notes();
                notes.push(match divergence {
                    Some(divergence) => format!("after step {step} {divergence}; that state is in {path}"),
                    None => format!("saved step {step}; go on with {}", setting_at("resume", path)),
                });
                Ok(())
            });
        }
        self.log.finish().ok();
        self.end()?;
        notes.iter().try_for_each(|note| self.observer.note(note))?;
        saved.map_err(|error| error.context(format_args!("could not save step {step}")))
    }

    pub(super) fn end(&mut self) -> Result<()> {
        self.observer.note_device(&mut self.trainer.session)?;
        let progress = self.trainer.health.progress;
        let report = &mut self.report;
        (report.applied, report.skipped, report.updates) =
            (progress.applied, progress.skipped, progress.updates);
        report.steps.iter_mut().for_each(|steps| steps.time = self.began.elapsed());
        (self.observer.send)(Event::End(report))
    }

    /// Fails on all ranks with the first of the failures. The others become warnings.
    pub(super) fn first_of(&mut self, failures: Vec<Error>) -> Result<()> {
        let mut failures = failures.into_iter();
        let first = self.world.agree(failures.next().map_or(Ok(()), Err));
        failures.try_for_each(|failure| self.observer.warn(failure.message))?;
        first
    }
}
