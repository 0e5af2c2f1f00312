//! `rewrite`: runs the pipeline, writes the result and says what it did.

use std::time::Duration;

use clap::Args;
use serde::Serialize;
use similar::{Algorithm, TextDiff};

use super::console::Console;
use super::flags::{AmpFlags, OutputFlags, ProgramFlags};
use super::pipeline::Pipeline;
use crate::error::{Error, Result};
use crate::ir::Program;
use crate::passes::AmpReport;
use crate::verify::declare_temporaries;

/// After this long, the search for the shortest diff settles for a longer one.
const DIFF_PATIENCE: Duration = Duration::from_secs(2);

/// Rewrite a program to mixed precision
#[derive(Debug, Args)]
#[command(
    allow_negative_numbers = true,
    after_help = "\
Examples:
  halfpass rewrite main.pdmodel --startup startup.pdmodel -o half.pdmodel --startup-out init.pdmodel
  halfpass rewrite net.json --optimizer adam --dtype bf16 --clip-norm 1 -o half.json
  halfpass rewrite net.json --keep-fp32 softmax --explain"
)]
#[command(mut_arg("output", |flag| flag.required_unless_present_any(["explain", "diff", "json"])))]
pub(super) struct Rewrite {
    #[command(flatten)]
    program: ProgramFlags,
    #[command(flatten)]
    output: OutputFlags,
    /// Give each op's precision, with the reason
    #[arg(long)]
    explain: bool,
    /// Show the rewrite as a diff of the listing
    #[arg(long)]
    diff: bool,
    /// Print the whole report as one line of JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    pipeline: Pipeline,
    #[command(flatten)]
    amp: AmpFlags,
}

#[derive(Serialize)]
struct JsonReport<'a> {
    #[serde(flatten)]
    report: &'a AmpReport,
    #[serde(skip_serializing_if = "Option::is_none")]
    diff: Option<&'a str>,
}

impl Rewrite {
    pub fn execute(self, console: &mut Console) -> Result<()> {
        self.pipeline.check()?;
        let amp = self.amp.amp()?;
        self.output.check()?;
        let dims = self.program.dims(self.output.output.is_none());
        let mut program = self.program.load_verified(dims, console)?;
        let mut rewrite = || {
            self.pipeline.apply(&mut program)?;
            self.amp.tuning.check_against(&program)?;
            let before = self.diff.then(|| listing(&program)).transpose()?;
            let report = amp.apply(&mut program)?;
            let diff = before.map(|before| Ok(diff(&before, &listing(&program)?))).transpose()?;
            self.output.write(&program)?;
            Ok((report, diff))
        };
        let (report, diff) = rewrite().map_err(|error| self.program.blame(error))?;
        // The process is about to end, and freeing a large program piece by piece takes a while.
        std::mem::forget(program);

        if self.json {
            let json = serde_json::to_string(&JsonReport { report: &report, diff: diff.as_deref() });
            console.line(json.map_err(|error| Error::program(error.to_string()))?);
            return Ok(());
        }
        diff.iter().for_each(|diff| console.line(diff));
        if self.explain {
            console.line(report.decisions.iter().map(|decision| format!("{decision}\n")).collect::<String>());
        }
        console.print(report);
        Ok(())
    }
}

/// With the type of every temporary, so that a change of precision shows.
fn listing(program: &Program) -> Result<String> {
    let mut program = program.clone();
    declare_temporaries(&mut program)?;
    Ok(program.to_string())
}

fn diff(before: &str, after: &str) -> String {
    let diff =
        TextDiff::configure().algorithm(Algorithm::Patience).timeout(DIFF_PATIENCE).diff_lines(before, after);
    diff.unified_diff().header("before", "after").to_string()
}
