//! `rewrite`: runs the pipeline, writes the result and says what it did.

use std::path::Path;
use std::time::Duration;

use clap::Args;
use serde::Serialize;
use similar::{Algorithm, TextDiff};

use super::console::Console;
use super::flags::{AmpFlags, OutputFlags, ParallelFlags, ProgramFlags, TargetFlag, refuse};
use super::pipeline::Pipeline;
use crate::error::{Error, Result};
use crate::formats::Input;
use crate::ir::Program;
use crate::onnx::OnnxModel;
use crate::passes::{Amp, AmpReport, Target};
use crate::verify::declare_temporaries;

/// After this long, the search for the shortest diff settles for a longer one.
const DIFF_PATIENCE: Duration = Duration::from_secs(2);

const FORWARD_ONLY: &str = "is for training, but an ONNX file holds only the forward pass; \
                            write a .json, or train with `run --export tuned.onnx`";

/// Rewrite a program to mixed precision
#[derive(Debug, Args)]
#[command(
    allow_negative_numbers = true,
    after_help = "\
Examples:
  halfpass rewrite main.pdmodel --startup startup.pdmodel -o half.pdmodel --startup-out init.pdmodel
  halfpass rewrite net.json --optimizer adam --dtype bf16 --clip-norm 1 -o half.json
  halfpass rewrite model.onnx -o half.onnx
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
    #[command(flatten)]
    target: TargetFlag,
    #[command(flatten)]
    parallel: ParallelFlags,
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
        let outcome = match self.output.onnx()? {
            Some(path) => self.rewrite_onnx(&amp, path, console).map(|report| (report, None)),
            None => self.rewrite_program(amp, console),
        };
        let (report, diff) = outcome?;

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

    /// The report, and the diff if that was asked for.
    fn rewrite_program(&self, mut amp: Amp, console: &Console) -> Result<(AmpReport, Option<String>)> {
        let dims = self.program.dims(self.output.output.is_none());
        let Input { mut program, format, onnx } = self.program.open_verified(dims, console)?;
        let rewrite = || {
            self.pipeline.apply(&mut program)?;
            self.amp.tuning.check_against(&program)?;
            self.target.aim(&mut amp, &program, format, self.output.format()?);
            let before = self.diff.then(|| listing(&program)).transpose()?;
            // The graph has its own count of casts and bytes, which is the one that `-o` would give.
            let graph = onnx.filter(|_| amp.target == Target::Onnx && self.output.output.is_none());
            let of_graph =
                graph.map(|model| OnnxModel::new(model).rewrite_as(program.clone(), &amp)).transpose()?;
            let report = of_graph.unwrap_or(amp.apply_in_place(&mut program)?);
            self.parallel.apply(&mut program, self.pipeline.has_divisor())?;
            let diff = before.map(|before| Ok(diff(&before, &listing(&program)?))).transpose()?;
            self.output.write(&program)?;
            Ok((report, diff))
        };
        let outcome = rewrite().map_err(|error| self.program.blame(error));
        // The process is about to end, and freeing a large program piece by piece takes a while.
        std::mem::forget(program);
        outcome
    }

    /// Edits the model's own graph, where other outputs are written from its translation.
    fn rewrite_onnx(&self, amp: &Amp, path: &Path, console: &Console) -> Result<AmpReport> {
        let mut model = self.program.load_onnx(path)?;
        let is_other = self.target.target.is_some_and(|target| target != Target::Onnx);
        refuse(&[("--target", is_other)], "must be onnx for an ONNX output; leave it out")?;
        self.pipeline.refuse_all(FORWARD_ONLY)?;
        self.parallel.refuse_all(FORWARD_ONLY)?;
        self.amp.tuning.refuse_scaling(FORWARD_ONLY)?;
        refuse(&[("--diff", self.diff)], "compares listings, which an ONNX file lacks; use --explain")?;
        let program = model.translate(&self.program.dims(true))?;
        self.program.verify(&program, console)?;
        let report = model.rewrite_as(program, amp).map_err(|error| self.program.blame(error))?;
        model.save(path)?;
        Ok(report)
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
