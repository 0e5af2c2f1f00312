//! What the table cannot judge about recurrent layers and losses: dropout, cost, long sequences and bad lengths.

use std::collections::HashSet;

use super::table::{Case, Job, cases, mismatch};
use crate::backend::cpu::Cpu;
use crate::ir::{DType, GRAD, Op, Tensor};
use crate::kernel::{Emitter, Kernel, Node};
use crate::ops::{self, Call, Lower, RandomStream};

/// Two bidirectional LSTM layers over three steps, in fp64.
fn stacked(dropout: f64) -> Case {
    let is_stacked =
        |case: &Case| case.op == "rnn" && case.attrs["mode"] == "LSTM" && case.attrs["num_layers"] == 2;
    let mut case = cases().into_iter().find(is_stacked).unwrap().in_dtype(DType::Fp64);
    case.attrs.insert("dropout_prob".to_owned(), dropout.into());
    case
}

fn tensor(dtype: DType, shape: &[usize], values: impl IntoIterator<Item = f64>) -> Tensor {
    Tensor::from_values(dtype, shape, values.into_iter()).unwrap()
}

#[test]
fn dropout_between_layers_has_one_mask_in_both_passes() {
    let case = stacked(0.5);
    let (x, mut job) = (case.forward().inputs.first("Input").unwrap().to_owned(), Job::of([&case]));
    let grad = [format!("{x}{GRAD}")];
    let slopes = job.run(&grad).unwrap().remove(0);
    assert!(mismatch(&slopes, &Job::of([&stacked(0.0)]).run(&grad).unwrap()[0], 1e-2).is_some());

    let (outputs, seeds): (Vec<String>, Vec<Tensor>) =
        case.named_seeds().into_iter().map(|(name, seed)| (name.replace(GRAD, ""), seed)).unzip();
    let start = job.feed[&x].clone();
    let mut objective = |shift: f64| -> f64 {
        job.feed.insert(x.clone(), tensor(DType::Fp64, start.shape(), start.values().map(|it| it + shift)));
        let results = job.run(&outputs).unwrap();
        results
            .iter()
            .flat_map(Tensor::values)
            .zip(seeds.iter().flat_map(Tensor::values))
            .map(|(a, b)| a * b)
            .sum()
    };
    let difference = (objective(1e-6) - objective(-1e-6)) / 2e-6;
    assert!((difference - slopes.values().sum::<f64>()).abs() < 1e-7);

    // Given a copy of the input, the gradient cannot reuse the forward op's steps.
    let mut job = Job::of([&case]);
    job.feed.insert("copy".to_owned(), start);
    job.ops[1].inputs.rename(&x, "copy");
    assert_eq!(job.run(&grad).unwrap()[0], slopes);
}

#[test]
fn dropout_scales_up_what_it_keeps() {
    // Two layers that each pass a positive input on unchanged.
    let number =
        |shape: &[usize], value: f64| tensor(DType::Fp32, shape, vec![value; shape.iter().product()]);
    let mut op =
        Op::new("rnn").input("Input", "x").input("PreState", "h").output("Out", "y").output("State", "last");
    op.inputs.set("WeightList", ["one", "zero", "one", "zero", "bias", "bias", "bias", "bias"]);
    let op =
        op.attr("mode", "RNN_RELU").attr("hidden_size", 1).attr("num_layers", 2).attr("dropout_prob", 0.25);
    let feed = [
        ("x", number(&[2, 1000, 1], 3.0)),
        ("h", number(&[2, 1000, 1], 0.0)),
        ("one", number(&[1, 1], 1.0)),
        ("zero", number(&[1, 1], 0.0)),
        ("bias", number(&[1], 0.0)),
    ];
    let job = Job { ops: vec![op], feed: feed.map(|(name, value)| (name.to_owned(), value)).into() };
    let y = job.run(&["y".to_owned()]).unwrap()[0].to_f64();
    assert!(y.iter().all(|it| [0.0, 4.0].contains(it)));
    assert!((430..570).contains(&y.iter().filter(|&&it| it == 0.0).count()));
}

fn kernels(job: &Job) -> Vec<Kernel> {
    let mut emit = Emitter::default();
    let random = RandomStream { key: emit.alloc(DType::Int64, &[]), index: 0 };
    let mut views =
        Vec::from_iter(job.feed.iter().map(|(name, it)| (name.clone(), emit.alloc(it.dtype(), it.shape()))));
    for op in &job.ops {
        let lookup = |name: &str| views.iter().find(|(own, _)| own == name).map(|(_, view)| view.clone());
        let call = Call { op, def: ops::find(&op.kind).unwrap() };
        let outputs = Lower::run(call, &mut emit, &lookup, random.clone()).unwrap();
        let outputs = Vec::from_iter(outputs.into_iter().map(|(name, view)| (name.to_owned(), view)));
        views.extend(outputs);
    }
    emit.kernels
}

