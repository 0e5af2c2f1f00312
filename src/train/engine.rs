//! Holds a program's state on a device, and runs plans over it.

#[cfg(test)]
mod cuda_tests;

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;

use crate::backend::{Address, Device, ExecutableId, RegionId};
use crate::error::{Error, Result, suggest};
use crate::ir::{Block, Program, Role, Tensor, TensorType};
use crate::kernel::BufferId;
pub(crate) use crate::plan::Options as EngineOptions;
use crate::plan::{self, BadIndex, Place, Plan, State, Work};

/// A plan that an engine has compiled.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct PlanId(usize);

/// Gives the data of the run after this one, or nothing if that is not known.
pub(crate) type NextFeed<'a> = &'a mut dyn FnMut() -> Vec<Bytes>;

/// What the random numbers of a step follow from.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Keys {
    pub own: u64,
    /// The same on all ranks.
    pub shared: u64,
}

impl From<u64> for Keys {
    fn from(key: u64) -> Self {
        Self { own: key, shared: key }
    }
}

/// The size of a plan.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Stats {
    pub kernels: usize,
    pub ops: usize,
    /// Persistable variables, which all plans share.
    pub state_bytes: usize,
    /// The plan's arena and constants.
    pub scratch_bytes: usize,
}

/// The time of one kernel.
#[derive(Debug, Clone)]
pub(crate) struct KernelTime {
    pub label: String,
    pub role: Role,
    pub is_collective: bool,
    pub time: Duration,
}

/// Nothing is allocated before the first plan is compiled or variable set, so compiling the largest plan first
/// refuses a program that is too big before it takes any memory.
pub(crate) struct Engine {
    device: Box<dyn Device>,
    options: EngineOptions,
    state: State,
    /// For each state variable, once they are allocated.
    state_addresses: Option<Vec<Address>>,
    initialised: Vec<bool>,
    /// Plans never run at once, so they share it.
    arena: Option<(RegionId, usize)>,
    plans: Vec<Option<Loaded>>,
    bad_index: Option<BadIndex>,
}

struct Loaded {
    plan: Plan,
    ops: usize,
    /// `None` when the arena has moved since it was loaded.
    executable: Option<ExecutableId>,
    addresses: Vec<Address>,
    /// The allocations that only this plan uses.
    regions: Vec<RegionId>,
    fetch_types: Vec<TensorType>,
    /// What the host read after the last run: each fetch, then each range check.
    results: Vec<Vec<u8>>,
    /// The empty list that reads are gathered in, kept for its capacity.
    reads: Vec<(Address, &'static mut [u8])>,
    has_run: bool,
}

impl Engine {
    pub fn new(device: Box<dyn Device>, program: &Program, options: EngineOptions) -> Result<Self> {
        let state = State::of(program)?;
        let initialised = state.vars.values().map(|var| var.bytes == 0).collect();
        Ok(Self {
            options: EngineOptions { tuning: options.tuning.or(Some(device.tuning())), ..options },
            device,
            state,
            state_addresses: None,
            initialised,
            arena: None,
            plans: Vec::new(),
            bad_index: None,
        })
    }

    /// `cpu` or `cuda`.
    pub fn device_name(&self) -> &'static str {
        self.device.name()
    }

    pub fn take_notes(&mut self) -> Vec<String> {
        self.device.take_notes()
    }

    /// The layout of the persistable variables.
    pub fn state(&self) -> &State {
        &self.state
    }

    /// Plans any block over the program's state, for data of the given types.
    pub fn compile(
        &mut self,
        block: &Block,
        feed: &BTreeMap<String, TensorType>,
        fetch: &[String],
    ) -> Result<PlanId> {
        let work = plan::lower(&self.state, block, feed, fetch, self.device.tuning())?;
        self.compile_work(work, block.nested_ops().count())
    }

    /// The memory that a step of another program would take here. Nothing is allocated.
    pub fn planned_bytes(
        &self,
        program: &Program,
        feed: &BTreeMap<String, TensorType>,
        fetch: &[String],
    ) -> Result<usize> {
        let state = State::of(program)?;
        let work = plan::lower(&state, &program.main, feed, fetch, self.device.tuning())?;
        Ok(state.bytes.saturating_add(scratch_bytes(&Plan::new(work, self.options))))
    }

