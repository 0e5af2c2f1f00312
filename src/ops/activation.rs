//! Functions applied to each element of one tensor.

mod elementary;
mod prelu;
mod rectifiers;

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use super::elementwise::power;
use super::emitting::largest;
use super::emitting::switches::INCLUSIVE;
use super::{Form, Gradient, Holds, Lower, Makes, OpDef, Precision, Slot, Usage};
use crate::kernel::{Expr, Ty};

/// The density of the standard normal distribution at 0.
pub(super) const NORMAL_PEAK: f64 = 0.5 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
/// The weight of the cube in the tanh form of GELU.
const GELU_CUBE: f64 = 0.044715;

type Formula = fn(&Lower, &Expr) -> Expr;
/// The input's gradient, from the first slot that the `_grad` op reads and from the result's gradient.
type Backward = fn(&Lower, &Expr, &Expr) -> Expr;

pub(super) fn defs() -> Vec<OpDef> {
    let range_hungry = powers_and_logarithms().into_iter().map(|def| def.precision(Precision::Fp32));
    [
        rectifiers::defs(),
        vec![prelu::def()],
        smooth_activations(),
        range_hungry.collect(),
        elementary::defs(),
        others(),
    ]
    .concat()
}

/// An op on numbers of any dtype.
pub(super) fn numeric(name: &str, summary: &str, formula: Formula) -> OpDef {
    OpDef::new(name, summary).input("X").output("Out").form(Form::Function).lowering(move |cx| {
        let x = cx.input("X")?;
        let value = formula(cx, &Expr::load(&x));
        cx.map("Out", &x, value)
    })
}

pub(super) fn floating(name: &str, summary: &str, formula: Formula) -> OpDef {
    numeric(name, summary, formula).shape_rule(|cx| cx.floating("X").map(|x| cx.set("Out", x.clone())))
}

pub(super) fn from(reads: &'static [&'static str], backward: Backward) -> Gradient {
    Gradient::op(reads, &["Out"], &["X"]).lowering(move |cx| {
        let (saved, grad) = (cx.input(reads[0])?, cx.input("Out@GRAD")?);
        let value = backward(cx, &Expr::load(&saved), &Expr::load(&grad));
        cx.map("X@GRAD", &largest(&grad.shape, &saved, [&grad]), value)
    })
}

pub(super) fn sigmoid(x: &Expr) -> Expr {
    1.0 / ((-x.clone()).exp() + 1.0)
}

/// `log(1 + exp(x))`, without overflow.
pub(super) fn softplus(x: &Expr) -> Expr {
    x.max(0.0) + (-x.abs()).exp().log1p()
}

fn between(x: &Expr, low: impl Into<Expr>, high: impl Into<Expr>) -> Expr {
    x.gt(low).and(x.lt(high))
}

fn smooth_activations() -> Vec<OpDef> {
    let silu_backward: Backward = |_, x, grad| {
        let gate = sigmoid(x);
        grad * &gate * (x * (1.0 - &gate) + 1.0)
    };
    vec![
        floating("sigmoid", "`1 / (1 + exp(-x))`.", |_, x| sigmoid(x))
            .makes(|_| Some(Makes::Probability))
            .gradient(from(&["Out"], |_, out, grad| grad * out * (1.0 - out))),
        floating("tanh", "The hyperbolic tangent.", |_, x| x.tanh())
            .gradient(from(&["Out"], |_, out, grad| grad * (1.0 - out * out))),
        floating("silu", "`x * sigmoid(x)`.", |_, x| x * sigmoid(x))
            .gradient(from(&["X", "Out"], silu_backward)),
        floating("swish", "`x * sigmoid(x)`.", |_, x| x * sigmoid(x))
            .only("beta", 1.0f32)
            .gradient(from(&["X"], silu_backward)),
        floating(
            "gelu",
            "`x` times the normal distribution function; with `approximate`, its tanh form.",
            gelu,
        )
        .attr("approximate", false)
        .gradient(from(&["X"], gelu_backward)),
        floating("softplus", "`log(1 + exp(beta * x)) / beta`, or `x` above `threshold`.", |cx, x| {
            let scaled = x * cx.float("beta");
            scaled.gt(cx.float("threshold")).select(x, softplus(&scaled) * cx.float("beta").recip())
        })
        .attr("beta", 1.0f32)
        .attr("threshold", 20.0f32)
        .gradient(from(&["X"], |cx, x, grad| {
            let scaled = x * cx.float("beta");
            scaled.gt(cx.float("threshold")).select(grad, grad * sigmoid(&scaled))
        })),
        floating("mish", "`x * tanh(softplus(x))`.", |cx, x| x * mish_gate(cx, x))
            .attr("threshold", 20.0f32)
            .gradient(from(&["X"], |cx, x, grad| {
                let gate = mish_gate(cx, x);
                grad * (&gate + x * (1.0 - &gate * &gate) * sigmoid(x))
            })),
        floating("softsign", "`x / (1 + |x|)`.", |_, x| x / (x.abs() + 1.0))
            .gradient(from(&["X"], |_, x, grad| grad / (x.abs() + 1.0) / (x.abs() + 1.0))),
        floating("tanh_shrink", "`x - tanh(x)`.", |_, x| x - x.tanh())
            .gradient(from(&["X"], |_, x, grad| grad * x.tanh() * x.tanh())),
        floating("stanh", "`scale_b * tanh(scale_a * x)`.", |cx, x| {
            (x * cx.float("scale_a")).tanh() * cx.float("scale_b")
        })
        .attr("scale_a", 0.67f32)
        .attr("scale_b", 1.7159f32)
        .constants(|cx| vec![cx.float("scale_b")])
        .gradient(from(&["X"], |cx, x, grad| {
            let inner = (x * cx.float("scale_a")).tanh();
            grad * (1.0 - &inner * &inner) * (cx.float("scale_a") * cx.float("scale_b"))
        })),
    ]
}

