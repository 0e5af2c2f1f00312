//! `run`: the pipeline, then training or evaluation.

mod report;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use clap::Args;
use halfpass::{Error, ErrorKind, Event, Pipeline, ProgramFile, Result, Session, Target, Trainer};

use self::report::Reporter;
use super::console::{Console, count};
use super::flags::{
    AmpFlags, DataFlags, DeviceFlags, ParallelFlags, PipelineFlags, ProgramFlags, StateFlags,
};
use super::flags::{at_least_one, paths};
use super::signals;

/// Train a program; one that has no optimizer is only evaluated
#[derive(Debug, Args)]
#[command(
    allow_negative_numbers = true,
    after_help = "\
Examples:
  halfpass run net.json --optimizer momentum --lr 0.02 --dtype bf16 --data train.safetensors \\
      --epochs 10 --shuffle --eval test.safetensors --export weights.safetensors
  halfpass run main.pdmodel --startup startup.pdmodel --dtype fp16 --synthetic --steps 20 --json
  halfpass run half.json --data train.npz --steps 5000 --checkpoint run.ckpt --resume run.ckpt
  halfpass run net.json --weights weights.safetensors --data test.safetensors"
)]
pub(super) struct Run {
    #[command(flatten)]
    program: ProgramFlags,
    /// Print a line of JSON for each step, then a summary
    #[arg(long)]
    json: bool,
    /// Print this variable after each step; repeatable
    #[arg(long, value_name = "NAME")]
    fetch: Vec<String>,
    #[command(flatten)]
    pipeline: PipelineFlags,
    #[command(flatten)]
    amp: AmpFlags,
    #[command(flatten)]
    parallel: ParallelFlags,
    #[command(flatten)]
    data: DataFlags,
    #[command(flatten)]
    epochs: EpochFlags,
    #[command(flatten)]
    state: StateFlags,
    #[command(flatten)]
    device: DeviceFlags,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Data")]
struct EpochFlags {
    /// Stop once N steps are done, counting those before a resume [default: one epoch; 10 with --synthetic]
    #[arg(long, value_name = "N")]
    steps: Option<u64>,
    /// Go through the data N times; rows that do not fill a last batch are left out
    #[arg(long, value_name = "N", conflicts_with_all = ["steps", "synthetic"], value_parser = at_least_one::<u64>)]
    epochs: Option<u64>,
    /// Take the rows in a new random order each epoch
    #[arg(long, requires = "data", conflicts_with = "synthetic")]
    shuffle: bool,
    /// Data to evaluate on at the end, given like --data
    #[arg(long, value_name = "FILE")]
    eval: Vec<String>,
    /// Also evaluate every N steps
    #[arg(long, value_name = "N", requires = "eval", value_parser = at_least_one::<u64>)]
    eval_every: Option<u64>,
}

impl Run {
    pub fn execute(self, console: &mut Console) -> Result<()> {
        let mut pipeline = self.pipeline.pipeline()?;
        self.data.check(&self.epochs.eval)?;
        pipeline.amp = self.amp.optional_amp()?;
        let world = self.parallel.join(self.data.batch_size, console)?;
        let data = if self.data.is_given() { &self.data.data } else { &self.epochs.eval };
        let file =
            self.program.open_to_run(data, self.data.batch_size.map(|size| size / world.size()), console)?;
        self.check_outputs(&file.weight_files, console)?;
        let trainer = self.open(file, pipeline, console);
        trainer.and_then(|trainer| self.train(trainer, console)).map_err(|error| self.program.blame(error))
    }

    /// Only the first rank writes, and so only it needs the folders.
    fn check_outputs(&self, weights: &[PathBuf], console: &Console) -> Result<()> {
        let inputs =
            [self.program.named_files(), self.data.files(&self.epochs.eval), paths(&self.amp.tuning.policy)];
        let is_first = console.world.rank() == 0;
        console.world.agree(if is_first {
            self.state.check_outputs(&inputs.concat(), weights)
        } else {
            Ok(())
        })
    }

    fn open(
        &self,
        mut file: ProgramFile,
        mut pipeline: Pipeline,
        console: &Console,
    ) -> Result<(Trainer, Stop)> {
        let mut options = self.state.options();
        options.steps = self.epochs.steps;
        options.epochs = self.epochs.epochs;
        options.eval_every = self.epochs.eval_every;
        let onnx = options
            .export
            .as_deref()
            .filter(|path| Target::of_output(path).is_ok_and(|it| it == Target::Onnx));
        options.onnx = onnx.map(|path| self.program.take_onnx(&mut file, path)).transpose()?;
        let stop = Stop { flag: options.stop.clone(), on_signals: options.checkpoint.is_some() };

        self.amp.tuning.check_against(file.program.trains() || pipeline.minimize.is_some())?;
        pipeline.data_parallel = self.parallel.pass_to_run(&file.program, &pipeline, console)?;
        let (program, report) = pipeline.apply(file.program)?;
        report
            .and_then(|report| report.idle_recipe(super::flags::as_flag))
            .into_iter()
            .for_each(|note| console.note(note));
        let checkpoint = self.state.read_checkpoint()?;
        let mut how = self.device.options(console.world, checkpoint.as_ref());
        how.fetch.clone_from(&self.fetch);
        let mut session = Session::new(&program, how)?;
        // A saved state has a rate too, which must not silently beat the flag.
        if self.state.load_weights(&mut session, console)? {
            self.pipeline.minimize.constant_rate().map(|lr| session.set_lr(lr)).transpose()?;
        }
        let mut trainer = Trainer::new(session, options);
        checkpoint.map(|checkpoint| trainer.resume(checkpoint)).transpose()?;
        Ok((trainer, stop))
    }

    fn train(&self, (mut trainer, stop): (Trainer, Stop), console: &mut Console) -> Result<()> {
        let (data, eval) = (self.data.data().shuffle(self.epochs.shuffle), self.data.read(&self.epochs.eval));
        let mut reporter = Reporter::new(console, self.json);
        let report = trainer.run(data, eval, |event| {
            if stop.on_signals && matches!(event, Event::Start { .. }) {
                signals::catch_stops(&stop.flag)?;
            }
            reporter.show(&event)?;
            // With nobody reading and no file to write, further steps would be for nothing.
            stop.flag.fetch_or(!reporter.console.is_heard() && !self.state.writes(), Ordering::Relaxed);
            Ok(())
        })?;
        if report.stopped && stop.on_signals {
            let message = format!("interrupted after {}", count(report.applied + report.skipped, "step"));
            return console.world.agree(Err(Error::new(ErrorKind::Training, message)));
        }
        Ok(())
    }
}

/// How a run can be stopped early.
struct Stop {
    flag: Arc<AtomicBool>,
    /// Without a checkpoint there is nothing to save, and a signal may as well end the process.
    on_signals: bool,
}
