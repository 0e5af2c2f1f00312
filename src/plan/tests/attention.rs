//! Attention becomes one kernel however it is spelt, and gives what its ops give on the reference device.

mod cuda;

use std::collections::BTreeMap;

use super::{Case, UNFUSED, cpu, distance, options, plan, reference, tensor, waves};
use crate::backend::cpu::{Cpu, Isa};
use crate::build::{Builder, Init, Value};
use crate::ir::{DType, Op, Tensor};
use crate::kernel::{Attention, Kernel};
use crate::passes::Amp;
use crate::plan::Options;

const FUSED: Options = options(true, true);
const RESULTS: [&str; 4] = ["out", "q@GRAD", "k@GRAD", "v@GRAD"];

/// Whether, in a row of the batch, a query sees a key.
type Pattern = fn(usize, usize, usize) -> bool;

const CAUSAL: Pattern = |_, query, key| key <= query;
const PADDED: Pattern = |row, _, key| key < 17 + 9 * row;
const PADDED_IN_FRONT: Pattern = |row, query, key| (70 * row..=query).contains(&key);
const WINDOW: Pattern = |_, query, key| query.abs_diff(key) < 20;
const HOLES: Pattern = |_, query, key| key <= query && (query - key) % 3 != 1;

#[derive(Debug, Clone, Copy)]
enum Mask {
    None,
    /// Adds this to hidden scores.
    Added(Pattern, f64),
    /// Puts this in their place.
    Selected(Pattern, f64),
}

#[derive(Debug, Clone, Copy)]
struct Layer {
    dtype: DType,
    batch: usize,
    /// Of the queries, and of the keys and values.
    heads: [usize; 2],
    queries: usize,
    keys: usize,
    features: usize,
    mask: Mask,
    /// As Paddle's softmax does.
    clamps: bool,
    /// Whether a row that sees nothing gives zeros for NaN, as in PyTorch's exports.
    guards: bool,
    /// The same by a test of the scores, as `halfpass.torch` spells it. The mask must select minus infinity.
    blinds: bool,
    dropout: f64,
}

const PLAIN: Layer = Layer {
    dtype: DType::Fp32,
    batch: 2,
    heads: [2, 2],
    queries: 101,
    keys: 101,
    features: 6,
    mask: Mask::None,
    clamps: false,
    guards: false,
    blinds: false,
    dropout: 0.0,
};
const DECODER: Layer = Layer { mask: Mask::Added(CAUSAL, f64::NEG_INFINITY), ..PLAIN };

fn choose<'a>(net: &'a Builder, condition: Value<'a>, yes: Value<'a>, no: Value<'a>) -> Value<'a> {
    let name = format!("{}.or.{}", yes.name(), no.name());
    let op = Op::new("where").input("Condition", condition.name()).input("X", yes.name());
    net.op(op.input("Y", no.name()).output("Out", &name));
    net.get(&name)
}

