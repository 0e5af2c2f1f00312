//! Samples of chosen sizes: those at which a GPU's kernels and libraries change their ways.

use super::running::Spread;
use super::{Case, Sampler};
use crate::ir::DType;
use crate::kernel::{
    Collective, Conv, ConvTarget, Emitter, Exchange, Expr, Kernel, Matmul, Reduce, ScatterAdd, View,
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Values {
    /// Their sums are the same in any order.
    Exact,
    /// Between -1 and 1, with all their bits in use.
    Real,
}

impl Values {
    fn input(self, sampler: &mut Sampler, dtype: DType, shape: &[usize]) -> View {
        sampler.tensor(dtype, shape, |it| if self == Self::Exact { it.quarter() } else { it.real() / 4.0 })
    }

    /// For sums of so many terms. Adding real ones in turn is off by about a tenth of what is allowed.
    fn sums(self, sampler: &mut Sampler, dtype: DType, shape: &[usize], terms: usize) -> View {
        let view = sampler.inexact(dtype, shape);
        let tolerance = &mut sampler.buffers[view.buffer.0].tolerance;
        *tolerance =
            if self == Self::Exact { 0.0 } else { *tolerance + terms as f64 * f64::from(f32::EPSILON) };
        view
    }

    fn name(self) -> &'static str {
        if self == Self::Exact { "" } else { ", of real numbers" }
    }
}

/// Rows so few and so long that several blocks share each.
pub(super) fn reduction(dtype: DType, shape: [usize; 2], axis: usize, values: Values) -> Case {
    let (mut sampler, mut emitter, mut kept) = (Sampler::new(0), Emitter::default(), shape);
    kept[axis] = 1;
    let x = Expr::load(&values.input(&mut sampler, dtype, &shape));
    let sums = values.sums(&mut sampler, DType::Fp32, &kept, shape[axis]);
    let largest = sampler.tensor(DType::Fp32, &kept, Sampler::real);
    // Without the position, every block's share would have the same maximum.
    let rising = &x + Expr::position(&shape);
    emitter.run(&shape, &[axis], &[(&sums, x.sum()), (&largest, rising.reduce(Reduce::Max))]);
    let name = format!("reduction along axis {axis} of {dtype} {shape:?}{}", values.name());
    sampler.finish_all(name, emitter.kernels, None)
}

/// More blocks than an H100 holds at once.
pub(super) fn large_grid() -> Case {
    let (mut sampler, mut emitter, shape) = (Sampler::new(0), Emitter::default(), [4051, 67]);
    let [rows, columns] =
        [[shape[0], 1], [1, shape[1]]].map(|it| sampler.tensor(DType::Fp32, &it, Sampler::real));
    emitter.map(&sampler.tensor(DType::Bf16, &shape, Sampler::real), Expr::load(&rows) * &columns);
    sampler.finish_all(format!("outer product over {shape:?}"), emitter.kernels, None)
}

/// An optimizer's guarded sweep over `count` parameters, in place.
pub(super) fn updates(count: usize) -> Case {
    let (mut sampler, mut emitter) = (Sampler::new(0), Emitter::default());
    for index in 0..count {
        let shape = [8 + index * index % 61 * 40];
        let master = sampler.tensor(DType::Fp32, &shape, Sampler::real);
        let [gradient, half] = [(); 2].map(|()| sampler.tensor(DType::Bf16, &shape, Sampler::real));
        let updated = Expr::load(&master) - Expr::load(&gradient) * 0.125;
        emitter.run(&shape, &[], &[(&master, updated.clone()), (&half, updated)]);
    }
    let guard = sampler.tensor(DType::Bool, &[], |_| 1.0).buffer;
    let bodies = emitter.kernels.iter().flat_map(Kernel::loops).cloned().collect();
    sampler.finish(format!("update of {count} parameters"), Kernel::Group(bodies), Some(guard))
}

/// `dtypes` are those of the factors and of the result.
pub(super) fn product(dtypes: [DType; 2], sides: [usize; 4], transposed: [bool; 2], values: Values) -> Case {
    let (mut sampler, [batch, m, k, n], [dtype, out_dtype]) = (Sampler::new(0), sides, dtypes);
    let [a, b] =
        [(m, k, transposed[0]), (k, n, transposed[1])].map(|(rows, columns, transposed)| match transposed {
            true => values.input(&mut sampler, dtype, &[batch, columns, rows]).permuted(&[0, 2, 1]),
            false => values.input(&mut sampler, dtype, &[batch, rows, columns]),
        });
    let out = values.sums(&mut sampler, out_dtype, &[batch, m, n], k);
    let layout = String::from_iter(transposed.map(|transposed| if transposed { 'T' } else { 'N' }));
    let name = format!("{layout} matmul of {dtype} {sides:?} into {out_dtype}{}", values.name());
    sampler.finish(name, Kernel::Matmul(Matmul { a, b, out, epilogue: None }), None)
}

/// A square filter, with the padding that keeps the image's size.
#[derive(Debug, Clone, Copy)]
pub(super) struct Layer {
    pub channels: [usize; 2],
    pub groups: usize,
    pub taps: usize,
    pub stride: usize,
}

