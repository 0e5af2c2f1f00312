//! The arithmetic of the reduction, on programs whose gradients can be worked out by hand.

use serde_json::json;

use super::{ONE, with_rows};
use crate::support::{Outcome, Sandbox, floats};

/// One step of `one.json` with a row on each rank.
fn one_step(x: &[f32], flags: &str) -> Outcome {
    let ranks = x.len();
    with_rows(x).on_ranks(ranks, &format!("{ONE} --batch-size {ranks} {flags}"))
}

/// The reduced gradient, in a half-precision run at a loss scale of 1.
fn mean_gradient(x: &[f32], flags: &str) -> f64 {
    let flags = format!("--loss-scale 1 --fetch w.master@GRAD {flags}");
    one_step(x, &flags).in_step().fetched("w.master@GRAD")[0][0]
}

#[test]
fn half_gradients_are_averaged_in_fp32() {
    let (tiny, small) = (2f32.powi(-24), 2f32.powi(-8));
    assert_eq!(mean_gradient(&[40000.0; 2], "--dtype fp16"), 40000.0);
    assert_eq!(mean_gradient(&[tiny; 4], "--dtype fp16 --divide-before"), f64::from(tiny));
    assert_eq!(mean_gradient(&[1.0, small, small, small], "--dtype bf16"), 0.2529296875);
}

#[test]
fn a_sum_in_fp16_overflows_unless_it_is_divided_first() {
    let half = "--dtype fp16 --reduce-dtype fp16";
    one_step(&[40000.0; 2], &format!("{half} --loss-scale 1")).exits(1, &["their sum is not"]);
    assert_eq!(mean_gradient(&[40000.0; 2], &format!("{half} --divide-before")), 40000.0);
}

#[test]
fn a_divisor_replaces_the_mean_on_any_number_of_ranks() {
    let alone = with_rows(&[8.0]).run(&format!("{ONE} --grad-divisor 4 --world-size 1")).ok();
    assert_eq!(alone.fetched("w"), [[1.0 - 2.0]]);
    for flags in ["--grad-divisor 4", "--grad-divisor 4 --dtype fp16 --loss-scale 8 --divide-before"] {
        assert_eq!(one_step(&[3.0, 5.0], flags).in_step().fetched("w"), [[1.0 - 2.0]]);
    }
}

#[test]
fn uneven_ranks_give_the_gradient_and_loss_of_a_single_process() {
    let sandbox = Sandbox::with("parallel");
    // In the first batch rank 0 counts one row and rank 1 three; in the second, rank 0 counts none.
    let x = [4.0, 9.0, 9.0, 0.0, 0.0, 0.0, 9.0, 9.0, 9.0, 2.0, 4.0, 9.0];
    let mask = [1.0, 0.0, 0.0, 1.0, 1.0, 1.0, 0.0, 0.0, 0.0, 1.0, 1.0, 0.0];
    sandbox.write_tensors("x.safetensors", [("x", floats(&[12, 1], &x)), ("mask", floats(&[12, 1], &mask))]);
    let run = format!("{} --batch-size 6", ONE.replace("one.", "masked.").replace("--lr 1", "--lr 0.5"));
    for (flags, losses, weights) in [
        ("--average count", [1.0, 1.5], [[0.5], [-1.0]]),
        ("--average mask --dtype fp16 --loss-scale 3", [1.0, 1.5], [[0.5], [-1.0]]),
        ("--average count --accumulate 2 --dtype bf16 --loss-scale 3", [1.0, 3.0], [[1.0], [0.0]]),
        ("--average count --loss total", [4.0, 3.0], [[0.5], [-1.0]]),
    ] {
        let outcome = sandbox.on_ranks(2, &format!("{run} {flags}")).in_step();
        assert_eq!(outcome.column("loss"), losses, "{flags}");
        assert_eq!(outcome.fetched("w"), weights, "{flags}");
    }
}

