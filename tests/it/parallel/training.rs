//! Whole runs on several ranks, against the same runs in one process.

use serde_json::Value;

use super::{CASE, ONE, with_rows};
use crate::support::{Sandbox, assert_close, fixture, floats, ints, number};

const FP16: &str = "--dtype fp16 --init-scale 128";

/// Paddle's losses are those of a single process.
fn trains_like_one_process(case: &str, device: &str, runs: &[(usize, &str)]) {
    let sandbox = Sandbox::with(&format!("paddle/{case}"));
    let expected: Value = serde_json::from_slice(&sandbox.read("expected.json")).unwrap();
    let losses: Vec<f64> = expected["losses"].as_array().unwrap().iter().map(number).collect();
    for &(ranks, flags) in runs {
        let run = format!("{CASE} --batch-size {} --device {device} {flags}", expected["batch"]);
        let outcome = sandbox.on_ranks(ranks, &run).in_step();
        assert_close(&outcome.column("loss"), &losses, if flags.contains("16") { 3e-2 } else { 1e-4 }, &run);
        assert_eq!(
            (&outcome.summary()["device"], &outcome.summary()["applied"]),
            (&device.into(), &8.into())
        );
    }
}

macro_rules! cases {
    ($($case:ident),*) => {$(
        mod $case {
            use super::{FP16, trains_like_one_process};

            #[test]
            fn on_the_cpu() {
                let runs = [(2, "--bucket-mb 0"), (4, "--bucket-mb 0.01"), (2, FP16), (4, FP16)];
                trains_like_one_process(stringify!($case), "cpu", &runs);
            }

            #[test]
            #[ignore = "needs CUDA"]
            fn on_cuda() {
                trains_like_one_process(stringify!($case), "cuda", &[(2, "--bucket-mb 0.01"), (2, FP16)]);
            }
        }
    )*};
}

cases!(linear, mlp, encoder);

#[test]
fn buckets_fusion_and_overlap_change_no_bit() {
    let sandbox = Sandbox::with("paddle/mlp");
    let run = format!("{CASE} --batch-size 48 --steps 3 --device cpu --threads 1 {FP16}");
    let plain = sandbox.on_ranks(3, &format!("{run} --save plain.safetensors")).in_step();
    // With the other ranks held to one core, the first has one to spare, and so a thread for its exchanges.
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let cores = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:")).unwrap().trim();
    let core = cores.split([',', '-']).next().unwrap();
    let run = format!("halfpass {run} --bucket-mb 0 --save mixed.safetensors");
    let mixed = sandbox.launch(&format!("-n 1 {run} : -n 2 taskset -c {core} {run} --no-fusion")).in_step();
    assert_eq!(mixed.stdout, plain.stdout);
    assert!(sandbox.read("mixed.safetensors") == sandbox.read("plain.safetensors"));
}

#[test]
fn a_rewritten_file_runs_on_any_number_of_ranks() {
    let sandbox = with_rows(&[1.0, 2.0, 3.0, 6.0]);
    let rewrite = "rewrite one.json --optimizer sgd --lr 1 --loss-scale 4";
    for flags in ["", "--world-size 2", "--no-overflow-check"] {
        sandbox.run(&format!("{rewrite} {flags} -o half.json")).ok();
        let outcome = sandbox.on_ranks(4, "run half.json --data x.safetensors --device cpu --json --fetch w");
        assert_eq!(outcome.in_step().fetched("w"), [[-2.0]], "{flags}");
    }
}

#[test]
fn all_ranks_start_from_the_first_ones_seed_and_weights() {
    let sandbox = Sandbox::with("paddle/linear");
    let run = "run main.pdmodel --startup startup.pdmodel --data feed.safetensors --shuffle --steps 3 --device cpu --json";
    for (first, second) in
        [("--seed 1", "--seed 2"), ("--weights init.safetensors", "--weights final.safetensors")]
    {
        let expected = sandbox.run(&format!("{run} {first}")).ok().column("loss");
        let outcome = sandbox.launch(&format!("-n 1 halfpass {run} {first} : -n 1 halfpass {run} {second}"));
        assert_close(&outcome.in_step().column("loss"), &expected, 1e-5, first);
    }
}

fn tagger(ids: &[i64]) -> (Sandbox, &'static str) {
    let sandbox = Sandbox::new();
    std::fs::copy(fixture("cli/tagger.json"), sandbox.path("tagger.json")).unwrap();
    let (shape, labels) = ([ids.len()], Vec::from_iter(ids.iter().map(|id| id % 3)));
    sandbox.write_tensors("tags.safetensors", [("ids", ints(&shape, ids)), ("label", ints(&shape, &labels))]);
    (
        sandbox,
        "run tagger.json --add-loss cross-entropy --optimizer adam --data tags.safetensors --device cpu --json",
    )
}

