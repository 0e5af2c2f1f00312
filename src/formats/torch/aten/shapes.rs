//! Views, copies, joins and padding.

use super::creation::{counting, spread};
use super::{Call, Rule, apply, detach, many, one};
use crate::formats::import::Outcome;
use crate::formats::import::graph::Graph;
use crate::formats::import::size::{Size, broadcast, replaced, with_rank};
use crate::formats::import::value::{Value, wrap_axis};
use crate::ir::Op;

pub(super) const RULES: &[Rule] = &[
    one("clone", |_, call| call.x().cloned()),
    // Outside autocast it marks a `.float()`, whose result stays fp32.
    one("alias", |graph, call| match call.is_without_autocast() {
        true => apply(graph, Op::new("assign"), call.x()?),
        false => call.x().cloned(),
    }),
    one("detach", |graph, call| match call.x()? {
        x if call.has_gradient(x) => detach(graph, x),
        x => Ok(x.clone()),
    }),
    one("_to_copy", |graph, call| call.promoted(graph)),
    one("copy", |graph, call| {
        let source = call.operand(graph, "src", call.dtype()?)?;
        let shape = &call.x()?.shape;
        let source = graph.reshape(&source, &source.shape[source.rank().saturating_sub(shape.len())..])?;
        spread(graph, &source, shape)
    }),
    one("view _unsafe_view", |graph, call| {
        let (x, mut shape) = (call.x()?, call.ints("size")?);
        let (total, known) = (Size::product(&x.shape)?.base, -shape.iter().product::<i64>());
        shape.iter_mut().filter(|size| **size == -1).for_each(|size| *size = total / known.max(1));
        graph.reshape(x, &Vec::from_iter(shape.into_iter().map(Size::from)))
    }),
    one("permute", |graph, call| {
        let x = call.x()?;
        graph.transpose(
            x,
            &call.ints("dims")?.into_iter().map(|axis| x.axis(axis)).collect::<Outcome<Vec<_>>>()?,
        )
    }),
    one("expand", |graph, call| {
        let shape = Vec::from_iter(
            call.ints("size")?.into_iter().map(|size| Size::from(if size < 0 { 1 } else { size })),
        );
        let shape = broadcast(&call.x()?.shape, &shape)?;
        spread(graph, call.x()?, &shape)
    }),
    one("unsqueeze", |graph, call| {
        graph.unsqueeze(call.x()?, wrap_axis(call.int("dim")?, call.x()?.rank() + 1)?)
    }),
    one("squeeze.dim squeeze.dims", |graph, call| {
        let x = call.x()?;
        let axes = if call.ints("dim")?.is_empty() { Vec::new() } else { call.axes(x)? };
        let kept = (0..x.rank()).filter(|axis| !axes.contains(axis) || x.shape[*axis] != Size::ONE);
        graph.reshape(x, &Vec::from_iter(kept.map(|axis| x.shape[axis])))
    }),
    one("select.int", |graph, call| {
        let (axis, place) = cell(call)?;
        graph.cell(call.x()?, axis, place.into())
    }),
    one("slice.Tensor", |graph, call| Span::of(call)?.taken(graph, call.x()?)),
    one("select_scatter", |graph, call| {
        let (axis, start) = cell(call)?;
        let source =
            call.operand(graph, "src", call.dtype()?).and_then(|source| graph.unsqueeze(&source, axis))?;
        Span { axis, start, count: 1, step: 1 }.replaced(graph, call.x()?, &source)
    }),
    one("slice_scatter", |graph, call| {
        let source = call.operand(graph, "src", call.dtype()?)?;
        Span::of(call)?.replaced(graph, call.x()?, &source)
    }),
    many("split_with_sizes", |graph, call| {
        let (x, sections) = (call.x()?, call.ints("split_sizes")?);
        let op =
            Op::new("split").attr("axis", call.axis("dim", x)? as i64).attr("sections", sections.clone());
        graph.emit_many(op, &[("X", x)], sections.len())
    }),
    one("cat", |graph, call| {
        let (all, dtype) = (call.tensors("tensors")?, call.dtype()?);
        // An empty list may stand beside tensors of any shape.
        let rank = all.iter().map(|part| part.rank()).max().unwrap_or(1);
        let parts = all.into_iter().filter(|part| part.rank() == rank).map(|part| graph.cast(part, dtype));
        let parts: Vec<Value> = parts.collect::<Outcome<_>>()?;
        graph.concat(&parts, wrap_axis(call.int("dim")?, rank)?)
    }),
    one("repeat", |graph, call| {
        let times = call.ints("repeats")?;
        let x = graph.reshape(call.x()?, &with_rank(&call.x()?.shape, times.len()))?;
        if times.iter().all(|&count| count == 1) {
            return Ok(x);
        }
        apply(graph, Op::new("tile").attr("repeat_times", times), &x)
    }),
    one("flip", |graph, call| match (call.x()?, call.ints("dims")?) {
        (x, axes) if axes.is_empty() || x.rank() == 0 => Ok(x.clone()),
        (x, axes) => apply(graph, Op::new("flip").attr("axis", axes), x),
    }),
    one("tril triu", |graph, call| {
        let op =
            Op::new("tril_triu").attr("diagonal", call.int("diagonal")?).attr("lower", call.name() == "tril");
        apply(graph, op, call.x()?)
    }),
    one("constant_pad_nd", pad),
    one("unfold", unfold),
    one("diagonal", |graph, call| {
        let diagonal = Diagonal::of(graph, call)?;
        diagonal.span.taken(graph, &diagonal.flat)
    }),
    one("diagonal_scatter", |graph, call| {
        let (Diagonal { flat, span, order }, x) = (Diagonal::of(graph, call)?, call.x()?);
        let source = call.operand(graph, "src", call.dtype()?)?;
        let filled = span.replaced(graph, &flat, &source)?;
        let moved = graph.reshape(&filled, &Vec::from_iter(order.iter().map(|&axis| x.shape[axis])))?;
        graph.transpose(&moved, &inverse(&order))
    }),
];

