//! One step of the optimizer, made on copies: whether it is finite, and how much of it survives without masters.

use indexmap::IndexSet;

use super::cause::Cause;
use super::distance::ratio;
use super::drift::{self, STEPS, Sample};
use super::findings::Finding;
use super::measure::{Auditor, Examination};
use super::model::Rewrite;
use super::probe::{Probed, probe};
use super::report::{figure, percent};
use super::torch;
use crate::error::Result;
use crate::ir::{DType, Op, Var, grad_name};
use crate::ops::{self, Form};
use crate::passes::{Amp, Like, Rounding};
use crate::train::Stage;

const SAMPLE_SIZE: usize = 4096;

/// The slots in which optimizers keep the squared gradients that they divide by.
const DIVISORS: [(&str, &str); 7] = [
    ("adam", "Moment2Out"),
    ("adamw", "Moment2Out"),
    ("lamb", "Moment2Out"),
    ("adamax", "InfNormOut"),
    ("adagrad", "MomentOut"),
    ("adadelta", "AvgSquaredGradOut"),
    ("rmsprop", "MeanSquareOut"),
];

/// What an update does to a weight or to other state.
struct Change<'a> {
    name: &'a str,
    /// The op that writes it; for a half weight, the optimizer and not the cast.
    writer: &'a Op,
    before: Probed,
    after: Probed,
    /// For an optimizer with half state: its epsilon, and how many of its divisors are zero.
    zeros: Option<(f64, f64)>,
}

impl Auditor<'_> {
    /// Why the rewrite's first update is not finite.
    pub(super) fn bad_update(&mut self, amp: &Amp, exam: &Examination) -> Result<Option<Finding>> {
        let (dtype, scale) = (exam.measurement.dtype, exam.measurement.steps[0].scale);
        let half_state = Some(dtype).filter(|_| amp.like == Like::Half);
        let is_broken = |it: &Change| it.after.non_finite > it.before.non_finite;
        let overflows = |it: &Change| half_state.is_some_and(|half| half.round(it.after.peak).is_infinite());
        let divides = |it: &Change| it.zeros.is_some_and(|(_, count)| count > 0.0);
        let changes = self.update(&exam.rewrite, scale, half_state)?;
        let Some(change) = changes.iter().find(|it| is_broken(it) || overflows(it) || divides(it)) else {
            return Ok(None);
        };
        let plain = self.subject.rewrite(&Amp::new(DType::Fp32))?;
        let in_fp32 = self.update(&plain, None, None)?.iter().any(is_broken);
        let Change { name, writer, .. } = change;
        let weight = writer.inputs.first("Param").unwrap_or(name);
        let masters = &exam.rewrite.report.masters;
        let weight = masters.iter().find(|(_, master)| master == weight).map_or(weight, |(param, _)| param);
        let (cause, detail) = match change.zeros.filter(|_| divides(change)) {
            _ if in_fp32 => (Cause::NotFiniteInFp32, format!("`{name}` is not finite after one update")),
            Some((epsilon, count)) => (
                Cause::Constant,
                format!(
                    "its epsilon of {} is 0 in {dtype}, and so are {} of the squared gradients of `{weight}`. \
                     The first update divides by that, and the weights are not finite",
                    figure(epsilon),
                    percent(count / change.after.elements)
                ),
            ),
            None => (Cause::UpdateNotFinite, format!("`{name}` is not finite in {dtype} after one update")),
        };
        let remedy = match (half_state, cause) {
            (Some(_), Cause::Constant) => format!("{}, or pass `eps=1e-4`", torch::MASTERS),
            (Some(_), Cause::UpdateNotFinite) => torch::MASTERS.to_owned(),
            _ => cause.remedy(&writer.kind, Some(dtype)),
        };
        let first_bad_op = format!("{} -> {weight}", writer.kind);
        Ok(Some(Finding {
            kind: Some(writer.kind.clone()),
            remedy,
            ..self.of_weight(cause, weight, first_bad_op, detail)
        }))
    }

    /// The updates of one fp32 step that rounding to half undoes: their length relative to the whole update's, and
    /// that in words. For another rounding than to the nearest, it is the error after many such steps.
    /// `None` if the step changes no half weight.
    pub(super) fn lost_updates(&mut self, amp: &Amp, rewrite: &Rewrite) -> Result<Option<(f64, Finding)>> {
        let half = rewrite.report.dtype;
        let plain = self.subject.rewrite(&Amp::new(DType::Fp32))?;
        let mut changes = self.update(&plain, None, None)?;
        changes.retain(|change| rewrite.report.masters.iter().any(|(param, _)| param == change.name));

        let (mut changed, mut undone, mut squares, mut undone_squares) = (0.0, 0.0, 0.0, 0.0);
        let (mut worst, mut samples): (Option<(f64, &str, f64, f64)>, _) = (None, Vec::new());
        for Change { name, before, after, .. } in changes {
            let count = before.sample.len() as f64;
            let weight = ratio(before.elements, count);
            let (mut sizes, mut steps, mut lost) = (0.0, 0.0, 0.0);
            for (&old, &new) in before.sample.iter().zip(&after.sample) {
                let (stored, step) = (half.round(old.into()), f64::from(new) - f64::from(old));
                samples.push(Sample { weight: stored, update: step, count: weight });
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
        let Some((_, weight, magnitude, step)) = worst.filter(|_| changed > 0.0) else { return Ok(None) };
        let (error, loss) = match amp.weight_rounding {
            Rounding::Nearest => (
                ratio(undone_squares, squares).sqrt(),
                format!("{} of the updates change nothing in {half}", percent(undone / changed)),
            ),
            rounding => {
                let error = drift::drift(&samples, half, rounding);
                (
                    error,
                    format!(
                        "with {rounding} rounding, {STEPS} such updates go a way whose error is {}",
                        figure(error)
                    ),
                )
            }
        };
        let detail = format!(
            "{loss}. The elements of `{weight}` are about {}, and their updates about {}",
            figure(magnitude),
            figure(step)
        );
        let update = format!("the update of {weight} from {}", grad_name(weight));
        let (cheapest, remedy) = match amp.like {
            Like::Half => (None, torch::MASTERS.to_owned()),
            _ => {
                let (name, advice) = drift::cheapest(&samples, half);
                (Some(name), advice)
            }
        };
        Ok(Some((
            error,
            Finding { remedy, cheapest, ..self.of_weight(Cause::UpdatesLost, weight, update, detail) },
        )))
    }

    fn of_weight(&self, cause: Cause, weight: &str, first_bad_op: String, detail: String) -> Finding {
        let value = self.subject.model.values.iter().position(|value| value.name == weight);
        Finding { value, ..Finding::new(cause, first_bad_op, detail) }
    }

    /// Runs the whole of the first step. With `half_state`, it also finds what a half optimizer would divide by.
    fn update<'r>(
        &mut self,
        rewrite: &'r Rewrite,
        scale: Option<f64>,
        half_state: Option<DType>,
    ) -> Result<Vec<Change<'r>>> {
        let (main, (model, update)) = (&rewrite.program.main, rewrite.parts());
        let is_state = |name: &&str| {
            main.var(name)
                .is_some_and(|var: &Var| var.is_persistable() && var.dtype().is_some_and(DType::is_float))
        };
        let writes = |op: &'r Op| op.nested().flat_map(|op| op.outputs.names()).filter(is_state);
        let read: IndexSet<&str> = main.nested_ops().flat_map(|op| op.inputs.names()).collect();
        let mut stage = rewrite.stage(self.session);
        model.iter().for_each(|op| stage.push(op));
        let (mut written, mut fetch) = (Vec::new(), Vec::new());
        for (index, &op) in update.iter().enumerate() {
            // State that is only written has nothing to be compared with, and is a copy of what is looked at.
            let names = IndexSet::<&str>::from_iter(writes(op).filter(|name| read.contains(name)));
            let before = Vec::from_iter(names.iter().map(|name| probe(&mut stage, name, SAMPLE_SIZE)));
            stage.push(op);
            for (name, before) in names.into_iter().zip(before) {
                let updates = |it: &&Op| {
                    it.outputs.first("ParamOut").is_some_and(|it| op.inputs.first("X") == Some(it))
                };
                let writer = update[..index].iter().rev().copied().find(updates).unwrap_or(op);
                let epsilon = half_state.and_then(|half| lost_epsilon(op, name, half));
                written.push((name, writer, fetch.len(), epsilon));
                fetch.extend(before.into_iter().chain(probe(&mut stage, name, SAMPLE_SIZE)));
                if let Some(half) = half_state.filter(|_| epsilon.is_some()) {
                    let inverse = reciprocal(&mut stage, name, half);
                    fetch.extend(probe(&mut stage, &inverse, 1));
                }
            }
        }
        let (block, number) = (stage.finish(), self.steps[0]);
        let batch = self.batch(number)?.with_scale(scale)?;
        let plan = self.session.compile_block(&block, &batch.types(), &fetch)?;
        let changes = self.session.run_block(plan, number, &batch).map(|()| {
            let probed = |first: usize| Probed::fetched(self.session, plan, first);
            let change = |(name, writer, first, epsilon): (_, _, usize, Option<f64>)| {
                let zeros = epsilon.map(|epsilon| (epsilon, probed(first + 4).non_finite));
                Change { name, writer, before: probed(first), after: probed(first + 2), zeros }
            };
            written.into_iter().map(change).collect()
        });
        self.session.unload_block(plan);
        changes
    }
}

