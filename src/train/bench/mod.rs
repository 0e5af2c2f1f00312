//! Times one program in several precisions, side by side.

mod measure;
mod report;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use self::measure::Measurement;
pub use self::report::BenchReport;
use self::report::{Row, read_baseline};
use super::{Event, Observer, SessionOptions, results};
use crate::error::Result;
use crate::ir::{DType, Program};
use crate::passes::{Amp, Pipeline, forward_only, require};

/// What [`bench()`] times, and how often. Start from `default()` and set fields.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct BenchOptions {
    /// The passes. Each mode takes the place of its rewrite.
    pub pipeline: Pipeline,
    /// The rewrites to compare; by default fp32, bf16 and fp16.
    pub modes: Vec<Amp>,
    /// Where to run.
    pub session: SessionOptions,
    /// Rows in a batch; by default what the program fixes, else 32.
    pub batch_size: Option<usize>,
    /// Steps before the timed ones. Default 3.
    pub warmup: usize,
    /// Timed steps. Default 20.
    pub steps: usize,
    /// Whether the report gives the time of each kernel.
    pub profile: bool,
    /// A file with the JSON lines of an earlier report, to compare with.
    pub baseline: Option<PathBuf>,
    /// How long the program took to read, which counts towards the time to the first step.
    pub load_time: Duration,
}

impl Default for BenchOptions {
    fn default() -> Self {
        Self {
            pipeline: Pipeline::default(),
            modes: [DType::Fp32, DType::Bf16, DType::Fp16].map(Amp::new).into(),
            session: SessionOptions::default(),
            batch_size: None,
            warmup: 3,
            steps: 20,
            profile: false,
            baseline: None,
            load_time: Duration::ZERO,
        }
    }
}

/// Times a step of each mode on synthetic data, in a session of its own that is freed before the next.
///
/// # Errors
/// If the first mode cannot be timed. The failure of a later one is in [`BenchReport::failure`].
pub fn bench(
    program: Program,
    options: &BenchOptions,
    mut observer: impl FnMut(Event<'_>) -> Result<()>,
) -> Result<BenchReport> {
    let mut observer = Observer { send: &mut observer, spelling: options.session.spelling };
    require(options.steps > 0, "steps", 0, "1 or more")?;
    let baseline = options.baseline.as_deref().map(read_baseline).transpose()?.unwrap_or_default();
    options.session.world.require_same(&[("numbers of modes", options.modes.len().to_string())])?;
    let began = Instant::now();
    let (source, _) = options.pipeline.before_amp().apply(program)?;
    let preparing = options.load_time + began.elapsed();
    let (warmup, profile) = (options.warmup, options.profile);
    let mut report = BenchReport { failure: None, rows: Vec::new(), baseline, warmup, profile };
    for amp in &options.modes {
        let mode = amp.mode(amp.dtype_for(&source));
        observer.progress(report.rows.len() as u64, options.modes.len() as u64, &format!("timing {mode}"))?;
        let measured = measure(&source, amp, options, preparing, &mut observer);
        match measured.map_err(|it| it.context(format_args!("mode {mode}"))) {
            Ok(measured) => report.rows.push(Row { mode, measured }),
            Err(error) if report.rows.is_empty() => return Err(error),
            Err(error) => {
                report.failure = Some(error);
                break;
            }
        }
    }
    observer.note_fallback(report.rows.iter().any(|row| row.measured.fell_back))?;
    Ok(report)
}

fn measure(
    source: &Program,
    amp: &Amp,
    options: &BenchOptions,
    preparing: Duration,
    observer: &mut Observer,
) -> Result<Measurement> {
    let began = Instant::now().checked_sub(preparing).unwrap_or_else(Instant::now);
    let data_parallel = options.pipeline.data_parallel.clone();
    let (mut program, _) =
        Pipeline { amp: Some(amp.clone()), data_parallel, ..Pipeline::default() }.apply(source.clone())?;
    program.infer_types()?;
    let mut session = options.session.clone();
    if !program.trains() {
        program.main = forward_only(&program);
        // Without a loss, nothing else keeps the work from being pruned.
        if program.loss.is_none() {
            session.fetch = results(&program);
        }
    }
    Measurement::take(&program, session, options, began, observer)
}
