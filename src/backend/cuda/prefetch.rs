//! Uploads the next step's batch while this step computes.
//!
//! A step's inputs share the arena with its activations, so the batch goes to spare memory first, on a stream of its
//! own. When the same bytes are written to their place, a copy within the GPU stands in for the upload.

use std::sync::Arc;

use bytes::Bytes;

use super::driver::{Context, Memory};
use super::staging::Staging;
use super::stream::{Event, Stream};
use crate::error::Result;

const ALIGNMENT: usize = 256;

pub(super) struct Prefetch {
    /// What lies in the spare memory, and where. Holding the bytes keeps their address from meaning any others.
    waiting: Vec<(Bytes, u64)>,
    spare: Option<Memory>,
    staging: Staging,
    /// The kernels' stream is done with the spare memory.
    taken: Event,
    arrived: Event,
    pub stream: Stream,
    context: Arc<Context>,
}

impl Prefetch {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let stream = Stream::new(context)?;
        Ok(Self {
            waiting: Vec::new(),
            spare: None,
            staging: Staging::new(context),
            taken: stream.event()?,
            arrived: stream.event()?,
            stream,
            context: context.clone(),
        })
    }

    /// Replaces what was waiting. The copies run beside what `kernels` holds now, and before all that it gets later,
    /// so a wait for that stream is a wait for this one too.
    pub fn start(&mut self, kernels: &Stream, tensors: Vec<Bytes>) -> Result<()> {
        self.waiting.clear();
        let room = |bytes: &Bytes| bytes.len().next_multiple_of(ALIGNMENT);
        let needed = tensors.iter().map(room).sum();
        if self.spare_bytes() < needed {
            self.release(kernels)?;
            // Without the memory, the batch is uploaded when its step begins.
            self.spare = Memory::new(&self.context, needed).ok();
        }
        let Some(mut place) = self.spare.as_ref().map(Memory::pointer) else { return Ok(()) };
        self.stream.wait_for(&self.taken)?;
        let queued = tensors.into_iter().filter(|bytes| !bytes.is_empty()).try_for_each(|bytes| {
            self.staging.upload(&self.stream, place, &bytes)?;
            let next = place + room(&bytes) as u64;
            self.waiting.push((bytes, std::mem::replace(&mut place, next)));
            Ok(())
        });
        self.stream.record(&self.arrived)?;
        kernels.wait_for(&self.arrived).and(queued)
    }

    /// Queues a copy to `to` if these very bytes are waiting, and says whether they were. Each upload serves once.
    pub fn hand_over(&mut self, kernels: &Stream, to: u64, bytes: &[u8]) -> Result<bool> {
        let Some(index) = self.waiting.iter().position(|(held, _)| std::ptr::eq(&held[..], bytes)) else {
            return Ok(false);
        };
        let (_, from) = self.waiting.swap_remove(index);
        kernels.copy(to, from, bytes.len())?;
        kernels.record(&self.taken).map(|()| true)
    }

    pub fn spare_bytes(&self) -> usize {
        self.spare.as_ref().map_or(0, Memory::len)
    }

    /// Gives the spare memory back, and forgets what was in it.
    pub fn release(&mut self, kernels: &Stream) -> Result<()> {
        if self.spare.is_some() {
            kernels.synchronize()?;
            self.waiting.clear();
            self.spare = None;
        }
        Ok(())
    }

    /// Call this only when the kernels' stream is idle.
    pub fn recycle(&mut self) {
        self.staging.recycle();
    }
}
