//! `halfpass audit`, and the drawings that it shares with `show`.

mod causes;
mod cure;
mod gaps;
mod judged;
mod like;
mod page;
mod places;
mod planted;
mod programs;

use std::path::Path;

use serde_json::Value;

use crate::support::{Outcome, Sandbox};

/// A sandbox with the files of `ir-examples/audit`.
fn examples() -> Sandbox {
    Sandbox::with("../../ir-examples/audit")
}

fn example(path: &str) -> String {
    std::fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("ir-examples").join(path)).unwrap()
}

/// The verdict on each mode.
pub fn verdicts(outcome: &Outcome) -> Vec<Value> {
    outcome.lines().into_iter().filter_map(|mut line| line.get_mut("verdict").map(Value::take)).collect()
}

fn tensor(outcome: &Outcome, name: &str) -> Value {
    outcome.lines().into_iter().find(|line| line["tensor"] == name).expect(name)
}
