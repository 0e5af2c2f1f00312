//! Attention, a block of queries at a time: matmuls fill the block, the loop runs over it, and matmuls use it.
//!
//! The block holds whole rows, so the softmax is the plan's own loop, with all its roundings. A task has a head, or
//! every so many of its blocks where the heads do not share out evenly.

mod product;

use std::ops::Range;

use self::product::{Planner, Product};
use super::loops::{BlockLoop, Tile};
use super::matmul::engine::even_share;
use super::matmul::workspace::{CACHE_LINE, Workspace, piece};
use super::memory::{Buffers, Pointer};
use super::{Context, Isa};
use crate::collections::HashMap;
use crate::error::Result;
use crate::kernel::{self, Affine, BufferId, Loop};

/// The most queries in a block. More would waste work on the diagonal, and fewer would reuse the keys too little.
const MOST_ROWS: usize = 96;
/// A block's keys start at a multiple of this, which every panel's width divides.
const KEY_ALIGNMENT: usize = 64;
/// They end at a multiple of this, which every vector's length divides, or at the last.
const KEY_STEP: usize = 16;
/// Rows of up to this many keys are too short to be run one by one.
const SHORT_ROW: usize = 256;

pub(super) struct Attention {
    /// The batch, the queries and the keys.
    shape: [usize; 3],
    rows: usize,
    before: Vec<Product>,
    body: BlockLoop,
    after: Vec<Product>,
    mask: Option<Mask>,
    /// The offset and the element size of each inner tensor that the body stores.
    stored: Vec<(usize, usize)>,
    pitch: usize,
    /// How many matrices are a task each, and how many tasks share each of the rest.
    whole: usize,
    parts: usize,
    workspace: Workspace,
    /// Offsets in a worker's part of the workspace.
    block: usize,
    totals: usize,
    totals_bytes: usize,
}

struct Mask {
    keys: Pointer,
    /// Where a row of the body, whose axes these are, finds its three numbers.
    at: Affine,
    shape: Vec<usize>,
    plain: BlockLoop,
}

/// How the inner tensors share a row of the block. What the body stores takes the place of what it loads.
struct Inner {
    offsets: HashMap<BufferId, usize>,
    /// The bytes from row to row.
    pitch: usize,
}

/// What a worker is at.
struct Block {
    matrix: usize,
    queries: Range<usize>,
    keys: Range<usize>,
    /// Where the row of the matrix's first query would lie, were the block that long.
    origin: Pointer,
    totals: *mut u8,
    /// The worker's part of the workspace.
    scratch: *mut u8,
}

impl Inner {
    fn new(kernel: &kernel::Attention) -> Self {
        let keys = kernel.shape()[2].next_multiple_of(KEY_ALIGNMENT);
        // No offset is 0, which a loop would take for no address.
        let (mut offsets, mut end, mut free) = (HashMap::default(), CACHE_LINE, Vec::new());
        let mut append = |size: usize| {
            end += keys * size;
            end - keys * size
        };
        for out in kernel.before.iter().map(|matmul| &matmul.out) {
            let offset = append(out.dtype.size());
            offsets.insert(out.buffer, offset);
            free.push((offset, out.dtype.size()));
        }
        // A matmul may take a result as it is, which then must stay.
        free.retain(|(offset, _)| kernel.inner_stores().all(|to| offsets.get(&to.buffer) != Some(offset)));
        for to in kernel.inner_stores() {
            offsets.entry(to.buffer).or_insert_with(|| {
                let reused = free.iter().position(|&(_, size)| size == to.dtype.size());
                reused.map_or_else(|| append(to.dtype.size()), |index| free.remove(index).0)
            });
        }
        // An odd number of cache lines, so that rows fall into different cache sets.
        Self { offsets, pitch: end.next_multiple_of(CACHE_LINE) | CACHE_LINE }
    }

    fn compile(&self, body: &Loop, isa: Isa, buffers: &Buffers) -> Result<BlockLoop> {
        let (mut body, keys) = (body.clone(), body.shape[body.shape.len() - 1]);
        for access in body.accesses_mut() {
            if self.offsets.contains_key(&access.buffer) {
                let (pitch, rows) = (self.pitch / access.dtype.size(), access.at.strides.len() - 1);
                access.at.strides[..rows].iter_mut().for_each(|stride| *stride = *stride / keys * pitch);
            }
        }
        BlockLoop::new(&body, isa, buffers, &self.offsets)
    }
}

