//! The output and the input gradient: each pixel is a window of the other image times the filter.
//!
//! With a stride, the pixels of the input gradient fall into phases that different taps reach. Each phase is
//! a matmul of its own, so no zero is multiplied.

use std::ops::Range;

use super::band::{Axis, Bands};
use super::{Channels, TILE_ROWS, grid};
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::matmul::ahead::Lookahead;
use crate::backend::cpu::matmul::engine::even_share;
use crate::backend::cpu::matmul::operand::Operand;
use crate::backend::cpu::matmul::pack::{Pairing, Panels, Source};
use crate::backend::cpu::matmul::panel::{Adjacent, Gemm, Row};
use crate::backend::cpu::matmul::workspace::{Workspace, piece, pieces};
use crate::backend::cpu::thread_pool::ThreadPool;
use crate::kernel::{self, ConvTarget};

/// The most windows in a band.
const BAND_WINDOWS: usize = 512;
/// The most steps of a panel that all windows of a band go through before the next.
const MAX_DEPTH: usize = 640;
/// A packed filter of fewer bytes is not worth sharing out.
const PARALLEL_FILTER_BYTES: usize = 32 << 10;

pub(super) struct Correlation {
    channels: Channels,
    /// The channels of a group that are summed over, and those that are written.
    depth: FilterAxis,
    columns: FilterAxis,
    bands: Bands,
    phases: Vec<Phase>,
    /// For each tap of the filter, its place in a packed panel. A phase's taps lie together.
    places: Vec<usize>,
    /// The columns of a panel, and the panels of a task.
    width: usize,
    task_panels: usize,
    /// The bytes of an image of the result, and between its rows of windows.
    out_image: usize,
    out_row: usize,
    pub workspace: Workspace,
    /// Offsets in a worker's part of the workspace.
    band: usize,
    sums: usize,
    taps: usize,
}

#[derive(Clone, Copy)]
struct FilterAxis {
    size: usize,
    /// In bytes.
    stride: usize,
}

/// The pixels of the result that share their taps.
struct Phase {
    /// Its pixels down and across one image.
    size: [usize; 2],
    /// Its pixels in a full band.
    rows: Vec<Row>,
    /// The words of a window, and where they start in a packed panel.
    steps: Vec<usize>,
    first_step: usize,
}

/// Some panels of one group, over one band.
struct Task {
    /// The first channel that it reads, in the first image of the batch.
    source: *const u8,
    images: Range<usize>,
    rows: Range<usize>,
    group: usize,
    panels: Range<usize>,
}

/// Along one axis, the taps of each phase: their index in the filter and their cell in the window.
type PhaseTaps = Vec<Vec<(usize, usize)>>;

/// The windows of `y` along one axis. Window `i` makes the cells of `x` from `i * stride`, one in each phase.
fn backward(kernel: &kernel::Conv, axis: usize) -> (Axis, PhaseTaps) {
    let (stride, inputs) = (kernel.stride[axis], kernel.x.shape[axis + 1]);
    let reach = |phase: usize| {
        (0..kernel.filter.shape[axis + 2]).filter_map(move |tap| {
            let distance = (phase + kernel.padding[axis]) as isize - (tap * kernel.dilation[axis]) as isize;
            (distance % stride as isize == 0).then_some((tap, distance / stride as isize))
        })
    };
    let phases = 0..stride.min(inputs);
    let cells = || phases.clone().flat_map(reach).map(|(_, cell)| cell);
    let (origin, last) = (cells().min().unwrap_or(0), cells().max().unwrap_or(0));
    let (size, span) = (kernel.y.shape[axis + 1], (last - origin) as usize + 1);
    let taps =
        phases.clone().map(|phase| reach(phase).map(|(tap, cell)| (tap, (cell - origin) as usize)).collect());
    (Axis { size, windows: inputs.div_ceil(stride), origin, stride: 1, span }, taps.collect())
}

