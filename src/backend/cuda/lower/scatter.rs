//! Scatter-add with no floating-point atomics.

use super::{Call, Lowering, MAX_THREADS, WARP, int};
use crate::error::Result;
use crate::ir::DType;
use crate::kernel::ScatterAdd;

const FILE: &str = include_str!("../kernels/scatter.cu");

impl Lowering {
    pub(super) fn scatter_add(&mut self, ScatterAdd { index, updates, out }: &ScatterAdd) -> Result<()> {
        let (count, rows, inner) = (index.len(), out.shape[1], out.shape[2]);
        // A warp may count a little past the end of an axis.
        int(count.max(rows).max(inner) + MAX_THREADS, "the longest axis of a scatter")?;
        let shape = &format!("{{{count}, {rows}, {inner}}}");
        let spans = self.scratch(DType::Int32, &[rows, 2]);
        self.map(&spans, 0)?;
        self.call(Call {
            file: FILE,
            function: "find_spans",
            options: &[],
            shape,
            threads: count,
            views: &[&spans, index],
            numbers: &[],
        })?;
        let width = self.vector_width(inner, &[updates, out]);
        self.call(Call {
            file: FILE,
            function: "scatter_add",
            options: &[&width],
            shape,
            threads: out.shape[0] * rows * (inner / width).next_multiple_of(WARP),
            views: &[out, updates, index, &spans],
            numbers: &[],
        })
    }
}