#[test]
fn products_take_half_operands_and_each_is_taken_once() {
    let job = Job::of([&Case::in_dtype(&cases()[stacked(0.0).line - 1], DType::Fp16)]);
    let kernels = kernels(&job);
    let operands =
        kernels.iter().filter_map(|it| if let Kernel::Matmul(it) = it { Some(it.a.dtype) } else { None });
    // For each of four sweeps: one product a step in each pass, one for the input and three for gradients.
    assert_eq!(Vec::from_iter(operands), [DType::Fp16; 4 * (2 * 3 + 4)]);
}

/// One row of `frames` frames, in which each of 3 classes is as likely as the others.
fn even_ctc(frames: usize, labels: &[f64], lengths: [f64; 2]) -> Job {
    let feed = [
        ("Logits", tensor(DType::Fp32, &[frames, 1, 3], vec![0.5; 3 * frames])),
        ("Label", tensor(DType::Int32, &[1, labels.len()], labels.iter().copied())),
        ("LogitsLength", tensor(DType::Int64, &[1], [lengths[0]])),
        ("LabelLength", tensor(DType::Int64, &[1], [lengths[1]])),
    ];
    let op =
        feed.iter().fold(Op::new("warpctc").output("Loss", "Loss"), |op, (slot, _)| op.input(slot, *slot));
    Job { ops: vec![op], feed: feed.map(|(name, value)| (name.to_owned(), value)).into() }
}

#[test]
fn a_long_sequence_does_not_underflow_in_ctc() {
    let job = even_ctc(300, &[1.0], [300.0, 1.0]);
    let mut compiled = job.compile(Box::new(Cpu::new(1).unwrap()), true, &["Loss".to_owned()]).unwrap();
    // A path is a choice of the label's first and last frame.
    let expected = 300.0 * 3f64.ln() - (300.0 * 301.0 / 2f64).ln();
    assert!((compiled.run(&job.feed).unwrap()[0].to_f64()[0] / expected - 1.0).abs() < 1e-5);
}

#[test]
fn lengths_and_labels_out_of_range_fail_the_step() {
    let faults = [
        ([1.0, 2.0], [5.0, 2.0], "`LogitsLength`"),
        ([1.0, 2.0], [4.0, 3.0], "`LabelLength`"),
        ([1.0, 3.0], [4.0, 2.0], "`Label`"),
    ];
    for (labels, lengths, variable) in faults {
        let error = even_ctc(4, &labels, lengths).run(&["Loss".to_owned()]).unwrap_err().to_string();
        assert!(error.contains(variable) && error.contains("out of range"), "{error}");
    }
    let (case, mut job) = (stacked(0.0), Job::of([&stacked(0.0)]));
    let lengths = case.forward().inputs.first("SequenceLength").unwrap().to_owned();
    job.feed.insert(lengths, tensor(DType::Int32, &[2], [1.0, 4.0]));
    let error = job.run(&[case.named_outputs().remove(0).0]).unwrap_err().to_string();
    assert!(error.contains("index 4 out of range in row 1"), "{error}");
}

/// A GPU compiles a loop again for each set of constants.
#[test]
fn more_steps_bring_no_more_constants() {
    let constants = |job: &Job| -> HashSet<Node> {
        let kernels = kernels(job);
        let nodes = kernels.iter().flat_map(Kernel::loops).flat_map(|body| &body.nodes);
        nodes.filter(|node| matches!(node, Node::Const(_))).cloned().collect()
    };
    let ctc = |frames| constants(&even_ctc(frames, &[1.0], [1.0, 1.0])).len();
    assert_eq!(ctc(10), ctc(40));
    let recurrent = |steps| {
        let (mut job, op) = (Job::of([&stacked(0.0)]), stacked(0.0).forward());
        for (name, width) in
            [(op.inputs.get("Input")[0].clone(), 3), (format!("{}{GRAD}", op.outputs.get("Out")[0]), 4)]
        {
            job.feed.insert(name, tensor(DType::Fp64, &[steps, 2, width], vec![0.0; steps * 2 * width]));
        }
        constants(&job).len()
    };
    assert_eq!(recurrent(10), recurrent(40));
}

#[test]
fn the_mean_over_no_labels_is_zero_or_nan() {
    for (nan_if_empty, expected) in [(false, 0.0), (true, f64::NAN)] {
        let op = Op::new("nll_loss").input("X", "x").input("Label", "label").output("Out", "loss");
        let feed =
            [("x", tensor(DType::Fp32, &[1, 1], [-1.0])), ("label", tensor(DType::Int64, &[1], [-100.0]))];
        let feed = feed.map(|(name, value)| (name.to_owned(), value)).into();
        let loss = Job { ops: vec![op.attr("nan_if_empty", nan_if_empty)], feed }.run(&["loss".to_owned()]);
        assert_eq!(mismatch(&loss.unwrap()[0], &tensor(DType::Fp32, &[], [expected]), 0.0), None);
    }
}
