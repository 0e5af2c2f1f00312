//! The outcome of an audit, as its callers get it.

use std::fmt;
use std::path::{Path, PathBuf};

use serde::{Serialize, Serializer};

use super::cure::Search;
use super::measure::Measurement;
use super::model::Model;
use super::report::Report;
use super::{html, json, listing};
use crate::error::{Error, ErrorKind, Result};
use crate::formats::write_atomic;
use crate::passes::Policy;
use crate::setting::{Spelling, setting};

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
    /// The cure, if one was searched for and found.
    pub policy: Option<Policy>,
    /// Each mode, without that policy.
    pub modes: Vec<ModeReport>,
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
        spelling: Spelling,
    ) -> Self {
        reports.iter_mut().for_each(|report| report.spell(spelling));
        let mode = |report: &Report| ModeReport {
            mode: report.mode(),
            passed: report.passes(),
            error: report.error(),
            gradient_error: report.measurement().gradient_error(),
            finding: report.finding.as_ref().map(ToString::to_string),
            notes: report.notes.clone(),
        };
        let policy = if let Some(Search::Found(cure)) = &search { Some(cure.policy.clone()) } else { None };
        let worst = worst(&reports);
        Self {
            passed: policy.is_some() || (worst.passes() && search.is_none()),
            error: cured(search.as_ref()).map_or(worst.error(), Measurement::error),
            cause: worst.finding.as_ref().map(|finding| finding.cause.key()),
            first_bad_op: worst.finding.as_ref().map(|finding| finding.first_bad_op.clone()),
            policy,
            modes: reports.iter().map(mode).collect(),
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
            (Some(Search::Found(_)), _) | (None, None) => return Ok(()),
            (None, Some(report)) => {
                let fault = report.finding.as_ref().map(|it| format!(" ({}: {})", it.cause, it.first_bad_op));
                format!("{} is outside the tolerance{}", report.mode(), fault.unwrap_or_default())
            }
        };
        Err(Error::new(ErrorKind::Training, message))
    }

    /// Writes the report as one page that needs no script, no other file and no network.
    ///
    /// # Errors
    /// If the file cannot be written, which leaves it as it was.
    pub fn save_html(&self, path: impl AsRef<Path>) -> Result<()> {
        write_atomic(path.as_ref(), html::page(self))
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

    pub(super) fn worst(&self) -> &Report {
        worst(&self.reports)
    }

    pub(super) fn cured(&self) -> Option<&Measurement> {
        cured(self.search.as_ref())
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
