//! The forward pass as evaluation runs it.

use super::edit::Editor;
use super::guard::defer_state_writes;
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
