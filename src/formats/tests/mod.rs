//! Tests of the file formats, and the helpers that they share.

mod input;
mod json;
mod output;
mod tables;
mod tensors;
mod with_paddle;

use std::fmt::Debug;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use super::{Data, Tensors};
use crate::error::Result;
use crate::ir::{DType, Program, TensorType, Var, VarKind};

pub(crate) fn fixture(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data").join(path)
}

/// A temporary folder.
pub(crate) struct Folder(TempDir);

impl Folder {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        std::fs::write(self.path(name), contents).unwrap();
        self.path(name)
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        std::fs::read(self.path(name)).unwrap()
    }

    pub fn files(&self) -> Vec<String> {
        let entries = self.0.path().read_dir().unwrap();
        let mut names: Vec<_> =
            entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }
}

#[track_caller]
pub(super) fn assert_fails<T: Debug>(result: Result<T>, phrases: &[&str]) {
    let message = result.expect_err(phrases[0]).to_string();
    for phrase in phrases {
        assert!(message.contains(phrase), "{phrase:?} is not in {message:?}");
    }
}

/// Asserts that Paddle's files come back byte for byte after a trip through JSON.
#[track_caller]
pub(super) fn assert_round_trip(main: &Path, startup: Option<&Path>) {
    let folder = Folder::new();
    let program =
        startup.map_or_else(|| Program::load(main), |startup| Program::load_with_startup(main, startup));
    program.unwrap().save(folder.path("via.json")).unwrap();
    let program = Program::load(folder.path("via.json")).unwrap();
    program.save_with_startup(folder.path("main.pdmodel"), folder.path("startup.pdmodel")).unwrap();
    let weights = Some(main.with_extension("pdiparams")).filter(|path| path.exists());
    let pairs =
        [(Some(main), "main.pdmodel"), (startup, "startup.pdmodel"), (weights.as_deref(), "main.pdiparams")];
    for (original, copy) in pairs.into_iter().filter_map(|(original, copy)| Some((original?, copy))) {
        assert!(std::fs::read(original).unwrap() == folder.read(copy), "{} changed", original.display());
    }
}

pub(crate) fn with_inputs(inputs: &[(&str, DType, &[i64])]) -> Program {
    let mut program = Program::default();
    for &(name, dtype, shape) in inputs {
        program.main.declare(Var::new(name, VarKind::Data, TensorType::new(dtype, shape)));
        program
            .main
            .ops
            .push(crate::ir::Op::new("assign").input("X", name).output("Out", format!("{name}.copy")));
    }
    program
}

fn tensors_of(data: Data) -> Tensors {
    data.arrays.into_iter().map(|(name, (array, _))| (name, array.read().unwrap())).collect()
}

fn utf16(text: &str) -> Vec<u8> {
    "\u{FEFF}".encode_utf16().chain(text.encode_utf16()).flat_map(u16::to_le_bytes).collect()
}
