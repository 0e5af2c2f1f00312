//! ONNX models that are rewritten, copied or exported after training, judged by onnx and onnxruntime.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;

use halfpass::{Amp, DType, OnnxModel, Program};
use serde_json::{Value, json};

use crate::support::{Sandbox, fixture, floats, number, relative_error};

const CASES: [&str; 4] = ["mlp", "cnn", "tiny_gpt2", "tiny_bert"];

/// Runs a script of `tests/onnx` in the sandbox, and returns what it prints.
pub fn python(sandbox: &Sandbox, script: &str, arguments: &[String]) -> String {
    let python = std::env::var("HALFPASS_ONNX_PYTHON")
        .expect("scripts/test installs ONNX and sets HALFPASS_ONNX_PYTHON");
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/onnx").join(script);
    let output =
        Command::new(python).arg(script).args(arguments).current_dir(sandbox.path("")).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Each case's model and data, as `CASE.onnx` and `CASE.safetensors`.
fn cases() -> Sandbox {
    let sandbox = Sandbox::new();
    for case in CASES {
        for (file, extension) in [("model.onnx", "onnx"), ("feed.safetensors", "safetensors")] {
            let copy = sandbox.path(&format!("{case}.{extension}"));
            std::fs::copy(fixture(&format!("onnx/{case}/{file}")), copy).unwrap();
        }
    }
    sandbox
}

fn tricky_graphs() -> Sandbox {
    let sandbox = Sandbox::new();
    python(&sandbox, "tricky_graphs.py", &[]);
    sandbox
}

/// Written models that wait for one run of the judge.
struct OnnxChecks<'a> {
    sandbox: &'a Sandbox,
    /// A label, the job, and the rewrite's report if there is one.
    entries: Vec<(String, Value, Option<Value>)>,
}

impl<'a> OnnxChecks<'a> {
    fn new(sandbox: &'a Sandbox) -> Self {
        Self { sandbox, entries: Vec::new() }
    }

    fn add(&mut self, label: &str, model: &str, written: &str, report: Option<Value>) {
        // onnxruntime's CPU provider has few bf16 kernels.
        let runs = !label.contains("bf16");
        let feed = CASES.contains(&model).then(|| format!("{model}.safetensors"));
        let job = json!({"original": format!("{model}.onnx"), "written": written, "runs": runs, "feed": feed, "half_io": label.contains("--half-io")});
        self.entries.push((label.to_owned(), job, report));
    }

    /// `command` is a model's name, then any flags.
    fn rewrite(&mut self, command: &str) {
        let (model, flags) = command.split_once(' ').unwrap_or((command, ""));
        let written = format!("{}.onnx", self.entries.len());
        let outcome = self.sandbox.run(&format!("rewrite {model}.onnx {flags} -o {written} --json")).ok();
        self.add(command, model, &written, outcome.lines().pop());
    }

    /// Asserts that every model is valid, and that each rewrite is accurate and is what its report says.
    fn verdicts(self) -> BTreeMap<String, Value> {
        let jobs: Vec<String> = self.entries.iter().map(|(_, job, _)| job.to_string()).collect();
        let lines = python(self.sandbox, "judge_output.py", &jobs);
        assert_eq!(lines.lines().count(), jobs.len());
        let mut verdicts = BTreeMap::new();
        for ((label, job, report), line) in self.entries.into_iter().zip(lines.lines()) {
            let verdict: Value = serde_json::from_str(line).unwrap();
            assert!(verdict["fault"].is_null(), "{label}: {}", verdict["fault"]);
            if let Some(report) = report {
                assert_true_of(&report, &verdict, &label);
                let is_close = job["runs"] == false || number(&verdict["error"]) < 1e-2;
                assert!(is_close, "{label}: the error is {}", verdict["error"]);
            }
            verdicts.insert(label, verdict);
        }
        verdicts
    }
}

