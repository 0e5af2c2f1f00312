//! Splits a step into the *model* (forward and backward) and the *update*, which sees true fp32 gradients
//! and can be skipped as a whole.
//!
//! Roles say most of it, but not all: a schedule may come first in the program, and an op of any role may
//! depend on the optimizer's results.

use super::blocks::Opened;
use crate::collections::{HashMap, HashSet};
use crate::error::{Error, Result};
use crate::ir::graph::{DefUse, OpId, Use, ValueId};
use crate::ir::{Block, DType, GRAD, Op, Program, Role, TensorType, Training, VarKind};
use crate::ops::{self, Holds, Linear, is_collective};

pub(super) struct Phases {
    /// The index of the update's first op.
    pub update_start: usize,
    /// The index of the op that fills the loss's own gradient.
    pub seed: Option<usize>,
    /// What the backward pass hands to the update, in the order that the update reads it.
    pub gradients: Vec<Handover>,
    /// The model's branches and loops that lie in line.
    pub opened: Opened,
}

pub(super) struct Handover {
    pub name: String,
    /// Whether it is proportional to the seed, and so to the loss scale.
    pub scaled: bool,
}

/// Reorders main, without changing what it computes, so that the update comes last. Temporaries must be declared.
pub(super) fn separate(program: &mut Program, training: &Training) -> Result<Phases> {
    super::sparse::make_gradients_dense(&mut program.main);
    check_stated_gradients(&program.main)?;
    let graph = DefUse::of(&program.main);
    let seed = seed_op(program, training);
    let (in_update, scaled) = assign(program, &graph, seed);

    let mut seen = HashSet::default();
    let reads =
        (0..in_update.len()).filter(|&index| in_update[index]).flat_map(|index| graph.reads(OpId(index)));
    // What an optimizer takes for a gradient is one wherever it comes from, even from the data.
    let stated: HashSet<&str> = program.main.nested_ops().filter_map(|op| op.inputs.first("Grad")).collect();
    let is_gradient = |value: &ValueId| {
        let Some(var) = program.main.var(graph.name(*value)) else { return false };
        let is_stated = !var.is_persistable() && stated.contains(var.name.as_str());
        let is_handed_over = |op: usize| {
            !in_update[op] && (program.main.ops[op].role == Role::Backward || scaled[value.0] || is_stated)
        };
        let is_fed = is_stated && var.kind == VarKind::Data;
        var.dtype().is_some_and(DType::is_float)
            && graph.writer(*value).map_or(is_fed, |write| is_handed_over(write.op.0))
    };
    let gradients = reads.map(|read| read.value).filter(is_gradient).filter(|value| seen.insert(*value));
    let gradients = gradients
        .map(|value| Handover { name: graph.name(value).to_owned(), scaled: scaled[value.0] })
        .collect();

    let seed = seed
        .filter(|&seed| !in_update[seed])
        .map(|seed| in_update[..seed].iter().filter(|moved| !**moved).count());
    let mut flags = in_update.into_iter();
    let (update, model): (Vec<Op>, Vec<Op>) =
        std::mem::take(&mut program.main.ops).into_iter().partition(|_| flags.next() == Some(true));
    let update_start = model.len();
    program.main.ops = model;
    program.main.ops.extend(update);
    Ok(Phases { update_start, seed, gradients, opened: Opened::default() })
}

/// For each op of main, whether it belongs to the update. Also fills in the roles that the program left out.
#[cfg(feature = "run")]
pub(crate) fn in_update(program: &mut Program) -> Vec<bool> {
    let training = super::recover::training_with_roles(program);
    assign(program, &DefUse::of(&program.main), seed_op(program, &training)).0
}

impl Phases {
    /// Lays the model's branches and loops out in line.
    pub fn open(self, program: &mut Program) -> Self {
        let (opened, positions) = Opened::open(program, self.update_start);
        let (update_start, seed) = (positions[self.update_start], self.seed.map(|seed| positions[seed]));
        Self { update_start, seed, opened, ..self }
    }
}

/// The verifier follows the type that a sub-block gives a gradient, but the passes go by the outer declaration.
fn check_stated_gradients(main: &Block) -> Result<()> {
    let mut inner: HashMap<&str, &TensorType> = HashMap::default();
    inner.extend(
        main.nested_blocks()
            .skip(1)
            .flat_map(Block::vars)
            .filter_map(|var| Some((&*var.name, var.ty.as_ref()?))),
    );
    for var in main.ops.iter().filter_map(|op| main.var(op.inputs.first("Grad")?)) {
        let name = &var.name;
        let found = match (&var.ty, inner.get(name.as_str())) {
            _ if var.kind == VarKind::Param => "a parameter; declare it as a temporary".to_owned(),
            (Some(ours), Some(theirs)) if ours.dtype != theirs.dtype || !ours.shape_agrees(theirs) => {
                format!("{ours} in main but {theirs} in a sub-block; declare it alike in both")
            }
            _ => continue,
        };
        return Err(Error::program(format!("the gradient `{name}` is {found}")));
    }
    Ok(())
}

