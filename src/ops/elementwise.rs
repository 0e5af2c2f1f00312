//! Arithmetic between tensors.

use super::emitting::switches::{FINITE_AT_ZERO, SPLIT_TIES};
use super::emitting::{fold, largest};
use super::rules::broadcast;
use super::{Call, Form, Gradient, Infer, Linear, Lower, Makes, OpDef, OpResult, Precision, Slot, Usage};
use crate::ir::{EMPTY, Op};
use crate::kernel::{Expr, Ty, View};

pub(super) fn defs() -> Vec<OpDef> {
    let reads = &["X", "Y"];
    vec![
        arithmetic("elementwise_add", "`x + y`.", |x, y| x + y)
            .linear_form(Form::Add)
            .gradient(additive(false)),
        arithmetic("elementwise_sub", "`x - y`.", |x, y| x - y)
            .linear_form(Form::Add)
            .gradient(additive(true)),
        arithmetic("elementwise_mul", "`x * y`.", |x, y| x * y)
            .linear(|_| Linear::InEach(&["X", "Y"]))
            .makes(square)
            .gradient(partials(reads, |_, x, y, grad| [grad * y, grad * x])),
        arithmetic("elementwise_div", "`x / y`; integers truncate.", |x, y| x / y)
            .linear(|_| Linear::InEach(&["X"]))
            .uses("Y", |_| Some(Usage::Positive))
            .gradient(partials(&["X", "Y", "Out"], |_, x, y, grad| [grad / y, -(grad / y * (x / y))])),
        arithmetic("elementwise_max", "The larger of `x` and `y`; a tie's gradient goes to `y`.", |x, y| {
            x.max(y)
        })
        .tolerates(SPLIT_TIES)
        .gradient(partials(reads, |cx, x, y, grad| to_winner(cx, &x.gt(y), &x.equals(y), grad))),
        arithmetic("elementwise_min", "The smaller of `x` and `y`; a tie's gradient goes to `y`.", |x, y| {
            x.min(y)
        })
        .tolerates(SPLIT_TIES)
        .gradient(partials(reads, |cx, x, y, grad| to_winner(cx, &x.lt(y), &x.equals(y), grad))),
        aligned_last("elementwise_fmax", "The larger of `x` and `y`, or the one that is not NaN.", |x, y| {
            x.ge(y).or(y.differs(y)).select(x, y)
        })
        .gradient(partials(reads, |_, x, y, grad| either(&x.ge(y).or(y.differs(y)), grad))),
        aligned_last(
            "elementwise_fmin",
            "The smaller of `x` and `y`, or the one that is not NaN.",
            |x, y| x.le(y).or(y.differs(y)).select(x, y),
        )
        .gradient(partials(reads, |_, x, y, grad| either(&x.le(y).or(y.differs(y)), grad))),
        arithmetic("elementwise_pow", "`x` to the power `y`.", power)
            .precision(Precision::Fp32)
            .form(Form::Function)
            // The exponent may well be 2.
            .makes(|_| Some(Makes::Square))
            .tolerates(FINITE_AT_ZERO)
            .gradient(partials(reads, |cx, x, y, grad| {
                let [of_x, of_y] = [grad * y * x.pow(y - 1.0), grad * x.log() * x.pow(y)];
                if !cx.switch(FINITE_AT_ZERO) {
                    return [of_x, of_y];
                }
                [y.equals(0.0).select(0.0, of_x), x.equals(0.0).and(y.ge(0.0)).select(0.0, of_y)]
            })),
        arithmetic("elementwise_mod", "The remainder of `x / y`, with the sign of `y`.", remainder),
        aligned_last("remainder", "`elementwise_mod`, with a gradient.", remainder)
            .not_in_paddle2()
            .precision(Precision::Fp32)
            .gradient(partials(reads, |_, x, y, grad| [grad.clone(), -(grad * quotient(x, y).to(x.ty()))])),
        arithmetic("elementwise_floordiv", "`x / y` rounded down.", quotient),
        lerp(),
        sum(),
    ]
}

/// Two inputs that broadcast against each other, and a formula of them. The shape rule is left to the caller.
pub(super) fn binary(name: &str, summary: &str, formula: fn(&Expr, &Expr) -> Expr) -> OpDef {
    OpDef::new(name, summary).input("X").input("Y").output("Out").lowering(move |cx| {
        let ([x, y], (_, shape)) = (operands(cx)?, cx.output_type("Out")?);
        cx.map("Out", &largest(&shape, &x, [&y]), formula(&Expr::load(&x), &Expr::load(&y)))
    })
}

