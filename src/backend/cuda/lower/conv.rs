//! Convolutions: by cuDNN, as matrix products over unfolded patches, or by direct kernels for depthwise ones.

use super::super::cudnn::Convolution;
use super::{Argument, Call, Launch, Lowering, int};
use crate::error::Result;
use crate::ir::DType;
use crate::kernel::{Conv, ConvTarget, Expr, View};

const FILE: &str = include_str!("../kernels/conv.cu");

/// Windows over `image`, one for each pixel of `result`.
struct Windows<'a> {
    image: &'a View,
    result: &'a View,
    taps: [usize; 2],
    stride: [usize; 2],
    /// Both are negative when the windows run backwards, for the input's gradient.
    padding: [i64; 2],
    dilation: [i64; 2],
    groups: usize,
}

impl<'a> Windows<'a> {
    fn forward(conv: &'a Conv) -> Self {
        Self {
            image: &conv.x,
            result: &conv.y,
            taps: [conv.filter.shape[2], conv.filter.shape[3]],
            stride: conv.stride,
            padding: conv.padding.map(|cells| cells as i64),
            dilation: conv.dilation.map(|cells| cells as i64),
            groups: conv.groups,
        }
    }

    /// With a stride of 1, the input's gradient is itself a convolution of the output's.
    fn backward(conv: &'a Conv) -> Self {
        let forward = Self::forward(conv);
        let (padding, dilation) = (forward.padding.map(|cells| -cells), forward.dilation.map(|cells| -cells));
        Self { image: &conv.y, result: &conv.x, padding, dilation, ..forward }
    }

    /// Those of one group of the image.
    fn channels(&self) -> usize {
        self.image.shape[3] / self.groups
    }

    /// The elements of one group's patch.
    fn patch_len(&self) -> usize {
        self.taps[0] * self.taps[1] * self.channels()
    }

    /// Whether each pixel is its own patch, so that nothing has to be copied.
    fn are_pixels(&self) -> bool {
        let same_size = self.image.shape[..3] == self.result.shape[..3];
        same_size && self.taps == [1, 1] && self.stride == [1, 1] && self.padding == [0, 0]
    }

    /// A `ConvShape` of `conv.cu`.
    fn shape(&self) -> Result<String> {
        let axis = |axis: usize| -> Result<String> {
            let (inputs, outputs) = (self.image.shape[axis + 1], self.result.shape[axis + 1]);
            let (taps, stride) = (self.taps[axis], self.stride[axis]);
            let (padding, dilation) = (self.padding[axis], self.dilation[axis]);
            let margin = padding.unsigned_abs() + taps as u64 * dilation.unsigned_abs();
            int(inputs.max(outputs * stride) + margin as usize, "the padded side of an image")?;
            Ok(format!("{{{inputs}, {outputs}, {taps}, {stride}, {padding}, {dilation}}}"))
        };
        int(self.image.shape[3], "the number of channels")?;
        Ok(format!("{{{}, {}, {}, {}}}", axis(0)?, axis(1)?, self.groups, self.channels()))
    }
}

impl Lowering {
    pub(super) fn conv(&mut self, conv: &Conv) -> Result<()> {
        let planned = Convolution::of(conv, self.target.sm)
            .and_then(|it| self.by_libraries.convolutions.get_key_value(&it));
        if let Some((&convolution, &workspace_bytes)) = planned {
            return self.conv_by_cudnn(conv, convolution, workspace_bytes);
        }
        let depthwise = conv.groups > 1 && conv.groups == conv.x.shape[3] && conv.groups == conv.y.shape[3];
        match conv.target {
            ConvTarget::Filter if depthwise => self.depthwise_filter_gradient(conv),
            _ if depthwise => self.depthwise(conv),
            ConvTarget::Filter => self.filter_gradient(conv),
            ConvTarget::Output => {
                let weights = self.filter_matrices(conv, [0, 1, 3, 4, 2], 2)?;
                self.convolve(&Windows::forward(conv), &weights.permuted(&[0, 2, 1]))
            }
            ConvTarget::Input if conv.stride == [1, 1] => {
                let weights = self.filter_matrices(conv, [0, 3, 4, 1, 2], 4)?;
                self.convolve(&Windows::backward(conv), &weights)
            }
            ConvTarget::Input => self.strided_input_gradient(conv),
        }
    }

