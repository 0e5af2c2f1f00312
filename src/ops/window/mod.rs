//! What ops on images share: layouts, padding, and how many windows fit.

mod taps;

pub(super) use taps::{Taps, resample};

use super::rules::{product, signed};
use super::{Call, Infer, Lower, OpDef, OpResult};
use crate::ir::{DType, TensorType};
use crate::kernel::{Emitter, View};

impl OpDef {
    /// For a window that slides along this many axes.
    pub(super) fn window_attrs(self, axes: usize, data_format: &str) -> Self {
        self.attr("strides", vec![1; axes])
            .attr("paddings", vec![0; axes])
            .attr("padding_algorithm", "EXPLICIT")
            .attr("data_format", data_format)
    }
}

/// The sizes of a batch of images or volumes.
pub(super) struct Sizes {
    pub batch: i64,
    pub channels: i64,
    pub space: Vec<i64>,
}

/// Whether the channels come before or after the axes of space.
#[derive(Clone, Copy)]
pub(super) struct Layout {
    channels_last: bool,
}

impl Layout {
    pub const CHANNELS_FIRST: Self = Self { channels_last: false };

    /// Paddle also gives volumes the names of images.
    pub fn of(cx: &Call) -> OpResult<Self> {
        let attr = if cx.def.default_attr("data_layout").is_some() { "data_layout" } else { "data_format" };
        let name = cx.choice(attr, &["NCHW", "NHWC", "NCDHW", "NDHWC", "AnyLayout"])?;
        Ok(Self { channels_last: name.ends_with('C') })
    }

    /// For a rank of at least 2.
    pub fn channel_axis(self, rank: usize) -> usize {
        if self.channels_last { rank - 1 } else { 1 }
    }

    pub fn first_space_axis(self) -> usize {
        if self.channels_last { 1 } else { 2 }
    }

    /// The sizes of a floating input that must have this many axes of space.
    pub fn sizes(self, cx: &Infer, slot: &str, axes: usize) -> OpResult<Sizes> {
        cx.floating(slot).and_then(|_| self.sizes_of_any_dtype(cx, slot, axes))
    }

    pub fn sizes_of_any_dtype(self, cx: &Infer, slot: &str, axes: usize) -> OpResult<Sizes> {
        let (shape, rank) = (&cx.input(slot)?.shape, axes + 2);
        if shape.len() != rank {
            return Err(format!(
                "{} must be a batch of images, with {rank} axes; reshape it",
                cx.describe(slot)
            ));
        }
        let space = shape[self.first_space_axis()..][..axes].to_vec();
        Ok(Sizes { batch: shape[0], channels: shape[self.channel_axis(rank)], space })
    }

    pub fn image(self, dtype: DType, Sizes { batch, channels, space }: Sizes) -> TensorType {
        let mut shape = [&[batch], &space[..]].concat();
        shape.insert(self.channel_axis(space.len() + 2), channels);
        TensorType::new(dtype, shape)
    }

    /// An image as `[n, space.., channels]`.
    pub fn nhwc(self, image: &View) -> View {
        let mut order = Vec::from_iter(0..image.rank());
        order[self.channel_axis(image.rank())..].rotate_left(1);
        image.permuted(&order)
    }

    /// The inverse of [`Self::nhwc`].
    pub fn declared(self, image: &View) -> View {
        let mut order = Vec::from_iter(0..image.rank());
        order[self.channel_axis(image.rank())..].rotate_right(1);
        image.permuted(&order)
    }

    /// Makes an output image that is channels-last in memory, and returns it as `[n, space.., channels]`.
    pub fn output(self, cx: &mut Lower, slot: &str) -> OpResult<View> {
        let (dtype, mut shape) = cx.output_type(slot)?;
        let channel = self.channel_axis(shape.len());
        shape[channel..].rotate_left(1);
        let image = cx.emit.alloc(dtype, &shape);
        cx.set(slot, self.declared(&image));
        Ok(image)
    }
}

/// The sizes between the first axis and the last.
pub(super) fn space(image: &View) -> Vec<i64> {
    signed(&image.shape[1..image.rank() - 1])
}

