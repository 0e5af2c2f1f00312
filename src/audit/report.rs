//! The audit of one mode, as data. The terminal, the JSON and the HTML page are views of it.

use super::findings::Finding;
use super::measure::{Auditor, Examination};
use super::measurement::Measurement;
use super::model::Model;
use super::reading::Reading;
use super::{drift, notes, torch};
use crate::error::Result;
use crate::ir::{DType, Op, Recipe, Role};
use crate::passes::{Amp, Level, Like, Rounding};
use crate::setting::{Spelling, setting, spell};

/// At o3 a mode fails if the lost updates have this share of the whole update's length: half of its square.
const MOST_LOST: f64 = std::f64::consts::FRAC_1_SQRT_2;

/// A value that overflows once it grows by this factor is close to the limit.
pub(super) const HEADROOM: f64 = 4.0;

pub(crate) struct Report {
    pub amp: Amp,
    /// `None` if all is well.
    pub finding: Option<Finding>,
    /// What is worth knowing but does no harm.
    pub notes: Vec<String>,
    /// The other half type, if this one fails and that one was measured to pass.
    pub alternative: Option<Measurement>,
    /// If an imitation of PyTorch fails: a more careful way that was measured to pass.
    pub instead: Option<(Like, Measurement)>,
    /// If a recipe fails: one with finer scales or more bits that was measured to pass.
    pub finer: Option<(Recipe, Measurement)>,
    /// The memory of a step, where recipes are compared.
    pub planned_bytes: Option<usize>,
    /// The relative error of the update, if that fails.
    update_error: Option<f64>,
    pub(super) exam: Examination,
}

/// One tensor of a report.
pub(crate) struct Row<'a> {
    pub value: usize,
    pub name: &'a str,
    /// The type of the op that writes it, or `data`, `param` or `state`.
    pub source: &'a str,
    pub op: Option<&'a Op>,
    pub role: Role,
    /// The half type that it is written or read in; else it stays wide.
    pub half: Option<DType>,
    pub reading: &'a Reading,
}

impl Auditor<'_> {
    /// Measures one rewrite on every batch, and diagnoses it if it fails.
    pub fn audit(&mut self, amp: &Amp, on_batch: &mut dyn FnMut() -> Result<()>) -> Result<Report> {
        let amp = self.calibrated(amp)?;
        let exam = self.examine(&amp, on_batch)?;
        let (finding, notes, alternative, instead, finer, planned_bytes, update_error) = Default::default();
        let mut report =
            Report { amp, finding, notes, alternative, instead, finer, planned_bytes, update_error, exam };
        if report.measurement().passes() {
            report.notes = report.remarks(&self.subject.model);
            self.check_update(&mut report)?;
        } else if let Some(recipe) = report.amp.recipe.filter(|_| !report.exam.surveys.is_empty()) {
            self.explain_recipe(&mut report, recipe)?;
        } else {
            report.finding = self.explain(&report.amp, &report.exam)?;
            self.try_others(&mut report);
        }
        report.notes.extend(report.recipe_notes());
        report.notes.extend(torch::caveats(&self.subject.model, &report));
        report.notes.extend(self.is_synthetic.then(notes::synthetic));
        Ok(report)
    }

    /// It is only advice, so a failure to measure it costs nothing but the advice.
    fn try_others(&mut self, report: &mut Report) {
        if report.finding.as_ref().is_some_and(|it| it.cause.is_beyond_precision() || it.scales.is_some()) {
            return;
        }
        let (dtype, like) = (report.measurement().dtype, report.amp.like);
        let mut passing = |dtype, like| {
            self.measure(&Amp::new(dtype).imitating(like), 1.0).ok().filter(Measurement::passes)
        };
        report.alternative = passing(if dtype == DType::Fp16 { DType::Bf16 } else { DType::Fp16 }, like);
        let safer: &[Like] = match like {
            Like::Halfpass => &[],
            Like::Autocast => &[Like::Halfpass],
            Like::Half => &[Like::Autocast, Like::Halfpass],
        };
        report.instead = safer.iter().find_map(|&like| Some((like, passing(dtype, like)?)));
    }

    fn check_update(&mut self, report: &mut Report) -> Result<()> {
        let (amp, most) = (&report.amp, MOST_LOST.max(report.measurement().gradient_tolerance()));
        let harmless = if amp.weight_rounding == Rounding::Nearest {
            report.measurement().tolerance
        } else {
            drift::WORKS
        };
        let has_no_masters = amp.level == Level::O3 && report.measurement().dtype.is_half();
        if self.subject.model.gradients.is_empty() {
            return Ok(());
        }
        if !self.subject.has_optimizer {
            let what = if amp.like == Like::Half { "a half optimizer works" } else { "o3 loses updates" };
            let [optimizer, lr] = ["optimizer", "lr"].map(setting);
            report.notes.extend(
                has_no_masters
                    .then(|| format!("to see whether {what}, give the {optimizer} and {lr} of your run")),
            );
            return Ok(());
        }
        match self.bad_update(amp, &report.exam) {
            Ok(Some(finding)) => (report.finding, report.update_error) = (Some(finding), Some(f64::INFINITY)),
            Ok(None) if has_no_masters => match self.lost_updates(amp, &report.exam.rewrite)? {
                Some((error, finding)) if error > most => {
                    (report.finding, report.update_error) = (Some(finding), Some(error));
                }
                Some((error, finding)) if error > harmless => {
                    report.notes.push(format!("{}. {}", finding.detail, finding.remedy));
                }
                _ => {}
            },
            Ok(None) => {}
            Err(error) if has_no_masters => return Err(error),
            // With masters it is the fp32 update, and the gradients have been judged.
            Err(error) => report.notes.push(format!("no update could be tried: {}", error.message)),
        }
        Ok(())
    }
}

