//! Matrix products, and the microkernels that convolution shares.
//!
//! A task owns a block of the output and all of its sum, so which worker takes it changes no bit. It packs a
//! block of B into panels and runs strips of A past them; A is read in place where its layout allows.

mod blocking;
pub(super) mod engine;
pub(super) mod pack;
pub(super) mod panel;
mod simd;
#[cfg(test)]
pub(super) mod tests;
pub(super) mod workspace;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::ops::Range;

use self::blocking::{Blocking, STRIP};
use self::engine::Engine;
use self::pack::{Pairing, Panels, Rounding, Source};
use self::panel::{Product, Row};
use self::workspace::{CACHE_LINE, Workspace, piece, pieces};
use super::isa::Isa;
use super::threads::Threads;
use crate::ir::DType;
use crate::kernel::{self, View};

/// Finished outputs are reported in blocks of at least this many, where a task has them.
const REPORTED_OUTPUTS: usize = 8 << 10;
/// An operand that spans no more than this is cached whatever its strides.
const SMALL_OPERAND_BYTES: usize = 128 << 10;

/// Told `(worker, rows, columns)` of each finished block of the output, seen as `[batch * m, n]`.
pub(crate) type TileDone<'a> = dyn Fn(usize, Range<usize>, Range<usize>) + Sync + 'a;

/// A matmul that is ready to run.
pub(crate) struct Matmul {
    engine: &'static Engine,
    dtype: DType,
    out_dtype: DType,
    batch: usize,
    m: usize,
    n: usize,
    k: usize,
    a: Operand,
    b: Operand,
    blocking: Blocking,
    /// The tables of one strip of A, in place or packed.
    rows: Vec<Row>,
    steps: Vec<usize>,
    workspace: Workspace,
    /// Offsets in a worker's part of the workspace.
    packed_a: usize,
    packed_b: usize,
    sums: usize,
}

/// An input's strides in bytes. A line is a row of A or a column of B.
#[derive(Debug, Clone, Copy)]
struct Operand {
    matrix: usize,
    line: usize,
    k: usize,
    /// Whether the elements of a line are adjacent. If not, the lines are.
    along_k: bool,
    in_place: bool,
}

impl Operand {
    fn new(view: &View, line_axis: usize, k_axis: usize) -> Self {
        let size = view.dtype.size();
        let adjacent = |axis: usize| view.strides[axis] == 1 || view.shape[axis] == 1;
        let along_k =
            adjacent(k_axis) && !(adjacent(line_axis) && view.shape[line_axis] > view.shape[k_axis]);
        let k = if along_k { size } else { view.strides[k_axis] * size };
        Self {
            matrix: view.strides[0] * size,
            line: view.strides[line_axis] * size,
            k,
            along_k,
            in_place: false,
        }
    }
}

/// The part of one matrix that a task computes.
struct Block {
    a: *const u8,
    b: *const u8,
    out: *mut u8,
    rows: Range<usize>,
    columns: Range<usize>,
    steps: Range<usize>,
}

impl Matmul {
    /// Plans a product for `threads` threads of a CPU that has `isa`. The epilogue is left to the caller.
    pub fn new(kernel: &kernel::Matmul, isa: Isa, threads: usize) -> Self {
        let dtype = kernel.a.dtype;
        let engine = Engine::new(isa, dtype);
        let (mut batch, mut m) = (kernel.out.shape[0], kernel.out.shape[1]);
        let (n, k) = (kernel.out.shape[2], kernel.a.shape[2]);
        let (mut a, mut b) = (Operand::new(&kernel.a, 1, 2), Operand::new(&kernel.b, 2, 1));
        if b.matrix == 0 && a.along_k && a.matrix == m * a.line {
            (batch, m) = (1, batch * m);
        }
        let steps = k.div_ceil(engine.per_word);
        let work = batch * m.next_multiple_of(4) * n.div_ceil(engine.lanes) * (steps + 4);
        let mut workspace = Workspace::new(threads, work);
        let blocking = Blocking::new(engine, [batch, m, n, steps], workspace.workers);

        let is_words = engine.reads_in_place(dtype) && k.is_multiple_of(engine.per_word);
        let small_across = |operand: Operand| {
            engine.per_word == 1 && !operand.along_k && k * operand.k <= SMALL_OPERAND_BYTES
        };
        a.in_place = is_words && (a.along_k || small_across(a));
        b.in_place = is_words && small_across(b) && n.is_multiple_of(engine.lanes) && m <= 2 * STRIP;

        let word = engine.word;
        let padded_line = (blocking.depth * word).next_multiple_of(2 * CACHE_LINE) + CACHE_LINE;
        let (row_stride, step_stride) = match (a.in_place, a.along_k) {
            (true, _) => (a.line, a.k * engine.per_word),
            (false, true) => (padded_line, word),
            (false, false) => (word, STRIP * word),
        };
        let split = blocking.span < steps;
        let out_stride = n * if split { word } else { kernel.out.dtype.size() };
        let row = |row| Row { a: row * row_stride, sums: row * blocking.width * word, out: row * out_stride };
        if split {
            workspace.reserve_shared(steps.div_ceil(blocking.span) * batch * m * out_stride);
        }
        let carried = blocking.rows.next_multiple_of(STRIP) * blocking.columns * word;
        let panel_bytes = panel_stride(&blocking, word);
        Self {
            engine,
            dtype,
            out_dtype: kernel.out.dtype,
            batch,
            m,
            n,
            k,
            a,
            b,
            blocking,
            rows: (0..STRIP).map(row).collect(),
            steps: (0..blocking.depth).map(|step| step * step_stride).collect(),
            packed_a: workspace.reserve(if a.in_place { 0 } else { STRIP * padded_line }),
            packed_b: workspace.reserve(blocking.columns / blocking.width * panel_bytes),
            sums: workspace.reserve(if blocking.depth < blocking.span { carried } else { 0 }),
            workspace,
        }
    }

