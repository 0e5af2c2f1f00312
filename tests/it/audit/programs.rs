//! Healthy programs, the figures of a report, checkpoints and bad usage.

use serde_json::{Value, json};

use super::{example, examples, tensor, verdicts};
use crate::support::{Sandbox, assert_close, floats, number};

fn raises_no_alarm(case: &str, flags: &str) {
    let sandbox = Sandbox::with(&format!("paddle/{case}"));
    let expected: Value = serde_json::from_slice(&sandbox.read("expected.json")).unwrap();
    let command = format!(
        "audit main.pdmodel --startup startup.pdmodel --weights init.safetensors --data feed.safetensors \
         --batch-size {} --json {flags}",
        expected["batch"]
    );
    let outcome = sandbox.run(&command).ok();
    assert_close(&outcome.column("fp32_loss")[..1], &[number(&expected["losses"][0])], 1e-4, case);
    for verdict in verdicts(&outcome) {
        assert_eq!([&verdict["finding"], &verdict["notes"]], [&Value::Null, &json!([])], "{case}");
        assert!(number(&verdict["error"]) > 0.0 && number(&verdict["gradient_error"]) > 0.0, "{case}");
    }
    let summary = outcome.summary();
    assert_eq!([&summary["first_bad_op"], &summary["half_flops"]], [&Value::Null, &json!(1.0)], "{case}");
}

#[test]
fn paddles_cases_raise_no_alarm() {
    for case in ["linear", "mlp", "convbn", "seedlm", "encoder"] {
        raises_no_alarm(case, "--modes fp16-o2,bf16-o2 --steps 2 --device cpu");
    }
}

#[test]
#[ignore = "needs CUDA"]
fn it_runs_on_cuda() {
    raises_no_alarm("mlp", "--steps 1 --device cuda");
    let outcome =
        examples().run("audit silent_overflow.json --synthetic --batch-size 300 --device cuda --json");
    assert_eq!(outcome.exits(1, &[]).summary()["first_bad_op"], "elementwise_mul -> gated");
}

#[test]
fn its_runs_are_those_of_run_with_the_same_dropout() {
    let sandbox = Sandbox::new();
    sandbox.write("lm.json", example("language_model.json"));
    let flags =
        "lm.json --optimizer sgd --lr 0 --synthetic --batch-size 2 --steps 2 --seed 3 --device cpu --json";
    let audit = sandbox.run(&format!("audit {flags} --dtype bf16")).ok();
    assert_eq!(audit.column("fp32_loss"), sandbox.run(&format!("run {flags}")).ok().column("loss"));
    let losses = sandbox.run(&format!("run {flags} --dtype bf16")).ok().column("loss");
    assert_eq!(audit.column("loss"), losses);
    assert_ne!(losses[0], losses[1], "each step has its own masks");
}

#[test]
fn ranges_and_overflows_are_exact_in_a_tensor_larger_than_the_sample() {
    let sandbox = Sandbox::new();
    sandbox.write("one.json", example("one_weight.json"));
    let mut x = vec![1.0; 40_000];
    x[..10_000].fill(1e-8);
    x[10_000..20_000].fill(1e-5);
    (x[31_234], x[35_001]) = (-40_000.0, 1e-12);
    sandbox.write_tensors("x.safetensors", [("x", floats(&[x.len(), 1], &x))]);
    sandbox.write_tensors("w.safetensors", [("w", floats(&[1, 1], &[2.0]))]);
    let command =
        "audit one.json --data x.safetensors --weights w.safetensors --batch-size 40000 --device cpu --json";
    let outcome = sandbox.run(command).exits(1, &["forward overflow", "matmul_v2 -> y"]);
    let y = tensor(&outcome, "y");
    let figures = |keys: [&str; 3]| keys.map(|key| number(&y[key]));
    assert_close(
        &figures(["largest", "smallest", "overflow"]),
        &[80_000.0, 2e-12, 1.0 / 40_000.0],
        1e-6,
        "exact",
    );
    let ones = y["exponents"].as_array().unwrap().iter().find(|bin| bin[0] == 1).unwrap();
    let sampled = [number(&y["zero"]), number(&y["subnormal"]), number(&ones[1]) / 4096.0];
    assert_close(&sampled, &[0.25, 0.25, 0.5], 1e-2, "sampled");
    assert_eq!(outcome.summary()["error"], "inf");
}

