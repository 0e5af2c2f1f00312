//! Convolution and pooling, in one or two dimensions. A signal is taken as an image one cell high.

use super::{Node, Rule, one};
use crate::formats::import::Outcome;
use crate::formats::import::graph::Graph;
use crate::formats::import::size::{Size, replaced};
use crate::formats::import::value::Value;
use crate::ir::Op;

pub(super) const RULES: &[Rule] = &[
    one("Conv", "auto_pad dilations group kernel_shape pads strides", conv),
    one("ConvTranspose", "auto_pad dilations group kernel_shape output_padding pads strides", conv_transpose),
    one("MaxPool", "auto_pad ceil_mode dilations kernel_shape pads storage_order strides", |graph, node| {
        pool(graph, node, "max")
    }),
    one(
        "AveragePool",
        "auto_pad ceil_mode count_include_pad dilations kernel_shape pads strides",
        |graph, node| pool(graph, node, "avg"),
    ),
    one("GlobalMaxPool", "", |graph, node| global_pool(graph, node, "max")),
    one("GlobalAveragePool", "", |graph, node| global_pool(graph, node, "avg")),
];

/// How a window moves along one axis.
#[derive(Clone, Copy)]
struct Slide {
    size: i64,
    window: i64,
    stride: i64,
    dilation: i64,
    pads: [i64; 2],
}

impl Slide {
    const NONE: Self = Self { size: 1, window: 1, stride: 1, dilation: 1, pads: [0, 0] };

    /// For the height and the width of the node's first input.
    fn both(node: &Node, window: &[i64]) -> Outcome<[Self; 2]> {
        let (x, count) = (node.input(0)?, window.len());
        if !(1..=2).contains(&count) || x.rank() != count + 2 {
            return Err("halfpass translates windows of one or two axes".to_owned());
        }
        let list = |name: &str, length: usize, least: i64| {
            let values = node.ints(name).filter(|it| !it.is_empty()).unwrap_or_else(|| vec![least; length]);
            let fits = values.len() == length && values.iter().all(|value| (least..1 << 20).contains(value));
            if fits { Ok(values) } else { Err(format!("`{name}` cannot be {values:?}")) }
        };
        let (strides, dilations) = (list("strides", count, 1)?, list("dilations", count, 1)?);
        let pads = list("pads", 2 * count, 0)?;
        let mut slides = [Self::NONE; 2];
        for (axis, slide) in slides[2 - count..].iter_mut().enumerate() {
            if !(1..1 << 20).contains(&window[axis]) {
                return Err(format!("its window cannot be {window:?}"));
            }
            let (size, stride) = (x.fixed_size(2 + axis)?, strides[axis]);
            *slide = Self { size, window: window[axis], stride, dilation: dilations[axis], pads: [0, 0] };
            let same = (((size + stride - 1) / stride - 1) * stride + slide.span() - size).max(0);
            slide.pads = match node.text("auto_pad", "NOTSET") {
                "NOTSET" | "" => [pads[axis], pads[count + axis]],
                "VALID" => [0, 0],
                "SAME_UPPER" => [same / 2, same - same / 2],
                "SAME_LOWER" => [same - same / 2, same / 2],
                _ => return Err(node.unsupported("auto_pad")),
            };
        }
        Ok(slides)
    }

    fn span(self) -> i64 {
        (self.window - 1) * self.dilation + 1
    }

    /// How far `ceil_mode` lets the last window reach beyond the padding. None may start in the padding after.
    fn overhang(self) -> i64 {
        let room = self.size + self.pads[0] + self.pads[1] - self.span();
        let last_start = (room + self.stride - 1).div_euclid(self.stride) * self.stride;
        if last_start < self.size + self.pads[0] { last_start - room } else { 0 }
    }
}

fn sliding(kind: &str, [rows, columns]: [Slide; 2]) -> Op {
    let is_even = rows.pads[0] == rows.pads[1] && columns.pads[0] == columns.pads[1];
    let pads = if is_even { vec![rows.pads[0], columns.pads[0]] } else { [rows.pads, columns.pads].concat() };
    Op::new(kind).attr("strides", vec![rows.stride, columns.stride]).attr("paddings", pads)
}

fn as_image(graph: &mut Graph, x: &Value) -> Outcome<Value> {
    if x.rank() == 3 { graph.unsqueeze(x, 2) } else { Ok(x.clone()) }
}

/// An image with the axes of the node's first input.
fn as_input(graph: &mut Graph, node: &Node, image: &Value) -> Outcome<Value> {
    if node.input(0)?.rank() == 3 { graph.cell(image, 2, Size::ZERO) } else { Ok(image.clone()) }
}

fn filter_slides(node: &Node) -> Outcome<[Slide; 2]> {
    let filter = node.input(1)?;
    let window: Vec<i64> = (2..filter.rank()).map(|axis| filter.fixed_size(axis)).collect::<Outcome<_>>()?;
    Slide::both(node, &window)
}

