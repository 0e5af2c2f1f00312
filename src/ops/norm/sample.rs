//! Norms whose statistics come from one sample: layer, RMS, group and instance norm.

use super::{inverse_deviation, norm, plus, required, spread, times, wide};
use crate::ir::TensorType;
use crate::kernel::Expr;
use crate::ops::emitting::wanted;
use crate::ops::rows::Rows;
use crate::ops::rules::{collapsed, merged, product};
use crate::ops::window::Layout;
use crate::ops::{Call, Form, Gradient, Holds, Infer, Lower, OpDef, OpResult, Slot};

pub(super) fn defs() -> [OpDef; 4] {
    [layer_norm(), rms_norm(), group_norm(), instance_norm()]
}

/// The input under a shape in which the statistics and the parameters each have whole axes.
struct Axes {
    shape: Vec<usize>,
    /// Those that share their statistics.
    normalised: Vec<usize>,
    /// Those that share their parameters.
    shared: Vec<usize>,
}

impl Axes {
    fn trailing(shape: &[usize], begin: usize) -> Self {
        Self {
            shape: shape.to_vec(),
            normalised: (begin..shape.len()).collect(),
            shared: (0..begin).collect(),
        }
    }

    fn grouped(shape: &[usize], channel: usize, groups: usize) -> Self {
        let shape =
            [&shape[..channel], &[groups, shape[channel] / groups.max(1)], &shape[channel + 1..]].concat();
        let normalised = (1..shape.len()).filter(|&axis| axis != channel).collect();
        let shared = (0..shape.len()).filter(|&axis| axis != channel && axis != channel + 1).collect();
        Self { shape, normalised, shared }
    }
}

#[derive(Clone, Copy)]
struct Kind {
    axes: fn(&Call, &[usize]) -> OpResult<Axes>,
    /// The slot of the mean, unless nothing is subtracted.
    mean: Option<&'static str>,
    /// The slot of the variance or, with `saves_inverse`, of one over the deviation.
    variance: &'static str,
    saves_inverse: bool,
}

impl Kind {
    fn define(self, def: OpDef, gradient: Gradient) -> OpDef {
        let statistics = self.mean.into_iter().chain([self.variance]);
        statistics
            .fold(def, |def, slot| def.output(wide(slot).side()))
            .lowering(move |cx| self.forward(cx))
            .gradient(gradient.lowering(move |cx| self.backward(cx)))
    }

    /// Checks the parameters against the shape that they should have, and gives the outputs their types.
    fn infer(self, cx: &mut Infer, parameter: &[i64], statistic: &[i64]) -> OpResult {
        cx.float_in("epsilon", 0.0..=f64::INFINITY)?;
        let x = cx.floating("X")?;
        for slot in ["Scale", "Bias"] {
            cx.expect(slot, &TensorType::new(x.dtype, parameter))?;
        }
        cx.set("Y", x.clone());
        for slot in self.mean.into_iter().chain([self.variance]) {
            cx.set(slot, TensorType::new(x.dtype.widened(), statistic));
        }
        Ok(())
    }

    fn forward(self, cx: &mut Lower) -> OpResult {
        let x = cx.input("X")?;
        let Axes { shape, normalised, shared } = (self.axes)(cx, &x.shape)?;
        let x = cx.emit.reshape(&x, &shape);
        let rows = Rows::new(&x, normalised);
        let [scale, bias] = ["Scale", "Bias"].map(|slot| spread(cx, slot, &collapsed(&shape, &shared), &x));
        let mean = self.mean.map(|slot| (slot, rows.mean(cx.emit, &Expr::load(&x))));
        let centred = mean.iter().fold(Expr::load(&x), |x, (_, mean)| x - mean);
        let variance = rows.mean(cx.emit, &(&centred * &centred));
        let inverse = inverse_deviation(cx, &variance);
        let value = plus(times(centred * &inverse, &scale), &bias);
        let saved = (self.variance, if self.saves_inverse { inverse } else { variance });
        let mut statistics = Vec::new();
        for (slot, value) in mean.into_iter().chain([saved]) {
            statistics.push((cx.output_as(slot, &rows.shape(), &x)?, value));
        }
        let statistics = wanted(statistics.iter().map(|(view, value)| (view, value.clone())));
        let y = cx.output_as("Y", &shape, &x)?;
        rows.store(cx.emit, &statistics, &wanted([(&y, value)]));
        Ok(())
    }

