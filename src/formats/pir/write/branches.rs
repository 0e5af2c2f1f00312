//! Finds the ops that together are one `if`: two `conditional_block`s, and a `select_input` for each result.

use std::collections::VecDeque;

use crate::collections::{HashMap, HashSet};
use crate::ir::Op;

#[derive(Default)]
pub(super) struct Branches<'a> {
    /// Ops from among these that neither side depends on the order of.
    pub before: Vec<&'a Op>,
    /// What runs if the first block's condition holds, and what runs otherwise.
    pub sides: [Vec<&'a Op>; 2],
    /// Each result, with the variable that each side gives it.
    pub choices: Vec<(&'a str, [&'a str; 2])>,
    /// The other block's condition and the masks, which an `if` does not need.
    pub spare: Vec<&'a str>,
    /// The last op that was taken.
    pub last: Option<&'a Op>,
}

/// The variable that each `logical_not` and each `cast` of a block reads.
pub(super) struct Sources<'a>(HashMap<(&'a str, &'a str), &'a str>);

impl<'a> Sources<'a> {
    pub fn of(ops: &[&'a Op]) -> Self {
        let simple = ops.iter().filter(|op| matches!(op.kind.as_str(), "logical_not" | "cast"));
        let entry = |op: &&'a Op| Some(((op.kind.as_str(), op.outputs.first("Out")?), op.inputs.first("X")?));
        Self(simple.filter_map(entry).collect())
    }

    fn are_opposite(&self, a: &str, b: &str) -> bool {
        self.0.get(&("logical_not", a)) == Some(&b) || self.0.get(&("logical_not", b)) == Some(&a)
    }

    /// The `X` of a `select_input` in the order of the sides, if `condition` decides it.
    fn choice(&self, op: &'a Op, condition: &str) -> Option<[&'a str; 2]> {
        let ([no, yes], source) = (op.inputs.get("X"), self.0.get(&("cast", op.inputs.first("Mask")?))?)
        else {
            return None;
        };
        let is_opposite = self.are_opposite(source, condition);
        (*source == condition || is_opposite).then_some(if is_opposite { [no, yes] } else { [yes, no] })
    }
}

fn writes(op: &Op) -> impl Iterator<Item = &str> {
    op.nested().flat_map(|op| op.outputs.names())
}

impl<'a> Branches<'a> {
    /// Takes from the front of `rest` what belongs with `first`. A rewrite may have put casts in between.
    pub fn take(first: &'a Op, rest: &mut VecDeque<&'a Op>, sources: &Sources<'a>) -> Self {
        let condition = first.inputs.first("Cond").unwrap_or_default();
        let is_other_side = |op: &Op| {
            op.is_branch() && op.inputs.first("Cond").is_some_and(|it| sources.are_opposite(it, condition))
        };
        let is_choice = |op: &'a Op| op.is_selection() && sources.choice(op, condition).is_some();
        let touched: HashSet<&str> =
            first.nested().flat_map(|op| op.inputs.names()).chain(writes(first)).collect();
        let is_movable = |op: &Op| {
            matches!(op.kind.as_str(), "logical_not" | "cast" | "assign" | "fill_constant")
                && op.outputs.names().all(|name| !touched.contains(name))
        };
        let mut has_other_side = false;
        let window = rest.iter().take_while(|op| {
            is_choice(op)
                || is_movable(op)
                || is_other_side(op) && !std::mem::replace(&mut has_other_side, true)
        });
        let ends = window.enumerate().filter(|(_, op)| !is_movable(op));
        let count = ends.last().map_or(0, |(index, _)| index + 1);

        let mut this = Self { last: Some(first), ..Self::default() };
        this.sides[0].extend(first.blocks.iter().flat_map(|block| &block.ops));
        let (mut written, mut chosen) = ([writes(first).collect(), HashSet::default()], HashSet::default());
        let mut after = Vec::new();
        for op in Vec::from_iter(rest.drain(..count)) {
            let reads = |names: &HashSet<&str>| op.inputs.names().any(|name| names.contains(name));
            this.last = Some(op);
            if op.is_branch() {
                this.sides[1].extend(op.blocks.iter().flat_map(|block| &block.ops));
                this.spare.extend(op.inputs.first("Cond"));
                written[1].extend(writes(op));
            } else if let Some(choice) = sources.choice(op, condition).filter(|_| op.is_selection()) {
                this.choices.extend(op.outputs.first("Out").map(|name| (name, choice)));
                this.spare.extend(op.inputs.first("Mask"));
                chosen.extend(op.outputs.names());
            } else if reads(&chosen) {
                chosen.extend(op.outputs.names());
                after.push(op);
            } else if let Some(side) = written.iter().position(reads) {
                written[side].extend(op.outputs.names());
                this.sides[side].push(op);
            } else {
                this.before.push(op);
            }
        }
        after.into_iter().rev().for_each(|op| rest.push_front(op));
        this
    }
}
