//! Runs a loop once where several ops ask for it, as a matmul and its gradient do for a copy in another layout.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use crate::ir::Role;
use crate::kernel::{BufferId, Loop};
use crate::plan::work::Work;

/// Points the readers of a repeat at the first result, and leaves the repeat for the caller to prune.
pub(super) fn share_repeats(work: &mut Work) {
    let writers = work.store_counts();
    let mut shared: Vec<BufferId> = (0..work.buffers.len()).map(BufferId).collect();
    let mut seen: HashMap<(Loop, Option<Role>), Vec<BufferId>> = HashMap::new();
    for task in &mut work.tasks {
        // What a kernel writes is not yet in `shared`.
        task.kernel.rename(|buffer| shared[buffer.0]);
        // A loop that loads nothing is better recomputed than kept alive.
        let Some(body) = task.body().filter(|body| task.guard.is_none() && body.loads().next().is_some())
        else {
            continue;
        };
        let outputs = Vec::from_iter(task.kernel.writes());
        let is_own = |output: &BufferId| {
            work.storage[output.0].is_scratch()
                && writers[output.0] == outputs.iter().filter(|it| *it == output).count()
        };
        if !outputs.iter().all(is_own) || outputs.len() > 1 && !body.is_narrow() {
            continue;
        }
        let mut unnamed = body.clone();
        for store in &mut unnamed.stores {
            store.to.buffer =
                BufferId(outputs.iter().position(|it| *it == store.to.buffer).unwrap_or_default());
        }
        // A quantised copy would have to wait for the backward pass beside what it was made from.
        match seen.entry((unnamed, body.is_narrow().then_some(task.role))) {
            Entry::Occupied(first) => {
                outputs.iter().zip(first.get()).for_each(|(own, first)| shared[own.0] = *first)
            }
            Entry::Vacant(place) => _ = place.insert(outputs),
        }
    }
}
