//! Times the steps of a program on synthetic data.

use std::time::{Duration, Instant};

use super::BenchOptions;
use crate::error::{Error, Result};
use crate::ir::{Program, Role};
use crate::train::engine::{KernelTime, Stats};
use crate::train::{Data, Observer, Session, SessionOptions};

/// Kernel times are medians over at most this many further steps.
const PROFILED_STEPS: usize = 5;

/// The timings of one program.
#[derive(Debug, Clone)]
pub(super) struct Measurement {
    pub device: &'static str,
    /// The automatic choice of a device fell back to the CPU.
    pub fell_back: bool,
    pub batch_size: usize,
    /// One for each timed step, from handing over the batch until the loss is back on the host.
    pub times: Vec<Duration>,
    /// From `began` to the end of the first step, less the making of the data.
    pub first_step: Duration,
    pub stats: Stats,
    /// The most memory that the process held meanwhile, where the system tells.
    pub peak_bytes: Option<u64>,
    /// Of the last timed step.
    pub loss: Option<f64>,
    /// Among the timed steps.
    pub skipped: usize,
    pub kernels: Vec<KernelTime>,
    pub casts: Casts,
}

impl Measurement {
    /// Runs `program`, whose preparation began at `began`. All its memory is freed on return.
    pub fn take(
        program: &Program,
        options: SessionOptions,
        work: &BenchOptions,
        began: Instant,
        observer: &mut Observer,
    ) -> Result<Self> {
        let earlier_peak = process_bytes("VmHWM");
        let mut session = Session::new(program, options)?;
        observer.note_device(&mut session)?;
        let (world, inputs) = (session.world(), session.inputs.clone());
        let mut paused = Instant::now();
        let data = work.batch_size.into_iter().fold(Data::synthetic(), Data::batch_size);
        let mut feed = data.open(&mut session, &inputs, world.size, None, |session, types| {
            session.step_plan(types).map(|_| paused = Instant::now())
        })?;
        let batch =
            feed.for_training(0, &mut session)?.ok_or_else(|| Error::data("there is no batch to time"))?;
        let plan = session.step_plan(batch.types())?;
        world.require_same(&[("numbers of steps", format!("{} and {}", work.warmup, work.steps))])?;
        let began = began + paused.elapsed();

        let (mut times, mut first_step, mut loss, mut skipped) = (Vec::new(), None, None, 0);
        for step in 0..work.warmup.saturating_add(work.steps) {
            let start = Instant::now();
            // As in a run, every step has a whole batch uploaded: the next one's if the device prefetches.
            let report = session.advance(&batch, &mut || batch.shared_feeds())?;
            let time = start.elapsed();
            first_step.get_or_insert_with(|| began.elapsed());
            if step >= work.warmup {
                times.push(time);
                skipped += usize::from(report.skipped);
                loss = report.loss;
            }
        }
        // The high-water mark may be an earlier program's. Steps allocate nothing, so the size now is the peak.
        let peak_bytes =
            process_bytes("VmHWM").filter(|&it| Some(it) > earlier_peak).or(process_bytes("VmRSS"));

        let mut profiles = Vec::new();
        for extra in 0..PROFILED_STEPS.min(work.steps.div_ceil(4)) {
            let key = session.key(session.step + extra as u64);
            profiles.push(session.engine.profile(plan.id, key, &batch.feeds())?);
        }
        observer.note_device(&mut session)?;
        Ok(Self {
            device: session.device(),
            fell_back: session.fell_back,
            batch_size: feed.order().batch_size,
            times,
            first_step: first_step.unwrap_or_default(),
            stats: session.engine.stats(plan.id),
            peak_bytes,
            loss,
            skipped,
            kernels: median_profile(&profiles),
            casts: Casts::of(program, feed.order().batch_size),
        })
    }

    pub fn median(&self) -> Duration {
        median(self.times.clone())
    }

    pub fn min(&self) -> Duration {
        self.times.iter().copied().min().unwrap_or_default()
    }

    /// The time of the collectives, were they to overlap with nothing; `None` if there are none.
    pub fn reducing(&self) -> Option<Duration> {
        self.kernels.iter().filter(|it| it.is_collective).map(|it| it.time).reduce(|a, b| a + b)
    }

    /// The time of the forward, backward and optimize kernels; the schedule's count as optimize.
    pub fn phases(&self) -> [(Role, Duration); 3] {
        let phase = |role| if role == Role::Lr { Role::Optimize } else { role };
        let computing = || self.kernels.iter().filter(|it| !it.is_collective);
        let total = |role| computing().filter(|it| phase(it.role) == role).map(|it| it.time).sum();
        [Role::Forward, Role::Backward, Role::Optimize].map(|role| (role, total(role)))
    }
}

/// The casts between floating types in a step, and the bytes that they read and write if none is fused away.
#[derive(Debug, Clone, Copy)]
pub(super) struct Casts {
    pub count: u64,
    pub bytes: u64,
}

impl Casts {
    fn of(program: &Program, batch_size: usize) -> Self {
        let type_of = |name: &str| program.main.nested_blocks().find_map(|block| block.ty(name));
        let float = |name: Option<&str>| {
            program.main.ty(name?).or_else(|| type_of(name?)).filter(|ty| ty.dtype.is_float())
        };
        let casts = program.main.nested_ops().filter(|op| op.kind == "cast");
        let bytes = casts.filter_map(|op| {
            let (from, to) = (float(op.inputs.first("X"))?, float(op.outputs.first("Out"))?);
            let width = (from.dtype != to.dtype).then(|| from.dtype.size() + to.dtype.size())?;
            Some(from.elements_given(batch_size as u64).saturating_mul(width as u64))
        });
        bytes.fold(Self { count: 0, bytes: 0 }, |sum, bytes| Self {
            count: sum.count + 1,
            bytes: sum.bytes.saturating_add(bytes),
        })
    }
}

fn median(mut times: Vec<Duration>) -> Duration {
    times.sort_unstable();
    match times.len() {
        0 => Duration::ZERO,
        count => (times[(count - 1) / 2] + times[count / 2]) / 2,
    }
}

fn median_profile(profiles: &[Vec<KernelTime>]) -> Vec<KernelTime> {
    let time = |index: usize| median(profiles.iter().map(|profile| profile[index].time).collect());
    let kernels = profiles.first().into_iter().flatten().enumerate();
    kernels.map(|(index, kernel)| KernelTime { time: time(index), ..kernel.clone() }).collect()
}

/// One of the sizes that Linux reports for this process.
fn process_bytes(field: &str) -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'))?;
    Some(line.trim().strip_suffix("kB")?.trim().parse::<u64>().ok()? * 1024)
}
