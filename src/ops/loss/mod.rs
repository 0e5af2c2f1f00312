//! Losses other than softmax cross entropy.

mod ctc;
mod probability;

use super::activation::{sigmoid, softplus};
use super::emitting::{scalar, wanted};
use super::index::index_slot;
use super::rules::{collapsed, without};
use super::{Gradient, Labels, Lower, OpDef, OpResult, Precision, Slot, Usage};
use crate::ir::TensorType;
use crate::kernel::{Expr, Ty, View};

pub(super) fn defs() -> Vec<OpDef> {
    vec![
        sigmoid_cross_entropy(),
        binary_cross_entropy(),
        probability::log_loss(),
        probability::cross_entropy(),
        huber(),
        divergence(),
        likelihood(),
        label_smooth(),
        ctc::def(),
    ]
}

/// A loss for each element of `X`, against other inputs of the same type.
fn pointwise(name: &str, summary: &str, target: &str) -> OpDef {
    OpDef::new(name, summary).input("X").input(target).output("Out").precision(Precision::Fp32).shape_rule(
        |cx| {
            let x = cx.floating("X")?;
            cx.def.inputs.iter().try_for_each(|slot| cx.expect(&slot.name, x))?;
            cx.set("Out", x.clone());
            cx.set("Residual", x.clone());
            Ok(())
        },
    )
}

/// Set, `pos_weight` multiplies all of `-log(sigmoid(x))`, as in Paddle 3 and PyTorch.
const EXACT_WEIGHT: &str = "exact_pos_weight";

fn sigmoid_cross_entropy() -> OpDef {
    let summary =
        "The cross entropy of `sigmoid(x)` and `Label`; `normalize` divides by the labels not ignored.";
    pointwise("sigmoid_cross_entropy_with_logits", summary, "Label")
        .uses("Label", |_| Some(Usage::Label { logits: "X", labels: Labels::Binary }))
        .input(Slot::new("pos_weight").optional())
        .tolerates(EXACT_WEIGHT)
        .attr("normalize", false)
        .attr("ignore_index", -100)
        .lowering(|cx| {
            let (x, label) = (cx.input("X")?, cx.input("Label")?);
            let logit = Expr::load(&x);
            let tail = softplus(&-logit.abs());
            let value = match cx.optional("pos_weight") {
                Some(weight) if cx.switch(EXACT_WEIGHT) => {
                    (1.0 - Expr::load(&label)) * &logit + softplus(&-logit) * &weight
                }
                Some(weight) => logit.max(0.0) - &logit * &label + tail * &weight,
                None => logit.max(0.0) - &logit * &label + tail,
            };
            let value = counted(cx, &label, value);
            cx.map("Out", &x, value)
        })
        .gradient(Gradient::op(&["X", "Label", "pos_weight"], &["Out"], &["X"]).lowering(|cx| {
            let (x, label, grad) = (cx.input("X")?, cx.input("Label")?, cx.input("Out@GRAD")?);
            let chance = sigmoid(&Expr::load(&x));
            let chance = match cx.optional("pos_weight") {
                Some(weight) if cx.switch(EXACT_WEIGHT) => 1.0 - sigmoid(&-Expr::load(&x)) * &weight,
                Some(weight) => chance * &weight,
                None => chance,
            };
            let value = counted(cx, &label, (chance - &label) * &grad);
            cx.map("X@GRAD", &x, value)
        }))
}

/// `value` with zeros for ignored labels, and normalised if the op asks for that.
fn counted(cx: &mut Lower, label: &View, value: Expr) -> Expr {
    let kept = Expr::load(label).differs(cx.int("ignore_index") as f64);
    let value = kept.select(value, 0.0);
    if !cx.flag("normalize") {
        return value;
    }
    let share = cx.emit.alloc(label.dtype.widened(), &[]);
    let count = kept.sum().max(1).to(Ty::of(label.dtype));
    cx.emit.run(&label.shape, &Vec::from_iter(0..label.rank()), &[(&share, 1.0 / count)]);
    value * &share
}

fn binary_cross_entropy() -> OpDef {
    pointwise(
        "bce_loss",
        "The cross entropy of probabilities `x` and `Label`, with logarithms clamped at -100.",
        "Label",
    )
    .uses("X", |_| Some(Usage::Probability))
    .lowering(|cx| {
        let (x, label) = (cx.input("X")?, Expr::load(&cx.input("Label")?));
        let log = |probability: Expr| probability.log().max(-100.0);
        cx.map("Out", &x, (&label - 1.0) * log(1.0 - Expr::load(&x)) - label * log(Expr::load(&x)))
    })
    .gradient(Gradient::op(&["X", "Label"], &["Out"], &["X"]).lowering(|cx| {
        let (x, label, grad) = (cx.input("X")?, cx.input("Label")?, cx.input("Out@GRAD")?);
        let probability = Expr::load(&x);
        cx.map(
            "X@GRAD",
            &x,
            (&probability - &label) * &grad / ((1.0 - &probability) * &probability).max(1e-12),
        )
    }))
}

