//! Has loops compute cheap values for themselves, where that moves fewer bytes than storing them would.

use std::collections::{BTreeSet, HashSet};

use super::splice::inlined;
use super::{MOST_NODES, MOST_OPERANDS};
use crate::kernel::{Access, Binary, BufferId, Kernel, Loop, Node, Store, Unary};
use crate::plan::prune::tidy;
use crate::plan::work::Work;

/// The most arithmetic that is worth repeating for a single number, which a large loop would otherwise find ready.
const MOST_SCALAR_OPERATIONS: usize = 3;
const MOST_SCALAR_READERS: usize = 2;

/// Leaves the stores that nothing reads any more for the caller to prune.
/// At most `most_operations` are repeated for each element.
pub(super) fn recompute(work: &mut Work, most_operations: usize) {
    let mut readers = vec![BTreeSet::new(); work.buffers.len()];
    for (index, task) in work.tasks.iter().enumerate() {
        task.reads().for_each(|buffer| _ = readers[buffer.0].insert(index));
    }
    let (results, partners, writers) = (work.results(), work.partners(), work.store_counts());
    let buckets: HashSet<BufferId> =
        work.tasks.iter().filter_map(|task| Some(task.collective()?.out.buffer)).collect();
    for index in 0..work.tasks.len() {
        let Some(producer) = work.tasks[index].body().filter(|body| body.nodes.len() <= MOST_NODES) else {
            continue;
        };
        let stores = producer.stores.iter().filter(|store| writers[store.to.buffer.0] == 1);
        let recipes: Vec<Loop> =
            stores.filter_map(|store| recipe(producer, store, most_operations)).collect();
        for recipe in recipes {
            let buffer = recipe.stores[0].to.buffer;
            let choice = Choice { work, recipe: &recipe, partners: &partners, buckets: &buckets };
            let ops = work.tasks[index].ops.clone();
            for (reader, body) in choice.rewritten_readers(&readers[buffer.0], results[buffer.0]) {
                work.tasks[reader].kernel = Kernel::Loop(body);
                work.tasks[reader].absorb_names(&ops);
            }
        }
    }
}

/// The part of a loop that computes one store, if it is a cheap map.
fn recipe(producer: &Loop, store: &Store, most_operations: usize) -> Option<Loop> {
    let mut recipe = Loop { stores: vec![store.clone()], ..producer.clone() };
    tidy(&mut recipe);
    let most = if recipe.len() == 1 { MOST_SCALAR_OPERATIONS } else { most_operations };
    (recipe.nodes.iter().map(cost).sum::<usize>() <= most).then_some(recipe)
}

fn cost(node: &Node) -> usize {
    const TOO_MUCH: usize = 1000;
    match node {
        Node::Const(_) | Node::Load(_) | Node::Convert(..) => 0,
        Node::Unary(Unary::Neg | Unary::Abs | Unary::Not | Unary::Floor, _) => 1,
        Node::Unary(Unary::Exp | Unary::Tanh | Unary::Erf, _) => 12,
        Node::Binary(Binary::Pow, ..) | Node::Unary(..) | Node::Random { .. } | Node::Reduce(..) => TOO_MUCH,
        Node::Lookup { .. } => TOO_MUCH,
        Node::Binary(Binary::Div, ..) => 2,
        Node::Binary(..) | Node::Select(..) | Node::Round(..) | Node::Position(_) => 1,
    }
}

struct Choice<'a> {
    work: &'a Work,
    recipe: &'a Loop,
    partners: &'a [Option<BufferId>],
    /// The results of collectives. The update needs all their parts at once, so reading one keeps no other alive.
    buckets: &'a HashSet<BufferId>,
}

impl Choice<'_> {
    /// The readers that should use the recipe, each with its new loop.
    fn rewritten_readers(&self, readers: &BTreeSet<usize>, is_result: bool) -> Vec<(usize, Loop)> {
        let output = self.bytes(&self.recipe.stores[0].to);
        let inputs: usize = self.recipe.loads().map(|load| self.bytes(load)).fold(0, usize::saturating_add);
        let is_scratch = |load: &&Access| self.work.storage[load.buffer.0].is_scratch();
        let held = |load: &Access| match self.buckets.contains(&load.buffer) {
            true => self.bytes(load),
            false => self.work.bytes(load.buffer),
        };
        let kept_alive = self.recipe.loads().filter(is_scratch).map(held);
        let kept_alive = kept_alive.fold(0, usize::saturating_add);
        let rewritten = readers.iter().map(|&reader| Some((reader, self.rewritten(reader, readers.len())?)));
        if self.recipe.len() == 1 {
            let pays =
                readers.len() <= MOST_SCALAR_READERS || self.recipe.nodes.iter().all(|node| cost(node) == 0);
            return if pays { rewritten.flatten().collect() } else { Vec::new() };
        }
        if inputs.max(kept_alive) <= output / 8 {
            return rewritten.flatten().collect();
        }
        // Otherwise it pays only if the store goes, and what is kept alive in its place is no larger.
        let (inputs, output, count) = (inputs as u128, output as u128, readers.len() as u128);
        let moves_less = inputs * count <= inputs + output * (count + 1);
        if is_result || !moves_less || kept_alive as u128 > output + output / 4 {
            return Vec::new();
        }
        rewritten.collect::<Option<_>>().unwrap_or_default()
    }

    /// The bytes that the recipe touches through one access.
    fn bytes(&self, access: &Access) -> usize {
        let moving = self.recipe.shape.iter().zip(&access.at.strides).filter(|(_, stride)| **stride > 0);
        moving.fold(access.dtype.size(), |bytes, (&size, _)| bytes.saturating_mul(size))
    }

    fn rewritten(&self, reader: usize, readers: usize) -> Option<Loop> {
        let (recipe, consumer) = (self.recipe, self.work.tasks[reader].body()?);
        let buffer = recipe.stores[0].to.buffer;
        if consumer.nodes.len() + recipe.nodes.len() > MOST_NODES
            || self.work.tasks[reader].guard == Some(buffer)
        {
            return None;
        }
        // A copy to state that read other changing state could close a cycle, as in a swap. And it is
        // better joined with its producer, whose other results then share the sweep.
        let writes_state = consumer.stores.iter().any(|store| self.partners[store.to.buffer.0].is_some());
        let unsafe_in_state = |load: &Access| readers > 1 || self.partners[load.buffer.0].is_some();
        if writes_state && recipe.loads().any(unsafe_in_state) {
            return None;
        }
        // A broadcast would repeat the arithmetic for each copy.
        let repeats = recipe.len() > 1 && consumer.len() > recipe.len();
        if repeats && recipe.nodes.iter().any(|node| cost(node) > 0) {
            return None;
        }
        let operands =
            consumer.loads().chain(recipe.loads()).collect::<HashSet<_>>().len() + consumer.stores.len();
        inlined(recipe, consumer).filter(|_| operands <= MOST_OPERANDS)
    }
}
