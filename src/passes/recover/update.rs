//! The variables of the update: the rate, the norm that clips, the accumulators, and the weights of ranks.

use super::{Ops, stem};
use crate::collections::{HashMap, HashSet};
use crate::ir::{Accumulation, DType, GRAD, Op, Ranks, Role};
use crate::ops::{Form, form};
use crate::passes::parallel::{RANK_COUNT, RANK_SHARE, is_all_reduce};

/// What the first optimizer reads, or the persistable of which that is a multiple or a wider copy.
pub(super) fn learning_rate(ops: &Ops) -> Option<String> {
    let read = ops.iter().find_map(|op| op.inputs.first("LearningRate"))?;
    let unscaled = ops.source(read, "scale").unwrap_or(read);
    let shared =
        [read, unscaled].into_iter().chain(ops.source(unscaled, "cast")).find(|it| ops.is_persistable(it));
    Some(shared.unwrap_or(read).to_owned())
}

/// The root of the summed squares of the gradients. That of a weight, or of one layer among many, is not it.
pub(super) fn grad_norm(ops: &Ops) -> Option<String> {
    ops.of_kind("squared_l2_norm").next()?;
    let stated = ops.iter().filter_map(|op| op.inputs.first("Grad"));
    let mut gradients: HashSet<&str> = stated.collect();
    // For each sum of squares, how many gradients went into it.
    let mut squares: HashMap<&str, usize> = HashMap::default();
    let mut norms = Vec::new();
    for op in ops.iter().filter(|op| op.blocks.is_empty() && !op.is_optimizer()) {
        let reads_gradient = op.inputs.names().any(|name| gradients.contains(name));
        let terms: Option<usize> = op.inputs.names().map(|name| squares.get(name)).sum();
        let terms = match terms.filter(|&terms| terms > 0) {
            None if op.kind == "squared_l2_norm" && reads_gradient => Some(1),
            Some(terms) if op.kind == "sqrt" && op.role == Role::Optimize => {
                norms.extend(op.outputs.first("Out").map(|name| (name, terms)));
                None
            }
            terms => terms.filter(|_| only_adds(op)),
        };
        for name in op.outputs.names() {
            match terms {
                Some(terms) => squares.insert(name, terms),
                None => squares.remove(name),
            };
        }
        if reads_gradient || op.role == Role::Backward || op.inputs.entries().any(|it| it.0.ends_with(GRAD)) {
            gradients.extend(op.outputs.names());
        }
    }
    let (name, terms) = norms.iter().rev().max_by_key(|(_, terms)| terms)?;
    let is_global = *terms > 1 || norms.len() == 1 || ops.iter().filter(|op| op.is_optimizer()).count() == 1;
    is_global.then(|| (*name).to_owned())
}

fn only_adds(op: &Op) -> bool {
    let form = form(&op.kind);
    form.moves() || matches!(form, Form::Add | Form::Sum)
}

/// Floating state that grows by an addition in place, and that a conditional block clears.
pub(super) fn accumulation(ops: &Ops) -> Option<Accumulation> {
    let main = &ops.program.main;
    let in_place = |op: &&Op| op.inputs.names().any(|name| Some(name) == op.outputs.first("Out"));
    let is_state = |name: &&str| {
        main.var(name).is_some_and(|var| var.is_persistable() && var.dtype().is_some_and(DType::is_float))
    };
    let grown = ops.of_kind("elementwise_add").filter(in_place).filter_map(|op| op.outputs.first("Out"));
    let growing: HashSet<&str> = grown.filter(is_state).collect();
    ops.of_kind("conditional_block").find_map(|op| {
        let fills = op.blocks.first()?.ops.iter().filter(|inner| inner.kind == "fill_constant");
        let cleared = fills.filter_map(|inner| inner.outputs.first("Out"));
        let sums: Vec<String> = cleared.filter(|name| growing.contains(name)).map(str::to_owned).collect();
        let due = op.inputs.first("Cond").filter(|_| !sums.is_empty())?.to_owned();
        Some(Accumulation { sums, due, per_rank: op.nested().any(is_all_reduce) })
    })
}

/// Present if an all-reduce follows the op `seed` or, in a program without roles, reads a gradient.
pub(super) fn ranks(ops: &Ops, seed: Option<usize>) -> Option<Ranks> {
    ops.iter().find(|op| is_all_reduce(op))?;
    let stated: HashSet<&str> = ops.iter().filter_map(|op| op.inputs.first("Grad")).collect();
    let on_gradient = |op: &Op| {
        let mut names = op.inputs.names().chain(op.outputs.names());
        op.role != Role::Forward || names.any(|name| name.contains(GRAD) || stated.contains(name))
    };
    let main = &ops.program.main;
    let reduces = main.ops.iter().enumerate().any(|(index, op)| {
        op.nested().any(|op| is_all_reduce(op) && (seed.is_some_and(|seed| index > seed) || on_gradient(op)))
    });
    let written = |wanted: &str| {
        let backward = main.ops.iter().filter(|op| op.role == Role::Backward);
        backward
            .filter_map(|op| op.outputs.first("Out"))
            .rfind(|name| stem(name) == wanted)
            .map(str::to_owned)
    };
    reduces.then(|| Ranks { share: written(RANK_SHARE), count: written(RANK_COUNT) })
}