fn huber() -> OpDef {
    pointwise("huber_loss", "Half the square of `y - x` up to `delta`, and linear beyond.", "Y")
        .output(Slot::new("Residual").side())
        .attr("delta", 1.0f32)
        .lowering(|cx| {
            let (x, y, delta) = (cx.input("X")?, cx.input("Y")?, cx.float("delta"));
            let residual = Expr::load(&y) - &x;
            let magnitude = residual.abs();
            cx.map("Residual", &x, &residual)?;
            cx.map(
                "Out",
                &x,
                magnitude.le(delta).select(&magnitude * &magnitude * 0.5, (&magnitude - 0.5 * delta) * delta),
            )
        })
        .gradient(
            Gradient::op(&["Residual"], &["Out"], &["X", "Y"])
                .shape_rule(|cx| {
                    let residual = cx.floating("Residual")?;
                    cx.set("X@GRAD", residual.clone());
                    cx.set("Y@GRAD", residual.clone());
                    cx.expect("Out@GRAD", residual)
                })
                .lowering(|cx| {
                    let (residual, grad, delta) =
                        (cx.input("Residual")?, cx.input("Out@GRAD")?, cx.float("delta"));
                    let value = Expr::load(&residual).max(-delta).min(delta) * &grad;
                    cx.map("Y@GRAD", &residual, &value)?;
                    cx.map("X@GRAD", &residual, -value)
                }),
        )
}

fn divergence() -> OpDef {
    fn divisor(cx: &Lower, x: &View) -> f64 {
        match cx.text("reduction") {
            "mean" => x.len() as f64,
            "batchmean" => x.shape.first().map_or(1.0, |&rows| rows as f64),
            _ => 1.0,
        }
    }
    OpDef::new("kldiv_loss", "The Kullback-Leibler divergence of log-probabilities `x` from `Target`, which with `log_target=true` holds logarithms too.")
        .input("X")
        .input("Target")
        .uses("Target", |cx| (!cx.switch("log_target")).then_some(Usage::Probability))
        .tolerates("log_target")
        .output("Loss")
        .attr("reduction", "mean")
        .precision(Precision::Fp32)
        .shape_rule(|cx| {
            let x = cx.floating("X")?;
            let reduces = cx.choice("reduction", &["mean", "batchmean", "sum", "none"])? != "none";
            cx.set("Loss", if reduces { TensorType::new(x.dtype, []) } else { x.clone() });
            cx.expect("Target", x)
        })
        .lowering(|cx| {
            let (x, target) = (cx.input("X")?, Expr::load(&cx.input("Target")?));
            let value = if cx.switch("log_target") { target.exp() * (&target - &x) } else { target.le(0.0).select(0.0, &target * (target.log() - &x)) };
            if cx.text("reduction") == "none" {
                return cx.map("Loss", &x, value);
            }
            let (loss, total) = (cx.output("Loss")?, value.sum() / divisor(cx, &x));
            cx.emit.run(&x.shape, &Vec::from_iter(0..x.rank()), &[(&loss, total)]);
            Ok(())
        })
        .gradient(Gradient::op(&["X", "Target"], &["Loss"], &["X"]).lowering(|cx| {
            let (x, target) = (cx.input("X")?, Expr::load(&cx.input("Target")?));
            let share = Expr::load(&cx.input("Loss@GRAD")?) / -divisor(cx, &x);
            let chance = if cx.switch("log_target") { target.exp() } else { target.max(0.0) };
            cx.map("X@GRAD", &x, chance * share)
        }))
}

/// The labels with a class axis of size 1, whether each is ignored, and the weight of its class.
fn weighted_labels(cx: &mut Lower, x: &View) -> OpResult<(View, Expr, Expr)> {
    let label = cx.input("Label")?;
    let label = cx.emit.reshape(&label, &collapsed(&x.shape, &[1]));
    let weights = cx.optional("Weight").filter(|weights| weights.len() > 0);
    let weight = weights.map_or_else(|| 1.0.into(), |weights| Expr::lookup(&weights, 0, &label));
    let ignored = Expr::load(&label).equals(cx.int("ignore_index"));
    Ok((label, ignored, weight.to(Ty::of(x.dtype))))
}

/// Set, the mean over no labels is NaN, as in ONNX and PyTorch, and not 0.
const NAN_IF_EMPTY: &str = "nan_if_empty";

