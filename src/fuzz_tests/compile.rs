//! Takes a program through the passes with random settings, then writes it and, if it is small, runs it.

use std::path::Path;

use super::damage::Random;
use crate::train::data::Dataset;
use crate::{
    AddLoss, Amp, DType, DataParallel, DeviceChoice, Level, LossKind, Minimize, OnnxModel, Optimizer,
    OptimizerKind, Pass, Program, Result, Session, SessionOptions, UpdateRule, verify,
};

/// Programs with a larger tensor are not run, to keep a round short.
const MOST_ELEMENTS: u64 = 50_000;

/// Whether the program was rewritten.
pub fn compile(mut program: Program, random: &mut Random) -> bool {
    let is_valid = verify(&program).is_ok();
    assert_eq!(verify(&through_files(&program)).is_ok(), is_valid);
    if !is_valid {
        return false;
    }
    attempt(&mut program, AddLoss::new(random.pick(&[LossKind::Mse, LossKind::CrossEntropy])), random);
    let optimizer = random.pick(&[OptimizerKind::Sgd, OptimizerKind::Momentum, OptimizerKind::AdamW]);
    attempt(&mut program, Minimize::new(Optimizer::new(optimizer, 0.01)), random);
    let (accumulate, clip_norm) = (random.pick(&[None, Some(2)]), random.pick(&[None, Some(1.0)]));
    attempt(&mut program, UpdateRule { accumulate, clip_norm, grad_divisor: None }, random);
    let Some(report) = refusable(amp(random).apply(&mut program)) else { return false };
    report.to_string();
    verify(&through_files(&program)).unwrap();
    let tensors = program.main.vars().chain(program.startup.vars()).filter_map(|var| var.ty.as_ref());
    if tensors.map(|ty| ty.elements_given(16)).all(|count| count <= MOST_ELEMENTS) {
        refusable(run_a_step(&program));
    }
    attempt(&mut program, DataParallel::new(2), random);
    true
}

/// Whether the model was rewritten.
pub fn compile_onnx(path: &Path, output: &Path, random: &mut Random) -> bool {
    let Ok(mut model) = OnnxModel::load(path) else { return false };
    let saved = refusable(model.rewrite(&amp(random))).is_some() && model.save(output).is_ok();
    assert!(!saved || OnnxModel::load(output).is_ok());
    saved
}

pub fn open(program: &Program) -> Result<Session> {
    Session::new(
        program,
        SessionOptions { device: DeviceChoice::Cpu, threads: 1, ..SessionOptions::default() },
    )
}

fn amp(random: &mut Random) -> Amp {
    let level = random.pick(&[Level::O1, Level::O2, Level::O3]);
    Amp { level, ..Amp::new(random.pick(&[DType::Fp16, DType::Bf16])) }
}

/// Usually runs the pass. It may refuse, but what it makes must verify.
fn attempt(program: &mut Program, mut pass: impl Pass, random: &mut Random) {
    let mut edited = program.clone();
    if random.below(8) > 0 && refusable(pass.run(&mut edited)).is_some() {
        verify(&edited).unwrap_or_else(|error| panic!("{} made an invalid program: {error}", pass.name()));
        *program = edited;
    }
}

/// An error is fine, unless it reports a fault of our own.
fn refusable<T>(outcome: Result<T>) -> Option<T> {
    outcome.inspect_err(|error| assert!(!error.to_string().contains("please report"), "{error}")).ok()
}

fn through_files(program: &Program) -> Program {
    program.to_string();
    crate::formats::paddle::to_bytes(program).ok();
    Program::from_json(&program.to_json()).unwrap()
}

fn run_a_step(program: &Program) -> Result<()> {
    let mut session = open(program)?;
    let data = Dataset::synthetic(&session.inputs, Some(2), 0)
        .or_else(|_| Dataset::synthetic(&session.inputs, None, 0))?;
    session.train_on(&data.batch((0..data.batch_size).collect())?, &mut Vec::new).map(drop)
}
