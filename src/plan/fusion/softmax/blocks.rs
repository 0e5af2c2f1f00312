//! Spells a chain of one matrix as plain kernels, for one block of rows after another.

use crate::collections::HashMap;
use crate::kernel::{Attention, Emitter, Expr, Extent, Kernel, Loop, Matmul, View};
use crate::plan::fusion::splice::as_epilogue;
use crate::plan::prune::tidy;

/// A block has about as many rows as the layer has inputs, within these, unless the device asks for more. Each
/// block also costs a sweep over the weight's gradient.
const FEWEST_ROWS: usize = 256;
const MOST_ROWS: usize = 2048;

/// A block's share of a result must lie in one piece.
pub(super) fn can_unroll(chain: &Attention) -> bool {
    chain.after.iter().all(|matmul| chain.extents(matmul)[2] != Extent::Queries)
}

pub(super) fn unroll(chain: &Attention, fewest_bytes: usize, emit: &mut Emitter) {
    let [_, rows, columns] = chain.shape();
    let axes = &chain.body.shape[..chain.body.shape.len() - 1];
    // Blocks are cut along one of the loop's axes, and take the later ones whole.
    let most = block_rows(chain, fewest_bytes);
    let inner = |axis: usize| axes[axis + 1..].iter().product::<usize>();
    let cut = (0..axes.len()).find(|&axis| inner(axis) <= most).unwrap_or(0);
    let step = axes[cut].div_ceil(axes[cut].div_ceil(most / inner(cut)));
    let mut totals: Vec<Option<View>> = vec![None; chain.after.len()];
    let mut first = 0;
    while first < rows {
        let mut shape = chain.body.shape.clone();
        shape[..cut].fill(1);
        shape[cut] = step.min(axes[cut] - first / inner(cut) % axes[cut]);
        let count = shape[cut] * inner(cut);
        let wide = chain.before.iter().map(|it| (it.out.buffer, it.out.dtype));
        let wide = wide.chain(chain.inner_stores().map(|to| (to.buffer, to.dtype)));
        let block: HashMap<_, View> =
            wide.map(|(it, dtype)| (it, emit.alloc(dtype, &[1, count, columns]))).collect();
        let part = |view: &View, axis: usize| match block.get(&view.buffer) {
            Some(own) if view.strides[2] == 1 => own.clone(),
            Some(own) => own.permuted(&[0, 2, 1]),
            None => view.sliced(axis, first, count, 1),
        };

        for Matmul { a, b, out, .. } in &chain.before {
            emit.kernels.push(Kernel::Matmul(Matmul {
                a: part(a, 1),
                b: b.clone(),
                out: part(out, 1),
                epilogue: None,
            }));
        }
        let mut body = Loop { shape, ..chain.body.clone() };
        body.affines_mut().for_each(|at| at.offset = at.locate(&chain.body.shape, first * columns));
        for access in body.accesses_mut() {
            if let Some(own) = block.get(&access.buffer) {
                (access.buffer, access.at.offset) = (own.buffer, 0);
            }
        }
        tidy(&mut body);
        emit.kernels.push(Kernel::Loop(body));
        for (matmul @ Matmul { a, b, out, .. }, total) in chain.after.iter().zip(&mut totals) {
            if chain.extents(matmul)[1] == Extent::Queries {
                let last = (first + count == rows).then_some(out);
                *total = Some(add_product(emit, [part(a, 2), part(b, 1)], total.take(), last));
            } else {
                let (a, b, out) = (part(a, 1), b.clone(), part(out, 1));
                emit.kernels.push(Kernel::Matmul(Matmul { a, b, out, epilogue: None }));
            }
        }
        first += count;
    }
}

/// All rows are one block if the sums that would be carried between blocks take more room than blocks save.
fn block_rows(chain: &Attention, fewest_bytes: usize) -> usize {
    let [_, rows, columns] = chain.shape();
    let row_bytes: usize = chain.before.iter().map(|matmul| columns * matmul.out.dtype.size()).sum();
    let most = chain.before[0].a.shape[2].clamp(FEWEST_ROWS, MOST_ROWS).max(fewest_bytes / row_bytes);
    let sums = chain.after.iter().filter(|matmul| chain.extents(matmul)[1] == Extent::Queries);
    let carried: usize =
        sums.map(|it| it.out.len() * (2 * it.a.dtype.widened().size() - it.out.dtype.size())).sum();
    if most * row_bytes + carried < rows * row_bytes * 3 / 4 { most } else { rows }
}

/// Adds `a x b` to the `total` of earlier blocks, and returns the new one, which is rounded only into `last`.
fn add_product(emit: &mut Emitter, [a, b]: [View; 2], total: Option<View>, last: Option<&View>) -> View {
    let (dtype, shape) = (a.dtype.widened(), [1, a.shape[1], b.shape[2]]);
    let sum = last.cloned().unwrap_or_else(|| emit.alloc(dtype, &shape));
    let Some(total) = total else {
        emit.kernels.push(Kernel::Matmul(Matmul { a, b, out: sum.clone(), epilogue: None }));
        return sum;
    };
    let out = emit.alloc(dtype, &shape);
    emit.map(&sum, Expr::load(&total) + &out);
    // As a loop of its own it would join those of the other blocks, and keep all their products alive.
    let epilogue = emit.kernels.pop().and_then(|add| as_epilogue(&add.loops()[0], &out));
    assert!(epilogue.is_some(), "a sum of two dense matrices is an epilogue");
    emit.kernels.push(Kernel::Matmul(Matmul { a, b, out, epilogue }));
    sum
}
