//! Kernels of a real model's sizes compile for every supported GPU without spilling registers.

use super::super::compiled::FULLY_EASED;
use super::super::lower::Target;
use super::super::nvrtc::options;
use super::matmuls::{DEPTHWISE, STRIDED};
use super::{Case, H100, cuda};
use crate::backend::samples;
use crate::ir::DType::{self, Bf16, Fp16, Fp32, Fp64, Int64};
use crate::kernel::{BufferId, Expr, PoolAxis, Reduce, Ty};

fn adam(case: &mut Case, size: usize) {
    let [master, first, second] = [(); 3].map(|()| case.alloc(Fp32, &[size]));
    let [scale, rate, first_power, second_power] = [(); 4].map(|()| Expr::load(&case.alloc(Fp32, &[])));
    let (gradient, half) = (Expr::load(&case.alloc(Fp16, &[size])) / scale, case.alloc(Fp16, &[size]));
    let mean = 0.9 * Expr::load(&first) + 0.1 * &gradient;
    let square = 0.999 * Expr::load(&second) + 0.001 * &gradient * &gradient;
    let step = (&mean / (1.0 - first_power)) / ((&square / (1.0 - second_power)).sqrt() + 1e-8);
    let updated = Expr::load(&master) * (1.0 - &rate * 0.01) - rate * step;
    case.run(
        &[size],
        &[],
        &[(&first, mean), (&second, square), (&master, updated.clone()), (&half, updated)],
    );
}

fn cross_entropy(case: &mut Case, shape: [usize; 2]) {
    let [logits, labels] =
        [(Bf16, shape[1]), (Int64, 1)].map(|(dtype, len)| Expr::load(&case.alloc(dtype, &[shape[0], len])));
    let (gradient, loss) = (case.alloc(Bf16, &shape), case.alloc(Fp32, &[shape[0], 1]));
    let shifted = &logits - logits.reduce(Reduce::Max);
    let (total, chosen) = (shifted.exp().sum(), Expr::coordinate(1, 2).equals(labels));
    let losses = total.log() - chosen.select(&shifted, 0.0).sum();
    case.run(&shape, &[1], &[(&gradient, shifted.exp() / total - chosen), (&loss, losses)]);
}

/// Many operands, dropout, costly functions and several reductions in one loop.
fn heavily_fused(case: &mut Case, dtype: DType, operands: usize, reduced: &[usize]) {
    let shape = [4096, 1024];
    let key = Expr::load(&case.alloc(Int64, &[]));
    let mut value = Expr::random(key, 0, &shape).lt(0.9).select(1.0, 0.0).round(dtype);
    let mut stores = Vec::new();
    for index in 0..operands {
        let x = Expr::load(&case.alloc(dtype, &shape));
        value = match index % 4 {
            0 => (value * x).erf(),
            1 => (value + x).tanh(),
            2 => value / x.exp(),
            _ if reduced.is_empty() => value.pow(x),
            _ => &value - (&value * x).sum(),
        };
        value = value.round(dtype);
        if index % 3 == 0 || index + 1 == operands {
            stores.push((case.alloc(dtype, &shape), value.clone()));
        }
    }
    case.run(&shape, reduced, &Vec::from_iter(stores.iter().map(|(view, value)| (view, value.clone()))));
}

fn model() -> Case {
    let mut case = Case::default();
    for size in [768, 10, 50257 * 768, (1 << 31) + 1] {
        adam(&mut case, size);
    }
    case.group();
    cross_entropy(&mut case, [4096, 50257]);
    cross_entropy(&mut case, [4096, 512]);
    for (shape, axis) in [([4096, 768], 1), ([1 << 18, 64], 0)] {
        let (x, y) = (case.alloc(Bf16, &shape), case.alloc(Bf16, &shape));
        case.normalise(&x, &y, &[axis]);
    }
    heavily_fused(&mut case, Bf16, 7, &[]);
    heavily_fused(&mut case, Fp32, 30, &[]);
    heavily_fused(&mut case, Fp16, 5, &[1]);
    heavily_fused(&mut case, Bf16, 4, &[0]);
    case.conv(Bf16, STRIDED);
    case.conv(Fp16, DEPTHWISE);
    case.pools(Bf16, 8, [PoolAxis::Sliding { size: 3, stride: 2, pad_before: 1, pad_after: 1 }; 2], [4, 3]);
    case.scatter(Bf16, [1, 16384, 100, 768]);
    case
}

fn compile_without_spills(sm: u32) {
    let mut case = model();
    for (dtype, features) in [(Bf16, 64), (Fp16, 128)].into_iter().filter(|_| sm >= 80) {
        let sample = samples::attention(dtype, 200, features, true);
        let (first, mut kernel) = (case.buffers.len(), sample.dispatches[0].kernel.clone());
        sample
            .buffers
            .iter()
            .for_each(|data| _ = case.alloc(data.dtype, &[data.bytes.len() / data.dtype.size()]));
        kernel.rename(|buffer| BufferId(first + buffer.0));
        case.kernels.push(kernel);
    }
    // A kernel that spills under a tighter limit ends up with this one.
    let source =
        format!("#define EASED {FULLY_EASED}\n{}", case.lowered(Target { sm, ..H100 }).unwrap().source);
    let strict = ["--warn-on-spills", "--warning-as-error"].map(|option| format!("--ptxas-options={option}"));
    let nvrtc = cuda().nvrtc;
    nvrtc.compile(&source, &[&options(sm)[..], &strict].concat()).unwrap_or_else(|error| panic!("{error}"));
}

#[test]
#[ignore = "needs CUDA"]
fn only_a_kernel_that_would_spill_is_compiled_again() {
    let (mut case, cuda) = (Case::default(), cuda());
    adam(&mut case, 1 << 20);
    // These 36 running sums take 72 registers.
    let terms = Vec::from_iter((0..8).map(|_| Expr::load(&case.alloc(Fp32, &[1 << 12, 1 << 12]))));
    let pairs = terms.iter().enumerate().flat_map(|(index, a)| terms[index..].iter().map(move |b| a * b));
    let sums =
        Vec::from_iter(pairs.map(|product| (case.alloc(Fp64, &[1 << 12, 1]), product.to(Ty::F64).sum())));
    case.run(&[1 << 12, 1 << 12], &[1], &Vec::from_iter(sums.iter().map(|(view, sum)| (view, sum.clone()))));
    let compiled = cuda.compile_kernels(&case.lowered(cuda.target).unwrap()).unwrap();
    let first = |name: &str| compiled.modules[0].function(name).unwrap().local_bytes().unwrap();
    assert!(first("loop_0") == 0 && first("loop_1") > 0);
    assert!(compiled.modules[1].function("loop_0").is_err());
    assert!(compiled.functions.iter().all(|function| function.local_bytes().unwrap() == 0));
}

#[test]
#[ignore = "needs CUDA"]
fn none_on_sm_75() {
    compile_without_spills(75);
}

#[test]
#[ignore = "needs CUDA"]
fn none_on_sm_80() {
    compile_without_spills(80);
}

#[test]
#[ignore = "needs CUDA"]
fn none_on_sm_90() {
    compile_without_spills(90);
}

#[test]
#[ignore = "needs CUDA"]
fn none_on_sm_100() {
    compile_without_spills(100);
}
