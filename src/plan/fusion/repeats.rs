//! Runs a loop once where several ops ask for it, as a matmul and its gradient do for a copy in another layout.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use crate::kernel::{BufferId, Collective, Conv, Kernel, Loop, Matmul, Node, Pool, ScatterAdd, View};
use crate::plan::work::Work;

/// Points the readers of a repeat at the first result, and leaves the repeat for the caller to prune.
pub(super) fn share_repeats(work: &mut Work) {
    let writers = work.store_counts();
    let mut shared: Vec<BufferId> = (0..work.buffers.len()).map(BufferId).collect();
    let mut seen: HashMap<Loop, BufferId> = HashMap::new();
    for task in &mut work.tasks {
        redirect_reads(&mut task.kernel, &shared);
        let Some(body) = task.body().filter(|_| task.guard.is_none()) else { continue };
        let [store] = &body.stores[..] else { continue };
        let output = store.to.buffer;
        // A loop that loads nothing is better recomputed than kept alive.
        if writers[output.0] > 1 || body.loads().next().is_none() || !work.storage[output.0].is_scratch() {
            continue;
        }
        let mut unnamed = body.clone();
        unnamed.stores[0].to.buffer = BufferId(0);
        match seen.entry(unnamed) {
            Entry::Occupied(first) => shared[output.0] = *first.get(),
            Entry::Vacant(place) => _ = place.insert(output),
        }
    }
}

fn redirect_reads(kernel: &mut Kernel, shared: &[BufferId]) {
    // What a kernel writes is not yet in `shared`, so outputs need no exception.
    let (views, loops): (Vec<&mut View>, &mut [Loop]) = match kernel {
        Kernel::Loop(body) => (Vec::new(), std::slice::from_mut(body)),
        Kernel::Group(bodies) => (Vec::new(), bodies),
        Kernel::Matmul(Matmul { a, b, epilogue, .. }) => (vec![a, b], epilogue.as_mut_slice()),
        Kernel::Conv(Conv { x, filter, y, .. }) => (vec![x, filter, y], &mut []),
        Kernel::Pool(Pool { x, y, .. }) => (vec![x, y], &mut []),
        Kernel::ScatterAdd(ScatterAdd { index, updates, .. }) => (vec![index, updates], &mut []),
        Kernel::Collective(Collective { input, .. }) => (vec![input], &mut []),
    };
    views.into_iter().for_each(|view| view.buffer = shared[view.buffer.0]);
    for node in loops.iter_mut().flat_map(|body| &mut body.nodes) {
        if let Node::Load(from) | Node::Lookup { from, .. } = node {
            from.buffer = shared[from.buffer.0];
        }
    }
}
