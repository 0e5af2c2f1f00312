//! Scratch memory and threads, as matmul and convolution share them out.

use std::ops::Range;

use crate::backend::cpu::thread_pool::ThreadPool;

pub(crate) const CACHE_LINE: usize = 64;

/// Below this many vector multiplications, about 30 microseconds, a second thread costs more than it saves.
const PARALLEL_WORK: usize = 200_000;

/// A workspace: one part that all workers share, then one part for each.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Workspace {
    pub workers: usize,
    shared_bytes: usize,
    worker_bytes: usize,
}

impl Workspace {
    /// An empty workspace for as many of `threads` as `work` vector multiplications keep busy.
    pub fn new(threads: usize, work: usize) -> Self {
        let workers = if work < PARALLEL_WORK { 1 } else { threads.max(1) };
        Self { workers, shared_bytes: 0, worker_bytes: 0 }
    }

    pub fn reserve_shared(&mut self, bytes: usize) {
        self.shared_bytes = bytes.next_multiple_of(CACHE_LINE);
    }

    /// Adds to each worker's part, and returns the offset in it. A spare line follows, for whole-vector stores.
    pub fn reserve(&mut self, bytes: usize) -> usize {
        let offset = self.worker_bytes;
        self.worker_bytes += bytes.next_multiple_of(CACHE_LINE) + CACHE_LINE;
        offset
    }

    pub fn bytes(&self) -> usize {
        CACHE_LINE + self.shared_bytes + self.workers * self.worker_bytes
    }

    pub fn shared(&self, memory: *mut u8) -> *mut u8 {
        memory.wrapping_add(memory.addr().wrapping_neg() % CACHE_LINE)
    }

    /// Calls `task(index, worker, the worker's part)` for each index below `tasks`.
    ///
    /// # Safety
    /// The calls may run at once, although `task` is not `Sync`: they must write to different places.
    pub unsafe fn run(
        &self,
        memory: *mut u8,
        threads: &ThreadPool,
        tasks: usize,
        task: &dyn Fn(usize, usize, *mut u8),
    ) {
        struct Shared<'a>(&'a dyn Fn(usize, usize));
        // SAFETY: only raw pointers keep the tasks from being `Sync`, and the caller vouches for their use.
        unsafe impl Sync for Shared<'_> {}

        let parts = self.shared(memory).wrapping_add(self.shared_bytes);
        let call = |index, worker| task(index, worker, parts.wrapping_add(worker * self.worker_bytes));
        if self.workers == 1 || tasks == 1 {
            return (0..tasks).for_each(|index| call(index, 0));
        }
        assert!(threads.count() <= self.workers, "the kernel was prepared for fewer threads");
        let shared = &Shared(&call);
        threads.run(tasks, &move |index, worker| {
            let Shared(call) = shared;
            call(index, worker);
        });
    }
}

/// Piece `index` of `0..total`, cut every `size`.
pub(crate) fn piece(index: usize, size: usize, total: usize) -> Range<usize> {
    index * size..total.min((index + 1) * size)
}

/// A range cut every `size`.
pub(crate) fn pieces(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    let end = range.end;
    range.step_by(size).map(move |start| start..end.min(start + size))
}
