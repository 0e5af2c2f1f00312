//! Activations that are made of pieces.

use super::elementary::expm1;
use super::{between, floating, from};
use crate::kernel::Expr;
use crate::ops::emitting::switches::{INCLUSIVE, LEAKS_AT_ZERO};
use crate::ops::{Lower, OpDef};

pub(super) fn defs() -> Vec<OpDef> {
    [rectifiers(), thresholds()].concat()
}

fn rectifiers() -> Vec<OpDef> {
    vec![
        floating("relu", "`max(x, 0)`.", |_, x| x.max(0.0))
            .gradient(from(&["Out"], |_, out, grad| out.gt(0.0).select(grad, 0.0))),
        floating("relu6", "`x` clipped to 0 and 6.", |_, x| x.max(0.0).min(6.0))
            .only("threshold", 6.0f32)
            .gradient(from(&["Out"], |_, out, grad| between(out, 0.0, 6.0).select(grad, 0.0))),
        floating("leaky_relu", "`x` if positive, else `alpha * x`.", |cx, x| {
            x.gt(0.0).select(x, x * cx.float("alpha"))
        })
        .attr("alpha", 0.02f32)
        .constants(|cx| vec![cx.float("alpha")])
        .tolerates(LEAKS_AT_ZERO)
        .gradient(from(&["X"], |cx, x, grad| {
            let leaks = if cx.switch(LEAKS_AT_ZERO) { x.le(0.0) } else { x.lt(0.0) };
            leaks.select(grad * cx.float("alpha"), grad)
        })),
        floating("elu", "`x` if positive, else `alpha * (exp(x) - 1)`.", |cx, x| {
            x.gt(0.0).select(x, expm1(x) * cx.float("alpha"))
        })
        .attr("alpha", 1.0f32)
        .constants(|cx| vec![cx.float("alpha")])
        .gradient(from(&["X", "Out"], |cx, x, grad| {
            x.gt(0.0).select(grad, grad * x.exp() * cx.float("alpha"))
        })),
        floating("hard_sigmoid", "`slope * x + offset`, clipped to 0 and 1.", |cx, x| {
            (x * cx.float("slope") + cx.float("offset")).max(0.0).min(1.0)
        })
        .attr("slope", 0.2f32)
        .attr("offset", 0.5f32)
        .gradient(from(&["Out"], |cx, out, grad| {
            between(out, 0.0, 1.0).select(grad * cx.float("slope"), 0.0)
        })),
        hard_swish(),
        floating("selu", "`elu`, times `scale`.", |cx, x| {
            x.gt(0.0).select(x, expm1(x) * cx.float("alpha")) * cx.float("scale")
        })
        .attr("scale", 1.050_701f32)
        .attr("alpha", 1.673_263_2f32)
        .constants(|cx| vec![cx.float("scale"), cx.float("alpha")])
        .gradient(from(&["Out"], |cx, out, grad| {
            grad * out.gt(0.0).select(cx.float("scale"), out + cx.float("scale") * cx.float("alpha"))
        })),
        floating("celu", "`x` if positive, else `alpha * (exp(x / alpha) - 1)`.", |cx, x| {
            x.gt(0.0).select(x, expm1(&(x / cx.float("alpha"))) * cx.float("alpha"))
        })
        .attr("alpha", 1.0f32)
        .constants(|cx| vec![cx.float("alpha")])
        .gradient(from(&["X"], |cx, x, grad| x.gt(0.0).select(grad, grad * (x / cx.float("alpha")).exp()))),
    ]
}

fn thresholds() -> Vec<OpDef> {
    fn passes(cx: &Lower, x: &Expr) -> Expr {
        if cx.switch(INCLUSIVE) {
            x.abs().ge(cx.float("threshold"))
        } else {
            x.abs().gt(cx.float("threshold"))
        }
    }
    vec![
        floating("brelu", "`x` clipped to `t_min` and `t_max`: Paddle's `hardtanh`.", |cx, x| {
            x.max(cx.float("t_min")).min(cx.float("t_max"))
        })
        .attr("t_min", 0.0f32)
        .attr("t_max", 24.0f32)
        .constants(|cx| vec![cx.float("t_min"), cx.float("t_max")])
        .gradient(from(&["X"], |cx, x, grad| {
            between(x, cx.float("t_min"), cx.float("t_max")).select(grad, 0.0)
        })),
        floating("thresholded_relu", "`x` above `threshold`, else 0.", |cx, x| {
            x.le(cx.float("threshold")).select(cx.extra("value").unwrap_or(0.0), x)
        })
        .attr("threshold", 1.0f32)
        .tolerates("value")
        .constants(|cx| cx.extra("value").into_iter().collect())
        .gradient(from(&["X"], |cx, x, grad| x.gt(cx.float("threshold")).select(grad, 0.0))),
        floating("hard_shrink", "`x` if further from 0 than `threshold`, else 0.", |cx, x| {
            passes(cx, x).or(x.differs(x)).select(x, 0.0)
        })
        .attr("threshold", 0.5f32)
        .tolerates(INCLUSIVE)
        .gradient(from(&["X"], |cx, x, grad| passes(cx, x).select(grad, 0.0))),
        floating("softshrink", "`x` moved `lambda` towards 0, and no further.", |cx, x| {
            x - x.max(-cx.float("lambda")).min(cx.float("lambda"))
        })
        .attr("lambda", 0.5f32)
        .gradient(from(&["X"], |cx, x, grad| x.abs().gt(cx.float("lambda")).select(grad, 0.0))),
    ]
}

fn hard_swish() -> OpDef {
    let def = floating("hard_swish", "`x * relu6(x + 3) / 6`.", |_, x| {
        x * (x + 3.0).max(0.0).min(6.0) * (1.0 / 6.0)
    });
    let fixed = [("threshold", 6.0f32), ("scale", 6.0), ("offset", 3.0)];
    fixed
        .into_iter()
        .fold(def, |def, (name, value)| def.attr(name, value).only(name, value))
        .gradient(from(&["X"], |_, x, grad| {
            x.lt(3.0).select(x.gt(-3.0).select(grad * (x * (1.0 / 3.0) + 0.5), 0.0), grad)
        }))
}
