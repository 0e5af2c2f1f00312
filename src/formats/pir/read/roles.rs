//! PIR gives ops no roles and marks no loss, so both are worked out from the flow of data.
//!
//! A backward pass starts from a *seed*: ones in the shape of the loss.

use super::super::slots::{GRADIENT, PARAM, PARAM_OUT, Side};
use crate::collections::{HashMap, HashSet};
use crate::ir::graph::{DefUse, OpId, Reached, Use};
use crate::ir::{Block, GRAD, Op, Program, Role, Slots, Var, VarKind, grad_name};
use crate::ops::{self, Linear};

/// Sets main's roles and its loss, and gives gradients and state the names and kinds that Paddle 2 would.
pub(in crate::formats::pir) fn infer_training(program: &mut Program) {
    let seeds = seeds(&program.main);
    let seeded = seeds.last().and_then(|seed| program.main.ops[seed.0].inputs.first("X"));
    program.loss = seeded.or_else(|| lone_number(program)).map(str::to_owned);
    if !seeds.is_empty() {
        name_gradient_slots(&mut program.main, &seeds);
    }
    if !seeds.is_empty() || program.main.nested_ops().any(Op::is_optimizer) {
        for (index, role) in roles(&program.main, &seeds).into_iter().enumerate() {
            program.main.ops[index].visit_mut(&mut |op| op.role = role);
        }
        name_gradients(program);
    }
    demote_parameters(&mut program.main);
}

/// A program that fetches nothing and ends in one number was saved just before `minimize`.
fn lone_number(program: &Program) -> Option<&str> {
    let is_number = |name: &&str| {
        let var = program.main.var(name).filter(|var| var.kind == VarKind::Temp && !var.stop_gradient);
        var.and_then(|var| var.ty.as_ref()).is_some_and(|ty| ty.dtype.is_float() && ty.elements_given(2) == 1)
    };
    program.main.ops.last().filter(|_| program.outputs.is_empty())?.outputs.names().find(is_number)
}

fn is_gradient_op(op: &Op) -> bool {
    op.kind.trim_end_matches('_').ends_with("_grad")
}

fn reads_elements(block: &Block, read: Use) -> bool {
    ops::describe(&block.ops[read.op.0]).is_none_or(|call| call.reads_elements(read.slot))
}

/// The constants in the shape of a value that reach a gradient op, or else an optimizer, before any other such op.
fn seeds(block: &Block) -> Vec<OpId> {
    let graph = DefUse::of(block);
    let all = || (0..block.ops.len()).map(OpId);
    let is_candidate = |op: &OpId| {
        let op = &block.ops[op.0];
        let is_float =
            op.outputs.first("Out").and_then(|name| block.ty(name)).is_some_and(|it| it.dtype.is_float());
        op.kind == "fill_any_like" && is_float && ops::describe(op).is_some_and(|call| !call.is_zero())
    };
    let behind = |takes_gradient: &dyn Fn(&Op, &str) -> bool| {
        let reads = all().flat_map(|op| graph.reads(op));
        let starts = reads.filter(|read| takes_gradient(&block.ops[read.op.0], read.slot)).map(|it| it.value);
        let is_plain =
            |write: Use| !is_gradient_op(&block.ops[write.op.0]) && !is_stored(block, &graph, write);
        let reached = graph.walk_back(starts, is_plain, |read| reads_elements(block, read));
        Vec::from_iter(all().filter(is_candidate).filter(|&op| reached.has(op)))
    };
    let certain = behind(&|_, slot| slot.ends_with(GRAD));
    if !certain.is_empty() {
        return certain;
    }
    // The slots of an unknown op do not tell its gradients from the forward pass's values, which come earlier.
    let last = behind(&|op, _| is_gradient_op(op)).pop();
    Vec::from_iter(last.or_else(|| behind(&|op, slot| slot == GRADIENT || !op.blocks.is_empty()).pop()))
}

fn is_stored(block: &Block, graph: &DefUse, used: Use) -> bool {
    block.var(graph.name(used.value)).is_some_and(Var::is_persistable)
}

/// All that depends on the seeds within a step, other than through state.
fn from_seeds(block: &Block, graph: &DefUse, seeds: &[OpId]) -> Reached {
    graph.walk_forward(
        seeds.iter().copied(),
        |read| reads_elements(block, read),
        |it| !is_stored(block, graph, it),
    )
}

