//! A program with the files that it was read from.

use std::path::{Path, PathBuf};

use crate::error::Result;
use crate::formats::onnx::Dims;
use crate::formats::{self, Format};
use crate::ir::Program;
use crate::onnx::OnnxModel;
use crate::passes::{Policy, Target};

/// How to read a program. Start from `default()` and set fields.
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct LoadOptions {
    /// The startup program that goes with a `.pdmodel` or a PIR file.
    pub startup: Option<PathBuf>,
    /// Sizes for the symbolic axes of an ONNX model, by name. The batch axis stays open if it can.
    pub dims: Vec<(String, usize)>,
    /// Data files, as `FILE` or `NAME=FILE`, whose shapes size the axes that `dims` leaves.
    pub data: Vec<String>,
    /// Inputs of an ONNX model that are to be fed although they have a default, beside those that `data` has.
    pub inputs: Vec<String>,
    /// The size of the batch axis, should it not be able to stay open.
    pub batch_size: Option<usize>,
    /// Makes up any size that is still missing. Such a program is for looking at; neither run nor write it.
    pub guess_dims: bool,
}

/// A program with what it was read from. Any [`Program`] converts into one.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct ProgramFile {
    /// The program, not yet verified.
    pub program: Program,
    /// The runtime of the file's format.
    pub target: Target,
    /// Whether the file is Paddle 3's PIR, which [`Program::save_pir`] writes.
    pub is_pir: bool,
    /// The original graph, if the file is an ONNX model.
    pub onnx: Option<OnnxModel>,
    /// The file that was named.
    pub path: Option<PathBuf>,
    /// The files beside it that hold its weights.
    pub weight_files: Vec<PathBuf>,
}

impl ProgramFile {
    /// Reads a program in any format.
    ///
    /// # Errors
    /// As [`Program::load_with_dims`] and [`Program::load_with_startup`].
    pub fn load(path: impl AsRef<Path>, options: &LoadOptions) -> Result<Self> {
        let LoadOptions { startup, dims, data, inputs, batch_size, guess_dims } = options.clone();
        let given = dims.into_iter().collect();
        let dims = Dims { given, data, inputs, batch: batch_size, stand_ins: guess_dims, ..Dims::default() };
        let input = formats::open(path.as_ref(), startup.as_deref(), dims)?;
        Ok(Self {
            program: input.program,
            target: target_of(input.format),
            is_pir: input.format == Format::Pir,
            onnx: input.onnx.map(|model| OnnxModel {
                model,
                data_files: input.weight_files.clone(),
                lacks_scales: false,
            }),
            path: Some(path.as_ref().to_owned()),
            weight_files: input.weight_files,
        })
    }
}

impl From<Program> for ProgramFile {
    fn from(program: Program) -> Self {
        Self {
            program,
            target: Target::Halfpass,
            is_pir: false,
            onnx: None,
            path: None,
            weight_files: Vec::new(),
        }
    }
}

impl Target {
    /// The runtime of the format that a file of this name is written in.
    ///
    /// # Errors
    /// If the extension names no format.
    pub fn of_output(path: impl AsRef<Path>) -> Result<Self> {
        Format::of_output(path.as_ref()).map(target_of)
    }
}

fn target_of(format: Format) -> Target {
    match format {
        Format::Json => Target::Halfpass,
        Format::Paddle | Format::Pir => Target::Paddle,
        Format::Onnx => Target::Onnx,
    }
}

impl Policy {
    /// Reads a file with what [`Self::from_json`] takes.
    ///
    /// # Errors
    /// If the file cannot be read or is no policy.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        Self::from_json(&formats::read_text(path)?).map_err(|error| error.context(path.display()))
    }
}
