//! `bench`: times one program in several precisions, side by side.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use clap::Args;
use serde_json::{Value, json};

use super::console::{Console, json_number};
use super::flags::{
    AmpTuning, DeviceFlags, Mode, ParallelFlags, ProgramFlags, at_least_one, note_fallback, refuse,
};
use super::pipeline::Pipeline;
use super::text;
use crate::error::{Error, Result};
use crate::formats;
use crate::ir::Program;
use crate::passes::{Amp, forward_only};
use crate::train;
use crate::train::bench::{Measurement, Workload};

/// People see this many of the slowest kernels; the JSON has all.
const KERNELS_SHOWN: usize = 30;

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
    /// What to time: fp32, or fp16 or bf16 with -o1, -o2 or -o3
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
    pipeline: Pipeline,
    #[command(flatten)]
    tuning: AmpTuning,
    #[command(flatten)]
    parallel: ParallelFlags,
    #[command(flatten)]
    device: DeviceFlags,
}

/// The results for one mode.
struct Row {
    mode: Mode,
    measured: Measurement,
    casts: Casts,
}

/// The casts between floating types in a step, and the bytes that they read and write if none is fused away.
struct Casts {
    count: u64,
    bytes: u64,
}

/// An earlier run's line.
#[derive(serde::Deserialize)]
struct Saved {
    mode: String,
    median_ms: f64,
    batch_size: Option<usize>,
    device: Option<String>,
}

impl Bench {
    pub fn execute(self, console: &mut Console) -> Result<()> {
        self.pipeline.check()?;
        let amps = self.tuning.amps(&self.modes)?;
        let repeated = self.modes.iter().enumerate().any(|(index, mode)| self.modes[..index].contains(mode));
        refuse(&[("--modes", repeated)], "names a mode twice")?;
        let baseline = self.baseline.as_deref().map(read_baseline).transpose()?.unwrap_or_default();
        let world = self.parallel.join(self.batch_size, console)?;
        world.require_same(&[("numbers of modes", self.modes.len().to_string())])?;
        let began = Instant::now();
        let mut program =
            self.program.open_to_run(&[], self.batch_size.map(|size| size / world.size), console)?.program;
        self.pipeline.apply(&mut program).map_err(|error| self.program.blame(error))?;
        self.tuning.check_against(&program)?;
        let loading = began.elapsed();

        let mut rows = Vec::new();
        let mut failure = Ok(());
        console.start_progress(0, self.modes.len() as u64);
        for (&mode, amp) in self.modes.iter().zip(&amps) {
            console.progress(rows.len() as u64, || format!("timing {mode}"));
            match self.measure(&program, mode, amp, loading, console) {
                Ok(row) => rows.push(row),
                Err(error) => {
                    failure = Err(self.program.blame(error.context(format_args!("mode {mode}"))));
                    break;
                }
            }
        }
        console.end_progress();
        if !rows.is_empty() {
            self.report(&rows, &baseline, console);
        }
        failure
    }

    fn measure(
        &self,
        source: &Program,
        mode: Mode,
        amp: &Amp,
        loading: Duration,
        console: &Console,
    ) -> Result<Row> {
        let began = Instant::now().checked_sub(loading).unwrap_or_else(Instant::now);
        let mut program = source.clone();
        amp.apply_in_place(&mut program)?;
        self.parallel.prepare(&mut program, self.pipeline.has_divisor(), console)?;
        crate::verify::declare_temporaries(&mut program)?;
        if !train::trains(&program) {
            program.main = forward_only(&program);
        }
        let mut options = self.device.options();
        options.world = console.world;
        // Without a loss, nothing else keeps the work from being pruned.
        if program.loss.is_none() && !train::trains(&program) {
            options.fetch = train::results(&program);
        }
        let workload = Workload { batch_size: self.batch_size, warmup: self.warmup, steps: self.steps };
        let measured = Measurement::take(&program, options, workload, began)?;
        Ok(Row { mode, casts: Casts::of(&program, measured.batch_size), measured })
    }

