//! Ops that pick elements by position. An index out of range fails the step.

use super::emitting::switches::NEGATIVE_INDICES;
use super::rules::merged;
use super::{Form, Gradient, Holds, Infer, Lower, OpDef, OpResult, Slot, Usage};
use crate::ir::{Attr, DType, TensorType};
use crate::kernel::{Emitter, Expr, Kernel, ScatterAdd, View};

pub(super) fn defs() -> Vec<OpDef> {
    vec![
        embedding(
            "lookup_table_v2",
            "The rows of `W` at `Ids`. `padding_idx` gives zeros and gets no gradient.",
            false,
        )
        .tolerates("is_sparse")
        // Paddle sets this for every sparse table. It acts only with a list of servers, which is refused.
        .tolerates("remote_prefetch")
        .tolerates("slot")
        .tolerates("trainer_id"),
        first_lookup_table(),
        gather(
            "gather",
            "The slices of `axis` at `Index`, which is a list or, dropping the axis, 0-D.",
            "axis",
        )
        .uses("Index", |cx| {
            // Data is checked against the table only where every place is counted from the start.
            Some(if cx.switch(NEGATIVE_INDICES) {
                Usage::Exact
            } else {
                Usage::Index { table: "X", axis: cx.int("axis") }
            })
        }),
        gather("index_select", "The slices of `dim` at `Index`.", "dim").exact("Index"),
        gather_nd(),
    ]
}

pub(super) fn index_slot(name: &str) -> Slot {
    Slot::new(name).holds(Holds::Other)
}

/// Which slices of which tensor an op takes.
#[derive(Clone, Copy)]
struct Picks {
    table: &'static str,
    indices: &'static str,
    axis: usize,
    /// An index that stands for zeros.
    padding: Option<i64>,
}

impl Picks {
    fn places(self, cx: &mut Lower, table: &View) -> OpResult<View> {
        let indices = cx.input(self.indices)?;
        let place = cx.places(self.indices, &indices, table.shape[self.axis], self.padding);
        if !cx.switch(NEGATIVE_INDICES) {
            return Ok(indices);
        }
        let places = cx.emit.alloc(DType::Int64, &indices.shape);
        cx.emit.map(&places, place);
        Ok(places)
    }

    fn take(self, cx: &mut Lower) -> OpResult {
        let table = cx.input(self.table)?;
        let indices = self.places(cx, &table)?;
        if table.len() == 0 {
            return cx.fill("Out", 0.0);
        }
        let mut shape = table.shape.clone();
        shape[self.axis] = indices.len();
        let mut column = vec![1; table.rank() - self.axis];
        column[0] = indices.len();
        let index = Expr::load(&cx.emit.reshape(&indices, &column));
        let mut value = Expr::lookup(&table, self.axis, &index);
        if let Some(padding) = self.padding {
            value = index.equals(padding).select(0.0, value);
        }
        let out = cx.output("Out")?;
        let out = cx.emit.reshape(&out, &shape);
        cx.emit.map(&out, value);
        Ok(())
    }

    fn put_back(self, cx: &mut Lower, slot: &str) -> OpResult {
        let (table, grad) = (cx.input(self.table)?, cx.input("Out@GRAD")?);
        let indices = self.places(cx, &table)?;
        let mut rows = indices.clone();
        if indices.dtype != DType::Int64 || self.padding.is_some() {
            let index = Expr::load(&indices);
            rows = cx.emit.alloc(DType::Int64, &indices.shape);
            cx.emit.map(
                &rows,
                self.padding.map_or(index.clone(), |padding| index.equals(padding).select(-1, &index)),
            );
        }
        let outer = table.shape[..self.axis].iter().product();
        let inner = table.shape[self.axis + 1..].iter().product();
        scatter_add(cx, slot, &rows, &grad, [outer, table.shape[self.axis], inner])
    }
}

