//! An output layer and its cross entropy run a block of rows at a time.

use std::collections::BTreeMap;

use super::{Case, UNFUSED, cpu, distance, options, waves};
use crate::build::{Builder, Init};
use crate::ir::{DType, Op, Tensor};

const ROWS: usize = 901;
const CLASSES: usize = 2503;
const RESULTS: [&str; 4] = ["loss", "x@GRAD", "weight@GRAD", "bias@GRAD"];

#[derive(Debug, Clone, Copy)]
enum Spelling {
    Classes,
    Distributions,
    /// `log_softmax`, then `nll_loss` with a weight for each class.
    TwoOps,
}

/// Every seventh class is ignored.
fn output_layer(dtype: DType, spelling: Spelling) -> Case {
    let net = Builder::new();
    let param =
        |name, shape: &[usize]| net.param(name, DType::Fp32, shape, Init::Normal(0.0, 0.5)).cast(dtype);
    let labels = net.data("labels", DType::Int64, &[ROWS as i64]);
    let logits = param("x", &[ROWS, 24]).matmul(param("weight", &[24, CLASSES])) + param("bias", &[CLASSES]);
    let logits = logits.cast(DType::Fp32);
    let label = |row: usize| if row.is_multiple_of(7) { -100.0 } else { (row * 37 % CLASSES) as f64 };
    let label = Tensor::from_values(DType::Int64, &[ROWS], (0..ROWS).map(label)).unwrap();
    let mut data = BTreeMap::from([("labels".to_owned(), label)]);
    let mut squares = |name: &str, shape: &[usize]| {
        data.insert(name.to_owned(), waves(DType::Fp32, shape));
        let roots = net.data(name, DType::Fp32, &Vec::from_iter(shape.iter().map(|&size| size as i64)));
        roots.apply(Op::new("square")).name()
    };
    let loss = match spelling {
        Spelling::Classes => logits.cross_entropy(labels, Some(-100)),
        Spelling::Distributions => {
            let op =
                Op::new("softmax_with_cross_entropy").attr("soft_label", true).input("Logits", logits.name());
            let op = op.input("Label", squares("targets", &[ROWS, CLASSES]));
            net.op(op.output("Softmax", "shares").output("Loss", "losses"));
            net.get("losses").mean()
        }
        Spelling::TwoOps => {
            let op =
                Op::new("nll_loss").input("Label", "labels").input("Weight", squares("weights", &[CLASSES]));
            logits.apply(Op::new("log_softmax")).apply(op)
        }
    };
    net.loss(loss.named("loss"));
    Case::training(net, data, &RESULTS)
}

#[test]
fn logits_are_never_whole_and_give_the_same_results() {
    for (dtype, tolerance) in [(DType::Fp32, 2e-6), (DType::Bf16, 1e-3)] {
        for spelling in [Spelling::Classes, Spelling::Distributions, Spelling::TwoOps] {
            let (case, fused) = (output_layer(dtype, spelling), options(true, false));
            let (engine, plan) = case.start(cpu(), fused).unwrap();
            let plan = engine.plan(plan);
            let fed: usize = case.feed().iter().map(|bytes| bytes.len()).sum();
            assert!(plan.memory.arena_bytes < fed + ROWS * CLASSES * dtype.size(), "{plan}");
            let [found, expected] = [fused, UNFUSED].map(|options| case.run(cpu(), options, 1).unwrap());
            for name in RESULTS {
                let error = distance(&found[name], &expected[name]);
                assert!(error < tolerance, "`{name}` is off by {error} in {dtype}, {spelling:?}");
            }
        }
    }
}
