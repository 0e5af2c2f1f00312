//! Ops that join tensors along an axis, or take parts of one.

mod matrices;

use std::ops::Range;

use super::rules::{merged, signed, without};
use super::{Call, Form, Gradient, Grads, Infer, Lower, OpDef, OpResult, Slot};
use crate::ir::{EMPTY, Op, TensorType};
use crate::kernel::View;

pub(super) fn defs() -> Vec<OpDef> {
    let joining = [concat(), stack()].map(|def| def.linear_form(Form::Copy));
    let cutting = [split(), unbind(), unstack(), slice()].map(|def| def.linear_form(Form::Select));
    joining.into_iter().chain(cutting).chain(matrices::defs()).collect()
}

/// Consecutive slices of `view` along `axis`.
fn parts(view: &View, axis: usize, sizes: impl IntoIterator<Item = usize>) -> Vec<View> {
    let mut end = 0;
    let part = |size| {
        end += size;
        view.sliced(axis, end - size, size, 1)
    };
    sizes.into_iter().map(part).collect()
}

/// The slices of `view` at each place of `axis`, without that axis.
fn layers(view: &View, axis: usize) -> Vec<View> {
    let order = without(&Vec::from_iter(0..view.rank()), &[axis]);
    (0..view.shape[axis]).map(|place| view.sliced(axis, place, 1, 1).permuted(&order)).collect()
}

fn copy_each(cx: &mut Lower, targets: &[View], sources: &[View]) {
    targets.iter().zip(sources).for_each(|(target, source)| cx.emit.map(target, source));
}

/// The axis that `axis` names, in an input that must have one.
fn real_axis(cx: &Infer) -> OpResult<usize> {
    if cx.input("X")?.shape.is_empty() {
        return Err(format!("{} has no axis; unsqueeze it first", cx.describe("X")));
    }
    cx.axis_of("X", "axis")
}

fn total(sizes: &[i64]) -> OpResult<i64> {
    if sizes.iter().any(|&size| size < 0) {
        return Ok(-1);
    }
    let sum = sizes.iter().try_fold(0i64, |sum, &size| sum.checked_add(size));
    sum.ok_or_else(|| format!("the sizes {sizes:?} add up to too much; use smaller ones"))
}

fn concat() -> OpDef {
    OpDef::new("concat", "Joins tensors along `axis`.")
        .input(Slot::new("X").list())
        .output("Out")
        .attr("axis", 0)
        // Paddle's gradient of `split` inherits these.
        .tolerates("num")
        .tolerates("sections")
        .shape_rule(|cx| {
            let axis = real_axis(cx)?;
            let mut out = cx.common_type("X", Some(axis))?;
            out.shape[axis] = total(&Vec::from_iter(cx.inputs("X").iter().map(|x| x.shape[axis])))?;
            cx.set("Out", out);
            Ok(())
        })
        .lowering(|cx| {
            let (first, inputs) = (cx.input("X")?, cx.inputs("X"));
            if inputs.len() == 1 {
                return cx.set_reshaped("Out", &first);
            }
            let axis = cx.axis("axis", first.rank())?;
            let out =
                cx.output_like("Out", inputs.iter().max_by_key(|x| x.distinct_len()).unwrap_or(&first))?;
            copy_each(cx, &parts(&out, axis, inputs.iter().map(|x| x.shape[axis])), &inputs);
            Ok(())
        })
        .gradient(Gradient::op(&["X"], &["Out"], &["X"]).lowering(|cx| {
            let (inputs, grad) = (cx.inputs("X"), cx.input("Out@GRAD")?);
            let axis = cx.axis("axis", grad.rank())?;
            cx.set_all("X@GRAD", parts(&grad, axis, inputs.iter().map(|x| x.shape[axis])));
            Ok(())
        }))
}

fn stacked_type(cx: &mut Infer, input: &str, output: &str) -> OpResult {
    let mut out = cx.common_type(input, None)?;
    let axis = cx.axis("axis", out.shape.len() + 1).map_err(|why| cx.about(input, &why))?;
    out.shape.insert(axis, cx.inputs(input).len() as i64);
    cx.set(output, out);
    Ok(())
}

fn stack_into(cx: &mut Lower, input: &str, output: &str) -> OpResult {
    let (inputs, out) = (cx.inputs(input), cx.output(output)?);
    let axis = cx.axis("axis", out.rank())?;
    copy_each(cx, &layers(&out, axis), &inputs);
    Ok(())
}

