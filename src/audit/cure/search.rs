//! Finds the ops to keep in fp32, by releasing all others.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};

use super::Trials;
use super::patterns::{Namer, Set};
use super::units::Units;
use crate::audit::measure::Examination;
use crate::audit::report::HEADROOM;
use crate::error::Result;
use crate::passes::Amp;

/// Cheap ops stay in fp32 until the error has the same room for other batches as the range has.
const CHEAP_SHARE: f64 = 1.0 / HEADROOM;
/// Half matmuls and weights are the gain of a rewrite. None is given up within this share of the tolerance.
pub(super) const DEAR_SHARE: f64 = 0.75;
/// Once matmuls have to go to fp32, they do until the error is within this share.
const MATMUL_SHARE: f64 = 0.5;
/// Where a share is out of reach, the error may grow by this factor from the least that is in reach.
const SLACK: f64 = 1.25;
/// The most measurements that one bisection takes.
const TRIALS: usize = 48;
/// Once a part with more members than this is kept, patterns may take in other cheap ops in order to be few.
const FEW: usize = 2;

/// The share of the tolerance to stay within, if the safest choice uses `least`.
pub(super) fn aim(share: f64, least: f64) -> f64 {
    share.max((least * SLACK).min((least + 1.0) / 2.0))
}

/// The patterns that `amp` needs besides its own, or `None` if none help. `exam` is of `amp` without any cure.
pub(super) fn search(trials: &mut Trials, exam: &Examination, amp: &Amp) -> Result<Option<Vec<String>>> {
    let subject = &trials.auditor.subject;
    let units = Units::of(subject, exam);
    let namer = Namer::new(&subject.model, &units.all);
    let is_cheap = |unit: usize| units.all[unit].flops.is_none();
    let repeated: Set = units.parts.iter().filter(|part| part.len() > FEW).flatten().copied().collect();
    let patterns = |kept: &Set| {
        let repeats = kept.iter().any(|unit| repeated.contains(unit));
        namer.cover(kept, |unit| repeats && is_cheap(unit))
    };
    let mut at_risk: Set = units.parts.iter().flat_map(|part| units.at_risk(part)).collect();
    if !at_risk.is_empty() || !exam.measurement.passes() {
        at_risk.extend(units.first_layer(&subject.model));
    }
    // Many sets have the same patterns.
    let mut known = HashMap::new();
    let mut used = |kept: &Set, limit: f64| {
        let mut amp = amp.clone();
        amp.policy.fp32.extend(patterns(kept));
        Ok(match known.entry((amp.policy.fp32.clone(), limit.to_bits())) {
            Entry::Occupied(entry) => *entry.get(),
            Entry::Vacant(entry) => *entry.insert(trials.tolerance_used(&[amp], limit)?),
        })
    };
    if exam.measurement.passes() || used(&at_risk, CHEAP_SHARE)? <= CHEAP_SHARE {
        return Ok(Some(patterns(&at_risk)));
    }

    let rest = units
        .parts
        .iter()
        .map(|part| Vec::from_iter(part.iter().copied().filter(|it| !at_risk.contains(it))));
    let (cheap, mut matmuls): (Vec<_>, Vec<_>) =
        rest.filter(|part| !part.is_empty()).partition(|part| is_cheap(part[0]));
    let mut kept: Set = at_risk.iter().chain(cheap.iter().flatten()).copied().collect();
    let mut least = used(&kept, DEAR_SHARE)?;
    if least > DEAR_SHARE {
        kept.extend(matmuls.iter().flatten());
        least = used(&kept, 1.0)?;
        if least > 1.0 {
            return Ok(None);
        }
        matmuls.sort_by(|a, b| units.flops(b).total_cmp(&units.flops(a)));
        let splits = |part: &[usize]| !units.are_negligible(part);
        let target = aim(MATMUL_SHARE, least);
        least = release(&mut kept, matmuls, splits, target, &mut used)?.unwrap_or(least);
    }
    release(&mut kept, cheap, |_| false, aim(CHEAP_SHARE, least), &mut used)?;
    Ok(Some(patterns(&kept)))
}

/// Takes as many of `parts` out of `kept` as `target` allows, by bisection, and at last members of a part that `splits`.
/// Large sets are tried first, so running out of trials leaves only small ones. Returns the last share that was accepted.
pub(super) fn release(
    kept: &mut Set,
    parts: Vec<Vec<usize>>,
    splits: impl Fn(&[usize]) -> bool,
    target: f64,
    used: &mut dyn FnMut(&Set, f64) -> Result<f64>,
) -> Result<Option<f64>> {
    let (mut queue, mut accepted) = (VecDeque::from([parts]), None);
    for _ in 0..TRIALS {
        let Some(mut parts) = queue.pop_front().filter(|parts| !parts.is_empty()) else { break };
        let fewer = &*kept - &parts.iter().flatten().copied().collect();
        let share = used(&fewer, target)?;
        if share <= target {
            (*kept, accepted) = (fewer, Some(share));
            continue;
        }
        if parts.len() == 1 && splits(&parts[0]) {
            parts = parts[0].iter().map(|&unit| vec![unit]).collect();
        }
        if parts.len() > 1 {
            let second = parts.split_off(parts.len() / 2);
            queue.extend([parts, second]);
        }
    }
    Ok(accepted)
}
