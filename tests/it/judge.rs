//! Has real Paddle check and train programs.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use halfpass::{Amp, Program, Target};
use serde_json::Value;
use tempfile::TempDir;

pub fn case_folder(case: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/paddle").join(case)
}

pub fn load_case(case: &str) -> Program {
    let folder = case_folder(case);
    Program::load_with_startup(folder.join("main.pdmodel"), folder.join("startup.pdmodel")).unwrap()
}

/// The same rewrite, within the limits of Paddle's GPU build, which the judge holds every program to.
pub fn for_paddle(mut amp: Amp) -> Amp {
    amp.target = Target::Paddle;
    amp
}

/// A Python that has Paddle.
pub fn python() -> String {
    std::env::var("HALFPASS_PYTHON").expect("scripts/test installs Paddle and sets HALFPASS_PYTHON")
}

/// Programs that wait for one run of the judge.
pub struct PaddleChecks {
    folder: TempDir,
    entries: Vec<(String, Vec<String>)>,
}

impl PaddleChecks {
    pub fn new() -> Self {
        Self { folder: TempDir::new().unwrap(), entries: Vec::new() }
    }

    pub fn add(&mut self, label: impl Into<String>, program: &Program, flags: &[&str]) {
        let file =
            |stem: &str| format!("{}/{}-{stem}.pdmodel", self.folder.path().display(), self.entries.len());
        let (main, startup) = (file("main"), file("startup"));
        program.save_with_startup(&main, &startup).unwrap();
        let flags = flags.iter().map(|flag| flag.to_string());
        self.entries.push((label.into(), [main, startup].into_iter().chain(flags).collect()));
    }

    /// Asserts that Paddle accepts every program, and runs those that it was asked to; returns its reports.
    pub fn accepted(self) -> Vec<(String, Value)> {
        let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/paddle/judge_many.py");
        let mut command = Command::new(python());
        command.arg(script).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let (labels, arguments): (Vec<_>, Vec<_>) = self.entries.into_iter().unzip();
        child.stdin.take().unwrap().write_all(&serde_json::to_vec(&arguments).unwrap()).unwrap();
        let output = child.wait_with_output().unwrap();
        let lines = String::from_utf8_lossy(&output.stdout);
        let reports: Vec<Value> = lines.lines().filter_map(|line| serde_json::from_str(line).ok()).collect();
        assert_eq!(reports.len(), labels.len(), "{}", String::from_utf8_lossy(&output.stderr));
        let verdicts: Vec<_> = labels.into_iter().zip(reports).collect();
        let rejected = verdicts
            .iter()
            .filter(|(_, report)| report["errors"] != Value::Array(vec![]) || !report["run_error"].is_null());
        let rejected: Vec<String> = rejected
            .map(|(label, report)| format!("{label}: {report:.1500}", report = report.to_string()))
            .collect();
        assert!(rejected.is_empty(), "{}", rejected.join("\n"));
        verdicts
    }
}
