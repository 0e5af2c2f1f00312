//! Searches for a small policy that brings a rewrite within the tolerance, and tries it on batches that it has not seen.
//!
//! `units` groups the ops that play the same part in repeated blocks, and finds those that other batches may overflow.
//! `search` adds what the error asks for, `weights` leaves weights in half where that does no harm, and `patterns`
//! names the result. Under a recipe, `layers` then finds what must leave that.

mod layers;
mod patterns;
mod search;
mod units;
mod weights;
mod words;

use std::collections::HashMap;
use std::hash::BuildHasher;

use indexmap::IndexSet;

use self::units::Units;
use super::gaps::Gaps;
use super::measure::Auditor;
use super::measurement::Measurement;
use super::report::Report;
use crate::error::Result;
use crate::ir::{DType, Tensor};
use crate::passes::{Amp, Decision, Like, Policy, Reason, Target};
use crate::setting::setting;

/// One batch in this many is held out, rounding up.
const HELD_OUT: usize = 4;

pub(crate) enum Search {
    Found(Box<Cure>),
    /// Says why no policy works.
    NotFound(String),
}

pub(crate) struct Cure {
    /// Includes the patterns that the audit was given.
    pub policy: Policy,
    /// The patterns that the search added to `fp32`.
    pub added: Vec<String>,
    /// Those that it added to `half` and that name weights.
    added_weights: Vec<String>,
    /// The others there, which take layers and products out of a recipe.
    added_layers: Vec<String>,
    /// How many ops `added` keeps in fp32.
    kept: usize,
    /// With the policy, for each mode, on all batches.
    pub measurements: Vec<Measurement>,
    /// For each mode, the share of the weights' bytes that are in half precision. Empty if some op cannot run.
    half_weights: Vec<f64>,
    held_out: HeldOut,
    /// The patterns that other parts of the data needed. The figures above are without them.
    for_others: Vec<String>,
}

impl Cure {
    pub fn is_empty(&self) -> bool {
        self.added.is_empty() && self.added_layers.is_empty()
    }

    /// Takes the policy that a search on another part of the data has made of this one.
    pub fn widen_to(&mut self, policy: &Policy) {
        let is_new = |it: &&String| !self.policy.fp32.contains(it) && !self.policy.half.contains(it);
        let layers = policy.half.iter().filter(|it| !it.starts_with(Policy::WEIGHT));
        self.for_others.extend(policy.fp32.iter().chain(layers).filter(is_new).cloned());
        self.policy = policy.clone();
    }
}

/// What is known of batches that played no part in the search.
enum HeldOut {
    /// There was only one batch.
    Nothing,
    /// The policy's worst error on them, in any mode and under any target.
    Passed { batches: usize, error: f64 },
    /// A first policy had this error on them, so a second search took them in.
    TakenIn { batches: usize, error: f64 },
    /// A first policy passed on them with a value near the limit, so a second search took them in.
    NearLimit { batches: usize },
}

/// Measures choices on the auditor's batches.
struct Trials<'a, 's> {
    auditor: &'a mut Auditor<'s>,
    gaps: &'a Gaps,
    on_trial: &'a mut dyn FnMut() -> Result<()>,
}

impl Auditor<'_> {
    /// Finds one policy under which all the reports' modes pass, for their targets and for ours.
    /// `on_trial` is called after each measurement.
    pub fn cure(
        &mut self,
        reports: &[Report],
        gaps: &Gaps,
        on_trial: &mut dyn FnMut() -> Result<()>,
    ) -> Result<Search> {
        let mut findings = reports.iter().filter_map(|report| report.finding.as_ref());
        // A finding with no op of the model is the update's.
        if let Some(cause) =
            findings.find(|it| it.cause.is_beyond_precision() || it.op.is_none()).map(|it| it.cause)
        {
            return Ok(Search::NotFound(format!("keeping ops in fp32 does not help against {cause}")));
        }
        let steps = self.steps.clone();
        let search = Trials { auditor: self, gaps, on_trial }.hold_out(reports, &steps);
        self.steps = steps;
        search
    }
}

