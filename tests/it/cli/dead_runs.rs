//! Skipped steps, and runs that only skip.

use serde_json::json;

use super::{ONE, sandbox, write_x};

#[test]
fn a_skipped_step_names_its_gradients_and_the_old_and_new_scale() {
    let sandbox = sandbox();
    write_x(&sandbox, "rows.safetensors", &[1.0, f32::INFINITY, 1.0]);
    let run = "run one.json --optimizer sgd --lr 0.125 --dtype fp16 --init-scale 1024 --data rows.safetensors \
               --batch-size 1 --device cpu";
    let outcome = sandbox.run(&format!("{run} --fetch w --json")).ok();
    let skipped = &outcome.steps()[1];
    assert_eq!([&skipped["skipped"], &skipped["loss"]], [&json!(true), &json!("inf")]);
    assert_eq!(skipped["non_finite"], json!(["w@GRAD"]));
    assert_eq!(outcome.column("loss_scale"), [1024.0, 512.0, 512.0]);
    assert_eq!(outcome.fetched("w"), [[0.875], [0.875], [0.75]]);
    assert_eq!(outcome.summary(), json!({"device": "cpu", "applied": 2, "skipped": 1, "updates": 2}));
    sandbox.run(run).exits(0, &["step 1 skipped: w@GRAD", "1024 -> 512"]).prints(&["2 applied, 1 skipped"]);
}

fn each_cause_is_diagnosed(device: &str) {
    let sandbox = sandbox();
    let run = |program: &str, x: f32, flags: &str| {
        write_x(&sandbox, "rows.safetensors", &[x]);
        let common = format!("--optimizer sgd --data rows.safetensors --steps 3 --json --device {device}");
        sandbox.run(&format!("run {program} {common} {flags}"))
    };
    let dead = run("square.json", 300.0, "--dtype fp16");
    let dead =
        dead.exits(1, &["all 3 steps were skipped", "forward overflow", "cannot help", "matmul_v2 -> y"]);
    assert_eq!(dead.summary()["applied"], 0);
    run("one.json", 4.0, "--dtype fp16 --loss-scale 32768")
        .exits(1, &["scale too high", "matmul_v2_grad -> w@GRAD", "to 8192 work"]);
    for dtype in ["fp16", "bf16"] {
        run("one.json", f32::NAN, &format!("--dtype {dtype}"))
            .exits(1, &["bad data", "row 0 of `x` holds NaN"]);
    }

    // The square root has an infinite slope at 0.
    sandbox.write(
        "root.json",
        String::from_utf8(sandbox.read("square.json")).unwrap().replace("square", "sqrt"),
    );
    run("root.json", 0.0, "--dtype fp16").exits(1, &["not finite even in fp32", "sqrt_grad"]);
    sandbox.write_tensors("w.safetensors", [("w", crate::support::floats(&[1, 1], &[1e6]))]);
    run("square.json", 1.0, "--dtype fp16 --weights w.safetensors")
        .exits(1, &["forward overflow", "matmul_v2 -> y, on w"]);
}

#[test]
fn each_cause_is_diagnosed_on_the_cpu() {
    each_cause_is_diagnosed("cpu");
}

#[test]
#[ignore = "needs CUDA"]
fn each_cause_is_diagnosed_on_cuda() {
    each_cause_is_diagnosed("cuda");
}

#[test]
fn a_hundred_skips_in_a_row_end_the_run_and_the_scale_stays_above_zero() {
    let sandbox = sandbox();
    let mut rows = vec![f32::NAN; 300];
    (rows[0], rows[100]) = (1.0, 1.0);
    write_x(&sandbox, "rows.safetensors", &rows);
    let outcome = sandbox.run(&format!("{ONE} --dtype fp16 --data rows.safetensors --save out.safetensors"));
    let outcome = outcome.exits(1, &["100 steps in a row", "row 200 of `x`"]);
    assert_eq!(outcome.summary(), json!({"device": "cpu", "applied": 2, "skipped": 199, "updates": 2}));
    assert_eq!(outcome.column("loss_scale")[200], 2f64.powi(-14));
    assert!(!sandbox.path("out.safetensors").exists());
}

#[test]
fn an_infinite_loss_with_finite_gradients_is_explained() {
    let sandbox = sandbox();
    write_x(&sandbox, "rows.safetensors", &[300.0]);
    sandbox.write_tensors("w.safetensors", [("w", crate::support::floats(&[1, 1], &[300.0]))]);
    let run = format!("{ONE} --dtype fp16 --loss-scale 1 --data rows.safetensors --weights w.safetensors");
    sandbox.run(&run).exits(0, &["the loss is inf in step 0", "forward overflow", "matmul_v2 -> y"]);
}
