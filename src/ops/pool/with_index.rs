//! Max pooling that also tells where each maximum lies.

use super::{pooled_type, windows};
use crate::ir::{DType, TensorType};
use crate::kernel::{Expr, Reduce};
use crate::ops::index::scatter_add;
use crate::ops::rules::{product, signed};
use crate::ops::window::{Layout, Taps};
use crate::ops::{Gradient, Holds, Lower, OpDef, OpResult, Slot};

/// Paddle 3's `ceil_mode`, which Paddle 2 ignores in these ops.
pub(super) const PARTIAL_WINDOWS: &str = "partial_windows";

pub(super) fn defs() -> [OpDef; 2] {
    let summary = "Max pooling. `Mask` has the row-major place of each first maximum within its channel.";
    [
        with_index("max_pool2d_with_index", summary, 2),
        with_index("max_pool3d_with_index", "`max_pool2d_with_index` for volumes.", 3),
    ]
}

fn with_index(name: &str, summary: &str, axes: usize) -> OpDef {
    OpDef::new(name, summary)
        .input("X")
        .output("Out")
        .output(Slot::new("Mask").holds(Holds::Other).side())
        .attr("ksize", Vec::<i32>::new())
        .attr("strides", vec![1; axes])
        .attr("paddings", vec![0; axes])
        .attr("global_pooling", false)
        .attr("adaptive", false)
        .tolerates(PARTIAL_WINDOWS)
        // Paddle 2's Python passes these along, and its kernels ignore them.
        .only("pooling_type", "max")
        .tolerates("padding_algorithm")
        .tolerates("exclusive")
        .tolerates("ceil_mode")
        .tolerates("data_format")
        .shape_rule(move |cx| {
            let out = pooled_type(cx, Layout::CHANNELS_FIRST, axes)?;
            if product(&cx.input("X")?.shape[2..])? > i32::MAX.into() {
                return Err(cx.about("X", "a channel has more cells than int32 can count; split it"));
            }
            if cx.ints("paddings").len() != axes {
                return Err(format!("`paddings` cannot be {:?}; give {axes} numbers", cx.ints("paddings")));
            }
            cx.set("Mask", TensorType::new(DType::Int32, &out.shape[..]));
            cx.set("Out", out);
            Ok(())
        })
        .lowering(forward)
        .gradient(Gradient::op(&["X", "Mask"], &["Out"], &["X"]).lowering(backward))
}

/// Pools one axis at a time, and carries the place of each maximum so far.
fn forward(cx: &mut Lower) -> OpResult {
    let mut best = cx.input("X")?;
    let (rank, space) = (best.rank(), best.shape[2..].to_vec());
    let mut place = cx.emit.alloc(DType::Int32, &space);
    cx.emit.map(&place, Expr::position(&space));
    place = place.broadcast(&best.shape);
    for (axis, (windows, count)) in (2..).zip(windows(cx, &signed(&space))?) {
        let (size, count) = (best.shape[axis], count as usize);
        let taps =
            Taps::new(size, count, |index| windows.window(index, size, count).0.map(|cell| (cell, 1.0)))?;
        if taps.has_empty_row() {
            return Err("a window lies wholly in the padding; pad less".to_owned());
        }
        let cells = taps.cells(cx.emit, axis, rank)?;
        let next_best = taps.temporary(cx.emit, best.dtype, &best, axis)?;
        let next_place = cx.emit.alloc_like(DType::Int32, &next_best.shape, &next_best);
        let shape = [&cells.shape[..1], &next_best.shape].concat();
        let (value, is_there) = (Expr::lookup(&best, axis, &cells), Expr::load(&cells).ge(0));
        cx.emit.run(
            &shape,
            &[0],
            &[(&next_best, is_there.select(&value, f64::NEG_INFINITY).reduce(Reduce::Max))],
        );
        let wins = is_there.and(value.equals(&next_best).or(value.differs(&value)));
        let first = wins.select(Expr::lookup(&place, axis, &cells), i64::MAX).reduce(Reduce::Min);
        cx.emit.run(&shape, &[0], &[(&next_place, first)]);
        (best, place) = (next_best, next_place);
    }
    cx.set("Out", best);
    cx.set("Mask", place);
    Ok(())
}

fn backward(cx: &mut Lower) -> OpResult {
    let (x, mask, grad) = (cx.input("X")?, cx.input("Mask")?, cx.input("Out@GRAD")?);
    let cells: usize = x.shape[2..].iter().product();
    let channel = Expr::position(&[&x.shape[..2], &vec![1; x.rank() - 2]].concat());
    let index = cx.emit.alloc(DType::Int64, &mask.shape);
    cx.emit.map(&index, channel * cells as i64 + &mask);
    scatter_add(cx, "X@GRAD", &index, &grad, [1, x.len(), 1])
}
