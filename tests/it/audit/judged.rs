//! What is judged besides outputs and gradients, and what is only the model's own sensitivity.

use halfpass::{Builder, DType, Op};
use serde_json::{Value, json};

use super::verdicts;
use crate::random_programs::Rng;
use crate::support::{Sandbox, assert_close, floats, number};

#[test]
fn each_fault_that_the_rewrite_avoids_is_named_when_it_is_forced_back() {
    let sandbox = Sandbox::with("faults/precision");
    let faults = [
        ("average.json", "fp16", "state_lost", "elementwise_add -> blend"),
        ("detached.json", "bf16", "state_lost", "elementwise_add -> blend"),
        ("bce.json", "fp16", "precision_lost", "sigmoid -> p"),
        ("length.onnx", "fp16", "precision_lost", "scale -> a "),
        ("own_upcast.onnx", "fp16", "forward_overflow", "matmul_v2 -> scores"),
        ("rms_square.onnx", "fp16", "forward_overflow", "elementwise_mul -> squares"),
        ("rotary.onnx", "fp16", "precision_lost", "matmul_v2 -> angle"),
        ("router.onnx", "bf16", "precision_lost", "softmax -> p"),
        ("softmax_log.onnx", "fp16", "precision_lost", "softmax -> p"),
        ("wide_input.onnx", "fp16", "forward_overflow", "layer_norm -> normed"),
    ];
    for (file, dtype, cause, op) in faults {
        let name = file.split('.').next().unwrap();
        let audit = format!("audit {file} --data {name}.safetensors --dtype {dtype} --device cpu --json");
        assert_ne!(verdicts(&sandbox.run(&audit).ok())[0]["protected"], json!([]), "{file}");
        let summary = sandbox.run(&format!("{audit} --keep-half *")).exits(1, &[]).summary();
        assert_eq!(summary["cause"], cause, "{file}");
        assert!(summary["first_bad_op"].as_str().unwrap().starts_with(op), "{file}: {summary}");
    }
}

#[test]
fn a_dead_run_and_its_audit_give_one_cause_in_the_same_words() {
    let sandbox = super::examples();
    let cases = [
        ("forward_overflow.json", "--synthetic"),
        ("scale_too_high.json", "--synthetic --loss-scale 65536"),
        ("bad_data.json", "--data bad_data.csv --label-column y"),
        ("root.json", "--synthetic"),
    ];
    let net = Builder::new();
    net.loss(net.data("x", DType::Fp32, &[-1, 4]).linear("layer", 4).apply(Op::new("sqrt")).mean());
    sandbox.write("root.json", net.finish().unwrap().to_json());
    for (file, flags) in cases {
        let flags = format!("{file} {flags} --optimizer sgd --dtype fp16 --steps 1 --device cpu --json");
        let finding = verdicts(&sandbox.run(&format!("audit {flags}")).exits(1, &[]))[0]["finding"].take();
        sandbox.run(&format!("run {flags}")).exits(1, &[finding["message"].as_str().unwrap()]);
    }
}

/// `x · w + bias`, where `w` is the identity, and then `ops`.
fn head(sandbox: &Sandbox, name: &str, bias: f64, ops: Value, output: &str) -> Vec<f32> {
    const CLASSES: usize = 6;
    let layer = json!([
        {"type": "matmul_v2", "inputs": {"X": ["x"], "Y": ["w"]}, "outputs": {"Out": ["h"]}},
        {"type": "elementwise_add", "inputs": {"X": ["h"], "Y": ["b"]}, "outputs": {"Out": [name]}}]);
    let program = json!({
        "format": "halfpass", "version": 1, "outputs": [output],
        "main": {
            "vars": [
                {"name": "x", "kind": "data", "dtype": "fp32", "shape": [-1, CLASSES]},
                {"name": "w", "kind": "param", "dtype": "fp32", "shape": [CLASSES, CLASSES]},
                {"name": "b", "kind": "param", "dtype": "fp32", "shape": [CLASSES]}],
            "ops": ([layer.as_array().unwrap().as_slice(), ops.as_array().unwrap()].concat())},
        "startup": {"ops": [
            {"type": "eye", "outputs": {"Out": ["w"]}, "attrs": {"num_rows": CLASSES}},
            {"type": "fill_constant", "outputs": {"Out": ["b"]}, "attrs": {"shape": [CLASSES], "value": bias}}]}});
    sandbox.write("net.json", program.to_string());
    let mut rng = Rng::new(1);
    let x = Vec::from_iter((0..400 * CLASSES).map(|_| rng.below(128) as f32 / 64.0));
    sandbox.write_tensors("x.safetensors", [("x", floats(&[400, CLASSES], &x))]);
    x
}

