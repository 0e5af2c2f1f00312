//! What a device asks of the plans that it is to run.

use super::Attention;

#[derive(Debug, Clone, Copy)]
pub(crate) struct Tuning {
    /// Whether the device has a kernel for this attention, whose mask is not surveyed yet.
    pub runs_attention: fn(&Attention) -> bool,
    /// Whether the matmuls at the end of an attention may have epilogues.
    pub attention_epilogues: bool,
    /// Whether the device multiplies fp8 under one scale for each tensor.
    pub multiplies_fp8: bool,
    /// A loop computes an element again for itself, to save storing it, if that takes at most this much arithmetic.
    pub most_repeated_operations: usize,
    /// An output layer is not cut into blocks of rows that are smaller than this.
    pub fewest_block_bytes: usize,
    /// Half-precision matmuls of at least this many multiplications get rows that are aligned for tensor cores.
    pub pads_from: Option<usize>,
}

impl Tuning {
    /// For a device with only the kernels that all must have.
    pub const PLAIN: Self = Self {
        runs_attention: |_| false,
        attention_epilogues: false,
        multiplies_fp8: false,
        most_repeated_operations: 10,
        fewest_block_bytes: 0,
        pads_from: None,
    };
    pub const CPU: Self = Self { runs_attention: |_| true, ..Self::PLAIN };
}
