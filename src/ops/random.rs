//! Ops that draw random numbers. They use the run's streams, whatever their `seed` attribute says.

use std::f64::consts::{FRAC_1_SQRT_2, PI, SQRT_2, TAU};

use super::activation::NORMAL_PEAK;
use super::create::{batch_sized_type, sized_by_batch};
use super::emitting::{largest, wanted};
use super::{Call, Form, Gradient, Holds, Lower, Makes, OpDef, OpResult, Slot};
use crate::ir::{Attr, DType, TensorType};
use crate::kernel::{Expr, Ty, View};

/// Where the truncated normal distribution ends, in standard deviations.
const CUTOFF: f64 = 2.0;

pub(super) fn defs() -> Vec<OpDef> {
    let gaussian = |def: OpDef| {
        def.attr("mean", 0.0f32).attr("std", 1.0f32).constants(|cx| vec![cx.float("mean"), cx.float("std")])
    };
    let bounded = |def: OpDef| {
        def.attr("min", -1.0f32)
            .attr("max", 1.0f32)
            .attr("diag_num", 0)
            .attr("diag_step", 0)
            .attr("diag_val", 1.0f32)
            .constants(|cx| vec![cx.float("min"), cx.float("max")])
    };
    vec![
        bounded(sampler(
            "uniform_random",
            "Uniform numbers from `min` to `max`.",
            Vec::<i64>::new(),
            uniform,
        ))
        .sized_by("shape", "ShapeTensor", "ShapeTensorList"),
        sized_by_batch(bounded(sampler(
            "uniform_random_batch_size_like",
            "`uniform_random`, with the size of one axis taken from `Input`.",
            Vec::<i32>::new(),
            uniform,
        )))
        .shape_rule(|cx| floating(batch_sized_type(cx)?).map(|out| cx.set("Out", out))),
        gaussian(sampler("gaussian_random", "Normal numbers.", Vec::<i64>::new(), normal)).sized_by(
            "shape",
            "ShapeTensor",
            "ShapeTensorList",
        ),
        gaussian(sampler(
            "truncated_gaussian_random",
            "Normal numbers within two standard deviations of `mean`, or from `a` to `b`.",
            Vec::<i32>::new(),
            truncated_normal,
        ))
        .tolerates("a")
        .tolerates("b"),
        sized_by_batch(gaussian(sampler(
            "gaussian_random_batch_size_like",
            "`gaussian_random`, with the size of one axis taken from `Input`.",
            Vec::<i32>::new(),
            normal,
        )))
        .not_in_paddle2()
        .shape_rule(|cx| floating(batch_sized_type(cx)?).map(|out| cx.set("Out", out))),
        randint(),
        bernoulli(),
        dropout(),
    ]
}

fn sampler(
    name: &str,
    summary: &str,
    shape: impl Into<Attr>,
    sample: fn(&Lower, &[usize], Ty) -> Expr,
) -> OpDef {
    OpDef::new(name, summary)
        .output("Out")
        .attr("shape", shape)
        .attr("dtype", DType::Fp32)
        .attr("seed", 0)
        .random()
        .shape_rule(|cx| {
            floating(TensorType::new(cx.dtype("dtype")?, cx.fixed_shape()?)).map(|out| cx.set("Out", out))
        })
        .lowering(move |cx| {
            let (dtype, shape) = cx.output_type("Out")?;
            let value = sample(cx, &shape, Ty::of(dtype));
            cx.fill("Out", value)
        })
}

fn floating(out: TensorType) -> OpResult<TensorType> {
    if out.dtype.is_float() {
        Ok(out)
    } else {
        Err(format!("`dtype` cannot be {}; draw floats and cast them", out.dtype))
    }
}

/// A uniform fp64 in `[0, 1)` with the 48 bits of both draws.
fn fine_uniform(cx: &Lower, shape: &[usize]) -> Expr {
    cx.uniform(shape, 0).to(Ty::F64) + cx.uniform(shape, 1).to(Ty::F64) * 2f64.powi(-24)
}

fn randint() -> OpDef {
    OpDef::new("randint", "Uniform integers from `low` up to `high`.")
        .sized_by("shape", "ShapeTensor", "ShapeTensorList")
        .output("Out")
        .attr("low", 0)
        .attr("high", 1)
        .attr("shape", Vec::<i64>::new())
        .attr("dtype", DType::Int64)
        .attr("seed", 0)
        .random()
        .shape_rule(|cx| {
            let out = TensorType::new(cx.dtype("dtype")?, cx.fixed_shape()?);
            if cx.int("low") >= cx.int("high") || !matches!(out.dtype, DType::Int32 | DType::Int64) {
                return Err("`low` must be below `high`, and `dtype` int32 or int64".to_owned());
            }
            cx.set("Out", out);
            Ok(())
        })
        .lowering(|cx| {
            let offset =
                fine_uniform(cx, &cx.output_type("Out")?.1) * (cx.int("high") - cx.int("low")) as f64;
            cx.fill("Out", offset.to(Ty::Int) + cx.int("low"))
        })
}

fn bernoulli() -> OpDef {
    OpDef::new("bernoulli", "1 with probability `x`, else 0.")
        .input("X")
        .output("Out")
        .exact("X")
        .makes(|_| Some(Makes::Mask))
        .random()
        .shape_rule(|cx| cx.floating("X").map(|x| cx.set("Out", x.clone())))
        .lowering(|cx| cx.input("X").and_then(|x| cx.map("Out", &x, cx.uniform(&x.shape, 0).lt(&x))))
}

