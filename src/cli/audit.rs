//! `audit`: compares rewrites with fp32 on real data, and searches for a cure.

use std::path::{Path, PathBuf};

use clap::Args;
use halfpass::{
    Amp, AuditOptions, Checkpoint, DType, ErrorKind, Level, Like, Pipeline, Program, ProgramFile, Result,
    World, audit, check_outputs, read_tensors,
};

use super::console::Console;
use super::flags::{AmpTuning, DataFlags, DeviceFlags, Mode, PipelineFlags, ProgramFlags, TargetFlag};
use super::flags::{at_least_one, float_dtype, paths, refuse};

/// Say which op breaks in half precision, and find a cure
#[derive(Debug, Args)]
#[command(
    allow_negative_numbers = true,
    after_help = "\
Examples:
  halfpass audit net.json --data train.safetensors --html audit.html
  halfpass audit model.onnx --data feed.safetensors --policy-out policy.json
  halfpass audit model.onnx --data feed.safetensors --like autocast
  halfpass audit net.json --optimizer adam --resume run.ckpt --data train.npz --modes fp16-o2,bf16-o3
  halfpass audit net.json --data train.npz --modes bf16-o2,bf16-o2+fp8,bf16-o2+mxfp8,bf16-o2+nvfp4

Exit status: 0 within the tolerance, or if --policy-out found a policy that is; else 1."
)]
pub(super) struct Audit {
    #[command(flatten)]
    program: ProgramFlags,
    /// Search for ops to keep in fp32 and layers to keep out of a recipe, measure that policy, and write it for --policy
    #[arg(long, value_name = "FILE")]
    policy_out: Option<PathBuf>,
    /// Write the report as one self-contained page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Print a line of JSON for each batch, tensor and mode, then a summary
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    flags: AuditFlags,
    #[command(flatten)]
    data: DataFlags,
}

/// What to measure, and from which state.
#[derive(Debug, Args)]
pub(super) struct AuditFlags {
    /// What to compare with fp32: fp16 or bf16 with -o1, -o2 or -o3, and perhaps a recipe, as in bf16-o2+mxfp8
    /// [default: the program's half type, else fp16]
    #[arg(long, value_name = "MODE,...", value_delimiter = ',')]
    modes: Vec<Mode>,
    /// The dtype of a single mode
    #[arg(long, value_name = "DTYPE", value_parser = float_dtype, conflicts_with = "modes")]
    dtype: Option<DType>,
    /// The level of a single mode [default: o2]
    #[arg(long, conflicts_with = "modes")]
    level: Option<Level>,
    /// Whose half precision to judge: halfpass (our rewrite), autocast (torch.autocast) or half (model.half())
    #[arg(long, value_name = "NAME", default_value_t)]
    like: Like,
    /// Batches to measure [default: 8, or all if there are fewer]
    #[arg(long, value_name = "N", value_parser = at_least_one::<u64>)]
    steps: Option<u64>,
    /// The relative L2 error allowed in each output and the loss; the gradient may have ten times that
    /// [default: 0.01 for fp16, 0.05 for bf16; recipes have their own]
    #[arg(long, value_name = "N", value_parser = tolerance)]
    tolerance: Option<f64>,
    /// Values for any parameters or other state, by name; loaded after startup
    #[arg(long, value_name = "FILE", help_heading = "State")]
    weights: Option<PathBuf>,
    /// Take the weights, the step and the loss scale from a checkpoint
    #[arg(long, value_name = "FILE", help_heading = "State")]
    resume: Option<PathBuf>,
    #[command(flatten)]
    pipeline: PipelineFlags,
    #[command(flatten)]
    tuning: AmpTuning,
    #[command(flatten)]
    target: TargetFlag,
    #[command(flatten)]
    device: DeviceFlags,
}

