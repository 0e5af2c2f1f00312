//! `run`: the pipeline, then training or evaluation.

mod interrupt;
mod report;
mod training;

use std::path::Path;

use clap::Args;

use self::report::Reporter;
use super::console::Console;
use super::flags::{AmpFlags, DataFlags, DeviceFlags, ParallelFlags, ProgramFlags, StateFlags};
use super::flags::{at_least_one, note_fallback, refuse};
use super::pipeline::Pipeline;
use crate::error::{Error, Result};
use crate::ir::Program;
use crate::passes::Amp;
use crate::train::checkpoint::Checkpoint;
use crate::train::data::Dataset;
use crate::train::{self, Session, SessionOptions, Tally, World};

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
    pipeline: Pipeline,
    #[command(flatten)]
    amp: AmpFlags,
    #[command(flatten)]
    parallel: ParallelFlags,
    #[command(flatten)]
    data: DataFlags,
    #[command(flatten)]
    schedule: Schedule,
    #[command(flatten)]
    state: StateFlags,
    #[command(flatten)]
    device: DeviceFlags,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Data")]
struct Schedule {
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
        self.check_flags()?;
        let amp = self.amp.optional_amp()?;
        let world = self.parallel.join(self.data.batch_size, console)?;
        world.on_first(|| self.check_outputs())?;
        self.state.load_original(&self.program)?;
        let data = if self.data.is_given() { &self.data.data } else { &self.schedule.eval };
        let mut program = self.program.open_to_run(data, self.slice_size(world), console)?.program;
        let outcome = self.prepare(&mut program, amp, console).and_then(|()| match train::trains(&program) {
            true => self.train(&program, console),
            false => self.evaluate(&program, console),
        });
        outcome.map_err(|error| self.program.blame(error))
    }

    fn check_flags(&self) -> Result<()> {
        self.pipeline.check()?;

        self.data.check(&self.schedule.eval)?;
        self.state.checkpointer().map(drop)
    }

    fn check_outputs(&self) -> Result<()> {
        let sources = self.data.data.iter().chain(&self.schedule.eval);
        let files =
            sources.flat_map(|source| [source.as_str(), source.split_once('=').map_or(source, |it| it.1)]);
        let inputs: Vec<&Path> = files.map(Path::new).chain([self.program.path.as_path()]).collect();
        self.state.check_outputs(&inputs)
    }

    /// The rows that each rank takes of a batch.
    fn slice_size(&self, world: World) -> Option<usize> {
        self.data.batch_size.map(|size| size / world.size)
    }

    fn prepare(&self, program: &mut Program, amp: Option<Amp>, console: &Console) -> Result<()> {
        self.pipeline.apply(program)?;
        crate::passes::eval_mode_note(program).into_iter().for_each(|note| console.note(note));
        if !self.schedule.eval.is_empty() || !train::trains(program) {
            let random = crate::passes::random_in_evaluation(program);
            if !random.is_empty() {
                console.note(format_args!("evaluation still draws random numbers: {}", random.join(", ")));
            }
        }
        self.amp.tuning.check_against(program)?;
        if let Some(amp) = amp {
            let unrounded = program.weights.clone();
            amp.apply_in_place(program)?;
            // The session rounds them itself, and so can export a frozen weight as it came.
            program.weights.extend(unrounded);
        }
        self.parallel.prepare(program, self.pipeline.has_divisor(), console)
    }

    /// A session with its weights loaded.
    fn open(&self, program: &Program, options: SessionOptions, console: &Console) -> Result<Session> {
        let mut session = Session::new(program, SessionOptions { world: console.world, ..options })?;
        note_fallback(console, session.fallback());
        self.state.load_weights(&mut session)?;
        Ok(session)
    }

    /// The data of `--eval`, if there is any.
    fn evaluation_data(
        &self,
        program: &Program,
        session: &mut Session,
        like: Option<&Dataset>,
    ) -> Result<Option<Dataset>> {
        if self.schedule.eval.is_empty() {
            return Ok(None);
        }
        if program.loss.is_none() {
            return Err(Error::setting("--eval needs a loss to measure; give --loss NAME or --add-loss"));
        }
        let flags = self.data.with_batch_size(self.slice_size(session.world()));
        let data = flags.read(&self.schedule.eval, program, &session.evaluation_inputs(&[]), like)?;
        // A bad row should not wait to be found until the training is over.
        data.spans().try_for_each(|span| data.batch(span.collect()).map(drop))?;
        Ok(Some(data))
    }

    /// Reads each row once, or as many batches as `--steps` or `--epochs` asks for.
    fn evaluate(&self, program: &Program, console: &mut Console) -> Result<()> {
        let Schedule { steps, epochs, shuffle, eval, eval_every } = &self.schedule;
        let for_training = [
            ("--shuffle", *shuffle),
            ("--eval-every", eval_every.is_some()),
            ("--checkpoint", self.state.checkpoint.is_some()),
        ];
        refuse(
            &for_training,
            "does nothing, since a program with no optimizer is only evaluated; give --optimizer",
        )?;
        refuse(
            &[("--resume", self.state.resume.is_some())],
            "needs the optimizer that wrote the checkpoint; to evaluate it, add --steps 0 --eval FILE",
        )?;
        let mut session = self.open(program, self.device.options(), console)?;
        let (held_out, world) = (self.evaluation_data(program, &mut session, None)?, session.world());
        session.follow_first_rank()?;
        let results = train::results(program);
        let fetch = if self.fetch.is_empty() && program.loss.is_none() { &results } else { &self.fetch };
        let mut reporter = Reporter::new(console, self.json, session.device());
        let mut evaluation = None;
        if *steps != Some(0) && (self.data.is_given() || eval.is_empty()) {
            let data =
                self.data.dataset(program, &session.evaluation_inputs(fetch), self.device.options().seed)?;
            let batches = data.spans().len() as u64;
            let total = steps.unwrap_or(batches.saturating_mul(epochs.unwrap_or(1)));
            let mut tally = Tally::default();
            reporter.start(0, total);
            for (step, span) in (0..total).zip(data.spans().cycle()) {
                let (measured, values) = session.evaluate_batch(&data.batch(span.collect())?, fetch)?;
                reporter.batch(step, measured.evaluation(), fetch.iter().cloned().zip(values).collect());
                if step < batches {
                    tally.add(measured);
                }
                if world.any(!reporter.console.is_heard())? {
                    break;
                }
            }
            evaluation = Some(tally.evaluation());
        }
        if let Some(data) = &held_out {
            evaluation = Some(session.evaluate_all(data)?);
        }
        reporter.summary(None, evaluation);
        world.on_first(|| self.state.write(&mut session, reporter.console))
    }

    fn read_checkpoint(&self) -> Result<Option<Checkpoint>> {
        self.state.resume.as_deref().map(Checkpoint::read).transpose()
    }
}