impl Attention {
    pub fn new(kernel: &kernel::Attention, isa: Isa, threads: usize, buffers: &Buffers) -> Result<Self> {
        let (shape @ [batch, queries, keys], inner) = (kernel.shape(), Inner::new(kernel));
        // A multiple of every tile's height.
        let rows = even_share(queries, MOST_ROWS).next_multiple_of(24).min(queries);
        let workspace = Workspace::new(threads, batch * queries * keys * 4);
        let mut planner = Planner { kernel, inner: &inner, isa, buffers, rows, workspace, totals_bytes: 0 };
        let mut plan =
            |matmuls: &[kernel::Matmul]| matmuls.iter().map(|it| planner.product(it)).collect::<Result<_>>();
        let (before, after) = (plan(&kernel.before)?, plan(&kernel.after)?);
        let Planner { mut workspace, totals_bytes, .. } = planner;

        let workers = workspace.workers;
        let shared = if batch >= 8 * workers { 0 } else { batch % workers };
        let most_parts = (4 * workers / shared.max(1)).min(queries.div_ceil(rows));
        let time = |parts: usize| (shared * parts).div_ceil(workers) as f64 / parts as f64;
        let parts = (1..=most_parts).min_by(|&a, &b| time(a).total_cmp(&time(b))).unwrap_or(1);
        let whole = if parts == 1 { batch } else { batch - shared };
        workspace.reserve_shared((batch - whole) * parts * totals_bytes);

        let mask = |kernel::Mask { keys, plain, .. }: &kernel::Mask| {
            let (at, shape) = (Affine { offset: 0, strides: keys.strides.clone() }, keys.shape.clone());
            Ok(Mask { keys: buffers.view(keys)?, at, shape, plain: inner.compile(plain, isa, buffers)? })
        };
        Ok(Self {
            body: inner.compile(&kernel.body, isa, buffers)?,
            mask: kernel.mask.as_ref().map(mask).transpose()?,
            stored: kernel.inner_stores().map(|to| (inner.offsets[&to.buffer], to.dtype.size())).collect(),
            pitch: inner.pitch,
            block: workspace.reserve(rows * inner.pitch),
            totals: workspace.reserve(totals_bytes),
            shape,
            rows,
            before,
            after,
            whole,
            parts,
            workspace,
            totals_bytes,
        })
    }

    pub fn is_long(&self) -> bool {
        self.workspace.workers > 1
    }

    pub fn workspace_bytes(&self) -> usize {
        self.workspace.bytes()
    }

    pub fn scratch_bytes(&self) -> usize {
        self.body.scratch_bytes().max(self.mask.as_ref().map_or(0, |mask| mask.plain.scratch_bytes()))
    }

    /// The regions must be alive, and the context must have the workspace and scratch memory asked for.
    pub unsafe fn run(&self, context: &Context) {
        let Self { shape: [batch, ..], whole, parts, totals_bytes, .. } = *self;
        let (memory, threads) = (context.workspace.at(0), context.threads);
        let block = |matrix: usize, totals: *mut u8, scratch: *mut u8| Block {
            matrix,
            queries: 0..0,
            keys: 0..0,
            origin: Pointer::NULL,
            totals,
            scratch,
        };
        let partial = |task: usize| self.workspace.shared(memory).wrapping_add(task * totals_bytes);
        // SAFETY: the caller's conditions. Tasks have rows and totals of their own, and each total is stored once.
        unsafe {
            let finish =
                |block: &Block, parts| self.after.iter().for_each(|it| it.finish(block, parts, totals_bytes));
            self.workspace.run(memory, threads, whole, &|matrix, worker, scratch| {
                let mut block = block(matrix, scratch.add(self.totals), scratch);
                self.run_blocks(&mut block, 0, 1, context.scratch(worker));
                finish(&block, 1);
            });
            self.workspace.run(memory, threads, (batch - whole) * parts, &|task, worker, scratch| {
                let mut block = block(whole + task / parts, partial(task), scratch);
                self.run_blocks(&mut block, task % parts, parts, context.scratch(worker));
            });
            self.workspace.run(memory, threads, batch - whole, &|index, _, scratch| {
                finish(&block(whole + index, partial(index * parts), scratch), parts);
            });
        }
    }

