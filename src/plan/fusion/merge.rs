//! Merges loops with their producers and their siblings, and hangs what is left on matmuls.

use std::cmp::Reverse;
use std::collections::HashMap;

use indexmap::IndexSet;

use super::scalars::{is_scalar_update, join_scalars};
use super::splice::{as_epilogue, joined};
use super::{MOST_NODES, MOST_OPERANDS};
use crate::ir::Role;
use crate::kernel::{Affine, BufferId, Kernel, Loop, Matmul, Node};
use crate::plan::graph::{Direction, Graph, Pair};
use crate::plan::prune::tidy;
use crate::plan::work::{Task, Work};

/// Rows up to this long stay in cache between passes.
const LONGEST_REVISITED_ROW: usize = 1 << 16;

/// Outside the update, siblings further apart in the program would keep one's operands alive for the other.
const FURTHEST_SIBLING: usize = 24;

/// How many of a buffer's other readers a loop tries to join.
const MOST_SIBLINGS: usize = 8;

pub(super) fn merge(work: &Work, graph: &mut Graph) {
    let mut merger = Merger { work, results: work.results(), graph };
    let ids = 0..merger.graph.len();
    // Copies to state go first: once a loop writes state, the graph knows what it must wait for.
    for id in ids.clone() {
        if merger.graph.get(id).is_some_and(|task| merger.writes_state(task)) {
            merger.producers(id).into_iter().find_map(|producer| merger.join(producer, id));
        }
    }
    // Each merge may rule out others, so the largest loops choose first.
    let mut by_size = Vec::from_iter(ids.clone());
    by_size.sort_by_key(|&id| Reverse(merger.body(id).map(Loop::len)));
    by_size.iter().for_each(|&id| merger.grow(id, Merger::producers));
    by_size.iter().for_each(|&id| merger.grow(id, Merger::siblings));
    ids.for_each(|id| _ = merger.attach_epilogue(id));
    join_scalars(merger.graph, &merger.results);
}

struct Merger<'a> {
    work: &'a Work,
    graph: &'a mut Graph,
    results: Vec<bool>,
}

impl Merger<'_> {
    fn body(&self, id: usize) -> Option<&Loop> {
        self.graph.get(id)?.body()
    }

    fn writes_state(&self, task: &Task) -> bool {
        task.kernel.writes().any(|buffer| self.graph.partners[buffer.0].is_some())
    }

    /// Merges a loop with one candidate after another, for as long as any fits.
    fn grow(&mut self, mut id: usize, candidates: fn(&Self, usize) -> Vec<usize>) {
        while let Some(merged) = candidates(self, id).into_iter().find_map(|other| self.join(other, id)) {
            id = merged;
        }
    }

    /// The buffers that a loop loads, the largest first.
    fn inputs(&self, id: usize) -> Vec<BufferId> {
        let mut inputs: Vec<_> =
            self.body(id).into_iter().flat_map(Loop::loads).map(|load| load.buffer).collect();
        inputs.sort_by_key(|&buffer| Reverse(self.work.bytes(buffer)));
        inputs
    }

    fn producers(&self, id: usize) -> Vec<usize> {
        let writers = self.inputs(id).into_iter().map(|buffer| &self.graph.writers[buffer.0]);
        let producers = writers.filter(|writers| writers.len() == 1).flatten().copied();
        producers.collect::<IndexSet<_>>().into_iter().take(MOST_OPERANDS).collect()
    }

    /// Loops of the same size that sweep one of the same buffers.
    fn siblings(&self, id: usize) -> Vec<usize> {
        let Some((body, len)) = self.body(id).map(|body| (body, body.len())) else { return Vec::new() };
        let in_update = self.graph.get(id).is_some_and(|task| task.in_update);
        let swept =
            self.inputs(id).into_iter().filter(|buffer| len > 1 && self.work.buffers[buffer.0].len >= len);
        let readers =
            swept.flat_map(|buffer| self.graph.readers[buffer.0].range(..id).rev().take(MOST_SIBLINGS));
        let near = readers.copied().filter(|&other| in_update || id - other <= FURTHEST_SIBLING);
        let is_alike = |other: &Loop| other.len() == len && (in_update || sweep_the_same(body, other));
        let alike = near.filter(|&other| self.body(other).is_some_and(is_alike));
        alike.collect::<IndexSet<_>>().into_iter().collect()
    }

    /// Merges two loops if that is possible and pays, and returns the id of the result.
    fn join(&mut self, a: usize, b: usize) -> Option<usize> {
        let (one, other) = (self.graph.get(a)?, self.graph.get(b)?);
        let alike = (one.guard, one.in_update) == (other.guard, other.in_update);
        let left_for_later = is_scalar_update(one) && is_scalar_update(other);
        // `stash` has chosen what is quantised ahead of the backward pass.
        let is_late = |task: &Task| task.role == Role::Backward && task.body().is_some_and(Loop::is_narrow);
        let comes_early = one.role != other.role && (is_late(one) || is_late(other));
        if !alike
            || left_for_later
            || comes_early
            || (one.in_update && (self.would_wait(a, b)? || self.would_wait(b, a)?))
        {
            return None;
        }
        let pair = self.graph.pair(a, b)?;
        let (first, second) = (self.body(pair.first)?, self.body(pair.second)?);
        // Codes are stored so that they can wait, which values that are decoded at once would undo.
        let mut body = joined(first, second).filter(|_| !(first.encodes() && second.decodes()))?;
        let read_outside =
            |buffer: BufferId| self.graph.readers[buffer.0].iter().any(|reader| ![a, b].contains(reader));
        body.stores.retain(|store| self.results[store.to.buffer.0] || read_outside(store.to.buffer));
        tidy(&mut body);
        let fits =
            body.nodes.len() <= MOST_NODES && body.loads().count() + body.stores.len() <= MOST_OPERANDS;
        let adds_a_slow_pass = passes(&body) > passes(first).max(passes(second)) && !has_short_rows(&body);
        if !fits
            || adds_a_slow_pass
            || body.stores.is_empty()
            || !is_safe_in_place(&body, &self.graph.partners)
        {
            return None;
        }
        self.replace(pair, Kernel::Loop(body))
    }

    /// Whether work done once a row would, inside a larger loop, hold up that loop's peers or be held up by
    /// them. The norms of all gradients share a launch only if none of them also computes their sum.
    fn would_wait(&self, small: usize, large: usize) -> Option<bool> {
        let len = self.body(small)?.len();
        if len >= self.body(large)?.len() {
            return Some(false);
        }
        let is_peer =
            |other: usize| other != large && self.graph.get(other).is_some_and(|task| task.in_update);
        let feeds_large = self.producers(large).contains(&small);
        let side = if feeds_large { Direction::Later } else { Direction::Earlier };
        Some(self.graph.neighbours(small, side).any(is_peer))
    }

    fn replace(&mut self, pair: Pair, kernel: Kernel) -> Option<usize> {
        let (first, second) = (self.graph.get(pair.first)?, self.graph.get(pair.second)?);
        let (ops, variable) = (first.ops.clone(), second.variable.clone());
        let mut task = Task { kernel, ops, variable, ..*first };
        task.absorb_names(&second.ops);
        Some(self.graph.merge(pair, task))
    }

    /// Gives a matmul the first map of its result that can run tile by tile. Updates stay together instead.
    fn attach_epilogue(&mut self, id: usize) -> Option<usize> {
        let Kernel::Matmul(matmul @ Matmul { out, epilogue: None, .. }) = &self.graph.get(id)?.kernel else {
            return None;
        };
        let (pair, epilogue) =
            self.graph.readers[out.buffer.0].iter().take(MOST_SIBLINGS).find_map(|&reader| {
                let task =
                    self.graph.get(reader).filter(|task| !task.in_update && !self.writes_state(task))?;
                let body =
                    task.body().filter(|body| task.guard.is_none() && !body.reduced.contains(&true))?;
                let epilogue = as_epilogue(body, out)?;
                Some((self.graph.pair(id, reader)?, epilogue))
            })?;
        self.replace(pair, Kernel::Matmul(Matmul { epilogue: Some(epilogue), ..matmul.clone() }))
    }
}

