//! Which ops a step cannot do without.

use crate::collections::{HashMap, HashSet};
use crate::ir::{Block, Op};
use crate::ops::is_collective;

/// The variables that some results depend on. It goes by names, so it keeps every write to such a variable.
pub(crate) struct Needed(HashSet<String>);

/// An op that runs no block of ours, with the conditions of the blocks around it.
type Guarded<'a> = (&'a Op, Vec<&'a str>);

impl Needed {
    pub fn of<'a>(block: &'a Block, results: impl IntoIterator<Item = &'a str>) -> Self {
        let mut ops = Vec::new();
        flatten(block, &[], &mut ops);
        let mut writers: HashMap<&str, Vec<usize>> = HashMap::default();
        for (index, (op, _)) in ops.iter().enumerate() {
            let written = op.nested().flat_map(|op| op.outputs.names());
            written.for_each(|name| writers.entry(name).or_default().push(index));
        }
        let mut waiting: Vec<Option<Guarded>> = ops.into_iter().map(Some).collect();
        let (mut needed, mut pending) = (HashSet::default(), Vec::from_iter(results));
        // Other ranks wait for a collective whether or not this one needs its result.
        let collectives = waiting.iter().flatten().filter(|(op, _)| is_collective(&op.kind));
        pending.extend(collectives.flat_map(reads));
        while let Some(name) = pending.pop() {
            if needed.insert(name.to_owned()) {
                let ops = writers.remove(name).unwrap_or_default();
                ops.into_iter().filter_map(|op| waiting[op].take()).for_each(|op| pending.extend(reads(&op)));
            }
        }
        Self(needed)
    }

    /// The same, but that writing a variable of `block`'s state is no longer a reason to run.
    pub fn apart_from_state(mut self, block: &Block) -> Self {
        self.0.retain(|name| block.var(name).is_none_or(|var| !var.is_persistable()));
        self
    }

    pub fn has(&self, op: &Op) -> bool {
        op.nested().any(|op| is_collective(&op.kind) || op.outputs.names().any(|name| self.0.contains(name)))
    }
}

fn reads<'a>((op, conditions): &Guarded<'a>) -> Vec<&'a str> {
    op.nested().flat_map(|op| op.inputs.names()).chain(conditions.iter().copied()).collect()
}

fn flatten<'a>(block: &'a Block, conditions: &[&'a str], ops: &mut Vec<Guarded<'a>>) {
    for op in &block.ops {
        match op.control() {
            Some((condition, body)) => flatten(body, &[conditions, &[condition]].concat(), ops),
            None => ops.push((op, conditions.to_vec())),
        }
    }
}