    /// As [`Self::compile`], for the kernels of `ops` ops that the caller has lowered, and perhaps added to.
    pub fn compile_work(&mut self, work: Work, ops: usize) -> Result<PlanId> {
        let plan = Plan::new(work, self.options);
        let shared = self.arena.map_or(0, |(_, bytes)| bytes);
        let growth =
            plan.memory.arena_bytes.saturating_sub(shared).saturating_add(plan.memory.constant_bytes);
        self.reserve(scratch_bytes(&plan), growth)?;
        if !self.options.exact_allocations && (self.arena.is_none() || plan.memory.arena_bytes > shared) {
            self.free_arena();
            self.arena = Some((self.device.alloc(plan.memory.arena_bytes)?, plan.memory.arena_bytes));
        }
        let fetches = &plan.work.fetches;
        let sizes = fetches.iter().map(|view| view.len() * view.dtype.size());
        let results: Vec<_> = sizes
            .chain(plan.work.checks.iter().map(|_| size_of::<i64>()))
            .map(|bytes| vec![0; bytes])
            .collect();
        let fetch_types = fetches
            .iter()
            .map(|view| {
                TensorType::new(view.dtype, Vec::from_iter(view.shape.iter().map(|&size| size as i64)))
            })
            .collect();
        let (reads, addresses, regions) = (Vec::with_capacity(results.len()), Vec::new(), Vec::new());
        let id = PlanId(self.plans.iter().position(Option::is_none).unwrap_or(self.plans.len()));
        self.plans.resize_with(self.plans.len().max(id.0 + 1), || None);
        self.plans[id.0] = Some(Loaded {
            plan,
            ops,
            executable: None,
            addresses,
            regions,
            fetch_types,
            results,
            reads,
            has_run: false,
        });
        self.load(id).inspect_err(|_| self.unload(id))?;
        Ok(id)
    }

    /// Checks that `growth` more bytes fit beside the state, and allocates the state if that is still to do.
    fn reserve(&mut self, scratch: usize, growth: usize) -> Result<()> {
        let more = growth.saturating_add(if self.state_addresses.is_some() { 0 } else { self.state.bytes });
        let free = self.device.free_bytes();
        if more as u64 > free.unwrap_or(isize::MAX as u64) {
            let (state, device) = (self.state.bytes, self.device.name());
            let total = state.saturating_add(scratch);
            let room = free.map_or("more than any machine has".to_owned(), |free| {
                let available = free.saturating_add(total.saturating_sub(more) as u64);
                format!("but the {device} has room for {available} bytes ({})", gigabytes(available))
            });
            return Err(Error::device(format!(
                "the program needs {total} bytes of memory ({}: {state} for its state and {scratch} for a step), \
                 {room}; use a smaller batch or model, or a larger device",
                gigabytes(total as u64)
            )));
        }
        if self.state_addresses.is_none() {
            let vars = self.state.vars.values();
            self.state_addresses = Some(if self.options.exact_allocations {
                let own = vars.map(|var| Ok(Address { region: self.device.alloc(var.bytes)?, offset: 0 }));
                own.collect::<Result<_>>()?
            } else {
                let region = self.device.alloc(self.state.bytes)?;
                vars.map(|var| Address { region, offset: var.offset }).collect()
            });
        }
        Ok(())
    }

    fn free_arena(&mut self) {
        if let Some((region, _)) = self.arena.take() {
            let executables = self.plans.iter_mut().flatten().filter_map(|loaded| loaded.executable.take());
            executables.for_each(|executable| self.device.unload(executable));
            self.device.free(region);
        }
    }

    /// Hands a plan to the device, unless the device has it.
    fn load(&mut self, id: PlanId) -> Result<ExecutableId> {
        let loaded = self.plans[id.0].as_mut().ok_or_else(unloaded)?;
        if let Some(executable) = loaded.executable {
            return Ok(executable);
        }
        let (Plan { work, memory }, exact) = (&loaded.plan, self.options.exact_allocations);
        if !exact && self.arena.is_none_or(|(_, bytes)| bytes < memory.arena_bytes) {
            return Err(Error::device("the plan's memory was lost when a larger plan did not fit"));
        }
        loaded.regions.drain(..).for_each(|region| self.device.free(region));
        let constants = self.device.alloc(if exact { 0 } else { memory.constant_bytes })?;
        loaded.regions.push(constants);
        loaded.addresses.clear();
        for (index, place) in memory.places.iter().enumerate() {
            let address = match (*place, &self.state_addresses, self.arena) {
                (Place::State(var), Some(addresses), _) => addresses[var],
                (Place::Arena(_) | Place::Constant(_), ..) if exact => {
                    let region = self.device.alloc(work.bytes(BufferId(index)))?;
                    loaded.regions.push(region);
                    Address { region, offset: 0 }
                }
                (Place::Arena(offset), _, Some((region, _))) => Address { region, offset },
                (Place::Constant(offset), ..) => Address { region: constants, offset },
                _ => Address { region: constants, offset: 0 },
            };
            if let (Place::Constant(_), Some(bytes)) = (place, &work.buffers[index].constant) {
                self.device.write(address, bytes)?;
            }
            loaded.addresses.push(address);
        }
        let executable = self.device.load(&loaded.plan.dispatches(), &loaded.addresses)?;
        loaded.executable = Some(executable);
        Ok(executable)
    }

