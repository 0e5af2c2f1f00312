//! What a device asks of the plans that it is to run.

use super::Attention;

#[derive(Debug, Clone, Copy)]
pub(crate) struct Tuning {
    /// Whether the device has a kernel for this attention, whose mask is not surveyed yet.
    pub runs_attention: fn(&Attention) -> bool,
    /// An output layer runs in blocks of at least this many rows.
    pub fewest_block_rows: usize,
    /// Half-precision matmuls of at least this many multiplications get rows that are aligned for tensor cores.
    pub pads_from: Option<usize>,
}

impl Tuning {
    /// For a device with only the kernels that all must have.
    pub const PLAIN: Self = Self { runs_attention: |_| false, fewest_block_rows: 256, pads_from: None };
    pub const CPU: Self = Self { runs_attention: |_| true, ..Self::PLAIN };
}
