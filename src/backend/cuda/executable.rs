//! An executable on the GPU: its code, its workspace, and the graph that runs it.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::compiled::Compiled;
use super::cublas::Blas;
use super::cublaslt::BlasLt;
use super::cudnn::Dnn;
use super::driver::{Context, Memory};
use super::lower::{Argument, Launch, Lowered, SCRATCH, TABLE, TICKETS};
use super::nccl::Nccl;
use super::stream::{Graph, Stream};
use super::traffic::Traffic;
use super::trial::Vetted;
use crate::backend::Address;
use crate::error::Result;

pub(super) struct Executable {
    /// Runs of dispatches, each with its graph once that is recorded. Without collectives there is one.
    stretches: Vec<(Range<usize>, Option<Graph>)>,
    traffic: Traffic,
    /// The label and the launches of each dispatch.
    dispatches: Vec<(String, Vec<Launch<u64>>)>,
    compiled: Compiled,
    _workspace: [Memory; 3],
}

/// Where launches go. `blas` is there if the executable has a matrix product.
#[derive(Clone, Copy)]
pub(super) struct Queue<'a> {
    pub stream: &'a Stream,
    pub blas: Option<&'a Blas>,
    pub blas_lt: &'a Vetted<BlasLt>,
    pub cudnn: &'a Vetted<Dnn>,
    pub nccl: Option<&'a Nccl>,
}

/// Bytes that must reach these device addresses before the first run.
type Contents = [(u64, Vec<u8>); 2];

impl Executable {
    /// `compiled` is made from `lowered`, and `locate` finds the executable's own buffers.
    pub fn new(
        context: &Arc<Context>,
        lowered: Lowered,
        compiled: Compiled,
        labels: Vec<String>,
        traffic: Traffic,
        locate: impl Fn(Address) -> Result<u64>,
    ) -> Result<(Self, Contents)> {
        let scratch = Memory::new(context, lowered.scratch_bytes)?;
        let tickets = Memory::new(context, lowered.tickets * size_of::<u32>())?;
        let table = Memory::new(context, lowered.table.len() * size_of::<u64>())?;
        let resolve = |argument: Argument| match argument {
            Argument::Number(number) => Ok(number as u64),
            Argument::Pointer(address) => match address.region {
                SCRATCH => Ok(scratch.pointer() + address.offset as u64),
                TICKETS => Ok(tickets.pointer() + address.offset as u64),
                TABLE => Ok(table.pointer() + address.offset as u64),
                _ => locate(address),
            },
        };
        let mut dispatches = Vec::new();
        for (label, launches) in labels.into_iter().zip(lowered.dispatches) {
            let launches = launches.into_iter().map(|launch| launch.resolved(resolve));
            dispatches.push((label, launches.collect::<Result<_>>()?));
        }
        let words = lowered.table.into_iter().map(resolve).collect::<Result<Vec<u64>>>()?;
        let contents = [
            (table.pointer(), bytemuck::cast_slice(&words).to_vec()),
            (tickets.pointer(), vec![0; tickets.len()]),
        ];
        let cuts = (0..dispatches.len()).filter(|&dispatch| dispatch == 0 || traffic.interrupts(dispatch));
        let cuts: Vec<usize> = cuts.chain([dispatches.len()]).collect();
        let stretches = cuts.windows(2).map(|pair| (pair[0]..pair[1], None)).collect();
        Ok((
            Self { stretches, traffic, dispatches, compiled, _workspace: [scratch, tickets, table] },
            contents,
        ))
    }

    /// The first run goes launch by launch, so that cuBLAS loads its kernels outside a capture. The same launches
    /// are then recorded, while the GPU works, for all later runs.
    pub fn run(&mut self, queue: Queue, as_graph: bool) -> Result<()> {
        for index in 0..self.stretches.len() {
            let (dispatches, graph) = &self.stretches[index];
            self.traffic.reach(dispatches.start, queue)?;
            if let Some(graph) = graph {
                queue.stream.replay(graph)?;
            } else if self.dispatches[dispatches.clone()].iter().any(|(_, launches)| !launches.is_empty()) {
                let enqueue_all =
                    || dispatches.clone().try_for_each(|dispatch| self.enqueue(dispatch, queue));
                enqueue_all()?;
                self.stretches[index].1 = as_graph.then(|| queue.stream.capture(enqueue_all)).transpose()?;
            }
        }
        self.traffic.settle(usize::MAX, queue)
    }

    pub fn profile(&self, queue: Queue) -> Result<Vec<Duration>> {
        let events = (0..=self.dispatches.len()).map(|_| queue.stream.event()).collect::<Result<Vec<_>>>()?;
        queue.stream.record(&events[0])?;
        for (dispatch, end) in events[1..].iter().enumerate() {
            self.traffic.reach(dispatch, queue)?;
            self.enqueue(dispatch, queue)?;
            self.traffic.settle(dispatch, queue)?;
            queue.stream.record(end)?;
        }
        queue.stream.synchronize()?;
        events.windows(2).map(|pair| pair[1].since(&pair[0])).collect()
    }

    fn enqueue(&self, dispatch: usize, queue: Queue) -> Result<()> {
        let (label, launches) = &self.dispatches[dispatch];
        let outcome = launches.iter().try_for_each(|launch| match launch {
            // SAFETY: the executable owns the module, and each kernel was written for its launches' arguments.
            Launch::Kernel { kernel, blocks, threads, arguments } => unsafe {
                queue.stream.launch(self.compiled.functions[*kernel], *blocks, *threads, arguments)
            },
            Launch::Gemm(gemm) => queue.blas.expect("loading a matrix product sets up cuBLAS").multiply(gemm),
            Launch::Fp8Matmul(problem, pointers) => queue.blas_lt.enqueue(problem, pointers),
            Launch::Convolution(convolution, pointers) => queue.cudnn.enqueue(convolution, pointers),
        });
        outcome.map_err(|error| error.context(label))
    }
}
