//! The CPU device. Loading an executable checks its accesses and compiles its kernels; running only follows pointers.

mod attention;
mod collectives;
mod conv;
mod dispatch;
mod isa;
mod loops;
mod matmul;
mod memory;
mod pooling;
mod rows;
mod scatter;
mod simd;
#[cfg(test)]
mod tests;
mod thread_pool;

use std::time::{Duration, Instant};

use super::{Address, Device, ExecutableId, RegionId, World};
use crate::error::{Error, Result};
use crate::kernel::{Dispatch, Tuning, awaited_collectives};
use collectives::CollectiveQueue;
use dispatch::{Compiled, Context};
pub(crate) use isa::Isa;
use memory::{Buffers, Region, locate};
use thread_pool::ThreadPool;

/// Keeps workers' scratch memory on pages of their own.
const PAGE: usize = 4096;

pub(crate) struct Cpu {
    isa: Isa,
    threads: ThreadPool,
    /// For executables of short dispatches only, whose data then stays in one core's cache.
    caller_alone: Option<ThreadPool>,
    collectives: CollectiveQueue,
    regions: Vec<Option<Region>>,
    executables: Vec<Option<Executable>>,
    /// Every dispatch has all of it to itself.
    workspace: Region,
    /// A share for each worker, apart from the workspace since an epilogue runs inside a matmul.
    scratch: Region,
    scratch_stride: usize,
}

struct Executable {
    dispatches: Vec<Compiled>,
    all_short: bool,
    /// For each dispatch, how many collectives must be over.
    awaited: Vec<usize>,
    /// Those that its dispatches point into.
    regions: Vec<RegionId>,
}

impl Cpu {
    pub fn new(threads: usize) -> Result<Self> {
        Self::with_isa(threads, Isa::detect())
    }

    pub fn with_isa(threads: usize, isa: Isa) -> Result<Self> {
        if isa > Isa::detect() {
            return Err(Error::device(format!("this processor lacks {}", isa.name())));
        }
        Ok(Self {
            isa,
            threads: ThreadPool::new(threads),
            caller_alone: (threads > 1).then(|| ThreadPool::new(1)),
            collectives: CollectiveQueue::Alone,
            regions: Vec::new(),
            executables: Vec::new(),
            workspace: Region::new(0)?,
            scratch: Region::new(0)?,
            scratch_stride: 0,
        })
    }

    /// Makes its collectives span `world`.
    pub fn join(&mut self, world: &World) {
        // Within one host a reduction is work for a core, and MPI waits by spinning: overlap needs a core to spare.
        let overlaps = world.spans_hosts || world.cores() > self.threads.count();
        self.collectives =
            world.link.map_or(CollectiveQueue::Alone, |link| CollectiveQueue::new(link, overlaps));
    }

    /// Runs an executable, calling `after_each` as it goes. The caller has the device borrowed mutably.
    fn run_each(&self, executable: ExecutableId, mut after_each: impl FnMut() -> Result<()>) -> Result<()> {
        let (Executable { dispatches, awaited, .. }, context) = self.prepare(executable)?;
        let ran = dispatches.iter().zip(awaited).try_for_each(|(dispatch, &awaited)| {
            self.collectives.wait(awaited)?;
            // SAFETY: `prepare` vouches for the memory and nothing else runs on the device. The plan keeps a
            // collective's output for its readers, which wait for it, as does the end of the executable.
            unsafe {
                dispatch
                    .run(&context)
                    .into_iter()
                    .try_for_each(|transfer| self.collectives.start(transfer))?
            };
            after_each()
        });
        ran.and(self.collectives.finish())
    }

