//! The program to read, and the one to write.

use std::path::{Path, PathBuf};

use clap::Args;

use super::refuse;
use crate::cli::console::Console;
use crate::error::{Error, ErrorKind, Result};
use crate::formats::onnx::{Dims, Model};
use crate::formats::{self, Format, Input};
use crate::ir::Program;
use crate::onnx::OnnxModel;
use crate::plan::check_translated;
use crate::train::data::DEFAULT_BATCH_SIZE;
use crate::verify::verify;

#[derive(Debug, Args)]
pub(in crate::cli) struct ProgramFlags {
    /// A .json, .pdmodel or .onnx file; with another extension, its content decides
    #[arg(value_name = "PROGRAM")]
    pub path: PathBuf,
    /// The startup program that goes with a .pdmodel
    #[arg(long, value_name = "FILE")]
    startup: Option<PathBuf>,
    /// The size of a symbolic axis of an ONNX model; repeatable [default: the size in --data]
    #[arg(long, value_name = "NAME=N", value_parser = named_size)]
    dim: Vec<(String, usize)>,
}

fn named_size(text: &str) -> Result<(String, usize), String> {
    let (name, size) = text.rsplit_once('=').ok_or("give an axis and its size, as in sequence=128")?;
    Ok((name.to_owned(), size.parse().map_err(|_| "give a whole number after the `=`")?))
}

impl ProgramFlags {
    /// What `--dim` says. With `stand_ins`, the program must be neither run nor written.
    pub fn dims(&self, stand_ins: bool) -> Dims {
        Dims { given: self.dim.iter().cloned().collect(), stand_ins, ..Dims::default() }
    }

    pub fn load(&self, dims: Dims) -> Result<Program> {
        formats::load(&self.path, self.startup.as_deref(), dims)
    }

    pub fn open_verified(&self, dims: Dims, console: &Console) -> Result<Input> {
        let input = formats::open(&self.path, self.startup.as_deref(), dims)?;
        self.verify(&input.program, console)?;
        Ok(input)
    }

    /// For a command that runs the program on these files, given like `--data`, or else on synthetic data.
    pub fn open_to_run(
        &self,
        data: &[String],
        batch_size: Option<usize>,
        console: &Console,
    ) -> Result<Input> {
        let batch = batch_size.or(Some(DEFAULT_BATCH_SIZE));
        let input = self.open_verified(Dims { data: data.to_vec(), batch, ..self.dims(false) }, console)?;
        // The passes would stumble over the first such node, and hide the others.
        check_translated(&input.program.main).map_err(|error| self.blame(error))?;
        Ok(input)
    }

    pub fn files(&self) -> impl Iterator<Item = &Path> {
        std::iter::once(&self.path).chain(&self.startup).map(PathBuf::as_path)
    }

    /// The model's own graph, which `output` is to be made from.
    pub fn load_onnx(&self, output: &Path) -> Result<OnnxModel> {
        let Some(model) = Model::read_if_onnx(&self.path)? else {
            let fix = "use .json or .pdmodel for a program, and .safetensors for weights";
            let message = format!(
                "only an ONNX model can be written as ONNX, and {} is none; {fix}",
                self.path.display()
            );
            return Err(Error::setting(message).context(output.display()));
        };
        refuse(&[("--startup", self.startup.is_some())], "is only for a .pdmodel; leave it out")?;
        Ok(OnnxModel::new(model))
    }

    /// Verifies the program and prints its warnings.
    pub fn verify(&self, program: &Program, console: &Console) -> Result<()> {
        for warning in verify(program).map_err(|error| self.blame(error))? {
            console.warn(format_args!("{}: {warning}", self.path.display()));
        }
        Ok(())
    }

    /// Names the program's file in an error that is about the program.
    pub fn blame(&self, error: Error) -> Error {
        if error.kind() == ErrorKind::Program { error.context(self.path.display()) } else { error }
    }
}

#[derive(Debug, Args)]
pub(in crate::cli) struct OutputFlags {
    /// Where to write the program; .json, .pdmodel or .onnx picks the format
    #[arg(short, long, value_name = "FILE")]
    pub output: Option<PathBuf>,
    /// Where to write the startup program that goes with a .pdmodel
    #[arg(long, value_name = "FILE", requires = "output")]
    startup_out: Option<PathBuf>,
}

impl OutputFlags {
    /// Finds out before any work whether the result could be written.
    pub fn check(&self) -> Result<()> {
        self.output.iter().chain(&self.startup_out).try_for_each(|path| formats::check_writable(path))
    }

    pub fn format(&self) -> Result<Option<Format>> {
        self.output.as_deref().map(Format::of_output).transpose()
    }

    /// The output, if it is an ONNX model.
    pub fn onnx(&self) -> Result<Option<&Path>> {
        let path = self.output.as_deref().filter(|path| Format::of_extension(path) == Some(Format::Onnx));
        let has_startup = path.is_some() && self.startup_out.is_some();
        refuse(&[("--startup-out", has_startup)], "is only for a .pdmodel; leave it out")?;
        Ok(path)
    }

    pub fn write(&self, program: &Program) -> Result<()> {
        match (&self.output, &self.startup_out) {
            (Some(main), Some(startup)) => program.save_with_startup(main, startup),
            (Some(main), None) => program.save(main),
            (None, _) => Ok(()),
        }
    }
}