    /// A tensor that does not lie as cuDNN wants it, as most filters do not, goes by way of a copy.
    fn conv_by_cudnn(&mut self, conv: &Conv, convolution: Convolution, workspace_bytes: usize) -> Result<()> {
        let given = [conv.x.clone(), conv.filter.permuted(&[0, 2, 3, 1]), conv.y.clone()];
        let [x, filter, y] = given.each_ref().map(|view| {
            let suits = view.is_dense() && self.start(view).offset.is_multiple_of(Convolution::ALIGNMENT);
            if suits { view.clone() } else { self.scratch(view.dtype, &view.shape) }
        });
        let (used, written) =
            ([x, filter, y, self.scratch(DType::Uint8, &[workspace_bytes])], convolution.written());
        for read in (0..3).filter(|&index| index != written && used[index] != given[index]) {
            self.map(&used[read], &given[read])?;
        }
        let pointers = used.each_ref().map(|view| Argument::Pointer(self.start(view)));
        self.launches.push(Launch::Convolution(convolution, pointers));
        if used[written] == given[written] { Ok(()) } else { self.map(&given[written], &used[written]) }
    }

    /// The filter's axes in `order`, as a dense matrix for each group whose columns begin at axis `columns`.
    fn filter_matrices(&mut self, conv: &Conv, order: [usize; 5], columns: usize) -> Result<View> {
        let mut filter = grouped_filter(conv).permuted(&order);
        if !filter.is_dense() {
            let copy = self.scratch(filter.dtype, &filter.shape);
            self.map(&copy, &filter)?;
            filter = copy;
        }
        let (rows, columns) = filter.shape[1..].split_at(columns - 1);
        Ok(dense_as(&filter, &[conv.groups, rows.iter().product(), columns.iter().product()]))
    }

    fn convolve(&mut self, windows: &Windows, weights: &View) -> Result<()> {
        let result = by_group(windows.result, windows.groups);
        self.for_patches(windows, |lowering, first, patches| {
            lowering.multiply(patches, weights, &result.sliced(1, first, patches.shape[1], 1), false)
        })
    }

    fn filter_gradient(&mut self, conv: &Conv) -> Result<()> {
        let (windows, y_grad) = (Windows::forward(conv), by_group(&conv.y, conv.groups));
        let filter = grouped_filter(conv).permuted(&[0, 1, 3, 4, 2]);
        let direct = filter.is_dense() && self.pixels_at_once(&windows) == y_grad.shape[1];
        let sums = if direct { filter.clone() } else { self.scratch(filter.dtype.widened(), &filter.shape) };
        let matrices = dense_as(&sums, &[conv.groups, y_grad.shape[2], windows.patch_len()]);
        self.for_patches(&windows, |lowering, first, patches| {
            let y_grad = y_grad.sliced(1, first, patches.shape[1], 1).permuted(&[0, 2, 1]);
            lowering.multiply(&y_grad, patches, &matrices, first > 0)
        })?;
        if direct { Ok(()) } else { self.map(&filter, &sums) }
    }

    /// Computes the gradient of the patches unrounded, a few images at a time, and folds it onto the images.
    fn strided_input_gradient(&mut self, conv: &Conv) -> Result<()> {
        let (windows, weights) = (Windows::forward(conv), self.filter_matrices(conv, [0, 1, 3, 4, 2], 2)?);
        let (wide, images) = (conv.x.dtype.widened(), conv.x.shape[0]);
        let shape = [conv.y.shape[1], conv.y.shape[2], conv.groups * windows.patch_len()];
        let image_bytes = shape.iter().product::<usize>() * wide.size();
        let at_once = (self.target.patch_bytes / image_bytes).clamp(1, images);
        let patches = self.scratch(wide, &[at_once, shape[0], shape[1], shape[2]]);
        for first in (0..images).step_by(at_once) {
            let count = at_once.min(images - first);
            let (x_grad, y_grad) = (conv.x.sliced(0, first, count, 1), conv.y.sliced(0, first, count, 1));
            let patches = patches.sliced(0, 0, count, 1);
            self.multiply(
                &by_group(&y_grad, conv.groups),
                &weights,
                &by_group(&patches, conv.groups),
                false,
            )?;
            let width = self.vector_width(windows.channels(), &[&x_grad]);
            self.call(Call {
                file: FILE,
                function: "fold",
                options: &[&width],
                shape: &windows.shape()?,
                threads: x_grad.len() / width,
                views: &[&x_grad, &patches],
                numbers: &[],
            })?;
        }
        Ok(())
    }