    /// An executable whose regions are all alive, and the memory that they asked for.
    fn prepare(&self, executable: ExecutableId) -> Result<(&Executable, Context<'_>)> {
        let loaded = self.executables.get(executable.0).and_then(Option::as_ref);
        let alive =
            |loaded: &&Executable| loaded.regions.iter().all(|region| self.regions[region.0].is_some());
        let loaded = loaded
            .filter(alive)
            .ok_or_else(|| Error::device("the executable or its memory has been freed"))?;
        let context = Context {
            threads: self.caller_alone.as_ref().filter(|_| loaded.all_short).unwrap_or(&self.threads),
            workspace: self.workspace.start(),
            scratch: self.scratch.start(),
            scratch_stride: self.scratch_stride,
        };
        Ok((loaded, context))
    }
}

impl Device for Cpu {
    fn name(&self) -> &'static str {
        "cpu"
    }

    fn tuning(&self) -> Tuning {
        Tuning::CPU
    }

    fn free_bytes(&self) -> Option<u64> {
        crate::memory::free_bytes()
    }

    fn alloc(&mut self, bytes: usize) -> Result<RegionId> {
        self.regions.push(Some(Region::new(bytes)?));
        Ok(RegionId(self.regions.len() - 1))
    }

    fn free(&mut self, region: RegionId) {
        self.regions[region.0] = None;
    }

    fn write(&mut self, to: Address, bytes: &[u8]) -> Result<()> {
        let to = locate(&self.regions, to, bytes.len())?;
        // SAFETY: the bytes lie in a region, to which no reference exists.
        unsafe { to.at::<u8>(0).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        Ok(())
    }

    fn read(&mut self, reads: &mut [(Address, &mut [u8])]) -> Result<()> {
        for (from, bytes) in reads {
            let from = locate(&self.regions, *from, bytes.len())?;
            // SAFETY: as for `write`; mapped pages are never uninitialised.
            unsafe { from.at::<u8>(0).copy_to_nonoverlapping(bytes.as_mut_ptr(), bytes.len()) };
        }
        Ok(())
    }

    fn load(&mut self, dispatches: &[Dispatch], addresses: &[Address]) -> Result<ExecutableId> {
        let (buffers, threads) = (Buffers { regions: &self.regions, addresses }, self.threads.count());
        let compile = |dispatch: &Dispatch| {
            Compiled::new(dispatch, self.isa, threads, &buffers)
                .map_err(|error| error.context(&dispatch.label))
        };
        let compiled = dispatches.iter().map(compile).collect::<Result<Vec<_>>>()?;
        let used = dispatches.iter().flat_map(|dispatch| {
            dispatch.kernel.reads().chain(dispatch.kernel.writes()).chain(dispatch.guard)
        });
        let mut regions: Vec<RegionId> =
            used.filter_map(|buffer| Some(addresses.get(buffer.0)?.region)).collect();
        regions.retain(|region| matches!(self.regions.get(region.0), Some(Some(_))));
        regions.sort_by_key(|region| region.0);
        regions.dedup();
        let stride = compiled.iter().map(Compiled::scratch_bytes).fold(self.scratch_stride, usize::max);
        self.scratch.grow(stride.next_multiple_of(PAGE) * threads)?;
        self.scratch_stride = stride.next_multiple_of(PAGE);
        self.workspace.grow(compiled.iter().map(Compiled::workspace_bytes).max().unwrap_or(0))?;
        let all_short = compiled.iter().all(Compiled::is_short);
        self.executables.push(Some(Executable {
            dispatches: compiled,
            all_short,
            awaited: awaited_collectives(dispatches),
            regions,
        }));
        Ok(ExecutableId(self.executables.len() - 1))
    }

    fn unload(&mut self, executable: ExecutableId) {
        self.executables[executable.0] = None;
    }

    fn run(&mut self, executable: ExecutableId) -> Result<()> {
        self.run_each(executable, || Ok(()))
    }

    fn profile(&mut self, executable: ExecutableId) -> Result<Vec<Duration>> {
        let (mut times, mut start) = (Vec::new(), Instant::now());
        self.run_each(executable, || {
            // A collective's time is all its own only if it overlaps with nothing.
            self.collectives.wait(usize::MAX)?;
            times.push(start.elapsed());
            start = Instant::now();
            Ok(())
        })?;
        Ok(times)
    }
}
