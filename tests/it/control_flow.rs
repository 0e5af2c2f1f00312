//! Branches and loops in a forward pass, against onnxruntime and Paddle.
//!
//! `tests/onnx/control_flow.py` and `tests/paddle/control_flow.py` make the models. Of their two batches,
//! each takes the branch that the other does not.

use std::process::Command;

use halfpass::{DType, Program, Tensor};
use serde_json::{Value, json};

use crate::support::{Sandbox, floats, ints, number, relative_error, root};

const ONNX: [&str; 6] =
    ["branch.onnx", "loop.onnx", "counter.onnx", "scan.onnx", "sequence.onnx", "functions.onnx"];
const PADDLE: [&str; 5] =
    ["choice.pdmodel", "steps.pdmodel", "rows.pdmodel", "window.pdmodel", "filling.pdmodel"];
const DATA: &str = "--data feed.safetensors --batch-size 3 --device cpu";

fn sandbox() -> Sandbox {
    Sandbox::with("control_flow")
}

fn stem(model: &str) -> &str {
    model.split('.').next().unwrap()
}

/// The relative L2 error of both batches' outputs.
fn error(sandbox: &Sandbox, model: &str, actual: &[f64]) -> f64 {
    let expected = sandbox.read_tensors(&format!("{}.safetensors", stem(model)))["y"].to_f64();
    assert_eq!(actual.len(), expected.len(), "{model}");
    relative_error(actual, &expected)
}

fn outputs(sandbox: &Sandbox, arguments: &str) -> Vec<f64> {
    let steps = sandbox.run(&format!("run {arguments} {DATA} --json")).ok().steps();
    let only = |step: &Value| step["fetch"].as_object().unwrap().values().next().unwrap().clone();
    steps
        .iter()
        .map(only)
        .flat_map(|values| Vec::from_iter(values.as_array().unwrap().iter().map(number)))
        .collect()
}

/// The lines of JSON that a script prints.
fn python(sandbox: &Sandbox, variable: &str, script: &str, arguments: &[String]) -> Vec<Value> {
    let mut command = Command::new(std::env::var(variable).expect("scripts/test sets it"));
    let output =
        command.arg(root().join(script)).args(arguments).current_dir(sandbox.path("")).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let lines = String::from_utf8(output.stdout).unwrap();
    let lines: Vec<Value> = lines.lines().filter_map(|line| serde_json::from_str(line).ok()).collect();
    assert!(!lines.is_empty());
    lines
}

#[test]
fn outputs_match_in_fp32_and_are_rounded_in_half() {
    let sandbox = sandbox();
    for model in ONNX.iter().chain(&PADDLE) {
        let error = |flags: &str| error(&sandbox, model, &outputs(&sandbox, &format!("{model} {flags}")));
        assert!(error("") < 1e-6, "{model}: {}", error(""));
        for flags in ["--dtype fp16", "--dtype fp16 --level o1"] {
            assert!((1e-5..5e-3).contains(&error(flags)), "{model} {flags}: {}", error(flags));
        }
    }
}

#[test]
fn products_in_bodies_become_half_for_every_target() {
    let sandbox = sandbox();
    for model in ONNX.iter().chain(&PADDLE) {
        for flags in ["", "--target halfpass"] {
            let report = sandbox.run(&format!("rewrite {model} --json {flags}")).ok().lines().remove(0);
            assert_eq!(
                (&report["half_flops"], &report["unknown_weight_bytes"]),
                (&json!(1.0), &json!(0)),
                "{model}"
            );
        }
    }
}

#[test]
fn what_is_written_runs_again() {
    let sandbox = sandbox();
    for model in ONNX.iter().chain(&PADDLE) {
        let own = model.replace(stem(model), "half");
        // A loop over the batch needs its size, which only an ONNX file leaves open.
        let sizes = if *model == "sequence.onnx" { "--dim N=3" } else { "" };
        for (written, sizes) in [(own.as_str(), ""), ("half.json", sizes), ("half.pdmodel", sizes)] {
            sandbox.run(&format!("rewrite {model} {sizes} -o {written}")).ok();
            let error = error(&sandbox, model, &outputs(&sandbox, written));
            assert!((1e-5..5e-3).contains(&error), "{model} as {written}: {error}");
        }
    }
}

