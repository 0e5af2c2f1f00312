//! The audit of recipes: its figures, its causes and its cures.

use halfpass::{Builder, DType, Tensor};
use serde_json::{Value, json};

use super::{MLP, RECIPES, stack};
use crate::audit::verdicts;
use crate::random_programs::Rng;
use crate::support::{Sandbox, assert_close, floats, number, relative_error};

#[test]
fn modes_stand_side_by_side_with_the_errors_that_the_oracles_have() {
    let sandbox = Sandbox::with("narrow/mlp");
    let modes = RECIPES.map(|recipe| format!("bf16-o2+{recipe}")).join(",");
    let audit =
        format!("audit {MLP} --modes bf16-o2,{modes} --keep-narrow * --grad-rounding nearest --device cpu");
    let outcome = sandbox.run(&format!("{audit} --json")).exits(1, &[]);
    let logits = |case: &str| sandbox.read_tensors(&format!("{case}.safetensors"))["logits"].to_f64();
    let cases = ["bf16", "fp8_tensor", "fp8_row", "mxfp8", "nvfp4"];
    let verdicts = verdicts(&outcome);
    let errors = Vec::from_iter(verdicts.iter().map(|it| number(&it["error"])));
    assert_close(&errors, &cases.map(|case| relative_error(&logits(case), &logits("fp32"))), 1e-3, "errors");
    // Half of the inputs are 2^15 times smaller than the rest, which only a scale for each block bears.
    let column = |key: &str| Value::from_iter(verdicts.iter().map(|it| it[key].clone()));
    assert_eq!(column("passed"), json!([true, false, false, true, true]));
    assert_eq!(column("narrow_flops"), json!([null, 1.0, 1.0, 1.0, 1.0]));
    assert_eq!(verdicts[1]["alternative"]["recipe"], "mxfp8");
    assert!(verdicts.iter().all(|it| number(&it["planned_bytes"]) > 0.0));

    // Under one scale, what is at most half of E4M3's least number becomes zero.
    let x = sandbox.read_tensors("feed.safetensors")["x"].to_f64();
    let least = x.iter().fold(0.0, |most, it| it.abs().max(most)) / 448.0 / 512.0;
    let flushed =
        x.iter().filter(|it| **it != 0.0 && it.abs() <= least / 2.0).count() as f64 / x.len() as f64;
    let first = outcome.lines().into_iter().find(|it| it["product"] == "forward").unwrap();
    assert_close(&[number(&first["operands"][0]["flushed"])], &[flushed], 0.01, "flushed");
    assert_eq!([&first["layer"], &first["operands"][0]["clipped"]], [&json!("product1"), &json!(0.0)]);

    let outcome = sandbox.run(&format!("{audit} --html audit.html")).exits(1, &[]);
    outcome.prints(&["narrow FLOPs  planned MB", "clipped  flushed", "--keep-half product1"]);
    assert!(String::from_utf8(sandbox.read("audit.html")).unwrap().contains("weight_grad"));
}

/// Three layers, of which the middle one has an output channel `gain` times larger. The last takes that back.
fn with_outlier(gain: f32) -> Sandbox {
    let net = Builder::new();
    let hidden = net.data("x", DType::Fp32, &[-1, 32]).linear("first", 32).tanh().linear("middle", 32);
    let logits = hidden.relu().linear("last", 8);
    net.output(logits);
    net.loss(logits.cross_entropy(net.data("label", DType::Int64, &[-1]), None));
    let (mut program, mut rng) = (net.finish().unwrap(), Rng::new(0));
    let mut weight = |shape: [usize; 2], factor: &dyn Fn(usize) -> f32| -> Tensor {
        let values = rng.reals(&shape).to_f64().into_iter().enumerate();
        floats(&shape, &Vec::from_iter(values.map(|(index, it)| it as f32 * 0.4 * factor(index))))
    };
    let middle = weight([32, 32], &|index| if index % 32 == 7 { gain } else { 1.0 });
    let last = weight([32, 8], &|index| if index / 8 == 7 { 1.0 / gain } else { 1.0 });
    program.weights.extend([("middle.weight".to_owned(), middle), ("last.weight".to_owned(), last)]);
    let sandbox = Sandbox::new();
    program.save(sandbox.path("net.json")).unwrap();
    sandbox.write_tensors("data.safetensors", [("x", rng.reals(&[128, 32])), ("label", rng.ids(&[128], 8))]);
    sandbox
}

