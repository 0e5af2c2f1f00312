//! What full-size steps ask of a GPU, by the stand-in's record of their launches.

use std::process::Command;

use halfpass::{Builder, DType};
use serde_json::Value;

use crate::support::{Outcome, Sandbox, number, root};

fn python(sandbox: &Sandbox, script: &str, arguments: &str) -> Outcome {
    let mut command = Command::new("python3");
    command.arg(root().join(script)).args(arguments.split(' ')).current_dir(sandbox.path(""));
    Outcome::new(script, command.output().unwrap()).ok()
}

fn with_workload(name: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    python(&sandbox, "benches/peers/programs.py", &format!("{name} model.json"));
    sandbox
}

/// The events of two bf16 steps of `model.json`, which are also left in `record.jsonl`.
fn log(sandbox: &Sandbox, flags: &str, settings: &[(&str, &str)]) -> Vec<Value> {
    let arguments =
        format!("run model.json {flags} --lr 0.001 --synthetic --steps 2 --dtype bf16 --device cuda");
    let mut command = sandbox.command(&arguments);
    command.env("CUDA_SIM_STATS", "record.jsonl").envs(settings.iter().copied());
    Outcome::new(&arguments, command.output().unwrap()).ok();
    let text = String::from_utf8(sandbox.read("record.jsonl")).unwrap();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// The record, with the estimate for each kind of work in a step. No kernel of the step may spill.
fn record(workload: &str, flags: &str, estimate_flags: &str) -> (Vec<Value>, Value) {
    let sandbox = with_workload(workload);
    let events = log(&sandbox, &format!("--add-loss cross-entropy {flags}"), &[("CUDA_SIM_RECORD", "1")]);
    for kernel in events.iter().filter(|it| it["event"] == "kernel" && it["in_graph"] == true) {
        assert!(kernel["local_bytes"] == 0 && number(&kernel["registers"]) > 0.0, "{kernel}");
    }
    let estimate = python(&sandbox, "scripts/cuda_estimate.py", &format!("record.jsonl {estimate_flags}"));
    (events, serde_json::from_str(&estimate.stdout).unwrap())
}

#[test]
#[ignore = "needs CUDA"]
fn gpt2_small_moves_at_most_50_gb_and_all_its_products_are_aligned() {
    let (_, estimate) = record("gpt2-full", "--optimizer adamw --batch-size 16", "--causal 1024 --json");
    assert!(
        number(&estimate["total"]["gb"]) <= 50.0 && number(&estimate["total"]["ms"]) <= 35.0,
        "{estimate}"
    );
    assert!(estimate["unaligned matmul"].is_null(), "{estimate}");
    // Each of 123.5 million weights in a matmul costs each token 6 FLOPs.
    assert!((12.1..12.2).contains(&number(&estimate["matmul"]["tflop"])), "{estimate}");
    assert_eq!(estimate["attention_keys"]["launches"], 12);
}

#[test]
#[ignore = "needs CUDA"]
fn resnet50_unfolds_nothing_when_cudnn_is_there() {
    let (events, estimate) = record("resnet50-full", "--optimizer momentum --batch-size 128", "--json");
    let names = events.iter().filter_map(|event| event["name"].as_str());
    assert_eq!(Vec::from_iter(names.filter(|name| name.contains("fold_"))), [""; 0]);
    assert!(number(&estimate["total"]["ms"]) <= 24.0, "{estimate}");
    // An image takes 4.09 billion multiplications each way, and the first layer has no input gradient.
    assert!((3.05..3.15).contains(&number(&estimate["total"]["tflop"])), "{estimate}");
}

#[test]
#[ignore = "needs CUDA"]
fn kernels_touch_the_bytes_that_they_declare() {
    let events =
        log(&with_workload("gpt2-tiny"), "--add-loss cross-entropy --optimizer adamw --batch-size 24", &[]);
    let (mut declared, mut counted, mut with_mma) = (0.0, 0.0, 0);
    for kernel in events.iter().filter(|event| event["event"] == "kernel_ran") {
        let [.., bytes, flops] = &kernel["parameters"][0].as_array().unwrap()[..] else { panic!("{kernel}") };
        let touched = number(&kernel["read"]) + number(&kernel["written"]);
        // A group also reads its table of arguments.
        assert!(touched <= 1.02 * number(bytes) + 4096.0 && *flops == kernel["mma"], "{kernel}");
        (declared, counted) = (declared + number(bytes), counted + touched);
        with_mma += usize::from(*flops != 0);
    }
    assert!(with_mma > 0 && declared < 1.1 * counted, "{declared} bytes declared and {counted} counted");
}

#[test]
#[ignore = "needs CUDA"]
fn attention_skips_the_tiles_that_the_estimate_takes_off() {
    let (sandbox, net) = (Sandbox::new(), Builder::new());
    net.loss(net.data("x", DType::Fp32, &[-1, 256, 32]).causal_attention("layer", 2).tanh().mean());
    net.finish().unwrap().save(sandbox.path("model.json")).unwrap();
    let events = log(&sandbox, "--optimizer sgd --batch-size 1", &[]);
    let kernels = events.iter().filter(|event| event["event"] == "kernel_ran" && event["mma"] != 0);
    let declared = |kernel: &Value| number(kernel["parameters"][0].as_array().unwrap().last().unwrap());
    // Of 4 by 4 tiles, 10 touch the triangle.
    assert_eq!(Vec::from_iter(kernels.map(|it| number(&it["mma"]) / declared(it))), [10.0 / 16.0; 6]);
}