#[test]
fn gradients_match_and_take_no_nan_from_the_other_branch() {
    let sandbox = sandbox();
    let feed = sandbox.read_tensors("feed.safetensors");
    for (model, batch) in ONNX.iter().chain(&PADDLE[..1]).flat_map(|model| [(model, 0), (model, 1)]) {
        let rows = |name: &'static str| {
            let (tensor, half) = (&feed[name], feed[name].bytes().len() / 2);
            let (shape, bytes) =
                ([&[3], &tensor.shape()[1..]].concat(), &tensor.bytes()[batch * half..][..half]);
            (name, Tensor::from_bytes(tensor.dtype(), &shape, bytes.to_vec()).unwrap())
        };
        sandbox.write_tensors("batch.safetensors", ["x", "ids", "label"].map(rows));
        for (flags, tolerance) in [("", 2e-3), ("--dtype fp16 --loss-scale 64", 1e-2)] {
            let train =
                format!("run {model} --add-loss mse --optimizer sgd --lr 1 --data batch.safetensors {flags}");
            sandbox.run(&format!("{train} --steps 0 --export old.safetensors")).ok();
            sandbox.run(&format!("{train} --steps 1 --export new.safetensors")).ok();
            let [old, new] = ["old.safetensors", "new.safetensors"].map(|file| sandbox.read_tensors(file));
            let expected = sandbox.read_tensors(&format!("{}.safetensors", stem(model)));
            let slopes = Vec::from_iter(
                expected.iter().filter_map(|(key, it)| Some((key.strip_prefix("slope/")?, it))),
            );
            assert!(!slopes.is_empty());
            for (name, slope) in slopes {
                let steps = old[name].to_f64().into_iter().zip(new[name].to_f64());
                let (found, slope) =
                    (steps.map(|(old, new)| old * (old - new)).sum::<f64>(), slope.to_f64()[batch]);
                let what = format!("{model} {flags}, batch {batch}, {name}: {found}, not {slope}");
                assert!((found - slope).abs() <= tolerance * (0.1 + slope.abs()), "{what}");
            }
        }
    }
}

#[test]
fn weights_that_a_body_stores_are_exported_into_it() {
    let sandbox = sandbox();
    let train = format!("run branch.onnx --add-loss mse --optimizer sgd --lr 0.1 {DATA}");
    sandbox.run(&format!("{train} --export tuned.onnx")).ok();
    sandbox.run(&format!("{train} --export tuned.safetensors")).ok();
    let [old, new] =
        ["branch.onnx", "tuned.onnx"].map(|model| Program::load(sandbox.path(model)).unwrap().weights);
    assert_eq!(new, sandbox.read_tensors("tuned.safetensors"));
    assert_ne!(old["w3"], new["w3"]);
}

#[test]
fn an_index_out_of_range_fails_the_step_in_the_branch_that_is_taken() {
    let sandbox = sandbox();
    let mut feed = sandbox.read_tensors("feed.safetensors");
    let ids = ints(&[6, 5], &[100; 30]);
    sandbox.write_tensors(
        "bad.safetensors",
        [("x", feed.remove("x").unwrap()), ("ids", ids), ("label", feed.remove("label").unwrap())],
    );
    for model in ["branch.onnx", "choice.pdmodel"] {
        for flags in ["", "--add-loss mse --optimizer sgd"] {
            let run = format!("run {model} --data bad.safetensors --batch-size 3 {flags}");
            sandbox.run(&run).exits(1, &["out of range"]);
        }
    }
}

#[test]
fn the_audit_passes_and_sees_into_bodies() {
    let sandbox = sandbox();
    for model in ONNX.iter().chain(&PADDLE) {
        let report = sandbox.run(&format!("audit {model} {DATA} --dtype fp16 --json --html page.html")).ok();
        assert!((1e-5..5e-3).contains(&number(&report.lines()[0]["error"])), "{model}");
    }
    // Only the second branch overflows: its product is four times what it is given.
    let weight = |value: f32| floats(&[4, 4], &[value; 16]);
    sandbox.write_tensors("large.safetensors", [("w1", weight(1e-3)), ("w3", weight(1e3))]);
    let x = floats(&[3, 5, 4], &[-3e3; 60]);
    sandbox.write_tensors("far.safetensors", [("x", x), ("ids", ints(&[3, 5], &[0; 15]))]);
    let audit = "audit branch.onnx --data far.safetensors --weights large.safetensors --dtype fp16";
    let outcome = sandbox.run(&format!("{audit} --policy-out policy.json"));
    assert!(
        outcome.stdout.contains("forward overflow") && outcome.stdout.contains("matmul_v2 -> out_1"),
        "{outcome:?}"
    );
    sandbox.run(&format!("{audit} --policy policy.json")).ok();
}

