//! Sums of products over labelled axes: `einsum`, and the ops that are one equation of it.

use super::equation::{Equation, Label};
use super::recipe::{LayerRecipe, quantisers};
use super::terms::{Term, evaluate, order};
use crate::ir::{DType, TensorType};
use crate::kernel::{Expr, View};
use crate::ops::rules::signed;
use crate::ops::{Call, Form, Gradient, Holds, Infer, Linear, Lower, OpDef, OpResult, Precision, Slot};

/// Finding the order of products is cubic in this.
const MOST_OPERANDS: usize = 64;

pub(super) fn defs() -> [OpDef; 3] {
    let pair = |name: &str, summary: &str, slots: [&str; 2]| {
        let gradient = Gradient::op(&slots, &["Out"], &slots).lowering(backward);
        products(name, summary).input(slots[0]).input(slots[1]).gradient(gradient)
    };
    let gradient =
        Gradient::op(&["InnerCache", "XShape"], &["Out"], &["Operands"]).renames("XShape", "x_shape");
    [
        pair("mv", "A matrix times a vector.", ["X", "Vec"]).linear(|_| Linear::InEach(&["X", "Vec"])),
        pair("dot", "The sum of `x * y` along the last axis.", ["X", "Y"])
            .linear(|_| Linear::InEach(&["X", "Y"]))
            .precision(Precision::Fp32),
        products("einsum", "Sums products as `equation` says, with ellipses, diagonals and broadcasting.")
            .input(Slot::new("Operands").list())
            .output(Slot::new("InnerCache").list().side())
            .output(Slot::new("XShape").holds(Holds::Nothing).list().side())
            .attr("equation", "")
            .gradient(gradient.shape_rule(infer_gradients).lowering(backward)),
    ]
}

fn products(name: &str, summary: &str) -> OpDef {
    OpDef::new(name, summary)
        .output("Out")
        .precision(Precision::Half)
        .form(Form::Matmul)
        .takes_recipe()
        .shape_rule(|cx| {
            let (_, out) = checked(cx)?;
            for slot in ["InnerCache", "XShape"] {
                let operands = cx.inputs("Operands");
                if cx.op.outputs.get(slot).len() > operands.len() {
                    return Err(format!("the output slot `{slot}` takes one variable for each operand"));
                }
                cx.set_all(slot, operands.into_iter().cloned());
            }
            cx.set("Out", out);
            Ok(())
        })
        .flops(|cx, unknown| {
            let (equation, _) = checked(cx)?;
            let size = |label: Label| u64::try_from(equation.sizes[&label]).unwrap_or(unknown) as f64;
            let steps = order(equation.operands.clone(), &equation.result, size);
            Ok(steps.iter().map(|step| 2.0 * step.points).sum())
        })
        .lowering(|cx| {
            let (equation, operands) = operands(cx)?;
            let terms = operands.iter().zip(&equation.operands).map(|(view, labels)| Term::of(view, labels));
            let ((dtype, shape), labels) = (cx.output_type("Out")?, &equation.result);
            let narrow = quantisers(cx, None)?;
            let out = evaluate(cx.emit, terms.collect(), labels, dtype, narrow).spread(labels, &shape);
            cx.set("Out", out);
            cx.set_all("InnerCache", operands.clone());
            cx.set_all("XShape", operands);
            Ok(())
        })
}

