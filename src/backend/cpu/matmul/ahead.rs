//! Fetches what is needed next, a cache line at a time, while the microkernel is busy with arithmetic.
//!
//! Asking for many lines at once gains nothing: the requests fill the queues that the kernel's own loads use.

use std::cell::Cell;

use super::workspace::CACHE_LINE;
use crate::backend::cpu::simd::prefetch;

/// The three things that a matmul fetches at once.
#[derive(Default)]
pub(crate) struct Lookahead {
    pub a: Ahead,
    pub b: Ahead,
    pub result: Ahead,
}

impl Lookahead {
    /// The steps between lines that gets all of them fetched within `steps`.
    /// With too little arithmetic to hide them behind, they are left to the hardware.
    pub fn spread_over(&self, steps: usize) -> Option<(&Self, usize)> {
        let lines = self.a.lines.max(self.b.lines).max(self.result.lines);
        let period = steps / lines.max(1);
        (period >= 3).then_some((self, period.min(32)))
    }

    #[inline(always)]
    pub fn advance(&self) {
        self.a.advance();
        self.b.advance();
        self.result.advance();
    }
}

/// The cache lines that are left of some rows of memory. They need not be valid.
#[derive(Default)]
pub(crate) struct Ahead {
    next: Cell<usize>,
    row_start: Cell<usize>,
    /// Where the row after the last would start.
    end: usize,
    stride: usize,
    bytes: usize,
    /// About how many there were at first.
    lines: usize,
}

impl Ahead {
    /// One run of memory in each of `count` images or matrices, unless its rows have gaps: then only the first.
    pub fn repeated(self, count: usize, stride: usize) -> Self {
        let start = self.row_start.get();
        if self.end - start > self.bytes {
            return self;
        }
        Self::new(std::ptr::without_provenance(start), count, stride, self.bytes)
    }

    pub fn new(start: *const u8, rows: usize, stride: usize, bytes: usize) -> Self {
        // Rows with no whole line between them are one run.
        let run = rows * stride.max(bytes);
        let (rows, stride, bytes) =
            if stride < bytes + CACHE_LINE { (1, run, run) } else { (rows, stride, bytes) };
        let (start, lines) = (start.addr(), rows * bytes.div_ceil(CACHE_LINE));
        let end = start + rows * stride;
        Self { next: Cell::new(start), row_start: Cell::new(start), end, stride, bytes, lines }
    }

    #[inline(always)]
    fn advance(&self) {
        let (next, row_start) = (self.next.get(), self.row_start.get());
        if row_start == self.end {
            return;
        }
        prefetch::<false>(std::ptr::without_provenance(next));
        let next = (next | (CACHE_LINE - 1)) + 1;
        let row_done = next >= row_start + self.bytes;
        let row_start = std::hint::select_unpredictable(row_done, row_start + self.stride, row_start);
        self.next.set(std::hint::select_unpredictable(row_done, row_start, next));
        self.row_start.set(row_start);
    }
}
