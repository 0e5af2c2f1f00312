//! Finds the ops to keep in fp32, by releasing all others.

use std::collections::VecDeque;

use super::Trials;
use super::patterns::{Namer, Set};
use super::units::Units;
use crate::audit::measure::Examination;
use crate::audit::report::HEADROOM;
use crate::error::Result;
use crate::passes::Amp;

/// Cheap ops stay in fp32 until the error has the same room for other batches as the range has.
const CHEAP_SHARE: f64 = 1.0 / HEADROOM;
/// Matmuls stay in fp32 only until the error is within this share of the tolerance.
const MATMUL_SHARE: f64 = 0.5;
/// Where a share is out of reach, the error may grow by this factor from the least that is in reach.
const SLACK: f64 = 1.25;
/// The most measurements that one bisection takes.
const TRIALS: usize = 48;
/// A part with more members than this is named as a whole, even if that takes in other cheap ops.
const FEW: usize = 2;

/// The share of the tolerance to stay within, if the safest choice uses `least`.
fn aim(share: f64, least: f64) -> f64 {
    share.max((least * SLACK).min((least + 1.0) / 2.0))
}

/// The same for a choice that costs no matmul FLOPs.
pub(super) fn cheap_aim(least: f64) -> f64 {
    aim(CHEAP_SHARE, least)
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
    let at_risk: Set = units.parts.iter().flat_map(|part| units.at_risk(part)).collect();
    let mut used = |kept: &Set, limit: f64| {
        let mut amp = amp.clone();
        amp.policy.fp32.extend(patterns(kept));
        trials.tolerance_used(&[amp], limit)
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
    let mut least = used(&kept, MATMUL_SHARE)?;
    if least > MATMUL_SHARE {
        kept.extend(matmuls.iter().flatten());
        least = used(&kept, 1.0)?;
        if least > 1.0 {
            return Ok(None);
        }
        let flops = |part: &[usize]| part.iter().filter_map(|&unit| units.all[unit].flops).sum::<f64>();
        matmuls.sort_by(|a, b| flops(b).total_cmp(&flops(a)));
        let target = aim(MATMUL_SHARE, least);
        least = release(&mut kept, matmuls, true, target, &mut used)?.unwrap_or(least);
    }
    release(&mut kept, cheap, false, cheap_aim(least), &mut used)?;
    Ok(Some(patterns(&kept)))
}

/// Takes as many of `parts` out of `kept` as `target` allows, by bisection, and at last single members if it `splits`.
/// Large sets are tried first, so running out of trials leaves only small ones. Returns the last share that was accepted.
pub(super) fn release(
    kept: &mut Set,
    parts: Vec<Vec<usize>>,
    splits: bool,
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
        if splits && parts.len() == 1 {
            parts = parts[0].iter().map(|&unit| vec![unit]).collect();
        }
        if parts.len() > 1 {
            let second = parts.split_off(parts.len() / 2);
            queue.extend([parts, second]);
        }
    }
    Ok(accepted)
}
