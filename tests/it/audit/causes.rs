//! Each cause has an example, a snapshot of its report, and a cure that works.

use serde_json::{Value, json};

use super::{examples, verdicts};
use crate::support::{Sandbox, assert_close, floats, number};

/// Checks the report of `NAME.json`, and returns the command that made it with the finding.
fn diagnosed(sandbox: &Sandbox, name: &str, flags: &str, cause: Option<&str>) -> (String, Value) {
    let command = format!("audit {name}.json {flags} --device cpu");
    let status = i32::from(cause.is_some());
    let text = sandbox.run(&command).exits(status, &[]).stdout;
    assert!(text.lines().count() <= 24, "more than a screen:\n{text}");
    insta::with_settings!({
        snapshot_path => concat!(env!("CARGO_MANIFEST_DIR"), "/snapshots"),
        prepend_module_to_snapshot => false, omit_expression => true,
    }, {
        insta::assert_snapshot!(format!("audit_{name}"), format!("$ halfpass {command}\n{}", coarse(&text)));
    });
    let outcome = sandbox.run(&format!("{command} --json")).exits(status, &[]);
    assert_eq!(outcome.summary()["cause"], json!(cause));
    (command, verdicts(&outcome)[0]["finding"].take())
}

/// Hides errors that are only rounding noise, since the order of sums differs between processors.
fn coarse(text: &str) -> String {
    let is_noise = |word: &str| word.parse::<f64>().is_ok_and(|error| error > 0.0 && error < 1e-2);
    let line = |line: &str| {
        let mut words: Vec<&str> = line.split(' ').collect();
        let is_row = !line.starts_with(' ');
        for index in 1..words.len() {
            let is_error =
                matches!(words[index - 1], "error" | "gradient") || is_row && index + 1 == words.len();
            if is_error && is_noise(words[index]) {
                words[index] = "(tiny)";
            }
        }
        words.join(" ") + "\n"
    };
    text.lines().map(line).collect()
}

/// The policy that the audit writes must hold on other weights and data, and in a real run.
fn cured_by_policy(name: &str, cause: &str, first_bad_op: &str, half_flops: f64) {
    let sandbox = examples();
    let (command, _) = diagnosed(&sandbox, name, "--synthetic", Some(cause));
    let summary = sandbox.run(&format!("{command} --policy-out policy.json --json")).ok().summary();
    assert_eq!(summary["first_bad_op"], first_bad_op);
    assert!(number(&summary["error"]) <= 1e-2 && number(&summary["policy"]["error_without"]) > 1e-2);
    assert_close(&[number(&summary["half_flops"])], &[half_flops], 1e-2, "half FLOPs");

    let again = sandbox.run(&format!("{command} --policy policy.json --json")).ok().summary();
    assert_eq!((&again["error"], &again["first_bad_op"]), (&summary["error"], &Value::Null));
    sandbox.run(&format!("{command} --policy policy.json --seed 7")).ok();

    let fetched = if name == "forward_overflow" { "prediction" } else { "out" };
    let run = format!("run {name}.json --synthetic --device cpu --fetch {fetched} --json");
    let values = |flags: &str| sandbox.run(&format!("{run} {flags}")).ok().fetched(fetched).remove(0);
    let expected = values("");
    let error = |found: Vec<f64>| {
        let difference: f64 = found.iter().zip(&expected).map(|(a, b)| (a - b).powi(2)).sum();
        (difference / expected.iter().map(|it| it * it).sum::<f64>()).sqrt()
    };
    let (plain, cured) = (error(values("--dtype fp16")), error(values("--dtype fp16 --policy policy.json")));
    assert!((plain.is_nan() || plain > 1e-2) && cured <= 1e-2, "{plain}, then {cured}");
}

#[test]
fn a_forward_overflow() {
    cured_by_policy("forward_overflow", "forward_overflow", "matmul_v2 -> h2", 5.0 / 9.0);
}

#[test]
fn an_infinity_that_is_divided_away() {
    cured_by_policy("silent_overflow", "forward_overflow", "elementwise_mul -> gated", 1.0);
}

#[test]
fn a_constant_that_half_cannot_hold() {
    cured_by_policy("constant", "constant", "scale -> penalty", 0.5);
}

