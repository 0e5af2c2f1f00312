//! Convolutions whose groups have one channel on either side, so that a vector takes many groups.
//!
//! They do too little arithmetic to pay for a copy. So the images are read where they lie, and pixels at the edges
//! have fewer taps.

use std::ops::Range;

use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::matmul::engine::Engine;
use crate::backend::cpu::matmul::pack::{Pairing, Panels, Rounding, Source};
use crate::backend::cpu::matmul::words::{Doubles, Singles, Words, wrong_engine};
use crate::backend::cpu::matmul::workspace::{Workspace, piece};
use crate::backend::cpu::simd::{dispatch, get, put, unroll};
use crate::backend::cpu::thread_pool::ThreadPool;
use crate::ir::{DType, non_float};
use crate::kernel::{self, ConvTarget};

const TASKS_PER_WORKER: usize = 4;

/// It walks the pixels of one image: `x` for the input's gradient, and else `y`. The other is the *source*.
pub(super) struct Depthwise {
    engine: &'static Engine,
    kernel: unsafe fn(&Job),
    target: ConvTarget,
    dtype: DType,
    channels: usize,
    taps: usize,
    /// The rows of all walked images, and how many a task takes.
    rows: usize,
    task_rows: usize,
    /// The taps of each walked row of an image.
    down: Vec<Vec<Tap>>,
    across: Vec<Run>,
    /// In bytes: between the pixels of a run, a walked row, and an image of the source.
    walked_step: usize,
    source_step: usize,
    walked_row: usize,
    source_image: usize,
    /// The bytes of one tap's words, in a filter that has been widened and transposed.
    tap_bytes: usize,
    pub workspace: Workspace,
    /// Offsets in a worker's part of the workspace.
    window: usize,
    transposed: usize,
}

/// Where a tap finds its cell of the source, and its words. Both are in bytes, and add up over the two axes.
#[derive(Clone, Copy)]
struct Tap {
    source: usize,
    words: usize,
}

/// Evenly spaced pixels of a row that have the same taps. Those are the first pixel's.
struct Run {
    first: usize,
    pixels: usize,
    taps: Vec<Tap>,
}

/// One run of one row.
struct Job<'a> {
    plan: &'a Depthwise,
    walked: *mut u8,
    source: *const u8,
    /// The filter, or the sums that become its gradient.
    words: *mut u8,
    pixels: usize,
    taps: &'a [Tap],
}

/// Along one axis, the taps of a walked pixel that fall inside the source, each with its cell there.
fn reach(kernel: &kernel::Conv, axis: usize, pixel: usize) -> impl Iterator<Item = (usize, usize)> {
    let (stride, padding) = (kernel.stride[axis], kernel.padding[axis]);
    (0..kernel.filter.shape[axis + 2]).filter_map(move |tap| {
        let distance = tap * kernel.dilation[axis];
        let (cell, source) = if kernel.target == ConvTarget::Input {
            let start = (pixel + padding).checked_sub(distance).filter(|start| start % stride == 0)?;
            (start / stride, &kernel.y)
        } else {
            ((pixel * stride + distance).checked_sub(padding)?, &kernel.x)
        };
        (cell < source.shape[axis + 1]).then_some((tap, cell))
    })
}

impl Depthwise {
    pub fn suits(kernel: &kernel::Conv) -> bool {
        kernel.groups > 1 && kernel.filter.shape[..2] == [kernel.groups, 1]
    }

    pub fn new(kernel: &kernel::Conv, isa: Isa, threads: usize) -> Self {
        let (dtype, channels, filter_width) = (kernel.x.dtype, kernel.groups, kernel.filter.shape[3]);
        let (engine, taps) = (Engine::widening(isa, dtype), kernel.filter.shape[2] * filter_width);
        let (walked, source, [walked_step, source_step]) = match kernel.target {
            ConvTarget::Input => (&kernel.x, &kernel.y, [kernel.stride[1], 1]),
            ConvTarget::Output | ConvTarget::Filter => (&kernel.y, &kernel.x, [1, kernel.stride[1]]),
        };
        let (pixel, tap_bytes) =
            (channels * dtype.size(), channels.next_multiple_of(engine.lanes) * engine.word);
        let taps_of = |axis: usize, at: usize| {
            let [cells, taps] = if axis == 0 { [source.shape[2], filter_width] } else { [1, 1] };
            let place = |(tap, cell)| Tap { source: cell * cells * pixel, words: tap * taps * tap_bytes };
            Vec::from_iter(reach(kernel, axis, at).map(place))
        };
        let mut across = Vec::new();
        for phase in 0..walked_step.min(walked.shape[2]) {
            let columns = Vec::from_iter((phase..walked.shape[2]).step_by(walked_step));
            let indices = |column: usize| reach(kernel, 1, column).map(|(tap, _)| tap);
            across.extend(columns.chunk_by(|&a, &b| indices(a).eq(indices(b))).map(|columns| Run {
                first: columns[0] * pixel,
                pixels: columns.len(),
                taps: taps_of(1, columns[0]),
            }));
        }

        let mut workspace = Workspace::new(threads, 3 * taps * kernel.y.len().div_ceil(engine.lanes));
        let rows = walked.shape[0] * walked.shape[1];
        let task_rows = rows.div_ceil(TASKS_PER_WORKER * workspace.workers);
        let filters = if kernel.target == ConvTarget::Filter { rows.div_ceil(task_rows) } else { 1 };
        workspace.reserve_shared(filters * taps * tap_bytes);
        let transposed_words = channels * taps.next_multiple_of(engine.lanes);
        Self {
            kernel: compiled(isa, dtype),
            target: kernel.target,
            down: (0..walked.shape[1]).map(|row| taps_of(0, row)).collect(),
            walked_step: walked_step * pixel,
            source_step: source_step * pixel,
            walked_row: walked.shape[2] * pixel,
            source_image: source.shape[1] * source.shape[2] * pixel,
            window: workspace.reserve(taps * size_of::<Tap>()),
            transposed: workspace.reserve(transposed_words * engine.word),
            engine,
            dtype,
            channels,
            taps,
            rows,
            task_rows,
            across,
            tap_bytes,
            workspace,
        }
    }

