//! The kernel that all ranks of a data-parallel run take part in.

use std::collections::HashMap;

use super::{Dispatch, Kernel, View};

/// Gives `out`, on every rank, what `exchange` makes of all ranks' `input`. A process on its own copies it.
///
/// It may go on while later dispatches run, until one of them reads `out`. Its guard must hold on all ranks or on none.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Collective {
    pub exchange: Exchange,
    /// Dense.
    pub input: View,
    /// Dense, and of the input's type. It lies exactly where the input does, or apart from it.
    pub out: View,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Exchange {
    Sum,
    /// As for `Min`, a NaN may win or be dropped.
    Max,
    Min,
    /// The values of this rank.
    Broadcast(usize),
}

/// For each dispatch, how many of the executable's collectives must be over before it starts. They end in their order.
pub(crate) fn awaited_collectives(dispatches: &[Dispatch]) -> Vec<usize> {
    let (mut numbers, mut awaited) = (HashMap::new(), 0);
    let count = |dispatch: &Dispatch| {
        let reads = dispatch.kernel.reads().chain(dispatch.guard);
        awaited = reads.filter_map(|buffer| numbers.get(&buffer).copied()).fold(awaited, usize::max);
        if let Kernel::Collective(collective) = &dispatch.kernel {
            numbers.insert(collective.out.buffer, numbers.len() + 1);
        }
        awaited
    };
    dispatches.iter().map(count).collect()
}
