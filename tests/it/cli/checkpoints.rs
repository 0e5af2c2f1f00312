//! Checkpoints and resumed runs.

use halfpass::DType;

use super::{ONE, TAGGER, sandbox, write_x};
use crate::support::{Sandbox, assert_close};

/// Has every kind of state: dropout, shuffling, moments, a schedule, accumulators and a scale that moves.
const BUSY: &str = "run tagger.json --add-loss cross-entropy --optimizer adam --lr 0.01 --lr-warmup 2 \
                    --lr-schedule cosine:20 --accumulate 2 --clip-norm 1 --data tags.safetensors --batch-size 4 \
                    --shuffle --json";
const MOVING_SCALE: &str = "--dtype fp16 --init-scale 131072 --scale-window 3";

fn resumes_bit_for_bit(device: &str, stops: &[usize]) {
    let sandbox = sandbox();
    let run = format!("{BUSY} {MOVING_SCALE} --device {device}");
    let straight = sandbox.run(&format!("{run} --seed 3 --steps 16 --checkpoint straight.safetensors")).ok();
    let scales = straight.column("loss_scale");
    assert!(
        scales.windows(2).any(|it| it[0] < it[1]) && scales.windows(2).any(|it| it[0] > it[1]),
        "{scales:?}"
    );
    for &stop in stops {
        sandbox.run(&format!("{run} --seed 3 --steps {stop} --checkpoint run.safetensors")).ok();
        // The seed comes from the checkpoint.
        let resumed =
            sandbox.run(&format!("{run} --steps 16 --resume run.safetensors --checkpoint run.safetensors"));
        assert_eq!(resumed.ok().lines(), straight.lines()[stop..]);
        assert_eq!(sandbox.read("run.safetensors"), sandbox.read("straight.safetensors"));
    }
}

#[test]
fn resumes_bit_for_bit_on_the_cpu() {
    resumes_bit_for_bit("cpu", &[0, 5, 6, 7, 16]);
}

#[test]
#[ignore = "needs CUDA"]
fn resumes_bit_for_bit_on_cuda() {
    resumes_bit_for_bit("cuda", &[5]);
}

#[test]
#[ignore = "needs CUDA"]
fn a_checkpoint_moves_between_devices() {
    let sandbox = sandbox();
    let straight = sandbox.run(&format!("{BUSY} --device cpu --steps 9")).ok().column("loss");
    sandbox.run(&format!("{BUSY} --device cpu --steps 3 --checkpoint a.safetensors")).ok();
    sandbox
        .run(&format!("{BUSY} --device cuda --steps 6 --resume a.safetensors --checkpoint b.safetensors"))
        .ok();
    let resumed = sandbox.run(&format!("{BUSY} --device cpu --steps 9 --resume b.safetensors")).ok();
    assert_close(&resumed.column("loss"), &straight[6..], 1e-4, "losses");
}

#[test]
fn another_dtype_rebuilds_the_half_weights_from_the_masters() {
    let sandbox = sandbox();
    let run = format!("{BUSY} --device cpu");
    let straight = sandbox.run(&format!("{run} --steps 8")).ok().column("loss");
    let modes =
        ["--dtype fp16 --init-scale 128", "--dtype bf16", "--dtype fp16 --level o1 --loss-scale 8", ""];
    for from in modes {
        sandbox
            .run(&format!("{run} {from} --steps 5 --checkpoint run.safetensors --export then.safetensors"))
            .ok();
        for to in modes.into_iter().filter(|to| *to != from) {
            let resume = format!("{run} {to} --resume run.safetensors");
            sandbox
                .run(&format!("{resume} --steps 5 --export now.safetensors --save all.safetensors"))
                .exits(0, &["rebuilt"]);
            assert_eq!(sandbox.read("now.safetensors"), sandbox.read("then.safetensors"), "{from} to {to}");
            if to == "--dtype bf16" {
                let all = sandbox.read_tensors("all.safetensors");
                assert_eq!(all["w"], all["w.master"].cast(DType::Bf16));
            }
            assert_close(
                &sandbox.run(&format!("{resume} --steps 8")).ok().column("loss"),
                &straight[5..],
                6e-2,
                to,
            );
        }
    }
}

