//! Modules and source lines, from real exports to the report, to policies and to the page.

use std::collections::BTreeSet;

use halfpass::{Op, Program, Role};
use serde_json::Value;

use super::verdicts;
use crate::support::{Sandbox, fixture};

const AUDIT: &str = "--synthetic --steps 1 --device cpu --keep-half elementwise_mul";
const PADDLE: &str = "main.pdmodel --startup startup.pdmodel";
const PIR: &str = "main.json --startup startup.json";
const SQUARE: &str = r#"places.py:25: return self.parts["down"](h * h)"#;

fn ops(file: &str) -> Vec<Op> {
    Program::load(fixture("places").join(file)).unwrap().main.ops
}

fn modules(file: &str) -> BTreeSet<String> {
    ops(file).iter().filter_map(Op::module).map(str::to_owned).collect()
}

#[test]
fn both_exporters_give_the_paths_that_pytorch_does() {
    let called: BTreeSet<String> =
        serde_json::from_value(Sandbox::with("places").read_json("modules.json")).unwrap();
    assert_eq!(modules("dynamo.onnx"), called);
    assert_eq!(modules("traced.onnx"), called);
    // The nodes of a function have no scopes.
    let outside = called.into_iter().filter(|module| !module.contains(".mlp."));
    assert_eq!(modules("functions.onnx"), outside.collect());
}

#[test]
fn a_finding_points_at_the_source_and_so_does_a_converted_file() {
    let cases = [
        ("dynamo.onnx", "blocks.1.mlp", Some(SQUARE)),
        ("traced.onnx", "blocks.1.mlp", Some("places.py:25")),
        ("functions.onnx", "blocks.1.mlp", None),
        (PADDLE, "net_1.second", Some("places.py:22: return paddle.tanh(self.down(h * h))")),
        (PIR, "Block_1", None),
    ];
    for (program, module, source) in cases {
        let sandbox = Sandbox::with("places");
        sandbox.run(&format!("convert {program} --format native -o native.json")).ok();
        for program in [program, "native.json"] {
            let verdict = verdicts(&sandbox.run(&format!("audit {program} {AUDIT} --json"))).remove(0);
            assert_eq!((verdict["module"].as_str(), verdict["source"].as_str()), (Some(module), source));
        }
        let shown = sandbox.run(&format!("audit {program} {AUDIT}")).stdout;
        assert!(shown.contains(&format!("  module    {module}\n")), "{shown}");
        assert!(source.is_none_or(|source| shown.contains(&format!("  source    {source}\n"))), "{shown}");
    }
}

#[test]
fn a_native_file_keeps_the_aten_operator_and_says_that_it_is_version_2() {
    let sandbox = Sandbox::with("places");
    sandbox.run("convert dynamo.onnx -o native.json").ok();
    let mut file = sandbox.read_json("native.json");
    let softmax = file["main"]["ops"].as_array().unwrap().iter().find(|op| op["type"] == "softmax").unwrap();
    assert_eq!(
        (&softmax["aten"], &softmax["module"]),
        (&"scaled_dot_product_attention".into(), &Value::Null)
    );
    file["version"] = 1.into();
    file["main"]["ops"][0].as_object_mut().unwrap().remove("origin");
    sandbox.write("old.json", file.to_string());
    sandbox.run("check old.json").exits(1, &["version 1 has no key `source`"]);
}

#[test]
fn gradient_ops_have_the_place_of_their_forward_ops() {
    let sandbox = Sandbox::with("places");
    sandbox.run("rewrite dynamo.onnx --loss-fn mse --optimizer sgd --dtype fp32 -o ours.json").ok();
    let ours = Program::load(sandbox.path("ours.json")).unwrap().main.ops;
    // Two layers of a block read one input, so only the weight tells their gradient ops apart.
    for ops in [ours, ops("main.pdmodel"), ops("main.json")] {
        let of_kind =
            |kind: &'static str| ops.iter().filter(move |op| op.kind == kind && op.module().is_some());
        assert_eq!(of_kind("matmul_v2_grad").count(), of_kind("matmul_v2").count());
        assert!(of_kind("matmul_v2").count() >= 4);
        for gradient in of_kind("matmul_v2_grad") {
            let forward =
                of_kind("matmul_v2").find(|op| op.inputs.get("Y") == gradient.inputs.get("Y")).unwrap();
            assert_eq!((gradient.module(), gradient.source()), (forward.module(), forward.source()));
        }
    }
    let plain = ops("main.pdmodel").into_iter().find(|op| op.role == Role::Backward && op.kind == "scale");
    assert!(plain.unwrap().source().unwrap().ends_with("* self.gain"));
}

