//! Runs programs: sessions, batches, checkpoints and benchmarks.

mod engine;
