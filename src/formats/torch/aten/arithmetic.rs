//! Arithmetic, comparisons and logic, with PyTorch's promotion of dtypes.

use super::{Call, Rule, apply, detach, one};
use crate::formats::import::Outcome;
use crate::formats::import::graph::Graph;
use crate::formats::import::size::broadcast;
use crate::formats::import::value::Value;
use crate::formats::torch::call::Item;
use crate::ir::{DType, Op};

pub(super) const RULES: &[Rule] = &[
    one("add.Tensor add.Scalar", |graph, call| sum(graph, call, 1.0)),
    one("sub.Tensor sub.Scalar", |graph, call| sum(graph, call, -1.0)),
    one("mul.Tensor mul.Scalar", |graph, call| match plain_number(call, "other")? {
        Some(factor) => call.promoted(graph).and_then(|x| graph.affine(&x, factor, 0.0)),
        None => binary(graph, call, Op::new("elementwise_mul"), "logical_and"),
    }),
    one("div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode", divide),
    one("floor_divide", |graph, call| binary(graph, call, Op::new("elementwise_floordiv"), "")),
    one("neg", |graph, call| scaled(graph, call.x()?, -1.0)),
    one("pow.Tensor_Scalar", power_of_number),
    one("pow.Tensor_Tensor pow.Scalar", |graph, call| {
        let (x, y) =
            (call.operand(graph, "self", call.dtype()?)?, call.operand(graph, "exponent", call.dtype()?)?);
        graph.binary_op(Op::new("elementwise_pow").attr("finite_at_zero", true), &x, &y)
    }),
    one("maximum", |graph, call| binary(graph, call, extreme("elementwise_max"), "logical_or")),
    one("minimum", |graph, call| binary(graph, call, extreme("elementwise_min"), "logical_and")),
    one("fmax fmin", extreme_of_numbers),
    one("remainder.Tensor remainder.Scalar remainder.Scalar_Tensor", |graph, call| {
        let kind = if call.dtype()?.is_float() { "remainder" } else { "elementwise_mod" };
        binary(graph, call, Op::new(kind), "")
    }),
    one("fmod.Tensor fmod.Scalar", truncated_remainder),
    one("atan2", angle),
    one("xlogy.Tensor xlogy.Scalar_Self xlogy.Scalar_Other", |graph, call| {
        times_log(graph, call, "log", 0.0)
    }),
    one("special_xlog1py special_xlog1py.self_scalar special_xlog1py.other_scalar", |graph, call| {
        times_log(graph, call, "log1p", -1.0)
    }),
    one("clamp clamp.Tensor", clamp),
    one(
        "eq.Tensor eq.Scalar ne.Tensor ne.Scalar lt.Tensor lt.Scalar le.Tensor le.Scalar gt.Tensor gt.Scalar \
         ge.Tensor ge.Scalar",
        compare,
    ),
    one("logical_and logical_or logical_xor", |graph, call| {
        let [x, y] = operands(graph, call, DType::Bool)?;
        graph.binary(call.name(), &x, &y)
    }),
    one("logical_not", |graph, call| call.promoted(graph).and_then(|x| graph.unary("logical_not", &x))),
    one(
        "bitwise_and.Tensor bitwise_and.Scalar bitwise_or.Tensor bitwise_or.Scalar bitwise_xor.Tensor \
         bitwise_xor.Scalar",
        |graph, call| binary(graph, call, Op::new(call.name()), &call.name().replace("bitwise", "logical")),
    ),
    one("bitwise_not", |graph, call| {
        graph.unary(if call.dtype()? == DType::Bool { "logical_not" } else { "bitwise_not" }, call.x()?)
    }),
    one("isnan isinf", |graph, call| match call.x()? {
        x if x.dtype.is_float() => graph.unary(&format!("{}_v2", call.name()), x),
        x => graph.filled_like(x, DType::Bool, 0.0),
    }),
    one("where.self", |graph, call| {
        let ([x, y], condition) =
            (operands(graph, call, call.dtype()?)?, call.operand(graph, "condition", DType::Bool)?);
        graph.select(&condition, &x, &y)
    }),
];

fn operands(graph: &mut Graph, call: &Call, dtype: DType) -> Outcome<[Value; 2]> {
    Ok([call.operand(graph, "self", dtype)?, call.operand(graph, "other", dtype)?])
}

/// `logic` is the op for truth values.
fn binary(graph: &mut Graph, call: &Call, op: Op, logic: &str) -> Outcome<Value> {
    let [x, y] = operands(graph, call, call.dtype()?)?;
    graph.binary_op(if x.dtype == DType::Bool { Op::new(logic) } else { op }, &x, &y)
}