fn uniform(cx: &Lower, shape: &[usize], ty: Ty) -> Expr {
    let value = cx.uniform(shape, 0).to(ty) * (cx.float("max") - cx.float("min")) + cx.float("min");
    if cx.int("diag_num") <= 0 {
        return value;
    }
    let (position, step) = (Expr::position(shape), cx.int("diag_step").max(0) + 1);
    let row = &position / step;
    (&row * step).equals(position).and(row.lt(cx.int("diag_num"))).select(cx.float("diag_val"), value)
}

/// The Box-Muller transform.
fn normal(cx: &Lower, shape: &[usize], ty: Ty) -> Expr {
    let radius = ((1.0 - cx.uniform(shape, 0).to(ty)).log() * -2.0).sqrt();
    radius * (cx.uniform(shape, 1).to(ty) * TAU).cos() * cx.float("std") + cx.float("mean")
}

/// Inverts the distribution function by Newton's method, which within the cutoff settles in six steps from 0.
fn truncated_normal(cx: &Lower, shape: &[usize], ty: Ty) -> Expr {
    let (mean, deviation) = (cx.float("mean"), cx.float("std"));
    let [low, high] = [("a", -CUTOFF), ("b", CUTOFF)]
        .map(|(name, usual)| cx.extra(name).map_or(usual, |bound| (bound - mean) / deviation));
    if [low, high] != [-CUTOFF, CUTOFF] {
        return normal_between(&fine_uniform(cx, shape), low, high) * deviation + mean;
    }
    let target = (cx.uniform(shape, 0).to(ty) * 2.0 - 1.0) * libm::erf(CUTOFF / SQRT_2);
    let first = &target * (0.5 / NORMAL_PEAK);
    let root = (1..6).fold(first, |z, _| closer(&z, &target));
    root.max(-CUTOFF).min(CUTOFF) * deviation + mean
}

/// The same for any bounds. Newton's method starts from Winitzki's estimate, which is good in the tails too.
fn normal_between(uniform: &Expr, low: f64, high: f64) -> Expr {
    const FIT: f64 = 0.147;
    let [first, last] = [low, high].map(|bound| libm::erf(bound * FRAC_1_SQRT_2));
    let target = (uniform * (last - first) + first).max(f64::EPSILON - 1.0).min(1.0 - f64::EPSILON);
    let log = (-(&target * &target)).log1p();
    let middle = &log * 0.5 + 2.0 / (PI * FIT);
    let size = ((&middle * &middle - log / FIT).sqrt() - &middle).max(0.0).sqrt() * SQRT_2;
    let root = (0..3).fold(target.lt(0.0).select(-size.clone(), size), |z, _| closer(&z, &target));
    root.max(low).min(high)
}

/// A step of Newton's method towards the `z` whose `erf(z / sqrt(2))` is `target`.
fn closer(z: &Expr, target: &Expr) -> Expr {
    z + (target - (z * FRAC_1_SQRT_2).erf()) * (z * z * 0.5).exp() * (0.5 / NORMAL_PEAK)
}

/// What dropout multiplies the elements that it keeps by.
fn kept_factor(cx: &Call) -> f64 {
    let kept = 1.0 - cx.float("dropout_prob");
    match (cx.text("dropout_implementation") == "upscale_in_train", cx.flag("is_test")) {
        (true, false) if kept > 0.0 => kept.recip(),
        (false, true) => kept,
        _ => 1.0,
    }
}

fn drops_some(cx: &Call) -> bool {
    !cx.flag("is_test") && cx.float("dropout_prob") > 0.0
}

fn scaled(value: Expr, factor: f64) -> Expr {
    if factor == 1.0 { value } else { value * factor }
}

fn dropout() -> OpDef {
    OpDef::new("dropout", "Zeroes each element with probability `dropout_prob`, unless `is_test`.")
        .linear_form(Form::Arithmetic)
        .input("X")
        .output("Out")
        .output(Slot::new("Mask").holds(Holds::Other).side())
        .attr("dropout_prob", 0.5f32)
        .attr("is_test", false)
        .attr("dropout_implementation", "downgrade_in_infer")
        .tolerates("seed")
        .tolerates("fix_seed")
        .random()
        .shape_rule(|cx| {
            cx.float_in("dropout_prob", 0.0..=1.0)?;
            cx.choice("dropout_implementation", &["upscale_in_train", "downgrade_in_infer"])?;
            let x = cx.floating("X")?;
            cx.set("Out", x.clone());
            cx.set("Mask", x.with_dtype(DType::Uint8));
            Ok(())
        })
        .lowering(|cx| {
            let (x, factor) = (cx.input("X")?, kept_factor(cx));
            let value = scaled(Expr::load(&x), factor);
            if !drops_some(cx) {
                cx.map("Mask", &x, 1)?;
                return if factor == 1.0 { cx.set_reshaped("Out", &x) } else { cx.map("Out", &x, value) };
            }
            let keep = cx.uniform(&x.shape, 0).ge(cx.float("dropout_prob"));
            let (mask, out) = (cx.output_as("Mask", &x.shape, &x)?, cx.output_as("Out", &x.shape, &x)?);
            cx.emit.run(&x.shape, &[], &wanted([(&mask, keep.clone()), (&out, keep.select(value, 0.0))]));
            Ok(())
        })
        .gradient(Gradient::op(&["Mask"], &["Out"], &["X"]).lowering(|cx| {
            let (grad, factor) = (cx.input("Out@GRAD")?, kept_factor(cx));
            let value = scaled(Expr::load(&grad), factor);
            if !drops_some(cx) {
                return if factor == 1.0 {
                    cx.set_reshaped("X@GRAD", &grad)
                } else {
                    cx.map("X@GRAD", &grad, value)
                };
            }
            let mask = cx.input("Mask")?;
            let keep = Expr::load(&View { dtype: DType::Bool, ..mask.clone() });
            cx.map("X@GRAD", &largest(&grad.shape, &mask, [&grad]), keep.select(value, 0.0))
        }))
}
