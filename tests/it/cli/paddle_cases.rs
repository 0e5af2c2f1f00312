//! Programs that Paddle wrote, against the losses and weights that Paddle computed.

use serde_json::Value;

use crate::support::{Sandbox, assert_close, number};

/// Their true gradient is zero, so AdamW moves them by nothing but amplified rounding noise.
const KEY_BIASES: [&str; 2] = ["linear_1.b_0", "linear_8.b_0"];

pub fn trains_like_paddle(case: &str, device: &str) {
    let sandbox = Sandbox::with(case);
    let expected: Value = serde_json::from_slice(&sandbox.read("expected.json")).unwrap();
    let losses: Vec<f64> = expected["losses"].as_array().unwrap().iter().map(number).collect();
    let run = format!(
        "run main.pdmodel --startup startup.pdmodel --weights init.safetensors --data feed.safetensors \
         --batch-size {} --steps {} --device {device} --json",
        expected["batch"], expected["steps"]
    );

    let outcome = sandbox.run(&format!("{run} --export trained.safetensors")).ok();
    assert_close(&outcome.column("loss"), &losses, 1e-4, "fp32");
    assert_eq!(outcome.summary()["device"], device);
    let (ours, theirs) =
        (sandbox.read_tensors("trained.safetensors"), sandbox.read_tensors("final.safetensors"));
    assert!(ours.keys().eq(theirs.keys()), "{:?}", ours.keys());
    for (name, tensor) in
        theirs.iter().filter(|(name, _)| case != "paddle/encoder" || !KEY_BIASES.contains(&name.as_str()))
    {
        let errors = ours[name].to_f64().into_iter().zip(tensor.to_f64()).map(|(a, b)| (a - b).abs());
        assert_eq!(
            errors.filter(|error| error.is_nan() || *error > 1e-4).collect::<Vec<_>>(),
            [0.0; 0],
            "{name}"
        );
    }

    for (flags, tolerance) in [("--dtype fp16 --init-scale 128", 3e-2), ("--dtype bf16", 6e-2)] {
        let half = sandbox.run(&format!("{run} {flags}")).ok();
        assert_close(&half.column("loss"), &losses, tolerance, flags);
        assert_ne!(half.column("loss"), outcome.column("loss"), "{flags} must round");
        assert_eq!(half.summary()["applied"], expected["steps"]);
    }
}

macro_rules! cases {
    ($($case:ident),*) => {$(
        mod $case {
            #[test]
            fn on_the_cpu() {
                super::trains_like_paddle(concat!("paddle/", stringify!($case)), "cpu");
            }

            #[test]
            #[ignore = "needs CUDA"]
            fn on_cuda() {
                super::trains_like_paddle(concat!("paddle/", stringify!($case)), "cuda");
            }
        }
    )*};
}

cases!(linear, mlp, convbn, seedlm, encoder);

#[test]
fn an_inference_export_gives_paddles_output_before_and_after_the_rewrite() {
    let sandbox = Sandbox::with("paddle/inference");
    let expected = sandbox.read_tensors("output.safetensors").pop_first().unwrap().1.to_f64();
    let norm = |values: &[f64]| values.iter().map(|value| value * value).sum::<f64>().sqrt();
    sandbox.run("rewrite model.pdmodel -o half.pdmodel").ok();
    for (model, tolerance) in [("model.pdmodel", 1e-5), ("half.pdmodel", 1e-2)] {
        let outcome = sandbox.run(&format!("run {model} --data feed.safetensors --device cpu --json")).ok();
        let name = &halfpass::Program::load(sandbox.path(model)).unwrap().outputs[0];
        let output = outcome.fetched(name).concat();
        let errors: Vec<f64> = output.iter().zip(&expected).map(|(ours, theirs)| ours - theirs).collect();
        assert_eq!(output.len(), expected.len());
        assert!(norm(&errors) <= tolerance * norm(&expected), "{model}: {errors:?}");
    }
}

