//! Convolutions go to cuDNN, and come back to our own kernels with a note when it is missing or at fault.

use serde_json::{Value, json};

use crate::support::{Outcome, Sandbox};

const RUN: &str = "run net.json --optimizer sgd --lr 0.5 --dtype bf16 --synthetic --batch-size 3 --steps 3 \
                   --device cuda --json";

/// Three equal convolutions, of which the first needs no gradient for its input.
fn net() -> Sandbox {
    let mut vars = vec![json!({"name": "x0", "kind": "data", "dtype": "fp32", "shape": [-1, 6, 7, 5]})];
    let (mut ops, mut startup) = (Vec::new(), Vec::new());
    for layer in 0..3 {
        let (x, w, y) = (format!("x{layer}"), format!("w{layer}"), format!("x{}", layer + 1));
        let shape = [6, 6, 3, 3];
        vars.push(json!({"name": w, "kind": "param", "dtype": "fp32", "shape": shape}));
        let (inputs, attrs) = (json!({"Input": [x], "Filter": [w]}), json!({"paddings": [1, 1]}));
        ops.push(json!({"type": "conv2d", "inputs": inputs, "outputs": {"Output": [y]}, "attrs": attrs}));
        let attrs = json!({"shape": shape, "min": -0.25, "max": 0.25, "dtype": "fp32"});
        startup.push(json!({"type": "uniform_random", "outputs": {"Out": [w]}, "attrs": attrs}));
    }
    ops.push(json!({"type": "square", "inputs": {"X": ["x3"]}, "outputs": {"Out": ["squares"]}}));
    ops.push(json!({"type": "mean", "inputs": {"X": ["squares"]}, "outputs": {"Out": ["loss"]}}));
    let program = json!({
        "format": "halfpass", "version": 1, "loss": "loss",
        "main": {"vars": vars, "ops": ops}, "startup": {"ops": startup},
    });
    let sandbox = Sandbox::new();
    sandbox.write("net.json", program.to_string());
    sandbox
}

struct Run {
    outcome: Outcome,
    events: Vec<Value>,
}

impl Run {
    fn new(sandbox: &Sandbox, setting: (&str, &str), arguments: &str) -> Self {
        sandbox.write("events.jsonl", "");
        let mut command = sandbox.command(arguments);
        command
            .envs([setting, ("CUDA_SIM_STATS", "events.jsonl")])
            .env("XDG_CACHE_HOME", sandbox.path("cache"));
        let outcome = Outcome::new(arguments, command.output().unwrap()).ok();
        let log = String::from_utf8(sandbox.read("events.jsonl")).unwrap();
        Self { outcome, events: log.lines().map(|line| serde_json::from_str(line).unwrap()).collect() }
    }

    fn convolutions(&self, in_graph: bool) -> usize {
        self.events.iter().filter(|it| it["event"] == "convolution" && it["in_graph"] == in_graph).count()
    }

    fn unfolds(&self) -> bool {
        self.events.iter().any(|it| it["name"].as_str().is_some_and(|name| name.contains("fold")))
    }

    fn notes(&self) -> Vec<&str> {
        self.outcome.stderr.lines().filter(|line| line.contains("cuDNN")).collect()
    }
}

#[test]
#[ignore = "needs CUDA"]
fn each_distinct_convolution_is_tried_once_and_then_runs_in_the_graph() {
    let sandbox = net();
    for records in ["0", "1"] {
        let run = Run::new(&sandbox, ("CUDA_SIM_RECORD", records), RUN);
        assert_eq!(run.notes(), [""; 0]);
        assert_eq!((run.convolutions(false), run.convolutions(true)), (3 + 8, 2 * 8));
        assert!(!run.unfolds());
        let first = run.events.iter().find(|it| it["event"] == "convolution").unwrap();
        let logged = ["target", "type", "flops", "bytes", "channels"].map(|key| &first[key]);
        assert_eq!(json!(logged), json!(["output", "Bf16", 2 * 630 * 54, 2 * (630 + 324 + 630), [6, 6]]));
    }
}

#[test]
#[ignore = "needs CUDA"]
fn a_library_that_is_missing_or_at_fault_costs_one_note_and_changes_no_result() {
    let sandbox = net();
    let own = Run::new(&sandbox, ("HALFPASS_CUDA_OFF", "cudnn"), RUN);
    assert!(own.unfolds() && own.notes().is_empty() && own.convolutions(false) == 0);
    let losses = own.outcome.column("loss");
    assert!(losses[2] < losses[1] && losses[1] < losses[0], "{losses:?}");

    let replaced = "replace cuDNN 9.19 for the output of a 3x3 convolution in bf16 from [3, 7, 5, 6] to \
                    [3, 7, 5, 6] and 2 more: in a trial, it gave wrong results";
    for (flaw, phrase) in [
        ("absent", "`pip install 'nvidia-cudnn-cu13==9.*'` makes convolutions faster"),
        ("other-cuda", "libcudnn.so.9 is for CUDA 12, not 13"),
        ("no-handle", "cuDNN failed to start: CUDNN_STATUS_NOT_INITIALIZED"),
        ("no-engine", "it has no deterministic engine"),
        ("no-run", "CUDNN_STATUS_EXECUTION_FAILED"),
        ("no-capture", "CUDNN_STATUS_EXECUTION_FAILED"),
        ("wrong-element", replaced),
        ("wrong-layout", replaced),
        ("skips-element", "it left results unwritten"),
        ("writes-nothing", "it left results unwritten"),
    ] {
        let run = Run::new(&sandbox, ("CUDA_SIM_CUDNN", flaw), RUN);
        assert!(matches!(run.notes()[..], [note] if note.contains(phrase)), "{flaw}: {}", run.outcome.stderr);
        assert_eq!(run.convolutions(true), 0, "{flaw}");
        assert_eq!(run.outcome.column("loss"), losses, "{flaw}");
    }
}

#[test]
#[ignore = "needs CUDA"]
fn the_doctor_shows_cudnn_and_passes_without_it() {
    let doctor = |setting| Run::new(&Sandbox::new(), setting, "doctor --device cuda").outcome;
    doctor(("CUDA_SIM_SM", "90")).prints(&["cuDNN", "9.19 (libcudnn.so.9)"]);
    doctor(("CUDA_SIM_CUDNN", "absent")).prints(&["optional; no usable cuDNN 9", "nvidia-cudnn-cu13"]);
}