    fn report(&self, rows: &[Row], baseline: &HashMap<String, Saved>, console: &mut Console) {
        let first = &rows[0].measured;
        let fp32 = rows.iter().find(|row| row.mode == Mode::FP32);
        let saved = |row: &Row| baseline.get(&row.mode.to_string());
        if self.json {
            note_fallback(console, first.fallback.as_deref());
            rows.iter().for_each(|row| console.line(row.json(fp32, saved(row), self.profile)));
        } else {
            let steps = text::count(self.steps as u64, "timed step");
            let (device, batch, warmup) = (first.device, first.batch_size, self.warmup);
            let why = if first.fallback.is_some() { " (CUDA is not available)" } else { "" };
            console.line(format_args!("{device}{why}, batch {batch}, {steps} after {warmup} to warm up\n"));
            console.line(time_table(rows, fp32));
            console.print(memory_table(rows));
            for row in rows.iter().filter(|_| self.profile) {
                console.print(format_args!("\n{}", row.profile_table()));
            }
        }
        for row in rows {
            for remark in row.remarks(fp32, saved(row), self.baseline.is_some()) {
                if self.json { console.note(remark) } else { console.line(remark) }
            }
        }
    }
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

impl Row {
    fn median_ms(&self) -> f64 {
        millis(self.measured.median())
    }

    fn samples_per_s(&self) -> f64 {
        self.measured.batch_size as f64 * 1e3 / self.median_ms()
    }

    fn planned_bytes(&self) -> u64 {
        (self.measured.stats.state_bytes + self.measured.stats.scratch_bytes) as u64
    }

    fn json(&self, fp32: Option<&Row>, saved: Option<&Saved>, profile: bool) -> Value {
        let measured = &self.measured;
        let phases = measured.phases().map(|(role, time)| (role.name(), millis(time)));
        let mut line = json!({
            "mode": self.mode.to_string(),
            "median_ms": self.median_ms(),
            "min_ms": millis(measured.min()),
            "first_step_s": measured.first_step.as_secs_f64(),
            "planned_bytes": self.planned_bytes(),
            "loss": measured.loss.map(json_number),
            "skipped": measured.skipped,
            "steps": measured.times.len(),
            "device": measured.device,
            "batch_size": measured.batch_size,
            "samples_per_s": json_number(self.samples_per_s()),
            "peak_bytes": measured.peak_bytes,
            "state_bytes": measured.stats.state_bytes,
            "phase_ms": Value::from_iter(phases),
            "kernels": measured.stats.kernels,
            "casts": self.casts.count,
            "cast_bytes": self.casts.bytes,
        });
        if let Some(time) = measured.reducing() {
            line["reduce_ms"] = millis(time).into();
            line["phase_ms"]["reduce"] = millis(time).into();
        }
        if let Some(fp32) = fp32 {
            line["speedup"] = json_number(fp32.median_ms() / self.median_ms());
        }
        if let Some(saved) = saved {
            line["baseline_ms"] = saved.median_ms.into();
        }
        if profile {
            let kernels = measured.kernels.iter();
            line["profile"] = kernels
                .map(|it| json!({"kernel": it.label, "role": it.role.name(), "ms": millis(it.time)}))
                .collect();
        }
        line
    }

    fn profile_table(&self) -> String {
        let mut kernels: Vec<_> = self.measured.kernels.iter().collect();
        kernels.sort_by_key(|kernel| std::cmp::Reverse(kernel.time));
        let total: f64 = kernels.iter().map(|kernel| millis(kernel.time)).sum();
        let row = |label: &str, role: &str, ms: f64| {
            vec![label.to_owned(), role.to_owned(), format!("{ms:.3}"), format!("{:.1}%", ms / total * 100.0)]
        };
        let (slowest, rest) = kernels.split_at(kernels.len().min(KERNELS_SHOWN));
        let others = (!rest.is_empty())
            .then(|| row(&format!("{} more", rest.len()), "", rest.iter().map(|it| millis(it.time)).sum()));
        let rows = slowest.iter().map(|it| row(&it.label, it.role.name(), millis(it.time))).chain(others);
        text::table(&[&format!("{} kernel", self.mode), "phase", "ms", "share"], 2, rows)
    }

