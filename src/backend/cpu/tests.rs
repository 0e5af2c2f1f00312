//! Holds the device against the reference, on every instruction set and on several threads.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::Barrier;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::{Cpu, Isa};
use crate::backend::reference::Reference;
use crate::backend::samples::{self, Case, Sampler};
use crate::backend::{Address, Device};
use crate::error::ErrorKind;
use crate::ir::DType;
use crate::kernel::{Binary, Emitter, Expr, Kernel, Loop, Reduce, Scalar, Unary, View};

const FLOATS: [DType; 4] = [DType::Fp32, DType::Bf16, DType::Fp16, DType::Fp64];

/// A device that shares even short executables, as it would the same dispatches within a long one.
fn sharing(threads: usize, isa: Isa) -> Cpu {
    Cpu { caller_alone: None, ..Cpu::with_isa(threads, isa).unwrap() }
}

/// Also checks that the number of threads changes no bit of a loop's results.
fn check(cases: impl IntoIterator<Item = Case>) {
    let devices = |isa| [1, 2 + isa as usize % 2].map(|threads| sharing(threads, isa));
    let mut devices: Vec<[Cpu; 2]> = Isa::available().into_iter().map(devices).collect();
    for case in cases {
        let expected = case.run(&mut Reference::default()).unwrap();
        for pair in &mut devices {
            let [alone, shared] = pair.each_mut().map(|cpu| case.run(cpu).unwrap());
            assert_eq!(case.compare(&alone, &expected), None, "{:?}: {:?}", pair[0].isa, case.dispatches);
            assert!(
                alone == shared,
                "threads changed the result on {:?}: {:?}",
                pair[0].isa,
                case.dispatches
            );
        }
    }
}

#[test]
fn small_loops_match_the_reference() {
    check((0..600).map(|seed| samples::random_loop(seed, 3000)));
}

#[test]
fn large_loops_match_the_reference() {
    check((1000..1040).map(|seed| samples::random_loop(seed, 100_000)));
}

#[test]
fn groups_match_the_reference() {
    check([samples::group(0, 300, 50), samples::group(1, 10, 50_000)]);
}

#[test]
fn norms_match_the_reference() {
    let shapes = [[70, 10], [3, 768], [17, 1100], [2, 40_000], [5000, 16]];
    check(shapes.map(|[rows, columns]| samples::norms(DType::Fp32, rows, columns)));
    check(FLOATS.map(|dtype| samples::norms(dtype, 4, 2000)));
}

#[test]
fn epilogues_match_the_reference() {
    let sides = |seed: u64| if seed.is_multiple_of(8) { 150 } else { 30 };
    check((0..60).map(|seed| samples::matmul(3 * seed + 2, FLOATS[seed as usize / 4 % 4], sides(seed))));
}

#[test]
fn pooling_and_scatters_match_the_reference() {
    for (first, dtype) in (0..).step_by(24).zip(FLOATS) {
        check((first..first + 24).map(|seed| samples::pool(seed, dtype, 150)));
        check((first..first + 4).map(|seed| samples::scatter_add(seed, dtype, 3000)));
    }
}

/// One loop over `shape` that stores each value to its view.
fn body(shape: &[usize], reduced: &[usize], stores: &[(&View, Expr)]) -> Loop {
    let mut emitter = Emitter::default();
    emitter.run(shape, reduced, stores);
    emitter.kernels[0].loops()[0].clone()
}

fn floats(bytes: &[u8]) -> Vec<f32> {
    bytes.as_chunks().0.iter().map(|&word| f32::from_le_bytes(word)).collect()
}

/// A case whose buffer 0 holds these fp32 and whose buffer 1 gets a function of them.
fn mapping(inputs: &[u32], dtype: DType, function: impl Fn(Expr) -> Expr) -> Case {
    let mut sampler = Sampler::new(0);
    let [x, y] = [DType::Fp32, dtype].map(|dtype| sampler.tensor(dtype, &[inputs.len()], |_| 0.0));
    sampler.buffers[0].bytes = inputs.iter().flat_map(|bits| bits.to_le_bytes()).collect();
    let body = body(&x.shape, &[], &[(&y, function(Expr::load(&x)))]);
    sampler.finish("mapping".into(), Kernel::Loop(body), None)
}