#[test]
fn a_new_learning_rate_or_static_scale_takes_effect() {
    let sandbox = sandbox();
    let run = "run one.json --optimizer sgd --dtype fp16 --data x.safetensors --device cpu --fetch w --json";
    sandbox.run(&format!("{run} --lr 0.125 --loss-scale 128 --checkpoint run.safetensors")).ok();
    let resumed = sandbox.run(&format!("{run} --lr 0.5 --loss-scale 4 --steps 2 --resume run.safetensors"));
    let resumed = resumed.exits(0, &["was 0.125 and is now 0.5"]);
    assert_eq!((resumed.fetched("w")[0][0], resumed.column("loss_scale")[0]), (0.375, 4.0));
}

#[test]
fn a_checkpoint_of_another_program_is_refused_by_naming_the_difference() {
    let sandbox = sandbox();
    let flags = "--add-loss cross-entropy --data tags.safetensors --device cpu";
    sandbox.run(&format!("run tagger.json {flags} --optimizer adam --checkpoint run.safetensors")).ok();
    let program = String::from_utf8(sandbox.read("tagger.json")).unwrap();
    for (edited, optimizer, difference) in [
        (program.clone(), "adamw", "its optimizer is adam, but the program's is adamw"),
        (
            program.replace("[5, 8]", "[6, 8]"),
            "adam",
            "`table` has the shape [5, 8] in the checkpoint but [6, 8]",
        ),
        (
            program.replace("\"table\"", "\"rows\""),
            "adam",
            "the checkpoint has `table`, which the program lacks",
        ),
        (program.replace("0.25", "0.75"), "adam", "dropout_prob=0.75"),
    ] {
        sandbox.write("other.json", edited);
        let resume = format!("run other.json {flags} --optimizer {optimizer} --resume run.safetensors");
        sandbox.run(&resume).exits(1, &["run.safetensors", "another program", difference]);
    }
}

