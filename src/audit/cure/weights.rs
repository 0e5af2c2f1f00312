//! Finds the weights that may stay in half precision although the ops that read them have gone to fp32.

use std::collections::HashSet;

use super::Trials;
use super::patterns::{Namer, Set};
use super::search::{DEAR_SHARE, aim, release};
use super::units::Units;
use crate::audit::measure::Examination;
use crate::audit::model::Rewrite;
use crate::error::Result;
use crate::ir::{DType, Var};
use crate::passes::{Amp, Policy};

/// The patterns to add to `half` in all of `amps`, which are the modes of `exams` with the cure.
pub(super) fn search(trials: &mut Trials, exams: &[Examination], amps: &[Amp]) -> Result<Vec<String>> {
    let subject = &trials.auditor.subject;
    let (model, units) = (&subject.model, Units::of(subject, &exams[0]));
    // A weight that is fp32 without the cure is so for a reason, a trained one has a master anyway,
    // and a vector is not worth a cast.
    let (mut widened, mut wide) = (HashSet::new(), HashSet::new());
    for (exam, amp) in exams.iter().zip(amps) {
        let (plain, cured) = (&exam.rewrite, subject.rewrite(amp)?);
        for var in weights(&cured).filter(|var| !is_half(var)) {
            let was_half = plain.program.main.var(&var.name).is_some_and(is_half);
            let is_trained = plain.report.masters.iter().any(|(param, _)| *param == var.name);
            let axes = var.ty.iter().flat_map(|ty| ty.shape.iter()).filter(|&&size| size != 1).count();
            if was_half && !is_trained && axes > 1 {
                widened.insert(var.name.clone());
            } else if !was_half {
                wide.insert(var.name.clone());
            }
        }
    }
    let readers = |names: &HashSet<String>| -> Set {
        let reads =
            |&op: &usize| model.nodes[op].operands.iter().any(|&it| names.contains(&model.values[it].name));
        (0..units.all.len()).filter(|&unit| units.all[unit].ops.iter().any(reads)).collect()
    };
    let (all, barred) = (readers(&widened), readers(&(&wide - &widened)));
    if all.is_empty() {
        return Ok(Vec::new());
    }
    let namer = Namer::new(model, &units.all);
    let patterns = |kept: &Set| {
        let patterns = namer.cover(&(&all - kept), |unit| !kept.contains(&unit) && !barred.contains(&unit));
        Vec::from_iter(patterns.iter().map(|pattern| format!("{}{pattern}", Policy::WEIGHT)))
    };
    let mut used = |kept: &Set, limit: f64| {
        let mut amps = amps.to_vec();
        amps.iter_mut().for_each(|amp| amp.policy.half.extend(patterns(kept)));
        trials.tolerance_used(&amps, limit)
    };
    let parts =
        units.parts.iter().map(|part| Vec::from_iter(part.iter().copied().filter(|it| all.contains(it))));
    let mut kept = all.clone();
    let target = aim(DEAR_SHARE, used(&kept, f64::INFINITY)?);
    release(&mut kept, parts.filter(|part| !part.is_empty()).collect(), |_| false, target, &mut used)?;
    Ok(patterns(&kept))
}

/// The share of the weights' bytes that are in half precision, leaving out masters.
pub(super) fn half_share(rewrite: &Rewrite) -> f64 {
    let bytes =
        |var: &Var| var.ty.as_ref().map_or(0.0, |ty| ty.elements_given(1) as f64 * ty.dtype.size() as f64);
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
