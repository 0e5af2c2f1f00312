//! Elementwise nodes and reductions.

mod reductions;
mod signals;

use self::reductions::{REDUCING, extreme, floating, in_floats, reduce, running, sum_of};
use self::signals::{fourier, hamming_window, mel_filters, short_time_fourier, window};
use super::{Node, Rule, one};
use crate::formats::import::Outcome;
use crate::formats::import::graph::Graph;
use crate::formats::import::value::Value;
use crate::formats::onnx::tensor::dtype_of;
use crate::ir::{DType, Op};

pub(super) const RULES: &[Rule] = &[
    one("Abs", "", |graph, node| graph.unary("abs", node.input(0)?)),
    one("Ceil", "", |graph, node| graph.unary("ceil", node.input(0)?)),
    one("Cos", "", |graph, node| graph.unary("cos", node.input(0)?)),
    one("Erf", "", |graph, node| graph.unary("erf", node.input(0)?)),
    one("Exp", "", |graph, node| graph.unary("exp", node.input(0)?)),
    one("Floor", "", |graph, node| graph.unary("floor", node.input(0)?)),
    one("HardSwish", "", |graph, node| graph.unary("hard_swish", node.input(0)?)),
    one("IsNaN", "", |graph, node| graph.unary("isnan_v2", node.input(0)?)),
    one("Log", "", |graph, node| graph.unary("log", node.input(0)?)),
    one("Not", "", |graph, node| graph.unary("logical_not", node.input(0)?)),
    one("Reciprocal", "", |graph, node| graph.unary("reciprocal", node.input(0)?)),
    one("Relu", "", |graph, node| graph.unary("relu", node.input(0)?)),
    one("Sigmoid", "", |graph, node| graph.unary("sigmoid", node.input(0)?)),
    one("Sign", "", |graph, node| graph.unary("sign", node.input(0)?)),
    one("Sin", "", |graph, node| graph.unary("sin", node.input(0)?)),
    one("Softplus", "", |graph, node| graph.unary("softplus", node.input(0)?)),
    one("Sqrt", "", |graph, node| graph.unary("sqrt", node.input(0)?)),
    one("Tanh", "", |graph, node| graph.unary("tanh", node.input(0)?)),
    one("Acos", "", |graph, node| graph.unary("acos", node.input(0)?)),
    one("Acosh", "", |graph, node| graph.unary("acosh", node.input(0)?)),
    one("Asin", "", |graph, node| graph.unary("asin", node.input(0)?)),
    one("Asinh", "", |graph, node| graph.unary("asinh", node.input(0)?)),
    one("Atan", "", |graph, node| graph.unary("atan", node.input(0)?)),
    one("Atanh", "", |graph, node| graph.unary("atanh", node.input(0)?)),
    one("Cosh", "", |graph, node| graph.unary("cosh", node.input(0)?)),
    one("Expm1", "", |graph, node| graph.unary("expm1", node.input(0)?)),
    one("Log1p", "", |graph, node| graph.unary("log1p", node.input(0)?)),
    one("Mish", "", |graph, node| graph.unary("mish", node.input(0)?)),
    one("Sinh", "", |graph, node| graph.unary("sinh", node.input(0)?)),
    one("Softsign", "", |graph, node| graph.unary("softsign", node.input(0)?)),
    one("Tan", "", |graph, node| graph.unary("tan", node.input(0)?)),
    one("Round", "", |graph, node| graph.unary("rint", node.input(0)?)),
    one("BitwiseNot", "", |graph, node| graph.unary("bitwise_not", node.input(0)?)),
    one("Neg", "", |graph, node| graph.with_number("elementwise_mul", node.input(0)?, -1.0)),
    one("IsInf", "detect_negative detect_positive", is_infinite),
    one("Clip", "", clip),
    one("Elu", "alpha", |graph, node| with_alpha(graph, node, "elu", 1.0)),
    one("Celu", "alpha", |graph, node| with_alpha(graph, node, "celu", 1.0)),
    one("LeakyRelu", "alpha", |graph, node| {
        let op = Op::new("leaky_relu").attr("alpha", node.float("alpha", 0.01));
        graph.emit(op.attr("leaks_at_zero", true), &[("X", node.input(0)?)])
    }),
    one("Selu", "alpha gamma", selu),
    one("ThresholdedRelu", "alpha", |graph, node| {
        graph.emit(
            Op::new("thresholded_relu").attr("threshold", node.float("alpha", 1.0)),
            &[("X", node.input(0)?)],
        )
    }),
    one("Shrink", "bias lambd", shrink),
    one("HardSigmoid", "alpha beta", |graph, node| {
        let op = Op::new("hard_sigmoid").attr("slope", node.float("alpha", 0.2));
        graph.emit(op.attr("offset", node.float("beta", 0.5)), &[("X", node.input(0)?)])
    }),
    one("Gelu", "approximate", gelu),
    one("Swish", "alpha", swish),
    one("GeGLU", "approximate", |graph, node| {
        gelu(graph, node).and_then(|gate| graph.mul(&gate, node.input(1)?))
    }),
    one("SwiGLU", "alpha", |graph, node| {
        swish(graph, node).and_then(|gate| graph.mul(&gate, node.input(1)?))
    }),
    one("PRelu", "", |graph, node| {
        let x = node.input(0)?;
        let (is_positive, sloped) =
            (graph.with_number("greater_than", x, 0.0)?, graph.mul(x, node.input(1)?)?);
        graph.select(&is_positive, x, &sloped)
    }),
    one("Add", "", |graph, node| chain(graph, node, "elementwise_add")),
    one("Sum", "", |graph, node| chain(graph, node, "elementwise_add")),
    one("Sub", "", |graph, node| chain(graph, node, "elementwise_sub")),
    one("Mul", "", |graph, node| chain(graph, node, "elementwise_mul")),
    one("Div", "", |graph, node| chain(graph, node, "elementwise_div")),
    one("Max", "", |graph, node| with_shared_ties(graph, node, "elementwise_max")),
    one("Min", "", |graph, node| with_shared_ties(graph, node, "elementwise_min")),
    one("Equal", "", |graph, node| chain(graph, node, "equal")),
    one("Less", "", |graph, node| chain(graph, node, "less_than")),
    one("LessOrEqual", "", |graph, node| chain(graph, node, "less_equal")),
    one("Greater", "", |graph, node| chain(graph, node, "greater_than")),
    one("GreaterOrEqual", "", |graph, node| chain(graph, node, "greater_equal")),
    one("And", "", |graph, node| chain(graph, node, "logical_and")),
    one("Or", "", |graph, node| chain(graph, node, "logical_or")),
    one("Xor", "", |graph, node| chain(graph, node, "logical_xor")),
    one("BitwiseAnd", "", |graph, node| chain(graph, node, "bitwise_and")),
    one("BitwiseOr", "", |graph, node| chain(graph, node, "bitwise_or")),
    one("BitwiseXor", "", |graph, node| chain(graph, node, "bitwise_xor")),
    one("BitShift", "direction", shift),
    one("Mean", "", |graph, node| {
        let sum = chain(graph, node, "elementwise_add")?;
        graph.with_number("elementwise_div", &sum, node.inputs.len() as f64)
    }),
    one("Mod", "fmod", remainder),
    one("Pow", "", power),
    one("Where", "", |graph, node| graph.select(node.input(0)?, node.input(1)?, node.input(2)?)),
    one("Cast", "to saturate round_mode", |graph, node| {
        graph.cast(node.input(0)?, dtype_with_code(node.int("to", 0))?)
    }),
    one("CastLike", "saturate round_mode", |graph, node| graph.cast(node.input(0)?, node.input(1)?.dtype)),
    one("ReduceSum", REDUCING, |graph, node| reduce(graph, node, Op::new("reduce_sum"), node.input(0)?)),
    one("ReduceMean", REDUCING, |graph, node| floating(graph, node, "reduce_mean")),
    one("ReduceMax", REDUCING, |graph, node| extreme(graph, node, ["reduce_max", "reduce_any"])),
    one("ReduceMin", REDUCING, |graph, node| extreme(graph, node, ["reduce_min", "reduce_all"])),
    one("ReduceL1", REDUCING, |graph, node| sum_of(graph, node, "abs")),
    one("ReduceL2", REDUCING, |graph, node| floating(graph, node, "frobenius_norm")),
    one("ReduceSumSquare", REDUCING, |graph, node| sum_of(graph, node, "square")),
    one("ReduceLogSum", REDUCING, |graph, node| {
        in_floats(graph, node, |graph, x| {
            reduce(graph, node, Op::new("reduce_sum"), x).and_then(|sum| graph.unary("log", &sum))
        })
    }),
    one("ReduceLogSumExp", REDUCING, |graph, node| floating(graph, node, "logsumexp")),
    one("ReduceProd", REDUCING, |graph, node| reduce(graph, node, Op::new("reduce_prod"), node.input(0)?)),
    one("CumSum", "exclusive reverse", |graph, node| running(graph, node, "cumsum", "axis")),
    one("CumProd", "exclusive reverse", |graph, node| running(graph, node, "cumprod", "dim")),
    one("LogCumSumExp", "axis", |graph, node| {
        let x = node.input(0)?;
        graph.emit(Op::new("logcumsumexp").attr("axis", x.axis(node.int("axis", 0))? as i64), &[("X", x)])
    }),
    one("Det", "", |graph, node| graph.emit(Op::new("determinant"), &[("Input", node.input(0)?)])),
    one("HannWindow", "output_datatype periodic", |graph, node| window(graph, node, [0.5, 0.5, 0.0])),
    one("BlackmanWindow", "output_datatype periodic", |graph, node| window(graph, node, [0.42, 0.5, 0.08])),
    one("HammingWindow", "alpha beta output_datatype periodic", hamming_window),
    one("DFT", "axis inverse onesided", fourier),
    one("STFT", "onesided", short_time_fourier),
    one("MelWeightMatrix", "output_datatype", mel_filters),
];

