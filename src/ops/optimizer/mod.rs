//! Parameter updates. Each but Lamb is one loop over the parameter.

mod adaptive;

use super::emitting::{only_element, scalar};
use super::{Form, Holds, Infer, Lower, OpDef, OpResult, Precision, Slot};
use crate::ir::Op;
use crate::kernel::{Expr, Ty, View};

impl Op {
    /// The slot also shows an optimizer that has no definition here.
    pub(crate) fn is_optimizer(&self) -> bool {
        self.outputs.first("ParamOut").is_some()
    }

    /// The state that an optimizer keeps for each element of its parameter, and updates in place.
    pub(crate) fn moments(&self) -> impl Iterator<Item = &str> {
        let is_moment = |(slot, name): &(&str, &str)| {
            let is_other = ["Param", "MasterParam"].contains(slot) || NUMBERS.contains(slot);
            self.is_optimizer() && !is_other && self.outputs.first(&updated(slot)) == Some(name)
        };
        self.inputs.entries().filter(is_moment).map(|(_, name)| name)
    }
}

pub(super) fn defs() -> Vec<OpDef> {
    vec![
        optimizer("sgd", "`p -= lr * g`.", &[]).lowering(|cx| {
            let update = Update::of(cx)?;
            update.finish(cx, &update.value - &update.rate * &update.grad, Vec::new())
        }),
        momentum(),
        adam(
            "adam",
            "Adam. The powers of beta start at beta, and move after the update. With `amsgrad=true`, it divides by the largest second moment so far.",
        ),
        adam(
            "adamw",
            "`p *= 1 - lr * coeff` if `with_decay`, then `adam`; `lr_ratio` multiplies `lr` in both.",
        )
        .attr("lr_ratio", 1.0f32)
        .attr("coeff", 0.01f32)
        .attr("with_decay", false),
        adaptive::rmsprop(),
        adaptive::adagrad(),
        adaptive::adadelta(),
        adaptive::adamax(),
        adaptive::lamb(),
    ]
}

const POWERS: [&str; 2] = ["Beta1Pow", "Beta2Pow"];

/// The floating slots that hold one number. All others have the parameter's shape.
const NUMBERS: [&str; 6] =
    ["LearningRate", POWERS[0], POWERS[1], "Beta1Tensor", "Beta2Tensor", "EpsilonTensor"];

fn wide(name: &str) -> Slot {
    Slot::new(name).holds(Holds::Wide)
}

fn updated(slot: &str) -> String {
    format!("{slot}Out")
}

/// `state` names the input slots that the op updates besides the parameter.
fn optimizer(name: &str, summary: &str, state: &[&str]) -> OpDef {
    let def =
        OpDef::new(name, summary).input("Param").input("Grad").input(wide("LearningRate")).output("ParamOut");
    state
        .iter()
        .fold(def, |def, slot| def.input(wide(slot)).output(wide(&updated(slot))))
        .input(wide("MasterParam").optional())
        .output(wide("MasterParamOut").optional())
        .attr("multi_precision", false)
        .precision(Precision::Fp32)
        .form(Form::Optimizer)
        .shape_rule(infer)
}

fn infer(cx: &mut Infer) -> OpResult {
    let param = cx.floating("Param")?;
    for slot in cx.def.inputs.iter().filter(|slot| cx.has_input(&slot.name)) {
        match slot.name.as_str() {
            name @ "SkipUpdate" => cx.boolean(name).and(cx.one_number(name))?,
            name if NUMBERS.contains(&name) => cx.floating(name).and(cx.one_number(name))?,
            name => cx.expect(name, param).map_err(|why| cx.about("Param", &why))?,
        }
    }
    for slot in cx.def.outputs.iter().map(|slot| slot.name.as_str()) {
        let input = slot.trim_end_matches("Out");
        match cx.optional(input) {
            Some(ty) => cx.set(slot, ty.clone()),
            None if cx.wants(slot) => return Err(format!("`{slot}` needs the input slot `{input}` too")),
            None => {}
        }
    }
    Ok(())
}

/// What every optimizer starts from.
struct Update {
    param: View,
    /// The master's value if there is one in use, else the parameter's.
    value: Expr,
    uses_master: bool,
    grad: Expr,
    rate: Expr,
    skip: Option<Expr>,
}

impl Update {
    fn of(cx: &Lower) -> OpResult<Self> {
        let param = cx.input("Param")?;
        let master =
            cx.optional("MasterParam").filter(|_| cx.flag("multi_precision") && param.dtype.is_half());
        Ok(Self {
            value: Expr::load(master.as_ref().unwrap_or(&param)),
            uses_master: master.is_some(),
            grad: Expr::load(&cx.input("Grad")?),
            rate: scalar(&cx.input("LearningRate")?).to(Ty::of(param.dtype)),
            skip: cx.optional("SkipUpdate").map(|skip| scalar(&skip)),
            param,
        })
    }

    fn unless_skipped(&self, old: Expr, new: Expr) -> Expr {
        self.skip.as_ref().map_or(new.clone(), |skip| skip.select(old, new))
    }

