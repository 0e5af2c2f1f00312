//! What differs between training and evaluation: dropout, eval mode, and the state that an export holds.

use std::path::Path;
use std::process::Command;

use halfpass::{DType, Program};
use serde_json::{Value, json};

use crate::judge::python;
use crate::support::{Outcome, Sandbox, assert_close, fixture, floats, number, numbers};

const EMA: &str =
    "run ema.pdmodel --startup ema_startup.pdmodel --data data.safetensors --batch-size 4 --steps 3";
const WEIGHTS: [&str; 2] = ["linear_0.b_0", "linear_0.w_0"];
const AVERAGES: [&str; 4] =
    ["@EMA_STEP_COUNTER@", "linear_0.b_0_ema_0", "linear_0.w_0_ema_0", "scheduled_ema_decay_rate"];
const STILL_RANDOM: &str = "draws random numbers";

/// Runs `tests/paddle/modes.py` in the sandbox.
fn paddle(sandbox: &Sandbox, command: &str) -> Value {
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/paddle/modes.py");
    let output =
        Command::new(python()).arg(script).arg(command).current_dir(sandbox.path("")).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

fn names_in(sandbox: &Sandbox, file: &str) -> Vec<String> {
    sandbox.read_tensors(file).into_keys().collect()
}

fn op(kind: &str, inputs: &[&str], output: &str, attrs: Value) -> Value {
    let slots = ["X", "Y"].into_iter().zip(inputs).map(|(slot, name)| (slot.to_owned(), json!([name])));
    json!({"type": kind, "inputs": Value::Object(slots.collect()), "outputs": {"Out": [output]}, "attrs": attrs})
}

#[test]
#[ignore = "needs Paddle"]
fn evaluation_is_paddles_eval_mode_and_keeps_other_noise() {
    let sandbox = Sandbox::new();
    for (name, expected) in paddle(&sandbox, "dropouts").as_object().unwrap() {
        let program = format!("{name}.pdmodel --startup {name}_startup.pdmodel");
        sandbox.run(&format!("rewrite {program} --dtype fp16 --level o1 -o {name}.json")).ok();
        let variants = [
            (program.clone(), 1e-5),
            (format!("{name}.json"), 3e-3),
            (format!("{program} --dtype bf16"), 3e-2),
        ];
        for (program, tolerance) in variants {
            let flags = "--steps 0 --eval data.safetensors --batch-size 4 --device cpu --json";
            let evaluate = |seed: u64| sandbox.run(&format!("run {program} {flags} --seed {seed}")).ok();
            let loss = |run: &Outcome| number(&run.summary()["eval"]["loss"]);
            let run = evaluate(1);
            assert_eq!(run.stderr.contains(STILL_RANDOM), expected.is_null(), "{program}: {}", run.stderr);
            match expected.as_f64() {
                Some(expected) => assert_close(&[loss(&run)], &[expected], tolerance, &program),
                None => assert_ne!(loss(&run), loss(&evaluate(2)), "{program}"),
            }
        }
    }
}

#[test]
fn a_mask_stays_unless_dropout_is_all_that_it_does() {
    let draw = |name: &str, shape: [i64; 2]| {
        let (uniform, shifted) = (format!("{name}.uniform"), format!("{name}.shifted"));
        vec![
            op("uniform_random", &[], &uniform, json!({"shape": shape, "min": 0.0})),
            op("scale", &[&uniform], &shifted, json!({"bias": 0.5})),
            op("floor", &[&shifted], name, json!({})),
        ]
    };
    let double = |from: &str, to: &str| op("scale", &[from], to, json!({"scale": 2.0}));
    let product = |x: &str, y: &str, to: &str| op("elementwise_mul", &[x, y], to, json!({}));
    let usual = || vec![double("x", "wide"), product("wide", "mask", "y")];
    let overwritten = vec![
        op("abs", &["x"], "h", json!({})),
        product("h", "mask", "masked"),
        double("h", "h"),
        double("masked", "y"),
    ];
    let two_masks = vec![product("mask", "other", "both"), double("both", "wide"), product("x", "wide", "y")];
    let cases = [
        ("the usual", [1, 64], usual(), vec!["y"], false),
        ("the mask is an output", [1, 64], usual(), vec!["y", "mask"], true),
        ("the mask stretches x", [2, 64], usual(), vec!["y"], true),
        ("nothing makes up for it", [1, 64], vec![product("x", "mask", "y")], vec!["y"], true),
        ("the input is gone", [1, 64], overwritten, vec!["y"], true),
        ("one factor for two masks", [1, 64], [draw("other", [1, 64]), two_masks].concat(), vec!["y"], true),
    ];
    for (case, shape, ops, outputs, stays) in cases {
        let sandbox = Sandbox::new();
        let vars = json!([{"name": "x", "kind": "data", "dtype": "fp32", "shape": [1, 64]}]);
        let main = json!({"vars": vars, "ops": ([draw("mask", shape), ops].concat())});
        sandbox.write(
            "net.json",
            json!({"format": "halfpass", "version": 1, "outputs": outputs, "main": main}).to_string(),
        );
        sandbox.write_tensors("x.safetensors", [("x", floats(&[1, 64], &[3.0; 64]))]);
        let run = sandbox.run("run net.json --data x.safetensors --device cpu --json --fetch y").ok();
        let y = run.fetched("y").remove(0);
        assert_eq!(run.stderr.contains(STILL_RANDOM), stays, "{case}");
        assert!(if stays { y.contains(&0.0) } else { y == [3.0; 64] }, "{case}: {y:?}");
    }
}

#[test]
#[ignore = "needs Paddle"]
fn the_advice_on_eval_mode_works() {
    let sandbox = Sandbox::new();
    paddle(&sandbox, "exports");
    let tune = |name: &str, output: &str| {
        let flags = "--optimizer sgd --synthetic --steps 2 --device cpu --export tuned.safetensors";
        let run = sandbox.run(&format!("run {name}.pdmodel --add-loss mse{output} {flags}")).ok();
        let mean =
            sandbox.read_tensors("tuned.safetensors").into_iter().find(|(name, _)| name.ends_with("w_1"));
        (run.stderr, mean.unwrap().1.to_f64() != [0.0; 3])
    };
    for name in ["train", "eval"] {
        let (notes, moves) = tune(name, "");
        assert!(notes.contains("2 dropout ops and 1 batch norm op are in eval mode") && !moves, "{notes}");
    }
    let (notes, moves) = tune("static", ":dropout_2.tmp_0");
    assert!(!notes.contains("eval mode") && moves, "{notes}");
}

#[test]
fn eval_mode_is_noted_only_for_a_program_that_trains() {
    let run = Sandbox::with("faults/paddle").run("run drop.pdmodel --synthetic --steps 1").ok();
    assert!(!run.stderr.contains("eval mode"), "{}", run.stderr);
    Sandbox::with("onnx/cnn")
        .run("run model.onnx --add-loss mse --optimizer sgd --synthetic --steps 1")
        .exits(0, &["batch norm op", "eval mode", "dynamo=False"]);
}

#[test]
fn an_export_holds_the_averages_and_nothing_of_the_update() {
    let sandbox = Sandbox::with("faults/paddle");
    let mut expected = [&WEIGHTS[..], &AVERAGES].concat();
    expected.sort_unstable();
    let mut averages = Vec::new();
    for flags in [
        "",
        "--dtype fp16 --loss-scale 8",
        "--dtype bf16 --level o1",
        "--dtype fp16 --accumulate 2 --clip-norm 1",
    ] {
        sandbox.run(&format!("{EMA} {flags} --export out.safetensors")).ok();
        assert_eq!(names_in(&sandbox, "out.safetensors"), expected, "{flags}");
        let average = sandbox.read_tensors("out.safetensors").remove("linear_0.w_0_ema_0").unwrap();
        assert_eq!(average.dtype(), DType::Fp32);
        averages.push(average.to_f64());
    }
    assert!(averages[0].iter().all(|&value| value != 0.0));
    assert_close(&averages[1], &averages[0], 1e-2, "fp16");

    let update = "--optimizer adam --lr-warmup 2 --lr-schedule cosine:9 --accumulate 2 --dtype fp16";
    sandbox
        .run(&format!(
            "run linear.pdmodel --add-loss mse {update} --synthetic --steps 4 --export out.safetensors"
        ))
        .ok();
    assert_eq!(names_in(&sandbox, "out.safetensors"), names_in(&sandbox, "linear.pdiparams"));
}

#[test]
fn state_that_moves_a_weight_outside_the_optimizer_is_the_models() {
    let state = |name: &str, kind: &str| json!({"name": name, "kind": kind, "dtype": "fp32", "shape": [2]});
    let fill = |name: &str| op("fill_constant", &[], name, json!({"shape": [2], "value": 1.0}));
    let add = |x: &str, y: &str, to: &str| op("elementwise_add", &[x, y], to, json!({}));
    let names = ["codebook", "table", "totals", "w"];
    let vars = names.map(|name| state(name, if name == "w" { "param" } else { "state" }));
    let ops = [
        add("w", "codebook", "y"),
        add("totals", "x", "totals"),
        op("scale", &["totals"], "codebook", json!({"scale": 0.5})),
        op("assign", &["x"], "fetched", json!({})),
        op("mean", &["y"], "loss", json!({})),
    ];
    let main =
        json!({"vars": ([&vars[..], &[state("x", "data"), state("fetched", "state")]].concat()), "ops": ops});
    let startup = json!({"vars": vars, "ops": names.map(fill)});
    let sandbox = Sandbox::new();
    let program =
        json!({"format": "halfpass", "version": 1, "loss": "loss", "startup": startup, "main": main});
    sandbox.write("net.json", program.to_string());
    sandbox.run("run net.json --optimizer adam --synthetic --steps 2 --export out.safetensors").ok();
    assert_eq!(names_in(&sandbox, "out.safetensors"), names);
}

#[test]
fn a_pdiparams_fits_the_program_beside_it_and_loses_nothing() {
    let sandbox = Sandbox::with("faults/paddle");
    sandbox.run(&format!("{EMA} --export all.safetensors")).ok();
    sandbox
        .run(&format!("{EMA} --export out.pdiparams"))
        .exits(0, &["out.pdiparams.safetensors", "w_0_ema_0"]);
    assert_eq!(names_in(&sandbox, "out.pdiparams.safetensors"), AVERAGES);
    let (all, alone) = (sandbox.read_tensors("all.safetensors"), sandbox.read("out.pdiparams"));

    // The same layer under other names.
    sandbox.run("convert linear.pdmodel -o linear.json").ok();
    let mut renamed = String::from_utf8(sandbox.read("linear.json")).unwrap();
    for (name, new) in names_in(&sandbox, "linear.pdiparams").iter().zip(["other.b", "other.w"]) {
        renamed = renamed.replace(name, new);
    }
    let mut renamed: Value = serde_json::from_str(&renamed).unwrap();
    renamed.as_object_mut().unwrap().remove("weights");
    Program::from_json(&renamed.to_string()).unwrap().save(sandbox.path("renamed.pdmodel")).unwrap();
    let run = sandbox.run(&format!("{EMA} --export renamed.pdiparams")).ok();
    assert!(!run.stderr.contains("not load") && sandbox.read("renamed.pdiparams") == alone, "{}", run.stderr);
    assert_eq!(sandbox.read_tensors("renamed.pdiparams")["other.w"], all["linear_0.w_0"]);

    sandbox.run(&format!("{EMA} --export bn.pdiparams")).exits(0, &["will not load with bn.pdmodel"]);
    sandbox.write("broken.pdmodel", "?");
    sandbox.run(&format!("{EMA} --export broken.pdiparams")).exits(0, &["may not fit", "broken.pdmodel"]);
    assert!(sandbox.read("bn.pdiparams") == alone && sandbox.read("broken.pdiparams") == alone);

    std::fs::copy(fixture("faults/paddle/ema.pdmodel"), sandbox.path("out.pdmodel")).unwrap();
    sandbox.run(&format!("{EMA} --export out.pdiparams")).ok();
    let mut whole = sandbox.read_tensors("out.pdiparams");
    assert!(whole.remove("learning_rate_0").is_some() && whole == all);
    assert!(!sandbox.path("out.pdiparams.safetensors").exists());
}

#[test]
#[ignore = "needs Paddle"]
fn paddle_loads_an_export_and_applies_its_averages() {
    let sandbox = Sandbox::new();
    let expected = paddle(&sandbox, "average");
    sandbox.write("whole.pdmodel", sandbox.read("average.pdmodel"));
    for (flags, tolerance) in [("", 1e-4), ("--dtype fp16 --loss-scale 8", 2e-2)] {
        for file in ["inference.pdiparams", "whole.pdiparams", "named.safetensors"] {
            let run = "run average.pdmodel --startup average_startup.pdmodel --data data.safetensors";
            sandbox.run(&format!("{run} --batch-size 4 --steps 5 --device cpu {flags} --export {file}")).ok();
        }
        let loaded = paddle(&sandbox, "load");
        for (way, weights) in [
            ("inference", "last"),
            ("jit", "last"),
            ("whole", "averaged"),
            ("named", "averaged"),
            ("window", "window"),
        ] {
            let (ours, theirs) = (numbers(&loaded[way]), numbers(&expected[weights]));
            let is_close = ours.iter().zip(&theirs).all(|(a, b)| (a - b).abs() <= tolerance);
            assert!(is_close && ours.len() == theirs.len(), "{way} {flags}: {ours:?} against {theirs:?}");
        }
    }
}
