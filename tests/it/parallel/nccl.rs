//! Where NCCL differs from MPI: NaNs in extremes, and ranks that never come.

use serde_json::json;

use super::launch::HALFPASS;
use super::{ONE, with_rows};
use crate::support::{Sandbox, floats, numbers};

fn a_nan_on_any_rank_wins_an_extreme(device: &str) {
    let (sandbox, mut ops, mut fetches) = (Sandbox::new(), Vec::new(), Vec::new());
    for dtype in ["fp16", "bf16", "fp32", "fp64"] {
        ops.push(json!({"type": "cast", "inputs": {"X": ["x"]}, "outputs": {"Out": [dtype]}, "attrs": {"out_dtype": dtype}}));
        for kind in ["max", "min"] {
            let out = format!("{kind}.{dtype}");
            ops.push(json!({"type": format!("c_allreduce_{kind}"), "inputs": {"X": [dtype]}, "outputs": {"Out": [out]}}));
            fetches.push(out);
        }
    }
    let vars = [json!({"name": "x", "kind": "data", "dtype": "fp32", "shape": [-1, 5]})];
    let program = json!({"format": "halfpass", "version": 1, "main": {"vars": vars, "ops": ops}});
    sandbox.write("ops.json", program.to_string());
    let (nan, inf) = (f32::NAN, f32::INFINITY);
    let rank = |name: &str, x: [f32; 5]| {
        sandbox.write_tensors(&format!("{name}.safetensors"), [("x", floats(&[1, 5], &x))]);
        format!("-n 1 halfpass run ops.json --data {name}.safetensors --device {device} --json")
    };
    // The second rank needs few of the results, and must make the same exchanges all the same.
    let (first, second) = (rank("a", [nan, 1.0, -inf, 2.0, nan]), rank("b", [inf, nan, inf, -3.0, nan]));
    let outcome = sandbox.launch(&format!("{first} --fetch {} : {second}", fetches.join(" --fetch "))).ok();
    for name in fetches {
        let expected =
            if name.starts_with("max") { "[NaN, NaN, inf, 2.0, NaN]" } else { "[NaN, NaN, -inf, -3.0, NaN]" };
        assert_eq!(format!("{:?}", numbers(&outcome.steps()[0]["fetch"][&name])), expected, "{name}");
    }
}

#[test]
fn a_nan_wins_on_the_cpu() {
    a_nan_on_any_rank_wins_an_extreme("cpu");
}

#[test]
#[ignore = "needs CUDA"]
fn a_nan_wins_on_cuda() {
    a_nan_on_any_rank_wins_an_extreme("cuda");
}

#[test]
#[ignore = "needs CUDA"]
fn a_rank_that_dies_or_stalls_in_a_collective_ends_the_run_with_an_error() {
    let sandbox = with_rows(&[1.0; 2]);
    // The launcher sees a process that lives on, as it would for a while if a node went down.
    sandbox.write("lingering.sh", format!("{HALFPASS} \"$@\"; exec sleep 300"));
    let weights = |ours: &str, theirs: &str, flags: &str, phrase: &str| {
        let run =
            format!("{} --batch-size 2 --steps 9 --save w.safetensors {flags}", ONE.replace("cpu", "cuda"));
        let ranks = format!("-n 1 {ours} halfpass {run} : -n 1 {theirs} sh lingering.sh {run}");
        let outcome = sandbox.launch(&ranks).exits(1, &[phrase]);
        assert!(!sandbox.path("w.safetensors").exists());
        outcome.fetched("w").concat()
    };
    // The first collective shares the weights. The step whose gradients were never summed is not reported.
    let died = weights("", "-x CUDA_SIM_NCCL_DIE=4", "", "another rank has died or cannot be reached");
    assert_eq!(died, [0.0, -1.0]);
    // With accumulation the host also waits in the middle of a step. On a busy machine, time may run out earlier.
    let accumulate = "--dtype fp16 --init-scale 8 --accumulate 2";
    let stalled =
        weights("-x HALFPASS_NCCL_TIMEOUT=2", "-x CUDA_SIM_NCCL_STALL=6", accumulate, "has waited 2 s");
    assert!([1.0, 0.0, 0.0].starts_with(&stalled), "{stalled:?}");
}

#[test]
#[ignore = "needs CUDA"]
fn all_ranks_together_get_one_note_on_the_stand_in() {
    let sandbox = with_rows(&[1.0; 2]);
    let (run, cache) = (ONE.replace("cpu", "cuda"), sandbox.path("cache"));
    let outcome = sandbox.launch(&format!("-x XDG_CACHE_HOME={} -n 2 halfpass {run}", cache.display())).ok();
    assert_eq!(outcome.stderr.matches("only against a stand-in").count(), 1, "{}", outcome.stderr);
}
