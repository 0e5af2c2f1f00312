//! Removes sweeps over memory. Only [`softmax`] changes a bit of any result, by the order of its sums
//! and, on CUDA, by where attention rounds its weights.
//!
//! Where a store and its load vanish, a rounding takes their place. A loop that reduces keeps the order of its
//! axes and the rows that it folds, so its sums are taken in the same order.

mod embed;
mod merge;
mod nodes;
mod recompute;
mod repeats;
mod scalars;
mod softmax;
mod splice;

use super::graph::Graph;
use super::prune::{prune, tidy};
use super::stash::stash;
use super::work::Work;
use crate::ir::Role;
use crate::kernel::{BufferId, Kernel, Tuning};

/// Beyond these a loop would spill registers on a GPU, and outgrow the first-level cache on a CPU.
const MOST_NODES: usize = 160;
const MOST_OPERANDS: usize = 24;

/// Takes the tasks out of `work`, and returns fewer that do the same.
pub(super) fn fuse(work: &mut Work, tuning: Tuning) -> Graph {
    for task in &mut work.tasks {
        if let Kernel::Loop(body) = &mut task.kernel {
            *body = nodes::simplified(body);
            tidy(body);
        }
    }
    repeats::share_repeats(work);
    prune(work);
    stash(work);
    softmax::fuse_chains(work, tuning);
    recompute::recompute(work, tuning.most_repeated_operations);
    prune(work);
    spread_guards(work);
    mark_update(work);
    let mut graph = Graph::take(work);
    merge::merge(work, &mut graph);
    graph
}

/// Guards each map whose results only guarded loops use, so that it can merge with them.
///
/// Reductions and single numbers stay free of the guard: they can then run beside the loops that compute it.
fn spread_guards(work: &mut Work) {
    let mut written_at = vec![0; work.buffers.len()];
    for (index, task) in work.tasks.iter().enumerate() {
        task.kernel.writes().for_each(|buffer| written_at[buffer.0] = index);
    }
    // For each buffer that is needed, the guard that all its readers have, if they agree on one.
    let mut needed_under: Vec<Option<Option<BufferId>>> =
        work.results().into_iter().map(|kept| kept.then_some(None)).collect();
    for (index, task) in work.tasks.iter_mut().enumerate().rev() {
        if task.guard.is_none()
            && task.body().is_some_and(|body| body.len() > 1 && !body.reduced.contains(&true))
        {
            let guards = task.kernel.writes().filter_map(|buffer| needed_under[buffer.0]);
            let shared = guards.reduce(|a, b| a.filter(|_| a == b)).flatten();
            task.guard = shared.filter(|guard| written_at[guard.0] < index);
        }
        for buffer in task.kernel.reads() {
            let agrees = needed_under[buffer.0].is_none_or(|guard| guard == task.guard);
            needed_under[buffer.0] = Some(task.guard.filter(|_| agrees));
        }
        task.guard.into_iter().for_each(|guard| needed_under[guard.0] = Some(None));
    }
}

/// Marks the loops that can wait for the end of the step, where those of all parameters run together.
fn mark_update(work: &mut Work) {
    let start = work.tasks.iter().position(|task| task.role == Role::Optimize).unwrap_or(usize::MAX);
    let mut needed_early = vec![false; work.buffers.len()];
    for (index, task) in work.tasks.iter_mut().enumerate().rev() {
        let belongs = matches!(task.role, Role::Optimize | Role::Lr) || task.guard.is_some();
        task.in_update = task.body().is_some_and(|body| belongs || (index > start && body.len() == 1))
            && !task.kernel.writes().any(|buffer| needed_early[buffer.0]);
        if !task.in_update {
            task.reads().for_each(|buffer| needed_early[buffer.0] = true);
        }
    }
}
