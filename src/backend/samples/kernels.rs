//! Samples of the other kinds of kernel, and of the loops that networks spend their time in.

use super::loops::epilogue;
use super::{Case, Sampler};
use crate::ir::DType;
use crate::kernel::{
    Access, Affine, Conv, ConvTarget, Emitter, Expr, Kernel, Matmul, Pool, PoolAxis, PoolKind, Reduce,
    ScatterAdd,
};

/// A softmax and a layer norm of the rows of a matrix, and a batch norm of its columns.
pub(crate) fn norms(dtype: DType, rows: usize, columns: usize) -> Case {
    let (mut sampler, mut emitter, shape) = (Sampler::new(0), Emitter::default(), [rows, columns]);
    let x = Expr::load(&sampler.tensor(dtype, &shape, Sampler::real));
    let powers = (&x - x.reduce(Reduce::Max)).exp();
    let softmax = &powers * (columns as f64 / powers.sum());
    emitter.run(&shape, &[1], &[(&sampler.inexact(dtype, &shape), softmax)]);
    for (axis, statistics) in [(1, [rows, 1]), (0, [1, columns])] {
        let centred = &x - x.sum() / shape[axis] as f64;
        let variance = (&centred * &centred).sum() / shape[axis] as f64;
        let outputs = [&shape, &statistics].map(|shape| sampler.inexact(dtype, shape));
        let normalised = centred / (&variance + 0.1).sqrt();
        emitter.run(&shape, &[axis], &[(&outputs[0], normalised), (&outputs[1], variance)]);
    }
    let bodies = emitter.kernels.iter().flat_map(Kernel::loops).cloned().collect();
    sampler.finish(format!("softmax and norms of {dtype} {shape:?}"), Kernel::Group(bodies), None)
}

/// A matmul with sides up to `largest`. The two lowest bits of the seed say which operands are transposed.
pub(crate) fn matmul(seed: u64, dtype: DType, largest: usize) -> Case {
    let mut sampler = Sampler::new(seed);
    let (batch, [m, k, n]) = (sampler.pick(&[1, 1, 2]), [(); 3].map(|()| sampler.within(1..largest + 1)));
    let mut operand = |rows: usize, columns: usize, transposed: bool| {
        let (lines, len) = if transposed { (columns, rows) } else { (rows, columns) };
        let stored = [sampler.pick(&[1, batch, batch]), lines, len + sampler.pick(&[0, 0, 3])];
        let view = sampler.tensor(dtype, &stored, Sampler::quarter).sliced(2, 0, len, 1);
        let mut view = if transposed { view.permuted(&[0, 2, 1]) } else { view };
        (view.shape[0], view.strides[0]) = (batch, if stored[0] == 1 { 0 } else { view.strides[0] });
        view
    };
    let (a, b) = (operand(m, k, seed & 1 != 0), operand(k, n, seed & 2 != 0));
    let out_dtype = if dtype.is_half() && seed % 3 == 1 { DType::Fp32 } else { dtype };
    let out = sampler.tensor(out_dtype, &[batch, m, n], Sampler::real);
    let result =
        Access { buffer: out.buffer, dtype: out_dtype, at: Affine { offset: 0, strides: vec![n, 1] } };
    let epilogue = (seed % 3 == 2).then(|| epilogue(&mut sampler, [batch * m, n], result));
    let name = format!("matmul {seed} of {dtype} {:?}", [batch, m, k, n]);
    sampler.finish(name, Kernel::Matmul(Matmul { a, b, out, epilogue }), None)
}

/// Successive seeds take the three targets in turn.
pub(crate) fn conv(seed: u64, dtype: DType) -> Case {
    let mut sampler = Sampler::new(seed);
    let target = [ConvTarget::Output, ConvTarget::Input, ConvTarget::Filter][(seed % 3) as usize];
    let [taps, stride, padding, dilation, inputs] =
        [1..4, 1..3, 0..2, 1..3, 5..8].map(|range| [sampler.within(range.clone()), sampler.within(range)]);
    let outputs = [0, 1].map(|axis| {
        (inputs[axis] + 2 * padding[axis] - dilation[axis] * (taps[axis] - 1) - 1) / stride[axis] + 1
    });
    let [groups, channels, filters] = [1..3, 1..5, 1..5].map(|range| sampler.within(range));
    let [x, filter, y] = [
        [2, inputs[0], inputs[1], groups * channels],
        [groups * filters, channels, taps[0], taps[1]],
        [2, outputs[0], outputs[1], groups * filters],
    ]
    .map(|shape| sampler.tensor(dtype, &shape, Sampler::quarter));
    let conv = Conv { target, x, filter, y, stride, padding, dilation, groups };
    sampler.finish(
        format!("convolution {seed} of {dtype}, for its {target:?}").to_lowercase(),
        Kernel::Conv(conv),
        None,
    )
}

/// Up to `channels` channels. The seed's lowest bit asks for the gradient, and the next for an average.
pub(crate) fn pool(seed: u64, dtype: DType, channels: usize) -> Case {
    let mut sampler = Sampler::new(seed);
    let kind = if seed & 2 == 0 { PoolKind::Max } else { PoolKind::Average { exclusive: sampler.one_in(2) } };
    let [down, across] = [(); 2].map(|()| {
        let [inputs, size, stride, pad_before, pad_after] =
            [3..8, 1..4, 1..3, 0..2, 0..2].map(|range| sampler.within(range));
        let outputs = (inputs + pad_before + pad_after - size) / stride + 1;
        let sliding = PoolAxis::Sliding { size, stride, pad_before, pad_after };
        (inputs, outputs, if sampler.one_in(4) { PoolAxis::Adaptive } else { sliding })
    });
    let channels = sampler.within(1..channels + 1);
    let (x_shape, y_shape) = ([2, down.0, across.0, channels], [2, down.1, across.1, channels]);
    let x = sampler.tensor(
        dtype,
        &x_shape,
        |sampler| if sampler.one_in(40) { f64::NAN } else { sampler.quarter() },
    );
    let (y, x_grad) = match seed & 1 {
        0 => (sampler.inexact(dtype, &y_shape), None),
        _ => (sampler.tensor(dtype, &y_shape, Sampler::quarter), Some(sampler.inexact(dtype, &x_shape))),
    };
    let name = format!("{} {seed} of {dtype}", if x_grad.is_some() { "pooling gradient" } else { "pooling" });
    sampler.finish(name, Kernel::Pool(Pool { kind, axes: [down.2, across.2], x, y, x_grad }), None)
}

/// Rows of up to `inner` elements, with indices that repeat and that lie out of range.
pub(crate) fn scatter_add(seed: u64, dtype: DType, inner: usize) -> Case {
    let mut sampler = Sampler::new(seed);
    let [outer, count, rows, inner] = [1..3, 1..40, 1..30, 1..inner + 1].map(|range| sampler.within(range));
    let index = sampler.tensor(DType::Int64, &[count], |sampler| sampler.within(0..rows + 2) as f64 - 1.0);
    let updates = sampler.tensor(dtype, &[outer, count, inner], Sampler::quarter);
    let out = sampler.tensor(dtype, &[outer, rows, inner], Sampler::real);
    sampler.finish(
        format!("scatter {seed} of {dtype}"),
        Kernel::ScatterAdd(ScatterAdd { index, updates, out }),
        None,
    )
}