#[test]
fn functions_are_within_three_ulp_everywhere() {
    let edges = [0.0, 1.0, 1e-45, 88.722_83, 88.722_84, 103.9, f32::MAX, f32::INFINITY, f32::NAN];
    let edges = edges.into_iter().flat_map(|edge| [edge, -edge]);
    let near = (-20_000..20_000).map(|step| step as f32 * 2.5e-4);
    let inputs: Vec<u32> = (0..u32::MAX).step_by(65_521).chain(edges.chain(near).map(f32::to_bits)).collect();
    for op in [Unary::Exp, Unary::Log, Unary::Log1p, Unary::Tanh, Unary::Erf, Unary::Sin, Unary::Cos] {
        let case = mapping(&inputs, DType::Fp32, |x| x.unary(op));
        for isa in Isa::available() {
            let results = case.run(&mut Cpu::with_isa(1, isa).unwrap()).unwrap();
            for (x, found) in floats(&results[0]).into_iter().zip(floats(&results[1])) {
                let expected = Scalar::F32(x).unary(op).to_f64() as f32;
                let ulps = if expected.is_finite() && expected != 0.0 { 3 } else { 0 };
                let close = found.to_bits().abs_diff(expected.to_bits()) <= ulps;
                assert!(
                    close || (found.is_nan() && expected.is_nan()),
                    "{op:?}({x:e}) is {found:e} on {isa:?}"
                );
            }
        }
    }
}

#[test]
fn powers_are_within_one_ulp_and_squares_are_exact() {
    let edges = [0.0, 1.0, 2.0, 4097.0, 1e-45, f32::MAX, f32::INFINITY, f32::NAN];
    let edges = edges.into_iter().flat_map(|edge| [edge, -edge]);
    let near_one = (-500..500).map(|step| 1.0 + step as f32 * 3e-7);
    let bases: Vec<u32> =
        (0..u32::MAX).step_by(1_000_003).chain(edges.chain(near_one).map(f32::to_bits)).collect();
    let powers = [0.0, 1e-40, 0.5, 1.0, 1.7, 2.0, 3.0, 40.0, 999_999.0, 1e30, f32::INFINITY, f32::NAN];
    for power in powers.into_iter().flat_map(|power| [power, -power]) {
        // A power that is loaded, since a constant one may be simplified away.
        let mut sampler = Sampler::new(0);
        let [x, y, out] = [(); 3].map(|()| sampler.tensor(DType::Fp32, &[bases.len()], |_| power.into()));
        sampler.buffers[0].bytes = bases.iter().flat_map(|bits| bits.to_le_bytes()).collect();
        let body = body(&x.shape, &[], &[(&out, Expr::load(&x).pow(&y))]);
        let case = sampler.finish("pow".into(), Kernel::Loop(body), None);
        for isa in Isa::available() {
            let results = case.run(&mut Cpu::with_isa(1, isa).unwrap()).unwrap();
            for (x, found) in floats(&results[0]).into_iter().zip(floats(&results[2])) {
                let expected = Scalar::F32(x).binary(Binary::Pow, Scalar::F32(power)).to_f64() as f32;
                let ulps = u32::from(expected.is_finite() && expected != 0.0 && power != 2.0);
                let close = found.to_bits().abs_diff(expected.to_bits()) <= ulps;
                assert!(
                    close || (found.is_nan() && expected.is_nan()),
                    "{x:e}^{power} is {found:e} on {isa:?}"
                );
            }
        }
    }
}

