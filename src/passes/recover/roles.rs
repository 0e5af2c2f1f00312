//! The roles that a program leaves out, and where its backward pass starts.

use crate::collections::HashSet;
use crate::ir::{GRAD, Op, Program, Role, grad_name};
use crate::ops::{self, Form};
use crate::passes::phases::fills_zero;

pub(super) fn is_constant(op: &Op) -> bool {
    ops::form(&op.kind) == Form::Constant
}

/// In a program with an optimizer, gives ops that were left at the default role the one that their slots show.
pub(super) fn complete(program: &mut Program) {
    let ops = &mut program.main.ops;
    if !ops.iter().any(|op| op.role == Role::Optimize || op.is_optimizer()) {
        return;
    }
    let usual_seed = program.loss.as_deref().map(grad_name);
    // From the end, so that a constant is met after the gradient op that reads it.
    let mut read_as_gradient: HashSet<&str> = usual_seed.iter().map(String::as_str).collect();
    let mut roles = Vec::new();
    for (index, op) in ops.iter().enumerate().rev() {
        let gradients = || op.inputs.entries().filter(|(slot, _)| slot.ends_with(GRAD));
        let is_seed = || is_constant(op) && op.outputs.names().any(|name| read_as_gradient.contains(name));
        if op.role == Role::Forward && op.is_optimizer() {
            roles.push((index, Role::Optimize));
        } else if op.role == Role::Forward && (gradients().next().is_some() || is_seed()) {
            roles.push((index, Role::Backward));
        }
        read_as_gradient.extend(gradients().map(|(_, name)| name));
    }
    roles.into_iter().for_each(|(index, role)| ops[index].role = role);
}

/// The backward op that starts the loss's gradient: the constant with the usual name, else the first constant
/// after the loss, else whichever op writes that name.
pub(super) fn seed(program: &Program) -> Option<usize> {
    let ops = &program.main.ops;
    let writes = |op: &Op, name: &str| op.outputs.names().any(|output| output == name);
    let fills = |op: &Op| op.role == Role::Backward && is_constant(op) && !fills_zero(op);
    let loss = program.loss.as_deref().unwrap_or_default();
    let usual_name = grad_name(loss);
    let after_loss = ops.iter().rposition(|op| writes(op, loss)).unwrap_or(0);
    ops.iter()
        .position(|op| fills(op) && writes(op, &usual_name))
        .or_else(|| (after_loss..ops.len()).find(|&index| fills(&ops[index])))
        .or_else(|| {
            let is_plain = |op: &Op| op.role == Role::Backward && op.blocks.is_empty();
            ops.iter().position(|op| is_plain(op) && op.outputs.first("Out") == Some(&usual_name))
        })
}
