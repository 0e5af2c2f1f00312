//! The binary, driven as a user would.

mod bench;
mod checkpoints;
mod commands;
mod data;
mod dead_runs;
mod fine_tuning;
mod hand_written;
#[cfg(target_os = "linux")]
mod limits;
mod losses;
mod modes;
#[cfg(target_os = "linux")]
mod nothing_lost;
pub mod ordinary_programs;
pub mod paddle_cases;
mod paddle_exports;
mod released;
mod self_test;
mod training;
mod usage;

use crate::support::{Sandbox, floats, ints};

/// Trains `w` in `one.json`, whose gradient is `x`.
const ONE: &str = "run one.json --optimizer sgd --lr 0.125 --device cpu --batch-size 1 --json";

/// An embedding, dropout and a linear layer, which tell 3 classes apart.
const TAGGER: &str = "run tagger.json --add-loss cross-entropy --device cpu --json";

/// The programs of `tests/data/cli`, with `x.safetensors` for `one.json` and `tags.safetensors` for `tagger.json`.
fn sandbox() -> Sandbox {
    let sandbox = Sandbox::with("cli");
    sandbox.write_tensors("x.safetensors", [("x", floats(&[1, 1], &[1.0]))]);
    let ids: Vec<i64> = (0..14).map(|row| row % 5).collect();
    let labels: Vec<i64> = ids.iter().map(|id| id % 3).collect();
    sandbox.write_tensors("tags.safetensors", [("ids", ints(&[14], &ids)), ("label", ints(&[14], &labels))]);
    sandbox
}

/// Writes a column of values for `x`.
fn write_x(sandbox: &Sandbox, file: &str, values: &[f32]) {
    sandbox.write_tensors(file, [("x", floats(&[values.len(), 1], values))]);
}
