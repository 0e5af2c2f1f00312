//! A kernel's view of global memory, with its checks for unwritten bytes and races.
//!
//! From its low end, a shadow word holds four bits each for the bytes that are initialised, that one thread
//! wrote and that it read; a bit each for whether that thread's launch has read and written the word; the
//! barriers that thread's block had passed; and the thread's serial number.
//! Remembering one thread per word can miss a race but never invents one.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::access::{Located, Race, Touch};
use crate::memory::{self, Allocation, INITIALISED};
use crate::settings::MAX_THREADS;
use crate::status::Fault;

const WRITTEN_SHIFT: u32 = 4;
const READ_SHIFT: u32 = 8;
const LAUNCH_READ: u64 = 1 << 12;
const LAUNCH_WROTE: u64 = 1 << 13;
const PHASE_SHIFT: u32 = 14;
const SERIAL_SHIFT: u32 = 24;
/// Barriers beyond this many are not counted, so only races between blocks are found after it.
const LAST_PHASE: u64 = (1 << (SERIAL_SHIFT - PHASE_SHIFT)) - 1;
const BLOCK_SERIALS: u64 = MAX_THREADS as u64;

pub struct GlobalMemory {
    /// The allocations seen so far, the latest first, which spares the lock on the global table.
    seen: Vec<Arc<Allocation>>,
    find_races: bool,
    launch_serial: u64,
    block_serial: u64,
    phase: u64,
    /// How many distinct words the launch has read, and written.
    words: [u64; 2],
}

impl GlobalMemory {
    pub fn new(blocks: u64, find_races: bool) -> Self {
        static NEXT_SERIAL: AtomicU64 = AtomicU64::new(BLOCK_SERIALS);
        let launch_serial = NEXT_SERIAL.fetch_add(blocks.wrapping_mul(BLOCK_SERIALS), Ordering::Relaxed);
        let block_serial = launch_serial - BLOCK_SERIALS;
        Self { seen: Vec::new(), find_races, launch_serial, block_serial, phase: 0, words: [0; 2] }
    }

    pub fn start_block(&mut self) {
        self.block_serial += BLOCK_SERIALS;
        self.phase = 0;
    }

    /// The bytes read, and the bytes written.
    pub fn distinct_bytes(&self) -> [u64; 2] {
        self.words.map(|words| 4 * words)
    }

    /// Orders what the block has done before what it does next.
    pub fn order(&mut self) {
        self.phase = LAST_PHASE.min(self.phase + 1);
    }

    #[inline(never)]
    fn bring_forward(&mut self, address: u64, len: usize) -> Result<(), Fault> {
        let known = self.seen.iter().position(|allocation| allocation.holds(address, len));
        if known.is_none() {
            self.seen.push(memory::find(address, len)?.allocation);
        }
        let index = known.unwrap_or(self.seen.len() - 1);
        self.seen.swap(0, index);
        Ok(())
    }

    #[inline(always)]
    pub fn locate(&mut self, address: u64, touch: Touch) -> Located {
        if !self.seen.first().is_some_and(|latest| latest.holds(address, touch.len)) {
            self.bring_forward(address, touch.len)?;
        }
        let allocation = &*self.seen[0];
        let offset = (address - allocation.address) as usize;
        let bytes = ((1 << touch.len.min(4)) - 1) << (offset % 4);
        let serial = self.block_serial + touch.thread as u64;
        let stamp = serial << SERIAL_SHIFT | self.phase << PHASE_SHIFT;
        let marks = if touch.writes { bytes << WRITTEN_SHIFT | bytes } else { bytes << READ_SHIFT };
        let uses =
            if touch.writes { LAUNCH_WROTE } else { LAUNCH_READ | (u64::from(touch.updates) * LAUNCH_WROTE) };
        let mut race = None;
        for cell in &allocation.shadow()[offset / 4..(offset + touch.len).div_ceil(4)] {
            let mut word = cell.get();
            if !touch.writes && word & bytes != bytes {
                return Err(allocation.uninitialised(offset));
            }
            let other = word >> SERIAL_SHIFT;
            let same_block = other >= self.block_serial;
            let in_launch = (self.launch_serial..self.block_serial + BLOCK_SERIALS).contains(&other);
            if in_launch && other != serial && touch.checked && self.find_races {
                let ordered =
                    same_block && (word >> PHASE_SHIFT & LAST_PHASE < self.phase || self.phase == LAST_PHASE);
                let (wrote, read) = (word >> WRITTEN_SHIFT & bytes != 0, word >> READ_SHIFT & bytes != 0);
                if !ordered && (wrote || read && touch.writes) {
                    race = Some(Race { space: "global", thread: other % BLOCK_SERIALS, same_block, wrote });
                } else if !ordered && read && !touch.updates {
                    // Keeping the earlier reader lets a later write by this thread be caught.
                    continue;
                }
            }
            if !in_launch {
                word = word & INITIALISED | stamp;
            }
            self.words[0] += u64::from(uses & !word & LAUNCH_READ != 0);
            self.words[1] += u64::from(uses & !word & LAUNCH_WROTE != 0);
            word |= uses;
            if !touch.recorded {
                cell.set(word | marks & INITIALISED);
            } else if word >> PHASE_SHIFT == stamp >> PHASE_SHIFT {
                cell.set(word | marks);
            } else {
                cell.set(word & (INITIALISED | LAUNCH_READ | LAUNCH_WROTE) | stamp | marks);
            }
        }
        Ok((allocation.data.start.wrapping_add(offset), race))
    }
}
