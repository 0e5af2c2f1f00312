//! The ops of loss scaling.

use super::emitting::{fold, is_finite, only_element, scalar};
use super::{Holds, Infer, Lower, OpDef, OpResult, Precision, Slot};
use crate::ir::{DType, TensorType};
use crate::kernel::{Expr, Reduce, Ty, View};

pub(super) fn defs() -> Vec<OpDef> {
    vec![check_finite_and_unscale(), update_loss_scaling()]
}

fn other(name: &str) -> Slot {
    Slot::new(name).holds(Holds::Other)
}

/// An op from a list of gradients to as many results.
fn on_gradients(name: &str, summary: &str) -> OpDef {
    OpDef::new(name, summary)
        .input(Slot::new("X").list())
        .output(Slot::new("Out").list())
        .precision(Precision::Fp32)
}

fn infer_gradients(cx: &mut Infer) -> OpResult {
    let (grads, outputs) = (cx.inputs("X"), cx.op.outputs.get("Out").len());
    if grads.len() != outputs || grads.len() != cx.op.inputs.get("X").len() {
        return Err(format!("`X` has {} tensors and `Out` has {outputs}; give each a result", grads.len()));
    }
    if let Some((name, ty)) = cx.op.inputs.get("X").iter().zip(&grads).find(|(_, ty)| !ty.dtype.is_float()) {
        return Err(format!("`{name}` ({ty}) must be floating; cast it"));
    }
    cx.set_all("Out", grads.into_iter().cloned());
    Ok(())
}

/// One plain loop for each gradient, which a plan can fuse into whatever reads the result.
fn map_gradients(cx: &mut Lower, formula: impl Fn(Expr) -> Expr) {
    let mut results = Vec::new();
    for grad in cx.inputs("X") {
        let out = cx.emit.alloc_like(grad.dtype, &grad.shape, &grad);
        cx.emit.map(&out, formula(Expr::load(&grad)));
        results.push(out);
    }
    cx.set_all("Out", results);
}

fn check_finite_and_unscale() -> OpDef {
    on_gradients(
        "check_finite_and_unscale",
        "Divides by `Scale`, and says whether any result is infinite or NaN.",
    )
    .input(Slot::new("Scale").holds(Holds::Wide))
    .output(other("FoundInfinite"))
    .shape_rule(|cx| {
        cx.floating("Scale").and(cx.one_number("Scale"))?;
        cx.set("FoundInfinite", TensorType::new(DType::Bool, [1]));
        infer_gradients(cx)
    })
    .lowering(|cx| {
        let scale = scalar(&cx.input("Scale")?);
        let unscaled = |grad: Expr| &grad / scale.to(grad.ty());
        let mut flags = Vec::new();
        for grad in cx.inputs("X").iter().filter(|grad| grad.len() > 0) {
            // Division and rounding keep order and `Max` keeps a NaN, so the largest element speaks for all.
            let worst = unscaled(Expr::load(grad).abs().reduce(Reduce::Max)).round(grad.dtype);
            let flag = cx.emit.alloc(DType::Bool, &[]);
            cx.emit.run(&grad.shape, &Vec::from_iter(0..grad.rank()), &[(&flag, is_finite(&worst).not())]);
            flags.push(flag);
        }
        let found = fold(cx.emit, &flags, |found, flag| found.or(flag));
        cx.fill("FoundInfinite", found.unwrap_or_else(|| 0.into()))?;
        map_gradients(cx, unscaled);
        Ok(())
    })
}

/// The scaler's state: each input slot with its output slot.
const STATE: [(&str, &str); 3] =
    [("PrevLossScaling", "LossScaling"), ("InGoodSteps", "OutGoodSteps"), ("InBadSteps", "OutBadSteps")];

fn update_loss_scaling() -> OpDef {
    on_gradients(
        "update_loss_scaling",
        "Moves a dynamic loss scale, never below 1, and zeroes `X` after an overflow.",
    )
    .input(other("FoundInfinite"))
    .input(Slot::new("PrevLossScaling").holds(Holds::Wide))
    .input(other("InGoodSteps"))
    .input(other("InBadSteps"))
    .input(other("StopUpdate").optional())
    .output(Slot::new("LossScaling").holds(Holds::Wide))
    .output(other("OutGoodSteps"))
    .output(other("OutBadSteps"))
    .attr("incr_every_n_steps", 1000)
    .attr("decr_every_n_nan_or_inf", 2)
    .attr("incr_ratio", 2.0f32)
    .attr("decr_ratio", 0.5f32)
    .attr("stop_update", false)
    .shape_rule(|cx| {
        cx.boolean("FoundInfinite").and(cx.floating("PrevLossScaling"))?;
        cx.indices("InGoodSteps").and(cx.indices("InBadSteps"))?;
        cx.one_number("FoundInfinite").and(cx.one_number("StopUpdate"))?;
        for (input, output) in STATE {
            cx.one_number(input)?;
            cx.input(input).map(|ty| cx.set(output, ty.clone()))?;
        }
        infer_gradients(cx)
    })
    .lowering(move_scale)
}

fn move_scale(cx: &mut Lower) -> OpResult {
    let found = scalar(&cx.input("FoundInfinite")?);
    map_gradients(cx, |grad| found.select(0.0, grad));

    let read = |part: usize| cx.input(STATE[part].0).map(|view| scalar(&view));
    let old = [read(0)?, read(1)?, read(2)?];
    let (scale, good, bad) = (&old[0], &old[1] + 1, &old[2] + 1);
    let (grows, shrinks) =
        (good.equals(cx.int("incr_every_n_steps")), bad.equals(cx.int("decr_every_n_nan_or_inf")));
    let (larger, smaller) = (scale * cx.float("incr_ratio"), (scale * cx.float("decr_ratio")).max(1.0));
    let new = [
        found.select(shrinks.select(smaller, scale), grows.and(is_finite(&larger)).select(larger, scale)),
        found.or(grows).select(0, good),
        found.and(shrinks.not()).select(bad, 0),
    ];
    let stop = cx.number("StopUpdate", "stop_update", Ty::Bool);
    let outs = STATE.iter().map(|(_, slot)| cx.output(slot).map(|view| only_element(&view)));
    let outs = outs.collect::<OpResult<Vec<View>>>()?;
    cx.emit.run(&[], &[], &[0, 1, 2].map(|part| (&outs[part], stop.select(&old[part], &new[part]))));
    Ok(())
}
