//! Ops that show a tensor's elements under another shape. Most are views, and move nothing.

use super::rules::{merged, padded, product, without, wrap_axis};
use super::{Call, Form, Gradient, Holds, Infer, Lower, OpDef, OpResult, Slot};
use crate::ir::TensorType;

/// The result's shape, from the attributes and the input's shape.
type Rule = fn(&Call, &[i64]) -> OpResult<Vec<i64>>;

pub(super) fn defs() -> Vec<OpDef> {
    let none = Vec::<i32>::new;
    vec![
        reshaping(
            "reshape2",
            "Takes `shape`, in which 0 copies the input's size and -1 is inferred.",
            reshape,
        )
        .attr("shape", none())
        .sized_by("shape", "Shape", "ShapeTensor")
        .attr("use_mkldnn", false)
        .attr("use_quantizer", false)
        .attr("mkldnn_data_type", "float32")
        .gradient(reshaping_gradient().shape_rule(any_shape_back)),
        reshaping("flatten_contiguous_range", "Merges the axes from `start_axis` to `stop_axis`.", flatten)
            .attr("start_axis", 1)
            .attr("stop_axis", 1),
        reshaping(
            "squeeze2",
            "Drops those of `axes` that have size 1; with none given, all that do.",
            squeeze,
        )
        .attr("axes", none()),
        reshaping("unsqueeze2", "Inserts an axis of size 1 at each of `axes` in turn.", unsqueeze)
            .attr("axes", none()),
        transpose(),
        expand(),
        expand_as(),
        tile(),
    ]
}

fn apply(cx: &mut Infer, rule: Rule) -> OpResult {
    let x = cx.input("X")?;
    let shape = rule(cx, &x.shape).map_err(|why| cx.about("X", &why))?;
    cx.set("Out", TensorType::new(x.dtype, shape));
    cx.set("XShape", TensorType::new(x.dtype, [&[0], &x.shape[..]].concat()));
    Ok(())
}

/// An op that tells its gradient the input's shape through `XShape`.
fn with_x_shape(name: &str, summary: &str, rule: Rule) -> OpDef {
    OpDef::new(name, summary)
        .linear_form(Form::Copy)
        .input("X")
        .output("Out")
        .output(Slot::new("XShape").holds(Holds::Nothing).side())
        .shape_rule(move |cx| apply(cx, rule))
}

fn reshaping(name: &str, summary: &str, rule: Rule) -> OpDef {
    with_x_shape(name, summary, rule)
        .lowering(|cx| {
            cx.fill("XShape", 0.0)?;
            cx.input("X").and_then(|x| cx.set_reshaped("Out", &x))
        })
        .gradient(reshaping_gradient())
}

fn reshaping_gradient() -> Gradient {
    Gradient::op(&["XShape"], &["Out"], &["X"])
        .lowering(|cx| cx.input("Out@GRAD").and_then(|grad| cx.set_reshaped("X@GRAD", &grad)))
}

/// The gradient of a reshape cannot trust `shape`: its forward op may have had its sizes from variables.
fn any_shape_back(cx: &mut Infer) -> OpResult {
    let grad = cx.input("Out@GRAD")?;
    let shape = cx.input("XShape")?.shape.get(1..).ok_or("`XShape` must be the forward op's output")?;
    if merged(product(shape)?, product(&grad.shape)?).is_none() {
        return Err(format!(
            "{} should have as many elements as the shape {shape:?}",
            cx.describe("Out@GRAD")
        ));
    }
    cx.set("X@GRAD", TensorType::new(grad.dtype, shape));
    Ok(())
}

fn reshape(cx: &Call, x: &[i64]) -> OpResult<Vec<i64>> {
    let asked = cx.ints("shape");
    let misfit = |why: &str| format!("`shape` cannot be {asked:?}: {why}");
    let inferred: Vec<usize> = (0..asked.len()).filter(|&axis| asked[axis] < 0).collect();
    if inferred.len() > 1 || asked.iter().any(|&size| size < -1) {
        return Err(misfit("give at most one -1, and no other negative size"));
    }
    let copied: Vec<usize> = (0..asked.len().min(x.len())).filter(|&axis| asked[axis] == 0).collect();
    let mut shape = asked.clone();
    copied.iter().for_each(|&axis| shape[axis] = x[axis]);
    // Copied axes cancel out, so that an unknown batch size among them hides nothing.
    let have = product(&without(x, &copied))?;
    let given = product(&without(&asked, &[&copied[..], &inferred].concat()))?;
    match inferred.first() {
        Some(&axis) if have < 0 => shape[axis] = -1,
        Some(&axis) if given > 0 && have % given == 0 => shape[axis] = have / given,
        None if merged(have, given).is_some() || x.contains(&0) && shape.contains(&0) => {}
        _ => return Err(misfit("it must keep the number of elements")),
    }
    Ok(shape)
}

