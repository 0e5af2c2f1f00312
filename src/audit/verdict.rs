//! The outcome of an audit, as its callers get it.

use std::fmt;
use std::path::{Path, PathBuf};

use serde::{Serialize, Serializer};

use super::cure::Search;
use super::gaps::Unmeasured;
use super::measurement::Measurement;
use super::model::Model;
use super::report::{Report, figure, percent};
use super::{html, json, listing};
use crate::error::{Error, ErrorKind, Result};
use crate::formats::write_atomic;
use crate::ir::Op;
use crate::passes::{Like, Policy};
use crate::setting::{Spelling, setting, spell};

/// JSON has the agreement of every tensor of logits, and a verdict that of so many.
const MOST_LOGITS: usize = 3;

/// What an audit found. It displays as the command's report, and serialises as the list of its JSON lines.
#[non_exhaustive]
pub struct AuditReport {
    /// Whether every mode is within the tolerance; after a search for a cure, whether one was found.
    pub passed: bool,
    /// The worst relative error of any mode, with the policy if one was found.
    pub error: f64,
    /// Why the worst mode fails without a policy, such as `forward_overflow`.
    pub cause: Option<&'static str>,
    /// The first op at fault in that mode.
    pub first_bad_op: Option<String>,
    /// The module or layer that made that op, if the program's file says.
    pub module: Option<String>,
    /// Likewise its file, line and code.
    pub source: Option<String>,
    /// The cure, if one was searched for and found.
    pub policy: Option<Policy>,
    /// Each mode, without that policy.
    pub modes: Vec<ModeReport>,
    /// The share of the ops, from 0 to 1, that could not be run. Above 0, the audit does not pass.
    pub unmeasured: f64,
    pub(super) gap: Option<Unmeasured>,
    pub(super) model: Model,
    /// At least one.
    pub(super) reports: Vec<Report>,
    pub(super) search: Option<Search>,
    pub(super) policy_file: Option<PathBuf>,
    pub(super) spelling: Spelling,
    /// Names the program.
    pub(super) title: String,
}

/// How one rewrite compares with fp32.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct ModeReport {
    /// Such as `fp16-o2`.
    pub mode: String,
    /// Whether it is within the tolerance.
    pub passed: bool,
    /// The worst relative error, which is within the tolerance just if the mode passes.
    pub error: f64,
    /// The worst relative error of all gradients, taken as one vector.
    pub gradient_error: Option<f64>,
    /// With a recipe, the share of a step's matmul and convolution FLOPs that follow it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub narrow_flops: Option<f64>,
    /// If any mode has a recipe, the memory that a step takes in this one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub planned_bytes: Option<usize>,
    /// If it fails: the cause, the op and the fix, in words.
    pub finding: Option<String>,
    /// What is worth knowing but does no harm.
    pub notes: Vec<String>,
}

impl AuditReport {
    pub(super) fn new(
        title: String,
        model: Model,
        mut reports: Vec<Report>,
        search: Option<Search>,
        mut gap: Option<Unmeasured>,
        spelling: Spelling,
    ) -> Self {
        reports.iter_mut().for_each(|report| report.spell(spelling));
        gap.iter_mut().for_each(|gap| gap.message = spell(&gap.message, spelling));
        let mode = |report: &Report| ModeReport {
            mode: report.mode(),
            passed: report.passes() && gap.is_none(),
            error: report.error(),
            gradient_error: report.measurement().gradient_error(),
            narrow_flops: report.measurement().narrow_flops,
            planned_bytes: report.planned_bytes,
            finding: report.finding.as_ref().map(ToString::to_string),
            notes: report.notes.clone(),
        };
        let policy = if let Some(Search::Found(cure)) = &search { Some(cure.policy.clone()) } else { None };
        let worst = worst(&reports);
        let op = worst.finding.as_ref().and_then(|finding| finding.op).map(|op| &model.nodes[op].op);
        Self {
            passed: gap.is_none() && (policy.is_some() || (worst.passes() && search.is_none())),
            error: cured(search.as_ref()).map_or(worst.error(), Measurement::error),
            cause: worst.finding.as_ref().map(|finding| finding.cause.key()),
            first_bad_op: worst.finding.as_ref().map(|finding| finding.first_bad_op.clone()),
            module: op.and_then(Op::module).map(str::to_owned),
            source: op.and_then(Op::source).map(str::to_owned),
            policy,
            modes: reports.iter().map(mode).collect(),
            unmeasured: gap.as_ref().map_or(0.0, |gap| gap.share),
            gap,
            model,
            reports,
            search,
            policy_file: None,
            spelling,
            title,
        }
    }

