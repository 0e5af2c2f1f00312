//! Finds, before anything runs, every op that a plan could not run.

use indexmap::IndexMap;

use crate::error::{Error, Fault, Result, suggest};
use crate::ir::{Attr, Block, Op, Role};
use crate::ops::{self, Call};

pub(super) const CONDITIONAL: &str = "conditional_block";

/// Lists every unknown op, op without a kernel and refused attribute, each once.
pub(crate) fn check_runnable(block: &Block) -> Result<()> {
    check_translated(block)?;
    let mut refusals: IndexMap<(&str, String), (String, usize)> = IndexMap::new();
    let has_branches = block.nested_ops().any(|op| op.kind == "select_input");
    for (index, top) in block.ops.iter().enumerate() {
        for op in top.nested() {
            if let Err(reason) = check_op(op, has_branches) {
                let place = || match &op.node {
                    Some(node) => format!("op {index} ({}, node {node})", op.kind),
                    None => format!("op {index} ({})", op.kind),
                };
                refusals.entry((&op.kind, reason)).or_insert_with(|| (place(), 0)).1 += 1;
            }
        }
    }
    if refusals.is_empty() {
        return Ok(());
    }
    let faults = refusals.into_iter().map(|((_, message), (place, count))| {
        let place = if count > 1 { format!("{place} and {} more", count - 1) } else { place };
        Fault { place, source: String::new(), message }
    });
    Err(Error::with_faults("the program has ops that halfpass cannot run", faults.collect()))
}

/// Lists every ONNX node that was not translated.
fn check_translated(block: &Block) -> Result<()> {
    let fault = |op: &Op| {
        let reason = op.attrs.get(ops::UNTRANSLATED)?.as_str().filter(|reason| !reason.is_empty())?;
        let kind = op.kind.strip_prefix("onnx.").unwrap_or(&op.kind);
        let place = format!("node `{}` ({kind})", op.node.as_deref()?);
        Some(Fault { place, source: String::new(), message: reason.to_owned() })
    };
    let faults: Vec<Fault> = block.ops.iter().filter_map(fault).collect();
    if faults.is_empty() {
        return Ok(());
    }
    Err(Error::with_faults("the model has nodes that halfpass cannot run", faults))
}

fn check_op(op: &Op, has_branches: bool) -> Result<(), String> {
    const ELSEWHERE: &str = "write the program out and run it in its own runtime";
    if op.kind == CONDITIONAL {
        return if has_branches && op.role == Role::Forward {
            Err(format!("branches in the forward pass are not supported; {ELSEWHERE}"))
        } else if op.blocks.len() != 1 || op.inputs.get("Cond").len() != 1 {
            Err("it needs one block, and one variable in `Cond`".to_owned())
        } else if op.attrs.get("is_scalar_condition").and_then(Attr::as_bool) == Some(false) {
            Err("cannot honour the attribute `is_scalar_condition` = false".to_owned())
        } else {
            Ok(())
        };
    }
    if !op.blocks.is_empty() {
        return Err(format!("`{}` owns a block, which only `{CONDITIONAL}` may; {ELSEWHERE}", op.kind));
    }
    let Some(def) = ops::find(&op.kind) else {
        let hint = suggest(&op.kind, ops::all().iter().map(|def| def.name.as_str()));
        return Err(format!("`{}` is an unknown op; {ELSEWHERE}{hint}", op.kind));
    };
    let call = Call { op, def };
    call.check_runnable()?;
    call.faults().into_iter().next().map_or(Ok(()), Err)
}
