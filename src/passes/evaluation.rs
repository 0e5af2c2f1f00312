//! The forward pass as evaluation runs it.

use super::edit::{Editor, unary};
use super::guard::defer_state_writes;
use crate::collections::HashMap;
use crate::ir::graph::DefUse;
use crate::ir::{Block, Program, Role};
use crate::ops;

/// The forward ops, with running statistics and no dropout. Running the block changes no state.
pub(crate) fn forward_only(program: &Program) -> Block {
    let is_update = |role: Role| matches!(role, Role::Optimize | Role::Backward);
    let graph = DefUse::of(&program.main);
    let mut keep = vec![false; program.main.ops.len()];
    // A forward op that reads a temporary of the backward pass or the update has nothing to compute from.
    for (index, op) in program.main.ops.iter().enumerate() {
        let available = |value| {
            let is_state = program.main.var(graph.name(value)).is_some_and(|var| var.is_persistable());
            is_state || graph.writer(value).is_none_or(|write| keep[write.op.0])
        };
        keep[index] = !is_update(op.role)
            && graph.reads(crate::ir::graph::OpId(index)).iter().all(|read| available(read.value));
    }
    let mut ops: Vec<_> =
        program.main.ops.iter().zip(keep).filter(|(_, keep)| *keep).map(|(op, _)| op.clone()).collect();
    for op in &mut ops {
        op.visit_mut(&mut |op| {
            if ops::find(&op.kind).is_some_and(|def| def.default_attr("is_test").is_some()) {
                op.attrs.set("is_test", true);
                op.attrs.remove("trainable_statistics");
            }
        });
    }
    let mut scratch = Program { main: program.main.clone(), ..Program::default() };
    let (ops, _) = defer_state_writes(&mut Editor::new(&mut scratch, Role::Forward), ops);
    scratch.main.ops = ops;
    scratch.main
}

/// Adds ops that compute `loss` once more, with zeros in place of the terms `left_out`, and returns their result.
pub(crate) fn append_loss_without(block: &mut Block, loss: &str, left_out: &[String]) -> Option<String> {
    let mut scratch = Program { main: std::mem::take(block), ..Program::default() };
    let mut editor = Editor::new(&mut scratch, Role::Forward);
    let mut copies: HashMap<String, String> = HashMap::default();
    for op in std::mem::take(&mut editor.program.main.ops) {
        let written: Vec<String> = op.outputs.names().map(str::to_owned).collect();
        if op.blocks.is_empty() && op.inputs.names().any(|name| copies.contains_key(name)) {
            let mut copy = op.clone();
            copy.inputs.apply(&copies);
            copies.extend(written.iter().map(|name| (name.clone(), editor.temp(name, editor.ty(name)))));
            copy.outputs.apply(&copies);
            editor.push(copy);
        } else {
            written.iter().for_each(|name| drop(copies.remove(name)));
        }
        editor.program.main.ops.push(op);
        for name in written.into_iter().filter(|name| left_out.contains(name)) {
            let zeros = editor.apply(&name, unary("fill_any_like", &name));
            copies.insert(name, zeros);
        }
    }
    *block = scratch.main;
    copies.remove(loss)
}