fn assert_true_of(report: &Value, verdict: &Value, label: &str) {
    assert_eq!(report["casts"], verdict["added"], "{label}");
    assert_eq!(report["state_bytes_after"], verdict["weight_bytes"], "{label}");
    for decision in report["decisions"].as_array().unwrap() {
        let dtype = match decision["precision"].as_str() {
            Some("fp16") => "float16",
            Some("bf16") => "bfloat16",
            Some("fp32") => "float",
            _ => continue,
        };
        // A node without a name has one only in the report.
        let types = verdict["nodes"][decision["node"].as_str().unwrap()].as_str();
        // ONNX's inference finds no types behind onnxruntime's own nodes.
        if let Some(types) = types.filter(|types| !types.ends_with("-> -")) {
            assert!(types.split(' ').any(|it| it == dtype), "{label}: {decision}, but the node is {types}");
        }
    }
}

/// Asserts lines of the form `COMMAND | NODE | INPUT DTYPES -> OUTPUT DTYPE`, and returns the verdicts.
fn assert_rewrites(sandbox: &Sandbox, expected: &str) -> BTreeMap<String, Value> {
    let rows: Vec<Vec<&str>> =
        expected.lines().map(|line| line.split('|').map(str::trim).collect()).collect();
    let mut checks = OnnxChecks::new(sandbox);
    for same_command in rows.chunk_by(|one, other| one[0] == other[0]) {
        checks.rewrite(same_command[0][0]);
    }
    let verdicts = checks.verdicts();
    for row in rows {
        assert_eq!(verdicts[row[0]]["nodes"][row[1]], row[2], "{row:?}");
    }
    verdicts
}

/// The first output on a case's first batch, by halfpass's own forward pass.
fn forward(sandbox: &Sandbox, case: &str, model_and_flags: &str) -> Vec<f64> {
    let data = format!("--data {case}.safetensors --batch-size 4 --steps 1 --device cpu --json");
    let step = sandbox.run(&format!("run {model_and_flags} {data}")).ok().steps().remove(0);
    let output = step["fetch"].as_object().unwrap().values().next().unwrap();
    output.as_array().unwrap().iter().map(number).collect()
}

/// Trains a case in fp16, and exports it as `tuned_CASE` with this extension.
fn fine_tune(sandbox: &Sandbox, case: &str, extension: &str) {
    let loss = if case == "mlp" { "mse" } else { "cross-entropy" };
    let training = format!("--add-loss {loss} --optimizer sgd --lr 0.1 --dtype fp16 --loss-scale 128");
    let data = format!("--data {case}.safetensors --batch-size 4 --steps 2 --device cpu");
    sandbox.run(&format!("run {case}.onnx {training} {data} --export tuned_{case}.{extension}")).ok();
}

#[test]
#[ignore = "needs ONNX"]
fn the_table_of_type_constraints_agrees_with_the_schemas() {
    let table = concat!(env!("CARGO_MANIFEST_DIR"), "/src/formats/onnx/signatures.txt");
    python(&Sandbox::new(), "check_signatures.py", &[table.to_owned()]);
}

#[test]
#[ignore = "needs ONNX"]
fn rewritten_cases_are_valid_and_run_at_any_batch_size() {
    let sandbox = cases();
    let mut checks = OnnxChecks::new(&sandbox);
    for case in CASES {
        for flags in ["", "--level o1", "--dtype bf16", "--dtype bf16 --keep-half *"] {
            checks.rewrite(format!("{case} {flags}").trim());
        }
    }
    let verdicts = checks.verdicts();
    for case in CASES {
        let bytes = |label: &str| number(&verdicts[label]["weight_bytes"]);
        assert!(bytes(case) < 0.6 * bytes(&format!("{case} --level o1")), "{case}");
    }
}