#[test]
fn division_by_a_scalar_is_exact() {
    let inputs: Vec<u32> = (0..u32::MAX).step_by(1_000_003).collect();
    let divisors =
        [1024.0, -0.25, 3.0, 0.0, 2_f64.powi(127), 2_f64.powi(-126), 2_f64.powi(-130), f64::INFINITY];
    check(divisors.map(|divisor| mapping(&inputs, DType::Fp32, |x| x / divisor)));
}

#[test]
fn formulas_round_every_node() {
    check([[1, 7], [37, 19], [3, 1500]].map(|shape| {
        let mut sampler = Sampler::new(0);
        let [a, b, c, d] = [(); 4].map(|()| Expr::load(&sampler.tensor(DType::Fp32, &shape, Sampler::real)));
        let row = Expr::load(&sampler.tensor(DType::Fp32, &shape[1..], Sampler::real));
        let (first, second) = (0.9 * &a + 0.1 * &b, 0.999 * c.abs() + 0.001 * &b * &b);
        let step = &d - 0.01 * (&first / (second.sqrt() + 1e-8));
        let values = [first, second, step, (&a - &row) * &b + &c, (&b - &row - &c * &d) * &a];
        let outs = [(); 5].map(|()| sampler.tensor(DType::Fp32, &shape, |_| 0.0));
        let body = body(&shape, &[], &Vec::from_iter(outs.iter().zip(values)));
        sampler.finish("formulas".into(), Kernel::Loop(body), None)
    }));
}

#[test]
fn the_largest_magnitude_of_halves_misses_nothing() {
    for half in [DType::Fp16, DType::Bf16] {
        for shape in [[40, 3], [9, 130], [4, 5001], [1, 600_000]] {
            check([-70.0, f64::NEG_INFINITY, f64::NAN].map(|odd| {
                let (mut sampler, len) = (Sampler::new(0), shape[0] * shape[1]);
                let (mut index, odd_at) = (0, if odd.is_nan() { len } else { sampler.within(1..len) });
                let x = sampler.tensor(half, &shape, |sampler| {
                    index += 1;
                    if index == odd_at { odd } else { sampler.real() }
                });
                let out = sampler.tensor(DType::Fp32, &[shape[0], 1], |_| 0.0);
                let body = body(&shape, &[1], &[(&out, Expr::load(&x).abs().reduce(Reduce::Max))]);
                sampler.finish("magnitude".into(), Kernel::Loop(body), None)
            }));
        }
    }
}

#[test]
fn halves_round_to_nearest_even() {
    // Every bf16, with tails on and beside a tie of either type.
    let tails = [0, 0x1000, 0x3000, 0x7fff, 0x8000, 0x8001, 0xefff, 0xf000];
    let inputs: Vec<u32> =
        (0..1 << 16).map(|head: u32| head << 16 | tails[(head / 2 + head / 128) as usize % 8]).collect();
    for half in [DType::Fp16, DType::Bf16] {
        check([mapping(&inputs, half, |x| x), mapping(&inputs, DType::Fp32, |x| x.round(half))]);
    }
    let ties = mapping(&[257.0, 259.0].map(f32::to_bits), DType::Fp32, |x| x.round(DType::Bf16));
    assert_eq!(floats(&ties.run(&mut Cpu::new(1).unwrap()).unwrap()[1]), [256.0, 260.0]);
}

