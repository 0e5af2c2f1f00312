//! Constants, ranges and random numbers.
//!
//! All but single numbers are left to a step. Folding a mask would cost more, for each new length, than computing it.

use super::arithmetic::scaled;
use super::{Call, Rule, apply, one};
use crate::formats::import::Outcome;
use crate::formats::import::graph::Graph;
use crate::formats::import::size::Size;
use crate::formats::import::value::{Contents, Element, Value};
use crate::ir::{DType, Op};

pub(super) const RULES: &[Rule] = &[
    one("scalar_tensor", |graph, call| call.operand(graph, "s", call.dtype()?)),
    one("full full_like", |graph, call| {
        let number = call.operand(graph, "fill_value", call.dtype()?)?;
        spread(graph, &number, &shape(call)?)
    }),
    one("empty.memory_format empty_like empty_strided empty_permuted", |graph, call| {
        call.ignore(&["stride", "physical_layout"]);
        let zero = graph.number(call.dtype()?, 0.0)?;
        spread(graph, &zero, &shape(call)?)
    }),
    one("arange arange.start arange.start_step", range),
    one("lift_fresh_copy", |graph, call| match call.x()? {
        x if x.has_one_element() => Ok(x.clone()),
        x => computed(graph, x),
    }),
    one("rand rand_like uniform", |graph, call| {
        let op = Op::new("uniform_random").attr("min", call.float_or("from", 0.0)? as f32);
        draw(graph, call, op.attr("max", call.float_or("to", 1.0)? as f32))
    }),
    one("randn randn_like normal_functional", |graph, call| {
        let op = Op::new("gaussian_random").attr("mean", call.float_or("mean", 0.0)? as f32);
        draw(graph, call, op.attr("std", call.float_or("std", 1.0)? as f32))
    }),
    one("randint randint.low randint_like randint_like.low_dtype", |graph, call| {
        let op = Op::new("randint").attr("low", call.int_or("low", 0)?).attr("high", call.int("high")?);
        let drawn = graph.emit(op.attr("shape", declared(&shape(call)?)), &[])?;
        graph.cast(&drawn, call.dtype()?)
    }),
    one("randperm", |graph, call| {
        let op = Op::new("uniform_random").attr("shape", vec![call.int("n")?]).attr("dtype", DType::Fp64);
        let keys = graph.emit(op, &[])?;
        let order = graph.emit_pair(Op::new("argsort"), &keys, "Indices", DType::Int64)?;
        graph.cast(&order[1], call.dtype()?)
    }),
    one("bernoulli bernoulli.p bernoulli.Tensor", |graph, call| {
        let (x, dtype) = (call.x()?, if call.dtype()? == DType::Fp64 { DType::Fp64 } else { DType::Fp32 });
        let chance = call.operand(graph, if call.has("p") { "p" } else { "self" }, dtype)?;
        let chance = spread(graph, &chance, &x.shape)?;
        apply(graph, Op::new("bernoulli"), &chance).and_then(|drawn| graph.cast(&drawn, call.dtype()?))
    }),
    one("native_dropout", |graph, call| {
        let op = Op::new("dropout").attr("dropout_prob", call.float("p")? as f32);
        match call.has("train") && !call.flag("train") {
            true => Ok(call.x()?.clone()),
            false => apply(graph, dropout(op), call.x()?),
        }
    }),
];

pub(super) fn dropout(op: Op) -> Op {
    op.attr("dropout_implementation", "upscale_in_train")
}

/// The same value, of which nothing is folded.
fn computed(graph: &mut Graph, x: &Value) -> Outcome<Value> {
    graph.place(x)?;
    Ok(Value { contents: Contents::Computed, ..x.clone() })
}

/// [`Graph::expand`] without folding.
pub(super) fn spread(graph: &mut Graph, x: &Value, shape: &[Size]) -> Outcome<Value> {
    if shape.iter().all(|&size| size == Size::ONE) || !x.is_known() {
        return graph.expand(x, shape);
    }
    match x.as_attr() {
        Some(number) => {
            let op = Op::new("fill_constant").attr("shape", declared(shape)).attr("value", number);
            graph.emit(op.attr("dtype", x.dtype), &[])
        }
        None => computed(graph, x).and_then(|x| graph.expand(&x, shape)),
    }
}

fn shape(call: &Call) -> Outcome<Vec<Size>> {
    call.optional("self").map_or_else(|| call.sizes("size"), |model| Ok(model.shape.clone()))
}

fn declared(shape: &[Size]) -> Vec<i64> {
    shape.iter().map(|size| size.declared()).collect()
}

fn draw(graph: &mut Graph, call: &Call, op: Op) -> Outcome<Value> {
    graph.emit(op.attr("shape", declared(&shape(call)?)).attr("dtype", call.dtype()?), &[])
}

/// The int64s from `start`, `step` apart.
pub(super) fn counting(graph: &mut Graph, start: i64, count: i64, step: i64) -> Outcome<Value> {
    graph.range(start.into(), count.into(), step).and_then(|range| computed(graph, &range))
}

fn range(graph: &mut Graph, call: &Call) -> Outcome<Value> {
    let (start, step, dtype) = (call.float_or("start", 0.0)?, call.float_or("step", 1.0)?, call.dtype()?);
    let count = ((call.float("end")? - start) / step).ceil().max(0.0) as i64;
    if start.fract() == 0.0 && step.fract() == 0.0 {
        return counting(graph, start as i64, count, step as i64).and_then(|whole| graph.cast(&whole, dtype));
    }
    let term = |place: &[usize]| Some(Element::Float(start + place[0] as f64 * step));
    match graph.fold(dtype, &[count.into()], term) {
        Some(terms) => computed(graph, &terms),
        None => {
            let places = counting(graph, 0, count, 1).and_then(|whole| graph.cast(&whole, DType::Fp64))?;
            let offsets = scaled(graph, &places, step)?;
            graph.with_number("elementwise_add", &offsets, start).and_then(|terms| graph.cast(&terms, dtype))
        }
    }
}
