//! Random numbers. They come from the run's streams, whatever a node's `seed` says.

use super::math::named_dtype;
use super::{Node, Rule, many, one};
use crate::formats::import::Outcome;
use crate::formats::import::graph::Graph;
use crate::formats::import::size::Size;
use crate::formats::import::value::Value;
use crate::ir::{DType, Op};

pub(super) const RULES: &[Rule] = &[
    one("RandomUniform", "dtype high low seed shape", |graph, node| draw(graph, node, uniform(node))),
    one("RandomUniformLike", "dtype high low seed", |graph, node| draw(graph, node, uniform(node))),
    one("RandomNormal", "dtype mean scale seed shape", |graph, node| draw(graph, node, normal(node))),
    one("RandomNormalLike", "dtype mean scale seed", |graph, node| draw(graph, node, normal(node))),
    one("Bernoulli", "dtype seed", |graph, node| {
        let ones = graph.unary("bernoulli", node.input(0)?)?;
        graph.cast(&ones, named_dtype(node, "dtype", ones.dtype)?)
    }),
    many("Dropout", "ratio seed", dropout),
];

fn uniform(node: &Node) -> Op {
    Op::new("uniform_random").attr("min", node.float("low", 0.0)).attr("max", node.float("high", 1.0))
}

fn normal(node: &Node) -> Op {
    Op::new("gaussian_random").attr("mean", node.float("mean", 0.0)).attr("std", node.float("scale", 1.0))
}

/// In the shape of the node's input, or else in that of its attribute.
fn draw(graph: &mut Graph, node: &Node, mut op: Op) -> Outcome<Value> {
    let (shape, dtype) = match node.optional(0) {
        Some(model) => (model.shape.clone(), model.dtype),
        None => {
            (node.ints("shape").ok_or("it has no shape")?.into_iter().map(Size::from).collect(), DType::Fp32)
        }
    };
    op = op.attr("dtype", named_dtype(node, "dtype", dtype)?);
    op = op.attr("shape", Vec::from_iter(shape.iter().map(|size| size.declared())));
    let Some(axis) = shape.iter().position(|size| size.is_open()) else { return graph.emit(op, &[]) };
    op.kind.push_str("_batch_size_like");
    graph.emit(
        op.attr("input_dim_idx", axis as i64).attr("output_dim_idx", axis as i64),
        &[("Input", node.input(0)?)],
    )
}

fn dropout(graph: &mut Graph, node: &Node) -> Outcome<Vec<Value>> {
    let (x, has_mask) = (node.input(0)?, node.proto.output.get(1).is_some_and(|name| !name.is_empty()));
    if node.optional(2).map_or(Ok(0), |training| training.only(Value::ints))? == 0 {
        let mask = has_mask.then(|| graph.filled_like(x, DType::Bool, 1.0)).transpose()?;
        return Ok([x.clone()].into_iter().chain(mask).collect());
    }
    let ratio = node.optional(1).map_or(Ok(0.5), |ratio| ratio.only(Value::reals))?;
    let op = Op::new("dropout").attr("dropout_prob", ratio as f32);
    let op = op.attr("dropout_implementation", "upscale_in_train");
    if !has_mask {
        return Ok(vec![graph.emit(op, &[("X", x)])?]);
    }
    let mut results = graph.emit_pair(op, x, "Mask", DType::Uint8)?;
    results[1] = graph.cast(&results[1], DType::Bool)?;
    Ok(results)
}
