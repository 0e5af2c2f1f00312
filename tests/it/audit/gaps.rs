//! Programs with ops that cannot run.

use std::collections::BTreeMap;

use halfpass::{AuditOptions, Data, LoadOptions, Program, ProgramFile, Tensor, audit};
use serde_json::{Value, json};

use super::{example, tensor, verdicts};
use crate::support::{Outcome, Sandbox, assert_close, floats, number, numbers};

fn run(sandbox: &Sandbox, arguments: &str) -> Outcome {
    sandbox.run(&format!("audit {arguments} --device cpu --threads 1"))
}

/// Asserts that the report has these phrases, wherever its lines break.
#[track_caller]
fn says(outcome: &Outcome, phrases: &[&str]) {
    let text = Vec::from_iter(outcome.stdout.split_whitespace()).join(" ");
    phrases.iter().for_each(|phrase| assert!(text.contains(phrase), "{phrase:?} is not in {outcome:?}"));
}

fn op(kind: &str, inputs: &[&str], output: &str) -> Value {
    let inputs = BTreeMap::from_iter(["X", "Y"].into_iter().zip(inputs.iter().map(|name| [name])));
    json!({"type": kind, "inputs": inputs, "outputs": {"Out": [output]}})
}

/// Ops on `x`, the temporary `t` and two weights, which hold 2 and 3 in all their 2 x 2 elements.
fn program(ops: &[Value], output: &str) -> Value {
    let var = |name, kind, rows| json!({"name": name, "kind": kind, "dtype": "fp32", "shape": [rows, 2]});
    let fill = |name, value| {
        let attrs = json!({"shape": [2, 2], "value": value, "dtype": "fp32"});
        json!({"type": "fill_constant", "outputs": {"Out": [name]}, "attrs": attrs})
    };
    let vars = [var("x", "data", -1), var("t", "temp", -1), var("w1", "param", 2), var("w2", "param", 2)];
    json!({"format": "halfpass", "version": 1, "outputs": [output], "main": {"vars": vars, "ops": ops},
           "startup": {"ops": [fill("w1", 2.0), fill("w2", 3.0)]}})
}

/// `mystery(x w1) w2`, of which the mean is the loss.
fn chain() -> Value {
    let first = [op("matmul_v2", &["x", "w1"], "h"), op("mystery", &["h"], "t")];
    let mut chain =
        program(&[first, [op("matmul_v2", &["t", "w2"], "y"), op("mean", &["y"], "loss")]].concat(), "y");
    chain["loss"] = "loss".into();
    chain
}

fn sandbox(program: &Value) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("net.json", program.to_string());
    sandbox.write_tensors("x.safetensors", [("x", floats(&[4, 2], &[0.5; 8]))]);
    sandbox
        .write_tensors("t.safetensors", [("t", floats(&[4, 2], &[1.0, 1.0, 2.0, 2.0, 3.0, 3.0, 4.0, 4.0]))]);
    sandbox
}

#[test]
fn what_is_left_out_is_never_all_clear_and_a_fault_before_it_is_still_found() {
    let sandbox = sandbox(&chain());
    for flags in ["--synthetic", "--data x.safetensors --optimizer adam --level o3"] {
        let outcome = run(&sandbox, &format!("net.json {flags}")).exits(1, &["75.0% of the ops"]);
        says(
            &outcome,
            &["INCOMPLETE", "`mystery -> t` cannot run", "same rows for `t`", "only the forward pass"],
        );
    }
    let summary = run(&sandbox, "net.json --synthetic --json").summary();
    assert_eq!([&summary["passed"], &summary["unmeasured"]], [&json!(false), &json!(0.75)]);
    sandbox.write_tensors("large.safetensors", [("x", floats(&[4, 2], &[3e4; 8]))]);
    for more in ["", "--data t.safetensors"] {
        let outcome = run(&sandbox, &format!("net.json --data large.safetensors {more}")).exits(1, &[]);
        says(&outcome, &["FAILS", "forward overflow", "matmul_v2 -> h"]);
    }
    sandbox.run("run net.json --synthetic").exits(1, &["cannot run"]);
}

