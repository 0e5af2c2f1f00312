//! Turns dispatches into CUDA source and a list of launches. Nothing here touches a GPU.

mod attention;
mod body;
mod code;
mod conv;
mod cost;
mod layout;
mod loops;
mod matmul;
mod pool;
mod scatter;
mod stages;
mod syntax;

use indexmap::IndexSet;

pub(super) use attention::runs_attention;
#[cfg(test)]
pub(crate) use attention::takes_one_pass;
pub(super) use matmul::{Gemm, Operand};
pub(super) use syntax::element;

use self::cost::Cost;
use super::cudnn::Convolution;
use super::{cublaslt, cudnn};
use crate::backend::{Address, RegionId};
use crate::error::{Error, Result};
use crate::ir::DType;
use crate::kernel::{Access, BufferId, Dispatch, Kernel, View};
use crate::setting::setting_at;

/// Workspace, which holds nothing from one dispatch to the next.
pub(super) const SCRATCH: RegionId = RegionId(usize::MAX);
/// Counters that are zero between launches.
pub(super) const TICKETS: RegionId = RegionId(usize::MAX - 1);
/// Where [`Lowered::table`] lies.
pub(super) const TABLE: RegionId = RegionId(usize::MAX - 2);

const WARP: usize = 32;
/// `exchange` in `loops.cu` has this many slots.
const MAX_THREADS: usize = 256;
/// A multiprocessor has registers for this many threads of 64 each, which is what most kernels can do with.
const RESIDENT_THREADS: usize = 1024;
/// The widest load or store.
const VECTOR_BYTES: usize = 16;

/// What the generated code needs to know of a GPU.
#[derive(Debug, Clone, Copy)]
pub(super) struct Target {
    /// Compute capability: 90 for 9.0.
    pub sm: u32,
    pub multiprocessors: usize,
    /// A convolution unfolds about this many bytes of patches at a time.
    pub patch_bytes: usize,
}

/// What has passed its trial in a library.
#[derive(Default)]
pub(super) struct ByLibraries {
    pub convolutions: cudnn::Workspaces,
    pub fp8_matmuls: cublaslt::Workspaces,
}

pub(super) struct Lowered {
    pub source: String,
    /// Those in `source`.
    pub kernels: Vec<Declared>,
    /// The launches of each dispatch.
    pub dispatches: Vec<Vec<Launch>>,
    /// The arguments of grouped loops.
    pub table: Vec<Argument>,
    pub scratch_bytes: usize,
    pub tickets: usize,
}

pub(super) struct Declared {
    pub name: String,
    /// As in [`Entry`].
    pub resident: usize,
    pub shared_bytes: usize,
}

pub(super) enum Launch<A = Argument> {
    Kernel {
        kernel: usize,
        blocks: u32,
        threads: u32,
        arguments: Vec<A>,
    },
    Gemm(Gemm<A>),
    /// By cuBLASLt, with both factors, the result, the workspace and both scales.
    Fp8Matmul(cublaslt::Problem, [A; 6]),
    /// By cuDNN, with the input, the filter, the output and the workspace.
    Convolution(Convolution, [A; 4]),
}

impl Launch {
    /// The launch with the value of each argument.
    pub fn resolved(self, value: impl Fn(Argument) -> Result<u64>) -> Result<Launch<u64>> {
        Ok(match self {
            Self::Kernel { kernel, blocks, threads, arguments } => {
                let arguments = arguments.into_iter().map(value).collect::<Result<_>>()?;
                Launch::Kernel { kernel, blocks, threads, arguments }
            }
            Self::Gemm(Gemm { m, n, k, batches, operands, pointers, accumulate }) => {
                let pointers = values(pointers, value)?;
                Launch::Gemm(Gemm { m, n, k, batches, operands, pointers, accumulate })
            }
            Self::Fp8Matmul(problem, pointers) => Launch::Fp8Matmul(problem, values(pointers, value)?),
            Self::Convolution(convolution, pointers) => {
                Launch::Convolution(convolution, values(pointers, value)?)
            }
        })
    }
}

fn values<const N: usize>(
    arguments: [Argument; N],
    value: impl Fn(Argument) -> Result<u64>,
) -> Result<[u64; N]> {
    let values = arguments.into_iter().map(value).collect::<Result<Vec<_>>>()?;
    Ok(std::array::from_fn(|index| values[index]))
}

/// Each takes 64 bits.
#[derive(Debug, Clone, Copy)]
pub(super) enum Argument {
    Pointer(Address),
    Number(usize),
}