/// `out` is `x · w`, then the given ops on `h`.
fn after_matmul(sandbox: &Sandbox, x: [f32; 2], ops: Value) {
    let matmul = json!({"type": "matmul_v2", "inputs": {"X": ["x"], "Y": ["w"]}, "outputs": {"Out": ["h"]}});
    let program = json!({
        "format": "halfpass", "version": 1, "outputs": ["out"],
        "main": {
            "vars": [
                {"name": "x", "kind": "data", "dtype": "fp32", "shape": [-1, 2]},
                {"name": "w", "kind": "param", "dtype": "fp32", "shape": [2, 2]}],
            "ops": ([&[matmul], ops.as_array().unwrap().as_slice()].concat())},
        "startup": {"ops": [{"type": "assign_value", "outputs": {"Out": ["w"]},
            "attrs": {"shape": [2, 2], "fp32_values": [2.0, 0.0, 0.0, 2.0]}}]}});
    sandbox.write("net.json", program.to_string());
    sandbox.write_tensors("x.safetensors", [("x", floats(&[1, 2], &x))]);
}

fn op(kind: &str, inputs: Value, out: &str) -> Value {
    json!({"type": kind, "inputs": inputs, "outputs": {"Out": [out]}})
}

const NET: &str = "audit net.json --data x.safetensors --device cpu --json";

#[test]
fn a_nan_that_the_program_replaces_is_found() {
    let sandbox = Sandbox::new();
    let ops = json!([
        op("softmax", json!({"X": ["h"]}), "p"),
        op("isnan_v2", json!({"X": ["p"]}), "bad"),
        op("fill_zeros_like", json!({"X": ["x"]}), "zeros"),
        op("where", json!({"Condition": ["bad"], "X": ["zeros"], "Y": ["p"]}), "out"),
    ]);
    after_matmul(&sandbox, [40_000.0, 1.0], ops);
    let summary = sandbox.run(NET).exits(1, &["forward overflow"]).summary();
    assert_eq!([&summary["first_bad_op"], &summary["error"]], [&json!("matmul_v2 -> h"), &json!(1.0)]);
}

#[test]
fn an_overflow_in_a_cast_names_both_sides() {
    let sandbox = Sandbox::new();
    let ops =
        json!([op("exp", json!({"X": ["h"]}), "e"), op("matmul_v2", json!({"X": ["e"], "Y": ["w"]}), "out")]);
    after_matmul(&sandbox, [6.0, 1.0], ops);
    let summary = sandbox.run(NET).exits(1, &[]).summary();
    assert_eq!(summary["first_bad_op"], "matmul_v2 -> out, on the result of exp -> e");
}

#[test]
fn zero_over_zero_is_traced_to_the_underflow() {
    let sandbox = Sandbox::new();
    let ops = json!([
        op("elementwise_mul", json!({"X": ["h"], "Y": ["h"]}), "squares"),
        op("elementwise_div", json!({"X": ["squares"], "Y": ["squares"]}), "out"),
    ]);
    after_matmul(&sandbox, [5e-5, 1.0], ops);
    let summary = sandbox.run(NET).exits(1, &["precision lost"]).summary();
    assert_eq!(summary["first_bad_op"], "elementwise_mul -> squares");
}

#[test]
fn a_program_that_fails_in_fp32_is_not_blamed_on_half() {
    let sandbox = Sandbox::new();
    after_matmul(&sandbox, [-1.0, 1.0], json!([op("sqrt", json!({"X": ["h"]}), "out")]));
    sandbox.run(NET).exits(1, &["not finite even in fp32", "sqrt -> out"]);
}

