//! Norms of rows, and other folds that need the range of fp32.

use super::{along, folded_axes, set_folded, unfolded};
use crate::ir::TensorType;
use crate::kernel::{Expr, Reduce, Ty, View};
use crate::ops::emitting::{is_finite, wanted};
use crate::ops::rows::Rows;
use crate::ops::rules::collapsed;
use crate::ops::{Call, Form, Gradient, Infer, Lower, OpDef, OpResult, Precision, Slot};

pub(super) fn defs() -> Vec<OpDef> {
    vec![clip_by_norm(), frobenius_norm(), p_norm(), normalise(), log_sum_exp()]
}

fn frobenius_norm() -> OpDef {
    let floating = |cx: &Infer| Ok(cx.floating("X")?.dtype);
    along("frobenius_norm", "The L2 norm along `dim`.", vec![0], floating, |x, _, _| (&x * &x).sum().sqrt())
        .precision(Precision::Fp32)
        .gradient(from_result(|_, x, norm| norm.equals(0.0).select(0.0, x / &norm)))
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
