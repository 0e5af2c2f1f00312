//! Random kernels. Each seed costs a compile, so there are few; the self-test has more.

use super::super::takes_one_pass;
use super::cuda;
use crate::backend::samples::{self, Case, Data};
use crate::ir::DType::{Fp16, Fp32};
use crate::kernel::{Access, Affine, Binary, BufferId, Kernel, Node, Reduce, Store};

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

#[test]
#[ignore = "needs CUDA"]
fn a_softmax_of_an_unknown_form_takes_a_pass_for_each_reduction() {
    let mut case = samples::attention(Fp16, 70, 16, true);
    let Kernel::Attention(attention) = &mut case.dispatches[0].kernel else { unreachable!() };
    assert!(takes_one_pass(attention));
    let nodes = &mut attention.body.nodes;
    let peak = nodes.iter().position(|node| matches!(node, Node::Reduce(Reduce::Max, _))).unwrap();
    for node in nodes {
        if let Node::Binary(op @ Binary::Sub, _, right) = node
            && *right == peak
        {
            *op = Binary::Add;
        }
    }
    assert!(!takes_one_pass(attention));
    let at = Affine { offset: 0, strides: vec![70, 1, 0] };
    let to = Access { buffer: BufferId(case.buffers.len()), dtype: Fp32, at };
    attention.body.stores.push(Store { to, value: peak });
    case.buffers.push(Data { dtype: Fp32, bytes: vec![0; 2 * 70 * 4], tolerance: 0.0 });
    check([case].into_iter());
}
