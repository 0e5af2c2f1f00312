//! The convolutions that go to cuDNN, without their addresses.

use std::fmt;

use super::super::trial::{Element, Trial};
use crate::ir::DType;
use crate::kernel::{Conv, ConvTarget};

/// All three tensors are dense, with the channels last, and aligned to [`Self::ALIGNMENT`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(in super::super) struct Convolution {
    pub target: ConvTarget,
    pub dtype: DType,
    pub images: usize,
    pub groups: usize,
    /// Those that go into one group, and those that come out.
    pub channels: [usize; 2],
    /// Height, then width.
    pub axes: [Axis; 2],
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(in super::super) struct Axis {
    pub inputs: usize,
    pub outputs: usize,
    pub taps: usize,
    pub stride: usize,
    /// Before and after.
    pub padding: [usize; 2],
    pub dilation: usize,
}

impl Convolution {
    /// What the tensor-core engines need.
    pub const ALIGNMENT: usize = 16;

    /// Nothing if cuDNN cannot express `conv`, or has no advantage on it.
    pub fn of(conv: &Conv, sm: u32) -> Option<Self> {
        let (dtype, groups) = (conv.x.dtype, conv.groups);
        let channels = [conv.x.shape[3] / groups, conv.y.shape[3] / groups];
        let axes = [Axis::of(conv, 0)?, Axis::of(conv, 1)?];
        let is_product = axes.iter().all(|axis| (axis.taps, axis.stride, axis.padding) == (1, 1, [0, 0]));
        let is_depthwise = groups > 1 && channels == [1, 1];
        let has_engines = matches!((dtype, sm), (DType::Fp16 | DType::Fp32, _) | (DType::Bf16, 80..));
        let convolution =
            Self { target: conv.target, dtype, images: conv.x.shape[0], groups, channels, axes };
        // The reference kernel counts along an axis in 32 bits.
        let fits = convolution.shapes().as_flattened().iter().all(|&size| size <= i32::MAX as usize);
        (has_engines && fits && !is_product && !is_depthwise).then_some(convolution)
    }

    /// Those of the input, the filter and the output, as they lie in memory.
    pub fn shapes(&self) -> [[usize; 4]; 3] {
        let Self { images, groups, channels: [ins, outs], axes: [down, across], .. } = *self;
        [
            [images, down.inputs, across.inputs, groups * ins],
            [groups * outs, down.taps, across.taps, ins],
            [images, down.outputs, across.outputs, groups * outs],
        ]
    }

    /// Which of the three is written.
    pub fn written(&self) -> usize {
        match self.target {
            ConvTarget::Input => 0,
            ConvTarget::Filter => 1,
            ConvTarget::Output => 2,
        }
    }

    /// Its numbers are those that `ConvReference` of `conv.cu` reads.
    pub(super) fn trial(&self) -> Trial {
        let axes =
            self.axes.map(|it| [it.inputs, it.outputs, it.taps, it.stride, it.padding[0], it.dilation]);
        let [ins, outs] = self.channels;
        Trial {
            tensors: self.shapes().map(|shape| (Element::Float(self.dtype), shape.to_vec())),
            written: self.written(),
            scalars: Vec::new(),
            file: include_str!("../kernels/conv.cu"),
            reference: "ConvReference",
            numbers: [axes.as_flattened(), &[self.images, self.groups, ins, outs, self.written()]].concat(),
        }
    }
}

impl Axis {
    /// cuDNN works out the number of outputs from the padding after the image. That is the same as the padding
    /// before it wherever it may be, since more engines take it so.
    fn of(conv: &Conv, axis: usize) -> Option<Self> {
        let (inputs, outputs) = (conv.x.shape[axis + 1], conv.y.shape[axis + 1]);
        let (taps, stride) = (conv.filter.shape[axis + 2], conv.stride[axis]);
        let (before, dilation) = (conv.padding[axis], conv.dilation[axis]);
        let reach = (outputs - 1) * stride + (taps - 1) * dilation + 1;
        let suits = |after: &usize| (reach..reach + stride).contains(&(before + inputs + after));
        let after = [before, reach.saturating_sub(before + inputs)].into_iter().find(suits)?;
        let axis = Self { inputs, outputs, taps, stride, padding: [before, after], dilation };
        (reach + stride <= i32::MAX as usize).then_some(axis)
    }
}

impl fmt::Display for Convolution {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ([down, across], [x, _, y]) = (self.axes, self.shapes());
        let part = ["input's gradient", "filter's gradient", "output"][self.written()];
        write!(
            f,
            "the {part} of a {}x{} convolution in {} from {x:?} to {y:?}",
            down.taps, across.taps, self.dtype
        )
    }
}
