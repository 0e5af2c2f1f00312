//! Segmentation models against Paddle. `tests/paddle/unet.py` makes them.

use halfpass::Program;
use serde_json::Value;

use crate::cli::paddle_cases::trains_like_paddle;
use crate::judge::PaddleChecks;
use crate::support::{Sandbox, assert_close, fixture, number};

const UNET: &str = "vision/unet";
const WARPER: &str = "vision/warper";

#[test]
fn a_unet_trains_like_paddle() {
    trains_like_paddle(UNET, "cpu");
}

#[test]
fn samplers_volumes_and_scales_from_variables_train_like_paddle() {
    trains_like_paddle(WARPER, "cpu");
}

#[test]
#[ignore = "needs CUDA"]
fn both_train_like_paddle_on_cuda() {
    for case in [UNET, WARPER] {
        trains_like_paddle(case, "cuda");
    }
}

fn losses(report: &Value) -> Vec<f64> {
    report["losses"].as_array().unwrap().iter().map(number).collect()
}

#[test]
#[ignore = "needs Paddle"]
fn paddle_trains_the_rewritten_unet() {
    let (sandbox, folder) = (Sandbox::with(UNET), fixture(UNET));
    let flags = "--dtype fp16 --loss-scale 128 --target paddle";
    sandbox.run(&format!("rewrite main.pdmodel --startup startup.pdmodel {flags} -o half.json")).ok();
    let (mut checks, program) = (PaddleChecks::new(), Program::load(sandbox.path("half.json")).unwrap());
    checks.add(UNET, &program, &["--run", folder.to_str().unwrap(), "--emulate"]);
    let expected = losses(&serde_json::from_slice(&sandbox.read("expected.json")).unwrap());
    assert_close(&losses(&checks.accepted()[0].1), &expected, 5e-3, UNET);
}
