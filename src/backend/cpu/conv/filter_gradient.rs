//! The filter gradient: a matmul with a row for each tap and input channel, and a step for each pixel of `y`.
//!
//! Where a word holds two inputs, they are the same cell of two images, which works at any stride.

use std::ops::Range;

use super::band::{Axis, Bands};
use super::{Channels, TILE_ROWS, grid};
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::matmul::ahead::{Ahead, Lookahead};
use crate::backend::cpu::matmul::engine::even_share;
use crate::backend::cpu::matmul::pack::{Pairing, Panels, Rounding, Source};
use crate::backend::cpu::matmul::panel::{Adjacent, Gemm, Row};
use crate::backend::cpu::matmul::workspace::{Workspace, piece, pieces};
use crate::backend::cpu::thread_pool::ThreadPool;
use crate::kernel;

/// The most pixels of `y` in a band.
const BAND_WINDOWS: usize = 512;
/// About the most rows in a block of the filter, whose sums stay in the second-level cache.
const BLOCK_ROWS: usize = 1152;

pub(super) struct FilterGradient {
    channels: Channels,
    batch: usize,
    /// Over words of images.
    bands: Bands,
    /// The input and output channels of a block.
    inputs: usize,
    width: usize,
    /// The rows of a full block, and of one with the last input channels. Their sums are in the filter's order.
    rows: [Vec<Row>; 2],
    steps: Vec<usize>,
    /// The bands of a task. Where blocks are few, several tasks take one, and their sums are added in order.
    task_bands: usize,
    pub workspace: Workspace,
    /// Offsets in a worker's part of the workspace.
    band: usize,
    panel: usize,
    sums: usize,
    transposed: usize,
}

/// A part of the filter. Its channels count from the first of the group.
struct Block {
    group: usize,
    inputs: Range<usize>,
    outputs: Range<usize>,
}

impl FilterGradient {
    pub fn new(kernel: &kernel::Conv, isa: Isa, threads: usize) -> Self {
        let channels = Channels::new(kernel, isa);
        let (engine, batch, pixels) =
            (channels.engine, kernel.y.shape[0], kernel.y.len() / kernel.y.shape[3]);
        let mut workspace = Workspace::new(threads, channels.work(pixels));
        let inputs = even_share(channels.inputs, (BLOCK_ROWS / channels.taps).clamp(16, 256));
        let width = engine.panel_width(channels.outputs);
        let axes = Axis::forward(kernel);
        let bands = Bands::new(
            channels,
            axes,
            batch.div_ceil(engine.per_word),
            kernel.x.shape[3],
            inputs,
            BAND_WINDOWS,
        );

        let step_bytes = width * engine.word;
        let rows = [inputs, (channels.inputs - 1) % inputs + 1].map(|inputs| {
            let row = |[row, column, input]: [usize; 3]| Row {
                a: bands.cell_offset(row * kernel.dilation[0], column * kernel.dilation[1])
                    + input * engine.word,
                sums: (input * channels.taps + row * kernel.filter.shape[3] + column) * step_bytes,
                out: 0,
            };
            grid([kernel.filter.shape[2], kernel.filter.shape[3], inputs]).map(row).collect::<Vec<Row>>()
        });
        let windows = grid([bands.images, bands.rows, axes[1].windows]);
        let steps: Vec<usize> =
            windows.map(|[image, row, column]| bands.window_offset(image, row, column)).collect();

        let (blocks, workers) = (Self::blocks(&channels, inputs, width), workspace.workers);
        let shares_evenly =
            |splits: &usize| (blocks * splits).is_multiple_of(workers) || blocks >= 4 * workers;
        let task_bands = bands.count().div_ceil((1..workers).find(shares_evenly).unwrap_or(workers));
        let (splits, sums_bytes) = (bands.count().div_ceil(task_bands), rows[0].len() * step_bytes);
        workspace.reserve_shared(if splits > 1 { blocks * splits * sums_bytes } else { 0 });
        Self {
            band: workspace.reserve(bands.bytes()),
            panel: workspace.reserve(steps.len() * step_bytes),
            sums: workspace.reserve(if splits > 1 { 0 } else { sums_bytes }),
            transposed: workspace
                .reserve(rows[0].len().next_multiple_of(engine.lanes) * engine.vector_bytes()),
            channels,
            batch,
            bands,
            inputs,
            width,
            rows,
            steps,
            task_bands,
            workspace,
        }
    }

