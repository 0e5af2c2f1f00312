//! Removes the kernels, stores and nodes whose results nothing needs.

use super::work::Work;
use crate::kernel::{Kernel, Loop, Node, Store};

pub(super) fn prune(work: &mut Work) {
    let mut needed = work.results();
    work.tasks.reverse();
    work.tasks.retain_mut(|task| {
        if let Kernel::Loop(body) = &mut task.kernel {
            body.stores.retain(|store| needed[store.to.buffer.0]);
            tidy(body);
        }
        if let Kernel::Attention(attention) = &mut task.kernel {
            let unused = Vec::from_iter(attention.writes().filter(|buffer| !needed[buffer.0]));
            attention.body.stores.retain(|store| !unused.contains(&store.to.buffer));
            attention.body.drop_unused_nodes();
        }
        // Other ranks wait for a collective whether or not this one needs its result.
        let is_needed = task.collective().is_some() || task.kernel.writes().any(|buffer| needed[buffer.0]);
        if is_needed {
            task.reads().for_each(|buffer| needed[buffer.0] = true);
        }
        is_needed
    });
    work.tasks.reverse();
}

/// Drops the nodes that no store needs, and the axes that the rest does not need.
pub(super) fn tidy(body: &mut Loop) {
    body.drop_unused_nodes();
    if !body.nodes.iter().any(|node| matches!(node, Node::Reduce(..))) {
        for axis in 0..body.shape.len() {
            let moves = |store: &Store| store.to.at.strides[axis] > 0;
            if !body.stores.iter().any(moves) {
                body.shape[axis] = 1;
            }
            body.reduced[axis] &= !body.stores.iter().all(moves);
        }
    }
    body.coalesce();
}
