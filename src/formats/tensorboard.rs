//! TensorBoard's event files: protobuf messages, each after its length, and both with a checksum.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use prost::Message;

use crate::error::{Error, Result};
use wire::{Event, Scalar, SessionLog, Summary};

mod wire {
    include!(concat!(env!("OUT_DIR"), "/tensorboard.rs"));
}

const PREFIX: &str = "events.out.tfevents.";
/// From version 2 on, TensorBoard goes by the marks of restarts.
const VERSION: &str = "brain.Event:2";
/// The status that marks one.
const START: i32 = 1;

/// One run's file in a log folder.
///
/// It has no buffer, so a running TensorBoard sees each step at once, and a run that is killed loses none.
#[derive(Debug)]
pub(crate) struct EventLog {
    file: File,
    path: PathBuf,
}

impl EventLog {
    /// Starts a new file in `dir`. TensorBoard drops what earlier files there hold from `first_step` on.
    pub fn create(dir: &Path, first_step: u64) -> Result<Self> {
        let failed = |error| {
            Error::file(dir, format!("cannot start a TensorBoard log in this folder: {error}"))
                .with_source(error)
        };
        let mut log = Self::new_file(dir).map_err(failed)?;
        log.append(0, Event { file_version: Some(VERSION.to_owned()), ..Event::default() })?;
        let start = SessionLog { status: Some(START) };
        log.append(first_step, Event { session_log: Some(start), ..Event::default() })?;
        Ok(log)
    }

    /// Logs the values of one step, in fp32, which is all that TensorBoard shows.
    pub fn write(&mut self, step: u64, scalars: &[(&str, f64)]) -> Result<()> {
        let scalar = |&(tag, value): &(&str, f64)| Scalar {
            tag: Some(tag.to_owned()),
            simple_value: Some(value as f32),
        };
        let summary = Summary { value: scalars.iter().map(scalar).collect() };
        self.append(step, Event { summary: Some(summary), ..Event::default() })
    }

    /// Waits for the disk. A network drive may report only now that it is full.
    pub fn flush(&mut self) -> Result<()> {
        self.file.sync_data().map_err(|error| self.cannot_write(error))
    }

    /// TensorBoard reads files in the order of their names, so this one comes last even if the clock went back.
    fn new_file(dir: &Path) -> io::Result<Self> {
        fs::create_dir_all(dir)?;
        let seconds_of = |entry: fs::DirEntry| -> Option<u32> {
            entry.file_name().to_str()?.strip_prefix(PREFIX)?.split('.').next()?.parse().ok()
        };
        let latest = fs::read_dir(dir)?.flatten().filter_map(seconds_of).max();
        let mut seconds = now().as_secs().max(latest.map_or(0, |latest| u64::from(latest) + 1));
        loop {
            let path = dir.join(format!("{PREFIX}{seconds:010}.halfpass"));
            match File::create_new(&path) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => seconds += 1,
                file => return Ok(Self { file: file?, path }),
            }
        }
    }

    fn append(&mut self, step: u64, event: Event) -> Result<()> {
        let step = Some(i64::try_from(step).unwrap_or(i64::MAX));
        let message = Event { wall_time: Some(now().as_secs_f64()), step, ..event }.encode_to_vec();
        let length = (message.len() as u64).to_le_bytes();
        let record = [&length[..], &checksum(&length), &message, &checksum(&message)].concat();
        self.file.write_all(&record).map_err(|error| self.cannot_write(error))
    }

    fn cannot_write(&self, error: io::Error) -> Error {
        Error::file(&self.path, format!("cannot write the TensorBoard log: {error}")).with_source(error)
    }
}

fn now() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

/// The format's "masked" CRC-32C.
fn checksum(bytes: &[u8]) -> [u8; 4] {
    crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xA282_EAD8).to_le_bytes()
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use serde_json::{Value, json};

    use super::*;

    fn read_by_tensorboard(dir: &Path) -> Value {
        let python = std::env::var("HALFPASS_TENSORBOARD_PYTHON")
            .expect("scripts/test installs TensorBoard and sets HALFPASS_TENSORBOARD_PYTHON");
        let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/tensorboard/scalars.py");
        let output = Command::new(python).arg(script).arg(dir).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        serde_json::from_slice(&output.stdout).unwrap()
    }

    #[test]
    #[ignore = "needs TensorBoard"]
    fn tensorboard_reads_any_number_from_an_open_log() {
        let root = tempfile::tempdir().unwrap();
        let dir = root.path().join("runs/first");
        let mut log = EventLog::create(&dir, 0).unwrap();
        log.write(0, &[("loss", 0.0), ("lr", 0.25)]).unwrap();
        log.write(1, &[("loss", f64::NAN)]).unwrap();
        log.write(2, &[]).unwrap();
        log.write(1 << 40, &[("loss", f64::NEG_INFINITY), ("lr", 1e300)]).unwrap();
        let last = 1u64 << 40;
        let expected =
            json!({"loss": [[0, 0.0], [1, "nan"], [last, "-inf"]], "lr": [[0, 0.25], [last, "inf"]]});
        assert_eq!(read_by_tensorboard(&dir), expected);
    }

    #[test]
    #[ignore = "needs TensorBoard"]
    fn a_restart_drops_the_abandoned_steps() {
        let dir = tempfile::tempdir().unwrap();
        for (run, steps) in [(1.0, 0..6), (2.0, 2..5), (3.0, 3..4)] {
            let mut log = EventLog::create(dir.path(), steps.start).unwrap();
            steps.for_each(|step| log.write(step, &[("run", run)]).unwrap());
            log.flush().unwrap();
        }
        assert_eq!(read_by_tensorboard(dir.path()), json!({"run": [[0, 1.0], [1, 1.0], [2, 2.0], [3, 3.0]]}));
    }

    #[test]
    fn a_new_file_sorts_after_all_others() {
        let dir = tempfile::tempdir().unwrap();
        let future = dir.path().join("events.out.tfevents.4000000000.zeta");
        fs::write(&future, "kept").unwrap();
        let [first, second] = [0, 0].map(|step| EventLog::create(dir.path(), step).unwrap().path);
        assert!(future < first && first < second, "{first:?}, {second:?}");
        assert_eq!(fs::read(future).unwrap(), b"kept");
    }

    #[test]
    #[cfg(target_os = "linux")]
    fn errors_name_the_file() {
        let dir = tempfile::tempdir().unwrap();
        let mut log = EventLog::create(dir.path(), 0).unwrap();
        let name = log.path.display().to_string();
        assert!(EventLog::create(&log.path, 0).unwrap_err().to_string().starts_with(&name));
        log.file = File::options().write(true).open("/dev/full").unwrap();
        let message = log.write(0, &[("loss", 1.0)]).unwrap_err().to_string();
        assert!(message.starts_with(&name) && message.contains("No space left"), "{message}");
    }
}