#[test]
fn sums_do_not_depend_on_how_axes_are_split() {
    let patterns: [([usize; 4], &[usize]); 6] = [
        ([3, 5, 7, 11], &[2, 3]),
        ([2, 9, 49, 77], &[2, 3]),
        ([3, 70, 49, 11], &[0, 1, 2, 3]),
        ([90, 70, 3, 6], &[0, 1]),
        ([30, 3, 49, 30], &[0, 2, 3]),
        ([3, 7, 11, 600], &[1, 2]),
    ];
    for (shape, reduced) in patterns {
        let mut sampler = Sampler::new(0);
        let x = Expr::load(&sampler.tensor(DType::Fp32, &shape, Sampler::real));
        let row = [0, 1, 2, 3].map(|axis| if reduced.contains(&axis) { 1 } else { shape[axis] });
        let [plain, split, other] = [(); 3].map(|()| sampler.tensor(DType::Fp32, &row, Sampler::real));
        // No two neighbouring axes of this one walk as one.
        let splitter = Expr::load(&sampler.tensor(DType::Fp32, &[1, shape[1], 1, shape[3]], Sampler::real));
        let bodies = vec![
            body(&shape, reduced, &[(&plain, x.sum())]),
            body(&shape, reduced, &[(&other, (&x * splitter - x.sum()).sum()), (&split, x.sum())]),
        ];
        assert!(bodies[0].shape.len() < bodies[1].shape.len());
        let case = sampler.finish("sums".into(), Kernel::Group(bodies), None);
        for isa in Isa::available() {
            let results = case.run(&mut sharing(2, isa)).unwrap();
            assert!(
                results[plain.buffer.0] == results[split.buffer.0],
                "{shape:?} over {reduced:?} on {isa:?}"
            );
        }
    }
}

#[test]
fn long_sums_stay_accurate() {
    for (shape, reduced) in [([1, 1 << 24], 1), ([1 << 22, 2], 0)] {
        let mut sampler = Sampler::new(0);
        let row = [1, if reduced == 0 { shape[1] } else { 1 }];
        let [x, total] = [(); 2].map(|()| sampler.tensor(DType::Fp32, &row, |_| 0.1));
        let body = body(&shape, &[reduced], &[(&total, Expr::load(&x).sum())]);
        let results =
            sampler.finish("sum".into(), Kernel::Loop(body), None).run(&mut Cpu::new(2).unwrap()).unwrap();
        assert!((floats(&results[1])[0] / shape[reduced] as f32 - 0.1).abs() < 1e-7);
    }
}

#[test]
fn bad_memory_is_an_error() {
    let mut cpu = Cpu::new(1).unwrap();
    assert_eq!(cpu.alloc(usize::MAX / 4).unwrap_err().kind(), ErrorKind::Device);
    let dispatches = mapping(&[0; 8], DType::Fp32, |x| x).dispatches;
    let region = cpu.alloc(64).unwrap();
    let at = |offset| Address { region, offset };
    assert!(cpu.write(at(61), &[0; 4]).is_err());
    assert!(
        cpu.load(&dispatches, &[at(0), at(36)]).unwrap_err().to_string().starts_with("mapping: 32 bytes")
    );
    let executable = cpu.load(&dispatches, &[at(0), at(32)]).unwrap();
    assert_eq!(cpu.profile(executable).unwrap().len(), 1);
    cpu.free(region);
    assert!(cpu.run(executable).is_err());
}

/// Counts the allocations of the threads that ask for it.
struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;
static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);

thread_local!(static COUNTED: Cell<bool> = const { Cell::new(false) });

// SAFETY: it leaves the work to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if COUNTED.get() {
            ALLOCATIONS.fetch_add(1, Relaxed);
        }
        // SAFETY: the caller's conditions are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's conditions are the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[test]
fn running_allocates_nothing() {
    let (mut cpu, both) = (sharing(2, Isa::detect()), Barrier::new(2));
    cpu.threads.run(2, &|_, _| {
        both.wait();
        COUNTED.set(true);
    });
    let dtype = DType::Bf16;
    let loops =
        [samples::group(0, 20, 20_000), samples::norms(dtype, 4000, 20), samples::matmul(2, dtype, 300)];
    let others =
        [samples::conv(0, dtype), samples::pool(1, dtype, 900), samples::scatter_add(0, dtype, 9000)];
    for case in loops.into_iter().chain(others) {
        let (executable, _) = case.load(&mut cpu).unwrap();
        let before = ALLOCATIONS.load(Relaxed);
        cpu.run(executable).unwrap();
        assert!(before > 0 && ALLOCATIONS.load(Relaxed) == before, "{}", case.name);
    }
}