fn dtype_with_code(code: i64) -> Outcome<DType> {
    i32::try_from(code)
        .ok()
        .and_then(dtype_of)
        .ok_or_else(|| format!("halfpass lacks the element type {code}"))
}

/// The dtype that an attribute names, if the node has it.
pub(super) fn named_dtype(node: &Node, attr: &str, default: DType) -> Outcome<DType> {
    node.proto.attr(attr).map_or(Ok(default), |attr| dtype_with_code(attr.i()))
}

/// Combines all inputs from left to right.
fn chain(graph: &mut Graph, node: &Node, kind: &str) -> Outcome<Value> {
    chain_op(graph, node, &Op::new(kind))
}

fn chain_op(graph: &mut Graph, node: &Node, op: &Op) -> Outcome<Value> {
    let mut rest = node.inputs.iter().skip(1).flatten();
    rest.try_fold(node.input(0)?.clone(), |result, input| graph.binary_op(op.clone(), &result, input))
}

/// Where gradients have a choice, a node gets PyTorch's.
fn with_shared_ties(graph: &mut Graph, node: &Node, kind: &str) -> Outcome<Value> {
    chain_op(graph, node, &Op::new(kind).attr("split_ties", true))
}

fn gelu(graph: &mut Graph, node: &Node) -> Outcome<Value> {
    let approximate = match node.text("approximate", "none") {
        "none" => false,
        "tanh" => true,
        _ => return Err(node.unsupported("approximate")),
    };
    graph.emit(Op::new("gelu").attr("approximate", approximate), &[("X", node.input(0)?)])
}

