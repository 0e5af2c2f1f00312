//! `rewrite`: runs the pipeline, writes the result and says what it did.

use std::path::Path;
use std::time::Duration;

use clap::Args;
use halfpass::{Amp, AmpReport, Pipeline, Program, Result, SessionOptions, Target};
use serde::Serialize;
use similar::{Algorithm, TextDiff};

use super::console::Console;
use super::flags::{
    AmpFlags, DataFlags, OutputFlags, ParallelFlags, PipelineFlags, ProgramFlags, TargetFlag, paths, refuse,
};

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
  halfpass rewrite model.onnx --recipe fp8 --data inputs.safetensors -o fp8.onnx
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
    pipeline: PipelineFlags,
    #[command(flatten)]
    amp: AmpFlags,
    #[command(flatten)]
    target: TargetFlag,
    #[command(flatten)]
    parallel: ParallelFlags,
    #[command(flatten, next_help_heading = "Calibration of fp8 in ONNX")]
    data: DataFlags,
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
        let (pipeline, amp) = (self.pipeline.pipeline()?, self.amp.amp()?);
        self.output.check(&self.program, &[paths(&self.amp.tuning.policy), self.data.files(&[])].concat())?;
        self.data.check(&[])?;
        if amp.recipe.is_none() || self.output.output.is_some() && self.output.onnx()?.is_none() {
            refuse(&self.data.given(), "only calibrates --recipe fp8 for an ONNX output; leave it out")?;
        }
        let (report, diff) = match self.output.onnx()? {
            Some(path) => (self.rewrite_onnx(amp, path, console)?, None),
            None => self.rewrite_program(pipeline, amp, console)?,
        };
        report.idle_recipe(super::flags::as_flag).into_iter().for_each(|note| console.note(note));
        if self.json {
            return console.json(&JsonReport { report: &report, diff: diff.as_deref() });
        }
        diff.iter().for_each(|diff| console.print(format_args!("{diff}\n")));
        if self.explain {
            let decisions: String = report.decisions.iter().map(|decision| format!("{decision}\n")).collect();
            console.print(decisions + "\n");
        }
        console.print(report);
        Ok(())
    }

    /// The report, and the diff if that was asked for.
    fn rewrite_program(
        &self,
        mut pipeline: Pipeline,
        mut amp: Amp,
        console: &Console,
    ) -> Result<(AmpReport, Option<String>)> {
        let is_written = self.output.output.is_some();
        let file = self.program.open_verified(&self.program.options(!is_written), console)?;
        self.output.check(&self.program, &paths(&file.weight_files))?;
        self.amp.tuning.check_against(file.program.trains() || pipeline.minimize.is_some())?;
        match self.target.target.or(self.output.target(file.is_pir)?) {
            Some(target) => amp.target = target,
            None => pipeline.source_target = Some(file.target),
        }
        pipeline.amp = Some(amp.clone());
        pipeline.data_parallel = self.parallel.pass_to_write(&file.program, &pipeline)?;
        let graph = file.onnx.filter(|_| !is_written).map(|model| (model, file.program.clone()));

        let rewrite = || {
            let (mut before, mut is_past) = (self.diff.then(|| file.program.clone()), false);
            let (program, report) = pipeline.apply_observed(file.program, |pass, program| {
                is_past |= pass == "amp";
                before.iter_mut().filter(|_| !is_past).for_each(|before| before.clone_from(program));
            })?;
            let mut report = report.expect("the pipeline has a rewrite");
            // The graph has its own count of casts and bytes, which is the one that `-o` would give.
            if let Some((mut model, translation)) = graph.filter(|_| report.target == Target::Onnx) {
                report = model.rewrite_from(translation, &amp)?;
            }
            let diff =
                before.map(|before| Ok(diff(&listing(before)?, &listing(program.clone())?))).transpose()?;
            self.output.write(&program, file.is_pir)?;
            // The process is about to end, and freeing a large program piece by piece takes a while.
            std::mem::forget(program);
            Ok((report, diff))
        };
        rewrite().map_err(|error| self.program.blame(error))
    }

    /// Edits the model's own graph, where other outputs are written from its translation.
    fn rewrite_onnx(&self, mut amp: Amp, path: &Path, console: &Console) -> Result<AmpReport> {
        let mut file = self.program.open_verified(&self.program.options(true), console)?;
        let mut model = self.program.take_onnx(&mut file, path)?;
        let is_other = self.target.target.is_some_and(|target| target != Target::Onnx);
        refuse(&[("--target", is_other)], "must be onnx for an ONNX output; leave it out")?;
        self.pipeline.refuse_all(FORWARD_ONLY)?;
        self.parallel.refuse_all(FORWARD_ONLY)?;
        self.amp.tuning.refuse_scaling(FORWARD_ONLY)?;
        refuse(&[("--diff", self.diff)], "compares listings, which an ONNX file lacks; use --explain")?;
        if self.data.is_given() {
            let sized = self.program.open_for_data(&self.data.data, self.data.batch_size, console)?;
            let calibrated = amp.calibrate(&sized.program, self.data.data(), SessionOptions::default());
            calibrated.map_err(|error| self.program.blame(error))?;
        }
        let report = model.rewrite_from(file.program, &amp).map_err(|error| self.program.blame(error))?;
        model.save(path)?;
        Ok(report)
    }
}

/// With the type of every temporary, so that a change of precision shows.
fn listing(mut program: Program) -> Result<String> {
    program.infer_types()?;
    Ok(program.to_string())
}

fn diff(before: &str, after: &str) -> String {
    let diff =
        TextDiff::configure().algorithm(Algorithm::Patience).timeout(DIFF_PATIENCE).diff_lines(before, after);
    diff.unified_diff().header("before", "after").to_string()
}
