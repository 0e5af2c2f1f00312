//! Initialisation, error names, devices and contexts.

use std::collections::BTreeMap;
use std::ffi::{c_char, c_void};
use std::sync::Mutex;
use std::sync::atomic::Ordering;

use super::{INITIALISED, Out, call, code, put, require};
use crate::context::{self, CONTEXTS, CURRENT, Context, Handle};
use crate::settings::{
    DEFAULT_SHARED_BYTES, MAX_BLOCK, MAX_GRID, MAX_THREADS, REGISTERS_PER_BLOCK, SETTINGS,
};
use crate::stats;
use crate::status::{Result, Status, describe};

/// Each device's primary context and the number of its users.
static PRIMARIES: Mutex<BTreeMap<i32, (Handle, usize)>> = Mutex::new(BTreeMap::new());

fn valid(device: i32) -> Result<i32> {
    if (0..SETTINGS.devices).contains(&device) { Ok(device) } else { Err(Status::InvalidDevice) }
}

#[unsafe(no_mangle)]
extern "C" fn cuInit(flags: u32) -> u32 {
    let result = require(flags == 0).and(valid(0).map_err(|_| Status::NoDevice));
    code(result.map(|_| INITIALISED.store(true, Ordering::Relaxed)))
}

#[unsafe(no_mangle)]
extern "C" fn cuDriverGetVersion(version: Out<i32>) -> u32 {
    code(put(version, SETTINGS.driver_version))
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorName(error: u32, name: Out<*const c_char>) -> u32 {
    let found = describe(error).map(|(name, _)| name.as_ptr());
    code(put(name, found.unwrap_or_default()).and(require(found.is_some())))
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorString(error: u32, text: Out<*const c_char>) -> u32 {
    let found = describe(error).map(|(_, text)| text.as_ptr());
    code(put(text, found.unwrap_or_default()).and(require(found.is_some())))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetCount(count: Out<i32>) -> u32 {
    call(|| put(count, SETTINGS.devices))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGet(device: Out<i32>, ordinal: i32) -> u32 {
    call(|| put(device, valid(ordinal)?))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuDeviceGetName(buffer: *mut u8, capacity: i32, device: i32) -> u32 {
    call(|| {
        valid(device)?;
        require(!buffer.is_null() && capacity > 0)?;
        let mut name = format!("cuda-sim sm_{}", SETTINGS.sm);
        name.truncate(capacity as usize - 1);
        name.push('\0');
        // SAFETY: the caller's buffer holds `capacity` bytes.
        unsafe { buffer.copy_from(name.as_ptr(), name.len()) };
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetUuid_v2(uuid: Out<[u8; 16]>, device: i32) -> u32 {
    call(|| put(uuid, (valid(device)? as u128 + 1).to_be_bytes()))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceTotalMem_v2(bytes: Out<usize>, device: i32) -> u32 {
    call(|| valid(device).and_then(|_| put(bytes, SETTINGS.memory)))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetAttribute(value: Out<u32>, attribute: u32, device: i32) -> u32 {
    call(|| {
        valid(device)?;
        let answer = match attribute as usize {
            1 => MAX_THREADS,
            axis @ 2..=4 => MAX_BLOCK[axis - 2],
            axis @ 5..=7 => MAX_GRID[axis - 5],
            8 => DEFAULT_SHARED_BYTES as u32,
            9 => 65536, // Constant memory.
            10 => 32,   // Warp size.
            12 | 82 => REGISTERS_PER_BLOCK,
            13 | 36 => 1_000_000, // Clock rates, in kHz.
            16 => SETTINGS.multiprocessors,
            31 | 41 | 115 => 1, // Concurrent kernels, unified addressing and memory pools.
            37 => 256,          // Memory bus width.
            38 => 4 << 20,      // L2 cache.
            39 if SETTINGS.sm < 80 => 1024,
            39 => 2048, // Threads on a multiprocessor.
            75 => SETTINGS.sm / 10,
            76 => SETTINGS.sm % 10,
            81 | 97 => SETTINGS.max_shared_bytes() as u32,
            106 => 16, // Blocks on a multiprocessor.
            11..150 => 0,
            _ => return Err(Status::InvalidValue),
        };
        put(value, answer)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRetain(context: Out<Handle>, device: i32) -> u32 {
    call(|| {
        let mut primaries = PRIMARIES.lock().unwrap();
        let (handle, users) = primaries.entry(valid(device)?).or_insert_with(|| (Context::create(device), 0));
        *users += 1;
        put(context, *handle)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRelease_v2(device: i32) -> u32 {
    call(|| {
        let mut primaries = PRIMARIES.lock().unwrap();
        let (handle, users) = primaries.remove(&valid(device)?).ok_or(Status::InvalidContext)?;
        if users == 1 {
            return Context::destroy(handle);
        }
        primaries.insert(device, (handle, users - 1));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxCreate_v4(
    context: Out<Handle>,
    _parameters: *const c_void,
    _flags: u32,
    device: i32,
) -> u32 {
    call(|| {
        CURRENT.set(Context::create(valid(device)?));
        put(context, CURRENT.get())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxDestroy_v2(context: Handle) -> u32 {
    call(|| {
        if CURRENT.get() == context {
            CURRENT.set(0);
        }
        Context::destroy(context)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetCurrent(context: Out<Handle>) -> u32 {
    call(|| put(context, CURRENT.get()))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSetCurrent(context: Handle) -> u32 {
    call(|| {
        if context != 0 {
            CONTEXTS.get(context).map_err(|_| Status::InvalidContext)?;
        }
        CURRENT.set(context);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetDevice(device: Out<i32>) -> u32 {
    call(|| put(device, context::current()?.device))
}

/// The flags choose how the host waits, which makes no difference here.
#[unsafe(no_mangle)]
extern "C" fn cuCtxSetFlags(_flags: u32) -> u32 {
    call(|| context::current().map(drop))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSynchronize() -> u32 {
    call(|| {
        let context = context::current()?;
        context.streams().iter().try_for_each(|stream| stream.refuse_if_capturing("cuCtxSynchronize"))?;
        stats::record("sync", format_args!("\"kind\":\"context\""));
        context.drain();
        context.health()
    })
}
