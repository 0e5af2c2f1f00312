//! Streams, events and graphs.

use std::sync::{Arc, Mutex, OnceLock};
use std::time::Instant;

use super::{Out, call, put, require};
use crate::context::{self, Handle, Registry};
use crate::stats;
use crate::status::{Result, Status};
use crate::stream::{CaptureMode, Mark, STREAMS, Stream};
use crate::work::Work;

static EVENTS: Registry<Event> = Registry::new();
static GRAPHS: Registry<Vec<Arc<Work>>> = Registry::new();
static EXECUTABLES: Registry<Arc<Vec<Arc<Work>>>> = Registry::new();

const NON_BLOCKING: u32 = 1;
const DISABLE_TIMING: u32 = 2;

struct Event {
    timed: bool,
    record: Mutex<Record>,
}

#[derive(Clone)]
enum Record {
    Never,
    Queued(Mark, Arc<OnceLock<Instant>>),
    Captured(Handle),
}

fn record_of(event: Handle) -> Result<Record> {
    Ok(EVENTS.get(event)?.record.lock().unwrap().clone())
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamCreate(stream: Out<Handle>, flags: u32) -> u32 {
    call(|| {
        require(flags <= NON_BLOCKING)?;
        put(stream, Stream::create(context::current()?, flags != NON_BLOCKING))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamDestroy_v2(stream: Handle) -> u32 {
    call(|| STREAMS.remove(stream).map(|stream| stream.mark().reach()))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamSynchronize(stream: Handle) -> u32 {
    call(|| {
        let stream = Stream::get(stream)?;
        stream.refuse_if_capturing("cuStreamSynchronize")?;
        stream.take_turn()?;
        stream.mark().synchronize("stream")
    })
}

/// Runs the work and still reports it as pending, so that the next poll succeeds.
fn poll(mark: &Mark) -> Result {
    let was_reached = mark.is_reached();
    mark.advance();
    mark.stream.context.health()?;
    if was_reached { Ok(()) } else { Err(Status::NotReady) }
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamQuery(stream: Handle) -> u32 {
    call(|| {
        let stream = Stream::get(stream)?;
        stream.refuse_if_capturing("cuStreamQuery")?;
        poll(&stream.mark())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamWaitEvent(stream: Handle, event: Handle, _flags: u32) -> u32 {
    call(|| {
        let stream = Stream::get(stream)?;
        match record_of(event)? {
            Record::Never => Ok(()),
            Record::Queued(mark, _) => {
                stream
                    .refuse_if_capturing("waiting for an outside event")
                    .map_err(|_| Status::CaptureIsolation)?;
                stream.wait_for(mark);
                Ok(())
            }
            Record::Captured(origin) if Stream::get(origin)?.capture_status() == 0 => {
                Err(Status::InvalidValue)
            }
            Record::Captured(origin) if origin == stream.handle => Ok(()),
            Record::Captured(_) => {
                Err(Status::NotSupported.because("a capture cannot span several streams here"))
            }
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventCreate(event: Out<Handle>, flags: u32) -> u32 {
    call(|| {
        context::current()?;
        put(
            event,
            EVENTS.add(|_| Event { timed: flags & DISABLE_TIMING == 0, record: Mutex::new(Record::Never) }),
        )
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventDestroy_v2(event: Handle) -> u32 {
    call(|| EVENTS.remove(event).map(drop))
}

#[unsafe(no_mangle)]
extern "C" fn cuEventRecord(event: Handle, stream: Handle) -> u32 {
    call(|| {
        let (event, stream) = (EVENTS.get(event)?, Stream::get(stream)?);
        let record = if stream.capture_status() == 0 {
            let time = Arc::new(OnceLock::new());
            stream.submit(Work::Timestamp(time.clone()))?;
            Record::Queued(stream.mark(), time)
        } else {
            Record::Captured(stream.handle)
        };
        *event.record.lock().unwrap() = record;
        Ok(())
    })
}

fn with_mark(event: Handle, action: impl FnOnce(&Mark) -> Result) -> u32 {
    call(|| match record_of(event)? {
        Record::Never => Ok(()),
        Record::Queued(mark, _) => action(&mark),
        Record::Captured(origin) => {
            let _ = Stream::get(origin)?.refuse_if_capturing("waiting for a captured event");
            Err(Status::CapturedEvent)
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventSynchronize(event: Handle) -> u32 {
    with_mark(event, |mark| mark.synchronize("event"))
}

#[unsafe(no_mangle)]
extern "C" fn cuEventQuery(event: Handle) -> u32 {
    with_mark(event, poll)
}

#[unsafe(no_mangle)]
extern "C" fn cuEventElapsedTime_v2(milliseconds: Out<f32>, start: Handle, end: Handle) -> u32 {
    let time = |event| match record_of(event)? {
        Record::Queued(_, time) if EVENTS.get(event)?.timed => time.get().copied().ok_or(Status::NotReady),
        Record::Captured(_) => Err(Status::CapturedEvent),
        _ => Err(Status::InvalidHandle),
    };
    call(|| {
        let (start, end) = (time(start)?, time(end)?);
        // A difference of instants stops at zero, so one of these two is the whole answer.
        put(milliseconds, ((end - start).as_secs_f32() - (start - end).as_secs_f32()) * 1e3)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventElapsedTime(milliseconds: Out<f32>, start: Handle, end: Handle) -> u32 {
    cuEventElapsedTime_v2(milliseconds, start, end)
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamBeginCapture_v2(stream: Handle, mode: u32) -> u32 {
    let modes = [CaptureMode::Global, CaptureMode::ThreadLocal, CaptureMode::Relaxed];
    call(|| Stream::get(stream)?.begin_capture(*modes.get(mode as usize).ok_or(Status::InvalidValue)?))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamIsCapturing(stream: Handle, status: Out<u32>) -> u32 {
    call(|| put(status, Stream::get(stream)?.capture_status()))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamEndCapture(stream: Handle, graph: Out<Handle>) -> u32 {
    call(|| {
        let captured = Stream::get(stream)?.end_capture().map(|nodes| GRAPHS.add(|_| nodes));
        put(graph, captured.unwrap_or(0))?;
        captured.map(drop)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphInstantiateWithFlags(executable: Out<Handle>, graph: Handle, flags: u64) -> u32 {
    /// Freeing on launch and node priorities, which change nothing here. The upload flag needs another call.
    const ACCEPTED_FLAGS: u64 = 1 | 8;
    call(|| {
        require(flags & !ACCEPTED_FLAGS == 0)?;
        let nodes = GRAPHS.get(graph).map_err(|_| Status::InvalidValue)?;
        put(executable, EXECUTABLES.add(|_| nodes))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphUpload(executable: Handle, stream: Handle) -> u32 {
    call(|| {
        require(EXECUTABLES.get(executable).is_ok())?;
        Stream::get(stream)?.refuse_if_capturing("cuGraphUpload")
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphLaunch(executable: Handle, stream: Handle) -> u32 {
    call(|| {
        let (nodes, stream) =
            (EXECUTABLES.get(executable).map_err(|_| Status::InvalidValue)?, Stream::get(stream)?);
        stream.refuse_if_capturing("cuGraphLaunch")?;
        stats::record("graph_launch", format_args!("\"nodes\":{},\"stream\":{}", nodes.len(), stream.handle));
        nodes.iter().try_for_each(|node| stream.enqueue(node.clone(), true))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphDestroy(graph: Handle) -> u32 {
    call(|| require(GRAPHS.remove(graph).is_ok()))
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphExecDestroy(executable: Handle) -> u32 {
    call(|| require(EXECUTABLES.remove(executable).is_ok()))
}
