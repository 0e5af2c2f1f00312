//! One placement for every target: `rewrite`, its report, the audit and the written file agree.

use std::collections::BTreeMap;

use halfpass::{Attr, Program};
use serde_json::Value;

use crate::support::{Sandbox, number};

const MODELS: [&str; 5] = ["cnn", "tiny_bert", "tiny_gpt2", "tiny_llama", "tiny_vit"];

fn report(sandbox: &Sandbox, arguments: &str) -> Value {
    sandbox.run(&format!("rewrite {arguments} --json")).ok().lines().remove(0)
}

fn decisions(report: &Value) -> impl Iterator<Item = &Value> {
    report["decisions"].as_array().unwrap().iter()
}

#[test]
fn the_report_and_the_audit_are_of_the_onnx_file_that_is_written() {
    for model in MODELS {
        let sandbox = Sandbox::with(&format!("onnx/{model}"));
        let written = report(&sandbox, "model.onnx -o half.onnx");
        assert_eq!(report(&sandbox, "model.onnx"), written, "{model}");

        let by_node = |it: &Value| (it["node"].as_str().unwrap().to_owned(), it["precision"].clone());
        let precisions: BTreeMap<String, Value> = decisions(&written).map(by_node).collect();
        // At a fixed batch size, the ViT's mask folds away, and with it the reason to keep softmax in fp32.
        let flags = "--data feed.safetensors --dim batch=2 --batch-size 2 --steps 1 --device cpu --json";
        let lines = sandbox.run(&format!("audit model.onnx {flags}")).ok().lines();
        let mut compared = 0;
        for row in lines.iter().filter(|row| row["from"] == "softmax" || row["from"] == "conv2d") {
            let node = row["node"].as_str().unwrap();
            assert_eq!(row["dtype"], precisions[node], "{model}: {node}");
            compared += 1;
        }
        assert!(compared > 0, "{model}");
    }
}

#[test]
fn the_target_follows_the_output_or_else_what_ships() {
    let sandbox = Sandbox::with("paddle/convbn");
    for (arguments, target) in [
        ("forward.pdmodel", "paddle"),
        ("forward.pdmodel --loss mean_0.tmp_0 --optimizer sgd", "halfpass"),
        ("forward.pdmodel -o half.json", "halfpass"),
        ("main.pdmodel", "halfpass"),
        ("main.pdmodel --startup startup.pdmodel -o half.pdmodel --startup-out init.pdmodel", "paddle"),
        ("main.pdmodel --target paddle", "paddle"),
    ] {
        assert_eq!(report(&sandbox, arguments)["target"], target, "{arguments}");
    }
    // The reader of a .pdmodel hides this hint; `gpu_check.py` looks for it in those files.
    sandbox.run("rewrite main.pdmodel --target paddle -o half.json").ok();
    let half = Program::load(sandbox.path("half.json")).unwrap();
    let convolutions = half.main.ops.iter().filter(|op| op.kind.starts_with("conv2d"));
    let flags = Vec::from_iter(convolutions.map(|op| op.attrs.get("use_cudnn")));
    assert_eq!(flags, [Some(&Attr::from(true)); 12]);
    sandbox.run("rewrite forward.pdmodel --target onnx --explain").exits(2, &["ONNX file"]);
    sandbox.run("rewrite forward.pdmodel --target tpu --explain").exits(2, &["halfpass, paddle or onnx"]);

    let sandbox = Sandbox::with("onnx/mlp");
    assert_eq!(report(&sandbox, "model.onnx --add-loss mse")["target"], "halfpass");
    sandbox.run("rewrite model.onnx --target paddle -o half.onnx").exits(2, &["--target"]);
}

#[test]
fn half_inputs_are_audited_as_they_run() {
    let sandbox = Sandbox::with("onnx/mlp");
    let flags = "model.onnx --half-io * --synthetic --device cpu";
    sandbox.run(&format!("run {flags} --dtype fp16")).ok();
    let summary = sandbox.run(&format!("audit {flags} --json")).ok().summary();
    assert!((1e-5..1e-2).contains(&number(&summary["error"])), "{summary}");
}

#[test]
fn a_llama_is_half_whether_trained_frozen_or_forward_only() {
    let sandbox = Sandbox::with("onnx/tiny_llama");
    let training = "--add-loss cross-entropy --optimizer adamw";
    for flags in ["", "--target halfpass", training, &format!("{training} --freeze val_*")] {
        for dtype in ["fp16", "bf16"] {
            let report = report(&sandbox, &format!("model.onnx --dtype {dtype} {flags}"));
            assert!(number(&report["half_flops"]) >= 0.99, "{dtype} {flags}: {}", report["half_flops"]);
            let is_forward = |it: &&Value| it["role"] == "forward";
            let turns =
                decisions(&report).filter(is_forward).filter(|it| it["op"] == "sin" || it["op"] == "cos");
            assert_eq!(Vec::from_iter(turns.map(|it| &it["precision"])), ["fp32"; 2], "{dtype} {flags}");
        }
    }
}
