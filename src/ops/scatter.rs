//! Ops that write or add elements by position. An index out of range fails the step.

mod assign;
mod combine;

use self::combine::{Combine, Updates};
use super::emitting::switches::NEGATIVE_INDICES;
use super::index::{flat_positions, gathered_shape, index_slot, merged_rows, slices};
use super::position::check_along_axis;
use super::rules::{broadcast, merged, padded, signed, stretches, unsigned};
use super::{Call, Gradient, Infer, Linear, Lower, OpDef, OpResult};
use crate::ir::{DType, TensorType, grad_name};
use crate::kernel::{Expr, View};

pub(super) fn defs() -> Vec<OpDef> {
    [scatter(), scatter_nd_add(), index_add(), put_along_axis(), index_put()]
        .into_iter()
        .chain(assign::defs())
        .collect()
}

/// Where an op's updates go.
struct Targets {
    /// Int64: a row for each update.
    rows: View,
    /// The tensor as `[outer, rows, inner]`.
    shape: [usize; 3],
    /// The shape that the updates broadcast to.
    updates: Vec<usize>,
    combine: Combine,
    includes_old: bool,
}

impl Targets {
    fn adding(rows: View, shape: [usize; 3], updates: &[usize]) -> Self {
        Self { rows, shape, updates: updates.to_vec(), combine: Combine::Add, includes_old: true }
    }

    /// `None` if nothing is updated.
    fn with(&self, cx: &mut Lower, values: &View) -> Option<Updates> {
        let (&Self { shape, combine, includes_old, .. }, count) = (self, self.rows.len());
        (count > 0 && !shape.contains(&0)).then(|| Updates {
            rows: cx.emit.reshape(&self.rows, &[count, 1]),
            values: cx.emit.reshape(&values.broadcast(&self.updates), &[shape[0], count, shape[2]]),
            shape,
            combine,
            includes_old,
        })
    }
}

