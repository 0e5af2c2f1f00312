//! Reads and writes at places that tensors name.

use super::creation::spread;
use super::reductions::with_an_axis;
use super::shapes::inverse;
use super::{Call, DATA_DEPENDENT, Rule, detach, one};
use crate::formats::import::Outcome;
use crate::formats::import::graph::Graph;
use crate::formats::import::size::{Size, broadcast, with_rank};
use crate::formats::import::value::Value;
use crate::ir::{DType, Op};

pub(super) const RULES: &[Rule] = &[
    one("embedding", embedding),
    one("index_select", |graph, call| {
        let x = call.x()?;
        let (rows, index) = (with_an_axis(graph, x)?, with_an_axis(graph, call.tensor("index")?)?);
        let picked = graph.gather(&rows, call.axis("dim", x)?, &index)?;
        if x.rank() == 0 { graph.reshape(&picked, &[]) } else { Ok(picked) }
    }),
    one("gather", |graph, call| {
        let (axis, index) = (call.axis("dim", call.x()?)?, call.tensor("index")?);
        let (x, places) = (with_an_axis(graph, call.x()?)?, with_an_axis(graph, index)?);
        let x = corner(graph, &x, &places.shape, Some(axis))?;
        let taken = graph.emit(
            Op::new("take_along_axis").attr("Axis", axis as i64),
            &[("Input", &x), ("Index", &places)],
        )?;
        graph.reshape(&taken, &index.shape)
    }),
    one(
        "scatter.src scatter.value scatter.reduce scatter.value_reduce scatter_add scatter_reduce.two",
        scatter,
    ),
    one("index.Tensor _unsafe_index.Tensor", index),
    one("index_put _unsafe_index_put", index_put),
    one("masked_scatter", masked_scatter),
    one("index_fill.int_Scalar index_fill.int_Tensor", |graph, call| {
        // By a mask, so that a place which is named twice counts once.
        let (x, index) = (with_an_axis(graph, call.x()?)?, with_an_axis(graph, call.tensor("index")?)?);
        let (axis, [no, yes]) =
            (call.axis("dim", &x)?, [0.0, 1.0].map(|flag| graph.number(DType::Int32, flag)));
        let (none, all) = (spread(graph, &no?, &x.shape[axis..=axis])?, spread(graph, &yes?, &index.shape)?);
        let marks =
            graph.emit(Op::new("index_put"), &[("x", &none), ("value", &all), ("indices", &index)])?;
        let mask = graph.cast(&marks, DType::Bool).and_then(|mask| graph.along(&mask, axis, x.rank()))?;
        let filled =
            call.operand(graph, "value", x.dtype).and_then(|value| graph.select(&mask, &value, &x))?;
        graph.reshape(&filled, &call.x()?.shape)
    }),
];

/// The row at `padding_idx` is read like any other, but gets no gradient.
fn embedding(graph: &mut Graph, call: &Call) -> Outcome<Value> {
    let (table, ids, padding) = (call.tensor("weight")?, call.tensor("indices")?, call.int("padding_idx")?);
    let rows = graph.gather(table, 0, ids)?;
    if padding < 0 || !call.has_gradient(table) {
        return Ok(rows);
    }
    let is_padding = graph.with_number("equal", ids, padding as f64)?;
    let (is_padding, fixed) = (graph.unsqueeze(&is_padding, ids.rank())?, detach(graph, &rows)?);
    graph.select(&is_padding, &fixed, &rows)
}

/// The first cells of each axis but one, as many as `shape` has.
fn corner(graph: &mut Graph, x: &Value, shape: &[Size], whole: Option<usize>) -> Outcome<Value> {
    let mut cut = shape.iter().enumerate().take(x.rank()).filter(|(axis, _)| Some(*axis) != whole);
    cut.try_fold(x.clone(), |x, (axis, &count)| graph.slice(&x, axis, Size::ZERO, count))
}

fn scatter(graph: &mut Graph, call: &Call) -> Outcome<Value> {
    let (given, axis) = (call.x()?, call.axis("dim", call.x()?)?);
    let (x, index) = (with_an_axis(graph, given)?, with_an_axis(graph, call.tensor("index")?)?);
    let reduction = match call.text("reduce") {
        "" if call.name() == "scatter" => "assign",
        "" | "sum" => "add",
        "prod" | "multiply" => "mul",
        other => other,
    };
    let source = call.operand(graph, if call.has("src") { "src" } else { "value" }, x.dtype)?;
    let source = match source.rank() {
        0 => spread(graph, &source, &index.shape)?,
        _ => corner(graph, &source, &index.shape, None)?,
    };
    let op = Op::new("put_along_axis").attr("Axis", axis as i64).attr("Reduce", reduction);
    let op = op.attr("Include_self", !call.has("include_self") || call.flag("include_self"));
    let result = graph.emit(op, &[("Input", &x), ("Index", &index), ("Value", &source)])?;
    graph.reshape(&result, &given.shape)
}

/// Indexing by tensors, as NumPy has it: a tensor with its indexed axes first, and tuples of places in those.
struct Tuples {
    order: Vec<usize>,
    moved: Value,
    /// The indices, broadcast against each other.
    indices: Vec<Value>,
    /// How many other axes come before those of the indices in the result.
    leading: usize,
}

