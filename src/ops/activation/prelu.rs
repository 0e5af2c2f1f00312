//! A rectifier whose slopes are learned.

use crate::kernel::{Expr, View};
use crate::ops::rules::{merged, product, signed, unsigned};
use crate::ops::window::Layout;
use crate::ops::{Call, Form, Gradient, Lower, OpDef, OpResult};

pub(super) fn def() -> OpDef {
    let summary = "`x` if positive, else `Alpha * x`. By `mode`, there is one slope in `all`, or one a `channel` or `element`.";
    OpDef::new("prelu", summary)
        .form(Form::Function)
        .input("X")
        .input("Alpha")
        .output("Out")
        .attr("mode", "all")
        .attr("data_format", "NCHW")
        .shape_rule(|cx| {
            let (x, alpha) = (cx.floating("X")?, cx.floating("Alpha")?);
            let count = product(&slopes_shape(cx, &x.shape).map_err(|why| cx.about("X", &why))?)?;
            if merged(count, product(&alpha.shape)?).is_none() {
                return Err(format!("{} should hold {count} slopes; check `mode`", cx.describe("Alpha")));
            }
            cx.set("Out", x.clone());
            Ok(())
        })
        .lowering(|cx| {
            let (x, alpha) = operands(cx)?;
            let value = Expr::load(&x);
            cx.map("Out", &x, value.gt(0.0).select(&value, &value * &alpha))
        })
        .gradient(Gradient::op(&["X", "Alpha"], &["Out"], &["X", "Alpha"]).lowering(|cx| {
            let ((x, alpha), grad) = (operands(cx)?, Expr::load(&cx.input("Out@GRAD")?));
            let is_positive = Expr::load(&x).gt(0.0);
            cx.sum_into("Alpha@GRAD", &alpha.shape, &x, is_positive.select(0.0, &grad * &x))?;
            cx.map("X@GRAD", &x, is_positive.select(&grad, &grad * &alpha))
        }))
}

/// The shape from which the slopes broadcast to `x`.
fn slopes_shape(cx: &Call, x: &[i64]) -> OpResult<Vec<i64>> {
    let varying = match (cx.choice("mode", &["all", "channel", "element"])?, x.len()) {
        ("all", _) => 0..0,
        ("element", rank @ 1..) => 1..rank,
        ("channel", rank @ 2..) => {
            Layout::of(cx).map(|layout| layout.channel_axis(rank)).map(|axis| axis..axis + 1)?
        }
        (mode, _) => return Err(format!("`mode` cannot be {mode:?}, for lack of axes; use \"all\"")),
    };
    Ok((0..x.len()).map(|axis| if varying.contains(&axis) { x[axis] } else { 1 }).collect())
}

fn operands(cx: &mut Lower) -> OpResult<(View, View)> {
    let (x, alpha) = (cx.input("X")?, cx.input("Alpha")?);
    let shape = unsigned(slopes_shape(cx, &signed(&x.shape))?);
    Ok((x, cx.emit.reshape(&alpha, &shape)))
}
