//! Samples of fused attention. Its inner tensors get memory, which only the reference uses.

use super::{Case, Sampler};
use crate::ir::DType;
use crate::kernel::{Attention, Emitter, Expr, Kernel, Mask, Matmul, Node, Reduce, Scalar, View};

/// Causal attention over two heads, or its three gradients.
pub(crate) fn attention(dtype: DType, length: usize, features: usize, backward: bool) -> Case {
    let (mut sampler, shape) = (Sampler::new(length as u64), [2, length, length]);
    let [queries, keys, values, given] = [0.25, 1.0, 0.5, 0.0625]
        .map(|scale| sampler.tensor(dtype, &[2, length, features], |sampler| scale * sampler.quarter()));
    let [scores, weights, weight_grads, score_grads] = [(); 4].map(|()| {
        let inner = sampler.inexact(dtype, &shape);
        sampler.buffers[inner.buffer.0].tolerance = f64::INFINITY;
        inner
    });
    let mut table = |dtype, columns: usize, value: &dyn Fn(usize, usize) -> usize| {
        let mut cells = (0..length).flat_map(|row| (0..columns).map(move |column| value(row, column)));
        sampler.tensor(dtype, &[length, columns], |_| cells.next().unwrap_or(0) as f64)
    };
    let sees = table(DType::Bool, length, &|query, key| usize::from(key <= query));
    let seen = table(DType::Int32, 3, &|query, column| [0, query + 1, 1][column]);

    let score = Expr::load(&sees).select(&scores, f64::NEG_INFINITY);
    let power = (&score - score.reduce(Reduce::Max)).exp();
    let weight = (&power * (1.0 / power.sum())).round(dtype);
    let score_grad = &weight * (Expr::load(&weight_grads) - (&weight * &weight_grads).sum());
    let turned = |view: &View| view.permuted(&[0, 2, 1]);
    let matmul = |a: &View, b: &View, out: &View| Matmul {
        a: a.clone(),
        b: b.clone(),
        out: out.clone(),
        epilogue: None,
    };
    let mut result = |a: &View, b: &View| matmul(a, b, &sampler.inexact(dtype, &queries.shape));
    let (mut before, mut stores) =
        (vec![matmul(&queries, &turned(&keys), &scores)], vec![(&weights, weight)]);
    let after = if backward {
        before.push(matmul(&given, &turned(&values), &weight_grads));
        stores.push((&score_grads, score_grad));
        vec![
            result(&turned(&weights), &given),
            result(&score_grads, &keys),
            result(&turned(&score_grads), &queries),
        ]
    } else {
        vec![result(&weights, &values)]
    };

    let mut emitter = Emitter::default();
    emitter.run(&shape, &[2], &stores);
    let body = emitter.kernels[0].loops()[0].clone();
    let is_mask = |node: &Node| node.source().is_some_and(|from| from.buffer == sees.buffer);
    let (mask, neutral) = (body.nodes.iter().position(is_mask).expect("it is loaded"), Scalar::Bool(true));
    let mut plain = body.clone();
    plain.nodes[mask] = Node::Const(neutral);
    let mask = Some(Mask { keys: seen.broadcast(&[2, length, 3]), plain, neutral: vec![(mask, neutral)] });
    let name =
        format!("attention{} of {dtype} {:?}", if backward { "'s gradient" } else { "" }, queries.shape);
    sampler.finish(name, Kernel::Attention(Box::new(Attention { before, body, after, mask })), None)
}
