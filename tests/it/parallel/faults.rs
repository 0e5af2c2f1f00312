//! Runs that go wrong: every one ends on all ranks, and says why.

use super::{ONE, with_rows};
use crate::support::{Sandbox, ints};

#[test]
fn the_world_size_must_be_the_launchers() {
    let sandbox = with_rows(&[1.0; 12]);
    for (ranks, size) in [(2, 3), (2, 1), (1, 2)] {
        let message = format!("--world-size is {size}, but the launcher's is {ranks}");
        sandbox.launch(&format!("-n {ranks} halfpass {ONE} --world-size {size}")).exits(1, &[&message]);
    }
}

#[test]
fn the_default_batch_must_divide_too() {
    with_rows(&[1.0; 5]).on_ranks(2, ONE).exits(2, &["a batch of 5 does not divide among 2 ranks"]);
}

#[test]
fn ranks_with_different_programs_or_schedules_are_refused() {
    let sandbox = with_rows(&[1.0; 4]);
    let pair = |first: &str, second: &str| {
        sandbox.launch(&format!("-n 1 halfpass {first} : -n 1 halfpass {second}"))
    };
    let two = "run masked.json --optimizer sgd --synthetic --device cpu";
    sandbox.write("masked.json", {
        let program = String::from_utf8(sandbox.read("masked.json")).unwrap();
        program.replace(
            r#""data", "dtype": "fp32", "shape": [-1, 1]}"#,
            r#""param", "dtype": "fp32", "shape": [1, 1]}"#,
        )
    });
    let refused = pair(two, &format!("{two} --freeze mask")).exits(1, &["the ranks have different programs"]);
    assert_eq!(refused.stderr.matches("error:").count(), 1);
    pair(ONE, &format!("{ONE} --steps 9"))
        .exits(1, &["different steps: 0 to 1 on rank 0, but 0 to 9 on rank 1"]);
}

#[test]
fn a_failure_on_one_rank_stops_all() {
    let lost = ONE.replace("x.safetensors", "lost.safetensors");
    let outcome = with_rows(&[1.0; 2]).launch(&format!("-n 1 halfpass {ONE} : -n 1 halfpass {lost}"));
    outcome.exits(1, &["rank 1: ", "lost.safetensors"]);
}

#[test]
fn the_death_of_one_rank_stops_all() {
    let run = format!("halfpass {} --steps 1000000000", ONE.replace("--json --fetch w", ""));
    let outcome = with_rows(&[0.0; 2]).launch(&format!("-n 1 {run} : -n 1 timeout --signal=KILL 2 {run}"));
    assert_ne!(outcome.code, Some(0));
}

#[test]
fn a_bad_row_on_one_rank_is_named_and_the_run_is_saved() {
    let sandbox = Sandbox::with("cli");
    sandbox.write_tensors(
        "tags.safetensors",
        [("ids", ints(&[4], &[0, 1, 2, 99])), ("label", ints(&[4], &[0; 4]))],
    );
    let run =
        "run tagger.json --add-loss cross-entropy --optimizer sgd --data tags.safetensors --batch-size 2";
    let outcome = sandbox.on_ranks(2, &format!("{run} --device cpu --checkpoint run.ckpt"));
    outcome.exits(1, &["rank 1: tags.safetensors: row 3 of `ids`", "saved step 1"]);
    assert!(sandbox.path("run.ckpt").exists());
}

#[test]
fn a_dead_run_is_diagnosed_on_the_rank_at_fault() {
    let outcome = with_rows(&[1.0, f32::NAN]).on_ranks(2, &format!("{ONE} --dtype bf16"));
    let cause = "on rank 1, bad data: the first op at fault is matmul_v2 -> y, on x; row 1 of `x` holds NaN";
    outcome.exits(1, &[cause]);
}

#[test]
fn weights_that_drift_apart_are_reported() {
    let sandbox = with_rows(&[1.0, 3.0]);
    let program = String::from_utf8(sandbox.read("fleet.json")).unwrap();
    let partial = program.replace(r#"["b", "a"]"#, r#"["b"]"#);
    sandbox.write("partial.json", partial.replace(r#"["b@GRAD", "a@GRAD"]"#, r#"["b@GRAD"]"#));
    let outcome = sandbox.on_ranks(2, "run partial.json --data x.safetensors --device cpu");
    outcome.exits(0, &["the ranks differ in a;"]);
}
