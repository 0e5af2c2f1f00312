//! Nodes that pick elements by position.

use super::math::named_dtype;
use super::shapes::count_steps;
use super::{Node, Rule, axes_of, one};
use crate::formats::import::Outcome;
use crate::formats::import::graph::Graph;
use crate::formats::import::size::{Size, replaced};
use crate::formats::import::value::{Value, wrap_axis};
use crate::ir::{DType, Op};

pub(super) const RULES: &[Rule] = &[
    one("Slice", "", slice),
    one("Gather", "axis", gather),
    one("GatherElements", "axis", |graph, node| {
        let x = node.input(0)?;
        let axis = x.axis(node.int("axis", 0))?;
        let indices = graph.wrap(node.input(1)?, x.shape[axis])?;
        graph.emit(Op::new("take_along_axis").attr("Axis", axis as i64), &[("Input", x), ("Index", &indices)])
    }),
    one("GatherND", "batch_dims", |graph, node| {
        let shared = usize::try_from(node.int("batch_dims", 0)).unwrap_or(usize::MAX);
        let (rows, positions) = merged_rows(graph, node.input(0)?, node.input(1)?, shared)?;
        graph.gather(&rows, 0, &positions)
    }),
    one("GroupedMatMul", "transB", grouped_product),
    one("Compress", "axis", compress),
    one("OneHot", "axis", one_hot),
    one("EyeLike", "dtype k", eye),
    one("ReverseSequence", "batch_axis time_axis", reverse_sequences),
    one("CenterCropPad", "axes", centre),
    one("Trilu", "upper", |graph, node| {
        let diagonal = node.optional(1).map_or(Ok(0), |diagonal| diagonal.only(Value::ints))?;
        let op = Op::new("tril_triu").attr("diagonal", diagonal).attr("lower", node.int("upper", 1) == 0);
        graph.emit(op, &[("X", node.input(0)?)])
    }),
    one("Pad", "mode", pad),
];

fn slice(graph: &mut Graph, node: &Node) -> Outcome<Value> {
    let (mut x, starts, ends) = (node.input(0)?.clone(), node.input(1)?.sizes()?, node.input(2)?.sizes()?);
    let axes = axes_of(&x, &node.optional(3).map_or(Ok((0..starts.len() as i64).collect()), Value::ints)?)?;
    let steps = node.optional(4).map_or(Ok(vec![1; starts.len()]), Value::ints)?;
    if [ends.len(), axes.len(), steps.len()] != [starts.len(); 3] {
        return Err("its starts, ends, axes and steps differ in length".to_owned());
    }
    for (entry, (&axis, &step)) in axes.iter().zip(&steps).enumerate() {
        let size = x.shape[axis];
        // Walking backwards, the last cell is the first place, and the end may lie before cell 0.
        let clamped = |place: Size, batch: i64, lowest: i64| {
            let (place, size) = (place.at(batch), size.at(batch));
            (if place < 0 { place + size } else { place }).max(lowest).min(size - i64::from(step < 0))
        };
        let start = Size::of(|batch| Some(clamped(starts[entry], batch, 0)))?;
        let end = |batch| clamped(ends[entry], batch, -i64::from(step < 0));
        let count = Size::of(|batch| count_steps(start.at(batch), end(batch), step))?;
        x = graph.strided(&x, axis, start, count, step)?;
    }
    Ok(x)
}

fn gather(graph: &mut Graph, node: &Node) -> Outcome<Value> {
    let x = node.input(0)?;
    let axis = x.axis(node.int("axis", 0))?;
    let indices = graph.wrap(node.input(1)?, x.shape[axis])?;
    let only = indices.only(Value::sizes).ok().filter(|_| indices.rank() == 0);
    match only.filter(|place| (0..x.shape[axis].at(1)).contains(&place.at(1))) {
        Some(place) => graph.cell(x, axis, place),
        None => graph.gather(x, axis, &indices),
    }
}