fn stack() -> OpDef {
    OpDef::new("stack", "Joins tensors of one shape along a new axis.")
        .input(Slot::new("X").list())
        .output("Y")
        .attr("axis", 0)
        .shape_rule(|cx| stacked_type(cx, "X", "Y"))
        .lowering(|cx| stack_into(cx, "X", "Y"))
        .gradient(Gradient::op(&["X"], &["Y"], &["X"]).lowering(|cx| {
            let grad = cx.input("Y@GRAD")?;
            let axis = cx.axis("axis", grad.rank())?;
            cx.set_all("X@GRAD", layers(&grad, axis));
            Ok(())
        }))
}

/// The sizes of the parts of an axis of `size`.
fn sections(cx: &Call, size: i64) -> OpResult<Vec<i64>> {
    let (mut sections, num, outputs) = (cx.ints("sections"), cx.int("num"), cx.op.outputs.get("Out").len());
    let count = if sections.is_empty() { num } else { sections.len() as i64 };
    if count != outputs as i64 || count == 0 {
        return Err(format!(
            "`num` or `sections` asks for {count} parts, but `Out` has {outputs}; make them agree"
        ));
    }
    if sections.is_empty() {
        if size > 0 && size % num != 0 {
            return Err(format!("{num} equal parts do not make {size}; give `sections` instead"));
        }
        return Ok(vec![if size < 0 { -1 } else { size / num }; outputs]);
    }
    let open: Vec<usize> = (0..sections.len()).filter(|&part| sections[part] == -1).collect();
    let given = total(&without(&sections, &open))?;
    match open[..] {
        [] if given >= 0 && merged(given, size).is_some() => {}
        [_] if given >= 0 && size < 0 => {}
        [part] if (0..=size).contains(&given) => sections[part] = size - given,
        _ => {
            return Err(format!(
                "`sections` cannot be {sections:?}; they must add up to {size}, with at most one -1"
            ));
        }
    }
    Ok(sections)
}

fn split() -> OpDef {
    OpDef::new("split", "Cuts `axis` into `num` equal parts, or into `sections`, one of which may be -1.")
        .input("X")
        .output(Slot::new("Out").list())
        .attr("sections", Vec::<i32>::new())
        .attr("num", 0)
        .attr("axis", 0)
        .attr("use_mkldnn", false)
        .attr("mkldnn_data_type", "float32")
        .shape_rule(|cx| {
            let (x, axis) = (cx.input("X")?, real_axis(cx)?);
            let sizes = sections(cx, x.shape[axis]).map_err(|why| cx.about("X", &why))?;
            let part =
                |size| TensorType::new(x.dtype, [&x.shape[..axis], &[size], &x.shape[axis + 1..]].concat());
            cx.set_all("Out", sizes.into_iter().map(part));
            Ok(())
        })
        .lowering(|cx| {
            let x = cx.input("X")?;
            let axis = cx.axis("axis", x.rank())?;
            let sizes = sections(cx, x.shape[axis] as i64)?;
            cx.set_all("Out", parts(&x, axis, sizes.into_iter().map(|size| size as usize)));
            Ok(())
        })
        .gradient(Gradient::recipe(&["Out"], &["X"], |cx| join_gradients(cx, "concat", "Out")))
}

/// Joins the parts' gradients, with zeros for a part that has none.
fn join_gradients(cx: &mut Grads, kind: &str, result: &str) -> OpResult<Vec<Op>> {
    let (mut ops, mut grads) = (Vec::new(), cx.of_outputs.get("Out").to_vec());
    for (grad, part) in grads.iter_mut().zip(cx.call.op.outputs.get("Out")).filter(|(grad, _)| *grad == EMPTY)
    {
        *grad = cx.names.fresh(&format!("{part}.zeros"));
        ops.push(Op::new("fill_zeros_like").input("X", part).output("Out", grad.clone()));
    }
    let mut join = Op::new(kind).attr("axis", cx.int("axis") as i32);
    join.inputs.set("X", grads);
    join.outputs.set(result, cx.of_inputs.get("X"));
    ops.push(join);
    Ok(ops)
}

fn unstacking(name: &str, summary: &str, slot: &'static str) -> OpDef {
    OpDef::new(name, summary)
        .input("X")
        .output(Slot::new(slot).list())
        .attr("axis", 0)
        .shape_rule(move |cx| {
            let (x, axis, count) = (cx.input("X")?, real_axis(cx)?, cx.op.outputs.get(slot).len());
            if merged(x.shape[axis], count as i64).is_none() {
                return Err(
                    cx.about("X", &format!("`{slot}` needs {} variables, not {count}", x.shape[axis]))
                );
            }
            cx.set_all(slot, vec![TensorType::new(x.dtype, without(&x.shape, &[axis])); count]);
            Ok(())
        })
        .lowering(move |cx| {
            let x = cx.input("X")?;
            cx.axis("axis", x.rank()).map(|axis| cx.set_all(slot, layers(&x, axis)))
        })
}

