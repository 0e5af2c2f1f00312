//! Saves memory by computing activations a second time, where the backward pass needs them.
//!
//! The step up to its fullest moment is cut into segments. Only what passes between segments is kept; the rest is
//! made again by the kernels that made it first, from the same inputs and random key, so with the same bits.

use std::collections::BTreeSet;

use super::memory::lives;
use super::prune::prune;
use super::work::{Storage, Task, Work};
use crate::ir::Role;
use crate::kernel::{Buffer, BufferId, Kernel, Matmul};

/// How many segments are tried. More of them save less and less, so each count must beat the last by [`WORTHWHILE`].
const SEGMENTS: [usize; 9] = [2, 3, 4, 6, 8, 12, 16, 24, 48];
const WORTHWHILE: f64 = 0.95;
/// A result this many times smaller than its kernel's input, such as a norm's statistics, is cheaper to keep.
const SMALL_SHARE: usize = 64;

/// The tasks are in the order they run.
pub(super) fn rematerialize(work: &mut Work) {
    let (turn, mut least) = fullest(work);
    let forward = Forward::new(work, turn);
    let mut best = None;
    for count in SEGMENTS {
        let candidate = forward.replayed(&forward.dropped(&forward.segments(count)));
        let (_, bytes) = fullest(&candidate);
        if (bytes as f64) < WORTHWHILE * least as f64 {
            (least, best) = (bytes, Some(candidate));
        }
    }
    if let Some(mut best) = best {
        best.buffers.iter_mut().zip(&mut work.buffers).for_each(|(new, old)| std::mem::swap(new, old));
        (work.buffers, work.storage, work.tasks) = (best.buffers, best.storage, best.tasks);
    }
}

/// The first task during which the most scratch memory is in use, and those bytes.
fn fullest(work: &Work) -> (usize, u128) {
    let scratch = lives(work).into_iter().enumerate().filter(|(id, _)| work.storage[*id].is_scratch());
    let spans = scratch.filter_map(|(id, life)| Some((life?.into_inner(), work.bytes(BufferId(id)))));
    let in_use = totals(work.tasks.len() + 1, spans);
    in_use.into_iter().enumerate().rev().max_by_key(|&(_, bytes)| bytes).unwrap_or_default()
}

/// For each of `count` places, the bytes of the spans, given by their first and last place, that cover it.
fn totals(count: usize, spans: impl Iterator<Item = ((usize, usize), usize)>) -> Vec<u128> {
    let mut changes = vec![0_i128; count + 1];
    for ((first, last), bytes) in spans {
        changes[first] += bytes as i128;
        changes[last + 1] -= bytes as i128;
    }
    let running = changes[..count].iter().scan(0, |total, change| {
        *total += change;
        Some(*total as u128)
    });
    running.collect()
}

/// The tasks before the fullest moment.
struct Forward<'a> {
    work: &'a Work,
    turn: usize,
    /// The loops of groups, and matmuls and their epilogues, each on its own, with the index of its task.
    parts: Vec<(usize, Kernel)>,
    /// For each buffer: the parts that write it, and the last task before the turn and the last of all that read it.
    writers: Vec<Vec<usize>>,
    last_early_read: Vec<usize>,
    last_read: Vec<usize>,
}

impl<'a> Forward<'a> {
    fn new(work: &'a Work, turn: usize) -> Self {
        let turn = turn.min(work.tasks.len());
        let (mut parts, mut writers) = (Vec::new(), vec![Vec::new(); work.buffers.len()]);
        let (mut last_early_read, mut last_read) = (vec![0; work.buffers.len()], vec![0; work.buffers.len()]);
        for (index, task) in work.tasks.iter().enumerate() {
            for buffer in task.reads() {
                last_read[buffer.0] = index;
                last_early_read[buffer.0] = if index < turn { index } else { last_early_read[buffer.0] };
            }
            let main = match &task.kernel {
                Kernel::Loop(_) | Kernel::Group(_) => None,
                Kernel::Matmul(matmul) => Some(Kernel::Matmul(Matmul { epilogue: None, ..matmul.clone() })),
                other => Some(other.clone()),
            };
            for part in main.into_iter().chain(task.kernel.loops().iter().cloned().map(Kernel::Loop)) {
                part.writes().for_each(|buffer| writers[buffer.0].push(parts.len()));
                parts.push((index, part));
            }
        }
        Self { work, turn, parts, writers, last_early_read, last_read }
    }

    /// The scratch buffers that are finished before the turn, each with the first task that writes it.
    fn made(&self) -> impl Iterator<Item = (BufferId, usize)> {
        self.writers.iter().enumerate().filter_map(|(id, parts)| {
            let [first, last] = [parts.first()?, parts.last()?].map(|&part| self.parts[part].0);
            (self.work.storage[id].is_scratch() && last < self.turn).then_some((BufferId(id), first))
        })
    }

