//! Programs that have collective ops, from this pass or from Paddle's launchers.

use crate::collections::{HashMap, HashSet};

use super::in_place;
use crate::error::{Error, Result};
#[cfg(feature = "run")]
use crate::ir::Block;
use crate::ir::{Attr, DType, Op, Program, Ranks, Role, Training};
use crate::ops::is_collective;
use crate::passes::edit::Editor;
use crate::verify::verify;

pub(in crate::passes) fn is_all_reduce(op: &Op) -> bool {
    op.kind.starts_with("c_allreduce_")
}

#[cfg(feature = "run")]
pub(crate) fn has_collectives(block: &Block) -> bool {
    block.nested_ops().any(|op| is_collective(&op.kind))
}

/// Fits a program that reduces its gradients to `world_size` ranks, or says that it was made for another number.
pub(super) fn resize(program: &mut Program, ranks: &Ranks, world_size: usize) -> Result<()> {
    let set_ups = program.startup.nested_ops().filter(|op| op.kind == "c_comm_init");
    let made_for = set_ups.filter_map(|op| op.attrs.get("nranks").and_then(Attr::as_int)).max();
    if let Some(ranks) = made_for.filter(|&ranks| ranks != world_size as i64 && world_size > 1) {
        return Err(Error::program(format!(
            "its collective ops were made for {ranks} ranks, not {world_size}; \
             run it on {ranks}, or start from the program for one device"
        )));
    }
    let is_share = |op: &&mut Op| {
        op.kind == "fill_constant" && ranks.share.iter().any(|share| op.outputs.get("Out").contains(share))
    };
    for op in program.main.ops.iter_mut().filter(is_share) {
        op.attrs.set("value", 1.0 / world_size as f32);
    }
    Ok(())
}

/// Where gradients are reduced only after the overflow check, makes an overflow on any rank one on all.
pub(in crate::passes) fn agree_on_skips(program: &mut Program, training: &Training) {
    let late = || program.main.nested_ops().skip_while(|op| op.kind != "check_finite_and_unscale");
    if !late().any(is_all_reduce) || late().any(|op| op.kind == "c_allreduce_max") {
        return;
    }
    let Some(flag) = training.found_infinite.as_deref() else { return };
    let writes_flag = |op: &Op| op.outputs.names().any(|name| name == flag);
    let Some(writer) = program.main.ops.iter().rposition(writes_flag) else { return };
    let mut editor = Editor::new(program, Role::Backward);
    let rest = editor.program.main.ops.split_off(writer + 1);
    let number = editor.converted(flag, DType::Int32);
    editor.push(in_place("c_allreduce_max", &number));
    editor.copy(&number, flag);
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
