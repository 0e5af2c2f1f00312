//! Training from Rust.

use std::collections::BTreeMap;

use halfpass::{
    AddLoss, Amp, Builder, Checkpoint, DType, Data, DeviceChoice, Error, ErrorKind, Event, LossKind,
    LossScale, Minimize, Op, Optimizer, OptimizerKind, PassManager, Program, Session, SessionOptions, Tensor,
    TrainOptions, Trainer,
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
fn accuracy_takes_the_first_of_equal_scores_and_a_row_with_a_nan_is_wrong() {
    // Classes are on the middle axis. The square roots win at 0, 2, nowhere and 1.
    let x = floats(&[2, 3, 2], &[5.0, 0.0, 5.0, 1.0, 1.0, 2.0, -1.0, 0.0, 0.0, 3.0, 0.0, 1.0]);
    let shares = floats(&[2, 3, 2], &[0.6, 0.0, 0.4, 0.1, 0.0, 0.9, 1.0, 1.0, 0.0, 0.0, 0.0, 0.0]);
    for (label, accuracy) in [(ints(&[2, 1, 2], &[0, -100, 0, 1]), 2.0 / 3.0), (shares, 0.5)] {
        let (net, sizes) = (Builder::new(), Vec::from_iter(label.shape().iter().map(|&size| size as i64)));
        let logits = net.data("x", DType::Fp32, &[2, 3, 2]).apply(Op::new("sqrt"));
        let loss = Op::new("softmax_with_cross_entropy").attr("axis", 1).input("Logits", logits.name());
        let loss = loss.input("Label", net.data("label", label.dtype(), &sizes).name());
        net.op(loss
            .attr("soft_label", label.dtype().is_float())
            .output("Softmax", "p")
            .output("Loss", "losses"));
        net.loss(net.get("losses").mean());
        let data = BTreeMap::from([("x".to_owned(), x.clone()), ("label".to_owned(), label)]);
        assert_eq!(on_cpu(&net.finish().unwrap()).evaluate(&data, 2).unwrap().accuracy, Some(accuracy));
    }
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

fn trainer(configure: impl FnOnce(&mut TrainOptions)) -> Trainer {
    let mut options = TrainOptions::default();
    configure(&mut options);
    Trainer::new(session(), options)
}

#[test]
fn a_trainer_takes_batches_of_any_size_until_its_iterator_ends_or_fails() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("run");
    let mut trainer = trainer(|options| options.checkpoint = Some(file.clone()));
    let batch = |rows: usize| Ok(columns([("x", &vec![1.0; rows]), ("label", &vec![3.0; rows])]));
    let mut rows = Vec::new();
    let report =
        trainer.run(Data::batches([3, 1].map(batch)), Some(Data::batches([2, 5].map(batch))), |event| {
            rows.extend(if let Event::Step { report, .. } = event { Some(report.rows) } else { None });
            Ok(())
        });
    let report = report.unwrap();
    assert_eq!(
        (rows, report.updates, report.stopped, report.checkpoint),
        (vec![3, 1], 2, false, Some(file.clone()))
    );
    assert_eq!(report.evaluation.map(|it| (it.rows, it.loss)), Some((7, Some(1.125 * 1.125))));

    let broken =
        Error::new(ErrorKind::Data, "the camera is off").with_source(std::io::Error::other("no power"));
    let error = trainer.run(Data::batches([batch(1), Err(broken)]), None, |_| Ok(())).unwrap_err();
    assert_eq!(std::error::Error::source(&error).unwrap().to_string(), "no power");
    assert_eq!(Checkpoint::read(file.with_extension("rescue")).unwrap().step(), 3);
}

#[test]
fn a_stopped_trainer_goes_on_in_its_next_run_and_idle_options_are_refused() {
    let data = || Data::tensors(columns([("x", &[1.0]), ("label", &[3.0])]));
    let mut trainer = trainer(|options| options.steps = Some(3));
    trainer.options.stop.store(true, std::sync::atomic::Ordering::Relaxed);
    assert!(trainer.run(data(), None, |_| Ok(())).unwrap().stopped);
    let empty = trainer.run(Data::batches([]), None, |_| Ok(())).unwrap_err();
    assert!(empty.to_string().contains("no batch"), "{empty}");
    assert_eq!(trainer.run(data(), None, |_| Ok(())).unwrap().updates, 3);
    trainer.options.steps = Some(5);
    assert_eq!(trainer.run(data(), None, |_| Ok(())).unwrap().updates, 5);

    trainer.options.eval_every = Some(2);
    let idle = trainer.run(data(), None, |_| Ok(())).unwrap_err();
    assert_eq!(Vec::from_iter(idle.settings()), ["eval_every", "eval"]);
    for data in [data(), Data::synthetic()] {
        assert!(self::trainer(|_| ()).run(data.batch_size(0), None, |_| Ok(())).is_err());
    }
}

#[test]
fn the_rate_can_be_set_between_steps_unless_the_program_has_a_schedule() {
    let (mut session, batch) = (session(), columns([("x", &[1.0]), ("label", &[3.0])]));
    session.set_lr(0.25).unwrap();
    assert_eq!(session.step(&batch).unwrap().lr, Some(0.25));
    assert_eq!(session.export().unwrap(), columns([("w", &[2.0])]));
    assert_eq!(Vec::from_iter(session.set_lr(f64::NAN).unwrap_err().settings()), ["lr"]);

    let mut optimizer = Optimizer::new(OptimizerKind::Sgd, 0.125);
    optimizer.warmup = 3;
    let mut program = Program::load(fixture("cli/one.json")).unwrap();
    PassManager::new().with(Minimize::new(optimizer)).run(&mut program).unwrap();
    assert_eq!(on_cpu(&program).set_lr(0.25).unwrap_err().kind(), ErrorKind::Setting);
}

#[test]
fn a_frozen_weight_is_exported_unrounded_unless_it_was_replaced_after_the_rewrite() {
    let mut program = Program::load(fixture("cli/one.json")).unwrap();
    program.weights = columns([("w", &[1.0001])]);
    Amp::new(DType::Bf16).apply(&mut program).unwrap();
    assert_eq!(program.weights["w"].dtype(), DType::Bf16);
    assert_eq!(on_cpu(&program).export().unwrap(), columns([("w", &[1.0001])]));
    program.weights = columns([("w", &[2.0])]);
    assert_eq!(on_cpu(&program).export().unwrap(), columns([("w", &[2.0])]));
}

#[test]
fn an_error_keeps_its_source_and_leaves_the_spelling_of_settings_to_the_front_end() {
    let missing = Program::load("no such file.json").unwrap_err();
    let source = std::error::Error::source(&missing).unwrap().downcast_ref::<std::io::Error>().unwrap();
    assert_eq!(source.kind(), std::io::ErrorKind::NotFound);

    let data = Data::tensors(columns([("x", &[1.0]), ("label", &[3.0])])).batch_size(2);
    let error = trainer(|_| ()).run(data, None, |_| Ok(())).unwrap_err();
    assert!(error.to_string().ends_with("lower `batch_size`"), "{error}");
    assert!(error.spelled(|name, _| format!("{name}=")).ends_with("lower batch_size="));
}

#[test]
fn a_trainer_and_its_reports_cross_threads() {
    fn is_sent<T: Send>() {}
    is_sent::<(Trainer, Data<'static>, Checkpoint, halfpass::AuditOptions, halfpass::AuditReport)>();
}
