//! Symbolic axes, nodes that cannot run, and bad files.

use super::{assert_near, sandbox};
use crate::support::{Sandbox, floats, ints};

fn ramp(shape: &[usize]) -> halfpass::Tensor {
    floats(shape, &Vec::from_iter((0..shape.iter().product()).map(|place: usize| place as f32)))
}

#[test]
fn all_foreign_nodes_are_refused_at_once_and_the_rest_is_rewritten() {
    let sandbox = sandbox("foreign");
    let nodes = ["`first` (acme.Twist)", "`second` (Unique)", "`third` (Mod)"];
    for flags in ["", "--add-loss mse --optimizer sgd --lr 0.1"] {
        let outcome = sandbox.run(&format!("run model.onnx --synthetic {flags}")).exits(1, &nodes);
        assert!(!outcome.stderr.contains("MatMul") && !outcome.stderr.contains("Add"), "{}", outcome.stderr);
    }
    sandbox.run("check model.onnx").exits(0, &nodes);
    sandbox.run("rewrite model.onnx -o half.json").ok();
    let half = halfpass::Program::load(sandbox.path("half.json")).unwrap();
    let products = half
        .main
        .ops
        .iter()
        .filter(|op| op.node_type.as_deref() == Some("MatMul") && op.kind != "assign_value");
    let dtypes = products.map(|op| half.main.var(op.inputs.first("X").unwrap()).unwrap().dtype().unwrap());
    assert_eq!(Vec::from_iter(dtypes), [halfpass::DType::Fp16; 2]);
}

#[test]
fn a_size_comes_from_the_data_or_the_flag_and_is_never_guessed() {
    let sandbox = sandbox("open_sequence");
    sandbox.write_tensors("x.safetensors", [("x", ramp(&[3, 5, 4]))]);
    let outcome = sandbox.run("run model.onnx --data x.safetensors --batch-size 2 --device cpu --json").ok();
    assert_eq!(Vec::from_iter(outcome.fetched("y").iter().map(Vec::len)), [4, 2]);
    for command in ["check", "show", "run --synthetic --dim sequence=3", "bench --dim sequence=3 --steps 1"] {
        sandbox.run(&format!("{command} model.onnx")).ok();
    }
    for command in ["convert -o out.json", "rewrite -o out.json", "run --synthetic"] {
        sandbox.run(&format!("{command} model.onnx")).exits(2, &["--dim sequence=N"]);
    }
    sandbox.run("check model.onnx --dim sequense=3").exits(2, &["did you mean `sequence`"]);
    sandbox.run("convert model.onnx --dim sequence=5 -o out.json").ok();
    sandbox.run("show out.json").ok().prints(&["fp32[-1, 5, 4]"]);
    sandbox.run("show out.json --dim sequence=5").exits(2, &["leave out --dim"]);
    let program =
        halfpass::Program::load_with_dims(sandbox.path("model.onnx"), &[("sequence", 7), ("batch", 2)]);
    assert_eq!(program.unwrap().main.var("x").unwrap().ty.as_ref().unwrap().shape, [2, 7, 4]);
}

#[test]
fn a_batch_axis_that_cannot_stay_open_is_fixed() {
    let sandbox = sandbox("squeezed");
    sandbox.write_tensors("x.safetensors", [("x", ramp(&[6, 4]))]);
    let run = "run model.onnx --data x.safetensors --device cpu --json";
    let whole = sandbox.run(run).ok().fetched("y").concat();
    assert_eq!(whole.len(), 6);
    assert_near(
        &sandbox.run(&format!("{run} --batch-size 2")).ok().fetched("y").concat(),
        &whole,
        1e-6,
        "pairs",
    );
    sandbox.run(&format!("{run} --batch-size 4")).exits(1, &["the last batch has 2 rows"]);
    sandbox.run("convert model.onnx -o out.json").exits(2, &["fixed batch size", "--dim n=N"]);
}

#[test]
fn training_mode_moves_statistics_and_drops_elements() {
    let sandbox = sandbox("training");
    sandbox.write_tensors("x.safetensors", [("x", ramp(&[16, 2])), ("label", ramp(&[16, 2]))]);
    let run =
        "run model.onnx --add-loss mse --optimizer sgd --lr 0.01 --data x.safetensors --device cpu --json";
    let outcome = sandbox.run(&format!("{run} --fetch mean --fetch variance --fetch y")).ok();
    assert_near(&outcome.fetched("mean")[0], &[3.75, 4.0], 1e-6, "mean");
    assert_near(&outcome.fetched("variance")[0], &[22.0, 22.0], 1e-6, "variance");
    assert!((6..=26).contains(&outcome.fetched("y")[0].iter().filter(|&&value| value == 0.0).count()));
}