    /// Frees a plan, and the arena with the last of them.
    pub fn unload(&mut self, id: PlanId) {
        if let Some(loaded) = self.plans[id.0].take() {
            loaded.executable.into_iter().for_each(|executable| self.device.unload(executable));
            loaded.regions.into_iter().for_each(|region| self.device.free(region));
        }
        if self.plans.iter().all(Option::is_none) {
            self.free_arena();
        }
    }

    /// Runs one step, allocating nothing and waiting for the device at most once.
    ///
    /// `feed` has the bytes of each data variable, in the order of the map that the plan was compiled with.
    pub fn run(&mut self, id: PlanId, keys: impl Into<Keys>, feed: &[&[u8]]) -> Result<()> {
        self.run_before(id, keys.into(), feed, &mut Vec::new)
    }

    /// As [`Self::run`]. A device that prefetches asks for the next run's feed, and takes it in while it computes.
    pub fn run_before(&mut self, id: PlanId, keys: Keys, feed: &[&[u8]], next: NextFeed) -> Result<()> {
        let executable = self.begin(id, keys, feed)?;
        self.device.run(executable)?;
        if let Some(tensors) = self.device.prefetches().then(next).filter(|tensors| !tensors.is_empty()) {
            self.device.prefetch(tensors);
        }
        self.end(id, feed)
    }

    /// As [`Self::run`], timing each kernel.
    pub fn profile(&mut self, id: PlanId, keys: Keys, feed: &[&[u8]]) -> Result<Vec<KernelTime>> {
        let executable = self.begin(id, keys, feed)?;
        let times = self.device.profile(executable)?;
        self.end(id, feed)?;
        let tasks = self.plan(id).work.tasks.iter().zip(times);
        Ok(tasks
            .map(|(task, time)| KernelTime {
                label: task.label(),
                role: task.role,
                is_collective: task.collective().is_some(),
                time,
            })
            .collect())
    }

    fn begin(&mut self, id: PlanId, keys: Keys, feed: &[&[u8]]) -> Result<ExecutableId> {
        self.bad_index = None;
        let executable = self.load(id)?;
        if !self.loaded(id).has_run {
            self.prepare_state(id)?;
        }
        let Loaded { plan, addresses, .. } = self.plans[id.0].as_ref().ok_or_else(unloaded)?;
        let sizes = plan.work.feeds.iter().map(|&buffer| plan.work.bytes(buffer));
        if !sizes.eq(feed.iter().map(|bytes| bytes.len())) {
            return Err(Error::data("the batch does not have the sizes that the step was planned for"));
        }
        let [own, shared] = [keys.own, keys.shared].map(u64::to_le_bytes);
        let inputs = plan
            .work
            .keys
            .iter()
            .zip([&own[..], &shared])
            .chain(plan.work.feeds.iter().zip(feed.iter().copied()));
        for (buffer, bytes) in inputs.filter(|(buffer, _)| plan.memory.places[buffer.0] != Place::Nowhere) {
            self.device.write(addresses[buffer.0], bytes)?;
        }
        Ok(executable)
    }

    /// Checks, before a plan's first run, that the state that it reads has values.
    fn prepare_state(&mut self, id: PlanId) -> Result<()> {
        const MOST_NAMES: usize = 20;
        let Loaded { plan, has_run, .. } = self.plans[id.0].as_mut().ok_or_else(unloaded)?;
        let missing = plan.work.reads_state.iter().filter(|&&var| !self.initialised[var]);
        let mut names: Vec<String> =
            missing.map(|&var| format!("`{}`", self.state.vars.keys()[var])).collect();
        if names.len() > MOST_NAMES {
            let more = format!("{} more", names.len() - MOST_NAMES);
            names.splice(MOST_NAMES.., [more]);
        }
        if !names.is_empty() {
            return Err(Error::program(format!(
                "nothing initialises {}; give a startup program or weights that do",
                names.join(", ")
            )));
        }
        // A variable whose only write is skipped must still hold something definite.
        for &var in &plan.work.may_keep_state {
            if let (false, Some(addresses)) = (self.initialised[var], &self.state_addresses) {
                self.device.write(addresses[var], &vec![0; self.state.vars[var].bytes])?;
            }
        }
        plan.written_state().for_each(|var| self.initialised[var] = true);
        *has_run = true;
        Ok(())
    }

