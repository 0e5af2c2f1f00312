//! Ops that replace a slice of a tensor, or the part under a mask.

use crate::ir::{Attr, DType, TensorType};
use crate::kernel::{Emitter, Expr, Scalar, View};
use crate::ops::create::listed;
use crate::ops::emitting::largest;
use crate::ops::rules::{broadcast, merged, product, signed, stretches, unsigned};
use crate::ops::{Call, Form, Gradient, Holds, Linear, Lower, OpDef, OpResult, PYTHON_BOUNDS, Slot};

pub(super) fn defs() -> Vec<OpDef> {
    vec![set_value(), masked_fill()]
}

/// The cells of an axis that are replaced. `len` is -1 while the axis has no known size.
#[derive(Clone, Copy)]
struct Cells {
    from: i64,
    len: i64,
    step: i64,
}

fn window(cx: &Call, shape: &[i64]) -> OpResult<Vec<Cells>> {
    let axes = cx.axes("axes", shape.len())?;
    let [starts, ends, steps] = ["starts", "ends", "steps"].map(|name| cx.ints(name));
    if [&starts, &ends, &steps].iter().any(|list| list.len() != axes.len()) || steps.contains(&0) {
        return Err(
            "`starts`, `ends` and `steps` need one entry for each of `axes`, and no step of 0".to_owned()
        );
    }
    let dropped = cx.axes("decrease_axes", shape.len())?;
    let mut window = Vec::from_iter(shape.iter().map(|&len| Cells { from: 0, len, step: 1 }));
    for (entry, &axis) in axes.iter().enumerate().filter(|(_, axis)| shape[**axis] >= 0) {
        let size = shape[axis];
        let step = steps[entry].clamp(-size.max(1), size.max(1));
        let back = i64::from(step < 0);
        let cell = |place: i64| (if place < 0 { place + size } else { place }).clamp(-back, size - back);
        let (from, end) = match (starts[entry], ends[entry]) {
            // Paddle writes `x[i]` as `i..i + 1`, even if `i` turns out to be -1.
            (-1, 0) if dropped.contains(&axis) => (cell(-1), size),
            // Going backwards, Paddle 2 takes an end of -1 to lie before the first cell.
            (start, -1) if step < 0 && !cx.switch(PYTHON_BOUNDS) => (cell(start), -1),
            (start, end) => (cell(start), cell(end)),
        };
        let distance = (end - from) * step.signum();
        window[axis] =
            Cells { from, len: if distance > 0 { (distance - 1) / step.abs() + 1 } else { 0 }, step };
    }
    match dropped.iter().find(|&&axis| merged(window[axis].len, 1).is_none()) {
        Some(axis) => Err(format!("`decrease_axes` drops axis {axis}, of which it does not take one cell")),
        None => Ok(window),
    }
}

/// A value's shape with one size for each axis of the window, if it broadcasts to the window as the slice shows it.
fn aligned(cx: &Call, window: &[Cells], value: &[i64]) -> OpResult<Vec<i64>> {
    let (dropped, added) = (cx.axes("decrease_axes", window.len())?, cx.ints("none_axes"));
    let mut shown = Vec::new();
    for axis in 0..=window.len() {
        shown.extend(
            added.iter().filter(|&&new| new.clamp(0, window.len() as i64) == axis as i64).map(|_| None),
        );
        shown.extend((axis < window.len() && !dropped.contains(&axis)).then_some(Some(axis)));
    }
    let target = Vec::from_iter(shown.iter().map(|axis| axis.map_or(1, |axis| window[axis].len)));
    if !stretches(value, &target) {
        return Err(format!(
            "a value of shape {value:?} does not broadcast to its slice, {target:?}; reshape it"
        ));
    }
    let mut sizes = vec![1; window.len()];
    for (axis, &size) in shown.iter().rev().zip(value.iter().rev()) {
        axis.iter().for_each(|&axis| sizes[axis] = size);
    }
    Ok(sizes)
}

fn values(cx: &Call) -> Vec<Scalar> {
    let list = cx.op.attrs.get("values");
    let whole = list.and_then(Attr::as_ints).map(|whole| whole.into_iter().map(Scalar::Int).collect());
    whole.unwrap_or_else(|| list.and_then(Attr::as_floats).into_iter().flatten().map(Scalar::F64).collect())
}

/// Whether a point of the tensor lies in the window, and its place there along each axis.
fn locate(window: &[Cells], shape: &[usize]) -> (Expr, Vec<Expr>) {
    let (mut inside, mut places) = (Expr::from(1), Vec::new());
    for (axis, &Cells { from, len, step }) in window.iter().enumerate() {
        let mut place = Expr::coordinate(axis, shape.len());
        if (len, step) != (shape[axis] as i64, 1) {
            let distance = place - from;
            place = if step == 1 { distance.clone() } else { &distance / step };
            inside = inside.and(place.ge(0)).and(place.lt(len)).and((&place * step).equals(distance));
        }
        places.push(place);
    }
    (inside, places)
}

/// The element of a tensor at a place along each axis. An axis of size 1 repeats.
fn element(emit: &mut Emitter, view: &View, places: &[Expr]) -> Expr {
    let axes = view.shape.iter().zip(places).filter(|(size, _)| **size > 1);
    match axes.fold(None, |outer: Option<Expr>, (&size, place)| {
        Some(outer.map_or(place.clone(), |outer| outer * size as i64 + place))
    }) {
        _ if view.len() == 0 => 0.into(),
        Some(position) => Expr::lookup(&emit.reshape(view, &[view.len()]), 0, position),
        None => Expr::load(view),
    }
}