impl Layer {
    fn case(&self) -> Case {
        let Self { dtype, batch, heads: [heads, groups], queries, keys, features, .. } = *self;
        let (net, mut data) = (Builder::new(), BTreeMap::new());
        let sizes = |shape: &[usize]| Vec::from_iter(shape.iter().map(|&size| size as i64));
        let mut feed = |name: &str, value: Tensor| {
            let input = net.data(name, value.dtype(), &sizes(value.shape()));
            data.insert(name.to_owned(), value);
            input
        };
        let expand = |shape: &[usize]| Op::new("expand_v2").attr("shape", sizes(shape));
        let param = |name, shape: &[usize]| {
            net.param(name, dtype.widened(), shape, Init::Normal(0.0, 1.0)).cast(dtype)
        };
        let shared = |name| {
            let repeated = [batch, groups, heads / groups, keys, features];
            let each = param(name, &[batch, groups, 1, keys, features]).apply(expand(&repeated));
            each.reshape(&sizes(&[batch, heads, keys, features]))
        };
        let (shape, out_shape) = ([batch, heads, queries, keys], [batch, heads, queries, features]);
        let full = |value: f64| {
            let fill = Op::new("fill_constant").attr("shape", sizes(&shape)).attr("dtype", dtype);
            net.op(fill.attr("value", value as f32).output("Out", format!("all{value}")));
            net.get(&format!("all{value}"))
        };
        let table = |dtype, pattern: Pattern, [hidden, seen]: [f64; 2]| {
            let sees = (0..batch * queries * keys)
                .map(|at| pattern(at / keys / queries, at / keys % queries, at % keys));
            let values = sees.map(|sees| if sees { seen } else { hidden });
            Tensor::from_values(dtype, &[batch, 1, queries, keys], values).unwrap()
        };

        let scores = param("q", &out_shape).matmul(shared("k").transpose(&[0, 1, 3, 2]));
        let scores = scores.apply(Op::new("scale").attr("scale", (features as f32).sqrt().recip()));
        let scores = match self.mask {
            Mask::None => scores,
            Mask::Added(pattern, low) => scores + feed("mask", table(dtype, pattern, [low, 0.0])),
            Mask::Selected(pattern, low) => {
                let sees = feed("mask", table(DType::Bool, pattern, [0.0, 1.0])).apply(expand(&shape));
                choose(&net, sees, scores, full(low))
            }
        };
        let zero = full(0.0);
        let is_blind = self.blinds.then(|| {
            let is_hidden = scores.apply(Op::new("equal").input("Y", "all-inf"));
            let all = Op::new("reduce_all").attr("dim", vec![3]).attr("keep_dim", true);
            is_hidden.apply(all).apply(expand(&shape))
        });
        let scores = is_blind.map_or(scores, |is_blind| choose(&net, is_blind, zero, scores));
        let mut shares = scores.apply(Op::new("softmax").attr("clamp", self.clamps)).named("shares");
        if let Some(is_blind) = is_blind {
            shares = choose(&net, is_blind, zero, shares);
        }
        if self.guards {
            shares = choose(&net, shares.apply(Op::new("isnan_v2")), zero, shares);
        }
        if self.dropout > 0.0 {
            shares = shares.dropout(self.dropout);
        }
        let out = shares.matmul(shared("v")).named("out").cast(dtype.widened());
        let count = out_shape.iter().product::<usize>() as f32;
        let mean = (out + feed("shift", waves(dtype.widened(), &out_shape))).tanh().mean();
        net.loss(mean.apply(Op::new("scale").attr("scale", count)));
        Case::training(net, data, &RESULTS)
    }
}

fn kernels(case: &Case) -> Vec<Attention> {
    let (engine, plan) = case.start(cpu(), FUSED).unwrap();
    let attention =
        |kernel: &Kernel| if let Kernel::Attention(it) = kernel { Some((**it).clone()) } else { None };
    engine.plan(plan).work.tasks.iter().filter_map(|task| attention(&task.kernel)).collect()
}

/// One kernel each way, with a survey of the mask if there is one, and the reference's results.
#[track_caller]
fn check(layer: Layer, devices: &[(Isa, usize)]) {
    let case = layer.case();
    let surveyed = Vec::from_iter(kernels(&case).iter().map(|kernel| kernel.mask.is_some()));
    assert_eq!(surveyed, [!matches!(layer.mask, Mask::None); 2], "{layer:?}");
    let tolerance = match layer.dtype {
        DType::Bf16 => 4e-3,
        DType::Fp16 => 5e-4,
        DType::Fp32 => 2e-6,
        _ => 1e-13,
    };
    let expected = case.run(reference(), UNFUSED, 1).unwrap();
    for &(isa, threads) in devices {
        let found = case.run(Box::new(Cpu::with_isa(threads, isa).unwrap()), FUSED, 1).unwrap();
        for name in RESULTS {
            let error = distance(&found[name], &expected[name]);
            assert!(error < tolerance, "`{name}` is off by {error} on {threads} of {isa:?}: {layer:?}");
        }
    }
}

#[test]
fn every_spelling_fuses_and_matches_the_reference() {
    let lowest = f64::from(f32::MIN);
    let layers = [
        PLAIN,
        DECODER,
        Layer { mask: Mask::Added(CAUSAL, -1e4), clamps: true, ..PLAIN },
        Layer { mask: Mask::Added(PADDED, lowest), queries: 33, ..PLAIN },
        Layer { mask: Mask::Added(WINDOW, -1e9), queries: 290, keys: 300, batch: 1, ..PLAIN },
        Layer { mask: Mask::Selected(CAUSAL, f64::NEG_INFINITY), ..PLAIN },
        Layer { mask: Mask::Selected(HOLES, lowest), queries: 280, keys: 280, batch: 1, ..PLAIN },
        Layer { guards: true, ..DECODER },
        Layer { dropout: 0.25, ..DECODER },
        Layer { heads: [6, 2], batch: 1, ..DECODER },
        Layer { heads: [3, 1], ..DECODER },
        Layer { heads: [1, 1], batch: 1, ..DECODER },
    ];
    layers.into_iter().for_each(|layer| check(layer, &[(Isa::detect(), 2)]));
}

