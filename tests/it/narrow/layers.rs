//! Which layers take a recipe, and whole runs with one.

use halfpass::{Amp, Builder, DType, Recipe};
use serde_json::{Value, json};

use super::{MLP, RECIPES, noise, stack};
use crate::support::{Sandbox, floats, ints, number};

/// For each layer of `stack(3, _)`, the first letters of its narrow products.
fn narrow_products(sandbox: &Sandbox, flags: &str) -> String {
    let rewrite = format!("rewrite net.json --optimizer sgd --recipe fp8 -o narrow.json --json {flags}");
    let report = sandbox.run(&rewrite).ok().lines().remove(0);
    let layers =
        report["decisions"].as_array().unwrap().iter().filter_map(|it| it["layer"]["narrow"].as_array());
    let letters =
        |products: &Vec<Value>| String::from_iter(products.iter().map(|it| &it.as_str().unwrap()[..1]));
    Vec::from_iter(layers.map(letters)).join(",")
}

#[test]
fn the_first_and_the_last_layer_stay_wide_unless_a_pattern_says_otherwise() {
    let sandbox = stack(3, 16);
    let policy = json!({"version": 2, "half": ["input_grad:fc1"], "narrow": ["fc0"]});
    sandbox.write("policy.json", policy.to_string());
    for (flags, wanted) in [
        ("", ",fiw,fiw,"),
        ("--keep-narrow *", "fw,fiw,fiw,fiw"),
        ("--keep-narrow fc0 --keep-half fc2", "fw,fiw,,"),
        ("--keep-narrow forward:fc0 --keep-half weight_grad:*", "f,fi,fi,"),
        ("--keep-fp32 fc1", ",,fiw,"),
        ("--freeze w2", ",fiw,fi,"),
        ("--policy policy.json", "fw,fw,fiw,"),
        ("--policy policy.json --keep-narrow *", "fw,fw,fiw,fiw"),
        ("--policy policy.json --keep-narrow fc1 --keep-half fc0", ",fiw,fiw,"),
    ] {
        assert_eq!(narrow_products(&sandbox, flags), wanted, "{flags}");
    }
}

#[test]
fn settings_that_would_do_nothing_or_cannot_be_held_are_named() {
    let sandbox = stack(1, 16);
    let rewrite = |flags: &str| sandbox.run(&format!("rewrite net.json --optimizer adam {flags}"));
    rewrite("--recipe fp8 -o a.json").exits(0, &["without --keep-narrow '*'"]);
    for (flags, code, phrase) in [
        ("--recipe fp6 -o a.json", 2, "use fp8, fp8-row, mxfp8 or nvfp4"),
        ("--recipe fp8 --keep-narrow gelu -o a.json", 1, "`gelu` matches no matmul"),
        ("--dtype bf16 --keep-narrow * -o a.json", 2, "--recipe"),
        ("--dtype bf16 --grad-rounding stochastic -o a.json", 2, "--recipe"),
        ("--dtype bf16 --weight-rounding kahan -o a.json", 2, "--level o3"),
        ("--dtype bf16 --moments fp16 -o a.json", 2, "bf16"),
        ("--recipe mxfp8 -o a.pdmodel", 2, "the target paddle cannot hold --recipe mxfp8"),
        ("--dtype bf16 --moments bf16 -o a.pdmodel", 2, "cannot hold --moments bf16"),
        (
            "--level o3 --weight-rounding stochastic -o a.pdmodel",
            2,
            "cannot hold --weight-rounding stochastic",
        ),
    ] {
        rewrite(flags).exits(code, &[phrase]);
    }
    rewrite("--recipe fp8 --keep-narrow * -o narrow.json").ok();
    sandbox.run("convert narrow.json -o a.pdmodel").exits(2, &["fp8"]);
    assert!(!sandbox.path("a.pdmodel").exists());
}

fn what_is_not_finite_skips_the_step(device: &str, values: &[f32]) {
    let sandbox = Sandbox::with("narrow/mlp");
    for recipe in RECIPES {
        for &bad in values {
            let mut x = Vec::from_iter(noise(0, &[2 * 16, 64]).to_f64().into_iter().map(|it| it as f32));
            x[70] = bad;
            sandbox.write_tensors(
                "feed.safetensors",
                [("x", floats(&[32, 64], &x)), ("label", ints(&[32, 1], &[3; 32]))],
            );
            let run = MLP.replace("128", "16").replace("0.5", "1e-9");
            let outcome =
                sandbox.run(&format!("run {run} --recipe {recipe} --keep-narrow * --device {device} --json"));
            let skipped = Vec::from_iter(outcome.steps().iter().map(|step| step["skipped"].clone()));
            assert_eq!(skipped, [true, false], "{recipe} {bad}: {}", outcome.stderr);
        }
    }
}

#[test]
fn what_is_not_finite_skips_the_step_on_the_cpu() {
    what_is_not_finite_skips_the_step("cpu", &[f32::INFINITY, f32::NEG_INFINITY, f32::NAN]);
}