    /// The verdict as a result.
    ///
    /// # Errors
    /// Says in a line why the audit has not passed.
    pub fn check(&self) -> Result<()> {
        let message = match (&self.search, self.reports.iter().find(|report| !report.passes())) {
            (Some(Search::NotFound(reason)), _) => format!("no policy works: {reason}"),
            (Some(Search::Found(_)), _) | (None, None) => match &self.gap {
                Some(gap) => format!("{} of the ops could not be measured", percent(gap.share)),
                None => return Ok(()),
            },
            (None, Some(report)) => {
                let fault = report.finding.as_ref().map(|it| format!(" ({}: {})", it.cause, it.first_bad_op));
                format!("{} is outside the tolerance{}", report.mode(), fault.unwrap_or_default())
            }
        };
        Err(Error::new(ErrorKind::Training, message))
    }

    /// The report as one page that needs no script, no other file and no network.
    pub fn to_html(&self) -> String {
        html::page(self)
    }

    /// Writes [`Self::to_html`].
    ///
    /// # Errors
    /// If the file cannot be written, which leaves it as it was.
    pub fn save_html(&self, path: impl AsRef<Path>) -> Result<()> {
        write_atomic(path.as_ref(), self.to_html())
    }

    /// Writes [`Self::policy`] for [`Policy::load`]. The report then names that file in its advice.
    ///
    /// # Errors
    /// If there is no policy, or the file cannot be written.
    pub fn save_policy(&mut self, path: impl AsRef<Path>) -> Result<()> {
        let none =
            || Error::setting(format!("the audit has found no policy; {} searches for one", setting("cure")));
        write_atomic(path.as_ref(), self.policy.as_ref().ok_or_else(none)?.to_json())?;
        self.policy_file = Some(path.as_ref().to_owned());
        Ok(())
    }

