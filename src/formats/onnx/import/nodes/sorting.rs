//! Nodes that find the largest or smallest elements of an axis.

use super::shapes::flatten;
use super::{Node, Rule, many, one};
use crate::formats::import::Outcome;
use crate::formats::import::graph::Graph;
use crate::formats::import::size::Size;
use crate::formats::import::value::Value;
use crate::ir::{DType, Op};

pub(super) const RULES: &[Rule] = &[
    one("ArgMax", "axis keepdims select_last_index", |graph, node| extreme_place(graph, node, "arg_max")),
    one("ArgMin", "axis keepdims select_last_index", |graph, node| extreme_place(graph, node, "arg_min")),
    one("Hardmax", "axis", hardmax),
    many("TopK", "axis largest sorted", |graph, node| {
        let x = node.input(0)?;
        let op = Op::new("top_k_v2").attr("k", node.input(1)?.only(Value::ints)?);
        let op = op.attr("axis", x.axis(node.int("axis", -1))? as i64);
        graph.emit_pair(op.attr("largest", node.int("largest", 1) != 0), x, "Indices", DType::Int64)
    }),
];

fn extreme_place(graph: &mut Graph, node: &Node, kind: &str) -> Outcome<Value> {
    let x = node.input(0)?;
    let axis = x.axis(node.int("axis", 0))?;
    let op = Op::new(kind).attr("axis", axis as i64).attr("keepdims", node.int("keepdims", 1) != 0);
    if !node.flag("select_last_index") {
        return graph.emit(op, &[("X", x)]);
    }
    let reversed = graph.emit(Op::new("flip").attr("axis", vec![axis as i64]), &[("X", x)])?;
    let from_end = graph.emit(op, &[("X", &reversed)])?;
    let last = graph.size(Size { base: x.shape[axis].base - 1, ..x.shape[axis] })?;
    graph.binary("elementwise_sub", &last, &from_end)
}

/// Before opset 13, it takes all axes from `axis` together.
fn hardmax(graph: &mut Graph, node: &Node) -> Outcome<Value> {
    let x = node.input(0)?;
    let (rows, axis) = match node.model.opset {
        ..13 => (flatten(graph, x, node.int("axis", 1))?, 1),
        _ => (x.clone(), x.axis(node.int("axis", -1))?),
    };
    let op = Op::new("arg_max").attr("axis", axis as i64).attr("keepdims", true);
    let (winner, places) = (graph.emit(op, &[("X", &rows)])?, graph.places(&rows.shape, axis)?);
    let wins = graph.binary("equal", &places, &winner)?;
    let wins = graph.cast(&wins, x.dtype)?;
    graph.reshape(&wins, &x.shape)
}
