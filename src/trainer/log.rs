//! A run's curves for TensorBoard.

use std::path::Path;

use crate::error::{Error, Result};
use crate::formats::tensorboard::EventLog;
use crate::train::{Evaluation, StepReport};

/// A log that fails is closed, and the run goes on.
#[derive(Default)]
pub(super) struct Log {
    events: Option<EventLog>,
    failure: Option<Error>,
}

impl Log {
    pub fn create(folder: Option<&Path>, first_step: u64) -> Result<Self> {
        Ok(Self {
            events: folder.map(|folder| EventLog::create(folder, first_step)).transpose()?,
            failure: None,
        })
    }

    /// Returns the message of a failure that is new.
    pub fn step(&mut self, report: &StepReport) -> Option<&str> {
        self.events.as_ref()?;
        let StepReport { step, loss, loss_scale, skipped, lr, grad_norm, evaluation, .. } = *report;
        let skipped = Some(f64::from(skipped));
        let scale = loss_scale.or(Some(1.0));
        self.write(
            step,
            [
                ("loss", loss),
                ("loss_scale", scale),
                ("skipped", skipped),
                ("lr", lr),
                ("grad_norm", grad_norm),
            ],
        );
        evaluation.iter().for_each(|evaluation| self.evaluation(step + 1, evaluation));
        self.failure.as_ref().map(|failure| failure.message.as_str())
    }

    /// An evaluation stands at the last of the `done` steps.
    pub fn evaluation(&mut self, done: u64, evaluation: &Evaluation) {
        self.write(
            done.saturating_sub(1),
            [("eval/loss", evaluation.loss), ("eval/accuracy", evaluation.accuracy)],
        );
    }

    pub fn finish(&mut self) -> Result<()> {
        self.failure.take().map_or(Ok(()), Err)?;
        self.events.take().map_or(Ok(()), |mut events| events.flush())
    }

    fn write<const N: usize>(&mut self, step: u64, scalars: [(&str, Option<f64>); N]) {
        let scalars = Vec::from_iter(scalars.into_iter().filter_map(|(tag, value)| Some((tag, value?))));
        if let Some(Err(error)) = self.events.as_mut().map(|events| events.write(step, &scalars)) {
            (self.events, self.failure) = (None, Some(error));
        }
    }
}
