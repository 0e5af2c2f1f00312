//! What lowering makes and the later stages edit: kernels over buffers that are each written once.

use super::IndexCheck;
use crate::ir::Role;
use crate::kernel::{Buffer, BufferId, Collective, Kernel, Loop, View};

/// A step of a program, before its order and memory are decided.
///
/// `tasks` is always in an order that could run. No task reads a [`Storage::New`] buffer, and whatever reads
/// a [`Storage::Old`] one comes no later than the task that writes its variable's new value.
#[derive(Debug, Default)]
pub(crate) struct Work {
    pub buffers: Vec<Buffer>,
    /// For each buffer.
    pub storage: Vec<Storage>,
    pub tasks: Vec<Task>,
    /// What the host writes before a step: this rank's random key, that of all ranks, and each data variable.
    pub keys: Vec<BufferId>,
    pub feeds: Vec<BufferId>,
    /// Row-major.
    pub fetches: Vec<View>,
    pub checks: Vec<IndexCheck>,
    /// The state variables whose values ops read.
    pub reads_state: Vec<usize>,
    /// The state variables that are written only if a condition holds.
    pub may_keep_state: Vec<usize>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Storage {
    Scratch,
    Constant,
    /// The state variable with this index, as the step finds it. The buffer has that index too.
    Old(usize),
    /// The same memory, as the step leaves it.
    New(usize),
}

impl Storage {
    /// For a buffer that is no state.
    pub fn of_temporary(buffer: &Buffer) -> Self {
        if buffer.constant.is_some() { Self::Constant } else { Self::Scratch }
    }

    pub fn is_scratch(self) -> bool {
        self == Self::Scratch
    }
}

#[derive(Debug, Clone)]
pub(crate) struct Task {
    pub kernel: Kernel,
    /// A buffer of one bool, without which the kernel writes nothing.
    pub guard: Option<BufferId>,
    /// The types of the ops that it does work for, each once.
    pub ops: Vec<String>,
    /// A variable that it computes.
    pub variable: String,
    pub role: Role,
    /// It can wait for the end of the step, where the loops of all parameters run together.
    pub in_update: bool,
}

impl Work {
    /// For each buffer, whether the host or a later step needs it.
    pub fn results(&self) -> Vec<bool> {
        let mut kept: Vec<bool> = self.storage.iter().map(|place| matches!(place, Storage::New(_))).collect();
        let checks = self.checks.iter().map(|check| check.first_bad);
        self.fetches.iter().map(|view| view.buffer).chain(checks).for_each(|buffer| kept[buffer.0] = true);
        kept
    }

    /// For each buffer of a state variable that the step writes, its other buffer.
    pub fn partners(&self) -> Vec<Option<BufferId>> {
        let mut partners = vec![None; self.buffers.len()];
        for (id, storage) in self.storage.iter().enumerate() {
            if let Storage::New(var) = *storage {
                (partners[id], partners[var]) = (Some(BufferId(var)), Some(BufferId(id)));
            }
        }
        partners
    }

    /// For each buffer, how many stores and kernels write a part of it.
    pub fn store_counts(&self) -> Vec<usize> {
        let mut counts = vec![0; self.buffers.len()];
        self.tasks.iter().flat_map(|task| task.kernel.writes()).for_each(|buffer| counts[buffer.0] += 1);
        counts
    }

    pub fn bytes(&self, buffer: BufferId) -> usize {
        let Buffer { dtype, len, .. } = self.buffers[buffer.0];
        len.saturating_mul(dtype.size())
    }
}

impl Task {
    /// The buffers that it reads, its guard included, with repeats.
    pub fn reads(&self) -> impl Iterator<Item = BufferId> {
        self.kernel.reads().chain(self.guard)
    }

    /// The kernel, if it is a single loop.
    pub fn body(&self) -> Option<&Loop> {
        if let Kernel::Loop(body) = &self.kernel { Some(body) } else { None }
    }

    pub fn collective(&self) -> Option<&Collective> {
        if let Kernel::Collective(collective) = &self.kernel { Some(collective) } else { None }
    }

    /// Records that it now also does the work of these ops.
    pub fn absorb_names(&mut self, ops: &[String]) {
        for op in ops {
            if !self.ops.contains(op) {
                self.ops.push(op.clone());
            }
        }
    }

    pub fn label(&self) -> String {
        const MOST_NAMES: usize = 6;
        let more = if self.ops.len() > MOST_NAMES { "+..." } else { "" };
        format!("{}{more} -> {}", self.ops[..self.ops.len().min(MOST_NAMES)].join("+"), self.variable)
    }
}
