//! Sorting, scattering, elementary functions and random numbers at real sizes, and Paddle's programs that use them.

use std::collections::BTreeMap;

use halfpass::{DType, DeviceChoice, Op, Program, Session, SessionOptions, Tensor, TensorType, Var, VarKind};
use serde_json::Value;

use crate::support::{Sandbox, assert_close, floats, ints, number};

/// Runs one op, whose inputs and outputs are named after their slots.
fn run<const N: usize>(
    device: DeviceChoice,
    op: Op,
    inputs: &[(&str, Tensor)],
    outputs: [&str; N],
) -> [Vec<f64>; N] {
    let mut program = Program::default();
    for (slot, tensor) in inputs {
        let shape = Vec::from_iter(tensor.shape().iter().map(|&size| size as i64));
        program.main.declare(Var::new(*slot, VarKind::Data, TensorType::new(tensor.dtype(), shape)));
    }
    let op = inputs.iter().fold(op, |op, (slot, _)| op.input(slot, *slot));
    program.main.ops.push(outputs.iter().fold(op, |op, slot| op.output(slot, *slot)));
    let mut options = SessionOptions::default();
    options.device = device;
    options.fetch = outputs.map(str::to_owned).into();
    let feed = BTreeMap::from_iter(inputs.iter().map(|(slot, tensor)| ((*slot).to_owned(), tensor.clone())));
    let fetched = Session::new(&program, options).unwrap().step(&feed).unwrap().fetched;
    outputs.map(|slot| fetched.iter().find(|(name, _)| *name == slot).unwrap().1.to_f64())
}

fn list(dtype: DType, values: impl ExactSizeIterator<Item = f64>) -> Tensor {
    Tensor::from_bytes(DType::Fp64, &[values.len()], values.flat_map(f64::to_le_bytes).collect())
        .unwrap()
        .cast(dtype)
}

/// Numbers below `limit`, in no order.
fn scrambled(count: usize, limit: u64) -> impl Iterator<Item = u64> {
    (0..count as u64).map(move |at| ((at * at + 7).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 20) % limit)
}

fn elementary_functions_are_accurate(device: DeviceChoice) {
    type Function = fn(f64) -> f64;
    let functions: [(&str, Function); 15] = [
        ("tan", libm::tan),
        ("asin", libm::asin),
        ("acos", libm::acos),
        ("atan", libm::atan),
        ("sinh", libm::sinh),
        ("cosh", libm::cosh),
        ("asinh", libm::asinh),
        ("acosh", |x| if x < 1.0 { f64::NAN } else { libm::acosh(x) }),
        ("atanh", libm::atanh),
        ("expm1", libm::expm1),
        ("log2", libm::log2),
        ("log10", libm::log10),
        ("round", f64::round),
        ("rint", f64::round_ties_even),
        ("trunc", f64::trunc),
    ];
    let sizes = (-1000..1020).map(|step| 2f64.powf(f64::from(step) / 8.0));
    let near_one = (1..24).flat_map(|bits| [1.0 - 0.5f64.powi(bits), 1.0 + 0.5f64.powi(bits)]);
    let special = [0.0, 2.5, 89.2, 710.2, f64::INFINITY, f64::NAN];
    let points = Vec::from_iter(sizes.chain(near_one).chain(special).flat_map(|x| [x, -x]));
    for (dtype, epsilon) in [(DType::Fp32, f32::EPSILON.into()), (DType::Fp64, f64::EPSILON)] {
        let x = list(dtype, points.iter().copied());
        for (kind, function) in functions {
            let [results] = run(device, Op::new(kind), &[("X", x.clone())], ["Out"]);
            let exact = list(dtype, x.to_f64().into_iter().map(function));
            for ((x, got), exact) in x.to_f64().into_iter().zip(results).zip(exact.to_f64()) {
                let is_near = exact.is_finite() && (got - exact).abs() <= 4.0 * epsilon * exact.abs();
                assert!(
                    got == exact || is_near || got.is_nan() && exact.is_nan(),
                    "{kind}({x:e}) in {dtype} is {got:e}, not {exact:e}"
                );
            }
        }
    }
    let powers = floats(&[4], &[0.125, 8.0, 8192.0, 32768.0]);
    assert_eq!(run(device, Op::new("log2"), &[("X", powers)], ["Out"]), [[-3.0, 3.0, 13.0, 15.0]]);
}

fn long_rows_are_ranked(device: DeviceChoice) {
    for (rows, size, count) in [(4, 50_000, 5), (3, 5_003, 50), (2, 3_001, 3_001)] {
        let values = Vec::from_iter(scrambled(rows * size, 2_000).map(|value| value as f32));
        let x = [("X", floats(&[rows, size], &values))];
        let [largest, places] =
            run(device, Op::new("top_k_v2").attr("k", count as i32), &x, ["Out", "Indices"]);
        for (number, row) in values.chunks(size).enumerate() {
            let mut order = Vec::from_iter(0..size);
            order.sort_by(|&a, &b| row[b].total_cmp(&row[a]));
            let got = largest.iter().zip(&places).skip(number * count).take(count);
            let got = got.map(|(&value, &place)| (value as f32, place as usize));
            assert!(got.eq(order[..count].iter().map(|&place| (row[place], place))), "{count} of {size}");
        }
    }
}