/// Makes an output, seen as `[outer, rows, inner]`, by adding each slice of `updates` to its row in `index`.
pub(super) fn scatter_add(
    cx: &mut Lower,
    slot: &str,
    index: &View,
    updates: &View,
    shape: [usize; 3],
) -> OpResult {
    if !updates.dtype.is_float() {
        return Err(format!("only floating tensors have gradients, and `{slot}` is {}", updates.dtype));
    }
    if updates.len() == 0 || shape.contains(&0) {
        return cx.fill(slot, 0.0);
    }
    let out = cx.output(slot)?;
    let out = cx.emit.reshape(&out, &shape);
    sum_rows(cx.emit, index, updates, &out);
    Ok(())
}

/// As [`scatter_add`], into a new row-major tensor with three axes. No tensor is empty.
pub(super) fn sum_rows(emit: &mut Emitter, index: &View, updates: &View, out: &View) {
    let mut dense = |view: &View, shape: &[usize]| {
        let view = emit.dense(view);
        emit.reshape(&view, shape)
    };
    let scatter = ScatterAdd {
        index: dense(index, &[index.len()]),
        updates: dense(updates, &[out.shape[0], index.len(), out.shape[2]]),
        out: out.clone(),
    };
    emit.kernels.push(Kernel::ScatterAdd(scatter));
}

/// For each point of `points`, its row-major position in `shape` once `place` replaces its coordinate along `axis`.
pub(super) fn flat_positions(
    emit: &mut Emitter,
    shape: &[usize],
    axis: usize,
    points: &[usize],
    place: Expr,
) -> View {
    let along = |other| if other == axis { place.clone() } else { Expr::coordinate(other, shape.len()) };
    let positions = emit.alloc(DType::Int64, points);
    emit.map(
        &positions,
        (1..shape.len()).fold(along(0), |outer, other| outer * shape[other] as i64 + along(other)),
    );
    positions
}

fn embedding(name: &str, summary: &str, ids_end_in_one: bool) -> OpDef {
    let picks = |cx: &Lower| {
        let padding = Some(cx.int("padding_idx")).filter(|&index| index != -1);
        Picks { table: "W", indices: "Ids", axis: 0, padding }
    };
    OpDef::new(name, summary)
        .input("W")
        .input(index_slot("Ids"))
        .linear_form(Form::Lookup)
        .uses("Ids", |_| Some(Usage::Index { table: "W", axis: 0 }))
        .output("Out")
        .attr("padding_idx", -1i64)
        .shape_rule(move |cx| {
            let (table, mut shape) = (cx.input("W")?, cx.indices("Ids")?.shape.clone());
            let [_, width] = table.shape[..] else {
                return Err(format!("{} must be a matrix, with one row for each id", cx.describe("W")));
            };
            if ids_end_in_one && shape.pop().and_then(|size| merged(size, 1)).is_none() {
                return Err(format!(
                    "{} must end in an axis of size 1; use `lookup_table_v2`",
                    cx.describe("Ids")
                ));
            }
            shape.push(width);
            cx.set("Out", TensorType::new(table.dtype, shape));
            Ok(())
        })
        .lowering(move |cx| picks(cx).take(cx))
        .gradient(
            Gradient::op(&["W", "Ids"], &["Out"], &["W"])
                .lowering(move |cx| picks(cx).put_back(cx, "W@GRAD")),
        )
}

fn first_lookup_table() -> OpDef {
    embedding("lookup_table", "`lookup_table_v2` for ids whose last axis has size 1.", true)
        .attr("is_sparse", false)
        .attr("is_distributed", false)
        .attr("remote_prefetch", false)
        .attr("grad_inplace", false)
        .attr("entry", "none")
        .attr("entry_config", "")
        .attr("table_class", "none")
        .attr("table_names", Attr::Strs(Vec::new()))
        .attr("epmap", Attr::Strs(Vec::new()))
        .attr("height_sections", Vec::<i64>::new())
        .attr("trainer_id", 0)
        .attr("is_test", false)
        .attr("slot", 0)
}

/// The shape of the slices of an axis that a list of indices names.
pub(super) fn slices(cx: &Infer, x: &TensorType, slot: &str, axis: usize) -> OpResult<Vec<i64>> {
    let picked = match &cx.indices(slot)?.shape[..] {
        _ if x.shape.is_empty() => return Err(format!("{} has no axis; unsqueeze it", cx.describe("X"))),
        [] => &[][..],
        [count] | [count, 1 | -1] => std::slice::from_ref(count),
        _ => return Err(format!("{} must be a list of indices; flatten it", cx.describe(slot))),
    };
    Ok([&x.shape[..axis], picked, &x.shape[axis + 1..]].concat())
}

