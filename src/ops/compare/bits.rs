//! Logic on each bit of integers.

use crate::ir::{DType, Tensor, TensorType};
use crate::kernel::{Expr, View};
use crate::ops::elementwise::{binary, broadcast_shape, operands};
use crate::ops::emitting::largest;
use crate::ops::{Infer, OpDef, OpResult};

pub(super) fn defs() -> Vec<OpDef> {
    let not = OpDef::new("bitwise_not", "Flips each bit.")
        .input("X")
        .output("Out")
        .shape_rule(|cx| whole(cx).map(|x| cx.set("Out", x.clone())))
        .lowering(|cx| {
            let x = cx.input("X")?;
            cx.map("Out", &x, if x.dtype == DType::Bool { Expr::load(&x).not() } else { Expr::from(-1) - &x })
        });
    vec![
        bitwise("bitwise_and", "The bits that both have.", |x, y| x.and(y)),
        bitwise("bitwise_or", "The bits that either has.", |x, y| x.or(y)),
        bitwise("bitwise_xor", "The bits that exactly one has.", |x, y| x.differs(y)),
        not,
    ]
}

fn whole<'a>(cx: &Infer<'a>) -> OpResult<&'a TensorType> {
    let x = cx.input("X")?;
    if x.dtype == DType::Bool { Ok(x) } else { cx.indices("X") }
}

/// Kernels have no such operations, so a loop gets one more axis and adds up the bits along it.
fn bitwise(name: &str, summary: &str, logic: fn(&Expr, &Expr) -> Expr) -> OpDef {
    binary(name, summary, logic)
        .shape_rule(|cx| {
            cx.same_dtype("X", "Y")?;
            let out = TensorType::new(whole(cx)?.dtype, broadcast_shape(cx)?);
            cx.set("Out", out);
            Ok(())
        })
        .lowering(move |cx| {
            let ([x, y], (dtype, shape)) = (operands(cx)?, cx.output_type("Out")?);
            if dtype == DType::Bool {
                return cx.map("Out", &largest(&shape, &x, [&y]), logic(&Expr::load(&x), &Expr::load(&y)));
            }
            let weights = Vec::from_iter((0..8 * dtype.size()).map(|bit| 1i64 << bit));
            let weights = Tensor::from_i64(&[weights.len()], &weights).map_err(|error| error.to_string())?;
            let (weights, out) = (cx.emit.constant(&weights), cx.output("Out")?);
            let [x, y, out] =
                [x, y, out].map(|view| cx.emit.reshape(&view, &[&view.shape[..], &[1]].concat()));
            let total = logic(&bit(&x, &weights), &bit(&y, &weights)).select(&weights, 0).sum();
            cx.emit.run(&[&shape[..], &weights.shape].concat(), &[shape.len()], &[(&out, total)]);
            Ok(())
        })
}

/// Whether a number has the bit of this weight. A negative one has those that its complement lacks.
fn bit(number: &View, weights: &View) -> Expr {
    let number = Expr::load(number);
    let shifted = number.lt(0).select(Expr::from(-1) - &number, &number) / weights;
    (&shifted / 2 * 2).differs(shifted).differs(number.lt(0))
}
