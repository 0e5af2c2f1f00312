//! The training loop: steps, epochs, evaluation, weights and what is printed.

use halfpass::DType;
use serde_json::json;

use super::{ONE, TAGGER, sandbox, write_x};
use crate::support::{assert_close, floats, ints, number};

#[test]
fn one_weight_trains_by_exact_eighths_in_every_mode() {
    let sandbox = sandbox();
    let run = format!("{ONE} --data x.safetensors --steps 3 --fetch w");
    let outcome = sandbox.run(&format!("{run} --dtype fp16 --loss-scale 128")).ok();
    let first = json!({"step": 0, "loss": 1.0, "loss_scale": 128.0, "skipped": false, "lr": 0.125, "fetch": {"w": [0.875]}});
    assert_eq!(outcome.steps()[0], first);
    assert_eq!(outcome.summary(), json!({"device": "cpu", "applied": 3, "skipped": 0, "updates": 3}));
    for flags in [
        "",
        "--dtype fp32",
        "--dtype bf16",
        "--dtype fp16",
        "--dtype float16 --level o1",
        "--dtype bf16 --level O3",
        "--no-fusion",
    ] {
        let outcome = sandbox.run(&format!("{run} {flags}")).ok();
        assert_eq!(outcome.fetched("w"), [[0.875], [0.75], [0.625]], "{flags}");
        assert_eq!(outcome.column("loss"), [1.0, 0.875, 0.75], "{flags}");
    }
}

#[test]
fn a_half_gradient_is_fetched_scaled_and_the_norm_is_not() {
    let run = format!("{ONE} --data x.safetensors --dtype fp16 --loss-scale 128 --clip-norm 0.5");
    let outcome = sandbox().run(&format!("{run} --fetch w@GRAD --fetch w --fetch x")).ok();
    assert_eq!(outcome.fetched("w@GRAD"), [[128.0]]);
    assert_eq!(outcome.fetched("x"), [[1.0]]);
    assert_eq!(outcome.column("grad_norm"), [1.0]);
    assert_eq!(outcome.fetched("w"), [[0.9375]]);
}

#[test]
fn an_epoch_drops_the_last_partial_batch_and_shuffling_reorders_each() {
    let sandbox = sandbox();
    write_x(&sandbox, "rows.safetensors", &[0.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0]);
    let rows = |flags: &str| {
        let run = "run one.json --optimizer sgd --device cpu --data rows.safetensors --fetch x --json";
        sandbox.run(&format!("{run} {flags}")).ok().fetched("x").concat()
    };
    let epoch = [0.0, 1.0, 2.0, 3.0, 4.0, 5.0];
    assert_eq!(rows("--batch-size 3"), epoch);
    assert_eq!(rows("--batch-size 3 --epochs 2"), [epoch, epoch].concat());
    assert_eq!(rows("--batch-size 3 --steps 3"), [&epoch[..], &epoch[..3]].concat());

    let shuffled = rows("--batch-size 1 --epochs 2 --shuffle");
    assert_ne!(shuffled[..7], shuffled[7..]);
    for mut epoch in shuffled.chunks(7).map(<[f64]>::to_vec) {
        epoch.sort_by(f64::total_cmp);
        assert_eq!(epoch, rows("--batch-size 7"));
    }
    assert_eq!(rows("--batch-size 1 --epochs 2 --shuffle --seed 0"), shuffled);
    assert_ne!(rows("--batch-size 1 --epochs 2 --shuffle --seed 1"), shuffled);
}

#[test]
fn dropout_masks_follow_the_seed_and_the_step_but_not_the_dtype() {
    let sandbox = sandbox();
    let run = format!("{TAGGER} --optimizer sgd --data tags.safetensors --steps 2 --fetch mask");
    let masks = |flags: &str| sandbox.run(&format!("{run} {flags}")).ok().fetched("mask");
    let plain = masks("");
    assert_ne!(plain[0], plain[1]);
    assert_eq!(masks("--dtype bf16"), plain);
    assert_ne!(masks("--seed 5"), plain);
}

