//! The search for a policy: what it holds out, how it generalises, and how it stores weights.

use serde_json::{Value, json};

use crate::support::{Sandbox, assert_close, floats, number, relative_error};

const AUDIT: &str = "audit net.json --data x.safetensors --batch-size 1 --device cpu";

fn op(kind: &str, x: &str, y: &str, out: &str) -> Value {
    json!({"type": kind, "inputs": {"X": [x], "Y": [y]}, "outputs": {"Out": [out]}})
}

/// A program from rows `x` of two numbers to `out`. Each weight has two rows.
fn net(weights: &[(&str, &[f32])], ops: &[Value]) -> Sandbox {
    let shape = |values: &[f32]| [2, values.len() / 2];
    let mut vars = vec![json!({"name": "x", "kind": "data", "dtype": "fp32", "shape": [-1, 2]})];
    let mut startup = Vec::new();
    for &(name, values) in weights {
        vars.push(json!({"name": name, "kind": "param", "dtype": "fp32", "shape": shape(values)}));
        let attrs = json!({"shape": shape(values), "fp32_values": values});
        startup.push(json!({"type": "assign_value", "outputs": {"Out": [name]}, "attrs": attrs}));
    }
    let program = json!({"format": "halfpass", "version": 2, "outputs": ["out"],
        "main": {"vars": vars, "ops": ops}, "startup": {"ops": startup}});
    let sandbox = Sandbox::new();
    sandbox.write("net.json", program.to_string());
    sandbox
}

fn feed(sandbox: &Sandbox, rows: &[[f32; 2]]) {
    sandbox.write_tensors("x.safetensors", [("x", floats(&[rows.len(), 2], rows.as_flattened()))]);
}

/// The summary of a search on these rows, a batch each.
fn cure(sandbox: &Sandbox, rows: &[[f32; 2]]) -> Value {
    feed(sandbox, rows);
    sandbox.run(&format!("{AUDIT} --policy-out policy.json --json")).ok().summary()
}

/// The error of a real fp16 run on one row.
fn error_on(sandbox: &Sandbox, row: [f32; 2], flags: &str) -> f64 {
    feed(sandbox, &[row]);
    let run = "run net.json --data x.safetensors --batch-size 1 --device cpu --fetch out --json";
    let out = |flags: &str| sandbox.run(&format!("{run} {flags}")).ok().fetched("out").remove(0);
    relative_error(&out(&format!("--dtype fp16 {flags}")), &out(""))
}

/// A large first number overflows `a`, and a large second one `b`.
fn two_branches() -> Sandbox {
    let relu = |x: &str, out: &str| json!({"type": "relu", "inputs": {"X": [x]}, "outputs": {"Out": [out]}});
    let ops = [
        op("matmul_v2", "x", "u", "a"),
        op("matmul_v2", "x", "v", "b"),
        relu("b", "positive"),
        op("elementwise_add", "a", "positive", "out"),
    ];
    net(&[("u", &[100.1, 0.0, 0.0, 0.0]), ("v", &[0.0, 0.0, 0.0, 100.1])], &ops)
}

#[test]
fn the_last_batches_are_held_out_and_their_error_is_reported() {
    let sandbox = two_branches();
    let seen = [[900.0, 1.0], [800.0, 1.0], [700.0, 1.0]];
    let alone = cure(&sandbox, &seen[..1])["policy"].take();
    let last = [0.3, 30.7];
    let policy = cure(&sandbox, &[&seen[..], &[last]].concat())["policy"].take();
    assert_eq!([&policy["added"], &alone["added"]], [&json!(["a", "out"]); 2]);
    assert_eq!(policy["held_out_batches"], 1);
    sandbox
        .run(&format!("{AUDIT} --policy-out policy.json"))
        .ok()
        .prints(&["1 batch that the search did not see"]);
    let error = error_on(&sandbox, last, "--policy policy.json");
    assert_close(&[number(&policy["held_out_error"]) / error], &[1.0], 1e-2, "held-out error");
}

#[test]
fn a_single_batch_is_cured_with_nothing_held_out_however_often_it_comes() {
    let sandbox = two_branches();
    for rows in [1, 4] {
        let policy = cure(&sandbox, &vec![[900.0, 1.0]; rows])["policy"].take();
        assert_eq!([&policy["held_out_batches"], &policy["held_out_error"]], [&json!(0), &Value::Null]);
    }
    sandbox.run(&format!("{AUDIT} --policy-out policy.json")).ok().prints(&["nothing was held out"]);
}

