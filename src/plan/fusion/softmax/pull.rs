//! Builds the one loop that computes some exits of a chain straight from its sources.

use super::Tasks;
use super::chain::{Chain, Exit, ExitKind};
use crate::collections::HashSet;
use crate::ir::DType;
use crate::kernel::{Access, Affine, Attention, BufferId, Loop, Node, Store, Ty, dense_strides};
use crate::plan::fusion::splice::inline_load;

/// The most nodes that masks may bring a loop to.
const MOST_NODES: usize = 256;

/// `None` if a row of the exits needs more than that row of the sources.
pub(super) fn attention(tasks: &Tasks, chain: &Chain, exits: &[Exit]) -> Option<Attention> {
    let [batch, queries, keys] = chain.shape;
    let (shape, reduced) = (vec![batch * queries, keys], vec![false, true]);
    let mut body = Loop { shape, reduced, nodes: Vec::new(), stores: Vec::new() };
    let mut copy = |buffer: BufferId, dtype: DType, strides: Vec<usize>| {
        let to = Access { buffer, dtype, at: Affine { offset: 0, strides } };
        if body.stores.iter().all(|store| store.to != to) {
            body.stores.push(Store { to: to.clone(), value: body.nodes.len() });
            body.nodes.push(Node::Load(to));
        }
    };
    let mut after = Vec::new();
    for exit in exits {
        match &exit.kind {
            &ExitKind::Rows(buffer, dtype) => copy(buffer, dtype, vec![1, 0]),
            ExitKind::Product(matmul, wide) => {
                copy(*wide, matmul.a.dtype, vec![keys, 1]);
                after.push((**matmul).clone());
            }
        }
    }
    body = with_recipes(tasks, chain, body)?;
    let dense = Affine { offset: 0, strides: dense_strides(&body.shape) };
    let mut before = Vec::new();
    for source in chain.sources.values() {
        let mut reads =
            body.nodes.iter().filter(|node| node.source().is_some_and(|it| it.buffer == source.out.buffer));
        if reads.clone().next().is_some() {
            reads.all(|node| matches!(node, Node::Load(from) if from.at == dense)).then_some(())?;
            before.push(source.clone());
        }
    }
    let is_pulled = body.loads().all(|load| !chain.recipes.contains_key(&load.buffer));
    (is_pulled && !before.is_empty()).then_some(Attention { before, body, after, mask: None })
}

/// Replaces loads by what computes them, the latest first, so that each is met once.
fn with_recipes(tasks: &Tasks, chain: &Chain, mut body: Loop) -> Option<Loop> {
    let mut left = HashSet::default();
    loop {
        let candidates = body.nodes.iter().enumerate().filter_map(|(load, node)| {
            let Node::Load(from) = node else { return None };
            let own = chain.recipes.get(&from.buffer).map(|(task, body)| (*task, body));
            let mask = || mask_recipe(tasks, chain, from).filter(|_| !left.contains(&from.buffer));
            Some((own.or_else(mask)?, load, from.buffer))
        });
        let Some(((_, producer), load, buffer)) = candidates.max_by_key(|&((task, _), ..)| task) else {
            body.drop_unused_nodes();
            body.coalesce();
            return Some(body);
        };
        let mut recipe = producer.clone();
        recipe.stores.retain(|store| store.to.buffer == buffer);
        recipe.drop_unused_nodes();
        let is_own = chain.recipes.contains_key(&buffer);
        let fits =
            |new: &Loop| new.shape.last() == body.shape.last() && (is_own || new.nodes.len() <= MOST_NODES);
        match inline_load(&recipe, &body, load).filter(fits) {
            Some(new) => body = new,
            None if is_own => return None,
            None => _ = left.insert(buffer),
        }
    }
}

/// The map that writes a constant, or something with a value for each query and key, which then need not be stored.
/// A table of learnt biases is cheaper to look up once.
fn mask_recipe<'a>(tasks: &'a Tasks, chain: &Chain, from: &Access) -> Option<(usize, &'a Loop)> {
    let (id, task) = tasks.writer(from.buffer)?;
    let body = task.body().filter(|body| !body.reduced.contains(&true))?;
    let (&along_keys, along_rows) = from.at.strides.split_last()?;
    let is_square = along_keys > 0 && along_rows.iter().any(|&stride| stride > 0);
    let is_large =
        is_square && tasks.len(from.buffer) >= chain.shape[2] * chain.shape[1].min(chain.shape[2]) / 2;
    let is_constant = body.nodes.iter().all(|node| matches!(node, Node::Const(_)));
    let per_key = body.shape.len().checked_sub(1).map_or_else(Vec::new, |last| body.varying(last));
    let looks_up = |(node, per_key): (&Node, bool)| {
        per_key && matches!(node, Node::Lookup { from, .. } if Ty::of(from.dtype) >= Ty::F32)
    };
    (is_constant || (is_large && !body.nodes.iter().zip(per_key).any(looks_up))).then_some((id, body))
}
