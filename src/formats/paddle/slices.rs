//! Paddle 3 changed what the bounds of a backward slice mean, and only a file's version tells which hold.

use crate::ir::{Block, Op};
use crate::ops::PYTHON_BOUNDS;

/// The first release whose backward slices are Python's.
pub(in crate::formats) const SLICES_LIKE_PYTHON: i64 = 3_000_000;

fn may_go_backwards(op: &Op) -> bool {
    let (attr, slots) = match op.kind.trim_end_matches("_grad") {
        "strided_slice" => ("strides", "Strides"),
        "set_value" => ("steps", "Steps"),
        _ => return false,
    };
    let strides = op.attrs.get(attr).and_then(|strides| strides.as_ints()).unwrap_or_default();
    op.inputs.entries().any(|(slot, _)| slot.starts_with(slots)) || strides.iter().any(|&stride| stride < 0)
}

/// Moves the meaning from the file's version into its ops, so that it survives other formats.
pub(super) fn mark(top: &mut Block, version: i64) {
    for op in top.ops.iter_mut().filter(|_| version >= SLICES_LIKE_PYTHON) {
        op.visit_mut(&mut |op| {
            if may_go_backwards(op) {
                op.attrs.set(PYTHON_BOUNDS, true);
            }
        });
    }
}

/// Refuses a slice that a file of this version would give another meaning, since the mark cannot be written.
pub(in crate::formats) fn check(top: &Block, version: i64) -> Result<(), String> {
    let wanted = version >= SLICES_LIKE_PYTHON;
    let differs = |op: &&Op| match op.attrs.get(PYTHON_BOUNDS).and_then(|mark| mark.as_bool()) {
        Some(marked) => marked != wanted,
        None => wanted,
    };
    let Some(op) = top.nested_ops().filter(|op| may_go_backwards(op)).find(differs) else { return Ok(()) };
    let (theirs, ours) = if wanted { (3, 2) } else { (2, 3) };
    Err(format!(
        "the {} that gives `{}` goes backwards with Paddle {ours}'s bounds, but the file is for Paddle {theirs}; \
         set `{PYTHON_BOUNDS}` to {wanted} and adjust its `ends`, or use `flip`",
        op.kind,
        op.outputs.names().next().unwrap_or_default()
    ))
}
