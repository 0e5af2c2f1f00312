//! `check`, `show` and `convert`: the commands that leave a program as it is.

use std::path::PathBuf;

use clap::Args;

use super::console::Console;
use super::flags::{OutputFlags, ProgramFlags, check_distinct, refuse};
use super::text;
use crate::error::Result;
use crate::ir::{Program, Var, VarKind};
use crate::plan::check_runnable;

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
        let program = self.program.open_verified(self.program.dims(true), console)?.program;
        if let Err(refusal) = check_runnable(&program.main) {
            console.note(format_args!("it can be rewritten, but {refusal}"));
        }
        if let Err(refusal) = check_runnable(&program.startup) {
            console.note(format_args!("it can be rewritten, but in startup {refusal}"));
        }
        let ops = text::count(program.main.nested_ops().count() as u64, "op");
        let params = text::count(program.params().count() as u64, "parameter");
        console.line(format_args!("{}: ok ({ops}, {params})", self.program.path.display()));
        Ok(())
    }
}

impl Show {
    pub fn execute(self, console: &mut Console) -> Result<()> {
        let mut program = self.program.load(self.program.dims(true))?;
        // A faulty program is listed all the same, since that is how one finds the fault.
        let verdict = self.program.verify(&program, console);
        if verdict.is_ok() {
            crate::verify::declare_temporaries(&mut program)?;
        }
        if let Some(path) = &self.svg {
            check_distinct(&[("--svg", path)], &Vec::from_iter(self.program.files()))?;
            crate::formats::write_atomic(path, crate::audit::draw(&program))?;
        }
        if self.params {
            console.print(state_table(&program));
        } else if self.svg.is_none() {
            console.print(&program);
        }
        verdict
    }
}

impl Convert {
    pub fn execute(self, console: &mut Console) -> Result<()> {
        self.output.check()?;
        match self.output.onnx()? {
            Some(path) => {
                let has_dims = !self.program.dims(false).given.is_empty();
                refuse(&[("--dim", has_dims)], "does nothing, since a copy keeps its symbolic axes")?;
                self.program.load_onnx(path)?.save(path)
            }
            None => {
                self.output.write(&self.program.open_verified(self.program.dims(false), console)?.program)
            }
        }
    }
}

fn state_table(program: &Program) -> String {
    let elements = |var: &Var| var.ty.as_ref().map_or(0, |ty| ty.elements_given(1));
    let bytes = |var: &Var| elements(var).saturating_mul(var.dtype().map_or(0, |dtype| dtype.size() as u64));
    let masters = crate::passes::training_of(program).masters;
    let masters: std::collections::HashSet<&String> = masters.iter().map(|(_, master)| master).collect();
    let kind = |var: &Var| match var.kind {
        _ if masters.contains(&var.name) => "master",
        VarKind::Param if var.stop_gradient => "frozen",
        kind => kind.name(),
    };
    let state = || program.main.vars().filter(|var| var.is_persistable() && var.ty.is_some());
    let rows = state().map(|var| {
        let ty = var.ty.iter().map(ToString::to_string).collect();
        vec![var.name.clone(), kind(var).to_owned(), ty, elements(var).to_string(), bytes(var).to_string()]
    });
    let trainable = state().filter(|var| kind(var) == "param").map(elements).fold(0, u64::saturating_add);
    let total = text::bytes(state().map(bytes).fold(0, u64::saturating_add));
    let table = text::table(&["name", "kind", "type", "elements", "bytes"], 3, rows);
    format!("{table}{}; {total} in all\n", text::count(trainable, "trainable element"))
}