const HEAD: &str = "audit net.json --data x.safetensors --device cpu --dtype bf16 --keep-half * --json";

#[test]
fn logits_are_judged_once_centred_and_their_figures_match_brute_force() {
    let sandbox = Sandbox::new();
    let x = head(&sandbox, "logits", 100.0, json!([]), "logits");
    let (mut difference, mut norm, mut differing, mut divergence) = (0.0, 0.0, 0, 0.0);
    for row in x.chunks(6) {
        let exact = Vec::from_iter(row.iter().map(|&it| f64::from(it) + 100.0));
        let rounded = Vec::from_iter(exact.iter().map(|&it| half::bf16::from_f64(it).to_f64()));
        let centred = |row: &[f64]| Vec::from_iter(row.iter().map(|it| it - row.iter().sum::<f64>() / 6.0));
        let top = |row: &[f64]| row.iter().position(|it| row.iter().all(|other| it >= other));
        let softmax = |row: &[f64], it: f64| it.exp() / row.iter().map(|it| it.exp()).sum::<f64>();
        let (a, b) = (centred(&exact), centred(&rounded));
        differing += usize::from(top(&a) != top(&b));
        for (&p, &q) in a.iter().zip(&b) {
            (difference, norm) = (difference + (p - q) * (p - q), norm + p * p);
            divergence += softmax(&a, p) * (softmax(&a, p) / softmax(&b, q)).ln();
        }
    }
    let summary = sandbox.run(&format!("{HEAD} --batch-size 400")).exits(1, &["precision lost"]).summary();
    let logits = &summary["logits"][0];
    assert_eq!([&logits["differing"], &logits["rows"]], [differing, 400]);
    let found = [&summary["error"], &logits["kl_divergence"], &logits["top1_agreement"]].map(number);
    let expected = [(difference / norm).sqrt(), divergence / 400.0, 1.0 - differing as f64 / 400.0];
    found
        .iter()
        .zip(expected)
        .for_each(|(&found, expected)| assert_close(&[found], &[expected], 1e-6, "logits"));

    head(&sandbox, "logits", 0.0, json!([]), "logits");
    sandbox.run(HEAD).ok();
}

#[test]
fn an_output_that_may_be_a_regression_gets_a_note_and_one_under_a_softmax_is_judged() {
    let sandbox = Sandbox::new();
    head(&sandbox, "y", 100.0, json!([]), "y");
    assert!(
        verdicts(&sandbox.run(HEAD).ok())[0]["notes"].to_string().contains("if this output holds logits")
    );
    let softmax = json!([{"type": "log_softmax", "inputs": {"X": ["y"]}, "outputs": {"Out": ["p"]}}]);
    head(&sandbox, "y", 100.0, softmax, "p");
    assert_eq!(sandbox.run(HEAD).exits(1, &[]).summary()["logits"][0]["tensor"], "y");
}

#[test]
fn a_choice_is_judged_by_the_share_that_differs_over_all_batches() {
    let sandbox = Sandbox::new();
    let above = json!([
        {"type": "fill_any_like", "inputs": {"X": ["y"]}, "outputs": {"Out": ["bar"]}, "attrs": {"value": 9.0}},
        {"type": "greater_than", "inputs": {"X": ["y"], "Y": ["bar"]}, "outputs": {"Out": ["is_above"]}}]);
    let x = head(&sandbox, "y", 8.0, above, "is_above");
    let flips = |it: &&f32| (**it > 1.0) != (half::bf16::from_f32(**it + 8.0).to_f32() > 9.0);
    let share = x.iter().filter(flips).count() as f64 / x.len() as f64;
    let audit =
        |tolerance: f64| sandbox.run(&format!("{HEAD} --batch-size 4 --steps 100 --tolerance {tolerance}"));
    assert_close(&[number(&audit(share * 1.01).ok().summary()["error"])], &[share], 1e-9, "share");
    audit(share * 0.99).exits(1, &["precision lost"]);
}

#[test]
fn an_update_that_is_not_finite_fails() {
    let sandbox = super::examples();
    let audit = "audit small_updates.json --synthetic --device cpu --json --optimizer sgd --lr";
    sandbox.run(&format!("{audit} 1e3")).ok();
    for flags in ["", "--accumulate 4", "--level o3"] {
        let summary = sandbox.run(&format!("{audit} 1e9 {flags}")).exits(1, &[]).summary();
        assert_eq!([&summary["cause"], &summary["error"]], ["update_not_finite", "inf"], "{flags}");
        assert!(summary["first_bad_op"].as_str().unwrap().starts_with("sgd -> "), "{summary}");
    }
    sandbox.run(&format!("{audit} 1e9 --dtype bf16")).ok();
}

