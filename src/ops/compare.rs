//! Ops that make or use truth values.

mod bits;

use super::elementwise::{binary, broadcast_shape, either};
use super::emitting::{is_finite, largest};
use super::{Form, Gradient, Holds, Infer, OpDef, OpResult, Slot};
use crate::ir::{DType, TensorType};
use crate::kernel::{Expr, Ty};

pub(super) fn defs() -> Vec<OpDef> {
    let logic = |name, summary, formula| binary(name, summary, formula).shape_rule(broadcast_to_bool);
    let comparison =
        |name, summary, formula| logic(name, summary, formula).attr("axis", -1).attr("force_cpu", false);
    [
        comparison("equal", "`x == y`.", |x, y| x.equals(y)),
        comparison("not_equal", "`x != y`.", |x, y| x.differs(y)),
        comparison("less_than", "`x < y`.", |x, y| x.lt(y)),
        comparison("less_equal", "`x <= y`.", |x, y| x.le(y)),
        comparison("greater_than", "`x > y`.", |x, y| x.gt(y)),
        comparison("greater_equal", "`x >= y`.", |x, y| x.ge(y)),
        logic("logical_and", "Whether both are nonzero.", |x, y| x.and(y)),
        logic("logical_or", "Whether either is nonzero.", |x, y| x.or(y)),
        logic("logical_xor", "Whether exactly one is nonzero.", |x, y| {
            x.to(Ty::Bool).differs(y.to(Ty::Bool))
        }),
        predicate("logical_not", "Whether `x` is zero.", Expr::not),
        predicate("isfinite_v2", "Whether `x` is neither infinite nor NaN.", is_finite),
        predicate("isinf_v2", "Whether `x` is infinite.", |x| x.abs().equals(f64::INFINITY)),
        predicate("isnan_v2", "Whether `x` is NaN.", |x| x.differs(x)),
        choose(),
    ]
    .into_iter()
    .chain(bits::defs())
    .collect()
}

fn broadcast_to_bool(cx: &mut Infer) -> OpResult {
    broadcast_shape(cx).map(|shape| cx.set("Out", TensorType::new(DType::Bool, shape)))
}

fn predicate(name: &str, summary: &str, formula: fn(&Expr) -> Expr) -> OpDef {
    OpDef::new(name, summary)
        .input("X")
        .output("Out")
        .shape_rule(|cx| cx.input("X").map(|x| cx.set("Out", x.with_dtype(DType::Bool))))
        .lowering(move |cx| cx.input("X").and_then(|x| cx.map("Out", &x, formula(&Expr::load(&x)))))
}

fn choose() -> OpDef {
    OpDef::new("where", "`x` where `Condition` holds, else `y`. All three have one shape.")
        .linear_form(Form::Select)
        .input(Slot::new("Condition").holds(Holds::Other))
        .input("X")
        .input("Y")
        .output("Out")
        .shape_rule(|cx| {
            let x = cx.input("X")?;
            cx.expect("Condition", &x.with_dtype(DType::Bool))?;
            cx.expect("Y", x)?;
            cx.set("Out", x.clone());
            Ok(())
        })
        .lowering(|cx| {
            let (condition, x, y) = (cx.input("Condition")?, cx.input("X")?, cx.input("Y")?);
            cx.map("Out", &largest(&x.shape, &x, [&y, &condition]), Expr::load(&condition).select(&x, &y))
        })
        .gradient(Gradient::op(&["Condition", "X", "Y"], &["Out"], &["X", "Y"]).lowering(|cx| {
            let (condition, grad) = (cx.input("Condition")?, cx.input("Out@GRAD")?);
            let model = largest(&grad.shape, &grad, [&condition]);
            let [of_x, of_y] = either(&Expr::load(&condition), &Expr::load(&grad));
            cx.map("X@GRAD", &model, of_x)?;
            cx.map("Y@GRAD", &model, of_y)
        }))
}