    fn verdict(&self, report: &Report) -> &'static str {
        match (report.passes(), &self.gap) {
            (false, _) => "FAILS",
            (true, Some(_)) => "INCOMPLETE",
            (true, None) => "all clear",
        }
    }

    /// The line that opens a mode's verdict.
    pub(super) fn heading(&self, report: &Report) -> String {
        let verdict = self.verdict(report);
        let batches = match report.measurement().steps.len() {
            1 => "1 batch".to_owned(),
            count => format!("{count} batches"),
        };
        format!("{}: {verdict} on {batches}, {}", report.mode(), imitated(report.amp.like))
    }

    /// The labelled lines of a mode's verdict, in which backticks mark names.
    pub(super) fn fields(&self, report: &Report) -> Vec<(&'static str, String)> {
        let mut fields = vec![("measured", report.measurement().summary())];
        let agreements = report.agreements(&self.model);
        fields.extend(agreements.iter().take(MOST_LOGITS).map(|it| ("logits", it.words())));
        fields.extend(report.narrow_words(&self.model).map(|words| ("narrow", words)));
        fields.extend(self.gap.iter().map(|gap| ("left out", gap.message.clone())));
        if let Some(finding) = &report.finding {
            fields.push(("cause", finding.cause.to_string()));
            fields.push(("first op", finding.first_bad_op.clone()));
            let op = finding.op.map(|op| &self.model.nodes[op].op);
            fields.extend(op.and_then(Op::module).map(|module| ("module", module.to_owned())));
            fields.extend(op.and_then(Op::source).map(|source| ("source", source.to_owned())));
            fields.push(("what", finding.detail.clone()));
            fields.push(("fix", finding.remedy.clone()));
            let others = report.alternative.iter();
            fields.extend(others.map(|other| ("or", format!("{} passes: {}", other.dtype, other.summary()))));
            fields.extend(
                report
                    .finer
                    .iter()
                    .map(|(recipe, other)| ("or", format!("{recipe} passes: {}", other.summary()))),
            );
            let others = report.instead.iter();
            fields.extend(
                others.map(|(like, other)| {
                    ("or", format!("it passes {}: {}", imitated(*like), other.summary()))
                }),
            );
            let may_be_cured =
                op.is_some() && finding.scales.is_none() && !finding.cause.is_beyond_precision();
            if may_be_cured && self.search.is_none() && report.amp.like == Like::Halfpass {
                let search = (self.spelling)("cure", None);
                let what = if finding.cause.is_of_recipe() {
                    "layers to keep in half"
                } else {
                    "ops to keep in fp32"
                };
                fields.push(("or", format!("{search} searches for the {what}, and measures the result")));
            }
        }
        let protections = Vec::from_iter(report.protections(&self.model).iter().map(|it| {
            let more = if it.count > 1 { format!(" and {} more", it.count - 1) } else { String::new() };
            let node = self.model.nodes[it.first].op.node.clone();
            format!("{} ({}{more})", it.what, node.unwrap_or_else(|| self.model.describe(it.first, None)))
        }));
        fields.extend((!protections.is_empty()).then(|| ("protected", protections.join("; "))));
        fields.extend(report.notes.iter().map(|note| ("note", note.clone())));
        fields
    }

    pub(super) const COMPARISON_HEADINGS: [&str; 7] =
        ["mode", "verdict", "error", "tolerance", "gradient", "narrow FLOPs", "planned MB"];

    /// A row for each mode, if there are several and one has a recipe.
    pub(super) fn comparison(&self) -> Option<Vec<Vec<String>>> {
        let row = |report: &Report| {
            let measurement = report.measurement();
            let forward =
                measurement.grades().filter(|it| it.measure.is_result() || it.measure.is_inner_logits());
            vec![
                report.mode(),
                self.verdict(report).to_owned(),
                figure(forward.map(|grade| grade.error).fold(0.0, f64::max)),
                measurement.tolerance.to_string(),
                measurement.gradient_error().map(figure).unwrap_or_default(),
                percent(measurement.narrow_flops.unwrap_or(0.0)),
                report.planned_bytes.map(|bytes| figure(bytes as f64 / 1e6)).unwrap_or_default(),
            ]
        };
        let compares =
            self.reports.len() > 1 && self.reports.iter().any(|report| report.amp.recipe.is_some());
        compares.then(|| self.reports.iter().map(row).collect())
    }

    pub(super) fn worst(&self) -> &Report {
        worst(&self.reports)
    }

    pub(super) fn cured(&self) -> Option<&Measurement> {
        cured(self.search.as_ref())
    }
}

fn imitated(like: Like) -> &'static str {
    match like {
        Like::Halfpass => "as halfpass rewrites it",
        Like::Autocast => "like torch.autocast",
        Like::Half => "like model.half()",
    }
}

fn worst(reports: &[Report]) -> &Report {
    let worst =
        reports.iter().max_by(|a, b| b.passes().cmp(&a.passes()).then(a.error().total_cmp(&b.error())));
    worst.expect("an audit has a mode")
}

/// The worst mode with the policy that was found.
fn cured(search: Option<&Search>) -> Option<&Measurement> {
    let Search::Found(cure) = search? else { return None };
    cure.measurements.iter().max_by(|a, b| a.error().total_cmp(&b.error()))
}

impl fmt::Display for AuditReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&listing::text(self))
    }
}

impl fmt::Debug for AuditReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { passed, policy, modes, .. } = self;
        f.debug_struct("AuditReport")
            .field("passed", passed)
            .field("policy", policy)
            .field("modes", modes)
            .finish_non_exhaustive()
    }
}

impl Serialize for AuditReport {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(json::lines(self))
    }
}
