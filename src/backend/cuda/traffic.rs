//! An executable's collectives. They run on NCCL's stream, beside the kernels, and events keep the two in order.

use std::ptr::without_provenance_mut;

use super::driver::check;
use super::executable::Queue;
use super::stream::{Event, Stream};
use super::sys;
use crate::backend::{Address, Communicator};
use crate::error::Result;
use crate::ir::DType;
use crate::kernel::{BufferId, Collective, Dispatch, Exchange, Kernel, View, awaited_collectives};

pub(super) struct Traffic {
    transfers: Vec<Transfer>,
    /// For each dispatch, how many transfers must be over.
    awaited: Vec<usize>,
}

struct Transfer {
    dispatch: usize,
    exchange: Exchange,
    dtype: DType,
    len: usize,
    input: u64,
    out: u64,
    guard: Option<u64>,
    staged: Event,
    done: Event,
}

impl Traffic {
    /// `locate` checks that a number of bytes lie in device memory, and finds them.
    pub fn new(
        dispatches: &[Dispatch],
        buffers: &[Address],
        stream: &Stream,
        locate: impl Fn(Address, usize) -> Result<u64>,
    ) -> Result<Self> {
        let start = |view: &View| {
            let (Address { region, offset }, size) = (buffers[view.buffer.0], view.dtype.size());
            locate(Address { region, offset: offset + view.offset * size }, view.len() * size)
        };
        let mut transfers = Vec::new();
        for (index, dispatch) in dispatches.iter().enumerate() {
            let Kernel::Collective(Collective { exchange, input, out }) = &dispatch.kernel else { continue };
            transfers.push(Transfer {
                dispatch: index,
                exchange: *exchange,
                dtype: out.dtype,
                len: out.len(),
                input: start(input)?,
                out: start(out)?,
                guard: dispatch.guard.map(|BufferId(guard)| locate(buffers[guard], 1)).transpose()?,
                staged: stream.event()?,
                done: stream.event()?,
            });
        }
        Ok(Self { transfers, awaited: awaited_collectives(dispatches) })
    }

    fn started_at(&self, dispatch: usize) -> Option<&Transfer> {
        let found = self.transfers.binary_search_by_key(&dispatch, |transfer| transfer.dispatch);
        found.ok().map(|index| &self.transfers[index])
    }

    fn awaited_at(&self, dispatch: usize) -> Option<&Transfer> {
        let is_new = dispatch > 0 && self.awaited[dispatch] > self.awaited[dispatch - 1];
        is_new.then(|| &self.transfers[self.awaited[dispatch] - 1])
    }

    /// Whether [`Self::reach`] has anything to do at this dispatch, which therefore cannot lie inside a graph.
    pub fn interrupts(&self, dispatch: usize) -> bool {
        self.started_at(dispatch).or(self.awaited_at(dispatch)).is_some()
    }

    /// Queues the wait that this dispatch needs, and its transfer if it is one.
    pub fn reach(&self, dispatch: usize, queue: Queue) -> Result<()> {
        self.awaited_at(dispatch)
            .into_iter()
            .try_for_each(|transfer| queue.stream.wait_for(&transfer.done))?;
        self.started_at(dispatch).into_iter().try_for_each(|transfer| transfer.start(queue))
    }

    /// Makes the kernels' stream wait for all that has been started up to this dispatch.
    pub fn settle(&self, dispatch: usize, queue: Queue) -> Result<()> {
        let started =
            &self.transfers[..self.transfers.partition_point(|transfer| transfer.dispatch <= dispatch)];
        started.last().into_iter().try_for_each(|transfer| queue.stream.wait_for(&transfer.done))
    }
}

impl Transfer {
    fn start(&self, queue: Queue) -> Result<()> {
        let (stream, bytes) = (queue.stream, self.len * self.dtype.size());
        let runs = self.runs(stream)?;
        if !runs {
            // Reductions that no guard covers may still read it.
            // SAFETY: the bytes were checked, and the executable's memory outlives its queued work.
            check(unsafe { sys::cuMemsetD8Async(self.out, 0, bytes, stream.handle()) }, "skip a collective")?;
        } else if self.input != self.out {
            stream.copy(self.out, self.input, bytes)?;
        }
        let Some(nccl) = queue.nccl else { return Ok(()) };
        stream.record(&self.staged)?;
        nccl.stream().wait_for(&self.staged)?;
        if runs {
            // SAFETY: the plan keeps the output for its readers, and they wait for `done`.
            unsafe {
                nccl.exchange(self.exchange, self.dtype, without_provenance_mut(self.out as usize), self.len)?
            };
        }
        nccl.stream().record(&self.done)
    }

    /// NCCL cannot be predicated, so this is the one guard that the host waits for.
    fn runs(&self, stream: &Stream) -> Result<bool> {
        let Some(guard) = self.guard else { return Ok(true) };
        let mut holds = 0u8;
        // SAFETY: it copies one checked byte to a local, and the wait below sees it arrive.
        let status = unsafe { sys::cuMemcpyDtoHAsync_v2((&raw mut holds).cast(), guard, 1, stream.handle()) };
        check(status, "read a condition")?;
        stream.synchronize().map(|()| holds != 0)
    }
}