pub(super) fn inverse(order: &[usize]) -> Vec<usize> {
    let mut places = Vec::from_iter(0..order.len());
    places.sort_by_key(|&place| order[place]);
    places
}

/// The axis and the place that `select` means.
fn cell(call: &Call) -> Outcome<(usize, i64)> {
    let axis = call.axis("dim", call.x()?)?;
    let (place, size) = (call.int("index")?, call.x()?.fixed_size(axis)?);
    if !(-size..size).contains(&place) {
        return Err(format!("it takes cell {place} of an axis that has {size}"));
    }
    Ok((axis, place.rem_euclid(size)))
}

/// Evenly spaced cells of an axis.
struct Span {
    axis: usize,
    start: i64,
    count: i64,
    step: i64,
}

impl Span {
    fn of(call: &Call) -> Outcome<Self> {
        let axis = call.axis("dim", call.x()?)?;
        let (size, step) = (call.x()?.fixed_size(axis)?, call.int("step")?.max(1));
        let bound = |place: i64| if place < 0 { place.saturating_add(size).max(0) } else { place.min(size) };
        let (start, end) = (bound(call.int_or("start", 0)?), bound(call.int_or("end", size)?));
        Ok(Self { axis, start, count: ((end - start).max(0) as u64).div_ceil(step as u64) as i64, step })
    }

    fn bounds(&self, op: Op) -> Op {
        let end = self.start + (self.count - 1) * self.step + 1;
        op.attr("axes", vec![self.axis as i64]).attr("starts", vec![self.start]).attr("ends", vec![end])
    }

    fn taken(&self, graph: &mut Graph, x: &Value) -> Outcome<Value> {
        if self.step == 1 || self.count <= 1 {
            return graph.slice(x, self.axis, self.start.into(), self.count.into());
        }
        graph.emit(self.bounds(Op::new("strided_slice")).attr("strides", vec![self.step]), &[("Input", x)])
    }

