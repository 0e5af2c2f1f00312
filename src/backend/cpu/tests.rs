//! Holds the device against the reference, on every instruction set and on several threads.

use super::{Cpu, Isa};
use crate::backend::reference::Reference;
use crate::backend::samples::{self, Case};
use crate::backend::self_test;
use crate::ir::DType;

const FLOATS: [DType; 4] = [DType::Fp32, DType::Bf16, DType::Fp16, DType::Fp64];

/// Also checks that the number of threads changes no bit of a loop's results.
fn check(cases: impl IntoIterator<Item = Case>) {
    let devices = |isa| [1, 2 + isa as usize % 2].map(|threads| Cpu::with_isa(threads, isa).unwrap());
    let mut devices: Vec<[Cpu; 2]> = Isa::available().into_iter().map(devices).collect();
    for case in cases {
        let expected = case.run(&mut Reference::default()).unwrap();
        for pair in &mut devices {
            let [alone, shared] = pair.each_mut().map(|cpu| case.run(cpu).unwrap());
            assert_eq!(case.compare(&alone, &expected), None, "{:?}: {:?}", pair[0].isa, case.steps);
            assert!(alone == shared, "threads changed the result on {:?}: {:?}", pair[0].isa, case.steps);
        }
    }
}

#[test]
fn the_self_test_passes() {
    let outcomes = self_test(&mut Cpu::new(2).unwrap()).unwrap();
    assert!(outcomes.len() > 50);
    outcomes.iter().for_each(|outcome| assert_eq!(outcome.mismatch, None, "{}", outcome.name));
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
