//! Starts ranks on this machine.

use std::process::{Command, Stdio};

use crate::support::{Outcome, Sandbox};

pub const HALFPASS: &str = env!("CARGO_BIN_EXE_halfpass");

impl Sandbox {
    /// Runs `halfpass` on this many ranks, all with the same arguments.
    pub fn on_ranks(&self, ranks: usize, arguments: &str) -> Outcome {
        self.launch(&format!("-n {ranks} halfpass {arguments} --world-size {ranks}"))
    }

    /// Runs `mpirun` with these arguments, in which `halfpass` stands for the binary. A hang fails the test.
    pub fn launch(&self, arguments: &str) -> Outcome {
        let scratch = tempfile::TempDir::new().unwrap();
        let mut command = Command::new("timeout");
        command.args([
            "--kill-after=10",
            "240",
            concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/mpirun-local"),
        ]);
        // Other tests need the cores too.
        command.args(["--mca", "mpi_yield_when_idle", "1"]);
        command
            .args(arguments.split_whitespace().map(|word| if word == "halfpass" { HALFPASS } else { word }));
        command.current_dir(self.path("")).env("TMPDIR", scratch.path()).stdin(Stdio::null());
        let outcome = Outcome::new(arguments, command.output().unwrap());
        assert!(!matches!(outcome.code, Some(124) | None), "mpirun {arguments} hung\n{}", outcome.stderr);
        outcome
    }
}

impl Outcome {
    /// Asserts that it succeeded, and that the run's own comparison found weights and scale bit-equal on all ranks.
    #[track_caller]
    pub fn in_step(self) -> Self {
        assert!(!self.stderr.contains("the ranks differ"), "{}\n{}", self.arguments, self.stderr);
        self.ok()
    }
}