    pub fn workspace_bytes(&self) -> usize {
        self.workspace.bytes()
    }

    /// Computes the product, and calls `tile_done` exactly once for each element, soon after it is stored.
    ///
    /// # Safety
    /// `a`, `b` and `out` point to the first elements of the kernel's views, and `workspace` to
    /// [`Self::workspace_bytes`] bytes of any content. Nothing else uses `out` or the workspace meanwhile, except
    /// that `tile_done` may use its block. The CPU has the instruction set that the product was planned for.
    pub unsafe fn run(
        &self,
        a: *const u8,
        b: *const u8,
        out: *mut u8,
        workspace: *mut u8,
        threads: &Threads,
        tile_done: &TileDone,
    ) {
        let Self { batch, m, n, blocking, .. } = *self;
        let steps = self.k.div_ceil(self.engine.per_word);
        let [splits, runs] = [steps.div_ceil(blocking.span), batch.div_ceil(blocking.matrices)];
        let [row_blocks, column_blocks] = [m.div_ceil(blocking.rows), n.div_ceil(blocking.columns)];
        let partials = self.workspace.shared(workspace);
        let (target, dtype) =
            if splits > 1 { (partials, self.dtype.widened()) } else { (out, self.out_dtype) };

        let task = |task: usize, worker: usize, scratch: *mut u8| {
            let (task, columns) = (task / column_blocks, piece(task % column_blocks, blocking.columns, n));
            let (task, rows) = (task / row_blocks, piece(task % row_blocks, blocking.rows, m));
            let (split, matrices) = (task / runs, piece(task % runs, blocking.matrices, batch));
            let (mut reported, end) = (matrices.start * m + rows.start, (matrices.end - 1) * m + rows.end);
            for matrix in matrices {
                let block = Block {
                    a: a.wrapping_add(matrix * self.a.matrix),
                    b: b.wrapping_add(matrix * self.b.matrix),
                    out: target.wrapping_add((split * batch + matrix) * m * n * dtype.size()),
                    rows: rows.clone(),
                    columns: columns.clone(),
                    steps: piece(split, blocking.span, steps),
                };
                let mut finished_up_to = |row: usize| {
                    let row = matrix * m + row;
                    if splits == 1 && (row == end || (row - reported) * columns.len() >= REPORTED_OUTPUTS) {
                        tile_done(worker, std::mem::replace(&mut reported, row)..row, columns.clone());
                    }
                };
                // SAFETY: the block lies within the operands, and `scratch` is this worker's.
                unsafe { self.compute(&block, dtype, scratch, &mut finished_up_to) };
            }
        };
        // SAFETY: each task writes its own block of the output or of the partial sums.
        unsafe { self.workspace.run(workspace, threads, splits * runs * row_blocks * column_blocks, &task) };

        if splits > 1 {
            let count = batch * m * n;
            let total = Rounding {
                from: partials,
                from_stride: 0,
                parts: splits,
                part_stride: count * dtype.size(),
                rows: 1,
                count,
                to: out,
                to_stride: 0,
                dtype: self.out_dtype,
            };
            // SAFETY: the tasks have filled every part.
            unsafe { (self.engine.round)(&total) };
            tile_done(0, 0..batch * m, 0..n);
        }
    }

