//! Random kernels. Each seed costs a compile, so there are few; the self-test has more.

use super::cuda;
use crate::backend::samples::{self, Case};

fn check(cases: impl Iterator<Item = Case>) {
    let mut cuda = cuda();
    for case in cases {
        let mismatch = case.mismatch(&mut cuda).unwrap_or_else(|error| panic!("{}: {error}", case.name));
        assert_eq!(mismatch, None, "{}", case.name);
    }
}

#[test]
#[ignore = "needs CUDA"]
fn large_random_loops_match_the_reference() {
    check((100..106).map(|seed| samples::random_loop(seed, 20_000)));
}

#[test]
#[ignore = "needs CUDA"]
fn random_groups_match_the_reference() {
    check((100..102).map(|seed| samples::group(seed, 10, 6000)));
}
