//! What quantised products compute: against torchao and Transformer Engine, and in every form of a matmul.

use halfpass::Tensor;
use serde_json::{Value, json};

use super::{MLP, RECIPES, noise};
use crate::support::{Sandbox, assert_close, fixture, floats, numbers, relative_error};

fn gives_the_oracles_step(device: &str, steps: usize) {
    let sandbox = Sandbox::with("narrow/mlp");
    let gradients = ["w1@GRAD", "b1@GRAD", "w2@GRAD", "b2@GRAD", "w3@GRAD"];
    for (recipe, case) in RECIPES.into_iter().zip(["fp8_tensor", "fp8_row", "mxfp8", "nvfp4"]) {
        let run = format!(
            "run {MLP} --recipe {recipe} --keep-narrow * --grad-rounding nearest --device {device} --steps {steps} \
             --json --fetch logits --fetch {}",
            gradients.join(" --fetch ")
        );
        let (outcome, oracle) =
            (sandbox.run(&run).ok(), sandbox.read_tensors(&format!("{case}.safetensors")));
        let first = outcome.steps().remove(0);
        let sides = |names: &[&str]| -> [Vec<f64>; 2] {
            let ours = names.iter().flat_map(|name| numbers(&first["fetch"][name]));
            [ours.collect(), names.iter().flat_map(|name| oracle[*name].to_f64()).collect()]
        };
        // That row shows along which axis the input was scaled. Under one scale it is all zeros.
        let last_row = sides(&["w1@GRAD"]).map(|all| all[all.len() - 96..].to_vec());
        for [ours, theirs] in [sides(&["logits"]), sides(&gradients), last_row] {
            assert!(ours == theirs || relative_error(&ours, &theirs) <= 1e-2, "{recipe}");
        }
        let losses = numbers(&sandbox.read_json("expected.json")["losses"][case]);
        assert_close(
            &outcome.column("loss"),
            &losses[..steps],
            if recipe == "nvfp4" { 0.05 } else { 0.02 },
            recipe,
        );
    }
}

#[test]
fn each_recipe_gives_its_oracles_step_on_the_cpu() {
    gives_the_oracles_step("cpu", 8);
}

#[test]
#[ignore = "needs CUDA"]
fn each_recipe_gives_its_oracles_step_on_cuda() {
    gives_the_oracles_step("cuda", 1);
}

/// The output of `op` on `x` and `w`, and their gradients if its own is `dy`.
fn layer(op: &Value, [x, w, dy]: [&Tensor; 3], flags: &str) -> [Vec<f64>; 3] {
    let var = |name: &str, kind: &str, of: &Tensor| json!({"name": name, "kind": kind, "dtype": "fp32", "shape": of.shape()});
    let binary = |kind: &str, x: &str, y: &str, out: &str| json!({"type": kind, "inputs": {"X": [x], "Y": [y]}, "outputs": {"Out": [out]}});
    let mut op = op.clone();
    op["outputs"] = json!({"Out": ["y"]});
    let program = json!({
        "format": "halfpass", "version": 1, "loss": "loss", "weights": "weights.safetensors",
        "main": {
            "vars": [var("fed", "data", &floats(&[1], &[0.0])), var("b", "param", x), var("w", "param", w), var("dy", "param", dy)],
            "ops": [
                binary("elementwise_add", "b", "fed", "x"),
                op,
                binary("elementwise_mul", "y", "dy", "terms"),
                {"type": "reduce_sum", "inputs": {"X": ["terms"]}, "outputs": {"Out": ["loss"]}, "attrs": {"reduce_all": true}},
            ],
        },
    });
    let sandbox = Sandbox::new();
    sandbox.write("layer.json", program.to_string());
    sandbox.write_tensors("weights.safetensors", [("b", x.clone()), ("w", w.clone()), ("dy", dy.clone())]);
    sandbox.write_tensors("fed.safetensors", [("fed", floats(&[1], &[0.0]))]);
    let run = format!(
        "run layer.json --data fed.safetensors --optimizer sgd --lr 0 --steps 1 --loss-scale none --keep-narrow * \
         --json --fetch y --fetch b@GRAD --fetch w@GRAD {flags}"
    );
    let outcome = sandbox.run(&run).ok();
    ["y", "b@GRAD", "w@GRAD"].map(|name| outcome.fetched(name).remove(0))
}

fn plain() -> Value {
    json!({"type": "matmul_v2", "inputs": {"X": ["x"], "Y": ["w"]}})
}

fn matrix(rows: usize, columns: usize, element: impl Fn(usize, usize) -> f64) -> Tensor {
    let values = (0..rows * columns).map(|index| element(index / columns, index % columns) as f32);
    floats(&[rows, columns], &Vec::from_iter(values))
}

fn transposed(values: &[f64], columns: usize) -> Tensor {
    matrix(columns, values.len() / columns, |row, column| values[column * columns + row])
}

