//! The programs in `examples/` carry their own tests, which run here to save linking three more binaries.

#![allow(dead_code, reason = "nothing calls their `main`")]

#[path = "../../examples/master_weights.rs"]
mod master_weights;
#[cfg(feature = "cli")]
#[path = "../../examples/own_batches.rs"]
mod own_batches;
#[path = "../../examples/pipeline.rs"]
mod pipeline;
#[cfg(feature = "run")]
#[path = "../../examples/train.rs"]
mod train;

#[cfg(feature = "cli")]
#[test]
fn own_batches_and_a_scheduler_resume_bit_for_bit_and_give_the_commands_numbers() {
    use own_batches::{DIGITS, MODEL, audit_at, train};

    let sandbox = crate::support::Sandbox::new();
    let (straight, resumed) = (sandbox.path("straight"), sandbox.path("resumed"));
    let steps = train(&straight, None).unwrap();
    let halves = [Some(13), None].map(|stop| train(&resumed, stop).unwrap());
    assert_eq!((halves[0].len(), halves.concat()), (13, steps.clone()));
    assert_eq!(sandbox.read("resumed"), sandbox.read("straight"));

    std::fs::copy(MODEL, sandbox.path("model.json")).unwrap();
    std::fs::copy(DIGITS, sandbox.path("digits.safetensors")).unwrap();
    let flags = "model.json --optimizer momentum --lr 0.03125 --dtype bf16 --data digits.safetensors --batch-size 16 \
                 --device cpu --json";
    let run = sandbox.run(&format!("run {flags} --lr-schedule linear:32 --steps 32")).ok();
    assert_eq!(serde_json::json!(run.steps()), serde_json::json!(steps));

    let report = audit_at(halfpass::Checkpoint::read(&resumed).unwrap()).unwrap();
    let audit =
        sandbox.run(&format!("audit {flags} --resume resumed --steps 2")).exits((!report.passed).into(), &[]);
    assert_eq!(serde_json::json!(audit.lines()), serde_json::json!(report));
    assert!(report.error > 0.0 && report.modes[0].gradient_error.is_some());
}
