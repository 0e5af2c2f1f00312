//! Folds, scans and orders along axes.

use super::arithmetic::scaled;
use super::{Call, Rule, apply, longs, many, one};
use crate::formats::import::Outcome;
use crate::formats::import::graph::Graph;
use crate::formats::import::size::{Size, replaced};
use crate::formats::import::value::Value;
use crate::ir::{DType, Op};

pub(super) const RULES: &[Rule] = &[
    one("sum sum.dim_IntList", |graph, call| fold(graph, call, "reduce_sum")),
    one("mean mean.dim", |graph, call| fold(graph, call, "reduce_mean")),
    one("prod prod.dim_int", |graph, call| fold(graph, call, "reduce_prod")),
    one("amax max", |graph, call| fold(graph, call, "reduce_amax")),
    one("amin min", |graph, call| fold(graph, call, "reduce_amin")),
    one("any any.dim any.dims", |graph, call| quantify(graph, call, "reduce_any")),
    one("all all.dim all.dims", |graph, call| quantify(graph, call, "reduce_all")),
    one("logsumexp", |graph, call| {
        let x = call.promoted(graph)?;
        by_rows(graph, &x, (&call.axes(&x)?, call.flag("keepdim")), |graph, rows| {
            apply(graph, Op::new("logsumexp").attr("axis", vec![-1]), rows)
        })
    }),
    one("linalg_vector_norm", |graph, call| {
        let (x, order) = (call.promoted(graph)?, call.float("ord")?);
        norm(graph, &x, (&call.axes(&x)?, call.flag("keepdim")), order)
    }),
    many("var.correction std.correction var_mean.correction std_mean.correction", spread),
    one("argmax argmin", |graph, call| {
        let kind = if call.name() == "argmax" { "arg_max" } else { "arg_min" };
        by_rows(graph, call.x()?, (&call.axes(call.x()?)?, call.flag("keepdim")), |graph, rows| {
            place_of(graph, kind, rows, rows.rank() - 1, false)
        })
    }),
    one("_cdist_forward", |graph, call| {
        call.ignore(&["compute_mode"]);
        let (x, y) = (call.x()?, call.tensor("x2")?);
        let (x, y) = (graph.unsqueeze(x, x.axis(-1)?)?, graph.unsqueeze(y, y.axis(-2)?)?);
        let differences = graph.binary("elementwise_sub", &x, &y)?;
        norm(graph, &differences, (&[differences.rank() - 1], false), call.float("p")?)
    }),
    many("max.dim min.dim", extreme_with_place),
    one("cumsum", |graph, call| scan(graph, call, "axis")),
    one("logcumsumexp", |graph, call| scan(graph, call, "axis")),
    one("cumprod", |graph, call| scan(graph, call, "dim")),
    many("topk", |graph, call| {
        // The result is in order whether or not that is asked for.
        call.ignore(&["sorted"]);
        ranked(
            graph,
            call,
            Op::new("top_k_v2").attr("k", call.int("k")?).attr("largest", call.flag("largest")),
        )
    }),
    many("sort sort.stable", |graph, call| {
        call.ignore(&["stable"]);
        ranked(graph, call, Op::new("argsort").attr("descending", call.flag("descending")))
    }),
    one("searchsorted.Tensor bucketize.Tensor", |graph, call| {
        let sorted = call.tensor("sorted_sequence").or(call.tensor("boundaries"))?;
        let wider = |x: &Value| (x.dtype.is_float(), x.dtype.size(), x.dtype);
        let dtype = wider(sorted).max(wider(call.tensor("self")?)).2;
        let (sorted, values) = (graph.cast(sorted, dtype)?, call.operand(graph, "self", dtype)?);
        let op = Op::new("searchsorted").attr("right", call.flag("right") || call.text("side") == "right");
        graph.emit(
            op.attr("out_int32", call.flag("out_int32")),
            &[("SortedSequence", &sorted), ("Values", &values)],
        )
    }),
];

fn fold(graph: &mut Graph, call: &Call, kind: &str) -> Outcome<Value> {
    let dtype = call.dtype()?;
    let x = graph.cast(call.x()?, if dtype == DType::Bool { DType::Int32 } else { dtype })?;
    let result = graph.reduce(kind, &x, &call.axes(&x)?, call.flag("keepdim"))?;
    graph.cast(&result, dtype)
}

fn quantify(graph: &mut Graph, call: &Call, kind: &str) -> Outcome<Value> {
    let x = graph.cast(call.x()?, DType::Bool)?;
    // Here alone, an empty list means no axis.
    let axes = if call.list("dim").is_ok_and(<[_]>::is_empty) { Vec::new() } else { call.axes(&x)? };
    let result = graph.reduce(kind, &x, &axes, call.flag("keepdim"))?;
    graph.cast(&result, call.dtype()?)
}

/// The axes to fold, and whether they stay with a size of 1.
type Along<'a> = (&'a [usize], bool);

