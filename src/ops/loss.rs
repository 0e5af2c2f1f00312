//! Losses other than softmax cross entropy.

use super::activation::{sigmoid, softplus};
use super::{Gradient, Lower, OpDef, OpResult, Precision, Slot};
use crate::kernel::{Expr, Ty, View};

pub(super) fn defs() -> Vec<OpDef> {
    vec![sigmoid_cross_entropy()]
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

fn sigmoid_cross_entropy() -> OpDef {
    let summary =
        "The cross entropy of `sigmoid(x)` and `Label`; `normalize` divides by the labels not ignored.";
    pointwise("sigmoid_cross_entropy_with_logits", summary, "Label")
        .input(Slot::new("pos_weight").optional())
        .attr("normalize", false)
        .attr("ignore_index", -100)
        .lowering(|cx| {
            let (x, label) = (cx.input("X")?, cx.input("Label")?);
            let logit = Expr::load(&x);
            let tail = softplus(&-logit.abs());
            let tail = cx.optional("pos_weight").map_or(tail.clone(), |weight| tail * &weight);
            let value = counted(cx, &label, logit.max(0.0) - &logit * &label + tail);
            cx.map("Out", &x, value)
        })
        .gradient(Gradient::op(&["X", "Label", "pos_weight"], &["Out"], &["X"]).lowering(|cx| {
            let (x, label, grad) = (cx.input("X")?, cx.input("Label")?, cx.input("Out@GRAD")?);
            let value = counted(cx, &label, (sigmoid(&Expr::load(&x)) - &label) * &grad);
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
