//! Pooling and its gradient, a block of channels at a time.

use std::ops::Range;
use std::slice;

use super::memory::{Buffers, Pointer};
use super::rows::{Rows, Wide, add};
use super::simd::dispatch;
use super::{Context, Isa};
use crate::error::Result;
use crate::kernel::{self, PoolKind};

const BLOCK: usize = 64;

pub(super) struct Pool {
    /// [`Self::run_block`], compiled for the processor.
    kernel: unsafe fn(&Self, usize, Range<usize>, Pointer),
    kind: PoolKind,
    x: Rows,
    y: Rows,
    x_grad: Option<Rows>,
    /// Of the input: images, height, width and channels.
    shape: [usize; 4],
    /// For each output row, then column: its input cells, and its size with padding.
    windows: [Vec<(Range<usize>, usize)>; 2],
}

/// One output cell.
struct Window {
    rows: Range<usize>,
    columns: Range<usize>,
    divisor: f32,
}

impl Pool {
    pub fn new(kernel: &kernel::Pool, isa: Isa, buffers: &Buffers) -> Result<Self> {
        let rows = |view: &kernel::View| Rows::new(buffers.dense(view)?, kernel.x.dtype, isa);
        let windows = [1, 2].map(|axis| {
            let (inputs, outputs) = (kernel.x.shape[axis], kernel.y.shape[axis]);
            (0..outputs).map(|index| kernel.axes[axis - 1].window(index, inputs, outputs)).collect()
        });
        Ok(Self {
            kernel: dispatch!(isa, |pool: &Pool, image: usize, block: Range<usize>, scratch: Pointer| {
                pool.run_block(image, block, scratch)
            }),
            kind: kernel.kind,
            x: rows(&kernel.x)?,
            y: rows(&kernel.y)?,
            x_grad: kernel.x_grad.as_ref().map(rows).transpose()?,
            shape: [0, 1, 2, 3].map(|axis| kernel.x.shape[axis]),
            windows,
        })
    }

    /// The gradient of a block of one image is summed there before it is rounded.
    pub fn scratch_bytes(&self) -> usize {
        let [_, height, width, channels] = self.shape;
        let size = if self.x.is_double() { size_of::<f64>() } else { size_of::<f32>() };
        self.x_grad.map_or(0, |_| height * width * channels.min(BLOCK) * size)
    }

    /// The regions must be alive, and the context must have the scratch memory asked for.
    pub unsafe fn run(&self, context: &Context) {
        let [images, .., channels] = self.shape;
        let blocks = channels.div_ceil(BLOCK);
        context.share(images * blocks, 4 * self.shape.iter().product::<usize>(), &|jobs, worker| {
            for job in jobs {
                let (image, first) = (job / blocks, job % blocks * BLOCK);
                let (block, scratch) = (first..channels.min(first + BLOCK), context.scratch(worker));
                // SAFETY: the caller's conditions, and jobs have blocks of their own.
                unsafe { (self.kernel)(self, image, block, scratch) };
            }
        });
    }

    #[inline(always)]
    unsafe fn run_block(&self, image: usize, block: Range<usize>, scratch: Pointer) {
        // SAFETY: the caller vouches for the block, and the types suit the tensors.
        unsafe {
            match (self.x_grad, self.x.is_double()) {
                (None, true) => self.forward::<f64>(image, block),
                (None, false) => self.forward::<f32>(image, block),
                (Some(x_grad), true) => self.backward::<f64>(x_grad, image, block, scratch),
                (Some(x_grad), false) => self.backward::<f32>(x_grad, image, block, scratch),
            }
        }
    }

    /// The windows of an image, each with the index of its first channel in `y`.
    fn windows(&self, image: usize) -> impl Iterator<Item = (Window, usize)> {
        let [down, across] = &self.windows;
        let pairs = down
            .iter()
            .flat_map(move |rows| across.iter().map(move |columns| (rows.clone(), columns.clone())));
        let windows = pairs.map(|((rows, height), (columns, width))| {
            let exclusive = self.kind == PoolKind::Average { exclusive: true };
            let cells = if exclusive { rows.len() * columns.len() } else { height * width };
            Window { rows, columns, divisor: cells.max(1) as f32 }
        });
        windows.zip((image * down.len() * across.len()..).map(|cell| cell * self.shape[3]))
    }

