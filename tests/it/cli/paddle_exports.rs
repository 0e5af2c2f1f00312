//! Models as `paddle.jit.save` writes them, there and back to `paddle.jit.load`.

use std::path::Path;
use std::process::Command;

use halfpass::Program;
use serde_json::{Value, json};

use crate::judge::{PaddleChecks, python};
use crate::support::{Sandbox, assert_close, number};

/// Runs `tests/paddle/exports.py` in the sandbox, and returns the lines of JSON that it prints.
fn exports(sandbox: &Sandbox, arguments: &str) -> Vec<Value> {
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/paddle/exports.py");
    let mut command = Command::new(python());
    let output =
        command.arg(script).args(arguments.split(' ')).current_dir(sandbox.path("")).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout)
        .lines()
        .filter_map(|line| serde_json::from_str(line).ok())
        .collect()
}

/// Asserts that no element is further from Paddle's fp32 output than `tolerance` times the largest.
#[track_caller]
fn assert_like_paddle(sandbox: &Sandbox, name: &str, outputs: &[Vec<f64>], tolerance: f64) {
    let expected = sandbox.read_tensors(&format!("{name}.outputs.safetensors"));
    assert_eq!(outputs.len(), expected.len(), "{name}");
    for (ours, theirs) in outputs.iter().zip(expected.values().map(|tensor| tensor.to_f64())) {
        let limit = tolerance * theirs.iter().fold(0.0, |most, value| value.abs().max(most));
        let is_close = ours.iter().zip(&theirs).all(|(a, b)| (a - b).abs() <= limit);
        assert!(is_close && ours.len() == theirs.len(), "{name}: {ours:?} against {theirs:?}");
    }
}

fn run_here(sandbox: &Sandbox, name: &str, file: &str) -> Vec<Vec<f64>> {
    let outputs = Program::load(sandbox.path(file)).unwrap().outputs;
    let fetch: String = outputs.iter().map(|output| format!(" --fetch {output}")).collect();
    let run = sandbox
        .run(&format!("run {file} --data {name}.safetensors --batch-size 8 --device cpu --json{fetch}"))
        .ok();
    outputs.iter().map(|output| run.fetched(output).remove(0)).collect()
}

/// Exports each model, rewrites it with each set of flags, and runs the results here and in `paddle.jit.load`.
fn round_trip(sandbox: &Sandbox, names: &[&str], flag_sets: &[&str]) -> Vec<Value> {
    exports(sandbox, &format!("save . {}", names.join(" ")));
    let mut files = Vec::new();
    for name in names {
        assert_like_paddle(sandbox, name, &run_here(sandbox, name, &format!("{name}.pdmodel")), 1e-4);
        for (index, flags) in flag_sets.iter().enumerate() {
            let file = format!("{name}-{index}.pdmodel");
            sandbox.run(&format!("rewrite {name}.pdmodel {flags} -o {file}")).ok().prints(&["100.0%"]);
            assert_like_paddle(sandbox, name, &run_here(sandbox, name, &file), 3e-2);
            files.push((name, file));
        }
    }
    let reports =
        exports(sandbox, &files.iter().fold("load".to_owned(), |all, (_, file)| format!("{all} {file}")));
    assert_eq!(reports.len(), files.len());
    for ((name, file), report) in files.iter().zip(&reports) {
        let outputs = report["outputs"].as_array().unwrap().iter();
        let outputs = outputs.map(|output| output.as_array().unwrap().iter().map(number).collect());
        assert_like_paddle(sandbox, name, &Vec::from_iter(outputs), 3e-2);
        assert_eq!(report["without_gpu_kernel"], json!([]), "{file}");
        assert_eq!(report["without_gradient"], json!([]), "{file}");
    }
    reports
}

#[test]
#[ignore = "needs Paddle"]
fn vision_models_convert_load_and_fine_tune() {
    let (sandbox, names) = (Sandbox::new(), ["resnet18", "mobilenet", "shufflenet"]);
    round_trip(&sandbox, &names, &[""]);
    for name in names {
        let flags =
            "--add-loss cross-entropy --optimizer adam --lr 1e-4 --dtype bf16 --batch-size 8 --steps 6";
        let run =
            sandbox.run(&format!("run {name}.pdmodel {flags} --data {name}.safetensors --device cpu --json"));
        let losses = run.ok().column("loss");
        assert!(losses[5] < 0.9 * losses[0], "{name}: {losses:?}");
    }
}

#[test]
#[ignore = "needs Paddle"]
fn jit_load_finds_inputs_outputs_and_weights_as_they_were_saved() {
    let flags = ["", "--level o1", "--keep-half scale", "--dtype bf16"];
    let pair = &round_trip(&Sandbox::new(), &["pair", "cropper", "encoder"], &flags)[0];
    assert_eq!(pair["keys"], json!(["first.bias", "first.weight", "second.bias", "second.weight"]));
    assert_eq!(pair["trained"], 3);
}

