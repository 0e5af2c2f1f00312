//! Below 16 bits: the recipes, the audit of them, and less state in the update.

mod audit;
mod cublaslt;
mod layers;
mod onnx;
mod products;
mod state;

use halfpass::{Builder, DType, Init, Tensor};

use crate::random_programs::Rng;
use crate::support::{Sandbox, floats};

const RECIPES: [&str; 4] = ["fp8", "fp8-row", "mxfp8", "nvfp4"];

/// Trains the oracle's network of three layers, in a sandbox with `narrow/mlp`.
const MLP: &str = "program.json --data feed.safetensors --batch-size 128 --optimizer sgd --lr 0.5";

/// Numbers of many magnitudes that both half types hold.
fn noise(seed: u64, shape: &[usize]) -> Tensor {
    let mut rng = Rng::new(seed);
    let mut draw = |_| (rng.below(255) as f32 - 127.0) / (32 << rng.below(6)) as f32;
    floats(shape, &Vec::from_iter((0..shape.iter().product()).map(&mut draw)))
}

/// `net.json`: layers `fc0`, `fc1` and so on, each with a GELU and a dropout, then `head`.
fn stack(layers: usize, width: usize) -> Sandbox {
    let net = Builder::new();
    let mut x = net.data("x", DType::Fp32, &[-1, width as i64]);
    for layer in 0..layers {
        let bound = (6.0 / width as f64).sqrt();
        let weight = net.param(&format!("w{layer}"), DType::Fp32, &[width; 2], Init::Uniform(-bound, bound));
        x = x.matmul(weight).named(&format!("fc{layer}")).gelu().dropout(0.125).named(&format!("h{layer}"));
    }
    let logits = x.linear("head", 16);
    net.output(logits);
    net.loss(logits.cross_entropy(net.data("label", DType::Int64, &[-1]), None));
    let sandbox = Sandbox::new();
    net.finish().unwrap().save(sandbox.path("net.json")).unwrap();
    sandbox
}
