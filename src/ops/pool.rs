//! 2-D pooling.

use super::window::{Layout, Slide, positive_pair};
use super::{Call, Gradient, Lower, Makes, OpDef, OpResult};
use crate::kernel::{Expr, Kernel, Pool, PoolAxis, PoolKind, View};

pub(super) fn defs() -> Vec<OpDef> {
    let summary = "The `max` or `avg` of each window. With `adaptive`, `ksize` is the size of the result.";
    let def = OpDef::new("pool2d", summary)
        .input("X")
        .output("Out")
        .attr("pooling_type", "")
        .attr("ksize", Vec::<i32>::new())
        .window_attrs()
        .attr("ceil_mode", false)
        .attr("exclusive", true)
        .attr("global_pooling", false)
        .attr("adaptive", false)
        .attr("use_cudnn", false)
        .makes(|cx| matches!(kind(cx), Ok(PoolKind::Average { .. })).then_some(Makes::WindowSum))
        .shape_rule(|cx| {
            kind(cx)?;
            let layout = Layout::of(cx)?;
            let [n, height, width, channels] = layout.sizes(cx, "X")?;
            let [(_, rows), (_, columns)] =
                windows(cx, [height, width]).map_err(|why| cx.about("X", &why))?;
            cx.input("X").map(|x| cx.set("Out", layout.image(x, [n, rows, columns, channels])))
        })
        .lowering(forward)
        .gradient(Gradient::op(&["X", "Out"], &["Out"], &["X"]).lowering(backward));
    vec![def]
}

fn kind(cx: &Call) -> OpResult<PoolKind> {
    Ok(match cx.choice("pooling_type", &["max", "avg"])? {
        "max" => PoolKind::Max,
        _ => PoolKind::Average { exclusive: cx.flag("exclusive") },
    })
}

/// For the height and the width: where the windows lie, and how many there are.
fn windows(cx: &Call, image: [i64; 2]) -> OpResult<[(PoolAxis, i64); 2]> {
    if image.contains(&0) {
        return Err("there is nothing to pool; give images a height and a width".to_owned());
    }
    if cx.flag("global_pooling") {
        return Ok(image.map(|size| (PoolAxis::Adaptive, if cx.flag("adaptive") { size } else { 1 })));
    }
    let sizes = positive_pair(cx, "ksize")?;
    if cx.flag("adaptive") {
        return Ok(sizes.map(|count| (PoolAxis::Adaptive, count)));
    }
    let slides = Slide::both(cx, image, sizes, [1, 1], cx.flag("ceil_mode"))?;
    Ok([0, 1].map(|axis| {
        let Slide { stride, pad_before, outputs, .. } = slides[axis];
        let (size, stride, pad_before) = (sizes[axis] as usize, stride as usize, pad_before as usize);
        // The padding after only enters an inclusive divisor, where Paddle takes it to equal the padding before.
        (PoolAxis::Sliding { size, stride, pad_before, pad_after: pad_before }, outputs)
    }))
}

/// Whether each channel of an image is averaged to one number, which a plain loop does and can fuse.
fn is_global_average(cx: &Call, x: &View, y: &View) -> OpResult<bool> {
    let whole = |(axis, (windows, _)): (usize, (PoolAxis, i64))| {
        let size = x.shape[axis + 1];
        y.shape[axis + 1] == 1 && windows.window(0, size, 1) == (0..size, size)
    };
    let windows = windows(cx, [x.shape[1] as i64, x.shape[2] as i64])?;
    Ok(kind(cx)? != PoolKind::Max && windows.into_iter().enumerate().all(whole))
}

fn area(image: &View) -> f64 {
    (image.shape[1] * image.shape[2]) as f64
}

fn forward(cx: &mut Lower) -> OpResult {
    let layout = Layout::of(cx)?;
    let (x, y) = (layout.nhwc(&cx.input("X")?), layout.output(cx, "Out")?);
    if is_global_average(cx, &x, &y)? {
        cx.emit.run(&x.shape, &[1, 2], &[(&y, Expr::load(&x).sum() / area(&x))]);
        return Ok(());
    }
    emit_pool(cx, &x, &y, None)
}

fn backward(cx: &mut Lower) -> OpResult {
    let layout = Layout::of(cx)?;
    let (x, grad) = (layout.nhwc(&cx.input("X")?), layout.nhwc(&cx.input("Out@GRAD")?));
    if is_global_average(cx, &x, &grad)? {
        let share = cx.emit.alloc(grad.dtype, &grad.shape);
        cx.emit.map(&share, Expr::load(&grad) / area(&x));
        cx.set("X@GRAD", layout.declared(&share.broadcast(&x.shape)));
        return Ok(());
    }
    let x_grad = layout.output(cx, "X@GRAD")?;
    emit_pool(cx, &x, &grad, Some(x_grad))
}

fn emit_pool(cx: &mut Lower, x: &View, y: &View, x_grad: Option<View>) -> OpResult {
    if x.len() > 0 {
        let axes = windows(cx, [x.shape[1] as i64, x.shape[2] as i64])?.map(|(axis, _)| axis);
        let pool = Pool { kind: kind(cx)?, axes, x: cx.emit.dense(x), y: cx.emit.dense(y), x_grad };
        cx.emit.kernels.push(Kernel::Pool(pool));
    }
    Ok(())
}