impl Trials<'_, '_> {
    fn hold_out(&mut self, reports: &[Report], steps: &[u64]) -> Result<Search> {
        let mut plain = Vec::from_iter(reports.iter().map(|report| report.amp.clone()));
        plain.extend(
            reports
                .iter()
                .map(|report| ours(&report.amp))
                .filter(|amp| reports.iter().all(|it| it.amp != *amp)),
        );

        let (mut seen, unseen, batches) = self.split(steps)?;
        let mut unseen = Some(unseen).filter(|_| batches > 0);
        let mut held_out = HeldOut::Nothing;
        loop {
            plain = self.calibrated(&plain, &seen)?;
            let added = match self.choose(&plain, &seen)? {
                Ok(added) => added,
                Err(reason) => return Ok(Search::NotFound(reason)),
            };
            let amps = Vec::from_iter(plain.iter().map(|amp| with(amp, &added)));
            if let Some(unseen) = unseen.take() {
                held_out = self.try_on(&amps, unseen, batches)?;
                if !matches!(held_out, HeldOut::Passed { .. }) {
                    seen = steps.to_vec();
                    continue;
                }
            }
            let amps = self.calibrated(&amps, steps)?;
            let mut measurements = self.measure(&amps, steps)?;
            if let Some((failed, amp)) = measurements.iter().zip(&amps).find(|(it, _)| !it.passes()) {
                let mode = amp.mode(failed.dtype);
                let reason = format!("what cures the other modes fails {mode}; audit one mode at a time");
                return Ok(Search::NotFound(reason));
            }
            measurements.truncate(reports.len());
            let rewrites = amps[..reports.len()].iter().map(|amp| self.auditor.subject.rewrite(amp));
            let rewrites = rewrites.collect::<Result<Vec<_>>>()?;
            let whole = rewrites.iter().filter(|_| self.gaps.read_elsewhere.is_none());
            let half_weights = whole.map(weights::half_share).collect();
            let is_kept = |it: &&Decision| matches!(&it.reason, Reason::Policy { pattern } if added.fp32.contains(pattern));
            let kept = rewrites[0].report.decisions.iter().filter(is_kept).count();
            let policy = with(&amps[0], &amps[0].keep).policy;
            let Policy { fp32: added, half, .. } = added;
            let (added_weights, added_layers) =
                half.into_iter().partition(|it| it.starts_with(Policy::WEIGHT));
            return Ok(Search::Found(Box::new(Cure {
                policy,
                added,
                added_weights,
                added_layers,
                kept,
                measurements,
                half_weights,
                held_out,
                for_others: Vec::new(),
            })));
        }
    }

    /// How cured modes do on the held-out steps.
    fn try_on(&mut self, amps: &[Amp], steps: Vec<u64>, batches: usize) -> Result<HeldOut> {
        self.auditor.steps = steps;
        let (mut error, mut passes, mut is_near) = (0f64, true, false);
        for amp in amps {
            let exam = self.auditor.examine(amp, &mut || Ok(()))?;
            error = error.max(exam.measurement.error());
            passes &= exam.measurement.passes();
            is_near |= Units::of(&self.auditor.subject, &exam).come_near_limit();
        }
        Ok(match (passes, is_near) {
            (false, _) => HeldOut::TakenIn { batches, error },
            (true, true) => HeldOut::NearLimit { batches },
            (true, false) => HeldOut::Passed { batches, error },
        })
    }

    /// The steps to search on, those to hold out, and how many batches the latter have. Steps may repeat a batch.
    fn split(&self, steps: &[u64]) -> Result<(Vec<u64>, Vec<u64>, usize)> {
        let (mut distinct, mut ranks) = (IndexSet::new(), HashMap::new());
        for &step in steps {
            let batch = self.auditor.batch(step)?;
            let hash = distinct.hasher().hash_one(Vec::from_iter(batch.tensors.values().map(Tensor::bytes)));
            ranks.insert(step, distinct.insert_full(hash).0);
        }
        let batches = distinct.len().div_ceil(HELD_OUT).min(distinct.len() - 1);
        let (seen, unseen) = steps.iter().partition(|step| ranks[step] < distinct.len() - batches);
        Ok((seen, unseen, batches))
    }

