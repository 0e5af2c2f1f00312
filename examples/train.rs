//! Builds a classifier, rewrites it to bf16 and trains it on handwritten digits.
//!
//!     cargo run --release --example train

use halfpass::{
    Amp, Builder, Conv2d, DType, Data, Event, Minimize, Optimizer, OptimizerKind, Pipeline, Program, Result,
    Session, SessionOptions, TrainOptions, Trainer,
};

const DIGITS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/data/digits");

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
    let mut pipeline = Pipeline::default();
    pipeline.minimize = Some(Minimize::new(Optimizer::new(OptimizerKind::Adam, 0.005)));
    pipeline.amp = Some(Amp::new(DType::Bf16));
    let (program, _) = pipeline.apply(classifier()?)?;

    let mut options = TrainOptions::default();
    options.epochs = Some(3);
    let mut trainer = Trainer::new(Session::new(&program, SessionOptions::default())?, options);
    let data = Data::files([format!("{DIGITS}/train.safetensors")]).batch_size(32).shuffle(true);
    let test = Data::files([format!("{DIGITS}/test.safetensors")]).batch_size(120);
    let report = trainer.run(data, Some(test), |event| {
        if let Event::Step { report, .. } = event
            && report.step % 20 == 0
        {
            println!("step {}: {report}", report.step);
        }
        Ok(())
    })?;
    Ok(report.evaluation.and_then(|evaluation| evaluation.accuracy).unwrap_or_default())
}

#[test]
fn the_classifier_learns() {
    let accuracy = train().unwrap();
    assert!(accuracy > 0.93, "{accuracy}");
}
