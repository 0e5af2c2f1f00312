//! The programs in `examples/` carry their own tests, which run here to save linking three more binaries.

#![allow(dead_code, reason = "nothing calls their `main`")]

#[path = "../../examples/master_weights.rs"]
mod master_weights;
#[path = "../../examples/pipeline.rs"]
mod pipeline;
#[cfg(feature = "run")]
#[path = "../../examples/train.rs"]
mod train;
