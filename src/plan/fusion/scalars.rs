//! Joins the arithmetic on single numbers that lies between two sweeps of the update.
//!
//! These loops have no bound on their size: one of them reads a flag for every parameter.

use indexmap::IndexMap;
use petgraph::unionfind::UnionFind;

use super::merge::is_safe_in_place;
use super::splice::chained;
use crate::kernel::{BufferId, Kernel};
use crate::plan::graph::{Direction, Graph};
use crate::plan::prune::tidy;
use crate::plan::work::Task;

pub(super) fn is_scalar_update(task: &Task) -> bool {
    task.in_update && task.guard.is_none() && task.body().is_some_and(|body| body.shape.is_empty())
}

/// `results` says, for each buffer, whether it must be stored even if no task reads it.
pub(super) fn join_scalars(graph: &mut Graph, results: &[bool]) {
    let sorted = graph.sorted();
    let stages = stages(graph, &sorted);
    let mut sets = UnionFind::new(graph.len());
    for &id in sorted.iter().filter(|&&id| stages[id].is_some()) {
        let alike = graph.neighbours(id, Direction::Earlier).filter(|&other| stages[other] == stages[id]);
        alike.for_each(|other| _ = sets.union(id, other));
    }
    let mut chains: IndexMap<usize, Vec<usize>> = IndexMap::new();
    sorted.into_iter().for_each(|id| chains.entry(sets.find_mut(id)).or_default().push(id));
    for ids in chains.into_values().filter(|ids| ids.len() > 1) {
        let is_inside = |id: usize| sets.equiv(id, ids[0]);
        let needed =
            |buffer: BufferId| results[buffer.0] || !graph.readers[buffer.0].iter().all(|&id| is_inside(id));
        if let Some(task) = joined(graph, &ids, needed) {
            graph.replace(&ids, task);
        }
    }
}

/// For each scalar loop of the update, how many sweeps it must wait for; or the most, if no sweep waits for it.
///
/// A path that leaves the scalar loops comes back at a later stage, so joining those of one stage closes no cycle.
fn stages(graph: &Graph, sorted: &[usize]) -> Vec<Option<usize>> {
    let in_update = |id: usize| graph.get(id).is_some_and(|task| task.in_update);
    let is_scalar = |id: usize| graph.get(id).is_some_and(is_scalar_update);
    let mut stages = vec![0; graph.len()];
    for &id in sorted {
        let after = |other: usize| {
            stages[other] + usize::from(in_update(other) && !(is_scalar(other) && in_update(id)))
        };
        stages[id] = graph.neighbours(id, Direction::Earlier).map(after).max().unwrap_or(0);
    }
    for &id in sorted.iter().rev().filter(|&&id| is_scalar(id)) {
        if graph.neighbours(id, Direction::Later).all(|next| stages[next] == usize::MAX) {
            stages[id] = usize::MAX;
        }
    }
    stages.into_iter().enumerate().map(|(id, stage)| is_scalar(id).then_some(stage)).collect()
}

fn joined(graph: &Graph, ids: &[usize], needed: impl Fn(BufferId) -> bool) -> Option<Task> {
    let tasks: Vec<&Task> = ids.iter().filter_map(|&id| graph.get(id)).collect();
    let mut body = chained(&Vec::from_iter(tasks.iter().filter_map(|task| task.body())))?;
    body.stores.retain(|store| needed(store.to.buffer));
    tidy(&mut body);
    if body.stores.is_empty() || !is_safe_in_place(&body, &graph.partners) {
        return None;
    }
    let last = tasks.last()?;
    let mut task =
        Task { kernel: Kernel::Loop(body), ops: Vec::new(), variable: last.variable.clone(), ..**last };
    tasks.iter().for_each(|part| task.absorb_names(&part.ops));
    Some(task)
}
