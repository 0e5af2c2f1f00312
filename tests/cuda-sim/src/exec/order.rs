//! The order in which a grid's blocks run. A GPU promises none, so each launch draws another.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::settings::SETTINGS;

/// The next number of the process's seeded sequence (SplitMix64).
fn draw() -> u64 {
    static DRAWN: AtomicU64 = AtomicU64::new(1);
    let state =
        DRAWN.fetch_add(1, Ordering::Relaxed).wrapping_mul(0x9e37_79b9_7f4a_7c15).wrapping_add(SETTINGS.seed);
    let mixed = (state ^ state >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    mixed ^ mixed >> 31
}

/// Every number below `count` once. Each round of the hash permutes the numbers below a power of two.
pub fn shuffled(count: u64) -> impl Iterator<Item = u64> {
    // With fewer bits the rounds reach too few of the orders.
    let size = count.next_power_of_two().max(16);
    let (shift, keys) = (size.ilog2() / 2, [(); 3].map(|()| draw()));
    let round = move |index: u64, key: u64| {
        let index = index.wrapping_mul(key >> 32 | 1).wrapping_add(key) & (size - 1);
        index ^ index >> shift
    };
    (0..size).map(move |turn| keys.into_iter().fold(turn, round)).filter(move |&index| index < count)
}
