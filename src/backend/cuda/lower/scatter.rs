//! Scatter-add with no floating-point atomics.

use super::{Call, Lowering, MAX_THREADS, WARP, int};
use crate::error::Result;
use crate::ir::DType;
use crate::kernel::ScatterAdd;

const FILE: &str = include_str!("../kernels/scatter.cu");
/// With fewer indices than this, one warp soon has added them all.
const FEWEST_TO_SPLIT: usize = 512;

impl Lowering {
    pub(super) fn scatter_add(&mut self, ScatterAdd { index, updates, out }: &ScatterAdd) -> Result<()> {
        let (count, [outer, rows, inner]) = (index.len(), [0, 1, 2].map(|axis| out.shape[axis]));
        // No warp then adds more than twice the root of the count in turn, and partial sums are half the updates.
        let (parts, frequent) = (count.isqrt(), 2 * count.isqrt());
        let slots = if count < FEWEST_TO_SPLIT { 0 } else { rows.min(count / frequent) };
        // A warp may count a little past the end of an axis.
        int((count + parts).max(rows).max(inner) + 8 * MAX_THREADS, "the longest axis of a scatter")?;
        let shape = &format!("{{{count}, {rows}, {inner}, {parts}, {frequent}, {slots}}}");
        let zeros = self.scratch(DType::Int32, &[4 * rows + 1 + slots]);
        self.map(&zeros, 0)?;
        let (survey, owners) = (zeros.sliced(0, 0, 4 * rows, 1), zeros.sliced(0, 4 * rows, 1 + slots, 1));
        let partial = self.scratch(out.dtype.widened(), &[outer, slots, parts, inner]);
        let width = self.vector_width(inner, &[updates, out]);
        let per_row = (inner / width).next_multiple_of(WARP);
        let call = Call {
            file: FILE,
            function: "find_rows",
            options: &[],
            shape,
            threads: count,
            views: &[&survey, &owners, index],
            numbers: &[],
        };
        self.call(call)?;
        let options: &[&dyn std::fmt::Display] = &[&width];
        if slots > 0 {
            let (threads, views) = (outer * slots * parts * per_row, &[&partial, updates, index, &owners]);
            self.call(Call { function: "sum_parts", options, threads, views, ..call })?;
        }
        let (threads, views) = (outer * rows * per_row, &[out, updates, index, &survey, &partial]);
        self.call(Call { function: "scatter_add", options, threads, views, ..call })
    }
}