#[test]
fn an_outlier_channel_is_named_and_a_scale_for_each_row_or_a_policy_cures_it() {
    const AUDIT: &str = "audit net.json --data data.safetensors --device cpu --json --recipe";
    with_outlier(1.0).run(&format!("{AUDIT} fp8")).ok();
    let sandbox = with_outlier(262_144.0);
    let verdict = verdicts(&sandbox.run(&format!("{AUDIT} fp8")).exits(1, &[])).remove(0);
    assert_eq!(verdict["finding"]["cause"], "outlier");
    let message = verdict["finding"]["message"].as_str().unwrap();
    assert!(message.contains("output channel 7 of `middle.weight`"), "{message}");
    assert_eq!(verdict["alternative"]["recipe"], "fp8-row");
    sandbox.run(&format!("{AUDIT} fp8-row")).ok();
    // This one leaves the next layer nothing but the outlier, and so the largest error of all.
    let verdict = verdicts(&with_outlier(1e7).run(&format!("{AUDIT} fp8 --keep-narrow *"))).remove(0);
    assert_eq!([&verdict["finding"]["cause"], &verdict["finding"]["tensor"]], ["outlier", "middle.weight"]);

    sandbox.run(&format!("{AUDIT} fp8 --keep-narrow * --optimizer sgd --policy-out policy.json")).ok();
    let cured = sandbox.run(&format!("{AUDIT} fp8 --optimizer sgd --policy policy.json")).ok();
    let share = number(&verdicts(&cured)[0]["narrow_flops"]);
    assert!((0.4..1.0).contains(&share), "{share} with {}", sandbox.read_json("policy.json"));
}

#[test]
fn the_search_leaves_out_a_single_product_if_that_is_enough() {
    let sandbox = Sandbox::with("narrow/mlp");
    sandbox
        .run(&format!("audit {MLP} --recipe fp8 --keep-narrow * --device cpu --policy-out policy.json"))
        .ok();
    let wanted = json!({"version": 2, "fp32": [], "half": ["forward:product1"], "narrow": ["*"]});
    assert_eq!(sandbox.read_json("policy.json"), wanted);
}

#[test]
fn many_small_roundings_are_not_taken_for_an_outlier() {
    let audit = "audit net.json --optimizer sgd --synthetic --recipe fp8 --device cpu --json";
    stack(3, 32).run(audit).ok();
    let verdict = verdicts(&stack(3, 32).run(&format!("{audit} --tolerance 0.02")).exits(1, &[])).remove(0);
    assert_eq!(verdict["finding"]["cause"], "too_few_bits");
}

#[test]
fn lost_updates_get_the_cheapest_rounding_that_works() {
    let sandbox = Sandbox::with("cli");
    sandbox.write_tensors("x.safetensors", [("x", floats(&[1, 1], &[1.0]))]);
    let audit = |exponent: i32, flags: &str| {
        let audit = "audit one.json --data x.safetensors --optimizer sgd --modes bf16-o3 --device cpu --json";
        verdicts(&sandbox.run(&format!("{audit} --lr {} {flags}", 2f64.powi(exponent)))).remove(0)
    };
    for (exponent, cheapest) in [(-11, "stochastic"), (-16, "kahan"), (-22, "o2")] {
        assert_eq!(audit(exponent, "")["finding"]["cheapest"], cheapest);
    }
    let passes = |exponent, rounding: &str| {
        audit(exponent, &format!("--weight-rounding {rounding}"))["passed"] == true
    };
    assert!(
        passes(-11, "stochastic")
            && passes(-16, "kahan")
            && !passes(-22, "kahan")
            && !passes(-22, "stochastic")
    );
}

#[test]
fn the_advice_repeats_the_flags_that_were_measured() {
    let (sandbox, audit) = (stack(1, 16), "audit net.json --optimizer adam --synthetic --device cpu");
    let lean = "--dtype bf16 --level o3 --weight-rounding kahan --moments bf16";
    sandbox.run(&format!("{audit} {lean} --policy-out p.json")).ok().prints(&[lean]);
    sandbox
        .run(&format!("{audit} --recipe fp8 --modes bf16,bf16+fp8"))
        .exits(2, &["--recipe is for all modes"]);
}
