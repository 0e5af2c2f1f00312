//! Copies between host and GPU by way of pinned memory, which is what lets them be queued.
//!
//! Pinned bytes are handed out in order and taken back only when the stream is known to be idle. A step that reads
//! its loss waits for that anyway, so its writes cost no wait of their own.

use std::ptr::null_mut;
use std::sync::Arc;

use super::driver::{Context, check};
use super::stream::Stream;
use super::sys;
use crate::error::Result;

/// Small enough that the GPU fetches one while the host fills the next.
const PAGE_BYTES: usize = 4 << 20;
/// With this many full, a write waits for the GPU instead of pinning more.
const MAX_PAGES: usize = 64;
const ALIGNMENT: usize = 64;

pub(super) struct Staging {
    pages: Vec<Page>,
    /// The bytes that queued copies may still touch, counted through all pages.
    used: usize,
    context: Arc<Context>,
}

struct Page {
    start: *mut u8,
    context: Arc<Context>,
}

// SAFETY: a page owns its memory.
unsafe impl Send for Page {}

impl Staging {
    pub fn new(context: &Arc<Context>) -> Self {
        Self { pages: Vec::new(), used: 0, context: context.clone() }
    }

    /// Queues a copy to `to`, where the bytes must fit.
    pub fn upload(&mut self, stream: &Stream, mut to: u64, mut bytes: &[u8]) -> Result<()> {
        while !bytes.is_empty() {
            if self.used >= MAX_PAGES * PAGE_BYTES {
                stream.synchronize()?;
                self.recycle();
            }
            let (place, len) = self.reserve(bytes.len())?;
            // SAFETY: nothing else touches the `len` bytes at `place` until the copy has run.
            let status = unsafe {
                place.copy_from_nonoverlapping(bytes.as_ptr(), len);
                sys::cuMemcpyHtoDAsync_v2(to, place.cast(), len, stream.handle())
            };
            check(status, "copy to the GPU")?;
            (to, bytes) = (to + len as u64, &bytes[len..]);
        }
        Ok(())
    }

    /// Fills each slice from its device address, with one wait for all of them.
    pub fn download(&mut self, stream: &Stream, reads: Vec<(u64, &mut [u8])>) -> Result<()> {
        let mut pieces = Vec::new();
        for (mut from, mut bytes) in reads {
            while !bytes.is_empty() {
                let (place, len) = self.reserve(bytes.len())?;
                // SAFETY: nothing else touches the `len` bytes at `place` until the copy has run.
                let status = unsafe { sys::cuMemcpyDtoHAsync_v2(place.cast(), from, len, stream.handle()) };
                check(status, "copy from the GPU")?;
                let (piece, rest) = bytes.split_at_mut(len);
                pieces.push((place, piece));
                (from, bytes) = (from + len as u64, rest);
            }
        }
        stream.synchronize()?;
        for (place, piece) in pieces {
            // SAFETY: the copy of this many bytes has run.
            piece.copy_from_slice(unsafe { std::slice::from_raw_parts(place, piece.len()) });
        }
        Ok(())
    }

    /// Call this only when the stream is idle.
    pub fn recycle(&mut self) {
        self.used = 0;
        self.pages.truncate(MAX_PAGES + 1);
    }

    /// Up to `wanted` bytes in one page.
    fn reserve(&mut self, wanted: usize) -> Result<(*mut u8, usize)> {
        let (page, offset) = (self.used / PAGE_BYTES, self.used % PAGE_BYTES);
        if page == self.pages.len() {
            let mut start = null_mut();
            // SAFETY: it writes one pointer.
            check(unsafe { sys::cuMemHostAlloc(&mut start, PAGE_BYTES, 0) }, "allocate pinned host memory")?;
            self.pages.push(Page { start: start.cast(), context: self.context.clone() });
        }
        let len = wanted.min(PAGE_BYTES - offset);
        self.used += len.next_multiple_of(ALIGNMENT);
        Ok((self.pages[page].start.wrapping_add(offset), len))
    }
}

impl Drop for Page {
    fn drop(&mut self) {
        // SAFETY: `reserve` allocated it, and pages are dropped only when the stream is idle.
        self.context.release(|| unsafe { sys::cuMemFreeHost(self.start.cast()) });
    }
}
