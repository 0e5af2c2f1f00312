//! Builds a classifier, rewrites it to bf16 and trains it on handwritten digits.
//!
//!     cargo run --release --example train

use std::collections::BTreeMap;

use halfpass::{
    Amp, Builder, Conv2d, DType, Minimize, Optimizer, OptimizerKind, PassManager, Program, Result, Session,
    SessionOptions, Tensor, read_tensors,
};

const DIGITS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/data/digits");
const BATCH: usize = 32;

fn main() -> Result<()> {
    println!("test accuracy {:.1}%", train()? * 100.0);
    Ok(())
}

fn classifier() -> Result<Program> {
    let net = Builder::new();
    let image = net.data("image", DType::Fp32, &[-1, 1, 8, 8]);
    let label = net.data("label", DType::Int64, &[-1]);
    let features = image.conv2d("conv", Conv2d::new(16, 3).padding(1).bias(false)).batch_norm("norm").relu();
    let logits = features.max_pool2d(2, 2).flatten().dropout(0.1).linear("classes", 10);
    net.output(logits);
    net.loss(logits.cross_entropy(label, None));
    net.finish()
}

fn train() -> Result<f64> {
    let mut program = classifier()?;
    PassManager::new()
        .with(Minimize::new(Optimizer::new(OptimizerKind::Adam, 0.005)))
        .with(Amp::new(DType::Bf16))
        .run(&mut program)?;

    let mut session = Session::new(&program, SessionOptions::default())?;
    let data = read_tensors(format!("{DIGITS}/train.safetensors"))?;
    let steps = data["label"].shape()[0] / BATCH;
    for epoch in 1..=3 {
        let mut total = 0.0;
        for step in 0..steps {
            total += session.step(&batch(&data, step)?)?.loss.unwrap_or_default();
        }
        println!("epoch {epoch}: loss {:.4}", total / steps as f64);
    }
    let test = read_tensors(format!("{DIGITS}/test.safetensors"))?;
    Ok(session.evaluate(&test, 120)?.accuracy.unwrap_or_default())
}

/// The rows of one step, from each tensor.
fn batch(data: &BTreeMap<String, Tensor>, step: usize) -> Result<BTreeMap<String, Tensor>> {
    let rows = |tensor: &Tensor| {
        let size = tensor.bytes().len() / tensor.shape()[0] * BATCH;
        let shape = [&[BATCH], &tensor.shape()[1..]].concat();
        Tensor::from_bytes(tensor.dtype(), &shape, tensor.bytes()[step * size..][..size].to_vec())
    };
    data.iter().map(|(name, tensor)| Ok((name.clone(), rows(tensor)?))).collect()
}

#[test]
fn the_classifier_learns() {
    let accuracy = train().unwrap();
    assert!(accuracy > 0.93, "{accuracy}");
}
