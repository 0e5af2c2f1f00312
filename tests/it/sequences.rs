//! Recurrent models, ONNX's losses and the adaptive optimizers, against Paddle and PyTorch.

use halfpass::{Amp, DType, LossScale, Program};
use serde_json::Value;

use crate::judge::{PaddleChecks, for_paddle};
use crate::support::{Sandbox, assert_close, fixture, floats, numbers};

const DATA: &str = "--weights init.safetensors --data feed.safetensors --json";
const HALVES: [(&str, f64); 2] = [("--dtype fp16 --init-scale 128", 2e-3), ("--dtype bf16", 2e-2)];

fn expected(sandbox: &Sandbox) -> Value {
    sandbox.read_json("expected.json")
}

fn losses(report: &Value) -> Vec<f64> {
    numbers(&report["losses"])
}

/// `run` gives these losses in fp32, and nearly in half precision.
fn gives_losses(sandbox: &Sandbox, run: &str, losses: &[f64]) {
    let exact = sandbox.run(&format!("{run} --export trained.safetensors")).ok().column("loss");
    assert_close(&exact, losses, 1e-5, run);
    for (flags, tolerance) in HALVES {
        let half = sandbox.run(&format!("{run} {flags}")).ok();
        assert_close(&half.column("loss"), losses, tolerance, &format!("{run} {flags}"));
        assert_ne!(half.column("loss"), exact, "{flags} must round");
        assert_eq!(half.summary()["applied"], losses.len());
    }
}

fn recurrent_models_train(device: &str) {
    for model in ["sequences/tagger", "sequences/crnn"] {
        let (sandbox, program) = (Sandbox::with(model), "main.pdmodel --startup startup.pdmodel");
        let run = format!("run {program} {DATA} --batch-size 4 --device {device}");
        gives_losses(&sandbox, &run, &losses(&expected(&sandbox)));
        let ours = sandbox.read_tensors("trained.safetensors");
        for (name, theirs) in sandbox.read_tensors("final.safetensors") {
            let errors = ours[&name].to_f64().into_iter().zip(theirs.to_f64()).map(|(a, b)| (a - b).abs());
            assert!(errors.into_iter().all(|error| error < 1e-4), "{model}: {name}");
        }
        assert_eq!(sandbox.run(&format!("rewrite {program} --json")).ok().lines()[0]["half_flops"], 1.0);
    }
}

#[test]
fn a_tagger_and_a_crnn_train_like_paddle() {
    recurrent_models_train("cpu");
}

#[test]
#[ignore = "needs CUDA"]
fn a_tagger_and_a_crnn_train_like_paddle_on_cuda() {
    recurrent_models_train("cuda");
}

#[test]
#[ignore = "needs Paddle"]
fn paddle_trains_the_rewrites() {
    let (mut checks, mut references) = (PaddleChecks::new(), Vec::new());
    for model in ["sequences/tagger", "sequences/crnn"] {
        let folder = fixture(model);
        let mut program =
            Program::load_with_startup(folder.join("main.pdmodel"), folder.join("startup.pdmodel")).unwrap();
        let mut amp = for_paddle(Amp::new(DType::Fp16));
        amp.loss_scale = Some(LossScale::Static(128.0));
        amp.apply(&mut program).unwrap();
        checks.add(model, &program, &["--run", folder.to_str().unwrap(), "--emulate"]);
        references.push(losses(&expected(&Sandbox::with(model))));
    }
    for ((model, report), reference) in checks.accepted().iter().zip(references) {
        assert_close(&losses(report), &reference, 5e-3, model);
    }
}

#[test]
fn exports_of_torchs_layers_train_like_torch() {
    for model in ["sequences/torch_lstm", "sequences/torch_gru"] {
        let sandbox = Sandbox::with(model);
        let flags =
            "--data feed.safetensors --add-loss cross-entropy --optimizer sgd --lr 0.5 --batch-size 3";
        let run = format!("run model.onnx {flags} --device cpu --json");
        gives_losses(&sandbox, &run, &losses(&expected(&sandbox)));
        sandbox.run("convert model.onnx -o model.pdmodel").ok();
    }
}

#[test]
fn a_model_with_its_own_loss_node_trains_like_torch() {
    let run =
        "run own_ce.onnx --data own_ce.safetensors --loss loss --optimizer sgd --lr 0.5 --steps 3 --json";
    let outcome = Sandbox::with("sequences/faults").run(run).ok();
    assert_close(&outcome.column("loss"), &[1.499264, 0.647482, 0.386275], 1e-5, "own_ce");
}

#[test]
fn an_einsum_of_integers_keeps_their_dtype() {
    let run = "run einsum_int32_sum.onnx --data einsum_int32_sum.safetensors --json";
    assert_eq!(Sandbox::with("sequences/faults").run(run).ok().fetched("y"), [[4.0, 8.0]]);
}

/// The command that adds an optimizer to the forward pass of the regression.
fn added(optimizer: &str) -> String {
    format!(
        "run forward.pdmodel --startup forward_startup.pdmodel --loss mean_0.tmp_0 --device cpu --json \
         --weights init.safetensors --optimizer {optimizer} --lr 0.05 --clip-norm 1"
    )
}