    /// Writes the new parameter, and the new value of each slot in `state`.
    fn finish(&self, cx: &mut Lower, value: Expr, mut state: Vec<(&str, Expr)>) -> OpResult {
        if self.uses_master {
            state.push(("MasterParam", value.clone()));
        } else if let Some(master) = cx.optional("MasterParam") {
            cx.set("MasterParamOut", master);
        }
        state.push(("Param", value));
        let mut stores = Vec::new();
        for (slot, new) in state {
            let old = cx.input(slot)?;
            if let Some(out) = cx.output_as(&updated(slot), &old.shape, &old)? {
                stores.push((out, self.unless_skipped(Expr::load(&old), new)));
            }
        }
        let stores: Vec<_> = stores.iter().map(|(out, value)| (out, value.clone())).collect();
        cx.emit.run(&self.param.shape, &[], &stores);
        Ok(())
    }

    /// Multiplies each power of beta by its beta.
    fn move_powers(&self, cx: &mut Lower, betas: [Expr; 2]) -> OpResult {
        let mut stores = Vec::new();
        for (slot, beta) in POWERS.into_iter().zip(betas) {
            let power = scalar(&cx.input(slot)?);
            let out = only_element(&cx.output(&updated(slot))?);
            stores.push((out, self.unless_skipped(power.clone(), power * beta)));
        }
        cx.emit.run(&[], &[], &Vec::from_iter(stores.iter().map(|(out, value)| (out, value.clone()))));
        Ok(())
    }
}

fn momentum() -> OpDef {
    let summary = "`v = mu * v + g`, then `p -= lr * v`, or `lr * (g + mu * v)` for Nesterov. `rescale_grad` is unused.";
    optimizer("momentum", summary, &["Velocity"])
        .attr("mu", 0.9f32)
        .attr("use_nesterov", false)
        .attr("regularization_method", "")
        .attr("regularization_coeff", 0.0f32)
        .attr("rescale_grad", 1.0f32)
        .shape_rule(|cx| {
            cx.choice("regularization_method", &["", "l2_decay"])?;
            infer(cx)
        })
        .lowering(|cx| {
            let (update, mu) = (Update::of(cx)?, cx.float("mu"));
            let grad = match cx.text("regularization_method") {
                "l2_decay" => &update.grad + &update.value * cx.float("regularization_coeff"),
                _ => update.grad.clone(),
            };
            let velocity = Expr::load(&cx.input("Velocity")?) * mu + &grad;
            let step = if cx.flag("use_nesterov") { grad + &velocity * mu } else { velocity.clone() };
            update.finish(cx, &update.value - &update.rate * step, vec![("Velocity", velocity)])
        })
}

fn adam(name: &str, summary: &str) -> OpDef {
    optimizer(name, summary, &["Moment1", "Moment2", "Beta1Pow", "Beta2Pow"])
        .input(Slot::new("SkipUpdate").holds(Holds::Other).optional())
        .input(wide("Beta1Tensor").optional())
        .input(wide("Beta2Tensor").optional())
        .input(wide("EpsilonTensor").optional())
        .attr("beta1", 0.9f32)
        .attr("beta2", 0.999f32)
        .attr("epsilon", 1e-8f32)
        .attr("lazy_mode", false)
        .attr("min_row_size_to_use_multithread", 1000i64)
        .attr("use_global_beta_pow", false)
        .only("lazy_mode", false)
        .input(wide("Moment2Max").optional())
        .output(wide("Moment2MaxOut").optional())
        .tolerates("amsgrad")
        .lowering(adam_step)
}

fn adam_step(cx: &mut Lower) -> OpResult {
    let update = Update::of(cx)?;
    let ty = update.value.ty();
    let betas = [cx.number("Beta1Tensor", "beta1", ty), cx.number("Beta2Tensor", "beta2", ty)];
    let powers = [cx.input(POWERS[0])?, cx.input(POWERS[1])?];
    let (mut value, mut rate, grad) = (update.value.clone(), update.rate.clone(), &update.grad);
    if cx.def.default_attr("with_decay").is_some() {
        rate = rate * cx.float("lr_ratio");
        if cx.flag("with_decay") {
            value = &value - &rate * cx.float("coeff") * &value;
        }
    }
    let first = &betas[0] * &cx.input("Moment1")? + (1.0 - &betas[0]) * grad;
    let second = &betas[1] * &cx.input("Moment2")? + (1.0 - &betas[1]) * grad * grad;
    // Both bias corrections go into factors that are the same for every element.
    let correction = (1.0 - scalar(&powers[1]).to(ty)).sqrt();
    let rate = rate * (&correction / (1.0 - scalar(&powers[0]).to(ty)));
    let epsilon = cx.number("EpsilonTensor", "epsilon", ty) * correction;
    let mut state = vec![("Moment1", first.clone()), ("Moment2", second.clone())];
    let mut divisor = second;
    if cx.switch("amsgrad") {
        divisor = divisor.max(&cx.input("Moment2Max")?);
        state.push(("Moment2Max", divisor.clone()));
    } else if let Some(unused) = cx.optional("Moment2Max") {
        cx.set("Moment2MaxOut", unused);
    }
    update.finish(cx, value - rate * (first / (divisor.sqrt() + epsilon)), state)?;

    if cx.flag("use_global_beta_pow") {
        POWERS.into_iter().zip(powers).for_each(|(slot, power)| cx.set(&updated(slot), power));
        return Ok(());
    }
    update.move_powers(cx, betas)
}