    fn blocks(channels: &Channels, inputs: usize, width: usize) -> usize {
        channels.groups * channels.inputs.div_ceil(inputs) * channels.outputs.div_ceil(width)
    }

    fn block(&self, index: usize) -> Block {
        let Channels { inputs, outputs, .. } = self.channels;
        let (input_blocks, panels) = (inputs.div_ceil(self.inputs), outputs.div_ceil(self.width));
        Block {
            group: index / panels / input_blocks,
            inputs: piece(index / panels % input_blocks, self.inputs, inputs),
            outputs: piece(index % panels, self.width, outputs),
        }
    }

    fn step_bytes(&self) -> usize {
        self.width * self.channels.engine.word
    }

    /// # Safety
    /// As for [`super::Conv::run`].
    pub unsafe fn run(
        &self,
        y: *const u8,
        x: *const u8,
        filter: *mut u8,
        memory: *mut u8,
        threads: &ThreadPool,
    ) {
        let blocks = Self::blocks(&self.channels, self.inputs, self.width);
        let splits = self.bands.count().div_ceil(self.task_bands);
        let sums_bytes = self.rows[0].len() * self.step_bytes();
        let partial = |task: usize| self.workspace.shared(memory).wrapping_add(task * sums_bytes);
        let accumulate = |task: usize, _, scratch: *mut u8| {
            let block = self.block(task / splits);
            let sums = if splits > 1 { partial(task) } else { scratch.wrapping_add(self.sums) };
            // SAFETY: the block and bands exist, and `sums` and `scratch` are this task's.
            unsafe {
                for (index, band) in piece(task % splits, self.task_bands, self.bands.count()).enumerate() {
                    self.add_band([y, x], &block, band, sums, index > 0, scratch);
                }
                if splits == 1 {
                    self.store(&block, sums, 1, filter, scratch);
                }
            }
        };
        let add_up = |block: usize, _, scratch: *mut u8| {
            // SAFETY: all of the block's tasks have finished.
            unsafe { self.store(&self.block(block), partial(block * splits), splits, filter, scratch) };
        };
        // SAFETY: each task has sums of its own, and each block is stored once.
        unsafe {
            self.workspace.run(memory, threads, blocks * splits, &accumulate);
            if splits > 1 {
                self.workspace.run(memory, threads, blocks, &add_up);
            }
        }
    }

