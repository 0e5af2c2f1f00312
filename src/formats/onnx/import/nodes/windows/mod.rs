//! Nodes that slide a window. A signal is taken as an image one cell high.

mod conv;
mod pool;

use super::{Node, Rule, many, one};
use crate::formats::import::Outcome;
use crate::formats::import::graph::Graph;
use crate::formats::import::size::Size;
use crate::formats::import::value::Value;
use crate::ir::Op;

pub(super) const RULES: &[Rule] = &[
    one("Conv", "auto_pad dilations group kernel_shape pads strides", conv::plain),
    one(
        "ConvTranspose",
        "auto_pad dilations group kernel_shape output_padding output_shape pads strides",
        conv::transposed,
    ),
    one("DeformConv", "dilations group kernel_shape offset_group pads strides", conv::deformable),
    one("Col2Im", "dilations pads strides", conv::columns_to_image),
    many("MaxPool", "auto_pad ceil_mode dilations kernel_shape pads storage_order strides", pool::max),
    one(
        "AveragePool",
        "auto_pad ceil_mode count_include_pad dilations kernel_shape pads strides",
        pool::average,
    ),
    one("LpPool", "auto_pad ceil_mode dilations kernel_shape p pads strides", pool::norm),
    one("GlobalMaxPool", "", |graph, node| pool::global(graph, node, "max")),
    one("GlobalAveragePool", "", |graph, node| pool::global(graph, node, "avg")),
    one("GlobalLpPool", "p", pool::global_norm),
    one("MaxUnpool", "kernel_shape pads strides", pool::unpool),
];

/// Bounds on windows, strides and pads, and on sizes, under which no arithmetic here overflows.
const MOST_CELLS: i64 = 1 << 20;
const MOST_SIZE: i64 = 1 << 40;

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

    /// For each of `sizes`, from the node's attributes.
    fn all(node: &Node, sizes: &[i64], window: &[i64]) -> Outcome<Vec<Self>> {
        let count = sizes.len();
        if count == 0 || window.len() != count || !window.iter().all(|cells| (1..MOST_CELLS).contains(cells))
        {
            return Err(format!("its window cannot be {window:?}"));
        }
        if !sizes.iter().all(|size| (0..=MOST_SIZE).contains(size)) {
            return Err(format!("its image cannot be {sizes:?}"));
        }
        let (strides, dilations) = (list(node, "strides", count, 1)?, list(node, "dilations", count, 1)?);
        let pads = list(node, "pads", 2 * count, 0)?;
        let along = |axis: usize| {
            let (size, stride) = (sizes[axis], strides[axis]);
            let slide = Self { size, window: window[axis], stride, dilation: dilations[axis], pads: [0, 0] };
            let same = (((size + stride - 1) / stride - 1) * stride + slide.span() - size).max(0);
            let pads = match node.text("auto_pad", "NOTSET") {
                "NOTSET" | "" => [pads[axis], pads[count + axis]],
                "VALID" => [0, 0],
                "SAME_UPPER" | "SAME_LOWER" => shared_out(node, same),
                _ => return Err(node.unsupported("auto_pad")),
            };
            Ok(Self { pads, ..slide })
        };
        (0..count).map(along).collect()
    }

    /// The node's first input as an image or a volume, and a slide for each axis of that.
    fn over_input(graph: &mut Graph, node: &Node, window: &[i64]) -> Outcome<(Value, Vec<Self>)> {
        let x = node.input(0)?;
        if x.rank() > 5 {
            return Err("halfpass translates windows of one to three axes".to_owned());
        }
        let mut slides = Self::all(node, &space(x)?, window)?;
        if slides.len() == 1 {
            slides.insert(0, Self::NONE);
        }
        Ok((as_image(graph, x)?, slides))
    }

    fn span(self) -> i64 {
        (self.window - 1) * self.dilation + 1
    }

    /// How far the window can move.
    fn room(self) -> i64 {
        self.size + self.pads[0] + self.pads[1] - self.span()
    }

    /// How many windows fit.
    fn count(self) -> Outcome<i64> {
        match self.room() {
            room @ 0.. => Ok(room / self.stride + 1),
            _ => Err(format!("a window of {} does not fit in {} cells", self.span(), self.size)),
        }
    }

    /// The cell under a tap of a window, which may lie in the padding.
    fn cell(self, window: i64, tap: i64) -> i64 {
        window * self.stride + tap * self.dilation - self.pads[0]
    }

    /// The size from which `size` windows come, with nothing to spare.
    fn spread(self) -> i64 {
        (self.size - 1) * self.stride + self.span() - self.pads[0] - self.pads[1]
    }
}

/// An attribute of `length` numbers, which are `least` unless it is given.
fn list(node: &Node, name: &str, length: usize, least: i64) -> Outcome<Vec<i64>> {
    let values = node.ints(name).filter(|it| !it.is_empty()).unwrap_or_else(|| vec![least; length]);
    let fits = values.len() == length && values.iter().all(|value| (least..MOST_CELLS).contains(value));
    if fits { Ok(values) } else { Err(format!("`{name}` cannot be {values:?}")) }
}

fn shared_out(node: &Node, padding: i64) -> [i64; 2] {
    let (less, more) = (padding / 2, padding - padding / 2);
    if node.text("auto_pad", "") == "SAME_UPPER" { [less, more] } else { [more, less] }
}

/// The sizes after the first two.
fn space(x: &Value) -> Outcome<Vec<i64>> {
    (2..x.rank()).map(|axis| x.fixed_size(axis)).collect()
}

fn each(slides: &[Slide], part: impl Fn(&Slide) -> i64) -> Vec<i64> {
    slides.iter().map(part).collect()
}

/// An op whose type has `?` for the number of axes.
fn sliding(kind: &str, slides: &[Slide]) -> Op {
    let pads = match slides.iter().all(|slide| slide.pads[0] == slide.pads[1]) {
        true => each(slides, |slide| slide.pads[0]),
        false => slides.iter().flat_map(|slide| slide.pads).collect(),
    };
    let op = Op::new(kind.replace('?', &slides.len().to_string()));
    op.attr("strides", each(slides, |slide| slide.stride)).attr("paddings", pads)
}

fn as_image(graph: &mut Graph, x: &Value) -> Outcome<Value> {
    if x.rank() == 3 { graph.unsqueeze(x, 2) } else { Ok(x.clone()) }
}

/// An image with the axes of the node's first input.
fn as_input(graph: &mut Graph, node: &Node, image: &Value) -> Outcome<Value> {
    if node.input(0)?.rank() == 3 { graph.cell(image, 2, Size::ZERO) } else { Ok(image.clone()) }
}
