//! Writes inferred types into a program, so that passes can look every variable up.

use super::walk::Write;
use crate::collections::HashMap;
use crate::error::Result;
use crate::ir::{Block, Dialect, Names, Op, Program, TensorType, Var, VarKind};
use crate::ops::{self, Call};

/// Verifies the program, declares every temporary in the top block of its program, and spells out in-place updates.
///
/// An undeclared temporary may be written with several types. Each earlier type then gets a name of its own,
/// so that the last write keeps the name that users fetch.
pub(crate) fn declare_temporaries(program: &mut Program) -> Result<()> {
    let analysis = super::analyse(program)?;
    update_state_in_place(&mut program.main);
    if analysis.startup.is_empty() && analysis.main.is_empty() {
        return Ok(());
    }
    let mut names = Names::of(program);
    declare(&mut program.startup, analysis.startup, &mut names);
    declare(&mut program.main, analysis.main, &mut names);
    Ok(())
}

/// An op that leaves out `MeanOut` still moves the running statistic in its slot `Mean`, as it would in Paddle.
fn update_state_in_place(main: &mut Block) {
    let mut all = std::mem::take(&mut main.ops);
    let mut complete = |op: &mut Op| {
        let Some(def) = ops::find(&op.kind) else { return };
        for slot in def.outputs.iter().filter(|slot| slot.side) {
            let call = Call { op, def };
            let Some(state) = slot.name.strip_suffix("Out").and_then(|input| op.inputs.first(input)) else {
                continue;
            };
            let is_fixed = ["is_test", "use_global_stats"]
                .iter()
                .any(|flag| def.default_attr(flag).is_some() && call.flag(flag));
            if !call.wants(&slot.name) && !is_fixed && main.var(state).is_some_and(Var::is_persistable) {
                op.outputs.set(&slot.name, [state.to_owned()]);
            }
        }
    };
    all.iter_mut().filter(|op| !op.is_from(Dialect::Paddle)).for_each(|op| op.visit_mut(&mut complete));
    main.ops = all;
}

fn declare(block: &mut Block, writes: Vec<Write>, names: &mut Names) {
    let last: HashMap<&str, &TensorType> =
        writes.iter().map(|write| (write.name.as_str(), &write.ty)).collect();
    let mut current: HashMap<String, String> = HashMap::default();
    let mut pending = writes.iter().peekable();
    for index in 0..block.ops.len() {
        block.ops[index].inputs.apply(&current);
        while let Some(Write { name, ty, .. }) = pending.next_if(|write| write.op == index) {
            let alias = if last[name.as_str()] == ty { name.clone() } else { names.fresh(name) };
            block.declare(Var::new(&alias, VarKind::Temp, ty.clone()));
            if alias == *name {
                current.remove(name);
            } else {
                current.insert(name.clone(), alias);
            }
        }
        let op = &mut block.ops[index];
        op.outputs.apply(&current);
        op.blocks.iter_mut().flat_map(|inner| &mut inner.ops).for_each(|inner| inner.rename_all(&current));
    }
}
