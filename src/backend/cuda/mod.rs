//! The CUDA device: generated kernels compiled by NVRTC, matmuls by cuBLAS, one graph a step.
//!
//! The driver and both libraries are loaded at run time, so nothing is needed to build this.

mod cache;
mod compiled;
#[expect(unsafe_code, reason = "calls cuBLAS")]
mod cublas;
#[expect(unsafe_code, reason = "calls cuBLASLt")]
mod cublaslt;
mod cudnn;
#[expect(unsafe_code, reason = "calls the driver")]
mod driver;
#[expect(unsafe_code, reason = "launches kernels")]
mod executable;
mod fast_paths;
mod folders;
#[expect(unsafe_code, reason = "loads shared libraries")]
mod library;
mod lower;
#[expect(unsafe_code, reason = "calls NCCL")]
mod nccl;
#[expect(unsafe_code, reason = "calls NVRTC")]
mod nvrtc;
mod prefetch;
mod probe;
mod proof;
#[expect(unsafe_code, reason = "copies through pinned memory")]
mod staging;
#[expect(unsafe_code, reason = "calls the driver")]
mod stream;
#[expect(unsafe_code, reason = "calls the driver")]
mod sys;
#[cfg(test)]
mod tests;
#[expect(unsafe_code, reason = "hands device memory to NCCL")]
mod traffic;
#[expect(unsafe_code, reason = "launches kernels")]
mod trial;
mod watchdog;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
#[cfg(test)]
pub(crate) use lower::takes_one_pass;
pub(crate) use probe::{has_gpu, probe};

use self::cache::Cache;
use self::cublas::{Blas, Cublas};
use self::cublaslt::BlasLt;
use self::cudnn::Dnn;
use self::driver::{Context, Driver, Memory, Module};
use self::executable::{Executable, Queue};
use self::fast_paths::FastPaths;
use self::lower::{ByLibraries, Launch, Target};
use self::nccl::Nccl;
use self::nvrtc::Nvrtc;
use self::prefetch::Prefetch;
use self::proof::Proof;
use self::staging::Staging;
use self::stream::Stream;
use self::traffic::Traffic;
use self::trial::Vetted;
use super::{Address, Device, ExecutableId, RegionId, World};
use crate::error::{Error, Result};
use crate::kernel::{Dispatch, Tuning};

/// Large enough that a convolution's matmuls fill the GPU, small beside its memory.
const PATCH_BYTES: usize = 256 << 20;
/// Each block of an output layer costs a sweep over its weight's gradient, and memory is what a GPU waits for.
const FEWEST_BLOCK_BYTES: usize = 2 << 30;
/// A GPU does about this many in the time that it takes to store a half and load it again.
const MOST_REPEATED_OPERATIONS: usize = 32;
/// A smaller matmul ends before the launches that would pad it.
const FEWEST_PADDED_PRODUCTS: usize = 1 << 28;

/// One GPU, with one stream on which everything happens in order.
pub(crate) struct Cuda {
    nvrtc: &'static Nvrtc,
    cublas: &'static Cublas,
    cache: Option<Cache>,
    target: Target,
    paths: FastPaths,
    notes: Vec<String>,
    proof: Proof,
    /// There once it is connected.
    nccl: Option<Nccl>,
    executables: Vec<Option<Executable>>,
    regions: Vec<Option<Memory>>,
    staging: Staging,
    prefetch: Prefetch,
    /// Slow to set up, so it waits for the first matrix product.
    blas: Option<Blas>,
    blas_lt: Vetted<BlasLt>,
    cudnn: Vetted<Dnn>,
    stream: Stream,
    context: Arc<Context>,
}

