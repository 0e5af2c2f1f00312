//! What Paddle's everyday API puts in a program: sizes in variables, sparse gradients and odd declarations.

use halfpass::Program;
use serde_json::{Value, json};

use super::paddle_cases::trains_like_paddle;
use crate::judge::PaddleChecks;
use crate::support::{Sandbox, assert_close, fixture, floats, ints, numbers};

const PROGRAM: &str = "main.pdmodel --startup startup.pdmodel";
const CASES: [&str; 3] = ["ordinary/sized", "ordinary/sparse", "ordinary/instance_norm"];

fn losses(report: &Value) -> Vec<f64> {
    numbers(&report["losses"])
}

fn paddles_losses(sandbox: &Sandbox) -> Vec<f64> {
    losses(&sandbox.read_json("expected.json"))
}

#[test]
fn sizes_may_come_from_shapes() {
    trains_like_paddle("ordinary/sized", "cpu");
}

#[test]
#[ignore = "needs CUDA"]
fn sizes_may_come_from_shapes_on_cuda() {
    trains_like_paddle("ordinary/sized", "cuda");
}

#[test]
fn sparse_gradients_are_unscaled() {
    let sandbox = Sandbox::with("ordinary/sparse");
    let data = "--weights init.safetensors --data feed.safetensors --batch-size 4 --device cpu --json";
    let half = sandbox.run(&format!("run {PROGRAM} {data} --dtype fp16 --loss-scale 128")).ok();
    assert_close(&half.column("loss"), &paddles_losses(&sandbox), 2e-3, "fp16");
}

#[test]
fn a_gradient_that_must_stay_sparse_refuses_a_loss_scale() {
    let sandbox = Sandbox::with("ordinary/sparse");
    let mut program =
        Program::load_with_startup(sandbox.path("main.pdmodel"), sandbox.path("startup.pdmodel")).unwrap();
    program.main.ops.last_mut().unwrap().attrs.set("lazy_mode", true);
    program.save(sandbox.path("lazy.json")).unwrap();
    sandbox.run("rewrite lazy.json -o half.json").exits(1, &["embedding_0.w_0@GRAD", "sparse=True"]);
    sandbox.run("rewrite lazy.json --dtype bf16 -o half.json").ok();
}

#[test]
fn json_keeps_every_byte() {
    for case in CASES {
        let sandbox = Sandbox::with(case);
        sandbox.run(&format!("convert {PROGRAM} -o net.json")).ok();
        sandbox.run("convert net.json -o again.pdmodel --startup-out init.pdmodel").ok();
        assert!(sandbox.read("again.pdmodel") == sandbox.read("main.pdmodel"), "{case}");
    }
}

#[test]
#[ignore = "needs Paddle"]
fn paddle_trains_the_rewrites() {
    paddle_trains_rewrites_of(&CASES);
}

pub fn paddle_trains_rewrites_of(cases: &[&str]) {
    let (mut checks, mut expected) = (PaddleChecks::new(), Vec::new());
    for &case in cases {
        let sandbox = Sandbox::with(case);
        sandbox
            .run(&format!("rewrite {PROGRAM} --dtype fp16 --loss-scale 128 --target paddle -o half.json"))
            .ok();
        let (program, folder) = (Program::load(sandbox.path("half.json")).unwrap(), fixture(case));
        checks.add(case, &program, &["--run", folder.to_str().unwrap(), "--emulate"]);
        expected.push(paddles_losses(&sandbox));
    }
    for ((case, report), expected) in checks.accepted().iter().zip(expected) {
        assert_close(&losses(report), &expected, 5e-3, case);
    }
}

/// Counts from 0.5 to the variable `end`, which is data unless `ops` write it.
fn counting(ops: &[Value]) -> Sandbox {
    let fill = |name: &str, value: f64| json!({"type": "fill_constant", "outputs": {"Out": [name]}, "attrs": {"value": value}});
    let inputs = json!({"Start": ["start"], "End": ["end"], "Step": ["step"]});
    let range = json!({"type": "range", "inputs": inputs, "outputs": {"Out": ["y"]}});
    let ops = [ops, &[fill("start", 0.5), fill("step", 0.75), range]].concat();
    let vars = json!([
        {"name": "ids", "kind": "data", "dtype": "int64", "shape": [-1]},
        {"name": "x", "kind": "data", "dtype": "fp32", "shape": [-1]}]);
    let sandbox = Sandbox::new();
    let program = json!({"format": "halfpass", "version": 1, "main": {"vars": vars, "ops": ops}});
    sandbox.write("count.json", program.to_string());
    let data = [("ids", ints(&[3], &[0; 3])), ("x", floats(&[3], &[2.0; 3]))];
    sandbox.write_tensors("data.safetensors", data);
    sandbox
}

const COUNT: &str = "run count.json --data data.safetensors --batch-size 3 --device cpu --fetch y --json";

#[test]
fn a_range_follows_the_batch_size() {
    let size = json!({"type": "size", "inputs": {"Input": ["ids"]}, "outputs": {"Out": ["rows"]}});
    let cast = json!({"type": "cast", "inputs": {"X": ["rows"]}, "outputs": {"Out": ["end"]}});
    assert_eq!(counting(&[size, cast]).run(COUNT).ok().fetched("y"), [[0.5, 1.25, 2.0, 2.75]]);
}

#[test]
fn a_size_that_depends_on_data_is_refused() {
    let mean = json!({"type": "mean", "inputs": {"X": ["x"]}, "outputs": {"Out": ["end"]}});
    counting(&[mean]).run(COUNT).exits(1, &["range", "`end`", "depends on data"]);
}
