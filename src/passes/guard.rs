//! Makes ops conditional, in a form that stock Paddle runs and our back ends predicate.

use super::edit::{Editor, unary};
use crate::collections::{HashMap, HashSet};
use crate::ir::{Block, Op, Role, Var, VarKind};

/// Moves main's ops from `start` on into a `conditional_block` that runs when `condition` holds.
///
/// Temporaries that only those ops use move with them.
pub(super) fn make_conditional(editor: &mut Editor, start: usize, condition: &str) {
    let program = &mut *editor.program;
    let mut body = Block::default();
    body.ops = program.main.ops.split_off(start);
    let mut outside: HashSet<&str> = program.main.nested_ops().flat_map(|op| op.outputs.names()).collect();
    outside.extend(program.loss.iter().chain(&program.outputs).map(String::as_str));
    let written = body.nested_ops().flat_map(|op| op.outputs.names()).filter(|name| !outside.contains(name));
    let local: Vec<Var> = written
        .filter_map(|name| program.main.var(name))
        .filter(|var| var.kind == VarKind::Temp)
        .cloned()
        .collect();
    local.into_iter().for_each(|var| body.declare(var));
    program.main.retain_vars(|var| body.var(&var.name).is_none());

    let mut op = Op::new("conditional_block").input("Cond", condition).attr("is_scalar_condition", true);
    op.blocks.push(body);
    op.list_outer_variables();
    editor.push(op);
}

/// Points `ops`' writes of persistables at temporary copies, so that running them changes no state.
///
/// Returns the edited ops, and each persistable with its copy.
pub(super) fn defer_state_writes(editor: &mut Editor, ops: Vec<Op>) -> (Vec<Op>, Vec<(String, String)>) {
    let (mut edited, mut deferred) = (Vec::with_capacity(ops.len()), Vec::new());
    let mut copies: HashMap<String, String> = HashMap::default();
    for mut op in ops {
        for name in op.nested().flat_map(|op| op.outputs.names()) {
            let is_state =
                editor.program.main.var(name).is_some_and(|var| var.is_persistable() && var.ty.is_some());
            if is_state && !copies.contains_key(name) {
                let copy = editor.temp(&format!("{name}.pending"), editor.ty(name));
                let role = if op.role == Role::Backward { Role::Backward } else { Role::Forward };
                // State that is only written may have no value yet. A sub-block may leave the old one.
                if !op.blocks.is_empty() || op.inputs.names().any(|input| input == name) {
                    edited.push(unary("assign", name).output("Out", &copy).with_role(role));
                }
                copies.insert(name.to_owned(), copy.clone());
                deferred.push((name.to_owned(), copy));
            }
        }
        if !copies.is_empty() {
            op.rename_all(&copies);
        }
        edited.push(op);
    }
    (edited, deferred)
}
