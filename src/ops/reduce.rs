//! Ops that fold axes.

mod determinant;

use super::emitting::switches::SPLIT_TIES;
use super::emitting::{is_finite, scalar, wanted};
use super::position::scan::{Scan, stored};
use super::rows::Rows;
use super::rules::{collapsed, without};
use super::{Call, Form, Gradient, Infer, Lower, OpDef, OpResult, Precision, Slot};
use crate::ir::{Attr, DType, TensorType};
use crate::kernel::{Expr, Reduce, Ty, View};

/// A row's result, from its elements, their count and the result's dtype.
type Fold = fn(Expr, f64, DType) -> Expr;

pub(super) fn defs() -> Vec<OpDef> {
    let same = |cx: &Infer| Ok(cx.input("X")?.dtype);
    let floating = |cx: &Infer| Ok(cx.floating("X")?.dtype);
    let boolean = |cx: &Infer| Ok(cx.boolean("X")?.dtype);
    let mean: Fold = |x, count, _| x.sum() / count;
    vec![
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
        clip_by_norm(),
        along("frobenius_norm", "The L2 norm along `dim`.", vec![0], floating, |x, _, _| {
            (&x * &x).sum().sqrt()
        })
        .precision(Precision::Fp32)
        .gradient(from_result(|_, x, norm| norm.equals(0.0).select(0.0, x / &norm))),
        p_norm(),
        normalise(),
        determinant::def(),
        log_sum_exp(),
    ]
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
            let mut inverse = order.clone();
            inverse.sort_by_key(|&axis| order[axis]);
            let out = cx.emit.reshape(&out, &x.permuted(&order).shape).permuted(&inverse);
            cx.set("X@GRAD", out);
            Ok(())
        }))
}

fn normalise() -> OpDef {
    fn measured(cx: &mut Lower) -> OpResult<(View, Rows, Expr)> {
        let x = cx.input("X")?;
        let rows = Rows::new(&x, folded_axes(cx, x.rank())?);
        let norm = (rows.sum(cx.emit, &(Expr::load(&x) * &x)) + cx.float("epsilon")).sqrt();
        Ok((x, rows, norm))
    }
    OpDef::new("norm", "`x` divided by `Norm`, which is `sqrt(sum(x * x) + epsilon)` along `axis`.")
        .precision(Precision::Fp32)
        .input("X")
        .output("Out")
        .output(Slot::new("Norm").side())
        .attr("axis", 1)
        .attr("epsilon", 1e-10f32)
        .attr("is_test", false)
        .shape_rule(|cx| {
            let (x, axis) = (cx.floating("X")?, cx.axis_of("X", "axis")?);
            cx.set("Norm", TensorType::new(x.dtype, collapsed(&x.shape, &[axis])));
            cx.set("Out", x.clone());
            Ok(())
        })
        .lowering(|cx| {
            let (x, rows, norm) = measured(cx)?;
            let (norms, out) = (cx.output_as("Norm", &rows.shape(), &x)?, cx.output_like("Out", &x)?);
            rows.store(cx.emit, &wanted([(&norms, norm.clone())]), &[(&out, Expr::load(&x) / norm)]);
            Ok(())
        })
        .gradient(Gradient::op(&["X", "Norm"], &["Out"], &["X"]).lowering(|cx| {
            let ((x, rows, norm), grad) = (measured(cx)?, Expr::load(&cx.input("Out@GRAD")?));
            let (overlap, out) = (rows.sum(cx.emit, &(&grad * &x)), cx.output_like("X@GRAD", &x)?);
            rows.store(cx.emit, &[], &[(&out, (grad - overlap / &norm / &norm * &x) / norm)]);
            Ok(())
        }))
}

