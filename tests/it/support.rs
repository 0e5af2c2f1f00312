//! Runs the `halfpass` binary in a temporary folder, and reads what it prints and writes.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use halfpass::Tensor;
use serde_json::Value;
use tempfile::TempDir;

/// The repository.
pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

/// The Rust files at or under `path`, apart from tests.
pub fn source_files(path: PathBuf) -> Vec<PathBuf> {
    match std::fs::read_dir(&path) {
        _ if path.file_stem().is_some_and(|stem| stem.to_string_lossy().ends_with("tests")) => Vec::new(),
        Ok(entries) => entries.flat_map(|entry| source_files(entry.unwrap().path())).collect(),
        Err(_) => Vec::from_iter(path.extension().is_some_and(|extension| extension == "rs").then_some(path)),
    }
}

/// A file or folder under `tests/data`.
pub fn fixture(path: &str) -> PathBuf {
    root().join("tests/data").join(path)
}

/// A temporary folder that commands run in, so that they name their files as a user would.
pub struct Sandbox(TempDir);

impl Sandbox {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    /// Starts with a copy of the files of a folder under `tests/data`, such as `paddle/mlp`.
    pub fn with(folder: &str) -> Self {
        let sandbox = Self::new();
        for entry in std::fs::read_dir(fixture(folder)).unwrap().map(Result::unwrap) {
            std::fs::copy(entry.path(), sandbox.0.path().join(entry.file_name())).unwrap();
        }
        sandbox
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// The names of the files in it, in order.
    pub fn files(&self) -> Vec<String> {
        let entries = std::fs::read_dir(self.0.path()).unwrap();
        let mut names: Vec<_> = entries.map(|it| it.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), content).unwrap();
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        std::fs::read(self.path(name)).unwrap()
    }

    pub fn read_json(&self, name: &str) -> Value {
        serde_json::from_slice(&self.read(name)).unwrap()
    }

    pub fn write_tensors<const N: usize>(&self, name: &str, tensors: [(&str, Tensor); N]) {
        let tensors = tensors.map(|(name, tensor)| (name.to_owned(), tensor)).into();
        halfpass::write_tensors(self.path(name), &tensors).unwrap();
    }

    pub fn read_tensors(&self, name: &str) -> BTreeMap<String, Tensor> {
        halfpass::read_tensors(self.path(name)).unwrap()
    }

    /// `halfpass` with these arguments, which are split at white space, not started yet.
    pub fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_halfpass"));
        command.args(arguments.split_whitespace()).current_dir(self.0.path());
        command
    }

    /// Runs `halfpass` to its end.
    pub fn run(&self, arguments: &str) -> Outcome {
        Outcome::new(arguments, self.command(arguments).output().unwrap())
    }
}

/// How a command ended.
#[derive(Debug)]
pub struct Outcome {
    pub arguments: String,
    /// `None` if a signal ended it.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    pub fn new(arguments: &str, output: Output) -> Self {
        let text = |bytes| String::from_utf8(bytes).unwrap();
        let (stdout, stderr) = (text(output.stdout), text(output.stderr));
        Self { arguments: arguments.to_owned(), code: output.status.code(), stdout, stderr }
    }

    /// Asserts that it succeeded.
    #[track_caller]
    pub fn ok(self) -> Self {
        self.exits(0, &[])
    }

    /// Asserts the exit status, and that stderr has each of `phrases`.
    #[track_caller]
    pub fn exits(self, code: i32, phrases: &[&str]) -> Self {
        let Self { arguments, stderr, .. } = &self;
        assert_eq!(self.code, Some(code), "halfpass {arguments}\n{stderr}");
        for phrase in phrases {
            assert!(stderr.contains(phrase), "halfpass {arguments}\nstderr lacks {phrase:?}:\n{stderr}");
        }
        self
    }

    /// Asserts that stdout has each of `phrases`.
    #[track_caller]
    pub fn prints(self, phrases: &[&str]) -> Self {
        let Self { arguments, stdout, .. } = &self;
        for phrase in phrases {
            assert!(stdout.contains(phrase), "halfpass {arguments}\nstdout lacks {phrase:?}:\n{stdout}");
        }
        self
    }

    /// All of stdout, as JSON Lines.
    pub fn lines(&self) -> Vec<Value> {
        self.stdout.lines().map(|line| serde_json::from_str(line).expect(line)).collect()
    }

    /// The lines that `run --json` prints for its steps.
    pub fn steps(&self) -> Vec<Value> {
        self.lines().into_iter().filter(|line| line.get("step").is_some()).collect()
    }

    /// The number that each step has under `key`.
    pub fn column(&self, key: &str) -> Vec<f64> {
        self.steps().iter().map(|step| number(&step[key])).collect()
    }

    /// What each step fetched of one variable.
    pub fn fetched(&self, name: &str) -> Vec<Vec<f64>> {
        let values = |step: &Value| step["fetch"][name].as_array().expect(name).iter().map(number).collect();
        self.steps().iter().map(values).collect()
    }

    pub fn summary(&self) -> Value {
        self.lines().pop().unwrap()["summary"].take()
    }
}

/// A number as the JSON has it, where `"inf"`, `"-inf"` and `"nan"` are strings.
pub fn number(value: &Value) -> f64 {
    value.as_f64().or_else(|| value.as_str()?.parse().ok()).unwrap_or_else(|| panic!("{value} is no number"))
}

pub fn numbers(list: &Value) -> Vec<f64> {
    list.as_array().unwrap().iter().map(number).collect()
}

pub fn relative_error(found: &[f64], wanted: &[f64]) -> f64 {
    assert_eq!(found.len(), wanted.len());
    let difference: f64 = found.iter().zip(wanted).map(|(one, other)| (one - other).powi(2)).sum();
    (difference / wanted.iter().map(|value| value * value).sum::<f64>()).sqrt()
}

pub fn floats(shape: &[usize], values: &[f32]) -> Tensor {
    Tensor::from_f32(shape, values).unwrap()
}

pub fn ints(shape: &[usize], values: &[i64]) -> Tensor {
    Tensor::from_i64(shape, values).unwrap()
}

/// Asserts that each value is within `tolerance` of the expected one, relative to it.
#[track_caller]
pub fn assert_close(actual: &[f64], expected: &[f64], tolerance: f64, what: &str) {
    let close = |(actual, expected): (&f64, &f64)| (actual - expected).abs() <= tolerance * expected.abs();
    assert!(
        actual.len() == expected.len() && actual.iter().zip(expected).all(close),
        "{what}: {actual:?} is not within {tolerance} of {expected:?}"
    );
}