/// Every recipe holds a matrix of ones and zeros exactly, so a product with the identity shows the other operand.
fn round_trips_are_the_oracles(device: &str) {
    let oracle = halfpass::read_tensors(fixture("narrow/round_trips.safetensors")).unwrap();
    let (x, identity) =
        (&oracle["x"].cast(halfpass::DType::Fp32), &matrix(256, 256, |i, j| f64::from(i == j)));
    let flags =
        |recipe: &str| format!("--dtype fp32 --recipe {recipe} --grad-rounding nearest --device {device}");
    let holds = |ours: &[f64], name: &str| assert_close(ours, &oracle[name].to_f64(), 1e-6, name);
    let names = [["tensor_e4m3", "tensor_e5m2"], ["row_e4m3"; 2], ["mxfp8_up"; 2], ["nvfp4_1x16"; 2]];
    for (recipe, [of_input, of_gradient]) in RECIPES.into_iter().zip(names) {
        let [y, dx, _] = layer(&plain(), [x, identity, x], &flags(recipe));
        holds(&y, of_input);
        holds(&dx, of_gradient);
    }

    // This is the matrix that the Hadamard transform makes the identity.
    let unrotated = matrix(256, 256, |i, j| {
        let flips = (i & j & 15).count_ones() + u32::from(b"+++-+------+-+--"[i % 16] == b'-');
        f64::from(i / 16 == j / 16) * if flips % 2 == 0 { 0.25 } else { -0.25 }
    });
    let tall = transposed(&x.to_f64(), 256);
    let [y, ..] = layer(&plain(), [identity, &tall, &tall], &flags("nvfp4"));
    holds(&transposed(&y, 32).to_f64(), "nvfp4_16x16");
    let [.., dw] = layer(&plain(), [&unrotated, &tall, &tall], &flags("nvfp4"));
    holds(&transposed(&dw, 32).to_f64(), "nvfp4_hadamard");
}

#[test]
fn round_trips_are_the_oracles_on_the_cpu() {
    round_trips_are_the_oracles("cpu");
}

#[test]
#[ignore = "needs CUDA"]
fn round_trips_are_the_oracles_on_cuda() {
    round_trips_are_the_oracles("cuda");
}

/// The sums have another order, which now and then moves a result by a last bit.
#[track_caller]
fn assert_same(ours: &[Vec<f64>; 3], wanted: &[Vec<f64>; 3], what: &str) {
    let errors = [0, 1, 2].map(|product| relative_error(&ours[product], &wanted[product]));
    assert!(errors.iter().all(|error| *error < 1e-3), "{what}: {errors:?}");
}

fn ragged_blocks_count_as_padded_with_zeros(device: &str, cases: &[(&str, [usize; 3])]) {
    for (recipe, &(dtype, [m, k, n])) in
        RECIPES.into_iter().flat_map(|it| cases.iter().map(move |case| (it, case)))
    {
        let flags = format!("--recipe {recipe} --dtype {dtype} --grad-rounding nearest");
        let operands = [noise(1, &[m, k]), noise(2, &[k, n]), noise(3, &[m, n])];
        let whole = operands.each_ref().map(|tensor| {
            let (values, rows, columns) = (tensor.to_f64(), tensor.shape()[0], tensor.shape()[1]);
            matrix(64, 64, |i, j| if i < rows && j < columns { values[i * columns + j] } else { 0.0 })
        });
        let padded = layer(&plain(), whole.each_ref(), &format!("{flags} --device cpu"));
        let corner = |product: usize, rows, columns| {
            matrix(rows, columns, |i, j| padded[product][i * 64 + j]).to_f64()
        };
        let ours = layer(&plain(), operands.each_ref(), &format!("{flags} --device {device}"));
        assert_same(
            &ours,
            &[corner(0, m, n), corner(1, m, k), corner(2, k, n)],
            &format!("{flags} {m} {k} {n}"),
        );
    }
}

#[test]
fn ragged_blocks_count_as_padded_with_zeros_on_the_cpu() {
    let cases = [("bf16", [37, 50, 19]), ("fp16", [1, 33, 1]), ("bf16", [5, 1, 48]), ("fp16", [48, 16, 7])];
    ragged_blocks_count_as_padded_with_zeros("cpu", &cases);
}

#[test]
#[ignore = "needs CUDA"]
fn ragged_blocks_count_as_padded_with_zeros_on_cuda() {
    ragged_blocks_count_as_padded_with_zeros("cuda", &[("fp16", [37, 48, 19])]);
}

