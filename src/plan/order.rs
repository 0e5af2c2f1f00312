//! Puts tasks in an order that keeps few buffers alive, and lets independent loops share a launch.

use std::collections::{BTreeMap, BTreeSet};

use super::graph::{Direction, Graph};
use super::work::{Task, Work};
use crate::kernel::{BufferId, Kernel, Loop};

/// An output up to this size costs nothing worth counting when it is made early.
const SMALL_BYTES: usize = 1 << 14;

/// Each loop that waits for a launch, or starts with its neighbour, keeps a tensor alive a little longer.
const MOST_HELD: usize = 4;

/// Follows the program, except that the update comes last, in as few waves as its dependencies allow.
///
/// Without `group`, each task is a launch, and a copy to state runs as soon as it may.
pub(super) fn order(work: &Work, graph: Graph, group: bool) -> Vec<Task> {
    let later: Vec<BTreeSet<usize>> =
        (0..graph.len()).map(|id| graph.neighbours(id, Direction::Later).collect()).collect();
    let mut waiting_for = vec![0; graph.len()];
    later.iter().flatten().for_each(|&next| waiting_for[next] += 1);
    let mut queue = Queue::new(work, graph, &later, group);
    (0..waiting_for.len()).filter(|&id| waiting_for[id] == 0).for_each(|id| queue.add(id));
    let mut tasks = Vec::new();
    while let Some(launch) = queue.next_launch() {
        for &next in launch.iter().flat_map(|&id| &later[id]) {
            waiting_for[next] -= 1;
            if waiting_for[next] == 0 {
                queue.add(next);
            }
        }
        tasks.extend(together(launch.iter().filter_map(|&id| queue.graph.remove(id)).collect()));
    }
    tasks
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Class {
    /// Runs in its turn.
    Heavy,
    /// Adds little to the memory in use, so it joins the first launch of loops that it can, or runs in its turn.
    Light,
    /// Light, and needed by nothing before the update, like a bias's gradient. It waits for a launch.
    Idle,
    Update,
}

struct Queue {
    graph: Graph,
    group: bool,
    /// For each task.
    classes: Vec<Class>,
    /// For each task, the length of the longest chain that waits for it.
    heights: Vec<usize>,
    /// The tasks that wait for nothing, by class.
    heavy: BTreeSet<usize>,
    light: BTreeSet<usize>,
    idle: Vec<usize>,
    /// By guard, with the greatest of their heights.
    update: BTreeMap<Option<BufferId>, (usize, Vec<usize>)>,
    /// The heavy tasks that have not run, ready or not.
    turns: BTreeSet<usize>,
}

impl Queue {
    fn new(work: &Work, graph: Graph, later: &[BTreeSet<usize>], group: bool) -> Self {
        let (mut classes, mut heights) = (vec![Class::Update; graph.len()], vec![0; graph.len()]);
        for id in graph.sorted().into_iter().rev() {
            heights[id] = later[id].iter().map(|&next| heights[next] + 1).max().unwrap_or(0);
            let Some(task) = graph.get(id).filter(|task| !task.in_update) else { continue };
            let scratch_bytes =
                |buffer: BufferId| if work.storage[buffer.0].is_scratch() { work.bytes(buffer) } else { 0 };
            let made = task.kernel.writes().map(scratch_bytes).max().unwrap_or(0);
            let read = task.reads().map(scratch_bytes).max().unwrap_or(0);
            let is_light =
                if group { can_share(task) && made <= SMALL_BYTES.max(read / 16) } else { made == 0 };
            // The quantised copies of all weights would be made at once.
            let is_light = is_light && !task.body().is_some_and(Loop::is_narrow);
            let can_wait = later[id].iter().all(|&next| matches!(classes[next], Class::Idle | Class::Update));
            classes[id] = match is_light {
                false => Class::Heavy,
                true if group && can_wait => Class::Idle,
                true => Class::Light,
            };
        }
        let turns = (0..graph.len()).filter(|&id| classes[id] == Class::Heavy).collect();
        let (heavy, light, idle, update) = Default::default();
        Self { graph, group, classes, heights, heavy, light, idle, update, turns }
    }

    fn add(&mut self, id: usize) {
        let Some(task) = self.graph.get(id) else { return };
        match self.classes[id] {
            Class::Heavy => _ = self.heavy.insert(id),
            Class::Light => _ = self.light.insert(id),
            Class::Idle => self.idle.push(id),
            Class::Update => {
                let (height, ids) = self.update.entry(task.guard).or_default();
                *height = self.heights[id].max(*height);
                ids.push(id);
            }
        }
    }

    fn next_launch(&mut self) -> Option<Vec<usize>> {
        if !self.group {
            return Some(vec![self.light.pop_first().or_else(|| self.heavy.pop_first())?]);
        }
        let mut loops = self.heavy_loops();
        let next = self.heavy.first().copied().unwrap_or(usize::MAX);
        let lights_turn = self.light.first().is_some_and(|&light| light < next);
        if !loops.is_empty() || lights_turn || self.heavy.is_empty() || self.idle.len() >= MOST_HELD {
            loops.extend(std::mem::take(&mut self.light));
            loops.append(&mut self.idle);
        }
        if !loops.is_empty() {
            return Some(loops);
        }
        if let Some(id) = self.heavy.pop_first() {
            self.turns.remove(&id);
            return Some(vec![id]);
        }
        let (&guard, _) = self.update.iter().max_by_key(|(_, (height, _))| height)?;
        let (_, mut wave) = self.update.remove(&guard)?;
        wave.sort_unstable();
        Some(wave)
    }

    /// Takes the first heavy task that is ready, if it is a loop, and the ready loops right after it.
    fn heavy_loops(&mut self) -> Vec<usize> {
        let first = self.heavy.first().copied().unwrap_or(usize::MAX);
        let joins = |id: &usize| self.heavy.contains(id) && self.graph.get(*id).is_some_and(can_share);
        let loops: Vec<usize> =
            self.turns.range(first..).copied().take_while(joins).take(MOST_HELD).collect();
        for id in &loops {
            self.heavy.remove(id);
            self.turns.remove(id);
        }
        loops
    }
}

fn can_share(task: &Task) -> bool {
    task.body().is_some() && task.guard.is_none()
}

/// One task for loops that are independent and have one guard. The largest gives it its name and role.
fn together(mut tasks: Vec<Task>) -> Option<Task> {
    if tasks.len() == 1 {
        return tasks.pop();
    }
    let mut group = tasks.iter().rev().max_by_key(|task| task.body().map(|body| body.len()))?.clone();
    tasks.iter().for_each(|task| group.absorb_names(&task.ops));
    group.variable = format!("{} and {} more", group.variable, tasks.len() - 1);
    group.kernel = Kernel::Group(tasks.iter().filter_map(Task::body).cloned().collect());
    Some(group)
}
