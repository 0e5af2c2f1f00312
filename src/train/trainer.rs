//! The training loop's state: which rows come next, and whether the run is still alive.

use serde::{Deserialize, Serialize};

use super::checkpoint::Checkpoint;
use super::data::{Batch, Dataset};
use super::diagnose::Diagnosis;
use super::{Session, StepReport};
use crate::error::{Error, ErrorKind, Result};

/// After this many skipped steps in a row, a run is dead.
const MOST_SKIPS: u64 = 100;

/// Steps through a data set, epoch after epoch.
pub(crate) struct Trainer {
    pub session: Session,
    data: Dataset,
    shuffle: bool,
    pub progress: Progress,
    /// The epoch whose order is at hand, and that order.
    shuffled: Option<(u64, Vec<usize>)>,
    /// The last step, if it was skipped or its loss was not finite.
    suspect: Option<(Batch, StepReport)>,
}

/// How a run has gone, counting the steps before a resume.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Progress {
    pub applied: u64,
    pub skipped: u64,
    pub skips_in_a_row: u64,
}

/// With the seed and the step, this decides which rows come next.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct DataOrder {
    rows: usize,
    batch_size: usize,
    shuffle: bool,
}

impl Trainer {
    pub fn new(session: Session, data: Dataset, shuffle: bool) -> Result<Self> {
        let Dataset { source, rows, batch_size, .. } = &data;
        if rows < batch_size {
            return Err(Error::data(format!(
                "{source}: its {rows} rows do not fill one batch of {batch_size}; lower --batch-size"
            )));
        }
        if shuffle {
            data.check_shuffle()?;
        }
        Ok(Self { session, data, shuffle, progress: Progress::default(), shuffled: None, suspect: None })
    }

    pub fn steps_done(&self) -> u64 {
        self.session.step
    }

    pub fn batch_size(&self) -> usize {
        self.data.batch_size
    }

    /// Rows that do not fill a last batch are left out.
    pub fn steps_per_epoch(&self) -> u64 {
        (self.data.rows / self.data.batch_size) as u64
    }

    pub fn step(&mut self) -> Result<StepReport> {
        let (rows, world) = (self.next_rows(), self.session.world());
        let batch = world.agree(self.data.batch(world.slice(&rows).to_vec()))?;
        let report = self.session.train_on(&batch)?;
        if report.skipped {
            self.progress.skipped += 1;
            self.progress.skips_in_a_row += 1;
        } else {
            self.progress.applied += 1;
            self.progress.skips_in_a_row = 0;
        }
        let is_suspect = report.skipped || report.loss.is_some_and(|loss| !loss.is_finite());
        self.suspect = is_suspect.then(|| (batch, report.clone()));
        Ok(report)
    }

    /// Fails with a diagnosis after too many skips in a row or, once `finished`, if there were only skips.
    pub fn check_alive(&mut self, finished: bool) -> Result<()> {
        let Progress { applied, skipped, skips_in_a_row } = self.progress;
        let Some((batch, report)) = self.suspect.as_ref().filter(|(_, report)| report.skipped) else {
            return Ok(());
        };
        let symptom = match skipped {
            _ if skips_in_a_row >= MOST_SKIPS => format!("{skips_in_a_row} steps in a row were skipped"),
            _ if applied > 0 || !finished => return Ok(()),
            1 => "the only step was skipped".to_owned(),
            _ => format!("all {skipped} steps were skipped"),
        };
        let own = match self.session.diagnose(batch, report) {
            Ok(diagnosis) => diagnosis.map(|diagnosis| diagnosis.to_string()),
            Err(error) => Some(format!("the step could not be replayed to find the cause: {error}")),
        };
        let otherwise = match self.session.world().size {
            1 => "the gradients are finite until they are divided by the loss scale; raise it",
            _ => "the gradients are finite on each rank, but their sum is not; use --reduce-dtype fp32",
        };
        let cause = self.first_finding(own)?.unwrap_or_else(|| otherwise.to_owned());
        Err(Error::new(ErrorKind::Training, format!("{symptom}. In step {}: {cause}", report.step))
            .on_all_ranks())
    }

    /// Why the loss of the last step was not finite, as far as that shows after its update.
    pub fn explain_loss(&mut self) -> Result<Option<String>> {
        let found =
            self.suspect.as_ref().and_then(|(batch, report)| self.session.diagnose(batch, report).ok()?);
        let sure = found.filter(|it| matches!(it, Diagnosis::BadData { .. } | Diagnosis::ForwardOverflow(_)));
        self.first_finding(sure.map(|diagnosis| diagnosis.to_string()))
    }

    /// What the first rank that has found anything says.
    fn first_finding(&self, own: Option<String>) -> Result<Option<String>> {
        let world = self.session.world();
        let own =
            own.map(|text| if world.size > 1 { format!("on rank {}, {text}", world.rank) } else { text });
        Ok(world.gather(&own)?.into_iter().flatten().next())
    }

    pub fn checkpoint(&mut self) -> Result<Checkpoint> {
        let order = self.order();
        Checkpoint::capture(&mut self.session, self.progress, order)
    }

    /// Returns a note on each way in which this run differs from the one that wrote the checkpoint.
    pub fn resume(&mut self, checkpoint: Checkpoint) -> Result<Vec<String>> {
        let (progress, then, now) = (checkpoint.progress(), checkpoint.data(), self.order());
        let mut notes = checkpoint.restore(&mut self.session)?;
        // A run that died gets a new chance, since its flags or its data have presumably been mended.
        self.progress = Progress { skips_in_a_row: progress.skips_in_a_row % MOST_SKIPS, ..progress };
        if then != now && !self.data.is_empty() {
            notes.push(format!("the data was {then} and is now {now}, so the batches will differ"));
        }
        Ok(notes)
    }

    fn order(&self) -> DataOrder {
        DataOrder { rows: self.data.rows, batch_size: self.data.batch_size, shuffle: self.shuffle }
    }

    fn next_rows(&mut self) -> Vec<usize> {
        let (step, per_epoch) = (self.session.step, self.steps_per_epoch());
        let (epoch, start) = (step / per_epoch, (step % per_epoch) as usize * self.data.batch_size);
        let span = start..start + self.data.batch_size;
        if !self.shuffle {
            return span.collect();
        }
        self.shuffled.take_if(|(known, _)| *known != epoch);
        let shuffle = || (epoch, self.data.shuffled_rows(self.session.options.seed, epoch));
        self.shuffled.get_or_insert_with(shuffle).1[span].to_vec()
    }
}

impl std::fmt::Display for DataOrder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let order = if self.shuffle { "shuffled" } else { "unshuffled" };
        write!(f, "{} {order} rows in batches of {}", self.rows, self.batch_size)
    }
}