    fn backward(self, cx: &mut Lower) -> OpResult {
        let (x, grad) = (cx.input("X")?, cx.input("Y@GRAD")?);
        let Axes { shape, normalised, shared } = (self.axes)(cx, &x.shape)?;
        let (x, grad) = (cx.emit.reshape(&x, &shape), Expr::load(&cx.emit.reshape(&grad, &shape)));
        let (rows, parameter) = (Rows::new(&x, normalised), collapsed(&shape, &shared));
        let mean = self.mean.map(|slot| required(cx, slot, &rows.shape(), &x)).transpose()?;
        let mut inverse = required(cx, self.variance, &rows.shape(), &x)?;
        if !self.saves_inverse {
            let (stored, value) =
                (cx.emit.alloc_like(x.dtype.widened(), &rows.shape(), &x), inverse_deviation(cx, &inverse));
            cx.emit.map(&stored, value);
            inverse = Expr::load(&stored);
        }
        let normal = mean.iter().fold(Expr::load(&x), |x, mean| x - mean) * &inverse;

        let scale_grad = cx.output_as("Scale@GRAD", &parameter, &x)?;
        let bias_grad = cx.output_as("Bias@GRAD", &parameter, &x)?;
        cx.emit.run(
            &shape,
            &shared,
            &wanted([(&scale_grad, (&grad * &normal).sum()), (&bias_grad, grad.sum())]),
        );

        if let Some(x_grad) = cx.output_as("X@GRAD", &shape, &x)? {
            let grad = times(grad, &spread(cx, "Scale", &parameter, &x));
            let centred = if mean.is_some() { &grad - rows.mean(cx.emit, &grad) } else { grad.clone() };
            let tilt = rows.mean(cx.emit, &(&grad * &normal));
            rows.store(cx.emit, &[], &[(&x_grad, (centred - normal * tilt) * &inverse)]);
        }
        Ok(())
    }
}

const PARAMETERS: [&str; 3] = ["X", "Scale", "Bias"];

fn layer_norm() -> OpDef {
    let kind = Kind {
        axes: |cx, shape| Ok(Axes::trailing(shape, cx.axis("begin_norm_axis", shape.len())?)),
        mean: Some("Mean"),
        variance: "Variance",
        saves_inverse: false,
    };
    let summary = "Normalises all axes from `begin_norm_axis` together. `Scale` and `Bias` are flat.";
    let def = norm("layer_norm", summary, Holds::Wide).attr("begin_norm_axis", 1).shape_rule(move |cx| {
        let (leading, row) = cx.input("X")?.shape.split_at(cx.axis_of("X", "begin_norm_axis")?);
        kind.infer(cx, &[product(row)?], leading)
    });
    kind.define(def, Gradient::op(&["X", "Scale", "Bias", "Mean", "Variance"], &["Y"], &PARAMETERS))
}

/// This is Paddle 3's `rms_norm`. Paddle 2 has that name for a fused op with other slots and no gradient.
fn rms_norm() -> OpDef {
    let kind = Kind {
        axes: |cx, shape| Ok(Axes::trailing(shape, shape.len() - cx.ints("normalized_shape").len())),
        mean: None,
        variance: "InvVar",
        saves_inverse: true,
    };
    let summary =
        "Divides by the root mean square of the last axes, which have `normalized_shape` as `Scale` does.";
    let def = OpDef::new("rms_norm_v2", summary)
        .not_in_paddle2()
        .form(Form::Norm)
        .input("X")
        .input(Slot::new("Scale").optional())
        .output("Y")
        .attr("normalized_shape", Vec::<i64>::new())
        .attr("epsilon", 1e-5f64)
        .shape_rule(move |cx| {
            let (shape, row) = (&cx.input("X")?.shape, cx.ints("normalized_shape"));
            let (leading, last) = shape.split_at(shape.len().saturating_sub(row.len()));
            let fits = |(&size, &asked): (&i64, &i64)| asked >= 0 && merged(size, asked).is_some();
            if row.is_empty() || last.len() != row.len() || !last.iter().zip(&row).all(fits) {
                return Err(
                    cx.about("X", &format!("`normalized_shape` cannot be {row:?}; give its last sizes"))
                );
            }
            kind.infer(cx, &row, leading)
        });
    kind.define(def, Gradient::op(&["X", "Scale", "InvVar"], &["Y"], &["X", "Scale"]))
}