pub(super) fn lower(
    dispatches: &[Dispatch],
    buffers: &[Address],
    target: Target,
    by_libraries: ByLibraries,
) -> Result<Lowered> {
    let mut lowering = Lowering {
        target,
        by_libraries,
        buffers: buffers.to_vec(),
        files: IndexSet::from([
            include_str!("../kernels/prelude.cu"),
            include_str!("../kernels/loops.cu"),
            include_str!("../kernels/narrow.cu"),
        ]),
        bodies: IndexSet::new(),
        kernels: IndexSet::new(),
        launches: Vec::new(),
        table: Vec::new(),
        scratch_used: 0,
        scratch_bytes: 0,
        tickets: 0,
    };
    let dispatches = dispatches
        .iter()
        .map(|dispatch| lowering.launches_of(dispatch).map_err(|error| error.context(&dispatch.label)));
    let dispatches = dispatches.collect::<Result<_>>()?;
    let (source, kernels) = lowering.source();
    let Lowering { table, scratch_bytes, tickets, .. } = lowering;
    Ok(Lowered { source, kernels, dispatches, table, scratch_bytes, tickets })
}

struct Lowering {
    target: Target,
    by_libraries: ByLibraries,
    /// The executable's buffers, then those made in scratch memory.
    buffers: Vec<Address>,
    /// Source is kept in sets, so that what differs only in its arguments is compiled once.
    files: IndexSet<&'static str>,
    bodies: IndexSet<String>,
    /// Each with the number of its arguments.
    kernels: IndexSet<(Entry, usize)>,
    /// Those of the dispatch in hand.
    launches: Vec<Launch>,
    table: Vec<Argument>,
    scratch_used: usize,
    scratch_bytes: usize,
    tickets: usize,
}

/// A `__global__` function, which finds its arguments in `arg`.
#[derive(PartialEq, Eq, Hash)]
struct Entry {
    kind: &'static str,
    threads: usize,
    /// How many blocks should fit a multiprocessor together, which limits the registers of each.
    resident: usize,
    shared_bytes: usize,
    code: String,
}

impl Entry {
    /// One that is bound by memory, and so needs many threads to wait on it.
    fn new(kind: &'static str, threads: usize, code: String) -> Self {
        // Some GPUs hold no more than 16 blocks.
        Self { kind, threads, resident: (RESIDENT_THREADS / threads).min(16), shared_bytes: 0, code }
    }
}

/// A launch of a function in one of the `.cu` files. Its parameters are a shape, the number of threads,
/// pointers and numbers, and its first template parameter is the type of indices.
#[derive(Clone, Copy)]
struct Call<'a> {
    file: &'static str,
    function: &'static str,
    /// The template arguments after the first.
    options: &'a [&'a dyn std::fmt::Display],
    shape: &'a str,
    threads: usize,
    views: &'a [&'a View],
    numbers: &'a [usize],
}

impl Lowering {
    fn launches_of(&mut self, dispatch: &Dispatch) -> Result<Vec<Launch>> {
        self.scratch_used = 0;
        match &dispatch.kernel {
            Kernel::Loop(_) | Kernel::Group(_) | Kernel::Collective(_) => {}
            Kernel::Matmul(matmul) => self.multiply(&matmul.a, &matmul.b, &matmul.out, false)?,
            Kernel::Attention(attention) => self.attention(attention)?,
            Kernel::Fp8Matmul(matmul) => self.multiply_fp8(matmul)?,
            Kernel::Conv(conv) => self.conv(conv)?,
            Kernel::Pool(pool) => self.pool(pool)?,
            Kernel::ScatterAdd(scatter) => self.scatter_add(scatter)?,
        }
        self.loops(dispatch.kernel.loops(), dispatch.guard)?;
        Ok(std::mem::take(&mut self.launches))
    }

    fn source(&self) -> (String, Vec<Declared>) {
        let mut parts: Vec<String> = self.files.iter().map(|&file| file.to_owned()).collect();
        for (index, code) in self.bodies.iter().enumerate() {
            parts.push(format!(
                "DEVICE void body_{index}(const u64* __restrict__ arg, u32 block) {{\n{code}}}\n"
            ));
        }
        let mut names = Vec::new();
        for (index, (entry, arguments)) in self.kernels.iter().enumerate() {
            let Entry { kind, threads, resident, shared_bytes, code } = entry;
            let name = format!("{kind}_{index}");
            parts.push(format!(
                "#if !defined(ONLY_SOME) || defined(WANT_{name})\n\
                 KERNEL({threads}, {resident}) {name}(Arguments<{arguments}> given) {{\n    \
                 const u64* arg = given.at;\n{code}}}\n#endif\n"
            ));
            names.push(Declared { name, resident: *resident, shared_bytes: *shared_bytes });
        }
        (parts.join("\n"), names)
    }