#[test]
fn held_out_batches_that_fail_are_taken_in_and_the_report_says_so() {
    let sandbox = two_branches();
    let policy = cure(&sandbox, &[[900.0, 1.0], [1.0, 900.0]])["policy"].take();
    assert_eq!([&policy["held_out_error"], &policy["failed_held_out_error"]], [&Value::Null, &json!("inf")]);
    sandbox.run(&format!("{AUDIT} --policy-out policy.json")).ok().prints(&["a first policy failed"]);
    assert!(error_on(&sandbox, [1.0, 900.0], "--policy policy.json") < 1e-2);
}

#[test]
fn held_out_batches_that_come_near_the_limit_are_taken_in_too() {
    let sandbox = two_branches();
    let policy = cure(&sandbox, &[[1.0, 1.0], [1.0, 300.0]])["policy"].take();
    assert_eq!([&policy["held_out_batches"], &policy["held_out_near_limit"]], [&json!(0), &json!(true)]);
    sandbox.run(&format!("{AUDIT} --policy-out policy.json")).ok().prints(&["a value near the limit"]);
    assert!(error_on(&sandbox, [1.0, 900.0], "--policy policy.json") < 1e-2);
}

#[test]
fn what_overflows_in_one_block_is_kept_in_all_where_it_stands_out() {
    let mut ops = Vec::new();
    for block in 0..12 {
        let weight = [(3, "loud"), (7, "latent")].iter().find(|it| it.0 == block).map_or("quiet", |it| it.1);
        let before = if block == 0 { "x".to_owned() } else { format!("sum{}", block - 1) };
        let (term, sum) =
            (format!("term{block}"), if block == 11 { "out".into() } else { format!("sum{block}") });
        ops.extend([op("matmul_v2", "x", weight, &term), op("elementwise_add", &before, &term, &sum)]);
    }
    let weights: [(&str, &[f32]); 3] = [
        ("quiet", &[0.1, 0.0, 0.0, 0.001]),
        ("loud", &[900.0, 0.0, 0.0, 0.0]),
        ("latent", &[0.0, 0.0, 0.0, 900.0]),
    ];
    let sandbox = net(&weights, &ops);
    let summary = cure(&sandbox, &[[100.0, 1.0]]);
    assert_eq!(summary["policy"]["added"], json!(["elementwise_add", "term3", "term7"]));
    assert_close(&[number(&summary["half_flops"])], &[10.0 / 12.0], 1e-9, "half FLOPs");
    assert!(error_on(&sandbox, [1.0, 100.0], "--policy policy.json") < 1e-2);
}

#[test]
fn paddles_paths_do_not_join_layers_that_play_different_parts() {
    for modules in [["Block_1.Linear_1", "Block_1.Linear_2", "Block_1.Linear_3"], ["net"; 3]] {
        let relu = json!({"type": "relu", "inputs": {"X": ["plain"]}, "outputs": {"Out": ["h"]}});
        let mut ops = vec![op("matmul_v2", "x", "one", "plain"), relu, op("matmul_v2", "h", "ten", "more")];
        ops.push(op("matmul_v2", "more", "loud", "out"));
        for (at, module) in [0, 2, 3].into_iter().zip(modules) {
            (ops[at]["module"], ops[at]["origin"]) = (module.into(), "paddle".into());
        }
        let diagonal = |value| [value, 0.0, 0.0, value];
        let weights = [("one", &diagonal(1.0)[..]), ("ten", &diagonal(10.0)), ("loud", &diagonal(900.0))];
        let summary = cure(&net(&weights, &ops), &[[100.0, 1.0]]);
        assert_close(&[number(&summary["half_flops"])], &[2.0 / 3.0], 1e-9, modules[0]);
    }
}

