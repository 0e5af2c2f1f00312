//! `doctor --self-test`: which device it tests, what it makes a GPU do, and what it says.

use serde_json::Value;

use crate::support::{Outcome, Sandbox};

fn self_test(sandbox: &Sandbox, settings: &[(&str, &str)], flags: &str) -> Outcome {
    let arguments = format!("doctor --self-test {flags}");
    Outcome::new(&arguments, sandbox.command(&arguments).envs(settings.iter().copied()).output().unwrap())
}

#[test]
fn the_cpu_passes() {
    let outcome = self_test(&Sandbox::new(), &[], "--device cpu").ok();
    assert!(!outcome.prints(&["agree with the reference on the CPU ("]).stdout.contains("CUDA"));
}

#[test]
#[ignore = "needs CUDA"]
fn with_no_gpu_it_says_that_cuda_was_not_tested() {
    let outcome = self_test(&Sandbox::new(), &[("CUDA_SIM_DEVICES", "0")], "").ok();
    outcome.prints(&["on the CPU (", "only the CPU was tested, not CUDA"]);
}

#[test]
#[ignore = "needs CUDA"]
fn a_gpu_that_cannot_be_used_is_a_failure() {
    for (setting, reason) in
        [(("CUDA_SIM_DRIVER", "11080"), "only CUDA 11.8"), (("CUDA_SIM_SM", "70"), "sm_70")]
    {
        self_test(&Sandbox::new(), &[setting], "")
            .exits(1, &["this machine has a GPU", reason, "--device cpu"]);
    }
}

#[test]
#[ignore = "needs CUDA"]
fn cuda_passes_on_work_like_that_of_real_steps() {
    let sandbox = Sandbox::new();
    let folder = sandbox.path("cache");
    let cache = ("XDG_CACHE_HOME", folder.to_str().unwrap());
    let outcome = self_test(&sandbox, &[("CUDA_SIM_STATS", "events.jsonl"), cache], "").ok();
    let report = outcome.prints(&["agree with the reference on the GPU (cuda-sim sm_90"]).stdout;
    assert!(!report.contains("left out") && !report.contains("--self-test"), "{report}");

    let log = String::from_utf8(sandbox.read("events.jsonl")).unwrap();
    let events: Vec<Value> = log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let of = |kind: &'static str| events.iter().filter(move |event| event["event"] == kind);
    let replayed = |kind| of(kind).filter(|event| event["in_graph"] == true);
    let largest = |kind, key| of(kind).filter_map(|event| event.pointer(key)?.as_u64()).max().unwrap();
    assert!(replayed("kernel").any(|kernel| kernel["name"].as_str().unwrap().starts_with("depthwise")));
    for divisible in [true, false] {
        let fits =
            |side: &Value| side.as_u64().is_some_and(|it| it > 32 && it.is_multiple_of(8) == divisible);
        assert!(replayed("gemm").any(|gemm| ["m", "n", "k"].iter().all(|side| fits(&gemm[side]))));
    }
    assert_eq!(largest("gemm", "/batches"), 65_535);
    assert!(largest("kernel", "/grid/0") > 132 * 8);
    assert!(largest("alloc", "/bytes") > 1 << 32);
    assert!(of("collective").count() > 0);

    // The pass is remembered, but not for another kind of GPU.
    for (sm, has_note) in [("90", false), ("80", true)] {
        let mut doctor = sandbox.command("doctor");
        doctor.envs([cache, ("CUDA_SIM_SM", sm)]);
        let report = Outcome::new("doctor", doctor.output().unwrap()).ok().stdout;
        assert_eq!(report.contains("only against a stand-in"), has_note, "{report}");
    }
}
