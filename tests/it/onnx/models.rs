//! Models that torch exported: their outputs, and their losses when fine-tuned.

use serde_json::Value;

use super::assert_near;
use crate::support::{Sandbox, assert_close, number};

struct Case {
    sandbox: Sandbox,
    expected: Value,
}

impl Case {
    fn new(name: &str) -> Self {
        let sandbox = Sandbox::with(&format!("onnx/{name}"));
        Self { expected: serde_json::from_slice(&sandbox.read("expected.json")).unwrap(), sandbox }
    }

    fn gives_the_output(&self, program: &str, batch: u64) {
        let run = format!(
            "run {program} --data feed.safetensors --batch-size {batch} --steps 1 --device cpu --json"
        );
        let expected = self.sandbox.read_tensors("output.safetensors")["output"].to_f64();
        let count = expected.len() * batch as usize / self.batch() as usize;
        assert_near(&self.sandbox.run(&run).ok().fetched("output")[0], &expected[..count], 2e-5, program);
    }

    fn batch(&self) -> u64 {
        self.expected["batch"].as_u64().unwrap()
    }

    fn trains_like_torch(&self, device: &str, most_steps: usize) {
        let losses = self.expected["losses"].as_array().unwrap();
        let losses: Vec<f64> = losses.iter().take(most_steps).map(number).collect();
        let run = format!(
            "run model.onnx --add-loss {} --optimizer sgd --lr {} --data feed.safetensors --batch-size {} \
             --steps {} --device {device} --json {}",
            self.expected["loss"].as_str().unwrap(),
            self.expected["lr"],
            self.batch(),
            losses.len(),
            self.expected["flags"].as_str().unwrap_or_default(),
        );
        let full = self.sandbox.run(&run).ok();
        assert_close(&full.column("loss"), &losses, 1e-5, "fp32");
        assert_eq!(full.summary()["device"], device);
        let half = self.sandbox.run(&format!("{run} --dtype fp16 --init-scale 1024")).ok();
        assert_close(&half.column("loss"), &losses, 3e-2, "fp16");
        assert_ne!(half.column("loss"), full.column("loss"), "fp16 must round");
        assert_eq!(half.summary()["applied"], losses.len());
    }
}

macro_rules! cases {
    ($($case:ident),*) => {$(
        mod $case {
            use super::Case;

            #[test]
            fn on_the_cpu() {
                let case = Case::new(stringify!($case));
                case.gives_the_output("model.onnx", case.batch());
                case.trains_like_torch("cpu", usize::MAX);
            }

            #[test]
            #[ignore = "needs CUDA"]
            fn on_cuda() {
                Case::new(stringify!($case)).trains_like_torch("cuda", 2);
            }
        }
    )*};
}

cases!(mlp, cnn, tiny_gpt2, tiny_bert, tiny_vit, tiny_llama, tiny_t5);

#[test]
fn a_converted_model_runs_at_any_batch_size() {
    for (name, flags) in [("tiny_bert", ""), ("tiny_llama", "--dim sequence=6")] {
        let case = Case::new(name);
        case.sandbox.run(&format!("convert model.onnx -o model.json {flags}")).ok();
        case.gives_the_output("model.json", 1);
        case.gives_the_output("model.json", 2);
    }
}

#[test]
fn statistics_and_frozen_parameters_stay_as_they_are() {
    let sandbox = Sandbox::with("onnx/cnn");
    let listing = sandbox.run("show model.onnx --params").ok().stdout;
    let kind =
        |name: &str| listing.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next());
    assert_eq!([kind("1.weight "), kind("1.running_mean ")], [Some("param"), Some("state")]);

    sandbox
        .run(
            "run model.onnx --add-loss cross-entropy --optimizer sgd --lr 0.1 --freeze 4.* --dtype bf16 \
             --data feed.safetensors --batch-size 4 --steps 2 --device cpu --export tuned.safetensors",
        )
        .ok();
    let before = halfpass::Program::load(sandbox.path("model.onnx")).unwrap().weights;
    let after = sandbox.read_tensors("tuned.safetensors");
    assert!(before.keys().eq(after.keys()));
    for (name, tensor) in &before {
        assert_eq!(*tensor == after[name], name.starts_with("4.") || name.contains("running"), "{name}");
    }
}

#[test]
fn exported_weights_serve_another_sequence_length() {
    let sandbox = Sandbox::with("onnx/tiny_t5");
    let run = "run model.onnx --synthetic --batch-size 1 --steps 1 --device cpu";
    sandbox.run(&format!("{run} --dim sequence=20 --export weights.safetensors")).ok();
    sandbox.run(&format!("{run} --dim sequence=24 --weights weights.safetensors")).ok();
}
