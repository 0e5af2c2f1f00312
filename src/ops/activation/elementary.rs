//! Elementary functions that no kernel has, composed so that they stay accurate near 0 and at the extremes.

use std::f64::consts::{FRAC_PI_2, LN_2, LN_10, PI};

use crate::kernel::{Expr, Ty};
use crate::ops::activation::{flat, floating, from, numeric};
use crate::ops::emitting::largest;
use crate::ops::{Form, Gradient, OpDef, Precision, Usage};

/// Beyond this, adding 1 to a square changes no bit of an fp64.
const LARGE: f64 = 1e9;

pub(super) fn defs() -> Vec<OpDef> {
    let range_hungry = exponentials().into_iter().map(|def| def.precision(Precision::Fp32));
    [angles(), range_hungry.collect(), roundings()].concat()
}

/// Whether the sign bit is set, as it is in -0.
fn is_negative(x: &Expr) -> Expr {
    x.lt(0.0).or((1.0 / x).lt(0.0))
}

/// The odd function that `of_magnitude` gives for positive numbers.
fn odd(x: &Expr, of_magnitude: impl Fn(&Expr) -> Expr) -> Expr {
    let magnitude = of_magnitude(&x.abs());
    x.equals(0.0).select(x, x.lt(0.0).select(-magnitude.clone(), magnitude))
}

pub(super) fn expm1(x: &Expr) -> Expr {
    let half = (x * 0.5).tanh();
    x.abs().lt(1.0).select(&half * 2.0 / (1.0 - &half), x.exp() - 1.0)
}

/// Halves an angle of at most 45 degrees twice, after which its series is short.
fn small_arctangent(slope: &Expr) -> Expr {
    let halved = |slope: &Expr| slope / ((slope * slope + 1.0).sqrt() + 1.0);
    let small = halved(&halved(slope));
    let (square, terms) = (&small * &small, if slope.ty() == Ty::F64 { 12 } else { 6 });
    let series =
        (0..terms).rev().fold(Expr::from(0.0), |tail, term| f64::from(2 * term + 1).recip() - &square * tail);
    small * series * 4.0
}

fn atan2(y: &Expr, x: &Expr) -> Expr {
    let (rise, run) = (y.abs(), x.abs());
    // Two zeros and two infinities have no quotient.
    let slope = rise.equals(&run).select(rise.gt(0.0).to(y.ty()), rise.min(&run) / rise.max(&run));
    let angle = small_arctangent(&slope);
    let angle = rise.gt(run).select(FRAC_PI_2 - &angle, &angle);
    let angle = is_negative(x).select(PI - &angle, &angle);
    is_negative(y).select(-angle.clone(), angle)
}

/// `sqrt(1 - x * x)`.
fn other_leg(x: &Expr) -> Expr {
    ((1.0 - x) * (x + 1.0)).sqrt()
}

fn angles() -> Vec<OpDef> {
    vec![
        floating("tan", "The tangent.", |_, x| x.sin() / x.cos())
            .precision(Precision::Fp32)
            .uses("X", |_| Some(Usage::Angle))
            .gradient(from(&["X"], |_, x, grad| grad / (x.cos() * x.cos()))),
        // Their slopes have no bound near 1, where half precision is coarsest.
        floating("asin", "The inverse sine.", |_, x| atan2(x, &other_leg(x)))
            .precision(Precision::Fp32)
            .gradient(from(&["X"], |_, x, grad| grad / other_leg(x))),
        floating("acos", "The inverse cosine.", |_, x| atan2(&other_leg(x), x))
            .precision(Precision::Fp32)
            .gradient(from(&["X"], |_, x, grad| -(grad / other_leg(x)))),
        floating("atan", "The inverse tangent.", |_, x| atan2(x, &Expr::from(1.0).to(x.ty())))
            .gradient(from(&["X"], |_, x, grad| grad / (x * x + 1.0))),
        angle_of_point(),
    ]
}

fn angle_of_point() -> OpDef {
    OpDef::new("atan2", "The angle of the point (`X2`, `X1`). Both have one shape.")
        .form(Form::Function)
        .precision(Precision::Fp32)
        .input("X1")
        .input("X2")
        .output("Out")
        .shape_rule(|cx| {
            let y = cx.floating("X1")?;
            cx.expect("X2", y)?;
            cx.set("Out", y.clone());
            Ok(())
        })
        .lowering(|cx| {
            let (y, x) = (cx.input("X1")?, cx.input("X2")?);
            cx.map("Out", &largest(&y.shape, &y, [&x]), atan2(&Expr::load(&y), &Expr::load(&x)))
        })
        .gradient(Gradient::op(&["X1", "X2"], &["Out"], &["X1", "X2"]).lowering(|cx| {
            let (y, x, grad) = (Expr::load(&cx.input("X1")?), cx.input("X2")?, cx.input("Out@GRAD")?);
            let share = Expr::load(&grad) / (&y * &y + Expr::load(&x) * &x);
            cx.map("X1@GRAD", &grad, &share * &x)?;
            cx.map("X2@GRAD", &grad, -(share * y))
        }))
}

/// `(exp(|x|) + sign * exp(-|x|)) / 2`, which is finite for a while after `exp(|x|)` is not.
fn half_exponentials(x: &Expr, sign: f64) -> Expr {
    let root = (x.abs() * 0.5).exp();
    &root * 0.5 * &root + (0.5 * sign) / &root / &root
}