impl Cuda {
    /// Opens the GPU with this number, or says what is missing and how to get it.
    pub fn new(ordinal: usize) -> Result<Self> {
        let driver = Driver::get()?;
        let gpu = driver.gpu(ordinal)?;
        let (nvrtc, cublas) = match (Nvrtc::get(driver.version), Cublas::get(driver.version)) {
            (Err(first), Err(second)) => return Err(Error::device(format!("{first}\n{second}"))),
            (nvrtc, cublas) => (nvrtc?, cublas?),
        };
        let sm = nvrtc.architecture_for(&gpu)?;
        let context = Context::new(&gpu)?;
        let (cache, paths) = (Cache::of_user(), FastPaths::from_environment()?);
        Ok(Self {
            nvrtc,
            cublas,
            proof: Proof::look_up(cache.as_ref(), driver, &gpu, paths),
            cache,
            target: Target { sm, multiprocessors: gpu.multiprocessors, patch_bytes: PATCH_BYTES },
            paths,
            notes: Vec::new(),
            nccl: None,
            executables: Vec::new(),
            regions: Vec::new(),
            staging: Staging::new(&context),
            prefetch: Prefetch::new(&context)?,
            blas: None,
            blas_lt: Vetted::default(),
            cudnn: Vetted::default(),
            stream: Stream::new(&context)?,
            context,
        })
    }

    /// Opens a GPU for each rank of `world`, and connects them. All ranks fail if one does.
    pub fn for_rank(world: &World) -> Result<Self> {
        // A scheduler may show each rank only its own GPU.
        let count = Driver::get().and_then(Driver::gpu_count);
        let mut cuda = world.agree(count.and_then(|count| Self::new(world.local_rank % count.max(1))))?;
        cuda.proof.share(world)?;
        if world.size > 1 {
            cuda.connect(world)?;
        }
        Ok(cuda)
    }

    /// Sends collectives through NCCL from now on, even if `world` is one process on its own.
    pub fn connect(&mut self, world: &World) -> Result<()> {
        self.context.bind()?;
        Nccl::connect(&self.context, world).map(|nccl| self.nccl = Some(nccl))
    }

    fn compile(&self, source: &str) -> Result<Module> {
        let options = nvrtc::options(self.target.sm);
        let key = format!("NVRTC {} {}\n{source}", self.nvrtc.version, options.join(" "));
        let cached = self.cache.as_ref().and_then(|cache| cache.get(&key));
        if let Some(module) = cached.and_then(|cubin| Module::new(&self.context, &cubin).ok()) {
            return Ok(module);
        }
        let cubin = self.nvrtc.compile(source, &options)?;
        if let Some(cache) = &self.cache {
            cache.put(&key, &cubin);
        }
        Module::new(&self.context, &cubin)
    }

    /// The device address of `len` bytes, which must lie inside their region.
    fn pointer(&self, Address { region, offset }: Address, len: usize) -> Result<u64> {
        match self.regions.get(region.0) {
            Some(Some(memory)) if offset + len <= memory.len() => Ok(memory.pointer() + offset as u64),
            _ => Err(Error::device(format!("{len} bytes at {offset} lie outside region {}", region.0))),
        }
    }

    fn loaded(&mut self, id: ExecutableId) -> Result<(&mut Executable, Queue<'_>)> {
        self.context.bind()?;
        let executable = self.executables.get_mut(id.0).and_then(Option::as_mut);
        let executable =
            executable.ok_or_else(|| Error::device(format!("executable {} is not loaded", id.0)))?;
        Ok((
            executable,
            Queue {
                stream: &self.stream,
                blas: self.blas.as_ref(),
                blas_lt: &self.blas_lt,
                cudnn: &self.cudnn,
                nccl: self.nccl.as_ref(),
            },
        ))
    }

    /// Follows a wait for the stream, which gave `outcome`.
    fn waited<T>(&mut self, outcome: Result<T>) -> Result<T> {
        self.nccl.iter().try_for_each(Nccl::check)?;
        let value = outcome?;
        self.staging.recycle();
        self.prefetch.recycle();
        Ok(value)
    }

    /// Lets queued work end before what it uses is released. A failure shows again at the next `read`.
    fn settle(&self) {
        let _ = self.context.bind().and_then(|()| self.stream.synchronize());
    }
}