fn gather(name: &str, summary: &str, attr: &'static str) -> OpDef {
    let picks = move |cx: &Lower| -> OpResult<Picks> {
        Ok(Picks { table: "X", indices: "Index", axis: cx.axis(attr, cx.input("X")?.rank())?, padding: None })
    };
    OpDef::new(name, summary)
        .input("X")
        .input(index_slot("Index"))
        .output("Out")
        .attr(attr, 0)
        .tolerates(NEGATIVE_INDICES)
        .linear_form(Form::Lookup)
        .shape_rule(move |cx| {
            let (x, axis) = (cx.input("X")?, cx.axis_of("X", attr)?);
            let out = TensorType::new(x.dtype, slices(cx, x, "Index", axis)?);
            cx.set("Out", out);
            Ok(())
        })
        .lowering(move |cx| picks(cx)?.take(cx))
        .gradient(
            Gradient::op(&["X", "Index"], &["Out"], &["X"])
                .lowering(move |cx| picks(cx)?.put_back(cx, "X@GRAD")),
        )
}

/// For each index of a `gather_nd`, its row once the indexed axes of `x` are merged; and `x` as such rows.
pub(super) fn merged_rows(cx: &mut Lower, x: &View) -> OpResult<(View, [usize; 2])> {
    let index = cx.input("Index")?;
    let (depth, list) = index.shape.split_last().ok_or("`Index` needs an axis")?;
    let count = list.iter().product();
    let index = cx.emit.reshape(&index, &[count, *depth]);
    let mut row = Expr::from(0);
    for (axis, &size) in x.shape[..*depth].iter().enumerate() {
        row = row * size as i64 + cx.places("Index", &index.sliced(1, axis, 1, 1), size, None);
    }
    let rows = cx.emit.alloc(DType::Int64, &[count, 1]);
    cx.emit.map(&rows, row);
    Ok((rows, [x.shape[..*depth].iter().product(), x.shape[*depth..].iter().product()]))
}

/// The shape of the slices of `X` that the tuples in `Index` name.
pub(super) fn gathered_shape(cx: &Infer) -> OpResult<Vec<i64>> {
    let (x, index) = (cx.input("X")?, cx.indices("Index")?);
    let shape = index.shape.split_last().and_then(|(&depth, list)| {
        // Like Paddle, take an unknown depth to be the whole rank.
        let depth = usize::try_from(depth).unwrap_or(x.shape.len());
        Some([list, x.shape.get(depth..)?].concat())
    });
    shape.ok_or_else(|| {
        let (index, x) = (cx.describe("Index"), cx.describe("X"));
        format!("{index} must end in an axis no longer than the rank of {x}; reshape it")
    })
}

fn gather_nd() -> OpDef {
    OpDef::new("gather_nd", "The slices of `x` at the places that the last axis of `Index` spells out.")
        .linear_form(Form::Lookup)
        .exact("Index")
        .input("X")
        .input(index_slot("Index"))
        .output("Out")
        .tolerates(NEGATIVE_INDICES)
        .shape_rule(|cx| {
            let out = TensorType::new(cx.input("X")?.dtype, gathered_shape(cx)?);
            cx.set("Out", out);
            Ok(())
        })
        .lowering(|cx| {
            let x = cx.input("X")?;
            let (rows, shape) = merged_rows(cx, &x)?;
            let (table, out) = (cx.emit.reshape(&x, &shape), cx.output("Out")?);
            let out = cx.emit.reshape(&out, &[rows.len(), shape[1]]);
            cx.emit.map(&out, if x.len() == 0 { 0.into() } else { Expr::lookup(&table, 0, &rows) });
            Ok(())
        })
        .gradient(Gradient::op(&["X", "Index"], &["Out"], &["X"]).lowering(|cx| {
            let (x, grad) = (cx.input("X")?, cx.input("Out@GRAD")?);
            let (rows, [count, width]) = merged_rows(cx, &x)?;
            scatter_add(cx, "X@GRAD", &rows, &grad, [1, count, width])
        }))
}
