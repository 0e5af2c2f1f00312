//! Multiplies tensors with labelled axes, two at a time.

use super::equation::Label;
use super::{Narrow, contract_narrow};
use crate::ir::DType;
use crate::kernel::{Emitter, Expr, View};

/// A tensor with a distinct label on each axis. It has no axis of size 1, so nothing needs to broadcast.
#[derive(Clone)]
pub(super) struct Term {
    view: View,
    pub labels: Vec<Label>,
}

impl Term {
    pub fn of(view: &View, labels: &[Label]) -> Self {
        let mut term = Self { view: view.permuted(&[]), labels: Vec::new() };
        for (axis, label) in labels.iter().enumerate().filter(|(axis, _)| view.shape[*axis] != 1) {
            if let Some(diagonal) = term.axis(label) {
                term.view.strides[diagonal] += view.strides[axis];
                continue;
            }
            term.labels.push(*label);
            term.view.shape.push(view.shape[axis]);
            term.view.strides.push(view.strides[axis]);
        }
        term
    }

    fn axis(&self, label: &Label) -> Option<usize> {
        self.labels.iter().position(|own| own == label)
    }

    fn sizes(&self, labels: &[Label]) -> Vec<usize> {
        labels.iter().map(|label| self.axis(label).map_or(1, |axis| self.view.shape[axis])).collect()
    }

    /// The term over these labels and sizes, repeated along those that it lacks and along a label's later axes.
    pub fn spread(&self, labels: &[Label], shape: &[usize]) -> View {
        let stride = |(at, label)| {
            self.axis(label)
                .filter(|_| !labels[..at].contains(label))
                .map_or(0, |axis| self.view.strides[axis])
        };
        View { shape: shape.to_vec(), strides: labels.iter().enumerate().map(stride).collect(), ..self.view }
    }

    /// A stack of matrices, each of whose axes is a group of labels.
    fn matrices(&self, emit: &mut Emitter, groups: [&[Label]; 3]) -> View {
        let labels = groups.concat();
        let shape = groups.map(|group| self.sizes(group).iter().product());
        emit.reshape(&self.spread(&labels, &self.sizes(&labels)), &shape)
    }
}

/// One product of two terms, whose result takes the place of the first.
pub(super) struct Step {
    terms: [usize; 2],
    /// The labels that the result or a later product needs.
    kept: Vec<Label>,
    /// How many multiplications it takes.
    pub points: f64,
}

/// Always multiplies the two terms whose product is smallest, so that no outer product is made without need.
pub(super) fn order(mut terms: Vec<Vec<Label>>, result: &[Label], size: impl Fn(Label) -> f64) -> Vec<Step> {
    let volume = |labels: &[Label]| labels.iter().map(|&label| size(label)).product::<f64>();
    let mut steps = Vec::new();
    loop {
        let mut uses = [0; 256];
        terms.iter_mut().for_each(|labels| labels.sort_unstable());
        terms.iter_mut().for_each(Vec::dedup);
        terms.iter().flatten().chain(result).for_each(|&label| uses[usize::from(label)] += 1);
        let step = |(a, b): (usize, usize)| {
            let own =
                |label: &Label| usize::from(terms[a].contains(label)) + usize::from(terms[b].contains(label));
            let of_b = terms[b].iter().filter(|label| !terms[a].contains(label));
            let met =
                Vec::from_iter(terms[a].iter().chain(of_b).copied().filter(|&it| uses[usize::from(it)] > 1));
            let kept = met.iter().copied().filter(|label| uses[usize::from(*label)] > own(label)).collect();
            Step { terms: [a, b], kept, points: volume(&met) }
        };
        let pairs = (0..terms.len()).flat_map(|b| (0..b).map(move |a| (a, b)));
        let Some(best) = pairs.map(step).min_by(|x, y| volume(&x.kept).total_cmp(&volume(&y.kept))) else {
            return steps;
        };
        terms[best.terms[0]].clone_from(&best.kept);
        terms.remove(best.terms[1]);
        steps.push(best);
    }
}

