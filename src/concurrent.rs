//! Lets the main program and the startup program be handled side by side.

use std::thread;

/// Runs two jobs, the second on another thread if that is `worthwhile` and one can be had.
pub(crate) fn both<A, B: Send>(
    worthwhile: bool,
    first: impl FnOnce() -> A,
    second: impl Fn() -> B + Sync,
) -> (A, B) {
    thread::scope(|scope| {
        let helper = worthwhile.then(|| thread::Builder::new().spawn_scoped(scope, &second).ok()).flatten();
        let first = first();
        match helper {
            Some(helper) => (first, helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))),
            None => (first, second()),
        }
    })
}

/// Starting a thread costs about as much as handling this many ops.
pub(crate) const OPS_WORTH_A_THREAD: usize = 100;
