//! Quantises a layer's input in the forward pass, so that only its codes wait for the backward pass.
//!
//! The weight's gradient asks for those codes, so lowering makes them there. They move ahead if that frees more than
//! they take, which it does not where another gradient reads the input too, as a ReLU's does.

use std::collections::BTreeSet;

use super::work::{Task, Work};
use crate::collections::HashMap;
use crate::ir::Role;
use crate::kernel::{BufferId, Loop};

/// The tasks that make the codes of one tensor of the forward pass.
#[derive(Default)]
struct Stash {
    tasks: BTreeSet<usize>,
    bytes: usize,
}

pub(super) fn stash(work: &mut Work) {
    let encodes = |task: &Task| task.role == Role::Backward && task.body().is_some_and(Loop::encodes);
    if !work.tasks.iter().any(encodes) {
        return;
    }
    let (mut writers, mut readers) =
        (vec![Vec::new(); work.buffers.len()], vec![Vec::new(); work.buffers.len()]);
    // For each task, whether it is in the backward pass but needs nothing of it.
    let mut is_movable = Vec::new();
    for (index, task) in work.tasks.iter().enumerate() {
        let is_ready = |&writer: &usize| is_movable[writer] || work.tasks[writer].role == Role::Forward;
        let is_plain = task.role == Role::Backward && task.guard.is_none() && task.collective().is_none();
        let movable = is_plain && task.reads().all(|buffer| writers[buffer.0].iter().all(is_ready));
        is_movable.push(movable);
        task.reads().for_each(|buffer| readers[buffer.0].push(index));
        task.kernel.writes().for_each(|buffer| writers[buffer.0].push(index));
    }

    let mut stashes: HashMap<BufferId, Stash> = HashMap::default();
    for index in (0..work.tasks.len()).filter(|&index| is_movable[index] && encodes(&work.tasks[index])) {
        let (mut tasks, mut pending) = (BTreeSet::new(), vec![index]);
        while let Some(task) = pending.pop() {
            let before = work.tasks[task].reads().flat_map(|buffer| &writers[buffer.0]);
            pending.extend(before.filter(|&&it| is_movable[it] && !tasks.contains(&it)));
            tasks.insert(task);
        }
        let inputs = tasks.iter().flat_map(|&task| work.tasks[task].reads());
        let given = inputs.filter(|buffer| writers[buffer.0].iter().all(|&writer| !is_movable[writer]));
        if let Some(wide) = given.max_by_key(|&buffer| work.bytes(buffer)) {
            let stash = stashes.entry(wide).or_default();
            stash.bytes += work.tasks[index].kernel.writes().map(|buffer| work.bytes(buffer)).sum::<usize>();
            stash.tasks.extend(tasks);
        }
    }

    let (results, is_forward) = (work.results(), |task: &usize| work.tasks[*task].role == Role::Forward);
    let mut places = Vec::from_iter(0..work.tasks.len());
    for (wide, Stash { tasks, bytes }) in stashes {
        let is_freed = work.storage[wide.0].is_scratch()
            && !results[wide.0]
            && readers[wide.0].iter().all(|reader| is_forward(reader) || tasks.contains(reader));
        if is_freed && bytes < work.bytes(wide) {
            let inputs = tasks.iter().flat_map(|&task| work.tasks[task].reads());
            let earlier = inputs.flat_map(|buffer| &writers[buffer.0]).chain(&readers[wide.0]);
            let after = earlier.copied().filter(is_forward).max().unwrap_or(0);
            tasks.iter().for_each(|&task| places[task] = places[task].min(after));
        }
    }
    let mut tasks = Vec::from_iter(std::mem::take(&mut work.tasks).into_iter().enumerate());
    tasks
        .iter_mut()
        .filter(|(index, _)| places[*index] < *index)
        .for_each(|(_, task)| task.role = Role::Forward);
    tasks.sort_by_key(|(index, _)| places[*index]);
    work.tasks = tasks.into_iter().map(|(_, task)| task).collect();
}