impl Audit {
    pub fn execute(self, console: &mut Console) -> Result<()> {
        let pipeline = self.flags.check()?;
        self.data.check(&[])?;
        self.check_outputs(&self.program.named_files())?;
        let file = self.program.open_for_data(&self.data.data, self.data.batch_size, console)?;
        self.check_outputs(&paths(&file.weight_files))?;
        self.audit(file, pipeline, console).map_err(|error| self.program.blame(error))
    }

    /// Only the policy that was found may replace `--policy`, whose patterns it includes.
    fn check_outputs(&self, of_program: &[&Path]) -> Result<()> {
        let inputs =
            [of_program, &self.data.files(&[]), &paths(self.flags.weights.iter().chain(&self.flags.resume))]
                .concat();
        let page = self.html.as_deref().map(|path| ("html", path));
        let policy = self.policy_out.as_deref().map(|path| ("policy_out", path));
        check_outputs(&Vec::from_iter(page.into_iter().chain(policy)), &inputs)?;
        check_outputs(page.as_slice(), &paths(&self.flags.tuning.policy))
    }

    fn audit(&self, file: ProgramFile, pipeline: Pipeline, console: &mut Console) -> Result<()> {
        let mut options = self.flags.options(pipeline, &file.program)?;
        options.cure = self.policy_out.is_some();
        let outcome = audit(file, self.data.data(), options, |event| console.show(&event));
        console.end_progress();
        let mut report = outcome.map_err(|error| match &self.flags.weights {
            Some(path) if error.kind() == ErrorKind::Data && error.settings().eq(["weights"]) => {
                error.context(path.display())
            }
            _ => error,
        })?;

        // If one file fails, the other is still tried.
        let policy_out = self.policy_out.as_ref().filter(|_| report.policy.is_some());
        let policy = policy_out.map_or(Ok(()), |path| report.save_policy(path));
        let page = self.html.as_ref().map_or(Ok(()), |path| report.save_html(path));
        if self.json {
            console.json_lines(&report)?;
        } else {
            console.print(&report);
        }
        policy.and(page).and(report.check())
    }
}

impl AuditFlags {
    /// Finds the usage errors that show without reading the program, and returns the passes ahead of the rewrite.
    pub fn check(&self) -> Result<Pipeline> {
        let pipeline = self.pipeline.pipeline()?;
        Mode::check_distinct(&self.modes).map(|()| pipeline)
    }

    pub fn options(&self, pipeline: Pipeline, program: &Program) -> Result<AuditOptions> {
        let mut options = AuditOptions::default();
        options.pipeline = pipeline;
        if self.like != Like::Halfpass {
            let own = [("--level", self.level.is_some()), ("--target", self.target.target.is_some())];
            refuse(&own, &format!("does nothing with --like {}", self.like))?;
        }
        options.modes = self.amps()?;
        options.pipeline.source_target = self.target.target;
        options.modes.iter_mut().for_each(|amp| amp.target = self.target.target.unwrap_or_default());
        // The audit lends a backward pass to any program with a loss.
        let has_loss =
            program.loss.is_some() || options.pipeline.loss.is_some() || options.pipeline.add_loss.is_some();
        self.tuning.check_against(program.trains() || has_loss)?;
        options.weights = self.weights.as_ref().map(read_tensors).transpose()?;
        options.resume = self.resume.as_ref().map(Checkpoint::read).transpose()?;
        options.session = self.device.options(World::default(), options.resume.as_ref());
        options.like = self.like;
        options.steps = self.steps;
        options.tolerance = self.tolerance;
        Ok(options)
    }

    /// One rewrite for each mode. fp32 is what they are compared with, so it counts only if it is alone.
    fn amps(&self) -> Result<Vec<Amp>> {
        let mut modes = self.modes.clone();
        if modes.is_empty() {
            modes.push(Mode::new(self.dtype, self.level.unwrap_or_default()));
        } else if modes.len() > 1 {
            modes.retain(|mode| *mode != Mode::FP32);
        }
        self.tuning.amps(&modes)
    }
}

fn tolerance(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|number: &f64| number.is_finite() && *number > 0.0)
        .ok_or("give a number above 0, such as 0.01")
}
