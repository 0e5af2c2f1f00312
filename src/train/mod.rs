//! Runs programs: sessions, batches, checkpoints and benchmarks.

pub(crate) mod bench;
#[cfg(feature = "cli")]
mod blocks;
pub(crate) mod cause;
pub(crate) mod checkpoint;
pub(crate) mod data;
mod device;
mod diagnose;
mod domain;
pub(crate) mod engine;
mod evaluate;
mod export;
mod ranks;
mod replay;
mod session;
mod state;
mod synthetic;
pub(crate) mod trainer;

pub(crate) use crate::backend::World;
pub use device::DeviceChoice;
pub use evaluate::Evaluation;
pub(crate) use evaluate::Tally;
pub use session::{Session, SessionOptions, StepReport};
pub(crate) use session::{results, trains, updates_parameters};

use crate::kernel::scalar::derive_key;

/// The independent uses of a run's seed. Checkpoints rely on their numbers.
#[derive(Debug, Clone, Copy)]
enum Stream {
    Startup = 0,
    Step = 1,
    Shuffle = 2,
    Synthetic = 3,
}

impl Stream {
    fn key(self, seed: u64) -> u64 {
        derive_key(derive_key(0, seed), self as u64)
    }
}
