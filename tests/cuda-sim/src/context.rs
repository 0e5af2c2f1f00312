//! Contexts, what they own, and the handles by which the host names things.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use crate::memory;
use crate::settings::SETTINGS;
use crate::stats;
use crate::status::{Fault, Result, Status};
use crate::stream::{STREAMS, Stream};

/// An opaque pointer to the host. No handle is issued twice, so a stale one is always noticed.
pub type Handle = usize;

pub struct Registry<T>(Mutex<BTreeMap<Handle, Arc<T>>>);

impl<T> Registry<T> {
    pub const fn new() -> Self {
        Self(Mutex::new(BTreeMap::new()))
    }

    pub fn add(&self, make: impl FnOnce(Handle) -> T) -> Handle {
        static NEXT: AtomicUsize = AtomicUsize::new(0x1000);
        let handle = NEXT.fetch_add(16, Ordering::Relaxed);
        let value = Arc::new(make(handle));
        self.0.lock().unwrap().insert(handle, value);
        handle
    }

    pub fn get(&self, handle: Handle) -> Result<Arc<T>> {
        self.0.lock().unwrap().get(&handle).cloned().ok_or(Status::InvalidHandle)
    }

    pub fn remove(&self, handle: Handle) -> Result<Arc<T>> {
        self.0.lock().unwrap().remove(&handle).ok_or(Status::InvalidHandle)
    }

    pub fn all(&self) -> Vec<Arc<T>> {
        self.0.lock().unwrap().values().cloned().collect()
    }
}

pub static CONTEXTS: Registry<Context> = Registry::new();

thread_local! {
    pub static CURRENT: Cell<Handle> = const { Cell::new(0) };
}

pub struct Context {
    pub handle: Handle,
    pub device: i32,
    /// The default stream.
    legacy: OnceLock<Handle>,
    /// As on hardware, the first fault fails every later call until the context is destroyed.
    failure: OnceLock<Status>,
    /// The sizes of live allocations, by address.
    allocations: Mutex<BTreeMap<u64, usize>>,
}

/// The calling thread's context, if it is still usable.
pub fn current() -> Result<Arc<Context>> {
    let context = CONTEXTS.get(CURRENT.get()).map_err(|_| Status::InvalidContext)?;
    context.health()?;
    Ok(context)
}

pub fn free_bytes(device: i32) -> usize {
    let contexts = CONTEXTS.all().into_iter().filter(|context| context.device == device);
    let used = contexts.map(|context| context.allocations.lock().unwrap().values().sum::<usize>()).sum();
    SETTINGS.memory.saturating_sub(used)
}

impl Context {
    pub fn create(device: i32) -> Handle {
        let (legacy, failure, allocations) = Default::default();
        CONTEXTS.add(|handle| Self { handle, device, legacy, failure, allocations })
    }

    pub fn destroy(handle: Handle) -> Result {
        let context = CONTEXTS.remove(handle).map_err(|_| Status::InvalidContext)?;
        context.drain();
        context.allocations.lock().unwrap().keys().for_each(|&address| memory::unmap(address));
        context.streams().iter().try_for_each(|stream| STREAMS.remove(stream.handle).map(drop))
    }

    pub fn health(&self) -> Result {
        self.failure.get().map_or(Ok(()), |&status| Err(status))
    }

    pub fn fail(&self, fault: Fault) {
        self.failure.get_or_init(|| fault.status.because(fault.message));
    }

    pub fn streams(&self) -> Vec<Arc<Stream>> {
        STREAMS.all().into_iter().filter(|stream| stream.context.handle == self.handle).collect()
    }

    pub fn legacy_stream(self: &Arc<Self>) -> Result<Arc<Stream>> {
        STREAMS.get(*self.legacy.get_or_init(|| Stream::create(self.clone(), true)))
    }

    pub fn is_legacy(&self, stream: Handle) -> bool {
        self.legacy.get() == Some(&stream)
    }

    /// Runs everything queued on any stream.
    pub fn drain(&self) {
        self.streams().iter().for_each(|stream| stream.mark().reach());
    }

    pub fn allocate(&self, bytes: usize) -> Result<u64> {
        if bytes > free_bytes(self.device) {
            return Err(Status::OutOfMemory);
        }
        let address = memory::allocate(bytes)?.address;
        self.allocations.lock().unwrap().insert(address, bytes);
        stats::record("alloc", format_args!("\"bytes\":{bytes}"));
        Ok(address)
    }

    /// Stops counting an allocation. The caller unmaps it once queued work no longer needs it.
    pub fn release(&self, address: u64) -> Result {
        let bytes = self.allocations.lock().unwrap().remove(&address);
        let bytes = bytes
            .ok_or_else(|| Status::InvalidValue.because(format_args!("{address:#x} is not allocated")))?;
        stats::record("free", format_args!("\"bytes\":{bytes}"));
        Ok(())
    }
}
