//! cuDNN's handles and its graph API.

use std::ffi::{c_char, c_void};
use std::sync::Mutex;

use super::{Out, put};
use crate::context::{self, Handle};
use crate::cudnn::descriptor::{DESCRIPTORS, Descriptor, kind, name, ty};
use crate::cudnn::engines::Engine;
use crate::cudnn::graph::{Operation, validate};
use crate::cudnn::{Error, FLAW, Flaw, HANDLES, Result};
use crate::stream::{Stream, refuse_during_capture};
use crate::work::Work;

const MODE_FALLBACK: i64 = 2;

fn call(body: impl FnOnce() -> Result) -> u32 {
    body().map_or_else(|error| error as u32, |()| 0)
}

fn give<T>(out: Out<T>, value: T) -> Result {
    put(out, value).map_err(|_| Error::BadParam)
}

fn change(descriptor: Handle, body: impl FnOnce(&mut Descriptor) -> Result) -> Result {
    let found =
        DESCRIPTORS.get(descriptor).map_err(|_| Error::BadParam.because("a descriptor does not exist"))?;
    // The body may look other descriptors up, and this one too if the caller has made a cycle.
    let mut copy = found.lock().unwrap().clone();
    body(&mut copy).map(|()| *found.lock().unwrap() = copy)
}

#[unsafe(no_mangle)]
extern "C" fn cudnnGetVersion() -> usize {
    if *FLAW == Some(Flaw::Absent) { 0 } else { 91_901 }
}

#[unsafe(no_mangle)]
extern "C" fn cudnnGetCudartVersion() -> usize {
    if *FLAW == Some(Flaw::OtherCuda) { 12_090 } else { 13_010 }
}

