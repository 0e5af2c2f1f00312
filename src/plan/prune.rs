//! Removes the kernels, stores and nodes whose results nothing needs.

use super::work::Work;
use crate::kernel::{Kernel, Loop, Node, Store};

pub(super) fn prune(work: &mut Work) {
    let mut needed = work.results();
    work.tasks.reverse();
    work.tasks.retain_mut(|task| {
        let keep_needed = |body: &mut Loop| {
            body.stores.retain(|store| needed[store.to.buffer.0]);
            body.drop_unused_nodes();
            !body.stores.is_empty()
        };
        match &mut task.kernel {
            Kernel::Loop(body) => {
                keep_needed(body);
                tidy(body);
            }
            Kernel::Group(bodies) => bodies.retain_mut(keep_needed),
            Kernel::Matmul(matmul) => _ = matmul.epilogue.take_if(|body| !keep_needed(body)),
            Kernel::Attention(attention) => {
                let unused = Vec::from_iter(attention.writes().filter(|buffer| !needed[buffer.0]));
                attention.body.stores.retain(|store| !unused.contains(&store.to.buffer));
                attention.body.drop_unused_nodes();
            }
            Kernel::Fp8Matmul(_)
            | Kernel::Conv(_)
            | Kernel::Pool(_)
            | Kernel::ScatterAdd(_)
            | Kernel::Collective(_) => {}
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
