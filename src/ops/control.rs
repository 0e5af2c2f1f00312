//! Branches and loops, in Paddle's form. They have no lowering: a plan predicates or unrolls their blocks.

use indexmap::IndexSet;

use super::{Holds, OpDef, Slot, describe};
use crate::collections::{HashMap, HashSet};
use crate::ir::{Attr, Block, Op, Slots, VarKind};

/// What `paddle.jit.save` puts in a variable that Python has not bound yet.
const UNDEFINED: f32 = 1.77113e27;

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

impl Op {
    pub(crate) fn is_branch(&self) -> bool {
        self.kind == "conditional_block"
    }

    pub(crate) fn is_loop(&self) -> bool {
        self.kind == "while"
    }

    /// Whether it picks the result of the branch that ran.
    pub(crate) fn is_selection(&self) -> bool {
        self.kind == "select_input"
    }

    /// The condition and the body of a well-formed branch or loop.
    pub(crate) fn control(&self) -> Option<(&str, &Block)> {
        let [body] = &self.blocks[..] else { return None };
        match self.inputs.get(if self.is_loop() { "Condition" } else { "Cond" }) {
            [condition] if self.is_loop() || self.is_branch() => Some((condition, body)),
            _ => None,
        }
    }

    /// Paddle needs a branch or a loop to list what its body reads and writes outside itself.
    pub(crate) fn list_outer_variables(&mut self) {
        let blocks = self.blocks.iter().flat_map(Block::nested_blocks);
        let local: HashSet<&str> = blocks.flat_map(Block::vars).map(|var| var.name.as_str()).collect();
        let outer = |side: fn(&Op) -> &Slots| -> IndexSet<String> {
            let names = self.nested().skip(1).flat_map(|inner| side(inner).names());
            names.filter(|name| !local.contains(name)).map(str::to_owned).collect()
        };
        let (inputs, outputs) = (outer(|op| &op.inputs), outer(|op| &op.outputs));
        self.inputs.set(if self.is_loop() { "X" } else { "Input" }, inputs);
        self.outputs.set("Out", outputs);
    }

    /// Whether it only gives a variable some value, of any type, until a branch or a loop gives it its own.
    pub(crate) fn is_placeholder(&self) -> bool {
        self.kind == "assign_value"
            && matches!(self.attrs.get("fp32_values").and_then(Attr::as_floats).as_deref(), Some(&[value]) if value as f32 == UNDEFINED)
    }
}

impl Block {
    /// The conditions of the loops whose number of passes does not follow from shapes and constants.
    pub(crate) fn conditions_from_data(&self) -> HashSet<&str> {
        let loops = self.nested_ops().filter(|op| op.is_loop());
        let mut conditions: HashSet<&str> = loops.filter_map(|op| Some(op.control()?.0)).collect();
        if conditions.is_empty() {
            return conditions;
        }
        let varying = self.varying(&[]);
        conditions.retain(|condition| varying.contains(condition));
        conditions
    }

    /// The variables whose elements depend on data, state, chance or those that are `given`.
    pub(crate) fn varying<'a>(&'a self, given: &[&'a str]) -> HashSet<&'a str> {
        let mut influence = Influence { reached: given.to_vec(), ..Influence::default() };
        influence.reached.extend(self.vars().filter(|var| var.kind != VarKind::Temp).map(|var| &*var.name));
        influence.follow(self);
        let mut varying = HashSet::default();
        while let Some(name) = influence.reached.pop() {
            varying.insert(name);
            influence.reached.extend(influence.on.remove(name).unwrap_or_default());
        }
        varying
    }
}

/// Which variables' elements go into which others.
#[derive(Default)]
struct Influence<'a> {
    on: HashMap<&'a str, Vec<&'a str>>,
    /// Variables that are known to depend on data, state or chance.
    reached: Vec<&'a str>,
    written: HashSet<&'a str>,
}

impl<'a> Influence<'a> {
    fn follow(&mut self, block: &'a Block) {
        // `while_grad` counts the same variables down again, once the loop is over.
        for op in block.ops.iter().filter(|op| op.kind != "while_grad") {
            let written = || op.nested().flat_map(|op| op.outputs.names());
            if let Some((condition, body)) = op.control() {
                // A variable that is first written in the body, such as an inner loop's counter, has no other value.
                let changed = written().filter(|name| self.written.contains(name));
                self.on.entry(condition).or_default().extend(changed);
                self.follow(body);
                continue;
            }
            let call = describe(op);
            if call.is_some_and(|call| call.def.random) {
                self.reached.extend(written());
            }
            let counts =
                |slot: &str| op.kind != "lod_array_length" && call.is_none_or(|it| it.reads_elements(slot));
            for (_, name) in op.inputs.entries().filter(|(slot, _)| counts(slot)) {
                self.on.entry(name).or_default().extend(written());
            }
            self.written.extend(written());
        }
    }
}