    /// # Safety
    /// As for [`super::Conv::run`].
    pub unsafe fn run(&self, [x, filter, y]: [*mut u8; 3], memory: *mut u8, threads: &ThreadPool) {
        let Self { engine, dtype, channels, taps, tap_bytes, .. } = *self;
        let (words, tasks) = (self.workspace.shared(memory), self.rows.div_ceil(self.task_rows));
        let images = if self.target == ConvTarget::Input { [x, y] } else { [y, x] };
        let rows = |task: usize| piece(task, self.task_rows, self.rows);
        // SAFETY: the caller's conditions. Tasks write rows of their own, or sums of their own.
        unsafe {
            if self.target != ConvTarget::Filter {
                let (stride, pairing) = (taps * dtype.size(), Pairing::Along);
                let filter = Source { start: filter, dtype, rows: channels, stride, count: taps, pairing };
                (engine.transpose)(&filter, &Panels::plain(words, tap_bytes));
                return self.workspace.run(memory, threads, tasks, &|task, _, scratch| {
                    self.walk(images, rows(task), words, scratch)
                });
            }
            self.workspace.run(memory, threads, tasks, &|task, _, scratch| {
                let sums = words.add(task * taps * tap_bytes);
                sums.write_bytes(0, taps * tap_bytes);
                self.walk(images, rows(task), sums, scratch);
            });
            self.workspace
                .run(memory, threads, 1, &|_, _, scratch| self.store(words, tasks, filter, scratch));
        }
    }

    unsafe fn walk(
        &self,
        [walked, source]: [*mut u8; 2],
        rows: Range<usize>,
        words: *mut u8,
        scratch: *mut u8,
    ) {
        let window = scratch.wrapping_add(self.window).cast::<Tap>();
        for row in rows {
            let source = source.wrapping_add(row / self.down.len() * self.source_image);
            for Run { first, pixels, taps } in &self.across {
                let (walked, mut count) = (walked.wrapping_add(row * self.walked_row + first), 0);
                // SAFETY: there is room for all the filter's taps, and those listed lie inside the source.
                unsafe {
                    for down in &self.down[row % self.down.len()] {
                        for across in taps {
                            let (source, words) = (down.source + across.source, down.words + across.words);
                            window.add(count).write(Tap { source, words });
                            count += 1;
                        }
                    }
                    let taps = std::slice::from_raw_parts(window, count);
                    (self.kernel)(&Job { plan: self, walked, source, words, pixels: *pixels, taps });
                }
            }
        }
    }

    /// Adds up the tasks' sums in order, and rounds them into the filter, where channels are the slow axis.
    unsafe fn store(&self, sums: *mut u8, parts: usize, filter: *mut u8, scratch: *mut u8) {
        let Self { engine, dtype, channels, taps, tap_bytes: stride, .. } = *self;
        let (wide, pairing) = (dtype.widened(), Pairing::Along);
        let by_channel = taps.next_multiple_of(engine.lanes) * engine.word;
        let transposed = scratch.wrapping_add(self.transposed);
        let total = Rounding {
            from: sums,
            from_stride: stride,
            parts,
            part_stride: taps * stride,
            rows: taps,
            count: channels,
            to: sums,
            to_stride: stride,
            dtype: wide,
        };
        let rounded = Rounding {
            from: transposed,
            from_stride: by_channel,
            parts: 1,
            part_stride: 0,
            rows: channels,
            count: taps,
            to: filter,
            to_stride: taps * dtype.size(),
            dtype,
        };
        // SAFETY: every part has been written, and the transposed filter is reserved.
        unsafe {
            (engine.round)(&total);
            let source = Source { start: sums, dtype: wide, rows: taps, stride, count: channels, pairing };
            (engine.transpose)(&source, &Panels::plain(transposed, by_channel));
            (engine.round)(&rounded);
        }
    }
}

