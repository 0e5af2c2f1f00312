//! Ops that fold axes.

mod determinant;
mod norms;

use super::emitting::scalar;
use super::emitting::switches::SPLIT_TIES;
use super::position::scan::{Scan, stored};
use super::rows::Rows;
use super::rules::{collapsed, without};
use super::{Call, Form, Gradient, Infer, Lower, OpDef, OpResult, Precision};
use crate::ir::{Attr, DType, TensorType};
use crate::kernel::{Expr, Reduce, Ty, View};

/// A row's result, from its elements, their count and the result's dtype.
type Fold = fn(Expr, f64, DType) -> Expr;

pub(super) fn defs() -> Vec<OpDef> {
    let same = |cx: &Infer| Ok(cx.input("X")?.dtype);
    let floating = |cx: &Infer| Ok(cx.floating("X")?.dtype);
    let boolean = |cx: &Infer| Ok(cx.boolean("X")?.dtype);
    let mean: Fold = |x, count, _| x.sum() / count;
    [
        along(
            "reduce_sum",
            "Sums the axes in `dim`, in `out_dtype` if that is set.",
            vec![0],
            sum_dtype,
            sum,
        )
        .precision(Precision::Fp32)
        .linear_form(Form::Sum)
        .gradient(spread(false)),
        along("reduce_mean", "Averages the axes in `dim`.", vec![0], floating, mean)
            .precision(Precision::Fp32)
            .linear_form(Form::Mean)
            .gradient(spread(true)),
        along(
            "reduce_max",
            "The largest along `dim`. Every tie gets the whole gradient.",
            vec![0],
            same,
            largest,
        )
        .tolerates(SPLIT_TIES)
        .gradient(to_extremes(false)),
        along(
            "reduce_min",
            "The smallest along `dim`. Every tie gets the whole gradient.",
            vec![0],
            same,
            smallest,
        )
        .tolerates(SPLIT_TIES)
        .gradient(to_extremes(false)),
        along("reduce_amax", "The largest along `dim`. Ties share the gradient.", vec![0i64], same, largest)
            .gradient(to_extremes(true)),
        along(
            "reduce_amin",
            "The smallest along `dim`. Ties share the gradient.",
            vec![0i64],
            same,
            smallest,
        )
        .gradient(to_extremes(true)),
        product(),
        along("reduce_any", "Whether any along `dim` is true.", vec![0i64], boolean, |x, _, _| {
            x.reduce(Reduce::Max).gt(0)
        }),
        along("reduce_all", "Whether all along `dim` are true.", vec![0i64], boolean, |x, _, _| {
            x.reduce(Reduce::Min).gt(0)
        }),
        whole("mean", "The mean of all elements, as a 0-D tensor.", &[], mean)
            .linear_form(Form::Mean)
            .gradient(spread(true)),
        whole("squared_l2_norm", "The sum of all squares, with shape `[1]`.", &[1], |x, _, _| {
            (&x * &x).sum()
        })
        .gradient(Gradient::op(&["X"], &["Out"], &["X"]).lowering(|cx| {
            let (x, grad) = (cx.input("X")?, cx.input("Out@GRAD")?);
            cx.map("X@GRAD", &x, scalar(&grad) * 2.0 * &x)
        })),
        determinant::def(),
    ]
    .into_iter()
    .chain(norms::defs())
    .collect()
}

