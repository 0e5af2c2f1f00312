//! `audit`: compares rewrites with fp32 on real data, and searches for a cure.

mod json;
mod listing;

use std::path::{Path, PathBuf};

use clap::Args;

use super::console::Console;
use super::flags::{AmpTuning, DataFlags, DeviceFlags, Mode, ProgramFlags, TargetFlag};
use super::flags::{at_least_one, check_distinct, float_dtype, note_fallback, refuse};
use super::pipeline::Pipeline;
use crate::audit::{self, Auditor, Report, Search, Subject};
use crate::error::{Error, ErrorKind, Result};
use crate::formats::onnx::Dims;
use crate::formats::{self, Input};
use crate::ir::{DType, Program, Var};
use crate::passes::{Amp, Level, Target};
use crate::train::checkpoint::Checkpoint;
use crate::train::{Session, SessionOptions};

/// The default number of batches, if the data has that many.
const STEPS: u64 = 8;

/// Say which op breaks in half precision, and find a cure
#[derive(Debug, Args)]
#[command(
    allow_negative_numbers = true,
    after_help = "\
Examples:
  halfpass audit net.json --data train.safetensors --html audit.html
  halfpass audit model.onnx --data feed.safetensors --policy-out policy.json
  halfpass audit net.json --optimizer adam --resume run.ckpt --data train.npz --modes fp16-o2,bf16-o3

Exit status: 0 within the tolerance, or if --policy-out found a policy that is; else 1."
)]
pub(super) struct Audit {
    #[command(flatten)]
    program: ProgramFlags,
    /// What to compare with fp32: fp16 or bf16 with -o1, -o2 or -o3 [default: the program's half type, else fp16]
    #[arg(long, value_name = "MODE,...", value_delimiter = ',')]
    modes: Vec<Mode>,
    /// The dtype of a single mode
    #[arg(long, value_name = "DTYPE", value_parser = float_dtype, conflicts_with = "modes")]
    dtype: Option<DType>,
    /// The level of a single mode [default: o2]
    #[arg(long, conflicts_with = "modes")]
    level: Option<Level>,
    /// Batches to measure [default: 8, or all if there are fewer]
    #[arg(long, value_name = "N", value_parser = at_least_one::<u64>)]
    steps: Option<u64>,
    /// The relative L2 error allowed in each output and the loss; the gradient may have ten times that
    /// [default: 0.01 for fp16, 0.05 for bf16]
    #[arg(long, value_name = "N", value_parser = tolerance)]
    tolerance: Option<f64>,
    /// Search for ops to keep in fp32, measure that policy, and write it for --policy
    #[arg(long, value_name = "FILE")]
    policy_out: Option<PathBuf>,
    /// Write the report as one self-contained page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Print a line of JSON for each batch, tensor and mode, then a summary
    #[arg(long)]
    json: bool,
    /// Values for any parameters or other state, by name; loaded after startup
    #[arg(long, value_name = "FILE", help_heading = "State")]
    weights: Option<PathBuf>,
    /// Take the weights, the step and the loss scale from a checkpoint
    #[arg(long, value_name = "FILE", help_heading = "State")]
    resume: Option<PathBuf>,
    #[command(flatten)]
    pipeline: Pipeline,
    #[command(flatten)]
    tuning: AmpTuning,
    #[command(flatten)]
    target: TargetFlag,
    #[command(flatten)]
    data: DataFlags,
    #[command(flatten)]
    device: DeviceFlags,
}

impl Audit {
    pub fn execute(self, console: &mut Console) -> Result<()> {
        self.check_flags()?;
        let input = self.program.open_to_run(&self.data.data, self.data.batch_size, console)?;
        self.audit(input, console).map_err(|error| self.program.blame(error))
    }

    fn check_flags(&self) -> Result<()> {
        self.pipeline.check()?;
        self.data.check(&[])?;
        let repeated = self.modes.iter().enumerate().any(|(index, mode)| self.modes[..index].contains(mode));
        refuse(&[("--modes", repeated)], "names a mode twice")?;
        let data = self
            .data
            .data
            .iter()
            .flat_map(|source| [source.as_str(), source.split_once('=').map_or(source, |it| it.1)]);
        let mut inputs: Vec<&Path> = data.map(Path::new).chain(self.program.files()).collect();
        inputs.extend(self.weights.iter().chain(&self.resume).map(PathBuf::as_path));
        let outputs = [("--html", &self.html), ("--policy-out", &self.policy_out)];
        let outputs: Vec<(&str, &Path)> =
            outputs.iter().filter_map(|(flag, path)| Some((*flag, path.as_deref()?))).collect();
        check_distinct(&outputs, &inputs)?;
        outputs.iter().try_for_each(|(_, path)| formats::check_writable(path))
    }

