//! Ends a collective that can never finish.
//!
//! NCCL's kernels spin until every rank has taken part, and the host may wait for them in nearly any call to the
//! driver: a copy, an allocation, a full launch queue. So a thread of its own watches them, and aborts the
//! communicator, which makes them return. The waits themselves stay plain.

use std::ffi::OsString;
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crate::error::{Error, Result};

const VARIABLE: &str = "HALFPASS_NCCL_TIMEOUT";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);
const INTERVAL: Duration = Duration::from_millis(100);
const QUERY_TIMEOUT: Duration = Duration::from_secs(2);

/// What the thread needs of a communicator.
pub(super) trait Watched: Send + Sync + 'static {
    /// What has gone wrong in the background.
    fn fault(&self) -> Option<String>;

    /// Whether a collective is still queued or running.
    fn is_busy(&self) -> bool;

    /// Called once, after which nothing else is.
    fn abort(&self);
}

/// Aborts the communicator when it is dropped, if it has not had to before.
pub(super) struct Watchdog {
    state: Arc<Mutex<State>>,
    thread: Option<(Sender<()>, JoinHandle<()>)>,
}

#[derive(Default)]
struct State {
    /// When the latest collective was begun, unless all are known to be over.
    begun: Option<Instant>,
    /// The owner is inside NCCL.
    is_calling: bool,
    /// Why the communicator was aborted.
    failure: Option<Error>,
}

/// How long the other ranks may take to join a collective.
pub(super) fn timeout() -> Result<Duration> {
    parse_timeout(std::env::var_os(VARIABLE))
}

fn parse_timeout(text: Option<OsString>) -> Result<Duration> {
    let Some(text) = text.filter(|text| !text.is_empty()) else { return Ok(DEFAULT_TIMEOUT) };
    let seconds = text.to_str().and_then(|text| Duration::try_from_secs_f64(text.parse().ok()?).ok());
    seconds
        .filter(|seconds| !seconds.is_zero())
        .ok_or_else(|| Error::device(format!("{VARIABLE} is {text:?}; give a number of seconds above 0")))
}

impl Watchdog {
    pub fn start(watched: Arc<impl Watched>, timeout: Duration) -> Result<Self> {
        let (state, (stop, stopped)) = (Arc::<Mutex<State>>::default(), channel());
        let (shared, own) = (state.clone(), watched.clone());
        let watch = move || {
            while stopped.recv_timeout(INTERVAL) == Err(RecvTimeoutError::Timeout) {
                let mut state = lock(&shared);
                state.failure = state.judge(&own, timeout).map(Error::device);
                if state.failure.is_some() {
                    break;
                }
            }
            own.abort();
        };
        let thread =
            std::thread::Builder::new().name("nccl-watchdog".into()).spawn(watch).map_err(|error| {
                watched.abort();
                Error::device(format!("cannot start a thread to watch the other ranks: {error}"))
            })?;
        Ok(Self { state, thread: Some((stop, thread)) })
    }

    /// Makes a call that queues a collective, unless the communicator is gone.
    pub fn queue(&self, call: impl FnOnce() -> Result<()>) -> Result<()> {
        let mut state = lock(&self.state);
        state.failure.clone().map_or(Ok(()), Err)?;
        (state.begun, state.is_calling) = (Some(Instant::now()), true);
        drop(state);
        let outcome = call();
        lock(&self.state).is_calling = false;
        self.check().and(outcome)
    }

    /// Call this after a wait: an aborted collective ends like any other, and leaves junk.
    pub fn check(&self) -> Result<()> {
        lock(&self.state).failure.clone().map_or(Ok(()), Err)
    }
}

impl State {
    /// Why to give up.
    fn judge(&mut self, watched: &Arc<impl Watched>, timeout: Duration) -> Option<String> {
        let is_overdue = self.begun?.elapsed() > timeout;
        // NCCL is not made for two threads at once, so only a call that is stuck is disturbed.
        let fault = if self.is_calling { None } else { watched.fault() };
        if fault.is_none() && !is_overdue {
            return None;
        }
        // A rank that has done its part may leave.
        if !self.is_calling && !is_busy(watched) {
            self.begun = None;
            return None;
        }
        Some(match fault {
            Some(fault) => {
                format!("another rank has died or cannot be reached; see its output (NCCL: {fault})")
            }
            None => format!(
                "another rank has died or hangs: a collective has waited {} s for it; if it is only slow, raise \
                 {VARIABLE}",
                timeout.as_secs_f64()
            ),
        })
    }
}

/// The driver may hold a query back while another thread waits for the GPU, so no answer means yes.
fn is_busy(watched: &Arc<impl Watched>) -> bool {
    let (watched, (answer, answered)) = (watched.clone(), channel());
    let _ = std::thread::Builder::new().spawn(move || answer.send(watched.is_busy()));
    answered.recv_timeout(QUERY_TIMEOUT).unwrap_or(true)
}

fn lock(state: &Mutex<State>) -> MutexGuard<'_, State> {
    state.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.thread.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use super::*;

    /// Idle, with a fault in the background.
    #[derive(Default)]
    struct Deserted {
        aborts: AtomicUsize,
        driver: Mutex<()>,
    }

    impl Watched for Deserted {
        fn fault(&self) -> Option<String> {
            Some("remote process exited".into())
        }

        fn is_busy(&self) -> bool {
            drop(self.driver.lock());
            false
        }

        fn abort(&self) {
            self.aborts.fetch_add(1, Ordering::Relaxed);
        }
    }

    #[test]
    fn finished_collectives_never_fail() {
        let mut state = State { begun: Some(Instant::now()), ..State::default() };
        assert_eq!(state.judge(&Arc::<Deserted>::default(), Duration::ZERO), None);
    }

    #[test]
    fn a_query_that_hangs_does_not_stop_the_abort() {
        let watched = Arc::<Deserted>::default();
        let _held = watched.driver.lock();
        let mut state = State { begun: Some(Instant::now()), ..State::default() };
        assert!(state.judge(&watched, DEFAULT_TIMEOUT).unwrap().contains("remote process exited"));
    }

    #[test]
    fn a_call_that_is_stuck_inside_nccl_is_aborted_once() {
        let watched = Arc::<Deserted>::default();
        let watchdog = Watchdog::start(watched.clone(), Duration::from_millis(1)).unwrap();
        let began = Instant::now();
        let stuck = watchdog.queue(|| {
            while watched.aborts.load(Ordering::Relaxed) == 0 && began.elapsed().as_secs() < 30 {
                std::thread::sleep(Duration::from_millis(1));
            }
            Ok(())
        });
        assert!(stuck.unwrap_err().to_string().contains("has waited 0.001 s"));
        watchdog.queue(|| unreachable!("the communicator is gone")).unwrap_err();
        drop(watchdog);
        assert_eq!(watched.aborts.load(Ordering::Relaxed), 1);
    }

    #[test]
    fn a_timeout_is_a_positive_number_of_seconds() {
        assert_eq!(parse_timeout(Some("1.5".into())).unwrap(), Duration::from_millis(1500));
        for bad in ["0", "-1", "10m", "nan", "1e99"] {
            let message = parse_timeout(Some(bad.into())).unwrap_err().to_string();
            assert!(message.starts_with("HALFPASS_NCCL_TIMEOUT is"), "{message}");
        }
    }
}