#[test]
fn check_lists_all_that_blocks_a_run_and_nothing_else() {
    let sandbox = sandbox();
    let blocked =
        ["node `y` (Loop)", "`positive` is only known at run time", "node `z` (If)", "fp32[batch, 5, 8]"];
    let outcome = sandbox.run("check blocked.onnx").exits(0, &blocked);
    assert!(!outcome.stderr.contains("Trilu"), "{}", outcome.stderr);
    sandbox.run(&format!("run blocked.onnx {DATA}")).exits(1, &blocked);
    let on_data = ["(while)", "depends on data"];
    sandbox.run("check shrinking.pdmodel").exits(0, &on_data);
    sandbox.run(&format!("run shrinking.pdmodel {DATA}")).exits(1, &on_data);

    for model in ONNX.iter().chain(&PADDLE).chain(&["unneeded.onnx"]) {
        assert_eq!(sandbox.run(&format!("check {model}")).ok().stderr, "", "{model}");
    }
    for command in ["run", "audit", "run --add-loss mse --optimizer sgd --dtype fp16"] {
        sandbox.run(&format!("{command} unneeded.onnx {DATA}")).ok();
    }
    sandbox.run(&format!("run unneeded.onnx {DATA} --fetch later")).exits(1, &["node `unread`"]);
}

#[test]
fn a_loop_on_data_keeps_its_dtypes() {
    let sandbox = sandbox();
    for (model, looped) in [("shrinking.pdmodel", "linear_6.w_0"), ("blocked.onnx", "w2")] {
        let written = model.replace(stem(model), "half");
        let report = sandbox.run(&format!("rewrite {model} -o {written} --json")).ok().lines().remove(0);
        let decisions = report["decisions"].as_array().unwrap();
        let precisions = |op: &str| {
            Vec::from_iter(decisions.iter().filter(|it| it["op"] == op).map(|it| &it["precision"]))
        };
        // The ONNX model's second product is in a branch that cannot run either.
        assert_eq!(precisions("matmul_v2"), vec!["fp16"; if model == "blocked.onnx" { 2 } else { 1 }]);
        let weights = Program::load(sandbox.path(&written)).unwrap().weights;
        assert!(weights.get(looped).is_none_or(|weight| weight.dtype() == DType::Fp32), "{model}");
    }
}

#[test]
#[ignore = "needs ONNX"]
fn onnxruntime_runs_the_rewrites() {
    let sandbox = sandbox();
    let mut jobs = Vec::new();
    for (model, level) in
        ONNX.iter().chain(&["blocked.onnx"]).flat_map(|model| [(model, "o1"), (model, "o2")])
    {
        let written = format!("{level}_{model}");
        sandbox.run(&format!("rewrite {model} --level {level} -o {written}")).ok();
        let feed = "feed.safetensors";
        let job = json!({"original": model, "written": written, "runs": true, "feed": feed, "half_io": false, "rows": [2, 3]});
        jobs.push(job.to_string());
    }
    for (job, verdict) in
        jobs.iter().zip(python(&sandbox, "HALFPASS_ONNX_PYTHON", "tests/onnx/judge_output.py", &jobs))
    {
        assert!(verdict["error"].as_f64().is_some_and(|error| error < 5e-3), "{job}: {verdict}");
    }
}

#[test]
#[ignore = "needs Paddle"]
fn paddle_runs_the_rewrites() {
    let sandbox = sandbox();
    let models = [&PADDLE[..], &["shrinking.pdmodel", "branch.onnx", "loop.onnx"]].concat();
    let cases = Vec::from_iter(models.iter().flat_map(|model| [(model, "o1"), (model, "o2")]));
    let mut arguments = vec!["run".to_owned()];
    for (model, level) in &cases {
        let prefix = arguments.push_mut(format!("{level}_{}", stem(model)));
        sandbox.run(&format!("rewrite {model} --level {level} -o {prefix}.pdmodel")).ok();
    }
    let results = python(&sandbox, "HALFPASS_PYTHON", "tests/paddle/control_flow.py", &arguments);
    assert_eq!(results.len(), cases.len());
    for ((model, level), values) in cases.iter().zip(results) {
        let error = error(&sandbox, model, &Vec::from_iter(values.as_array().unwrap().iter().map(number)));
        assert!(error < 5e-3, "{model} at {level}: {error}");
    }
}