fn batch_and_channels(cx: &Infer, layout: Layout) -> OpResult<[i64; 2]> {
    let shape = &cx.floating("X")?.shape;
    if shape.len() < 2 {
        return Err(format!("{} needs a batch axis and a channel axis; reshape it", cx.describe("X")));
    }
    Ok([shape[0], shape[layout.channel_axis(shape.len())]])
}

/// Unlike other norms, Paddle's kernels for this one take the parameters in the dtype of the data.
fn group_norm() -> OpDef {
    let kind = Kind {
        axes: |cx, shape| {
            Ok(Axes::grouped(shape, Layout::of(cx)?.channel_axis(shape.len()), cx.int("groups") as usize))
        },
        mean: Some("Mean"),
        variance: "Variance",
        saves_inverse: false,
    };
    let def = norm("group_norm", "Normalises each of `groups` runs of channels in each sample.", Holds::Data)
        .attr("groups", -1)
        .attr("data_layout", "NCHW")
        .shape_rule(move |cx| {
            let ([batch, channels], groups) = (batch_and_channels(cx, Layout::of(cx)?)?, cx.int("groups"));
            if groups < 1 || channels > 0 && channels % groups != 0 {
                return Err(
                    cx.about("X", &format!("`groups` cannot be {groups}; it must divide the channels"))
                );
            }
            kind.infer(cx, &[channels], &[batch, groups])
        });
    kind.define(def, Gradient::op(&["X", "Scale", "Bias", "Y", "Mean", "Variance"], &["Y"], &PARAMETERS))
}

fn instance_norm() -> OpDef {
    let kind = Kind {
        axes: |_, shape| Ok(Axes::grouped(shape, 1, shape[1])),
        mean: Some("SavedMean"),
        variance: "SavedVariance",
        saves_inverse: true,
    };
    let def =
        norm("instance_norm", "Normalises each channel of each sample.", Holds::Wide).shape_rule(move |cx| {
            let sizes = batch_and_channels(cx, Layout::CHANNELS_FIRST)?;
            kind.infer(cx, &sizes[1..], &[product(&sizes)?])
        });
    // The gradient does not read `Bias`, and so cannot take its type from there.
    let gradient = Gradient::op(&["X", "Scale", "SavedMean", "SavedVariance"], &["Y"], &PARAMETERS)
        .shape_rule(|cx| {
            let (x, sizes) = (cx.input("X")?, batch_and_channels(cx, Layout::CHANNELS_FIRST)?);
            let dtype = cx.optional("Scale").map_or(x.dtype.widened(), |scale| scale.dtype);
            let (parameter, statistic) =
                (TensorType::new(x.dtype, &sizes[1..]), TensorType::new(x.dtype, [product(&sizes)?]));
            let expected = [
                ("Y@GRAD", x),
                ("Scale", &parameter),
                ("SavedMean", &statistic),
                ("SavedVariance", &statistic),
            ];
            expected.into_iter().try_for_each(|(slot, ty)| cx.expect(slot, ty))?;
            cx.set("X@GRAD", x.clone());
            for slot in ["Scale@GRAD", "Bias@GRAD"] {
                cx.set(slot, TensorType::new(dtype, &sizes[1..]));
            }
            Ok(())
        });
    kind.define(def, gradient)
}
