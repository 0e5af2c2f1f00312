//! Kernels that slide a window over images. Images are always dense `[n, height, width, channels]`.

use std::ops::Range;

use super::View;

/// A 2-D cross-correlation, or one of its two gradients. All three views have one dtype.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Conv {
    pub target: ConvTarget,
    /// The input image, or its gradient.
    pub x: View,
    /// Dense `[out channels, in channels / groups, height, width]`, or its gradient.
    pub filter: View,
    /// The output image, or its gradient.
    pub y: View,
    pub stride: [usize; 2],
    /// Zeros above and to the left; those on the other sides follow from `y`'s size.
    pub padding: [usize; 2],
    pub dilation: [usize; 2],
    pub groups: usize,
}

/// Which view a convolution writes, from the other two.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum ConvTarget {
    Output,
    Input,
    Filter,
}

/// Pooling, or its gradient. All views have one floating dtype.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Pool {
    pub kind: PoolKind,
    /// Height, then width.
    pub axes: [PoolAxis; 2],
    pub x: View,
    /// The result; or, when `x_grad` is there to be written, the result's gradient.
    pub y: View,
    pub x_grad: Option<View>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum PoolKind {
    /// Ignores padding. The first largest cell in row-major order, or the first NaN, wins and gets the gradient.
    /// A window with no cell gives the lowest finite fp32.
    Max,
    /// With `exclusive`, padding is left out of the divisor. A window with no cell gives 0.
    Average { exclusive: bool },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum PoolAxis {
    Sliding {
        size: usize,
        stride: usize,
        pad_before: usize,
        pad_after: usize,
    },
    /// The windows share out the input evenly.
    Adaptive,
}

impl PoolAxis {
    /// The input cells of window `index` out of `outputs`, and the window's size with its padding.
    pub fn window(self, index: usize, inputs: usize, outputs: usize) -> (Range<usize>, usize) {
        match self {
            Self::Sliding { size, stride, pad_before, pad_after } => {
                let start = index * stride;
                let end = (start + size).min(pad_before + inputs + pad_after);
                let cell = |padded: usize| padded.saturating_sub(pad_before).min(inputs);
                (cell(start)..cell(end), end.saturating_sub(start))
            }
            Self::Adaptive => {
                let cells = index * inputs / outputs..((index + 1) * inputs).div_ceil(outputs);
                (cells.clone(), cells.len())
            }
        }
    }
}
