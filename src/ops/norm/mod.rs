//! Normalisation. Variances take two passes, so that a large mean does not cancel them.

mod batch;
mod sample;

use super::{Call, Form, Holds, Lower, OpDef, OpResult, Slot};
use crate::kernel::{Expr, Ty, View};

pub(super) fn defs() -> Vec<OpDef> {
    [batch::def()].into_iter().chain(sample::defs()).collect()
}

fn wide(name: &str) -> Slot {
    Slot::new(name).holds(Holds::Wide)
}

/// `X`, `Scale` and `Bias` to `Y`.
fn norm(name: &str, summary: &str, parameters: Holds) -> OpDef {
    OpDef::new(name, summary)
        .form(Form::Norm)
        .input("X")
        .input(Slot::new("Scale").holds(parameters).optional())
        .input(Slot::new("Bias").holds(parameters).optional())
        .output("Y")
        .attr("epsilon", 1e-5f32)
}

/// An optional input under the shape that it broadcasts from, in the type that `x` is computed in.
fn spread(cx: &mut Lower, slot: &str, shape: &[usize], x: &View) -> Option<Expr> {
    let view = cx.optional(slot)?;
    Some(Expr::load(&cx.emit.reshape(&view, shape)).to(Ty::of(x.dtype)))
}

fn required(cx: &mut Lower, slot: &str, shape: &[usize], x: &View) -> OpResult<Expr> {
    spread(cx, slot, shape, x).ok_or_else(|| format!("the input slot `{slot}` has no value"))
}

fn times(value: Expr, factor: &Option<Expr>) -> Expr {
    factor.iter().fold(value, |value, factor| value * factor)
}

fn plus(value: Expr, term: &Option<Expr>) -> Expr {
    term.iter().fold(value, |value, term| value + term)
}

fn inverse_deviation(cx: &Call, variance: &Expr) -> Expr {
    1.0 / (variance + cx.float("epsilon")).sqrt()
}