#[unsafe(no_mangle)]
extern "C" fn cudnnGetErrorString(status: u32) -> *const c_char {
    match status {
        0 => c"CUDNN_STATUS_SUCCESS",
        1001 => c"CUDNN_STATUS_NOT_INITIALIZED",
        2000 => c"CUDNN_STATUS_BAD_PARAM",
        3000 => c"CUDNN_STATUS_NOT_SUPPORTED",
        5000 => c"CUDNN_STATUS_EXECUTION_FAILED",
        _ => c"CUDNN_UNKNOWN_STATUS",
    }
    .as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn cudnnCreate(handle: Out<Handle>) -> u32 {
    let ready = context::current().and_then(|_| refuse_during_capture("cudnnCreate"));
    call(|| match ready {
        Ok(()) if *FLAW != Some(Flaw::NoHandle) => give(handle, HANDLES.add(|_| Mutex::default())),
        _ => Err(Error::NotInitialized),
    })
}

#[unsafe(no_mangle)]
extern "C" fn cudnnDestroy(handle: Handle) -> u32 {
    call(|| HANDLES.remove(handle).map(drop).map_err(|_| Error::BadParam))
}

#[unsafe(no_mangle)]
extern "C" fn cudnnSetStream(handle: Handle, stream: Handle) -> u32 {
    call(|| HANDLES.get(handle).map(|its| *its.lock().unwrap() = stream).map_err(|_| Error::BadParam))
}

#[unsafe(no_mangle)]
extern "C" fn cudnnBackendCreateDescriptor(kind: u32, descriptor: Out<Handle>) -> u32 {
    call(|| Descriptor::new(kind).and_then(|new| give(descriptor, DESCRIPTORS.add(|_| Mutex::new(new)))))
}

#[unsafe(no_mangle)]
extern "C" fn cudnnBackendDestroyDescriptor(descriptor: Handle) -> u32 {
    call(|| DESCRIPTORS.remove(descriptor).map(drop).map_err(|_| Error::BadParam))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cudnnBackendSetAttribute(
    descriptor: Handle,
    name: u32,
    ty: u32,
    count: i64,
    elements: *const c_void,
) -> u32 {
    call(|| {
        Error::BadParam.unless(!elements.is_null(), "the array is null")?;
        // SAFETY: the caller gives this many elements of this type.
        let element = |index| unsafe {
            if ty::is_wide(ty) {
                *elements.cast::<i64>().add(index)
            } else {
                (*elements.cast::<u32>().add(index)).into()
            }
        };
        change(descriptor, |it| it.set(name, ty, (0..count.max(0) as usize).map(element).collect()))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cudnnBackendFinalize(descriptor: Handle) -> u32 {
    call(|| change(descriptor, |it| validate(it).map(|()| it.finalized = true)))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cudnnBackendGetAttribute(
    descriptor: Handle,
    name: u32,
    ty: u32,
    room: i64,
    count: Out<i64>,
    elements: *mut c_void,
) -> u32 {
    call(|| {
        let found = Descriptor::find(descriptor, &[kind::HEURISTIC, kind::CONFIG, kind::ENGINE, kind::PLAN])?;
        // A descriptor that is read out is an engine's index, with the graph that it is for.
        let (values, fills) = match (found.kind, name, ty) {
            (kind::HEURISTIC, name::HEURISTIC_RESULTS, ty::DESCRIPTOR) => {
                let engines = Engine::all(&Operation::of_graph(&found, name::HEURISTIC_GRAPH)?);
                let is_fallback = found.one(name::HEURISTIC_MODE) == MODE_FALLBACK;
                let listed = (0..).zip(engines).filter(|(_, engine)| engine.is_fallback == is_fallback);
                (
                    listed.map(|(index, _)| index).collect(),
                    Some((kind::CONFIG, found.one(name::HEURISTIC_GRAPH))),
                )
            }
            (kind::CONFIG, name::CONFIG_ENGINE, ty::DESCRIPTOR) => {
                (vec![found.one(name::ENGINE_INDEX)], Some((kind::ENGINE, found.one(name::ENGINE_GRAPH))))
            }
            (kind::ENGINE, name::ENGINE_NOTES, ty::NUMERICAL_NOTE) => (Engine::of(&found)?.0.notes, None),
            (kind::PLAN, name::PLAN_WORKSPACE_SIZE, ty::INT64) => {
                (vec![Engine::of_plan(&found)?.0.workspace_bytes as i64], None)
            }
            _ => {
                return Err(
                    Error::BadParam.because(format_args!("attribute {name} cannot be read as type {ty}"))
                );
            }
        };
        let room = room.max(0) as usize;
        Error::BadParam.unless(room == 0 || !elements.is_null(), "the array is null")?;
        for (index, &value) in values.iter().take(room).enumerate() {
            // SAFETY: the caller gives room for this many elements of this type, and has created any descriptors.
            unsafe {
                match fills {
                    Some((kind, graph)) => change(*elements.cast::<Handle>().add(index), |blank| {
                        Error::BadParam
                            .unless(blank.kind == kind, "the descriptor to fill has another type")?;
                        blank.attributes =
                            [(name::ENGINE_GRAPH, vec![graph]), (name::ENGINE_INDEX, vec![value])].into();
                        blank.finalized = true;
                        Ok(())
                    })?,
                    None if ty::is_wide(ty) => *elements.cast::<i64>().add(index) = value,
                    None => *elements.cast::<u32>().add(index) = value as u32,
                }
            }
        }
        give(count, if room == 0 { values.len() } else { values.len().min(room) } as i64)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cudnnBackendExecute(handle: Handle, plan: Handle, pack: Handle) -> u32 {
    call(|| {
        let stream = HANDLES.get(handle).map_err(|_| Error::BadParam.because("the handle does not exist"))?;
        let stream = Stream::get(*stream.lock().unwrap()).map_err(|_| Error::ExecutionFailed)?;
        let (engine, operation) = Engine::of_plan(&Descriptor::find(plan, &[kind::PLAN])?)?;
        let convolution =
            operation.bound(&Descriptor::find(pack, &[kind::VARIANT_PACK])?, engine.workspace_bytes)?;
        let rule =
            format_args!("an engine with the numerical notes {:?} would change the result", engine.notes);
        Error::NotSupported.unless(engine.is_exact, rule)?;
        match *FLAW {
            Some(Flaw::NoRun) => return Err(Error::ExecutionFailed),
            Some(Flaw::NoCapture) => {
                stream.refuse_if_capturing("this engine").map_err(|_| Error::ExecutionFailed)?
            }
            _ => {}
        }
        stream.submit(Work::Convolution(convolution)).map_err(|_| Error::ExecutionFailed)
    })
}
