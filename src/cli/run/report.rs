//! What `run` prints: JSON Lines for programs, or a progress bar and a summary for people.

use std::time::Instant;

use serde_json::{Map, Value, json};

use crate::cli::console::{Console, json_number};
use crate::cli::text;
use crate::ir::Tensor;
use crate::train::trainer::Progress;
use crate::train::{Evaluation, StepReport};

/// People are told of this many skipped steps; later ones are only counted.
const SKIPS_SHOWN: u64 = 10;

pub(super) struct Reporter<'a> {
    pub console: &'a mut Console,
    json: bool,
    device: &'static str,
    began: Instant,
    samples: usize,
    skips: u64,
    /// The loss of this process's first step, and the loss and scale of its last.
    first_loss: Option<f64>,
    last: Option<(Option<f64>, Option<f64>)>,
}

impl<'a> Reporter<'a> {
    pub fn new(console: &'a mut Console, json: bool, device: &'static str) -> Self {
        Self {
            console,
            json,
            device,
            began: Instant::now(),
            samples: 0,
            skips: 0,
            first_loss: None,
            last: None,
        }
    }

    pub fn start(&mut self, done: u64, total: u64) {
        self.began = Instant::now();
        if !self.json {
            self.console.start_progress(done, total);
        }
    }

    pub fn has_steps(&self) -> bool {
        self.last.is_some()
    }

    /// Reports a step of training.
    pub fn step(
        &mut self,
        report: &StepReport,
        rows: usize,
        progress: Progress,
        evaluation: Option<Evaluation>,
    ) {
        self.samples += rows;
        self.first_loss = self.first_loss.or(report.loss);
        self.last = Some((report.loss, report.loss_scale));
        if self.json {
            return self.console.line(step_json(report, evaluation));
        }
        let step = report.step;
        if report.skipped {
            self.note_skip(report);
        }
        for (name, tensor) in &report.fetched {
            self.console.line(format_args!("step {step}: {name} = {}", text::tensor(tensor)));
        }
        if let Some(evaluation) = evaluation {
            self.console.line(format_args!(
                "after {}: {}",
                text::count(step + 1, "step"),
                describe(evaluation)
            ));
        }
        self.console.progress(step + 1, || {
            let loss = report.loss.map(|loss| format!("loss {}", text::number(loss)));
            let scale = report.loss_scale.map(|scale| format!("scale {}", text::number(scale)));
            let skips = (progress.skipped > 0).then(|| format!("{} skipped", progress.skipped));
            Vec::from_iter([loss, scale, skips, Some(self.speed())].into_iter().flatten()).join(", ")
        });
    }

    /// Reports a batch of a program that is only evaluated.
    pub fn batch(&mut self, step: u64, measured: Evaluation, fetched: Vec<(String, Tensor)>) {
        let report = StepReport { step, loss: measured.loss, fetched, ..StepReport::default() };
        self.step(&report, measured.rows, Progress::default(), None);
    }

    /// `progress` is `None` for a program that is only evaluated.
    pub fn summary(&mut self, progress: Option<Progress>, evaluation: Option<Evaluation>) {
        self.console.end_progress();
        let Progress { applied, skipped, .. } = progress.unwrap_or_default();
        let evaluation = evaluation.filter(|it| it.loss.is_some());
        if self.json {
            let mut summary = json!({"device": self.device, "applied": applied, "skipped": skipped});
            if let Some(evaluation) = evaluation {
                summary["eval"] = evaluation_json(evaluation);
            }
            return self.console.line(json!({ "summary": summary }));
        }
        let timing = match self.last {
            Some(_) => format!(" in {:.2} s ({})", self.began.elapsed().as_secs_f64(), self.speed()),
            None => String::new(),
        };
        let device = self.device;
        if progress.is_some() {
            let steps = text::count(applied + skipped, "step");
            self.console
                .line(format_args!("{steps} on {device}{timing}: {applied} applied, {skipped} skipped"));
            if let (Some(first), Some((Some(last), scale))) = (self.first_loss, self.last) {
                let scale = scale.map_or_else(String::new, |it| format!(", loss scale {}", text::number(it)));
                let (first, last) = (text::number(first), text::number(last));
                self.console.line(format_args!("loss {first} -> {last}{scale}"));
            }
        } else if self.has_steps() {
            self.console
                .line(format_args!("{} on {device}{timing}", text::count(self.samples as u64, "row")));
        }
        if let Some(evaluation) = evaluation {
            self.console.line(describe(evaluation));
        }
    }

    fn note_skip(&mut self, report: &StepReport) {
        self.skips += 1;
        if self.skips > SKIPS_SHOWN {
            return;
        }
        let culprits = if report.non_finite.is_empty() {
            "a gradient".to_owned()
        } else {
            text::names(&report.non_finite)
        };
        let scale = match (report.scale_used, report.loss_scale) {
            (Some(old), Some(new)) if old != new => format!("; loss scale {old} -> {new}"),
            (_, Some(scale)) => format!("; the loss scale stays {scale}"),
            _ => String::new(),
        };
        let more = if self.skips == SKIPS_SHOWN { "; further skips are only counted" } else { "" };
        self.console.note(format_args!("step {} skipped: {culprits} not finite{scale}{more}", report.step));
    }

    fn speed(&self) -> String {
        format!("{:.0} samples/s", self.samples as f64 / self.began.elapsed().as_secs_f64())
    }
}

fn describe(evaluation: Evaluation) -> String {
    let loss = evaluation.loss.map_or_else(String::new, text::number);
    let accuracy =
        evaluation.accuracy.map_or_else(String::new, |it| format!(", accuracy {:.2}%", it * 100.0));
    format!("evaluation on {}: loss {loss}{accuracy}", text::count(evaluation.rows as u64, "row"))
}

fn step_json(report: &StepReport, evaluation: Option<Evaluation>) -> Value {
    let mut line = json!({
        "step": report.step,
        "loss": report.loss.map(json_number),
        "loss_scale": json_number(report.loss_scale.unwrap_or(1.0)),
        "skipped": report.skipped,
    });
    let fetched = report.fetched.iter().map(|(name, tensor)| (name.clone(), tensor_json(tensor)));
    let optional = [
        ("non_finite", report.skipped.then(|| json!(report.non_finite))),
        ("lr", report.lr.map(json_number)),
        ("grad_norm", report.grad_norm.map(json_number)),
        ("eval", evaluation.map(evaluation_json)),
        ("fetch", (!report.fetched.is_empty()).then(|| Map::from_iter(fetched).into())),
    ];
    for (key, value) in optional.into_iter().filter_map(|(key, value)| Some((key, value?))) {
        line[key] = value;
    }
    line
}

fn evaluation_json(evaluation: Evaluation) -> Value {
    let measures = [("loss", evaluation.loss), ("accuracy", evaluation.accuracy)];
    measures.into_iter().filter_map(|(key, value)| Some((key, json_number(value?)))).collect()
}

fn tensor_json(tensor: &Tensor) -> Value {
    match tensor.dtype() {
        dtype if dtype.is_float() => tensor.values().map(json_number).collect(),
        // Not by way of `f64`, which would round large ones.
        crate::ir::DType::Int64 => {
            tensor.bytes().as_chunks().0.iter().map(|it| i64::from_le_bytes(*it)).collect()
        }
        _ => tensor.values().map(|value| value as i64).collect(),
    }
}
