//! Makes one loop of two. Whether that is allowed by their neighbours, or worth it, is decided elsewhere.

use std::collections::HashMap;

use indexmap::IndexMap;

use super::embed::Embedding;
use super::nodes::Nodes;
use crate::kernel::{Access, Affine, BufferId, Loop, Node, NodeId, Store, View};
use crate::plan::prune::tidy;

/// `consumer`, computing for itself what `recipe`, a map with one store, would have written.
pub(super) fn inlined(recipe: &Loop, consumer: &Loop) -> Option<Loop> {
    let buffer = recipe.stores[0].to.buffer;
    let mut body = consumer.clone();
    while let Some(load) =
        body.nodes.iter().position(|node| node.source().is_some_and(|from| from.buffer == buffer))
    {
        body = inline_load(recipe, &body, load)?;
    }
    tidy(&mut body);
    Some(body)
}

/// `consumer` with one load replaced by `recipe`, which has one store. If that reduces, its rows must be the consumer's.
pub(super) fn inline_load(recipe: &Loop, consumer: &Loop, load: NodeId) -> Option<Loop> {
    let from = consumer.nodes[load].source()?;
    let (mut shape, mut at) = (consumer.shape.clone(), from.at.clone());
    // The index of a lookup is one more axis, which the recipe's loads then look up in turn.
    if let Node::Lookup { stride, count, .. } = consumer.nodes[load] {
        shape.push(count);
        at.strides.push(stride);
    }
    let mut embedding = Embedding::find(&shape, &at, &recipe.shape, &recipe.stores[0].to.at)?;
    if recipe.nodes.iter().any(|node| matches!(node, Node::Reduce(..))) {
        embedding.share_rows(consumer, recipe)?;
    }
    let host = embedding.split(consumer);
    if embedding.axes.len() > host.shape.len() + 1 {
        return None;
    }
    let guest = embedding.moved(recipe, &host);
    let (mut nodes, mut next) = (Nodes::default(), 0..);
    let stores = nodes.copy(&host, |nodes, node| {
        if next.next() != Some(load) {
            return Some(nodes.add(node));
        }
        let stored = nodes.copy(&guest, |nodes, part| match node {
            Node::Lookup { index, count, .. } => Some(nodes.add(looked_up(part, index, count)?)),
            _ => Some(nodes.add(part)),
        })?;
        nodes.reload(&stored[0], from.dtype)
    })?;
    Some(nodes.into_loop(&host, stores))
}

/// `node` with its last axis replaced by an index.
fn looked_up(mut node: Node, index: NodeId, count: usize) -> Option<Node> {
    let stride = match &mut node {
        Node::Load(Access { at, .. }) | Node::Lookup { from: Access { at, .. }, .. } => at.strides.pop()?,
        Node::Position(at) | Node::Random { position: at, .. } => at.strides.pop()?,
        _ => 0,
    };
    match node {
        _ if stride == 0 => Some(node),
        Node::Load(from) => Some(Node::Lookup { from, index, stride, count }),
        _ => None,
    }
}

/// One loop that does all that `first` and then `second` do, and still has all their stores.
pub(super) fn joined(first: &Loop, second: &Loop) -> Option<Loop> {
    // The host keeps its order of axes, so a loop that reduces must be the host.
    let claim = |body: &Loop| (body.reduced.contains(&true), body.len());
    let first_hosts = claim(first) > claim(second);
    let (host, guest) = if first_hosts { (first, second) } else { (second, first) };
    embeddings(host, guest).find_map(|embedding| {
        let host = embedding.split(host);
        let guest = embedding.moved(guest, &host);
        chained(&if first_hosts { [&host, &guest] } else { [&guest, &host] })
    })
}

/// The ways to run `guest` within `host` that line up an operand of both, or else their axes.
fn embeddings<'a>(host: &'a Loop, guest: &'a Loop) -> impl Iterator<Item = Embedding> + 'a {
    let accesses = |body: &'a Loop| body.stores.iter().map(|store| &store.to).chain(body.loads());
    let in_guest: HashMap<BufferId, &Affine> =
        accesses(guest).map(|access| (access.buffer, &access.at)).collect();
    accesses(host)
        .filter_map(move |access| {
            Embedding::find(&host.shape, &access.at, &guest.shape, in_guest.get(&access.buffer)?)
        })
        .chain(Embedding::by_position(&host.shape, &guest.shape))
        .filter(|embedding| embedding.covers(host, guest))
}

/// Joins loops over the same points. Of an earlier one's results, a point may load only its own.
pub(super) fn chained(bodies: &[&Loop]) -> Option<Loop> {
    let (mut nodes, mut stores) = (Nodes::default(), IndexMap::<BufferId, Vec<Store>>::new());
    for body in bodies {
        let more = nodes.copy(body, |nodes, node| {
            match (&node, node.source().and_then(|from| stores.get(&from.buffer))) {
                (_, None) => Some(nodes.add(node)),
                (Node::Load(from), Some(parts)) => {
                    nodes.reload(parts.iter().find(|part| part.to.at == from.at)?, from.dtype)
                }
                _ => None,
            }
        })?;
        more.into_iter().for_each(|store| stores.entry(store.to.buffer).or_default().push(store));
    }
    Some(nodes.into_loop(bodies.first()?, stores.into_values().flatten().collect()))
}

/// `body` over the rows and columns of a matmul's result, if each point then reads only its own element of it.
pub(super) fn as_epilogue(body: &Loop, out: &View) -> Option<Loop> {
    let shape = [out.shape[0] * out.shape[1], out.shape[2]];
    let at = Affine { offset: out.offset, strides: vec![shape[1], 1] };
    let result = Access { buffer: out.buffer, dtype: out.dtype, at };
    let space =
        Loop { shape: shape.to_vec(), reduced: vec![false; 2], nodes: Vec::new(), stores: Vec::new() };
    let load = body.loads().find(|load| load.buffer == result.buffer)?;
    let embedding = Embedding::find(&shape, &result.at, &body.shape, &load.at)?;
    if embedding.axes.len() != 2 || !embedding.covers(&space, body) {
        return None;
    }
    let mut epilogue = embedding.moved(body, &space);
    let own = embedding.carry(&load.at);
    let mut reads =
        epilogue.nodes.iter().filter(|node| node.source().is_some_and(|from| from.buffer == result.buffer));
    if !reads.all(|node| matches!(node, Node::Load(from) if from.at == own)) {
        return None;
    }
    // An axis of size 1 may have any stride; the result's own lets a back end recognise it.
    for affine in epilogue.affines_mut().filter(|affine| **affine == own) {
        affine.clone_from(&result.at);
    }
    Some(epilogue)
}