#[test]
fn an_overflow_on_one_rank_is_a_skip_on_all() {
    let sandbox = with_rows(&[1.0, 3.0, 1.0, f32::INFINITY, 5.0, 7.0]);
    for (flags, weights) in [("", [[-1.0], [-1.0], [-7.0]]), ("--accumulate 2", [[1.0], [1.0], [-3.0]])] {
        let outcome =
            sandbox.on_ranks(2, &format!("{ONE} --batch-size 2 --dtype fp16 --init-scale 8 {flags}"));
        let outcome = outcome.in_step();
        assert_eq!(outcome.fetched("w"), weights);
        assert_eq!(outcome.column("loss_scale"), [8.0, 4.0, 4.0]);
        assert_eq!(outcome.steps()[1]["non_finite"], json!(["w@GRAD"]));
    }
}

#[test]
fn paddles_own_collective_ops_run_before_and_after_the_rewrite() {
    let run = "run fleet.json --data x.safetensors --batch-size 2 --device cpu --json --fetch a --fetch b";
    for flags in ["", "--dtype fp16 --loss-scale 16"] {
        let outcome = with_rows(&[1.0, 3.0]).on_ranks(2, &format!("{run} {flags}")).in_step();
        assert_eq!([outcome.fetched("a"), outcome.fetched("b")], [[[0.5]], [[1.75]]]);
        assert_eq!(outcome.column("loss"), [4.0]);
    }
}

/// Sizes on both sides of a round of the exchange, which three ranks cannot share evenly.
#[test]
fn each_collective_gives_what_its_name_says() {
    let sandbox = Sandbox::new();
    let (mut vars, mut ops, mut expected) = (Vec::new(), Vec::new(), Vec::new());
    for (dtype, len) in [("fp32", 2_003), ("bf16", 2_000), ("fp16", 5), ("int64", 700), ("fp64", 200_003)] {
        let [ones, rank, own] = ["ones", "rank", "own"].map(|stem| format!("{stem}.{dtype}"));
        ops.extend([
            json!({"type": "fill_constant", "outputs": {"Out": [ones]}, "attrs": {"shape": [1, len], "value": 1.0, "dtype": dtype}}),
            json!({"type": "cast", "inputs": {"X": ["x"]}, "outputs": {"Out": [rank]}, "attrs": {"out_dtype": dtype}}),
            json!({"type": "elementwise_mul", "inputs": {"X": [ones], "Y": [rank]}, "outputs": {"Out": [own]}}),
        ]);
        for (kind, value) in
            [("allreduce_sum", 6.0), ("allreduce_max", 5.0), ("allreduce_min", -2.0), ("broadcast", 3.0)]
        {
            let out = format!("{kind}.{dtype}");
            ops.push(json!({"type": format!("c_{kind}"), "inputs": {"X": [own]}, "outputs": {"Out": [out]}}));
            expected.push((out, vec![value; len]));
        }
    }
    vars.push(json!({"name": "x", "kind": "data", "dtype": "fp32", "shape": [-1, 1]}));
    let program = json!({"format": "halfpass", "version": 1, "main": {"vars": vars, "ops": ops}});
    sandbox.write("ops.json", program.to_string());
    let fetches: String = expected.iter().map(|(name, _)| format!(" --fetch {name}")).collect();
    let rank = |x: f32| {
        sandbox.write_tensors(&format!("x{x}.safetensors"), [("x", floats(&[1, 1], &[x]))]);
        format!("-n 1 halfpass run ops.json --data x{x}.safetensors --device cpu --json")
    };
    // The other ranks need few of the results, and must take part in every exchange all the same.
    let outcome = sandbox.launch(&format!("{} {fetches} : {} : {}", rank(3.0), rank(5.0), rank(-2.0))).ok();
    let fetched = outcome.steps()[0]["fetch"].take();
    for (name, values) in expected {
        assert!(fetched[&name].as_array().unwrap().iter().map(crate::support::number).eq(values), "{name}");
    }
}
