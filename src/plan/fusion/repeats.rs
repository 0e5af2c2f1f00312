//! Runs a loop once where several ops ask for it, as a matmul and its gradient do for a copy in another layout.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use crate::kernel::{BufferId, Loop};
use crate::plan::work::Work;

/// Points the readers of a repeat at the first result, and leaves the repeat for the caller to prune.
pub(super) fn share_repeats(work: &mut Work) {
    let writers = work.store_counts();
    let mut shared: Vec<BufferId> = (0..work.buffers.len()).map(BufferId).collect();
    let mut seen: HashMap<Loop, BufferId> = HashMap::new();
    for task in &mut work.tasks {
        // What a kernel writes is not yet in `shared`.
        task.kernel.rename(|buffer| shared[buffer.0]);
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
