//! Paddle's older losses, which take probabilities.

use crate::ir::TensorType;
use crate::kernel::{Expr, View};
use crate::ops::index::index_slot;
use crate::ops::rows::Rows;
use crate::ops::rules::collapsed;
use crate::ops::{Gradient, Lower, OpDef, OpResult, Precision, Usage};

pub(super) fn log_loss() -> OpDef {
    fn operands(cx: &Lower) -> OpResult<(View, Expr, [Expr; 2])> {
        let (x, epsilon) = (cx.input("Predicted")?, cx.float("epsilon"));
        let chances = [Expr::load(&x) + epsilon, 1.0 - Expr::load(&x) + epsilon];
        Ok((x, Expr::load(&cx.input("Labels")?), chances))
    }
    OpDef::new(
        "log_loss",
        "The cross entropy of probabilities and `Labels`, with `epsilon` inside the logarithms.",
    )
    .input("Predicted")
    .input("Labels")
    .uses("Predicted", |_| Some(Usage::Probability))
    .output("Loss")
    .attr("epsilon", 1e-4f32)
    .precision(Precision::Fp32)
    .shape_rule(|cx| {
        let x = cx.floating("Predicted")?;
        cx.set("Loss", x.clone());
        cx.expect("Labels", x)
    })
    .lowering(|cx| {
        let (x, label, [yes, no]) = operands(cx)?;
        cx.map("Loss", &x, (&label - 1.0) * no.log() - label * yes.log())
    })
    .gradient(Gradient::op(&["Predicted", "Labels"], &["Loss"], &["Predicted"]).lowering(|cx| {
        let ((x, label, [yes, no]), grad) = (operands(cx)?, cx.input("Loss@GRAD")?);
        cx.map("Predicted@GRAD", &x, ((1.0 - &label) / no - label / yes) * &grad)
    }))
}

/// Paddle puts this in the place of an infinite logarithm.
const HUGE: f64 = 1e20;

fn bounded_log(x: Expr) -> Expr {
    x.log().max(-HUGE).min(HUGE)
}

pub(super) fn cross_entropy() -> OpDef {
    let summary = "The cross entropy of probabilities on the last axis and a class number or, with `soft_label`, a distribution.";
    OpDef::new("cross_entropy", summary)
        .input("X")
        .input(index_slot("Label"))
        .uses("X", |_| Some(Usage::Probability))
        .uses("Label", |cx| (!cx.flag("soft_label")).then_some(Usage::Exact))
        .output("Y")
        .attr("soft_label", false)
        .attr("ignore_index", -100)
        .precision(Precision::Fp32)
        .shape_rule(|cx| {
            let x = cx.floating("X")?;
            let last =
                x.shape.len().checked_sub(1).ok_or_else(|| cx.about("X", "it needs an axis of classes"))?;
            let mut loss = TensorType::new(x.dtype, collapsed(&x.shape, &[last]));
            if cx.flag("soft_label") {
                cx.expect("Label", x)?;
            } else {
                let label = cx.indices("Label")?;
                loss.shape.truncate(label.shape.len().max(last));
                cx.expect("Label", &loss.with_dtype(label.dtype))?;
            }
            cx.set("Y", loss);
            Ok(())
        })
        .lowering(|cx| {
            let (x, label) = (cx.input("X")?, cx.input("Label")?);
            let last = x.rank() - 1;
            let rows = Rows::new(&x, [last]);
            let Some(loss) = cx.output_as("Y", &rows.shape(), &x)? else { return Ok(()) };
            if cx.flag("soft_label") {
                let total = rows.sum(cx.emit, &(bounded_log(Expr::load(&x)) * &label));
                rows.store(cx.emit, &[(&loss, -total)], &[]);
                return Ok(());
            }
            let (label, ignored) = (cx.emit.reshape(&label, &loss.shape), cx.int("ignore_index"));
            cx.check_indices("Label", x.shape[last], Some(ignored))?;
            let picked = if x.len() == 0 { 1.0.into() } else { Expr::lookup(&x, last, &label) };
            cx.emit.map(&loss, Expr::load(&label).equals(ignored).select(0.0, -bounded_log(picked)));
            Ok(())
        })
        .gradient(Gradient::op(&["X", "Label"], &["Y"], &["X"]).lowering(|cx| {
            let (x, label, grad) = (cx.input("X")?, cx.input("Label")?, cx.input("Y@GRAD")?);
            let (last, rows) = (x.rank() - 1, collapsed(&x.shape, &[x.rank() - 1]));
            let slope = -Expr::load(&cx.emit.reshape(&grad, &rows)) / &x;
            if cx.flag("soft_label") {
                return cx.map("X@GRAD", &x, slope * &label);
            }
            let label = Expr::load(&cx.emit.reshape(&label, &rows));
            let counts =
                Expr::coordinate(last, x.rank()).equals(&label).and(label.differs(cx.int("ignore_index")));
            cx.map("X@GRAD", &x, counts.select(slope, 0.0))
        }))
}
