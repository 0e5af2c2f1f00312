//! The cases of the self-test.

use super::running::Spread;
use super::sizes::{self, Layer, Values};
use super::{Case, attention, conv, group, matmul, narrow, norms, pool, random_loop, scatter_add};
use crate::backend::Device;
use crate::ir::DType::{self, Bf16, Fp16, Fp32, Fp64};
use crate::ir::NarrowFormat::{E2M1, E4M3, E5M2, E8M0};
use crate::kernel::{Exchange, Kernel};

/// Cases that are compiled together.
pub(super) struct Topic {
    pub name: &'static str,
    pub cases: Vec<Case>,
    pub need: Need,
}

/// What a machine must have for a topic, which is otherwise left out.
pub(super) enum Need {
    Nothing,
    Collectives,
    /// Such a topic has one case.
    Memory(Spread),
}

impl Topic {
    pub fn new(name: &'static str, cases: impl IntoIterator<Item = Case>) -> Self {
        Self { name, cases: cases.into_iter().collect(), need: Need::Nothing }
    }

    fn spread(name: &'static str, (case, spread): (Case, Spread)) -> Self {
        Self { name, cases: vec![case], need: Need::Memory(spread) }
    }
}

/// The simplest come first, since a fault in a kernel may end the process's use of a GPU.
pub(super) fn topics(device: &dyn Device) -> Vec<Topic> {
    let groups = [group(0, 4, 300), group(1, 4, 300), sizes::updates(70)];
    let passes = [norms(Fp32, 3, 8195), norms(Bf16, 1100, 20), norms(Fp16, 24, 768)];
    let reductions = [(Fp32, [1, 70_000], 1), (Fp16, [3, 20_000], 1), (Bf16, [2100, 40], 0)];
    let reductions =
        reductions.map(|(dtype, shape, axis)| sizes::reduction(dtype, shape, axis, Values::Exact));
    let frequent = [Bf16, Fp32].map(|dtype| sizes::frequent_row(dtype, Values::Exact));
    let collectives = [Exchange::Sum, Exchange::Max, Exchange::Min, Exchange::Broadcast(0)];
    let collectives =
        collectives.into_iter().flat_map(|it| [Fp32, Bf16].map(|dtype| sizes::collective(dtype, it)));
    let heads =
        [(Bf16, 150, 64, false), (Bf16, 150, 64, true), (Fp16, 70, 100, false), (Fp16, 70, 100, true)];
    let heads =
        heads.into_iter().map(|(dtype, length, features, back)| attention(dtype, length, features, back));
    let runs = device.tuning().runs_attention;
    let heads = heads.filter(|case| matches!(&case.dispatches[0].kernel, Kernel::Attention(it) if runs(it)));
    let fp8_products = [
        ([E4M3, E4M3], Bf16, [40, 32, 64]),
        ([E5M2, E4M3], Fp16, [33, 48, 16]),
        ([E4M3, E5M2], Fp32, [16, 16, 272]),
    ];
    let fp8_products = fp8_products.into_iter().filter(|_| device.tuning().multiplies_fp8);
    let mut topics = vec![
        Topic::new("loops", (0..24).map(|seed| random_loop(seed, 1500))),
        Topic::new("groups of loops", groups),
        Topic::new("rows with several passes", seeded(1, |_, dtype| norms(dtype, 5, 150)).chain(passes)),
        Topic::new("split reductions and large grids", reductions.into_iter().chain([sizes::large_grid()])),
        Topic::new("products", seeded(4, |seed, dtype| matmul(seed, dtype, 24)).chain(products())),
        Topic::new("formats below 16 bits", [E4M3, E5M2, E2M1, E8M0].map(narrow::casts)),
        Topic::new(
            "fp8 products",
            fp8_products.map(|(formats, dtype, sides)| narrow::fp8_product(formats, dtype, sides)),
        ),
        Topic::new("pooling", seeded(4, |seed, dtype| pool(seed, dtype, 6))),
        Topic::spread("64-bit indices", sizes::far_loops()),
        Topic::spread("64-bit strides of products", sizes::far_product()),
        Topic::new("scatters", seeded(1, |seed, dtype| scatter_add(seed, dtype, 12)).chain(frequent)),
        Topic { need: Need::Collectives, ..Topic::new("collectives of one rank", collectives) },
        Topic::new("fused attention", heads),
        Topic::new("odd convolutions", seeded(3, conv)),
        Topic::new("convolutions of real networks", convolutions()),
        Topic::new("sums that depend on their order", ordered_sums()),
    ];
    topics.retain(|topic| !topic.cases.is_empty());
    topics
}

/// `count` samples in each floating type.
fn seeded(count: u64, sample: impl Fn(u64, DType) -> Case + Copy) -> impl Iterator<Item = Case> {
    let firsts = (0..).step_by(4).zip([Fp32, Bf16, Fp16, Fp64]);
    firsts.flat_map(move |(first, dtype)| (first..first + count).map(move |seed| sample(seed, dtype)))
}

/// Tensor cores want sides that 8 divides, and a grid has at most 65,535 layers.
fn products() -> Vec<Case> {
    let mut cases = Vec::new();
    for (dtypes, sides) in [
        ([Bf16, Bf16], [2, 64, 128, 72]),
        ([Fp16, Fp32], [1, 136, 64, 40]),
        ([Bf16, Fp32], [2, 33, 131, 67]),
        ([Fp16, Fp16], [1, 64, 40, 257]),
    ] {
        let layouts = [[false, false], [false, true], [true, false], [true, true]];
        cases.extend(layouts.map(|transposed| sizes::product(dtypes, sides, transposed, Values::Exact)));
    }
    cases.push(sizes::product([Bf16, Bf16], [65_540, 2, 2, 1], [false, false], Values::Exact));
    cases
}

const BODY: Layer = Layer { channels: [16, 32], groups: 1, taps: 3, stride: 1 };

fn convolutions() -> impl Iterator<Item = Case> {
    let layers = [
        (Bf16, BODY),
        (Fp16, Layer { stride: 2, ..BODY }),
        (Bf16, Layer { taps: 1, ..BODY }),
        (Bf16, Layer { channels: [3, 16], taps: 7, stride: 2, ..BODY }),
        (Bf16, Layer { channels: [16, 16], groups: 16, ..BODY }),
        (Fp32, Layer { channels: [5, 5], groups: 5, stride: 2, ..BODY }),
    ];
    layers.into_iter().flat_map(|(dtype, layer)| sizes::layer(dtype, layer, Values::Exact))
}

/// Atomics would show in their repeats, and TF32 in their errors.
fn ordered_sums() -> impl Iterator<Item = Case> {
    let products =
        [Fp32, Bf16].map(|it| sizes::product([it, Fp32], [1, 16, 1024, 24], [true, false], Values::Real));
    let reductions = [([1, 70_000], 1), ([2100, 40], 0)];
    let reductions = reductions.map(|(shape, axis)| sizes::reduction(Fp32, shape, axis, Values::Real));
    let layers = [Fp32, Bf16].into_iter().flat_map(|dtype| sizes::layer(dtype, BODY, Values::Real));
    reductions.into_iter().chain(products).chain([sizes::frequent_row(Fp32, Values::Real)]).chain(layers)
}