impl Tuples {
    fn of(graph: &mut Graph, call: &Call) -> Outcome<Self> {
        let given =
            call.list("indices")?.iter().enumerate().filter_map(|(axis, item)| Some((axis, item.tensor()?)));
        let (axes, indices): (Vec<usize>, Vec<&Value>) = given.unzip();
        if axes.is_empty() || indices.iter().any(|index| matches!(index.dtype, DType::Bool | DType::Uint8)) {
            return Err(DATA_DEPENDENT.to_owned());
        }
        let shape = indices.iter().try_fold(Vec::new(), |shape, index| broadcast(&shape, &index.shape))?;
        let mut widen =
            |index| graph.cast(index, DType::Int64).and_then(|index| spread(graph, &index, &shape));
        let indices = indices.into_iter().map(&mut widen).collect::<Outcome<_>>()?;
        let others = (0..call.x()?.rank()).filter(|axis| !axes.contains(axis));
        let order = Vec::from_iter(axes.iter().copied().chain(others));
        let are_adjacent = axes.windows(2).all(|pair| pair[0] + 1 == pair[1]);
        let leading = if are_adjacent { axes[0] } else { 0 };
        Ok(Self { moved: graph.transpose(call.x()?, &order)?, order, indices, leading })
    }

    /// The shape of what is picked from `moved`.
    fn picked(&self) -> Vec<Size> {
        [&self.indices[0].shape, &self.moved.shape[self.indices.len()..]].concat()
    }

    /// The order of those axes in PyTorch's result.
    fn result_order(&self) -> Vec<usize> {
        let (own, end) = (self.indices[0].rank(), self.picked().len());
        (own..own + self.leading).chain(0..own).chain(own + self.leading..end).collect()
    }
}

fn index(graph: &mut Graph, call: &Call) -> Outcome<Value> {
    let tuples = Tuples::of(graph, call)?;
    let columns = tuples
        .indices
        .iter()
        .map(|index| graph.unsqueeze(index, index.rank()))
        .collect::<Outcome<Vec<_>>>()?;
    let places = graph.concat(&columns, tuples.indices[0].rank())?;
    let op = Op::new("gather_nd").attr("negative_indices", true);
    let picked = graph.emit(op, &[("X", &tuples.moved), ("Index", &places)])?;
    graph.transpose(&picked, &tuples.result_order())
}

fn index_put(graph: &mut Graph, call: &Call) -> Outcome<Value> {
    let (x, accumulates) = (call.x()?, call.flag("accumulate"));
    let values = call.operand(graph, "values", x.dtype)?;
    let given = Vec::from_iter(
        call.list("indices")?.iter().enumerate().filter_map(|(axis, it)| Some((axis, it.tensor()?))),
    );
    if let [(axis, mask)] = given[..]
        && mask.dtype == DType::Bool
    {
        // Every true cell must get the same, since their number is not known.
        let rest = x.rank().saturating_sub(axis + mask.rank());
        let (outer, own) = values.shape.split_at(values.rank().saturating_sub(rest));
        if outer.iter().any(|&size| size != Size::ONE) {
            return Err(DATA_DEPENDENT.to_owned());
        }
        let (values, mask) =
            (graph.reshape(&values, own)?, graph.along(mask, x.rank() - rest - 1, x.rank())?);
        let new = if accumulates { graph.add(x, &values)? } else { values };
        return graph.select(&mask, &new, x);
    }
    let tuples = Tuples::of(graph, call)?;
    let (picked, order) = (tuples.picked(), tuples.result_order());
    let values = graph.reshape(
        &values,
        &with_rank(&values.shape[values.rank().saturating_sub(order.len())..], order.len()),
    )?;
    let values = graph.transpose(&values, &inverse(&order))?;
    let values = spread(graph, &values, &picked)?;
    let mut inputs = vec![("x", &tuples.moved), ("value", &values)];
    inputs.extend(tuples.indices.iter().map(|index| ("indices", index)));
    let result = graph.emit(Op::new("index_put").attr("accumulate", accumulates), &inputs)?;
    graph.transpose(&result, &inverse(&tuples.order))
}

/// The true cells take the elements of the source in turn.
fn masked_scatter(graph: &mut Graph, call: &Call) -> Outcome<Value> {
    let (x, mask, source) = (call.x()?, call.tensor("mask")?, call.tensor("source")?);
    let shape = broadcast(&x.shape, &mask.shape)?;
    let (mask, count) = (spread(graph, mask, &shape)?, Size::product(&source.shape)?);
    if count == Size::ZERO {
        return spread(graph, x, &shape);
    }
    let ones =
        graph.cast(&mask, DType::Int64).and_then(|ones| graph.reshape(&ones, &[Size::product(&shape)?]))?;
    let earlier = graph.emit(Op::new("cumsum").attr("exclusive", true), &[("X", &ones)])?;
    // A false cell reads the first element, so only too short a source is out of range.
    let (places, source) = (graph.mul(&earlier, &ones)?, graph.reshape(source, &[count])?);
    let picked = graph.gather(&source, 0, &places).and_then(|picked| graph.reshape(&picked, &shape))?;
    graph.select(&mask, &picked, x)
}