#[test]
fn damage_is_noticed() {
    let sandbox = sandbox();
    let run = format!("{ONE} --data x.safetensors --steps 3");
    sandbox.run(&format!("{run} --checkpoint run.safetensors")).ok();
    let good = sandbox.read("run.safetensors");
    let replaced = |from: &str, to: &str| {
        let start = good.windows(from.len()).position(|it| it == from.as_bytes()).expect(from);
        [&good[..start], to.as_bytes(), &good[start + to.len()..]].concat()
    };
    for (bytes, phrase) in [
        ([&good[..good.len() - 1], &[good[good.len() - 1] ^ 1]].concat(), "checksum"),
        (replaced(r#"step\":3"#, r#"step\":2"#), "checksum"),
        (replaced(r#""version":"1""#, r#""version":"9""#), "version 9"),
        (good[..good.len() - 1].to_vec(), "truncated"),
        (sandbox.read("x.safetensors"), "no checkpoint"),
    ] {
        sandbox.write("bad.safetensors", bytes);
        sandbox.run(&format!("{run} --resume bad.safetensors")).exits(1, &["bad.safetensors", phrase]);
    }
}

#[test]
fn a_stored_checkpoint_of_version_1_still_resumes() {
    // Written by this command with `--steps 3 --checkpoint`. The velocity is 1.75 by then, and w is 0.46875.
    let run = "run one.json --optimizer momentum --lr 0.125 --momentum 0.5 --dtype fp16 --init-scale 128 \
               --scale-window 2 --data x.safetensors --device cpu --fetch w --json";
    let outcome = sandbox().run(&format!("{run} --steps 4 --resume checkpoint-v1.safetensors")).ok();
    assert_eq!(outcome.column("step"), [3.0]);
    assert_eq!(outcome.fetched("w"), [[0.46875 - 0.125 * 1.875]]);
    assert_eq!(outcome.column("loss_scale"), [512.0]);
}

fn checkpoints(sandbox: &Sandbox) -> Vec<String> {
    sandbox.files().into_iter().filter(|name| name.starts_with("run")).collect()
}

#[test]
fn only_the_newest_checkpoints_are_kept() {
    let sandbox = sandbox();
    sandbox.write("run-1.safetensors", "someone else's");
    let run = format!(
        "{ONE} --data x.safetensors --checkpoint run-{{step}}.safetensors --checkpoint-every 4 --checkpoint-keep 2"
    );
    sandbox.run(&format!("{run} --steps 9")).ok();
    assert_eq!(checkpoints(&sandbox), ["run-1.safetensors", "run-8.safetensors", "run-9.safetensors"]);
    sandbox.run(&format!("{run} --steps 12 --resume run-9.safetensors")).ok();
    assert_eq!(checkpoints(&sandbox), ["run-1.safetensors", "run-12.safetensors", "run-9.safetensors"]);
}

#[test]
fn a_dead_or_diverged_run_leaves_the_last_good_checkpoint() {
    let sandbox = sandbox();
    let run = format!("{ONE} --checkpoint run.safetensors --checkpoint-every 2");
    sandbox.run(&format!("{run} --dtype fp16 --data x.safetensors --steps 2")).ok();
    let good = sandbox.read("run.safetensors");
    write_x(&sandbox, "nan.safetensors", &[f32::NAN]);
    let resume = format!("{run} --data nan.safetensors --steps 500 --resume run.safetensors");
    sandbox.run(&format!("{resume} --dtype fp16")).exits(1, &["bad data", "--resume run.rescue.safetensors"]);
    let mended = sandbox.run(&format!(
        "{ONE} --dtype fp16 --data x.safetensors --steps 103 --fetch w --resume run.rescue.safetensors"
    ));
    assert_eq!(mended.ok().fetched("w"), [[0.625]]);
    sandbox.run(&resume).exits(1, &["the weights are not finite", "run.diverged.safetensors"]);
    assert_eq!(sandbox.read("run.safetensors"), good);
}

#[cfg(unix)]
mod signals {
    use std::io::{BufRead, BufReader};
    use std::process::{Command, Stdio};
    use std::time::Duration;

    use super::{BUSY, MOVING_SCALE, TAGGER, checkpoints, sandbox};
    use crate::support::{Outcome, number};

    #[test]
    fn an_interrupted_run_saves_first() {
        let sandbox = sandbox();
        let run = format!("{TAGGER} --optimizer adam --data tags.safetensors");
        let interrupt = |signal: &str| {
            let arguments = format!("{run} --steps 1000000000 --checkpoint run.safetensors");
            let mut child =
                sandbox.command(&arguments).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
            let mut lines = BufReader::new(child.stdout.take().unwrap()).lines().map(Result::unwrap);
            lines.next().unwrap();
            let kill = format!("kill -{signal} {}", child.id());
            assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
            let summary: serde_json::Value = serde_json::from_str(&lines.last().unwrap()).unwrap();
            Outcome::new(&arguments, child.wait_with_output().unwrap())
                .exits(1, &["interrupted", "--resume"]);
            number(&summary["summary"]["applied"])
        };
        let first = interrupt("INT");
        let saved = sandbox.read("run.safetensors");
        let second = interrupt("TERM");
        assert_eq!(sandbox.read("run.safetensors"), saved);
        assert_eq!(checkpoints(&sandbox), ["run.rescue.safetensors", "run.safetensors"]);
        for (file, done) in [("run.safetensors", first), ("run.rescue.safetensors", second)] {
            let resumed = sandbox.run(&format!("{run} --steps {} --resume {file}", done + 1.0)).ok();
            assert_eq!(resumed.column("step"), [done]);
        }
    }

    #[test]
    fn a_run_killed_at_a_hundred_moments_always_resumes() {
        let sandbox = sandbox();
        let run = format!("{BUSY} {MOVING_SCALE} --device cpu --threads 1");
        sandbox.run(&format!("{run} --steps 5 --checkpoint run.safetensors")).ok();
        let resume = format!("{run} --resume run.safetensors --checkpoint run.safetensors");
        let mut reached = 0.0;
        for kill in 0..100 {
            let arguments = format!("{resume} --checkpoint-every 1 --steps 1000000000");
            let mut child =
                sandbox.command(&arguments).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
            let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
            let first = lines.next().expect("the run must resume").unwrap();
            std::thread::sleep(Duration::from_micros(kill * 7919 % 5000));
            child.kill().unwrap();
            child.wait().unwrap();
            reached = number(&serde_json::from_str::<serde_json::Value>(&first).unwrap()["step"]);
        }
        let steps = reached + 500.0;
        sandbox.run(&format!("{resume} --steps {steps}")).ok();
        sandbox.run(&format!("{run} --steps {steps} --checkpoint straight.safetensors")).ok();
        assert_eq!(sandbox.read("run.safetensors"), sandbox.read("straight.safetensors"));
    }
}