/// Merges the indexed axes into one, and each tuple of indices into a position along it.
/// The first `shared` axes of both are the same, and need no index.
pub(super) fn merged_rows(
    graph: &mut Graph,
    x: &Value,
    tuples: &Value,
    shared: usize,
) -> Outcome<(Value, Value)> {
    let last = tuples.axis(-1)?;
    let indexed = shared.saturating_add(tuples.fixed_size(last)? as usize);
    if shared > last || indexed > x.rank() || indexed == shared {
        return Err(format!("its indices do not fit `{}`", x.name));
    }
    let mut position = graph.size(Size::ZERO)?;
    let outside = graph.size(Size::from(-1))?;
    for (axis, &size) in x.shape[..indexed].iter().enumerate() {
        let cells = if axis < shared {
            let rows = graph.range(Size::ZERO, size, 1)?;
            graph.along(&rows, axis, last)?
        } else {
            let column = graph.cell(tuples, last, Size::from((axis - shared) as i64))?;
            graph.wrap(&column, size)?
        };
        if axis == 0 {
            position = cells;
            continue;
        }
        let size = graph.size(size)?;
        position = graph.mul(&position, &size)?;
        position = graph.add(&position, &cells)?;
        // An index beyond its own axis must fail the step, not land in a neighbouring row.
        let (above, below) =
            (graph.binary("greater_than", &cells, &outside)?, graph.binary("less_than", &cells, &size)?);
        let inside = graph.binary("logical_and", &above, &below)?;
        position = graph.select(&inside, &position, &outside)?;
    }
    let rows = graph.reshape(x, &[&[Size::product(&x.shape[..indexed])?], &x.shape[indexed..]].concat())?;
    Ok((rows, position))
}

/// Multiplies each row by every group's matrix and picks from that, which needs less memory than picking matrices.
fn grouped_product(graph: &mut Graph, node: &Node) -> Outcome<Value> {
    let products = graph.matmul(node.input(0)?, node.input(1)?, node.flag("transB"))?;
    let mut products = graph.transpose(&products, &[1, 0, 2])?;
    if let Some(bias) = node.optional(3) {
        products = graph.add(&products, bias)?;
    }
    let groups = graph.unsqueeze(node.input(2)?, node.input(2)?.rank())?;
    let (rows, positions) = merged_rows(graph, &products, &groups, 1)?;
    graph.gather(&rows, 0, &positions)
}

/// The condition must be a constant, since it decides a size.
fn compress(graph: &mut Graph, node: &Node) -> Outcome<Value> {
    let (x, condition) = (node.input(0)?, node.input(1)?.ints()?);
    let cells = graph
        .list(&Vec::from_iter((0..).zip(condition).filter(|&(_, keep)| keep != 0).map(|(cell, _)| cell)))?;
    if node.proto.attr("axis").is_some() {
        return graph.gather(x, x.axis(node.int("axis", 0))?, &cells);
    }
    let list = graph.reshape(x, &[Size::product(&x.shape)?])?;
    graph.gather(&list, 0, &cells)
}

/// An index out of range gives no hot element.
fn one_hot(graph: &mut Graph, node: &Node) -> Outcome<Value> {
    let (indices, depth, values) = (node.input(0)?, node.input(1)?, node.input(2)?);
    let depth =
        depth.only(Value::sizes).or_else(|_| depth.only(Value::reals).map(|depth| (depth as i64).into()))?;
    if values.shape != [Size::from(2)] {
        return Err(format!("`{}` must hold two values", values.name));
    }
    let axis = wrap_axis(node.int("axis", -1), indices.rank() + 1)?;
    let indices = graph.cast(indices, DType::Int64)?;
    let indices = graph.wrap(&indices, depth)?;
    let indices = graph.unsqueeze(&indices, axis)?;
    let places = graph.places(&replaced(&indices.shape, axis, &[depth]), axis)?;
    let is_hot = graph.binary("equal", &indices, &places)?;
    let (off, on) = (graph.cell(values, 0, Size::ZERO)?, graph.cell(values, 0, Size::ONE)?);
    graph.select(&is_hot, &on, &off)
}

fn eye(graph: &mut Graph, node: &Node) -> Outcome<Value> {
    let x = node.input(0)?;
    if x.rank() != 2 {
        return Err(format!("`{}` must be a matrix", x.name));
    }
    let (rows, columns) = (graph.places(&x.shape, 0)?, graph.places(&x.shape, 1)?);
    let (offsets, wanted) =
        (graph.binary("elementwise_sub", &columns, &rows)?, graph.size(node.int("k", 0).into())?);
    let diagonal = graph.binary("equal", &offsets, &wanted)?;
    graph.cast(&diagonal, named_dtype(node, "dtype", x.dtype)?)
}