#[test]
fn each_batch_gets_its_own_rows_of_a_stand_in() {
    let sandbox = sandbox(&chain());
    sandbox.write("x.csv", "1,1\n1,1\n1,1\n1,1\n");
    let values = Vec::from_iter((0..24).map(|at| (at / 12) as f32 + 1.0));
    sandbox.write_tensors("three.safetensors", [("other", floats(&[12, 2], &values))]);
    sandbox.write_tensors("stack.safetensors", [("t", floats(&[2, 6, 2], &values))]);
    // Each element of `y` is 6 times that of `t`.
    for (data, losses) in [
        ("x.safetensors --data t.safetensors", [9.0, 21.0]),
        ("x.csv --data t.safetensors", [9.0, 21.0]),
        ("x.safetensors --data t=three.safetensors", [6.0, 12.0]),
        ("x.safetensors --data stack.safetensors", [6.0, 12.0]),
    ] {
        let outcome = run(&sandbox, &format!("net.json --data {data} --batch-size 2 --json")).ok();
        assert_eq!(outcome.column("fp32_loss"), losses, "{data}");
        let note = verdicts(&outcome)[0]["notes"].to_string();
        assert!(note.contains("stands in for `mystery -> t`") && note.contains("no gradient"), "{note}");
    }
}

#[test]
fn a_stand_in_that_does_not_fit_is_refused() {
    let sandbox = sandbox(&chain());
    let integers = Tensor::from_i64(&[4, 2], &[1; 8]).unwrap();
    for (stand_in, phrase) in [
        (floats(&[4, 3], &[1.0; 12]), "[4, 3], but its op gives fp32[-1, 2]"),
        (floats(&[3, 2], &[1.0; 6]), "or use --batch-size 4"),
        (integers, "`t` is int64"),
        (floats(&[0, 2], &[]), "cannot be shared out"),
    ] {
        sandbox.write_tensors("bad.safetensors", [("t", stand_in)]);
        run(&sandbox, "net.json --data x.safetensors --data bad.safetensors --batch-size 2")
            .exits(1, &["bad.safetensors", phrase]);
    }
    // Unless told otherwise, the audit takes the rows as the one batch that such a tensor is for.
    sandbox.write_tensors(
        "all.safetensors",
        [("x", floats(&[40, 2], &[1.0; 80])), ("t", floats(&[3, 2], &[1.0; 6]))],
    );
    assert_eq!(run(&sandbox, "net.json --data all.safetensors --json").ok().column("fp32_loss"), [6.0]);
    says(&run(&sandbox, "net.json --data all.safetensors"), &["`t` has the shape [3, 2]", "as one batch"]);
}

#[test]
fn an_empty_stand_in_is_a_note_unless_it_leaves_an_output_empty() {
    let mut ops = vec![
        op("matmul_v2", &["x", "w1"], "h"),
        op("mystery", &["h"], "t"),
        op("matmul_v2", &["t", "w2"], "few"),
        json!({"type": "concat", "inputs": {"X": ["h", "few"]}, "outputs": {"Out": ["all"]}}),
    ];
    let audit = |program: Value| {
        let sandbox = sandbox(&program);
        sandbox.write_tensors("none.safetensors", [("t", floats(&[0, 2], &[]))]);
        run(&sandbox, "net.json --data x.safetensors --data none.safetensors")
    };
    says(&audit(program(&ops, "all")).ok(), &["all clear", "the supplied `t` is empty"]);
    ops.pop();
    audit(program(&ops, "few")).exits(1, &["`few` would be measured on nothing", "the supplied `t`"]);
}