fn extreme(kind: &str) -> Op {
    Op::new(kind).attr("split_ties", true)
}

/// A Python number beside a tensor of fp32 or half, which PyTorch applies in fp32 without rounding it to half.
fn plain_number(call: &Call, name: &str) -> Outcome<Option<f32>> {
    let is_narrow = call.dtype()?.widened() == DType::Fp32 && call.optional("self").is_some();
    Ok(call.item(name).float().map(|number| number as f32).filter(|number| is_narrow && number.is_finite()))
}

/// `x` times a number, in any dtype.
pub(super) fn scaled(graph: &mut Graph, x: &Value, factor: f64) -> Outcome<Value> {
    match x.dtype.widened() {
        _ if factor == 1.0 => Ok(x.clone()),
        DType::Fp32 => graph.affine(x, factor as f32, 0.0),
        _ => graph.with_number("elementwise_mul", x, factor),
    }
}

fn sum(graph: &mut Graph, call: &Call, sign: f64) -> Outcome<Value> {
    let alpha = call.float_or("alpha", 1.0)?;
    if let Some(term) = plain_number(call, "other")? {
        let x = call.promoted(graph)?;
        return graph.affine(&x, 1.0, term * (sign * alpha) as f32);
    }
    let [x, y] = operands(graph, call, call.dtype()?)?;
    if x.dtype == DType::Bool {
        return if alpha == 0.0 { graph.expand(&x, &y.shape) } else { graph.binary("logical_or", &x, &y) };
    }
    let y = scaled(graph, &y, alpha)?;
    graph.binary(if sign > 0.0 { "elementwise_add" } else { "elementwise_sub" }, &x, &y)
}

fn divide(graph: &mut Graph, call: &Call) -> Outcome<Value> {
    let (mode, dtype) = (call.text("rounding_mode"), call.dtype()?);
    if let Some(divisor) =
        plain_number(call, "other")?.filter(|it| dtype.is_half() && mode.is_empty() && *it != 0.0)
    {
        return call.promoted(graph).and_then(|x| graph.affine(&x, divisor.recip(), 0.0));
    }
    let kind = if mode == "floor" { "elementwise_floordiv" } else { "elementwise_div" };
    let quotient = binary(graph, call, Op::new(kind), "")?;
    if mode == "trunc" && dtype.is_float() {
        graph.unary("trunc", &quotient).and_then(|whole| detach(graph, &whole))
    } else {
        Ok(quotient)
    }
}

/// The remainder with the sign of the dividend.
fn truncated_remainder(graph: &mut Graph, call: &Call) -> Outcome<Value> {
    let [x, y] = operands(graph, call, call.dtype()?)?;
    let mut quotient = graph.binary("elementwise_div", &x, &y)?;
    if x.dtype.is_float() {
        quotient = graph.unary("trunc", &quotient).and_then(|whole| detach(graph, &whole))?;
    }
    let multiple = graph.mul(&quotient, &y)?;
    graph.binary("elementwise_sub", &x, &multiple)
}

fn power_of_number(graph: &mut Graph, call: &Call) -> Outcome<Value> {
    let (x, exponent) = (call.promoted(graph)?, call.float("exponent")?);
    let op = match exponent {
        1.0 => return Ok(x),
        _ if !x.dtype.is_float() || exponent == 0.0 || x.dtype == DType::Fp64 => {
            let exponent = call.operand(graph, "exponent", x.dtype)?;
            return graph.binary_op(Op::new("elementwise_pow").attr("finite_at_zero", true), &x, &exponent);
        }
        2.0 => Op::new("square"),
        0.5 => Op::new("sqrt"),
        -0.5 => Op::new("rsqrt"),
        -1.0 => Op::new("reciprocal"),
        _ => Op::new("pow").attr("factor", exponent as f32),
    };
    apply(graph, op, &x)
}

/// A NaN loses to any number.
fn extreme_of_numbers(graph: &mut Graph, call: &Call) -> Outcome<Value> {
    let (kind, logic) = if call.name() == "fmax" {
        ("elementwise_max", "logical_or")
    } else {
        ("elementwise_min", "logical_and")
    };
    let (mut result, [x, y]) =
        (binary(graph, call, extreme(kind), logic)?, operands(graph, call, call.dtype()?)?);
    for (one, other) in [(&x, &y), (&y, &x)].into_iter().filter(|_| x.dtype.is_float()) {
        let is_missing = graph.unary("isnan_v2", one)?;
        result = graph.select(&is_missing, other, &result)?;
    }
    Ok(result)
}

