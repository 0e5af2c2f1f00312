//! Fetches what is needed next, a cache line at a time, while the microkernel is busy with arithmetic.
//!
//! Asking for many lines at once gains nothing: the requests fill the queues that the kernel's own loads use.

use std::cell::Cell;

use super::simd::prefetch;
use super::workspace::CACHE_LINE;

/// The three things that a matmul fetches at once.
#[derive(Default)]
pub(crate) struct Lookahead {
    pub a: Ahead,
    pub b: Ahead,
    pub result: Ahead,
}

impl Lookahead {
    #[inline(always)]
    pub fn advance(&self) {
        self.a.advance();
        self.b.advance();
        self.result.advance();
    }
}

/// The lines that are left of some rows of memory.
#[derive(Default)]
pub(crate) struct Ahead {
    next: Cell<usize>,
    row_start: Cell<usize>,
    /// Where the row after the last would start.
    end: usize,
    stride: usize,
    bytes: usize,
}

impl Ahead {
    pub fn new(start: *const u8, rows: usize, stride: usize, bytes: usize) -> Self {
        let start = start.addr();
        let end = start + rows * stride;
        Self { next: Cell::new(start), row_start: Cell::new(start), end, stride, bytes }
    }

    #[inline(always)]
    fn advance(&self) {
        let (next, row_start) = (self.next.get(), self.row_start.get());
        if row_start == self.end {
            return;
        }
        prefetch(std::ptr::without_provenance(next));
        let next = (next | (CACHE_LINE - 1)) + 1;
        let row_done = next >= row_start + self.bytes;
        let row_start = std::hint::select_unpredictable(row_done, row_start + self.stride, row_start);
        self.next.set(std::hint::select_unpredictable(row_done, row_start, next));
        self.row_start.set(row_start);
    }
}