fn arithmetic(name: &str, summary: &str, formula: fn(&Expr, &Expr) -> Expr) -> OpDef {
    aligned_last(name, summary, formula).attr("axis", -1)
}

/// Arithmetic that has no `axis`.
fn aligned_last(name: &str, summary: &str, formula: fn(&Expr, &Expr) -> Expr) -> OpDef {
    binary(name, summary, formula).form(Form::Arithmetic).shape_rule(|cx| {
        cx.same_dtype("X", "Y")?;
        let mut out = cx.input("X")?.clone();
        out.shape = broadcast_shape(cx)?;
        cx.set("Out", out);
        Ok(())
    })
}

fn square(cx: &Call) -> Option<Makes> {
    let mut factors = cx.op.inputs.names();
    (factors.next() == factors.next()).then_some(Makes::Square)
}

/// The shapes of `X` and `Y`, the shorter one extended with 1s so that their last axes align.
fn aligned<T: Copy + From<u8> + PartialEq>(cx: &Call, x: &[T], y: &[T]) -> OpResult<[Vec<T>; 2]> {
    let gap = x.len().abs_diff(y.len()) as i64;
    let axis = if cx.def.default_attr("axis").is_some() && x != y { cx.int("axis") } else { -1 };
    let start = if axis < 0 { gap + axis + 1 } else { axis };
    if !(0..=gap).contains(&start) {
        return Err(format!("`axis` cannot be {axis}; give -1, or an axis from 0 to {gap}"));
    }
    let ones = vec![T::from(1); (gap - start) as usize];
    Ok(if x.len() < y.len() { [[x, &ones].concat(), y.to_vec()] } else { [x.to_vec(), [y, &ones].concat()] })
}

pub(super) fn broadcast_shape(cx: &Infer) -> OpResult<Vec<i64>> {
    let both = || format!("{} and {}", cx.describe("X"), cx.describe("Y"));
    let [x, y] = aligned(cx, &cx.input("X")?.shape, &cx.input("Y")?.shape)
        .map_err(|why| format!("for {}, {why}", both()))?;
    broadcast(&x, &y).ok_or_else(|| format!("{} do not broadcast; aligned sizes must be equal or 1", both()))
}

pub(super) fn operands(cx: &mut Lower) -> OpResult<[View; 2]> {
    let (x, y) = (cx.input("X")?, cx.input("Y")?);
    let [x_shape, y_shape] = aligned(cx, &x.shape, &y.shape)?;
    Ok([cx.emit.reshape(&x, &x_shape), cx.emit.reshape(&y, &y_shape)])
}

/// The gradient of a sum or difference, which reads no element of the operands.
fn additive(subtracts: bool) -> Gradient {
    Gradient::op(&["X", "Y"], &["Out"], &["X", "Y"]).lowering(move |cx| {
        let ([x, y], grad) = (operands(cx)?, cx.input("Out@GRAD")?);
        cx.unbroadcast("X@GRAD", &x.shape, &grad)?;
        if subtracts {
            return cx.sum_into("Y@GRAD", &y.shape, &grad, -Expr::load(&grad));
        }
        cx.unbroadcast("Y@GRAD", &y.shape, &grad)
    })
}

/// `formulas` gives both gradients at a point, from `x`, `y` and the result's gradient.
fn partials(reads: &[&str], formulas: fn(&Call, &Expr, &Expr, &Expr) -> [Expr; 2]) -> Gradient {
    Gradient::op(reads, &["Out"], &["X", "Y"]).lowering(move |cx| {
        let ([x, y], grad) = (operands(cx)?, cx.input("Out@GRAD")?);
        let model = largest(&grad.shape, &grad, [&x, &y]);
        let [of_x, of_y] = formulas(cx, &Expr::load(&x), &Expr::load(&y), &Expr::load(&grad));
        cx.sum_into("X@GRAD", &x.shape, &model, of_x)?;
        cx.sum_into("Y@GRAD", &y.shape, &model, of_y)
    })
}

/// Sends a gradient to the first operand or the second.
pub(super) fn either(first: &Expr, grad: &Expr) -> [Expr; 2] {
    [first.select(grad, 0.0), first.select(0.0, grad)]
}

fn to_winner(cx: &Call, first_wins: &Expr, ties: &Expr, grad: &Expr) -> [Expr; 2] {
    let shares = either(first_wins, grad);
    if cx.switch(SPLIT_TIES) { shares.map(|share| ties.select(grad * 0.5, share)) } else { shares }
}