#[test]
fn evaluation_matches_a_computation_from_the_logits_at_any_batch_size() {
    let sandbox = sandbox();
    let labels = [2, 0, 7, 1, 1, 7, 7, 7, 0];
    let ids = ints(&[9], &[0, 1, 2, 3, 4, 0, 1, 2, 3]);
    sandbox.write_tensors("test.safetensors", [("ids", ids), ("label", ints(&[9, 1], &labels))]);
    let logits =
        sandbox.run("run tagger.json --data test.safetensors --device cpu --json").ok().fetched("logits");
    let (mut loss, mut correct) = (0.0, 0.0);
    for (row, &label) in logits[0].chunks(3).zip(&labels).filter(|(_, label)| **label != 7) {
        loss += row.iter().map(|logit| logit.exp()).sum::<f64>().ln() - row[label as usize];
        correct += f64::from(row.iter().all(|logit| *logit <= row[label as usize]));
    }
    for batch in [1, 2, 4, 9, 100] {
        for source in [
            "--data test.safetensors",
            "--eval test.safetensors",
            "--optimizer sgd --steps 0 --eval test.safetensors",
        ] {
            let summary = sandbox
                .run(&format!("{TAGGER} --ignore-index 7 {source} --batch-size {batch}"))
                .ok()
                .summary();
            let measured = [number(&summary["eval"]["loss"]), number(&summary["eval"]["accuracy"])];
            assert_close(&measured, &[loss / 5.0, correct / 5.0], 1e-5, &format!("{source}, batch {batch}"));
        }
    }
}

#[test]
fn a_mean_is_weighted_by_rows_and_a_sum_is_added_up() {
    let sandbox = sandbox();
    write_x(&sandbox, "rows.safetensors", &[1.0, 2.0, 9.0]);
    sandbox.write(
        "sum.json",
        String::from_utf8(sandbox.read("one.json")).unwrap().replace("reduce_mean", "reduce_sum"),
    );
    for (program, loss) in [("one.json", 4.0), ("sum.json", 12.0)] {
        let outcome =
            sandbox.run(&format!("run {program} --data rows.safetensors --batch-size 2 --device cpu --json"));
        assert_eq!(
            outcome.ok().summary(),
            json!({"device": "cpu", "applied": 0, "skipped": 0, "updates": 0, "eval": {"loss": loss}})
        );
    }
}

#[test]
fn a_classifier_learns_and_reports_along_the_way() {
    let sandbox = sandbox();
    let run = "run tagger.json --add-loss cross-entropy --optimizer adam --lr 0.05 --dtype bf16 --device cpu \
               --data tags.safetensors --batch-size 7 --epochs 20 --shuffle --eval tags.safetensors --eval-every 15";
    let outcome = sandbox.run(&format!("{run} --json")).ok();
    let evaluated = outcome.steps().into_iter().filter(|step| step.get("eval").is_some());
    assert_eq!(evaluated.map(|step| number(&step["step"])).collect::<Vec<_>>(), [14.0, 29.0]);
    assert_eq!(outcome.summary()["eval"]["accuracy"], 1.0);
    sandbox.run(run).ok().prints(&[
        "40 steps on cpu",
        "40 applied, 0 skipped",
        "after 15 steps",
        "accuracy 100.00%",
    ]);
}

#[test]
fn only_the_steps_that_update_report_a_gradient_norm() {
    let outcome =
        sandbox().run(&format!("{ONE} --data x.safetensors --steps 4 --accumulate 2 --clip-norm 9")).ok();
    let norms = outcome.steps().into_iter().map(|step| step["grad_norm"].as_f64());
    assert_eq!(norms.collect::<Vec<_>>(), [None, Some(1.0), None, Some(1.0)]);
}

