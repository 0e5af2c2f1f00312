//! Runs an executable's collectives, on a thread of their own if they are to overlap with its kernels.

use std::cell::Cell;
use std::sync::mpsc::{Receiver, Sender, channel};

use super::memory::{Buffers, Pointer};
use crate::backend::HostLink;
use crate::error::{Error, Result};
use crate::ir::DType;
use crate::kernel::{Collective, Exchange};

/// A collective whose memory has been checked.
#[derive(Clone, Copy)]
pub(super) struct Transfer {
    exchange: Exchange,
    dtype: DType,
    len: usize,
    input: Pointer,
    out: Pointer,
}

impl Transfer {
    pub fn new(Collective { exchange, input, out }: &Collective, buffers: &Buffers) -> Result<Self> {
        let (dtype, len) = (out.dtype, out.len());
        Ok(Self { exchange: *exchange, dtype, len, input: buffers.dense(input)?, out: buffers.dense(out)? })
    }

    /// What remains of it when its guard does not hold.
    pub fn skipped(self) -> Self {
        Self { len: 0, ..self }
    }

    /// Brings this rank's values to where the exchange works in place. The memory must be alive.
    pub unsafe fn stage(&self) {
        if self.input != self.out {
            // SAFETY: both runs of elements were checked.
            unsafe { self.out.at::<u8>(0).copy_from(self.input.at(0), self.len * self.dtype.size()) };
        }
    }

    unsafe fn perform(&self, link: HostLink) -> Result<()> {
        // SAFETY: the conditions of `CollectiveQueue::start`.
        unsafe { link.exchange(self.exchange, self.dtype, self.out.at(0), self.len) }
    }
}

#[derive(Default)]
pub(super) enum CollectiveQueue {
    #[default]
    Alone,
    Inline(HostLink),
    Thread {
        transfers: Sender<Transfer>,
        outcomes: Receiver<Result<()>>,
        /// Both count from the start of the executable.
        started: Cell<usize>,
        ended: Cell<usize>,
    },
}

impl CollectiveQueue {
    pub fn new(link: HostLink, overlaps: bool) -> Self {
        let ((transfers, inbox), (outbox, outcomes)) = (channel::<Transfer>(), channel());
        // SAFETY: the conditions of `start`, which alone sends transfers.
        let serve = move || inbox.iter().try_for_each(|it| outbox.send(unsafe { it.perform(link) }));
        let thread = std::thread::Builder::new().name("halfpass-comm".to_owned());
        if overlaps && thread.spawn(serve).is_ok() {
            return Self::Thread { transfers, outcomes, started: Cell::new(0), ended: Cell::new(0) };
        }
        Self::Inline(link)
    }

    /// The transfer's output must stay alive and untouched until a wait has covered it.
    pub unsafe fn start(&self, transfer: Transfer) -> Result<()> {
        match self {
            Self::Alone => Ok(()),
            // SAFETY: the caller's conditions.
            Self::Inline(link) => unsafe { transfer.perform(*link) },
            Self::Thread { transfers, started, .. } => {
                transfers.send(transfer).map_err(|_| gone())?;
                started.set(started.get() + 1);
                Ok(())
            }
        }
    }

    /// Waits until the first `count` transfers are over, or all that have started, even if one fails.
    pub fn wait(&self, count: usize) -> Result<()> {
        let Self::Thread { outcomes, started, ended, .. } = self else { return Ok(()) };
        let mut outcome = Ok(());
        while ended.get() < count.min(started.get()) {
            outcome = outcome.and(outcomes.recv().unwrap_or_else(|_| Err(gone())));
            ended.set(ended.get() + 1);
        }
        outcome
    }

    /// Ends an executable.
    pub fn finish(&self) -> Result<()> {
        let outcome = self.wait(usize::MAX);
        if let Self::Thread { started, ended, .. } = self {
            started.set(0);
            ended.set(0);
        }
        outcome
    }
}

fn gone() -> Error {
    Error::device("the thread that talks to the other ranks has ended")
}
