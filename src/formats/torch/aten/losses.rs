//! Losses that are computed in fp32 as a whole.

use super::arithmetic::scaled;
use super::reductions::with_an_axis;
use super::{Call, Rule, apply, detach, one};
use crate::formats::import::Outcome;
use crate::formats::import::graph::Graph;
use crate::formats::import::size::replaced;
use crate::formats::import::value::Value;
use crate::ir::{DType, Op, Var, VarKind};

pub(super) const RULES: &[Rule] = &[
    one("cross_entropy_loss", cross_entropy),
    one("binary_cross_entropy_with_logits", |graph, call| binary(graph, call, of_logits)),
    one("binary_cross_entropy", |graph, call| binary(graph, call, of_probabilities)),
];

/// ATen's numbers for `reduction`.
const NONE: i64 = 0;
const MEAN: i64 = 1;

fn total(graph: &mut Graph, x: &Value) -> Outcome<Value> {
    graph.reduce("reduce_sum", x, &Vec::from_iter(0..x.rank()), false)
}

fn reduced(graph: &mut Graph, call: &Call, losses: &Value) -> Outcome<Value> {
    let result = match call.int("reduction")? {
        NONE => losses.clone(),
        MEAN => graph.reduce("reduce_mean", losses, &Vec::from_iter(0..losses.rank()), false)?,
        _ => total(graph, losses)?,
    };
    graph.cast(&result, call.dtype()?)
}

/// Classes are on the second axis, or on the only one.
fn cross_entropy(graph: &mut Graph, call: &Call) -> Outcome<Value> {
    let (target, smoothing, dtype) =
        (call.tensor("target")?, call.float("label_smoothing")?, call.dtype()?.widened());
    let logits = graph.cast(call.x()?, dtype)?;
    let axis = usize::from(logits.rank() > 1);
    let classes = logits.fixed_size(axis)? as f64;
    let weights = call.optional("weight").map(|weights| graph.cast(weights, dtype)).transpose()?;
    // The sum over the classes of `shares` times each one's weight and surprise.
    let expectation = |graph: &mut Graph, shares: Option<&Value>| {
        let mut terms = apply(graph, Op::new("log_softmax").attr("axis", axis as i64), &logits)?;
        let along = weights.as_ref().map(|weights| graph.along(weights, axis, logits.rank())).transpose()?;
        for factor in along.as_ref().into_iter().chain(shares) {
            terms = graph.mul(&terms, factor)?;
        }
        graph.reduce("reduce_sum", &terms, &[axis], false).and_then(|sum| scaled(graph, &sum, -1.0))
    };
    if target.dtype.is_float() {
        let shares = graph.cast(target, dtype)?;
        let shares = graph.affine(&shares, (1.0 - smoothing) as f32, (smoothing / classes) as f32)?;
        return expectation(graph, Some(&shares)).and_then(|losses| reduced(graph, call, &losses));
    }
    let (ignored, shape) = (call.int("ignore_index")?, replaced(&logits.shape, axis, &[]));
    let target = graph.cast(target, DType::Int64).and_then(|target| graph.reshape(&target, &shape))?;
    let op = Op::new("softmax_with_cross_entropy").attr("axis", axis as i64).attr("ignore_index", ignored);
    let (op, labels) = (op.output("Loss", graph.fresh("rows")), graph.unsqueeze(&target, axis)?);
    let rows =
        Value { name: op.outputs.get("Loss")[0].clone(), dtype, ..super::layers::computed_like(&labels) };
    graph.program.main.declare(Var::new(&rows.name, VarKind::Temp, rows.ty()));
    graph.emit(op, &[("Logits", &logits), ("Label", &labels)])?;

    let mut losses = graph.reshape(&rows, &shape)?;
    let is_counted = graph.with_number("not_equal", &target, ignored as f64)?;
    let counted = graph.cast(&is_counted, dtype)?;
    let mut own_weights = counted.clone();
    if let Some(weights) = &weights {
        let first = graph.number(DType::Int64, 0.0)?;
        let classes = graph.select(&is_counted, &target, &first).and_then(|it| with_an_axis(graph, &it))?;
        let picked = graph.gather(weights, 0, &classes).and_then(|picked| graph.reshape(&picked, &shape))?;
        own_weights = graph.mul(&picked, &counted)?;
        losses = graph.mul(&losses, &own_weights)?;
    }
    if smoothing > 0.0 {
        let (uniform, zero) = (expectation(graph, None)?, graph.number(dtype, 0.0)?);
        let uniform = graph.select(&is_counted, &uniform, &zero)?;
        let (own, others) =
            (scaled(graph, &losses, 1.0 - smoothing)?, scaled(graph, &uniform, smoothing / classes)?);
        losses = graph.add(&own, &others)?;
    }
    if call.int("reduction")? != MEAN {
        return reduced(graph, call, &losses);
    }
    // With no label counted, PyTorch's loss is NaN and its gradient 0.
    let (sum, count) = (total(graph, &losses)?, total(graph, &own_weights)?);
    let (is_empty, one) = (graph.with_number("equal", &count, 0.0)?, graph.number(dtype, 1.0)?);
    let divisor = graph.select(&is_empty, &one, &count)?;
    let mean = graph.binary("elementwise_div", &sum, &divisor)?;
    let undefined = graph.binary("elementwise_div", &count, &count)?;
    let mean = graph.select(&is_empty, &undefined, &mean)?;
    graph.cast(&mean, call.dtype()?)
}