/// The convolution and its two gradients.
pub(super) fn layer(
    dtype: DType,
    Layer { channels, groups, taps, stride }: Layer,
    values: Values,
) -> [Case; 3] {
    let (batch, height, width) = (2, 8_usize, 6_usize);
    let x = [batch, height, width, channels[0]];
    let filter = [channels[1], channels[0] / groups, taps, taps];
    let y = [batch, height.div_ceil(stride), width.div_ceil(stride), channels[1]];
    let (pixels, cells) = (y[..3].iter().product(), taps * taps);
    let targets = [
        (ConvTarget::Input, cells * channels[1] / groups),
        (ConvTarget::Filter, pixels),
        (ConvTarget::Output, cells * filter[1]),
    ];
    targets.map(|(target, terms)| {
        let mut sampler = Sampler::new(0);
        let [x, filter, y] = [(x, 0), (filter, 1), (y, 2)].map(|(shape, index)| match targets[index].0 == target {
            true => values.sums(&mut sampler, dtype, &shape, terms),
            false => values.input(&mut sampler, dtype, &shape),
        });
        let kind = if groups > 1 { "depthwise " } else { "" };
        let name = format!(
            "{kind}{taps}x{taps} convolution of {dtype} with channels {channels:?} and stride {stride}, for its {target:?}{}",
            values.name()
        );
        let (stride, padding, dilation) = ([stride; 2], [taps / 2; 2], [1; 2]);
        let conv = Conv { target, x, filter, y, stride, padding, dilation, groups };
        sampler.finish(name.to_lowercase(), Kernel::Conv(conv), None)
    })
}

/// The gradient of an embedding whose tokens are mostly padding.
pub(super) fn frequent_row(dtype: DType, values: Values) -> Case {
    let (mut sampler, count, rows, inner) = (Sampler::new(0), 2500, 50, 24);
    let index = sampler
        .tensor(DType::Int64, &[count], |it| if it.one_in(4) { it.within(0..rows) as f64 } else { 3.0 });
    let updates = values.input(&mut sampler, dtype, &[1, count, inner]);
    let out = values.sums(&mut sampler, dtype, &[1, rows, inner], count);
    let name = format!("scatter of {dtype} with one frequent row{}", values.name());
    sampler.finish(name, Kernel::ScatterAdd(ScatterAdd { index, updates, out }), None)
}

/// Between a kernel that it must wait for and one that must wait for it. Some values are NaN.
pub(super) fn collective(dtype: DType, exchange: Exchange) -> Case {
    let (mut sampler, mut emitter) = (Sampler::new(0), Emitter::default());
    let [x, input, out, y] = [(); 4]
        .map(|()| sampler.tensor(dtype, &[1001], |it| if it.one_in(50) { f64::NAN } else { it.real() }));
    emitter.map(&input, Expr::load(&x) * 2.0);
    emitter.kernels.push(Kernel::Collective(Collective { exchange, input, out: out.clone() }));
    emitter.map(&y, Expr::load(&out) * 2.0);
    sampler.finish_all(format!("collective {exchange:?} of {dtype}").to_lowercase(), emitter.kernels, None)
}

/// A load, a lookup and a store in rows of which the last begins past element 2^32.
pub(super) fn far_loops() -> (Case, Spread) {
    let shape = [5, 48];
    spread(DType::Uint8, shape, (1 << 30) + 256, |mut sampler, far| {
        let mut emitter = Emitter::default();
        let mut rows = 0..;
        let index = sampler.tensor(DType::Int64, &[7, 1], |_| f64::from(rows.next().unwrap_or(0) * 2 % 5));
        let sums = sampler.tensor(DType::Int64, &[1, shape[1]], Sampler::real);
        emitter.run(&shape, &[0], &[(&sums, Expr::load(&far).sum())]);
        emitter
            .map(&sampler.tensor(DType::Fp32, &[7, shape[1]], Sampler::real), Expr::lookup(&far, 0, &index));
        emitter.map(&far, &sampler.tensor(DType::Fp32, &shape, |it| it.within(0..100) as f64));
        sampler.finish_all("loops that reach past element 2^32".to_owned(), emitter.kernels, None)
    })
}

/// The matrices of a batch lie over 2^31 elements apart.
pub(super) fn far_product() -> (Case, Spread) {
    spread(DType::Fp16, [2, 8 * 16], (1 << 31) + 256, |mut sampler, far| {
        let a = View { shape: vec![2, 8, 16], strides: vec![far.strides[0], 16, 1], ..far };
        let [b, out] = [[2, 16, 8], [2, 8, 8]].map(|shape| sampler.tensor(a.dtype, &shape, Sampler::quarter));
        let name = "matmul with a batch stride past 2^31".to_owned();
        sampler.finish(name, Kernel::Matmul(Matmul { a, b, out, epilogue: None }), None)
    })
}

/// Builds a case on a dense matrix, for the reference, and again with its rows `stride` elements apart.
fn spread(
    dtype: DType,
    shape: [usize; 2],
    stride: usize,
    build: impl Fn(Sampler, View) -> Case,
) -> (Case, Spread) {
    let [dense, far] = [shape[1], stride].map(|stride| {
        let mut sampler = Sampler::new(0);
        let view = sampler.tensor(dtype, &shape, |it| it.within(0..16) as f64);
        build(sampler, View { strides: vec![stride, 1], ..view })
    });
    let [row_bytes, stride_bytes] = [shape[1], stride].map(|elements| elements * dtype.size());
    (dense, Spread { rows: shape[0], row_bytes, stride_bytes, dispatches: far.dispatches })
}
