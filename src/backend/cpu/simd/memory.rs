//! Unaligned loads and stores, and requests for memory that is needed soon.

/// Unlike `read_unaligned`, going through this costs no call in a build with debug assertions.
#[repr(C, packed)]
struct Unaligned<T>(T);

#[inline(always)]
pub(crate) unsafe fn get<T: Copy>(from: *const u8) -> T {
    // SAFETY: the caller's pointer is valid for a `T`.
    unsafe { (*from.cast::<Unaligned<T>>()).0 }
}

#[inline(always)]
pub(crate) unsafe fn put<T: Copy>(to: *mut u8, value: T) {
    // SAFETY: the caller's pointer is valid for a `T`.
    unsafe { (*to.cast::<Unaligned<T>>()).0 = value }
}

/// Starts to bring a line into the second-level cache, or with `NEAREST` the first. The address need not be valid.
#[inline(always)]
pub(crate) fn prefetch<const NEAREST: bool>(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has the instruction, and it never faults.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _MM_HINT_T1, _mm_prefetch};
        if NEAREST {
            _mm_prefetch::<_MM_HINT_T0>(address.cast())
        } else {
            _mm_prefetch::<_MM_HINT_T1>(address.cast())
        }
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// Memory that a loop asks for as it goes, two bytes for each lane. Asking for a lot at once would stall it.
#[derive(Clone, Copy)]
pub(crate) struct Ahead {
    /// Any address, valid or not.
    next: *const u8,
    step: usize,
}

impl Ahead {
    pub const BYTES_PER_LANE: usize = 2;

    #[inline(always)]
    pub fn starting_at(next: *const u8) -> Self {
        Self { next, step: Self::BYTES_PER_LANE }
    }

    /// Keeps asking for one line that is in the cache anyway, which costs less than a branch.
    #[inline(always)]
    pub fn idle(cached: *const u8) -> Self {
        Self { next: cached, step: 0 }
    }

    /// Moves on by at most 32 lanes.
    #[inline(always)]
    pub fn pass(&mut self, lanes: usize) {
        prefetch::<true>(self.next);
        self.next = self.next.wrapping_add(self.step.wrapping_mul(lanes));
    }
}
