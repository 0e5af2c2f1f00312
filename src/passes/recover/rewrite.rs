//! What a mixed-precision rewrite, ours or Paddle's, leaves in a program.

use super::roles::is_constant;
use super::{Ops, stem};
use crate::collections::{HashMap, HashSet};
use crate::ir::{DType, GRAD, Op, Rewritten, Role, Training, Var, VarKind, grad_name};
use crate::ops::{Form, form};

const CHECK: &str = "check_finite_and_unscale";

pub(super) fn recover(ops: &Ops, training: &mut Training) {
    let main = &ops.program.main;
    let dtype = |name: &str| main.var(name).and_then(Var::dtype);
    let synced: Vec<(&str, &str)> = ops.iter().filter_map(|op| synced_pair(ops, op)).collect();
    let lasting = synced.iter().copied().filter(|(_, master)| ops.is_persistable(master));
    let masters = lasting.filter(|(_, master)| dtype(master) == Some(DType::Fp32)).chain(idle_masters(ops));
    training.masters = masters.map(|(param, master)| (param.to_owned(), master.to_owned())).collect();

    let counters =
        |op: &'_ Op| ["InGoodSteps", "InBadSteps"].map(|slot| op.inputs.get(slot).to_vec()).concat();
    training.scale_counters = ops.of_kind("update_loss_scaling").flat_map(counters).collect();
    training.loss_scale = loss_scale(ops).map(str::to_owned);
    training.found_infinite = found_infinite(ops).map(str::to_owned);
    training.gradients = gradients(ops, &synced);

    let update = !synced.is_empty() || training.loss_scale.is_some() || ops.of_kind(CHECK).next().is_some();
    // Without scale or masters, only the names of its casts show that a program was rewritten.
    let cast_to = ops.of_kind("cast").find_map(|op| {
        let (from, to) = (op.inputs.first("X")?, op.outputs.first("Out")?);
        copy_dtype(to, from).or_else(|| copy_dtype(from, to)).filter(|dtype| dtype.is_half())
    });
    training.rewritten = (update || cast_to.is_some()).then(|| {
        let stored = synced.first().and_then(|(param, _)| dtype(param));
        let any = || main.vars().filter_map(Var::dtype).find(|dtype| dtype.is_half());
        Rewritten { dtype: stored.or(cast_to).or_else(any).unwrap_or(DType::Fp32), update }
    });
}

/// The dtype in the name of `copy`, if that is what a rewrite calls a cast of `original`.
fn copy_dtype(copy: &str, original: &str) -> Option<DType> {
    stem(copy).strip_prefix(original)?.strip_prefix(".cast_")?.parse().ok()
}

/// The parameter and master of one of our sync casts, or of Paddle's own multi-precision optimizers.
fn synced_pair<'a>(ops: &Ops, op: &'a Op) -> Option<(&'a str, &'a str)> {
    let (param, master) = match op.inputs.first("MasterParam") {
        Some(master) => (op.inputs.first("Param")?, master),
        None if op.kind == "cast" && op.role == Role::Optimize => {
            (op.outputs.first("Out")?, op.inputs.first("X")?)
        }
        None => return None,
    };
    is_half_param(ops.program.main.var(param)?).then_some((param, master))
}

fn is_half_param(var: &Var) -> bool {
    var.kind == VarKind::Param && var.dtype().is_some_and(DType::is_half)
}

/// Masters that no op ties to their parameter: it is frozen, or the library's steps are not all done yet.
fn idle_masters<'a>(ops: &Ops<'a>) -> Vec<(&'a str, &'a str)> {
    let pair = |master: &'a Var| {
        let param = ops.program.main.var(stem(&master.name).strip_suffix(".master")?)?;
        let fits = is_half_param(param) && master.ty == Some(param.ty.as_ref()?.with_dtype(DType::Fp32));
        (fits && !ops.writers.contains_key(&*param.name)).then_some((&*param.name, &*master.name))
    };
    let mut pairs: Vec<(&str, &str)> = ops.program.params().filter_map(pair).collect();
    if !pairs.is_empty() {
        let forward = ops.iter().filter(|op| op.role == Role::Forward);
        let in_model: HashSet<&str> = forward.flat_map(|op| op.inputs.names()).collect();
        pairs.retain(|(_, master)| !in_model.contains(master));
    }
    pairs
}

fn loss_scale<'a>(ops: &Ops<'a>) -> Option<&'a str> {
    let usual_seed = ops.program.loss.as_deref().map(grad_name);
    let scales_seed = |op: &&Op| {
        let Some(source) = op.inputs.first("X").and_then(|name| ops.writers.get(name)) else { return false };
        let is_seed = is_constant(source) || op.outputs.first("Out") == usual_seed.as_deref();
        op.role == Role::Backward && source.role == Role::Backward && is_seed
    };
    let factors = ops.of_kind("scale").filter(scales_seed).filter_map(|op| op.inputs.first("ScaleTensor"));
    let divisors = ops.of_kind(CHECK).filter_map(|op| op.inputs.first("Scale"));
    factors.chain(divisors).find(|name| ops.is_persistable(name))
}

/// What guards the update, since the flags of several checks may have been joined; else the check's own flag.
fn found_infinite<'a>(ops: &Ops<'a>) -> Option<&'a str> {
    let flag = ops.of_kind(CHECK).find_map(|op| op.outputs.first("FoundInfinite"))?;
    let guards = ops.program.main.ops.iter().rev();
    let mut guards = guards.filter(|op| op.kind == "conditional_block" && op.role == Role::Optimize);
    guards.find_map(|op| ops.source(op.inputs.first("Cond")?, "logical_not")).or(Some(flag))
}

fn gradients(ops: &Ops, synced: &[(&str, &str)]) -> Vec<(String, String)> {
    let checked: Vec<&str> =
        ops.of_kind(CHECK).flat_map(|op| op.inputs.get("X")).map(String::as_str).collect();
    if checked.is_empty() {
        return Vec::new();
    }
    // The first copy into each variable counts, since an all-reduce writes a gradient anew.
    let copies = ops.iter().rev().filter(|op| matches!(form(&op.kind), Form::Cast | Form::Copy));
    let sources: HashMap<&str, &str> =
        copies.filter_map(|op| op.outputs.first("Out").zip(op.inputs.first("X"))).collect();
    let masters: HashSet<&str> = synced.iter().map(|(_, master)| *master).collect();
    let named = |name: &str| {
        let of_master = stem(name).strip_suffix(GRAD).is_some_and(|owner| masters.contains(owner));
        let source = sources.get(name).filter(|source| of_master || copy_dtype(name, source).is_some());
        (name.to_owned(), source.copied().unwrap_or(name).to_owned())
    };
    checked.into_iter().map(named).collect()
}
