//! How much of an optimizer's step survives in weights that have no masters.

use super::measure::Auditor;
use super::model::Rewrite;
use super::reading::ratio;
use super::trace::{Stage, fetch_probe};
use crate::error::Result;
use crate::ir::DType;
use crate::passes::Amp;

const SAMPLE_SIZE: usize = 4096;

/// The updates of one fp32 step that rounding to half precision undoes.
#[derive(Debug, Clone)]
pub(super) struct LostUpdates {
    /// Their share of the elements that fp32 changes.
    pub share: f64,
    /// Their length as a vector, relative to the whole update's.
    pub error: f64,
    /// The weight that loses the most, with the root mean square of its elements and of their updates.
    pub weight: String,
    pub magnitude: f64,
    pub step: f64,
}

impl Auditor<'_> {
    /// `None` if the first step changes no half weight.
    pub(super) fn lost_updates(&mut self, rewrite: &Rewrite) -> Result<Option<LostUpdates>> {
        let (half, weights) = (rewrite.report.dtype, &rewrite.report.masters);
        let plain = self.subject.rewrite(&Amp::new(DType::Fp32))?;
        let mut stage = Stage::new(self.session, &plain);
        let mut fetch: Vec<String> =
            weights.iter().flat_map(|(name, _)| stage.probe(name, SAMPLE_SIZE)).collect();
        plain.program.main.ops.iter().for_each(|op| stage.push(op));
        fetch.extend(weights.iter().flat_map(|(name, _)| stage.probe(name, SAMPLE_SIZE)));
        let (block, number) = (stage.finish(), self.session.step);
        let batch = self.batch(number)?;
        let plan = self.session.compile_block(&block, &batch.types(), &fetch)?;
        let ran = self.session.run_block(plan, number, &batch);
        let probe = |index: usize| fetch_probe(self.session, plan, 2 * index);
        let probes: Vec<_> =
            (0..weights.len()).map(|index| (probe(index), probe(weights.len() + index))).collect();
        self.session.unload_block(plan);
        ran?;

        let (mut changed, mut undone, mut squares, mut undone_squares) = (0.0, 0.0, 0.0, 0.0);
        let mut worst: Option<(f64, &str, f64, f64)> = None;
        for ((name, _), (before, after)) in weights.iter().zip(probes) {
            let count = before.sample.len() as f64;
            let weight = ratio(before.elements, count);
            let (mut sizes, mut steps, mut lost) = (0.0, 0.0, 0.0);
            for (&old, &new) in before.sample.iter().zip(&after.sample) {
                let (stored, step) = (half.round(old.into()), f64::from(new) - f64::from(old));
                sizes += stored * stored;
                steps += step * step;
                changed += weight * f64::from(step != 0.0);
                if step != 0.0 && half.round(stored + step) == stored {
                    undone += weight;
                    lost += weight * step * step;
                }
            }
            squares += weight * steps;
            undone_squares += lost;
            if worst.is_none_or(|(most, ..)| lost > most) {
                worst = Some((lost, name, ratio(sizes, count).sqrt(), ratio(steps, count).sqrt()));
            }
        }
        Ok(worst.filter(|_| changed > 0.0).map(|(_, name, magnitude, step)| LostUpdates {
            share: undone / changed,
            error: ratio(undone_squares, squares).sqrt(),
            weight: name.to_owned(),
            magnitude,
            step,
        }))
    }
}