    fn pixels_at_once(&self, windows: &Windows) -> usize {
        let pixel_bytes = windows.groups * windows.patch_len() * windows.image.dtype.size();
        let limit = if windows.are_pixels() { 1 << 30 } else { self.target.patch_bytes / pixel_bytes };
        // A multiple of 8 keeps every batch of rows aligned for the tensor cores.
        limit.max(1).next_multiple_of(8).min(windows.result.shape[..3].iter().product())
    }

    /// Hands `consume` each batch of `[group, pixel, patch]`, with the number of its first pixel.
    fn for_patches(
        &mut self,
        windows: &Windows,
        mut consume: impl FnMut(&mut Self, usize, &View) -> Result<()>,
    ) -> Result<()> {
        let (pixels, at_once) = (windows.result.shape[..3].iter().product(), self.pixels_at_once(windows));
        let mut batches = (0..pixels).step_by(at_once).map(|first| (first, at_once.min(pixels - first)));
        if windows.are_pixels() {
            let image = by_group(windows.image, windows.groups);
            return batches
                .try_for_each(|(first, count)| consume(self, first, &image.sliced(1, first, count, 1)));
        }
        let room = self.scratch(windows.image.dtype, &[at_once, windows.groups * windows.patch_len()]);
        let width = self.vector_width(windows.channels(), &[windows.image]);
        for (first, count) in batches {
            let patches = room.sliced(0, 0, count, 1);
            self.call(Call {
                file: FILE,
                function: "unfold",
                options: &[&width],
                shape: &windows.shape()?,
                threads: patches.len() / width,
                views: &[&patches, windows.image],
                numbers: &[first],
            })?;
            consume(self, first, &by_group(&patches, windows.groups))?;
        }
        Ok(())
    }

    fn depthwise(&mut self, conv: &Conv) -> Result<()> {
        let by_tap = conv.filter.permuted(&[1, 2, 3, 0]);
        let filter = self.scratch(by_tap.dtype, &by_tap.shape);
        self.map(&filter, &by_tap)?;
        let backward = conv.target == ConvTarget::Input;
        let (to, from) = if backward { (&conv.x, &conv.y) } else { (&conv.y, &conv.x) };
        let width = self.vector_width(conv.groups, &[to, from]);
        self.call(Call {
            file: FILE,
            function: "depthwise",
            options: &[&width, &backward],
            shape: &Windows::forward(conv).shape()?,
            threads: to.len() / width,
            views: &[to, from, &filter],
            numbers: &[],
        })
    }

    /// A column reduction over `[tap row, tap column, image, row, column, channel]`.
    fn depthwise_filter_gradient(&mut self, conv: &Conv) -> Result<()> {
        let (x, y, filter) = (&conv.x, &conv.y, &conv.filter);
        let shape = [&filter.shape[2..], &y.shape[..]].concat();
        let [row, column] = [0, 1].map(|axis| {
            let along = |axis, step: usize| Expr::coordinate(axis, shape.len()) * step as i64;
            along(axis + 3, conv.stride[axis]) + along(axis, conv.dilation[axis]) - conv.padding[axis] as i64
        });
        let within = |cell: &Expr, size: usize| cell.ge(0).and(cell.lt(size as i64));
        let inside = within(&row, x.shape[1]).and(within(&column, x.shape[2]));
        let pixels = dense_as(x, &[x.shape[0], x.shape[1] * x.shape[2], 1, x.shape[3]]);
        let cell = Expr::lookup(&pixels, 1, row * x.shape[2] as i64 + column);
        let out = dense_as(filter, &[conv.groups, shape[0], shape[1], 1, 1, 1]).permuted(&[1, 2, 3, 4, 5, 0]);
        self.run(&shape, &[2, 3, 4], &out, inside.select(cell * y, 0.0).sum())
    }
}

/// The elements of a dense view under another shape.
fn dense_as(view: &View, shape: &[usize]) -> View {
    View { offset: view.offset, ..View::dense(view.buffer, view.dtype, shape) }
}

/// `[group, output channel, input channel, tap row, tap column]`.
fn grouped_filter(conv: &Conv) -> View {
    let shape = &conv.filter.shape;
    dense_as(&conv.filter, &[conv.groups, shape[0] / conv.groups, shape[1], shape[2], shape[3]])
}

/// A dense view whose last axis holds every group's channels, as `[group, pixel, channel]`.
fn by_group(view: &View, groups: usize) -> View {
    let channels = view.shape[view.rank() - 1];
    dense_as(view, &[view.len() / channels, groups, channels / groups]).permuted(&[1, 0, 2])
}
