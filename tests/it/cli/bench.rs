//! What `bench` counts and says. No test depends on how long anything takes.

use super::sandbox;
use crate::support::{Sandbox, number};

const LINEAR: &str = "bench main.pdmodel --startup startup.pdmodel --batch-size 4 --device cpu";

#[test]
fn exactly_the_steps_asked_for_are_timed_after_the_warm_up() {
    let sandbox = sandbox();
    let flags = "one.json --optimizer sgd --lr 0.125 --batch-size 4 --device cpu --json";
    let lines = sandbox.run(&format!("bench {flags} --modes fp32 --steps 50 --warmup 7")).ok().lines();
    let losses = sandbox.run(&format!("run {flags} --synthetic --steps 58")).ok().column("loss");
    assert_eq!((lines.len(), &lines[0]["steps"]), (1, &50.into()));
    assert_eq!(number(&lines[0]["loss"]), losses[56]);
    assert_ne!(losses[56], losses[57]);
}

#[test]
fn skips_among_the_timed_steps_are_counted() {
    let bench =
        "bench square.json --optimizer sgd --modes fp16-o2 --loss-scale 32768 --steps 4 --device cpu --json";
    let outcome = sandbox().run(bench).exits(0, &["skipped the update in 4 of 4"]);
    assert_eq!(outcome.lines()[0]["skipped"], 4);
}

#[test]
fn each_mode_reports_its_time_and_its_memory() {
    let outcome = Sandbox::with("paddle/linear").run(&format!("{LINEAR} --steps 3 --profile --json")).ok();
    let lines = outcome.lines();
    assert!(lines.iter().map(|line| &line["mode"]).eq(["fp32", "bf16-o2", "fp16-o2", "bf16-o3"]));
    // With Adam: the weight, its master if it has one, and two moments.
    for (line, bytes_each) in lines.iter().zip([12.0, 14.0, 14.0, 10.0]) {
        let value = |key: &str| number(&line[key]);
        assert_eq!((value("state_bytes") / (129.0 * 256.0)).round(), bytes_each, "{line}");
        assert!(value("planned_bytes") > value("state_bytes"), "{line}");
        assert!(
            0.0 < value("min_ms") && value("min_ms") <= value("median_ms") && value("first_step_s") > 0.0
        );
        assert!(["forward", "backward", "optimize"].iter().all(|phase| line["phase_ms"][phase].is_f64()));
        assert_eq!(line["profile"].as_array().unwrap().len() as f64, value("kernels"));
        assert_eq!(value("cast_bytes") > 0.0, line["mode"] != "fp32");
        let remark = format!("{} is slower than fp32", line["mode"].as_str().unwrap());
        assert_eq!(outcome.stderr.contains(&remark), value("median_ms") > number(&lines[0]["median_ms"]));
    }
}

#[test]
fn a_saved_run_serves_as_the_baseline() {
    let sandbox = Sandbox::with("paddle/linear");
    let bench = format!("{LINEAR} --steps 2");
    sandbox.write("before.jsonl", sandbox.run(&format!("{bench} --modes fp32 --json")).ok().stdout);
    let compared = sandbox.run(&format!("{bench} --modes fp32,bf16 --profile --baseline before.jsonl"));
    compared.ok().prints(&["median ms", "on the baseline's", "bf16-o2 is not in the baseline", "matmul"]);
    sandbox.run(&format!("{bench} --baseline expected.json")).exits(1, &["expected.json", "bench --json"]);
}

#[test]
fn a_program_without_a_loss_is_timed_for_its_outputs() {
    let lines = Sandbox::with("paddle/inference")
        .run("bench model.pdmodel --steps 1 --device cpu --json")
        .ok()
        .lines();
    assert!(lines.len() == 4 && lines.iter().all(|line| number(&line["kernels"]) > 5.0), "{lines:?}");
}

#[test]
fn the_choice_of_the_cpu_is_mentioned_at_most_once() {
    for flags in ["", "--json"] {
        let outcome = sandbox().run(&format!("bench one.json --optimizer sgd --steps 1 {flags}")).ok();
        let said = format!("{}{}", outcome.stdout, outcome.stderr).matches("CUDA is not available").count();
        assert_eq!(said, usize::from(outcome.stdout.contains("cpu")), "{outcome:?}");
    }
}
