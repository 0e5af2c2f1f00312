//! Moves the maps that take attention's results, such as the copy that joins its heads, into its kernel.

use std::cmp::Reverse;

use super::memory::lives;
use super::work::Work;
use crate::kernel::{Affine, BufferId, Kernel, Loop, Node, View, dense_strides};

/// `work.tasks` are in their final order.
pub(super) fn attach(work: &mut Work) {
    let (lives, results) = (lives(work), work.results());
    let mut written_at = vec![None; work.buffers.len()];
    let mut reads = vec![0; work.buffers.len()];
    for (index, task) in work.tasks.iter().enumerate() {
        task.kernel.writes().for_each(|buffer| written_at[buffer.0] = Some(index));
        task.reads().for_each(|buffer| reads[buffer.0] += 1);
    }
    for index in 0..work.tasks.len() {
        let (earlier, later) = work.tasks.split_at_mut(index + 1);
        let Kernel::Attention(attention) = &mut earlier[index].kernel else { continue };
        for matmul in &mut attention.after {
            let out = matmul.out.buffer;
            let last_use = lives[out.0].as_ref().and_then(|life| life.end().checked_sub(index + 1));
            let reader = last_use.filter(|_| reads[out.0] == 1 && !results[out.0]).map(|at| &mut later[at]);
            let Some(reader) = reader.filter(|task| task.guard.is_none()) else { continue };
            let mut bodies = match &reader.kernel {
                Kernel::Loop(_) | Kernel::Group(_) => reader.kernel.loops().to_vec(),
                _ => continue,
            };
            let Some(member) = bodies.iter().position(|body| body.loads().any(|it| it.buffer == out)) else {
                continue;
            };
            let body = bodies.remove(member);
            let is_ready = |buffer: BufferId| buffer == out || written_at[buffer.0] < Some(index);
            let can_move = body.loads().all(|load| is_ready(load.buffer))
                && body.stores.iter().all(|store| work.storage[store.to.buffer.0].is_scratch());
            matmul.epilogue = can_move.then(|| over(body, &matmul.out)).flatten();
            if matmul.epilogue.is_some() {
                reader.kernel = Kernel::Group(bodies);
            }
        }
    }
    work.tasks.retain(|task| !matches!(&task.kernel, Kernel::Group(bodies) if bodies.is_empty()));
}

/// The loop with the points of `out` in order, and its last two axes, if it is a map of all its elements.
fn over(mut body: Loop, out: &View) -> Option<Loop> {
    let place = |body: &Loop| {
        body.nodes.iter().find_map(|node| match node {
            Node::Load(from) if from.buffer == out.buffer => Some(from.at.clone()),
            _ => None,
        })
    };
    let (at, mut order) = (place(&body)?, Vec::from_iter(0..body.shape.len()));
    order.sort_by_key(|&axis| Reverse(at.strides[axis]));
    body.permute(&order);
    let dense = Affine { offset: out.offset, strides: dense_strides(&body.shape) };
    let each_once = body.stores.iter().all(|store| !store.to.at.strides.contains(&0));
    (body.len() == out.len() && place(&body)? == dense && each_once && !body.reduced.contains(&true))
        .then_some(())?;
    for (from_end, size) in [(1, out.shape[2]), (2, out.shape[1])] {
        let axis = body.shape.len().checked_sub(from_end)?;
        body.shape[axis].is_multiple_of(size).then_some(())?;
        if body.shape[axis] > size {
            body.split(axis, size);
        }
    }
    Some(body)
}