    /// What the numbers alone might let a reader miss.
    fn remarks(&self, fp32: Option<&Row>, saved: Option<&Saved>, has_baseline: bool) -> Vec<String> {
        let (mode, ms, measured) = (self.mode, self.median_ms(), &self.measured);
        let mut remarks = Vec::new();
        if let Some(fp32_ms) = fp32.map(Row::median_ms).filter(|fp32_ms| ms > *fp32_ms) {
            let (casts, bytes) = (text::count(self.casts.count, "cast"), text::bytes(self.casts.bytes));
            remarks.push(format!(
                "{mode} is slower than fp32 here: {ms:.3} ms against {fp32_ms:.3} ms. \
                 Its step has {casts}, of {bytes} before fusion"
            ));
        }
        if let Some(time) = measured.reducing() {
            remarks
                .push(format!("{mode} spends {:.3} ms of a step reducing, before any overlap", millis(time)));
        }
        if measured.skipped > 0 {
            let (skipped, steps) = (measured.skipped, measured.times.len());
            remarks.push(format!(
                "{mode} skipped the update in {skipped} of {steps} timed steps, which flatters it"
            ));
        }
        if let Some(saved) = saved {
            let (before, change) = (saved.median_ms, (ms / saved.median_ms - 1.0) * 100.0);
            let alike = saved.batch_size.is_none_or(|size| size == measured.batch_size)
                && saved.device.as_ref().is_none_or(|device| device == measured.device);
            let caveat = if alike { "" } else { ", which had another batch size or device" };
            remarks.push(format!(
                "{mode} takes {ms:.3} ms, {change:+.1}% on the baseline's {before:.3} ms{caveat}"
            ));
        } else if has_baseline {
            remarks.push(format!("{mode} is not in the baseline"));
        }
        remarks
    }
}

fn time_table(rows: &[Row], fp32: Option<&Row>) -> String {
    let headings = [
        "mode",
        "median ms",
        "min ms",
        "vs fp32",
        "samples/s",
        "forward",
        "backward",
        "optimize",
        "first step",
    ];
    let cells = |row: &Row| {
        let speedup =
            fp32.map_or("-".to_owned(), |fp32| format!("{:.2}x", fp32.median_ms() / row.median_ms()));
        let mut cells = vec![
            row.mode.to_string(),
            format!("{:.3}", row.median_ms()),
            format!("{:.3}", millis(row.measured.min())),
            speedup,
            format!("{:.0}", row.samples_per_s()),
        ];
        cells.extend(row.measured.phases().map(|(_, time)| format!("{:.3}", millis(time))));
        cells.push(format!("{:.2} s", row.measured.first_step.as_secs_f64()));
        cells
    };
    text::table(&headings, 1, rows.iter().map(cells))
}

fn memory_table(rows: &[Row]) -> String {
    let cells = |row: &Row| {
        let Measurement { stats, peak_bytes, loss, skipped, .. } = &row.measured;
        vec![
            row.mode.to_string(),
            text::bytes(stats.state_bytes as u64),
            text::bytes(row.planned_bytes()),
            peak_bytes.map_or("-".to_owned(), text::bytes),
            stats.kernels.to_string(),
            loss.map_or("-".to_owned(), text::number),
            skipped.to_string(),
        ]
    };
    text::table(
        &["mode", "state", "planned", "peak RSS", "kernels", "loss", "skipped"],
        1,
        rows.iter().map(cells),
    )
}

fn millis(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

fn read_baseline(path: &Path) -> Result<HashMap<String, Saved>> {
    let refusal =
        |reason: String| Error::file(path, format!("{reason}; save a baseline with `halfpass bench --json`"));
    let text = formats::read_text(path)?;
    let lines = serde_json::Deserializer::from_str(&text).into_iter::<Saved>();
    let baseline: HashMap<String, Saved> = lines
        .map(|line| line.map(|saved| (saved.mode.clone(), saved)).map_err(|error| refusal(error.to_string())))
        .collect::<Result<_>>()?;
    if baseline.is_empty() { Err(refusal("it is empty".to_owned())) } else { Ok(baseline) }
}
