//! Elementwise nodes and reductions.

use super::{Node, Rule, axes_of, one};
use crate::formats::import::Outcome;
use crate::formats::import::graph::Graph;
use crate::formats::import::size::Size;
use crate::formats::import::value::Value;
use crate::formats::onnx::tensor::dtype_of;
use crate::ir::{DType, Op};

const REDUCING: &str = "axes keepdims noop_with_empty_axes";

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
    one("Neg", "", |graph, node| graph.with_number("elementwise_mul", node.input(0)?, -1.0)),
    one("IsInf", "detect_negative detect_positive", is_infinite),
    one("Clip", "", clip),
    one("Elu", "alpha", |graph, node| with_alpha(graph, node, "elu", 1.0)),
    one("LeakyRelu", "alpha", |graph, node| with_alpha(graph, node, "leaky_relu", 0.01)),
    one("Selu", "alpha gamma", |graph, node| {
        let elu = with_alpha(graph, node, "elu", 1.673_263_2)?;
        graph.affine(&elu, node.float("gamma", 1.050_701), 0.0)
    }),
    one("HardSigmoid", "alpha beta", |graph, node| {
        let op = Op::new("hard_sigmoid").attr("slope", node.float("alpha", 0.2));
        graph.emit(op.attr("offset", node.float("beta", 0.5)), &[("X", node.input(0)?)])
    }),
    one("Gelu", "approximate", |graph, node| {
        let op = Op::new("gelu").attr("approximate", node.text("approximate", "none") == "tanh");
        graph.emit(op, &[("X", node.input(0)?)])
    }),
    one("Swish", "alpha", |graph, node| {
        let scaled = graph.affine(node.input(0)?, node.float("alpha", 1.0), 0.0)?;
        let gate = graph.unary("sigmoid", &scaled)?;
        graph.mul(node.input(0)?, &gate)
    }),
    one("Mish", "", |graph, node| {
        let softplus = graph.unary("softplus", node.input(0)?)?;
        let gate = graph.unary("tanh", &softplus)?;
        graph.mul(node.input(0)?, &gate)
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
    one("Max", "", |graph, node| chain(graph, node, "elementwise_max")),
    one("Min", "", |graph, node| chain(graph, node, "elementwise_min")),
    one("Equal", "", |graph, node| chain(graph, node, "equal")),
    one("Less", "", |graph, node| chain(graph, node, "less_than")),
    one("LessOrEqual", "", |graph, node| chain(graph, node, "less_equal")),
    one("Greater", "", |graph, node| chain(graph, node, "greater_than")),
    one("GreaterOrEqual", "", |graph, node| chain(graph, node, "greater_equal")),
    one("And", "", |graph, node| chain(graph, node, "logical_and")),
    one("Or", "", |graph, node| chain(graph, node, "logical_or")),
    one("Xor", "", |graph, node| chain(graph, node, "logical_xor")),
    one("Mean", "", |graph, node| {
        let sum = chain(graph, node, "elementwise_add")?;
        graph.with_number("elementwise_div", &sum, node.inputs.len() as f64)
    }),
    one("Mod", "fmod", remainder),
    one("Pow", "", power),
    one("Where", "", |graph, node| graph.select(node.input(0)?, node.input(1)?, node.input(2)?)),
    one("Cast", "to saturate round_mode", |graph, node| {
        let code = node.int("to", 0);
        let dtype = i32::try_from(code).ok().and_then(dtype_of);
        graph.cast(node.input(0)?, dtype.ok_or_else(|| format!("halfpass lacks the element type {code}"))?)
    }),
    one("CastLike", "saturate round_mode", |graph, node| graph.cast(node.input(0)?, node.input(1)?.dtype)),
    one("ReduceSum", REDUCING, |graph, node| reduce(graph, node, "reduce_sum", node.input(0)?)),
    one("ReduceMean", REDUCING, |graph, node| reduce(graph, node, "reduce_mean", node.input(0)?)),
    one("ReduceMax", REDUCING, |graph, node| reduce(graph, node, "reduce_max", node.input(0)?)),
    one("ReduceMin", REDUCING, |graph, node| reduce(graph, node, "reduce_min", node.input(0)?)),
    one("ReduceL1", REDUCING, |graph, node| sum_of(graph, node, "abs")),
    one("ReduceSumSquare", REDUCING, |graph, node| sum_of(graph, node, "square")),
    one("ReduceL2", REDUCING, |graph, node| {
        let sum = sum_of(graph, node, "square")?;
        graph.unary("sqrt", &sum)
    }),
    one("ReduceProd", REDUCING, product),
    one("ArgMax", "axis keepdims select_last_index", |graph, node| extreme_place(graph, node, "arg_max")),
    one("ArgMin", "axis keepdims select_last_index", |graph, node| extreme_place(graph, node, "arg_min")),
    one("CumSum", "exclusive reverse", |graph, node| {
        let x = node.input(0)?;
        let op = Op::new("cumsum").attr("axis", x.axis(node.input(1)?.only(Value::ints)?)? as i64);
        graph.emit(
            op.attr("exclusive", node.flag("exclusive")).attr("reverse", node.flag("reverse")),
            &[("X", x)],
        )
    }),
];

/// Combines all inputs from left to right.
fn chain(graph: &mut Graph, node: &Node, kind: &str) -> Outcome<Value> {
    let mut rest = node.inputs.iter().skip(1).flatten();
    rest.try_fold(node.input(0)?.clone(), |result, input| graph.binary(kind, &result, input))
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

fn remainder(graph: &mut Graph, node: &Node) -> Outcome<Value> {
    node.without("fmod")?;
    if node.input(0)?.dtype.is_float() {
        return Err("halfpass translates the remainder of integers only".to_owned());
    }
    chain(graph, node, "elementwise_mod")
}

fn clip(graph: &mut Graph, node: &Node) -> Outcome<Value> {
    let mut x = node.input(0)?.clone();
    let number = |position: usize| node.optional(position)?.as_attr();
    if let (Some(low), Some(high)) = (number(1), number(2))
        && low <= high
        && x.dtype.is_float()
        && !x.is_known()
    {
        return graph.emit(Op::new("clip").attr("min", low).attr("max", high), &[("X", &x)]);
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
            Err("it raises integers to a floating power".to_owned())
        }
        Some(factor) if !x.is_known() && exponent.rank() <= x.rank() => {
            graph.emit(Op::new("pow").attr("factor", factor), &[("X", x)])
        }
        _ => {
            let exponent = graph.cast(exponent, x.dtype)?;
            graph.binary("elementwise_pow", x, &exponent)
        }
    }
}

fn reduced_axes(node: &Node) -> Outcome<Vec<usize>> {
    let x = node.input(0)?;
    match node.ints_or_input("axes", 1)?.unwrap_or_default() {
        axes if axes.is_empty() && !node.flag("noop_with_empty_axes") => Ok((0..x.rank()).collect()),
        axes => axes_of(x, &axes),
    }
}

fn reduce(graph: &mut Graph, node: &Node, kind: &str, x: &Value) -> Outcome<Value> {
    let kind = match (kind, x.dtype) {
        ("reduce_max", DType::Bool) => "reduce_any",
        ("reduce_min", DType::Bool) => "reduce_all",
        _ => kind,
    };
    let result = graph.reduce(kind, x, &reduced_axes(node)?, node.int("keepdims", 1) != 0)?;
    graph.cast(&result, x.dtype)
}

fn sum_of(graph: &mut Graph, node: &Node, function: &str) -> Outcome<Value> {
    let terms = graph.unary(function, node.input(0)?)?;
    reduce(graph, node, "reduce_sum", &terms)
}

/// Multiplies the cells of short axes, such as the sizes in a shape.
fn product(graph: &mut Graph, node: &Node) -> Outcome<Value> {
    const LONGEST: i64 = 64;
    let (mut x, axes) = (node.input(0)?.clone(), reduced_axes(node)?);
    for &axis in &axes {
        let size = x.fixed_size(axis)?;
        if !(1..=LONGEST).contains(&size) {
            return Err(format!("it multiplies {size} cells, and halfpass translates 1 to {LONGEST}"));
        }
        let mut product = graph.slice(&x, axis, Size::ZERO, Size::ONE)?;
        for place in 1..size {
            let factor = graph.slice(&x, axis, place.into(), Size::ONE)?;
            product = graph.mul(&product, &factor)?;
        }
        x = product;
    }
    let kept = (0..x.rank()).filter(|axis| node.int("keepdims", 1) != 0 || !axes.contains(axis));
    graph.reshape(&x, &Vec::from_iter(kept.map(|axis| x.shape[axis])))
}

fn extreme_place(graph: &mut Graph, node: &Node, kind: &str) -> Outcome<Value> {
    node.without("select_last_index")?;
    let x = node.input(0)?;
    let op = Op::new(kind).attr("axis", x.axis(node.int("axis", 0))? as i64);
    graph.emit(op.attr("keepdims", node.int("keepdims", 1) != 0), &[("X", x)])
}
