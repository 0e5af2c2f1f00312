//! Choosing what trains and how fast, driving a finished program's rate, and starting from other weights.

use halfpass::{Builder, DType, Init};

use super::{TAGGER, sandbox};
use crate::support::{Sandbox, assert_close, floats, number};

/// With `x.safetensors`, each of three weights starts at 1 and has the gradient 1.
fn with_three_weights(dtype: DType) -> Sandbox {
    let (sandbox, net) = (sandbox(), Builder::new());
    let x = net.data("x", DType::Fp32, &[-1, 1]).cast(dtype);
    let [a, b, c] = ["body.weight", "body.bias", "head.weight"]
        .map(|name| x.matmul(net.param(name, dtype, &[1, 1], Init::Constant(1.0))));
    net.loss((a + b + c).mean());
    net.finish().unwrap().save(sandbox.path("three.json")).unwrap();
    sandbox
}

const THREE: &str =
    "run three.json --optimizer sgd --lr 0.125 --data x.safetensors --device cpu --export w.safetensors";

#[test]
fn patterns_choose_what_trains_what_decays_and_at_which_rate() {
    let sandbox = with_three_weights(DType::Fp32);
    for (flags, expected) in [
        ("--train-only head.*", [1.0, 1.0, 0.875]),
        ("--train-only head.* --train-only *.bias", [1.0, 0.875, 0.875]),
        ("--train-only *.weight --freeze body.*", [1.0, 1.0, 0.875]),
        ("--weight-decay 1 --no-decay *.bias", [0.75, 0.875, 0.75]),
        ("--lr-scale body.bias=2 --lr-scale body.*=0.5", [0.9375, 0.75, 0.875]),
    ] {
        for dtype in ["", "--dtype bf16", "--dtype fp16 --loss-scale 8", "--dtype bf16 --level o3"] {
            sandbox.run(&format!("{THREE} {flags} {dtype}")).ok();
            let weights = sandbox.read_tensors("w.safetensors");
            let found = ["body.weight", "body.bias", "head.weight"].map(|name| weights[name].to_f64()[0]);
            assert_eq!(found, expected, "{flags} {dtype}");
        }
    }
    for (flags, status, phrase) in [
        ("--train-only head.wieght", 1, "did you mean `head.weight`"),
        ("--lr-scale neck=2", 2, "--lr-scale: the pattern `neck`"),
        ("--lr-scale head.weight=-1", 2, "--lr-scale is -1"),
        ("--lr-scale head.weight", 2, "a pattern and a factor"),
        ("--no-decay *.bias", 2, "without --weight-decay"),
        ("--train-only head.* --weight-decay 1 --no-decay *.bias", 2, "no trained parameter"),
    ] {
        sandbox.run(&format!("{THREE} {flags}")).exits(status, &[phrase]);
    }
}

#[test]
fn rate_flags_give_a_finished_program_the_run_that_they_give_its_forward_pass() {
    let sandbox = sandbox();
    let data = "--data tags.safetensors --batch-size 4 --steps 14";
    // The scale starts too high, so that steps are skipped, which no schedule may count.
    for made in
        ["--dtype fp32", "--dtype fp16 --init-scale 1048576 --accumulate 2", "--dtype bf16 --lr-scale w=2"]
    {
        for own_rate in ["--lr 0", "--lr 0.5 --lr-warmup 3 --lr-schedule linear:9"] {
            let rewrite =
                format!("rewrite tagger.json --add-loss cross-entropy --optimizer adam {made} {own_rate}");
            sandbox.run(&format!("{rewrite} -o done.json")).ok();
            sandbox
                .run(&format!("{rewrite} --target halfpass -o done.pdmodel --startup-out startup.pdmodel"))
                .ok();
            for rate in ["--lr 0.05", "--lr 0.05 --lr-warmup 2 --lr-schedule cosine:8"] {
                let direct = sandbox.run(&format!("{TAGGER} --optimizer adam {made} {rate} {data}")).ok();
                assert_eq!(direct.summary()["skipped"] != 0, made.contains("fp16"));
                for program in ["done.json", "done.pdmodel --startup startup.pdmodel"] {
                    let driven =
                        sandbox.run(&format!("run {program} {rate} {data} --device cpu --json")).ok();
                    assert_eq!(driven.lines(), direct.lines(), "{program} {made}, {own_rate}, then {rate}");
                }
            }
        }
    }
}

#[test]
fn a_schedule_takes_the_programs_own_rate_as_its_peak() {
    let sandbox = sandbox();
    sandbox.run("rewrite one.json --optimizer sgd --lr 0.5 --dtype bf16 -o done.json").ok();
    let run = "run done.json --data x.safetensors --device cpu --json --steps 5";
    let rates = sandbox.run(&format!("{run} --lr-warmup 4")).ok().column("lr");
    assert_close(&rates, &[0.125, 0.25, 0.375, 0.5, 0.5], 1e-7, "rates");
    sandbox.run("run one.json --data x.safetensors --lr 0.1").exits(2, &["--lr", "--optimizer"]);
}

#[test]
fn one_rate_is_not_forced_on_optimizers_that_have_their_own() {
    let sandbox = with_three_weights(DType::Fp32);
    let mut program = halfpass::Program::load(sandbox.path("three.json")).unwrap();
    let loss = program.loss.clone().unwrap();
    let pairs = halfpass::append_backward(&mut program, &loss).unwrap();
    for (group, lr) in [(&pairs[..1], 0.5), (&pairs[1..], 0.25)] {
        let optimizer = halfpass::Optimizer::new(halfpass::OptimizerKind::Sgd, lr);
        halfpass::append_optimizer(&mut program, group, &optimizer).unwrap();
    }
    program.save(sandbox.path("groups.json")).unwrap();
    let run = "run groups.json --data x.safetensors --device cpu --lr 0.1";
    sandbox.run(run).exits(1, &["separate rates", "`learning_rate_0`", "--weights"]);
}