fn many_updates_of_one_place_combine_in_order(device: DeviceChoice) {
    let (size, count) = (700, 5_000);
    let index = Vec::from_iter(scrambled(count, 600).map(|place| place as i64));
    let updates = Vec::from_iter(scrambled(count, 1 << 30).map(|value| value as i64 - (1 << 29)));
    let inputs = [
        ("Input", ints(&[size], &vec![1; size])),
        ("Index", ints(&[count], &index)),
        ("Value", ints(&[count], &updates)),
    ];
    type Join = fn(i64, i64) -> i64;
    let joins: [(&str, Join); 3] =
        [("assign", |_, new| new), ("add", |old, new| old + new), ("amin", i64::min)];
    for (reduction, join) in joins {
        let mut expected = vec![1; size];
        for (&place, &update) in index.iter().zip(&updates) {
            expected[place as usize] = join(expected[place as usize], update);
        }
        let [got] = run(device, Op::new("put_along_axis").attr("Reduce", reduction), &inputs, ["Result"]);
        assert!(got.into_iter().map(|value| value as i64).eq(expected), "{reduction}");
    }
}

fn draws_have_their_distributions(device: DeviceChoice) {
    const COUNT: usize = 40_000;
    let share = |values: &[f64], holds: fn(f64) -> bool| {
        values.iter().filter(|&&it| holds(it)).count() as f64 / COUNT as f64
    };
    let sized = |kind: &str| Op::new(kind).attr("shape", vec![COUNT as i32]);
    let chances = [("X", floats(&[COUNT], &vec![0.25; COUNT]))];

    let [ones] = run(device, Op::new("bernoulli"), &chances, ["Out"]);
    assert!((share(&ones, |it| it == 1.0) - 0.25).abs() < 0.01 && ones.iter().all(|it| it * it == *it));
    let [whole] = run(device, sized("randint").attr("low", -2).attr("high", 3), &[], ["Out"]);
    assert!(
        (share(&whole, |it| it == -2.0) - 0.2).abs() < 0.01
            && (share(&whole, |it| it == 2.0) - 0.2).abs() < 0.01
    );
    assert!(whole.iter().all(|it| (-2.0..=2.0).contains(it)));

    // These bounds lie a hundred deviations out, as in a transformer's startup.
    let truncated = |low: f32, high: f32| {
        let op = sized("truncated_gaussian_random").attr("std", 0.02f32).attr("a", low).attr("b", high);
        run(device, op, &[], ["Out"])
    };
    let [wide] = truncated(-2.0, 2.0);
    assert!(
        (share(&wide, |it| it.abs() > 0.04) - 0.0455).abs() < 0.004 && wide.iter().all(|it| it.abs() < 0.12)
    );
    let [tail] = truncated(0.02, 0.06);
    assert!(
        (share(&tail, |it| it > 0.04) - 0.1360).abs() < 0.007
            && tail.iter().all(|it| (0.0199..0.0601).contains(it))
    );
}

#[test]
fn elementary_functions_are_within_four_epsilons_everywhere() {
    elementary_functions_are_accurate(DeviceChoice::Cpu);
}

#[test]
fn top_k_is_a_stable_sort() {
    long_rows_are_ranked(DeviceChoice::Cpu);
}

#[test]
fn a_scatter_is_a_loop_over_its_updates() {
    many_updates_of_one_place_combine_in_order(DeviceChoice::Cpu);
}

#[test]
fn random_ops_draw_what_they_say() {
    draws_have_their_distributions(DeviceChoice::Cpu);
}

#[test]
#[ignore = "needs CUDA"]
fn cuda_computes_the_same() {
    elementary_functions_are_accurate(DeviceChoice::Cuda);
    long_rows_are_ranked(DeviceChoice::Cuda);
    many_updates_of_one_place_combine_in_order(DeviceChoice::Cuda);
    draws_have_their_distributions(DeviceChoice::Cuda);
}

#[test]
fn models_that_sort_and_assign_train_like_paddle() {
    for model in ["tensors/routed", "tensors/assigned"] {
        let sandbox = Sandbox::with(model);
        let expected: Value = serde_json::from_slice(&sandbox.read("expected.json")).unwrap();
        let losses = Vec::from_iter(expected["losses"].as_array().unwrap().iter().map(number));
        let run = "run main.pdmodel --startup startup.pdmodel --weights init.safetensors --data feed.safetensors \
                   --batch-size 4 --device cpu --json";
        for (flags, tolerance) in [("", 1e-5), ("--dtype fp16 --init-scale 128", 3e-3)] {
            assert_close(
                &sandbox.run(&format!("{run} {flags}")).ok().column("loss"),
                &losses,
                tolerance,
                model,
            );
        }
    }
}