fn convolve(
    graph: &mut Graph,
    node: &Node,
    image: &Value,
    filter: &Value,
    slides: [Slide; 2],
) -> Outcome<Value> {
    let op = sliding("conv2d", slides).attr("dilations", slides.map(|slide| slide.dilation).to_vec());
    let mut result =
        graph.emit(op.attr("groups", node.int("group", 1)), &[("Input", image), ("Filter", filter)])?;
    if let Some(bias) = node.optional(2) {
        result = graph.emit(Op::new("elementwise_add").attr("axis", 1), &[("X", &result), ("Y", bias)])?;
    }
    as_input(graph, node, &result)
}

fn conv(graph: &mut Graph, node: &Node) -> Outcome<Value> {
    let slides = filter_slides(node)?;
    let (image, filter) = (as_image(graph, node.input(0)?)?, as_image(graph, node.input(1)?)?);
    convolve(graph, node, &image, &filter, slides)
}

/// A plain convolution of the image with zeros between its cells, by the mirrored filter.
fn conv_transpose(graph: &mut Graph, node: &Node) -> Outcome<Value> {
    if node.text("auto_pad", "").starts_with("SAME") {
        return Err(node.unsupported("auto_pad"));
    }
    let mut slides = filter_slides(node)?;
    let (mut image, mut filter) = (as_image(graph, node.input(0)?)?, as_image(graph, node.input(1)?)?);
    let extra = [vec![0, 0], node.ints("output_padding").unwrap_or_default()].concat();
    let zero = graph.number(image.dtype, 0.0)?;
    for ((axis, slide), &extra) in (2..).zip(&mut slides).zip(&extra[extra.len() - 2..]) {
        if !(0..1 << 20).contains(&extra) {
            return Err(format!("`output_padding` cannot be {extra}"));
        }
        if slide.stride > 1 {
            let cells = graph.unsqueeze(&image, axis + 1)?;
            let spaced = graph.pad(&cells, axis + 1, [0, slide.stride - 1], &zero)?;
            image = graph
                .reshape(&spaced, &replaced(&image.shape, axis, &[(slide.size * slide.stride).into()]))?;
        }
        // The zeros behind the last cell are part of the padding already.
        let [before, after] =
            [slide.span() - 1 - slide.pads[0], slide.span() - slide.pads[1] + extra - slide.stride];
        let kept = slide.size * slide.stride + before.min(0) + after.min(0);
        image = graph.slice(&image, axis, (-before.min(0)).into(), kept.max(0).into())?;
        if slide.window > 1 {
            filter = graph.pick(&filter, axis, slide.window, |cell| slide.window - 1 - cell)?;
        }
        *slide = Slide { stride: 1, pads: [before.max(0), after.max(0)], ..*slide };
    }
    let groups = node.int("group", 1);
    let inputs = Size::from(filter.fixed_size(0)?.checked_div(groups).ok_or("it has no groups")?);
    let grouped = graph.reshape(&filter, &replaced(&filter.shape, 0, &[groups.into(), inputs]))?;
    let swapped = graph.transpose(&grouped, &[0, 2, 1, 3, 4])?;
    let filter =
        graph.reshape(&swapped, &[&[Size::product(&swapped.shape[..2])?], &swapped.shape[2..]].concat())?;
    convolve(graph, node, &image, &filter, slides)
}

fn pool(graph: &mut Graph, node: &Node, kind: &str) -> Outcome<Value> {
    let mut slides = Slide::both(node, &node.ints("kernel_shape").unwrap_or_default())?;
    let mut image = as_image(graph, node.input(0)?)?;
    for (axis, slide) in (2..).zip(&mut slides) {
        if slide.dilation > 1 || slide.pads.iter().any(|&pad| pad >= slide.window) {
            return Err(
                "halfpass does not translate a window that is dilated, or no wider than a pad".to_owned()
            );
        }
        let overhang = if node.flag("ceil_mode") { slide.overhang() } else { 0 };
        // `pool2d` counts no padding, so zeros that should count become part of the image.
        if node.flag("count_include_pad") {
            let zero = graph.number(image.dtype, 0.0)?;
            image = graph.pad(&image, axis, std::mem::take(&mut slide.pads), &zero)?;
        }
        slide.pads[1] += overhang;
    }
    let op = sliding("pool2d", slides).attr("pooling_type", kind);
    let result = graph.emit(op.attr("ksize", slides.map(|slide| slide.window).to_vec()), &[("X", &image)])?;
    as_input(graph, node, &result)
}

fn global_pool(graph: &mut Graph, node: &Node, kind: &str) -> Outcome<Value> {
    let x = node.input(0)?;
    if x.rank() != 4 {
        let axes = Vec::from_iter(2..x.rank());
        return graph.reduce(if kind == "max" { "reduce_max" } else { "reduce_mean" }, x, &axes, true);
    }
    let op = Op::new("pool2d").attr("pooling_type", kind).attr("ksize", vec![1, 1]);
    graph.emit(op.attr("global_pooling", true), &[("X", x)])
}
