//! Pooling and its gradient.

use super::{Call, Lowering, int};
use crate::error::Result;
use crate::ir::DType;
use crate::kernel::{Pool, PoolAxis, PoolKind, View};

impl Lowering {
    pub(super) fn pool(&mut self, pool: &Pool) -> Result<()> {
        let Pool { x, y, .. } = pool;
        match (pool.kind, &pool.x_grad) {
            (PoolKind::Max, None) => self.call_pool(pool, "pool", "Largest", &[y, x]),
            (PoolKind::Average { .. }, None) => self.call_pool(pool, "pool", "Average", &[y, x]),
            (PoolKind::Average { .. }, Some(x_grad)) => {
                self.call_pool(pool, "pool_gradient", "Average", &[x_grad, y])
            }
            (PoolKind::Max, Some(x_grad)) => {
                // Each window is searched once, not once for every cell in it.
                let winners = self.scratch(DType::Int32, &y.shape);
                self.call_pool(pool, "pool", "Winners", &[&winners, x])?;
                self.call_pool(pool, "pool_gradient", "Largest", &[x_grad, y, &winners])
            }
        }
    }

    /// The first view is the one written.
    fn call_pool(&mut self, pool: &Pool, function: &'static str, kind: &str, views: &[&View]) -> Result<()> {
        let width = self.vector_width(pool.x.shape[3], &views[..2]);
        self.call(Call {
            file: include_str!("../kernels/pool.cu"),
            function,
            options: &[&width, &kind],
            shape: &shape(pool)?,
            threads: views[0].len() / width,
            views,
            numbers: &[],
        })
    }
}

/// A `PoolShape` of `pool.cu`.
fn shape(pool: &Pool) -> Result<String> {
    let mut area = 1usize;
    let [down, across] = [0, 1].map(|axis| {
        let (inputs, outputs) = (pool.x.shape[axis + 1], pool.y.shape[axis + 1]);
        let (size, stride, before, after) = match pool.axes[axis] {
            PoolAxis::Sliding { size, stride, pad_before, pad_after } => {
                (size, stride, pad_before, pad_after)
            }
            PoolAxis::Adaptive => (0, 1, 0, 0),
        };
        area = area.saturating_mul((before + inputs + after).max(outputs * stride + size));
        format!("{{{inputs}, {outputs}, {size}, {stride}, {before}, {after}}}")
    });
    int(area, "the padded area of an image")?;
    let channels = int(pool.x.shape[3], "the number of channels")?;
    let exclusive = pool.kind == PoolKind::Average { exclusive: true };
    Ok(format!("{{{down}, {across}, {channels}, {exclusive}}}"))
}