fn compiled(isa: Isa, dtype: DType) -> unsafe fn(&Job) {
    match dtype {
        DType::Bf16 => dispatch!(isa, |job: &Job| job.run::<Singles<V>>(DType::Bf16)),
        DType::Fp16 => dispatch!(isa, |job: &Job| job.run::<Singles<V>>(DType::Fp16)),
        DType::Fp32 => dispatch!(isa, |job: &Job| job.run::<Singles<V>>(DType::Fp32)),
        DType::Fp64 => dispatch!(isa, |job: &Job| job.run::<Doubles<V>>(DType::Fp64)),
        non_float!() => wrong_engine(),
    }
}

/// The methods need the job's pointers and taps to be valid, and `dtype` to be the plan's.
impl Job<'_> {
    #[inline(always)]
    unsafe fn run<S: Words>(&self, dtype: DType) {
        let channels = self.plan.channels;
        // Calls `$method` for several vectors of channels at a time, and then for the rest one by one.
        macro_rules! each_vector {
            ($method:ident::<$vectors:literal $(, $more:literal)?>($($argument:expr),*)) => {{
                let mut first = 0;
                while first + $vectors * S::LANES <= channels {
                    self.$method::<S, $vectors $(, $more)?>(dtype, first, S::LANES, $($argument),*);
                    first += $vectors * S::LANES;
                }
                while first < channels {
                    self.$method::<S, 1 $(, $more)?>(dtype, first, channels - first, $($argument),*);
                    first += S::LANES;
                }
            }};
        }
        // SAFETY: the caller's conditions, and only channels and pixels that exist are named.
        unsafe {
            if self.plan.target == ConvTarget::Filter {
                let (threes, rest) = self.taps.as_chunks::<3>();
                for taps in threes {
                    each_vector!(add_products::<2, 3>(taps));
                }
                for &tap in rest {
                    each_vector!(add_products::<2, 1>(&[tap]));
                }
            } else {
                for pixel in (0..self.pixels).step_by(2) {
                    // An odd pixel at the end is computed twice.
                    let pixels = [pixel, (pixel + 1).min(self.pixels - 1)];
                    each_vector!(weigh::<2>(pixels));
                }
            }
        }
    }

    /// Stores two pixels, in vectors of `count` channels from the `first`.
    #[inline(always)]
    unsafe fn weigh<S: Words, const VECTORS: usize>(
        &self,
        dtype: DType,
        first: usize,
        count: usize,
        pixels: [usize; 2],
    ) {
        let (start, bytes) = (first * dtype.size(), S::LANES * dtype.size());
        let mut sums = [[S::zero(); 2]; 2];
        // SAFETY: the caller's conditions.
        unsafe {
            for tap in self.taps {
                unroll!(VECTOR in [0 1] < VECTORS, {
                    let weights = get(self.words.wrapping_add(tap.words + (first + VECTOR * S::LANES) * S::BYTES));
                    unroll!(PIXEL in [0 1] < 2, {
                        let from = self.source.wrapping_add(pixels[PIXEL] * self.plan.source_step + start);
                        let cell = S::read(dtype, from.wrapping_add(tap.source + VECTOR * bytes), count);
                        sums[PIXEL][VECTOR] = S::multiply_add(cell, weights, sums[PIXEL][VECTOR]);
                    });
                });
            }
            unroll!(PIXEL in [0 1] < 2, {
                let to = self.walked.wrapping_add(pixels[PIXEL] * self.plan.walked_step + start);
                unroll!(VECTOR in [0 1] < VECTORS, {
                    S::write(dtype, to.wrapping_add(VECTOR * bytes), sums[PIXEL][VECTOR], count);
                });
            });
        }
    }

    /// Adds all pixels to the sums of some taps, in vectors of `count` channels from the `first`.
    #[inline(always)]
    unsafe fn add_products<S: Words, const VECTORS: usize, const TAPS: usize>(
        &self,
        dtype: DType,
        first: usize,
        count: usize,
        taps: &[Tap],
    ) {
        let (start, bytes) = (first * dtype.size(), S::LANES * dtype.size());
        let (mut walked, mut source) = (self.walked.wrapping_add(start), self.source.wrapping_add(start));
        let mut sums = [[S::zero(); 2]; 3];
        // SAFETY: the caller's conditions.
        unsafe {
            for _ in 0..self.pixels {
                unroll!(VECTOR in [0 1] < VECTORS, {
                    let gradient = S::read(dtype, walked.wrapping_add(VECTOR * bytes), count);
                    unroll!(TAP in [0 1 2] < TAPS, {
                        let cell = S::read(dtype, source.wrapping_add(taps[TAP].source + VECTOR * bytes), count);
                        sums[TAP][VECTOR] = S::multiply_add(cell, gradient, sums[TAP][VECTOR]);
                    });
                });
                walked = walked.wrapping_add(self.plan.walked_step);
                source = source.wrapping_add(self.plan.source_step);
            }
            unroll!(TAP in [0 1 2] < TAPS, {
                unroll!(VECTOR in [0 1] < VECTORS, {
                    let total = self.words.wrapping_add(taps[TAP].words + (first + VECTOR * S::LANES) * S::BYTES);
                    put(total, S::add(get(total), sums[TAP][VECTOR]));
                });
            });
        }
    }
}