fn unbind() -> OpDef {
    unstacking("unbind", "The slices at each place of `axis`, without that axis.", "Out")
        .gradient(Gradient::recipe(&["Out"], &["X"], |cx| join_gradients(cx, "stack", "Y")))
}

fn unstack() -> OpDef {
    unstacking("unstack", "The same as `unbind`.", "Y").attr("num", 0).gradient(
        Gradient::op(&[], &["Y"], &["X"])
            .shape_rule(|cx| stacked_type(cx, "Y@GRAD", "X@GRAD"))
            .lowering(|cx| stack_into(cx, "Y@GRAD", "X@GRAD")),
    )
}

/// Each sliced axis with the cells kept, or `None` where its size is unknown.
fn windows(cx: &Call, shape: &[i64]) -> OpResult<Vec<(usize, Option<Range<usize>>)>> {
    let (axes, starts, ends) = (cx.axes("axes", shape.len())?, cx.ints("starts"), cx.ints("ends"));
    if starts.len() != axes.len() || ends.len() != axes.len() {
        return Err("`starts` and `ends` need one entry for each of `axes`".to_owned());
    }
    let dropped = cx.axes("decrease_axis", shape.len())?;
    let window = |(axis, (start, end)): (usize, (i64, i64))| {
        let size = shape[axis];
        // Paddle writes `x[i]` as `i..i + 1`, even if `i` turns out to be -1.
        let end = if (start, end) == (-1, 0) && dropped.contains(&axis) { size } else { end };
        let cell = |place: i64| (if place < 0 { place + size } else { place }).clamp(0, size) as usize;
        (axis, (size >= 0).then(|| cell(start)..cell(end).max(cell(start))))
    };
    Ok(axes.into_iter().zip(starts.into_iter().zip(ends)).map(window).collect())
}

fn sliced_shape(cx: &Call, input: &[i64]) -> OpResult<Vec<i64>> {
    let mut shape = input.to_vec();
    for (axis, cells) in windows(cx, input)? {
        shape[axis] = cells.map_or(-1, |cells| cells.len() as i64);
    }
    let dropped = cx.axes("decrease_axis", shape.len())?;
    match dropped.iter().find(|&&axis| merged(shape[axis], 1).is_none()) {
        Some(&axis) => {
            Err(format!("`decrease_axis` drops axis {axis}, of size {}; slice it to 1", shape[axis]))
        }
        None => Ok(without(&shape, &dropped)),
    }
}

fn known_windows(cx: &Call, view: &View) -> OpResult<Vec<(usize, Range<usize>)>> {
    let windows = windows(cx, &signed(&view.shape))?;
    Ok(windows.into_iter().filter_map(|(axis, cells)| Some((axis, cells?))).collect())
}

fn slice() -> OpDef {
    let def = OpDef::new("slice", "Keeps `starts` up to `ends` on `axes`, then drops `decrease_axis`.");
    ["axes", "starts", "ends", "infer_flags", "decrease_axis"]
        .into_iter()
        .fold(def, |def, name| def.attr(name, Vec::<i32>::new()))
        .input("Input")
        .sized_by("starts", "StartsTensor", "StartsTensorList")
        .sized_by("ends", "EndsTensor", "EndsTensorList")
        .output("Out")
        .shape_rule(|cx| {
            let input = cx.input("Input")?;
            let shape = sliced_shape(cx, &input.shape).map_err(|why| cx.about("Input", &why))?;
            cx.set("Out", TensorType::new(input.dtype, shape));
            Ok(())
        })
        .lowering(|cx| {
            let mut view = cx.input("Input")?;
            for (axis, cells) in known_windows(cx, &view)? {
                view = view.sliced(axis, cells.start, cells.len(), 1);
            }
            cx.set_reshaped("Out", &view)
        })
        .gradient(Gradient::op(&["Input"], &["Out"], &["Input"]).lowering(|cx| {
            let (input, grad) = (cx.input("Input")?, cx.input("Out@GRAD")?);
            let mut inside = cx.output_like("Input@GRAD", &input)?;
            for (axis, cells) in known_windows(cx, &input)? {
                let pieces = parts(&inside, axis, [cells.start, cells.len(), input.shape[axis] - cells.end]);
                cx.emit.map(&pieces[0], 0.0);
                cx.emit.map(&pieces[2], 0.0);
                inside = pieces[1].clone();
            }
            let grad = cx.emit.reshape(&grad, &inside.shape);
            cx.emit.map(&inside, &grad);
            Ok(())
        }))
}