/// At the origin its gradient is 0.
fn angle(graph: &mut Graph, call: &Call) -> Outcome<Value> {
    let [y, x] = operands(graph, call, call.dtype()?)?;
    let shape = broadcast(&x.shape, &y.shape)?;
    let (y, x) = (graph.expand(&y, &shape)?, graph.expand(&x, &shape)?);
    let zeros = [graph.with_number("equal", &x, 0.0)?, graph.with_number("equal", &y, 0.0)?];
    let is_origin = graph.binary("logical_and", &zeros[0], &zeros[1])?;
    let mut held =
        |value: &Value| detach(graph, value).and_then(|fixed| graph.select(&is_origin, &fixed, value));
    let (y, x) = (held(&y)?, held(&x)?);
    graph.emit(Op::new("atan2"), &[("X1", &y), ("X2", &x)])
}

/// An element on a bound gets no gradient if the bound is a number, and half if it is a tensor.
fn clamp(graph: &mut Graph, call: &Call) -> Outcome<Value> {
    let (x, has_tensors) = (call.promoted(graph)?, call.optional("min").or(call.optional("max")).is_some());
    if x.dtype.widened() == DType::Fp32 && !has_tensors {
        let (least, most) = (call.float_or("min", f64::NEG_INFINITY)?, call.float_or("max", f64::INFINITY)?);
        if least <= most {
            return apply(graph, Op::new("clip").attr("min", least as f32).attr("max", most as f32), &x);
        }
    }
    let (mut result, mut bounds) = (x.clone(), Vec::new());
    for (name, kind) in [("min", "elementwise_max"), ("max", "elementwise_min")] {
        if call.has(name) {
            let bound = call.operand(graph, name, x.dtype)?;
            result =
                graph.binary_op(if has_tensors { extreme(kind) } else { Op::new(kind) }, &result, &bound)?;
            bounds.push(bound);
        }
    }
    // Between equal bounds, PyTorch gives the whole gradient to one of the three.
    if let ([least, most], true) = (&bounds[..], has_tensors && x.dtype.is_float()) {
        let mut whole = x.clone();
        for (beyond, bound) in [("less_than", least), ("greater_than", most)] {
            let is_beyond = graph.binary(beyond, &x, bound)?;
            whole = graph.select(&is_beyond, bound, &whole)?;
        }
        let are_equal = graph.binary("equal", least, most)?;
        result = graph.select(&are_equal, &whole, &result)?;
    }
    Ok(result)
}

/// Where `x` is 0, so is the result, even if `y` is at or below the logarithm's `pole`.
fn times_log(graph: &mut Graph, call: &Call, log: &str, pole: f64) -> Outcome<Value> {
    let [x, y] = operands(graph, call, call.dtype()?)?;
    let tests = [graph.with_number("equal", &x, 0.0)?, graph.with_number("less_equal", &y, pole)?];
    let (is_idle, root) =
        (graph.binary("logical_and", &tests[0], &tests[1])?, graph.number(x.dtype, pole + 1.0)?);
    let logarithm = graph.select(&is_idle, &root, &y).and_then(|y| graph.unary(log, &y))?;
    graph.mul(&x, &logarithm)
}

fn compare(graph: &mut Graph, call: &Call) -> Outcome<Value> {
    let kind = match call.name() {
        "eq" => "equal",
        "ne" => "not_equal",
        "lt" => "less_than",
        "le" => "less_equal",
        "gt" => "greater_than",
        _ => "greater_equal",
    };
    let [x, y] = operands(graph, call, common_dtype(call.item("self"), call.item("other")))?;
    graph.binary(kind, &x, &y)
}

/// Floats beat integers. Within a kind, a tensor with axes beats one without, which beats a Python number.
fn common_dtype(x: &Item, y: &Item) -> DType {
    let rank = |item: &Item| {
        let (dtype, standing) = match item {
            Item::Tensor(value) => (value.dtype, 1 + u8::from(value.rank() > 0)),
            Item::Float(_) => (DType::Fp32, 0),
            Item::Bool(_) => (DType::Bool, 0),
            _ => (DType::Int64, 0),
        };
        (dtype.is_float(), dtype != DType::Bool, standing, dtype.size(), dtype)
    };
    match (rank(x), rank(y)) {
        ((true, _, one, 2, first), (true, _, other, 2, second)) if one == other && first != second => {
            DType::Fp32
        }
        // A number that the tensor's own integers cannot hold must not wrap around.
        (x, y) if !x.0 && !y.0 && (x.2 == 0 || y.2 == 0) => DType::Int64,
        (x, y) => x.max(y).4,
    }
}