/// A negative power of an integer truncates.
pub(super) fn power(x: &Expr, y: &Expr) -> Expr {
    if x.ty() > Ty::Int {
        return x.pow(y);
    }
    y.lt(0).and(x.abs().gt(1)).select(0.0, (x.to(Ty::F64).pow(y) + 0.5).floor())
}

fn remainder(x: &Expr, y: &Expr) -> Expr {
    if x.ty() <= Ty::Int {
        return x - quotient(x, y) * y;
    }
    // A step is exact in fp64 if its quotient has 28 bits at most, and ten such steps span the range of fp32.
    let steps = if x.ty() == Ty::F32 { 10 } else { 1 };
    let rest = (0..steps).rev().fold(x.abs().to(Ty::F64), |rest, step| {
        let divisor = y.abs().to(Ty::F64) * 2f64.powi(28 * step);
        rest.lt(&divisor).select(&rest, &rest - (&rest / &divisor).floor() * &divisor)
    });
    let rest = rest.to(x.ty());
    let rest = x.lt(0.0).differs(y.lt(0.0)).and(rest.differs(0.0)).select(y.abs() - &rest, &rest);
    y.lt(0.0).select(-rest.clone(), rest)
}

fn lerp() -> OpDef {
    const SLOTS: [&str; 3] = ["X", "Y", "Weight"];
    OpDef::new("lerp", "`x + Weight * (y - x)`. All three broadcast.")
        .form(Form::Arithmetic)
        .input("X")
        .input("Y")
        .input("Weight")
        .output("Out")
        .shape_rule(|cx| {
            SLOTS.iter().try_for_each(|slot| cx.floating(slot).map(drop))?;
            let mut out = cx.input("Weight")?.clone();
            out.shape = broadcast(&broadcast_shape(cx)?, &out.shape)
                .ok_or_else(|| cx.about("Weight", "`X` and `Y` do not broadcast; reshape it"))?;
            cx.set("Out", out);
            Ok(())
        })
        .lowering(|cx| {
            let ([x, y], weight) = (operands(cx)?, cx.input("Weight")?);
            let model = largest(&cx.output_type("Out")?.1, &x, [&y, &weight]);
            cx.map("Out", &model, (Expr::load(&y) - &x) * &weight + &x)
        })
        .gradient(Gradient::op(&["X", "Y", "Weight", "Out"], &["Out"], &["X", "Y"]).lowering(|cx| {
            let ([x, y], weight, grad) =
                (operands(cx)?, Expr::load(&cx.input("Weight")?), cx.input("Out@GRAD")?);
            cx.sum_into("X@GRAD", &x.shape, &grad, (1.0 - &weight) * &grad)?;
            cx.sum_into("Y@GRAD", &y.shape, &grad, weight * &grad)
        }))
}

/// Floats divide in fp64, where the quotient of two narrower ones does not round up to a whole number.
fn quotient(x: &Expr, y: &Expr) -> Expr {
    if x.ty() > Ty::Int {
        return (x.to(Ty::F64) / y).floor();
    }
    let truncated = x / y;
    let rounded_up = (&truncated * y).differs(x).and(x.lt(0).differs(y.lt(0)));
    truncated - rounded_up
}

fn sum() -> OpDef {
    OpDef::new("sum", "Adds any number of tensors of one shape.")
        .linear_form(Form::Add)
        .input(Slot::new("X").list())
        .output("Out")
        .attr("use_mkldnn", false)
        .attr("mkldnn_data_type", "float32")
        .shape_rule(|cx| cx.common_type("X", None).map(|ty| cx.set("Out", ty)))
        .lowering(|cx| {
            let (first, terms) = (cx.input("X")?, cx.inputs("X"));
            match fold(cx.emit, &terms, |total, term| total + term) {
                Some(total) if terms.len() > 1 => {
                    cx.map("Out", &largest(&first.shape, &first, &terms), total)
                }
                _ => cx.set_reshaped("Out", &first),
            }
        })
        .gradient(Gradient::recipe(&["Out"], &["X"], |cx| {
            let grad = cx.of_outputs.first("Out").ok_or("`Out` has no gradient")?;
            let targets = cx.of_inputs.get("X").iter().filter(|name| *name != EMPTY);
            Ok(targets.map(|name| Op::new("scale").input("X", grad).output("Out", name)).collect())
        }))
}
