//! What the binary asks of the CUDA driver, as the stand-in logs it, and how it copes with other machines.

#[cfg(target_os = "linux")]
mod cudnn;
mod libraries;
mod prefetch;

use serde_json::{Value, json};

use crate::support::{Outcome, Sandbox};

const LAYERS: usize = 40;

/// A chain of matrix products of many sizes.
fn chain() -> Sandbox {
    let width = |layer: usize| 3 + layer % 7 * 4 + layer % 2;
    let mut vars = vec![json!({"name": "x0", "kind": "data", "dtype": "fp32", "shape": [-1, width(0)]})];
    let (mut ops, mut startup) = (Vec::new(), Vec::new());
    for layer in 0..LAYERS {
        let (x, w, y) = (format!("x{layer}"), format!("w{layer}"), format!("x{}", layer + 1));
        let shape = [width(layer), width(layer + 1)];
        vars.push(json!({"name": w, "kind": "param", "dtype": "fp32", "shape": shape}));
        ops.push(json!({"type": "matmul_v2", "inputs": {"X": [x], "Y": [w]}, "outputs": {"Out": [y]}}));
        let attrs = json!({"shape": shape, "value": 1.0 / shape[0] as f64, "dtype": "fp32"});
        startup.push(json!({"type": "fill_constant", "outputs": {"Out": [w]}, "attrs": attrs}));
    }
    ops.push(json!({"type": "mean", "inputs": {"X": [format!("x{LAYERS}")]}, "outputs": {"Out": ["loss"]}}));
    let program = json!({
        "format": "halfpass", "version": 1, "loss": "loss",
        "main": {"vars": vars, "ops": ops}, "startup": {"ops": startup},
    });
    let sandbox = Sandbox::new();
    sandbox.write("chain.json", program.to_string());
    sandbox
}

/// Runs `halfpass` with these settings of the stand-in, and a kernel cache in the sandbox.
pub fn run_with(sandbox: &Sandbox, settings: &[(&str, &str)], arguments: &str) -> Outcome {
    let mut command = sandbox.command(arguments);
    command.envs(settings.iter().copied()).env("XDG_CACHE_HOME", sandbox.path("cache"));
    Outcome::new(arguments, command.output().unwrap())
}

