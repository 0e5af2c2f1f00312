//! Matrix products, normalisation and softmax.

use super::shapes::flatten;
use super::{Node, Rule, axes_of, many, one};
use crate::formats::import::Outcome;
use crate::formats::import::graph::Graph;
use crate::formats::import::size::Size;
use crate::formats::import::value::{Contents, Value};
use crate::ir::{DType, Op, VarKind};

pub(super) const RULES: &[Rule] = &[
    one("MatMul", "", |graph, node| graph.matmul(node.input(0)?, node.input(1)?, false)),
    one("Gemm", "alpha beta transA transB", gemm),
    one("Softmax", "axis", |graph, node| softmax(graph, node, "softmax")),
    one("LogSoftmax", "axis", |graph, node| softmax(graph, node, "log_softmax")),
    many("BatchNormalization", "epsilon momentum training_mode", batch_norm),
    many("LayerNormalization", "axis epsilon stash_type", layer_norm),
    one("RMSNormalization", "axis epsilon stash_type", rms_norm),
    one("InstanceNormalization", "epsilon", instance_norm),
    one("LpNormalization", "axis p", lp_norm),
    one("MeanVarianceNormalization", "axes epsilon", mean_variance_norm),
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

/// The mean over `axes`, what is left without it, and the variance.
fn moments(graph: &mut Graph, x: &Value, axes: &[usize]) -> Outcome<[Value; 3]> {
    let mean = graph.reduce("reduce_mean", x, axes, true)?;
    let centred = graph.binary("elementwise_sub", x, &mean)?;
    let squares = graph.unary("square", &centred)?;
    Ok([mean, centred, graph.reduce("reduce_mean", &squares, axes, true)?])
}

fn layer_norm(graph: &mut Graph, node: &Node) -> Outcome<Vec<Value>> {
    let x = node.input(0)?;
    let axis = x.axis(node.int("axis", -1))?;
    let mut outputs = vec![normalised_rows(graph, node, axis)?];
    // The op has the statistics too, but takes no gradient through them.
    if node.proto.output.iter().skip(1).any(|name| !name.is_empty()) && node.int("stash_type", 1) == 1 {
        let x = graph.cast(x, DType::Fp32)?;
        let [mean, _, variance] = moments(graph, &x, &Vec::from_iter(axis..x.rank()))?;
        let padded = graph.affine(&variance, 1.0, node.float("epsilon", 1e-5))?;
        outputs.extend([mean, graph.unary("rsqrt", &padded)?]);
    }
    Ok(outputs)
}

fn normalised_rows(graph: &mut Graph, node: &Node, axis: usize) -> Outcome<Value> {
    let (x, scale, bias) = (node.input(0)?, node.input(1)?, node.optional(2));
    let op = Op::new("layer_norm")
        .attr("epsilon", node.float("epsilon", 1e-5))
        .attr("begin_norm_axis", axis as i64);
    let row = &x.shape[axis..];
    if scale.shape != row || bias.is_some_and(|bias| bias.shape != row) {
        let normal = graph.emit(op, &[("X", x)])?;
        let scaled = graph.mul(&normal, scale)?;
        return bias.map_or(Ok(scaled.clone()), |bias| graph.add(&scaled, bias));
    }
    let flat = [Size::product(row)?];
    let scale = graph.reshape(scale, &flat)?;
    let bias = bias.map(|bias| graph.reshape(bias, &flat)).transpose()?;
    let mut inputs = vec![("X", x), ("Scale", &scale)];
    inputs.extend(bias.as_ref().map(|bias| ("Bias", bias)));
    graph.emit(op, &inputs)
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

fn instance_norm(graph: &mut Graph, node: &Node) -> Outcome<Value> {
    let x = node.input(0)?;
    let (scale, bias) =
        (graph.cast(node.input(1)?, x.dtype.widened())?, graph.cast(node.input(2)?, x.dtype.widened())?);
    let op = Op::new("instance_norm").attr("epsilon", node.float("epsilon", 1e-5));
    graph.emit(op, &[("X", x), ("Scale", &scale), ("Bias", &bias)])
}

fn group_norm(graph: &mut Graph, node: &Node) -> Outcome<Value> {
    let (x, groups) = (node.input(0)?, node.int("num_groups", 0));
    let channels = x.fixed_size(1)?;
    // Before opset 21, the factors and terms are those of the groups.
    let mut of_channels =
        |given: &Value| match given.shape == [groups.into()] && (1..channels).contains(&groups) {
            true => graph.pick(given, 0, channels, |channel| channel / (channels / groups)),
            false => Ok(given.clone()),
        };
    let (scale, bias) = (of_channels(node.input(1)?)?, of_channels(node.input(2)?)?);
    let op = Op::new("group_norm").attr("epsilon", node.float("epsilon", 1e-5)).attr("groups", groups);
    graph.emit(op, &[("X", x), ("Scale", &scale), ("Bias", &bias)])
}

fn lp_norm(graph: &mut Graph, node: &Node) -> Outcome<Value> {
    let (x, order) = (node.input(0)?, node.int("p", 2));
    if !(1..=2).contains(&order) {
        return Err(format!("`p` cannot be {order}"));
    }
    let op = Op::new("p_norm").attr("porder", order as f32).attr("keepdim", true);
    let norm = graph.emit(op.attr("axis", x.axis(node.int("axis", -1))? as i64), &[("X", x)])?;
    // Zeros stay zeros.
    let (is_zero, one) = (graph.with_number("equal", &norm, 0.0)?, graph.number(x.dtype, 1.0)?);
    let divisor = graph.select(&is_zero, &one, &norm)?;
    graph.binary("elementwise_div", x, &divisor)
}

fn mean_variance_norm(graph: &mut Graph, node: &Node) -> Outcome<Value> {
    let (x, axes) = (node.input(0)?, node.ints("axes").unwrap_or_else(|| vec![0, 2, 3]));
    let axes = if axes.is_empty() { Vec::from_iter(0..x.rank()) } else { axes_of(x, &axes)? };
    let [_, centred, variance] = moments(graph, x, &axes)?;
    let deviation = graph.unary("sqrt", &variance)?;
    let padded = graph.affine(&deviation, 1.0, node.float("epsilon", 1e-9))?;
    graph.binary("elementwise_div", &centred, &padded)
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
