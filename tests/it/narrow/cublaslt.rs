//! Per-tensor fp8 goes to cuBLASLt, and is emulated where that is missing or at fault.

use serde_json::Value;

use super::stack;
use crate::cuda::{events, run_with};
use crate::support::{Outcome, Sandbox, assert_close};

/// The outcome, and the fp8 products in its graph.
fn run(sandbox: &Sandbox, setting: (&str, &str), flags: &str) -> (Outcome, usize) {
    let run =
        format!("run net.json --optimizer sgd --lr 0.1 --synthetic --steps 2 --device cuda --json {flags}");
    let outcome = run_with(sandbox, &[setting, ("CUDA_SIM_STATS", "events.jsonl")], &run).ok();
    let is_fp8 = |event: &Value| event["input"].as_str().is_some_and(|format| format.starts_with('E'));
    (outcome, events(sandbox).iter().filter(|event| is_fp8(event) && event["in_graph"] == true).count())
}

fn notes(outcome: &Outcome) -> Vec<&str> {
    outcome.stderr.lines().filter(|line| line.contains("cuBLASLt")).collect()
}

#[test]
#[ignore = "needs CUDA"]
fn it_takes_what_it_can_and_a_fault_costs_one_note_and_changes_no_result() {
    let (sandbox, flags) = (stack(2, 16), "--recipe fp8 --batch-size 16");
    let (emulated, products) = run(&sandbox, ("HALFPASS_CUDA_OFF", "fp8"), flags);
    assert_eq!(products, 0);
    // The weight's gradient sums over the batch, which must be whole 16-byte words too.
    for (setting, flags, wanted) in
        [("90", flags, 3), ("89", flags, 3), ("80", flags, 0), ("90", "--recipe fp8 --batch-size 5", 2)]
    {
        let (outcome, products) = run(&sandbox, ("CUDA_SIM_SM", setting), flags);
        assert_eq!((products, notes(&outcome)), (wanted, vec![]), "sm_{setting} {flags}");
        if wanted != 2 {
            assert_close(&outcome.column("loss"), &emulated.column("loss"), 1e-3, setting);
        }
    }
    for (flaw, phrase) in [
        ("no-handle", "failed to start cuBLASLt"),
        ("no-kernel", "no kernel"),
        ("no-scales", "in a trial, it gave wrong results"),
    ] {
        let (outcome, products) = run(&sandbox, ("CUDA_SIM_CUBLASLT", flaw), flags);
        assert!(matches!(notes(&outcome)[..], [note] if note.contains(phrase)), "{flaw}: {}", outcome.stderr);
        assert_eq!(products, 0, "{flaw}");
        assert_close(&outcome.column("loss"), &emulated.column("loss"), 1e-3, flaw);
    }
}
