//! Padding aligns every large matmul and changes no result.

use std::collections::BTreeMap;

use super::{Case, options, reference, waves};
use crate::backend::samples::Sampler;
use crate::build::{Builder, Init};
use crate::ir::{DType, Op, Tensor};
use crate::kernel::{Kernel, Tuning, View};
use crate::passes::Amp;
use crate::plan::{Options, Plan};

fn padded(options: Options) -> Options {
    Options { tuning: Some(Tuning { pads_from: Some(0), ..Tuning::PLAIN }), ..options }
}

/// Of matmuls that have no side of 1.
fn unaligned(plan: &Plan) -> usize {
    let is_aligned = |view: &&View| {
        let inner = if view.strides[2] == 1 { 2 } else { 1 };
        let between = if view.shape[0] > 1 { view.strides[0] } else { 0 };
        [view.offset, between, view.strides[3 - inner], view.shape[inner]].iter().all(|it| it % 8 == 0)
    };
    let matmuls = plan.work.tasks.iter().filter_map(|task| match &task.kernel {
        Kernel::Matmul(it) if it.a.dtype.is_half() && it.a.shape[1] > 1 => Some([&it.a, &it.b, &it.out]),
        _ => None,
    });
    matmuls.filter(|views| !views.iter().all(is_aligned)).count()
}

fn in_bf16(net: Builder, data: BTreeMap<String, Tensor>, fetch: &[&str]) -> Case {
    let mut case = Case::training(net, data, fetch);
    Amp::new(DType::Bf16).apply(&mut case.program).unwrap();
    case
}

/// Layers of uneven widths, with every way of reading a product between them.
fn network(seed: u64) -> Case {
    let (net, mut sampler) = (Builder::new(), Sampler::new(seed));
    let size = |sampler: &mut Sampler| sampler.pick(&[49, 51, 54, 56, 60]);
    let (rows, mut width) = (size(&mut sampler), size(&mut sampler));
    let data = BTreeMap::from([("x".to_owned(), waves(DType::Fp32, &[2, rows, width]))]);
    let mut x = net.data("x", DType::Fp32, &[2, rows as i64, width as i64]);
    for layer in 0..3 {
        width = size(&mut sampler);
        let y = x.linear(&format!("layer{layer}"), width);
        x = match sampler.within(0..7) {
            0 => y.layer_norm(&format!("norm{layer}")),
            1 => y.dropout(0.25).gelu(),
            2 => y.matmul(y.transpose(&[0, 2, 1])).softmax().matmul(y),
            3 => y.flatten().softmax().reshape(&[2, rows as i64, width as i64]),
            4 => {
                let slice = Op::new("slice").attr("axes", vec![2]).attr("starts", vec![1]);
                let name = format!("part{layer}");
                net.op(slice.attr("ends", vec![width as i32]).input("Input", y.name()).output("Out", &name));
                net.get(&name)
            }
            5 => y * y.tanh(),
            _ => y,
        };
    }
    let last = x.linear("last", width).named("last");
    net.loss(last.tanh().mean());
    in_bf16(net, data, if sampler.one_in(2) { &["last"] } else { &[] })
}

#[test]
fn every_matmul_is_aligned_and_no_value_changes() {
    for seed in 0..12 {
        let (case, plain) = (network(seed), options(seed % 4 > 0, seed % 2 == 0));
        let counts = [plain, padded(plain)].map(|options| {
            let (engine, plan) = case.start(reference(), options).unwrap();
            unaligned(engine.plan(plan))
        });
        assert!(counts[0] > 0 && counts[1] == 0, "seed {seed}: {counts:?}");
        let [found, expected] =
            [padded(plain), plain].map(|options| case.run(reference(), options, 1).unwrap());
        for (name, value) in expected {
            assert_eq!(found[&name].to_f64(), value.to_f64(), "seed {seed}: `{name}`");
        }
    }
}

#[test]
fn logits_get_wider_rows_and_no_copy() {
    let (net, [rows, classes]) = (Builder::new(), [4096, 5003]);
    let [ids, labels] = ["ids", "labels"].map(|name| net.data(name, DType::Int64, &[rows as i64]));
    let table = net.param("table", DType::Fp32, &[classes, 64], Init::Xavier);
    net.loss(ids.embedding(table, None).matmul(table.transpose(&[1, 0])).cross_entropy(labels, None));
    let zeros = || Tensor::from_values(DType::Int64, &[rows], std::iter::repeat_n(0.0, rows)).unwrap();
    let case = in_bf16(net, BTreeMap::from(["ids", "labels"].map(|name| (name.to_owned(), zeros()))), &[]);
    let tuning = Some(Tuning { pads_from: Some(1 << 28), fewest_block_bytes: 1 << 30, ..Tuning::PLAIN });
    let state = crate::plan::State::of(&case.program).unwrap();
    let work = crate::plan::lower(&state, &case.program.main, &case.feed_types(), &[], Tuning::CPU).unwrap();
    let plan = Plan::new(work, Options { tuning, ..options(true, false) });
    assert_eq!(unaligned(&plan), 0, "{plan}");
    assert!(plan.memory.arena_bytes < rows * classes * 2 * 11 / 10, "{plan}");
}
