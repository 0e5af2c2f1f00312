//! Programs and checkpoints that release 0.1 wrote go on with the numbers that it went on with.

use serde_json::Value;

use crate::support::{Outcome, Sandbox, assert_close, number};

const TRAIN: &str = "--add-loss cross-entropy --optimizer adam --lr 0.05 --accumulate 2 --clip-norm 0.5";
const FP16: &str = "--dtype fp16 --init-scale 131072 --scale-window 3";
const RUN: &str = "--data tags.csv --batch-size 4 --shuffle --device cpu --json";

/// The checkpoints are of step 13, with gradients waiting in the accumulators.
fn resume(sandbox: &Sandbox, program: &str, sample: &str) -> Outcome {
    sandbox.run(&format!("run {program} {RUN} --steps 22 --resume {sample}.safetensors")).ok()
}

/// The tolerance is one rounding of the half type, which another CPU's order of addition may flip.
#[track_caller]
fn assert_as_released(sandbox: &Sandbox, outcome: &Outcome, sample: &str, tolerance: f64) {
    let text = String::from_utf8(sandbox.read(&format!("{sample}.jsonl"))).unwrap();
    let lines = text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let expected: Vec<Value> = lines.filter(|line| line.get("step").is_some()).collect();
    let blamed = |steps: &[Value]| Vec::from_iter(steps.iter().map(|step| step["non_finite"].clone()));
    assert_eq!(blamed(&outcome.steps()), blamed(&expected), "{}", outcome.arguments);
    for key in ["step", "loss", "loss_scale", "lr", "grad_norm"] {
        let column = |steps: &[Value]| -> Vec<f64> {
            steps.iter().map(|step| if step[key].is_null() { -1.0 } else { number(&step[key]) }).collect()
        };
        let what = format!("{key} of {}", outcome.arguments);
        assert_close(&column(&outcome.steps()), &column(&expected), tolerance, &what);
    }
}

#[test]
fn a_checkpoint_resumes_from_the_released_program_and_from_its_original() {
    let sandbox = Sandbox::with("release-0.1");
    for (sample, flags, tolerance) in [("half", FP16, 1e-3), ("parallel", "--dtype bf16", 8e-3)] {
        let ranks = if sample == "parallel" { "--world-size 2" } else { "" };
        let rewrite = format!("rewrite tagger.json {TRAIN} {flags} {ranks}");
        sandbox.run(&format!("{rewrite} -o new.json")).ok();
        sandbox.run(&format!("{rewrite} -o new.pdmodel --startup-out startup.pdmodel")).ok();
        let (released, original) = (format!("{sample}.json"), format!("tagger.json {TRAIN} {flags}"));
        for program in [&released, &original, "new.json", "new.pdmodel --startup startup.pdmodel"] {
            let outcome = resume(&sandbox, program, sample);
            assert_as_released(&sandbox, &outcome, sample, tolerance);
            assert!(!outcome.stderr.contains("rebuilt"), "{program}: {}", outcome.stderr);
        }
        sandbox.run(&format!("rewrite {released} -o twice.json")).exits(1, &["already rewritten"]);
    }
}

#[test]
fn a_weight_that_loses_or_gains_its_master_keeps_every_bit() {
    let sandbox = Sandbox::with("release-0.1");
    let master = sandbox.read_tensors("half.safetensors").remove("table.master").unwrap();
    let run = format!("run tagger.json {TRAIN} {FP16} {RUN} --steps 13");
    let note = ["keeps other weights in fp32"];

    let wide = "--keep-fp32 lookup_table_v2 --resume half.safetensors --checkpoint wide.safetensors";
    sandbox.run(&format!("{run} {wide}")).exits(0, &note);
    let state = sandbox.read_tensors("wide.safetensors");
    assert_eq!((&state["table"], state.get("table.master")), (&master, None));

    sandbox.run(&format!("{run} --resume wide.safetensors --checkpoint back.safetensors")).exits(0, &note);
    assert_eq!(sandbox.read_tensors("back.safetensors"), sandbox.read_tensors("half.safetensors"));
}

const TUNE: &str = "--add-loss cross-entropy --optimizer adam --lr 0.01 --data images.safetensors --batch-size 4 \
                    --device cpu --json --steps 6";

#[test]
fn a_checkpoint_of_an_onnx_model_resumes_however_its_nodes_are_translated_now() {
    let sandbox = Sandbox::with("release-0.1");
    sandbox.run("convert vision.onnx -o vision.json").ok();
    for program in ["vision.onnx", "vision.json"] {
        let outcome = sandbox.run(&format!("run {program} {TUNE} --resume vision.safetensors")).ok();
        assert_as_released(&sandbox, &outcome, "vision", 1e-4);
    }
    let files = sandbox.files();
    sandbox
        .run(&format!("run vision.onnx {TUNE} --resume vision.safetensors --checkpoint vision.safetensors"))
        .ok();
    assert_eq!(sandbox.files(), files, "the old checkpoint was taken for that of another model");
}

#[test]
fn a_checkpoint_of_another_onnx_model_is_refused_whichever_release_wrote_it() {
    let sandbox = Sandbox::with("release-0.1");
    sandbox.run(&format!("run vision.onnx {TUNE} --checkpoint new.safetensors")).ok();
    // Each edit leaves the weights as they are. A node's type is field 4, and an attribute's float field 2.
    let slope = |value: f32| [&[0x15][..], &value.to_le_bytes()].concat();
    let edits: [(&[u8], &[u8]); 5] = [
        (b"\x22\x04Tanh", b"\x22\x04Relu"),
        (b"\x22\x04Mish", b"\x22\x04Gelu"),
        (b"\x22\x03Add", b"\x22\x03Div"),
        (b"\x22\x08ReduceL2", b"\x22\x08ReduceL1"),
        (&slope(0.25), &slope(0.5)),
    ];
    for (old, new) in edits {
        let mut model = sandbox.read("vision.onnx");
        let place = model.windows(old.len()).position(|bytes| bytes == old).unwrap();
        model[place..][..new.len()].copy_from_slice(new);
        sandbox.write("other.onnx", model);
        for checkpoint in ["vision", "new"] {
            let resume = format!("run other.onnx {TUNE} --resume {checkpoint}.safetensors");
            sandbox.run(&resume).exits(1, &["a checkpoint of another program", "its forward pass has"]);
        }
    }
}