    fn replaced(&self, graph: &mut Graph, x: &Value, source: &Value) -> Outcome<Value> {
        let source = spread(graph, source, &replaced(&x.shape, self.axis, &[self.count.into()]))?;
        match self.count {
            _ if source.shape == x.shape => Ok(source),
            0 => Ok(x.clone()),
            count => {
                let op = self
                    .bounds(Op::new("set_value"))
                    .attr("steps", vec![if count > 1 { self.step } else { 1 }]);
                graph.emit(op.attr("dtype", x.dtype), &[("Input", x), ("ValueTensor", &source)])
            }
        }
    }
}

/// A tensor with the two axes of its matrices moved last and merged, where a diagonal is a span.
struct Diagonal {
    flat: Value,
    span: Span,
    order: Vec<usize>,
}

impl Diagonal {
    fn of(graph: &mut Graph, call: &Call) -> Outcome<Self> {
        let (x, offset) = (call.x()?, call.int("offset")?);
        let pair = [call.axis("dim1", x)?, call.axis("dim2", x)?];
        let order = Vec::from_iter((0..x.rank()).filter(|axis| !pair.contains(axis)).chain(pair));
        let (rows, columns, axis) = (x.fixed_size(pair[0])?, x.fixed_size(pair[1])?, order.len() - 2);
        let moved = graph.transpose(x, &order)?;
        let flat = graph.reshape(&moved, &[&moved.shape[..axis], &[(rows * columns).into()]].concat())?;
        let (row, column) = (offset.saturating_neg().max(0), offset.max(0));
        let count = (rows - row).min(columns - column).max(0);
        let start = if count == 0 { 0 } else { row * columns + column };
        Ok(Self { flat, span: Span { axis, start, count, step: columns + 1 }, order })
    }
}

/// The pairs in `pad` start with the last axis, and a negative one crops.
fn pad(graph: &mut Graph, call: &Call) -> Outcome<Value> {
    let (mut x, fill) = (call.x()?.clone(), call.operand(graph, "value", call.dtype()?)?);
    let mut paddings = vec![0; 2 * x.rank()];
    for (axis, &[before, after]) in (0..x.rank()).rev().zip(call.ints("pad")?.as_chunks().0) {
        let kept = x.fixed_size(axis)? + before.min(0) + after.min(0);
        x = graph.slice(&x, axis, (-before.min(0)).into(), kept.into())?;
        paddings[2 * axis..][..2].copy_from_slice(&[before.max(0), after.max(0)]);
    }
    match fill.as_attr() {
        _ if paddings.iter().all(|&cells| cells == 0) => Ok(x),
        Some(number) => apply(graph, Op::new("pad").attr("paddings", paddings).attr("pad_value", number), &x),
        None => paddings
            .as_chunks()
            .0
            .iter()
            .enumerate()
            .try_fold(x, |x, (axis, &cells)| graph.pad(&x, axis, cells, &fill)),
    }
}

/// Windows along an axis, as a new last axis.
fn unfold(graph: &mut Graph, call: &Call) -> Outcome<Value> {
    let (x, size, step) = (call.x()?, call.int("size")?, call.int("step")?.max(1));
    let axis = call.axis("dimension", x)?;
    if x.rank() == 0 {
        return graph.reshape(x, &[size.into()]);
    }
    let starts = counting(graph, 0, (x.fixed_size(axis)? - size) / step + 1, step)?;
    let (starts, offsets) = (graph.unsqueeze(&starts, 1)?, counting(graph, 0, size, 1)?);
    let cells = graph.add(&starts, &offsets)?;
    let windows = graph.gather(x, axis, &cells)?;
    graph.transpose(&windows, &Vec::from_iter((0..=x.rank()).filter(|&it| it != axis + 1).chain([axis + 1])))
}
