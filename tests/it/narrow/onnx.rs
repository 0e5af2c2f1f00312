//! fp8 for inference: ONNX files with quantisers, run by onnxruntime.

use serde_json::{Value, json};

use crate::onnx_output::python;
use crate::support::{Sandbox, fixture, number, numbers, relative_error};

fn copy(sandbox: &Sandbox, case: &str) {
    for (file, extension) in [("model.onnx", "onnx"), ("feed.safetensors", "safetensors")] {
        std::fs::copy(fixture(&format!("onnx/{case}/{file}")), sandbox.path(&format!("{case}.{extension}")))
            .unwrap();
    }
}

#[test]
#[ignore = "needs ONNX"]
fn onnxruntime_has_the_error_that_the_audit_measures() {
    let sandbox = Sandbox::new();
    python(&sandbox, "fp8.py", &["write".to_owned()]);
    copy(&sandbox, "tiny_gpt2");
    copy(&sandbox, "tiny_bert");
    let cases = [("relu", "--dtype fp32"), ("old", "--dtype fp32"), ("tiny_gpt2", ""), ("tiny_bert", "")];
    let mut predictions = Vec::new();
    for (case, dtype) in cases {
        let rows = sandbox.read_tensors(&format!("{case}.safetensors")).values().next().unwrap().shape()[0];
        let flags = format!("{case}.onnx --recipe fp8 --keep-narrow * --data {case}.safetensors {dtype}");
        // Its scales come from several batches.
        sandbox.run(&format!("rewrite {flags} --batch-size {} -o {case}.fp8.onnx", rows / 2)).ok();
        let audit = sandbox.run(&format!("audit {flags} --batch-size {rows} --device cpu --json"));
        predictions.push(number(&audit.summary()["error"]));
    }
    let lines = python(&sandbox, "fp8.py", &cases.map(|case| case.0.to_owned()));
    let verdicts = Vec::from_iter(lines.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()));
    assert_eq!(verdicts.len(), cases.len());
    for (((case, dtype), verdict), predicted) in cases.into_iter().zip(&verdicts).zip(predictions) {
        let error = relative_error(&numbers(&verdict["fp8"]), &numbers(&verdict["fp32"]));
        // onnxruntime keeps some fp16 values wider, which moves some codes.
        let allowed = if dtype.is_empty() { 0.1 } else { 1e-3 };
        assert!(error > 0.0 && (error / predicted - 1.0).abs() < allowed, "{case}: {error}, not {predicted}");
    }
    let fp8 = "FLOAT8E4M3FN";
    assert_eq!(
        verdicts[0]["types"],
        json!({"bias": "FLOAT", "w0.fp8": fp8, "w1.fp8": fp8, "turned.fp8": fp8})
    );
}

#[test]
fn a_file_needs_data_for_its_scales_and_holds_no_other_recipe() {
    let sandbox = Sandbox::new();
    copy(&sandbox, "mlp");
    let rewrite = |flags: &str| sandbox.run(&format!("rewrite mlp.onnx --keep-narrow * {flags}"));
    rewrite("--recipe fp8 -o out.onnx").exits(2, &["--data"]);
    rewrite("--recipe mxfp8 --synthetic -o out.onnx")
        .exits(2, &["cannot hold --recipe mxfp8", "--recipe fp8"]);
    rewrite("--recipe fp8 --data mlp.safetensors -o out.json").exits(2, &["--data"]);
    assert_eq!(sandbox.files(), ["mlp.onnx", "mlp.safetensors"]);
    rewrite("--recipe fp8 --data mlp.safetensors -o out.onnx").ok();
    sandbox.run("run out.onnx --data mlp.safetensors").exits(1, &["out.onnx"]);
}