fn selu(graph: &mut Graph, node: &Node) -> Outcome<Value> {
    let (alpha, gamma) = (node.float("alpha", 1.673_263_2), node.float("gamma", 1.050_701));
    // The gradient of `selu` takes the sign of its result for that of its input.
    if alpha < 0.0 || gamma <= 0.0 {
        return with_alpha(graph, node, "elu", alpha).and_then(|elu| graph.affine(&elu, gamma, 0.0));
    }
    graph.emit(Op::new("selu").attr("alpha", alpha).attr("scale", gamma), &[("X", node.input(0)?)])
}

fn swish(graph: &mut Graph, node: &Node) -> Outcome<Value> {
    let scaled = graph.affine(node.input(0)?, node.float("alpha", 1.0), 0.0)?;
    let gate = graph.unary("sigmoid", &scaled)?;
    graph.mul(node.input(0)?, &gate)
}

fn shrink(graph: &mut Graph, node: &Node) -> Outcome<Value> {
    let (bias, limit) = (node.float("bias", 0.0), f64::from(node.float("lambd", 0.5)));
    in_floats(graph, node, |graph, x| {
        let mut result = graph.number(x.dtype, 0.0)?;
        for (kind, sign) in [("greater_than", 1.0), ("less_than", -1.0)] {
            let is_beyond = graph.with_number(kind, x, f64::from(sign) * limit)?;
            let moved = graph.affine(x, 1.0, -sign * bias)?;
            result = graph.select(&is_beyond, &moved, &result)?;
        }
        Ok(result)
    })
}

