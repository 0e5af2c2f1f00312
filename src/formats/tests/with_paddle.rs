//! Real Paddle writes what we read, and judges what we write.

use std::ffi::OsStr;
use std::path::Path;
use std::process::Command;

use serde_json::Value;

use super::{Folder, assert_round_trip, fixture};
use crate::ir::{Program, Tensor};
use crate::read_tensors;

fn python(script: &str, arguments: &[&dyn AsRef<OsStr>]) -> String {
    let python = std::env::var_os("HALFPASS_PYTHON").expect("set HALFPASS_PYTHON, or use scripts/test");
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/paddle").join(script);
    let output = Command::new(python).arg(script).args(arguments).output().unwrap();
    let (stdout, stderr) = (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    assert!(output.status.success(), "{stdout}\n{stderr}");
    stdout.into_owned()
}

/// Has Paddle check the program and run it on the data of the case in `case`; returns the losses.
fn judge(program: &Program, case: &Path) -> Vec<f64> {
    let folder = Folder::new();
    let (main, startup) = (folder.path("main.pdmodel"), folder.path("startup.pdmodel"));
    program.save_with_startup(&main, &startup).unwrap();
    let loss = program.loss.as_ref().unwrap();
    let report = python("judge.py", &[&main, &startup, &"--run", &case, &"--loss", loss]);
    serde_json::from_value(serde_json::from_str::<Value>(&report).unwrap()["losses"].take()).unwrap()
}

#[test]
#[ignore = "needs Paddle"]
fn unusual_programs_verify_and_come_back_byte_for_byte() {
    let folder = Folder::new();
    python("odd_programs.py", &[&folder.path("")]);
    assert_eq!(folder.files().len(), 16);
    for case in folder.files() {
        let startup = Some(folder.path(&case).join("startup.pdmodel")).filter(|path| path.exists());
        assert_round_trip(&folder.path(&case).join("main.pdmodel"), startup.as_deref());
        crate::verify(&Program::load(folder.path(&case).join("main.pdmodel")).unwrap()).expect(&case);
    }
}

#[test]
#[ignore = "needs Paddle"]
fn paddle_runs_programs_written_by_hand() {
    let case = Folder::new();
    case.write("expected.json", r#"{"batch": 1, "steps": 1}"#);
    crate::write_tensors(case.path("init.safetensors"), &[].into()).unwrap();
    let feed = [("x".to_owned(), Tensor::from_f32(&[1, 1], &[3.0]).unwrap())];
    crate::write_tensors(case.path("feed.safetensors"), &feed.into()).unwrap();
    assert_eq!(judge(&Program::load(fixture("formats/one.json")).unwrap(), &case.path("")), [3.0]);

    let losses = judge(&Program::load(fixture("formats/terse.json")).unwrap(), &fixture("paddle/convbn"));
    assert!(losses.len() == 8 && losses.iter().all(|loss| (1.0..6.0).contains(loss)), "{losses:?}");
}

#[test]
#[ignore = "needs Paddle"]
fn programs_stripped_of_their_extras_train_as_before() {
    for case in ["convbn", "encoder"].map(|name| fixture("paddle").join(name)) {
        let mut program =
            Program::load_with_startup(case.join("main.pdmodel"), case.join("startup.pdmodel")).unwrap();
        program.main.ops.iter_mut().chain(&mut program.startup.ops).for_each(|op| op.paddle = None);
        let expected: Value =
            serde_json::from_slice(&std::fs::read(case.join("expected.json")).unwrap()).unwrap();
        let expected: Vec<f64> = serde_json::from_value(expected["losses"].clone()).unwrap();
        let losses = judge(&program, &case);
        assert_eq!(losses.len(), expected.len());
        assert!(
            losses.iter().zip(&expected).all(|(a, b)| (a - b).abs() < 1e-4 * b),
            "{losses:?} {expected:?}"
        );
    }
}

#[test]
#[ignore = "needs Paddle"]
fn paddle_loads_our_inference_export() {
    let folder = Folder::new();
    let mut program = Program::load(fixture("formats/one.json")).unwrap();
    (program.loss, program.outputs, program.startup) = (None, vec!["y".to_owned()], Default::default());
    program.weights.insert("w".to_owned(), Tensor::from_f32(&[1, 1], &[2.5]).unwrap());
    program.save(folder.path("model.pdmodel")).unwrap();
    assert_eq!(python("run_export.py", &[&folder.path("model")]).trim(), "[2.5]");
    assert_eq!(read_tensors(folder.path("model.pdiparams")).unwrap(), program.weights);
}
