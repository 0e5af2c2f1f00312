//! Times the steps of a program on synthetic data.

use std::time::{Duration, Instant};

use super::data::Dataset;
use super::engine::{KernelTime, Stats};
use super::{Session, SessionOptions};
use crate::error::Result;
use crate::ir::{Program, Role};

/// Kernel times are medians over at most this many further steps.
const PROFILED_STEPS: usize = 5;

/// How much to measure.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Workload {
    pub batch_size: Option<usize>,
    pub warmup: usize,
    /// At least 1.
    pub steps: usize,
}

/// The timings of one program.
#[derive(Debug, Clone)]
pub(crate) struct Measurement {
    pub device: &'static str,
    /// What CUDA lacks, if the automatic choice fell back to the CPU.
    pub fallback: Option<String>,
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
}

impl Measurement {
    /// Runs `program`, whose preparation began at `began`. All its memory is freed on return.
    pub fn take(program: &Program, options: SessionOptions, work: Workload, began: Instant) -> Result<Self> {
        let (seed, earlier_peak) = (options.seed, process_bytes("VmHWM"));
        let mut session = Session::new(program, options)?;
        let plan = session.plan_synthetic(work.batch_size)?;
        let paused = Instant::now();
        let (world, inputs) = (session.world(), session.inputs());
        let synthetic = |batch_size| Dataset::synthetic(inputs, batch_size, seed);
        let data = Dataset::for_ranks(world.size, inputs, work.batch_size, synthetic)?;
        let batch = data.batch(world.slice(&Vec::from_iter(0..data.batch_size)).to_vec())?;
        world.require_same(&[("numbers of steps", format!("{} and {}", work.warmup, work.steps))])?;
        let began = began + paused.elapsed();

        let (mut times, mut first_step, mut loss, mut skipped) = (Vec::new(), None, None, 0);
        for step in 0..work.warmup.saturating_add(work.steps) {
            let start = Instant::now();
            let report = session.advance(&batch)?;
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
        Ok(Self {
            device: session.device(),
            fallback: session.fallback().map(str::to_owned),
            batch_size: data.batch_size,
            times,
            first_step: first_step.unwrap_or_default(),
            stats: session.engine.stats(plan.id),
            peak_bytes,
            loss,
            skipped,
            kernels: median_profile(&profiles),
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
