//! NCCL's communicators, all-reduce and broadcast.

use std::ffi::{CStr, c_char};
use std::path::PathBuf;
use std::sync::atomic::{AtomicU32, Ordering};

use super::{Out, put};
use crate::context::{self, Handle, Registry};
use crate::float::Format;
use crate::ranks::{Action, Collective, Element, Member};
use crate::stream::{Stream, refuse_during_capture};
use crate::work::Work;

static MEMBERS: Registry<Member> = Registry::new();

#[derive(Clone, Copy)]
enum Error {
    Cuda = 1,
    System = 2,
    InvalidArgument = 4,
    Remote = 6,
}

type Result<T = ()> = std::result::Result<T, Error>;

/// The name of a folder in the temporary one, padded with NULs.
#[repr(C)]
struct UniqueId([u8; 128]);

fn call(body: impl FnOnce() -> Result) -> u32 {
    body().map_or_else(|error| error as u32, |()| 0)
}

fn folder(id: &UniqueId) -> Result<PathBuf> {
    let name = CStr::from_bytes_until_nul(&id.0).ok().and_then(|name| name.to_str().ok());
    let name = name.filter(|name| name.starts_with("cuda-sim-")).ok_or(Error::InvalidArgument)?;
    Ok(std::env::temp_dir().join(name))
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetUniqueId(out: Out<UniqueId>) -> u32 {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    call(|| {
        let name = format!("cuda-sim-nccl-{}-{}", std::process::id(), NEXT.fetch_add(1, Ordering::Relaxed));
        let mut id = UniqueId([0; 128]);
        id.0[..name.len()].copy_from_slice(name.as_bytes());
        // A run that was killed may have left one of this name.
        let _ = std::fs::remove_dir_all(folder(&id)?);
        std::fs::create_dir(folder(&id)?).map_err(|_| Error::System)?;
        put(out, id).map_err(|_| Error::InvalidArgument)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommInitRank(comm: Out<Handle>, size: i32, id: UniqueId, rank: i32) -> u32 {
    call(|| {
        context::current()
            .and_then(|_| refuse_during_capture("ncclCommInitRank"))
            .map_err(|_| Error::Cuda)?;
        if !(0..size).contains(&rank) {
            return Err(Error::InvalidArgument);
        }
        let member = Member::join(folder(&id)?, rank as usize, size as usize).map_err(|fault| {
            fault.status.because(fault.message);
            Error::System
        })?;
        put(comm, MEMBERS.add(|_| member)).map_err(|_| Error::InvalidArgument)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommAbort(comm: Handle) -> u32 {
    call(|| MEMBERS.remove(comm).map(|member| member.leave()).map_err(|_| Error::InvalidArgument))
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommGetAsyncError(comm: Handle, status: Out<u32>) -> u32 {
    call(|| {
        let is_deserted = MEMBERS.get(comm).map_err(|_| Error::InvalidArgument)?.is_deserted();
        put(status, if is_deserted { Error::Remote as u32 } else { 0 }).map_err(|_| Error::InvalidArgument)
    })
}

fn submit(
    action: Action,
    [from, to]: [u64; 2],
    count: usize,
    ty: i32,
    comm: Handle,
    stream: Handle,
) -> Result {
    let element = match ty {
        1 => Element::U8,
        2 => Element::I32,
        4 => Element::I64,
        6 => Element::Float(Format::F16),
        7 => Element::Float(Format::F32),
        8 => Element::Float(Format::F64),
        9 => Element::Float(Format::Bf16),
        _ => return Err(Error::InvalidArgument),
    };
    let member = MEMBERS.get(comm).map_err(|_| Error::InvalidArgument)?;
    if matches!(action, Action::Broadcast(root) if root >= member.size) {
        return Err(Error::InvalidArgument);
    }
    let work = Work::Collective(Collective { member, action, element, count, from, to });
    Stream::get(stream).and_then(|stream| stream.submit(work)).map_err(|_| Error::Cuda)
}

#[unsafe(no_mangle)]
extern "C" fn ncclAllReduce(
    from: u64,
    to: u64,
    count: usize,
    ty: i32,
    op: i32,
    comm: Handle,
    stream: Handle,
) -> u32 {
    call(|| {
        let action = match op {
            0 => Action::Sum,
            2 => Action::Max,
            3 => Action::Min,
            _ => return Err(Error::InvalidArgument),
        };
        submit(action, [from, to], count, ty, comm, stream)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclBroadcast(
    from: u64,
    to: u64,
    count: usize,
    ty: i32,
    root: i32,
    comm: Handle,
    stream: Handle,
) -> u32 {
    call(|| submit(Action::Broadcast(root as usize), [from, to], count, ty, comm, stream))
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetErrorString(status: u32) -> *const c_char {
    match status {
        0 => c"no error",
        1 => c"unhandled cuda error",
        2 => c"unhandled system error",
        4 => c"invalid argument",
        6 => c"remote process exited or there was a network error",
        _ => c"unknown result code",
    }
    .as_ptr()
}
