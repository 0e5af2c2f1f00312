//! Samples of the formats below 16 bits.

use super::{Case, Sampler};
use crate::ir::{DType, NarrowFormat};
use crate::kernel::{Emitter, Expr, Fp8Matmul, Kernel, Unary};

/// Every number of the format, the ties between them and their neighbours, to codes in bytes and back.
pub(super) fn casts(format: NarrowFormat) -> Case {
    let (mut sampler, mut emitter) = (Sampler::new(0), Emitter::default());
    let codes = 0..=(2 * format.sign() - 1).min(255) as u8;
    let numbers = Vec::from_iter(codes.clone().map(|code| format.decode(code)));
    let ties = numbers.windows(2).map(|pair| pair[0] / 2.0 + pair[1] / 2.0);
    let points = numbers.iter().copied().chain(ties).chain([f32::MAX, f32::INFINITY, f32::NAN, 0.0]);
    let mut values = Vec::from_iter(points.flat_map(|it| [it.next_down(), it, it.next_up(), -it]));
    let shape = [values.len()];
    let x = Expr::load(&sampler.tensor(DType::Fp32, &shape, |_| values.pop().unwrap_or_default().into()));
    let [rounded, bytes] = [DType::Fp32, DType::Uint8].map(|dtype| sampler.tensor(dtype, &shape, |_| 0.0));
    emitter.run(
        &shape,
        &[],
        &[(&rounded, x.unary(Unary::Narrow(format))), (&bytes, x.unary(Unary::Encode(format)))],
    );
    let mut codes = codes.map(f64::from);
    let all = sampler.tensor(DType::Uint8, &[numbers.len()], |_| codes.next().unwrap_or_default());
    emitter.map(
        &sampler.tensor(DType::Fp32, &all.shape, |_| 0.0),
        Expr::load(&all).unary(Unary::Decode(format)),
    );
    sampler.finish_all(format!("casts to and from {format}"), emitter.kernels, None)
}

/// `sides` are `m`, `n` and `k`. Its sums are exact.
pub(super) fn fp8_product(formats: [NarrowFormat; 2], dtype: DType, sides @ [m, n, k]: [usize; 3]) -> Case {
    let mut sampler = Sampler::new(0);
    let codes = [(formats[0], m), (formats[1], n)].map(|(format, lines)| {
        sampler.tensor(DType::Uint8, &[1, lines, k], |it| format.encode(it.quarter() as f32).into())
    });
    let scales = [0.75, 4.0].map(|scale| sampler.tensor(DType::Fp32, &[], |_| scale));
    let out = sampler.tensor(dtype, &[1, m, n], Sampler::real);
    let name = format!("matmul of {} and {} {sides:?} into {dtype}", formats[0], formats[1]);
    sampler.finish(name, Kernel::Fp8Matmul(Box::new(Fp8Matmul { codes, formats, scales, out })), None)
}
