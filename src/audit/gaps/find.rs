//! Finds the ops that an audit needs and cannot run, and which tensors could stand in for each.

use std::ops::Range;

use crate::collections::{HashMap, HashSet};
use crate::ir::{Op, Program, Role, VarKind, grad_name};
use crate::plan::{Blocked, Needed, blocked};

/// An op that cannot run, or the loop that holds one.
pub(super) struct Gap {
    /// Its place among all ops of main, with those of its bodies.
    pub ops: Range<usize>,
    /// Such as ``node `a` (NonZero)``.
    pub name: String,
    /// Empty for an ONNX node that only lacks the sizes which an earlier one hides.
    pub reason: String,
    /// What it writes for ops that can run, and for the program's results.
    pub outputs: Vec<String>,
    /// The name in the data of each output. It is the output's own, unless that also names the program's input
    /// or what a later op writes; then it has the op's place after an `@`.
    pub tensors: Vec<String>,
    /// Some output is no plain tensor.
    pub is_closed: bool,
    /// It depends on the data, so it differs from batch to batch.
    pub varies: bool,
}

/// A program with its gaps.
pub(super) struct Survey {
    pub program: Program,
    /// For each op of main, whether it belongs to the update, which makes no gap.
    pub in_update: Vec<bool>,
    pub needed: Needed,
    /// In the order of the program.
    pub gaps: Vec<Gap>,
}

impl Survey {
    /// `supplied` are the outputs for which tensors have been taken already. Temporaries must be declared.
    pub fn of(mut program: Program, supplied: &[&str]) -> Self {
        let in_update = crate::passes::in_update(&mut program);
        if program.loss.is_none() && !program.trains() {
            program.outputs = crate::train::results(&program);
        }
        let main = &program.main;
        let gradients = Vec::from_iter(program.params().map(|var| grad_name(&var.name)));
        let results = program.outputs.iter().chain(&program.loss).chain(&gradients).map(String::as_str);
        let results: HashSet<&str> = results.chain(supplied.iter().copied()).collect();
        let update = main.ops.iter().zip(&in_update).filter(|(_, is_update)| **is_update);
        let updated = update.flat_map(|(op, _)| op.nested()).filter(|op| op.role == Role::Optimize);
        let handed_over = updated.flat_map(|op| op.inputs.names());
        let needed = Needed::of(main, results.iter().copied().chain(handed_over));

        let mut found = blocked(main, &[]);
        // What stands in for an op is data, and so gives no later op its sizes.
        found = blocked(
            main,
            &Vec::from_iter(found.iter().filter(|it| !it.reason.is_empty()).flat_map(|it| written(it.site))),
        );
        found.retain(|it| !in_update[it.top] && needed.has(it.op));
        found.dedup_by(|next, first| std::ptr::eq(next.site, first.site));
        let gaps = gaps(&program, &found, &needed, &results, supplied);
        Self { program, in_update, needed, gaps }
    }
}

pub(super) fn written(op: &Op) -> impl Iterator<Item = &str> {
    op.nested().flat_map(|op| op.outputs.names())
}

pub(super) fn read(op: &Op) -> impl Iterator<Item = &str> {
    op.nested().flat_map(|op| op.inputs.names())
}

/// Whether the op belongs to a body of an ONNX node that has no translation, and so is part of that node's gap.
pub(super) fn is_unguarded(program: &Program, op: &Op) -> bool {
    program.graph_limits.as_ref().zip(op.node.as_ref()).is_some_and(|(it, node)| it.unguarded.contains(node))
}

pub(super) fn name_of(op: &Op) -> String {
    match &op.node {
        Some(node) => format!("node `{node}` ({})", op.node_type.as_ref().unwrap_or(&op.kind)),
        None => format!("`{} -> {}`", op.kind, op.outputs.names().next().unwrap_or_default()),
    }
}

/// A reason without its advice, which is for someone who wants to run the program.
pub(super) fn without_advice(reason: &str) -> &str {
    reason.split("; ").next().unwrap_or_default()
}

fn gaps(
    program: &Program,
    found: &[Blocked],
    needed: &Needed,
    results: &HashSet<&str>,
    supplied: &[&str],
) -> Vec<Gap> {
    let all = Vec::from_iter(program.main.nested_ops());
    let places: HashMap<*const Op, usize> = all.iter().map(|&op| std::ptr::from_ref(op)).zip(0..).collect();
    let span =
        |op: &Op| places[&std::ptr::from_ref(op)]..places[&std::ptr::from_ref(op)] + op.nested().count();
    // An op that needs a stand-in itself has no use for one.
    let mut is_reader = Vec::from_iter(all.iter().map(|op| needed.has(op) && !is_unguarded(program, op)));
    for it in
        found.iter().filter(|it| !it.reason.is_empty() || written(it.site).any(|it| supplied.contains(&it)))
    {
        is_reader[span(it.site)].fill(false);
    }
    let (mut last_read, mut last_write) = (HashMap::default(), HashMap::default());
    let mut from_data: HashSet<&str> = program.data().map(|var| var.name.as_str()).collect();
    for (place, op) in all.iter().enumerate() {
        last_read.extend(op.inputs.names().filter(|_| is_reader[place]).map(|name| (name, place)));
        last_write.extend(op.outputs.names().map(|name| (name, place)));
        if read(op).any(|name| from_data.contains(name)) {
            from_data.extend(written(op));
        }
    }
    let declared: HashMap<&str, _> = program
        .main
        .nested_blocks()
        .flat_map(|block| block.vars())
        .map(|var| (var.name.as_str(), var))
        .collect();

    let (mut gaps, mut in_body) = (Vec::new(), None);
    for Blocked { op, site, reason, .. } in found {
        let own = without_advice(reason);
        let inner = format!("it holds {}: {own}", name_of(op));
        if is_unguarded(program, op) {
            in_body = in_body.or((!own.is_empty()).then_some(inner));
            continue;
        }
        let own = if std::ptr::eq(*op, *site) { own.to_owned() } else { inner };
        let (ops, mut seen) = (span(site), HashSet::default());
        let is_wanted =
            |name: &&str| results.contains(name) || last_read.get(name).is_some_and(|&at| at >= ops.end);
        let outputs = Vec::from_iter(written(site).filter(is_wanted).filter(|name| seen.insert(*name)));
        let is_tensor =
            |name: &&str| site.node.is_some() || declared.get(name).is_some_and(|var| var.ty.is_some());
        let tensor = |name: &&str| {
            let is_input = declared.get(name).is_some_and(|var| var.kind == VarKind::Data);
            if is_input || last_write[name] >= ops.end {
                format!("{name}@{}", ops.start)
            } else {
                (*name).to_owned()
            }
        };
        gaps.push(Gap {
            name: name_of(site),
            reason: in_body.take().filter(|_| own.is_empty()).unwrap_or(own),
            is_closed: !outputs.iter().all(is_tensor),
            tensors: outputs.iter().map(tensor).collect(),
            varies: read(site).any(|name| from_data.contains(name)),
            outputs: outputs.into_iter().map(str::to_owned).collect(),
            ops,
        });
    }
    gaps
}