    /// Runs every `step`th block of a matrix. They are interleaved since a causal mask makes later ones longer.
    unsafe fn run_blocks(&self, block: &mut Block, first: usize, step: usize, registers: Pointer) {
        let [_, queries, keys] = self.shape;
        let mut seen = [const { (0..0, false) }; MOST_ROWS];
        // SAFETY: the caller vouches for the block's memory, and the ranges lie within the matrix.
        unsafe {
            block.totals.write_bytes(0, self.totals_bytes);
            self.before.iter().chain(&self.after).for_each(|product| product.start(block));
            for index in (first..queries.div_ceil(self.rows)).step_by(step) {
                block.queries = piece(index, self.rows, queries);
                let start = block.scratch.add(self.block);
                block.origin = Pointer::new(start.wrapping_sub(block.queries.start * self.pitch));
                let (row, seen) =
                    (block.matrix * queries + block.queries.start, &mut seen[..block.queries.len()]);
                for (row, seen) in (row..).zip(&mut *seen) {
                    *seen = self.mask.as_ref().map_or((0..keys, false), |mask| mask.row(row, keys));
                }
                let (from, to) =
                    seen.iter().fold((keys, 0), |(from, to), (it, _)| (from.min(it.start), to.max(it.end)));
                block.keys = from - from % KEY_ALIGNMENT..to.next_multiple_of(KEY_STEP).min(keys);

                self.before.iter().for_each(|product| product.run(block));
                self.run_body(block, row, seen, registers);
                self.after.iter().for_each(|product| product.run(block));
            }
        }
    }

    /// `first` is the block's first row of the loop.
    unsafe fn run_body(
        &self,
        block: &Block,
        first: usize,
        seen: &mut [(Range<usize>, bool)],
        registers: Pointer,
    ) {
        let plain = self.mask.as_ref().map(|mask| &mask.plain).filter(|_| {
            let are_alike = seen.iter().all(|row| *row == seen[0]);
            seen.iter().all(|(_, is_plain)| *is_plain) && (are_alike || block.keys.len() > SHORT_ROW)
        });
        if plain.is_none() {
            seen.fill((block.keys.clone(), false));
        }
        let start = block.origin.plus(block.queries.start * self.pitch);
        let origin = Pointer::new(start.at::<u8>(0).wrapping_sub(first * self.pitch));
        let areas = seen.chunk_by(|a, b| a == b).scan(first, |row, rows| {
            let keys = &rows[0].0;
            *row += rows.len();
            Some(Tile { row: *row - rows.len(), column: keys.start, height: rows.len(), width: keys.len() })
        });
        // SAFETY: the areas lie within the block, whose rows have room for an even number of keys.
        unsafe {
            plain.unwrap_or(&self.body).run(areas, origin, registers);
            for (row, (keys, _)) in seen.iter().enumerate() {
                for gap in [block.keys.start..keys.start, keys.end..block.keys.end.next_multiple_of(2)] {
                    for &(offset, size) in self.stored.iter().filter(|_| !gap.is_empty()) {
                        start
                            .at::<u8>(row * self.pitch + offset + gap.start * size)
                            .write_bytes(0, gap.len() * size);
                    }
                }
            }
        }
    }
}

impl Mask {
    /// The keys that a row sees, which are at least one of `keys`, and whether it is plain. The regions must be alive.
    unsafe fn row(&self, row: usize, keys: usize) -> (Range<usize>, bool) {
        // SAFETY: the view was checked, and has three numbers for each row.
        let [start, end, is_plain] =
            unsafe { *self.keys.at::<i32>(self.at.locate(&self.shape, 3 * row)).cast::<[i32; 3]>() };
        let start = (start as usize).min(keys - 1);
        (start..(end as usize).clamp(start + 1, keys), is_plain != 0)
    }
}
