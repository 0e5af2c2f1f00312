//! Data-parallel training: the pass on its own, then real MPI ranks.

#[cfg(feature = "mpi")]
mod faults;
#[cfg(feature = "mpi")]
mod gradients;
#[cfg(feature = "mpi")]
mod launch;
#[cfg(feature = "mpi")]
mod nccl;
mod pass;
#[cfg(feature = "mpi")]
mod training;

use crate::support::{Sandbox, fixture, floats};

/// Trains `w` in `one.json` from 1, by the mean of `x` each step.
const ONE: &str = "run one.json --optimizer sgd --lr 1 --data x.safetensors --device cpu --json --fetch w";

/// A case of Paddle's with its own weights and data, lacking the batch size.
const CASE: &str =
    "run main.pdmodel --startup startup.pdmodel --weights init.safetensors --data feed.safetensors --json";

/// The programs of `tests/data/parallel` and `one.json`, with these rows in `x.safetensors`.
fn with_rows(x: &[f32]) -> Sandbox {
    let sandbox = Sandbox::with("parallel");
    std::fs::copy(fixture("cli/one.json"), sandbox.path("one.json")).unwrap();
    sandbox.write_tensors("x.safetensors", [("x", floats(&[x.len(), 1], x))]);
    sandbox
}
