//! One of attention's matmuls, run by one thread for a block of queries and the keys that they see.

use std::ops::Range;

use super::{Block, Inner, KEY_ALIGNMENT};
use crate::backend::cpu::Isa;
use crate::backend::cpu::matmul::blocking::{MAX_DEPTH, STRIP};
use crate::backend::cpu::matmul::engine::Engine;
use crate::backend::cpu::matmul::operand::Operand;
use crate::backend::cpu::matmul::pack::{Panels, Rounding};
use crate::backend::cpu::matmul::panel::Gemm;
use crate::backend::cpu::matmul::strips::Strips;
use crate::backend::cpu::matmul::workspace::{CACHE_LINE, Workspace, pieces};
use crate::backend::cpu::memory::{Buffers, Pointer};
use crate::error::Result;
use crate::ir::DType;
use crate::kernel::{self, Extent, View};

pub(super) struct Product {
    engine: &'static Engine,
    /// The rows, the sum and the columns: what each runs over, and its whole size.
    axes: [(Extent, usize); 3],
    a: Operand,
    b: Operand,
    /// Of A, B and the result.
    places: [Place; 3],
    out_dtype: DType,
    out_stride: usize,
    strips: Strips,
    /// The columns of a panel of B, and the bytes from one to the next.
    width: usize,
    panel_bytes: usize,
    /// Offsets in a worker's part of the workspace; but a sum over queries lies among the totals.
    packed_b: usize,
    sums: usize,
    sums_stride: usize,
}

#[derive(Clone, Copy)]
enum Place {
    /// The first matrix, and the bytes to the next.
    Memory(Pointer, usize),
    /// An offset in a row of the block.
    Inner(usize),
}

impl Place {
    fn matrix(self, block: &Block) -> *mut u8 {
        match self {
            Self::Memory(start, stride) => start.at(block.matrix * stride),
            Self::Inner(offset) => block.origin.at(offset),
        }
    }
}

/// What all products of a kernel are planned with.
pub(super) struct Planner<'a> {
    pub kernel: &'a kernel::Attention,
    pub inner: &'a Inner,
    pub isa: Isa,
    pub buffers: &'a Buffers<'a>,
    /// The most queries in a block.
    pub rows: usize,
    pub workspace: Workspace,
    /// The size of the sums that go on from block to block of a matrix.
    pub totals_bytes: usize,
}

impl Planner<'_> {
    /// A view with the strides that it has here, and its place.
    fn locate(&self, view: &View) -> Result<(View, Place)> {
        let Some(&offset) = self.inner.offsets.get(&view.buffer) else {
            return Ok((
                view.clone(),
                Place::Memory(self.buffers.view(view)?, view.strides[0] * view.dtype.size()),
            ));
        };
        let mut view = view.clone();
        let queries = if view.strides[2] == 1 { 1 } else { 2 };
        view.strides[queries] = self.inner.pitch / view.dtype.size();
        Ok((view, Place::Inner(offset)))
    }

    pub fn product(&mut self, matmul: &kernel::Matmul) -> Result<Product> {
        let (engine, extents) = (Engine::new(self.isa, matmul.a.dtype), self.kernel.extents(matmul));
        let sizes = [matmul.a.shape[1], matmul.a.shape[2], matmul.b.shape[2]];
        let whole = View {
            offset: matmul.out.offset,
            ..View::dense(matmul.out.buffer, matmul.out.dtype, &matmul.out.shape)
        };
        let [(a, a_place), (b, b_place), (out, out_place)] =
            [self.locate(&matmul.a)?, self.locate(&matmul.b)?, self.locate(&whole)?];
        let [rows, k, columns] =
            [0, 1, 2].map(|axis| if extents[axis] == Extent::Queries { self.rows } else { sizes[axis] });
        let steps = k.div_ceil(engine.per_word);
        let depth = if extents[1] == Extent::Keys { steps.min(MAX_DEPTH) } else { steps };
        // A range of keys must start with a panel.
        let width = engine.panel_width(match extents[2] {
            Extent::Keys => KEY_ALIGNMENT,
            Extent::Queries | Extent::Features => columns,
        });
        // The spare step and line keep panels, and rows of sums, from sharing cache sets.
        let panel_bytes = (steps + 1) * width * engine.word;
        let spare = if extents[2] == Extent::Keys { CACHE_LINE } else { 0 };
        let sums_stride = columns.next_multiple_of(engine.lanes) * engine.word + spare;
        let sums = if extents[1] == Extent::Queries {
            let offset = self.totals_bytes;
            self.totals_bytes += (rows * sums_stride).next_multiple_of(CACHE_LINE);
            offset
        } else {
            self.workspace.reserve(if depth < steps { rows * sums_stride } else { 0 })
        };

        let (a, out_stride) = (Operand::new(&a, 1, 2), out.strides[1] * out.dtype.size());
        // The block has a zero after an odd number of keys.
        let fills_words = match extents[1] {
            Extent::Keys => matches!(a_place, Place::Inner(_)),
            Extent::Features => k.is_multiple_of(engine.per_word),
            Extent::Queries => false,
        };
        let packs = !(engine.reads_in_place(a.dtype) && a.along_k && fills_words);
        Ok(Product {
            strips: Strips::new(engine, a, packs, depth, [sums_stride, out_stride], &mut self.workspace),
            packed_b: self.workspace.reserve(columns.div_ceil(width) * panel_bytes),
            axes: [0, 1, 2].map(|axis| (extents[axis], sizes[axis])),
            b: Operand::new(&b, 2, 1),
            places: [a_place, b_place, out_place],
            out_dtype: out.dtype,
            engine,
            a,
            out_stride,
            width,
            panel_bytes,
            sums,
            sums_stride,
        })
    }
}