/// An empty `dim` means every axis, and so does an op that has no `dim`.
fn folded_axes(cx: &Call, rank: usize) -> OpResult<Vec<usize>> {
    let defined =
        |names: [&'static str; 2]| names.into_iter().find(|name| cx.def.default_attr(name).is_some());
    let everything = defined(["reduce_all", "asvector"]).is_some_and(|name| cx.flag(name));
    match defined(["dim", "axis"]).filter(|_| !everything) {
        Some(name) if matches!(cx.def.default_attr(name), Some(Attr::Int(_))) => {
            Ok(Vec::from_iter(Some(cx.axis(name, rank)?).filter(|_| rank > 0)))
        }
        Some(name) if !cx.ints(name).is_empty() => cx.axes(name, rank),
        _ => Ok((0..rank).collect()),
    }
}

fn set_folded(cx: &mut Infer, keep: &str, dtype: DType) -> OpResult {
    let x = cx.input("X")?;
    let axes = folded_axes(cx, x.shape.len()).map_err(|why| cx.about("X", &why))?;
    let shape = if cx.flag(keep) { collapsed(&x.shape, &axes) } else { without(&x.shape, &axes) };
    cx.set("Out", TensorType::new(dtype, shape));
    Ok(())
}

fn count(x: &View, axes: &[usize]) -> f64 {
    axes.iter().map(|&axis| x.shape[axis] as f64).product()
}

fn reduction(name: &str, summary: &str, fold: Fold) -> OpDef {
    OpDef::new(name, summary).form(Form::Reduce).input("X").output("Out").lowering(move |cx| {
        let x = cx.input("X")?;
        let axes = folded_axes(cx, x.rank())?;
        if let Some(out) = cx.output_as("Out", &collapsed(&x.shape, &axes), &x)? {
            cx.emit.run(&x.shape, &axes, &[(&out, fold(Expr::load(&x), count(&x, &axes), out.dtype))]);
        }
        Ok(())
    })
}

fn along(
    name: &str,
    summary: &str,
    dim: impl Into<Attr>,
    dtype: fn(&Infer) -> OpResult<DType>,
    fold: Fold,
) -> OpDef {
    reduction(name, summary, fold)
        .attr("dim", dim)
        .attr("keep_dim", false)
        .attr("reduce_all", false)
        .attr("in_dtype", -1)
        .attr("out_dtype", -1)
        .shape_rule(move |cx| dtype(cx).and_then(|dtype| set_folded(cx, "keep_dim", dtype)))
}

fn whole(name: &str, summary: &str, shape: &'static [i64], fold: Fold) -> OpDef {
    reduction(name, summary, fold)
        .precision(Precision::Fp32)
        .shape_rule(move |cx| cx.floating("X").map(|x| cx.set("Out", TensorType::new(x.dtype, shape))))
}

fn sum_dtype(cx: &Infer) -> OpResult<DType> {
    match cx.input("X")?.dtype {
        _ if cx.int("out_dtype") != -1 => cx.dtype("out_dtype"),
        DType::Bool | DType::Int32 => Ok(DType::Int64),
        dtype => Ok(dtype),
    }
}

fn sum(x: Expr, _: f64, dtype: DType) -> Expr {
    x.to(Ty::of(dtype)).sum()
}

/// An input of the `_grad` op that has the result's shape, with the folded axes put back.
fn unfolded(cx: &mut Lower, slot: &str, x: &View) -> OpResult<View> {
    let (view, axes) = (cx.input(slot)?, folded_axes(cx, x.rank())?);
    Ok(cx.emit.reshape(&view, &collapsed(&x.shape, &axes)))
}

/// The gradient of a sum or mean is one number a row, seen many times.
fn spread(averages: bool) -> Gradient {
    Gradient::op(&["X"], &["Out"], &["X"]).lowering(move |cx| {
        let x = cx.input("X")?;
        let mut share = unfolded(cx, "Out@GRAD", &x)?;
        if averages || share.dtype != x.dtype {
            let divisor = if averages { count(&x, &folded_axes(cx, x.rank())?) } else { 1.0 };
            let value = Expr::load(&share) / divisor;
            share = cx.emit.alloc_like(x.dtype, &share.shape, &share);
            cx.emit.map(&share, value);
        }
        cx.set("X@GRAD", share.broadcast(&x.shape));
        Ok(())
    })
}

// Of no elements at all, these are the ends of the dtype's range.
fn largest(x: Expr, count: f64, dtype: DType) -> Expr {
    match dtype {
        DType::Int32 if count == 0.0 => i64::from(i32::MIN).into(),
        DType::Bool if count == 0.0 => 0.into(),
        _ => x.reduce(Reduce::Max),
    }
}

fn smallest(x: Expr, count: f64, dtype: DType) -> Expr {
    if dtype == DType::Int32 && count == 0.0 { i64::from(i32::MAX).into() } else { x.reduce(Reduce::Min) }
}

fn to_extremes(always_splits: bool) -> Gradient {
    Gradient::op(&["X", "Out"], &["Out"], &["X"]).lowering(move |cx| {
        let x = cx.input("X")?;
        let (out, grad) = (unfolded(cx, "Out", &x)?, unfolded(cx, "Out@GRAD", &x)?);
        let wins = Expr::load(&x).equals(&out);
        if !always_splits && !cx.switch(SPLIT_TIES) {
            return cx.map("X@GRAD", &x, wins.select(&grad, 0.0));
        }
        let rows = Rows::new(&x, folded_axes(cx, x.rank())?);
        let (ties, shares) = (rows.sum(cx.emit, &wins), cx.output_like("X@GRAD", &x)?);
        rows.store(cx.emit, &[], &[(&shares, wins.select(Expr::load(&grad) / ties, 0.0))]);
        Ok(())
    })
}

/// `X` as a matrix with the folded axes along its rows, and the order that its axes have there.
fn as_matrix(cx: &mut Lower) -> OpResult<(View, Vec<usize>)> {
    let x = cx.input("X")?;
    let axes = folded_axes(cx, x.rank())?;
    let order = [without(&Vec::from_iter(0..x.rank()), &axes), axes.clone()].concat();
    let shape = [without(&x.shape, &axes).iter().product(), axes.iter().map(|&axis| x.shape[axis]).product()];
    Ok((cx.emit.reshape(&x.permuted(&order), &shape), order))
}

/// Kernels fold no products, so these are running ones.
fn product() -> OpDef {
    const FORWARDS: Scan = Scan { axis: 1, reverse: false };
    along("reduce_prod", "Multiplies along `dim`.", vec![0], |cx| Ok(cx.input("X")?.dtype), sum)
        .precision(Precision::Fp32)
        .lowering(|cx| {
            let (rows, _) = as_matrix(cx)?;
            if rows.len() == 0 {
                return cx.fill("Out", 1);
            }
            let products = FORWARDS.products(cx.emit, &rows, false);
            let last = stored(cx.emit, &rows, products).sliced(1, rows.shape[1] - 1, 1, 1);
            if let Some(out) = cx.output_as("Out", &last.shape, &last)? {
                cx.emit.map(&out, &last);
            }
            Ok(())
        })
        .gradient(Gradient::op(&["X", "Out"], &["Out"], &["X"]).lowering(|cx| {
            let (x, (rows, order), grad) = (cx.input("X")?, as_matrix(cx)?, cx.input("Out@GRAD")?);
            // The product of all the others, without dividing by an element that may be 0.
            let others =
                FORWARDS.products(cx.emit, &rows, true) * FORWARDS.reversed().products(cx.emit, &rows, true);
            let (grad, out) =
                (cx.emit.reshape(&grad, &[rows.shape[0], 1]), cx.emit.alloc(x.dtype, &rows.shape));
            cx.emit.map(&out, others * &grad);
            let out = cx.emit.reshape(&out, &x.permuted(&order).shape).unpermuted(&order);
            cx.set("X@GRAD", out);
            Ok(())
        }))
}