/// The ONNX nodes that a pattern decides.
fn selected(sandbox: &Sandbox, pattern: &str) -> BTreeSet<String> {
    let outcome = sandbox.run(&format!("rewrite dynamo.onnx -o half.onnx --keep-fp32 {pattern} --json")).ok();
    let report = outcome.lines().remove(0);
    let chosen = report["decisions"].as_array().unwrap().iter();
    let chosen = chosen.filter(|decision| decision["reason"].to_string().contains(pattern));
    chosen.map(|decision| decision["node"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn a_pattern_falls_to_modules_only_if_no_op_has_such_a_label() {
    let (sandbox, ops) = (Sandbox::with("places"), ops("dynamo.onnx"));
    let nodes = |test: &dyn Fn(&Op, &str) -> bool| {
        let those = ops.iter().filter(|op| test(op, op.module().unwrap_or_default()));
        let nodes = BTreeSet::from_iter(those.filter_map(|op| op.node.clone()));
        assert!(!nodes.is_empty());
        nodes
    };
    assert_eq!(selected(&sandbox, "blocks.1"), nodes(&|_, module| module.starts_with("blocks.1")));
    assert_eq!(selected(&sandbox, "blocks.*.up"), nodes(&|_, module| module.contains(".up.")));
    // The modules `blocks.0.mlp.parts.down` and `blocks.1.mlp.parts.down` end in `n` too.
    let labelled = |op: &Op| op.outputs.names().any(|name| name.ends_with('n')) || op.kind.ends_with('n');
    assert_eq!(selected(&sandbox, "*n"), nodes(&|op, _| labelled(op)));
    assert_eq!(selected(&sandbox, "module:*n"), nodes(&|_, module| module.ends_with("down")));

    let refused = |arguments: &str, phrase: &str| _ = sandbox.run(arguments).exits(1, &[phrase]);
    refused("rewrite dynamo.onnx -o half.onnx --keep-fp32 module:tanh", "the module of no");
    refused("rewrite dynamo.onnx -o half.onnx --keep-fp32 blocks.1.ml", "did you mean `blocks.1.mlp`");
    let bare = Sandbox::with("../../ir-examples/audit");
    bare.run("rewrite forward_overflow.json -o half.json --keep-fp32 module:a")
        .exits(1, &["names no modules"]);
}

#[test]
fn keeping_the_module_at_fault_in_fp32_cures_it() {
    let sandbox = Sandbox::with("places");
    for (program, module) in [("dynamo.onnx", "blocks.1"), (PADDLE, "net_1"), (PIR, "Block_1")] {
        let passes = |module: &str| {
            let outcome =
                sandbox.run(&format!("audit {program} {AUDIT} --tolerance 0.3 --keep-fp32 {module}"));
            outcome.code == Some(0)
        };
        assert!(passes(module), "{program}");
        assert!(!passes(&module.replace("_1", "").replace(".1", ".0")), "{program}");
    }
}

#[test]
fn a_checkpoint_resumes_whatever_the_labels_say() {
    let sandbox = Sandbox::with("places");
    sandbox.run(&format!("convert {PADDLE} -o native.json")).ok();
    let text = String::from_utf8(sandbox.read("native.json")).unwrap();
    sandbox.write("moved.json", text.replace("places.py:2", "moved.py:9").replace("net_1.", "other."));
    assert_ne!(sandbox.read("moved.json"), text.as_bytes());
    let run = "--synthetic --device cpu --dtype fp32";
    sandbox.run(&format!("run native.json {run} --steps 1 --checkpoint saved.safetensors")).ok();
    sandbox.run(&format!("run moved.json {run} --steps 2 --resume saved.safetensors")).ok();
}

#[test]
fn the_page_opens_the_module_at_fault_and_keeps_labels_as_text() {
    let sandbox = Sandbox::with("places");
    sandbox.run("convert dynamo.onnx -o native.json").ok();
    let text = String::from_utf8(sandbox.read("native.json")).unwrap();
    sandbox
        .write("native.json", text.replace("blocks.1.mlp\"", "blocks.1.<img>\"").replace("h * h", "<img>"));
    sandbox.run(&format!("audit native.json {AUDIT} --html audit.html"));
    let page = String::from_utf8(sandbox.read("audit.html")).unwrap();
    let bad = page.split("class=\"row bad\"").skip(1).map(|row| row.split('"').nth(3).unwrap());
    assert_eq!(Vec::from_iter(bad), ["the model", "blocks", "blocks.1", "blocks.1.&lt;img&gt;"]);
    assert!(!page.contains("<img") && page.contains("\nin blocks.1.&lt;img&gt;\nplaces.py:25: return"));
    assert!(page.contains("<small>blocks.1.&lt;img&gt;</small>"));
}