#[test]
#[ignore = "needs CUDA"]
fn what_is_not_finite_skips_the_step_on_cuda() {
    what_is_not_finite_skips_the_step("cuda", &[f32::INFINITY, f32::NAN]);
}

#[test]
fn a_gradient_that_overflows_ahead_of_its_quantiser_lowers_the_loss_scale() {
    let sandbox = stack(1, 16);
    for recipe in RECIPES {
        // With the head's bias frozen, every gradient comes through a quantiser.
        let run = format!(
            "run net.json --optimizer sgd --freeze head.bias --synthetic --batch-size 2 --dtype fp16 --recipe {recipe} \
             --keep-narrow * --init-scale 1048576 --steps 8 --device cpu --json"
        );
        let steps = sandbox.run(&run).ok().steps();
        assert_eq!([&steps[0]["skipped"], &steps[7]["skipped"]], [true, false], "{recipe}");
    }
}

#[test]
fn a_rewritten_file_resumes_bit_for_bit_however_it_is_planned() {
    let sandbox = stack(3, 24);
    for recipe in RECIPES {
        let flags = format!("net.json --optimizer adam --recipe {recipe} --grad-rounding stochastic");
        let run = |more: &str| {
            sandbox.run(&format!("run {more} --synthetic --batch-size 20 --device cpu --json")).ok()
        };
        let straight = run(&format!("{flags} --steps 4 --save straight.safetensors"));
        sandbox.run(&format!("rewrite {flags} -o narrow.json")).ok();
        run("narrow.json --steps 2 --no-fusion --checkpoint run.safetensors");
        let resumed =
            run("narrow.json --steps 4 --recompute --resume run.safetensors --save resumed.safetensors");
        assert_eq!(resumed.steps(), straight.steps()[2..], "{recipe}");
        assert!(sandbox.read("resumed.safetensors") == sandbox.read("straight.safetensors"), "{recipe}");
        run("net.json --optimizer adam --dtype bf16 --steps 3 --resume run.safetensors")
            .exits(0, &[&format!("trained with {recipe}, and")]);
        assert_ne!(
            straight.column("loss"),
            run("net.json --optimizer adam --dtype bf16 --steps 4").column("loss")
        );
    }
}

#[test]
fn inputs_wait_for_the_backward_pass_as_codes() {
    let (layers, rows, width) = (12, 512, 32);
    let sandbox = stack(layers, width);
    let modes = "bf16-o2,bf16-o2+fp8,bf16-o2+fp8-row,bf16-o2+mxfp8,bf16-o2+nvfp4";
    let bench =
        format!("bench net.json --optimizer sgd --batch-size {rows} --modes {modes} --warmup 0 --steps 1");
    let lines = sandbox.run(&format!("{bench} --device cpu --json")).ok().lines();
    let bytes = Vec::from_iter(lines.iter().map(|line| number(&line["planned_bytes"])));
    // Of its two bytes, an element saves one in fp8 and nearly one and a half in fp4. A product needs some scratch.
    for (mode, saved) in [(1, 1.0), (2, 0.99), (3, 0.96), (4, 1.43)] {
        let inputs = (bytes[0] - bytes[mode]) / saved / (rows * width) as f64;
        assert!((6.0..=11.5).contains(&inputs), "{}: {inputs} of {bytes:?}", lines[mode]["mode"]);
    }
}

#[test]
fn codes_do_not_wait_beside_an_input_that_a_relus_gradient_needs() {
    let net = Builder::new();
    let layers = (0..16)
        .fold(net.data("x", DType::Fp32, &[-1, 32]), |x, layer| x.linear(&format!("fc{layer}"), 32).relu());
    net.loss(layers.mean());
    let sandbox = Sandbox::new();
    net.finish().unwrap().save(sandbox.path("net.json")).unwrap();
    // With no optimizer and one row, it is the weights' copies that must not pile up.
    for flags in ["--optimizer sgd --batch-size 512", "--batch-size 1"] {
        let bench = format!(
            "bench net.json {flags} --modes bf16,fp8,mxfp8,nvfp4 --warmup 0 --steps 1 --device cpu --json"
        );
        let bytes = Vec::from_iter(
            sandbox.run(&bench).ok().lines().iter().map(|line| number(&line["planned_bytes"])),
        );
        assert!(bytes.iter().all(|it| *it < 1.25 * bytes[0]), "{flags}: {bytes:?}");
    }
}

#[test]
fn shares_of_flops_count_the_tokens_that_a_reshape_has_merged_with_the_batch() {
    let net = Builder::new();
    let tokens = net.data("x", DType::Fp32, &[-1, 10, 4]).linear("first", 4);
    net.output(tokens.reshape(&[-1, 4]).linear("middle", 4).reshape(&[-1, 10, 4]).linear("last", 8));
    let mut amp = Amp::default();
    amp.recipe = Some(Recipe::Fp8);
    assert_eq!(amp.apply(&mut net.finish().unwrap()).unwrap().narrow_flops, Some(0.25));
}
