//! What convolution and pooling share: image layouts, padding, and how many windows fit.

use super::rules::product;
use super::{Call, Infer, Lower, OpDef, OpResult};
use crate::ir::TensorType;
use crate::kernel::View;

impl OpDef {
    pub(super) fn window_attrs(self) -> Self {
        self.attr("strides", vec![1, 1])
            .attr("paddings", vec![0, 0])
            .attr("padding_algorithm", "EXPLICIT")
            .attr("data_format", "NCHW")
    }
}

/// The order of an image's axes.
#[derive(Clone, Copy)]
pub(super) struct Layout {
    channels_last: bool,
}

impl Layout {
    pub fn of(cx: &Call) -> OpResult<Self> {
        Ok(Self { channels_last: cx.choice("data_format", &["NCHW", "NHWC", "AnyLayout"])? == "NHWC" })
    }

    /// An input's sizes as `[n, height, width, channels]`.
    pub fn sizes(self, cx: &Infer, slot: &str) -> OpResult<[i64; 4]> {
        match cx.floating(slot)?.shape[..] {
            [n, height, width, channels] if self.channels_last => Ok([n, height, width, channels]),
            [n, channels, height, width] => Ok([n, height, width, channels]),
            _ => Err(format!("{} must be a batch of images, with 4 axes; reshape it", cx.describe(slot))),
        }
    }

    /// An image like `model` whose sizes are `[n, height, width, channels]`.
    pub fn image(self, model: &TensorType, sizes: [i64; 4]) -> TensorType {
        TensorType::new(model.dtype, self.order_from_nhwc().map(|axis| sizes[axis]))
    }

    fn order_from_nhwc(self) -> [usize; 4] {
        if self.channels_last { [0, 1, 2, 3] } else { [0, 3, 1, 2] }
    }

    pub fn nhwc(self, image: &View) -> View {
        if self.channels_last { image.clone() } else { image.permuted(&[0, 2, 3, 1]) }
    }

    /// The inverse of [`Self::nhwc`].
    pub fn declared(self, image: &View) -> View {
        image.permuted(&self.order_from_nhwc())
    }

    /// Makes an output image that is channels-last in memory, and returns it as `[n, height, width, channels]`.
    pub fn output(self, cx: &mut Lower, slot: &str) -> OpResult<View> {
        let (dtype, shape) = cx.output_type(slot)?;
        let shape = if self.channels_last { shape } else { vec![shape[0], shape[2], shape[3], shape[1]] };
        let image = cx.emit.alloc(dtype, &shape);
        cx.set(slot, self.declared(&image));
        Ok(image)
    }
}

/// An attribute that gives a positive number for the height and one for the width.
pub(super) fn positive_pair(cx: &Call, attr: &str) -> OpResult<[i64; 2]> {
    match cx.ints(attr)[..] {
        [height @ (1..), width @ (1..)] => Ok([height, width]),
        ref other => Err(format!("`{attr}` cannot be {other:?}; give two positive numbers")),
    }
}

/// How a window moves along one axis.
#[derive(Clone, Copy)]
pub(super) struct Slide {
    pub stride: i64,
    pub dilation: i64,
    pub pad_before: i64,
    /// How many windows fit; -1 if that is unknown.
    pub outputs: i64,
}

impl Slide {
    /// For the height and the width. `partial` keeps a last window that overhangs the padding.
    pub fn both(
        cx: &Call,
        image: [i64; 2],
        window: [i64; 2],
        dilations: [i64; 2],
        partial: bool,
    ) -> OpResult<[Self; 2]> {
        let strides = positive_pair(cx, "strides")?;
        let algorithm = cx.choice("padding_algorithm", &["EXPLICIT", "SAME", "VALID"])?;
        let paddings = match cx.ints("paddings")[..] {
            _ if algorithm != "EXPLICIT" => [[0; 2]; 2],
            [height @ (0..), width @ (0..)] => [[height; 2], [width; 2]],
            [top @ (0..), bottom @ (0..), left @ (0..), right @ (0..)] => [[top, bottom], [left, right]],
            ref other => {
                return Err(format!("`paddings` cannot be {other:?}; give 2 or 4 numbers of 0 or more"));
            }
        };
        let along = |axis: usize| {
            let (size, cells, stride) = (image[axis], window[axis], strides[axis]);
            let dilation = if algorithm == "SAME" { 1 } else { dilations[axis] };
            let [mut pad_before, mut pad_after] = paddings[axis];
            if size < 0 || cells < 0 {
                return Ok(Self { stride, dilation, pad_before, outputs: -1 });
            }
            // With this much room to spare, nothing below overflows.
            product(&[size, 4]).and(product(&[cells, dilation, 4]))?;
            if algorithm == "SAME" {
                let total = (((size + stride - 1) / stride - 1) * stride + cells - size).max(0);
                (pad_before, pad_after) = (total / 2, total - total / 2);
            }
            let (padded, span) = (size + pad_before + pad_after, (cells - 1) * dilation + 1);
            let room = padded - span + if partial { stride - 1 } else { 0 };
            if room < 0 || cells == 0 {
                return Err(format!(
                    "a window of {span} does not fit in {padded} cells; pad more, or shrink it"
                ));
            }
            Ok(Self { stride, dilation, pad_before, outputs: room / stride + 1 })
        };
        Ok([along(0)?, along(1)?])
    }
}