#[test]
#[ignore = "needs ONNX"]
fn casts_agree_with_their_neighbours_and_fp32_inputs_stay_so() {
    let verdicts = assert_rewrites(
        &tricky_graphs(),
        "casts | wide | float16 -> float
         casts | same | float16 -> float16
         casts | mask | bool -> float16
         casts | y | float16 -> float
         casts | z | float16 -> float16
         casts --dtype bf16 | c | bfloat16 bfloat16 -> bfloat16
         resize --keep-half y | y | float16 - float -> float16
         fp32_only | a | float16 float16 -> float16
         fp32_only | celu | float -> float
         adding_scatter | added | float int64 float -> float
         fp32_only --keep-fp32 a | a | float float -> float
         fp32_only --keep-fp32 a | y | float16 float16 -> float16
         fp32_only --keep-fp32 MatMul | y | float float -> float
         taken_names | x.to_fp16 | float16 float16 -> float16
         norm | norm | float16 float float float float -> float16
         norm_11 | norm | float float float float float -> float
         power --keep-half cube | cube | float16 float -> float16
         power_11 --keep-half cube | cube | float16 float16 -> float16
         filled | half | -> float16
         filled | ones | int64 -> float16
         filled --level o1 | half | -> float
         filled_11 | half | -> float16
         attention | masked | float16 float16 float16 bool -> float16
         attention | biased | float16 float16 float16 float16 -> float16
         shared | c | float16 float16 -> float16
         shared | e | float -> float",
    );
    let weights = &verdicts["shared"]["weights"];
    assert_eq!([&weights["w1"][0], &weights["w2"][0]], ["float16", "float"]);
}

#[test]
#[ignore = "needs ONNX"]
fn the_ends_of_bodies_and_unknown_nodes_keep_their_dtypes_between_half_nodes() {
    assert_rewrites(
        &tricky_graphs(),
        "branch | b | float16 float16 -> float16
         branch | one | float16 float16 -> float16
         branch | other | float float -> float
         branch | picked | bool -> float
         branch | y | float16 float16 -> float16
         branch_11 | b | float16 float16 -> float16
         loop | a | float16 float16 -> float16
         loop | total | int64 bool float -> float
         custom | a | float16 float16 -> float16
         custom | y | float16 float16 -> float16",
    );
}

#[test]
#[ignore = "needs ONNX"]
fn nodes_that_cannot_run_here_are_converted() {
    let sandbox = Sandbox::new();
    python(&sandbox, "unrunnable_graphs.py", &[]);
    let mut checks = OnnxChecks::new(&sandbox);
    ["counted", "long", "fused", "fused_typed"].into_iter().for_each(|model| checks.rewrite(model));
    for (model, _, report) in &checks.entries {
        let report = report.as_ref().unwrap();
        assert_eq!(report["half_flops"], 1.0, "{model}");
        let is_wide = |it: &&Value| it["precision"] == "fp32" && it["op"].as_str().unwrap().contains('.');
        let wide = report["decisions"].as_array().unwrap().iter().filter(is_wide);
        let wide = Vec::from_iter(wide.map(|it| it["node"].as_str().unwrap()));
        let expected: &[&str] = match model.as_str() {
            "counted" => &["real", "column", "angle", "code"],
            "long" => &[],
            _ => &["foreign"],
        };
        assert_eq!(wide, expected, "{model}");
    }
    for (model, verdict) in checks.verdicts() {
        let weights = verdict["weights"].as_object().unwrap();
        let wide = Vec::from_iter(weights.iter().filter(|(_, it)| it[0] == "float").map(|(name, _)| name));
        assert_eq!(wide, if model == "counted" { &["zero", "b1"][..] } else { &[] }, "{model}");
    }
}

#[test]
#[ignore = "needs ONNX"]
fn half_inputs_and_outputs_are_declared_so() {
    let verdicts = assert_rewrites(
        &tricky_graphs(),
        "fp32_only --half-io * | a | float16 float16 -> float16
         shared --half-io e | e | float -> float
         casts --half-io y | y | float16 -> float16",
    );
    assert_eq!(verdicts["fp32_only --half-io *"]["io"], json!({"x": "float16", "y": "float16"}));
    assert_eq!(verdicts["fp32_only --half-io *"]["added"], 2);
    assert_eq!(verdicts["shared --half-io e"]["io"]["e"], "float16");
    assert_eq!(verdicts["shared --half-io e"]["io"]["x"], "float");
}

