//! The loop of a run.

use std::sync::atomic::Ordering;
use std::time::Instant;

use super::log::Log;
use super::{Trainer, trouble};
use crate::error::{Error, Result};
use crate::setting::{setting, setting_at};
use crate::train::checkpoint::Checkpointer;
use crate::train::health::{Divergence, MOST_BAD_STEPS};
use crate::train::source::{Batches, DataOrder, Feed};
use crate::train::{Data, Event, Observer, StepReport, TrainReport, World};

/// Without files there are no epochs, so this many steps are the default.
const SYNTHETIC_STEPS: u64 = 10;

pub(super) struct Run<'a> {
    pub trainer: &'a mut Trainer,
    pub checkpointer: Option<Checkpointer>,
    pub observer: Observer<'a>,
    pub world: World,
    pub report: TrainReport,
    pub began: Instant,
    pub held_out: Option<Batches>,
    pub log: Log,
    pub has_warned_of_loss: bool,
    /// The last periodic checkpoint was not written, which need not be said again.
    pub is_in_trouble: bool,
}

impl<'a> Run<'a> {
    pub fn new(trainer: &'a mut Trainer, mut observer: Observer<'a>) -> Result<Self> {
        let session = &mut trainer.session;
        observer.note_fallback(session.fell_back)?;
        observer.note_device(session)?;
        let report = TrainReport {
            device: session.device(),
            trains: session.program.trains(),
            ..TrainReport::default()
        };
        Ok(Self {
            world: session.world(),
            checkpointer: trainer.options.checkpointer()?,
            trainer,
            observer,
            report,
            began: Instant::now(),
            held_out: None,
            log: Log::default(),
            has_warned_of_loss: false,
            is_in_trouble: false,
        })
    }

    pub fn train(mut self, data: Data, eval: Option<Data>) -> Result<TrainReport> {
        let Trainer { session, options, .. } = &mut *self.trainer;
        let needs_data = options.steps != Some(0) || data.is_given();
        let inputs = if needs_data { session.inputs.clone() } else { Vec::new() };
        let usual = (data.is_synthetic() && options.epochs.is_none()).then_some(SYNTHETIC_STEPS);
        let mut feed =
            data.open(session, &inputs, self.world.size, None, |it, types| it.step_plan(types).map(drop))?;
        let epochs = feed.steps_per_epoch()?.map(|steps| steps.saturating_mul(options.epochs.unwrap_or(1)));
        let total = options.steps.or(usual).or(epochs);
        self.open_held_out(eval, Some(&feed))?;
        self.begin_training(&feed, total)?;
        match self.steps(&mut feed, total) {
            Ok(()) if self.report.stopped => self.abandon().map(|()| self.report),
            Ok(()) => self.conclude(),
            Err(error) if self.world.is_cut_off_by(&error) || self.report.steps.is_none() => Err(error),
            Err(error) => {
                if let Err(unsaved) = self.abandon() {
                    self.observer.warn(unsaved.message).ok();
                }
                Err(error)
            }
        }
    }

    pub(super) fn open_held_out(&mut self, eval: Option<Data>, like: Option<&Feed>) -> Result<()> {
        let Some(eval) = eval else { return Ok(()) };
        let session = &mut self.trainer.session;
        if session.program.loss.is_none() {
            let [eval, name, add] = [setting("eval"), setting_at("loss", "NAME"), setting("add_loss")];
            return Err(Error::setting(format!("{eval} needs a loss to measure; give {name} or {add}")));
        }
        let batches = session.open_for_evaluation(eval.sliced(self.world.size), like, &mut self.observer)?;
        // A bad row should not wait to be found until the training is over.
        (0..batches.count()).try_for_each(|index| batches.get(index).map(drop))?;
        self.held_out = Some(batches);
        Ok(())
    }