fn binary(
    graph: &mut Graph,
    call: &Call,
    each: fn(&mut Graph, &Call, &Value, &Value) -> Outcome<Value>,
) -> Outcome<Value> {
    let dtype = call.dtype()?.widened();
    let (x, target) = (call.operand(graph, "self", dtype)?, call.operand(graph, "target", dtype)?);
    let mut losses = each(graph, call, &x, &target)?;
    if call.has("weight") {
        losses = call.operand(graph, "weight", dtype).and_then(|weights| graph.mul(&losses, &weights))?;
    }
    reduced(graph, call, &losses)
}

fn of_logits(graph: &mut Graph, call: &Call, x: &Value, target: &Value) -> Outcome<Value> {
    // The op gives its labels no gradient.
    if !call.has("pos_weight") && !call.has_gradient(call.tensor("target")?) {
        let op = Op::new("sigmoid_cross_entropy_with_logits").attr("ignore_index", i32::MIN);
        return graph.emit(op, &[("X", x), ("Label", target)]);
    }
    let mut yes = graph.unary("logsigmoid", x).and_then(|logarithm| graph.mul(&logarithm, target))?;
    if call.has("pos_weight") {
        yes = call.operand(graph, "pos_weight", x.dtype).and_then(|weights| graph.mul(&yes, &weights))?;
    }
    let (opposite, rest) = (graph.affine(x, -1.0, 0.0)?, graph.affine(target, -1.0, 1.0)?);
    let no = graph.unary("logsigmoid", &opposite).and_then(|logarithm| graph.mul(&logarithm, &rest))?;
    graph.add(&yes, &no).and_then(|sum| graph.affine(&sum, -1.0, 0.0))
}

fn of_probabilities(graph: &mut Graph, call: &Call, x: &Value, target: &Value) -> Outcome<Value> {
    let losses = graph.emit(Op::new("bce_loss"), &[("X", x), ("Label", target)])?;
    if !call.has_gradient(call.tensor("target")?) {
        return Ok(losses);
    }
    // The op gives its labels no gradient, so a term that is 0 does.
    let (fixed, logits) = (detach(graph, target)?, detach(graph, x)?);
    let (zeros, logits) = (
        graph.binary("elementwise_sub", &fixed, target)?,
        apply(graph, Op::new("logit").attr("eps", 6e-8f32), &logits)?,
    );
    graph.mul(&zeros, &logits).and_then(|term| graph.add(&losses, &term))
}