/// The passes know an unknown gradient op or optimizer by the names of its slots.
fn name_gradient_slots(block: &mut Block, seeds: &[OpId]) {
    let graph = DefUse::of(block);
    let reached = from_seeds(block, &graph, seeds);
    let inner = block.ops.iter().enumerate().filter(|(index, _)| reached.has(OpId(*index)));
    let inner = inner.flat_map(|(_, op)| op.nested().skip(1)).flat_map(|op| op.outputs.names());
    let gradients = graph.values().filter(|&value| reached.has(value)).map(|value| graph.name(value));
    let gradients: HashSet<String> = gradients.chain(inner).map(str::to_owned).collect();
    let params: HashSet<String> =
        block.vars().filter(|it| it.kind == VarKind::Param).map(|it| it.name.clone()).collect();
    let (first, second, result) =
        (Side::Operands.slot("", 0), Side::Operands.slot("", 1), Side::Results.slot("", 0));
    let rename = |slots: &mut Slots, from: &str, to: &str| {
        slots.0.iter_mut().filter(|(slot, _)| slot == from).for_each(|(slot, _)| to.clone_into(slot));
    };
    let mut name_slots = |op: &mut Op| {
        let holds_gradient = |names: &[String]| names.iter().any(|name| gradients.contains(name));
        if ops::describe(op).is_some() {
            return;
        }
        if is_gradient_op(op) {
            let inputs = op.inputs.0.iter_mut().filter(|(_, names)| holds_gradient(names));
            inputs.chain(&mut op.outputs.0).for_each(|(slot, _)| slot.push_str(GRAD));
        } else if op.outputs.first(&result).is_some_and(|name| params.contains(name))
            && op.inputs.get(&first) == op.outputs.get(&result)
            && holds_gradient(op.inputs.get(&second))
        {
            rename(&mut op.inputs, &first, PARAM);
            rename(&mut op.inputs, &second, GRADIENT);
            rename(&mut op.outputs, &result, PARAM_OUT);
        }
    };
    block.ops.iter_mut().for_each(|op| op.visit_mut(&mut name_slots));
}

fn roles(block: &Block, seeds: &[OpId]) -> Vec<Role> {
    let (graph, ops) = (DefUse::of(block), &block.ops);
    let all = || (0..ops.len()).map(OpId);
    let (elements, in_step) = (|read| reads_elements(block, read), |write| !is_stored(block, &graph, write));
    let gradients = from_seeds(block, &graph, seeds);
    let passed_on = all().flat_map(|op| graph.reads(op)).filter(|read| read.slot.ends_with(GRAD));
    let before_gradient_op = graph.walk_back(passed_on.map(|read| read.value), in_step, elements);
    let losses = seeds.iter().flat_map(|&seed| graph.reads(seed)).map(|read| read.value);
    let before_loss =
        graph.walk_back(losses, |write| !ops[write.op.0].nested().any(Op::is_optimizer), |_| true);
    let data =
        graph.values().filter(|&it| block.var(graph.name(it)).is_some_and(|var| var.kind == VarKind::Data));
    let from_data = graph.walk_forward(data, elements, in_step);

    let mut roles = vec![Role::Forward; ops.len()];
    for id in all() {
        let op = &ops[id.0];
        // Gradients are summed and cast by plain ops, which may come after the last gradient op.
        let only_passes_on = || {
            let is_backward =
                |read: &Use| graph.writer(read.value).is_some_and(|it| roles[it.op.0] == Role::Backward);
            let is_float = |read: &Use| block.ty(graph.name(read.value)).is_none_or(|ty| ty.dtype.is_float());
            ops::linearity(op) != Linear::No
                && graph.reads(id).iter().filter(|read| elements(**read) && is_float(read)).all(is_backward)
                && graph.writes(id).into_iter().all(in_step)
        };
        roles[id.0] = match () {
            _ if op.nested().any(Op::is_optimizer) => Role::Optimize,
            _ if is_gradient_op(op) || seeds.contains(&id) => Role::Backward,
            _ if !gradients.has(id) || before_loss.has(id) => Role::Forward,
            _ if before_gradient_op.has(id) || only_passes_on() => Role::Backward,
            _ => Role::Optimize,
        };
    }
    // What follows from neither the data nor a gradient serves those who read it.
    for id in all().rev().filter(|&id| !gradients.has(id) && !before_loss.has(id) && !from_data.has(id)) {
        let writes = graph.writes(id);
        let readers = writes.iter().flat_map(|write| graph.readers(write.value));
        let served = Vec::from_iter(readers.map(|read| roles[read.op.0]));
        if roles[id.0] != Role::Forward || served.contains(&Role::Forward) {
            continue;
        }
        if served.contains(&Role::Backward) {
            roles[id.0] = Role::Backward;
        } else if !served.is_empty() || !writes.into_iter().all(in_step) {
            roles[id.0] = Role::Optimize;
        }
    }
    roles
}

