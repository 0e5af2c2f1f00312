//! Turns a convolution into kernels.
//!
//! A volume is a batch of images whose channels also hold the filter's depth. That costs a copy for each plane of
//! the filter, and leaves one sum and so one rounding.

use crate::kernel::{Conv, ConvTarget, Emitter, Expr, Kernel, View};
use crate::ops::OpResult;
use crate::ops::window::{Slide, scratch, unsqueezed};

#[derive(Clone, Copy)]
pub(super) struct Convolution<'a> {
    pub target: ConvTarget,
    pub slides: &'a [Slide],
    pub groups: usize,
}

impl Convolution<'_> {
    /// The images are `[n, space.., channels]`, and the target is already dense.
    pub fn emit(self, emit: &mut Emitter, x: &View, filter: &View, y: &View) -> OpResult {
        if [x, filter, y].iter().any(|view| view.len() == 0) {
            let written = match self.target {
                ConvTarget::Output => y,
                ConvTarget::Input => x,
                ConvTarget::Filter => filter,
            };
            emit.map(written, 0.0);
            return Ok(());
        }
        let [rows, columns] = *self.slides else { return self.emit_volumes(emit, x, filter, y) };
        let conv = Conv {
            target: self.target,
            x: emit.dense(x),
            filter: emit.dense(filter),
            y: emit.dense(y),
            stride: [rows, columns].map(|slide| slide.stride as usize),
            padding: [rows, columns].map(|slide| slide.pads[0] as usize),
            dilation: [rows, columns].map(|slide| slide.dilation as usize),
            groups: self.groups,
        };
        emit.kernels.push(Kernel::Conv(conv));
        Ok(())
    }

    fn emit_volumes(self, emit: &mut Emitter, x: &View, filter: &View, y: &View) -> OpResult {
        let (Slide { stride, dilation, pads, .. }, flat) =
            (self.slides[0], Self { slides: &self.slides[1..], ..self });
        let ([outputs, inputs, taps], window) =
            ([0, 1, 2].map(|axis| filter.shape[axis]), &filter.shape[3..]);
        let (plane, reach) = (Expr::coordinate(1, 6), Expr::coordinate(5, 6) * dilation - pads[0]);
        if self.target != ConvTarget::Input {
            let x = stacked(emit, x, y.shape[1], taps, &(plane * stride + reach))?;
            let filter = emit.reshape(filter, &[&[outputs, inputs * taps], window].concat());
            let y = planes(emit, y);
            return flat.emit(emit, &x, &filter, &y);
        }
        let distance = plane - reach;
        let source = &distance / stride;
        let source = (&source * stride).equals(&distance).select(&source, -1);
        let y = stacked(emit, y, x.shape[1], taps, &source)?;
        let filter =
            emit.reshape(&filter.permuted(&[0, 2, 1, 3, 4]), &[&[outputs * taps, inputs], window].concat());
        let x = planes(emit, x);
        flat.emit(emit, &x, &filter, &y)
    }
}

/// Volumes as a batch of images.
fn planes(emit: &mut Emitter, volumes: &View) -> View {
    emit.reshape(volumes, &[&[volumes.shape[0] * volumes.shape[1]], &volumes.shape[2..]].concat())
}

/// `depth` images for each volume, with `taps` channels for each of its own: the planes that `source` names, or zeros.
fn stacked(emit: &mut Emitter, volumes: &View, depth: usize, taps: usize, source: &Expr) -> OpResult<View> {
    let [n, given, height, width, channels] = [0, 1, 2, 3, 4].map(|axis| volumes.shape[axis]);
    let stack = scratch(emit, volumes.dtype, &[n, depth, height, width, channels, taps])?;
    let is_inside = source.ge(0).and(source.lt(given as i64));
    emit.map(&stack, is_inside.select(Expr::lookup(&unsqueezed(volumes, 5), 1, source), 0.0));
    Ok(emit.reshape(&stack, &[n * depth, height, width, channels * taps]))
}
