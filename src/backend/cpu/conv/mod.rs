//! Convolution as a matrix product whose left side is never built.
//!
//! A task copies a band of the image once, with its padding, and the microkernel finds each window in that
//! copy through tables of offsets.

mod band;
mod correlation;
mod depthwise;
mod filter_gradient;
#[cfg(test)]
mod tests;

use self::correlation::Correlation;
use self::depthwise::Depthwise;
use self::filter_gradient::FilterGradient;
use super::isa::Isa;
use super::matmul::Matmul;
use super::matmul::engine::Engine;
use super::thread_pool::ThreadPool;
use crate::ir::DType;
use crate::kernel::{self, ConvTarget, View};

/// About the rows of a register tile, to tell how long a task takes.
const TILE_ROWS: usize = 8;

/// A convolution, or one of its gradients, that is ready to run.
pub(crate) struct Conv {
    target: ConvTarget,
    method: Method,
}

enum Method {
    /// Each window is one pixel, so the images are matrices as they stand.
    Pointwise(Matmul),
    Depthwise(Depthwise),
    Correlation(Correlation),
    FilterGradient(FilterGradient),
}

impl Conv {
    /// Plans a convolution for `threads` threads of a CPU that has `isa`.
    pub fn new(kernel: &kernel::Conv, isa: Isa, threads: usize) -> Self {
        let method = match (pointwise(kernel), kernel.target) {
            (Some(matmul), _) => Method::Pointwise(Matmul::new(&matmul, isa, threads)),
            _ if Depthwise::suits(kernel) => Method::Depthwise(Depthwise::new(kernel, isa, threads)),
            (None, ConvTarget::Filter) => Method::FilterGradient(FilterGradient::new(kernel, isa, threads)),
            (None, _) => Method::Correlation(Correlation::new(kernel, isa, threads)),
        };
        Self { target: kernel.target, method }
    }

    pub fn workspace_bytes(&self) -> usize {
        match &self.method {
            Method::Pointwise(matmul) => matmul.workspace_bytes(),
            Method::Depthwise(depthwise) => depthwise.workspace.bytes(),
            Method::Correlation(correlation) => correlation.workspace.bytes(),
            Method::FilterGradient(gradient) => gradient.workspace.bytes(),
        }
    }

    /// Writes the target from the other two operands.
    ///
    /// # Safety
    /// `x`, `filter` and `y` point to the first elements of the kernel's views, and `workspace` to
    /// [`Self::workspace_bytes`] bytes of any content. Nothing else uses the target or the workspace meanwhile.
    /// The CPU has the instruction set that the convolution was planned for.
    pub unsafe fn run(
        &self,
        x: *mut u8,
        filter: *mut u8,
        y: *mut u8,
        workspace: *mut u8,
        threads: &ThreadPool,
    ) {
        let (first, second, out) = match self.target {
            ConvTarget::Output => (x, filter, y),
            ConvTarget::Input => (y, filter, x),
            ConvTarget::Filter => (y, x, filter),
        };
        // SAFETY: each method has this function's contract.
        unsafe {
            match &self.method {
                Method::Pointwise(matmul) => {
                    matmul.run(first, second, out, workspace, threads, &|_, _, _| {})
                }
                Method::Depthwise(depthwise) => depthwise.run([x, filter, y], workspace, threads),
                Method::Correlation(correlation) => correlation.run(first, second, out, workspace, threads),
                Method::FilterGradient(gradient) => gradient.run(first, second, out, workspace, threads),
            }
        }
    }
}

fn pointwise(kernel: &kernel::Conv) -> Option<kernel::Matmul> {
    let kernel::Conv { x, filter, y, .. } = kernel;
    let keeps_pixels = kernel.stride == [1, 1] && kernel.padding == [0, 0] && x.shape[..3] == y.shape[..3];
    if !keeps_pixels || kernel.groups != 1 || filter.shape[2..] != [1, 1] {
        return None;
    }
    let matrix =
        |view: &View, columns| View::dense(view.buffer, view.dtype, &[1, view.len() / columns, columns]);
    let (x, filter, y) = (matrix(x, x.shape[3]), matrix(filter, x.shape[3]), matrix(y, y.shape[3]));
    let (a, b, out) = match kernel.target {
        ConvTarget::Output => (x, filter.permuted(&[0, 2, 1]), y),
        ConvTarget::Input => (y, filter, x),
        ConvTarget::Filter => (y.permuted(&[0, 2, 1]), x, filter),
    };
    Some(kernel::Matmul { a, b, out, epilogue: None })
}

/// How a convolution's channels map onto vectors.
#[derive(Clone, Copy)]
struct Channels {
    engine: &'static Engine,
    dtype: DType,
    groups: usize,
    /// Of one group.
    inputs: usize,
    outputs: usize,
    /// The cells of a window.
    taps: usize,
}

impl Channels {
    fn new(kernel: &kernel::Conv, isa: Isa) -> Self {
        let (shape, dtype) = (&kernel.filter.shape, kernel.filter.dtype);
        let (engine, groups) = (Engine::new(isa, dtype), kernel.groups);
        let (inputs, outputs, taps) = (shape[1], shape[0] / groups, shape[2] * shape[3]);
        Self { engine, dtype, groups, inputs, outputs, taps }
    }

    /// The vector multiplications for `pixels` of `y`.
    fn work(&self, pixels: usize) -> usize {
        let words = self.inputs.div_ceil(self.engine.per_word);
        pixels * self.groups * (self.taps * words + 8) * self.outputs.div_ceil(self.engine.lanes)
    }
}

/// Every point of `shape`, in row-major order.
fn grid<const RANK: usize>(shape: [usize; RANK]) -> impl Iterator<Item = [usize; RANK]> {
    (0..shape.iter().product()).map(move |mut index: usize| {
        let mut point = shape;
        for size in point.iter_mut().rev() {
            (*size, index) = (index % *size, index / *size);
        }
        point
    })
}
