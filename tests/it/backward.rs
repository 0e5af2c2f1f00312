//! Our backward pass, against Paddle's gradients and against finite differences.

use std::collections::BTreeMap;

use halfpass::{
    Builder, DType, DeviceChoice, Init, Op, Program, Session, SessionOptions, Tensor, Value, append_backward,
    read_tensors,
};

use crate::random_programs::Rng;
use crate::support::{Sandbox, fixture};

pub const RUNNABLE: [&str; 5] = ["linear", "mlp", "convbn", "seedlm", "encoder"];

pub fn on_cpu<'a>(fetch: impl IntoIterator<Item = &'a str>) -> SessionOptions {
    let mut options = SessionOptions::default();
    (options.device, options.threads) = (DeviceChoice::Cpu, 1);
    options.fetch = fetch.into_iter().map(str::to_owned).collect();
    options
}

pub fn expected(case: &str) -> serde_json::Value {
    serde_json::from_slice(&std::fs::read(fixture(&format!("paddle/{case}/expected.json"))).unwrap()).unwrap()
}

/// The forward pass, beside a startup program that also initialises the state of Paddle's optimizer.
pub fn forward_pass(case: &str) -> Program {
    let file = |name: &str| fixture(&format!("paddle/{case}/{name}.pdmodel"));
    let mut program = Program::load_with_startup(file("forward"), file("startup")).unwrap();
    program.loss = expected(case)["loss"].as_str().map(str::to_owned);
    program
}

fn tensors(case: &str, name: &str) -> BTreeMap<String, Tensor> {
    read_tensors(fixture(&format!("paddle/{case}/{name}.safetensors"))).unwrap()
}

/// Within a thousandth of a percent of the largest element, or of rounding noise where all are 0.
#[track_caller]
fn assert_gradient(ours: &[f64], theirs: &[f64], what: &str) {
    let largest = theirs.iter().fold(0.0, |largest, value| value.abs().max(largest));
    let error = ours.iter().zip(theirs).map(|(ours, theirs)| (ours - theirs).abs());
    assert_eq!(ours.len(), theirs.len(), "{what}");
    error.for_each(|error| assert!(error <= 1e-5 * largest + 1e-7, "{what} is {error} off, of {largest}"));
}

#[test]
fn gradients_of_paddles_forward_passes_are_paddles() {
    for case in RUNNABLE {
        let (mut program, grads) = (forward_pass(case), tensors(case, "grads"));
        program.weights = tensors(case, "init");
        program.weights.retain(|name, _| program.main.var(name).is_some());
        let loss = program.loss.clone().unwrap();
        let pairs = append_backward(&mut program, &loss).unwrap();
        assert_eq!(pairs.len(), grads.len(), "{case}");

        let rows = expected(case)["batch"].as_u64().unwrap() as usize;
        let mut batch = tensors(case, "feed");
        for tensor in batch.values_mut() {
            let bytes = tensor.bytes()[..tensor.bytes().len() / tensor.shape()[0] * rows].to_vec();
            *tensor =
                Tensor::from_bytes(tensor.dtype(), &[&[rows], &tensor.shape()[1..]].concat(), bytes).unwrap();
        }
        let options = on_cpu(pairs.iter().map(|pair| pair.grad.as_str()));
        for (name, ours) in Session::new(&program, options).unwrap().step(&batch).unwrap().fetched {
            assert_gradient(&ours.to_f64(), &grads[&name].to_f64(), &format!("{case}: {name}"));
        }
    }
}

#[test]
fn the_command_line_fetches_them_though_the_weights_hold_another_optimizers_state() {
    for case in RUNNABLE {
        let (expected, grads) = (expected(case), tensors(case, "grads"));
        let fetches: Vec<String> = grads.keys().map(|name| format!("--fetch {name}")).collect();
        let outcome = Sandbox::with(&format!("paddle/{case}")).run(&format!(
            "run forward.pdmodel --startup startup.pdmodel --loss {} --optimizer sgd --weights init.safetensors \
             --data feed.safetensors --batch-size {} --steps 1 --device cpu --json {}",
            expected["loss"].as_str().unwrap(),
            expected["batch"],
            fetches.join(" "),
        ));
        let outcome = outcome.ok();
        for (name, theirs) in grads {
            assert_gradient(&outcome.fetched(&name)[0], &theirs.to_f64(), &format!("{case}: {name}"));
        }
    }
}