#[test]
fn a_cheap_first_layer_is_kept_for_data_that_it_mostly_rejects() {
    let wide = [500.0; 600];
    let copy = json!({"type": "assign", "inputs": {"X": ["edge"]}, "outputs": {"Out": ["filter"]}});
    let ops = [copy, op("matmul_v2", "x", "filter", "edges"), op("matmul_v2", "edges", "wide", "out")];
    let sandbox = net(&[("edge", &[1.0, 0.0, -1.0, 0.0]), ("wide", &wide)], &ops);
    let policy = cure(&sandbox, &[[200.0, 0.0]])["policy"].take();
    assert_eq!([&policy["added"], &policy["added_half"]], [&json!(["matmul_v2"]), &json!(["weight:out"])]);
    assert!(error_on(&sandbox, [1000.2, 1000.0], "--keep-fp32 out") > 0.5);
    assert!(error_on(&sandbox, [1000.2, 1000.0], "--policy policy.json") < 1e-2);
}

/// `h` overflows. `out` is a small difference of two of its multiples, which rounding `close` wipes out.
fn two_weights() -> Sandbox {
    let ops = [op("matmul_v2", "x", "large", "h"), op("matmul_v2", "h", "close", "out")];
    net(&[("large", &[100.1, 100.1, 0.0, 0.0]), ("close", &[1.0002, 0.0, -1.0, 0.0])], &ops)
}

#[test]
fn an_op_in_fp32_reads_a_half_weight_unless_its_rounding_is_the_fault() {
    let sandbox = two_weights();
    let policy = cure(&sandbox, &[[900.0, 1.0]])["policy"].take();
    assert_eq!(sandbox.read_json("policy.json")["half"], json!(["weight:h"]));
    assert_close(&[number(&policy["half_weights"])], &[1.0 / 3.0], 1e-9, "8 bytes of 24");
    sandbox.run(&format!("{AUDIT} --policy-out policy.json")).ok().prints(&["half weights, by weight:h"]);
    assert!((1e-5..1e-2).contains(&error_on(&sandbox, [700.0, 1.0], "--policy policy.json")));
}

#[test]
fn a_weight_pattern_names_a_weight_or_its_reader_and_yields_to_fp32() {
    let sandbox = two_weights();
    let error = |fp32: &[&str], half: &[&str], flags: &str| {
        sandbox.write("policy.json", json!({"version": 1, "fp32": fp32, "half": half}).to_string());
        error_on(&sandbox, [1.0, 1.0], &format!("--policy policy.json {flags}"))
    };
    assert_eq!(error(&["*"], &[], ""), 0.0);
    assert_eq!(error(&["*"], &["*"], ""), 0.0);
    for pattern in ["weight:close", "weight:out", "weight:*"] {
        assert_eq!(error(&["*"], &[pattern], ""), 1.0, "{pattern}");
        assert_eq!(error(&["*", "weight:*"], &[pattern], ""), 0.0);
        assert_eq!(error(&[], &[pattern], "--keep-fp32 *"), 0.0);
        assert_eq!(error(&["*"], &[pattern], "--level o1"), 0.0);
    }
    sandbox.run(&format!("{AUDIT} --policy policy.json --policy-out new.json")).exits(1, &["`weight:*`"]);
    sandbox.run("rewrite net.json --keep-half weight:clos -o half.json").exits(1, &["no weight", "close"]);
}

#[test]
fn an_onnx_model_is_cured_by_modules_and_its_file_keeps_half_weights() {
    let sandbox = Sandbox::with("places");
    let audit = "audit dynamo.onnx --synthetic --device cpu --json";
    let summary = sandbox.run(&format!("{audit} --policy-out policy.json")).ok().summary();
    let mut policy = sandbox.read_json("policy.json");
    assert!(policy["fp32"].as_array().unwrap().len() <= 4, "{policy}");
    assert!(policy["fp32"].to_string().contains("module:blocks.1.mlp.parts.down"), "{policy}");
    let bytes = |policy: &Value| {
        sandbox.write("policy.json", policy.to_string());
        let rewrite = sandbox.run("rewrite dynamo.onnx --policy policy.json -o half.onnx --json").ok();
        number(&rewrite.lines()[0]["state_bytes_after"])
    };
    let with = bytes(&policy);
    let run = |model: &str| {
        let run = format!("run {model} --synthetic --device cpu --fetch sigmoid_3 --json");
        sandbox.run(&run).ok().fetched("sigmoid_3").remove(0)
    };
    assert!(relative_error(&run("half.onnx"), &run("dynamo.onnx")) < 1e-2 && summary["passed"] == true);
    policy["half"] = json!([]);
    assert!(with + 32.0 <= bytes(&policy), "a 4 x 4 weight is half");
}