impl Correlation {
    pub fn new(kernel: &kernel::Conv, isa: Isa, threads: usize) -> Self {
        let channels = Channels::new(kernel, isa);
        let (engine, size) = (channels.engine, channels.dtype.size());
        let inputs = FilterAxis { size: channels.inputs, stride: channels.taps * size };
        let outputs = FilterAxis { size: channels.outputs, stride: inputs.size * inputs.stride };
        let forward = kernel.target == ConvTarget::Output;
        let (depth, columns) = if forward { (inputs, outputs) } else { (outputs, inputs) };
        let (source, out) = if forward { (&kernel.x, &kernel.y) } else { (&kernel.y, &kernel.x) };
        let out_stride = if forward { [1, 1] } else { kernel.stride };
        let [(down, taps_down), (across, taps_across)] = [0, 1].map(|axis| {
            let taps = (0..kernel.filter.shape[axis + 2]).map(|tap| (tap, tap * kernel.dilation[axis]));
            if forward { (Axis::forward(kernel)[axis], vec![taps.collect()]) } else { backward(kernel, axis) }
        });

        let mut workspace = Workspace::new(threads, channels.work(kernel.y.len() / kernel.y.shape[3]));
        let wanted_tasks = if workspace.workers == 1 { 1 } else { 4 * workspace.workers };
        let (width, words) = (engine.panel_width(columns.size), depth.size.div_ceil(engine.per_word));
        let panels = columns.size.div_ceil(width);
        let windows = (out.shape[0] * down.windows * across.windows / wanted_tasks).clamp(192, BAND_WINDOWS);
        let bands = Bands::new(channels, [down, across], out.shape[0], source.shape[3], words, windows);
        let column_blocks = wanted_tasks.div_ceil(bands.count() * channels.groups);
        let task_panels = panels.div_ceil(column_blocks);

        let out_pixel = out.shape[3] * size;
        let (out_line, out_image) = (out.shape[2] * out_pixel, out.shape[1] * out.shape[2] * out_pixel);
        // Taps that reach no pixel keep a place past the last, and are not packed.
        let mut places = vec![channels.taps; channels.taps];
        let (mut phases, mut placed) = (Vec::new(), 0);
        for [top, left] in grid([taps_down.len(), taps_across.len()]) {
            let size =
                [(out.shape[1] - top).div_ceil(out_stride[0]), (out.shape[2] - left).div_ceil(out_stride[1])];
            let mut phase = Phase { size, rows: Vec::new(), steps: Vec::new(), first_step: placed * words };
            for [i, j] in grid([taps_down[top].len(), taps_across[left].len()]) {
                let ((tap_row, row), (tap_column, column)) = (taps_down[top][i], taps_across[left][j]);
                places[tap_row * kernel.filter.shape[3] + tap_column] = placed;
                placed += 1;
                phase
                    .steps
                    .extend((0..words).map(|word| bands.cell_offset(row, column) + word * engine.word));
            }
            for [image, row, column] in grid([bands.images, bands.rows.min(size[0]), size[1]]) {
                let (out_row, out_column) = (top + row * out_stride[0], left + column * out_stride[1]);
                phase.rows.push(Row {
                    a: bands.window_offset(image, row, column),
                    sums: phase.rows.len() * width * engine.word,
                    out: image * out_image + out_row * out_line + out_column * out_pixel,
                });
            }
            phases.push(phase);
        }

        let step_bytes = width * engine.word;
        let carries = phases.iter().any(|phase| phase.steps.len() > MAX_DEPTH);
        workspace.reserve_shared(channels.groups * panels * channels.taps * words * step_bytes);
        Self {
            band: workspace.reserve(bands.bytes()),
            sums: workspace.reserve(if carries { phases[0].rows.len() * step_bytes } else { 0 }),
            taps: workspace.reserve(channels.taps * step_bytes),
            out_row: out_stride[0] * out_line,
            channels,
            depth,
            columns,
            bands,
            phases,
            places,
            width,
            task_panels,
            out_image,
            workspace,
        }
    }

    fn panels(&self) -> usize {
        self.columns.size.div_ceil(self.width)
    }

    /// The words of one cell of a window.
    fn words(&self) -> usize {
        self.depth.size.div_ceil(self.channels.engine.per_word)
    }

    fn step_bytes(&self) -> usize {
        self.width * self.channels.engine.word
    }

    fn panel_bytes(&self) -> usize {
        self.channels.taps * self.words() * self.step_bytes()
    }

    /// # Safety
    /// As for [`super::Conv::run`].
    pub unsafe fn run(
        &self,
        source: *const u8,
        filter: *const u8,
        out: *mut u8,
        memory: *mut u8,
        threads: &ThreadPool,
    ) {
        let packed = self.workspace.shared(memory);
        let (groups, words) = (self.channels.groups, self.words());
        let panels = groups * self.panels();
        let large = panels * self.panel_bytes() >= PARALLEL_FILTER_BYTES;
        let shares = if large { self.workspace.workers } else { 1 };
        let part_words = even_share(words, (panels * words).div_ceil(shares));
        let parts = words.div_ceil(part_words);
        let pack = |share: usize, _, scratch: *mut u8| {
            for index in piece(share, (panels * parts).div_ceil(shares), panels * parts) {
                let words = piece(index % parts, part_words, words);
                // SAFETY: the panel and the words exist, and `scratch` is this worker's.
                unsafe { self.pack_filter(filter, index / parts, words, packed, scratch) };
            }
        };
        let column_blocks = self.panels().div_ceil(self.task_panels);
        let tasks = self.bands.count() * groups * column_blocks;
        let task = |index: usize| {
            let (index, panels) =
                (index / column_blocks, piece(index % column_blocks, self.task_panels, self.panels()));
            let ((images, rows), group) = (self.bands.get(index / groups), index % groups);
            let source = source.wrapping_add(group * self.depth.size * self.channels.dtype.size());
            Task { source, images, rows, group, panels }
        };
        let compute = |index: usize, _, scratch: *mut u8| {
            // SAFETY: the tasks exist, and `scratch` is this worker's.
            unsafe { self.compute(&task(index), task((index + 1) % tasks), packed, out, scratch) };
        };
        // SAFETY: tasks pack different steps of the filter, and then write different parts of the result.
        unsafe {
            self.workspace.run(memory, threads, shares, &pack);
            self.workspace.run(memory, threads, tasks, &compute);
        }
    }