/// Calls `P@GRAD` what the backward pass hands to the update of `P`, before any clipping or decay.
fn name_gradients(program: &mut Program) {
    let main = &program.main;
    let plain = || main.nested_ops().filter(|op| op.blocks.is_empty());
    let mut writers: HashMap<&str, &Op> = HashMap::default();
    plain().for_each(|op| op.outputs.names().for_each(|name| _ = writers.entry(name).or_insert(op)));
    let mut handed_over: HashMap<&str, &str> = HashMap::default();
    for op in plain() {
        let origin = |name| match writers.get(name) {
            Some(writer) if writer.role == Role::Backward => Some(name),
            _ => handed_over.get(name).copied(),
        };
        // An op on several tensors, such as the overflow check, gives them back in their order.
        let is_one_to_one =
            op.outputs.get("Out").len() > 1 && op.outputs.get("Out").len() == op.inputs.get("X").len();
        let found: Vec<_> = match is_one_to_one {
            true => op
                .outputs
                .get("Out")
                .iter()
                .zip(op.inputs.get("X"))
                .map(|(to, it)| (&**to, origin(&**it)))
                .collect(),
            false => op.outputs.names().map(|to| (to, op.inputs.names().find_map(origin))).collect(),
        };
        found.into_iter().filter_map(|(to, from)| Some((to, from?))).for_each(|(to, from)| {
            handed_over.entry(to).or_insert(from);
        });
    }
    let mut names: HashMap<String, String> = HashMap::default();
    let mut taken = HashSet::default();
    for (param, gradient) in plain().filter_map(|op| op.inputs.first(PARAM).zip(op.inputs.first(GRADIENT))) {
        let is_direct = writers.get(gradient).is_some_and(|writer| writer.role == Role::Backward);
        let origin = if is_direct { Some(gradient) } else { handed_over.get(gradient).copied() };
        let fits = |name: &&str| main.ty(name).zip(main.ty(param)).is_some_and(|(a, b)| a.shape_agrees(b));
        if let Some(origin) =
            origin.filter(fits).filter(|origin| !program.outputs.iter().any(|it| it == origin))
            && main.var(&grad_name(param)).is_none()
            && !names.contains_key(origin)
            && taken.insert(param)
        {
            names.insert(origin.to_owned(), grad_name(param));
        }
    }
    let renamed =
        main.vars().filter_map(|var| Some(Var { name: names.get(&var.name)?.clone(), ..var.clone() }));
    for var in Vec::from_iter(renamed) {
        program.main.declare(var);
    }
    super::rename(&mut program.main, &names);
}

/// `p` also declares what no gradient trains: a rate that a scheduler sets, and a norm's statistics.
fn demote_parameters(block: &mut Block) {
    let is_state = |(slot, _): &(&str, &str)| matches!(*slot, "LearningRate" | "MeanOut" | "VarianceOut");
    let entries = block.nested_ops().flat_map(|op| op.inputs.entries().chain(op.outputs.entries()));
    let mut names = Vec::from_iter(entries.filter(is_state).map(|(_, name)| name.to_owned()));
    // A parameter with a rate of its own reads a multiple of the shared one.
    let rates: HashSet<&str> = names.iter().map(String::as_str).collect();
    let scales =
        block.nested_ops().filter(|op| op.kind == "scale" && op.outputs.names().all(|it| rates.contains(it)));
    let shared = Vec::from_iter(scales.filter_map(|op| op.inputs.first("X")).map(str::to_owned));
    names.extend(shared);
    for name in names {
        block
            .var_mut(&name)
            .filter(|var| var.kind == VarKind::Param)
            .into_iter()
            .for_each(|it| it.kind = VarKind::State);
    }
}
