//! Damages good files at random. Whatever a reader then accepts must go through the compiler without a panic.
//!
//! With `HALFPASS_FUZZ_SECONDS`, each test runs for that long in place of a few hundred rounds.

mod compile;
mod damage;

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::time::Instant;

use self::compile::{compile, compile_onnx, open};
use self::damage::Random;
use crate::formats::tests::{Folder, fixture, with_inputs};
use crate::formats::{read_data, read_safetensors, write_safetensors};
use crate::train::Data;
use crate::train::checkpoint::{Checkpoint, checksum};
use crate::trainer::{TrainOptions, Trainer};
use crate::{Amp, DType, Minimize, Optimizer, OptimizerKind, Pass, Program, read_tensors};

const QUICK_ROUNDS: u64 = 400;

/// A good file, and how to damage it.
struct Sample {
    name: String,
    bytes: Vec<u8>,
    damage: fn(&mut Vec<u8>, &mut Random),
}

fn sample(name: &str, bytes: impl Into<Vec<u8>>) -> Sample {
    Sample { name: name.to_owned(), bytes: bytes.into(), damage: damage::bytes }
}

fn stored(path: &str) -> Sample {
    sample(&path.trim_start_matches("../").replace('/', "-"), std::fs::read(fixture(path)).unwrap())
}

/// Asserts that `read` never panics, and that the damage is neither always fatal nor always harmless.
fn fuzz(folder: &Folder, samples: &[Sample], read: impl Fn(&Path, &mut Random) -> bool) {
    let seconds: Option<u64> = std::env::var("HALFPASS_FUZZ_SECONDS").ok().map(|it| it.parse().unwrap());
    let (start, mut rounds, mut accepted, mut panics) = (Instant::now(), 0, 0, BTreeMap::new());
    while seconds.map_or(rounds < QUICK_ROUNDS, |seconds| start.elapsed().as_secs() < seconds) {
        let sample = &samples[rounds as usize % samples.len()];
        let (mut bytes, mut random) = (sample.bytes.clone(), Random(rounds));
        (0..=random.below(2)).for_each(|_| (sample.damage)(&mut bytes, &mut random));
        let path = folder.write(&sample.name, &bytes);
        match catch_unwind(AssertUnwindSafe(|| read(&path, &mut random))) {
            Ok(was_read) => accepted += u64::from(was_read),
            Err(panic) => {
                let text = panic.downcast_ref::<String>().map(String::as_str);
                let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or_default();
                let kind: String = text.chars().filter(|it| !it.is_numeric()).take(100).collect();
                panics.entry(kind).or_insert_with(|| {
                    let copy = std::env::temp_dir().join(format!("halfpass-fuzz-{rounds}-{}", sample.name));
                    std::fs::write(&copy, &bytes).unwrap();
                    format!("{}: {text}", copy.display())
                });
            }
        }
        rounds += 1;
    }
    println!("{accepted} of {rounds} damaged files were accepted");
    assert!(panics.is_empty(), "{}", Vec::from_iter(panics.into_values()).join("\n"));
    assert!((1..rounds).contains(&accepted));
}

fn load_and_compile(path: &Path, random: &mut Random) -> bool {
    Program::load(path).is_ok_and(|program| compile(program, random))
}

fn paddle_case(name: &str) -> Program {
    let path = |part: &str| fixture(&format!("{name}/{part}.pdmodel"));
    Program::load_with_startup(path("main"), path("startup")).unwrap()
}

#[test]
fn damaged_json_never_panics() {
    let files = ["formats/version1.json", "formats/terse.json", "cli/tagger.json", "parallel/fleet.json"];
    let mut samples = Vec::from(files.map(stored));
    let examples =
        ["digits", "half_convbn", "encoder"].map(|name| stored(&format!("../../ir-examples/{name}.json")));
    let cases = ["linear", "convbn", "seedlm", "exotic", "control_flow"]
        .map(|name| sample(&format!("{name}.json"), paddle_case(&format!("paddle/{name}")).to_json()));
    let well_formed = files.map(stored).into_iter().chain(examples).chain(cases);
    samples.extend(well_formed.map(|sample| Sample { damage: damage::values, ..sample }));
    fuzz(&Folder::new(), &samples, load_and_compile);
}

#[test]
fn damaged_paddle_programs_never_panic() {
    let (folder, cases) = (Folder::new(), ["linear", "convbn", "half_convbn", "exotic", "control_flow"]);
    let files = cases.iter().flat_map(|case| ["main", "forward", "startup"].map(|part| (case, part)));
    let samples = Vec::from_iter(files.map(|(case, part)| stored(&format!("paddle/{case}/{part}.pdmodel"))));
    fuzz(&folder, &samples, |path, random| {
        let name: Vec<&str> = path.file_stem().unwrap().to_str().unwrap().split('-').collect();
        let intact = |part: &str| fixture(&format!("paddle/{}/{part}.pdmodel", name[1]));
        let program = match name[2] {
            "startup" => Program::load_with_startup(intact("main"), path),
            _ => Program::load_with_startup(path, intact("startup")),
        };
        program.is_ok_and(|program| compile(program, random))
    });
}

