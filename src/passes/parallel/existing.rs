//! Programs that have collective ops, from this pass or from Paddle's launchers.

use crate::collections::{HashMap, HashSet};

use super::gradients::Accumulation;
use super::{RANK_SHARE, in_place};
use crate::error::{Error, Result};
use crate::ir::{Attr, Block, DType, GRAD, Op, Program, Role};
use crate::ops::is_collective;
use crate::passes::edit::Editor;
use crate::passes::{Landmarks, phases};
use crate::verify::verify;

fn is_all_reduce(op: &Op) -> bool {
    op.kind.starts_with("c_allreduce_")
}

pub(crate) fn has_collectives(block: &Block) -> bool {
    block.nested_ops().any(|op| is_collective(&op.kind))
}

/// Whether an all-reduce follows the start of the backward pass or, in a program without roles, reads a gradient.
pub(crate) fn reduces_gradients(program: &Program) -> bool {
    let start = phases::find_seed(program).unwrap_or(usize::MAX);
    let stated: HashSet<&str> = program.main.nested_ops().filter_map(|op| op.inputs.first("Grad")).collect();
    let on_gradient = |op: &Op| {
        let mut names = op.inputs.names().chain(op.outputs.names());
        op.role != Role::Forward || names.any(|name| name.contains(GRAD) || stated.contains(name))
    };
    let mut ops = program.main.ops.iter().enumerate();
    ops.any(|(index, op)| op.nested().any(|op| is_all_reduce(op) && (index > start || on_gradient(op))))
}

/// The sums in which each rank accumulates its own gradients until an update is due.
pub(crate) fn local_sums(program: &Program) -> Vec<String> {
    let is_local = |found: &Accumulation| {
        let due = program.main.nested_ops().find(|op| found.is_due_block(op));
        due.is_some_and(|op| op.nested().any(is_all_reduce))
    };
    Accumulation::of(program).filter(is_local).map(|found| found.sums).unwrap_or_default()
}

/// Fits a program that reduces its gradients to `world_size` ranks, or says that it was made for another number.
pub(super) fn resize(program: &mut Program, world_size: usize) -> Result<()> {
    let set_ups = program.startup.nested_ops().filter(|op| op.kind == "c_comm_init");
    let made_for = set_ups.filter_map(|op| op.attrs.get("nranks").and_then(Attr::as_int)).max();
    if let Some(ranks) = made_for.filter(|&ranks| ranks != world_size as i64 && world_size > 1) {
        return Err(Error::program(format!(
            "its collective ops were made for {ranks} ranks, not {world_size}; \
             run it on {ranks}, or start from the program for one device"
        )));
    }
    let is_share = |op: &&mut Op| op.kind == "fill_constant" && op.outputs.first("Out") == Some(RANK_SHARE);
    for op in program.main.ops.iter_mut().filter(is_share) {
        op.attrs.set("value", 1.0 / world_size as f32);
    }
    Ok(())
}

/// Where gradients are reduced only after the overflow check, makes an overflow on any rank one on all.
pub(in crate::passes) fn agree_on_skips(program: &mut Program) {
    let late = || program.main.nested_ops().skip_while(|op| op.kind != "check_finite_and_unscale");
    if !late().any(is_all_reduce) || late().any(|op| op.kind == "c_allreduce_max") {
        return;
    }
    let Some(flag) = Landmarks::of(program).found_infinite else { return };
    let writes_flag = |op: &Op| op.outputs.names().any(|name| name == flag);
    let Some(writer) = program.main.ops.iter().rposition(writes_flag) else { return };
    let mut editor = Editor::new(program, Role::Backward);
    let rest = editor.program.main.ops.split_off(writer + 1);
    let number = editor.converted(&flag, DType::Int32);
    editor.push(in_place("c_allreduce_max", &number));
    editor.copy(&number, &flag);
    editor.program.main.ops.extend(rest);
}

/// Gives each gradient its own all-reduce where Paddle reduces a buffer that `coalesce_tensor` lays under several.
///
/// That op makes variables share memory, which neither the rewrite nor a plan could follow.
pub(in crate::passes) fn unfuse(program: &mut Program) -> Result<()> {
    let only_orders = |op: &Op| is_collective(&op.kind) || op.kind == "depend";
    let fusions = program.main.ops.iter().filter(|op| op.kind == "coalesce_tensor");
    let mut parts: HashMap<String, Vec<String>> = fusions
        .filter(|op| op.inputs.get("Input") != op.outputs.get("Output"))
        .filter_map(|op| {
            Some((op.outputs.first("FusedOutput")?.to_owned(), op.outputs.get("Output").to_vec()))
        })
        .collect();
    if parts.is_empty() {
        return Ok(());
    }
    let computing = program.main.ops.iter().filter(|op| !only_orders(op)).flat_map(Op::nested);
    let used: HashSet<&str> = computing.flat_map(|op| op.inputs.names()).collect();
    parts.retain(|fused, _| !used.contains(fused.as_str()));

    for op in std::mem::take(&mut program.main.ops) {
        let fused = op.inputs.names().chain(op.outputs.get("FusedOutput").iter().map(String::as_str));
        let found = fused.filter_map(|name| parts.get(name)).last();
        match found {
            None => program.main.ops.push(op),
            Some(parts) if is_all_reduce(&op) => {
                program.main.ops.extend(parts.iter().map(|part| in_place(&op.kind, part).with_role(op.role)));
            }
            Some(_) => {}
        }
    }
    program.main.retain_vars(|var| !parts.contains_key(&var.name));
    verify(program)
        .map(drop)
        .map_err(|error| error.context("without `coalesce_tensor`, which computes nothing"))
}