    fn begin_training(&mut self, feed: &Feed, total: Option<u64>) -> Result<()> {
        let Trainer { session, options, health, order, notes, .. } = &mut *self.trainer;
        let (done, now) = (session.step, feed.order());
        let has_rows = feed.shards().is_some_and(|data| !data.first().is_empty());
        if has_rows && ![now, DataOrder::default()].contains(order) {
            notes.push(format!("the data was {order} and is now {now}, so the batches will differ"));
        }
        *order = now;
        if let Some(total) = total.filter(|total| (1..=done).contains(total)) {
            let [steps, epochs] = ["steps", "epochs"].map(setting);
            notes.push(format!(
                "no step is left of the {total} asked for; {steps} and {epochs} count resumed ones"
            ));
        }
        let last = total.map_or("the end".to_owned(), |total| total.to_string());
        let evaluations = format!("{} every {}", self.held_out.is_some(), options.eval_every.unwrap_or(0));
        self.world.require_same(&[
            ("steps", format!("{done} to {last}")),
            ("batch sizes", now.batch_size.to_string()),
            ("evaluations", evaluations),
            ("checkpointing", options.checkpoint.is_some().to_string()),
        ])?;
        session.follow_first_rank()?;
        health.begin(session)?;
        notes.extend(self.held_out.as_ref().and_then(|_| session.evaluation_note()));
        notes.drain(..).try_for_each(|note| self.observer.note(note))?;
        self.start(feed, done, total)?;
        if total.is_none_or(|total| done < total) {
            self.trainer.session.advise(&mut self.observer)?;
        }
        Ok(())
    }

    pub(super) fn start(&mut self, feed: &Feed, done: u64, total: Option<u64>) -> Result<()> {
        feed.notes().try_for_each(|note| self.observer.note(note))?;
        let folder = self.trainer.options.log_dir.as_deref().filter(|_| self.world.is_first());
        self.log = self.world.agree(Log::create(folder, done))?;
        self.began = Instant::now();
        (self.observer.send)(Event::Start { done, total, session: &mut self.trainer.session })
    }

    fn steps(&mut self, feed: &mut Feed, total: Option<u64>) -> Result<()> {
        while total.is_none_or(|total| self.trainer.session.step < total) && !self.is_stopped()? {
            let Trainer { session, options, health, .. } = &mut *self.trainer;
            let Some(batch) = feed.for_training(session.step, session)? else {
                break;
            };
            let next = Some(session.step + 1).filter(|&next| Some(next) != total);
            let (seed, world) = (session.options.seed, self.world);
            let mut read_ahead = || next.map_or_else(Vec::new, |next| feed.read_ahead(next, seed, world));
            let mut report = session.train_on(&batch, &mut read_ahead)?;
            health.record(batch, &report);
            self.report.steps.get_or_insert_default();
            let is_due = options.eval_every.is_some_and(|every| session.step.is_multiple_of(every));
            let due = self.held_out.as_ref().filter(|_| is_due);
            report.evaluation = due.map(|data| session.evaluate_all(data, &mut || Ok(()))).transpose()?;
            self.report.evaluation = report.evaluation;
            self.tell(&report)?;
            self.warn_of_loss(&report)?;

            let Trainer { session, health, .. } = &mut *self.trainer;
            trouble::check_alive(health, session, false)?;
            // Weights that are NaN stay so, and the rest of the run would be for nothing.
            let is_suspect =
                health.bad_losses_in_a_row > 0 && health.bad_losses_in_a_row.is_multiple_of(MOST_BAD_STEPS);
            if is_suspect && matches!(health.check_state(session, None)?, Some(Divergence::Weights(_))) {
                break;
            }
            if Some(session.step) != total {
                self.checkpoint_if_due(report.skipped)?;
            }
        }
        let Trainer { session, health, .. } = &mut *self.trainer;
        if session.step == 0 && total != Some(0) && !self.report.stopped {
            return Err(Error::data("the iterator gave no batch").on_all_ranks());
        }
        trouble::check_alive(health, session, !self.report.stopped)
    }

    pub(super) fn is_stopped(&mut self) -> Result<bool> {
        self.report.stopped = self.world.any(self.trainer.options.stop.swap(false, Ordering::Relaxed))?;
        Ok(self.report.stopped)
    }

    pub(super) fn tell(&mut self, report: &StepReport) -> Result<()> {
        self.report.count(report);
        self.observer.note_device(&mut self.trainer.session)?;
        if let Some(failure) = self.log.step(report) {
            self.observer.warn(format!("the run goes on without its log: {failure}"))?;
        }
        (self.observer.send)(Event::Step { report, session: &mut self.trainer.session })
    }

    fn warn_of_loss(&mut self, report: &StepReport) -> Result<()> {
        let bad = report.loss.filter(|loss| !loss.is_finite() && !report.skipped);
        let Some(loss) = bad.filter(|_| !std::mem::replace(&mut self.has_warned_of_loss, true)) else {
            return Ok(());
        };
        let Trainer { session, health, .. } = &mut *self.trainer;
        let cause =
            trouble::explain_loss(health, session)?.map_or_else(String::new, |cause| format!(": {cause}"));
        self.observer.warn(format!("the loss is {loss} in step {}{cause}", report.step))
    }
}
