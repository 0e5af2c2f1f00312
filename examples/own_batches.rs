//! Trains on batches of its own with a scheduler of its own, stops halfway, resumes from the checkpoint, and audits.
//!
//!     cargo run --release --example own_batches

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::atomic::Ordering;

use halfpass::{
    Amp, AuditOptions, AuditReport, Checkpoint, DType, Data, DeviceChoice, Event, Minimize, Optimizer,
    OptimizerKind, Pipeline, Program, Result, Session, SessionOptions, StepReport, Tensor, TrainOptions,
    Trainer, audit, read_tensors,
};

pub const MODEL: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/ir-examples/digits.json");
pub const DIGITS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/data/digits/train.safetensors");
const BATCH: usize = 16;
const STEPS: u64 = 32;
const PEAK_RATE: f64 = 0.03125;

type Tensors = BTreeMap<String, Tensor>;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let folder = tempfile::tempdir()?;
    let file = folder.path().join("run.safetensors");
    let mut steps = train(&file, Some(STEPS / 2))?;
    steps.extend(train(&file, None)?);
    steps.iter().step_by(4).for_each(|report| println!("step {}: {report}", report.step));
    print!("{}", audit_at(Checkpoint::read(&file)?)?);
    Ok(())
}

fn pipeline() -> Pipeline {
    let mut pipeline = Pipeline::default();
    pipeline.minimize = Some(Minimize::new(Optimizer::new(OptimizerKind::Momentum, PEAK_RATE)));
    pipeline.amp = Some(Amp::new(DType::Bf16));
    pipeline
}

fn on_the_cpu() -> SessionOptions {
    let mut options = SessionOptions::default();
    options.device = DeviceChoice::Cpu;
    options
}

/// The scheduler: a straight line down to 0.
fn rate(step: u64) -> f64 {
    PEAK_RATE * (1.0 - step as f64 / STEPS as f64)
}

/// The batches from a step on. Any iterator will do, such as one that decodes and augments images.
fn batches(from: u64) -> Result<impl Iterator<Item = Result<Tensors>>> {
    let digits = read_tensors(DIGITS)?;
    let rows = |tensor: &Tensor, step: usize| {
        let size = tensor.bytes().len() / tensor.shape()[0] * BATCH;
        let shape = [&[BATCH], &tensor.shape()[1..]].concat();
        Tensor::from_bytes(tensor.dtype(), &shape, tensor.bytes()[step * size..][..size].to_vec())
    };
    Ok((from as usize..)
        .map(move |step| digits.iter().map(|(name, all)| Ok((name.clone(), rows(all, step)?))).collect()))
}

/// Goes on from `file` if that is there, until the end or until `stop_after` steps are done.
pub fn train(file: &Path, stop_after: Option<u64>) -> Result<Vec<StepReport>> {
    let (program, _) = pipeline().apply(Program::load(MODEL)?)?;
    let mut options = TrainOptions::default();
    options.steps = Some(STEPS);
    options.checkpoint = Some(file.to_owned());
    let stop = options.stop.clone();
    let mut trainer = Trainer::new(Session::new(&program, on_the_cpu())?, options);
    let mut done = 0;
    if file.exists() {
        let checkpoint = Checkpoint::read(file)?;
        done = checkpoint.step();
        trainer.resume(checkpoint)?;
    }

    let mut steps = Vec::new();
    trainer.run(Data::batches(batches(done)?), None, |event| {
        match event {
            Event::Step { report, session, .. } => {
                session.set_lr(rate(report.step + 1))?;
                stop.store(Some(report.step + 1) == stop_after, Ordering::Relaxed);
                steps.push(report.clone());
            }
            Event::Note(text) | Event::Warning(text) => eprintln!("{text}"),
            _ => {}
        }
        Ok(())
    })?;
    Ok(steps)
}

/// Compares bf16 with fp32 on the weights of the checkpoint, and the two batches that would come next.
pub fn audit_at(checkpoint: Checkpoint) -> Result<AuditReport> {
    let data = Data::batches(batches(checkpoint.step())?.take(2));
    let mut options = AuditOptions::default();
    options.pipeline = pipeline();
    options.session = on_the_cpu();
    options.resume = Some(checkpoint);
    audit(Program::load(MODEL)?, data, options, |_| Ok(()))
}
