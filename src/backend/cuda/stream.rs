//! A queue of work on the GPU, and the graphs and events that are recorded from it.

use std::ptr::null_mut;
use std::sync::Arc;
use std::time::Duration;

use super::driver::{Context, Function, check};
use super::sys::{self, CUstream_flags, CUstreamCaptureMode};
use crate::error::Result;

pub(super) struct Stream {
    handle: sys::CUstream,
    context: Arc<Context>,
}

/// Recorded work that one call queues again.
pub(super) struct Graph {
    handle: sys::CUgraphExec,
    context: Arc<Context>,
}

/// The moment at which the GPU reaches a place in a stream.
pub(super) struct Event {
    handle: sys::CUevent,
    context: Arc<Context>,
}

// SAFETY: the driver's handles belong to a context, not to a thread.
unsafe impl Send for Stream {}
// SAFETY: the driver lets several threads use a stream at once.
unsafe impl Sync for Stream {}
// SAFETY: as for a stream.
unsafe impl Send for Graph {}
// SAFETY: as above.
unsafe impl Send for Event {}

impl Stream {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let mut handle = null_mut();
        // SAFETY: it writes one handle.
        let status =
            unsafe { sys::cuStreamCreate(&mut handle, CUstream_flags::CU_STREAM_NON_BLOCKING as u32) };
        check(status, "create a stream").map(|()| Self { handle, context: context.clone() })
    }

    pub fn handle(&self) -> sys::CUstream {
        self.handle
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream lives as long as `self`.
        check(unsafe { sys::cuStreamSynchronize(self.handle) }, "finish the queued work")
    }

    /// Any thread may ask. A stream that has failed is not busy.
    pub fn is_busy(&self) -> bool {
        // SAFETY: the stream lives as long as `self`.
        self.context.bind().is_ok()
            && unsafe { sys::cuStreamQuery(self.handle) } == sys::CUresult::CUDA_ERROR_NOT_READY
    }

    /// Queues a copy between device addresses.
    pub fn copy(&self, to: u64, from: u64, bytes: usize) -> Result<()> {
        // SAFETY: it touches no host memory.
        check(unsafe { sys::cuMemcpyDtoDAsync_v2(to, from, bytes, self.handle) }, "copy within the GPU")
    }

    /// # Safety
    /// The function's module is loaded, and its one parameter is an array as long as `arguments`.
    pub unsafe fn launch(
        &self,
        function: Function,
        blocks: u32,
        threads: u32,
        arguments: &[u64],
    ) -> Result<()> {
        let mut parameters = [arguments.as_ptr().cast_mut().cast()];
        let parameters = parameters.as_mut_ptr();
        // SAFETY: the driver copies the parameter, whose size the caller vouches for, before it returns.
        let status = unsafe {
            sys::cuLaunchKernel(
                function.handle,
                blocks,
                1,
                1,
                threads,
                1,
                1,
                function.shared_bytes,
                self.handle,
                parameters,
                null_mut(),
            )
        };
        check(status, "launch a kernel")
    }

    /// Records what `enqueue` queues, and runs none of it.
    pub fn capture(&self, enqueue: impl FnOnce() -> Result<()>) -> Result<Graph> {
        let (mut graph, mut handle) = (null_mut(), null_mut());
        let action = "record a step as a graph";
        let _alone = self.context.exclusive();
        let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        // SAFETY: the stream lives as long as `self`.
        check(unsafe { sys::cuStreamBeginCapture_v2(self.handle, mode) }, action)?;
        // The capture is ended even after a failure, or the stream would be of no further use.
        let enqueued = enqueue();
        // SAFETY: the calls write the two locals, and the executable graph does not need the recorded one.
        unsafe {
            let ended = enqueued.and(check(sys::cuStreamEndCapture(self.handle, &mut graph), action));
            let built =
                ended.and_then(|()| check(sys::cuGraphInstantiateWithFlags(&mut handle, graph, 0), action));
            if !graph.is_null() {
                sys::cuGraphDestroy(graph);
            }
            built.map(|()| Graph { handle, context: self.context.clone() })
        }
    }

    pub fn replay(&self, graph: &Graph) -> Result<()> {
        // SAFETY: both handles are alive.
        check(unsafe { sys::cuGraphLaunch(graph.handle, self.handle) }, "launch a step")
    }

    pub fn event(&self) -> Result<Event> {
        let mut handle = null_mut();
        // SAFETY: it writes one handle.
        let status = unsafe { sys::cuEventCreate(&mut handle, 0) };
        check(status, "create an event").map(|()| Event { handle, context: self.context.clone() })
    }

    /// Holds later work back until the GPU has passed the event's latest record, if it has one.
    pub fn wait_for(&self, event: &Event) -> Result<()> {
        // SAFETY: both handles are alive.
        check(unsafe { sys::cuStreamWaitEvent(self.handle, event.handle, 0) }, "wait for an event")
    }

    pub fn record(&self, event: &Event) -> Result<()> {
        // SAFETY: both handles are alive.
        check(unsafe { sys::cuEventRecord(event.handle, self.handle) }, "record an event")
    }
}

impl Event {
    /// The GPU must have passed both.
    pub fn since(&self, earlier: &Self) -> Result<Duration> {
        let mut milliseconds = 0.0;
        // SAFETY: both handles are alive, and it writes one float.
        let status = unsafe { sys::cuEventElapsedTime(&mut milliseconds, earlier.handle, self.handle) };
        check(status, "time a step")?;
        Ok(Duration::try_from_secs_f32(milliseconds / 1e3).unwrap_or_default())
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: `new` created it.
        self.context.release(|| unsafe { sys::cuStreamDestroy_v2(self.handle) });
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: `capture` created it.
        self.context.release(|| unsafe { sys::cuGraphExecDestroy(self.handle) });
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: `event` created it.
        self.context.release(|| unsafe { sys::cuEventDestroy_v2(self.handle) });
    }
}