    unsafe fn add_band(
        &self,
        [y, x]: [*const u8; 2],
        block: &Block,
        band: usize,
        sums: *mut u8,
        resume: bool,
        scratch: *mut u8,
    ) {
        let Channels { engine, dtype, groups, inputs, outputs, .. } = self.channels;
        let ((image_words, rows), [down, across]) = (self.bands.get(band), self.bands.axes);
        let (copy, panel) = (scratch.wrapping_add(self.band), scratch.wrapping_add(self.panel));
        let (pixels, y_pixel) = (rows.len() * across.windows, groups * outputs * dtype.size());
        let (x_image, y_image) = (self.bands.source_image_bytes(), down.windows * across.windows * y_pixel);
        let read = &block.inputs;
        let x = x.wrapping_add((block.group * inputs + read.start) * dtype.size());
        let y = y.wrapping_add((block.group * outputs + block.outputs.start) * dtype.size());
        for (place, word) in image_words.clone().enumerate() {
            let image = word * engine.per_word;
            let pairing = |gap| if image + 1 < self.batch { Pairing::With(gap) } else { Pairing::Alone };
            let gradient = Source {
                start: y.wrapping_add(image * y_image + rows.start * across.windows * y_pixel),
                dtype,
                rows: pixels,
                stride: y_pixel,
                count: block.outputs.len(),
                pairing: pairing(y_image),
            };
            // SAFETY: the images exist, and a band and its panel are reserved.
            unsafe {
                let to = copy.add(self.bands.window_offset(place, 0, 0));
                self.bands.copy(x.add(image * x_image), read.len(), pairing(x_image), &rows, to);
                let to = panel.add(place * pixels * self.step_bytes());
                (engine.copy)(&gradient, &Panels::plain(to, self.step_bytes()));
            }
        }
        let (next_words, next_rows) = self.bands.get((band + 1) % self.bands.count());
        let next_images = next_words.start * engine.per_word..next_words.end * engine.per_word;
        let next_y = y.wrapping_add(next_images.start * y_image + next_rows.start * across.windows * y_pixel);
        let next_pixels = next_rows.len() * across.windows;
        let ahead = Lookahead {
            a: self.bands.ahead(x, read.len(), next_images.clone(), &next_rows),
            b: Ahead::new(next_y, next_pixels, y_pixel, block.outputs.len() * dtype.size())
                .repeated(next_images.len(), y_image),
            ..Lookahead::default()
        };
        let ahead = ahead
            .spread_over(self.rows[0].len().div_ceil(TILE_ROWS) * self.steps.len())
            .filter(|_| groups == 1);
        let gemm = Gemm {
            a: copy,
            ahead,
            rows: &self.rows[usize::from(block.inputs.len() < self.inputs)],
            steps: &self.steps[..image_words.len() * pixels],
            adjacent: if block.inputs.len().is_multiple_of(2) { Adjacent::Rows } else { Adjacent::Neither },
            b: panel,
            b_stride: self.step_bytes(),
            columns: block.outputs.len(),
            sums,
            resume,
            out: None,
        };
        // SAFETY: the tables describe the copy and the sums.
        unsafe { engine.multiply(&gemm) };
    }

    /// Adds up the `parts` of a block's sums, and rounds them into the filter, where outputs are the slow axis.
    unsafe fn store(&self, block: &Block, sums: *mut u8, parts: usize, filter: *mut u8, scratch: *mut u8) {
        let Channels { engine, dtype, inputs, outputs, taps, .. } = self.channels;
        let (rows, stride) = (block.inputs.len() * taps, self.step_bytes());
        let total = Rounding {
            from: sums,
            from_stride: stride,
            parts,
            part_stride: self.rows[0].len() * stride,
            rows,
            count: block.outputs.len(),
            to: sums,
            to_stride: stride,
            dtype: dtype.widened(),
        };
        if parts > 1 {
            // SAFETY: every part has been written.
            unsafe { (engine.round)(&total) };
        }
        let transposed = scratch.wrapping_add(self.transposed);
        let transposed = Panels::plain(transposed, rows.next_multiple_of(engine.lanes) * engine.word);
        for vector in pieces(block.outputs.clone(), engine.lanes) {
            let start = sums.wrapping_add((vector.start - block.outputs.start) * engine.word);
            let source = Source {
                start,
                dtype: total.dtype,
                rows,
                stride,
                count: vector.len(),
                pairing: Pairing::Along,
            };
            let first = ((block.group * outputs + vector.start) * inputs + block.inputs.start) * taps;
            let rounding = Rounding {
                from: transposed.start,
                from_stride: transposed.stride,
                parts: 1,
                part_stride: 0,
                rows: vector.len(),
                count: rows,
                to: filter.wrapping_add(first * dtype.size()),
                to_stride: inputs * taps * dtype.size(),
                dtype,
            };
            // SAFETY: one vector of columns is reserved, and the block lies within the filter.
            unsafe {
                (engine.transpose)(&source, &transposed);
                (engine.round)(&rounding);
            }
        }
    }
}