    /// Packs some words of channels, at every tap, of one of all the groups' panels.
    unsafe fn pack_filter(
        &self,
        filter: *const u8,
        panel: usize,
        words: Range<usize>,
        packed: *mut u8,
        scratch: *mut u8,
    ) {
        let Channels { engine, dtype, inputs, outputs, taps, .. } = self.channels;
        let (group, columns) =
            (panel / self.panels(), piece(panel % self.panels(), self.width, self.columns.size));
        let filter = filter.wrapping_add(group * outputs * inputs * taps * dtype.size());
        let (line, k) = (self.columns.stride, self.depth.stride);
        let operand = Operand { dtype, matrix: 0, line, k, along_k: k == dtype.size() };
        let channels = words.start * engine.per_word..self.depth.size.min(words.end * engine.per_word);
        let (panel, step_bytes) = (packed.wrapping_add(panel * self.panel_bytes()), self.step_bytes());
        let step = |place: usize, word: usize| panel.wrapping_add((place * self.words() + word) * step_bytes);
        if taps == 1 {
            let to = Panels::plain(step(0, words.start), step_bytes);
            // SAFETY: with one tap the group's filter is a matrix, and a step is reserved for each word.
            return unsafe { operand.part(filter, &columns, &channels).pack_by_step(engine, &to) };
        }
        let by_tap = scratch.wrapping_add(self.taps);
        let used_bytes = columns.len().next_multiple_of(engine.lanes) * engine.word;
        for (word, pair) in words.zip(pieces(channels, engine.per_word)) {
            let start = operand.part(filter, &columns, &pair).start;
            let pairing = if pair.len() == 2 { Pairing::With(k) } else { Pairing::Alone };
            let source = Source { start, dtype, rows: columns.len(), stride: line, count: taps, pairing };
            // SAFETY: the source lies within the filter, and a step is reserved for each tap in both targets.
            unsafe {
                (engine.transpose)(&source, &Panels::plain(by_tap, step_bytes));
                for (tap, &place) in self.places.iter().enumerate().filter(|(_, place)| **place < taps) {
                    step(place, word).copy_from_nonoverlapping(by_tap.add(tap * step_bytes), used_bytes);
                }
            }
        }
    }

    /// Computes a task, and fetches the source of the `next`, to which a worker usually goes on.
    unsafe fn compute(&self, task: &Task, next: Task, packed: *const u8, out: *mut u8, scratch: *mut u8) {
        let Task { images, rows, group, panels, .. } = task;
        let (dtype, copy) = (self.channels.dtype, scratch.wrapping_add(self.band));
        for (place, image) in images.clone().enumerate() {
            let image = task.source.wrapping_add(image * self.bands.source_image_bytes());
            let to = copy.wrapping_add(self.bands.window_offset(place, 0, 0));
            // SAFETY: the image exists, and a band is reserved.
            unsafe { self.bands.copy(image, self.depth.size, Pairing::Along, rows, to) };
        }
        let out = out.wrapping_add(images.start * self.out_image + rows.start * self.out_row);
        let adjacent = if self.words().is_multiple_of(2) { Adjacent::Steps } else { Adjacent::Neither };
        let a = self.bands.ahead(next.source, self.depth.size, next.images, &next.rows);
        let ahead = Lookahead { a, ..Lookahead::default() };
        let tiles = panels.len() * self.phases[0].rows.len() / TILE_ROWS;
        let ahead = ahead
            .spread_over(tiles * self.channels.taps * self.words())
            .filter(|_| self.channels.groups == 1);
        for panel in panels.clone() {
            let columns = piece(panel, self.width, self.columns.size);
            let filter = packed.wrapping_add((group * self.panels() + panel) * self.panel_bytes());
            let out = out.wrapping_add((group * self.columns.size + columns.start) * dtype.size());
            for phase in &self.phases {
                let pixels =
                    images.len() * rows.end.min(phase.size[0]).saturating_sub(rows.start) * phase.size[1];
                // A phase with no taps still takes one pass, which writes zeros.
                let depth = even_share(phase.steps.len(), MAX_DEPTH).next_multiple_of(2);
                for pass in 0..phase.steps.len().div_ceil(depth).max(1) {
                    let steps = piece(pass, depth, phase.steps.len());
                    let gemm = Gemm {
                        a: copy,
                        ahead,
                        adjacent,
                        rows: &phase.rows[..pixels],
                        b: filter.wrapping_add((phase.first_step + steps.start) * self.step_bytes()),
                        b_stride: self.step_bytes(),
                        columns: columns.len(),
                        sums: scratch.wrapping_add(self.sums),
                        resume: pass > 0,
                        out: (steps.end == phase.steps.len()).then_some((out, dtype)),
                        steps: &phase.steps[steps],
                    };
                    // SAFETY: the tables describe the copy and the result, and `sums` is reserved if it is used.
                    unsafe { self.channels.engine.multiply(&gemm) };
                }
            }
        }
    }
}
