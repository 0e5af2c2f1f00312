//! The same layers on tensor cores, which round the weights before they are normalised.

use super::super::{Case, UNFUSED, cpu, distance, tensor, waves};
use super::{CAUSAL, DECODER, FUSED, HOLES, Layer, Mask, PADDED, PADDED_IN_FRONT, PLAIN, RESULTS, WINDOW};
use crate::backend::Device;
use crate::backend::cuda::{Cuda, takes_one_pass};
use crate::build::Builder;
use crate::ir::DType::{self, Bf16, Fp16, Fp32};
use crate::kernel::Kernel;
use crate::passes::Amp;

fn cuda() -> Box<dyn Device> {
    Box::new(Cuda::new(0).unwrap())
}

fn fused_kernels(layer: Layer) -> usize {
    let (engine, plan) = layer.case().start(cuda(), FUSED).unwrap();
    engine.plan(plan).work.tasks.iter().filter(|task| matches!(task.kernel, Kernel::Attention(_))).count()
}

/// Fusion must stay within a rounding or so of the ops' own results, and be as close to fp32 as they are.
#[track_caller]
fn check(layer: Layer) {
    assert_eq!(fused_kernels(layer), 2, "{layer:?}");
    let found = layer.case().run(cuda(), FUSED, 1).unwrap();
    let [unfused, exact] =
        [layer, Layer { dtype: Fp32, ..layer }].map(|layer| layer.case().run(cpu(), UNFUSED, 1).unwrap());
    let epsilon = if layer.dtype == Bf16 { 2f64.powi(-7) } else { 2f64.powi(-10) };
    for name in RESULTS {
        let apart = distance(&found[name], &unfused[name]);
        let [ours, theirs] = [&found, &unfused].map(|results| distance(&results[name], &exact[name]));
        assert!(apart < epsilon && ours < 1.1 * theirs, "`{name}`: {apart}, {ours} and {theirs}: {layer:?}");
    }
}

const fn half(dtype: DType, layer: Layer) -> Layer {
    Layer { dtype, features: 16, ..layer }
}

#[test]
fn every_spelling_takes_one_pass() {
    for mask in [Mask::None, Mask::Added(CAUSAL, -1e4), Mask::Selected(CAUSAL, f64::NEG_INFINITY)] {
        for choices in 0..8 {
            let [clamps, guards, drops] = [1, 2, 4].map(|bit| choices & bit != 0);
            let layer = Layer { mask, clamps, guards, dropout: 0.1 * f64::from(drops), ..half(Bf16, PLAIN) };
            let layer = Layer { blinds: !guards && matches!(mask, Mask::Selected(..)) && !clamps, ..layer };
            let kernels = super::kernels(&layer.case());
            assert!(kernels.len() == 2 && kernels.iter().all(takes_one_pass), "{layer:?}");
        }
    }
}

#[test]
#[ignore = "needs CUDA"]
fn a_decoder_with_shared_heads_and_dropout() {
    let layer = Layer { heads: [4, 2], batch: 1, queries: 200, keys: 200, dropout: 0.25, ..DECODER };
    check(Layer { features: 64, ..half(Bf16, layer) });
}

#[test]
#[ignore = "needs CUDA"]
fn odd_and_wide_heads_without_a_mask() {
    check(Layer { dtype: Fp16, batch: 1, queries: 70, keys: 131, features: 123, ..PLAIN });
}

#[test]
#[ignore = "needs CUDA"]
fn a_window_under_paddles_clamp() {
    let mask = Mask::Added(WINDOW, -1e4);
    check(half(Fp16, Layer { mask, clamps: true, batch: 1, queries: 290, keys: 300, ..PLAIN }));
}

#[test]
#[ignore = "needs CUDA"]
fn masks_with_holes_and_padding() {
    check(half(Bf16, Layer { mask: Mask::Selected(HOLES, -1e30), queries: 150, keys: 150, ..PLAIN }));
    check(half(Bf16, Layer { mask: Mask::Added(PADDED, -1e9), queries: 33, ..PLAIN }));
}

#[test]
#[ignore = "needs CUDA"]
fn rows_that_see_nothing_give_zeros_under_a_guard() {
    let mask = Mask::Selected(PADDED_IN_FRONT, f64::NEG_INFINITY);
    check(half(Bf16, Layer { mask, guards: true, queries: 140, keys: 140, ..PLAIN }));
    check(half(Bf16, Layer { mask, blinds: true, queries: 140, keys: 140, ..PLAIN }));
}

#[test]
#[ignore = "needs CUDA"]
fn an_overflow_shows_only_where_it_is_seen() {
    let mask = Mask::Added(CAUSAL, f64::NEG_INFINITY);
    let layer = half(Fp16, Layer { mask, batch: 1, heads: [1, 1], queries: 130, keys: 130, ..PLAIN });
    for (query, key) in [(129, 0), (129, 129), (70, 3), (3, 4), (3, 120)] {
        let mut case = layer.case();
        for (name, row, shape) in [("q", query, &[1, 1, 130, 16][..]), ("k", key, &[1, 1, 1, 130, 16])] {
            let values = Vec::from_iter((0..130 * 16).map(|at| if at == 16 * row { 300.0 } else { 0.1 }));
            case.program.weights.insert(name.to_owned(), tensor(Fp32, shape, &values));
        }
        let results = case.run(cuda(), FUSED, 1).unwrap();
        let finite = Vec::from_iter(results["out"].values().step_by(16).map(f64::is_finite));
        assert_eq!(finite, Vec::from_iter((0..130).map(|row| row != query || key > query)));
        assert_eq!(results["k@GRAD"].values().all(f64::is_finite), key > query);
    }
}

#[test]
#[ignore = "needs CUDA"]
fn heads_are_joined_by_the_kernels_that_make_them() {
    let (net, shape) = (Builder::new(), [2, 70, 48]);
    let x = net.data("x", Fp32, &shape.map(|size| size as i64));
    net.loss(x.causal_attention("layer", 3).named("out").tanh().mean());
    // The gradient of a bias would take the copy for its own loop.
    net.freeze("*.bias");
    let fetch = ["out", "layer.query.weight@GRAD", "layer.key.weight@GRAD", "layer.value.weight@GRAD"];
    let mut case = Case::training(net, [("x".to_owned(), waves(Fp32, &shape))].into(), &fetch);
    Amp::new(Bf16).apply(&mut case.program).unwrap();
    let (engine, plan) = case.start(cuda(), FUSED).unwrap();
    let plan = engine.plan(plan);
    let matmuls = plan.work.tasks.iter().filter_map(|task| match &task.kernel {
        Kernel::Attention(attention) => Some(&attention.after),
        _ => None,
    });
    assert_eq!(matmuls.flatten().filter(|matmul| matmul.epilogue.is_some()).count(), 4, "{plan}");
    let (found, expected) = (case.run(cuda(), FUSED, 1).unwrap(), case.run(cpu(), UNFUSED, 1).unwrap());
    for name in fetch {
        assert!(distance(&found[name], &expected[name]) < 2f64.powi(-7), "`{name}`");
    }
}

#[test]
#[ignore = "needs CUDA"]
fn what_tensor_cores_cannot_hold_is_left_unfused() {
    let small = Layer { queries: 16, keys: 32, batch: 1, ..PLAIN };
    assert_eq!(fused_kernels(small), 0);
    assert_eq!(fused_kernels(Layer { dtype: Bf16, features: 136, ..small }), 0);
}
