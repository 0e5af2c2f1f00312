//! `bench`: times one program in several precisions, side by side.

use std::path::PathBuf;
use std::time::Instant;

use clap::Args;
use halfpass::{BenchOptions, Result, bench};

use super::console::Console;
use super::flags::{AmpTuning, DeviceFlags, Mode, ParallelFlags, PipelineFlags, ProgramFlags, at_least_one};

/// Time a step in several precisions, on synthetic data
#[derive(Debug, Args)]
#[command(
    allow_negative_numbers = true,
    after_help = "\
Examples:
  halfpass bench main.pdmodel --startup startup.pdmodel --batch-size 64
  halfpass bench net.json --optimizer adam --modes bf16-o2 --profile
  halfpass bench net.json --optimizer adam --json > before.jsonl
  halfpass bench net.json --optimizer adam --baseline before.jsonl"
)]
pub(super) struct Bench {
    #[command(flatten)]
    program: ProgramFlags,
    /// What to time: fp32, or fp16 or bf16 with -o1, -o2 or -o3, and perhaps a recipe, as in bf16-o2+mxfp8
    #[arg(
        long,
        value_name = "MODE,...",
        value_delimiter = ',',
        default_value = "fp32,bf16-o2,fp16-o2,bf16-o3"
    )]
    modes: Vec<Mode>,
    /// Timed steps
    #[arg(long, value_name = "N", default_value = "20", value_parser = at_least_one::<usize>)]
    steps: usize,
    /// Steps before the timed ones
    #[arg(long, value_name = "N", default_value = "3")]
    warmup: usize,
    /// Rows in a batch [default: what the program fixes, else 32]
    #[arg(long, value_name = "N", value_parser = at_least_one::<usize>)]
    batch_size: Option<usize>,
    /// Accepted for symmetry with `run`; the data is always synthetic
    #[arg(long, hide = true)]
    synthetic: bool,
    /// Also give the time of each kernel
    #[arg(long)]
    profile: bool,
    /// Compare with the saved output of an earlier `bench --json`
    #[arg(long, value_name = "FILE")]
    baseline: Option<PathBuf>,
    /// Print a line of JSON for each mode
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    pipeline: PipelineFlags,
    #[command(flatten)]
    tuning: AmpTuning,
    #[command(flatten)]
    parallel: ParallelFlags,
    #[command(flatten)]
    device: DeviceFlags,
}

impl Bench {
    pub fn execute(self, console: &mut Console) -> Result<()> {
        let mut options = BenchOptions::default();
        options.pipeline = self.pipeline.pipeline()?;
        options.modes = self.tuning.amps(&self.modes)?;
        Mode::check_distinct(&self.modes)?;
        let world = self.parallel.join(self.batch_size, console)?;
        let began = Instant::now();
        let program =
            self.program.open_to_run(&[], self.batch_size.map(|size| size / world.size()), console)?.program;
        options.load_time = began.elapsed();
        self.tuning.check_against(program.trains() || options.pipeline.minimize.is_some())?;
        options.pipeline.data_parallel = self.parallel.pass_to_run(&program, &options.pipeline, console)?;
        options.session = self.device.options(world, None);
        options.batch_size = self.batch_size;
        options.warmup = self.warmup;
        options.steps = self.steps;
        options.profile = self.profile;
        options.baseline = self.baseline;

        let outcome = bench(program, &options, |event| console.show(&event));
        console.end_progress();
        let report = outcome.map_err(|error| self.program.blame(error))?;
        if self.json {
            console.json_lines(&report)?;
            report.remarks().iter().for_each(|remark| console.note(remark));
        } else {
            console.print(&report);
        }
        report.failure.map_or(Ok(()), |error| Err(self.program.blame(error)))
    }
}
