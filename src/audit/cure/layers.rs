//! Finds the layers, and the single products, that must leave a recipe.

use indexmap::IndexMap;

use super::Trials;
use super::patterns::Set;
use super::search::{DEAR_SHARE, aim, release};
use crate::audit::narrow::layer_pattern;
use crate::error::Result;
use crate::passes::Amp;

/// The patterns that `amp` needs in `half` besides its own, or `None` if none help.
pub(super) fn search(trials: &mut Trials, amp: &Amp) -> Result<Option<Vec<String>>> {
    let exam = trials.auditor.examine(amp, &mut || Ok(()))?;
    if exam.measurement.passes() {
        return Ok(Some(Vec::new()));
    }
    let products = &exam.surveys;
    let mut layers: IndexMap<usize, Vec<usize>> = IndexMap::new();
    (0..products.len()).for_each(|index| layers.entry(products[index].op).or_default().push(index));
    let model = &trials.auditor.subject.model;
    let names = Vec::from_iter(layers.keys().map(|&op| layer_pattern(model, &exam.rewrite, op)));
    let patterns = |kept: &Set| {
        let of_layer = |(own, name): (&Vec<usize>, &String)| match own.iter().all(|it| kept.contains(it)) {
            true => vec![name.clone()],
            false => {
                let own = own.iter().filter(|it| kept.contains(it));
                own.map(|&it| format!("{}:{name}", products[it].product.name())).collect()
            }
        };
        Vec::from_iter(layers.values().zip(&names).flat_map(of_layer))
    };
    let mut used = |kept: &Set, limit: f64| {
        let mut amp = amp.clone();
        amp.policy.half.extend(patterns(kept));
        trials.tolerance_used(&[amp], limit)
    };

    let mut kept: Set = (0..products.len()).collect();
    let least = used(&kept, 1.0)?;
    if least > 1.0 {
        return Ok(None);
    }
    // The least suspect go back first, while there is the most room.
    let suspicion = |product: &usize| products[*product].suspicion();
    let worst = |layer: &Vec<usize>| layer.iter().map(suspicion).fold(0.0, f64::max);
    let mut parts = Vec::from_iter(layers.values().cloned());
    parts.iter_mut().for_each(|layer| layer.sort_by(|a, b| suspicion(a).total_cmp(&suspicion(b))));
    parts.sort_by(|a, b| worst(a).total_cmp(&worst(b)));
    release(&mut kept, parts, |_| true, aim(DEAR_SHARE, least), &mut used)?;
    Ok(Some(patterns(&kept)))
}
