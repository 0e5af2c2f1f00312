//! Convolution of images and volumes. A transposed convolution is the gradient of a plain one, and the reverse.

mod emit;

use emit::Convolution;

use super::rules::{merged, product, signed};
use super::window::{Layout, Sizes, Slide, space};
use super::{Call, Form, Gradient, Infer, Linear, Lower, OpDef, OpResult, Precision};
use crate::ir::TensorType;
use crate::kernel::{ConvTarget, View};

pub(super) fn defs() -> Vec<OpDef> {
    vec![
        plain(
            "conv2d",
            "A 2-D cross-correlation. The filter is `[out, in / groups, height, width]` in both layouts.",
            2,
        ),
        plain(
            "depthwise_conv2d",
            "`conv2d`, under the name that Paddle gives it for one group a channel.",
            2,
        ),
        plain("conv3d", "`conv2d` for volumes.", 3),
        transposed(
            "conv2d_transpose",
            "The transpose of `conv2d`, with a filter of `[in, out / groups, height, width]`. \
             `output_padding` or `output_size` adds less than a stride at the end.",
            2,
        ),
        transposed(
            "depthwise_conv2d_transpose",
            "`conv2d_transpose`, under its name for one group a channel.",
            2,
        ),
        transposed("conv3d_transpose", "`conv2d_transpose` for volumes.", 3),
    ]
}

fn convolution(name: &str, summary: &str, axes: usize, data_format: &str) -> OpDef {
    OpDef::new(name, summary)
        .input("Input")
        .input("Filter")
        .output("Output")
        .window_attrs(axes, data_format)
        .attr("dilations", vec![1; axes])
        .attr("groups", 1)
        .precision(Precision::Half)
        .form(Form::Convolution)
        .linear(|_| Linear::InEach(&["Input", "Filter"]))
        .shape_rule(|cx| output_type(cx).map(|out| cx.set("Output", out)))
        .flops(|cx, unknown| {
            let (filter, out) = (cx.input("Filter")?, output_type(cx)?);
            let taps = TensorType::new(filter.dtype, &filter.shape[1..]);
            let sums = if is_transposed(cx) { cx.input("Input")? } else { &out };
            Ok(2.0 * sums.elements_given(unknown) as f64 * taps.elements_given(unknown) as f64)
        })
        .lowering(forward)
        .gradient(Gradient::op(&["Input", "Filter"], &["Output"], &["Input", "Filter"]).lowering(backward))
}

fn plain(name: &str, summary: &str, axes: usize) -> OpDef {
    convolution(name, summary, axes, if axes == 3 { "NCDHW" } else { "NCHW" })
}

fn transposed(name: &str, summary: &str, axes: usize) -> OpDef {
    convolution(name, summary, axes, "NCHW")
        .attr("output_padding", Vec::<i32>::new())
        .attr("output_size", Vec::<i32>::new())
}

fn is_transposed(cx: &Call) -> bool {
    cx.def.name.contains("transpose")
}

fn output_type(cx: &Infer) -> OpResult<TensorType> {
    let (layout, groups) = (Layout::of(cx)?, cx.int("groups"));
    let axes = if cx.def.name.contains("3d") { 3 } else { 2 };
    let (image, filter) = (layout.sizes(cx, "Input", axes)?, &cx.floating("Filter")?.shape);
    if filter.len() != axes + 2 {
        let channels = if is_transposed(cx) { "in, out" } else { "out, in" };
        let window = if axes == 3 { "depth, height, width" } else { "height, width" };
        return Err(format!("{} must be [{channels} / groups, {window}]", cx.describe("Filter")));
    }
    if groups < 1 || filter[0] > 0 && filter[0] % groups != 0 {
        return Err(format!(
            "`groups` cannot be {groups}; it must divide the filters of {}",
            cx.describe("Filter")
        ));
    }
    let grouped = product(&[filter[1], groups])?;
    let (needed, channels) = if is_transposed(cx) { (filter[0], grouped) } else { (grouped, filter[0]) };
    if merged(image.channels, needed).is_none() {
        let (given, image, filter) = (image.channels, cx.describe("Input"), cx.describe("Filter"));
        return Err(format!(
            "{image} has {given} channels, but {filter} in {groups} groups needs {needed}; check `data_format` and `groups`"
        ));
    }
    let space = Slide::all(cx, &image.space, &filter[2..]).and_then(|slides| match is_transposed(cx) {
        true => spread_sizes(cx, &slides),
        false => slides.iter().map(|slide| slide.windows(false)).collect(),
    });
    let space = space.map_err(|why| cx.about("Input", &why))?;
    Ok(layout.image(cx.input("Input")?.dtype, Sizes { batch: image.batch, channels, space }))
}