/// `view` with an axis of size 1 at `axis`.
pub(super) fn unsqueezed(view: &View, axis: usize) -> View {
    let mut view = view.clone();
    view.shape.insert(axis, 1);
    view.strides.insert(axis, 0);
    view
}

/// A temporary that may be larger than every input and output, and so needs a check of its own.
pub(super) fn scratch(emit: &mut Emitter, dtype: DType, shape: &[usize]) -> OpResult<View> {
    product(&[&signed(shape)[..], &[1 << 7]].concat())
        .map_err(|_| format!("it needs a tensor of the shape {shape:?}, which no machine can hold"))?;
    Ok(emit.alloc(dtype, shape))
}

/// An attribute that gives a positive number for each of `axes`.
pub(super) fn positive(cx: &Call, attr: &str, axes: usize) -> OpResult<Vec<i64>> {
    let list = cx.ints(attr);
    if list.len() != axes || list.iter().any(|&number| number < 1) {
        return Err(format!("`{attr}` cannot be {list:?}; give {axes} positive numbers"));
    }
    Ok(list)
}

/// How a window moves along one axis.
#[derive(Clone, Copy)]
pub(super) struct Slide {
    /// The cells of the axis and of the window; -1 if that is unknown.
    pub size: i64,
    pub cells: i64,
    pub stride: i64,
    pub dilation: i64,
    pub pads: [i64; 2],
}

impl Slide {
    /// For each axis of space, from the op's attributes.
    pub fn all(cx: &Call, space: &[i64], window: &[i64]) -> OpResult<Vec<Self>> {
        let (axes, has) = (space.len(), |attr| cx.def.default_attr(attr).is_some());
        let strides = positive(cx, "strides", axes)?;
        let dilations = if has("dilations") { positive(cx, "dilations", axes)? } else { vec![1; axes] };
        let algorithm = match has("padding_algorithm") {
            true => cx.choice("padding_algorithm", &["EXPLICIT", "SAME", "VALID"])?,
            false => "EXPLICIT",
        };
        let paddings = if algorithm == "EXPLICIT" { cx.ints("paddings") } else { vec![0; axes] };
        if ![axes, 2 * axes].contains(&paddings.len()) || paddings.iter().any(|&cells| cells < 0) {
            let both = 2 * axes;
            return Err(format!(
                "`paddings` cannot be {paddings:?}; give {axes} or {both} numbers of 0 or more"
            ));
        }
        let along = |(axis, pads): (usize, &[i64])| {
            let (size, cells, stride) = (space[axis], window[axis], strides[axis]);
            let mut slide = Self {
                size,
                cells,
                stride,
                dilation: dilations[axis],
                pads: [pads[0], pads[pads.len() - 1]],
            };
            slide.check_size()?;
            if algorithm == "SAME" {
                let total = (((size + stride - 1) / stride - 1) * stride + cells - size).max(0);
                (slide.dilation, slide.pads) = (1, [total / 2, total - total / 2]);
            }
            Ok(slide)
        };
        paddings.chunks(paddings.len() / axes).enumerate().map(along).collect()
    }

    /// With this much room to spare, no sum of its sizes overflows.
    pub fn check_size(self) -> OpResult {
        product(&[self.size, 4]).and(product(&[self.cells, self.dilation, 4])).map(drop)
    }

    pub fn is_known(self) -> bool {
        self.size >= 0 && self.cells >= 0
    }

    pub fn span(self) -> i64 {
        (self.cells - 1) * self.dilation + 1
    }

    /// How many windows fit, or -1. `partial` keeps a last one that overhangs the padding.
    pub fn windows(self, partial: bool) -> OpResult<i64> {
        if !self.is_known() {
            return Ok(-1);
        }
        let (padded, span) = (self.size + self.pads[0] + self.pads[1], self.span());
        let room = padded - span + if partial { self.stride - 1 } else { 0 };
        if room < 0 || self.cells == 0 {
            return Err(format!("a window of {span} does not fit in {padded} cells; pad more, or shrink it"));
        }
        Ok(room / self.stride + 1)
    }
}