#[test]
#[ignore = "needs ONNX"]
fn constants_are_neither_clamped_nor_flushed() {
    let verdicts = assert_rewrites(
        &tricky_graphs(),
        "constants --keep-half big | big | float16 float16 -> float16
         constants --keep-half big | ratio | float float -> float
         constants --keep-half big | masked | bool float float -> float
         constants --keep-half big | huge | float float -> float",
    );
    let weights = &verdicts["constants --keep-half big"]["weights"];
    assert_eq!(weights["large"], json!(["float16", 30000.0]));
    assert_eq!(weights["tiny"], json!(["float", f64::from(1e-12_f32)]));
    assert_eq!(weights["lowest"], json!(["float", f64::from(-3.4e38_f32)]));
}

#[test]
#[ignore = "needs ONNX"]
fn external_data_goes_beside_the_output_and_spares_the_original() {
    let sandbox = tricky_graphs();
    let data = sandbox.read("in_place.onnx.data");
    sandbox.run("rewrite in_place.onnx -o in_place.onnx").ok();
    assert_eq!(sandbox.read("in_place.onnx.data"), data);
    assert!(sandbox.path("in_place.onnx.1.data").exists());
    std::fs::create_dir(sandbox.path("elsewhere")).unwrap();
    sandbox.run("convert external.onnx -o elsewhere/copy.onnx").ok();
    assert!(sandbox.path("elsewhere/copy.onnx.data").exists());

    let mut checks = OnnxChecks::new(&sandbox);
    checks.rewrite("external");
    checks.add("in place", "external", "in_place.onnx", None);
    checks.add("copy", "external", "elsewhere/copy.onnx", None);
    let verdicts = checks.verdicts();
    assert_eq!(verdicts["in place"], verdicts["external"]);
    assert_eq!(verdicts["copy"]["error"], 0.0);

    sandbox.run("rewrite norm_11.onnx --dtype bf16 -o none.onnx").exits(1, &["opset 13", "--dtype fp16"]);
    std::fs::remove_file(sandbox.path("external.onnx.data")).unwrap();
    sandbox.run("convert external.onnx -o none.onnx").exits(1, &["external.onnx.data"]);
    assert!(!sandbox.path("none.onnx").exists());
}

#[test]
#[ignore = "needs ONNX"]
fn onnxruntime_runs_an_export_as_we_run_the_trained_weights() {
    let sandbox = cases();
    let mut checks = OnnxChecks::new(&sandbox);
    for case in CASES {
        fine_tune(&sandbox, case, "onnx");
        checks.add(case, case, &format!("tuned_{case}.onnx"), None);
    }
    for (case, verdict) in checks.verdicts() {
        let theirs: Vec<f64> = verdict["output"].as_array().unwrap().iter().map(number).collect();
        let error = relative_error(&theirs, &forward(&sandbox, &case, &format!("tuned_{case}.onnx")));
        assert!(error < 1e-5, "{case}: {error}");
        assert!(number(&verdict["error"]) > 1e-2, "{case} has not been trained");
        assert_eq!(verdict["added"], 0);
    }
}

#[test]
fn an_export_holds_the_masters() {
    let sandbox = cases();
    for case in ["cnn", "tiny_gpt2"] {
        fine_tune(&sandbox, case, "onnx");
        fine_tune(&sandbox, case, "safetensors");
        let exported = Program::load(sandbox.path(&format!("tuned_{case}.onnx"))).unwrap().weights;
        assert_eq!(exported, sandbox.read_tensors(&format!("tuned_{case}.safetensors")), "{case}");
    }
}

#[test]
fn frozen_weights_are_exported_unrounded() {
    let sandbox = cases();
    let training =
        "--add-loss mse --optimizer sgd --dtype bf16 --freeze 0.* --data mlp.safetensors --device cpu";
    sandbox.run(&format!("run mlp.onnx {training} --export tuned.onnx")).ok();
    let [old, new] =
        ["mlp.onnx", "tuned.onnx"].map(|file| Program::load(sandbox.path(file)).unwrap().weights);
    assert_eq!(old["0.weight"], new["0.weight"]);
    assert_ne!(old["2.weight"], new["2.weight"]);
}

