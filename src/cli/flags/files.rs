//! The program to read, and the one to write.

use std::path::PathBuf;

use clap::Args;

use crate::cli::console::Console;
use crate::error::{Error, ErrorKind, Result};
use crate::formats;
use crate::ir::Program;
use crate::verify::verify;

#[derive(Debug, Args)]
pub(in crate::cli) struct ProgramFlags {
    /// A .json or .pdmodel file; with another extension, its content decides
    #[arg(value_name = "PROGRAM")]
    pub path: PathBuf,
    /// The startup program that goes with a .pdmodel
    #[arg(long, value_name = "FILE")]
    startup: Option<PathBuf>,
}

impl ProgramFlags {
    pub fn load(&self) -> Result<Program> {
        match &self.startup {
            Some(startup) => Program::load_with_startup(&self.path, startup),
            None => Program::load(&self.path),
        }
    }

    pub fn load_verified(&self, console: &Console) -> Result<Program> {
        let program = self.load()?;
        self.verify(&program, console)?;
        Ok(program)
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
    /// Where to write the program; .json or .pdmodel picks the format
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

    pub fn write(&self, program: &Program) -> Result<()> {
        match (&self.output, &self.startup_out) {
            (Some(main), Some(startup)) => program.save_with_startup(main, startup),
            (Some(main), None) => program.save(main),
            (None, _) => Ok(()),
        }
    }
}
