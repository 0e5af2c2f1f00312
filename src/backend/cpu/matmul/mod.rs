//! Matrix products, and the microkernels that convolution shares.
//!
//! A task owns a block of the output and all of its sum, so which worker takes it changes no bit. It packs a
//! block of B into panels and runs strips of A past them; A is read in place where its layout allows.

pub(super) mod ahead;
pub(super) mod blocking;
pub(super) mod engine;
pub(super) mod operand;
pub(super) mod pack;
pub(super) mod panel;
pub(super) mod strips;
#[cfg(test)]
pub(super) mod tests;
pub(super) mod words;
pub(super) mod workspace;

use std::ops::Range;

use self::ahead::{Ahead, Lookahead};
use self::blocking::{Blocking, STRIP};
use self::engine::Engine;
use self::operand::{Operand, Part};
use self::pack::{Panels, Rounding};
use self::panel::Gemm;
use self::strips::Strips;
use self::workspace::{Workspace, piece, pieces};
use super::isa::Isa;
use super::thread_pool::ThreadPool;
use crate::ir::DType;
use crate::kernel;

/// Finished outputs are reported in blocks of at least this many, where a task has them.
const REPORTED_OUTPUTS: usize = 8 << 10;
/// An operand that spans no more than this is cached whatever its strides.
const SMALL_OPERAND_BYTES: usize = 128 << 10;
/// The next block of B is fetched during this many last strips of A.
const STRIPS_AHEAD: usize = 6;

/// Told `(worker, rows, columns)` of each finished block of the output, seen as `[batch * m, n]`.
pub(crate) type TileDone<'a> = dyn Fn(usize, Range<usize>, Range<usize>) + Sync + 'a;

/// A matmul that is ready to run.
pub(crate) struct Matmul {
    engine: &'static Engine,
    out_dtype: DType,
    batch: usize,
    m: usize,
    n: usize,
    k: usize,
    a: Operand,
    b: Operand,
    blocking: Blocking,
    strips: Strips,
    workspace: Workspace,
    /// Offsets in a worker's part of the workspace. If B has none, it is read in place.
    packed_b: Option<usize>,
    sums: usize,
}

/// A rectangle of one matrix of the output, and the part of its sum that one task takes.
struct Block {
    /// The starts of the three matrices.
    a: *const u8,
    b: *const u8,
    out: (*mut u8, DType),
    matrix: usize,
    rows: Range<usize>,
    columns: Range<usize>,
    k: Range<usize>,
}

impl Matmul {
    /// Plans a matmul for `threads` threads of a CPU that has `isa`. The epilogue is left to the caller.
    pub fn new(kernel: &kernel::Matmul, isa: Isa, threads: usize) -> Self {
        let engine = Engine::new(isa, kernel.a.dtype);
        let (mut batch, mut m) = (kernel.out.shape[0], kernel.out.shape[1]);
        let (n, k) = (kernel.out.shape[2], kernel.a.shape[2]);
        let (a, b) = (Operand::new(&kernel.a, 1, 2), Operand::new(&kernel.b, 2, 1));
        if b.matrix == 0 && a.along_k && a.matrix == m * a.line {
            (batch, m) = (1, batch * m);
        }
        let (word, steps) = (engine.word, k.div_ceil(engine.per_word));
        let work = batch * m.max(8) * n.div_ceil(engine.lanes) * (steps + 4);
        let mut workspace = Workspace::new(threads, work);
        let blocking = Blocking::new(engine, isa, [batch, m, n, steps], a.along_k, workspace.workers);
        let Blocking { depth, width, .. } = blocking;

        let is_words = engine.reads_in_place(kernel.a.dtype) && k.is_multiple_of(engine.per_word);
        let small_across = |operand: Operand| {
            engine.per_word == 1 && !operand.along_k && k * operand.k <= SMALL_OPERAND_BYTES
        };
        let packs_a = !(is_words && (a.along_k || small_across(a)));
        let packs_b = !(is_words && small_across(b) && n.is_multiple_of(engine.lanes) && m <= 2 * STRIP);
        let splits = steps.div_ceil(blocking.span);
        let out_stride = n * if splits > 1 { word } else { kernel.out.dtype.size() };
        let carried = blocking.rows.next_multiple_of(STRIP) * blocking.columns * word;
        workspace.reserve_shared(if splits > 1 { splits * batch * m * out_stride } else { 0 });
        Self {
            strips: Strips::new(engine, a, packs_a, depth, [width * word, out_stride], &mut workspace),
            packed_b: packs_b
                .then(|| workspace.reserve(blocking.columns / width * blocking.panel_bytes(word))),
            sums: workspace.reserve(if depth < blocking.span { carried } else { 0 }),
            out_dtype: kernel.out.dtype,
            engine,
            batch,
            m,
            n,
            k,
            a,
            b,
            blocking,
            workspace,
        }
    }