#[test]
fn a_policy_leaves_room_for_batches_that_it_has_not_seen() {
    let (sandbox, ops) = (Sandbox::new(), json!([op("relu", json!({"X": ["h"]}), "out")]));
    after_matmul(&sandbox, [15_000.0, 1.0], ops.clone());
    let outcome = sandbox.run(&format!("{NET} --policy-out policy.json")).ok();
    assert!(verdicts(&outcome)[0]["notes"].to_string().contains("other batches may overflow"));
    after_matmul(&sandbox, [45_000.0, 1.0], ops);
    sandbox.run(NET).exits(1, &[]);
    sandbox.run(&format!("{NET} --policy policy.json")).ok();
    sandbox
        .run(&format!("{NET} --keep-half h --policy-out other.json"))
        .exits(1, &["no policy works", "--keep-half"]);
}

#[test]
fn it_starts_from_a_checkpoint_with_or_without_its_optimizer() {
    let sandbox = examples();
    let flags = "small_updates.json --synthetic --device cpu --dtype fp16 --json";
    let run = format!("run {flags} --optimizer adam --lr 0.1 --init-scale 64 --seed 5");
    sandbox.run(&format!("{run} --steps 3 --checkpoint run.ckpt")).ok();
    let next = sandbox.run(&format!("{run} --steps 4")).ok().steps().remove(3);
    for optimizer in ["", "--optimizer adam"] {
        let step =
            sandbox.run(&format!("audit {flags} {optimizer} --resume run.ckpt")).ok().steps().remove(0);
        assert_eq!(
            ["step", "loss", "loss_scale"].map(|key| &step[key]),
            [&json!(3), &next["loss"], &json!(64.0)]
        );
    }
    sandbox
        .run("audit scale_too_high.json --synthetic --resume run.ckpt")
        .exits(1, &["run.ckpt", "another program"]);
}

#[test]
fn a_half_program_is_compared_with_its_widening_and_a_rewritten_one_is_refused() {
    let sandbox = Sandbox::new();
    sandbox.write("half.json", example("half_convbn.json"));
    let flags = "--synthetic --batch-size 4 --device cpu --json";
    let outcome = sandbox.run(&format!("audit half.json {flags}")).ok();
    assert_ne!(outcome.column("loss"), outcome.column("fp32_loss"));
    sandbox.run("rewrite half.json -o mixed.json").ok();
    sandbox.run(&format!("audit mixed.json {flags}")).exits(1, &["mixed.json", "start from the original"]);
}

#[test]
fn the_tolerance_decides_and_bad_usage_is_refused() {
    let sandbox = examples();
    let audit = |flags: &str| sandbox.run(&format!("audit silent_overflow.json --device cpu {flags}"));
    audit("--synthetic --tolerance 0.9").ok();
    audit("--synthetic --modes bf16-o2").ok();
    audit("--synthetic --modes bf16-o2 --tolerance 1e-4").exits(1, &["precision lost"]);
    let both = audit("--synthetic --modes fp32,bf16-o1,fp16-o2 --json").exits(1, &["fp16-o2 is outside"]);
    assert_eq!(Vec::from_iter(verdicts(&both).iter().map(|it| it["passed"] == true)), [true, false]);
    for (flags, phrase) in [
        ("", "--data"),
        ("--synthetic --tolerance 0", "above 0"),
        ("--synthetic --steps 0", "at least 1"),
        ("--synthetic --modes fp16,fp16-o2", "twice"),
        ("--synthetic --loss-scale 8", "no backward pass"),
        ("--synthetic --html silent_overflow.json", "would overwrite"),
        ("--synthetic --html a --policy-out a", "both write"),
    ] {
        audit(flags).exits(2, &[phrase]);
    }
}