#[test]
fn a_program_without_loss_or_outputs_gives_its_last_result() {
    let sandbox = sandbox();
    sandbox.write(
        "bare.json",
        String::from_utf8(sandbox.read("one.json")).unwrap().replace(r#""loss": "loss","#, ""),
    );
    write_x(&sandbox, "rows.safetensors", &[1.0, 2.0, 9.0]);
    let outcome =
        sandbox.run("run bare.json --data rows.safetensors --batch-size 2 --device cpu --json").ok();
    assert_eq!(outcome.fetched("loss"), [[1.5], [9.0]]);
}

#[test]
fn loaded_weights_reach_the_masters_unrounded() {
    let sandbox = sandbox();
    let run = "run one.json --optimizer sgd --lr 0 --dtype fp16 --data x.safetensors --device cpu --json \
               --weights w.safetensors --fetch w --fetch w.master";
    let loaded = || {
        let outcome = sandbox.run(run).ok();
        (outcome.fetched("w")[0][0], outcome.fetched("w.master")[0][0], outcome.column("loss")[0])
    };
    let (tenth, rounded) = (f64::from(0.1f32), 0.0999755859375);
    sandbox.write_tensors("w.safetensors", [("w", floats(&[1, 1], &[5.0]))]);
    assert_eq!(loaded(), (5.0, 5.0, 5.0));
    sandbox.write_tensors("w.safetensors", [("w", floats(&[1, 1], &[0.1]))]);
    assert_eq!(loaded(), (rounded, tenth, rounded));
    sandbox.write_tensors("w.safetensors", [("w.master", floats(&[1, 1], &[0.1]))]);
    assert_eq!(loaded(), (rounded, tenth, rounded));
    let half = floats(&[1, 1], &[0.1]).cast(DType::Fp16);
    sandbox.write_tensors("w.safetensors", [("w", half), ("w.master", floats(&[1, 1], &[0.1]))]);
    assert_eq!(loaded(), (rounded, tenth, rounded));
}

#[test]
fn weights_that_do_not_fit_are_refused_by_name() {
    let sandbox = sandbox();
    let run = format!("{TAGGER} --data tags.safetensors --weights w.safetensors");
    sandbox.write_tensors("w.safetensors", [("tabel", floats(&[5, 8], &[0.0; 40]))]);
    sandbox.run(&run).exits(1, &["w.safetensors", "`tabel`", "did you mean `table`"]);
    sandbox.write_tensors("w.safetensors", [("w", floats(&[3, 8], &[0.0; 24]))]);
    sandbox.run(&run).exits(1, &["w.safetensors", "`w` is fp32[3, 8]", "fp32[8, 3]", "transposing"]);
    sandbox.write_tensors("w.safetensors", [("w", ints(&[8, 3], &[0; 24]))]);
    sandbox.run(&run).exits(1, &["`w` is int64[8, 3]"]);
}

#[test]
fn a_frozen_weight_is_exported_as_it_was_loaded() {
    let sandbox = sandbox();
    let table = floats(&[5, 8], &[0.1; 40]);
    sandbox.write_tensors("w.safetensors", [("table", table.clone())]);
    let run = format!("{TAGGER} --optimizer sgd --freeze table --dtype bf16 --data tags.safetensors");
    sandbox.run(&format!("{run} --weights w.safetensors --export out.safetensors")).ok();
    assert_eq!(sandbox.read_tensors("out.safetensors")["table"], table);
}

#[test]
fn an_unwritable_output_is_noticed_before_the_first_step() {
    let sandbox = sandbox();
    for flag in ["--save", "--export", "--checkpoint"] {
        let outcome = sandbox.run(&format!("{ONE} --data x.safetensors {flag} nowhere/out.safetensors"));
        assert_eq!(outcome.exits(1, &["nowhere/out.safetensors"]).stdout, "");
    }
}

#[cfg(target_os = "linux")]
mod process {
    use std::io::{BufRead, BufReader};
    use std::process::Stdio;

    use super::{ONE, sandbox};
    use crate::support::{Outcome, Sandbox};

    #[test]
    fn a_closed_pipe_loses_nothing() {
        let sandbox = sandbox();
        let close_after_a_line = |arguments: &str| {
            let mut child =
                sandbox.command(arguments).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
            BufReader::new(child.stdout.take().unwrap()).lines().next().unwrap().unwrap();
            assert_eq!(Outcome::new(arguments, child.wait_with_output().unwrap()).ok().stderr, "");
        };
        close_after_a_line(&format!("{ONE} --data x.safetensors --steps 1000000000000"));
        close_after_a_line(&format!("{ONE} --data x.safetensors --steps 8000 --save out.safetensors"));
        assert_eq!(sandbox.read_tensors("out.safetensors")["w"].to_f64(), [-999.0]);
    }

    #[test]
    fn a_full_disk_is_an_error() {
        let sandbox = sandbox();
        for arguments in ["show one.json", "completions bash", &format!("{ONE} --data x.safetensors")] {
            let full = std::fs::File::options().write(true).open("/dev/full").unwrap();
            let output = sandbox.command(arguments).stdout(full).output().unwrap();
            Outcome::new(arguments, output).exits(1, &["cannot write to stdout"]);
        }
    }

    #[test]
    fn memory_stays_flat_over_a_long_run() {
        let sandbox = Sandbox::with("paddle/linear");
        let run = "run main.pdmodel --startup startup.pdmodel --dtype bf16 --data feed.safetensors --shuffle \
                   --batch-size 2 --steps 1000000000 --device cpu --threads 1 --json";
        let mut child = sandbox.command(run).stdout(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        let mut kilobytes_after = |steps: usize| {
            lines.nth(steps).unwrap().unwrap();
            let status = std::fs::read_to_string(format!("/proc/{}/status", child.id())).unwrap();
            let line = status.lines().find(|line| line.starts_with("VmRSS")).unwrap();
            line.split_whitespace().nth(1).unwrap().parse::<i64>().unwrap()
        };
        let (early, late) = (kilobytes_after(1000), kilobytes_after(100_000));
        drop(lines);
        child.wait().unwrap();
        // The smallest allocation, leaked once a step, would come to 800 kB.
        assert!(late - early < 300, "{early} kB, then {late} kB");
    }
}