/// The product of the terms, summed over all labels but `result`. Only the last step rounds to `dtype`.
///
/// Only two terms can be `narrow`.
pub(super) fn evaluate(
    emit: &mut Emitter,
    mut terms: Vec<Term>,
    result: &[Label],
    dtype: DType,
    mut narrow: Narrow,
) -> Term {
    let size = |label| terms.iter().find_map(|it| Some(it.view.shape[it.axis(&label)?])).unwrap_or(1) as f64;
    for step in order(terms.iter().map(|term| term.labels.clone()).collect(), result, size) {
        let (y, dtype) =
            (terms.remove(step.terms[1]), if terms.len() == 1 { dtype } else { dtype.widened() });
        terms[step.terms[0]] = multiply(emit, &terms[step.terms[0]], &y, &step.kept, dtype, narrow.take());
    }
    summed(emit, &[&terms[0]], result, dtype)
}

fn multiply(emit: &mut Emitter, x: &Term, y: &Term, kept: &[Label], dtype: DType, narrow: Narrow) -> Term {
    let (shared, own): (Vec<Label>, Vec<Label>) = x.labels.iter().partition(|label| y.labels.contains(label));
    let (stack, inner): (Vec<Label>, Vec<Label>) = shared.iter().partition(|label| kept.contains(label));
    let rows = Vec::from_iter(own.into_iter().filter(|label| kept.contains(label)));
    let columns =
        Vec::from_iter(y.labels.iter().copied().filter(|it| kept.contains(it) && !shared.contains(it)));
    let needed = [kept, &shared].concat();
    let is_whole = [x, y]
        .iter()
        .all(|term| term.view.dtype == x.view.dtype && term.labels.iter().all(|it| needed.contains(it)));
    let operand_dtype = if is_whole { x.view.dtype } else { dtype.widened() };
    let [x, y] = [x, y].map(|term| summed(emit, &[term], &needed, operand_dtype));
    let is_no_matmul = !dtype.is_float() || inner.is_empty() || rows.is_empty() && columns.is_empty();
    if is_no_matmul && narrow.is_none() {
        return summed(emit, &[&x, &y], kept, dtype);
    }
    let (a, b) = (x.matrices(emit, [&stack, &rows, &inner]), y.matrices(emit, [&stack, &inner, &columns]));
    let product =
        contract_narrow(emit, [&a, &b], &a.shape[..1], if is_whole { dtype } else { operand_dtype }, narrow);
    let shape = [x.sizes(&stack), x.sizes(&rows), y.sizes(&columns)].concat();
    Term { view: emit.reshape(&product, &shape), labels: [stack, rows, columns].concat() }
}

/// The same as one loop, or as no kernel if there is nothing to do.
fn summed(emit: &mut Emitter, terms: &[&Term], kept: &[Label], dtype: DType) -> Term {
    let mut axes: Vec<(Label, usize)> = Vec::new();
    for (label, size) in terms.iter().flat_map(|term| term.labels.iter().zip(&term.view.shape)) {
        axes.extend(Some((*label, *size)).filter(|axis| !axes.contains(axis)));
    }
    let (labels, shape): (Vec<Label>, Vec<usize>) = axes.iter().copied().unzip();
    let reduced = Vec::from_iter((0..labels.len()).filter(|&axis| !kept.contains(&labels[axis])));
    if terms.len() == 1 && reduced.is_empty() && terms[0].view.dtype == dtype {
        return terms[0].clone();
    }
    let (left, sizes): (Vec<Label>, Vec<usize>) =
        axes.into_iter().filter(|(label, _)| kept.contains(label)).unzip();
    let out = Term { view: emit.alloc(dtype, &sizes), labels: left };
    let load = |term: &Term| Expr::load(&term.spread(&labels, &shape));
    let product = terms[1..].iter().fold(load(terms[0]), |product, term| product * load(term));
    let value = if reduced.is_empty() { product } else { product.sum() };
    emit.run(&shape, &reduced, &[(&out.spread(&labels, &out.sizes(&labels)), value)]);
    out
}