/// Builds an fp64 network on `x`, checks its gradients by finite differences, and names the trained parameters.
fn trained_params(network: impl for<'a> FnOnce(&'a Builder, Value<'a>) -> Value<'a>) -> Vec<String> {
    const STEP: f64 = 1e-6;
    let net = Builder::new();
    net.loss(network(&net, net.data("x", DType::Fp64, &[-1, 3])).tanh().mean().named("loss"));
    let mut program = net.finish().unwrap();
    let pairs = append_backward(&mut program, "loss").unwrap();
    let batch = [("x".to_owned(), Rng::new(1).reals(&[4, 3]).cast(DType::Fp64))].into();
    let mut session = Session::new(&program, on_cpu(pairs.iter().map(|pair| pair.grad.as_str()))).unwrap();
    let state = session.state().unwrap();
    for (pair, (_, gradient)) in pairs.iter().zip(session.step(&batch).unwrap().fetched) {
        for (index, ours) in gradient.to_f64().into_iter().enumerate() {
            let [above, below] = [STEP, -STEP].map(|step| {
                let mut values = state[&pair.param].to_f64();
                values[index] += step;
                let bytes = values.into_iter().flat_map(f64::to_le_bytes).collect();
                let mut moved = state.clone();
                moved.insert(
                    pair.param.clone(),
                    Tensor::from_bytes(DType::Fp64, gradient.shape(), bytes).unwrap(),
                );
                session.load_weights(&moved).unwrap();
                session.step(&batch).unwrap().loss.unwrap()
            });
            let slope = (above - below) / (2.0 * STEP);
            assert!((ours - slope).abs() < 1e-8, "{}[{index}]: {ours} != {slope}\n{program}", pair.grad);
        }
    }
    pairs.into_iter().map(|pair| pair.param).collect()
}

fn vector<'a>(net: &'a Builder, name: &str) -> Value<'a> {
    net.param(name, DType::Fp64, &[3], Init::Uniform(0.5, 1.5))
}

#[test]
fn a_shared_weight_sums_the_gradients_of_its_uses() {
    let trained = trained_params(|_, x| x.linear("fc", 3).tanh().linear("fc", 3).tanh().linear("fc", 3));
    assert_eq!(trained, ["fc.weight", "fc.bias"]);
}

#[test]
fn gradients_pass_through_a_frozen_layer() {
    let trained = trained_params(|net, x| {
        let y = x.linear("first", 3).linear("second", 2);
        net.freeze("second.*");
        y
    });
    assert_eq!(trained, ["first.weight", "first.bias"]);
}

#[test]
fn parameters_that_do_not_reach_the_loss_get_no_gradient() {
    let trained = trained_params(|net, x| {
        vector(net, "unread");
        net.output(x.linear("side", 2));
        (x * vector(net, "behind")).detach() * vector(net, "used")
    });
    assert_eq!(trained, ["used"]);
}

#[test]
fn a_value_may_be_read_twice_by_one_op_and_again_by_others() {
    let trained = trained_params(|net, x| {
        let w = vector(net, "w");
        let y = x * w;
        y * y + y.sigmoid() / (w * w)
    });
    assert_eq!(trained, ["w"]);
}

#[test]
fn a_temporary_may_be_overwritten_in_place() {
    let trained = trained_params(|net, x| {
        let y = (x * vector(net, "a")).named("y");
        let early = y * y;
        vector(net, "b");
        net.op(Op::new("tanh").input("X", "y").output("Out", "y"));
        net.op(Op::new("elementwise_mul").input("X", "y").input("Y", "b").output("Out", "y"));
        net.op(Op::new("square").input("X", "y").output("Out", "y"));
        y - early
    });
    assert_eq!(trained, ["a", "b"]);
}

#[test]
fn a_parameter_may_be_overwritten_after_it_is_read() {
    let trained = trained_params(|net, x| {
        let w = vector(net, "w");
        let y = x * vector(net, "v") * w;
        net.op(Op::new("square").input("X", "w").output("Out", "w"));
        y * w
    });
    assert_eq!(trained, ["w", "v"]);
}

#[test]
fn a_loss_that_no_trainable_parameter_reaches_is_an_error() {
    let net = Builder::new();
    net.loss(net.data("x", DType::Fp32, &[-1, 3]).linear("fc", 1).mean().named("loss"));
    net.freeze("*");
    let error = append_backward(&mut net.finish().unwrap(), "loss").unwrap_err();
    assert!(error.to_string().contains("nothing to train"), "{error}");
}