/// Loops over different blocks of one buffer gain nothing together, and would keep each other's operands alive.
fn sweep_the_same(one: &Loop, other: &Loop) -> bool {
    let spans = |body: &Loop| {
        let last = |at: &Affine| at.locate(&body.shape, body.len() - 1);
        let spans = body.loads().map(|load| (load.buffer, load.at.offset, last(&load.at)));
        Vec::from_iter(spans.filter(|(_, first, last)| last - first + 1 >= body.len()))
    };
    let others = spans(other);
    spans(one).iter().any(|a| others.iter().any(|b| a.0 == b.0 && a.1 <= b.2 && b.1 <= a.2))
}

/// Whether each point reads, of the state variables that the loop writes, only the element that it writes.
pub(super) fn is_safe_in_place(body: &Loop, partners: &[Option<BufferId>]) -> bool {
    let overwritten =
        body.stores.iter().filter_map(|store| Some((partners[store.to.buffer.0]?, &store.to.at)));
    let overwritten: HashMap<BufferId, &Affine> = overwritten.collect();
    let one_row_each =
        |at: &Affine| at.strides.iter().zip(&body.reduced).all(|(&stride, &reduced)| stride > 0 || reduced);
    body.nodes.iter().all(|node| match node {
        Node::Load(from) => {
            overwritten.get(&from.buffer).is_none_or(|&at| from.at == *at && one_row_each(at))
        }
        Node::Lookup { from, .. } => !overwritten.contains_key(&from.buffer),
        _ => true,
    })
}

/// How many times a loop walks each row.
fn passes(body: &Loop) -> usize {
    let phases = body.phases();
    let folded = (0..body.shape.len()).filter(|&axis| body.reduced[axis]);
    let along_rows =
        folded.flat_map(|axis| body.varying(axis).into_iter().zip(&phases).filter(|(varies, _)| *varies));
    let reductions = phases.iter().copied().max().unwrap_or(0);
    along_rows.map(|(_, phase)| phase + 1).fold(reductions.max(1), usize::max)
}

/// Whether each row lies in one piece that is cheap to walk again.
fn has_short_rows(body: &Loop) -> bool {
    let row = body.shape.iter().zip(&body.reduced).filter(|(_, reduced)| **reduced).map(|(size, _)| size);
    body.reduced.is_sorted() && row.product::<usize>() <= LONGEST_REVISITED_ROW
}