#[test]
fn a_stand_in_is_blamed_if_it_contradicts_an_onnx_model() {
    let sandbox = Sandbox::with("gaps");
    let audit = |model: &str, name: &str, shape: &[usize]| {
        let x = floats(&[40, 3, 4], &[0.5; 480]);
        let stand_in = floats(shape, &vec![1.0; shape.iter().product()]);
        sandbox.write_tensors("bad.safetensors", [("x", x), (name, stand_in)]);
        run(&sandbox, &format!("{model}.onnx --data bad.safetensors"))
    };
    audit("fused", "large", &[40, 3, 4]).ok();
    for rows in [0, 32, 80] {
        audit("fused", "large", &[rows, 3, 4]).exits(1, &["`large`", "`x`, which has 40 rows"]);
    }
    says(&audit("custom", "twisted", &[120, 7]).exits(1, &[]), &["The supplied `twisted` may not fit"]);
}

#[test]
fn a_supplied_node_is_judged_in_the_precision_that_the_rewrite_gives_it() {
    let sandbox = Sandbox::with("gaps");
    for model in ["fused", "fused_input"] {
        let fused = |flags: &str| {
            let rewrite = sandbox.run(&format!("rewrite {model}.onnx -o half.onnx --json {flags}")).ok();
            let decisions = rewrite.lines()[0]["decisions"].as_array().unwrap().clone();
            decisions.into_iter().find(|it| it.to_string().contains("com.microsoft.FusedMatMul")).unwrap()
        };
        let (command, plain) = (format!("{model}.onnx --data {model}.safetensors"), fused(""));
        assert_eq!(plain["precision"], "fp16");
        let node = format!("(node {})", plain["node"].as_str().unwrap());
        for flags in ["", "--add-loss mse"] {
            says(&run(&sandbox, &format!("{command} {flags}")).exits(1, &[]), &["forward overflow", &node]);
        }
        run(&sandbox, &format!("{command} --policy-out policy.json")).ok();
        assert_eq!(fused("--policy policy.json")["precision"], "fp32");
        for flags in ["--keep-fp32 FusedMatMul", "--keep-fp32 com.microsoft.FusedMatMul", "--dtype bf16"] {
            run(&sandbox, &format!("{command} {flags}")).ok();
        }
    }
    says(
        &run(&sandbox, "fused.onnx --data fused.safetensors --like half").exits(1, &[]),
        &["forward overflow"],
    );
}

#[test]
fn a_cure_rounds_no_weight_that_an_unmeasured_op_reads() {
    for (last, rounded) in [("w2", json!(["weight:h1", "weight:h2"])), ("w1", json!([]))] {
        let products = [op("matmul_v2", &["x", "w1"], "h1"), op("matmul_v2", &["h1", "w1"], "h2")];
        let rest = [op("mystery", &["h2"], "t"), op("matmul_v2", &["t", last], "h3")];
        let sandbox = sandbox(&program(&[products, rest].concat(), "h3"));
        sandbox.write_tensors("large.safetensors", [("x", floats(&[4, 2], &[3e4; 8]))]);
        let summary =
            run(&sandbox, "net.json --data large.safetensors --policy-out policy.json --json").summary();
        assert_eq!(sandbox.read_json("policy.json")["half"], rounded);
        assert_eq!(summary["policy"].get("half_weights"), Some(&Value::Null));
    }
}

#[test]
fn sizes_from_data_make_a_gap() {
    let mut reshape = op("reshape2", &["h"], "t");
    reshape["inputs"]["Shape"] = json!(["sizes"]);
    let mut net = chain();
    net["main"]["ops"][1] = reshape;
    let sizes = json!({"name": "sizes", "kind": "data", "dtype": "int32", "shape": [2]});
    net["main"]["vars"].as_array_mut().unwrap().push(sizes);
    let sandbox = sandbox(&net);
    says(
        &run(&sandbox, "net.json --data x.safetensors").exits(1, &[]),
        &["INCOMPLETE", "sizes come from `sizes`"],
    );
    let outcome = run(&sandbox, "net.json --data x.safetensors --data t.safetensors --json").ok();
    assert_eq!(outcome.column("fp32_loss"), [15.0]);
}

