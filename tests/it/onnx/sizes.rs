//! Batches of changing lengths, against programs that are translated for each length alone.

use std::collections::BTreeMap;

use halfpass::{
    AddLoss, Amp, DType, LossKind, Minimize, Optimizer, OptimizerKind, Pipeline, Program, Session,
    SessionOptions, Tensor,
};

use crate::support::{Sandbox, fixture, ints, number};

fn tokens(rows: usize, length: usize) -> [(&'static str, Tensor); 3] {
    let each = |term: fn(usize) -> usize| {
        ints(&[rows, length], &Vec::from_iter((0..rows * length).map(|at| term(at) as i64)))
    };
    [
        ("input_ids", each(|at| at * 7 % 16)),
        ("attention_mask", each(|_| 1)),
        ("label", each(|at| at * 3 % 16)),
    ]
}

fn batch(rows: usize, length: usize) -> BTreeMap<String, Tensor> {
    tokens(rows, length).map(|(name, tensor)| (name.to_owned(), tensor)).into()
}

fn read(model: &str, length: usize) -> Program {
    Program::load_with_dims(fixture(&format!("onnx/{model}/model.onnx")), &[("sequence", length)]).unwrap()
}

fn session(program: Program) -> Session {
    let mut pipeline = Pipeline::default();
    pipeline.add_loss = Some(AddLoss::new(LossKind::CrossEntropy));
    pipeline.minimize = Some(Minimize::new(Optimizer::new(OptimizerKind::Adam, 1e-2)));
    pipeline.amp = Some(Amp::new(DType::Bf16));
    let mut options = SessionOptions::default();
    (options.device, options.threads) = (halfpass::DeviceChoice::Cpu, 1);
    Session::new(&pipeline.apply(program).unwrap().0, options).unwrap()
}

#[test]
fn one_session_gives_the_bits_of_a_session_for_each_length() {
    for model in ["tiny_llama", "tiny_t5"] {
        let mut shared = session(read(model, 6));
        for (rows, length) in [(2, 9), (3, 6), (1, 2), (4, 9), (2, 40), (2, 1)] {
            let mut own = session(read(model, length));
            own.take_over(&mut shared).unwrap();
            let batch = batch(rows, length);
            assert_eq!(shared.evaluate(&batch, 3).unwrap(), own.evaluate(&batch, 3).unwrap());
            assert_eq!(shared.step(&batch).unwrap(), own.step(&batch).unwrap(), "{model} at {length}");
            assert_eq!(shared.export().unwrap(), own.export().unwrap());
        }
    }
}

#[test]
fn a_length_whose_plan_was_dropped_gives_what_it_gave() {
    let mut session = session(read("tiny_llama", 6));
    let mut losses =
        || Vec::from_iter((1..40).map(|length| session.evaluate(&batch(2, length), 2).unwrap().loss));
    assert_eq!(losses(), losses());
}

#[test]
fn a_program_that_was_edited_by_hand_keeps_its_length() {
    let mut program = read("tiny_llama", 6);
    program.main.ops.iter_mut().find(|op| op.kind == "scale").unwrap().attrs.set("scale", 3.0f32);
    let mut session = session(program);
    session.step(&batch(2, 6)).unwrap();
    assert!(
        session.step(&batch(2, 7)).unwrap_err().to_string().contains("has been edited since it was read")
    );
}

fn with_files() -> Sandbox {
    let sandbox = Sandbox::with("onnx/tiny_llama");
    for (name, rows, length) in [("short", 8, 4), ("long", 13, 11), ("test", 5, 7)] {
        sandbox.write_tensors(&format!("{name}.safetensors"), tokens(rows, length));
    }
    sandbox
}

const TRAIN: &str = "run model.onnx --add-loss cross-entropy --optimizer adam --dtype bf16 --device cpu --batch-size 4 --json";

#[test]
fn several_files_are_read_in_turn_and_evaluation_has_its_own_length() {
    let sandbox = with_files();
    let both = sandbox
        .run(&format!("{TRAIN} --data short.safetensors --data long.safetensors --eval test.safetensors"))
        .ok();
    let short = sandbox.run(&format!("{TRAIN} --data short.safetensors --save a.safetensors")).ok();
    let long = sandbox
        .run(&format!("{TRAIN} --data long.safetensors --weights a.safetensors --save b.safetensors"))
        .ok();
    assert_eq!(both.column("loss"), [short.column("loss"), long.column("loss")].concat());
    let test =
        sandbox.run(&format!("{TRAIN} --steps 0 --weights b.safetensors --eval test.safetensors")).ok();
    assert_eq!(number(&both.summary()["eval"]["loss"]), number(&test.summary()["eval"]["loss"]));
}

#[test]
fn shuffled_files_are_mixed_and_resume_exactly() {
    let (sandbox, run) =
        (with_files(), format!("{TRAIN} --data short.safetensors --data long.safetensors --shuffle"));
    let whole = sandbox.run(&format!("{run} --epochs 6 --fetch input_ids")).ok();
    let is_short = Vec::from_iter(whole.fetched("input_ids").iter().map(|ids| ids.len() == 4 * 4));
    assert!(is_short.chunks(5).all(|epoch| epoch.iter().filter(|it| **it).count() == 2), "{is_short:?}");
    assert!(is_short.chunks(5).any(|epoch| *epoch != is_short[..5]), "{is_short:?}");
    sandbox.run(&format!("{run} --steps 8 --checkpoint run.ckpt")).ok();
    let rest = sandbox.run(&format!("{run} --epochs 6 --resume run.ckpt")).ok();
    assert_eq!(rest.column("loss"), whole.column("loss")[8..]);
}

#[test]
fn a_file_that_would_be_left_out_or_lacks_a_tensor_is_refused() {
    let sandbox = with_files();
    sandbox.write_tensors("few.safetensors", tokens(3, 5));
    sandbox
        .run(&format!("{TRAIN} --data long.safetensors --data few.safetensors"))
        .exits(1, &["few.safetensors: its 3 rows"]);
    let [ids, ..] = tokens(8, 5);
    sandbox.write_tensors("other.safetensors", [("tokens", ids.1.clone())]);
    sandbox
        .run(&format!("{TRAIN} --data long.safetensors --data other.safetensors"))
        .exits(0, &["other.safetensors: it has no input"]);
    sandbox.write_tensors("ids.safetensors", [ids]);
    sandbox
        .run(&format!("{TRAIN} --data long.safetensors --data ids.safetensors"))
        .exits(2, &["`input_ids` is given twice"]);
}

#[test]
fn an_audit_takes_each_file() {
    let audit = "audit model.onnx --dtype bf16 --device cpu --data short.safetensors --data long.safetensors";
    with_files().run(audit).ok().prints(&["the data has 2 parts, of which 0 fail"]);
}