fn mish_gate(cx: &Lower, x: &Expr) -> Expr {
    x.gt(cx.float("threshold")).select(x, softplus(x)).tanh()
}

fn gelu_tanh(x: &Expr) -> Expr {
    (x * (x * x * (2.0 * NORMAL_PEAK * GELU_CUBE) + 2.0 * NORMAL_PEAK)).tanh()
}

fn gelu(cx: &Lower, x: &Expr) -> Expr {
    let odd = if cx.flag("approximate") { gelu_tanh(x) } else { (x * FRAC_1_SQRT_2).erf() };
    x * (odd * 0.5 + 0.5)
}

fn gelu_backward(cx: &Lower, x: &Expr, grad: &Expr) -> Expr {
    let (odd, density) = if cx.flag("approximate") {
        let odd = gelu_tanh(x);
        let density = (1.0 - &odd * &odd) * (x * x * (3.0 * NORMAL_PEAK * GELU_CUBE) + NORMAL_PEAK);
        (odd, density)
    } else {
        ((x * FRAC_1_SQRT_2).erf(), (x * x * -0.5).exp() * NORMAL_PEAK)
    };
    grad * (odd * 0.5 + 0.5 + x * density)
}

fn powers_and_logarithms() -> Vec<OpDef> {
    vec![
        floating("exp", "`e` to the power `x`.", |_, x| x.exp())
            .makes(|_| Some(Makes::Probability))
            .gradient(from(&["Out"], |_, out, grad| grad * out)),
        floating("log", "The natural logarithm.", |_, x| x.log())
            .uses("X", |_| Some(Usage::Probability))
            .gradient(from(&["X"], |_, x, grad| grad / x)),
        floating("log1p", "`log(1 + x)`.", |_, x| x.log1p())
            .uses("X", |_| Some(Usage::Probability))
            .gradient(from(&["X"], |_, x, grad| grad / (x + 1.0))),
        floating("logsigmoid", "`log(sigmoid(x))`.", |_, x| -softplus(&-x.clone()))
            .gradient(from(&["X"], |_, x, grad| grad / (x.exp() + 1.0))),
        numeric("square", "`x * x`.", |_, x| x * x)
            .makes(|_| Some(Makes::Square))
            .gradient(from(&["X"], |_, x, grad| grad * 2.0 * x)),
        floating("sqrt", "The square root.", |_, x| x.sqrt())
            .makes(|_| Some(Makes::Root))
            .uses("X", |_| Some(Usage::Positive))
            .gradient(from(&["Out"], |_, out, grad| grad * 0.5 / out)),
        floating("rsqrt", "`1 / sqrt(x)`.", |_, x| 1.0 / x.sqrt())
            .makes(|_| Some(Makes::Root))
            .uses("X", |_| Some(Usage::Positive))
            .gradient(from(&["Out"], |_, out, grad| grad * -0.5 * out * out * out)),
        floating("reciprocal", "`1 / x`.", |_, x| 1.0 / x)
            .gradient(from(&["Out"], |_, out, grad| -(grad * out * out))),
        numeric("pow", "`x` to the power `factor`.", |cx, x| constant_power(x, cx.float("factor")))
            .attr("factor", 1.0f32)
            .makes(|cx| match cx.float("factor").abs() {
                0.5 => Some(Makes::Root),
                2.0.. => Some(Makes::Square),
                _ => None,
            })
            .uses("X", |_| Some(Usage::Positive))
            .gradient(from(&["X"], |cx, x, grad| match cx.float("factor") {
                0.0 => 0.0.into(),
                factor => grad * factor * constant_power(x, factor - 1.0),
            })),
    ]
}