fn flatten(cx: &Call, x: &[i64]) -> OpResult<Vec<i64>> {
    let (start, stop) = (cx.axis("start_axis", x.len())?, cx.axis("stop_axis", x.len())?);
    if start > stop {
        return Err("`start_axis` comes after `stop_axis`; swap them".to_owned());
    }
    if x.is_empty() {
        return Ok(vec![1]);
    }
    Ok([&x[..start], &[product(&x[start..=stop])?], &x[stop + 1..]].concat())
}

fn squeeze(cx: &Call, x: &[i64]) -> OpResult<Vec<i64>> {
    let listed = cx.ints("axes").into_iter().map(|axis| wrap_axis("axes", axis, x.len()));
    let listed = listed.collect::<OpResult<Vec<_>>>()?;
    let goes = |&axis: &usize| match x[axis] {
        1 => listed.is_empty() || listed.contains(&axis),
        size => size < 0 && listed.contains(&axis),
    };
    Ok(without(x, &Vec::from_iter((0..x.len()).filter(goes))))
}

fn unsqueeze(cx: &Call, x: &[i64]) -> OpResult<Vec<i64>> {
    let mut shape = x.to_vec();
    for axis in cx.ints("axes") {
        shape.insert(wrap_axis("axes", axis, shape.len() + 1)?, 1);
    }
    Ok(shape)
}

fn permutation(cx: &Call, rank: usize) -> OpResult<Vec<usize>> {
    let order = cx.axes("axis", rank)?;
    if order.len() != rank {
        return Err(format!("`axis` cannot be {:?}; list each of the {rank} axes once", cx.ints("axis")));
    }
    Ok(order)
}

fn transpose() -> OpDef {
    let rule: Rule = |cx, x| Ok(permutation(cx, x.len())?.into_iter().map(|axis| x[axis]).collect());
    with_x_shape("transpose2", "Axis `i` of the result is axis `axis[i]` of the input.", rule)
        .attr("axis", Vec::<i32>::new())
        .tolerates("data_format")
        .lowering(|cx| {
            let x = cx.input("X")?;
            let order = permutation(cx, x.rank())?;
            cx.set("Out", x.permuted(&order));
            cx.fill("XShape", 0.0)
        })
        .gradient(Gradient::op(&["XShape"], &["Out"], &["X"]).lowering(|cx| {
            let grad = cx.input("Out@GRAD")?;
            let order = permutation(cx, grad.rank())?;
            cx.set("X@GRAD", grad.unpermuted(&order));
            Ok(())
        }))
}

fn expanded(cx: &Call, x: &[i64]) -> OpResult<Vec<i64>> {
    grown(x, &cx.ints("shape"))
}

fn grown(x: &[i64], asked: &[i64]) -> OpResult<Vec<i64>> {
    let misfit =
        || format!("`shape` cannot be {asked:?}; only new leading axes and those of size 1 may grow");
    let new_axes = asked.len().checked_sub(x.len()).ok_or_else(misfit)?;
    let sizes = padded(x, asked.len(), 1).into_iter().zip(asked).enumerate();
    let sizes = sizes.map(|(axis, (size, &target))| match target {
        -1 if axis >= new_axes => Some(size),
        0.. if size == 1 || merged(size, target).is_some() => Some(target),
        _ => None,
    });
    sizes.collect::<Option<_>>().ok_or_else(misfit)
}

fn broadcasting(name: &str, summary: &str) -> OpDef {
    OpDef::new(name, summary).linear_form(Form::Copy).input("X").output("Out").lowering(|cx| {
        let (x, (_, shape)) = (cx.input("X")?, cx.output_type("Out")?);
        cx.set("Out", x.broadcast(&shape));
        Ok(())
    })
}

