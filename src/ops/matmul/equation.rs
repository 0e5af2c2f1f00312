//! Einstein's notation: reads an equation, and finds the size that each label stands for.

use std::collections::BTreeMap;

use crate::ops::OpResult;
use crate::ops::rules::broadcast;

/// Letters are their own codes. The axes of an ellipsis count down from [`ELLIPSIS_END`], from the last one.
pub(super) type Label = u8;
const ELLIPSIS_END: Label = b'A';

pub(super) struct Equation {
    /// For each operand, a label for each axis.
    pub operands: Vec<Vec<Label>>,
    pub result: Vec<Label>,
    /// An axis of size 1 broadcasts to its label's size.
    pub sizes: BTreeMap<Label, i64>,
}

impl Equation {
    pub fn parse(text: &str, shapes: &[&[i64]]) -> OpResult<Self> {
        let fault = |why: &str| format!("`equation` cannot be {text:?}: {why}");
        let plain = text.replace(' ', "");
        let (left, right) =
            plain.split_once("->").map_or((&*plain, None), |(left, right)| (left, Some(right)));
        if left.split(',').count() != shapes.len() {
            return Err(fault(&format!("it needs one term for each of the {} operands", shapes.len())));
        }
        let (mut operands, mut sizes) = (Vec::new(), BTreeMap::new());
        for (term, shape) in left.split(',').zip(shapes) {
            let hidden = shape.len().saturating_sub(term.replace("...", "").len());
            let labels = labels(term, hidden).filter(|labels| labels.len() == shape.len());
            let labels =
                labels.ok_or_else(|| fault(&format!("give `{term}` a letter for each axis of {shape:?}")))?;
            for (axis, (&label, &size)) in labels.iter().zip(*shape).enumerate() {
                let known = sizes.entry(label).or_insert(1);
                // The axes of a diagonal do not broadcast.
                let differs = |other: usize| {
                    labels[other] == label && shape[other].min(size) >= 0 && shape[other] != size
                };
                let joined = broadcast(&[*known], &[size]).filter(|_| !(0..axis).any(differs));
                let misfit =
                    || fault(&format!("axis {axis} of `{term}` has size {size}, and must have {known}"));
                *known = joined.ok_or_else(misfit)?[0];
            }
            operands.push(labels);
        }
        let result = match right {
            Some(term) => labels(term, sizes.range(..ELLIPSIS_END).count()),
            None => {
                let uses = |label: &Label| operands.iter().flatten().filter(|other| *other == label).count();
                Some(
                    sizes.keys().copied().filter(|label| *label < ELLIPSIS_END || uses(label) == 1).collect(),
                )
            }
        };
        let is_valid = |labels: &Vec<Label>| {
            labels
                .iter()
                .enumerate()
                .all(|(at, label)| sizes.contains_key(label) && !labels[..at].contains(label))
        };
        let result = result
            .filter(is_valid)
            .ok_or_else(|| fault("the result needs distinct letters of the operands"))?;
        Ok(Self { operands, result, sizes })
    }

    pub fn shape(&self, labels: &[Label]) -> Vec<i64> {
        labels.iter().map(|label| self.sizes[label]).collect()
    }
}

/// `hidden` is the number of axes that an ellipsis stands for. `None` if the term is malformed.
fn labels(term: &str, hidden: usize) -> Option<Vec<Label>> {
    let (before, after, hidden) = term.split_once("...").map_or((term, "", 0), |(a, b)| (a, b, hidden));
    let ellipsis = ELLIPSIS_END.checked_sub(u8::try_from(hidden).ok()?)?..ELLIPSIS_END;
    let are_letters = before.bytes().chain(after.bytes()).all(|label| label.is_ascii_alphabetic());
    are_letters.then(|| before.bytes().chain(ellipsis).chain(after.bytes()).collect())
}