/// Takes the stand-in's log, `events.jsonl`.
pub fn events(sandbox: &Sandbox) -> Vec<Value> {
    let log = String::from_utf8(sandbox.read("events.jsonl")).unwrap();
    std::fs::remove_file(sandbox.path("events.jsonl")).unwrap();
    log.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
#[ignore = "needs CUDA"]
fn a_steady_step_is_one_graph_and_one_wait_and_its_update_is_four_kernels() {
    let sandbox = chain();
    let run = "run chain.json --optimizer adamw --lr 0.001 --clip-norm 1 --dtype fp16 --init-scale 128 \
               --synthetic --batch-size 4 --steps 4 --device cuda --json";
    let outcome = run_with(&sandbox, &[("CUDA_SIM_STATS", "events.jsonl")], run).ok();
    assert_eq!(outcome.summary()["applied"], 4);

    let events = events(&sandbox);
    let rounds: Vec<&[Value]> = events.split(|event| event["event"] == "graph_launch").collect();
    assert_eq!(rounds.len() - 1, 3, "every step but the first is one graph launch");
    for round in &rounds[1..3] {
        let (inside, outside): (Vec<&Value>, Vec<&Value>) =
            round.iter().partition(|it| it["in_graph"] == true);
        let kinds = outside.iter().map(|event| event["event"].as_str().unwrap());
        assert_eq!(
            Vec::from_iter(kinds.filter(|kind| !["h2d", "d2h", "d2d", "kernel_ran"].contains(kind))),
            ["sync"]
        );
        // Besides the update, there are only the loss and its gradient.
        let kernels: Vec<_> = inside.iter().filter(|event| event["event"] == "kernel").collect();
        assert!((3..=2 + 4).contains(&kernels.len()), "{kernels:#?}");
    }
}

const CONVBN: &str = "run main.pdmodel --startup startup.pdmodel --weights init.safetensors \
                      --data feed.safetensors --batch-size 4 --steps 2 --dtype bf16 --device cuda --json";

#[test]
#[ignore = "needs CUDA"]
fn a_gpu_without_bf16_gives_the_same_losses() {
    let sandbox = Sandbox::with("paddle/convbn");
    let [turing, hopper] = ["75", "90"].map(|sm| run_with(&sandbox, &[("CUDA_SIM_SM", sm)], CONVBN).ok());
    assert_eq!(turing.column("loss").len(), 2);
    assert_eq!(turing.column("loss"), hopper.column("loss"));
}

#[test]
#[ignore = "needs CUDA"]
fn kernels_are_compiled_once_and_again_after_damage() {
    let sandbox = Sandbox::with("cli");
    let run =
        "run one.json --optimizer sgd --lr 0.125 --synthetic --batch-size 2 --steps 2 --device cuda --json";
    let first = run_with(&sandbox, &[], run).ok().column("loss");
    let files = sandbox.path("cache/halfpass/cuda").read_dir().unwrap();
    let file = files.map(|entry| entry.unwrap().path()).next().unwrap();

    // A file that is written anew replaces the one that this link holds on to.
    let link = sandbox.path("link");
    std::fs::hard_link(&file, &link).unwrap();
    assert_eq!(run_with(&sandbox, &[], run).ok().column("loss"), first);
    std::fs::write(&link, "damaged").unwrap();
    assert_eq!(std::fs::read(&file).unwrap(), b"damaged");
    assert_eq!(run_with(&sandbox, &[], run).ok().column("loss"), first);
    assert_ne!(std::fs::read(&file).unwrap(), b"damaged");
}

#[test]
#[ignore = "needs CUDA"]
fn a_machine_that_cannot_run_the_kernels_is_told_why() {
    for (setting, phrase) in [
        (("CUDA_SIM_DEVICES", "0"), "the NVIDIA driver sees no GPU"),
        (("CUDA_SIM_DRIVER", "11080"), "supports only CUDA 11.8; install NVIDIA driver 525"),
        (("CUDA_SIM_DRIVER", "12040"), "it is version 13.0, newer than the driver's CUDA 12.4"),
        (("CUDA_SIM_SM", "70"), "(sm_70); use CUDA 12's instead (`pip install nvidia-cuda-nvrtc-cu12`)"),
    ] {
        run_with(&Sandbox::new(), &[setting], "doctor --device cuda").exits(1, &[phrase]);
    }
}

#[test]
#[ignore = "needs CUDA"]
fn every_command_says_once_that_the_gpu_has_not_passed_the_self_test() {
    let sandbox = Sandbox::with("cli");
    let note = "note: CUDA: this back end has so far run only against a stand-in";
    for command in [
        "run one.json --optimizer sgd --synthetic --steps 2",
        "run one.json --synthetic --steps 2 --device cuda",
        "bench one.json --optimizer sgd --modes fp32,bf16-o2 --steps 1 --warmup 0",
        "audit one.json --synthetic --steps 1",
    ] {
        let outcome = run_with(&sandbox, &[], &format!("{command} --json"));
        let outcome = outcome.exits(0, &["`halfpass doctor --self-test --device cuda`"]);
        assert_eq!(outcome.stderr.matches(note).count(), 1, "{command}: {}", outcome.stderr);
        assert!(!outcome.stdout.contains("stand-in"), "{command}: {}", outcome.stdout);
    }
    run_with(&sandbox, &[], "doctor").ok().prints(&["only against a stand-in"]);
    assert_eq!(run_with(&sandbox, &[], "run one.json --synthetic --device cpu").ok().stderr, "");
}
