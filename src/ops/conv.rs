//! 2-D convolution.

use super::rules::{merged, product};
use super::window::{Layout, Slide, positive_pair};
use super::{Call, Form, Gradient, Infer, Linear, Lower, OpDef, OpResult, Precision};
use crate::ir::TensorType;
use crate::kernel::{Conv, ConvTarget, Kernel, View};

pub(super) fn defs() -> Vec<OpDef> {
    vec![
        convolution(
            "conv2d",
            "A 2-D cross-correlation. The filter is `[out, in / groups, height, width]` in both layouts.",
        ),
        convolution(
            "depthwise_conv2d",
            "`conv2d`, under the name that Paddle gives it for one group a channel.",
        ),
    ]
}

fn convolution(name: &str, summary: &str) -> OpDef {
    OpDef::new(name, summary)
        .input("Input")
        .input("Filter")
        .output("Output")
        .window_attrs()
        .attr("dilations", vec![1, 1])
        .attr("groups", 1)
        .precision(Precision::Half)
        .form(Form::Convolution)
        .linear(|_| Linear::InEach(&["Input", "Filter"]))
        .shape_rule(|cx| output_type(cx).map(|out| cx.set("Output", out)))
        .flops(|cx, unknown| {
            let filter = cx.input("Filter")?;
            let taps = TensorType::new(filter.dtype, filter.shape.get(1..).unwrap_or_default());
            Ok(2.0 * output_type(cx)?.elements_given(unknown) as f64 * taps.elements_given(unknown) as f64)
        })
        .lowering(|cx| {
            let layout = Layout::of(cx)?;
            let x = layout.nhwc(&cx.input("Input")?);
            let (filter, y) = (cx.input("Filter")?, layout.output(cx, "Output")?);
            emit_conv(cx, ConvTarget::Output, &x, &filter, &y)
        })
        .gradient(Gradient::op(&["Input", "Filter"], &["Output"], &["Input", "Filter"]).lowering(backward))
}

fn slides(cx: &Call, image: [i64; 2], window: [i64; 2]) -> OpResult<[Slide; 2]> {
    Slide::both(cx, image, window, positive_pair(cx, "dilations")?, false)
}

fn output_type(cx: &Infer) -> OpResult<TensorType> {
    let (layout, groups) = (Layout::of(cx)?, cx.int("groups"));
    let [n, height, width, channels] = layout.sizes(cx, "Input")?;
    let [outputs, inputs, rows, columns] = cx.floating("Filter")?.shape[..] else {
        return Err(format!("{} must be [out, in / groups, height, width]", cx.describe("Filter")));
    };
    if groups < 1 || outputs > 0 && outputs % groups != 0 {
        return Err(format!(
            "`groups` cannot be {groups}; it must divide the filters of {}",
            cx.describe("Filter")
        ));
    }
    let needed = product(&[inputs, groups])?;
    if merged(channels, needed).is_none() {
        let (image, filter) = (cx.describe("Input"), cx.describe("Filter"));
        return Err(format!(
            "{image} has {channels} channels, but {filter} in {groups} groups needs {needed}; check `data_format` and `groups`"
        ));
    }
    let [down, across] =
        slides(cx, [height, width], [rows, columns]).map_err(|why| cx.about("Input", &why))?;
    Ok(layout.image(cx.input("Input")?, [n, down.outputs, across.outputs, outputs]))
}

fn backward(cx: &mut Lower) -> OpResult {
    let layout = Layout::of(cx)?;
    let (x, filter) = (layout.nhwc(&cx.input("Input")?), cx.input("Filter")?);
    let grad = layout.nhwc(&cx.input("Output@GRAD")?);
    let grad = cx.emit.dense(&grad);
    if cx.wants("Filter@GRAD") {
        let filter_grad = cx.output("Filter@GRAD")?;
        emit_conv(cx, ConvTarget::Filter, &x, &filter_grad, &grad)?;
    }
    if cx.wants("Input@GRAD") {
        let x_grad = layout.output(cx, "Input@GRAD")?;
        emit_conv(cx, ConvTarget::Input, &x_grad, &filter, &grad)?;
    }
    Ok(())
}

/// The images are `[n, height, width, channels]`, and the target is already dense.
fn emit_conv(cx: &mut Lower, target: ConvTarget, x: &View, filter: &View, y: &View) -> OpResult {
    if [x, filter, y].iter().any(|view| view.len() == 0) {
        let written = match target {
            ConvTarget::Output => y,
            ConvTarget::Input => x,
            ConvTarget::Filter => filter,
        };
        cx.emit.map(written, 0.0);
        return Ok(());
    }
    let slides =
        slides(cx, [1, 2].map(|axis| x.shape[axis] as i64), [2, 3].map(|axis| filter.shape[axis] as i64))?;
    let conv = Conv {
        target,
        x: cx.emit.dense(x),
        filter: cx.emit.dense(filter),
        y: cx.emit.dense(y),
        stride: slides.map(|slide| slide.stride as usize),
        padding: slides.map(|slide| slide.pad_before as usize),
        dilation: slides.map(|slide| slide.dilation as usize),
        groups: cx.int("groups") as usize,
    };
    cx.emit.kernels.push(Kernel::Conv(conv));
    Ok(())
}
