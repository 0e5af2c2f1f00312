//! Allocation, copies and fills.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use super::{Out, call, put, require};
use crate::context::{self, Handle};
use crate::memory::{self, Buffer};
use crate::settings::SETTINGS;
use crate::status::{Result, Status};
use crate::stream::{Stream, refuse_during_capture};
use crate::work::{HostBytes, Work};

/// Pinned host memory, by address.
static PINNED: Mutex<BTreeMap<usize, Arc<Buffer>>> = Mutex::new(BTreeMap::new());

#[unsafe(no_mangle)]
extern "C" fn cuMemGetInfo_v2(free: Out<usize>, total: Out<usize>) -> u32 {
    call(|| put(free, context::free_bytes(context::current()?.device)).and(put(total, SETTINGS.memory)))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAlloc_v2(address: Out<u64>, bytes: usize) -> u32 {
    call(|| {
        refuse_during_capture("cuMemAlloc")?;
        require(bytes > 0)?;
        put(address, context::current()?.allocate(bytes)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAllocAsync(address: Out<u64>, bytes: usize, stream: Handle) -> u32 {
    call(|| {
        let stream = Stream::get(stream)?;
        stream.refuse_if_capturing("cuMemAllocAsync")?;
        put(address, if bytes == 0 { 0 } else { stream.context.allocate(bytes)? })
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFree_v2(address: u64) -> u32 {
    call(|| {
        refuse_during_capture("cuMemFree")?;
        let context = context::current()?;
        if address != 0 {
            context.release(address)?;
            context.drain();
            memory::unmap(address);
        }
        context.health()
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFreeAsync(address: u64, stream: Handle) -> u32 {
    call(|| {
        let stream = Stream::get(stream)?;
        stream.refuse_if_capturing("cuMemFreeAsync")?;
        if address == 0 {
            return Ok(());
        }
        stream.context.release(address)?;
        stream.submit(Work::Unmap(address))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostAlloc(pointer: Out<*mut u8>, bytes: usize, _flags: u32) -> u32 {
    call(|| {
        context::current()?;
        refuse_during_capture("cuMemHostAlloc")?;
        let buffer = Buffer::new(bytes)?;
        // SAFETY: the buffer is this long. Junk shows up a read that comes before its copy.
        unsafe { buffer.start.write_bytes(0xff, bytes) };
        put(pointer, buffer.start)?;
        PINNED.lock().unwrap().insert(buffer.start.expose_provenance(), Arc::new(buffer));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAllocHost_v2(pointer: Out<*mut u8>, bytes: usize) -> u32 {
    cuMemHostAlloc(pointer, bytes, 0)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFreeHost(address: usize) -> u32 {
    call(|| {
        refuse_during_capture("cuMemFreeHost")?;
        context::current()?.drain();
        require(address == 0 || PINNED.lock().unwrap().remove(&address).is_some())
    })
}

fn check_device(address: u64, len: usize) -> Result {
    memory::find(address, len).map(drop).map_err(|fault| Status::InvalidValue.because(fault.message))
}

fn host_bytes(address: usize, len: usize) -> Result<HostBytes> {
    require(address != 0)?;
    let all = PINNED.lock().unwrap();
    let pinned = all.range(..=address).next_back().filter(|(start, buffer)| address - *start < buffer.len);
    require(pinned.is_none_or(|(start, buffer)| len <= buffer.len - (address - start)))?;
    Ok(HostBytes { address, len, pinned: pinned.map(|(_, buffer)| Arc::downgrade(buffer)) })
}

/// Runs `body` on a stream unless there is nothing to do. With no stream, the call is a synchronous one.
fn transfer(stream: Option<Handle>, len: usize, body: impl FnOnce(&Arc<Stream>) -> Result) -> u32 {
    call(|| {
        let stream = Stream::get(stream.unwrap_or(0))?;
        if len == 0 { Ok(()) } else { body(&stream) }
    })
}

unsafe fn upload(to: u64, from: *const u8, len: usize, on: Option<Handle>) -> u32 {
    transfer(on, len, |stream| {
        check_device(to, len)?;
        let host = host_bytes(from.expose_provenance(), len)?;
        if on.is_some() && host.pinned.is_some() || stream.capture_status() != 0 {
            return stream.submit(Work::Upload { to, from: host });
        }
        stream.submit(if SETTINGS.records {
            // It never runs, so its bytes need not be set aside.
            Work::Upload { to, from: host }
        } else {
            // SAFETY: the caller gives `len` readable bytes.
            Work::StagedUpload { to, bytes: unsafe { std::slice::from_raw_parts(from, len) }.to_vec() }
        })?;
        if on.is_none() { stream.mark().synchronize("copy") } else { Ok(()) }
    })
}

unsafe fn download(to: *mut u8, from: u64, len: usize, on: Option<Handle>) -> u32 {
    transfer(on, len, |stream| {
        check_device(from, len)?;
        let to = host_bytes(to.expose_provenance(), len)?;
        // Even the asynchronous call waits for a copy to pageable memory.
        let waits = (on.is_none() || to.pinned.is_none()) && stream.capture_status() == 0;
        stream.submit(Work::Download { to, from })?;
        if waits { stream.mark().synchronize("copy") } else { Ok(()) }
    })
}

fn fill(to: u64, pattern: &[u8], count: usize, stream: Handle) -> u32 {
    transfer(Some(stream), count, |stream| {
        let len = count.saturating_mul(pattern.len());
        require(to.is_multiple_of(pattern.len() as u64))?;
        check_device(to, len)?;
        stream.submit(Work::Fill { to, len, pattern: pattern.to_vec() })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyHtoD_v2(to: u64, from: *const u8, len: usize) -> u32 {
    // SAFETY: the caller's promise is passed on.
    unsafe { upload(to, from, len, None) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyHtoDAsync_v2(to: u64, from: *const u8, len: usize, stream: Handle) -> u32 {
    // SAFETY: the caller's promise is passed on.
    unsafe { upload(to, from, len, Some(stream)) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyDtoH_v2(to: *mut u8, from: u64, len: usize) -> u32 {
    // SAFETY: the caller's promise is passed on.
    unsafe { download(to, from, len, None) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyDtoHAsync_v2(to: *mut u8, from: u64, len: usize, stream: Handle) -> u32 {
    // SAFETY: the caller's promise is passed on.
    unsafe { download(to, from, len, Some(stream)) }
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyDtoD_v2(to: u64, from: u64, len: usize) -> u32 {
    cuMemcpyDtoDAsync_v2(to, from, len, 0)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyDtoDAsync_v2(to: u64, from: u64, len: usize, stream: Handle) -> u32 {
    transfer(Some(stream), len, |stream| {
        check_device(to, len).and(check_device(from, len))?;
        if to != from && to.abs_diff(from) < len as u64 {
            return Err(Status::InvalidValue.because("the source and destination of a copy overlap"));
        }
        stream.submit(Work::Copy { to, from, len })
    })
}

macro_rules! memsets {
    ($($ty:ty: $default:ident, $streamed:ident;)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $default(to: u64, value: $ty, count: usize) -> u32 {
            fill(to, &value.to_le_bytes(), count, 0)
        }

        #[unsafe(no_mangle)]
        extern "C" fn $streamed(to: u64, value: $ty, count: usize, stream: Handle) -> u32 {
            fill(to, &value.to_le_bytes(), count, stream)
        }
    )*};
}

memsets! {
    u8: cuMemsetD8_v2, cuMemsetD8Async;
    u16: cuMemsetD16_v2, cuMemsetD16Async;
    u32: cuMemsetD32_v2, cuMemsetD32Async;
}
