//! What steps and runs report: as data, as JSON and in words.

use std::fmt::{self, Display, Formatter};
use std::path::PathBuf;
use std::time::Duration;

use serde::ser::SerializeMap;
use serde::{Serialize, Serializer};

use crate::ir::{DType, Tensor};
use crate::text::{self, escape_controls};

/// What one step did. It serialises as a line of `halfpass run --json`.
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct StepReport {
    /// The step's number, from 0.
    pub step: u64,
    /// The rows that it read, on all ranks together.
    pub rows: usize,
    /// The unscaled loss, before the update.
    pub loss: Option<f64>,
    /// The loss scale after the step.
    pub loss_scale: Option<f64>,
    /// Whether a gradient was not finite, so that the step changed nothing but the loss scale.
    pub skipped: bool,
    /// Whether the optimizer ran. It does not in a step that is skipped, or that only accumulates.
    pub updated: bool,
    /// The gradients that caused a skip.
    pub non_finite: Vec<String>,
    /// The learning rate.
    pub lr: Option<f64>,
    /// The global norm of the unscaled gradients before clipping, in a program that clips.
    pub grad_norm: Option<f64>,
    /// The evaluation after this step, if a [`Trainer`](crate::Trainer) made one.
    pub evaluation: Option<Evaluation>,
    /// The last value of each variable in [`SessionOptions::fetch`](super::SessionOptions::fetch).
    pub fetched: Vec<(String, Tensor)>,
    /// The loss scale that the step ran with.
    pub(crate) scale_used: Option<f64>,
}

/// How a program does on a data set.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Evaluation {
    /// The loss that one batch of all the rows would give, if the program has a loss.
    #[serde(serialize_with = "optional_number", skip_serializing_if = "Option::is_none")]
    pub loss: Option<f64>,
    /// For a classifier, the share of labels that it predicts; ignored labels do not count.
    #[serde(serialize_with = "optional_number", skip_serializing_if = "Option::is_none")]
    pub accuracy: Option<f64>,
    /// The number of rows read.
    #[serde(skip)]
    pub rows: usize,
}

/// How a run went. The counts include the steps before a resume. It serialises as the command's summary.
#[derive(Debug, Clone, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct TrainReport {
    /// `cpu` or `cuda`.
    pub device: &'static str,
    /// The steps that were not skipped.
    pub applied: u64,
    /// The steps whose gradients were not finite.
    pub skipped: u64,
    /// The steps in which the optimizer ran, which with accumulation are fewer than those applied.
    pub updates: u64,
    /// The evaluation at the end.
    #[serde(rename = "eval", skip_serializing_if = "Option::is_none")]
    pub evaluation: Option<Evaluation>,
    /// Whether [`TrainOptions::stop`](crate::TrainOptions::stop) ended the run.
    #[serde(skip)]
    pub stopped: bool,
    /// The file that holds the run's last state, if one was written.
    #[serde(skip)]
    pub checkpoint: Option<PathBuf>,
    #[serde(skip)]
    pub(crate) trains: bool,
    #[serde(skip)]
    pub(crate) steps: Option<Steps>,
}

/// The steps since the run began or was resumed.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(crate) struct Steps {
    pub time: Duration,
    rows: usize,
    first_loss: Option<f64>,
    last_loss: Option<f64>,
    last_scale: Option<f64>,
}

/// What loading weights did. Its `Display` says so in a sentence.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct LoadReport {
    /// The number of tensors that went into the session.
    pub loaded: usize,
    /// The parameters that were not among them, and keep the values that they had.
    pub missing: Vec<String>,
    /// The parameters whose masters were rebuilt from half values, and so lack their lower digits.
    pub rebuilt_masters: Vec<String>,
}

impl TrainReport {
    pub(crate) fn count(&mut self, step: &StepReport) {
        let steps = self.steps.get_or_insert_default();
        steps.rows += step.rows;
        steps.first_loss = steps.first_loss.or(step.loss);
        (steps.last_loss, steps.last_scale) = (step.loss, step.loss_scale);
    }
}

/// The loss and its scale; for a skipped step, the gradients at fault and what became of the scale.
impl Display for StepReport {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        if !self.skipped {
            let figures = [("loss", self.loss), ("scale", self.loss_scale)].into_iter();
            let shown = figures.filter_map(|(name, value)| Some(format!("{name} {}", text::number(value?))));
            return f.write_str(&Vec::from_iter(shown).join(", "));
        }
        let culprits =
            if self.non_finite.is_empty() { "a gradient".into() } else { text::names(&self.non_finite) };
        write!(f, "step {} skipped: {} not finite", self.step, escape_controls(&culprits))?;
        match (self.scale_used, self.loss_scale) {
            (Some(old), Some(new)) if old != new => write!(f, "; loss scale {old} -> {new}"),
            (_, Some(scale)) => write!(f, "; the loss scale stays {scale}"),
            _ => Ok(()),
        }
    }
}