/// Multiplies or divides by a power of two. A shift by all the bits or more, or by less than none, leaves only the sign.
fn shift(graph: &mut Graph, node: &Node) -> Outcome<Value> {
    let dtype = node.input(0)?.dtype;
    if dtype.is_float() {
        return Err(format!("it shifts `{}`, which is {dtype}", node.input(0)?.name));
    }
    let (x, places) = (graph.cast(node.input(0)?, DType::Int64)?, graph.cast(node.input(1)?, DType::Int64)?);
    let (is_negative, most) =
        (graph.with_number("less_than", &places, 0.0)?, graph.number(DType::Int64, 64.0)?);
    let places = graph.binary("elementwise_min", &places, &most)?;
    let places = graph.select(&is_negative, &most, &places)?;
    let mut by = |kind: &str, x: &Value, power: fn(u32) -> i64| {
        let powers = graph.list(&Vec::from_iter((0..=64).map(power)))?;
        let powers = graph.gather(&powers, 0, &places)?;
        graph.binary(kind, x, &powers)
    };
    let shifted = match node.text("direction", "") {
        "LEFT" => by("elementwise_mul", &x, |places| 1i64.unbounded_shl(places))?,
        "RIGHT" => {
            // No int64 holds the last two powers.
            let most = by("elementwise_floordiv", &x, |places| 1 << places.min(62))?;
            by("elementwise_floordiv", &most, |places| if places > 62 { 2 } else { 1 })?
        }
        _ => return Err(node.unsupported("direction")),
    };
    graph.cast(&shifted, dtype)
}

fn with_alpha(graph: &mut Graph, node: &Node, kind: &str, default: f32) -> Outcome<Value> {
    graph.emit(Op::new(kind).attr("alpha", node.float("alpha", default)), &[("X", node.input(0)?)])
}

fn is_infinite(graph: &mut Graph, node: &Node) -> Outcome<Value> {
    let x = node.input(0)?;
    match (node.int("detect_negative", 1), node.int("detect_positive", 1)) {
        (0, 0) => graph.filled_like(x, DType::Bool, 0.0),
        (0, _) => graph.with_number("equal", x, f64::INFINITY),
        (_, 0) => graph.with_number("equal", x, f64::NEG_INFINITY),
        _ => graph.unary("isinf_v2", x),
    }
}

/// With `fmod`, it has the sign of the dividend.
fn remainder(graph: &mut Graph, node: &Node) -> Outcome<Value> {
    let (x, y) = (node.input(0)?, node.input(1)?);
    match (x.dtype.is_float(), node.flag("fmod")) {
        (false, false) => graph.binary("elementwise_mod", x, y),
        (false, true) => {
            let quotient = graph.binary("elementwise_div", x, y)?;
            let multiple = graph.mul(&quotient, y)?;
            graph.binary("elementwise_sub", x, &multiple)
        }
        (true, false) => graph.binary("remainder", x, y),
        (true, true) => {
            let (is_negative, size) = (graph.with_number("less_than", x, 0.0)?, graph.unary("abs", y)?);
            let negated = graph.affine(&size, -1.0, 0.0)?;
            let divisor = graph.select(&is_negative, &negated, &size)?;
            graph.binary("remainder", x, &divisor)
        }
    }
}

fn clip(graph: &mut Graph, node: &Node) -> Outcome<Value> {
    let mut x = node.input(0)?.clone();
    let number = |position: usize| node.optional(position)?.as_attr();
    if let (Some(low), Some(high)) = (number(1), number(2))
        && low <= high
        && x.dtype.is_float()
        && !x.is_known()
    {
        // In PyTorch, `clamp` passes a gradient at its bounds, and `relu6` does not.
        let op = Op::new("clip").attr("min", low).attr("max", high);
        return graph.emit(op.attr("inclusive", (low, high) != (0.0, 6.0)), &[("X", &x)]);
    }
    for (position, kind) in [(1, "elementwise_max"), (2, "elementwise_min")] {
        if let Some(bound) = node.optional(position) {
            let bound = graph.reshape(bound, &[])?;
            // A tie's gradient goes to the second operand, and PyTorch gives it to `x`.
            x = graph.binary(kind, &bound, &x)?;
        }
    }
    Ok(x)
}

fn power(graph: &mut Graph, node: &Node) -> Outcome<Value> {
    let (x, exponent) = (node.input(0)?, node.input(1)?);
    match exponent.as_attr() {
        _ if exponent.dtype.is_float() && !x.dtype.is_float() => {
            in_floats(graph, node, |graph, x| {
                let exponent = graph.cast(exponent, x.dtype)?;
                let power = graph.binary("elementwise_pow", x, &exponent)?;
                // A GPU may give a whole power as the number just below it.
                graph.with_number("elementwise_mul", &power, 1.0 + 2.0 * f64::EPSILON)
            })
        }
        Some(factor) if !x.is_known() && exponent.rank() <= x.rank() => {
            graph.emit(Op::new("pow").attr("factor", factor), &[("X", x)])
        }
        _ => {
            let exponent = graph.cast(exponent, x.dtype)?;
            graph.binary_op(Op::new("elementwise_pow").attr("finite_at_zero", true), x, &exponent)
        }
    }
}
