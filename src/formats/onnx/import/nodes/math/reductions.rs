//! Nodes that fold an axis, or run along one.

use crate::formats::import::Outcome;
use crate::formats::import::graph::Graph;
use crate::formats::import::size::{Size, replaced};
use crate::formats::import::value::Value;
use crate::formats::onnx::import::nodes::{Node, axes_of};
use crate::ir::{DType, Op};

pub(super) const REDUCING: &str = "axes keepdims noop_with_empty_axes";

fn reduced_axes(node: &Node) -> Outcome<Vec<usize>> {
    let x = node.input(0)?;
    match node.ints_or_input("axes", 1)?.unwrap_or_default() {
        axes if axes.is_empty() && !node.flag("noop_with_empty_axes") => Ok((0..x.rank()).collect()),
        axes => axes_of(x, &axes),
    }
}

fn keeps_axes(node: &Node) -> bool {
    node.int("keepdims", 1) != 0
}

/// Folds `x`, which has the shape of the node's input.
pub(super) fn reduce(graph: &mut Graph, node: &Node, op: Op, x: &Value) -> Outcome<Value> {
    let axes = Vec::from_iter(reduced_axes(node)?.into_iter().map(|axis| axis as i64));
    let [listed, keep] = if op.kind == "logsumexp" { ["axis", "keepdim"] } else { ["dim", "keep_dim"] };
    if axes.is_empty() {
        return if op.kind == "frobenius_norm" { graph.unary("abs", x) } else { Ok(x.clone()) };
    }
    if let Some(result) = folded(graph, node, &op.kind, x)? {
        return Ok(result);
    }
    let result = graph.emit(op.attr(listed, axes).attr(keep, keeps_axes(node)), &[("X", x)])?;
    graph.cast(&result, x.dtype)
}

/// A fold that needs floats. Integers pass through fp64, and the result truncates.
pub(super) fn in_floats(
    graph: &mut Graph,
    node: &Node,
    fold: impl Fn(&mut Graph, &Value) -> Outcome<Value>,
) -> Outcome<Value> {
    let x = node.input(0)?;
    let floats = graph.cast(x, if x.dtype.is_float() { x.dtype } else { DType::Fp64 })?;
    let result = fold(graph, &floats)?;
    graph.cast(&result, x.dtype)
}

pub(super) fn floating(graph: &mut Graph, node: &Node, kind: &str) -> Outcome<Value> {
    in_floats(graph, node, |graph, x| reduce(graph, node, Op::new(kind), x))
}

/// Ties share the gradient, as in PyTorch.
pub(super) fn extreme(graph: &mut Graph, node: &Node, [of_numbers, of_truths]: [&str; 2]) -> Outcome<Value> {
    let x = node.input(0)?;
    let op = if x.dtype == DType::Bool {
        Op::new(of_truths)
    } else {
        Op::new(of_numbers).attr("split_ties", true)
    };
    reduce(graph, node, op, x)
}

pub(super) fn sum_of(graph: &mut Graph, node: &Node, function: &str) -> Outcome<Value> {
    let terms = graph.unary(function, node.input(0)?)?;
    reduce(graph, node, Op::new("reduce_sum"), &terms)
}

/// A few known numbers, such as the sizes in a shape, are joined one by one, so that the result is known too.
fn folded(graph: &mut Graph, node: &Node, kind: &str, x: &Value) -> Outcome<Option<Value>> {
    const LONGEST: i64 = 64;
    let (join, identity) = match kind {
        "reduce_prod" => ("elementwise_mul", Some(1.0)),
        "reduce_sum" => ("elementwise_add", Some(0.0)),
        "reduce_max" => ("elementwise_max", None),
        "reduce_min" => ("elementwise_min", None),
        _ => return Ok(None),
    };
    let (mut x, axes) = (x.clone(), reduced_axes(node)?);
    let is_short = |&axis: &usize| (i64::from(identity.is_none())..=LONGEST).contains(&x.shape[axis].base);
    // Each step rounds, which only a product of wide floats can bear.
    let is_exact = !x.dtype.is_float() || kind == "reduce_prod" && !x.dtype.is_half();
    if !x.is_known() || !is_exact || !axes.iter().all(is_short) {
        return Ok(None);
    }
    for &axis in &axes {
        let mut total = match identity {
            Some(identity) => {
                let identity = graph.number(x.dtype, identity)?;
                graph.expand(&identity, &replaced(&x.shape, axis, &[Size::ONE]))?
            }
            None => graph.slice(&x, axis, Size::ZERO, Size::ONE)?,
        };
        for place in 0..x.shape[axis].base {
            let cell = graph.slice(&x, axis, place.into(), Size::ONE)?;
            total = graph.binary(join, &total, &cell)?;
        }
        x = total;
    }
    let kept = (0..x.rank()).filter(|axis| keeps_axes(node) || !axes.contains(axis));
    graph.reshape(&x, &Vec::from_iter(kept.map(|axis| x.shape[axis]))).map(Some)
}

/// The op takes the axis of the node's second input in the attribute `axis`.
pub(super) fn running(graph: &mut Graph, node: &Node, kind: &str, axis: &str) -> Outcome<Value> {
    let x = node.input(0)?;
    let op = Op::new(kind).attr(axis, x.axis(node.input(1)?.only(Value::ints)?)? as i64);
    graph
        .emit(op.attr("exclusive", node.flag("exclusive")).attr("reverse", node.flag("reverse")), &[("X", x)])
}