/// The optimizer's epsilon, if `half` cannot hold it and `name` is what it is added to.
fn lost_epsilon(op: &Op, name: &str, half: DType) -> Option<f64> {
    DIVISORS.iter().find(|(kind, slot)| *kind == op.kind && op.outputs.first(slot) == Some(name))?;
    Some(ops::describe(op)?.float("epsilon")).filter(|&epsilon| half.round(epsilon) == 0.0)
}

/// Infinite just where the variable rounds to zero.
fn reciprocal(stage: &mut Stage, name: &str, half: DType) -> String {
    let rounded = stage.apply(Op::new("cast").attr("out_dtype", half), name);
    let widened = stage.apply(Op::new("cast").attr("out_dtype", DType::Fp32), &rounded);
    stage.apply(Op::new("reciprocal"), &widened)
}

impl Rewrite {
    /// The model's ops, and those of an update that is neither skipped nor waiting for more gradients.
    fn parts(&self) -> (&[Op], Vec<&Op>) {
        fn unconditional<'a>(op: &'a Op, ops: &mut Vec<&'a Op>) {
            let optimizes = op.nested().any(|op| ops::form(&op.kind) == Form::Optimizer);
            match op.control().filter(|_| optimizes && !op.is_loop()) {
                Some((_, body)) => body.ops.iter().for_each(|op| unconditional(op, ops)),
                None => ops.push(op),
            }
        }
        let (model, mut update) = (self.model_ops(), Vec::new());
        self.program.main.ops[model.len()..].iter().for_each(|op| unconditional(op, &mut update));
        // The scaler's state is not the session's, and moves no weight.
        let scale = self.report.loss_scale.as_deref();
        update.retain(|op| op.nested().flat_map(|op| op.outputs.names()).all(|name| Some(name) != scale));
        (model, update)
    }
}
