//! Searches for a small set of ops whose staying in fp32 brings a rewrite within the tolerance.
//!
//! Ops whose values come near the limit of the half type are kept whatever the measured error, since other
//! batches will have larger ones. If those are not enough, the search starts from everything in fp32 and
//! releases ops by bisection, matmuls first and the suspects of the diagnosis last.

mod headroom;
mod words;

use std::collections::{BTreeSet, HashSet};

use indexmap::IndexMap;

use self::headroom::{Risks, is_matmul_or_conv};
use super::cause::Cause;
use super::measure::Auditor;
use super::measurement::Measurement;
use super::model::Subject;
use super::report::Report;
use crate::error::Result;
use crate::ir::{DType, Role};
use crate::setting::setting;

use crate::passes::{Amp, Policy, Reason, Target};

/// Mere caution keeps matmuls in fp32 only while this share of the FLOPs stays in half precision.
const CAUTIOUS_HALF_FLOPS: f64 = 0.8;
/// The share of the tolerance that the search uses up; the rest is for unseen batches.
const MARGIN: f64 = 0.75;
/// The most measurements spent on releasing matmuls and convolutions, and again on the other ops.
const TRIALS: usize = 64;

pub(crate) enum Search {
    Found(Cure),
    /// Says why no policy works.
    NotFound(String),
}

pub(crate) struct Cure {
    /// Includes the patterns that the audit was given.
    pub policy: Policy,
    /// The patterns that the search added.
    pub added: Vec<String>,
    /// With the policy, for each mode.
    pub measurements: Vec<Measurement>,
}

/// The ops that one pattern keeps in fp32.
#[derive(Default)]
struct Candidate {
    pattern: String,
    is_matmul_or_conv: bool,
    is_hot: bool,
    is_suspect: bool,
    /// Its place among the matmuls that feed a running sum near the limit.
    feeder: Option<usize>,
}

impl Auditor<'_> {
    /// Finds one policy under which all the reports' modes pass, for their targets and for ours.
    /// `on_trial` is called after each measurement.
    pub fn cure(&mut self, reports: &[Report], on_trial: &mut dyn FnMut() -> Result<()>) -> Result<Search> {
        let mut ours = Vec::new();
        for report in reports.iter().filter(|report| report.amp.target != Target::Halfpass) {
            ours.push(self.audit(&Amp { target: Target::Halfpass, ..report.amp.clone() }, &mut || Ok(()))?);
        }
        let mut added: Vec<String> = Vec::new();
        for report in reports.iter().chain(&ours) {
            let cause = report.finding.as_ref().map(|finding| finding.cause);
            if let Some(cause) =
                cause.filter(|&cause| cause.is_beyond_precision() || cause == Cause::UpdatesLost)
            {
                return Ok(Search::NotFound(format!("keeping ops in fp32 does not help against {cause}")));
            }
            let candidates = candidates(&self.subject, report);
            if report.passes() {
                added.extend(candidates.into_iter().filter(|it| it.is_hot).map(|it| it.pattern));
                continue;
            }
            let amp = with_patterns(&report.amp, added.iter());
            let mut searcher =
                Searcher { auditor: self, amp, candidates, target: MARGIN, trials: 0, on_trial };
            match searcher.search()? {
                Some(patterns) => added.extend(patterns),
                None => return Ok(Search::NotFound(why_none_works(report))),
            }
        }
        let mut seen = HashSet::new();
        added.retain(|pattern| seen.insert(pattern.clone()));
        let (mut policy, mut measurements) = (Policy::default(), Vec::new());
        for report in reports.iter().chain(&ours) {
            let amp = with_patterns(&report.amp, added.iter());
            let measurement = self.measure(&amp, f64::INFINITY)?;
            if !measurement.passes() {
                let mode = report.mode();
                return Ok(Search::NotFound(format!(
                    "what cures the other modes fails {mode}; audit one mode at a time"
                )));
            }
            measurements.push(measurement);
            policy = amp.policy;
            policy.fp32.extend(amp.keep.fp32);
            policy.half.extend(amp.keep.half);
        }
        measurements.truncate(reports.len());
        Ok(Search::Found(Cure { policy, added, measurements }))
    }
}

fn why_none_works(report: &Report) -> String {
    let hint = match report.amp.keep.half.is_empty() {
        true => String::new(),
        false => format!("; {} beats any policy, so drop it", setting("keep_half")),
    };
    format!("{} fails even with every op in fp32 that a policy can keep there{hint}", report.mode())
}

fn with_patterns<'a>(amp: &Amp, patterns: impl Iterator<Item = &'a String>) -> Amp {
    let mut amp = amp.clone();
    amp.policy.fp32.extend(patterns.cloned());
    amp
}