fn clip_by_norm() -> OpDef {
    OpDef::new("clip_by_norm", "Shrinks `x` so that its L2 norm is at most `max_norm`.")
        .input("X")
        .output("Out")
        .attr("max_norm", 1.0f32)
        .precision(Precision::Fp32)
        .shape_rule(|cx| {
            cx.float_in("max_norm", 0.0..=f64::INFINITY)?;
            cx.floating("X").map(|x| cx.set("Out", x.clone()))
        })
        .lowering(|cx| {
            let (x, limit) = (cx.input("X")?, cx.float("max_norm"));
            // Squares of large finite gradients overflow fp32.
            let wide = Expr::load(&x).to(Ty::F64);
            let norm = (&wide * &wide).sum().sqrt();
            let factor = cx.emit.alloc(x.dtype.widened(), &[]);
            let value = norm.le(limit).select(1.0, limit / &norm);
            cx.emit.run(&x.shape, &Vec::from_iter(0..x.rank()), &[(&factor, value)]);
            cx.map("Out", &x, Expr::load(&x) * &factor)
        })
}

/// The gradient of a fold whose slope follows from an element and its row's result.
fn from_result(slope: fn(&Call, Expr, Expr) -> Expr) -> Gradient {
    Gradient::op(&["X", "Out"], &["Out"], &["X"]).lowering(move |cx| {
        let x = cx.input("X")?;
        let (out, grad) = (unfolded(cx, "Out", &x)?, unfolded(cx, "Out@GRAD", &x)?);
        let value = slope(cx, Expr::load(&x), Expr::load(&out)) * &grad;
        cx.map("X@GRAD", &x, value)
    })
}

/// An fp32-class fold that may take several passes over a row.
fn by_rows(name: &str, summary: &str, fold: fn(&mut Lower, &Rows, Expr) -> Expr) -> OpDef {
    OpDef::new(name, summary)
        .form(Form::Reduce)
        .input("X")
        .output("Out")
        .attr("keepdim", false)
        .precision(Precision::Fp32)
        .shape_rule(|cx| cx.floating("X").and_then(|x| set_folded(cx, "keepdim", x.dtype)))
        .lowering(move |cx| {
            let x = cx.input("X")?;
            let rows = Rows::new(&x, folded_axes(cx, x.rank())?);
            let value = fold(cx, &rows, Expr::load(&x));
            if let Some(out) = cx.output_as("Out", &rows.shape(), &x)? {
                rows.store(cx.emit, &[(&out, value)], &[]);
            }
            Ok(())
        })
}

fn p_norm() -> OpDef {
    let summary = "The `porder`-norm along `axis`, or with `asvector` of everything; 0 counts the nonzero.";
    by_rows("p_norm", summary, |cx, rows, x| match cx.float("porder") {
        0.0 => rows.sum(cx.emit, &x.differs(0.0).to(x.ty())),
        1.0 => rows.sum(cx.emit, &x.abs()),
        2.0 => rows.sum(cx.emit, &(&x * &x)).sqrt(),
        f64::INFINITY => rows.reduce(cx.emit, Reduce::Max, &x.abs()),
        f64::NEG_INFINITY => rows.reduce(cx.emit, Reduce::Min, &x.abs()),
        order => rows.sum(cx.emit, &x.abs().pow(order)).pow(order.recip()),
    })
    .attr("porder", 2.0f32)
    .attr("axis", -1)
    .attr("epsilon", 1e-12f32)
    .attr("asvector", false)
    .gradient(from_result(|cx, x, norm| {
        let size = match cx.float("porder") {
            0.0 => return Expr::from(0.0),
            2.0 => return x / (norm + cx.float("epsilon")),
            order if order.is_infinite() => x.abs().equals(norm).to(x.ty()),
            order => x.abs().pow(order - 1.0) / (norm.pow(order - 1.0) + cx.float("epsilon")),
        };
        x.gt(0.0).select(&size, x.lt(0.0).select(-size.clone(), 0.0))
    }))
}

fn log_sum_exp() -> OpDef {
    by_rows("logsumexp", "The logarithm of the sum of exponentials along `axis`.", |cx, rows, x| {
        let largest = rows.reduce(cx.emit, Reduce::Max, &x);
        let largest = is_finite(&largest).select(&largest, 0.0);
        rows.sum(cx.emit, &(x - &largest).exp()).log() + largest
    })
    .attr("axis", vec![0])
    .attr("reduce_all", false)
    .gradient(from_result(|_, x, out| (x - out).exp()))
}
