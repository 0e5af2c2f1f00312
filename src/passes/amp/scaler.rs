//! The ops of loss scaling: scale, unscale, check, and move the scale.

use indexmap::IndexMap;

use super::DynamicScale;
use crate::ir::{DType, Op, Role, TensorType, Training};
use crate::passes::edit::{Editor, binary, scale, unary};
use crate::passes::phases::Handover;

fn one(dtype: DType) -> TensorType {
    TensorType::new(dtype, [1])
}

/// Declares the scale, and multiplies what main's op `seed` writes by it. The loss itself keeps its value.
pub(super) fn scale_seed(editor: &mut Editor, seed: usize, initial: f64, training: &mut Training) -> String {
    let loss_scale = editor.state("loss_scaling_0", one(DType::Fp32), initial);
    let scaled = editor.program.main.ops[seed].outputs.first("Out").unwrap_or_default().to_owned();
    let plain = editor.temp(&format!("{scaled}.unscaled"), editor.ty(&scaled));
    let ops = &mut editor.program.main.ops;
    ops[seed].outputs.set("Out", [&plain]);
    ops.insert(
        seed + 1,
        unary("scale", &plain)
            .input("ScaleTensor", &loss_scale)
            .output("Out", scaled)
            .with_role(Role::Backward),
    );
    (training.seed, training.loss_scale) = (Some(plain), Some(loss_scale.clone()));
    loss_scale
}

/// Divides each gradient in place, with no check.
pub(super) fn divide<'a>(
    editor: &mut Editor,
    gradients: impl IntoIterator<Item = &'a str>,
    loss_scale: &str,
) {
    for gradient in gradients {
        let ty = editor.ty(gradient);
        let mut divisor = editor.converted(loss_scale, ty.dtype);
        if ty.shape.is_empty() {
            // Dividing by the scale as it is would give a 0-D gradient an axis.
            divisor = editor.compute(
                &format!("{loss_scale}.scalar"),
                ty,
                unary("reduce_sum", &divisor).attr("reduce_all", true),
            );
        }
        editor.push(binary("elementwise_div", gradient, &divisor).output("Out", gradient));
    }
}

/// Divides each scaled gradient in place, and returns a bool that is true if any gradient is not finite.
pub(super) fn check_and_divide(
    editor: &mut Editor,
    gradients: &[Handover],
    loss_scale: Option<&str>,
) -> String {
    let mut alike: IndexMap<(DType, Option<&str>), Vec<&str>> = IndexMap::new();
    for Handover { name, scaled } in gradients {
        alike.entry((editor.ty(name).dtype, loss_scale.filter(|_| *scaled))).or_default().push(name);
    }
    let mut flags = Vec::new();
    for ((dtype, divisor), names) in alike {
        let divisor = match divisor {
            Some(divisor) => editor.converted(divisor, dtype),
            None => editor.constant("no_loss_scaling", one(dtype), 1.0),
        };
        let found = editor.temp("found_infinite", one(DType::Bool));
        let mut op = Op::new("check_finite_and_unscale");
        op.inputs.set("X", names.iter().copied());
        op.outputs.set("Out", names);
        editor.push(op.input("Scale", divisor).output("FoundInfinite", &found));
        flags.push(found);
    }
    flags
        .into_iter()
        .reduce(|a, b| editor.apply("found_infinite", binary("logical_or", &a, &b)))
        .unwrap_or_default()
}

/// Moves a dynamic scale. Paddle's op has no cap and backs off no further than 1, so plain ops redo that part.
///
/// Returns the counters of good and bad steps.
pub(super) fn move_scale(
    editor: &mut Editor,
    loss_scale: &str,
    found: &str,
    settings: &DynamicScale,
) -> Vec<String> {
    let good = editor.state("num_good_steps_0", one(DType::Int32), 0.0);
    let bad = editor.state("num_bad_steps_0", one(DType::Int32), 0.0);
    // The op zeroes its `X` on overflow. A spare tensor spares the gradients, which a diagnosis wants to see.
    let spare = editor.constant("loss_scaling_spare", one(DType::Fp32), 0.0);
    let lowered = editor.apply("loss_scaling_lowered", scale(loss_scale, 1.0 / settings.factor, 0.0));
    editor.push(
        unary("update_loss_scaling", &spare)
            .input("FoundInfinite", found)
            .input("PrevLossScaling", loss_scale)
            .input("InGoodSteps", &good)
            .input("InBadSteps", &bad)
            .output("Out", &spare)
            .output("LossScaling", loss_scale)
            .output("OutGoodSteps", &good)
            .output("OutBadSteps", &bad)
            .attr("incr_every_n_steps", settings.window.cast_signed())
            .attr("decr_every_n_nan_or_inf", settings.backoff_after.cast_signed())
            .attr("incr_ratio", settings.factor as f32)
            .attr("decr_ratio", (1.0 / settings.factor) as f32),
    );
    let mut backs_off = found.to_owned();
    if settings.backoff_after > 1 {
        let zero = editor.constant("no_bad_steps", one(DType::Int32), 0.0);
        let was_reset = editor.compute("bad_steps_reset", one(DType::Bool), binary("equal", &bad, &zero));
        backs_off = editor.apply("loss_scaling_backs_off", binary("logical_and", found, &was_reset));
    }
    let moved = editor
        .apply("loss_scaling_moved", binary("where", &lowered, loss_scale).input("Condition", backs_off));
    let [min, _, max] = settings.range();
    editor.push(
        unary("clip", &moved).output("Out", loss_scale).attr("min", min as f32).attr("max", max as f32),
    );
    vec![good, bad]
}