    fn end(&mut self, id: PlanId, feed: &[&[u8]]) -> Result<()> {
        let loaded = self.plans[id.0].as_mut().ok_or_else(unloaded)?;
        let Work { fetches, checks, .. } = &loaded.plan.work;
        let fetched = fetches.iter().map(|view| (view.buffer, view.offset * view.dtype.size()));
        let places = fetched.chain(checks.iter().map(|check| (check.first_bad, 0))).map(|(buffer, skip)| {
            let Address { region, offset } = loaded.addresses[buffer.0];
            Address { region, offset: offset + skip }
        });
        let mut reads = emptied(std::mem::take(&mut loaded.reads));
        reads.extend(
            places.zip(loaded.results.iter_mut().map(Vec::as_mut_slice)).filter(|(_, to)| !to.is_empty()),
        );
        let read = if reads.is_empty() { Ok(()) } else { self.device.read(&mut reads) };
        loaded.reads = emptied(reads);
        read?;
        self.bad_index = checks
            .iter()
            .zip(&loaded.results[fetches.len()..])
            .find_map(|(check, bytes)| check.failure(i64::from_le_bytes(*bytes.first_chunk()?), feed));
        self.bad_index.as_ref().map_or(Ok(()), |bad| Err(Error::data(bad.to_string())))
    }

    /// Why the last run failed, if an index was out of range. Its `Display` is the error's message.
    pub fn bad_index(&self) -> Option<&BadIndex> {
        self.bad_index.as_ref()
    }

    /// The row-major value that the plan's last run gave one of its fetches.
    pub fn fetched(&self, id: PlanId, index: usize) -> (&TensorType, &[u8]) {
        let loaded = self.loaded(id);
        (&loaded.fetch_types[index], &loaded.results[index])
    }

    /// A copy of [`Self::fetched`].
    pub fn fetched_tensor(&self, id: PlanId, index: usize) -> Result<Tensor> {
        let view = &self.plan(id).work.fetches[index];
        Tensor::from_bytes(view.dtype, &view.shape, self.fetched(id, index).1.to_vec())
    }

    pub fn plan(&self, id: PlanId) -> &Plan {
        &self.loaded(id).plan
    }

    pub fn stats(&self, id: PlanId) -> Stats {
        let Loaded { plan, ops, .. } = self.loaded(id);
        Stats {
            kernels: plan.work.tasks.len(),
            ops: *ops,
            state_bytes: self.state.bytes,
            scratch_bytes: scratch_bytes(plan),
        }
    }

    fn loaded(&self, id: PlanId) -> &Loaded {
        self.plans[id.0].as_ref().expect("a plan is not used after it is unloaded")
    }

    pub fn is_initialised(&self, name: &str) -> bool {
        self.state.vars.get_index_of(name).is_some_and(|var| self.initialised[var])
    }

    /// Reads a persistable variable.
    pub fn get(&mut self, name: &str) -> Result<Tensor> {
        let index = self.state_index(name)?;
        if !self.initialised[index] {
            return Err(Error::program(format!("nothing has initialised `{name}`")));
        }
        let var = &self.state.vars[index];
        let mut bytes = vec![0; var.bytes];
        if let Some(addresses) = &self.state_addresses {
            self.device.read(&mut [(addresses[index], &mut bytes)])?;
        }
        Tensor::from_bytes(var.dtype, &var.shape, bytes)
    }

    /// Writes a persistable variable, converting between floating dtypes or between integer ones.
    pub fn set(&mut self, name: &str, value: &Tensor) -> Result<()> {
        let index = self.state_index(name)?;
        self.reserve(0, 0)?;
        let var = &self.state.vars[index];
        let both_single = value.len() == 1 && var.bytes == var.dtype.size();
        if (value.shape() != var.shape && !both_single) || value.dtype().is_float() != var.dtype.is_float() {
            let (dtype, shape) = (var.dtype, &var.shape);
            return Err(Error::data(format!(
                "`{name}` is {dtype}{shape:?}, so it cannot take a value of {}",
                value.ty()
            )));
        }
        if let Some(addresses) = &self.state_addresses {
            self.device.write(addresses[index], value.cast(var.dtype).bytes())?;
        }
        self.initialised[index] = true;
        Ok(())
    }

    fn state_index(&self, name: &str) -> Result<usize> {
        self.state.vars.get_index_of(name).ok_or_else(|| {
            let hint = suggest(name, self.state.vars.keys().map(String::as_str));
            Error::data(format!("`{name}` is not a persistable variable of the program{hint}"))
        })
    }
}

fn scratch_bytes(plan: &Plan) -> usize {
    plan.memory.arena_bytes.saturating_add(plan.memory.constant_bytes)
}

fn gigabytes(bytes: u64) -> String {
    format!("{:.2} GB", bytes as f64 / 1e9)
}

fn unloaded() -> Error {
    Error::device("the plan has been unloaded")
}

/// Drops a list's borrows and keeps its allocation, which collecting in place reuses.
fn emptied<'a>(mut reads: Vec<(Address, &mut [u8])>) -> Vec<(Address, &'a mut [u8])> {
    reads.clear();
    reads.into_iter().map(|(address, _)| (address, Default::default())).collect()
}