impl Device for Cuda {
    fn name(&self) -> &'static str {
        "cuda"
    }

    fn tuning(&self) -> Tuning {
        let fuses = self.paths.attention && self.target.sm >= 80;
        Tuning {
            runs_attention: if fuses { lower::runs_attention } else { Tuning::PLAIN.runs_attention },
            attention_epilogues: true,
            multiplies_fp8: self.paths.fp8 && self.target.sm >= 89,
            most_repeated_operations: MOST_REPEATED_OPERATIONS,
            fewest_block_bytes: FEWEST_BLOCK_BYTES,
            pads_from: self.paths.padding.then_some(FEWEST_PADDED_PRODUCTS),
        }
    }

    fn take_notes(&mut self) -> Vec<String> {
        self.proof.take_note().into_iter().chain(self.notes.drain(..)).collect()
    }

    fn passed_self_test(&mut self) {
        self.proof.record(self.cache.as_ref());
    }

    fn free_bytes(&self) -> Option<u64> {
        self.context.bind().ok()?;
        Some(self.context.free_bytes()? + self.prefetch.spare_bytes() as u64)
    }

    fn alloc(&mut self, bytes: usize) -> Result<RegionId> {
        self.context.bind()?;
        // A plan that fits without the spare memory must not fail for its sake.
        self.prefetch.release(&self.stream)?;
        self.regions.push(Some(Memory::new(&self.context, bytes)?));
        Ok(RegionId(self.regions.len() - 1))
    }

    fn free(&mut self, region: RegionId) {
        self.settle();
        self.regions[region.0] = None;
    }

    fn write(&mut self, to: Address, bytes: &[u8]) -> Result<()> {
        self.context.bind()?;
        let to = self.pointer(to, bytes.len())?;
        match self.prefetch.hand_over(&self.stream, to, bytes)? {
            true => Ok(()),
            false => self.staging.upload(&self.stream, to, bytes),
        }
    }

    fn prefetches(&self) -> bool {
        self.paths.prefetch
    }

    fn prefetch(&mut self, tensors: Vec<Bytes>) {
        // What did not arrive is uploaded by `write`, and a fault of the GPU shows at the next `read`.
        let _ = self.context.bind().and_then(|()| self.prefetch.start(&self.stream, tensors));
    }

    fn read(&mut self, reads: &mut [(Address, &mut [u8])]) -> Result<()> {
        self.context.bind()?;
        let reads =
            reads.iter_mut().map(|(from, bytes)| Ok((self.pointer(*from, bytes.len())?, &mut **bytes)));
        let reads = reads.collect::<Result<_>>()?;
        let outcome = self.staging.download(&self.stream, reads);
        self.waited(outcome)
    }

    fn load(&mut self, dispatches: &[Dispatch], buffers: &[Address]) -> Result<ExecutableId> {
        self.context.bind()?;
        let by_libraries = ByLibraries {
            convolutions: self.plan_convolutions(dispatches)?,
            fp8_matmuls: self.plan_fp8_matmuls(dispatches)?,
        };
        let lowered = lower::lower(dispatches, buffers, self.target, by_libraries)?;
        let multiplies = lowered.dispatches.iter().flatten().any(|launch| matches!(launch, Launch::Gemm(_)));
        if multiplies && self.blas.is_none() {
            self.blas = Some(Blas::new(self.cublas, &self.context, &self.stream, self.target.sm)?);
        }
        let compiled = self.compile_kernels(&lowered)?;
        let labels = dispatches.iter().map(|dispatch| dispatch.label.clone()).collect();
        let traffic =
            Traffic::new(dispatches, buffers, &self.stream, |address, len| self.pointer(address, len))?;
        let (executable, contents) =
            Executable::new(&self.context, lowered, compiled, labels, traffic, |address| {
                self.pointer(address, 0)
            })?;
        // The device owns the executable before any copy into its memory is queued.
        self.executables.push(Some(executable));
        for (pointer, bytes) in contents {
            self.staging.upload(&self.stream, pointer, &bytes)?;
        }
        Ok(ExecutableId(self.executables.len() - 1))
    }

    fn unload(&mut self, executable: ExecutableId) {
        self.settle();
        self.executables[executable.0] = None;
    }

    fn run(&mut self, executable: ExecutableId) -> Result<()> {
        let as_graph = self.paths.graphs;
        let (executable, queue) = self.loaded(executable)?;
        executable.run(queue, as_graph)
    }

    fn profile(&mut self, executable: ExecutableId) -> Result<Vec<Duration>> {
        let (executable, queue) = self.loaded(executable)?;
        let times = executable.profile(queue);
        self.waited(times)
    }

    fn connect_alone(&mut self) -> Result<Option<String>> {
        match nccl::absence() {
            None => self.connect(&World::default()).map(|()| None),
            absence => Ok(absence),
        }
    }
}

impl Drop for Cuda {
    fn drop(&mut self) {
        self.settle();
    }
}