#[test]
fn a_warmup_does_not_count_as_lost_updates() {
    let audit =
        "audit small_updates.json --synthetic --device cpu --level o3 --optimizer sgd --lr-warmup 10000 --lr";
    super::examples().run(&format!("{audit} 0.1")).ok();
    super::examples().run(&format!("{audit} 1e-5")).exits(1, &["updates too small"]);
}

#[test]
fn damage_ahead_of_a_norm_is_not_blamed_on_its_statistics() {
    let (sandbox, net) = (Sandbox::new(), Builder::new());
    let shift = |bias: f32| Op::new("scale").attr("bias", bias);
    let raised = net.data("x", DType::Fp32, &[-1, 32]).linear("layer", 32).apply(shift(6e3)).named("raised");
    net.loss(raised.apply(shift(-6e3)).batch_norm("norm").mse(net.data("y", DType::Fp32, &[-1, 32])));
    sandbox.write("net.json", net.finish().unwrap().to_json());
    sandbox
        .run("audit net.json --synthetic --keep-half scale --device cpu")
        .exits(1, &["precision lost", "raised"]);
}

#[test]
fn an_average_that_has_not_begun_to_move_gets_a_note_and_so_do_rows_that_are_left_out() {
    let sandbox = Sandbox::with("faults/precision");
    sandbox.write_tensors("w.safetensors", [("ema", floats(&[1, 1], &[1.25]))]);
    sandbox.write_tensors("x.safetensors", [("x", floats(&[3, 1], &[1.0; 3]))]);
    let audit = "audit average.json --data x.safetensors --batch-size 2 --weights w.safetensors --device cpu";
    let outcome =
        sandbox.run(&format!("{audit} --keep-half blend")).exits(0, &["the last batch is not full"]);
    outcome.prints(&["`ema` is updated in half precision"]);
}

#[test]
fn a_sensitive_model_does_not_hide_gradients_that_are_flushed() {
    let (sandbox, net) = (Sandbox::new(), Builder::new());
    let layers = (0..24).fold(net.data("x", DType::Fp32, &[-1, 32]), |x, layer| {
        x.linear(&format!("linear{layer}"), 32).batch_norm(&format!("norm{layer}")).relu()
    });
    net.loss(layers.linear("head", 4).cross_entropy(net.data("label", DType::Int64, &[-1]), None));
    sandbox.write("deep.json", net.finish().unwrap().to_json());
    let audit = "audit deep.json --synthetic --device cpu --json";
    assert!(verdicts(&sandbox.run(audit).ok())[0]["notes"].to_string().contains("own sensitivity"));
    assert_eq!(
        sandbox.run(&format!("{audit} --loss-scale 1e-7")).exits(1, &[]).summary()["cause"],
        "gradients_lost"
    );
}

#[test]
fn data_that_half_precision_ruins_is_not_the_models_own_sensitivity() {
    let (sandbox, net) = (Sandbox::new(), Builder::new());
    let logits = net.data("x", DType::Fp32, &[-1, 32]).layer_norm("norm").linear("head", 4);
    net.loss(logits.cross_entropy(net.data("label", DType::Int64, &[-1]), None));
    sandbox.write("net.json", net.finish().unwrap().to_json());
    let mut rng = Rng::new(2);
    let x = Vec::from_iter((0..256 * 32).map(|_| 1000.0 + rng.below(1000) as f32 / 250.0));
    let label = halfpass::Tensor::from_i64(&[256], &Vec::from_iter((0..256).map(|row| row % 4))).unwrap();
    sandbox.write_tensors("x.safetensors", [("x", floats(&[256, 32], &x)), ("label", label)]);
    let audit = "audit net.json --data x.safetensors --batch-size 256 --device cpu --json";
    sandbox.run(audit).ok();
    sandbox.run(&format!("{audit} --keep-half layer_norm")).exits(1, &["precision lost", "layer_norm"]);
}

#[test]
fn a_fresh_resnet50_passes_with_a_note() {
    let sandbox = Sandbox::with("paddle/resnet50");
    let audit = "audit main.pdmodel --startup startup.pdmodel --synthetic --batch-size 2 --device cpu --json";
    let verdict = verdicts(&sandbox.run(audit).ok()).remove(0);
    assert!(number(&verdict["gradient_error"]) > 0.1, "{verdict}");
    assert!(verdict["notes"].to_string().contains("own sensitivity"), "{verdict}");
    assert!(verdict["notes"].to_string().contains("synthetic, so this proves little"));
}
