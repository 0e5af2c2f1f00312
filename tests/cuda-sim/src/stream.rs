//! Streams and their capture. Work runs only when the host waits for it, so a missing sync shows.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::thread::{self, ThreadId};
use std::time::Duration;

use crate::context::{self, Context, Handle, Registry};
use crate::stats;
use crate::status::{Result, Status};
use crate::work::Work;

pub static STREAMS: Registry<Stream> = Registry::new();

/// Like a real launch queue, a full one makes the host wait.
const QUEUE_LIMIT: usize = 1024;

pub struct Stream {
    pub handle: Handle,
    pub context: Arc<Context>,
    /// Whether it takes turns with the default stream.
    blocking: bool,
    queue: Mutex<Queue>,
    /// Held while an item runs.
    running: Mutex<()>,
    capture: Mutex<Option<Capture>>,
}

#[derive(Default)]
struct Queue {
    items: VecDeque<Item>,
    finished: usize,
}

#[derive(Clone)]
enum Item {
    Work(Arc<Work>),
    Wait(Mark),
}

#[derive(Clone, Copy, PartialEq)]
pub enum CaptureMode {
    Global,
    ThreadLocal,
    Relaxed,
}

struct Capture {
    mode: CaptureMode,
    thread: ThreadId,
    nodes: Vec<Arc<Work>>,
    invalidated: bool,
}

/// A point in a stream's queue.
#[derive(Clone)]
pub struct Mark {
    pub stream: Arc<Stream>,
    position: usize,
}

impl Mark {
    pub fn is_reached(&self) -> bool {
        self.stream.queue.lock().unwrap().finished >= self.position
    }

    /// Runs the work before the mark, on the calling thread. As on hardware, a collective may wait for ever.
    pub fn reach(&self) {
        while !self.advance() {
            thread::sleep(Duration::from_micros(200));
        }
    }

    /// Runs as much of that work as needs no wait for another rank, and says whether that was all.
    pub fn advance(&self) -> bool {
        let stream = &*self.stream;
        while !self.is_reached() {
            let running = stream.running.lock().unwrap();
            let next = stream.queue.lock().unwrap().items.front().cloned();
            match next {
                _ if self.is_reached() => break,
                Some(Item::Wait(other)) if !other.is_reached() => {
                    // Holding one stream while running another could deadlock.
                    drop(running);
                    if !other.advance() {
                        return false;
                    }
                    continue;
                }
                Some(Item::Work(work)) if stream.context.health().is_ok() => {
                    if matches!(&*work, Work::Collective(collective) if collective.must_wait()) {
                        return false;
                    }
                    work.run().unwrap_or_else(|fault| stream.context.fail(fault));
                }
                _ => {}
            }
            let mut queue = stream.queue.lock().unwrap();
            queue.items.pop_front();
            queue.finished += 1;
        }
        true
    }

    /// A wait that the host asked for, which is logged.
    pub fn synchronize(&self, kind: &str) -> Result {
        stats::record("sync", format_args!("\"kind\":\"{kind}\",\"stream\":{}", self.stream.handle));
        self.reach();
        self.stream.context.health()
    }
}

/// Refuses a call that may synchronise, such as an allocation, while a capture forbids it on this thread.
pub fn refuse_during_capture(call: &str) -> Result {
    let forbids = |capture: &Capture| match capture.mode {
        CaptureMode::Global => true,
        CaptureMode::ThreadLocal => capture.thread == thread::current().id(),
        CaptureMode::Relaxed => false,
    };
    let mut streams = STREAMS.all();
    streams.retain(|stream| stream.capture.lock().unwrap().as_ref().is_some_and(forbids));
    streams.iter().try_for_each(|stream| stream.refuse_if_capturing(call))
}

impl Stream {
    pub fn create(context: Arc<Context>, blocking: bool) -> Handle {
        let (queue, running, capture) = Default::default();
        STREAMS.add(|handle| Self { handle, context, blocking, queue, running, capture })
    }

    /// Handles 0, 1 and 2 all name the default stream.
    pub fn get(handle: Handle) -> Result<Arc<Self>> {
        let stream = if handle <= 2 { context::current()?.legacy_stream()? } else { STREAMS.get(handle)? };
        stream.context.health()?;
        Ok(stream)
    }

    pub fn mark(self: &Arc<Self>) -> Mark {
        let queue = self.queue.lock().unwrap();
        Mark { stream: self.clone(), position: queue.finished + queue.items.len() }
    }

    pub fn wait_for(&self, mark: Mark) {
        if !mark.is_reached() {
            self.queue.lock().unwrap().items.push_back(Item::Wait(mark));
        }
    }

    /// Applies the implicit ordering between the default stream and the blocking ones.
    pub fn take_turn(&self) -> Result {
        if self.context.is_legacy(self.handle) {
            for other in
                self.context.streams().iter().filter(|other| other.blocking && other.handle != self.handle)
            {
                other.refuse_if_capturing("using the default stream").map_err(|_| Status::CaptureImplicit)?;
                self.wait_for(other.mark());
            }
        } else if self.blocking {
            self.wait_for(self.context.legacy_stream()?.mark());
        }
        Ok(())
    }

    /// Queues the work, or adds it to the graph being captured.
    pub fn submit(self: &Arc<Self>, work: Work) -> Result {
        if let Some(capture) = &mut *self.capture.lock().unwrap() {
            capture.nodes.push(Arc::new(work));
            return if capture.invalidated { Err(Status::CaptureInvalidated) } else { Ok(()) };
        }
        self.enqueue(Arc::new(work), false)
    }

    pub fn enqueue(self: &Arc<Self>, work: Arc<Work>, in_graph: bool) -> Result {
        self.take_turn()?;
        work.log(self.handle, in_graph);
        let mut queue = self.queue.lock().unwrap();
        queue.items.push_back(Item::Work(work));
        if queue.items.len() > QUEUE_LIMIT {
            drop(queue);
            self.mark().reach();
        }
        Ok(())
    }

    /// As a `CUstreamCaptureStatus`.
    pub fn capture_status(&self) -> u32 {
        self.capture.lock().unwrap().as_ref().map_or(0, |capture| 1 + u32::from(capture.invalidated))
    }

    /// Like the real driver, this also spoils the capture.
    pub fn refuse_if_capturing(&self, call: &str) -> Result {
        let Some(capture) = &mut *self.capture.lock().unwrap() else { return Ok(()) };
        capture.invalidated = true;
        Err(Status::CaptureUnsupported.because(format_args!("{call} is not allowed during stream capture")))
    }

    pub fn begin_capture(&self, mode: CaptureMode) -> Result {
        let mut capture = self.capture.lock().unwrap();
        if self.context.is_legacy(self.handle) {
            return Err(Status::CaptureUnsupported.because("the default stream cannot be captured"));
        } else if capture.is_some() {
            return Err(Status::IllegalState);
        }
        *capture =
            Some(Capture { mode, thread: thread::current().id(), nodes: Vec::new(), invalidated: false });
        Ok(())
    }

    pub fn end_capture(&self) -> Result<Vec<Arc<Work>>> {
        let capture = self.capture.lock().unwrap().take().ok_or(Status::IllegalState)?;
        if capture.mode != CaptureMode::Relaxed && capture.thread != thread::current().id() {
            Err(Status::CaptureWrongThread)
        } else if capture.invalidated {
            Err(Status::CaptureInvalidated)
        } else {
            Ok(capture.nodes)
        }
    }
}