#[test]
fn positions_that_collapse() {
    cured_by_policy("positions", "precision_lost", "scale -> seconds, ahead of sin -> table", 0.996);
}

#[test]
fn an_overflow_ahead_of_a_tanh_is_only_a_note() {
    diagnosed(&examples(), "harmless_overflow", "--synthetic", None);
}

/// The advised scale works, and so do both ends of the range, but nothing beyond them.
fn cured_by_scale(name: &str, scale: &str) {
    let sandbox = examples();
    let (_, finding) = diagnosed(&sandbox, name, &format!("--synthetic --loss-scale {scale}"), Some(name));
    let advised: f64 = finding["message"].as_str().unwrap().rsplit(' ').next().unwrap().parse().unwrap();
    let [lowest, highest] = [0, 1].map(|end| number(&finding["working_scales"][end]));
    for (scale, status) in [(advised, 0), (lowest, 0), (highest, 0), (lowest / 2.0, 1), (highest * 2.0, 1)] {
        sandbox
            .run(&format!("audit {name}.json --synthetic --device cpu --loss-scale {scale}"))
            .exits(status, &[]);
    }
    let run =
        format!("run {name}.json --optimizer sgd --synthetic --device cpu --steps 2 --dtype fp16 --json");
    assert_eq!(sandbox.run(&format!("{run} --loss-scale {advised}")).ok().summary()["applied"], 2);
}

#[test]
fn a_scale_that_is_too_high() {
    cured_by_scale("scale_too_high", "65536");
    let dynamic = examples().run("audit scale_too_high.json --synthetic --device cpu --json").ok();
    assert_eq!(dynamic.column("loss_scale"), [4096.0], "the first halving of 32768 that fits");
}

#[test]
fn gradients_lost_to_zero() {
    cured_by_scale("gradients_lost", "none");
}

#[test]
fn updates_too_small_for_o3() {
    let sandbox = examples();
    let flags = "--synthetic --optimizer sgd --lr 1e-5";
    let (command, _) =
        diagnosed(&sandbox, "small_updates", &format!("{flags} --level o3"), Some("updates_lost"));
    sandbox.run(&command.replace("o3", "o2")).ok();
    sandbox.run(&command.replace("1e-5", "0.1")).ok();
    sandbox.run(&format!("{command} --policy-out policy.json")).exits(1, &["no policy works"]);
    let losses = |level: &str| {
        let run = format!(
            "run small_updates.json {flags} --device cpu --dtype fp16 --level {level} --steps 50 --json"
        );
        sandbox.run(&run).ok().column("loss")
    };
    let (stuck, moving) = (losses("o3"), losses("o2"));
    assert!(stuck[49] == stuck[0] && moving[49] < moving[0], "{stuck:?} {moving:?}");
}

#[test]
fn data_that_is_not_finite() {
    let sandbox = examples();
    let flags = "--data bad_data.csv --label-column y --batch-size 2";
    let (command, _) = diagnosed(&sandbox, "bad_data", flags, Some("bad_data"));
    sandbox.run(&format!("{command} --policy-out policy.json")).exits(1, &["no policy works", "bad data"]);
    assert!(!sandbox.path("policy.json").exists());
    sandbox
        .write("bad_data.csv", String::from_utf8(sandbox.read("bad_data.csv")).unwrap().replace("inf", "1"));
    sandbox.run(&command).ok();

    sandbox.write_tensors("w.safetensors", [("w", floats(&[2, 1], &[1.0, f32::NAN]))]);
    sandbox.run(&format!("{command} --weights w.safetensors")).exits(1, &["bad weights"]);
}

#[test]
fn a_dead_run_gives_the_same_cause_and_fix() {
    let sandbox = examples();
    let flags = "forward_overflow.json --optimizer sgd --synthetic --dtype fp16 --steps 1 --device cpu";
    let phrases = ["forward overflow, so loss scaling cannot help", "h2", "Use bf16, keep matmul_v2 in fp32"];
    sandbox.run(&format!("run {flags}")).exits(1, &phrases);
    sandbox.run(&format!("audit {flags}")).exits(1, &[]).prints(&phrases);
}
