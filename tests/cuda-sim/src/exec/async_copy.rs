//! `cp.async`. From the start of a copy until its thread waits for it, nothing may touch its destination
//! or change its source. It then counts as a store by that thread.

use super::Block;
use super::access::{Touch, aligned, alone};
use super::lanes::{WARP, each};
use super::program::{AsyncCopy, Step};
use super::warp::Warp;
use crate::ptx::Space;
use crate::status::Fault;

/// The copies that a warp's threads have not yet waited for.
#[derive(Default)]
pub struct Copies {
    in_flight: Vec<InFlight>,
    /// How many groups each lane has committed.
    committed: [u32; WARP],
}

struct InFlight {
    lane: usize,
    group: u32,
    to: *mut u8,
    len: usize,
    from: *const u8,
    /// The bytes that come from the source. The rest are zeros.
    from_len: usize,
}

impl Block<'_> {
    /// An error names the lane at fault.
    pub(super) fn async_copy(
        &mut self,
        warp: &mut Warp,
        step: &Step,
        action: &AsyncCopy,
        lanes: u32,
    ) -> Result<(), (usize, Fault)> {
        match *action {
            AsyncCopy::Start { offsets, len } => each(lanes).try_for_each(|lane| {
                let [to, from, from_len] = step.sources.map(|source| warp.row(source)[lane]);
                let (to, from) = (to.wrapping_add(offsets[0]), from.wrapping_add(offsets[1]));
                let started = self.start_copy(warp, lane, (to, len), (from, from_len as u32 as usize));
                started.map_err(|fault| (lane, fault))
            }),
            AsyncCopy::Commit => {
                each(lanes).for_each(|lane| warp.copies.committed[lane] += 1);
                Ok(())
            }
            AsyncCopy::Wait { spared_groups } => self.land_copies(warp, lanes, spared_groups),
        }
    }

    fn start_copy(
        &mut self,
        warp: &mut Warp,
        lane: usize,
        (to, len): (u64, usize),
        (from, from_len): (u64, usize),
    ) -> Result<(), Fault> {
        if from_len > len {
            return Err(Fault::undefined(format_args!("a src-size of {from_len} in a copy of {len} bytes")));
        }
        aligned(from, len)?;
        let thread = warp.first_thread + lane;
        let to = self.locate(warp, Space::Shared, to, Touch::plain(thread, len, true)).and_then(alone)?;
        self.shared.start_copy(to, len);
        // Global memory checks either whole words or a part of one.
        let words = from_len / 4 * 4;
        let mut source = to.cast_const();
        for (offset, part) in [(words, from_len - words), (0, words)] {
            if part > 0 {
                let touch = Touch::plain(thread, part, false);
                source = self.global.locate(from + offset as u64, touch).and_then(alone)?;
            }
        }
        // SAFETY: both places were located, with these lengths. No thread can see the bytes before they land.
        unsafe {
            to.copy_from(source, from_len);
            to.add(from_len).write_bytes(0, len - from_len);
        }
        let group = warp.copies.committed[lane];
        warp.copies.in_flight.push(InFlight { lane, group, to, len, from: source, from_len });
        Ok(())
    }

    fn land_copies(&mut self, warp: &mut Warp, lanes: u32, spared_groups: u32) -> Result<(), (usize, Fault)> {
        let Copies { in_flight, committed } = &mut warp.copies;
        let is_due = |copy: &mut InFlight| {
            lanes >> copy.lane & 1 == 1 && committed[copy.lane] - copy.group > spared_groups
        };
        for InFlight { lane, to, len, from, from_len, .. } in in_flight.extract_if(.., is_due) {
            // SAFETY: the block keeps its shared memory, and every allocation that it has seen.
            let bytes = |start| unsafe { std::slice::from_raw_parts(start, from_len) };
            if bytes(from) != bytes(to) {
                return Err((lane, Fault::undefined("the source of a cp.async changed before the wait")));
            }
            self.shared.land_copy(to, len, warp.first_thread + lane);
        }
        Ok(())
    }
}
