//! Ops that copy, convert or rescale one tensor.

use super::emitting::number;
use super::{Form, Gradient, Holds, Linear, Makes, OpDef, Slot};
use crate::ir::DType;
use crate::kernel::{Expr, Ty};

pub(super) fn defs() -> Vec<OpDef> {
    vec![
        assign(),
        copy("share_data", "A copy that stops the gradient: Paddle's `detach`."),
        copy("memcpy", "A copy; every tensor stays on the device that runs the step.")
            .attr("dst_place_type", 0),
        cast(),
        super::rounding::stochastic_round(),
        scale(),
    ]
}

fn copy(name: &str, summary: &str) -> OpDef {
    OpDef::new(name, summary)
        .linear_form(Form::Copy)
        .input("X")
        .output("Out")
        .lowering(|cx| cx.input("X").map(|x| cx.set("Out", x)))
}

fn assign() -> OpDef {
    copy("assign", "Copies a tensor.")
        .gradient(Gradient::recipe(&["Out"], &["X"], |cx| Ok(vec![cx.chain("assign")])))
}

fn cast() -> OpDef {
    OpDef::new("cast", "Converts to `out_dtype`: floats round to nearest even, and integers truncate.")
        .linear_form(Form::Cast)
        .input("X")
        .output("Out")
        .attr("in_dtype", DType::Fp32)
        .attr("out_dtype", DType::Fp32)
        .attr("use_mkldnn", false)
        .shape_rule(|cx| {
            let x = cx.input("X")?;
            if cx.op.attrs.get("in_dtype").is_some() && cx.optional_dtype("in_dtype") != Some(x.dtype) {
                return Err(format!("`in_dtype` differs from {}; set it to {}", cx.describe("X"), x.dtype));
            }
            cx.set("Out", x.with_dtype(cx.dtype("out_dtype")?));
            Ok(())
        })
        .lowering(|cx| {
            let x = cx.input("X")?;
            let out = cx.output_like("Out", &x)?;
            cx.emit.map(&out, &x);
            Ok(())
        })
        .gradient(Gradient::recipe(&["Out"], &["X"], |cx| {
            let x = cx.op.inputs.first("X").and_then(cx.types).ok_or("`X` has no type")?;
            Ok(vec![cx.chain("cast").attr("in_dtype", cx.dtype("out_dtype")?).attr("out_dtype", x.dtype)])
        }))
}

fn scale() -> OpDef {
    OpDef::new("scale", "`x * scale + bias`, or `(x + bias) * scale`. `ScaleTensor` replaces `scale`.")
        .input("X")
        .input(Slot::new("ScaleTensor").holds(Holds::Wide).optional())
        .output("Out")
        .attr("scale", 1.0f32)
        .attr("bias", 0.0f32)
        .attr("bias_after_scale", true)
        .form(Form::Arithmetic)
        .linear(|cx| if cx.float("bias") == 0.0 { Linear::InEach(&["X", "ScaleTensor"]) } else { Linear::No })
        .makes(|cx| (cx.float("bias") != 0.0).then_some(Makes::Shift))
        .constants(|cx| vec![cx.float("scale"), cx.float("bias")])
        .shape_rule(|cx| {
            cx.one_number("ScaleTensor")?;
            cx.set("Out", cx.input("X")?.clone());
            Ok(())
        })
        .lowering(|cx| {
            let x = cx.input("X")?;
            let factor = cx.number("ScaleTensor", "scale", Ty::of(x.dtype));
            let bias = number(cx.float("bias"), x.dtype);
            let value = match (cx.float("bias"), cx.flag("bias_after_scale")) {
                (0.0, _) if cx.float("scale") == 1.0 && !cx.has_input("ScaleTensor") => {
                    return cx.set_reshaped("Out", &x);
                }
                (0.0, _) => Expr::load(&x) * factor,
                (_, true) => Expr::load(&x) * factor + bias,
                (_, false) => (Expr::load(&x) + bias) * factor,
            };
            cx.map("Out", &x, value)
        })
        .gradient(Gradient::recipe(&["Out"], &["X"], |cx| {
            let op = cx.chain("scale").attr("scale", cx.float("scale") as f32);
            Ok(vec![
                cx.op
                    .inputs
                    .first("ScaleTensor")
                    .into_iter()
                    .fold(op, |op, factor| op.input("ScaleTensor", factor)),
            ])
        }))
}
