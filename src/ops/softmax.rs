//! Softmax and the ops built on it.

use super::emitting::wanted;
use super::rows::Rows;
use super::rules::{collapsed, without};
use super::{Gradient, Infer, Labels, Lower, Makes, OpDef, OpResult, Precision, Slot, Usage};
use crate::ir::{Attr, Op, TensorType};
use crate::kernel::{Emitter, Expr, Reduce, View};

/// Paddle's CPU kernels let no logit fall further than this below its row's largest.
const LOWEST_LOGIT: f64 = -64.0;
/// What Paddle takes for the logarithm of a probability of 0.
const LOG_OF_ZERO: f64 = -1e20;
/// An attribute that Paddle lacks. Set to false, it lets logits fall as far as they do in other frameworks.
const CLAMP: &str = "clamp";

pub(super) fn defs() -> Vec<OpDef> {
    let summary = "Softmax along `axis`, with `x - max(x)` clamped at -64 unless `clamp` is false.";
    let softmax = along_axis("softmax", summary, |cx, rows, x| {
        let weight = clamped(cx, rows, x).exp();
        &weight * (1.0 / rows.sum(cx.emit, &weight))
    });
    let log_softmax =
        along_axis("log_softmax", "The logarithm of softmax along `axis`, with no clamp.", |cx, rows, x| {
            let logit = shifted(cx.emit, rows, x);
            // The largest term is 1, and adding the others to it would round away a small loss.
            let is_largest = logit.equals(0.0);
            let others = rows.sum(cx.emit, &is_largest.select(0.0, logit.exp()));
            let ties = rows.sum(cx.emit, &is_largest.to(logit.ty())) - 1.0;
            &logit - (others + ties).log1p()
        });
    vec![
        softmax
            .tolerates(CLAMP)
            .makes(|_| Some(Makes::Probability))
            .gradient(from_result(|emit, rows, out, grad| out * (grad - rows.sum(emit, &(grad * out))))),
        log_softmax
            .precision(Precision::Fp32)
            .gradient(from_result(|emit, rows, out, grad| grad - out.exp() * rows.sum(emit, grad))),
        cross_entropy(),
    ]
}

fn shifted(emit: &mut Emitter, rows: &Rows, x: &Expr) -> Expr {
    x - rows.reduce(emit, Reduce::Max, x)
}

fn clamped(cx: &mut Lower, rows: &Rows, x: &Expr) -> Expr {
    let logit = shifted(cx.emit, rows, x);
    if cx.op.attrs.get(CLAMP).and_then(Attr::as_bool) == Some(false) {
        logit
    } else {
        logit.max(LOWEST_LOGIT)
    }
}

impl Op {
    /// Switches Paddle's clamp off, if this is an op that has it.
    pub(crate) fn unclamp(&mut self) {
        if matches!(self.kind.as_str(), "softmax" | "softmax_with_cross_entropy") {
            self.attrs.set(CLAMP, false);
        }
    }
}

fn along_axis(name: &str, summary: &str, formula: fn(&mut Lower, &Rows, &Expr) -> Expr) -> OpDef {
    OpDef::new(name, summary)
        .input("X")
        .output("Out")
        .attr("axis", -1)
        .tolerates("data_format")
        .shape_rule(|cx| {
            cx.axis_of("X", "axis")?;
            cx.floating("X").map(|x| cx.set("Out", x.clone()))
        })
        .lowering(move |cx| {
            let x = cx.input("X")?;
            let (rows, out) = (Rows::new(&x, [cx.axis("axis", x.rank())?]), cx.output_like("Out", &x)?);
            let value = formula(cx, &rows, &Expr::load(&x));
            rows.store(cx.emit, &[], &[(&out, value)]);
            Ok(())
        })
}

fn from_result(formula: fn(&mut Emitter, &Rows, &Expr, &Expr) -> Expr) -> Gradient {
    Gradient::op(&["Out"], &["Out"], &["X"]).lowering(move |cx| {
        let (out, grad) = (cx.input("Out")?, cx.input("Out@GRAD")?);
        let (rows, x_grad) =
            (Rows::new(&out, [cx.axis("axis", out.rank())?]), cx.output_like("X@GRAD", &out)?);
        let value = formula(cx.emit, &rows, &Expr::load(&out), &Expr::load(&grad));
        rows.store(cx.emit, &[], &[(&x_grad, value)]);
        Ok(())
    })
}