#[test]
fn the_rate_in_a_saved_state_does_not_beat_the_flag() {
    let sandbox = sandbox();
    let run = "run one.json --optimizer sgd --data x.safetensors --device cpu --json";
    sandbox.run(&format!("{run} --lr 0.5 --save state.safetensors")).ok();
    assert_eq!(
        sandbox.run(&format!("{run} --lr 0.25 --weights state.safetensors")).ok().column("lr"),
        [0.25]
    );
}

#[test]
fn a_schedule_may_come_or_go_at_a_resume_and_one_that_came_with_the_weights_gets_a_warning() {
    let sandbox = sandbox();
    let run = "run one.json --optimizer sgd --data x.safetensors --device cpu --json";
    sandbox.run(&format!("{run} --lr-schedule linear:4 --steps 4 --checkpoint c --save state")).ok();
    let constant = sandbox.run(&format!("{run} --lr 0.25 --steps 5 --resume c --checkpoint c"));
    assert_eq!(constant.exits(0, &["is now constant"]).column("lr"), [0.25]);
    let scheduled = sandbox.run(&format!("{run} --lr 0.25 --lr-warmup 2 --steps 7 --resume c"));
    assert_eq!(scheduled.exits(0, &["starts afresh"]).column("lr"), [0.125, 0.25]);
    sandbox
        .run(&format!("{run} --lr-schedule linear:4 --weights state"))
        .exits(0, &["warning", "from update 4"]);
}

#[test]
fn loading_says_how_many_came_which_are_missing_and_which_masters_were_rebuilt() {
    let sandbox = with_three_weights(DType::Fp32);
    let one = floats(&[1, 1], &[2.0]);
    sandbox.write_tensors(
        "body.safetensors",
        [("body.weight", one.clone()), ("body.bias", one.cast(DType::Bf16))],
    );
    let phrases = ["body.safetensors: loaded 2 tensors", "1 parameter missing", "head.weight"];
    let wide = sandbox.run(&format!("{THREE} --weights body.safetensors")).exits(0, &phrases);
    assert!(!wide.stderr.contains("master"), "{}", wide.stderr);
    sandbox
        .run(&format!("{THREE} --weights body.safetensors --dtype bf16"))
        .exits(0, &phrases)
        .exits(0, &["1 master rebuilt from half values", "warning: the masters of body.bias were rebuilt"]);
    sandbox
        .run("audit three.json --data x.safetensors --device cpu --weights body.safetensors")
        .exits(0, &["loaded 2"]);
}

#[test]
#[ignore = "needs TensorBoard"]
fn tensorboard_reads_the_numbers_that_the_run_printed() {
    let sandbox = sandbox();
    let run = format!(
        "{TAGGER} --optimizer adam --lr-warmup 3 --clip-norm 1 --dtype fp16 --init-scale 131072 \
         --data tags.safetensors --batch-size 4 --eval tags.safetensors --log-dir logs/a"
    );
    sandbox.run(&format!("{run} --steps 4 --checkpoint c")).ok();
    let whole = sandbox.run(&format!("{run} --steps 9")).ok();
    // The resumed run takes the place of the steps from 4 on.
    sandbox.run(&format!("{run} --steps 9 --resume c")).ok();

    let python = std::env::var("HALFPASS_TENSORBOARD_PYTHON").expect("scripts/test sets it");
    let script = crate::support::root().join("tests/tensorboard/scalars.py");
    let read = std::process::Command::new(python).arg(script).arg(sandbox.path("logs/a")).output().unwrap();
    let logged: serde_json::Value = serde_json::from_slice(&read.stdout).unwrap();
    for tag in ["loss", "loss_scale", "skipped", "lr", "grad_norm"] {
        let printed = whole.steps().into_iter().filter(|step| !step[tag].is_null());
        let value = |it: &serde_json::Value| it.as_bool().map_or_else(|| number(it), f64::from);
        let printed: Vec<f64> = printed.flat_map(|step| [number(&step["step"]), value(&step[tag])]).collect();
        let points = logged[tag].as_array().expect(tag).iter();
        assert_close(
            &Vec::from_iter(points.flat_map(|it| [number(&it[0]), number(&it[1])])),
            &printed,
            1e-7,
            tag,
        );
    }
    assert_close(
        &[number(&logged["eval/loss"][0][1])],
        &[number(&whole.summary()["eval"]["loss"])],
        1e-7,
        "eval",
    );
}

#[test]
fn training_half_weights_without_masters_gets_a_warning() {
    let sandbox = with_three_weights(DType::Bf16);
    sandbox.run(THREE).exits(0, &["warning", "3 weights in bf16 with no fp32 masters", "--dtype bf16"]);
    for flags in ["--dtype bf16", "--dtype bf16 --level o3"] {
        assert_eq!(sandbox.run(&format!("{THREE} {flags}")).ok().stderr, "");
    }

    sandbox.run(&format!("{THREE} --dtype bf16 --level o3 --checkpoint c")).ok();
    sandbox
        .run(&format!("{THREE} --dtype bf16 --resume c --steps 2"))
        .exits(0, &["warning", "rebuilt from half values"]);
    let mut program = halfpass::Program::load(sandbox.path("three.json")).unwrap();
    program.weights.insert("head.weight".into(), floats(&[1, 1], &[3.0]).cast(DType::Bf16));
    program.save(sandbox.path("three.json")).unwrap();
    sandbox.run(&format!("{THREE} --dtype bf16")).exits(0, &["the masters of head.weight were rebuilt"]);
}
