//! Ops that own blocks. They have no lowering: a plan runs their blocks by predication.

use super::{Holds, OpDef, Slot};
use crate::ir::Attr;

pub(super) fn defs() -> Vec<OpDef> {
    let list = |name| Slot::new(name).holds(Holds::Other).list();
    let def =
        OpDef::new("conditional_block", "Runs its block if `Cond` is true; else `Out` keeps its values.")
            .input(list("Cond"))
            .input(list("Input").optional())
            .output(list("Out").optional())
            .output(Slot::new("Scope").holds(Holds::Nothing).optional())
            .attr("sub_block", Attr::Block(0))
            .attr("is_scalar_condition", false)
            // An op that has its block is checked through the ops in it, and never comes here.
            .shape_rule(|_| Err("it has no block; put the ops that it guards in `blocks`".to_owned()));
    vec![def]
}
