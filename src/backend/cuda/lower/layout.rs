//! Decides how a loop's points are shared out among threads.
//!
//! A thread handles `width` neighbours on the last axis at once. If that axis is reduced they form a *chunk* of
//! one row; otherwise they belong to `width` rows, which count as one here. Neighbouring threads always take
//! neighbouring points of the last axis, so that memory access is coalesced.

use super::{MAX_THREADS, Target, VECTOR_BYTES, WARP, common_power_of_two};
use crate::kernel::{Access, Loop, Node, Ty};

/// More neighbours than this gain nothing and cost registers.
pub(super) const MAX_WIDTH: usize = 8;
/// The registers that a thread may fill with loaded values, results and running sums.
const REGISTER_BUDGET: usize = 96;
/// Nodes times width: bounds the code, and so the time to compile it.
const CODE_BUDGET: usize = 1024;
/// A shorter axis is not worth the code for a ragged end.
const MIN_RAGGED_LEN: usize = 64;
/// A thread should fold at least this many points by itself before it joins up with others.
const MIN_POINTS: usize = 4;
/// A block's share of a split row, in trips.
const MIN_TRIPS: usize = 4;

#[derive(Debug, Clone, Copy)]
pub(super) struct Layout {
    pub width: usize,
    /// Whether the last axis ends with fewer neighbours than that.
    pub ragged: bool,
    pub rows: usize,
    /// The length of a row.
    pub chunks: usize,
    /// Whether the last axis is reduced.
    pub along_rows: bool,
    /// The threads of a block, a power of two.
    pub threads: usize,
    /// The threads of a block that share a row, a power of two.
    pub lanes: usize,
    /// The blocks that share a row.
    pub splits: usize,
}

impl Layout {
    /// With the smallest block that suits the loop.
    pub fn new(body: &Loop, target: Target) -> Self {
        let width = width(body);
        let along_rows = body.reduced.last() == Some(&true);
        let axes = body.shape.iter().zip(&body.reduced);
        let row_len: usize = axes.filter(|(_, reduced)| **reduced).map(|(size, _)| size).product();
        let rows = body.len() / row_len;
        let last = body.shape.last().copied().unwrap_or(1);
        let packed = |points: usize| points / last * last.div_ceil(width);
        let (rows, chunks) = if along_rows { (rows, packed(row_len)) } else { (packed(rows), row_len) };
        let lanes = if along_rows {
            row_len.div_ceil(width.max(MIN_POINTS)).next_power_of_two().min(MAX_THREADS)
        } else if rows >= target.multiprocessors * 4 * MAX_THREADS {
            1
        } else {
            let side_by_side = rows.next_power_of_two().min(if width < 4 { WARP } else { WARP / 2 });
            row_len.div_ceil(MIN_POINTS).next_power_of_two().min(MAX_THREADS / side_by_side)
        };
        let threads = (rows.next_power_of_two() * lanes).clamp(WARP, MAX_THREADS);
        let ragged = !last.is_multiple_of(width);
        let mut layout = Self { width, ragged, rows, chunks, along_rows, threads, lanes, splits: 1 };
        let trips = chunks.div_ceil(lanes);
        if layout.tiles() < 2 * target.multiprocessors && trips >= 2 * MIN_TRIPS {
            layout.splits = (trips / MIN_TRIPS).min((4 * target.multiprocessors).div_ceil(layout.tiles()));
        }
        layout
    }

    /// The same in a block that may be larger. Threads that would idle join a row, so small loops share code.
    pub fn with_threads(self, threads: usize) -> Self {
        let spare =
            if self.chunks > 1 || self.along_rows { threads / self.rows.next_power_of_two() } else { 1 };
        Self { threads, lanes: self.lanes.max(spare), ..self }
    }

    pub fn rows_per_block(&self) -> usize {
        self.threads / self.lanes
    }

    /// The sets of rows that a block takes together.
    pub fn tiles(&self) -> usize {
        self.rows.div_ceil(self.rows_per_block())
    }

    pub fn blocks(&self) -> usize {
        self.tiles() * self.splits
    }

    /// Whether a thread has at most one chunk, and so can keep its values from one pass to the next.
    pub fn single_trip(&self) -> bool {
        self.chunks <= self.lanes && self.splits == 1
    }
}

/// Enough neighbours to fill the widest access of the narrowest operand, as far as the shape and registers allow.
fn width(body: &Loop) -> usize {
    let Some(last) = body.shape.len().checked_sub(1) else { return 1 };
    let accesses = || body.loads().chain(body.stores.iter().map(|store| &store.to));
    let contiguous = accesses().filter(|access| access.at.strides[last] == 1);
    let narrowest = contiguous.map(|access| access.dtype.size()).min().unwrap_or(VECTOR_BYTES);
    let registers = |ty| if matches!(ty, Ty::Int | Ty::F64) { 2 } else { 1 };
    let moving = |access: &&Access| access.at.strides[last] != 0;
    let streams: usize = accesses().filter(moving).map(|access| registers(Ty::of(access.dtype))).sum();
    let sums = body.nodes.iter().zip(body.types()).filter(|(node, _)| matches!(node, Node::Reduce(..)));
    let sums: usize = sums.map(|(_, ty)| 2 * registers(ty)).sum();
    let affordable = (REGISTER_BUDGET / (streams + sums).max(1)).min(CODE_BUDGET / body.nodes.len()).max(1);
    let width = common_power_of_two(MAX_WIDTH, [VECTOR_BYTES / narrowest, 1 << affordable.ilog2()]);
    // A ragged end pays only if some rows start where a wide access can.
    let is_aligned = |Access { at, .. }: &Access| {
        let rows = &at.strides[..last];
        let moves = last == 0 || rows.iter().any(|&stride| stride != 0);
        at.strides[last] == 1 && moves && rows.iter().chain([&at.offset]).all(|step| step % width == 0)
    };
    let may_be_ragged = body.shape[last] >= MIN_RAGGED_LEN && accesses().any(is_aligned);
    if may_be_ragged { width } else { common_power_of_two(width, [body.shape[last]]) }
}