/// The position of the op that writes the recorded seed. Zeros that are written there first start nothing.
pub(super) fn seed_op(program: &Program, training: &Training) -> Option<usize> {
    let seed = training.seed.as_deref()?;
    let writes_seed = |op: &Op| op.role == Role::Backward && op.outputs.names().any(|name| name == seed);
    let writers = program.main.ops.iter().enumerate().filter(|(_, op)| writes_seed(op));
    writers.min_by_key(|(_, op)| fills_zero(op)).map(|(index, _)| index)
}

pub(super) fn fills_zero(op: &Op) -> bool {
    ops::describe(op).is_some_and(|call| call.is_zero())
}

/// For each op, whether it belongs to the update; and for each value, whether the loss scale multiplies it.
fn assign(program: &Program, graph: &DefUse, seed: Option<usize>) -> (Vec<bool>, Vec<bool>) {
    let ops = &program.main.ops;
    // Whatever its role, an all-reduce comes before the overflow check if it can, so that all ranks skip together.
    let updates = |op: &Op| matches!(op.role, Role::Optimize | Role::Lr) && !is_collective(&op.kind);
    let mut in_update: Vec<bool> = ops.iter().map(updates).collect();
    // What the model needs before its backward pass is part of the model, whatever its role.
    let backward_start = ops.iter().position(|op| op.role == Role::Backward).unwrap_or(0);
    for index in (0..backward_start).rev() {
        let writes = graph.writes(OpId(index));
        let mut readers = writes.iter().flat_map(|write| graph.readers(write.value));
        in_update[index] &= readers.all(|read| in_update[read.op.0]);
    }

    let mut scaled = vec![false; graph.values().len()];
    let (mut update_reads, mut update_writes) = (HashSet::default(), HashSet::default());
    for (index, moves) in in_update.iter_mut().enumerate() {
        let (reads, writes) = (graph.reads(OpId(index)), graph.writes(OpId(index)));
        let read_names = || reads.iter().map(|read| graph.name(read.value));
        let written_names = || writes.iter().map(|write| graph.name(write.value));
        let reads_elements =
            |read: &Use| ops::describe(&ops[index]).is_none_or(|it| it.reads_elements(read.slot));
        let reads_scaled = reads.iter().any(|read| scaled[read.value.0] && reads_elements(read));
        *moves |= read_names().any(|name| update_writes.contains(name))
            || written_names().any(|name| update_writes.contains(name) || update_reads.contains(name))
            || reads_scaled && !passes_scale_on(program, graph, OpId(index), &scaled);
        if *moves {
            update_reads.extend(read_names());
            update_writes.extend(written_names());
        } else if reads_scaled || seed == Some(index) {
            for write in writes.iter().filter(|write| may_be_float(program, graph.name(write.value))) {
                scaled[write.value.0] = true;
            }
        }
    }
    (in_update, scaled)
}

/// Arrays and sparse tensors have no type here, and may hold gradients all the same.
fn may_be_float(program: &Program, name: &str) -> bool {
    program.main.ty(name).is_none_or(|ty| ty.dtype.is_float())
}

/// Whether an op that reads a scaled gradient gives a result that is scaled alike, and keeps none of it.
/// Any other op must wait for the true gradient.
fn passes_scale_on(program: &Program, graph: &DefUse, id: OpId, scaled: &[bool]) -> bool {
    let (ops, main) = (&program.main.ops, &program.main);
    let (op, call) = (&ops[id.0], ops::describe(&ops[id.0]));
    let is_stored = |name| main.var(name).is_some_and(|var| var.is_persistable() && var.ty.is_some());
    if op.role == Role::Forward && !is_collective(&op.kind) || op.outputs.names().any(is_stored) {
        return false;
    }
    let mut reads = graph.reads(id);
    reads.retain(|read| !read.slot.is_empty() && call.is_none_or(|call| call.reads_elements(read.slot)));
    // Zero is every multiple of itself.
    let is_term = |read: &Use| {
        let is_zero = graph.writer(read.value).is_some_and(|write| fills_zero(&ops[write.op.0]));
        main.ty(graph.name(read.value)).is_some_and(|ty| ty.dtype.is_float()) && !is_zero
    };
    let is_linear_in = |is_member: &dyn Fn(&str) -> bool| {
        reads.iter().all(|read| match (scaled[read.value.0], is_member(read.slot)) {
            (true, is_member) => is_member,
            (false, is_member) => !is_member || !is_term(read),
        })
    };
    let gives_floats = || op.outputs.names().any(|name| may_be_float(program, name));
    match ops::linearity(op) {
        Linear::No => false,
        // Paddle's control flow lists gradients that nothing writes.
        Linear::InGradients if !op.blocks.is_empty() => true,
        Linear::InGradients => is_linear_in(&|slot| slot.ends_with(GRAD)),
        Linear::InData => {
            let is_data = |slot: &str| call.is_some_and(|call| call.holds(slot) != Holds::Other);
            gives_floats() && is_linear_in(&is_data)
        }
        Linear::InEach(slots) => slots.iter().any(|only| is_linear_in(&|slot| slot == *only)),
    }
}
