//! Each type of node against onnxruntime. One program must serve both batch sizes.

use std::collections::BTreeMap;

use halfpass::{
    AddLoss, Amp, DType, DeviceChoice, LossKind, Pass, Program, Session, SessionOptions, Tensor,
    append_backward,
};

use super::{assert_near, graphs};
use crate::support::Sandbox;

type Tensors = BTreeMap<String, Tensor>;

/// Calls `check` for each graph that has results.
fn for_each_graph(check: impl Fn(&str, Program, &Tensors)) {
    let sandbox = Sandbox::new();
    let graphs = Vec::from_iter(graphs().into_iter().filter(|(_, tensors)| tensors.contains_key("slope")));
    assert!(graphs.len() > 20);
    for (name, tensors) in graphs {
        sandbox.write("model.onnx", tensors["model"].bytes());
        let program =
            Program::load(sandbox.path("model.onnx")).unwrap_or_else(|error| panic!("{name}: {error}"));
        check(&name, program, &tensors);
    }
}

fn session(name: &str, program: &Program) -> Session {
    let mut options = SessionOptions::default();
    options.device = DeviceChoice::Cpu;
    Session::new(program, options).unwrap_or_else(|error| panic!("{name}: {error}"))
}

fn feed(tensors: &Tensors, batch: usize) -> Tensors {
    ["input", "ids"].map(|name| (name.to_owned(), tensors[&format!("{batch}/{name}")].clone())).into()
}

fn compare_outputs(name: &str, program: &Program, tensors: &Tensors, tolerance: f64) {
    let mut session = session(name, program);
    let outputs = Vec::from_iter(program.outputs.iter().map(String::as_str));
    for batch in [1, 3] {
        let values = session.predict(&feed(tensors, batch), &outputs);
        for (output, value) in outputs.iter().zip(values.unwrap_or_else(|error| panic!("{name}: {error}"))) {
            let (expected, what) =
                (&tensors[&format!("{batch}/{output}")], format!("{name}, {batch} rows, {output}"));
            assert_eq!((value.dtype(), value.shape()), (expected.dtype(), expected.shape()), "{what}");
            if value.dtype().is_float() {
                assert_near(&value.to_f64(), &expected.to_f64(), tolerance, &what);
            } else {
                assert_eq!(&value, expected, "{what}");
            }
        }
    }
}

#[test]
fn outputs_match_onnxruntime() {
    for_each_graph(|name, program, tensors| compare_outputs(name, &program, tensors, 1e-5));
}

#[test]
fn outputs_stay_near_in_fp16() {
    for_each_graph(|name, mut program, tensors| {
        Amp::new(DType::Fp16).run(&mut program).unwrap_or_else(|error| panic!("{name}: {error}"));
        compare_outputs(name, &program, tensors, 3e-2);
    });
}

#[test]
fn gradients_match_finite_differences_in_onnxruntime() {
    for_each_graph(|name, mut program, tensors| {
        AddLoss::new(LossKind::Mse).run(&mut program).unwrap();
        let pairs = append_backward(&mut program, "loss").unwrap_or_else(|error| panic!("{name}: {error}"));
        let update = halfpass::Optimizer::new(halfpass::OptimizerKind::Sgd, 1.0);
        halfpass::append_optimizer(&mut program, &pairs, &update).unwrap();
        let (mut session, mut batch) = (session(name, &program), feed(tensors, 3));
        let y = &tensors["3/y"];
        batch.insert("label".to_owned(), Tensor::from_f32(y.shape(), &vec![0.0; y.to_f64().len()]).unwrap());
        session.step(&batch).unwrap_or_else(|error| panic!("{name}: {error}"));
        let slope = 1.0 - session.get("gain").unwrap().to_f64()[0];
        assert_near(&[slope], &tensors["slope"].to_f64(), 2e-3, name);
    });
}

#[test]
fn every_op_remembers_its_node() {
    for_each_graph(|name, program, _| assert!(program.main.ops.iter().all(|op| op.node.is_some()), "{name}"));
}