#[test]
fn a_weight_that_startup_cannot_make_may_be_given() {
    let mut net = program(&[op("matmul_v2", &["x", "w1"], "t"), op("matmul_v2", &["t", "w2"], "y")], "y");
    net["startup"]["ops"][1] = json!({"type": "orthogonal", "outputs": {"Out": ["w2"]}});
    let sandbox = sandbox(&net);
    says(&run(&sandbox, "net.json --synthetic").exits(1, &["50.0%"]), &["Give `w2` with --weights"]);
    sandbox.write_tensors("w.safetensors", [("w2", floats(&[2, 2], &[1.0; 4]))]);
    run(&sandbox, "net.json --synthetic --weights w.safetensors").ok();
}

#[test]
fn the_part_has_the_precisions_of_the_whole() {
    // The product is an angle, which only the op that is left out shows.
    let first = [op("matmul_v2", &["x", "w1"], "h"), op("elementwise_mul", &["h", "h"], "angle")];
    let rest =
        [op("mystery", &["x"], "t"), op("elementwise_add", &["angle", "t"], "sum"), op("sin", &["sum"], "y")];
    let sandbox = sandbox(&program(&[&first[..], &rest].concat(), "y"));
    for flags in ["", "--keep-fp32 sin", "--keep-half sum", "--keep-half sin --keep-half sum"] {
        let whole =
            sandbox.run(&format!("rewrite net.json -o half.json --json {flags}")).ok().lines().remove(0);
        let part =
            run(&sandbox, &format!("net.json --synthetic --json {flags}")).exits(1, &["not be measured"]);
        assert_eq!(tensor(&part, "angle")["dtype"], whole["decisions"][1]["precision"], "{flags}");
    }
    run(&sandbox, "net.json --synthetic --keep-fp32 nothing").exits(1, &["`nothing` matches"]);
}

#[test]
fn a_policy_that_is_found_applies_to_the_whole_file() {
    let mut net: Value = serde_json::from_str(&example("audit/silent_overflow.json")).unwrap();
    let last = [op("mystery", &["out"], "t"), op("tanh", &["t"], "last")];
    net["main"]["ops"].as_array_mut().unwrap().extend(last);
    net["main"]["vars"].as_array_mut().unwrap().push(json!({"name": "t", "dtype": "fp32", "shape": [-1, 4]}));
    net["outputs"] = json!(["last"]);
    let sandbox = sandbox(&net);
    run(&sandbox, "net.json --synthetic --keep-fp32 last --policy-out policy.json")
        .exits(1, &["not be measured"]);
    let kept = sandbox.read_json("policy.json")["fp32"].to_string();
    assert!(kept.contains("\"gated\"") && kept.contains("\"last\""), "{kept}");
    sandbox.run("rewrite net.json --policy policy.json -o half.json").ok();
    says(&run(&sandbox, "net.json --synthetic --policy policy.json"), &["INCOMPLETE"]);
}