    fn launch(
        &mut self,
        mut entry: Entry,
        blocks: usize,
        mut arguments: Vec<Argument>,
        cost: Cost,
    ) -> Result<()> {
        // With a block for each multiprocessor at most, a limit would gain nothing, and might cost a second compile.
        if blocks <= self.target.multiprocessors {
            entry.resident = 1;
        }
        let (blocks, threads) = (int(blocks, "the number of thread blocks")? as u32, entry.threads as u32);
        arguments.extend([cost.bytes, cost.flops].map(Argument::Number));
        let (kernel, _) = self.kernels.insert_full((entry, arguments.len()));
        self.launches.push(Launch::Kernel { kernel, blocks, threads, arguments });
        Ok(())
    }

    fn call(&mut self, call: Call) -> Result<()> {
        self.files.insert(call.file);
        let largest = call.views.iter().map(|view| view.len()).chain(call.numbers.iter().copied());
        let index = syntax::index_type(largest.fold(call.threads, usize::max));
        let options: String = call.options.iter().map(|option| format!(", {option}")).collect();
        let mut code = format!("    {}<{index}{options}>({}, arg[0]", call.function, call.shape);
        let mut arguments = vec![Argument::Number(call.threads)];
        for view in call.views {
            code += &format!(", global<{}>(arg[{}])", syntax::element(view.dtype), arguments.len());
            arguments.push(Argument::Pointer(self.start(view)));
        }
        for &number in call.numbers {
            code += &format!(", arg[{}]", arguments.len());
            arguments.push(Argument::Number(number));
        }
        let threads = call.threads.next_multiple_of(WARP).min(MAX_THREADS);
        let entry = Entry::new(call.function, threads, code + ");\n");
        let bytes = call.views.iter().map(|view| view.distinct_len() * view.dtype.size()).sum();
        self.launch(entry, call.threads.div_ceil(threads), arguments, Cost { bytes, flops: 0 })
    }

    /// A dense tensor that lasts until the end of the dispatch.
    fn scratch(&mut self, dtype: DType, shape: &[usize]) -> View {
        let view = View::dense(BufferId(self.buffers.len()), dtype, shape);
        self.buffers.push(Address { region: SCRATCH, offset: self.scratch_used });
        self.scratch_used += (view.len() * dtype.size()).next_multiple_of(256);
        self.scratch_bytes = self.scratch_bytes.max(self.scratch_used);
        view
    }

    fn address(&self, buffer: BufferId, dtype: DType, element: usize) -> Address {
        let Address { region, offset } = self.buffers[buffer.0];
        Address { region, offset: offset + element * dtype.size() }
    }

    fn start(&self, view: &View) -> Address {
        self.address(view.buffer, view.dtype, view.offset)
    }

    /// How many of `width` neighbours one instruction can move. A lookup also adds multiples of `jump` to the address.
    fn packing(&self, access: &Access, width: usize, jump: usize) -> usize {
        let Some((1, outer)) = access.at.strides.split_last() else { return 1 };
        let size = access.dtype.size();
        let start = self.address(access.buffer, access.dtype, access.at.offset).offset / size;
        common_power_of_two(VECTOR_BYTES / size, outer.iter().copied().chain([jump, start, width]))
    }

    /// How many neighbours, out of runs of `run`, one instruction can move in each of these dense views.
    fn vector_width(&self, run: usize, views: &[&View]) -> usize {
        let fits = |view: &&View| {
            let size = view.dtype.size();
            common_power_of_two(VECTOR_BYTES, [self.start(view).offset]) / size
        };
        common_power_of_two(VECTOR_BYTES, views.iter().map(fits).chain([run]))
    }
}

/// The largest power of two, up to `limit`, that divides all of `numbers`.
fn common_power_of_two(limit: usize, numbers: impl IntoIterator<Item = usize>) -> usize {
    1 << numbers.into_iter().fold(limit, |bits, number| bits | number).trailing_zeros()
}

/// A size that CUDA or cuBLAS takes as a 32-bit integer.
fn int(size: usize, what: &str) -> Result<i32> {
    i32::try_from(size).map_err(|_| {
        Error::device(format!(
            "{what} is {size}, but CUDA allows at most {}; use a smaller batch or {}",
            i32::MAX,
            setting_at("device", "cpu")
        ))
    })
}