fn reverse_sequences(graph: &mut Graph, node: &Node) -> Outcome<Value> {
    let x = node.input(0)?;
    let axes = axes_of(x, &[node.int("batch_axis", 1), node.int("time_axis", 0)])?;
    let lengths = graph.along(node.input(1)?, axes[0], x.rank())?;
    let (steps, last) =
        (graph.places(&x.shape, axes[1])?, graph.with_number("elementwise_sub", &lengths, 1.0)?);
    let (is_inside, mirrored) =
        (graph.binary("less_than", &steps, &lengths)?, graph.binary("elementwise_sub", &last, &steps)?);
    let sources = graph.select(&is_inside, &mirrored, &steps)?;
    let sources = graph.expand(&sources, &x.shape)?;
    graph.emit(Op::new("take_along_axis").attr("Axis", axes[1] as i64), &[("Input", x), ("Index", &sources)])
}

/// Crops or pads with zeros around the middle. An odd cell is lost or added at the end.
fn centre(graph: &mut Graph, node: &Node) -> Outcome<Value> {
    let (mut x, sizes) = (node.input(0)?.clone(), node.input(1)?.sizes()?);
    let axes = axes_of(&x, &node.ints("axes").unwrap_or((0..x.rank() as i64).collect()))?;
    if axes.len() != sizes.len() || sizes.iter().any(|size| size.at(1) < 0) {
        return Err("it needs a size for each axis".to_owned());
    }
    let zero = graph.number(x.dtype, 0.0)?;
    for (axis, size) in axes.into_iter().zip(sizes) {
        if size != x.shape[axis] {
            let excess = x.fixed_size(axis)? - size.fixed().ok_or("a size depends on the batch size")?;
            x = match excess {
                0.. => graph.slice(&x, axis, (excess / 2).into(), size)?,
                _ => graph.pad(&x, axis, [-excess / 2, excess / 2 - excess], &zero)?,
            };
        }
    }
    Ok(x)
}

fn pad(graph: &mut Graph, node: &Node) -> Outcome<Value> {
    let (mut x, pads) = (node.input(0)?.clone(), node.input(1)?.ints()?);
    let axes = axes_of(&x, &node.optional(3).map_or(Ok((0..x.rank() as i64).collect()), Value::ints)?)?;
    if pads.len() != 2 * axes.len() || pads.iter().any(|&pad| i32::try_from(pad).is_err()) {
        return Err("it needs two pads for each axis".to_owned());
    }
    let fill = match node.optional(2).filter(|fill| !fill.shape.contains(&Size::ZERO)) {
        Some(fill) => graph.reshape(fill, &[])?,
        None => graph.number(x.dtype, 0.0)?,
    };
    for (entry, &axis) in axes.iter().enumerate() {
        let (before, after) = (pads[entry], pads[axes.len() + entry]);
        if (before, after) == (0, 0) {
            continue;
        }
        if node.text("mode", "constant") == "constant" {
            // What is cropped may reach into the padding of the other side.
            x = graph.pad(&x, axis, [before, after], &fill)?;
            let size = Size { base: x.shape[axis].base + before.min(0) + after.min(0), ..x.shape[axis] };
            if size.at(1) < 0 {
                return Err(format!("it crops more than axis {axis} has"));
            }
            x = graph.slice(&x, axis, (-before.min(0)).into(), size)?;
            continue;
        }
        let size = x.fixed_size(axis)? + before.min(0) + after.min(0);
        if size < 1 {
            return Err(format!("it leaves nothing of axis {axis}"));
        }
        x = graph.slice(&x, axis, (-before.min(0)).into(), size.into())?;
        let (before, after) = (before.max(0), after.max(0));
        let count = before + size + after;
        x = match node.text("mode", "constant") {
            "edge" => graph.pick(&x, axis, count, |place| (place - before).clamp(0, size - 1))?,
            "wrap" => graph.pick(&x, axis, count, |place| (place - before).rem_euclid(size))?,
            "reflect" => graph.pick(&x, axis, count, |place| {
                let period = (2 * size - 2).max(1);
                let cell = (place - before).rem_euclid(period);
                cell.min(period - cell)
            })?,
            _ => return Err(node.unsupported("mode")),
        };
    }
    Ok(x)
}