    /// Each cell's row-major position in its image.
    fn cells(&self, window: &Window) -> impl Iterator<Item = usize> {
        window
            .rows
            .clone()
            .flat_map(move |row| window.columns.clone().map(move |column| row * self.shape[2] + column))
    }

    /// The index in `x` of the first channel of a cell.
    fn index(&self, image: usize, cell: usize) -> usize {
        (image * self.shape[1] * self.shape[2] + cell) * self.shape[3]
    }

    /// Each channel's largest value and the cell that has it, unless the window is empty.
    #[inline(always)]
    unsafe fn largest<W: Wide>(
        &self,
        image: usize,
        window: &Window,
        first_channel: usize,
        [best, row]: [&mut [W]; 2],
        winners: &mut [u32],
    ) -> Option<()> {
        let mut cells = self.cells(window);
        let first = cells.next()?;
        winners.fill(first as u32);
        // SAFETY: the caller vouches for the image and the channels, and windows lie in the image.
        unsafe { self.x.read(self.index(image, first) + first_channel, best) };
        for cell in cells {
            // SAFETY: as above.
            unsafe { self.x.read(self.index(image, cell) + first_channel, row) };
            for ((best, winner), &value) in best.iter_mut().zip(&mut *winners).zip(&*row) {
                let beats = !best.is_nan() & ((value > *best) | value.is_nan());
                (*best, *winner) = if beats { (value, cell as u32) } else { (*best, *winner) };
            }
        }
        Some(())
    }

    #[inline(always)]
    unsafe fn forward<W: Wide>(&self, image: usize, block: Range<usize>) {
        let ([mut result, mut row], mut winners) = ([[W::default(); BLOCK]; 2], [0; BLOCK]);
        let (result, row, winners) =
            (&mut result[..block.len()], &mut row[..block.len()], &mut winners[..block.len()]);
        for (window, at) in self.windows(image) {
            // SAFETY: the caller vouches for the image and the channels, and windows lie in the image.
            unsafe {
                if self.kind != PoolKind::Max {
                    result.fill(W::default());
                    for cell in self.cells(&window) {
                        self.x.read(self.index(image, cell) + block.start, row);
                        add(result, row);
                    }
                    result.iter_mut().for_each(|sum| *sum = *sum / window.divisor.into());
                } else if self.largest(image, &window, block.start, [result, row], winners).is_none() {
                    result.fill(f32::MIN.into());
                }
                self.y.write(at + block.start, result);
            }
        }
    }

    #[inline(always)]
    unsafe fn backward<W: Wide>(&self, x_grad: Rows, image: usize, block: Range<usize>, scratch: Pointer) {
        let ([mut grad, mut best, mut row], mut winners, len) =
            ([[W::default(); BLOCK]; 3], [0; BLOCK], block.len());
        let (grad, best, row, winners) =
            (&mut grad[..len], &mut best[..len], &mut row[..len], &mut winners[..len]);
        // SAFETY: as for `forward`; the scratch memory is the worker's own, and holds a block of an image.
        unsafe {
            let sums = slice::from_raw_parts_mut(scratch.at::<W>(0), self.shape[1] * self.shape[2] * len);
            sums.fill(W::default());
            for (window, at) in self.windows(image) {
                self.y.read(at + block.start, grad);
                if self.kind != PoolKind::Max {
                    grad.iter_mut().for_each(|grad| *grad = *grad / window.divisor.into());
                    self.cells(&window).for_each(|cell| add(&mut sums[cell * len..], grad));
                } else if self.largest(image, &window, block.start, [best, row], winners).is_some() {
                    for cell in self.cells(&window) {
                        for ((sum, &winner), &grad) in
                            sums[cell * len..].iter_mut().zip(&*winners).zip(&*grad)
                        {
                            *sum += if winner == cell as u32 { grad } else { W::default() };
                        }
                    }
                }
            }
            for (cell, sums) in sums.chunks(len).enumerate() {
                x_grad.write(self.index(image, cell) + block.start, sums);
            }
        }
    }
}
