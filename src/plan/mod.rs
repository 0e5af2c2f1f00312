//! Turns a block and the shapes of its data into kernels in an order, with a place for every buffer.
//!
//! [`lower`] gives the kernels of each op as they are; [`Plan::new`] optimises them. Nothing here knows a device.

mod checks;
mod display;
mod epilogues;
mod fusion;
mod graph;
mod known;
mod lower;
mod memory;
mod needed;
mod order;
mod padding;
mod prune;
mod rematerialize;
mod runnable;
mod stash;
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

use crate::kernel::{Dispatch, Tuning};

/// How to plan. No choice changes a rounding.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Options {
    pub fusion: bool,
    /// If there is none, an engine takes its device's, and a plan by itself the CPU's.
    pub tuning: Option<Tuning>,
    /// Whether activations are computed again in the backward pass, to save memory.
    pub recompute: bool,
    /// Every buffer gets an allocation of its own and of its exact size, so that a stray access shows.
    pub exact_allocations: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self { fusion: true, tuning: None, recompute: false, exact_allocations: false }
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
        let tuning = options.tuning.unwrap_or(Tuning::CPU);
        prune::prune(&mut work);
        let graph = if options.fusion {
            fusion::fuse(&mut work, tuning)
        } else {
            stash::stash(&mut work);
            graph::Graph::take(&mut work)
        };
        work.tasks = order::order(&work, graph, options.fusion);
        if options.recompute {
            rematerialize::rematerialize(&mut work);
        }
        if tuning.attention_epilogues {
            epilogues::attach(&mut work);
        }
        if let Some(least) = tuning.pads_from {
            padding::pad(&mut work, least);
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
