//! Devices that compile lists of kernels into executables and run them. They know nothing of ops or passes.

#[expect(unsafe_code, reason = "kernels work on raw pointers, with SIMD intrinsics")]
pub(crate) mod cpu;
pub(crate) mod cuda;
mod ranks;
pub(crate) mod reference;
pub(crate) mod samples;

use std::time::Duration;

use bytes::Bytes;

use crate::error::Result;
use crate::kernel::{Dispatch, Tuning};
pub use ranks::World;
pub(crate) use ranks::{Communicator, HostLink};
pub(crate) use samples::{Outcome, Verdict, self_test};

/// One allocation on a device.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct RegionId(pub usize);

/// A place in device memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Address {
    pub region: RegionId,
    /// In bytes; a multiple of the size of the elements there.
    pub offset: usize,
}

/// A list of dispatches that a device has compiled.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct ExecutableId(pub usize);

/// Writes, runs and reads take effect in the order of the calls. Only `read` and `profile` wait for the device.
pub(crate) trait Device: Send {
    /// `cpu` or `cuda`.
    fn name(&self) -> &'static str;

    fn tuning(&self) -> Tuning {
        Tuning::PLAIN
    }

    /// What the user should hear of since the last call, such as a library that was given up on.
    fn take_notes(&mut self) -> Vec<String> {
        Vec::new()
    }

    /// Tells it that the whole self-test has passed on it, which it may remember for later processes.
    fn passed_self_test(&mut self) {}

    /// How much more could be allocated, if that is known.
    fn free_bytes(&self) -> Option<u64>;

    /// Uninitialised memory, aligned to 256 bytes. The size may be 0.
    fn alloc(&mut self, bytes: usize) -> Result<RegionId>;

    /// No loaded executable may use the region any more.
    fn free(&mut self, region: RegionId);

    fn write(&mut self, to: Address, bytes: &[u8]) -> Result<()>;

    /// Whether [`Self::prefetch`] does anything.
    fn prefetches(&self) -> bool {
        false
    }

    /// Starts to take in what is likely to be written next, beside the work that is queued. A `write` of one of these
    /// very slices is then quick. It changes no result.
    fn prefetch(&mut self, _tensors: Vec<Bytes>) {}

    /// Fills every slice, waiting for the device once.
    fn read(&mut self, reads: &mut [(Address, &mut [u8])]) -> Result<()>;

    /// Compiles dispatches whose buffer `i` lies at `buffers[i]`, and allocates all the workspace that they need.
    fn load(&mut self, dispatches: &[Dispatch], buffers: &[Address]) -> Result<ExecutableId>;

    fn unload(&mut self, executable: ExecutableId);

    /// Runs an executable once, allocating nothing.
    fn run(&mut self, executable: ExecutableId) -> Result<()>;

    /// Runs an executable once and returns the time of each dispatch.
    fn profile(&mut self, executable: ExecutableId) -> Result<Vec<Duration>>;

    /// Sends a lone process's collectives through the library that several would use, or says why that is missing.
    fn connect_alone(&mut self) -> Result<Option<String>> {
        Ok(None)
    }
}