fn broadcast_gradient() -> Gradient {
    Gradient::op(&["X"], &["Out"], &["X"]).lowering(|cx| {
        let (x, grad) = (cx.input("X")?, cx.input("Out@GRAD")?);
        cx.unbroadcast("X@GRAD", &x.shape, &grad)
    })
}

fn expand() -> OpDef {
    broadcasting("expand_v2", "Broadcasts to `shape`, in which -1 keeps the input's size.")
        .attr("shape", Vec::<i32>::new())
        .sized_by("shape", "Shape", "expand_shapes_tensor")
        .shape_rule(|cx| apply(cx, expanded))
        .gradient(broadcast_gradient())
}

/// The type of `X` once it has `shape`, whose sizes may be unknown.
fn broadcast_to(cx: &Infer, shape: &[i64]) -> OpResult<TensorType> {
    let x = cx.input("X")?;
    let mut sizes = x.shape.iter().rev().zip(shape.iter().rev());
    if x.shape.len() > shape.len()
        || sizes.any(|(&size, &target)| size != 1 && merged(size, target).is_none())
    {
        return Err(format!("{} does not broadcast to {shape:?}; reshape it", cx.describe("X")));
    }
    Ok(TensorType::new(x.dtype, Vec::from_iter(shape.iter().map(|&size| size.max(-1)))))
}

fn expand_as() -> OpDef {
    broadcasting("expand_as_v2", "Broadcasts to the shape of `y`, or else to `target_shape`.")
        .input(Slot::new("Y").holds(Holds::Nothing).optional())
        .attr("target_shape", Vec::<i32>::new())
        .shape_rule(|cx| {
            let shape = cx.optional("Y").map_or_else(|| cx.ints("target_shape"), |y| y.shape.clone());
            broadcast_to(cx, &shape).map(|out| cx.set("Out", out))
        })
        .gradient(broadcast_gradient().shape_rule(|cx| {
            broadcast_to(cx, &cx.input("Out@GRAD")?.shape)?;
            cx.same_dtype("X", "Out@GRAD")?;
            cx.input("X").map(|x| cx.set("X@GRAD", x.clone()))
        }))
}

fn tiled(cx: &Call, x: &[i64]) -> OpResult<Vec<i64>> {
    let times = cx.ints("repeat_times");
    if times.iter().any(|&count| count < 1) {
        return Err(format!("`repeat_times` cannot be {times:?}; give counts of 1 or more"));
    }
    let rank = times.len().max(x.len());
    let pairs = padded(x, rank, 1).into_iter().zip(padded(&times, rank, 1));
    pairs.map(|(size, count)| product(&[size, count])).collect()
}

/// The shapes of the input and of the result, with each axis split into its repeats and its own cells.
fn tile_shapes(cx: &Lower, x: &[usize]) -> [Vec<usize>; 2] {
    let times = cx.ints("repeat_times");
    let rank = times.len().max(x.len());
    let pairs = padded(x, rank, 1).into_iter().zip(padded(&times, rank, 1));
    [
        pairs.clone().flat_map(|(size, _)| [1, size]).collect(),
        pairs.flat_map(|(size, count)| [count as usize, size]).collect(),
    ]
}

fn tile() -> OpDef {
    OpDef::new("tile", "Repeats the whole tensor `repeat_times` along each axis.")
        .linear_form(Form::Copy)
        .input("X")
        .output("Out")
        .attr("repeat_times", Vec::<i32>::new())
        .sized_by("repeat_times", "RepeatTimes", "repeat_times_tensor")
        .shape_rule(|cx| apply(cx, tiled))
        .lowering(|cx| {
            let x = cx.input("X")?;
            let [once, repeated] = tile_shapes(cx, &x.shape);
            let tiles = cx.emit.reshape(&x, &once).broadcast(&repeated);
            cx.set_reshaped("Out", &tiles)
        })
        .gradient(Gradient::op(&["X"], &["Out"], &["X"]).lowering(|cx| {
            let (x, grad) = (cx.input("X")?, cx.input("Out@GRAD")?);
            let [once, repeated] = tile_shapes(cx, &x.shape);
            let tiles = cx.emit.reshape(&grad, &repeated);
            cx.unbroadcast("X@GRAD", &once, &tiles)
        }))
}