/// The methods need the kernel's regions to be alive, and the block to be of that kernel and the worker's own.
impl Product {
    fn sums_over_queries(&self) -> bool {
        self.axes[1].0 == Extent::Queries
    }

    /// Whether all blocks of a matrix have the same B.
    fn keeps_b(&self) -> bool {
        self.axes[1..].iter().all(|(extent, _)| *extent != Extent::Queries)
    }

    /// Comes before the first block of a matrix that a worker takes.
    pub unsafe fn start(&self, block: &Block) {
        if self.keeps_b() {
            // SAFETY: the caller's conditions.
            unsafe { self.pack_b(block, &(0..self.axes[1].1), &(0..self.axes[2].1)) }
        }
    }

    unsafe fn pack_b(&self, block: &Block, k: &Range<usize>, columns: &Range<usize>) {
        let Self { engine, width, .. } = *self;
        let panels = Panels {
            start: block.scratch.wrapping_add(self.packed_b),
            stride: width * engine.word,
            vectors: width / engine.lanes,
            panel_stride: self.panel_bytes,
        };
        // SAFETY: the part lies within B, and panels are reserved for the largest.
        unsafe { self.b.part(self.places[1].matrix(block), columns, k).pack_by_step(engine, &panels) }
    }

    pub unsafe fn run(&self, block: &Block) {
        let Self { engine, width, out_dtype, .. } = *self;
        let [all_rows, all_k, all_columns] = self.axes.map(|(extent, size)| match extent {
            Extent::Queries => block.queries.clone(),
            Extent::Keys => block.keys.clone(),
            Extent::Features => 0..size,
        });
        let (first_k, first_column) = if self.keeps_b() { (0, 0) } else { (all_k.start, all_columns.start) };
        if !self.keeps_b() {
            // SAFETY: the caller's conditions.
            unsafe { self.pack_b(block, &all_k, &all_columns) };
        }
        let (a, out) = (self.places[0].matrix(block), self.places[2].matrix(block));
        let sums_at = |row: usize, column: usize| row * self.sums_stride + column * engine.word;
        let goes_on = self.sums_over_queries();
        let sums = match goes_on {
            true => block.totals.wrapping_add(self.sums),
            false => {
                block.scratch.wrapping_add(self.sums).wrapping_sub(sums_at(all_rows.start, all_columns.start))
            }
        };
        let b_stride = width * engine.word;
        for k in pieces(all_k.clone(), self.strips.steps.len() * engine.per_word) {
            let b =
                block.scratch.wrapping_add(self.packed_b + (k.start - first_k) / engine.per_word * b_stride);
            let b = b.wrapping_add((all_columns.start - first_column) / width * self.panel_bytes);
            for rows in pieces(all_rows.clone(), STRIP) {
                // SAFETY: the rows and `k` lie within A.
                let a = unsafe { self.strips.get(&self.a.part(a, &rows, &k), block.scratch) };
                for (panel, columns) in pieces(all_columns.clone(), width).enumerate() {
                    let out =
                        out.wrapping_add(rows.start * self.out_stride + columns.start * out_dtype.size());
                    let gemm = Gemm {
                        a,
                        rows: &self.strips.rows[..rows.len()],
                        steps: &self.strips.steps[..k.len().div_ceil(engine.per_word)],
                        adjacent: self.strips.adjacent(),
                        b: b.wrapping_add(panel * self.panel_bytes),
                        b_stride,
                        columns: columns.len(),
                        sums: sums.wrapping_add(sums_at(rows.start, columns.start)),
                        resume: goes_on || k.start > all_k.start,
                        out: (!goes_on && k.end == all_k.end).then_some((out, out_dtype)),
                        ahead: None,
                    };
                    // SAFETY: the tables describe the strip, and `sums` is reserved wherever it is used.
                    unsafe { engine.multiply(&gemm) };
                }
            }
        }
    }

    /// Stores a sum over all queries, from `parts` of totals that lie `part_stride` apart, starting with the block's.
    pub unsafe fn finish(&self, block: &Block, parts: usize, part_stride: usize) {
        if self.sums_over_queries() {
            let total = Rounding {
                from: block.totals.wrapping_add(self.sums),
                from_stride: self.sums_stride,
                parts,
                part_stride,
                rows: self.axes[0].1,
                count: self.axes[2].1,
                to: self.places[2].matrix(block),
                to_stride: self.out_stride,
                dtype: self.out_dtype,
            };
            // SAFETY: the caller's conditions; all parts have been summed.
            unsafe { (self.engine.round)(&total) };
        }
    }
}