#[test]
fn every_form_of_a_matmul_gives_the_plain_ones_numbers() {
    let [m, k, n] = [40, 48, 24];
    let operands = [noise(4, &[m, k]), noise(5, &[k, n]), noise(6, &[m, n])];
    let op = |kind: &str, [x, y]: [&str; 2], attrs: Value| match kind {
        "einsum" => json!({"type": kind, "inputs": {"Operands": [x, y]}, "attrs": attrs}),
        _ => json!({"type": kind, "inputs": {"X": [x], "Y": [y]}, "attrs": attrs}),
    };
    // The shapes of x, w and y, and which of them are transposed.
    type Shapes<'a> = [&'a [usize]; 3];
    let forms: [(Value, Shapes, [bool; 3]); 8] = [
        (plain(), [&[5, 8, k], &[k, n], &[5, 8, n]], [false; 3]),
        (
            op("matmul_v2", ["x", "w"], json!({"trans_y": true})),
            [&[5, 8, k], &[n, k], &[5, 8, n]],
            [false, true, false],
        ),
        (
            op("matmul", ["x", "w"], json!({"transpose_X": true})),
            [&[k, m], &[k, n], &[m, n]],
            [true, false, false],
        ),
        (op("matmul_v2", ["w", "x"], json!({})), [&[k, m], &[n, k], &[n, m]], [true; 3]),
        (op("bmm", ["x", "w"], json!({})), [&[1, m, k], &[1, k, n], &[1, m, n]], [false; 3]),
        (op("mul", ["x", "w"], json!({})), [&[m, 6, 8], &[k, n], &[m, n]], [false; 3]),
        (
            op("einsum", ["x", "w"], json!({"equation": "btk,khd->bthd"})),
            [&[5, 8, k], &[k, 3, 8], &[5, 8, 3, 8]],
            [false; 3],
        ),
        (
            op("einsum", ["w", "x"], json!({"equation": "nk,mk->mn"})),
            [&[m, k], &[n, k], &[m, n]],
            [false, true, false],
        ),
    ];
    for recipe in RECIPES {
        let flags = format!("--recipe {recipe} --grad-rounding nearest --device cpu");
        let wanted = layer(&plain(), operands.each_ref(), &flags);
        for (op, shapes, turns) in &forms {
            let turned = |values: &[f64], side: usize| match turns[side] {
                true => transposed(values, [k, n, n][side]).to_f64(),
                false => values.to_vec(),
            };
            let shaped = [0, 1, 2].map(|side| {
                let values = turned(&operands[side].to_f64(), side);
                floats(shapes[side], &Vec::from_iter(values.into_iter().map(|it| it as f32)))
            });
            let wanted = [turned(&wanted[0], 2), turned(&wanted[1], 0), turned(&wanted[2], 1)];
            assert_same(&layer(op, shaped.each_ref(), &flags), &wanted, &format!("{recipe}: {op}"));
        }
    }
}

#[test]
fn each_product_leaves_the_recipe_on_its_own() {
    let operands = [noise(7, &[32, 32]), noise(8, &[32, 32]), noise(9, &[32, 32])];
    let run =
        |flags: &str| layer(&plain(), operands.each_ref(), &format!("--recipe mxfp8 --device cpu {flags}"));
    let (narrow, wide) = (run(""), run("--keep-half y"));
    for (left_out, name) in ["forward", "input_grad", "weight_grad"].into_iter().enumerate() {
        assert!(relative_error(&narrow[left_out], &wide[left_out]) > 0.01);
        let wanted =
            [0, 1, 2].map(|product| if product == left_out { &wide } else { &narrow }[product].clone());
        assert_eq!(run(&format!("--keep-half {name}:y")), wanted, "{name}");
    }
}

#[test]
fn stochastic_rounding_gives_a_gradient_its_mean() {
    // Beside the 6 that sets the scale, 4.5 lies a quarter of the way from 4 to 6.
    let dy = matrix(256, 16, |_, column| if column == 0 { 6.0 } else { 4.5 });
    let identity = matrix(16, 16, |i, j| f64::from(i == j));
    let rounded = |flags: &str| {
        let [_, dx, _] =
            layer(&plain(), [&dy, &identity, &dy], &format!("--recipe nvfp4 --device cpu {flags}"));
        assert!(dx.iter().all(|it| [4.0, 6.0].contains(it)) && dx.iter().step_by(16).all(|it| *it == 6.0));
        dx
    };
    let share_up = |dx: &[f64]| (dx.iter().filter(|it| **it == 6.0).count() - 256) as f64 / (256.0 * 15.0);
    assert_eq!(share_up(&rounded("--grad-rounding nearest")), 0.0);
    let [first, again, other] = ["", "--no-fusion --threads 1", "--seed 1"].map(rounded);
    // The binomial's deviation is 0.007.
    assert_close(&[share_up(&first), share_up(&other)], &[0.25; 2], 0.1, "the share that went up");
    assert!(first == again && first != other);
}

#[test]
fn operands_of_extreme_sizes_give_the_product_that_fits() {
    let [x, w] = [120, -120].map(|exponent| matrix(16, 16, |_, _| 2f64.powi(exponent)));
    for recipe in RECIPES {
        let [y, ..] = layer(&plain(), [&x, &w, &w], &format!("--recipe {recipe} --device cpu"));
        assert!(y.iter().all(|it| (1.0..17.0).contains(it)), "{recipe}: {}", y[0]);
    }
}