impl Display for Evaluation {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "evaluation on {}", text::count(self.rows as u64, "row"))?;
        self.loss.iter().try_for_each(|&loss| write!(f, ": loss {}", text::number(loss)))?;
        self.accuracy.iter().try_for_each(|share| write!(f, ", accuracy {:.2}%", share * 100.0))
    }
}

impl Display for TrainReport {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Self { device, applied, skipped, updates, .. } = *self;
        let timing = self.steps.map_or_else(String::new, |Steps { time, rows, .. }| {
            format!(" in {:.2} s ({:.0} samples/s)", time.as_secs_f64(), rows as f64 / time.as_secs_f64())
        });
        if self.trains {
            let steps = text::count(applied + skipped, "step");
            let updates = if updates == applied {
                String::new()
            } else {
                format!(", {}", text::count(updates, "update"))
            };
            writeln!(f, "{steps} on {device}{timing}: {applied} applied, {skipped} skipped{updates}")?;
            if let Some(Steps { first_loss: Some(first), last_loss: Some(last), last_scale, .. }) = self.steps
            {
                let scale =
                    last_scale.map_or_else(String::new, |it| format!(", loss scale {}", text::number(it)));
                writeln!(f, "loss {} -> {}{scale}", text::number(first), text::number(last))?;
            }
        } else if let Some(steps) = self.steps {
            writeln!(f, "{} on {device}{timing}", text::count(steps.rows as u64, "row"))?;
        }
        self.evaluation.iter().try_for_each(|evaluation| writeln!(f, "{evaluation}"))
    }
}

impl Display for LoadReport {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "loaded {}", text::count(self.loaded as u64, "tensor"))?;
        if !self.missing.is_empty() {
            let (count, names) =
                (text::count(self.missing.len() as u64, "parameter"), text::names(&self.missing));
            write!(f, "; {count} missing, and left as before: {}", escape_controls(&names))?;
        }
        if !self.rebuilt_masters.is_empty() {
            write!(
                f,
                "; {} rebuilt from half values",
                text::count(self.rebuilt_masters.len() as u64, "master")
            )?;
        }
        Ok(())
    }
}

impl Serialize for StepReport {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut line = serializer.serialize_map(None)?;
        line.serialize_entry("step", &self.step)?;
        line.serialize_entry("loss", &self.loss.map(JsonNumber))?;
        line.serialize_entry("loss_scale", &JsonNumber(self.loss_scale.unwrap_or(1.0)))?;
        line.serialize_entry("skipped", &self.skipped)?;
        if self.skipped {
            line.serialize_entry("non_finite", &self.non_finite)?;
        }
        for (key, value) in [("lr", self.lr), ("grad_norm", self.grad_norm)] {
            value.map_or(Ok(()), |value| line.serialize_entry(key, &JsonNumber(value)))?;
        }
        self.evaluation.map_or(Ok(()), |evaluation| line.serialize_entry("eval", &evaluation))?;
        if !self.fetched.is_empty() {
            line.serialize_entry("fetch", &Fetched(&self.fetched))?;
        }
        line.end()
    }
}

/// JSON has no infinity and no NaN, so these are the strings `inf`, `-inf` and `nan`.
#[derive(Debug, Clone, Copy)]
pub(crate) struct JsonNumber(pub f64);

impl Serialize for JsonNumber {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.0.is_finite() {
            true => serializer.serialize_f64(self.0),
            false => serializer.serialize_str(&self.0.to_string().to_lowercase()),
        }
    }
}

fn optional_number<S: Serializer>(value: &Option<f64>, serializer: S) -> Result<S::Ok, S::Error> {
    value.map(JsonNumber).serialize(serializer)
}

struct Fetched<'a>(&'a [(String, Tensor)]);

impl Serialize for Fetched<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let once: indexmap::IndexMap<_, _> = self.0.iter().map(|(name, it)| (name, Elements(it))).collect();
        serializer.collect_map(once)
    }
}

struct Elements<'a>(&'a Tensor);

impl Serialize for Elements<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.0.dtype() {
            dtype if dtype.is_float() => serializer.collect_seq(self.0.values().map(JsonNumber)),
            // Not by way of `f64`, which would round large ones.
            DType::Int64 => {
                serializer.collect_seq(self.0.bytes().as_chunks().0.iter().map(|it| i64::from_le_bytes(*it)))
            }
            _ => serializer.collect_seq(self.0.values().map(|value| value as i64)),
        }
    }
}
