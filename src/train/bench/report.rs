//! A benchmark's results, as JSON and as tables.

use std::collections::HashMap;
use std::fmt;
use std::path::Path;
use std::time::Duration;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize, Serializer};

use super::measure::Measurement;
use crate::error::{Error, Result};
use crate::formats::read_text;
use crate::text;
use crate::train::JsonNumber;

/// People see this many of the slowest kernels; the JSON has all.
const KERNELS_SHOWN: usize = 30;

/// The timings of each mode. It serialises as the list of lines of `halfpass bench --json`, and displays as tables.
#[derive(Debug, Clone)]
pub struct BenchReport {
    /// Why the modes after those reported were not timed.
    pub failure: Option<Error>,
    pub(super) rows: Vec<Row>,
    pub(super) baseline: HashMap<String, Saved>,
    pub(super) warmup: usize,
    pub(super) profile: bool,
}

/// The results for one mode.
#[derive(Debug, Clone)]
pub(super) struct Row {
    pub mode: String,
    pub measured: Measurement,
}

#[derive(Serialize)]
struct Line<'a> {
    mode: &'a str,
    median_ms: f64,
    min_ms: f64,
    first_step_s: f64,
    planned_bytes: u64,
    loss: Option<JsonNumber>,
    skipped: usize,
    steps: usize,
    device: &'a str,
    batch_size: usize,
    samples_per_s: JsonNumber,
    peak_bytes: Option<u64>,
    state_bytes: usize,
    phase_ms: IndexMap<&'a str, f64>,
    kernels: usize,
    casts: u64,
    cast_bytes: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    reduce_ms: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    speedup: Option<JsonNumber>,
    #[serde(skip_serializing_if = "Option::is_none")]
    baseline_ms: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    profile: Option<Vec<KernelLine<'a>>>,
}

#[derive(Serialize)]
struct KernelLine<'a> {
    kernel: &'a str,
    role: &'a str,
    ms: f64,
}

/// An earlier run's line.
#[derive(Debug, Clone, Deserialize)]
pub(super) struct Saved {
    mode: String,
    median_ms: f64,
    batch_size: Option<usize>,
    device: Option<String>,
}

impl BenchReport {
    /// What the numbers alone might let a reader miss, such as a mode that is slower than fp32.
    pub fn remarks(&self) -> Vec<String> {
        let remarks =
            |row: &Row| row.remarks(self.fp32(), self.baseline.get(&row.mode), !self.baseline.is_empty());
        self.rows.iter().flat_map(remarks).collect()
    }

    fn fp32(&self) -> Option<&Row> {
        self.rows.iter().find(|row| row.mode == "fp32")
    }
}

impl Serialize for BenchReport {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(
            self.rows.iter().map(|row| row.line(self.fp32(), self.baseline.get(&row.mode), self.profile)),
        )
    }
}

impl fmt::Display for BenchReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(Measurement { device, batch_size, times, .. }) = self.rows.first().map(|row| &row.measured)
        else {
            return Ok(());
        };
        let steps = text::count(times.len() as u64, "timed step");
        writeln!(f, "{device}, batch {batch_size}, {steps} after {} to warm up\n", self.warmup)?;
        write!(f, "{}\n{}", time_table(&self.rows, self.fp32()), memory_table(&self.rows))?;
        for row in self.rows.iter().filter(|_| self.profile) {
            write!(f, "\n{}", row.profile_table())?;
        }
        self.remarks().iter().try_for_each(|remark| writeln!(f, "{remark}"))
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

    fn line(&self, fp32: Option<&Row>, saved: Option<&Saved>, profile: bool) -> Line<'_> {
        let measured = &self.measured;
        let reduce_ms = measured.reducing().map(millis);
        let phases = measured.phases().map(|(role, time)| (role.name(), millis(time)));
        let kernels = measured.kernels.iter();
        let kernels =
            kernels.map(|it| KernelLine { kernel: &it.label, role: it.role.name(), ms: millis(it.time) });
        Line {
            mode: &self.mode,
            median_ms: self.median_ms(),
            min_ms: millis(measured.min()),
            first_step_s: measured.first_step.as_secs_f64(),
            planned_bytes: self.planned_bytes(),
            loss: measured.loss.map(JsonNumber),
            skipped: measured.skipped,
            steps: measured.times.len(),
            device: measured.device,
            batch_size: measured.batch_size,
            samples_per_s: JsonNumber(self.samples_per_s()),
            peak_bytes: measured.peak_bytes,
            state_bytes: measured.stats.state_bytes,
            phase_ms: phases.into_iter().chain(reduce_ms.map(|ms| ("reduce", ms))).collect(),
            kernels: measured.stats.kernels,
            casts: measured.casts.count,
            cast_bytes: measured.casts.bytes,
            reduce_ms,
            speedup: fp32.map(|fp32| JsonNumber(fp32.median_ms() / self.median_ms())),
            baseline_ms: saved.map(|saved| saved.median_ms),
            profile: profile.then(|| kernels.collect()),
        }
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
        let (mode, ms, measured) = (&self.mode, self.median_ms(), &self.measured);
        let mut remarks = Vec::new();
        if let Some(fp32_ms) = fp32.map(Row::median_ms).filter(|fp32_ms| ms > *fp32_ms) {
            let (casts, bytes) =
                (text::count(self.measured.casts.count, "cast"), text::bytes(self.measured.casts.bytes));
            let why = match mode.contains('+') {
                true => "Where the device has no such matmul, a recipe is emulated".to_owned(),
                false => format!("Its step has {casts}, of {bytes} before fusion"),
            };
            remarks
                .push(format!("{mode} is slower than fp32 here: {ms:.3} ms against {fp32_ms:.3} ms. {why}"));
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
            row.mode.clone(),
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
            row.mode.clone(),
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

pub(super) fn read_baseline(path: &Path) -> Result<HashMap<String, Saved>> {
    let refusal =
        |reason: String| Error::file(path, format!("{reason}; save a baseline with `halfpass bench --json`"));
    let text = read_text(path)?;
    let lines = serde_json::Deserializer::from_str(&text).into_iter::<Saved>();
    let baseline: HashMap<String, Saved> = lines
        .map(|line| line.map(|saved| (saved.mode.clone(), saved)).map_err(|error| refusal(error.to_string())))
        .collect::<Result<_>>()?;
    if baseline.is_empty() { Err(refusal("it is empty".to_owned())) } else { Ok(baseline) }
}
