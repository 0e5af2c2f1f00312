//! The CPU device. Loading a schedule checks its accesses and compiles its kernels; running only follows pointers.

mod conv;
mod courier;
mod isa;
mod loops;
mod matmul;
mod memory;
mod pool;
mod rows;
mod scatter;
mod simd;
mod step;
#[cfg(test)]
mod tests;
mod threads;

use std::time::{Duration, Instant};

use super::{Address, Device, RegionId, ScheduleId, World};
use crate::error::{Error, Result};
use crate::kernel::{Step, awaited_collectives};
use courier::Courier;
pub(crate) use isa::Isa;
use memory::{Buffers, Region, locate};
use step::{Compiled, Context};
use threads::Threads;

/// Keeps workers' scratch memory on pages of their own.
const PAGE: usize = 4096;

pub(crate) struct Cpu {
    isa: Isa,
    threads: Threads,
    /// For schedules of short steps only, whose data then stays in one core's cache.
    caller_alone: Option<Threads>,
    courier: Courier,
    regions: Vec<Option<Region>>,
    schedules: Vec<Option<Schedule>>,
    /// Every step has all of it to itself.
    workspace: Region,
    /// A share for each worker, apart from the workspace since an epilogue runs inside a product.
    scratch: Region,
    scratch_stride: usize,
}

struct Schedule {
    steps: Vec<Compiled>,
    all_short: bool,
    /// For each step, how many collectives must be over.
    awaited: Vec<usize>,
    /// Those that its steps point into.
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
            threads: Threads::new(threads),
            caller_alone: (threads > 1).then(|| Threads::new(1)),
            courier: Courier::Alone,
            regions: Vec::new(),
            schedules: Vec::new(),
            workspace: Region::new(0)?,
            scratch: Region::new(0)?,
            scratch_stride: 0,
        })
    }

    /// Makes its collectives span `world`.
    pub fn join(&mut self, world: &World) {
        // Within one host a reduction is work for a core, and MPI waits by spinning: overlap needs a core to spare.
        let overlaps = world.spans_hosts || world.cores() > self.threads.count();
        self.courier = world.link.map_or(Courier::Alone, |link| Courier::new(link, overlaps));
    }

    /// Runs a schedule, calling `after_step` as it goes. The caller has the device borrowed mutably.
    fn run_each(&self, schedule: ScheduleId, mut after_step: impl FnMut() -> Result<()>) -> Result<()> {
        let (Schedule { steps, awaited, .. }, context) = self.prepare(schedule)?;
        let ran = steps.iter().zip(awaited).try_for_each(|(step, &awaited)| {
            self.courier.wait(awaited)?;
            // SAFETY: `prepare` vouches for the memory and nothing else runs on the device. The plan keeps a
            // collective's output for its readers, which wait for it, as does the end of the schedule.
            unsafe { step.run(&context).into_iter().try_for_each(|transfer| self.courier.start(transfer))? };
            after_step()
        });
        ran.and(self.courier.finish())
    }

    /// A schedule whose regions are all alive, and the memory that they asked for.
    fn prepare(&self, schedule: ScheduleId) -> Result<(&Schedule, Context<'_>)> {
        let loaded = self.schedules.get(schedule.0).and_then(Option::as_ref);
        let alive = |loaded: &&Schedule| loaded.regions.iter().all(|region| self.regions[region.0].is_some());
        let loaded =
            loaded.filter(alive).ok_or_else(|| Error::device("the schedule or its memory has been freed"))?;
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

    fn load(&mut self, steps: &[Step], addresses: &[Address]) -> Result<ScheduleId> {
        let (buffers, threads) = (Buffers { regions: &self.regions, addresses }, self.threads.count());
        let compile = |step: &Step| {
            Compiled::new(step, self.isa, threads, &buffers).map_err(|error| error.context(&step.label))
        };
        let compiled = steps.iter().map(compile).collect::<Result<Vec<_>>>()?;
        let used =
            steps.iter().flat_map(|step| step.kernel.reads().chain(step.kernel.writes()).chain(step.guard));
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
        self.schedules.push(Some(Schedule {
            steps: compiled,
            all_short,
            awaited: awaited_collectives(steps),
            regions,
        }));
        Ok(ScheduleId(self.schedules.len() - 1))
    }

    fn unload(&mut self, schedule: ScheduleId) {
        self.schedules[schedule.0] = None;
    }

    fn run(&mut self, schedule: ScheduleId) -> Result<()> {
        self.run_each(schedule, || Ok(()))
    }

    fn profile(&mut self, schedule: ScheduleId) -> Result<Vec<Duration>> {
        let (mut times, mut start) = (Vec::new(), Instant::now());
        self.run_each(schedule, || {
            // A collective's time is all its own only if it overlaps with nothing.
            self.courier.wait(usize::MAX)?;
            times.push(start.elapsed());
            start = Instant::now();
            Ok(())
        })?;
        Ok(times)
    }
}
