//! Functions of one tensor.

use super::arithmetic::scaled;
use super::{Call, Rule, apply, one};
use crate::formats::import::Outcome;
use crate::formats::import::graph::Graph;
use crate::formats::import::value::Value;
use crate::ir::{DType, Op};

pub(super) const RULES: &[Rule] = &[
    one(
        "acos acosh asin asinh atan atanh cos cosh erf exp expm1 log log10 log1p log2 reciprocal rsqrt sigmoid silu \
         sin sinh sqrt tan tanh",
        |graph, call| function(graph, call, Op::new(call.name())),
    ),
    one("ceil floor trunc round round.decimals", |graph, call| match call.name() {
        _ if !call.dtype()?.is_float() => call.promoted(graph),
        "round" => function(graph, call, Op::new("rint").attr("decimals", call.int_or("decimals", 0)?)),
        name => function(graph, call, Op::new(name)),
    }),
    one("exp2", |graph, call| {
        let exponent = call.promoted(graph).and_then(|x| scaled(graph, &x, std::f64::consts::LN_2))?;
        graph.unary("exp", &exponent)
    }),
    one("abs", |graph, call| function(graph, call, Op::new("abs"))),
    one("sign sgn", |graph, call| {
        let x = graph.cast(call.x()?, if call.dtype()?.is_float() { call.dtype()? } else { DType::Fp32 })?;
        graph.unary("sign", &x).and_then(|sign| graph.cast(&sign, call.dtype()?))
    }),
    one("relu", |graph, call| match call.x()? {
        x if x.dtype.is_float() => graph.unary("relu", x),
        x => graph.with_number("elementwise_max", x, 0.0),
    }),
    one("gelu", |graph, call| {
        function(graph, call, Op::new("gelu").attr("approximate", call.text("approximate") == "tanh"))
    }),
    one("mish", |graph, call| function(graph, call, Op::new("mish"))),
    one("log_sigmoid log_sigmoid_forward", |graph, call| function(graph, call, Op::new("logsigmoid"))),
    one("hardswish", |graph, call| function(graph, call, Op::new("hard_swish"))),
    one("hardsigmoid", |graph, call| {
        function(graph, call, Op::new("hard_sigmoid").attr("slope", 1.0f32 / 6.0))
    }),
    one("hardtanh", |graph, call| {
        let op = Op::new("brelu").attr("t_min", call.float("min_val")? as f32);
        function(graph, call, op.attr("t_max", call.float("max_val")? as f32))
    }),
    one("leaky_relu", |graph, call| {
        let op = Op::new("leaky_relu").attr("alpha", call.float("negative_slope")? as f32);
        function(graph, call, op.attr("leaks_at_zero", true))
    }),
    one("softplus", |graph, call| {
        let op = Op::new("softplus").attr("beta", call.float("beta")? as f32);
        function(graph, call, op.attr("threshold", call.float("threshold")? as f32))
    }),
    one("elu", elu),
    one("celu", |graph, call| {
        function(graph, call, Op::new("celu").attr("alpha", call.float("alpha")? as f32))
    }),
    one("_softmax _log_softmax _safe_softmax", softmax),
];

fn function(graph: &mut Graph, call: &Call, op: Op) -> Outcome<Value> {
    let x = call.promoted(graph)?;
    apply(graph, op, &x)
}

fn elu(graph: &mut Graph, call: &Call) -> Outcome<Value> {
    let inner = call.float("input_scale")?;
    if inner <= 0.0 {
        return Err("its `input_scale` must be above 0".to_owned());
    }
    let x = scaled(graph, call.x()?, inner)?;
    let bent = apply(graph, Op::new("elu").attr("alpha", (call.float("alpha")? * inner) as f32), &x)?;
    scaled(graph, &bent, call.float("scale")? / inner)
}

fn softmax(graph: &mut Graph, call: &Call) -> Outcome<Value> {
    let x = call.promoted(graph)?;
    let axis = call.axis("dim", &x)?;
    let rows = if x.rank() == 0 { graph.unsqueeze(&x, 0)? } else { x.clone() };
    let result = match call.name() {
        "_safe_softmax" => graph.masked_softmax(&rows, axis)?,
        name => apply(graph, Op::new(&name[1..]).attr("axis", axis as i64), &rows)?,
    };
    graph.reshape(&result, &x.shape)
}