#[test]
fn a_pattern_matches_the_type_of_a_node_in_any_format() {
    let sandbox = cases();
    sandbox.run("convert mlp.onnx -o mlp.json").ok();
    for files in ["mlp.onnx -o half.onnx", "mlp.json -o half.json"] {
        sandbox
            .run(&format!("rewrite {files} --keep-fp32 Gemm"))
            .ok()
            .prints(&["matches the pattern `Gemm`"]);
    }
}

#[test]
fn a_rewritten_model_is_close_in_true_half_arithmetic_and_is_not_rewritten_again() {
    let sandbox = cases();
    for case in CASES {
        sandbox.run(&format!("rewrite {case}.onnx -o half.onnx")).ok().prints(&["100.0% of matmul"]);
        let wanted = forward(&sandbox, case, &format!("{case}.onnx"));
        let error = relative_error(&forward(&sandbox, case, "half.onnx"), &wanted);
        assert!(0.0 < error && error < 1e-2, "{case}: {error}");
        sandbox.run("rewrite half.onnx -o again.onnx").exits(1, &["half.onnx", "already rewritten"]);
    }
}

#[test]
fn the_report_names_what_the_opset_keeps_from_bf16() {
    let outcome = cases().run("rewrite cnn.onnx --dtype bf16 -o half.onnx --explain").ok();
    let convolutions: Vec<&str> = outcome.stdout.lines().filter(|line| line.contains(" conv2d ->")).collect();
    assert!(!convolutions.is_empty());
    assert!(convolutions.iter().all(|line| line.starts_with("fp32") && line.ends_with("ONNX opset")));
}

#[test]
fn a_copy_is_the_same_model() {
    let sandbox = cases();
    sandbox.run("convert tiny_bert.onnx -o copy.onnx").ok();
    assert_eq!(sandbox.read("copy.onnx"), sandbox.read("tiny_bert.onnx"));
}

#[test]
fn what_an_onnx_file_cannot_hold_is_refused() {
    let sandbox = cases();
    std::fs::copy(fixture("cli/one.json"), sandbox.path("one.json")).unwrap();
    let files = sandbox.files();
    for (command, phrase) in [
        ("rewrite mlp.onnx -o out.onnx --add-loss mse --optimizer sgd", "--export tuned.onnx"),
        ("rewrite mlp.onnx -o out.onnx --loss-scale 8", "--export tuned.onnx"),
        ("rewrite mlp.onnx -o out.onnx --diff", "--explain"),
        ("rewrite mlp.onnx -o out.onnx --startup-out startup.pdmodel", "--startup-out"),
        ("convert mlp.onnx -o out.onnx --dim batch=2", "--dim"),
        ("rewrite one.json -o out.onnx", "only an ONNX model"),
        ("convert one.json -o out.onnx", "only an ONNX model"),
        ("run one.json --optimizer sgd --synthetic --export out.onnx", "only an ONNX model"),
        ("run mlp.onnx --synthetic --export mlp.onnx", "overwrite"),
    ] {
        sandbox.run(command).exits(2, &[phrase]);
    }
    assert_eq!(sandbox.files(), files);
}

#[test]
fn the_library_writes_what_the_command_does() {
    let sandbox = cases();
    sandbox.run("rewrite mlp.onnx --dtype bf16 -o command.onnx").ok();
    let mut model = OnnxModel::load(sandbox.path("mlp.onnx")).unwrap();
    let name = Program::load(sandbox.path("mlp.onnx")).unwrap().weights.into_keys().next().unwrap();
    for (name, phrase) in [(name, "has shape"), ("absent".to_owned(), "none of these weights")] {
        let error = model.set_weights(&[(name, floats(&[1, 1, 1], &[0.0]))].into()).unwrap_err();
        assert!(error.to_string().contains(phrase), "{error}");
    }
    assert_eq!(model.rewrite(&Amp::new(DType::Bf16)).unwrap().half_flops, 1.0);
    model.save(sandbox.path("library.onnx")).unwrap();
    assert_eq!(sandbox.read("library.onnx"), sandbox.read("command.onnx"));
}