#[test]
fn a_stored_mask_is_no_parameter_and_stays_fp32() {
    let sandbox = sandbox("stored_mask");
    sandbox.run("rewrite model.onnx -o half.json").ok();
    let half = halfpass::Program::load(sandbox.path("half.json")).unwrap();
    let mask = half.main.var("mask").unwrap();
    assert_eq!((mask.is_trainable(), mask.dtype()), (false, Some(halfpass::DType::Fp32)));
}

#[test]
fn an_index_out_of_range_fails_the_step() {
    let sandbox = sandbox("gathers");
    let run = |ids: [i64; 4], output: &str| {
        sandbox.write_tensors("x.safetensors", [("input", ramp(&[1, 3, 4])), ("ids", ints(&[1, 4], &ids))]);
        sandbox.run(&format!("run model.onnx --data x.safetensors --device cpu --fetch {output}"))
    };
    run([0, 0, 0, 3], "y1").exits(1, &["row 0", "`ids.wrapped"]);
    run([0, 0, 0, -4], "y1").exits(1, &["row 0", "`ids.wrapped"]);
    // Taken as flat positions, these pairs would lie inside the table.
    run([0, 4, 0, 0], "y5").exits(1, &["row 0"]);
    run([1, -5, 0, 0], "y5").exits(1, &["row 0"]);
}

#[test]
fn unsorted_nodes_are_sorted() {
    let sandbox = sandbox("unsorted");
    sandbox.write_tensors("x.safetensors", [("x", floats(&[1, 2], &[1.0, -2.0]))]);
    assert_eq!(sandbox.run("run model.onnx --data x.safetensors --json").ok().fetched("y"), [[0.0, 2.0]]);
}

#[test]
fn bad_graphs_are_errors() {
    for (graph, phrase) in [
        ("cycle", "`loop` depends on a cycle"),
        ("dangling", "`nowhere`"),
        ("old", "opset 10"),
        ("huge", "limit"),
    ] {
        sandbox(graph).run("run model.onnx --synthetic").exits(1, &["model.onnx", phrase]);
    }
    let sandbox = Sandbox::with("onnx/mlp");
    let whole = sandbox.read("model.onnx");
    sandbox.write("cut.onnx", &whole[..whole.len() / 2]);
    sandbox.run("check cut.onnx").exits(1, &["cut.onnx", "truncated"]);
    sandbox.write("model.bin", whole);
    sandbox.run("check model.bin").ok();
}

#[test]
fn external_data_must_lie_in_the_models_folder() {
    let sandbox = sandbox("external");
    let model = sandbox.read("model.onnx");
    let place = model.windows(16).position(|bytes| bytes == b"weights.bin.16ch").unwrap();
    std::fs::create_dir(sandbox.path("inner")).unwrap();
    let check = |location: &str| {
        sandbox
            .write("inner/model.onnx", [&model[..place], location.as_bytes(), &model[place + 16..]].concat());
        sandbox.run("run inner/model.onnx --data x.safetensors --json")
    };
    let weights = floats(&[3], &[9.0, 2.0, 3.0]);
    sandbox.write_tensors("x.safetensors", [("x", floats(&[1, 2], &[1.0, 1.0]))]);
    sandbox.write("outside.bytes", weights.bytes());
    check("weights.bin.16ch").exits(1, &["`w2`", "weights.bin.16ch"]);
    sandbox.write("inner/weights.bin.16ch", &weights.bytes()[..8]);
    check("weights.bin.16ch").exits(1, &["needs 8 bytes from byte 4"]);
    sandbox.write("inner/weights.bin.16ch", weights.bytes());
    assert_eq!(check("weights.bin.16ch").ok().fetched("y"), [[2.0, 3.0]]);
    check("../outside.bytes").exits(1, &["outside the model's folder"]);
    check("/no/such/file.16").exits(1, &["outside the model's folder"]);
    #[cfg(unix)]
    {
        std::os::unix::fs::symlink("../outside.bytes", sandbox.path("inner/link.to.the.file")).unwrap();
        check("link.to.the.file").exits(1, &["outside the model's folder"]);
    }
}
