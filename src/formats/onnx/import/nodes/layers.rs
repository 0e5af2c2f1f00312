//! Matrix products, normalisation, softmax and dropout.

use super::shapes::flatten;
use super::{Node, Rule, many, one};
use crate::formats::import::Outcome;
use crate::formats::import::graph::Graph;
use crate::formats::import::size::Size;
use crate::formats::import::value::{Contents, Value};
use crate::ir::{Op, VarKind};

pub(super) const RULES: &[Rule] = &[
    one("MatMul", "", |graph, node| graph.matmul(node.input(0)?, node.input(1)?, false)),
    one("Gemm", "alpha beta transA transB", gemm),
    one("Softmax", "axis", |graph, node| softmax(graph, node, "softmax")),
    one("LogSoftmax", "axis", |graph, node| softmax(graph, node, "log_softmax")),
    one("Dropout", "ratio seed", dropout),
    many("BatchNormalization", "epsilon momentum training_mode", batch_norm),
    one("LayerNormalization", "axis epsilon stash_type", layer_norm),
    one("RMSNormalization", "axis epsilon stash_type", rms_norm),
    one("InstanceNormalization", "epsilon", |graph, node| {
        let normal = standardise(graph, node, node.input(0)?, 2)?;
        scale_channels(graph, node, &normal)
    }),
    one("GroupNormalization", "epsilon num_groups stash_type", group_norm),
    one("LRN", "alpha beta bias size", local_response_norm),
];

fn gemm(graph: &mut Graph, node: &Node) -> Outcome<Value> {
    let op = Op::new("matmul_v2").attr("trans_x", node.flag("transA")).attr("trans_y", node.flag("transB"));
    let product = graph.emit(op, &[("X", node.input(0)?), ("Y", node.input(1)?)])?;
    let product = graph.affine(&product, node.float("alpha", 1.0), 0.0)?;
    let beta = node.float("beta", 1.0);
    let Some(bias) = node.optional(2).filter(|_| beta != 0.0) else { return Ok(product) };
    let bias = graph.affine(bias, beta, 0.0)?;
    graph.add(&product, &bias)
}

fn softmax(graph: &mut Graph, node: &Node, kind: &str) -> Outcome<Value> {
    let x = node.input(0)?;
    let flattens = node.model.opset < 13;
    let axis = x.axis(node.int("axis", if flattens { 1 } else { -1 }))?;
    if !flattens || axis + 1 == x.rank() {
        return graph.emit(Op::new(kind).attr("axis", axis as i64), &[("X", x)]);
    }
    let rows = flatten(graph, x, axis as i64)?;
    let result = graph.unary(kind, &rows)?;
    graph.reshape(&result, &x.shape)
}

fn dropout(graph: &mut Graph, node: &Node) -> Outcome<Value> {
    let x = node.input(0)?;
    if node.optional(2).map_or(Ok(0), |training| training.only(Value::ints))? == 0 {
        return Ok(x.clone());
    }
    let ratio = node.optional(1).map_or(Ok(0.5), |ratio| ratio.only(Value::reals))?;
    let op = Op::new("dropout").attr("dropout_prob", ratio as f32);
    graph.emit(op.attr("dropout_implementation", "upscale_in_train"), &[("X", x)])
}

fn batch_norm(graph: &mut Graph, node: &Node) -> Outcome<Vec<Value>> {
    let x = node.input(0)?;
    let trains = if node.model.opset < 14 { node.proto.output.len() > 1 } else { node.flag("training_mode") };
    let wide = x.dtype.widened();
    let (scale, bias) = (graph.cast(node.input(1)?, wide)?, graph.cast(node.input(2)?, wide)?);
    let (mean, variance) = (statistic(graph, node, 3, trains)?, statistic(graph, node, 4, trains)?);
    let mut op = Op::new("batch_norm").attr("epsilon", node.float("epsilon", 1e-5));
    op = match trains {
        true => op.attr("momentum", node.float("momentum", 0.9)),
        false => op.attr("use_global_stats", true),
    };
    if trains {
        op = op.output("MeanOut", &mean.name).output("VarianceOut", &variance.name);
    }
    let inputs = [("X", x), ("Scale", &scale), ("Bias", &bias), ("Mean", &mean), ("Variance", &variance)];
    let mut outputs = vec![graph.emit(op, &inputs)?];
    if trains && mean.dtype == node.input(3)?.dtype {
        outputs.extend([mean, variance].map(|value| Value { contents: Contents::Computed, ..value }));
    }
    Ok(outputs)
}

/// A running mean or variance. Exporters merge equal initializers, so one that is shared gets a copy.
fn statistic(graph: &mut Graph, node: &Node, position: usize, is_updated: bool) -> Outcome<Value> {
    let (given, wide) = (node.input(position)?, node.input(0)?.dtype.widened());
    let is_state = graph.program.main.var(&given.name).is_some_and(|var| var.kind == VarKind::State);
    let readers =
        || node.model.graph.node.iter().flat_map(|it| &it.input).filter(|it| **it == given.name).count();
    match &given.contents {
        _ if is_state && (!is_updated || given.dtype == wide && readers() == 1) => graph.cast(given, wide),
        Contents::Weight(tensor) | Contents::Constant(tensor) => {
            let name = graph.fresh(if position == 3 { "mean" } else { "variance" });
            let tensor = tensor.cast(wide);
            graph.declare_weight(&name, tensor.clone(), VarKind::State, false);
            Ok(Value::of_tensor(&name, tensor, Contents::Weight))
        }
        _ if is_updated => Err(format!("it updates `{}`, which is no initializer", given.name)),
        _ => graph.cast(given, wide),
    }
}