    /// One rewrite for each mode. fp32 is what they are compared with, so it counts only if it is alone.
    fn amps(&self, program: &Program) -> Result<Vec<Amp>> {
        let own = || {
            program.params().chain(program.main.vars()).filter_map(Var::dtype).find(|dtype| dtype.is_half())
        };
        let mut modes = self.modes.clone();
        if modes.is_empty() {
            modes.push(Mode::new(
                self.dtype.or_else(own).unwrap_or(DType::Fp16),
                self.level.unwrap_or_default(),
            ));
        } else if modes.len() > 1 {
            modes.retain(|mode| *mode != Mode::FP32);
        }
        self.tuning.amps(&modes)
    }

    fn audit(&self, input: Input, console: &mut Console) -> Result<()> {
        let Input { mut program, format, onnx } = input;
        let mut amps = self.amps(&program)?;
        self.pipeline.apply(&mut program)?;
        amps.iter_mut().for_each(|amp| self.target.aim(amp, &program, format, None));
        let onnx = onnx.filter(|_| amps.iter().any(|amp| amp.target == Target::Onnx));
        let shipped =
            onnx.map(|model| model.translate(&Dims { stand_ins: true, ..Dims::default() })).transpose()?;
        let subject = Subject::new(program, shipped)?;
        self.tuning.check_against(&subject.reference)?;
        if let Some(reason) = &subject.no_backward {
            console.note(format_args!("only the forward pass is audited: {reason}"));
        }
        let (mut auditor, steps) = self.open(subject, console)?;

        let (mut reports, mut done) = (Vec::new(), 0);
        console.start_progress(0, steps.saturating_mul(amps.len() as u64));
        for amp in &amps {
            reports.push(auditor.audit(amp, &mut || {
                done += 1;
                console.progress(done, || "comparing with fp32".to_owned());
            })?);
        }
        let mut trials = 0;
        let mut on_trial = || {
            trials += 1;
            console.progress(done, || format!("searching for a policy: {trials} measured"));
        };
        let search = self.policy_out.is_some().then(|| auditor.cure(&reports, &mut on_trial)).transpose()?;
        console.end_progress();

        let written = self.write_files(&auditor, &reports, search.as_ref());
        let (model, policy_file) = (&auditor.subject.model, self.policy_out.as_deref());
        if self.json {
            json::lines(model, &reports, search.as_ref()).iter().for_each(|line| console.line(line));
        } else {
            console.print(listing::text(model, &reports, search.as_ref().zip(policy_file)));
        }
        written.and(verdict(&reports, search.as_ref()))
    }

    /// Also returns the number of batches.
    fn open(&self, subject: Subject, console: &Console) -> Result<(Auditor, u64)> {
        let checkpoint = self.resume.as_deref().map(Checkpoint::read).transpose()?;
        let seed = self.device.seed.or(checkpoint.as_ref().map(Checkpoint::seed)).unwrap_or(0);
        let mut session = Session::new(&subject.reference, SessionOptions { seed, ..self.device.options() })?;
        note_fallback(console, session.fallback());
        if let Some(path) = &self.weights {
            session
                .load_weights(&formats::read_tensors(path)?)
                .map_err(|error| error.context(path.display()))?;
        }
        let first_scale = checkpoint.as_ref().and_then(Checkpoint::loss_scale);
        if let Some((checkpoint, path)) = checkpoint.zip(self.resume.as_deref()) {
            let restored = match subject.has_optimizer {
                true => checkpoint.restore(&mut session).map(drop),
                false => checkpoint.restore_model(&mut session),
            };
            restored.map_err(|error| error.context(path.display()))?;
        }
        let data = self.data.dataset(&subject.reference, session.inputs(), seed)?;
        let steps = self.steps.unwrap_or(((data.rows / data.batch_size) as u64).clamp(1, STEPS));
        let mut auditor = Auditor::new(subject, session, data, steps, self.tolerance)?;
        auditor.first_scale = first_scale;
        Ok((auditor, steps))
    }

    /// If one file fails, the other is still tried.
    fn write_files(&self, auditor: &Auditor, reports: &[Report], search: Option<&Search>) -> Result<()> {
        let policy = match (search, &self.policy_out) {
            (Some(Search::Found(cure)), Some(path)) => formats::write_atomic(path, cure.policy.to_json()),
            _ => Ok(()),
        };
        let title = self.program.path.display().to_string();
        let page = |path: &PathBuf| {
            formats::write_atomic(path, audit::page(&title, &auditor.subject.model, reports, search))
        };
        policy.and(self.html.iter().try_for_each(page))
    }
}

/// The failure that gives exit status 1.
fn verdict(reports: &[Report], search: Option<&Search>) -> Result<()> {
    let message = match (search, reports.iter().find(|report| !report.passes())) {
        (Some(Search::Hopeless(reason)), _) => format!("no policy works, so none was written: {reason}"),
        (Some(Search::Found(_)), _) | (None, None) => return Ok(()),
        (None, Some(report)) => {
            let fault = report.finding.as_ref().map(|it| format!(" ({}: {})", it.cause, it.first_bad_op));
            format!("{} is outside the tolerance{}", report.mode(), fault.unwrap_or_default())
        }
    };
    Err(Error::new(ErrorKind::Training, message))
}

fn tolerance(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|number: &f64| number.is_finite() && *number > 0.0)
        .ok_or("give a number above 0, such as 0.01")
}