/// The sizes of a transposed convolution's result: those from which a plain one gives its input's.
fn spread_sizes(cx: &Call, slides: &[Slide]) -> OpResult<Vec<i64>> {
    let attr = if cx.ints("output_size").is_empty() { "output_padding" } else { "output_size" };
    let given = Some(cx.ints(attr)).filter(|list| !list.is_empty()).unwrap_or_else(|| vec![0; slides.len()]);
    if given.len() != slides.len() {
        return Err(format!("`{attr}` cannot be {given:?}; give {} numbers", slides.len()));
    }
    let size = |(slide, &number): (&Slide, &i64)| {
        if !slide.is_known() {
            return Ok(if attr == "output_size" { number.max(-1) } else { -1 });
        }
        product(&[slide.size, slide.stride, 4])?;
        let least = (slide.size - 1) * slide.stride + slide.span() - slide.pads[0] - slide.pads[1];
        let base = if attr == "output_size" { least } else { 0 };
        if !(base..base + slide.stride).contains(&number) {
            let most = base + slide.stride - 1;
            return Err(format!("`{attr}` cannot hold {number}; give {base} to {most} for that axis"));
        }
        let size = least + number - base;
        if size < 1 || slide.cells == 0 {
            return Err("no cell of the result is left; pad less".to_owned());
        }
        Ok(size)
    };
    slides.iter().zip(&given).map(size).collect()
}

/// Writes one of the op's three tensors, or its gradient, from the other two. Images are `[n, space.., channels]`.
fn compute(cx: &mut Lower, target: ConvTarget, input: &View, filter: &View, output: &View) -> OpResult {
    let slides = Slide::all(cx, &space(input), &signed(&filter.shape[2..]))?;
    let (x, y) = if is_transposed(cx) { (output, input) } else { (input, output) };
    let target = match target {
        ConvTarget::Output if is_transposed(cx) => ConvTarget::Input,
        ConvTarget::Input if is_transposed(cx) => ConvTarget::Output,
        _ => target,
    };
    Convolution { target, slides: &slides, groups: cx.int("groups") as usize }.emit(cx.emit, x, filter, y)
}

fn forward(cx: &mut Lower) -> OpResult {
    let layout = Layout::of(cx)?;
    let x = layout.nhwc(&cx.input("Input")?);
    let (filter, y) = (cx.input("Filter")?, layout.output(cx, "Output")?);
    compute(cx, ConvTarget::Output, &x, &filter, &y)
}

fn backward(cx: &mut Lower) -> OpResult {
    let layout = Layout::of(cx)?;
    let (x, filter) = (layout.nhwc(&cx.input("Input")?), cx.input("Filter")?);
    let grad = layout.nhwc(&cx.input("Output@GRAD")?);
    let grad = cx.emit.dense(&grad);
    if cx.wants("Filter@GRAD") {
        let filter_grad = cx.output("Filter@GRAD")?;
        compute(cx, ConvTarget::Filter, &x, &filter_grad, &grad)?;
    }
    if cx.wants("Input@GRAD") {
        let x_grad = layout.output(cx, "Input@GRAD")?;
        compute(cx, ConvTarget::Input, &x_grad, &filter, &grad)?;
    }
    Ok(())
}
