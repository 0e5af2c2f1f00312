//! `op_role`, which also marks the loss, and `op_role_var`, which pairs parameters with their gradients.

use super::op;
use super::wire::{OpDesc, OpExtras};
use crate::collections::HashSet;
use crate::ir::{Attr, Block, GRAD, Op, Role, VarKind, grad_name};

pub(super) const ROLE: &str = "op_role";
pub(super) const ROLE_VARS: &str = "op_role_var";

const BACKWARD: i32 = 1;
const OPTIMIZE: i32 = 2;
const LR: i32 = 16;
const LOSS: i32 = 256;

pub(super) fn stored_bits(desc: &OpDesc) -> Option<i32> {
    desc.attrs.iter().rev().find(|attr| attr.name() == ROLE)?.int
}

pub(super) fn role_of(bits: i32) -> Role {
    let roles = [(LR, Role::Lr), (OPTIMIZE, Role::Optimize), (BACKWARD, Role::Backward)];
    roles.into_iter().find(|(bit, _)| bits & bit != 0).map_or(Role::Forward, |(_, role)| role)
}

/// The bits that an op was read with, if it still has that role.
pub(super) fn kept_bits(op: &Op, extras: Option<&OpExtras>) -> Option<i32> {
    Some(stored_bits(extras?.rest.as_ref()?).unwrap_or_default()).filter(|&bits| role_of(bits) == op.role)
}

fn plain_bits(role: Role) -> i32 {
    match role {
        Role::Forward => 0,
        Role::Backward => BACKWARD,
        Role::Optimize => OPTIMIZE,
        Role::Lr => LR,
    }
}

/// The position and the result of the last op that is marked as computing the loss.
pub(super) fn marked_loss<'a>(ops: &'a [Op], bits: &[Option<i32>]) -> Option<(usize, &'a str)> {
    let index = bits.iter().rposition(|bits| bits.is_some_and(|bits| bits & (LOSS | BACKWARD) == LOSS))?;
    let outputs = &ops[index].outputs;
    let usual = ["Loss", "Out", "Y"].into_iter().find_map(|slot| outputs.first(slot));
    Some((index, usual.or_else(|| outputs.names().next())?))
}

/// The `op_role` of each op, given its [`kept_bits`], with no new mark for the loss.
pub(super) fn unmarked_bits(ops: &[Op], kept: &[Option<i32>]) -> Vec<i32> {
    ops.iter().zip(kept).map(|(op, kept)| kept.unwrap_or(plain_bits(op.role))).collect()
}

/// The `op_role` of each op of a top block. Marks that still lead to `loss` stay; else they are set anew.
pub(super) fn top_bits(ops: &[Op], kept: &[Option<i32>], loss: Option<&str>) -> Vec<i32> {
    let mut bits = unmarked_bits(ops, kept);
    let writes = |index: usize, name: &str| ops[index].outputs.names().any(|output| output == name);
    let writer = loss.and_then(|loss| (0..ops.len()).rfind(|&index| writes(index, loss)));
    let marked = marked_loss(ops, kept);
    let is_overtaken = writer.is_some_and(|writer| kept[writer].is_none());
    let is_intact = marked.map(|(_, name)| name) == loss && !is_overtaken;
    let seed = loss.map(grad_name).and_then(|gradient| {
        let is_seed = |index: usize| bits[index] & LOSS != 0 || writes(index, &gradient);
        (0..ops.len()).find(|&index| ops[index].role == Role::Backward && is_seed(index))
    });
    if !is_intact {
        bits.iter_mut().for_each(|bits| *bits &= !LOSS);
    }
    for index in writer.into_iter().chain(seed).filter(|&index| !is_intact || kept[index].is_none()) {
        bits[index] |= LOSS;
    }
    bits
}

/// The variables of one file, for checking and deriving `op_role_var`.
pub(super) struct RoleVars<'a> {
    top: &'a Block,
    declared: HashSet<&'a str>,
}

impl<'a> RoleVars<'a> {
    pub fn of(top: &'a Block) -> Self {
        Self {
            top,
            declared: top.nested_blocks().flat_map(Block::vars).map(|var| var.name.as_str()).collect(),
        }
    }

    /// Takes the names out of the extras where the op's slots give them, so that they follow later edits.
    pub fn compact(&self, op: &Op, extras: &mut OpExtras) {
        let Some(rest) = &mut extras.rest else { return };
        let names = stored_names(rest);
        let is_single = rest.attrs.iter().filter(|attr| attr.name() == ROLE_VARS).count() == 1;
        if !names.is_empty() && is_single && names == self.derived(op) {
            op::set(rest, ROLE_VARS, &Attr::Strs(Vec::new()));
            extras.derived_role_vars = Some(true);
        } else if !self.all_exist(&names) {
            extras.stale_role_vars = Some(true);
        }
    }

    /// The names to write, where they differ from those in the extras.
    pub fn restored(&self, op: &Op, extras: Option<&OpExtras>) -> Option<Vec<String>> {
        let Some(extras) = extras.filter(|extras| !extras.derived_role_vars()) else {
            return Some(self.derived(op));
        };
        let names = stored_names(extras.rest.as_ref()?);
        let valid = || names.chunks(2).filter(|pair| self.all_exist(pair)).flatten().cloned().collect();
        (!extras.stale_role_vars() && !self.all_exist(&names)).then(valid)
    }

    fn all_exist(&self, names: &[String]) -> bool {
        names.iter().all(|name| self.declared.contains(name.as_str()))
    }

    /// The parameter and gradient that an optimizer op reads, or those whose gradients a backward op writes.
    fn derived(&self, op: &Op) -> Vec<String> {
        let is_param = |name: &str| self.top.var(name).is_some_and(|var| var.kind == VarKind::Param);
        let mut pairs: Vec<(&str, &str)> = match op.role {
            Role::Optimize => op.inputs.first("Param").zip(op.inputs.first("Grad")).into_iter().collect(),
            Role::Backward => (op.outputs.names())
                .filter_map(|name| Some((name.strip_suffix(GRAD).filter(|param| is_param(param))?, name)))
                .collect(),
            Role::Forward | Role::Lr => Vec::new(),
        };
        pairs.sort_unstable();
        pairs.into_iter().flat_map(|(param, gradient)| [param.to_owned(), gradient.to_owned()]).collect()
    }
}

pub(super) fn stored_names(desc: &OpDesc) -> Vec<String> {
    if let Some(Attr::Strs(names)) = op::get(desc, ROLE_VARS) { names } else { Vec::new() }
}