fn sinh(x: &Expr) -> Expr {
    odd(x, |x| {
        let excess = expm1(x);
        x.lt(1.0).select((&excess + &excess / (&excess + 1.0)) * 0.5, half_exponentials(x, -1.0))
    })
}

fn asinh(x: &Expr) -> Expr {
    odd(x, |x| x.gt(LARGE).select(x.log() + LN_2, (x + x * x / ((x * x + 1.0).sqrt() + 1.0)).log1p()))
}

fn acosh(x: &Expr) -> Expr {
    let excess = x - 1.0;
    x.gt(LARGE).select(x.log() + LN_2, (&excess + excess.sqrt() * (x + 1.0).sqrt()).log1p())
}

/// Whole for a whole power of the base, since a floor or a ceiling often follows.
fn logarithm(x: &Expr, log_of_base: f64) -> Expr {
    let power = x.to(Ty::F64).log() / log_of_base;
    let whole = (&power + 0.5).floor();
    (&power - &whole).abs().le(whole.abs() * f64::EPSILON).select(whole, power)
}

fn logit() -> OpDef {
    floating("logit", "`log(x / (1 - x))`, with `x` kept `eps` away from 0 and 1.", |cx, x| {
        let margin = cx.float("eps");
        let x = if margin == 0.0 { x.clone() } else { x.min(1.0 - margin).max(margin) };
        // Near one half, the quotient is near 1.
        x.gt(0.25).select(((&x * 2.0 - 1.0) / (1.0 - &x)).log1p(), (&x / (1.0 - &x)).log())
    })
    .attr("eps", 1e-6f32)
    .uses("X", |_| Some(Usage::Probability))
    .gradient(from(&["X"], |cx, x, grad| {
        x.lt(cx.float("eps")).or(x.gt(1.0 - cx.float("eps"))).select(0.0, grad / (x * (1.0 - x)))
    }))
}

fn exponentials() -> Vec<OpDef> {
    vec![
        floating("expm1", "`exp(x) - 1`.", |_, x| expm1(x))
            .gradient(from(&["Out"], |_, out, grad| grad * (out + 1.0))),
        floating("log2", "The logarithm to base 2.", |_, x| logarithm(x, LN_2))
            .uses("X", |_| Some(Usage::Probability))
            .gradient(from(&["X"], |_, x, grad| grad / (x * LN_2))),
        floating("log10", "The logarithm to base 10.", |_, x| logarithm(x, LN_10))
            .uses("X", |_| Some(Usage::Probability))
            .gradient(from(&["X"], |_, x, grad| grad / (x * LN_10))),
        logit(),
        floating("sinh", "The hyperbolic sine.", |_, x| sinh(x))
            .gradient(from(&["X"], |_, x, grad| grad * half_exponentials(x, 1.0))),
        floating("cosh", "The hyperbolic cosine.", |_, x| half_exponentials(x, 1.0))
            .gradient(from(&["X"], |_, x, grad| grad * sinh(x))),
        floating("asinh", "The inverse hyperbolic sine.", |_, x| asinh(x))
            .gradient(from(&["X"], |_, x, grad| {
                grad / x.abs().gt(LARGE).select(x.abs(), (x * x + 1.0).sqrt())
            })),
        floating("acosh", "The inverse hyperbolic cosine.", |_, x| acosh(x))
            .gradient(from(&["X"], |_, x, grad| grad / ((x - 1.0).sqrt() * (x + 1.0).sqrt()))),
        floating("atanh", "The inverse hyperbolic tangent.", |_, x| {
            odd(x, |x| (x * 2.0 / (1.0 - x)).log1p() * 0.5)
        })
        .gradient(from(&["X"], |_, x, grad| grad / ((1.0 - x) * (x + 1.0)))),
    ]
}

/// The nearest whole number. A tie goes away from 0 if `goes_up` says so of the magnitude below it.
fn nearest(x: &Expr, goes_up: fn(&Expr) -> Expr) -> Expr {
    odd(x, |x| {
        let below = x.floor();
        let fraction = x - &below;
        fraction.gt(0.5).or(fraction.equals(0.5).and(goes_up(&below))).select(&below + 1.0, &below)
    })
}

fn roundings() -> Vec<OpDef> {
    let rint = floating("rint", "Rounds to `decimals` places, and ties to even.", |cx, x| {
        let to_even = |x: &Expr| nearest(x, |below| ((below * 0.5).floor() * 2.0).differs(below));
        let unit = 10f64.powf((cx.int("decimals") as f64).abs());
        match cx.int("decimals") {
            0 => to_even(x),
            1.. => to_even(&(x * unit)) / unit,
            _ => to_even(&(x / unit)) * unit,
        }
    });
    let defs =
        [
            floating("round", "Rounds to a whole number, and ties away from 0.", |_, x| {
                nearest(x, |below| below.ge(0.0))
            }),
            rint.attr("decimals", 0).not_in_paddle2(),
            numeric("trunc", "Rounds towards 0.", |_, x| {
                if x.ty() > Ty::Int { odd(x, Expr::floor) } else { x.clone() }
            }),
        ];
    defs.map(|def| def.gradient(flat())).into()
}