/// Makes the axes one last axis, which `fold` takes away.
fn by_rows(
    graph: &mut Graph,
    x: &Value,
    (axes, keeps): Along,
    fold: impl FnOnce(&mut Graph, &Value) -> Outcome<Value>,
) -> Outcome<Value> {
    let others = Vec::from_iter((0..x.rank()).filter(|axis| !axes.contains(axis)));
    let moved = graph.transpose(x, &[&others[..], axes].concat())?;
    let (outer, inner) = moved.shape.split_at(others.len());
    let rows = graph.reshape(&moved, &[outer, &[Size::product(inner)?]].concat())?;
    let result = fold(graph, &rows)?;
    let size =
        |axis: usize| if axes.contains(&axis) { keeps.then_some(Size::ONE) } else { Some(x.shape[axis]) };
    graph.reshape(&result, &Vec::from_iter((0..x.rank()).filter_map(size)))
}

/// Where the norm is 0, so is its gradient.
fn norm(graph: &mut Graph, x: &Value, (axes, keeps): Along, order: f64) -> Outcome<Value> {
    if axes.is_empty() && order != 0.0 {
        return graph.unary("abs", x);
    }
    match order {
        2.0 => apply(graph, Op::new("frobenius_norm").attr("dim", longs(axes)).attr("keep_dim", keeps), x),
        f64::INFINITY | f64::NEG_INFINITY => {
            let sizes = graph.unary("abs", x)?;
            graph.reduce(if order > 0.0 { "reduce_amax" } else { "reduce_amin" }, &sizes, axes, keeps)
        }
        _ => by_rows(graph, x, (axes, keeps), |graph, rows| {
            apply(graph, Op::new("p_norm").attr("porder", order as f32).attr("epsilon", 0.0f32), rows)
        }),
    }
}

/// The variance or the deviation, and then the mean if that is asked for.
fn spread(graph: &mut Graph, call: &Call) -> Outcome<Vec<Value>> {
    let (dtype, keeps) = (call.dtype()?, call.flag("keepdim"));
    let x = graph.cast(call.x()?, dtype.widened())?;
    let axes = call.axes(&x)?;
    let count: i64 = axes.iter().map(|&axis| x.shape[axis].base).product();
    let freedom = (count as f64 - call.float_or("correction", 1.0)?).max(0.0);
    let mean = graph.reduce("reduce_mean", &x, &axes, true)?;
    let centred = graph.binary("elementwise_sub", &x, &mean)?;
    let spread = if call.name().starts_with("std") {
        norm(graph, &centred, (&axes, keeps), 2.0)
            .and_then(|length| scaled(graph, &length, freedom.sqrt().recip()))?
    } else {
        let squares = graph.unary("square", &centred)?;
        graph
            .reduce("reduce_sum", &squares, &axes, keeps)
            .and_then(|sum| scaled(graph, &sum, freedom.recip()))?
    };
    let mut results = vec![graph.cast(&spread, dtype)?];
    if call.name().ends_with("mean") {
        results.push(graph.reshape(&mean, &spread.shape).and_then(|mean| graph.cast(&mean, dtype))?);
    }
    Ok(results)
}

fn place_of(graph: &mut Graph, kind: &str, x: &Value, axis: usize, keeps: bool) -> Outcome<Value> {
    let x = graph.cast(x, if x.dtype == DType::Bool { DType::Int32 } else { x.dtype })?;
    apply(graph, Op::new(kind).attr("axis", axis as i64).attr("keepdims", keeps), &x)
}

/// Of elements that tie, the first gets the whole gradient.
fn extreme_with_place(graph: &mut Graph, call: &Call) -> Outcome<Vec<Value>> {
    let (x, keeps) = (call.x()?, call.flag("keepdim"));
    let (rows, axis) = (with_an_axis(graph, x)?, call.axis("dim", x)?);
    let place = place_of(graph, &format!("arg_{}", call.name()), &rows, axis, true)?;
    let op = Op::new("take_along_axis").attr("Axis", axis as i64);
    let value = graph.emit(op, &[("Input", &rows), ("Index", &place)])?;
    let shape = if keeps && x.rank() > 0 { place.shape.clone() } else { replaced(&place.shape, axis, &[]) };
    [value, place].iter().map(|result| graph.reshape(result, &shape)).collect()
}

pub(super) fn with_an_axis(graph: &mut Graph, x: &Value) -> Outcome<Value> {
    if x.rank() == 0 { graph.unsqueeze(x, 0) } else { Ok(x.clone()) }
}

fn scan(graph: &mut Graph, call: &Call, attr: &str) -> Outcome<Value> {
    let x = call.promoted(graph)?;
    let op = Op::new(call.name()).attr(attr, call.axis("dim", &x)? as i64);
    if x.rank() == 0 { Ok(x) } else { apply(graph, op, &x) }
}

fn ranked(graph: &mut Graph, call: &Call, op: Op) -> Outcome<Vec<Value>> {
    let x = call.x()?;
    let rows = with_an_axis(graph, x)?;
    let results =
        graph.emit_pair(op.attr("axis", call.axis("dim", x)? as i64), &rows, "Indices", DType::Int64)?;
    if x.rank() == 0 {
        results.iter().map(|result| graph.reshape(result, &[])).collect()
    } else {
        Ok(results)
    }
}
