//! Turns a block and the shapes of its data into kernels in an order, with a place for every buffer.
//!
//! [`lower`] gives the kernels of each op as they are; [`Plan::new`] optimises them. Nothing here knows a device.

mod checks;
mod display;
mod fusion;
mod graph;
mod known;
mod lower;
mod memory;
mod needed;
mod order;
mod prune;
mod rematerialize;
mod runnable;
mod state;
#[cfg(test)]
mod tests;
mod work;

pub(crate) use checks::{BadIndex, IndexCheck};
pub(crate) use lower::lower;
pub(crate) use memory::{Memory, Place};
pub(crate) use needed::Needed;
pub(crate) use runnable::{Blocked, Obstacles, blocked, drop_obstacles, has_obstacles};
pub(crate) use state::State;
pub(crate) use work::{Storage, Task, Work};

use crate::kernel::Dispatch;

/// How to plan. No choice changes a rounding.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Options {
    pub fusion: bool,
    /// Whether fusion may make attention one kernel, which the device must then have.
    pub attention: bool,
    /// Whether activations are computed again in the backward pass, to save memory.
    pub recompute: bool,
    /// Every buffer gets an allocation of its own and of its exact size, so that a stray access shows.
    pub exact_allocations: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self { fusion: true, attention: true, recompute: false, exact_allocations: false }
    }
}

/// One step of a program, ready for a device.
#[derive(Debug)]
pub(crate) struct Plan {
    /// Its tasks are in the order they run.
    pub work: Work,
    pub memory: Memory,
}

impl Plan {
    pub fn new(mut work: Work, options: Options) -> Self {
        prune::prune(&mut work);
        let graph = if options.fusion {
            fusion::fuse(&mut work, options.attention)
        } else {
            graph::Graph::take(&mut work)
        };
        work.tasks = order::order(&work, graph, options.fusion);
        if options.recompute {
            rematerialize::rematerialize(&mut work);
        }
        let memory = Memory::plan(&work, !options.exact_allocations);
        Self { work, memory }
    }

    pub fn dispatches(&self) -> Vec<Dispatch> {
        let dispatch =
            |task: &Task| Dispatch { kernel: task.kernel.clone(), guard: task.guard, label: task.label() };
        self.work.tasks.iter().map(dispatch).collect()
    }

    /// The state variables that a step may write.
    pub fn written_state(&self) -> impl Iterator<Item = usize> {
        self.work.storage.iter().filter_map(|storage| match storage {
            Storage::New(var) => Some(*var),
            _ => None,
        })
    }
}
