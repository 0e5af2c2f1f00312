//! Batch normalisation.

use super::{inverse_deviation, norm, plus, required, spread, times, wide};
use crate::ir::{TensorType, grad_name};
use crate::kernel::{Expr, View};
use crate::ops::emitting::wanted;
use crate::ops::rules::collapsed;
use crate::ops::{Call, Gradient, Holds, Infer, Lower, OpDef, OpResult, Slot};

/// From this many elements on, a second sweep for the variance costs more than a sweep of a sample.
const SMALLEST_SAMPLED: usize = 1 << 18;

pub(super) fn def() -> OpDef {
    let summary =
        "Normalises each channel over the batch, and moves the running statistics by `1 - momentum`.";
    let reads =
        ["X", "Scale", "Bias", "SavedMean", "SavedVariance", "MeanOut", "VarianceOut", "ReserveSpace"];
    norm("batch_norm", summary, Holds::Wide)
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
        .tolerates("unbiased")
        .shape_rule(|cx| {
            let (x, per_channel) = (cx.input("X")?, channel_type(cx)?);
            cx.set("Y", x.clone());
            for slot in ["MeanOut", "VarianceOut", "SavedMean", "SavedVariance"] {
                cx.set(slot, per_channel.clone());
            }
            cx.set("ReserveSpace", TensorType::new(x.dtype, [0]));
            Ok(())
        })
        .lowering(forward)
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
                .lowering(backward),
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

    /// A sixteenth or more of each channel, in one piece of memory; `None` if the input is likely to stay in the cache.
    fn sample(&self) -> Option<View> {
        let (mut sample, mut share) = (self.x.clone(), 16);
        for axis in self.x.memory_order().into_iter().filter(|axis| self.others.contains(axis)) {
            let size = sample.shape[axis];
            (sample, share) = (sample.sliced(axis, 0, size.div_ceil(share), 1), (share / size.max(1)).max(1));
        }
        (self.x.len() >= SMALLEST_SAMPLED).then_some(sample)
    }

    fn moments(&self, cx: &mut Lower, mean: &View, variance: &View) {
        let Self { x, others, count, .. } = self;
        let Some(sample) = self.sample() else {
            cx.emit.run(&x.shape, others, &[(mean, Expr::load(x).sum() / *count)]);
            let centred = Expr::load(x) - mean;
            return cx.emit.run(&x.shape, others, &[(variance, (&centred * &centred).sum() / *count)]);
        };
        // One sweep gives both. A sixteenth's mean is within four deviations of the whole's, so little cancels.
        let (guess, sampled) = (self.temporary(cx), count * sample.len() as f64 / x.len() as f64);
        cx.emit.run(&sample.shape, others, &[(&guess, Expr::load(&sample).sum() / sampled)]);
        let centred = Expr::load(x) - &guess;
        let (error, square) = (centred.sum() / *count, (&centred * &centred).sum() / *count);
        let spread = (square - &error * &error).max(0.0);
        cx.emit.run(&x.shape, others, &[(mean, error + &guess), (variance, spread)]);
    }

    /// The tensor of an output slot, or a temporary if the op leaves the slot empty.
    fn result(&self, cx: &mut Lower, slot: &str) -> OpResult<View> {
        Ok(cx.output_as(slot, &self.shape, &self.x)?.unwrap_or_else(|| self.temporary(cx)))
    }
}

fn forward(cx: &mut Lower) -> OpResult {
    let channels = Channels::of(cx)?;
    let Channels { x, shape, count, .. } = &channels;
    let (old_mean, old_variance) = (required(cx, "Mean", shape, x)?, required(cx, "Variance", shape, x)?);
    let (mut mean, mut variance) = (old_mean.clone(), old_variance.clone());
    let (mut mean_out, mut variance_out) = (None, None);
    if channels.frozen || channels.passes_through() {
        for (input, output) in [("Mean", "MeanOut"), ("Variance", "VarianceOut"), ("Mean", "SavedMean")] {
            cx.input(input).map(|view| cx.set(output, view))?;
        }
    } else {
        let (batch_mean, batch_variance) = (channels.result(cx, "SavedMean")?, channels.temporary(cx));
        channels.moments(cx, &batch_mean, &batch_variance);
        (mean, variance) = (Expr::load(&batch_mean), Expr::load(&batch_variance));
        (mean_out, variance_out) =
            (cx.output_as("MeanOut", shape, x)?, cx.output_as("VarianceOut", shape, x)?);
    }
    let momentum = cx.float("momentum");
    let moved = |old: Expr, new: &Expr| old * momentum + new * (1.0 - momentum);
    let inverse = inverse_deviation(cx, &variance);
    let (saved_inverse, factor) = (cx.output_as("SavedVariance", shape, x)?, channels.temporary(cx));
    let sampled = if cx.switch("unbiased") { &variance * (count / (count - 1.0)) } else { variance.clone() };
    let mut stores = wanted([
        (&mean_out, moved(old_mean, &mean)),
        (&variance_out, moved(old_variance, &sampled)),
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

fn backward(cx: &mut Lower) -> OpResult {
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
