//! Tells a loss that is a mean from one that is a sum, by following the samples to it.

use crate::collections::HashMap;
use crate::ir::graph::{DefUse, OpId, Use, ValueId};
use crate::ir::{Block, Op, Program, Reduction, VarKind};
use crate::ops::{self, Form, Holds, Linear};

/// How a value depends on the batch.
#[derive(Clone, PartialEq)]
enum Part {
    /// Not at all: a constant, a weight, or a penalty on weights.
    Fixed,
    /// It still has an entry for each sample.
    Samples,
    Sum,
    /// A sum over something that grows with the batch.
    Quotient,
    /// A mean, or what is best combined as one, such as a maximum or the root of a sum.
    Mean,
    /// These sums, added to something that is none.
    Mixed(Vec<ValueId>),
}

/// Temporaries must be declared.
pub(super) fn of_loss(program: &Program) -> Reduction {
    let Some(loss) = &program.loss else { return Reduction::Mean };
    let (block, graph) = (&program.main, DefUse::of(&program.main));
    let Some(loss) = graph.last_value(loss) else { return Reduction::Mean };
    let is_data = |value| block.var(graph.name(value)).is_some_and(|var| var.kind == VarKind::Data);
    let mut parts: Vec<Part> =
        graph.values().map(|value| if is_data(value) { Part::Samples } else { Part::Fixed }).collect();
    let behind = graph.ops_behind([loss]);
    for (index, op) in block.ops.iter().enumerate().filter(|(index, _)| behind[*index]) {
        let reads = graph.reads(OpId(index));
        let samples = reads.iter().find(|read| parts[read.value.0] == Part::Samples);
        for write in graph.writes(OpId(index)) {
            parts[write.value.0] = match samples {
                Some(read) => from_samples(block, op, graph.name(read.value), graph.name(write.value)),
                None => from_totals(op, &reads, &parts),
            };
        }
    }
    match &parts[loss.0] {
        Part::Sum => Reduction::Sum,
        Part::Quotient => Reduction::MeanOfCounted,
        Part::Mixed(sums) => {
            // Evaluation finds the rest of the loss by zeroing these variables, so they must serve nothing else.
            let mut versions: HashMap<&str, usize> = HashMap::default();
            graph.values().for_each(|value| *versions.entry(graph.name(value)).or_default() += 1);
            let is_term = |sum: &ValueId| {
                let readers = graph.readers(*sum).into_iter().filter(|read| behind[read.op.0]);
                let mut results = readers.flat_map(|read| graph.writes(read.op));
                versions[graph.name(*sum)] == 1
                    && results.all(|write| matches!(parts[write.value.0], Part::Sum | Part::Mixed(_)))
            };
            match sums.iter().all(is_term) {
                true => Reduction::Mixed(sums.iter().map(|&sum| graph.name(sum).to_owned()).collect()),
                false => Reduction::Sum,
            }
        }
        Part::Fixed | Part::Samples | Part::Mean => Reduction::Mean,
    }
}

/// What an op makes of an `input` that has an entry for each sample.
fn from_samples(block: &Block, op: &Op, input: &str, output: &str) -> Part {
    let (Some(input), Some(output)) = (block.ty(input), block.ty(output)) else { return Part::Samples };
    // Where the batch has a fixed size, no axis shows where it is.
    let is_open = input.dims().is_none();
    let ends_batch = output.dims().is_some() && (is_open || output.elements_given(0) == 1);
    match ops::form(&op.kind) {
        // A matmul that contracts the samples sums over them.
        Form::Matmul if ends_batch && is_open => Part::Sum,
        Form::Sum if ends_batch => Part::Sum,
        _ if ends_batch && op.kind == "squared_l2_norm" => Part::Sum,
        form if ends_batch && (is_open || form.reduces()) => Part::Mean,
        _ => Part::Samples,
    }
}

/// What an op makes of values in which the samples are already combined.
fn from_totals(op: &Op, reads: &[Use], parts: &[Part]) -> Part {
    let part = |read: &Use| &parts[read.value.0];
    let varying: Vec<&Use> = reads.iter().filter(|read| *part(read) != Part::Fixed).collect();
    match (ops::linearity(op), &varying[..]) {
        (_, []) => Part::Fixed,
        (Linear::InData, _) => {
            let is_data =
                |read: &&Use| ops::describe(op).is_some_and(|call| call.holds(read.slot) == Holds::Data);
            added(&varying, reads.iter().filter(is_data).count() > varying.len(), parts)
        }
        (Linear::InEach(slots), [only]) if slots.contains(&only.slot) => part(only).clone(),
        // Only a division is linear in one operand and not in the other.
        (Linear::InEach([dividend]), [first, second]) => {
            let total = if first.slot == *dividend { first } else { second };
            if *part(total) == Part::Sum { Part::Quotient } else { Part::Mean }
        }
        // With a bias, it adds a constant.
        (_, [_]) if op.kind == "scale" => added(&varying, true, parts),
        _ => Part::Mean,
    }
}

fn added(terms: &[&Use], has_fixed_term: bool, parts: &[Part]) -> Part {
    let all = |wanted: Part| terms.iter().all(|term| parts[term.value.0] == wanted);
    let mut sums = Vec::new();
    for term in terms {
        match &parts[term.value.0] {
            Part::Sum => sums.push(term.value),
            Part::Mixed(inner) => sums.extend(inner),
            _ => {}
        }
    }
    sums.sort_unstable();
    sums.dedup();
    match () {
        _ if all(Part::Sum) && !has_fixed_term => Part::Sum,
        _ if all(Part::Quotient) => Part::Quotient,
        _ if sums.is_empty() => Part::Mean,
        _ => Part::Mixed(sums),
    }
}
