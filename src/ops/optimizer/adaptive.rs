//! The adaptive optimizers other than Adam.

use super::{POWERS, Update, optimizer, wide};
use crate::kernel::Expr;
use crate::ops::emitting::scalar;
use crate::ops::{Holds, Lower, OpDef, OpResult, Slot};

/// The moving average in `slot`, after it has taken in `sample`.
fn averaged(cx: &Lower, slot: &str, decay: &str, sample: Expr) -> OpResult<Expr> {
    let decay = cx.float(decay);
    Ok(Expr::load(&cx.input(slot)?) * decay + sample * (1.0 - decay))
}

pub(super) fn rmsprop() -> OpDef {
    let summary = "`v = momentum * v + lr * g / sqrt(s + epsilon)`, then `p -= v`. \
                   `s` is the moving average of `g * g`, or if `centered` the moving variance.";
    optimizer("rmsprop", summary, &["MeanSquare", "Moment"])
        .input(wide("MeanGrad").optional())
        .output(wide("MeanGradOut").side())
        .attr("epsilon", 1e-10f32)
        .attr("decay", 0.9f32)
        .attr("momentum", 0.0f32)
        .attr("centered", false)
        .lowering(|cx| {
            let update = Update::of(cx)?;
            let mut spread = averaged(cx, "MeanSquare", "decay", &update.grad * &update.grad)?;
            let mut state = vec![("MeanSquare", spread.clone())];
            if cx.flag("centered") {
                let mean = averaged(cx, "MeanGrad", "decay", update.grad.clone())?;
                spread = spread - &mean * &mean;
                state.push(("MeanGrad", mean));
            } else if let Some(unused) = cx.optional("MeanGrad") {
                cx.set("MeanGradOut", unused);
            }
            let step = &update.rate * &update.grad / (spread + cx.float("epsilon")).sqrt();
            let velocity = Expr::load(&cx.input("Moment")?) * cx.float("momentum") + step;
            state.push(("Moment", velocity.clone()));
            update.finish(cx, &update.value - velocity, state)
        })
}

pub(super) fn adagrad() -> OpDef {
    optimizer("adagrad", "`s += g * g`, then `p -= lr * g / (sqrt(s) + epsilon)`.", &["Moment"])
        .attr("epsilon", 1e-6f32)
        .lowering(|cx| {
            let update = Update::of(cx)?;
            let squares = &update.grad * &update.grad + &cx.input("Moment")?;
            let step = &update.rate * &update.grad / (squares.sqrt() + cx.float("epsilon"));
            update.finish(cx, &update.value - step, vec![("Moment", squares)])
        })
}

pub(super) fn adadelta() -> OpDef {
    let summary = "`d = g * sqrt((u + epsilon) / (s + epsilon))`, then `p -= lr * d`. \
                   `s` and `u` are the moving averages of `g * g` and `d * d`.";
    optimizer("adadelta", summary, &["AvgSquaredGrad", "AvgSquaredUpdate"])
        .attr("rho", 0.95f32)
        .attr("epsilon", 1e-6f32)
        .lowering(|cx| {
            let (update, epsilon) = (Update::of(cx)?, cx.float("epsilon"));
            let squares = averaged(cx, "AvgSquaredGrad", "rho", &update.grad * &update.grad)?;
            let ratio = (Expr::load(&cx.input("AvgSquaredUpdate")?) + epsilon) / (&squares + epsilon);
            let step = ratio.sqrt() * &update.grad;
            let steps = averaged(cx, "AvgSquaredUpdate", "rho", &step * &step)?;
            let state = vec![("AvgSquaredGrad", squares), ("AvgSquaredUpdate", steps)];
            update.finish(cx, &update.value - &update.rate * step, state)
        })
}

pub(super) fn adamax() -> OpDef {
    let summary =
        "Adam that divides by `u = max(abs(g), beta2 * u + epsilon)`. Another op must move `Beta1Pow`.";
    optimizer("adamax", summary, &["Moment", "InfNorm"])
        .input(wide(POWERS[0]))
        .attr("beta1", 0.9f32)
        .attr("beta2", 0.999f32)
        .attr("epsilon", 1e-8f32)
        .lowering(|cx| {
            let update = Update::of(cx)?;
            let mean = averaged(cx, "Moment", "beta1", update.grad.clone())?;
            let faded = Expr::load(&cx.input("InfNorm")?) * cx.float("beta2") + cx.float("epsilon");
            let largest = update.grad.abs().max(faded);
            let rate = &update.rate / (1.0 - scalar(&cx.input(POWERS[0])?).to(update.rate.ty()));
            let value = &update.value - rate * (&mean / &largest);
            update.finish(cx, value, vec![("Moment", mean), ("InfNorm", largest)])
        })
}

pub(super) fn lamb() -> OpDef {
    let summary = "Adam's direction plus `weight_decay * p`, scaled to the norm of `p` \
                   if `weight_decay` is positive or `always_adapt` is set.";
    optimizer("lamb", summary, &["Moment1", "Moment2", POWERS[0], POWERS[1]])
        .input(Slot::new("SkipUpdate").holds(Holds::Other).optional())
        .attr("weight_decay", 0.01f32)
        .attr("beta1", 0.9f32)
        .attr("beta2", 0.999f32)
        .attr("epsilon", 1e-6f32)
        .attr("always_adapt", false)
        .lowering(lamb_step)
}

fn lamb_step(cx: &mut Lower) -> OpResult {
    let (update, decay) = (Update::of(cx)?, cx.float("weight_decay"));
    let (param, ty) = (&update.param, update.value.ty());
    let first = averaged(cx, "Moment1", "beta1", update.grad.clone())?;
    let second = averaged(cx, "Moment2", "beta2", &update.grad * &update.grad)?;
    let unbiased =
        |moment: &Expr, slot: &str| cx.input(slot).map(|power| moment / (1.0 - scalar(&power).to(ty)));
    let divisor = unbiased(&second, POWERS[1])?.sqrt() + cx.float("epsilon");
    let direction = unbiased(&first, POWERS[0])? / divisor + &update.value * decay;
    let mut rate = update.rate.clone();
    if decay > 0.0 || cx.flag("always_adapt") {
        let [size, length] = [&update.value, &direction].map(|value| (value * value).sum().sqrt());
        let trust = cx.emit.alloc(param.dtype.widened(), &[]);
        let ratio = size.gt(0.0).and(length.gt(0.0)).select(size / length, 1.0);
        cx.emit.run(&param.shape, &Vec::from_iter(0..param.rank()), &[(&trust, ratio)]);
        rate = rate * &trust;
    }
    update.finish(cx, &update.value - rate * direction, vec![("Moment1", first), ("Moment2", second)])?;
    let betas = ["beta1", "beta2"].map(|beta| Expr::from(cx.float(beta)).to(ty));
    update.move_powers(cx, betas)
}