    /// For each task before the turn, the end of its segment. Segments hold about equal shares of the activations,
    /// and end where little passes on.
    fn segments(&self, count: usize) -> Vec<usize> {
        let bytes = |buffer: BufferId| self.work.bytes(buffer);
        let activations = self.made().filter(|(buffer, _)| self.last_read[buffer.0] >= self.turn);
        let before =
            totals(self.turn + 1, activations.map(|(it, first)| ((first + 1, self.turn), bytes(it))));
        let passing = self.made().filter(|&(buffer, first)| self.last_early_read[buffer.0] > first);
        let passing = totals(
            self.turn + 1,
            passing.map(|(it, first)| ((first + 1, self.last_early_read[it.0]), bytes(it))),
        );
        let share = before[self.turn] / count as u128;
        let (mut ends, mut end) = (vec![0; self.turn], self.turn);
        while end > 0 {
            let misfit = |start: usize| (before[end] - before[start]).abs_diff(share);
            let start = (0..end).min_by_key(|&start| 2 * passing[start] + misfit(start)).unwrap_or(0);
            let start = if before[start] == before[end] { 0 } else { start };
            ends[start..end].fill(end);
            end = start;
        }
        ends
    }

    /// For each buffer, whether it is to be made again. The last segment is needed at once, and so is kept.
    fn dropped(&self, ends: &[usize]) -> Vec<bool> {
        let Self { work, turn, .. } = *self;
        let (results, partners) = (work.results(), work.partners());
        let last_need =
            self.made().filter(|(buffer, _)| !results[buffer.0]).map(|(it, _)| self.last_read[it.0]);
        let outside_update =
            last_need.filter(|&task| !matches!(work.tasks[task].role, Role::Optimize | Role::Lr));
        let last_need = outside_update.max().unwrap_or(0).max(turn);
        // State that the step has overwritten by then would give other values.
        let lasts = |buffer: BufferId| {
            let mut writers = partners[buffer.0].into_iter().flat_map(|new| &self.writers[new.0]);
            writers.all(|&part| self.parts[part].0 > last_need)
        };
        let mut dropped = vec![false; work.buffers.len()];
        for (buffer, first) in self.made().filter(|(buffer, _)| !results[buffer.0]) {
            let can_repeat = |&part: &usize| {
                let (task, kernel) = &self.parts[part];
                let is_plain = work.tasks[*task].guard.is_none() && !matches!(kernel, Kernel::Collective(_));
                let scratch = kernel.reads().filter(|input| work.storage[input.0].is_scratch());
                let input = scratch.map(|input| work.bytes(input)).max().unwrap_or(0);
                is_plain
                    && *task < ends[first]
                    && kernel.reads().all(lasts)
                    && work.bytes(buffer) > input / SMALL_SHARE
            };
            dropped[buffer.0] = ends[first] < turn
                && self.last_early_read[buffer.0] < ends[first]
                && self.last_read[buffer.0] <= last_need
                && self.writers[buffer.0].iter().all(can_repeat);
        }
        dropped
    }

    /// The step with each dropped buffer made again just before it is first needed. Constants are left empty.
    fn replayed(&self, dropped: &[bool]) -> Work {
        let (old, count) = (self.work, self.work.buffers.len());
        // Buffer `count + id` is the second making of buffer `id`.
        let empty = old.buffers.iter().map(|buffer| Buffer { constant: None, ..*buffer });
        let mut work = Work {
            buffers: empty.clone().chain(empty).collect(),
            storage: old.storage.iter().copied().chain(vec![Storage::Scratch; count]).collect(),
            tasks: old.tasks[..self.turn].to_vec(),
            keys: old.keys.clone(),
            feeds: old.feeds.clone(),
            fetches: old.fetches.clone(),
            checks: old.checks.clone(),
            ..Work::default()
        };
        let again = |buffer: BufferId| BufferId(buffer.0 + count);
        let current = |buffer: BufferId| if dropped[buffer.0] { again(buffer) } else { buffer };
        let mut is_repeated = vec![false; self.parts.len()];
        for task in &old.tasks[self.turn..] {
            let (mut pending, mut needed) = (Vec::from_iter(task.reads()), BTreeSet::new());
            while let Some(buffer) = pending.pop() {
                for &part in self.writers[buffer.0].iter().filter(|_| dropped[buffer.0]) {
                    if !std::mem::replace(&mut is_repeated[part], true) {
                        needed.insert(part);
                        pending.extend(self.parts[part].1.reads());
                    }
                }
            }
            for &part in &needed {
                let (index, mut kernel) = self.parts[part].clone();
                // What was kept gets a second buffer too, which nothing reads.
                let written = Vec::from_iter(kernel.writes());
                kernel
                    .rename(|buffer| if written.contains(&buffer) { again(buffer) } else { current(buffer) });
                let follows = part > 0 && needed.contains(&(part - 1)) && self.parts[part - 1].0 == index;
                match (kernel, work.tasks.last_mut().map(|last| &mut last.kernel)) {
                    (Kernel::Loop(body), Some(Kernel::Matmul(matmul))) if follows => {
                        matmul.epilogue = Some(body)
                    }
                    (kernel, _) => work.tasks.push(repeat(&old.tasks[index], kernel)),
                }
            }
            let mut task = task.clone();
            task.kernel.rename(current);
            task.guard = task.guard.map(current);
            work.tasks.push(task);
        }
        prune(&mut work);
        work
    }
}

fn repeat(first: &Task, kernel: Kernel) -> Task {
    let (ops, variable) = (first.ops.clone(), format!("{} again", first.variable));
    Task { kernel, guard: None, ops, variable, role: Role::Backward, in_update: false }
}
