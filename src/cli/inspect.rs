//! `check`, `show` and `convert`: the commands that leave a program as it is.

use std::path::PathBuf;

use clap::Args;
use halfpass::{Block, OnnxModel, ProgramFile, Result, check_outputs};

use super::console::{Console, count};
use super::flags::{OutputFlags, ProgramFlags, as_flag, paths, refuse};

/// Verify a program, and report all its faults
#[derive(Debug, Args)]
#[command(after_help = "\
Examples:
  halfpass check net.json
  halfpass check main.pdmodel --startup startup.pdmodel")]
pub(super) struct Check {
    #[command(flatten)]
    program: ProgramFlags,
}

/// List a program's variables and ops
#[derive(Debug, Args)]
#[command(after_help = "\
Examples:
  halfpass show net.json
  halfpass show half.json --params
  halfpass show half.json --svg half.svg")]
pub(super) struct Show {
    #[command(flatten)]
    program: ProgramFlags,
    /// List only the parameters and other state, with their sizes
    #[arg(long)]
    params: bool,
    /// Draw the main program, coloured by precision, in place of the listing
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
}

/// Write a program in another format
#[derive(Debug, Args)]
#[command(after_help = "\
Examples:
  halfpass convert main.pdmodel --startup startup.pdmodel -o net.json
  halfpass convert net.json -o main.pdmodel --startup-out startup.pdmodel")]
#[command(mut_arg("output", |flag| flag.required(true)))]
pub(super) struct Convert {
    #[command(flatten)]
    program: ProgramFlags,
    #[command(flatten)]
    output: OutputFlags,
}

impl Check {
    pub fn execute(self, console: &mut Console) -> Result<()> {
        let program = self.program.open_verified(&self.program.options(true), console)?.program;
        if let Err(refusal) = program.check_runnable() {
            console.note(format_args!("it can be rewritten, but {}", refusal.spelled(as_flag)));
        }
        let (ops, params) = (
            count(count_ops(&program.main) as u64, "op"),
            count(program.params().count() as u64, "parameter"),
        );
        console.line(format_args!("{}: ok ({ops}, {params})", self.program.path.display()));
        Ok(())
    }
}

fn count_ops(block: &Block) -> usize {
    block.ops.len() + block.ops.iter().flat_map(|op| &op.blocks).map(count_ops).sum::<usize>()
}

impl Show {
    pub fn execute(self, console: &mut Console) -> Result<()> {
        let mut file = ProgramFile::load(&self.program.path, &self.program.options(true))?;
        // A faulty program is listed all the same, since that is how one finds the fault.
        let verdict = self.program.verify(&file.program, console);
        if verdict.is_ok() {
            file.program.infer_types()?;
        }
        if let Some(path) = &self.svg {
            check_outputs(&[("svg", path)], &self.program.files(&file))?;
            file.program.save_svg(path)?;
        }
        if self.params {
            console.print(file.program.state_table());
        } else if self.svg.is_none() {
            console.print(&file.program);
        }
        verdict
    }
}

impl Convert {
    pub fn execute(self, console: &mut Console) -> Result<()> {
        self.output.check(&self.program, &[])?;
        let options = self.program.options(false);
        let Some(path) = self.output.onnx()? else {
            let file = self.program.open_verified(&options, console)?;
            self.output.check(&self.program, &paths(&file.weight_files))?;
            return self.output.write(&file.program, file.is_pir);
        };
        refuse(&[("--dim", !options.dims.is_empty())], "does nothing, since a copy keeps its symbolic axes")?;
        // A copy needs no translation, so any opset will do.
        let model = OnnxModel::load(&self.program.path).ok().filter(|_| options.startup.is_none());
        let translated =
            || self.program.take_onnx(&mut ProgramFile::load(&self.program.path, &options)?, path);
        model.map_or_else(translated, Ok)?.save(path)
    }
}