    /// The patterns that all of `plain` need on these batches, or why there are none. It looks at no other batch.
    fn choose(&mut self, plain: &[Amp], steps: &[u64]) -> Result<Result<Policy, String>> {
        let (mut added, mut exams) = (Policy::default(), Vec::new());
        self.auditor.steps = steps.to_vec();
        let has_layers = |amp: &Amp| {
            Ok(amp.recipe.is_some() && self.auditor.subject.rewrite(amp)?.report.layers().next().is_some())
        };
        let has_layers = plain.iter().map(has_layers).collect::<Result<Vec<bool>>>()?;
        let narrow = Vec::from_iter(plain.iter().zip(&has_layers).filter(|it| *it.1).map(|it| it.0));
        // What half precision needs comes first, whatever the recipe adds.
        let plain = Vec::from_iter(
            plain.iter().zip(has_layers).map(|(amp, has)| if has { amp.all_wide() } else { amp.clone() }),
        );
        for amp in &plain {
            let exam = self.auditor.examine(amp, &mut || Ok(()))?;
            let Some(patterns) = search::search(self, &exam, &with(amp, &added))? else {
                return Ok(Err(why_none_works(amp, exam.rewrite.report.dtype)));
            };
            let new = Vec::from_iter(patterns.into_iter().filter(|it| !added.fp32.contains(it)));
            added.fp32.extend(new);
            exams.push(exam);
        }
        if !added.fp32.is_empty() {
            added.half =
                weights::search(self, &exams, &Vec::from_iter(plain.iter().map(|it| with(it, &added))))?;
        }
        for amp in narrow {
            let Some(patterns) = layers::search(self, &with(amp, &added))? else {
                return Ok(Err(format!(
                    "{} beats any policy for the layers that it names, so drop it",
                    setting("keep_narrow")
                )));
            };
            added.half.extend(patterns);
        }
        Ok(Ok(added))
    }

    fn calibrated(&mut self, amps: &[Amp], steps: &[u64]) -> Result<Vec<Amp>> {
        self.auditor.steps = steps.to_vec();
        amps.iter().map(|amp| self.auditor.calibrated(amp)).collect()
    }

    fn measure(&mut self, amps: &[Amp], steps: &[u64]) -> Result<Vec<Measurement>> {
        self.auditor.steps = steps.to_vec();
        amps.iter().map(|amp| self.auditor.measure(amp, f64::INFINITY)).collect()
    }

    /// The most of the tolerance that any of `amps` uses, or else some share above `limit`.
    fn tolerance_used(&mut self, amps: &[Amp], limit: f64) -> Result<f64> {
        let mut most = 0.0;
        for amp in amps {
            let measurement = self.auditor.measure(amp, limit)?;
            (self.on_trial)()?;
            most = measurement.tolerance_used().max(most);
            if most > limit {
                // The batch that ended this trial is the likeliest to end the next.
                self.auditor.steps[..measurement.steps.len()].rotate_right(1);
                break;
            }
        }
        Ok(most)
    }
}

/// The rewrite that `run` would make of the same choices.
fn ours(amp: &Amp) -> Amp {
    let Amp { level, loss_scale, .. } = if amp.like == Like::Halfpass { amp.clone() } else { Amp::default() };
    Amp { target: Target::Halfpass, like: Like::Halfpass, level, loss_scale, ..amp.clone() }
}

fn why_none_works(amp: &Amp, dtype: DType) -> String {
    let rounded = amp.policy.half.iter().find(|pattern| pattern.starts_with(Policy::WEIGHT));
    let hint = match rounded {
        _ if amp.keep.half.iter().any(|it| Policy::of_product(it).is_none()) => {
            format!("; {} beats any policy, so drop it", setting("keep_half"))
        }
        Some(pattern) => format!("; the given policy rounds weights, so take `{pattern}` out of it"),
        None => String::new(),
    };
    format!("{} fails even with every op in fp32 that a policy can keep there{hint}", amp.mode(dtype))
}

fn with(amp: &Amp, added: &Policy) -> Amp {
    let mut amp = amp.clone();
    amp.policy.fp32.extend_from_slice(&added.fp32);
    amp.policy.half.extend_from_slice(&added.half);
    amp.policy.narrow.extend_from_slice(&added.narrow);
    amp
}