fn layer_norm_op(node: &Node, axis: usize) -> Op {
    Op::new("layer_norm").attr("epsilon", node.float("epsilon", 1e-5)).attr("begin_norm_axis", axis as i64)
}

/// Gives the axes from `axis` on a mean of 0 and a variance of 1.
fn standardise(graph: &mut Graph, node: &Node, x: &Value, axis: usize) -> Outcome<Value> {
    graph.emit(layer_norm_op(node, axis), &[("X", x)])
}

fn layer_norm(graph: &mut Graph, node: &Node) -> Outcome<Value> {
    let (x, scale, bias) = (node.input(0)?, node.input(1)?, node.optional(2));
    let axis = x.axis(node.int("axis", -1))?;
    let row = &x.shape[axis..];
    if scale.shape != row || bias.is_some_and(|bias| bias.shape != row) {
        let normal = standardise(graph, node, x, axis)?;
        let scaled = graph.mul(&normal, scale)?;
        return bias.map_or(Ok(scaled.clone()), |bias| graph.add(&scaled, bias));
    }
    let flat = [Size::product(row)?];
    let scale = graph.reshape(scale, &flat)?;
    let bias = bias.map(|bias| graph.reshape(bias, &flat)).transpose()?;
    let mut inputs = vec![("X", x), ("Scale", &scale)];
    inputs.extend(bias.as_ref().map(|bias| ("Bias", bias)));
    graph.emit(layer_norm_op(node, axis), &inputs)
}

fn rms_norm(graph: &mut Graph, node: &Node) -> Outcome<Value> {
    let (x, scale) = (node.input(0)?, node.input(1)?);
    let axes = Vec::from_iter(x.axis(node.int("axis", -1))?..x.rank());
    let x = graph.cast(x, x.dtype.widened())?;
    let squares = graph.unary("square", &x)?;
    let mean = graph.reduce("reduce_mean", &squares, &axes, true)?;
    let padded = graph.affine(&mean, 1.0, node.float("epsilon", 1e-5))?;
    let inverse = graph.unary("rsqrt", &padded)?;
    let normal = graph.mul(&x, &inverse)?;
    let normal = graph.cast(&normal, scale.dtype)?;
    graph.mul(&normal, scale)
}

/// Applies inputs 1 and 2, a factor and a term for each place of axis 1.
fn scale_channels(graph: &mut Graph, node: &Node, x: &Value) -> Outcome<Value> {
    let (scale, bias) =
        (graph.along(node.input(1)?, 1, x.rank())?, graph.along(node.input(2)?, 1, x.rank())?);
    let scaled = graph.mul(x, &scale)?;
    graph.add(&scaled, &bias)
}

fn group_norm(graph: &mut Graph, node: &Node) -> Outcome<Value> {
    let (x, groups) = (node.input(0)?, node.int("num_groups", 0));
    let channels = x.fixed_size(1)?.checked_div(groups).ok_or("it has no groups")?;
    let cells = Size::product(&[&[channels.into()], &x.shape[2..]].concat())?;
    let grouped = graph.reshape(x, &[x.shape[0], groups.into(), cells])?;
    let normal = standardise(graph, node, &grouped, 2)?;
    // Before opset 21, the factors and terms are those of the groups.
    if node.input(1)?.shape == [groups.into()] {
        let scaled = scale_channels(graph, node, &normal)?;
        return graph.reshape(&scaled, &x.shape);
    }
    let normal = graph.reshape(&normal, &x.shape)?;
    scale_channels(graph, node, &normal)
}

/// Divides each element by a power of the mean square of its neighbouring channels.
fn local_response_norm(graph: &mut Graph, node: &Node) -> Outcome<Value> {
    let (x, size) = (node.input(0)?, node.int("size", 0));
    let channels = Size::from(x.fixed_size(1)?);
    if !(1..=64).contains(&size) {
        return Err(format!("halfpass translates windows of 1 to 64 channels, not {size}"));
    }
    let (squares, zero) = (graph.unary("square", x)?, graph.number(x.dtype, 0.0)?);
    let padded = graph.pad(&squares, 1, [(size - 1) / 2, size / 2], &zero)?;
    let mut sum = graph.slice(&padded, 1, Size::ZERO, channels)?;
    for start in 1..size {
        let neighbours = graph.slice(&padded, 1, start.into(), channels)?;
        sum = graph.add(&sum, &neighbours)?;
    }
    let base = graph.affine(&sum, node.float("alpha", 1e-4) / size as f32, node.float("bias", 1.0))?;
    let factor = graph.emit(Op::new("pow").attr("factor", -node.float("beta", 0.75)), &[("X", &base)])?;
    graph.mul(x, &factor)
}
