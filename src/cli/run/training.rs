//! The loop of a training run, and what it saves when it ends, well or badly.

use std::path::Path;

use super::Run;
use super::interrupt::Interrupt;
use super::report::Reporter;
use crate::cli::console::Console;
use crate::cli::text;
use crate::error::{Error, ErrorKind, Result};
use crate::ir::Program;
use crate::train::checkpoint::{Checkpoint, Checkpointer, rescue_path};
use crate::train::data::Dataset;
use crate::train::trainer::Trainer;
use crate::train::{Evaluation, SessionOptions};

/// Without files there are no epochs, so this many steps are the default.
const SYNTHETIC_STEPS: u64 = 10;

struct Training<'a> {
    trainer: Trainer,
    reporter: Reporter<'a>,
    checkpointer: Option<Checkpointer>,
    held_out: Option<Dataset>,
    /// The evaluation after the last step, if one was due then.
    evaluation: Option<Evaluation>,
}

impl Run {
    pub(super) fn train(&self, program: &Program, console: &mut Console) -> Result<()> {
        let checkpoint = self.read_checkpoint()?;
        let world = console.world;
        let seed =
            world.first(self.device.seed.or(checkpoint.as_ref().map(Checkpoint::seed)).unwrap_or(0))?;
        let options = SessionOptions { seed, fetch: self.fetch.clone(), ..self.device.options() };
        let mut session = self.open(program, options, console)?;
        if self.data.synthetic {
            session.plan_synthetic(self.data.batch_size)?;
        }
        let needs_data = self.schedule.steps != Some(0) || self.data.is_given();
        let inputs = if needs_data { session.inputs() } else { &[] };
        let read = |batch_size| self.data.with_batch_size(batch_size).dataset(program, inputs, seed);
        let data = Dataset::for_ranks(world.size, inputs, self.data.batch_size, read)?;
        let held_out = self.evaluation_data(program, &mut session, Some(&data))?;
        let mut trainer = Trainer::new(session, data, self.schedule.shuffle)?;
        let total = self.total_steps(&trainer);
        if let Some((checkpoint, path)) = checkpoint.zip(self.state.resume.as_deref()) {
            resume(&mut trainer, checkpoint, path, total, console)?;
        }
        world.require_same(&[
            ("steps", format!("{} to {total}", trainer.steps_done())),
            ("batch sizes", trainer.batch_size().to_string()),
            (
                "evaluations",
                format!("{} every {}", held_out.is_some(), self.schedule.eval_every.unwrap_or(total)),
            ),
            ("checkpointing", self.state.checkpoint.is_some().to_string()),
        ])?;
        trainer.session.follow_first_rank()?;

        let reporter = Reporter::new(console, self.json, trainer.session.device());
        let checkpointer = self.state.checkpointer()?;
        let mut training = Training { trainer, reporter, checkpointer, held_out, evaluation: None };
        match self.steps(&mut training, total) {
            Ok(()) => self.conclude(training),
            Err(error) if world.is_cut_off_by(&error) => Err(error),
            Err(error) => {
                training.abandon();
                Err(error)
            }
        }
    }

    fn total_steps(&self, trainer: &Trainer) -> u64 {
        match (self.schedule.steps, self.schedule.epochs) {
            (Some(steps), _) => steps,
            (None, None) if self.data.synthetic => SYNTHETIC_STEPS,
            (None, epochs) => trainer.steps_per_epoch().saturating_mul(epochs.unwrap_or(1)),
        }
    }

