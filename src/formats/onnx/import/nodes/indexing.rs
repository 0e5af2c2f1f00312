//! Nodes that pick elements by position.

use std::collections::HashMap;

use super::shapes::count_steps;
use super::{Node, Rule, axes_of, one};
use crate::formats::import::Outcome;
use crate::formats::import::graph::Graph;
use crate::formats::import::size::Size;
use crate::formats::import::value::Value;
use crate::ir::Op;

pub(super) const RULES: &[Rule] = &[
    one("Slice", "", slice),
    one("Gather", "axis", gather),
    one("GatherElements", "axis", |graph, node| {
        let x = node.input(0)?;
        let axis = x.axis(node.int("axis", 0))?;
        let indices = graph.wrap(node.input(1)?, x.shape[axis])?;
        graph.emit(Op::new("take_along_axis").attr("Axis", axis as i64), &[("Input", x), ("Index", &indices)])
    }),
    one("GatherND", "batch_dims", gather_nd),
    one("ScatterND", "reduction", scatter_nd),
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
fn gather_nd(graph: &mut Graph, node: &Node) -> Outcome<Value> {
    let (x, tuples) = (node.input(0)?, node.input(1)?);
    let last = tuples.axis(-1)?;
    let shared = usize::try_from(node.int("batch_dims", 0)).unwrap_or(usize::MAX);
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
    graph.gather(&rows, 0, &position)
}

/// With known indices, each row of the result is a known row of either the input or the updates.
fn scatter_nd(graph: &mut Graph, node: &Node) -> Outcome<Value> {
    let (x, tuples, updates) = (node.input(0)?, node.input(1)?, node.input(2)?);
    if node.text("reduction", "none") != "none" {
        return Err(node.unsupported("reduction"));
    }
    let last = tuples.axis(-1)?;
    let indexed = tuples.fixed_size(last)? as usize;
    if !tuples.is_known() || !(1..=x.rank()).contains(&indexed) {
        return Err(format!("its indices `{}` must be constants that fit `{}`", tuples.name, x.name));
    }
    let sizes: Vec<i64> = (0..indexed).map(|axis| x.fixed_size(axis)).collect::<Outcome<_>>()?;
    let (rows, count) = (Size::product(&x.shape[..indexed])?, Size::product(&tuples.shape[..last])?);
    let mut replacements = HashMap::new();
    for update in 0..count.base {
        let row = sizes.iter().enumerate().try_fold(0, |row, (axis, &size)| {
            let cell = tuples.element(update as usize * indexed + axis)?.size()?.fixed()?;
            (-size..size).contains(&cell).then(|| row * size + cell.rem_euclid(size))
        });
        replacements.insert(row.ok_or("an index is out of range")?, rows.base + update);
    }
    let mut as_rows =
        |value: &Value, rows: Size| graph.reshape(value, &[&[rows], &x.shape[indexed..]].concat());
    let parts = [as_rows(x, rows)?, as_rows(updates, count)?];
    let both = graph.concat(&parts, 0)?;
    let picked = graph.pick(&both, 0, rows.base, |row| replacements.get(&row).copied().unwrap_or(row))?;
    graph.reshape(&picked, &x.shape)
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
        let size = x.fixed_size(axis)? + before.min(0) + after.min(0);
        if size < 1 {
            return Err(format!("it leaves nothing of axis {axis}"));
        }
        x = graph.slice(&x, axis, (-before.min(0)).into(), size.into())?;
        let (before, after) = (before.max(0), after.max(0));
        let count = before + size + after;
        x = match node.text("mode", "constant") {
            "constant" => graph.pad(&x, axis, [before, after], &fill)?,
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
