//! Finds the weights that may stay in half precision although the ops that read them have gone to fp32.

use std::collections::{HashMap, HashSet};

use super::Trials;
use super::patterns::{Namer, Set};
use super::search::{DEAR_SHARE, aim, release};
use super::units::{NEGLIGIBLE, Units};
use crate::audit::measure::Examination;
use crate::audit::model::Rewrite;
use crate::error::Result;
use crate::ir::{DType, Var};
use crate::passes::{Amp, Policy};

/// The patterns to add to `half` in all of `amps`, which are the modes of `exams` with the cure.
pub(super) fn search(trials: &mut Trials, exams: &[Examination], amps: &[Amp]) -> Result<Vec<String>> {
    let subject = &trials.auditor.subject;
    let (model, units) = (&subject.model, Units::of(subject, &exams[0]));
    // A weight that is fp32 without the cure is so for a reason, and a trained one has a master anyway.
    let (mut widened, mut wide) = (HashMap::new(), HashSet::new());
    for (exam, amp) in exams.iter().zip(amps) {
        let (plain, cured) = (&exam.rewrite, subject.rewrite(amp)?);
        for var in weights(&cured).filter(|var| !is_half(var)) {
            let is_trained = plain.report.masters.iter().any(|(param, _)| *param == var.name);
            if plain.program.main.var(&var.name).is_some_and(is_half) && !is_trained {
                widened.insert(var.name.clone(), elements(var));
            } else {
                wide.insert(var.name.clone());
            }
        }
    }
    let reads = |unit: usize| {
        let operands = units.all[unit].ops.iter().flat_map(|&op| &model.nodes[op].operands);
        operands.map(|&value| &model.values[value].name)
    };
    // Nothing is known of what rounding does to an op that cannot run.
    let elsewhere = trials.gaps.read_elsewhere.as_ref();
    let is_shared = |unit| elsewhere.is_some_and(|names| reads(unit).any(|name| names.contains(name)));
    let size = |&unit: &usize| match is_shared(unit) {
        true => 0.0,
        false => reads(unit).filter_map(|name| widened.get(name)).sum::<f64>(),
    };
    let least = NEGLIGIBLE * weights(&exams[0].rewrite).map(elements).sum::<f64>();
    let parts = units.parts.iter().filter(|part| part.iter().map(size).sum::<f64>() > least);
    let parts: Vec<Vec<usize>> =
        Vec::from_iter(parts.map(|part| part.iter().copied().filter(|it| size(it) > 0.0).collect()));
    let all: Set = parts.iter().flatten().copied().collect();
    if all.is_empty() {
        return Ok(Vec::new());
    }
    let is_wide = |name: &String| wide.contains(name) || widened.contains_key(name);
    let barred: Set = (0..units.all.len()).filter(|&unit| reads(unit).any(is_wide)).collect();
    let namer = Namer::new(model, &units.all);
    let patterns = |kept: &Set| {
        let patterns = match elsewhere {
            // Any wider pattern may also select such an op.
            Some(_) => all.difference(kept).map(|&unit| units.all[unit].name.clone()).collect(),
            None => namer.cover(&(&all - kept), |unit| !barred.contains(&unit)),
        };
        Vec::from_iter(patterns.iter().map(|pattern| format!("{}{pattern}", Policy::WEIGHT)))
    };
    let mut used = |kept: &Set, limit: f64| {
        let mut amps = amps.to_vec();
        amps.iter_mut().for_each(|amp| amp.policy.half.extend(patterns(kept)));
        trials.tolerance_used(&amps, limit)
    };
    let mut kept = all.clone();
    let target = aim(DEAR_SHARE, used(&kept, f64::INFINITY)?);
    release(&mut kept, parts, |_| false, target, &mut used)?;
    Ok(patterns(&kept))
}

/// The share of the weights' bytes that are in half precision, leaving out masters.
pub(super) fn half_share(rewrite: &Rewrite) -> f64 {
    let bytes = |var: &Var| elements(var) * var.dtype().map_or(0, DType::size) as f64;
    let half = weights(rewrite).filter(|var| is_half(var)).map(bytes).fold(0.0, |sum, bytes| sum + bytes);
    half / weights(rewrite).map(bytes).sum::<f64>().max(1.0)
}

fn weights(rewrite: &Rewrite) -> impl Iterator<Item = &Var> {
    let masters: HashSet<&String> = rewrite.report.masters.iter().map(|(_, master)| master).collect();
    let params = rewrite.program.params();
    params.filter(move |var| var.dtype().is_some_and(DType::is_float) && !masters.contains(&var.name))
}

fn is_half(var: &Var) -> bool {
    var.dtype().is_some_and(DType::is_half)
}

fn elements(var: &Var) -> f64 {
    var.ty.as_ref().map_or(0.0, |ty| ty.elements_given(1) as f64)
}