    fn steps(&self, training: &mut Training, total: u64) -> Result<()> {
        let Training { trainer, reporter, checkpointer, held_out, evaluation } = training;
        let (interrupt, world) = (Interrupt::default(), trainer.session.world());
        if checkpointer.is_some() {
            interrupt.catch()?;
        }
        let mut loss_was_finite = true;
        reporter.start(trainer.steps_done(), total);
        // With nobody reading and no file to write, further steps would be for nothing.
        while trainer.steps_done() < total
            && !world.any(!reporter.console.is_heard() && !self.state.writes())?
        {
            if world.any(interrupt.is_raised())? {
                let done = text::count(trainer.steps_done(), "step");
                return Err(
                    Error::new(ErrorKind::Training, format!("interrupted after {done}")).on_all_ranks()
                );
            }
            let report = trainer.step()?;
            let done = trainer.steps_done();
            let is_due = self.schedule.eval_every.is_some_and(|every| done.is_multiple_of(every));
            let due = held_out.as_ref().filter(|_| is_due);
            *evaluation = due.map(|data| trainer.session.evaluate_all(data)).transpose()?;
            reporter.step(&report, trainer.batch_size(), trainer.progress, *evaluation);
            let bad_loss = report.loss.filter(|loss| !loss.is_finite() && !report.skipped);
            if let Some(loss) = bad_loss.filter(|_| std::mem::take(&mut loss_was_finite)) {
                let cause = trainer.explain_loss()?.map_or_else(String::new, |cause| format!(": {cause}"));
                reporter.console.warn(format_args!("the loss is {loss} in step {}{cause}", report.step));
            }
            trainer.check_alive(done == total)?;
            if let Some(checkpointer) = checkpointer.as_mut().filter(|_| done < total)
                && world.any(world.is_first() && checkpointer.is_due(done, report.skipped))?
            {
                let checkpoint = trainer.checkpoint()?;
                world.on_first(|| checkpointer.write(&checkpoint).map(drop))?;
            }
        }
        Ok(())
    }

    /// Files come first, and each is tried even if another fails, so that as little work as possible is lost.
    fn conclude(&self, training: Training) -> Result<()> {
        let Training { mut trainer, mut reporter, checkpointer, held_out, evaluation } = training;
        let world = trainer.session.world();
        let drifted = trainer.session.drifted()?;
        if !drifted.is_empty() {
            let names = text::names(&drifted);
            reporter
                .console
                .warn(format_args!("the ranks differ in {names}; some gradient is not all-reduced"));
        }
        let checkpoint = checkpointer.is_some().then(|| trainer.checkpoint());
        if let Some(Err(error)) = checkpoint.as_ref().filter(|_| world.size > 1) {
            return Err(error.clone());
        }
        let mut due = checkpointer.zip(checkpoint).filter(|_| world.is_first()).into_iter();
        let checkpointed = due.try_for_each(|(mut checkpointer, checkpoint)| {
            let checkpoint = checkpoint?;
            let path = checkpointer.write(&checkpoint)?;
            if checkpoint.diverged {
                let path = path.display();
                reporter.console.warn(format_args!("the weights are not finite; their checkpoint is {path}"));
            }
            Ok(())
        });
        let written =
            if world.is_first() { self.state.write(&mut trainer.session, reporter.console) } else { Ok(()) };
        let written = world.agree(checkpointed.and(written));
        let evaluated = match (evaluation, held_out) {
            (None, Some(data)) => trainer.session.evaluate_all(&data).map(Some),
            _ => Ok(evaluation),
        };
        reporter.summary(Some(trainer.progress), evaluated.clone().unwrap_or_default());
        match evaluated {
            Err(error) if world.is_cut_off_by(&error) => Err(error),
            _ => written.and(evaluated.map(drop)),
        }
    }
}

impl Training<'_> {
    /// Saves what a run that ends early has achieved.
    fn abandon(mut self) {
        if !self.reporter.has_steps() {
            return;
        }
        self.reporter.summary(Some(self.trainer.progress), None);
        let Some(checkpointer) = &mut self.checkpointer else { return };
        let (console, step) = (self.reporter.console, self.trainer.steps_done());
        let checkpoint = self.trainer.checkpoint();
        if !console.world.is_first() {
            return;
        }
        match checkpoint.and_then(|checkpoint| checkpointer.rescue(&checkpoint)) {
            Ok(path) => {
                console.note(format_args!("saved step {step}; go on with --resume {}", path.display()))
            }
            Err(error) => console.warn(format_args!("could not save step {step}: {error}")),
        }
    }
}

fn resume(
    trainer: &mut Trainer,
    checkpoint: Checkpoint,
    path: &Path,
    total: u64,
    console: &Console,
) -> Result<()> {
    let step = checkpoint.step();
    let notes = trainer.resume(checkpoint).map_err(|error| error.context(path.display()))?;
    let done = text::count(step, "step");
    console.note(format_args!("resuming from {}, after {done}", path.display()));
    notes.iter().for_each(|note| console.note(note));
    if step >= total && total > 0 {
        console.note(format_args!(
            "no step is left of the {total} asked for; --steps and --epochs count resumed ones"
        ));
    }
    let rescue = rescue_path(path);
    if let Some(later) = Checkpoint::read(&rescue).ok().map(|it| it.step()).filter(|later| *later > step) {
        console
            .note(format_args!("{} is from a run that ended early, after {later} steps", rescue.display()));
    }
    Ok(())
}