/// The slots of the tensor, of the updates and of the result.
type Slots = [&'static str; 3];
/// From the tensor and the updates.
type Locate = fn(&mut Lower, &View, &View) -> OpResult<Targets>;

fn update(cx: &mut Lower, [old, values, result]: Slots, locate: Locate) -> OpResult {
    let (old, values) = (cx.input(old)?, cx.input(values)?);
    let targets = locate(cx, &old, &values)?;
    let Some(updates) = targets.with(cx, &values) else { return cx.set_reshaped(result, &old) };
    let (old, out) = (cx.emit.reshape(&old, &targets.shape), cx.output(result)?);
    let (value, out) = (updates.applied(cx.emit, &old), cx.emit.reshape(&out, &targets.shape));
    cx.emit.map(&out, value);
    Ok(())
}

fn give_back(cx: &mut Lower, slots: Slots, locate: Locate) -> OpResult {
    let [of_old, of_values, of_result] = slots.map(grad_name);
    let (values, grad) = (cx.input(slots[1])?, cx.input(&of_result)?);
    let old = cx.optional(slots[0]).unwrap_or(grad.clone());
    let targets = locate(cx, &old, &values)?;
    let Some(updates) = targets.with(cx, &values) else {
        cx.set_reshaped(&of_old, &grad)?;
        return cx.fill(&of_values, 0.0);
    };
    let [old, grad] = [old, grad].map(|view| cx.emit.reshape(&view, &targets.shape));
    let [to_old, to_updates] = updates.gradients(cx.emit, &old, &grad);
    if let Some(out) = cx.output_as(&of_old, &targets.shape, &grad)? {
        cx.emit.map(&out, to_old);
    }
    let each = cx.emit.alloc(values.dtype.widened(), &updates.values.shape);
    cx.emit.map(&each, to_updates);
    let each = cx.emit.reshape(&each, &targets.updates);
    cx.sum_into(&of_values, &values.shape, &each, Expr::load(&each))
}

/// `fits` checks the indices, and gives the shape that the updates must have.
fn scattering(
    def: OpDef,
    slots @ [old, values, result]: Slots,
    reads: &[&str],
    fits: fn(&Infer, &TensorType) -> OpResult<Vec<i64>>,
    locate: Locate,
) -> OpDef {
    def.input(values)
        .output(result)
        .tolerates(NEGATIVE_INDICES)
        .shape_rule(move |cx| {
            let x = cx.input(old)?;
            cx.same_dtype(old, values)?;
            cx.expect(values, &TensorType::new(x.dtype, fits(cx, x)?))?;
            cx.set(result, x.clone());
            Ok(())
        })
        .lowering(move |cx| update(cx, slots, locate))
        .gradient(
            Gradient::op(reads, &[result], &[old, values]).lowering(move |cx| give_back(cx, slots, locate)),
        )
}

fn indexed(name: &str, summary: &str, [old, index]: [&'static str; 2]) -> OpDef {
    OpDef::new(name, summary).input(old).input(index_slot(index)).exact(index).linear(|_| Linear::InData)
}

fn to_slices(cx: &mut Lower, slot: &str, axis: usize, x: &View, values: &View) -> OpResult<Targets> {
    let index = cx.input(slot)?;
    let (row, rows) =
        (cx.places(slot, &index, x.shape[axis], None), cx.emit.alloc(DType::Int64, &index.shape));
    cx.emit.map(&rows, row);
    let shape = [x.shape[..axis].iter().product(), x.shape[axis], x.shape[axis + 1..].iter().product()];
    Ok(Targets::adding(rows, shape, &values.shape))
}

fn scatter() -> OpDef {
    let summary = "Replaces the rows at `Ids` by their last update or, without `overwrite`, by the sum of their updates.";
    let def = indexed("scatter", summary, ["X", "Ids"]).attr("overwrite", true);
    scattering(
        def,
        ["X", "Updates", "Out"],
        &["Ids", "Updates"],
        |cx, x| slices(cx, x, "Ids", 0),
        |cx, x, values| {
            let combine = if cx.flag("overwrite") { Combine::Assign } else { Combine::Add };
            Ok(Targets { combine, includes_old: false, ..to_slices(cx, "Ids", 0, x, values)? })
        },
    )
}

fn index_add() -> OpDef {
    let def = indexed("index_add", "Adds `AddValue` to the slices of `axis` at `Index`.", ["X", "Index"]);
    scattering(
        def.attr("axis", 0),
        ["X", "AddValue", "Out"],
        &["Index", "AddValue"],
        |cx, x| slices(cx, x, "Index", cx.axis_of("X", "axis")?),
        |cx, x, values| to_slices(cx, "Index", cx.axis("axis", x.rank())?, x, values),
    )
}

fn scatter_nd_add() -> OpDef {
    let def = indexed(
        "scatter_nd_add",
        "Adds `Updates` to the slices that `gather_nd` would take.",
        ["X", "Index"],
    );
    scattering(
        def,
        ["X", "Updates", "Out"],
        &["Index", "Updates"],
        |cx, _| match cx.indices("Index")?.shape.last() {
            Some(..0) => Ok(cx.input("Updates")?.shape.clone()),
            _ => gathered_shape(cx),
        },
        |cx, x, values| {
            let (rows, [count, width]) = merged_rows(cx, x)?;
            Ok(Targets::adding(rows, [1, count, width], &values.shape))
        },
    )
}

fn reduction(cx: &Call) -> OpResult<Combine> {
    Ok(match cx.choice("Reduce", &["assign", "add", "mean", "mul", "multiply", "amax", "amin"])? {
        "assign" => Combine::Last,
        "add" => Combine::Add,
        "mean" => Combine::Mean,
        "amax" => Combine::Max,
        "amin" => Combine::Min,
        _ => Combine::Mul,
    })
}

fn put_along_axis() -> OpDef {
    let summary = "Puts `Value` where `take_along_axis` would take. `Reduce` is `assign`, `add`, `mean`, `mul`, `amax` or `amin`.";
    let def = indexed("put_along_axis", summary, ["Input", "Index"])
        .linear(|cx| match reduction(cx) {
            Ok(Combine::Last | Combine::Add | Combine::Mean) => Linear::InData,
            _ => Linear::No,
        })
        .attr("Axis", 0)
        .attr("Reduce", "assign")
        .attr("Include_self", true);
    let fits = |cx: &Infer, x: &TensorType| {
        if reduction(cx)? == Combine::Mean && !x.dtype.is_float() {
            return Err(format!("{} must be floating for a mean; cast it", cx.describe("Input")));
        }
        check_along_axis(cx, "Input", cx.axis_of("Input", "Axis")?).map(|index| index.shape.clone())
    };
    scattering(
        def,
        ["Input", "Value", "Result"],
        &["Input", "Index", "Value", "Result"],
        fits,
        |cx, x, values| {
            let (index, axis) = (cx.input("Index")?, cx.axis("Axis", x.rank())?);
            let place = cx.places("Index", &index, x.shape[axis], None);
            let rows = flat_positions(cx.emit, &x.shape, axis, &index.shape, place);
            let (combine, includes_old) = (reduction(cx)?, cx.flag("Include_self"));
            Ok(Targets { combine, includes_old, ..Targets::adding(rows, [1, x.len(), 1], &values.shape) })
        },
    )
}

const PUT: Slots = ["x", "value", "out"];

/// The shape of what the indices of an `index_put` pick. A mask counts as one place, since data decides how many it has.
fn picked_shape(x: &[i64], indices: &[(DType, Vec<i64>)]) -> Option<Vec<i64>> {
    if let [(DType::Bool, mask)] = indices {
        let agrees = mask.iter().zip(x).all(|(&a, &b)| merged(a, b).is_some());
        return x.get(mask.len()..).filter(|_| agrees).map(|rest| [&[1], rest].concat());
    }
    let mut shapes =
        indices.iter().map(|(dtype, shape)| (!dtype.is_float() && *dtype != DType::Bool).then_some(shape));
    let list = shapes.try_fold(Vec::new(), |list, shape| broadcast(&list, shape?))?;
    Some([&list[..], x.get(indices.len()..)?].concat())
}

fn to_tuples(cx: &mut Lower, x: &View, values: &View) -> OpResult<Targets> {
    let indices = cx.inputs("indices");
    let types = Vec::from_iter(indices.iter().map(|index| (index.dtype, signed(&index.shape))));
    let picked = picked_shape(&signed(&x.shape), &types).ok_or("its indices do not fit")?;
    let picked = unsigned(picked);
    let (indexed, rest) = x.shape.split_at(indices.len());
    let (rows, mut row) = (cx.emit.alloc(DType::Int64, &picked[..picked.len() - rest.len()]), Expr::from(0));
    for ((index, &size), variable) in indices.iter().zip(indexed).zip(cx.op.inputs.get("indices")) {
        row = row * size as i64 + cx.wrapped(variable, index, size);
    }
    cx.emit.map(&rows, row);
    let updates = padded(&picked, values.rank(), 1);
    let targets = Targets::adding(rows, [1, indexed.iter().product(), rest.iter().product()], &updates);
    Ok(if cx.flag("accumulate") {
        targets
    } else {
        Targets { combine: Combine::Assign, includes_old: false, ..targets }
    })
}

/// The mask of an `index_put` and its value, both ready to broadcast to `x`.
fn masked(cx: &mut Lower, x: &View) -> OpResult<Option<(Expr, View)>> {
    let (mask, value) = (cx.input("indices")?, cx.input("value")?);
    if mask.dtype != DType::Bool {
        return Ok(None);
    }
    let rest = x.rank() - mask.rank();
    let mask = cx.emit.reshape(&mask, &[mask.shape.clone(), vec![1; rest]].concat());
    Ok(Some((Expr::load(&mask), cx.emit.reshape(&value, &value.shape[value.rank().saturating_sub(rest)..]))))
}

fn index_put() -> OpDef {
    OpDef::new(
        "index_put",
        "`x[indices] = value`, or `+=` with `accumulate`, for indices of the first axes or one mask.",
    )
    .linear(|_| Linear::InData)
    .input("x")
    .input(index_slot("indices").list())
    .input("value")
    .output("out")
    .exact("indices")
    .attr("accumulate", false)
    .shape_rule(|cx| {
        cx.same_dtype("x", "value")?;
        let (x, value) = (cx.input("x")?, cx.input("value")?);
        let indices =
            Vec::from_iter(cx.inputs("indices").iter().map(|index| (index.dtype, index.shape.clone())));
        let picked = picked_shape(&x.shape, &indices).ok_or_else(|| {
            cx.about("x", "`indices` must be one mask of its first axes, or integers that broadcast together")
        })?;
        if !stretches(&value.shape, &picked) {
            let value = cx.describe("value");
            return Err(format!(
                "{value} must broadcast to {picked:?}; reshape it, or with a mask use `where`"
            ));
        }
        cx.set("out", x.clone());
        Ok(())
    })
    .lowering(|cx| {
        let x = cx.input("x")?;
        let Some((mask, value)) = masked(cx, &x)? else { return update(cx, PUT, to_tuples) };
        let new = if cx.flag("accumulate") { Expr::load(&x) + &value } else { Expr::load(&value) };
        cx.map("out", &x, mask.select(new, &x))
    })
    .gradient(Gradient::op(&["x", "indices", "value"], &["out"], &["x", "value"]).lowering(|cx| {
        let grad = cx.input("out@GRAD")?;
        let Some((mask, value)) = masked(cx, &grad)? else { return give_back(cx, PUT, to_tuples) };
        cx.map(
            "x@GRAD",
            &grad,
            if cx.flag("accumulate") { Expr::load(&grad) } else { mask.select(0.0, &grad) },
        )?;
        cx.sum_into("value@GRAD", &value.shape, &grad, mask.select(&grad, 0.0))
    }))
}