    /// Whether it is worth several threads.
    pub fn is_long(&self) -> bool {
        self.workspace.workers > 1
    }

    pub fn workspace_bytes(&self) -> usize {
        self.workspace.bytes()
    }

    /// Computes the matmul, and calls `tile_done` exactly once for each element, soon after it is stored.
    ///
    /// # Safety
    /// `a`, `b` and `out` point to the first elements of the kernel's views, and `workspace` to
    /// [`Self::workspace_bytes`] bytes of any content. Nothing else uses `out` or the workspace meanwhile, except
    /// that `tile_done` may use its block. The CPU has the instruction set that the matmul was planned for.
    pub unsafe fn run(
        &self,
        a: *const u8,
        b: *const u8,
        out: *mut u8,
        workspace: *mut u8,
        threads: &ThreadPool,
        tile_done: &TileDone,
    ) {
        let Self { batch, m, n, k, blocking, .. } = *self;
        let span = blocking.span * self.engine.per_word;
        let [splits, row_blocks, column_blocks] =
            [k.div_ceil(span), m.div_ceil(blocking.rows), n.div_ceil(blocking.columns)];
        let blocks = splits * batch * row_blocks * column_blocks;
        let partials = self.workspace.shared(workspace);
        let (target, dtype) =
            if splits > 1 { (partials, self.out_dtype.widened()) } else { (out, self.out_dtype) };
        let block = |index: usize| {
            let (index, columns) = (index / column_blocks, piece(index % column_blocks, blocking.columns, n));
            let (index, rows) = (index / row_blocks, piece(index % row_blocks, blocking.rows, m));
            let (matrix, k) = (index % batch, piece(index / batch, span, k));
            let (a, b) = (a.wrapping_add(matrix * self.a.matrix), b.wrapping_add(matrix * self.b.matrix));
            Block {
                a,
                b,
                out: (target.wrapping_add(index * m * n * dtype.size()), dtype),
                matrix,
                rows,
                columns,
                k,
            }
        };

        let task = |task: usize, worker: usize, scratch: *mut u8| {
            let indices = piece(task, blocking.task_blocks, blocks);
            let mut current = block(indices.start);
            let mut reported = current.matrix * m + current.rows.start;
            for index in indices.clone() {
                // A worker usually goes on to the next task.
                let next = block((index + 1) % blocks);
                let mut finished_up_to = |row: usize| {
                    let at_end = index + 1 == indices.end && row == current.rows.end;
                    let rows = reported..current.matrix * m + row;
                    if splits == 1 && (at_end || rows.len() * current.columns.len() >= REPORTED_OUTPUTS) {
                        reported = rows.end;
                        tile_done(worker, rows, current.columns.clone());
                    }
                };
                // SAFETY: the block lies within the operands, and `scratch` is this worker's.
                unsafe { self.compute(&current, &next, scratch, &mut finished_up_to) };
                current = next;
            }
        };
        // SAFETY: each task writes its own blocks of the output or of the partial sums.
        unsafe { self.workspace.run(workspace, threads, blocks.div_ceil(blocking.task_blocks), &task) };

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

    /// Computes a block, and tells `finished_up_to` how far its rows have got. It fetches the start of `next`.
    unsafe fn compute(
        &self,
        block: &Block,
        next: &Block,
        scratch: *mut u8,
        finished_up_to: &mut dyn FnMut(usize),
    ) {
        let Self { engine, blocking: Blocking { depth, width, .. }, .. } = *self;
        let (depth, sums_bytes) = (depth * engine.per_word, STRIP * width * engine.word);
        let (out, dtype) = block.out;
        let front = |start: usize, size: usize, end: usize| start..end.min(start + size);
        for k in pieces(block.k.clone(), depth) {
            let (resume, last) = (k.start > block.k.start, k.end == block.k.end);
            let (next, next_k) = if last { (next, next.k.start) } else { (block, k.end) };
            let next_k = front(next_k, depth, next.k.end);
            // SAFETY: the columns and `k` lie within B.
            let b = unsafe { self.panels(&self.b.part(block.b, &block.columns, &k), scratch) };
            let mut sums = scratch.wrapping_add(self.sums);
            let mut ahead = Lookahead::default();
            let fetches_b_at = block.rows.len().div_ceil(STRIP).saturating_sub(STRIPS_AHEAD);
            for (strip, rows) in pieces(block.rows.clone(), STRIP).enumerate() {
                // SAFETY: the rows and `k` lie within A.
                let a = unsafe { self.strips.get(&self.a.part(block.a, &rows, &k), scratch) };
                ahead.a = if rows.end < block.rows.end {
                    self.a.part(block.a, &front(rows.end, STRIP, block.rows.end), &k).ahead()
                } else {
                    self.a.part(next.a, &front(next.rows.start, STRIP, next.rows.end), &next_k).ahead()
                };
                if strip == fetches_b_at {
                    ahead.b = self.b.part(next.b, &next.columns, &next_k).ahead();
                }
                for (panel, columns) in pieces(block.columns.clone(), width).enumerate() {
                    let out = out.wrapping_add((rows.start * self.n + columns.start) * dtype.size());
                    ahead.result = if resume || !last {
                        Ahead::new(sums.wrapping_add(sums_bytes), 1, sums_bytes, sums_bytes)
                    } else {
                        Ahead::new(out, rows.len(), self.n * dtype.size(), columns.len() * dtype.size())
                    };
                    let gemm = Gemm {
                        a,
                        rows: &self.strips.rows[..rows.len()],
                        steps: &self.strips.steps[..k.len().div_ceil(engine.per_word)],
                        adjacent: self.strips.adjacent(),
                        b: b.start.wrapping_add(panel * b.panel_stride),
                        b_stride: b.stride,
                        columns: columns.len(),
                        sums,
                        resume,
                        out: last.then_some((out, dtype)),
                        ahead: self.blocking.fetch_period.map(|period| (&ahead, period)),
                    };
                    // SAFETY: the tables describe the strip, and `sums` is reserved wherever it is used.
                    unsafe { engine.multiply(&gemm) };
                    sums = sums.wrapping_add(sums_bytes);
                }
                if last {
                    finished_up_to(rows.end);
                }
            }
        }
    }

    /// Where the microkernel finds a block of B.
    unsafe fn panels(&self, part: &Part, scratch: *mut u8) -> Panels {
        let (word, width) = (self.engine.word, self.blocking.width);
        let vectors = width / self.engine.lanes;
        let Some(offset) = self.packed_b else {
            return Panels {
                start: part.start.cast_mut(),
                stride: self.b.k,
                vectors,
                panel_stride: width * word,
            };
        };
        let (start, panel_stride) = (scratch.wrapping_add(offset), self.blocking.panel_bytes(word));
        let panels = Panels { start, stride: width * word, vectors, panel_stride };
        // SAFETY: the caller vouches for the part, and a block is reserved.
        unsafe { part.pack_by_step(self.engine, &panels) };
        panels
    }
}
