//! The program to read, and the one to write.

use std::path::{Path, PathBuf};

use clap::{Args, ValueEnum};
use halfpass::{
    Error, ErrorKind, LoadOptions, OnnxModel, Program, ProgramFile, Result, Target, check_outputs,
    escape_controls, verify,
};

use super::{paths, refuse, usage};
use crate::cli::console::Console;

#[derive(Debug, Args)]
pub(in crate::cli) struct ProgramFlags {
    /// A .json (native or PIR), .pdmodel or .onnx file; with another extension, its content decides
    #[arg(value_name = "PROGRAM")]
    pub path: PathBuf,
    /// The startup program that goes with a .pdmodel or a PIR file
    #[arg(long, value_name = "FILE")]
    startup: Option<PathBuf>,
    /// The size of a symbolic axis of an ONNX model; repeatable [default: the size in --data]
    #[arg(long, value_name = "NAME=N", value_parser = named_size)]
    dim: Vec<(String, usize)>,
}

/// The rows that the library takes for a batch if it is not told.
const USUAL_BATCH_SIZE: usize = 32;

fn named_size(text: &str) -> Result<(String, usize), String> {
    let (name, size) = text.rsplit_once('=').ok_or("give an axis and its size, as in sequence=128")?;
    Ok((name.to_owned(), size.parse().map_err(|_| "give a whole number after the `=`")?))
}

impl ProgramFlags {
    /// With `guess_dims`, the program must be neither run nor written.
    pub fn options(&self, guess_dims: bool) -> LoadOptions {
        let mut options = LoadOptions::default();
        options.startup = self.startup.clone();
        options.dims = self.dim.clone();
        options.guess_dims = guess_dims;
        options
    }

    pub fn open_verified(&self, options: &LoadOptions, console: &Console) -> Result<ProgramFile> {
        let file = ProgramFile::load(&self.path, options)?;
        self.verify(&file.program, console)?;
        Ok(file)
    }

    /// For a command that runs the program on these files, given like `--data`, or else on synthetic data.
    pub fn open_to_run(
        &self,
        data: &[String],
        batch_size: Option<usize>,
        console: &Console,
    ) -> Result<ProgramFile> {
        let file = self.open_for_data(data, batch_size, console)?;
        // The passes would stumble over the first node that has no translation, and hide the others.
        if file.onnx.is_some() {
            file.program.check_runnable().map_err(|error| self.blame(error))?;
        }
        Ok(file)
    }

    /// The same, but that some of its ops may be unable to run.
    pub fn open_for_data(
        &self,
        data: &[String],
        batch_size: Option<usize>,
        console: &Console,
    ) -> Result<ProgramFile> {
        let mut options = self.options(false);
        options.data = data.to_vec();
        options.batch_size = batch_size.or(Some(USUAL_BATCH_SIZE));
        self.open_verified(&options, console)
    }

    /// The files that the flags name.
    pub fn named_files(&self) -> Vec<&Path> {
        paths(std::iter::once(&self.path).chain(&self.startup))
    }

    /// Those, and the weights that came with them.
    pub fn files<'a>(&'a self, file: &'a ProgramFile) -> Vec<&'a Path> {
        [self.named_files(), paths(&file.weight_files)].concat()
    }

    /// The model's own graph, which `output` is to be made from.
    pub fn take_onnx(&self, file: &mut ProgramFile, output: &Path) -> Result<OnnxModel> {
        file.onnx.take().ok_or_else(|| {
            let (path, fix) =
                (self.path.display(), "use .json or .pdmodel for a program, and .safetensors for weights");
            usage(format!("only an ONNX model can be written as ONNX, and {path} is none; {fix}"))
                .context(output.display())
        })
    }

    /// Verifies the program and prints its warnings.
    pub fn verify(&self, program: &Program, console: &Console) -> Result<()> {
        for warning in verify(program).map_err(|error| self.blame(error))? {
            console.warn(format_args!("{}: {warning}", escape_controls(&self.path.to_string_lossy())));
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
    /// Where to write the startup program that goes with a .pdmodel or a PIR file
    #[arg(long, value_name = "FILE", requires = "output")]
    startup_out: Option<PathBuf>,
    /// Which JSON to write [default: pir if the program is PIR, else native]
    #[arg(long, value_enum, ignore_case = true, requires = "output")]
    format: Option<JsonFormat>,
}

#[derive(Debug, Clone, Copy, PartialEq, ValueEnum)]
enum JsonFormat {
    Native,
    Pir,
}

impl OutputFlags {
    /// Finds out before any work whether the result could be written, and would destroy none of `inputs`.
    ///
    /// A main or startup program may be replaced by its successor, but not by the other.
    pub fn check(&self, program: &ProgramFlags, inputs: &[&Path]) -> Result<()> {
        let main = self.output.as_deref().map(|path| ("output", path));
        let startup = self.startup_out.as_deref().map(|path| ("startup_out", path));
        check_outputs(&Vec::from_iter(main.into_iter().chain(startup)), inputs)?;
        check_outputs(main.as_slice(), &paths(&program.startup))?;
        check_outputs(startup.as_slice(), &[&program.path])
    }

    /// The runtime that the extension stands for.
    fn named_target(&self) -> Result<Option<Target>> {
        let target = self.output.as_deref().map(Target::of_output).transpose()?;
        let is_idle = self.format.is_some() && target != Some(Target::Halfpass);
        refuse(&[("--format", is_idle)], "is only for a .json; leave it out")?;
        Ok(target)
    }

    fn writes_pir(&self, source_is_pir: bool) -> Result<bool> {
        let is_wanted = self.format.map_or(source_is_pir, |format| format == JsonFormat::Pir);
        Ok(is_wanted && self.named_target()? == Some(Target::Halfpass))
    }

    pub fn target(&self, source_is_pir: bool) -> Result<Option<Target>> {
        if self.writes_pir(source_is_pir)? { Ok(Some(Target::Paddle)) } else { self.named_target() }
    }

    /// The output, if it is an ONNX model.
    pub fn onnx(&self) -> Result<Option<&Path>> {
        let target = self.named_target()?;
        let path = self.output.as_deref().filter(|_| target == Some(Target::Onnx));
        let has_startup = path.is_some() && self.startup_out.is_some();
        refuse(&[("--startup-out", has_startup)], "is only for a .pdmodel or a PIR file; leave it out")?;
        Ok(path)
    }

    pub fn write(&self, program: &Program, source_is_pir: bool) -> Result<()> {
        match (&self.output, &self.startup_out) {
            (None, _) => Ok(()),
            (Some(main), startup) if self.writes_pir(source_is_pir)? => {
                program.save_pir(main, startup.as_deref())
            }
            (Some(main), Some(startup)) => program.save_with_startup(main, startup),
            (Some(main), None) => program.save(main),
        }
    }
}