#[test]
fn damaged_paddle_exports_never_panic() {
    let folder = Folder::new();
    let samples = ["pdiparams", "pdmodel"].map(|part| stored(&format!("paddle/inference/model.{part}")));
    fuzz(&folder, &samples, |path, random| {
        for intact in samples.iter().filter(|sample| !path.ends_with(&sample.name)) {
            folder.write(&intact.name, &intact.bytes);
        }
        load_and_compile(&path.with_extension("pdmodel"), random)
    });
}

#[test]
fn damaged_pir_never_panics() {
    let folder = Folder::new();
    let (main, startup) = (fixture("pir/mlp/main.json"), fixture("pir/mlp/startup.json"));
    let mut half = Program::load_with_startup(&main, &startup).unwrap();
    Amp::new(DType::Fp16).apply(&mut half).unwrap();
    half.save_pir(folder.path("half.json"), Some(&folder.path("half-startup.json"))).unwrap();
    let files = ["mlp/main", "mlp/startup", "convbn/main", "encoder/model", "branching"];
    let well_formed = files.map(|name| stored(&format!("pir/{name}.json"))).into_iter();
    let well_formed =
        well_formed.chain([sample("half.json", std::fs::read(folder.path("half.json")).unwrap())]);
    let mut samples = Vec::from_iter(well_formed.map(|sample| Sample { damage: damage::values, ..sample }));
    samples.push(stored("pir/mlp/model.json"));
    fuzz(&folder, &samples, |path, random| {
        let program = match path.file_name().unwrap().to_str().unwrap() {
            "pir-mlp-startup.json" => Program::load_with_startup(&main, path),
            "pir-mlp-main.json" => Program::load_with_startup(path, &startup),
            _ => Program::load(path),
        };
        program.is_ok_and(|program| {
            program.save_pir(folder.path("out.json"), Some(&folder.path("out-startup.json"))).ok();
            compile(program, random)
        })
    });
}

#[test]
fn damaged_onnx_models_never_panic() {
    let graphs = read_tensors(fixture("onnx/graphs.safetensors")).unwrap();
    let small = graphs.iter().filter_map(|(key, model)| Some((key.strip_suffix("/model")?, model.bytes())));
    let mut samples = Vec::from_iter(small.map(|(name, bytes)| sample(&format!("{name}.onnx"), bytes)));
    samples.extend(["cnn", "tiny_gpt2", "tiny_t5"].map(|name| stored(&format!("onnx/{name}/model.onnx"))));
    let folder = Folder::new();
    fuzz(&folder, &samples, |path, random| {
        compile_onnx(path, &folder.path("rewritten.onnx"), random) | load_and_compile(path, random)
    });
}

#[test]
fn damaged_checkpoints_never_panic() {
    let mut program = Program::load(fixture("cli/one.json")).unwrap();
    Minimize::new(Optimizer::new(OptimizerKind::Momentum, 0.125)).run(&mut program).unwrap();
    Amp::new(DType::Fp16).apply(&mut program).unwrap();
    let (tensors, metadata) = read_safetensors(&fixture("cli/checkpoint-v1.safetensors")).unwrap();
    let run = Sample { damage: damage::values, ..sample("run.json", metadata["run"].as_bytes()) };
    let folder = Folder::new();
    fuzz(&folder, &[stored("cli/checkpoint-v1.safetensors"), run], |path, random| {
        let damaged = match std::fs::read_to_string(path) {
            Ok(run) if path.ends_with("run.json") => {
                let mut metadata = metadata.clone();
                metadata.insert("run".into(), run);
                Ok((tensors.clone(), metadata))
            }
            _ => read_safetensors(path),
        };
        // A fresh checksum lets the damage reach what lies behind the check.
        let Ok((tensors, mut metadata)) = damaged else { return false };
        let sum = checksum(metadata.get("run").map_or("", String::as_str), &tensors);
        metadata.insert("checksum".into(), sum);
        let mut resume = || {
            write_safetensors(&folder.path("signed"), &tensors, &metadata)?;
            let (checkpoint, mut session) = (Checkpoint::read(folder.path("signed"))?, open(&program)?);
            if random.below(4) == 0 {
                return checkpoint.restore(&mut session, true).map(drop);
            }
            let options =
                TrainOptions { steps: Some(checkpoint.step().saturating_add(1)), ..TrainOptions::default() };
            let mut trainer = Trainer::new(session, options);
            trainer.resume(checkpoint)?;
            trainer.run(Data::synthetic().batch_size(2).shuffle(true), None, |_| Ok(()))?;
            trainer.checkpoint().map(drop)
        };
        resume().is_ok()
    });
}

#[test]
fn damaged_data_never_panics() {
    let pair = with_inputs(&[("x", DType::Fp32, &[-1, 2]), ("label", DType::Int64, &[-1])]);
    let single = with_inputs(&[("x", DType::Fp32, &[-1])]);
    let files = [
        "formats/stored.npz",
        "formats/every_layout.npz",
        "formats/fortran.npy",
        "paddle/mlp/feed.safetensors",
    ];
    let table = sample("a.csv", "Größe\r\n;a;b;label\r\n0;1,5;\"-2\";0\r\n\r\n1;1 000,25;1e3;2\r\n");
    fuzz(&Folder::new(), &Vec::from_iter(files.map(stored).into_iter().chain([table])), |path, _| {
        let read = |label, program| read_data(&[path.display().to_string()], label, program, &[]).is_ok();
        read(None, &pair) | read(Some("label"), &pair) | read(None, &single) | read_tensors(path).is_ok()
    });
}
