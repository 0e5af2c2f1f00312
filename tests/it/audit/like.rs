//! Imitations of PyTorch, held to what PyTorch did with the same models (`tests/torch/traps.py`).

use serde_json::{Value, json};

use super::verdicts;
use crate::support::{Outcome, Sandbox, number};

fn audit(sandbox: &Sandbox, data: &str, flags: &str) -> Outcome {
    let model = data.split('.').next().unwrap();
    sandbox.run(&format!("audit {model}.onnx --data {data}.safetensors --device cpu {flags}"))
}

fn pytorch(sandbox: &Sandbox) -> Value {
    serde_json::from_slice(&sandbox.read("pytorch.json")).unwrap()
}

#[test]
fn an_imitation_breaks_just_where_pytorch_does_and_else_has_its_error() {
    let sandbox = Sandbox::with("traps");
    for (data, errors) in pytorch(&sandbox)["errors"].as_object().unwrap() {
        for (like, expected) in errors.as_object().unwrap() {
            let summary = audit(&sandbox, data, &format!("--like {like} --json")).summary();
            assert_eq!(summary["like"], json!(like));
            match expected.as_f64() {
                None => assert_eq!(summary["error"], "inf", "{data} like {like}"),
                Some(expected) => {
                    let ratio = number(&summary["error"]) / expected;
                    assert!((0.5..2.0).contains(&ratio), "{data} like {like}: {summary}");
                }
            }
        }
    }
}

#[test]
fn each_trap_gets_its_op_its_cause_and_a_fix_in_pytorchs_terms() {
    let sandbox = Sandbox::with("traps");
    let traps = [
        ("scores", "autocast", "forward_overflow", "q @ k", "scaled_dot_product_attention"),
        ("mask_chosen", "autocast", "constant", "torch.where", "-1e4 for a mask"),
        ("mask_added", "half", "constant", "finfo(torch.float32).min", "-1e4 for a mask"),
        ("pooling", "half", "constant", "clamp(min=1e-9)", "epsilon"),
        ("normalize", "half", "constant", "F.normalize", "epsilon"),
        ("rms_norm", "half", "forward_overflow", "x.pow(2)", ".float()"),
    ];
    for (name, like, cause, code, fix) in traps {
        let outcome = audit(&sandbox, name, &format!("--like {like} --json")).exits(1, &[]);
        let finding = &verdicts(&outcome)[0]["finding"];
        assert_eq!([&finding["cause"], &finding["module"]], [cause, "block"], "{name}");
        let has = |key: &str, text: &str| finding[key].as_str().unwrap().contains(text);
        assert!(has("source", code) && has("message", fix) && !has("message", "--keep"), "{finding}");
    }
}

#[test]
fn a_model_that_was_exported_in_half_has_lost_its_epsilon_already() {
    let sandbox = Sandbox::with("traps");
    for name in ["pooling", "normalize"] {
        let command =
            format!("audit {name}.half.onnx --data {name}.safetensors --like half --device cpu --json");
        let summary = sandbox.run(&command).exits(1, &["elementwise_max"]).summary();
        assert_eq!(summary["cause"], "constant", "{name}");
    }
}

#[test]
fn a_report_says_what_an_export_cannot_tell() {
    let sandbox = Sandbox::with("traps");
    audit(&sandbox, "mask_added", "--like half").prints(&["fp32's limits"]);
    audit(&sandbox, "mask_added", "--like autocast").ok().prints(&["is taken to stay in fp32"]);
    assert!(!audit(&sandbox, "pooling", "--like half").stdout.contains("note"));
}

#[test]
fn adamw_on_a_half_model_divides_by_zero_unless_its_epsilon_fits() {
    let sandbox = Sandbox::with("traps");
    let run = |flags: &str| audit(&sandbox, "adamw", &format!("--add-loss mse {flags} --json"));
    for (eps, survives) in pytorch(&sandbox)["adamw_survives"].as_object().unwrap() {
        let summary = run(&format!("--like half --optimizer adamw --epsilon {eps}")).summary();
        assert_eq!(&summary["passed"], survives, "{eps}: {summary}");
    }
    let outcome = run("--like half --optimizer adamw").exits(1, &[]);
    let finding = &verdicts(&outcome)[0]["finding"];
    assert_eq!([&finding["op"], &finding["cause"]], ["adamw", "constant"]);
    for flags in ["--like autocast", "--like half --dtype bf16 --lr 0.1", "--level o3"] {
        run(&format!("{flags} --optimizer adamw")).ok();
    }
    assert!(verdicts(&run("--like half").ok())[0]["notes"].to_string().contains("--optimizer"));
}

#[test]
fn the_first_line_says_what_was_judged_and_ours_says_what_it_protected() {
    let sandbox = Sandbox::with("traps");
    let first = |like: &str| audit(&sandbox, "pooling", like).stdout.lines().next().unwrap().to_owned();
    assert_eq!(first("--like half"), "fp16-half: FAILS on 1 batch, like model.half()");
    assert_eq!(first("--like autocast"), "fp16-autocast: all clear on 1 batch, like torch.autocast");
    assert_eq!(first(""), "fp16-o2: all clear on 1 batch, as halfpass rewrites it");
    audit(&sandbox, "pooling", "--like half").prints(&["it passes like torch.autocast"]);
    for name in ["pooling", "normalize", "mask_added", "mask_chosen"] {
        let protected = verdicts(&audit(&sandbox, name, "--json").ok())[0]["protected"].to_string();
        assert!(protected.contains("a constant that half precision cannot hold"), "{name}: {protected}");
    }
    audit(&sandbox, "pooling", "--like half --level o1").exits(2, &["--level", "--like half"]);
    audit(&sandbox, "pooling", "--like jax").exits(2, &["halfpass, autocast or half"]);
}
