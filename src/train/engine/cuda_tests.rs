//! Paddle's cases on CUDA with an allocation for each buffer, where a stray access cannot hide in the arena.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::Value;

use super::{Engine, EngineOptions};
use crate::backend::cuda::Cuda;
use crate::formats::read_tensors;
use crate::ir::{Program, Tensor};

/// Enough for two updates to show in the loss.
const STEPS: usize = 3;

fn rows(tensor: &Tensor, first: usize, count: usize) -> Tensor {
    let row_bytes = tensor.bytes().len() / tensor.shape()[0];
    let bytes = tensor.bytes()[first * row_bytes..][..count * row_bytes].to_vec();
    Tensor::from_bytes(tensor.dtype(), &[&[count], &tensor.shape()[1..]].concat(), bytes).unwrap()
}

fn gives_paddles_losses(case: &str) {
    let file = |name| Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/paddle").join(case).join(name);
    let program = Program::load_with_startup(file("main.pdmodel"), file("startup.pdmodel")).unwrap();
    let expected: Value = serde_json::from_slice(&std::fs::read(file("expected.json")).unwrap()).unwrap();
    let (batch, loss) = (expected["batch"].as_u64().unwrap() as usize, expected["loss"].as_str().unwrap());
    let data = read_tensors(file("feed.safetensors")).unwrap();
    let types = data.iter().map(|(name, tensor)| (name.clone(), rows(tensor, 0, batch).ty())).collect();

    let options = EngineOptions { exact_allocations: true, ..EngineOptions::default() };
    let mut engine = Engine::new(Box::new(Cuda::new(0).unwrap()), &program, options).unwrap();
    let startup = engine.compile(&program.startup, &BTreeMap::new(), &[]).unwrap();
    engine.run(startup, 0, &[]).unwrap();
    for (name, value) in read_tensors(file("init.safetensors")).unwrap() {
        engine.set(&name, &value).unwrap();
    }
    let main = engine.compile(&program.main, &types, &[loss.to_owned()]).unwrap();
    for step in 0..STEPS {
        let feed: Vec<Tensor> = data.values().map(|tensor| rows(tensor, step * batch, batch)).collect();
        engine.run(main, 0, &Vec::from_iter(feed.iter().map(Tensor::bytes))).unwrap();
        let ours = engine.fetched_tensor(main, 0).unwrap().to_f64()[0];
        let paddles = expected["losses"][step].as_f64().unwrap();
        assert!((ours - paddles).abs() <= 1e-4 * paddles, "step {step}: {ours}, not {paddles}");
    }
}

macro_rules! cases {
    ($($case:ident),*) => {$(
        #[test]
        #[ignore = "needs CUDA"]
        fn $case() {
            gives_paddles_losses(stringify!($case));
        }
    )*};
}

cases!(linear, mlp, convbn, seedlm, encoder);