#[test]
fn a_written_rewrite_trains_exactly_like_one_made_on_the_fly() {
    let sandbox = Sandbox::with("paddle/convbn");
    let (source, amp) = ("main.pdmodel --startup startup.pdmodel", "--dtype fp16 --loss-scale 128");
    let rest =
        "--weights init.safetensors --data feed.safetensors --batch-size 16 --steps 3 --device cpu --json";
    let direct = sandbox.run(&format!("run {source} {amp} {rest}")).ok();
    sandbox.run(&format!("rewrite {source} {amp} -o half.json")).ok();
    sandbox.run(&format!("rewrite {source} {amp} -o half.pdmodel --startup-out init.pdmodel")).ok();
    for written in ["half.json", "half.pdmodel --startup init.pdmodel"] {
        assert_eq!(sandbox.run(&format!("run {written} {rest}")).ok().lines(), direct.lines(), "{written}");
    }
}

#[test]
fn an_export_holds_the_masters_under_the_original_names() {
    let sandbox = Sandbox::with("paddle/convbn");
    let run = "run main.pdmodel --startup startup.pdmodel --dtype fp16 --loss-scale 128 --device cpu \
               --weights init.safetensors --data feed.safetensors --batch-size 16 --steps 2";
    sandbox.run(&format!("{run} --save all.safetensors --export model.safetensors")).ok();
    let (all, exported) =
        (sandbox.read_tensors("all.safetensors"), sandbox.read_tensors("model.safetensors"));
    assert!(exported.keys().eq(sandbox.read_tensors("final.safetensors").keys()));
    let mut masters = 0;
    for (name, tensor) in &exported {
        let master = all.get(&format!("{name}.master"));
        masters += usize::from(master.is_some());
        assert_eq!(tensor.dtype(), halfpass::DType::Fp32);
        assert_eq!(tensor, master.unwrap_or(&all[name]), "{name}");
    }
    assert_eq!(masters, 8);

    // The inference model is the same network, so it takes the exported file as its own.
    std::fs::copy(crate::support::fixture("paddle/inference/model.pdmodel"), sandbox.path("model.pdmodel"))
        .unwrap();
    sandbox.run(&format!("{run} --export model.pdiparams")).ok();
    assert_eq!(halfpass::Program::load(sandbox.path("model.pdmodel")).unwrap().weights, exported);
}

#[test]
fn synthetic_ids_and_labels_are_in_range() {
    for case in ["mlp", "seedlm", "encoder"] {
        let sandbox = Sandbox::with(&format!("paddle/{case}"));
        let run = "run main.pdmodel --startup startup.pdmodel --synthetic --batch-size 9 --steps 6 --device cpu --json";
        let losses = sandbox.run(run).ok().column("loss");
        assert!(losses[5] < losses[0], "{case}: {losses:?}");
    }
}

#[test]
fn evaluation_uses_running_statistics_and_changes_nothing() {
    let sandbox = Sandbox::with("paddle/convbn");
    let run = "run main.pdmodel --startup startup.pdmodel --weights init.safetensors --device cpu --json";
    let evaluate = |batch: usize| {
        let outcome = sandbox.run(&format!("{run} --steps 0 --eval feed.safetensors --batch-size {batch}"));
        number(&outcome.ok().summary()["eval"]["loss"])
    };
    // Batch statistics would make the loss depend on the batch size.
    assert_close(&[evaluate(3), evaluate(50)], &[evaluate(128); 2], 1e-5, "loss");

    let train = format!("{run} --data feed.safetensors --batch-size 16 --steps 3");
    sandbox.run(&format!("{train} --save plain.safetensors")).ok();
    sandbox.run(&format!("{train} --eval feed.safetensors --eval-every 1 --save evaluated.safetensors")).ok();
    assert_eq!(sandbox.read("plain.safetensors"), sandbox.read("evaluated.safetensors"));
}