/// Paddle's own training programs, in which `tanh` and its gradient op get a name that halfpass does not know.
#[test]
fn a_backward_pass_goes_on_from_a_supplied_gradient() {
    for (folder, extension, [output, gradient], first) in [
        ("paddle/mlp", "pdmodel", ["fc_1.tmp_2", "fc_1.tmp_1@GRAD"], "fc_0.tmp_2@GRAD"),
        ("pir/mlp", "json", ["%21", "%36"], "%39"),
    ] {
        let sandbox = Sandbox::with(folder);
        let mut bytes = sandbox.read(&format!("main.{extension}"));
        while let Some(at) = bytes.windows(4).position(|word| word == b"tanh") {
            bytes[at] = b'x';
        }
        sandbox.write(&format!("odd.{extension}"), bytes);
        let expected = sandbox.read_json("expected.json");
        let rows = number(&expected["batch"]) as usize;
        let head = |tensor: Tensor| {
            let shape = [&[rows], &tensor.shape()[1..]].concat();
            let size = tensor.bytes().len() / tensor.shape()[0] * rows;
            Tensor::from_bytes(tensor.dtype(), &shape, tensor.bytes()[..size].to_vec()).unwrap()
        };
        let feed = sandbox.read_tensors("feed.safetensors").into_iter().map(|(name, it)| (name, head(it)));
        halfpass::write_tensors(sandbox.path("one.safetensors"), &feed.collect()).unwrap();
        let flags =
            format!("--startup startup.{extension} --weights init.safetensors --data one.safetensors");
        let fetch = format!("--fetch {output} --fetch {gradient} --steps 1 --device cpu --json");
        let step = sandbox.run(&format!("run main.{extension} {flags} {fetch}")).ok().steps().remove(0);
        for (file, name) in [("output", output), ("gradient", gradient)] {
            let values = Vec::from_iter(numbers(&step["fetch"][name]).into_iter().map(|it| it as f32));
            let tensor = floats(&[rows, values.len() / rows], &values);
            sandbox.write_tensors(&format!("{file}.safetensors"), [(name, tensor)]);
        }

        let command = format!("odd.{extension} {flags}");
        says(&run(&sandbox, &command).exits(1, &[]), &["INCOMPLETE", output, gradient]);
        let command = format!("{command} --data output.safetensors");
        says(
            &run(&sandbox, &command).exits(1, &[]),
            &["INCOMPLETE", ", gradient ", &format!("for `{gradient}`")],
        );
        let outcome = run(&sandbox, &format!("{command} --data gradient.safetensors --json")).ok();
        assert_close(&outcome.column("fp32_loss"), &[number(&expected["losses"][0])], 1e-4, folder);
        let whole = run(&sandbox, &format!("main.{extension} {flags} --json")).ok();
        let [found, wanted] = [&outcome, &whole].map(|it| number(&tensor(it, first)["largest"]));
        assert!((found / wanted - 1.0).abs() < 1e-4, "{found} {wanted}");
        assert!(number(&tensor(&outcome, first)["error"]) < 5e-3, "the stand-in must take the loss scale");
    }
}

#[test]
fn a_loop_on_data_that_overwrites_an_input_has_a_stand_in_too() {
    let sandbox = Sandbox::with("control_flow");
    let command = "shrinking.pdmodel --data feed.safetensors --batch-size 3";
    says(&run(&sandbox, command).exits(1, &[]), &["INCOMPLETE on 2 batches", "`x@4` (what `x` holds"]);
    sandbox.write_tensors("after.safetensors", [("x@4", floats(&[6, 5, 4], &[0.0625; 120]))]);
    let outcome = run(&sandbox, &format!("{command} --data after.safetensors --json")).ok();
    assert_eq!(outcome.summary()["half_flops"], 1.0);
}

#[test]
fn what_feeds_an_op_in_a_branch_is_judged_if_the_branch_is_taken() {
    let sandbox = Sandbox::with("control_flow");
    sandbox.run("convert choice.pdmodel -o choice.json").ok();
    // The op after the first product of the branch that positive data takes.
    let mut program = Program::load(sandbox.path("choice.json")).unwrap();
    let branch = program.main.ops.iter_mut().find(|op| !op.blocks.is_empty()).unwrap();
    branch.blocks[0].ops[5].kind = "mystery".to_owned();
    program.save(sandbox.path("odd.json")).unwrap();
    sandbox.write_tensors("t.safetensors", [("linear_1.tmp_1", floats(&[6, 5, 4], &[1.0; 120]))]);
    let command = "odd.json --data feed.safetensors --batch-size 3";
    says(&run(&sandbox, command).exits(1, &[]), &["INCOMPLETE", "same rows for `linear_1.tmp_1`"]);
    // In the second batch, that branch takes the root of negative numbers.
    run(&sandbox, &format!("{command} --data t.safetensors")).ok();
    sandbox.write_tensors("large.safetensors", [("linear_1.w_0", floats(&[4, 4], &[6e4; 16]))]);
    let command = format!("{command} --data t.safetensors --weights large.safetensors --steps 1");
    says(&run(&sandbox, &command).exits(1, &[]), &["FAILS", "matmul_v2 -> linear_1.tmp_0"]);
}

