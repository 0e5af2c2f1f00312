//! How each ATen operator is translated.
//!
//! PyTorch decomposes every operator that is not listed here. One is listed although it could be decomposed if that
//! would change its gradient at an edge, or hide a layer from the rewrite or from fusion.

mod activations;
mod arithmetic;
mod creation;
mod indexing;
mod layers;
mod losses;
mod norms;
mod reductions;
mod shapes;
mod windows;

use std::sync::LazyLock;

use super::call::Call;
use crate::collections::HashMap;
use crate::formats::import::Outcome;
use crate::formats::import::graph::Graph;
use crate::formats::import::value::Value;
use crate::ir::Op;

const FAMILIES: &[&[Rule]] = &[
    arithmetic::RULES,
    activations::RULES,
    reductions::RULES,
    creation::RULES,
    shapes::RULES,
    indexing::RULES,
    layers::RULES,
    norms::RULES,
    windows::RULES,
    losses::RULES,
];

type One = fn(&mut Graph, &Call) -> Outcome<Value>;
type Many = fn(&mut Graph, &Call) -> Outcome<Vec<Value>>;

#[derive(Clone, Copy)]
enum Translate {
    /// Gives the first result.
    One(One),
    /// Gives the first few. One that has no name is left out.
    Many(Many),
}

/// Operators with spaces between, each with its overload unless that is `default`.
struct Rule(&'static str, Translate);

const fn one(operators: &'static str, rule: One) -> Rule {
    Rule(operators, Translate::One(rule))
}

const fn many(operators: &'static str, rule: Many) -> Rule {
    Rule(operators, Translate::Many(rule))
}

static TABLE: LazyLock<HashMap<String, Translate>> = LazyLock::new(|| {
    let target = |name: &str| format!("aten.{name}{}", if name.contains('.') { "" } else { ".default" });
    let rules = FAMILIES.iter().copied().flatten();
    rules
        .flat_map(|Rule(names, rule)| names.split_whitespace().map(move |name| (target(name), *rule)))
        .collect()
});

/// Such as `aten.add.Tensor`.
pub(crate) fn operators() -> impl Iterator<Item = &'static str> {
    TABLE.keys().map(String::as_str)
}

pub(super) fn has(target: &str) -> bool {
    TABLE.contains_key(target)
}

pub(super) fn translate(graph: &mut Graph, call: &Call) -> Outcome<Vec<Value>> {
    match TABLE.get(call.target()).ok_or_else(|| advice(call.target()))? {
        Translate::One(rule) => rule(graph, call).map(|value| vec![value]),
        Translate::Many(rule) => rule(graph, call),
    }
}

/// Why an operator has no translation, and what to do.
pub(super) fn advice(target: &str) -> &'static str {
    match target.split('.').nth(1).unwrap_or_default() {
        "_local_scalar_dense" | "item" => {
            "a tensor's value becomes a Python number, which a graph cannot hold; keep it a tensor"
        }
        "nonzero" | "masked_select" | "_unique2" | "unique_dim" | "unique_consecutive" | "bincount"
        | "repeat_interleave" => DATA_DEPENDENT,
        _ => "halfpass has no translation of it; write it with other operators, or move it out of the step",
    }
}

const DATA_DEPENDENT: &str = "the size of its result depends on the data; multiply by a mask, or use `torch.where` or an `ignore_index`";

/// An op whose only input is `X`.
fn apply(graph: &mut Graph, op: Op, x: &Value) -> Outcome<Value> {
    graph.emit(op, &[("X", x)])
}

fn detach(graph: &mut Graph, x: &Value) -> Outcome<Value> {
    apply(graph, Op::new("share_data"), x)
}

fn longs(axes: &[usize]) -> Vec<i64> {
    axes.iter().map(|&axis| axis as i64).collect()
}
