//! Pooling of images and volumes.

mod with_index;

use super::window::{Layout, Sizes, Slide, positive, scratch, space};
use super::{Call, Gradient, Infer, Lower, Makes, OpDef, OpResult};
use crate::ir::TensorType;
use crate::kernel::{Emitter, Expr, Kernel, Pool, PoolAxis, PoolKind, View};

pub(super) fn defs() -> Vec<OpDef> {
    let summary = "The `max` or `avg` of each window. With `adaptive`, `ksize` is the size of the result.";
    let mut defs =
        vec![pool("pool2d", summary, 2, "NCHW"), pool("pool3d", "`pool2d` for volumes.", 3, "NCDHW")];
    defs.extend(with_index::defs());
    defs
}

fn pool(name: &str, summary: &str, axes: usize, data_format: &str) -> OpDef {
    OpDef::new(name, summary)
        .input("X")
        .output("Out")
        .attr("pooling_type", "")
        .attr("ksize", Vec::<i32>::new())
        .window_attrs(axes, data_format)
        .attr("ceil_mode", false)
        .attr("exclusive", true)
        .attr("global_pooling", false)
        .attr("adaptive", false)
        .attr("use_cudnn", false)
        .makes(|cx| matches!(kind(cx), Ok(PoolKind::Average { .. })).then_some(Makes::WindowSum))
        .shape_rule(move |cx| {
            kind(cx)?;
            pooled_type(cx, Layout::of(cx)?, axes).map(|out| cx.set("Out", out))
        })
        .lowering(forward)
        .gradient(Gradient::op(&["X", "Out"], &["Out"], &["X"]).lowering(backward))
}

fn pooled_type(cx: &Infer, layout: Layout, axes: usize) -> OpResult<TensorType> {
    let image = layout.sizes(cx, "X", axes)?;
    let windows = windows(cx, &image.space).map_err(|why| cx.about("X", &why))?;
    let space = windows.into_iter().map(|(_, count)| count).collect();
    Ok(layout.image(cx.input("X")?.dtype, Sizes { space, ..image }))
}

fn kind(cx: &Call) -> OpResult<PoolKind> {
    Ok(match cx.choice("pooling_type", &["max", "avg"])? {
        "max" => PoolKind::Max,
        _ => PoolKind::Average { exclusive: cx.flag("exclusive") },
    })
}

/// For each axis of space: where the windows lie, and how many there are.
fn windows(cx: &Call, space: &[i64]) -> OpResult<Vec<(PoolAxis, i64)>> {
    if space.contains(&0) {
        return Err("there is nothing to pool; give images a height and a width".to_owned());
    }
    if cx.flag("global_pooling") {
        let whole = |&size| (PoolAxis::Adaptive, if cx.flag("adaptive") { size } else { 1 });
        return Ok(space.iter().map(whole).collect());
    }
    let sizes = positive(cx, "ksize", space.len())?;
    if cx.flag("adaptive") {
        return Ok(sizes.into_iter().map(|count| (PoolAxis::Adaptive, count)).collect());
    }
    let attr =
        if cx.def.default_attr("ceil_mode").is_some() { "ceil_mode" } else { with_index::PARTIAL_WINDOWS };
    let partial = cx.switch(attr);
    let along = |slide: Slide| {
        let (size, stride, pad_before) =
            (slide.cells as usize, slide.stride as usize, slide.pads[0] as usize);
        // The padding after only enters an inclusive divisor, where Paddle takes it to equal the padding before.
        Ok((PoolAxis::Sliding { size, stride, pad_before, pad_after: pad_before }, slide.windows(partial)?))
    };
    Slide::all(cx, space, &sizes)?.into_iter().map(along).collect()
}

/// Whether each channel of an image is averaged to one number, which a plain loop does and can fuse.
fn is_global_average(cx: &Call, x: &View) -> OpResult<bool> {
    let whole = |((windows, count), &size): ((PoolAxis, i64), &usize)| {
        count == 1 && windows.window(0, size, 1) == (0..size, size)
    };
    Ok(kind(cx)? != PoolKind::Max && windows(cx, &space(x))?.into_iter().zip(&x.shape[1..]).all(whole))
}