fn cross_entropy() -> OpDef {
    let summary =
        "The cross entropy of `softmax(Logits)` and a class number or, with `soft_label`, a distribution.";
    OpDef::new("softmax_with_cross_entropy", summary)
        .input("Logits")
        .input("Label")
        .output(Slot::new("Softmax").side())
        .output("Loss")
        .attr("soft_label", false)
        .attr("use_softmax", true)
        .attr("numeric_stable_mode", true)
        .attr("ignore_index", -100)
        .attr("axis", -1)
        .tolerates(CLAMP)
        .precision(Precision::Fp32)
        .uses("Logits", |cx| (!cx.flag("use_softmax")).then_some(Usage::Probability))
        .uses("Label", |cx| {
            let labels = if cx.flag("soft_label") { Labels::Distribution } else { Labels::Classes };
            Some(Usage::Label { logits: "Logits", labels: labels(cx.int("axis")) })
        })
        .shape_rule(|cx| {
            let (logits, loss) = (cx.input("Logits")?, loss_type(cx, "Logits")?);
            cx.set("Softmax", logits.clone());
            cx.set("Loss", loss);
            Ok(())
        })
        .lowering(cross_entropy_forward)
        .gradient(
            Gradient::op(&["Label", "Softmax"], &["Loss"], &["Logits"])
                .shape_rule(|cx| {
                    cx.expect("Loss@GRAD", &loss_type(cx, "Softmax")?)?;
                    cx.input("Softmax").map(|softmax| cx.set("Logits@GRAD", softmax.clone()))
                })
                .lowering(cross_entropy_backward),
        )
}

/// The type of the loss, after checking the labels against the slot that has a number for each class.
fn loss_type(cx: &Infer, slot: &str) -> OpResult<TensorType> {
    let scores = cx.floating(slot)?;
    if scores.shape.is_empty() {
        return Err(format!("{} needs an axis of classes; reshape it", cx.describe(slot)));
    }
    let classes = [cx.axis_of(slot, "axis")?];
    let loss = TensorType::new(scores.dtype, collapsed(&scores.shape, &classes));
    let label = if cx.flag("soft_label") {
        scores.clone()
    } else {
        let given = cx.indices("Label")?;
        let lacks_axis = given.shape.len() + 1 == scores.shape.len();
        TensorType::new(
            given.dtype,
            if lacks_axis { without(&scores.shape, &classes) } else { loss.shape.clone() },
        )
    };
    cx.expect("Label", &label).map_err(|why| cx.about(slot, &why))?;
    Ok(loss)
}

/// The labels, with the axis of classes put back if they come without it.
fn labels(cx: &mut Lower, scores: &View) -> OpResult<View> {
    let label = cx.input("Label")?;
    if label.rank() == scores.rank() {
        return Ok(label);
    }
    let shape = collapsed(&scores.shape, &[cx.axis("axis", scores.rank())?]);
    Ok(cx.emit.reshape(&label, &shape))
}

/// For hard labels: whether an element is its row's class, and whether its row is ignored.
fn hard_label(cx: &Lower, label: &View, axis: usize) -> (Expr, Expr) {
    let class = Expr::load(label);
    (Expr::coordinate(axis, label.rank()).equals(&class), class.equals(cx.int("ignore_index")))
}

fn cross_entropy_forward(cx: &mut Lower) -> OpResult {
    let logits = cx.input("Logits")?;
    let label = labels(cx, &logits)?;
    let axis = cx.axis("axis", logits.rank())?;
    let rows = Rows::new(&logits, [axis]);
    // The log-probability of a class is `score - log_total`.
    let (score, log_total, probability, softmax) = if cx.flag("use_softmax") {
        let score = clamped(cx, &rows, &Expr::load(&logits));
        let total = rows.sum(cx.emit, &score.exp());
        let probability = score.exp() * (1.0 / &total);
        (score, total.log(), probability, cx.output_as("Softmax", &logits.shape, &logits)?)
    } else {
        cx.set("Softmax", logits.clone());
        (Expr::load(&logits).log().max(LOG_OF_ZERO), 0.0.into(), Expr::load(&logits), None)
    };
    let value = if cx.flag("soft_label") {
        rows.sum(cx.emit, &((log_total - score) * &label))
    } else {
        cx.check_indices("Label", logits.shape[axis], Some(cx.int("ignore_index")))?;
        // A masked sum, unlike a lookup, lets the op that makes the logits fuse into this loop.
        let (is_class, ignored) = hard_label(cx, &label, axis);
        ignored.select(0.0, log_total - rows.sum(cx.emit, &is_class.select(score, 0.0)))
    };
    let loss = cx.output_like("Loss", &logits)?;
    rows.store(cx.emit, &[(&loss, value)], &wanted([(&softmax, probability)]));
    Ok(())
}

fn cross_entropy_backward(cx: &mut Lower) -> OpResult {
    let softmax = cx.input("Softmax")?;
    let label = labels(cx, &softmax)?;
    let (probability, grad) = (Expr::load(&softmax), Expr::load(&cx.input("Loss@GRAD")?));
    let (is_class, ignored) = hard_label(cx, &label, cx.axis("axis", softmax.rank())?);
    let value = match (cx.flag("soft_label"), cx.flag("use_softmax")) {
        (true, true) => (probability - &label) * grad,
        (true, false) => -grad * &label / probability,
        (false, true) => ignored.select(0.0, is_class.select(&probability - 1.0, &probability) * grad),
        (false, false) => is_class.and(ignored.not()).select(-grad / probability, 0.0),
    };
    cx.map("Logits@GRAD", &softmax, value)
}