fn assign(cx: &mut Lower) -> OpResult {
    let x = cx.input("Input")?;
    let window = window(cx, &signed(&x.shape))?;
    let value = match cx.optional("ValueTensor") {
        Some(value) => value,
        None => listed(cx.emit, x.dtype, &unsigned(cx.ints("shape")), values(cx))?,
    };
    let shape = unsigned(aligned(cx, &window, &signed(&value.shape))?);
    let (value, (inside, places)) = (cx.emit.reshape(&value, &shape), locate(&window, &x.shape));
    let value = element(cx.emit, &value, &places);
    cx.map("Out", &x, inside.select(value, &x))
}

fn give_back(cx: &mut Lower) -> OpResult {
    let grad = cx.input("Out@GRAD")?;
    let window = window(cx, &signed(&grad.shape))?;
    cx.map("Input@GRAD", &grad, locate(&window, &grad.shape).0.select(0.0, &grad))?;
    if !cx.wants("ValueTensor@GRAD") {
        return Ok(());
    }
    let shape = unsigned(aligned(cx, &window, &signed(&cx.input("ValueTensor")?.shape))?);
    let cell = |(axis, cells): (usize, &Cells)| Expr::coordinate(axis, grad.rank()) * cells.step + cells.from;
    let value = element(cx.emit, &grad, &Vec::from_iter(window.iter().enumerate().map(cell)));
    let model = View::dense(grad.buffer, grad.dtype, &unsigned(window.iter().map(|cells| cells.len)));
    cx.sum_into("ValueTensor@GRAD", &shape, &model, value)
}

fn set_value() -> OpDef {
    let summary =
        "`Input` with a slice replaced by `ValueTensor`, or by `values` of this `shape`: `x[i] = v`.";
    let def = OpDef::new("set_value", summary).input("Input").input(Slot::new("ValueTensor").optional());
    let bounds = [("starts", "StartsTensorList"), ("ends", "EndsTensorList"), ("steps", "StepsTensorList")];
    let def = bounds
        .into_iter()
        .fold(def, |def, (attr, slot)| def.input(Slot::new(slot).sets(attr).optional().list()));
    ["axes", "starts", "ends", "steps", "decrease_axes", "none_axes", "shape"]
        .into_iter()
        .fold(def, |def, name| def.attr(name, Vec::<i64>::new()))
        .output("Out")
        .attr("values", Attr::Scalars(Vec::new()))
        .attr("dtype", DType::Fp32)
        .tolerates(PYTHON_BOUNDS)
        .form(Form::Select)
        .linear(|cx| if values(cx).iter().any(|value| value.is_true()) { Linear::No } else { Linear::InData })
        .constants(|cx| values(cx).into_iter().map(Scalar::to_f64).collect())
        .shape_rule(|cx| {
            let x = cx.input("Input")?;
            let value = match cx.optional("ValueTensor") {
                Some(value) => cx.same_dtype("Input", "ValueTensor").map(|()| value.shape.clone())?,
                None if product(&cx.fixed_shape()?)? == values(cx).len() as i64 => cx.ints("shape"),
                None => return Err("give `ValueTensor`, or as many `values` as `shape` needs".to_owned()),
            };
            window(cx, &x.shape)
                .and_then(|window| aligned(cx, &window, &value))
                .map_err(|why| cx.about("Input", &why))?;
            cx.set("Out", x.clone());
            Ok(())
        })
        .lowering(assign)
        .gradient(Gradient::op(&["ValueTensor"], &["Out"], &["Input", "ValueTensor"]).lowering(give_back))
}

fn masked_fill() -> OpDef {
    OpDef::new("masked_fill", "`Value` where `Mask` holds, else `x`. All three broadcast.")
        .not_in_paddle2()
        .linear_form(Form::Select)
        .input("X")
        .input(Slot::new("Mask").holds(Holds::Other))
        .input("Value")
        .output("Out")
        .shape_rule(|cx| {
            cx.same_dtype("X", "Value")?;
            let (x, mask, value) = (cx.input("X")?, cx.boolean("Mask")?, cx.input("Value")?);
            let shape = broadcast(&x.shape, &mask.shape).and_then(|shape| broadcast(&shape, &value.shape));
            let shape =
                shape.ok_or_else(|| cx.about("X", "`Mask` and `Value` do not broadcast; reshape them"))?;
            cx.set("Out", TensorType::new(x.dtype, shape));
            Ok(())
        })
        .lowering(|cx| {
            let (x, mask, value) = (cx.input("X")?, cx.input("Mask")?, cx.input("Value")?);
            let model = largest(&cx.output_type("Out")?.1, &x, [&mask, &value]);
            cx.map("Out", &model, Expr::load(&mask).select(&value, &x))
        })
        .gradient(Gradient::op(&["X", "Mask", "Value"], &["Out"], &["X", "Value"]).lowering(|cx| {
            let (mask, grad) = (Expr::load(&cx.input("Mask")?), cx.input("Out@GRAD")?);
            cx.sum_into("X@GRAD", &cx.input("X")?.shape, &grad, mask.select(0.0, &grad))?;
            cx.sum_into("Value@GRAD", &cx.input("Value")?.shape, &grad, mask.select(&grad, 0.0))
        }))
}