fn constant_power(x: &Expr, exponent: f64) -> Expr {
    match exponent {
        1.0 => x.clone(),
        2.0 => x * x,
        3.0 => x * x * x,
        _ => power(x, &Expr::from(exponent).to(x.ty().max(Ty::Int))),
    }
}

fn sign(x: &Expr) -> Expr {
    x.gt(0.0).select(1.0, x.lt(0.0).select(-1.0, 0.0))
}

/// The gradient of a function that only has steps.
pub(super) fn flat() -> Gradient {
    Gradient::op(&[], &["Out"], &["X"])
        .lowering(|cx| cx.input("Out@GRAD").and_then(|grad| cx.map("X@GRAD", &grad, 0.0)))
}

fn others() -> Vec<OpDef> {
    vec![
        numeric("abs", "The absolute value.", |_, x| x.abs())
            .gradient(from(&["X"], |_, x, grad| grad * sign(x))),
        numeric("sign", "-1, 0 or 1.", |_, x| sign(x)).gradient(Gradient::recipe(&["Out"], &["X"], |cx| {
            Ok(vec![cx.chain("scale").attr("scale", 0.0f32)])
        })),
        floating("floor", "Rounds down.", |_, x| x.floor()).gradient(flat()),
        floating("ceil", "Rounds up.", |_, x| -(-x.clone()).floor()).gradient(flat()),
        floating("sin", "The sine.", |_, x| x.sin())
            .uses("X", |_| Some(Usage::Angle))
            .gradient(from(&["X"], |_, x, grad| grad * x.cos())),
        floating("cos", "The cosine.", |_, x| x.cos())
            .uses("X", |_| Some(Usage::Angle))
            .gradient(from(&["X"], |_, x, grad| -(grad * x.sin()))),
        floating("erf", "The error function.", |_, x| x.erf())
            .gradient(from(&["X"], |_, x, grad| grad * FRAC_2_SQRT_PI * (-(x * x)).exp())),
        numeric("increment", "`x + step`.", |cx, x| x + Expr::from(cx.float("step")).to(x.ty()))
            .form(Form::Arithmetic)
            .attr("step", 1.0f32)
            .constants(|cx| vec![cx.float("step")]),
        clip(),
    ]
}

fn clip() -> OpDef {
    fn bounds(cx: &Lower, x: &Expr) -> [Expr; 2] {
        [("Min", "min"), ("Max", "max")].map(|(slot, attr)| cx.number(slot, attr, x.ty()))
    }
    let summary = "`x` limited to `min` and `max`, which `Min` and `Max` replace.";
    numeric("clip", summary, |cx, x| {
        let [low, high] = bounds(cx, x);
        x.max(low).min(high)
    })
    .input(Slot::new("Min").holds(Holds::Wide).optional())
    .input(Slot::new("Max").holds(Holds::Wide).optional())
    .form(Form::Arithmetic)
    .attr("min", f32::MIN)
    .attr("max", f32::MAX)
    .tolerates(INCLUSIVE)
    .constants(|cx| {
        let bounds = [("Min", "min"), ("Max", "max")].into_iter().filter(|(slot, _)| !cx.has_input(slot));
        bounds.map(|(_, attr)| cx.float(attr)).filter(|bound| bound.abs() < f32::MAX.into()).collect()
    })
    .shape_rule(|cx| {
        cx.one_number("Min")?;
        cx.one_number("Max")?;
        if !cx.has_input("Min") && !cx.has_input("Max") {
            cx.float_in("max", cx.float("min")..=f64::INFINITY)?;
        }
        cx.input("X").map(|x| cx.set("Out", x.clone()))
    })
    .gradient(from(&["X", "Min", "Max"], |cx, x, grad| {
        let [low, high] = bounds(cx, x);
        let passes = if cx.switch(INCLUSIVE) { x.ge(low).and(x.le(high)) } else { between(x, low, high) };
        passes.select(grad, 0.0)
    }))
}