impl Report {
    /// Such as `fp16-o2`.
    pub fn mode(&self) -> String {
        self.amp.mode(self.measurement().dtype)
    }

    /// Makes its texts fit to be shown.
    pub fn spell(&mut self, spelling: Spelling) {
        let of_finding = self.finding.iter_mut().flat_map(|it| [&mut it.detail, &mut it.remedy]);
        of_finding.chain(&mut self.notes).for_each(|text| *text = spell(text, spelling));
    }

    pub fn measurement(&self) -> &Measurement {
        &self.exam.measurement
    }

    pub fn passes(&self) -> bool {
        self.measurement().passes() && self.update_error.is_none()
    }

    /// The worst error, which is within the tolerance just if the mode passes.
    pub fn error(&self) -> f64 {
        self.measurement().error().max(self.update_error.unwrap_or(0.0))
    }

    /// Every floating tensor, in program order.
    pub fn rows<'a>(&'a self, model: &'a Model) -> impl Iterator<Item = Row<'a>> {
        let floats = model.values.iter().enumerate().filter(|(_, value)| value.is_float);
        floats.filter_map(|(id, value)| {
            let writer = model.writer(id).map(|op| &model.nodes[op].op);
            Some(Row {
                value: id,
                name: &value.name,
                source: writer.map_or(value.kind.name(), |op| &op.kind),
                op: writer,
                role: writer.map_or(Role::Forward, |op| op.role),
                half: self.exam.half_types[id],
                reading: self.exam.readings[id].as_ref()?,
            })
        })
    }

    /// The tensors that most deserve a look: the one at fault, then those where an overflow starts, then those
    /// that add the most error, then those nearest to the limit.
    pub fn ranked<'a>(&'a self, model: &'a Model, count: usize) -> Vec<Row<'a>> {
        let error = |value: usize| self.exam.readings[value].as_ref().map_or(0.0, Reading::error);
        let at_fault = self.finding.as_ref().and_then(|finding| finding.value);
        let rank = |row: &Row| {
            let reads = model.sources(row.value);
            let inherited = reads.iter().map(|&read| error(read)).fold(0.0, f64::max);
            let added = if inherited.is_finite() { row.reading.error() - inherited } else { 0.0 };
            let fullness =
                row.half.map_or(0.0, |half| row.reading.scaled_peak / half.format_or_fp32().largest());
            match () {
                () if Some(row.value) == at_fault => (4, 0.0),
                () if row.reading.overflow() > 0.0 && inherited.is_finite() => (3, -(row.value as f64)),
                () if added > self.measurement().tolerance && !self.passes() => (2, added),
                () if row.half.is_some() && (row.role != Role::Backward || inherited.is_finite()) => {
                    (1, fullness)
                }
                () => (0, added),
            }
        };
        let mut rows: Vec<_> = self.rows(model).map(|row| (rank(&row), row)).collect();
        rows.sort_by(|(a, _), (b, _)| b.0.cmp(&a.0).then(b.1.total_cmp(&a.1)));
        rows.into_iter().map(|(_, row)| row).take(count).collect()
    }
}

impl Row<'_> {
    pub const HEADINGS: [&'static str; 9] =
        ["tensor", "from", "dtype", "smallest", "largest", "overflow", "subnormal", "zero", "error"];

    pub fn dtype(&self) -> DType {
        self.half.unwrap_or(DType::Fp32)
    }

    /// One for each heading.
    pub fn cells(&self) -> Vec<String> {
        let reading = self.reading;
        let names = [self.name, self.source, self.dtype().name()].map(str::to_owned);
        let range = [reading.least.min(reading.peak), reading.peak].map(figure);
        let shares = [reading.overflow(), reading.subnormal(), reading.zero()].map(percent);
        names.into_iter().chain(range).chain(shares).chain([figure(reading.error())]).collect()
    }
}

impl Measurement {
    /// The figures of the verdict, in one sentence without its full stop.
    pub fn summary(&self) -> String {
        let mut parts = vec![format!("error {} (tolerance {})", figure(self.result_error()), self.tolerance)];
        let limit = figure(self.gradient_tolerance());
        parts.extend(self.gradient_error().map(|error| format!("gradient {} ({limit})", figure(error))));
        parts.extend(self.state_error().map(|error| format!("state {} ({limit})", figure(error))));
        parts.extend(self.scale().map(|scale| format!("loss scale {}", figure(scale))));
        parts.push(format!("half FLOPs {}", percent(self.half_flops)));
        parts.extend(self.narrow_flops.map(|share| format!("narrow FLOPs {}", percent(share))));
        parts.join(", ")
    }
}

/// A number to about three digits; whole numbers of up to six are given in full.
pub(crate) fn figure(value: f64) -> String {
    match value.abs() {
        magnitude if magnitude == 0.0 || !magnitude.is_finite() => value.to_string(),
        100.0..1e6 => format!("{value:.0}"),
        magnitude @ 0.01..100.0 => {
            let decimals = (2.0 - magnitude.log10().floor()) as usize;
            format!("{value:.decimals$}").trim_end_matches('0').trim_end_matches('.').to_owned()
        }
        _ => format!("{value:.1e}"),
    }
}

/// A share. Only nothing is `0%`, and only everything `100%`.
pub(crate) fn percent(share: f64) -> String {
    match share * 100.0 {
        0.0 => "0%".to_owned(),
        ..0.1 => "<0.1%".to_owned(),
        100.0.. => "100%".to_owned(),
        percent => format!("{:.1}%", percent.min(99.9)),
    }
}