fn mean_squares(y: &Tensor, batches: usize) -> Vec<f64> {
    let values = y.to_f64();
    let mean = |part: &[f64]| part.iter().map(|it| it * it).sum::<f64>() / part.len() as f64;
    values.chunks(values.len() / batches).map(mean).collect()
}

#[test]
fn onnx_nodes_get_their_sizes_from_stand_ins() {
    let sandbox = Sandbox::with("gaps");
    for (model, wanted) in [
        ("custom", "`twisted`"),
        ("sized", "`places`, `steps`"),
        ("branch", "`chosen`"),
        ("shaped", "`folded`"),
    ] {
        for flags in ["", "--add-loss mse --optimizer sgd", "--keep-fp32 y"] {
            let outcome = run(&sandbox, &format!("{model}.onnx --synthetic {flags}")).exits(1, &[]);
            says(&outcome, &["INCOMPLETE", &format!("same rows for {wanted}")]);
        }
        let (command, y) = (
            format!("{model}.onnx --data {model}.safetensors --json"),
            &sandbox.read_tensors(&format!("{model}.safetensors"))["y"],
        );
        let found = tensor(&run(&sandbox, &command).ok(), "y");
        let largest = y.to_f64().into_iter().map(f64::abs).fold(0.0, f64::max);
        assert_close(&[number(&found["largest"])], &[largest], 1e-5, model);
        assert!((1e-5..5e-3).contains(&number(&found["error"])), "{model}");
        if ["custom", "branch"].contains(&model) {
            let outcome = run(&sandbox, &format!("{command} --batch-size 2 --add-loss mse")).ok();
            assert_close(&outcome.column("fp32_loss"), &mean_squares(y, 3), 1e-5, model);
        }
    }
}

#[test]
fn the_library_takes_stand_ins_from_tensors_and_iterators() {
    let batch = |rows: usize, value: f32| {
        let (x, t) = (floats(&[2, 2], &[0.5; 4]), floats(&[rows, 2], &vec![value; 2 * rows]));
        BTreeMap::from([("x".to_owned(), x), ("t".to_owned(), t)])
    };
    let audited = |data| {
        let program = Program::from_json(&chain().to_string()).unwrap();
        audit(program, data, AuditOptions::default(), |_| Ok(())).unwrap()
    };
    let report = audited(Data::synthetic());
    assert!(!report.passed && report.unmeasured == 0.75 && report.check().is_err());
    assert!(audited(Data::tensors(batch(5, 1.0))).passed);
    let report = audited(Data::batches([batch(5, 1.0), batch(4, 2.0), batch(5, 3.0)].map(Ok)));
    let lines = serde_json::to_value(&report).unwrap();
    let losses =
        Vec::from_iter(lines.as_array().unwrap().iter().filter_map(|line| line["fp32_loss"].as_f64()));
    assert_eq!((report.passed, losses), (true, vec![6.0, 18.0]));

    let sandbox = Sandbox::with("gaps");
    let file = ProgramFile::load(sandbox.path("sized.onnx"), &LoadOptions::default()).unwrap();
    let data = Data::batches([Ok(sandbox.read_tensors("sized.safetensors"))]);
    assert!(audit(file, data, AuditOptions::default(), |_| Ok(())).unwrap().passed);
}
