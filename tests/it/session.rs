//! Training from Rust.

use std::collections::BTreeMap;

use halfpass::{
    AddLoss, Amp, DType, DeviceChoice, ErrorKind, LossKind, LossScale, Minimize, Optimizer, OptimizerKind,
    PassManager, Program, Session, SessionOptions, Tensor,
};

use crate::support::{fixture, floats, ints};

/// Fits `w * x` to `label` in fp16, from `w` = 1.
fn session() -> Session {
    let mut program = Program::load(fixture("cli/one.json")).unwrap();
    program.outputs = vec!["y".to_owned()];
    let mut amp = Amp::new(DType::Fp16);
    amp.loss_scale = Some(LossScale::Static(128.0));
    let minimize = Minimize::new(Optimizer::new(OptimizerKind::Sgd, 0.125));
    PassManager::new().with(AddLoss::new(LossKind::Mse)).with(minimize).with(amp).run(&mut program).unwrap();
    on_cpu(&program)
}

fn on_cpu(program: &Program) -> Session {
    let mut options = SessionOptions::default();
    options.device = DeviceChoice::Cpu;
    Session::new(program, options).unwrap()
}

fn columns<const N: usize>(columns: [(&str, &[f32]); N]) -> BTreeMap<String, Tensor> {
    columns.map(|(name, values)| (name.to_owned(), floats(&[values.len(), 1], values))).into()
}

#[test]
fn a_session_steps_on_batches_of_any_size_and_then_evaluates_and_predicts() {
    let mut session = session();
    let first = session.step(&columns([("x", &[1.0]), ("label", &[3.0])])).unwrap();
    assert_eq!((first.step, first.loss, first.loss_scale, first.skipped), (0, Some(4.0), Some(128.0), false));
    let second = session.step(&columns([("x", &[1.0, 1.0]), ("label", &[3.5, 3.5])])).unwrap();
    assert_eq!((second.step, second.loss), (1, Some(4.0)));
    assert_eq!(session.export().unwrap(), columns([("w", &[2.0])]));

    let evaluation =
        session.evaluate(&columns([("x", &[1.0, 2.0, 3.0]), ("label", &[2.0, 4.0, 9.0])]), 2).unwrap();
    assert_eq!((evaluation.loss, evaluation.accuracy, evaluation.rows), (Some(3.0), None, 3));
    let predicted = session.predict(&columns([("x", &[4.0, 5.0])]), &["y"]).unwrap();
    assert_eq!(predicted[0].to_f64(), [8.0, 10.0]);
}

#[test]
fn a_refused_load_or_batch_changes_nothing() {
    let mut session = session();
    let before = session.state().unwrap();
    let refused = session.load_weights(&columns([("w", &[5.0]), ("z", &[5.0])])).unwrap_err();
    assert_eq!(refused.kind(), ErrorKind::Data);
    let refused = session.step(&columns([("x", &[1.0])])).unwrap_err();
    assert!(refused.to_string().contains("`label`"), "{refused}");
    assert_eq!(session.state().unwrap(), before);
    assert_eq!(session.step(&columns([("x", &[1.0]), ("label", &[3.0])])).unwrap().step, 0);
}

#[test]
fn a_fed_index_that_only_the_device_can_check_is_named_by_its_row_in_the_data() {
    // The rows of `x` bound the indices, so the bound is the batch size.
    let program = r#"{"format": "halfpass", "version": 1, "loss": "loss", "main": {
        "vars": [{"name": "x", "kind": "data", "dtype": "fp32", "shape": [-1, 1]},
                 {"name": "ids", "kind": "data", "dtype": "int64", "shape": [-1]}],
        "ops": [{"type": "gather", "inputs": {"X": ["x"], "Index": ["ids"]}, "outputs": {"Out": ["y"]}},
                {"type": "mean", "inputs": {"X": ["y"]}, "outputs": {"Out": ["loss"]}}]}}"#;
    let mut data = columns([("x", &[1.0; 4])]);
    data.insert("ids".to_owned(), ints(&[4], &[0, 1, 0, 2]));
    let refused = on_cpu(&Program::from_json(program).unwrap()).evaluate(&data, 2).unwrap_err().to_string();
    assert!(refused.contains("`ids` has the index 2 out of range in row 3"), "{refused}");
}