#[test]
fn masks_that_hide_nothing_or_everything_skip_no_key() {
    // The first 70 queries of the second row see no key, and so weigh all alike, or give zeros.
    let layers = [
        Layer { mask: Mask::Added(CAUSAL, -3.0), ..PLAIN },
        Layer { mask: Mask::Added(PADDED_IN_FRONT, f64::from(f32::MIN)), ..PLAIN },
        Layer { mask: Mask::Selected(PADDED_IN_FRONT, -1e4), ..PLAIN },
        Layer { mask: Mask::Selected(PADDED_IN_FRONT, f64::NEG_INFINITY), guards: true, ..PLAIN },
        Layer { mask: Mask::Selected(PADDED_IN_FRONT, f64::NEG_INFINITY), blinds: true, ..PLAIN },
    ];
    layers.into_iter().for_each(|layer| check(layer, &[(Isa::detect(), 2)]));
}

#[test]
fn odd_sizes_match_in_every_dtype_on_every_instruction_set() {
    let devices = Vec::from_iter(Isa::available().into_iter().zip([3, 1, 2, 3].into_iter().cycle()));
    for dtype in [DType::Bf16, DType::Fp16, DType::Fp32, DType::Fp64] {
        check(Layer { dtype, queries: 17, keys: 33, features: 1, ..DECODER }, &devices);
        check(
            Layer { dtype, batch: 1, heads: [3, 3], queries: 199, keys: 131, features: 19, ..DECODER },
            &devices,
        );
        check(
            Layer { dtype, batch: 1, heads: [1, 1], queries: 40, keys: 801, features: 70, ..PLAIN },
            &devices,
        );
    }
}

#[test]
fn roundings_are_kept_so_that_few_bits_change() {
    let case = Layer { dtype: DType::Bf16, features: 16, dropout: 0.1, ..DECODER }.case();
    let [fused, unfused] = [FUSED, UNFUSED].map(|options| case.run(cpu(), options, 1).unwrap());
    for name in RESULTS {
        let changed = fused[name].values().zip(unfused[name].values()).filter(|(a, b)| a != b).count();
        assert!(100 * changed < fused[name].values().count(), "{changed} of `{name}` changed");
    }
}

#[test]
fn an_overflow_shows_where_it_is_seen_and_far_keys_are_skipped() {
    let layer = Layer { dtype: DType::Fp16, batch: 1, heads: [1, 1], queries: 400, keys: 400, ..DECODER };
    // Whether each query's result is finite, when the score of one query and key overflows.
    let finite = |query: usize, key: usize, options| {
        let mut case = layer.case();
        for (name, row, shape) in [("q", query, &[1, 1, 400, 6][..]), ("k", key, &[1, 1, 1, 400, 6])] {
            let values = Vec::from_iter((0..2400).map(|at| if at == 6 * row { 300.0 } else { 0.1 }));
            case.program.weights.insert(name.to_owned(), tensor(DType::Fp32, shape, &values));
        }
        Vec::from_iter(case.run(cpu(), options, 1).unwrap()["out"].values().step_by(6).map(f64::is_finite))
    };
    for (query, key) in [(399, 0), (399, 399), (0, 0), (200, 150)] {
        assert_eq!(finite(query, key, FUSED), Vec::from_iter((0..400).map(|row| row != query)));
    }
    assert!(!finite(3, 390, UNFUSED)[3]);
    assert_eq!(finite(3, 390, FUSED), [true; 400]);
}

#[test]
fn scores_that_are_fetched_are_whole() {
    let mut case = DECODER.case();
    case.fetch.push("shares".to_owned());
    assert_eq!(kernels(&case), []);
    case.expect_same_bits(cpu, 1, "fetched scores");
}

#[test]
fn a_decoder_takes_memory_in_proportion_to_its_length() {
    let bytes = |length: i64| {
        let net = Builder::new();
        let [ids, labels] = ["ids", "labels"].map(|name| net.data(name, DType::Int64, &[-1, length]));
        let mut x = ids.embedding(net.param("table", DType::Fp32, &[8000, 256], Init::Xavier), None);
        for layer in ["first", "second"] {
            x = x + x.layer_norm(&format!("{layer}.norm")).causal_attention(layer, 4);
        }
        net.loss(x.linear("words", 8000).cross_entropy(labels, None));
        let mut program = Case::training(net, BTreeMap::new(), &[]).program;
        Amp::new(DType::Bf16).apply(&mut program).unwrap();
        let memory = plan(&program, 1, &[]).memory;
        memory.arena_bytes + memory.constant_bytes
    };
    let (short, long) = (bytes(2048), bytes(16_384));
    assert!(short < 50_000_000 && long <= 8 * short, "{short} and {long} bytes");
}