fn likelihood() -> OpDef {
    OpDef::new("nll_loss", "Minus the log-probability of each label, with classes on axis 1, times `Weight`.")
        .input("X")
        .input(index_slot("Label"))
        .exact("Label")
        .input(Slot::new("Weight").optional())
        .output("Out")
        .output(Slot::new("Total_weight").side())
        .attr("ignore_index", -100i64)
        .tolerates(NAN_IF_EMPTY)
        .attr("reduction", "mean")
        .precision(Precision::Fp32)
        .shape_rule(|cx| {
            let x = cx.floating("X")?;
            let classes =
                *x.shape.get(1).ok_or_else(|| cx.about("X", "axis 1 must hold the classes; reshape it"))?;
            let rows = TensorType::new(x.dtype, without(&x.shape, &[1]));
            cx.expect("Label", &rows.with_dtype(cx.indices("Label")?.dtype))?;
            cx.expect("Weight", &TensorType::new(x.dtype, [classes]))?;
            let reduces = cx.choice("reduction", &["mean", "sum", "none"])? != "none";
            cx.set("Out", if reduces { TensorType::new(x.dtype, []) } else { rows });
            cx.set("Total_weight", TensorType::new(x.dtype, []));
            Ok(())
        })
        .lowering(likelihood_forward)
        .gradient(Gradient::op(&["X", "Label", "Weight", "Total_weight"], &["Out"], &["X"]).lowering(|cx| {
            let (x, grad, total) =
                (cx.input("X")?, cx.input("Out@GRAD")?, scalar(&cx.input("Total_weight")?));
            let (label, ignored, weight) = weighted_labels(cx, &x)?;
            let share = match cx.text("reduction") {
                "none" => Expr::load(&cx.emit.reshape(&grad, &label.shape)),
                "sum" => scalar(&grad),
                _ => scalar(&grad) / total.equals(0.0).select(1.0, &total),
            };
            let is_class = Expr::coordinate(1, x.rank()).equals(&label);
            cx.map("X@GRAD", &x, is_class.and(ignored.not()).select(-weight * share, 0.0))
        }))
}

fn likelihood_forward(cx: &mut Lower) -> OpResult {
    let x = cx.input("X")?;
    cx.check_indices("Label", x.shape[1], Some(cx.int("ignore_index")))?;
    let (label, ignored, weight) = weighted_labels(cx, &x)?;
    // A masked sum, unlike a lookup, lets the ops that make `x` fuse into this loop.
    let picked = cx.emit.alloc(x.dtype, &label.shape);
    let is_class = Expr::coordinate(1, x.rank()).equals(&label);
    cx.emit.run(&x.shape, &[1], &[(&picked, is_class.select(&x, 0.0).sum())]);
    let loss = ignored.select(0.0, -Expr::load(&picked) * &weight);
    let out = cx.output("Out")?;
    if cx.text("reduction") == "none" {
        let out = cx.emit.reshape(&out, &label.shape);
        cx.emit.map(&out, loss);
        return cx.fill("Total_weight", 0.0);
    }
    // In a loop of its own, so that the gradient need not wait for the loss.
    let total_out = if cx.wants("Total_weight") { Some(cx.output("Total_weight")?) } else { None };
    let (wide, axes) = (cx.emit.alloc(x.dtype.widened(), &[]), Vec::from_iter(0..label.rank()));
    let sum = ignored.select(0.0, weight).sum();
    let mut stores = wanted([(&total_out, sum.clone())]);
    stores.push((&wide, sum));
    cx.emit.run(&label.shape, &axes, &stores);
    let total = scalar(&wide);
    let divisor = match cx.text("reduction") {
        "mean" if cx.switch(NAN_IF_EMPTY) => total.clone(),
        "mean" => total.equals(0.0).select(1.0, &total),
        _ => 1.0.into(),
    };
    cx.emit.run(&label.shape, &axes, &[(&out, loss.sum() / divisor)]);
    Ok(())
}

fn label_smooth() -> OpDef {
    OpDef::new(
        "label_smooth",
        "Mixes `epsilon` of `PriorDist`, by default uniform, into distributions on the last axis.",
    )
    .input("X")
    .input(Slot::new("PriorDist").optional())
    .output("Out")
    .attr("epsilon", 0.0f32)
    .precision(Precision::Fp32)
    .shape_rule(|cx| {
        let x = cx.floating("X")?;
        let classes = *x.shape.last().ok_or_else(|| cx.about("X", "the last axis must hold the classes"))?;
        let is_row = cx.optional("PriorDist").is_some_and(|prior| prior.shape.len() == 2);
        cx.set("Out", x.clone());
        cx.expect(
            "PriorDist",
            &TensorType::new(x.dtype, if is_row { vec![1, classes] } else { vec![classes] }),
        )
    })
    .lowering(|cx| {
        let (x, epsilon) = (cx.input("X")?, cx.float("epsilon"));
        let classes = x.shape[x.rank() - 1];
        let share = match cx.optional("PriorDist") {
            Some(prior) => Expr::load(&cx.emit.reshape(&prior, &[classes])) * epsilon,
            None => (epsilon / classes as f64).into(),
        };
        cx.map("Out", &x, Expr::load(&x) * (1.0 - epsilon) + share)
    })
    .gradient(Gradient::op(&[], &["Out"], &["X"]).lowering(|cx| {
        let (grad, epsilon) = (cx.input("Out@GRAD")?, cx.float("epsilon"));
        cx.map("X@GRAD", &grad, Expr::load(&grad) * (1.0 - epsilon))
    }))
}