/// The forward ops that run in half precision, or may come to once their neighbours move. Gradients follow them.
fn candidates(subject: &Subject, report: &Report) -> Vec<Candidate> {
    let (model, exam) = (&subject.model, &report.exam);
    let risks = Risks::of(model, exam);
    let mut suspects: HashSet<&str> = HashSet::new();
    for &op in report.finding.iter().flat_map(|finding| &finding.suspects) {
        let decision = &exam.rewrite.report.decisions[op];
        suspects.insert(if let Reason::Forward { of } = &decision.reason { of } else { &decision.output });
    }
    let mut candidates: IndexMap<&str, Candidate> = IndexMap::new();
    for (op, decision) in exam.rewrite.report.decisions.iter().enumerate() {
        let may_be_half =
            decision.precision.is_some_and(DType::is_half) || decision.reason == Reason::FewestBytes;
        if decision.role == Role::Backward || !may_be_half || !subject.own_outputs.contains(&decision.output)
        {
            continue;
        }
        let pattern = decision.node.as_deref().filter(|name| !name.is_empty()).unwrap_or(&decision.output);
        let candidate = candidates.entry(pattern).or_default();
        pattern.clone_into(&mut candidate.pattern);
        candidate.is_matmul_or_conv |= is_matmul_or_conv(&model.nodes[op]);
        candidate.is_hot |= risks.is_hot[op];
        candidate.feeder = candidate.feeder.or(risks.feeders.iter().position(|&feeder| feeder == op));
        candidate.is_suspect |= suspects.contains(decision.output.as_str());
    }
    candidates.into_values().collect()
}

struct Searcher<'a, 's> {
    auditor: &'a mut Auditor<'s>,
    amp: Amp,
    candidates: Vec<Candidate>,
    /// The share of the tolerance that a set may use.
    target: f64,
    /// How many more measurements the current stage may take.
    trials: usize,
    on_trial: &'a mut dyn FnMut() -> Result<()>,
}

impl Searcher<'_, '_> {
    fn search(&mut self) -> Result<Option<Vec<String>>> {
        let mut kept: BTreeSet<usize> = self.those(|candidate| candidate.is_hot).into_iter().collect();
        if kept.is_empty() || self.tolerance_used(&kept, self.target)? > self.target {
            kept = (0..self.candidates.len()).collect();
            let best = self.tolerance_used(&kept, 1.0)?;
            if best > 1.0 {
                return Ok(None);
            }
            self.target = self.target.max((best + 1.0) / 2.0);
            for matmuls in [true, false] {
                self.trials = TRIALS;
                for suspects in [false, true] {
                    let group = self.those(|it| {
                        !it.is_hot && it.is_matmul_or_conv == matmuls && it.is_suspect == suspects
                    });
                    self.release(&mut kept, group)?;
                    self.trials = self.trials.max(TRIALS / 4);
                }
            }
        }
        self.keep_feeders(&mut kept)?;
        Ok(Some(kept.into_iter().map(|index| self.candidates[index].pattern.clone()).collect()))
    }

    /// Spends FLOPs that can be spared on room for other batches.
    fn keep_feeders(&mut self, kept: &mut BTreeSet<usize>) -> Result<()> {
        let mut feeders = self.those(|candidate| candidate.feeder.is_some());
        feeders.sort_by_key(|&index| self.candidates[index].feeder);
        let mut more = kept.clone();
        for feeder in feeders {
            if more.insert(feeder)
                && self.auditor.subject.rewrite(&self.amp_keeping(&more))?.report.half_flops
                    < CAUTIOUS_HALF_FLOPS
            {
                more.remove(&feeder);
            }
        }
        if more != *kept && self.tolerance_used(&more, self.target)? <= self.target {
            *kept = more;
        }
        Ok(())
    }

    fn amp_keeping(&self, kept: &BTreeSet<usize>) -> Amp {
        with_patterns(&self.amp, kept.iter().map(|&index| &self.candidates[index].pattern))
    }

    fn those(&self, wanted: impl Fn(&Candidate) -> bool) -> Vec<usize> {
        (0..self.candidates.len()).filter(|&index| wanted(&self.candidates[index])).collect()
    }

    /// Lets as much of `group` go back to half precision as the target allows. Large parts are tried first,
    /// so running out of trials leaves only small ones in fp32.
    fn release(&mut self, kept: &mut BTreeSet<usize>, group: Vec<usize>) -> Result<()> {
        let mut parts = std::collections::VecDeque::from([group]);
        while let Some(mut part) = parts.pop_front().filter(|part| !part.is_empty() && self.trials > 0) {
            self.trials -= 1;
            let fewer: BTreeSet<usize> = kept.iter().copied().filter(|index| !part.contains(index)).collect();
            if self.tolerance_used(&fewer, self.target)? <= self.target {
                *kept = fewer;
            } else if part.len() > 1 {
                let second = part.split_off(part.len() / 2);
                parts.extend([part, second]);
            }
        }
        Ok(())
    }

    fn tolerance_used(&mut self, kept: &BTreeSet<usize>, limit: f64) -> Result<f64> {
        let tolerance_used = self.auditor.measure(&self.amp_keeping(kept), limit)?.tolerance_used();
        (self.on_trial)()?;
        Ok(tolerance_used)
    }
}
