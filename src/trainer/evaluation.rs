//! The run of a program that has no optimizer.

use super::Trainer;
use super::run::Run;
use crate::error::{Error, ErrorKind, Result};
use crate::ir::VarKind;
use crate::train::evaluate::Tally;
use crate::train::source::Feed;
use crate::train::{Data, Session, StepReport, TrainReport, results};

impl Run<'_> {
    /// Reads each row once, or as many batches as the options ask for.
    pub fn evaluate(mut self, data: Data, eval: Option<Data>) -> Result<TrainReport> {
        let Trainer { session, options, .. } = &mut *self.trainer;
        let mut fetch = session.options.fetch.clone();
        if fetch.is_empty() && session.program.loss.is_none() {
            fetch = results(&session.program);
        }
        let mut feed = None;
        if options.steps != Some(0) && (data.is_given() || eval.is_none()) {
            let inputs = session.evaluation_inputs(&fetch);
            feed =
                Some(data.open(session, &inputs, 1, None, |it, types| {
                    it.evaluation_plan(types, &fetch).map(drop)
                })?);
        }
        self.open_held_out(eval, feed.as_ref())?;
        self.trainer.session.follow_first_rank()?;
        self.trainer.session.evaluation_note().map_or(Ok(()), |note| self.observer.note(note))?;
        if let Some(feed) = &mut feed {
            self.batches(feed, &fetch)?;
        }
        if let Some(held_out) = self.held_out.as_ref().filter(|_| !self.report.stopped) {
            self.report.evaluation = Some(self.trainer.session.evaluate_all(held_out, &mut || Ok(()))?);
        }
        let Trainer { session, options, .. } = &mut *self.trainer;
        let mut notes = Vec::new();
        let mut failures = Vec::new();
        if self.world.is_first() && options.writes_weights() {
            match refuse_nan_weights(session) {
                Ok(()) => failures = options.write_weights(session, &mut notes),
                Err(error) => failures.push(error),
            }
        }
        notes.iter().try_for_each(|note| self.observer.note(note))?;
        failures.extend(self.log.finish().err());
        self.end()?;
        self.first_of(failures).map(|()| self.report)
    }

    fn batches(&mut self, feed: &mut Feed, fetch: &[String]) -> Result<()> {
        let options = &self.trainer.options;
        let once = feed.shards().map(|data| data.batch_count() as u64);
        let total = options.steps.or(once.map(|once| once.saturating_mul(options.epochs.unwrap_or(1))));
        let mut tally = Tally::default();
        self.start(feed, 0, total)?;
        for step in 0..total.unwrap_or(u64::MAX) {
            let Some(batch) = feed.for_evaluation(step, &mut self.trainer.session)? else { break };
            let (measured, values) = self.trainer.session.evaluate_batch(&batch, fetch)?;
            let (loss, fetched) = (measured.evaluation().loss, fetch.iter().cloned().zip(values).collect());
            self.tell(&StepReport { step, rows: batch.rows.len(), loss, fetched, ..StepReport::default() })?;
            if once.is_none_or(|once| step < once) {
                tally.add(measured);
            }
            if self.is_stopped()? {
                break;
            }
        }
        // Every rank reads all of the rows, but only its own part of an iterator.
        let tally = if once.is_none() { tally.summed_over(&self.world)? } else { tally };
        self.report.evaluation = Some(tally.evaluation()).filter(|it| it.loss.is_some());
        Ok(())
    }
}

/// An infinity may be a mask, but a NaN is never worth a file.
fn refuse_nan_weights(session: &mut Session) -> Result<()> {
    let params = session.initialised().filter(|var| var.kind == VarKind::Param);
    for name in Vec::from_iter(params.map(|var| var.name.clone())) {
        if session.get(&name)?.values().any(f64::is_nan) {
            let message =
                format!("the weights are not finite, first `{name}`, so no file was written; load others");
            return Err(Error::new(ErrorKind::Training, message));
        }
    }
    Ok(())
}