#[test]
fn each_rank_has_its_own_dropout() {
    let (sandbox, run) = tagger(&[1; 16]);
    // The first rank draws what a single process does; were the second to as well, the mean would be that loss.
    let alone = sandbox.run(&format!("{run} --batch-size 8 --steps 1")).ok().column("loss")[0];
    let both = sandbox.on_ranks(2, &format!("{run} --batch-size 16 --steps 1")).in_step().column("loss")[0];
    assert!((alone - both).abs() > 1e-5 * alone, "{alone} and {both}");
}

#[test]
fn a_resume_in_the_middle_of_an_accumulation_is_exact() {
    let (sandbox, run) = tagger(&Vec::from_iter((0..20).map(|row| row % 5)));
    let run = format!("{run} --batch-size 4 --shuffle --accumulate 3 {FP16}");
    let whole = sandbox.on_ranks(2, &format!("{run} --steps 7 --save whole.safetensors")).in_step();
    sandbox.on_ranks(2, &format!("{run} --steps 4 --checkpoint run.ckpt --checkpoint-every 1")).in_step();
    let rest =
        sandbox.on_ranks(2, &format!("{run} --steps 7 --resume run.ckpt --save rest.safetensors")).in_step();
    assert_eq!(rest.steps(), whole.steps()[4..]);
    assert!(sandbox.read("rest.safetensors") == sandbox.read("whole.safetensors"));
}

#[test]
fn a_resume_on_other_ranks_loses_nothing_that_was_accumulated() {
    let sandbox = with_rows(&[1.0, 2.0, 3.0, 6.0, 5.0, 5.0, 5.0, 5.0]);
    let run = format!("{ONE} --batch-size 4 --accumulate 2");
    sandbox.on_ranks(2, &format!("{run} --steps 1 --checkpoint run.ckpt")).in_step();
    let resume = format!("{run} --resume run.ckpt");
    for outcome in [sandbox.run(&resume), sandbox.on_ranks(4, &resume)] {
        assert_eq!(outcome.in_step().fetched("w"), [[1.0 - 4.0]]);
    }
}

#[test]
fn evaluation_covers_every_row_with_the_first_ranks_statistics() {
    let sandbox = Sandbox::with("paddle/convbn");
    let run = format!("{CASE} --device cpu --eval feed.safetensors --batch-size 12");
    let trained = sandbox.on_ranks(2, &format!("{run} --steps 2 --save trained.safetensors")).in_step();
    let again = sandbox.run(&format!("{} --steps 0", run.replace("init.", "trained."))).ok();
    let [ours, theirs] =
        [trained, again].map(|it| ["loss", "accuracy"].map(|key| number(&it.summary()["eval"][key])));
    assert_close(&ours, &theirs, 1e-5, "loss and accuracy");
}

#[test]
fn a_fixed_batch_size_is_that_of_each_rank() {
    let sandbox = with_rows(&[]);
    sandbox
        .write("one.json", String::from_utf8(sandbox.read("one.json")).unwrap().replace("[-1, 1]", "[2, 1]"));
    sandbox.write_tensors("x.safetensors", [("x", floats(&[4, 1], &[1.0, 2.0, 3.0, 6.0]))]);
    assert_eq!(sandbox.on_ranks(2, ONE).in_step().fetched("w"), [[-2.0]]);
}

#[test]
fn bench_reports_the_time_spent_reducing() {
    let bench =
        "bench one.json --optimizer sgd --modes fp32,bf16-o2 --steps 2 --batch-size 6 --device cpu --json";
    let lines = with_rows(&[]).on_ranks(2, bench).ok().lines();
    assert_eq!(lines.len(), 2);
    assert!(
        lines.iter().all(|line| number(&line["reduce_ms"]) > 0.0 && line["batch_size"] == 6),
        "{lines:?}"
    );
}

#[test]
#[ignore = "needs CUDA"]
fn nccl_reduces_once_an_update_and_all_ranks_skip_together() {
    let sandbox = with_rows(&[1.0, 3.0, 1.0, f32::INFINITY, 5.0, 7.0]);
    let run = ONE.replace("cpu", "cuda")
        + " --batch-size 2 --dtype fp16 --init-scale 8 --accumulate 2 --clip-norm 9";
    let outcome = sandbox.launch(&format!("-x CUDA_SIM_STATS=log -n 2 halfpass {run}")).in_step();
    assert_eq!(outcome.fetched("w"), [[1.0], [1.0], [-3.0]]);
    let log = String::from_utf8(sandbox.read("log")).unwrap();
    let count = |action: &str| log.matches(&format!(r#""rank":1,"action":"{action}""#)).count();
    assert_eq!([count("Max"), count("Sum")], [3, 1]);
}