/// Without an info file, `jit.load` derives the backward pass at once.
#[test]
#[ignore = "needs Paddle"]
fn jit_load_opens_a_bare_export_and_a_converted_model() {
    let (sandbox, lstm) = (Sandbox::with("faults/paddle"), Sandbox::with("sequences/torch_lstm"));
    sandbox.run("rewrite linear.pdmodel -o half.pdmodel").ok();
    lstm.run("convert model.onnx -o lstm.pdmodel").ok();
    let script = "import paddle, sys; [paddle.jit.load(prefix) for prefix in sys.argv[1:]]";
    let prefixes = [sandbox.path("half"), lstm.path("lstm")];
    let output = Command::new(python()).args(["-c", script]).args(prefixes).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

#[test]
#[ignore = "needs Paddle"]
fn paddle_trains_the_rewrites_of_a_detached_weight_and_a_frozen_batch_norm() {
    let (mut checks, mut kept) = (PaddleChecks::new(), Vec::new());
    // Paddle's own losses at the third step, in fp32.
    for (name, loss) in [("detach", 0.8656323), ("frozen_bn", 2.1614573)] {
        let sandbox = Sandbox::with("faults/paddle");
        let mut data = sandbox.read_tensors("data.safetensors");
        data.remove("label");
        halfpass::write_tensors(sandbox.path("feed.safetensors"), &data).unwrap();
        sandbox.write("init.safetensors", sandbox.read("frozen_bn.safetensors"));
        sandbox.write("expected.json", r#"{"loss": "mean_0.tmp_0", "batch": 4, "steps": 3}"#);
        let flags = "--target paddle --loss-scale 128 -o half.json";
        sandbox.run(&format!("rewrite {name}.pdmodel --startup {name}_startup.pdmodel {flags}")).ok();
        let program = Program::load(sandbox.path("half.json")).unwrap();
        checks.add(name, &program, &["--run", sandbox.path("").to_str().unwrap(), "--emulate"]);
        kept.push((sandbox, loss));
    }
    for ((name, report), (_, loss)) in checks.accepted().iter().zip(&kept) {
        assert_close(&[number(&report["losses"][2])], &[*loss], 2e-3, name);
    }
}

#[test]
fn the_info_file_goes_with_its_weights() {
    let sandbox = Sandbox::with("faults/paddle");
    sandbox.write("linear.pdiparams.info", "a pickle");
    sandbox.run("convert linear.pdmodel -o linear.json").ok();
    sandbox.run("rewrite linear.json -o half.pdmodel").ok();
    assert_eq!(sandbox.read("half.pdiparams.info"), b"a pickle");
    sandbox.run("rewrite bn.pdmodel -o half.pdmodel").ok();
    assert!(!sandbox.path("half.pdiparams.info").exists());
}

#[test]
fn a_backward_slice_keeps_the_meaning_of_its_own_paddle() {
    let sandbox = Sandbox::with("faults/paddle");
    sandbox.run("convert reverse.pdmodel -o reverse.json").ok();
    sandbox.run("convert reverse.json -o again.pdmodel").ok();
    assert!(sandbox.read("again.pdmodel") == sandbox.read("reverse.pdmodel"));

    // What 2.6.2 and 3.3.1 make of 1, 2, 3, 4: start, end, stride, and the two results.
    let (least, most) = (i32::MIN, i32::MAX);
    let cases: [(i32, i32, i32, [&[f64]; 2]); 6] = [
        (4, least, -1, [&[4.0, 3.0, 2.0], &[4.0, 3.0, 2.0, 1.0]]),
        (2, -5, -2, [&[3.0], &[3.0, 1.0]]),
        (-1, -4, -1, [&[4.0, 3.0, 2.0]; 2]),
        (2, -1, -1, [&[3.0, 2.0, 1.0], &[]]),
        (-5, -1, -1, [&[1.0], &[]]),
        (least, most, 2, [&[1.0, 3.0]; 2]),
    ];
    for (start, end, stride, expected) in cases {
        for (python_bounds, expected) in [false, true].into_iter().zip(expected) {
            let mut program = Program::load(sandbox.path("reverse.json")).unwrap();
            let attrs = &mut program.main.ops[0].attrs;
            attrs.set("python_bounds", python_bounds);
            [("starts", start), ("ends", end), ("strides", stride)]
                .into_iter()
                .for_each(|(name, value)| attrs.set(name, vec![value]));
            program.save(sandbox.path("case.json")).unwrap();
            let run = sandbox.run("run case.json --data seq.safetensors --batch-size 1 --device cpu --json --fetch x_strided_slice_0");
            assert_eq!(run.ok().fetched("x_strided_slice_0"), [expected], "{start}:{end}:{stride}");
            if stride < 0 && !python_bounds {
                sandbox
                    .run("convert case.json -o case.pdmodel")
                    .exits(1, &["x_strided_slice_0", "for Paddle 3"]);
            }
        }
    }
}