    /// Computes a block as `dtype`, and tells `finished_up_to` how far its rows have got.
    unsafe fn compute(
        &self,
        block: &Block,
        dtype: DType,
        scratch: *mut u8,
        finished_up_to: &mut dyn FnMut(usize),
    ) {
        let Self { engine, blocking, .. } = *self;
        let (word, width) = (engine.word, blocking.width);
        for steps in pieces(block.steps.clone(), blocking.depth) {
            let k = steps.start * engine.per_word..self.k.min(steps.end * engine.per_word);
            let (resume, last) = (steps.start > block.steps.start, steps.end == block.steps.end);
            // SAFETY: the columns and `k` lie within B.
            let b = unsafe { self.panels_of_b(block, &k, scratch) };
            let mut sums = scratch.wrapping_add(self.sums);
            for rows in pieces(block.rows.clone(), STRIP) {
                // SAFETY: the rows and `k` lie within A.
                let a = unsafe { self.strip_of_a(block, &rows, &k, scratch) };
                for (panel, columns) in pieces(block.columns.clone(), width).enumerate() {
                    let out = block.out.wrapping_add((rows.start * self.n + columns.start) * dtype.size());
                    let product = Product {
                        a,
                        rows: &self.rows[..rows.len()],
                        steps: &self.steps[..steps.len()],
                        b: b.start.wrapping_add(panel * b.panel_stride),
                        b_stride: b.stride,
                        columns: columns.len(),
                        sums,
                        resume,
                        out: last.then_some((out, dtype)),
                    };
                    // SAFETY: the tables describe the strip, and `sums` is reserved wherever it is used.
                    unsafe { engine.multiply(&product) };
                    sums = sums.wrapping_add(STRIP * width * word);
                }
                if last {
                    finished_up_to(rows.end);
                }
            }
        }
    }

    unsafe fn strip_of_a(
        &self,
        block: &Block,
        rows: &Range<usize>,
        k: &Range<usize>,
        scratch: *mut u8,
    ) -> *const u8 {
        let start = block.a.wrapping_add(rows.start * self.a.line + k.start * self.a.k);
        if self.a.in_place {
            return start;
        }
        let packed = scratch.wrapping_add(self.packed_a);
        // SAFETY: the caller vouches for the source, and a strip is reserved.
        unsafe {
            if self.a.along_k {
                let lines = self.lines(start, self.a, rows.len(), k.len());
                (self.engine.copy)(&lines, &Panels::plain(packed, self.rows[1].a));
            } else {
                let panel = Panels::plain(packed, STRIP * self.engine.word);
                self.pack_across(start, self.a, rows.len(), k.len(), &panel);
            }
        }
        packed
    }

    unsafe fn panels_of_b(&self, block: &Block, k: &Range<usize>, scratch: *mut u8) -> Panels {
        let start = block.b.wrapping_add(block.columns.start * self.b.line + k.start * self.b.k);
        let (word, width) = (self.engine.word, self.blocking.width);
        let vectors = width / self.engine.lanes;
        if self.b.in_place {
            return Panels { start: start.cast_mut(), stride: self.b.k, vectors, panel_stride: width * word };
        }
        let panels = Panels {
            start: scratch.wrapping_add(self.packed_b),
            stride: width * word,
            vectors,
            panel_stride: panel_stride(&self.blocking, word),
        };
        // SAFETY: the caller vouches for the source, and a block is reserved.
        unsafe {
            if self.b.along_k {
                (self.engine.transpose)(&self.lines(start, self.b, block.columns.len(), k.len()), &panels);
            } else {
                self.pack_across(start, self.b, block.columns.len(), k.len(), &panels);
            }
        }
        panels
    }

    /// Lines whose `k` elements are adjacent.
    fn lines(&self, start: *const u8, operand: Operand, lines: usize, k: usize) -> Source {
        Source {
            start,
            dtype: self.dtype,
            rows: lines,
            stride: operand.line,
            count: k,
            pairing: Pairing::Along,
        }
    }

    /// Packs lines that lie side by side, a step to a row.
    unsafe fn pack_across(&self, start: *const u8, operand: Operand, lines: usize, k: usize, to: &Panels) {
        let per_word = self.engine.per_word;
        let (rows, stride) = (k / per_word, operand.k * per_word);
        let pairing = if per_word == 2 { Pairing::With(operand.k) } else { Pairing::Along };
        let whole = Source { start, dtype: self.dtype, rows, stride, count: lines, pairing };
        // SAFETY: the caller vouches for `k` elements of each line, and for the panels.
        unsafe {
            (self.engine.copy)(&whole, to);
            if rows * per_word < k {
                let odd =
                    Source { start: start.add(rows * stride), rows: 1, pairing: Pairing::Alone, ..whole };
                (self.engine.copy)(&odd, &Panels { start: to.start.add(rows * to.stride), ..*to });
            }
        }
    }
}

/// The bytes between packed panels of B. The spare step keeps them from sharing cache sets.
fn panel_stride(blocking: &Blocking, word: usize) -> usize {
    (blocking.depth + 1) * blocking.width * word
}
