//! The worker threads of the CPU device.
//!
//! A step is hundreds of parallel regions, many of a few microseconds. Rayon's caller sleeps while its pool works,
//! which costs two trips through the scheduler a region, so this pool lets the caller work and keeps workers awake briefly.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicIsize, AtomicPtr, AtomicUsize, fence};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

/// Takes the number of a task, then that of the worker which runs it.
type Job<'a> = &'a (dyn Fn(usize, usize) + Sync);

/// Polls before a waiting thread starts to offer its core to others: a few microseconds.
const SPINS: usize = 200;
/// How long it then keeps offering its core before it sleeps.
const PATIENCE: Duration = Duration::from_micros(300);

pub(crate) struct ThreadPool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
}

struct Shared {
    /// One for each worker. A worker starts on its own, so that it meets the same data in each region.
    queues: Vec<Queue>,
    /// Points at the caller's [`Job`] while any task is unfinished.
    job: AtomicPtr<()>,
    unfinished: AtomicUsize,
    running: AtomicBool,
    panicked: AtomicBool,
    closing: AtomicBool,
    work: Signal,
    done: Signal,
}

/// The tasks `end - left..end`, on cache lines of their own.
#[derive(Default)]
#[repr(align(128))]
struct Queue {
    left: AtomicIsize,
    end: AtomicUsize,
}

impl ThreadPool {
    /// `count` includes the caller. If the system refuses a thread, the others take its share.
    pub fn new(count: usize) -> Self {
        let shared = Arc::new(Shared {
            queues: (0..count.max(1)).map(|_| Queue::default()).collect(),
            job: AtomicPtr::default(),
            unfinished: AtomicUsize::new(0),
            running: AtomicBool::new(false),
            panicked: AtomicBool::new(false),
            closing: AtomicBool::new(false),
            work: Signal::default(),
            done: Signal::default(),
        });
        let spawn = |worker| {
            let shared = Arc::clone(&shared);
            std::thread::Builder::new().name(format!("halfpass-{worker}")).spawn(move || shared.serve(worker))
        };
        Self { workers: (1..count).map_while(|worker| spawn(worker).ok()).collect(), shared }
    }

    pub fn count(&self) -> usize {
        self.shared.queues.len()
    }

    /// Calls `job(task, worker)` once for each task, in no set order, and waits for all.
    ///
    /// `worker` is below `count()`, and no two calls with the same one overlap. A job must not call `run`.
    pub fn run(&self, tasks: usize, job: Job) {
        if tasks <= 1 || self.workers.is_empty() {
            return (0..tasks).for_each(|task| job(task, 0));
        }
        let shared = &*self.shared;
        assert!(!shared.running.swap(true, Acquire), "parallel regions must not overlap");
        shared.job.store((&raw const job).cast_mut().cast(), Relaxed);
        shared.unfinished.store(tasks, Relaxed);
        let mut start = 0;
        for (worker, queue) in shared.queues.iter().enumerate() {
            let end = (tasks * (worker + 1)).div_ceil(self.count());
            queue.end.store(end, Relaxed);
            queue.left.store((end - start) as isize, Release);
            start = end;
        }
        shared.work.notify();
        // The caller steals whatever is left, so it never waits for a worker that has not been given a core.
        shared.drain(0);
        shared.done.wait_until(|| shared.unfinished.load(Acquire) == 0);
        shared.running.store(false, Release);
        assert!(!shared.panicked.swap(false, Relaxed), "a task panicked");
    }
}

impl Drop for ThreadPool {
    fn drop(&mut self) {
        self.shared.closing.store(true, Release);
        self.shared.work.notify();
        self.workers.drain(..).for_each(|worker| drop(worker.join()));
    }
}

impl Shared {
    fn serve(&self, worker: usize) {
        while !self.closing.load(Acquire) {
            self.work.wait_until(|| self.queues[worker].left.load(Relaxed) > 0 || self.closing.load(Relaxed));
            self.drain(worker);
        }
    }

    fn drain(&self, worker: usize) {
        let mut finished = 0;
        for queue in self.queues[worker..].iter().chain(&self.queues[..worker]) {
            while queue.left.load(Relaxed) > 0 {
                let Ok(left @ 1..) = usize::try_from(queue.left.fetch_sub(1, Acquire)) else { break };
                // SAFETY: a task has been claimed, so `run`, which owns the job, waits until it is counted below.
                let job = unsafe { *self.job.load(Relaxed).cast::<Job>() };
                let task = queue.end.load(Relaxed) - left;
                if catch_unwind(AssertUnwindSafe(|| job(task, worker))).is_err() {
                    self.panicked.store(true, Relaxed);
                }
                finished += 1;
            }
        }
        if finished > 0 && self.unfinished.fetch_sub(finished, Release) == finished && worker != 0 {
            self.done.notify();
        }
    }
}

/// Waiting that spins, then yields, then sleeps. Notifying is nearly free while nobody sleeps.
#[derive(Default)]
#[repr(align(128))]
struct Signal {
    sleepers: AtomicUsize,
    lock: Mutex<()>,
    changed: Condvar,
}

impl Signal {
    fn wait_until(&self, ready: impl Fn() -> bool) {
        for _ in 0..SPINS {
            if ready() {
                return;
            }
            std::hint::spin_loop();
        }
        let start = Instant::now();
        while start.elapsed() < PATIENCE {
            if ready() {
                return;
            }
            std::thread::yield_now();
        }
        let guard = self.lock.lock().unwrap_or_else(PoisonError::into_inner);
        self.sleepers.fetch_add(1, Relaxed);
        // With the fence in `notify`: either that side sees this sleeper, or this side sees its change.
        fence(SeqCst);
        drop(self.changed.wait_while(guard, |()| !ready()));
        self.sleepers.fetch_sub(1, Relaxed);
    }

    fn notify(&self) {
        fence(SeqCst);
        if self.sleepers.load(Relaxed) > 0 {
            drop(self.lock.lock());
            self.changed.notify_all();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once_on_a_worker_of_its_own() {
        for count in 1..=4 {
            let threads = ThreadPool::new(count);
            let busy: Vec<_> = (0..count).map(|_| AtomicBool::new(false)).collect();
            for tasks in (0..40).cycle().take(400) {
                if tasks == 20 {
                    std::thread::sleep(2 * PATIENCE);
                }
                let runs: Vec<_> = (0..tasks).map(|_| AtomicUsize::new(0)).collect();
                threads.run(tasks, &|task, worker| {
                    assert!(!busy[worker].swap(true, SeqCst));
                    runs[task].fetch_add(1, Relaxed);
                    busy[worker].store(false, SeqCst);
                });
                assert!(runs.iter().all(|runs| runs.load(Relaxed) == 1));
            }
        }
    }

    #[test]
    fn a_panic_reaches_the_caller_and_the_pool_survives() {
        let threads = ThreadPool::new(2);
        assert!(catch_unwind(AssertUnwindSafe(|| threads.run(8, &|task, _| assert_ne!(task, 7)))).is_err());
        let total = AtomicUsize::new(0);
        threads.run(8, &|task, _| _ = total.fetch_add(task, Relaxed));
        assert_eq!(total.into_inner(), 28);
    }
}
