//! Runs programs: sessions, data, checkpoints and benchmarks.

mod advice;
mod bench;
mod blocks;
mod calibrate;
pub(crate) mod checkpoint;
pub(crate) mod data;
mod device;
mod doctor;
mod domain;
pub(crate) mod engine;
pub(crate) mod evaluate;
mod event;
mod export;
pub(crate) mod health;
mod ranks;
mod report;
mod session;
mod shards;
pub(crate) mod source;
mod stage;
mod state;
pub(crate) mod supply;
mod synthetic;
mod variants;

pub use crate::backend::World;
pub use bench::{BenchOptions, BenchReport, bench};
pub use checkpoint::Checkpoint;
pub use device::DeviceChoice;
pub use doctor::doctor;
pub use event::Event;
pub(crate) use event::Observer;
pub(crate) use report::JsonNumber;
pub use report::{Evaluation, LoadReport, StepReport, TrainReport};
pub(crate) use session::results;
pub use session::{Session, SessionOptions};
pub(crate) use source::Batches;
pub use source::Data;
pub(crate) use stage::Stage;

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
