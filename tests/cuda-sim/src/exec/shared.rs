//! A block's shared memory, with its checks for bounds, unwritten bytes and missing barriers.

use std::ops::Range;

use super::access::{Located, Race, Touch, inside};
use super::lanes::WARP;
use super::program::{Kernel, SHARED_SHIFT};
use crate::status::{Fault, Status};

/// A thread's access, at a time that counts the barriers of the launch.
#[derive(Clone, Copy, Default)]
struct Stamp {
    time: u32,
    thread: u32,
}

#[derive(Clone, Copy, Default)]
struct Granule {
    initialised_at: u32,
    /// When an asynchronous copy to here began, or zero once it has landed.
    in_flight_since: u32,
    writer: Stamp,
    /// The latest reader and one before it, from another warp if there was any.
    readers: [Stamp; 2],
}

#[derive(Default)]
struct Clock {
    now: u32,
    block_start: u32,
    block_barrier: u32,
    warp_barriers: [u32; WARP],
}

impl Clock {
    #[inline(always)]
    fn is_unordered(&self, earlier: Stamp, thread: u32) -> bool {
        let warp = thread as usize / WARP % WARP;
        earlier.time >= self.block_barrier
            && earlier.thread != thread
            && (earlier.thread as usize / WARP != warp || earlier.time >= self.warp_barriers[warp])
    }
}

pub struct SharedMemory {
    bytes: Vec<u8>,
    variables: Vec<Range<usize>>,
    granules: Vec<Granule>,
    granule_shift: u32,
    clock: Clock,
}

impl SharedMemory {
    pub fn new(kernel: &Kernel, dynamic_bytes: usize) -> Self {
        let dynamic_start = kernel.shared_bytes.next_multiple_of(32);
        let len = dynamic_start + dynamic_bytes;
        let place = |range: &Range<usize>| if range.is_empty() { dynamic_start..len } else { range.clone() };
        Self {
            bytes: vec![0; len],
            variables: kernel.shared.iter().map(place).collect(),
            granules: vec![Granule::default(); len.div_ceil(kernel.shared_granule)],
            granule_shift: kernel.shared_granule.ilog2(),
            clock: Clock::default(),
        }
    }

    pub fn start_block(&mut self) {
        self.order_block();
        self.clock.block_start = self.clock.now;
    }

    pub fn order_block(&mut self) {
        self.clock.now += 1;
        self.clock.block_barrier = self.clock.now;
    }

    pub fn order_warp(&mut self, warp: usize) {
        self.clock.now += 1;
        self.clock.warp_barriers[warp] = self.clock.now;
    }

    /// `start` comes from `locate`.
    fn granules_at(&mut self, start: *mut u8, len: usize) -> &mut [Granule] {
        let start = start.addr() - self.bytes.as_ptr().addr();
        &mut self.granules[start >> self.granule_shift..(start + len) >> self.granule_shift]
    }

    pub fn start_copy(&mut self, to: *mut u8, len: usize) {
        let now = self.clock.now;
        self.granules_at(to, len).iter_mut().for_each(|granule| granule.in_flight_since = now);
    }

    pub fn land_copy(&mut self, to: *mut u8, len: usize, thread: usize) {
        let writer = Stamp { time: self.clock.now, thread: thread as u32 };
        for granule in self.granules_at(to, len) {
            (granule.in_flight_since, granule.writer) = (0, writer);
        }
    }

    #[inline(always)]
    pub fn locate(&mut self, address: usize, touch: Touch) -> Located {
        let Some(variable) = self.variables.get((address >> SHARED_SHIFT).wrapping_sub(1)) else {
            return Err(Fault::new(
                Status::IllegalAddress,
                "out-of-bounds access outside every shared array",
            ));
        };
        let offset =
            inside(address % (1 << SHARED_SHIFT), touch.len, variable.len(), "a shared array")?.start;
        let start = variable.start + offset;
        let (clock, thread) = (&self.clock, touch.thread as u32);
        let stamp = Stamp { time: clock.now, thread };
        let mut race = None;
        let mut check = |earlier: Stamp, wrote| {
            if touch.checked && clock.is_unordered(earlier, thread) {
                race = Some(Race { space: "shared", thread: earlier.thread.into(), same_block: true, wrote });
            }
        };
        for granule in
            &mut self.granules[start >> self.granule_shift..(start + touch.len) >> self.granule_shift]
        {
            if granule.in_flight_since >= clock.block_start {
                return Err(in_flight(offset, granule.writer.thread));
            }
            check(granule.writer, true);
            if touch.writes {
                granule.readers.iter().for_each(|&reader| check(reader, false));
                granule.initialised_at = clock.now;
            } else if granule.initialised_at < clock.block_start {
                let message =
                    format!("uninitialised read at offset {offset} of a shared array; is a barrier missing?");
                return Err(Fault::undefined(message));
            }
            if touch.recorded && touch.writes {
                granule.writer = stamp;
            } else if touch.recorded {
                let [latest, earlier] = granule.readers;
                let is_foreign = |reader: Stamp| {
                    reader.time >= clock.block_barrier && reader.thread as usize / WARP != touch.thread / WARP
                };
                let keep = latest.thread == thread || is_foreign(earlier);
                granule.readers = [stamp, if keep { earlier } else { latest }];
            }
        }
        Ok((self.bytes.as_mut_ptr().wrapping_add(start), race))
    }
}

#[cold]
fn in_flight(offset: usize, thread: u32) -> Fault {
    Fault::undefined(format_args!(
        "thread {thread} has not waited for its cp.async to offset {offset} of a shared array"
    ))
}
