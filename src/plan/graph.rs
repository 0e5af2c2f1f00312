//! Which tasks must run before which, kept true while tasks are merged.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap, HashSet};

use super::work::{Task, Work};
use crate::kernel::BufferId;

/// Edges that one search may follow. A pair that needs more stays apart, which keeps planning linear.
const SEARCH_BUDGETS: [usize; 2] = [64, 4096];

/// Leaves room between ranks, so that moving one task seldom moves many.
const RANK_GAP: i64 = 1 << 16;

/// A task follows those that write what it reads, and one that writes a state variable follows those that read it.
/// Collectives keep the program's order, which is the one that all ranks have in common.
pub(super) struct Graph {
    /// `None` for a task that was merged into an earlier one.
    tasks: Vec<Option<Task>>,
    /// For each buffer.
    pub readers: Vec<BTreeSet<usize>>,
    pub writers: Vec<BTreeSet<usize>>,
    pub partners: Vec<Option<BufferId>>,
    /// The ids of the collectives, in order. They are never merged.
    collectives: Vec<usize>,
    /// Grows along every edge.
    ranks: Vec<i64>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Direction {
    Later = 1,
    Earlier = -1,
}

/// Two tasks that can become one, since no third must run between them.
#[derive(Debug, Clone, Copy)]
pub(super) struct Pair {
    pub first: usize,
    pub second: usize,
    /// Which way the tasks now between them are few enough to move.
    make_room: Direction,
}

impl Graph {
    /// Takes the tasks out of `work`. Each is known by its position there.
    pub fn take(work: &mut Work) -> Self {
        let (tasks, nobody) = (std::mem::take(&mut work.tasks), vec![BTreeSet::new(); work.buffers.len()]);
        let mut graph = Self {
            tasks: vec![None; tasks.len()],
            readers: nobody.clone(),
            writers: nobody,
            partners: work.partners(),
            collectives: (0..tasks.len()).filter(|&id| tasks[id].collective().is_some()).collect(),
            ranks: (0..tasks.len() as i64).map(|index| index * RANK_GAP).collect(),
        };
        tasks.into_iter().enumerate().for_each(|(id, task)| graph.insert(id, task));
        graph
    }

    /// One more than the largest id.
    pub fn len(&self) -> usize {
        self.tasks.len()
    }

    pub fn get(&self, id: usize) -> Option<&Task> {
        self.tasks[id].as_ref()
    }

    /// The tasks in an order that could run.
    pub fn sorted(&self) -> Vec<usize> {
        let ids = || (0..self.len()).filter(|&id| self.tasks[id].is_some());
        let mut waiting_for = vec![0; self.len()];
        ids().flat_map(|id| self.neighbours(id, Direction::Later)).for_each(|next| waiting_for[next] += 1);
        let mut ready: BTreeSet<usize> = ids().filter(|&id| waiting_for[id] == 0).collect();
        let mut sorted = Vec::new();
        while let Some(id) = ready.pop_first() {
            sorted.push(id);
            for next in self.neighbours(id, Direction::Later) {
                waiting_for[next] -= 1;
                if waiting_for[next] == 0 {
                    ready.insert(next);
                }
            }
        }
        assert_eq!(sorted.len(), ids().count(), "merging never closes a cycle");
        sorted
    }

    fn insert(&mut self, id: usize, task: Task) {
        task.reads().for_each(|buffer| _ = self.readers[buffer.0].insert(id));
        task.kernel.writes().for_each(|buffer| _ = self.writers[buffer.0].insert(id));
        self.tasks[id] = Some(task);
    }

    pub fn remove(&mut self, id: usize) -> Option<Task> {
        let task = self.tasks[id].take()?;
        task.reads().for_each(|buffer| _ = self.readers[buffer.0].remove(&id));
        task.kernel.writes().for_each(|buffer| _ = self.writers[buffer.0].remove(&id));
        Some(task)
    }

    /// Puts `task` in the place of several, under the first id. The caller knows that this closes no cycle,
    /// and asks for no more pairs.
    pub fn replace(&mut self, ids: &[usize], task: Task) {
        ids.iter().for_each(|&id| _ = self.remove(id));
        self.insert(ids[0], task);
    }

    /// The tasks one edge away, with repeats.
    pub fn neighbours(&self, id: usize, direction: Direction) -> impl Iterator<Item = usize> {
        let task = self.get(id).into_iter();
        let (reads, writes) =
            (task.clone().flat_map(Task::reads), task.flat_map(|task| task.kernel.writes()));
        // An edge through a state variable joins one of its two buffers to the other.
        let through =
            move |buffer: BufferId, same: bool| if same { Some(buffer) } else { self.partners[buffer.0] };
        let writers = reads.filter_map(move |buffer| through(buffer, direction == Direction::Earlier));
        let readers = writes.filter_map(move |buffer| through(buffer, direction == Direction::Later));
        let writers = writers.flat_map(|buffer| &self.writers[buffer.0]);
        let turn = self.collectives.binary_search(&id).ok();
        let next_collective =
            turn.and_then(|turn| self.collectives.get(turn.checked_add_signed(direction as isize)?));
        writers
            .chain(readers.flat_map(|buffer| &self.readers[buffer.0]))
            .chain(next_collective)
            .copied()
            .filter(move |&other| other != id)
    }

    /// The two tasks in order, if they can become one.
    pub fn pair(&self, a: usize, b: usize) -> Option<Pair> {
        let (first, second) = if self.ranks[a] <= self.ranks[b] { (a, b) } else { (b, a) };
        let searches = [(first, second, Direction::Later), (second, first, Direction::Earlier)];
        let mut attempts =
            SEARCH_BUDGETS.into_iter().flat_map(|budget| searches.map(|search| (search, budget)));
        let (has_detour, make_room) = attempts.find_map(|((from, to, direction), budget)| {
            Some((self.detour(from, to, direction, budget)?, direction))
        })?;
        (!has_detour).then_some(Pair { first, second, make_room })
    }

    /// Whether a path through a third task leads from one task to another; `None` if the budget runs out.
    fn detour(&self, from: usize, to: usize, direction: Direction, mut budget: usize) -> Option<bool> {
        let rank = |id: usize| self.ranks[id] * direction as i64;
        let (mut pending, mut seen) = (vec![from], HashSet::new());
        while let Some(id) = pending.pop() {
            for next in self.neighbours(id, direction) {
                budget = budget.checked_sub(1)?;
                if next == to && id != from {
                    return Some(true);
                }
                if rank(next) < rank(to) && seen.insert(next) {
                    pending.push(next);
                }
            }
        }
        Some(false)
    }

    /// Puts `task` in the place of both, under the smaller of their ids, which it returns.
    pub fn merge(&mut self, Pair { first, second, make_room }: Pair, task: Task) -> usize {
        let (id, sign) = (first.min(second), make_room as i64);
        self.ranks[id] = self.ranks[if make_room == Direction::Later { second } else { first }];
        self.replace(&[id, first.max(second)], task);
        // Taking tasks in their old order moves each only after all that push it.
        let mut moved = BinaryHeap::from([(Reverse(i64::MIN), id)]);
        while let Some((_, id)) = moved.pop() {
            for next in Vec::from_iter(self.neighbours(id, make_room)) {
                if self.ranks[next] * sign <= self.ranks[id] * sign {
                    moved.push((Reverse(self.ranks[next] * sign), next));
                    self.ranks[next] = self.ranks[id] + sign;
                }
            }
        }
        id
    }
}