fn area(image: &View) -> f64 {
    space(image).into_iter().map(|size| size as f64).product()
}

fn forward(cx: &mut Lower) -> OpResult {
    let layout = Layout::of(cx)?;
    let (x, y) = (layout.nhwc(&cx.input("X")?), layout.output(cx, "Out")?);
    if is_global_average(cx, &x)? {
        cx.emit.run(&x.shape, &Vec::from_iter(1..x.rank() - 1), &[(&y, Expr::load(&x).sum() / area(&x))]);
        return Ok(());
    }
    emit_pool(cx, &x, &y, None)
}

fn backward(cx: &mut Lower) -> OpResult {
    let layout = Layout::of(cx)?;
    let (x, grad) = (layout.nhwc(&cx.input("X")?), layout.nhwc(&cx.input("Out@GRAD")?));
    if is_global_average(cx, &x)? {
        let share = cx.emit.alloc(grad.dtype, &grad.shape);
        cx.emit.map(&share, Expr::load(&grad) / area(&x));
        cx.set("X@GRAD", layout.declared(&share.broadcast(&x.shape)));
        return Ok(());
    }
    let x_grad = layout.output(cx, "X@GRAD")?;
    emit_pool(cx, &x, &grad, Some(x_grad))
}

fn emit_pool(cx: &mut Lower, x: &View, y: &View, x_grad: Option<View>) -> OpResult {
    if x.len() == 0 {
        return Ok(());
    }
    let (kind, windows) = (kind(cx)?, windows(cx, &space(x))?);
    let axes = Vec::from_iter(windows.into_iter().map(|(axis, _)| axis));
    let [rows, columns] = axes[..] else { return emit_volumes(cx.emit, kind, &axes, x, y, x_grad) };
    let pool = Pool { kind, axes: [rows, columns], x: cx.emit.dense(x), y: cx.emit.dense(y), x_grad };
    cx.emit.kernels.push(Kernel::Pool(pool));
    Ok(())
}

/// Pools each plane and then the depth, in which order the first of equal cells still wins. Both are wide.
fn emit_volumes(
    emit: &mut Emitter,
    kind: PoolKind,
    axes: &[PoolAxis],
    x: &View,
    y: &View,
    x_grad: Option<View>,
) -> OpResult {
    let wide = x.dtype.widened();
    let widened = |emit: &mut Emitter, view: &View| {
        let copy = if view.dtype == wide { return emit.dense(view) } else { emit.alloc(wide, &view.shape) };
        emit.map(&copy, view);
        copy
    };
    let stage = |emit: &mut Emitter, is_depth: bool, x: &View, y: &View, x_grad: Option<&View>| {
        let single = PoolAxis::Sliding { size: 1, stride: 1, pad_before: 0, pad_after: 0 };
        let axes = if is_depth { [axes[0], single] } else { [axes[1], axes[2]] };
        let mut images = |view: &View| {
            let [n, d, h, w, c] = [0, 1, 2, 3, 4].map(|axis| view.shape[axis]);
            emit.reshape(view, &if is_depth { [n, d, h * w, c] } else { [n * d, h, w, c] })
        };
        let pool = Pool { kind, axes, x: images(x), y: images(y), x_grad: x_grad.map(images) };
        emit.kernels.push(Kernel::Pool(pool));
    };
    let written = x_grad.as_ref().unwrap_or(y);
    let result = if written.dtype == wide { written.clone() } else { emit.alloc(wide, &written.shape) };
    let (x, planes) = (widened(emit, x), scratch(emit, wide, &[&x.shape[..2], &y.shape[2..]].concat())?);
    stage(emit, false, &x, &planes, None);
    if x_grad.is_some() {
        let (grad, planes_grad) = (widened(emit, y), emit.alloc(wide, &planes.shape));
        stage(emit, true, &planes, &grad, Some(&planes_grad));
        stage(emit, false, &x, &planes_grad, Some(&result));
    } else {
        stage(emit, true, &planes, &result, None);
    }
    if result != *written {
        emit.map(written, &result);
    }
    Ok(())
}
