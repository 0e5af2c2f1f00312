//! No stop, restart, divergence or full disk loses the furthest healthy checkpoint, or any other file.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use halfpass::Checkpoint;
use proptest::prelude::RngExt;
use proptest::test_runner::{RngAlgorithm, TestRng};

use crate::support::{Outcome, Sandbox, floats, number};

/// A linear regression on four rows, which diverges at a rate of 100.
const FIT: &str = "run classifier.json --optimizer sgd --label-column y --device cpu --threads 1 --json";
const ROWS: [[f32; 3]; 4] = [[0.5, 1.0, 1.0], [-1.0, 0.25, 0.0], [2.0, 1.5, 1.0], [0.0, -1.0, 0.0]];
const FOR_EVER: &str = "--steps 1000000000";

fn sandbox() -> Sandbox {
    let sandbox = Sandbox::with("faults/training");
    let lines = ROWS.map(|[a, b, y]| format!("{a},{b},{y}\n"));
    sandbox.write("fit.csv", format!("a,b,y\n{}", lines.concat()));
    sandbox
}

/// `halfpass` after some lines of shell, with its output piped.
fn spawn(sandbox: &Sandbox, shell: &str, arguments: &str) -> Child {
    let mut command = Command::new("sh");
    command.args(["-c", &format!("{shell}\nexec \"$0\" {arguments}"), env!("CARGO_BIN_EXE_halfpass")]);
    command.current_dir(sandbox.path("")).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

/// Calls `interfere` with the process's id once it has made a step.
fn disturbed(mut child: Child, interfere: impl FnOnce(u32)) -> Outcome {
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines().map(|line| line.unwrap() + "\n");
    let first = lines.next();
    first.iter().zip([interfere]).for_each(|(_, interfere)| interfere(child.id()));
    let stdout = first.into_iter().chain(lines).collect();
    Outcome { stdout, ..Outcome::new("(disturbed)", child.wait_with_output().unwrap()) }
}

fn send(signal: &str, id: u32) {
    assert!(Command::new("sh").args(["-c", &format!("kill -{signal} {id}")]).status().unwrap().success());
}

fn stopped(sandbox: &Sandbox, signal: &str, arguments: &str) -> Outcome {
    disturbed(spawn(sandbox, "", &format!("{arguments} {FOR_EVER}")), |id| send(signal, id))
}

/// No file can grow.
fn on_a_full_disk(sandbox: &Sandbox, arguments: &str) -> Outcome {
    disturbed(spawn(sandbox, "ulimit -f 0", arguments), |_| ())
}

/// The checkpoints whose weights give a finite loss by our own arithmetic, the furthest last.
fn healthy(sandbox: &Sandbox) -> Vec<(u64, String)> {
    let is_healthy = |name: &String| {
        let w = sandbox.read_tensors(name)["w"].to_f64();
        let squares = ROWS.map(|[a, b, y]| (a * w[0] as f32 + b * w[1] as f32 - y).powi(2));
        squares.iter().sum::<f32>().is_finite()
    };
    let read = |name: String| Some((Checkpoint::read(sandbox.path(&name)).ok()?.step(), name));
    let mut found: Vec<_> =
        sandbox.files().into_iter().filter_map(read).filter(|it| is_healthy(&it.1)).collect();
    found.sort();
    found
}

fn step_of(sandbox: &Sandbox, name: &str) -> u64 {
    Checkpoint::read(sandbox.path(name)).unwrap().step()
}

#[test]
fn stops_restarts_divergence_and_full_disks_in_any_order_leave_the_furthest_healthy_state() {
    for (seed, names) in [(1, "c"), (2, "c.safetensors"), (3, "c-{step} --checkpoint-keep 1"), (4, "c")] {
        let (sandbox, mut random) = (sandbox(), TestRng::from_seed(RngAlgorithm::ChaCha, &[seed; 32]));
        let (mut furthest, mut history) = (0, String::new());
        for _ in 0..20 {
            let found = healthy(&sandbox);
            // Mostly the furthest, sometimes an older one, and sometimes `--resume` is forgotten.
            let from = match random.random_range(0..4) {
                0 => None,
                1 => found.get(random.random_range(0..found.len().max(1))),
                _ => found.last(),
            };
            let resume = from.map_or_else(String::new, |(_, name)| format!("--resume {name}"));
            let every = random.random_range(2..9);
            let run =
                format!("{FIT} --data fit.csv --checkpoint {names} --checkpoint-every {every} {resume}");
            let end = from.map_or(0, |it| it.0) + random.random_range(1..30);
            let action = random.random_range(0..6);
            history += &format!("{action}: {resume}, every {every}, to {end}\n");
            let reached = match action {
                0 => {
                    sandbox.run(&format!("{run} --steps {end}")).ok().steps().len() as u64
                        + from.map_or(0, |it| it.0)
                }
                1 | 2 => {
                    let signal = ["INT", "TERM", "HUP"][random.random_range(0..3)];
                    let outcome = stopped(&sandbox, signal, &run).exits(1, &["interrupted", "--resume"]);
                    number(&outcome.summary()["applied"]) as u64
                }
                3 | 4 => {
                    let outcome =
                        sandbox.run(&format!("{run} --lr 100 --steps {}", end + 40)).exits(1, &["diverged"]);
                    // A step's loss is that of the state after as many steps as its number.
                    let states = outcome.column("step").into_iter().zip(outcome.column("loss")).skip(1);
                    let saved = states
                        .filter(|(step, loss)| (*step as u64).is_multiple_of(every) && loss.is_finite());
                    saved.map(|(step, _)| step as u64).max().unwrap_or(0)
                }
                _ => {
                    on_a_full_disk(&sandbox, &format!("{run} --steps {end}")).exits(1, &["cannot write it"]);
                    0
                }
            };
            furthest = furthest.max(reached);
            let files = sandbox.files();
            assert_eq!(
                healthy(&sandbox).last().map_or(0, |it| it.0),
                furthest,
                "{names}\n{history}{files:?}"
            );
            assert!(files.iter().all(|name| !name.ends_with(".tmp")), "{files:?}");
        }
        assert!(furthest > 0);
    }
}

#[test]
fn a_checkpoint_stays_the_last_state_with_a_finite_loss() {
    for dtype in ["", "--dtype bf16", "--dtype fp16"] {
        let sandbox = sandbox();
        let run = format!("{FIT} --data fit.csv --lr 100 {dtype}");
        let outcome =
            sandbox.run(&format!("{run} --steps 140 --checkpoint c --checkpoint-every 1")).exits(1, &[]);
        let last = outcome.column("loss").iter().rposition(|loss| loss.is_finite()).unwrap();
        let skips = |step: &serde_json::Value| step["skipped"] == true;
        // A run that is skipping writes nothing, and a skip changes no weight.
        let since = outcome.steps()[step_of(&sandbox, "c") as usize..last].to_vec();
        assert!(since.iter().all(skips), "{dtype}: {since:?}");
        assert!(Checkpoint::read(sandbox.path("c.diverged")).unwrap().has_diverged());
    }
}

#[test]
fn a_run_whose_weights_are_nan_ends_early() {
    let outcome = sandbox().run(&format!("{FIT} --data nan.csv {FOR_EVER}")).exits(1, &["not finite", "`w`"]);
    assert_eq!(outcome.steps().len(), 100);
}

#[test]
fn nan_weights_that_are_only_evaluated_replace_no_file() {
    let sandbox = sandbox();
    sandbox.write_tensors("nan.safetensors", [("w", floats(&[2, 1], &[1.0, f32::NAN]))]);
    sandbox.write("good", "weights");
    let run = "run classifier.json --data fit.csv --label-column y --weights nan.safetensors --export good";
    sandbox.run(&format!("{run} --device cpu")).exits(1, &["not finite", "`w`"]);
    assert_eq!(sandbox.read("good"), b"weights");
}

#[test]
fn a_longer_run_and_a_file_that_is_no_checkpoint_are_kept_beside_the_new_one() {
    let sandbox = sandbox();
    let run = format!("{FIT} --data fit.csv --checkpoint c.safetensors");
    sandbox.write("c.safetensors", "notes");
    sandbox.run(&format!("{run} --steps 30")).exits(0, &["no checkpoint", "c.kept.safetensors"]);
    let longer = sandbox.read("c.safetensors");
    sandbox
        .run(&format!("{run} --steps 9 --checkpoint-every 2"))
        .exits(0, &["30 steps", "c.kept-2.safetensors"]);
    assert_eq!(
        (sandbox.read("c.kept.safetensors"), sandbox.read("c.kept-2.safetensors")),
        (b"notes".into(), longer)
    );
    assert_eq!(step_of(&sandbox, "c.safetensors"), 9);

    let files = sandbox.files();
    sandbox.run(&format!("{run} --steps 9")).ok();
    assert_eq!(sandbox.files(), files);
    sandbox
        .run(&format!("{run} --steps 10 --resume c.safetensors"))
        .exits(0, &["c.kept-2.safetensors", "30 steps"]);
    sandbox
        .run(&format!("{} --steps 10", run.replace("sgd", "adam")))
        .exits(0, &["another model", "c.kept-3"]);
}

#[test]
fn a_hangup_saves_unless_the_run_was_started_to_ignore_it() {
    let sandbox = sandbox();
    let run = format!("{FIT} --data fit.csv --checkpoint c");
    let done = number(&stopped(&sandbox, "HUP", &run).exits(1, &["interrupted"]).summary()["applied"]);
    assert_eq!(step_of(&sandbox, "c"), done as u64);
    // More lines than a pipe holds, so the run is still going when the signal comes.
    let nohup = spawn(&sandbox, "trap '' HUP", &format!("{run} --steps 3000"));
    assert_eq!(disturbed(nohup, |id| send("HUP", id)).ok().summary()["applied"], 3000);
}

#[test]
fn a_full_disk_at_one_output_does_not_stop_the_others() {
    let names = ["checkpoint", "save", "export"];
    for full in names {
        let sandbox = sandbox();
        let flags =
            names.map(|name| format!("--{name} {}", if name == full { "/dev/full" } else { name })).join(" ");
        let run = format!("{FIT} --data fit.csv --eval fit.csv --steps 9 --checkpoint-every 2 {flags}");
        let outcome = sandbox.run(&run).exits(1, &["/dev/full", "No space"]);
        assert!(outcome.summary()["applied"] == 9 && outcome.summary()["eval"].is_object());
        let weights = Vec::from_iter(
            names.iter().filter(|it| **it != full).map(|it| sandbox.read_tensors(it)["w"].clone()),
        );
        assert_eq!(weights[0], weights[1]);
    }
}

#[test]
fn a_log_that_fills_its_disk_does_not_stop_the_run() {
    let sandbox = sandbox();
    let run = format!("{FIT} --data fit.csv --steps 2000 --log-dir log --checkpoint c");
    disturbed(spawn(&sandbox, "ulimit -f 16", &run), |_| ()).exits(1, &["tfevents"]);
    assert_eq!(step_of(&sandbox, "c"), 2000);
}

#[test]
fn a_data_file_that_is_overwritten_during_a_run_gives_an_error_and_a_checkpoint() {
    let sandbox = sandbox();
    let rows = 200_000;
    let column = |width: usize| floats(&[rows, width], &vec![0.5; rows * width]);
    sandbox.write_tensors("large.safetensors", [("x", column(2)), ("y", column(1))]);
    let run = format!(
        "run classifier.json --optimizer sgd --device cpu --json --data large.safetensors --checkpoint c {FOR_EVER}"
    );
    let outcome = disturbed(spawn(&sandbox, "", &run), |_| sandbox.write("large.safetensors", "gone"));
    let outcome = outcome.exits(1, &["large.safetensors", "changed", "--resume c"]);
    assert_eq!(step_of(&sandbox, "c"), outcome.steps().len() as u64);
}
