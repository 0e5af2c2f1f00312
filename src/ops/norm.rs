//! Batch and layer normalisation. Variances take two passes, so that a large mean does not cancel them.

use super::emitting::wanted;
use super::rows::Rows;
use super::rules::{collapsed, product};
use super::{Call, Form, Gradient, Holds, Infer, Lower, OpDef, OpResult, Slot};
use crate::ir::{TensorType, grad_name};
use crate::kernel::{Expr, Ty, View};

pub(super) fn defs() -> Vec<OpDef> {
    vec![batch_norm(), layer_norm()]
}

fn wide(name: &str) -> Slot {
    Slot::new(name).holds(Holds::Wide)
}

/// `X`, `Scale` and `Bias` to `Y`.
fn norm(name: &str, summary: &str) -> OpDef {
    OpDef::new(name, summary)
        .form(Form::Norm)
        .input("X")
        .input(wide("Scale").optional())
        .input(wide("Bias").optional())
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

fn layer_norm() -> OpDef {
    norm("layer_norm", "Normalises all axes from `begin_norm_axis` together. `Scale` and `Bias` are flat.")
        .output(wide("Mean").side())
        .output(wide("Variance").side())
        .attr("begin_norm_axis", 1)
        .shape_rule(|cx| {
            cx.float_in("epsilon", 0.0..=f64::INFINITY)?;
            let x = cx.floating("X")?;
            let (leading, row) = x.shape.split_at(cx.axis_of("X", "begin_norm_axis")?);
            let parameter = TensorType::new(x.dtype.widened(), [product(row)?]);
            cx.expect("Scale", &parameter)?;
            cx.expect("Bias", &parameter)?;
            cx.set("Y", x.clone());
            cx.set("Mean", TensorType::new(parameter.dtype, leading));
            cx.set("Variance", TensorType::new(parameter.dtype, leading));
            Ok(())
        })
        .lowering(layer_norm_forward)
        .gradient(
            Gradient::op(&["X", "Scale", "Bias", "Mean", "Variance"], &["Y"], &["X", "Scale", "Bias"])
                .lowering(layer_norm_backward),
        )
}

fn layer_norm_forward(cx: &mut Lower) -> OpResult {
    let x = cx.input("X")?;
    let begin = cx.axis("begin_norm_axis", x.rank())?;
    let rows = Rows::new(&x, begin..x.rank());
    let [scale, bias] = ["Scale", "Bias"].map(|slot| spread(cx, slot, &x.shape[begin..], &x));
    let mean = rows.mean(cx.emit, &Expr::load(&x));
    let centred = Expr::load(&x) - &mean;
    let variance = rows.mean(cx.emit, &(&centred * &centred));
    let value = plus(times(centred * inverse_deviation(cx, &variance), &scale), &bias);
    let mean_out = cx.output_as("Mean", &rows.shape(), &x)?;
    let variance_out = cx.output_as("Variance", &rows.shape(), &x)?;
    let y = cx.output_like("Y", &x)?;
    rows.store(cx.emit, &wanted([(&mean_out, mean), (&variance_out, variance)]), &[(&y, value)]);
    Ok(())
}

fn layer_norm_backward(cx: &mut Lower) -> OpResult {
    let (x, grad) = (cx.input("X")?, Expr::load(&cx.input("Y@GRAD")?));
    let begin = cx.axis("begin_norm_axis", x.rank())?;
    let rows = Rows::new(&x, begin..x.rank());
    let mean = required(cx, "Mean", &rows.shape(), &x)?;
    let variance = required(cx, "Variance", &rows.shape(), &x)?;
    let inverse = cx.emit.alloc_like(x.dtype.widened(), &rows.shape(), &x);
    let value = inverse_deviation(cx, &variance);
    cx.emit.map(&inverse, value);
    let normal = (Expr::load(&x) - mean) * &inverse;

    let leading = Vec::from_iter(0..begin);
    let scale_grad = cx.output_as("Scale@GRAD", &collapsed(&x.shape, &leading), &x)?;
    let bias_grad = cx.output_as("Bias@GRAD", &collapsed(&x.shape, &leading), &x)?;
    cx.emit.run(
        &x.shape,
        &leading,
        &wanted([(&scale_grad, (&grad * &normal).sum()), (&bias_grad, grad.sum())]),
    );

    if let Some(x_grad) = cx.output_as("X@GRAD", &x.shape, &x)? {
        let grad = times(grad, &spread(cx, "Scale", &x.shape[begin..], &x));
        let (drift, tilt) = (rows.mean(cx.emit, &grad), rows.mean(cx.emit, &(&grad * &normal)));
        rows.store(cx.emit, &[], &[(&x_grad, (grad - drift - normal * tilt) * &inverse)]);
    }
    Ok(())
}

fn batch_norm() -> OpDef {
    let summary =
        "Normalises each channel over the batch, and moves the running statistics by `1 - momentum`.";
    let reads =
        ["X", "Scale", "Bias", "SavedMean", "SavedVariance", "MeanOut", "VarianceOut", "ReserveSpace"];
    norm("batch_norm", summary)
        .input(wide("Mean"))
        .input(wide("Variance"))
        .output(wide("MeanOut").side())
        .output(wide("VarianceOut").side())
        .output(wide("SavedMean").side())
        .output(wide("SavedVariance").side())
        .output(Slot::new("ReserveSpace").holds(Holds::Nothing).side())
        .attr("momentum", 0.9f32)
        .attr("data_layout", "NCHW")
        .attr("is_test", false)
        .attr("use_global_stats", false)
        .attr("trainable_statistics", false)
        .shape_rule(|cx| {
            let (x, per_channel) = (cx.input("X")?, channel_type(cx)?);
            cx.set("Y", x.clone());
            for slot in ["MeanOut", "VarianceOut", "SavedMean", "SavedVariance"] {
                cx.set(slot, per_channel.clone());
            }
            cx.set("ReserveSpace", TensorType::new(x.dtype, [0]));
            Ok(())
        })
        .lowering(batch_norm_forward)
        .gradient(
            Gradient::op(&reads, &["Y"], &["X", "Scale", "Bias"])
                .also_reads(&["Mean", "Variance"], |cx| cx.flag("use_global_stats") || cx.flag("is_test"))
                .shape_rule(|cx| {
                    let (x, per_channel) = (cx.input("X")?, channel_type(cx)?);
                    cx.expect("Y@GRAD", x)?;
                    cx.set("X@GRAD", x.clone());
                    for slot in ["Scale", "Bias"] {
                        cx.set(&grad_name(slot), per_channel.clone());
                    }
                    Ok(())
                })
                .lowering(batch_norm_backward),
        )
}

fn channel_axis(cx: &Call, rank: usize) -> OpResult<usize> {
    Ok(if cx.choice("data_layout", &["NCHW", "NHWC", "AnyLayout"])? == "NHWC" { rank - 1 } else { 1 })
}

/// The type of everything that has one number a channel, after checking the inputs of that kind.
fn channel_type(cx: &Infer) -> OpResult<TensorType> {
    cx.float_in("epsilon", 0.0..=f64::INFINITY)?;
    let x = cx.floating("X")?;
    if x.shape.len() < 2 {
        return Err(format!("{} needs a batch axis and a channel axis; reshape it", cx.describe("X")));
    }
    let expected = TensorType::new(x.dtype.widened(), [x.shape[channel_axis(cx, x.shape.len())?]]);
    for slot in ["Scale", "Bias", "Mean", "Variance", "SavedMean", "SavedVariance"] {
        if cx
            .optional(slot)
            .is_some_and(|given| given.dtype != expected.dtype || !given.shape_agrees(&expected))
        {
            return Err(format!("{} should be {expected} beside {}", cx.describe(slot), cx.describe("X")));
        }
    }
    Ok(expected)
}

/// An input of batch norm, seen channel by channel.
struct Channels {
    x: View,
    /// Every axis but the channels'.
    others: Vec<usize>,
    /// The shape of one number a channel.
    shape: Vec<usize>,
    /// The number of elements in a channel.
    count: f64,
    /// Whether the running statistics are used, and left alone.
    frozen: bool,
}

impl Channels {
    fn of(cx: &Lower) -> OpResult<Self> {
        let x = cx.input("X")?;
        let channel = channel_axis(cx, x.rank())?;
        let others: Vec<usize> = (0..x.rank()).filter(|&axis| axis != channel).collect();
        let count = others.iter().map(|&axis| x.shape[axis] as f64).product();
        let frozen = cx.flag("use_global_stats") || cx.flag("is_test") && !cx.flag("trainable_statistics");
        Ok(Self { shape: collapsed(&x.shape, &others), x, others, count, frozen })
    }

    /// One element has no spread to normalise by, so Paddle passes it through.
    fn passes_through(&self) -> bool {
        !self.frozen && self.count <= 1.0
    }

    fn temporary(&self, cx: &mut Lower) -> View {
        cx.emit.alloc(self.x.dtype.widened(), &self.shape)
    }

    /// The tensor of an output slot, or a temporary if the op leaves the slot empty.
    fn result(&self, cx: &mut Lower, slot: &str) -> OpResult<View> {
        Ok(cx.output_as(slot, &self.shape, &self.x)?.unwrap_or_else(|| self.temporary(cx)))
    }
}

fn batch_norm_forward(cx: &mut Lower) -> OpResult {
    let channels = Channels::of(cx)?;
    let Channels { x, others, shape, count, .. } = &channels;
    let (old_mean, old_variance) = (required(cx, "Mean", shape, x)?, required(cx, "Variance", shape, x)?);
    let (mut mean, mut variance) = (old_mean.clone(), old_variance.clone());
    let (mut mean_out, mut variance_out) = (None, None);
    if channels.frozen || channels.passes_through() {
        for (input, output) in [("Mean", "MeanOut"), ("Variance", "VarianceOut"), ("Mean", "SavedMean")] {
            cx.input(input).map(|view| cx.set(output, view))?;
        }
    } else {
        let (batch_mean, batch_variance) = (channels.result(cx, "SavedMean")?, channels.temporary(cx));
        cx.emit.run(&x.shape, others, &[(&batch_mean, Expr::load(x).sum() / *count)]);
        let centred = Expr::load(x) - &batch_mean;
        cx.emit.run(&x.shape, others, &[(&batch_variance, (&centred * &centred).sum() / *count)]);
        (mean, variance) = (Expr::load(&batch_mean), Expr::load(&batch_variance));
        (mean_out, variance_out) =
            (cx.output_as("MeanOut", shape, x)?, cx.output_as("VarianceOut", shape, x)?);
    }
    let momentum = cx.float("momentum");
    let moved = |old: Expr, new: &Expr| old * momentum + new * (1.0 - momentum);
    let inverse = inverse_deviation(cx, &variance);
    let (saved_inverse, factor) = (cx.output_as("SavedVariance", shape, x)?, channels.temporary(cx));
    let mut stores = wanted([
        (&mean_out, moved(old_mean, &mean)),
        (&variance_out, moved(old_variance, &variance)),
        (&saved_inverse, inverse.clone()),
    ]);
    stores.push((&factor, times(inverse, &spread(cx, "Scale", shape, x))));
    cx.emit.run(shape, &[], &stores);
    cx.fill("ReserveSpace", 0.0)?;
    if channels.passes_through() {
        return cx.set_reshaped("Y", x);
    }
    let bias = spread(cx, "Bias", shape, x);
    cx.map("Y", x, plus((Expr::load(x) - mean) * &factor, &bias))
}

fn batch_norm_backward(cx: &mut Lower) -> OpResult {
    let (channels, grad) = (Channels::of(cx)?, cx.input("Y@GRAD")?);
    let Channels { x, others, shape, count, .. } = &channels;
    if channels.passes_through() {
        cx.fill("Scale@GRAD", 0.0)?;
        cx.fill("Bias@GRAD", 0.0)?;
        return cx.set_reshaped("X@GRAD", &grad);
    }
    let (grad, inverse) = (Expr::load(&grad), required(cx, "SavedVariance", shape, x)?);
    let centred = Expr::load(x) - required(cx, "SavedMean", shape, x)?;
    let (scale_grad, bias_grad) = (channels.result(cx, "Scale@GRAD")?, channels.result(cx, "Bias@GRAD")?);
    if !channels.frozen || cx.wants("Scale@GRAD") || cx.wants("Bias@GRAD") {
        cx.emit.run(
            &x.shape,
            others,
            &[(&scale_grad, (&grad * &centred).sum() * &inverse), (&bias_grad, grad.sum())],
        );
    }
    if !cx.wants("X@GRAD") {
        return Ok(());
    }
    let factor = channels.temporary(cx);
    let factor_store = (&factor, times(inverse.clone(), &spread(cx, "Scale", shape, x)));
    if channels.frozen {
        cx.emit.run(shape, &[], &[factor_store]);
        return cx.map("X@GRAD", x, grad * &factor);
    }
    let (drift, tilt) = (channels.temporary(cx), channels.temporary(cx));
    let stores =
        [factor_store, (&drift, Expr::load(&bias_grad) / *count), (&tilt, inverse * &scale_grad / *count)];
    cx.emit.run(shape, &[], &stores);
    cx.map("X@GRAD", x, (grad - &drift - centred * &tilt) * &factor)
}