/// The equation, and the input slots that hold its operands.
fn written<'a>(cx: &Call<'a>) -> (&'a str, &'static [&'static str]) {
    match cx.def.name.as_str() {
        "mv" | "mv_grad" => ("ij,j->i", &["X", "Vec"]),
        "dot" | "dot_grad" => ("...i,...i->...", &["X", "Y"]),
        "einsum" => (cx.text("equation"), &["Operands"]),
        _ => (cx.text("equation"), &["InnerCache"]),
    }
}

/// The equation, and the type of its result.
fn checked(cx: &Infer) -> OpResult<(Equation, TensorType)> {
    let (text, slots) = written(cx);
    let (first, types) = (cx.input(slots[0])?, Vec::from_iter(slots.iter().flat_map(|slot| cx.inputs(slot))));
    if first.dtype == DType::Bool || types.iter().any(|ty| ty.dtype != first.dtype) {
        return Err("its operands must be numbers of one dtype; cast them".to_owned());
    }
    if types.len() > MOST_OPERANDS {
        return Err(format!("it has more than {MOST_OPERANDS} operands; split it"));
    }
    LayerRecipe::check(cx, &Vec::from_iter(types.iter().map(|ty| ty.dtype)))?;
    let equation = Equation::parse(text, &Vec::from_iter(types.iter().map(|ty| &ty.shape[..])));
    // The user of `mv` or `dot` wrote no equation, and their sums do not broadcast.
    let equation = match slots {
        [x, y] => {
            let agree = |_: &Equation| {
                cx.expect(y, &TensorType::new(first.dtype, &first.shape[usize::from(*y == "Vec")..])).is_ok()
            };
            let misfit =
                || format!("cannot multiply {} by {}; reshape one of them", cx.describe(x), cx.describe(y));
            equation.ok().filter(agree).ok_or_else(misfit)?
        }
        _ => equation?,
    };
    let out = TensorType::new(first.dtype, equation.shape(&equation.result));
    Ok((equation, out))
}

fn infer_gradients(cx: &mut Infer) -> OpResult {
    let (_, out) = checked(cx)?;
    let operands = cx.inputs("InnerCache");
    if cx.op.outputs.get("Operands@GRAD").len() > operands.len() {
        return Err("`InnerCache` needs a variable for each gradient".to_owned());
    }
    cx.set_all("Operands@GRAD", operands.into_iter().cloned());
    let is_one_number = out.shape.is_empty() && cx.input("Out@GRAD")?.shape == [1];
    if is_one_number { Ok(()) } else { cx.expect("Out@GRAD", &out) }
}

fn operands(cx: &Lower) -> OpResult<(Equation, Vec<View>)> {
    let (text, slots) = written(cx);
    let views = Vec::from_iter(slots.iter().flat_map(|slot| cx.inputs(slot)));
    let shapes = Vec::from_iter(views.iter().map(|view| signed(&view.shape)));
    Ok((Equation::parse(text, &Vec::from_iter(shapes.iter().map(Vec::as_slice)))?, views))
}

/// An operand's gradient is the same sum, with the result's gradient in that operand's place.
fn backward(cx: &mut Lower) -> OpResult {
    let ((equation, operands), grad) = (operands(cx)?, cx.input("Out@GRAD")?);
    let terms =
        Vec::from_iter(operands.iter().zip(&equation.operands).map(|(view, labels)| Term::of(view, labels)));
    let mut grads = Vec::new();
    for (place, (operand, labels)) in operands.iter().zip(&equation.operands).enumerate() {
        let mut factors = terms.clone();
        factors[place] = Term::of(&grad, &equation.result);
        let narrow = quantisers(cx, Some(place))?;
        let sum = evaluate(cx.emit, factors, &terms[place].labels, operand.dtype, narrow)
            .spread(labels, &operand.shape);
        let coordinate = |axis: usize| Expr::coordinate(axis, labels.len());
        let first_use = |axis: usize| Some((axis, labels[..axis].iter().position(|it| *it == labels[axis])?));
        let repeats = (0..labels.len()).filter_map(first_use);
        let on_diagonal = repeats.map(|(a, b)| coordinate(a).equals(coordinate(b))).reduce(|a, b| a.and(b));
        grads.push(on_diagonal.map_or(sum.clone(), |on_diagonal| {
            let masked = cx.emit.alloc(sum.dtype, &sum.shape);
            cx.emit.map(&masked, on_diagonal.select(&sum, 0.0));
            masked
        }));
    }
    match written(cx).1 {
        [x, y] => {
            [x, y].into_iter().zip(grads).for_each(|(slot, grad)| cx.set(&format!("{slot}@GRAD"), grad))
        }
        _ => cx.set_all("Operands@GRAD", grads),
    }
    Ok(())
}