/// Each way to train the regression with a new optimizer: in Paddle's program, and added by flags.
fn optimizer_runs() -> Vec<String> {
    let names = ["rmsprop", "adagrad", "adadelta", "adamax", "lamb"];
    let own = |name| {
        format!(
            "run {name}.pdmodel --startup {name}_startup.pdmodel --weights init.safetensors --device cpu --json"
        )
    };
    names.map(own).into_iter().chain(names.map(added)).chain([added("amsgrad")]).collect()
}

#[test]
fn optimizers_move_like_paddles_in_its_programs_and_by_flags() {
    let sandbox = Sandbox::with("sequences/optimizers");
    for (name, case) in expected(&sandbox).as_object().unwrap() {
        let own = format!("run {name}.pdmodel --startup {name}_startup.pdmodel {DATA} --device cpu");
        let by_flags = format!("{} {} --data feed.safetensors", added(name), case["flags"].as_str().unwrap());
        for run in [own, by_flags] {
            gives_losses(&sandbox, &format!("{run} --batch-size 4"), &losses(case));
        }
    }
}

#[test]
fn amsgrad_remembers_a_large_gradient() {
    let sandbox = Sandbox::with("cli");
    sandbox.write_tensors("x.safetensors", [("x", floats(&[2, 1], &[4.0, 0.0]))]);
    let flags = "--optimizer amsgrad --lr 0.25 --betas 0.5,0.5 --data x.safetensors --batch-size 1";
    let outcome = sandbox.run(&format!("run one.json {flags} --fetch w --device cpu --json")).ok();
    // The moments are 2 and 8, then 1 and 4, of which the 8 is kept.
    let second_step = 0.25 * (1.0 / 0.75) / (8.0f64 / 0.75).sqrt();
    assert_close(&outcome.fetched("w").concat(), &[0.75, 0.75 - second_step], 1e-6, "w");
}

#[test]
fn a_skipped_step_leaves_no_trace_in_any_optimizer() {
    let sandbox = Sandbox::with("sequences/optimizers");
    let write = |file: &str, x: &[f32]| {
        let rows = x.len() / 3;
        sandbox.write_tensors(
            file,
            [("x", floats(&[rows, 3], x)), ("y", floats(&[rows, 2], &vec![1.0; 2 * rows]))],
        );
    };
    let (first, last) = ([0.5, -1.0, 0.25], [1.0, 0.5, -2.0]);
    write("clean.safetensors", &[first, last].concat());
    write("spoilt.safetensors", &[first, [1e9; 3], last].concat());
    for run in optimizer_runs() {
        let train = |data: &str, skips: usize| {
            let flags = "--batch-size 1 --dtype fp16 --loss-scale 16";
            let outcome = sandbox.run(&format!("{run} {flags} --data {data} --export w.safetensors")).ok();
            assert_eq!(outcome.summary()["skipped"], skips, "{run}");
            sandbox.read_tensors("w.safetensors")
        };
        assert_eq!(train("spoilt.safetensors", 1), train("clean.safetensors", 0), "{run}");
    }
}

#[test]
fn every_optimizer_accumulates_and_resumes() {
    let sandbox = Sandbox::with("sequences/optimizers");
    for run in optimizer_runs() {
        let weights = |flags: &str| {
            sandbox.run(&format!("{run} --data feed.safetensors {flags} --export w.safetensors")).ok();
            Vec::from_iter(sandbox.read_tensors("w.safetensors").values().flat_map(|it| it.to_f64()))
        };
        assert_close(&weights("--batch-size 2 --accumulate 2"), &weights("--batch-size 4"), 1e-4, &run);

        let half = "--batch-size 4 --dtype bf16";
        weights(&format!("{half} --steps 3 --checkpoint c.safetensors"));
        let straight = weights(&format!("{half} --steps 6"));
        let resume = run.replace("--weights init.safetensors", "--resume c.safetensors");
        sandbox
            .run(&format!("{resume} --data feed.safetensors {half} --steps 6 --export w.safetensors"))
            .ok();
        let resumed =
            Vec::from_iter(sandbox.read_tensors("w.safetensors").values().flat_map(|it| it.to_f64()));
        assert_eq!(resumed, straight, "{run}");
        std::fs::remove_file(sandbox.path("c.safetensors")).unwrap();
    }
}

#[test]
#[cfg(feature = "mpi")]
fn every_optimizer_trains_on_two_ranks_as_on_one() {
    let sandbox = Sandbox::with("sequences/optimizers");
    for run in optimizer_runs() {
        let run = format!("{run} --data feed.safetensors --batch-size 4");
        let alone = sandbox.run(&run).ok().column("loss");
        assert_close(&sandbox.on_ranks(2, &run).in_step().column("loss"), &alone, 1e-4, &run);
    }
}

#[test]
fn a_flag_that_an_optimizer_would_ignore_is_refused() {
    let sandbox = Sandbox::with("cli");
    for (optimizer, flag) in
        [("adam", "--rho"), ("adagrad", "--momentum"), ("lamb", "--rho"), ("sgd", "--epsilon")]
    {
        sandbox
            .run(&format!("run one.json --synthetic --optimizer {optimizer} {flag} 0.5"))
            .exits(2, &[flag, optimizer]);
    }
    sandbox.run("run one.json --synthetic --optimizer rmsprop --rho 1").exits(2, &["--rho", "below 1"]);
}
