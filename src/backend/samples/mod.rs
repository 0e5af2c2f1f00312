//! Seeded sample kernels with their data, to hold a device against the reference.

mod attention;
mod kernels;
mod loops;
mod narrow;
mod running;
mod self_test;
mod sizes;
mod suite;
#[cfg(test)]
mod tests;

use std::ops::Range;

use half::{bf16, f16};

use crate::ir::DType;
use crate::kernel::scalar::derive_key;
use crate::kernel::{BufferId, Dispatch, Kernel, Scalar, Ty, View};
pub(crate) use attention::attention;
pub(crate) use kernels::{conv, matmul, norms, pool, scatter_add};
pub(crate) use loops::{group, random_loop};
pub(crate) use self_test::{Outcome, Verdict, self_test};

/// Steps, and what their buffers hold before they run.
#[derive(Debug, Clone)]
pub(crate) struct Case {
    pub name: String,
    pub dispatches: Vec<Dispatch>,
    pub buffers: Vec<Data>,
}

/// The bytes of each buffer.
type Contents = Vec<Vec<u8>>;

#[derive(Debug, Clone)]
pub(crate) struct Data {
    pub dtype: DType,
    pub bytes: Vec<u8>,
    /// The error allowed in a result, as a share of its magnitude or of 1, whichever is more.
    pub tolerance: f64,
}

impl Case {
    /// One case that does the work of all. Its buffers are theirs, in order.
    fn joined(cases: &[Self]) -> Self {
        let mut whole = Self { name: String::new(), dispatches: Vec::new(), buffers: Vec::new() };
        for case in cases {
            let moved = |buffer: BufferId| BufferId(whole.buffers.len() + buffer.0);
            for mut dispatch in case.dispatches.iter().cloned() {
                dispatch.kernel.rename(moved);
                whole.dispatches.push(Dispatch { guard: dispatch.guard.map(moved), ..dispatch });
            }
            whole.buffers.extend_from_slice(&case.buffers);
        }
        whole
    }

    fn contents(&self) -> Contents {
        self.buffers.iter().map(|data| data.bytes.clone()).collect()
    }

    /// Other data of the same kind: each float moves on by one place, and each guard is flipped.
    fn changed_contents(&self) -> Contents {
        let mut contents = self.contents();
        for (bytes, data) in contents.iter_mut().zip(&self.buffers).filter(|(_, data)| data.dtype.is_float())
        {
            bytes.rotate_right(data.dtype.size().min(data.bytes.len()));
        }
        for BufferId(guard) in self.dispatches.iter().filter_map(|dispatch| dispatch.guard) {
            contents[guard][0] = u8::from(self.buffers[guard].bytes[0] == 0);
        }
        contents
    }

    /// The first element of the results of a run that is wrong, in words.
    pub fn compare(&self, found: &[Vec<u8>], expected: &[Vec<u8>]) -> Option<String> {
        self.buffers.iter().enumerate().filter(|(id, _)| found[*id] != expected[*id]).find_map(
            |(id, data)| {
                let [found, expected] = [found, expected].map(|all| all[id].chunks(data.dtype.size()));
                found.zip(expected).enumerate().find_map(|(index, (found, expected))| {
                    let [found, expected] = [found, expected].map(|bytes| decode(data.dtype, bytes));
                    let (x, y) = (found.to_f64(), expected.to_f64());
                    let close =
                        x == y || (y.is_finite() && (x - y).abs() <= data.tolerance * y.abs().max(1.0));
                    let agree =
                        found == expected || (data.dtype.is_float() && (close || (x.is_nan() && y.is_nan())));
                    (!agree).then(|| format!("element {index} of buffer {id} is {found:?}, not {expected:?}"))
                })
            },
        )
    }
}

pub(crate) fn decode(dtype: DType, bytes: &[u8]) -> Scalar {
    let bits = bytes.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte));
    match dtype {
        DType::Fp16 => Scalar::F32(f16::from_bits(bits as u16).to_f32()),
        DType::Bf16 => Scalar::F32(bf16::from_bits(bits as u16).to_f32()),
        DType::Fp32 => Scalar::F32(f32::from_bits(bits as u32)),
        DType::Fp64 => Scalar::F64(f64::from_bits(bits)),
        DType::Bool | DType::Uint8 | DType::Int32 | DType::Int64 => Scalar::Int(bits as i64).round(dtype),
    }
}

fn encode(dtype: DType, value: f64) -> impl Iterator<Item = u8> {
    let bits = match dtype {
        DType::Fp16 => f16::from_f32(value as f32).to_bits().into(),
        DType::Bf16 => bf16::from_f32(value as f32).to_bits().into(),
        _ => Scalar::F64(value).convert(Ty::of(dtype)).bits(),
    };
    bits.to_le_bytes().into_iter().take(dtype.size())
}

/// Draws the choices and the data of a case.
pub(crate) struct Sampler {
    seed: u64,
    draws: u64,
    pub buffers: Vec<Data>,
}

impl Sampler {
    pub fn new(seed: u64) -> Self {
        Self { seed: derive_key(seed, 0), draws: 0, buffers: Vec::new() }
    }

    pub fn within(&mut self, range: Range<usize>) -> usize {
        self.draws += 1;
        range.start + (derive_key(self.seed, self.draws) % range.len() as u64) as usize
    }

    pub fn one_in(&mut self, count: usize) -> bool {
        self.within(0..count) == 0
    }

    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.within(0..choices.len())].clone()
    }

    /// A number between -4 and 4 that uses all bits of an fp32.
    pub fn real(&mut self) -> f64 {
        self.within(0..1 << 30) as f64 / f64::from(1 << 27) - 4.0
    }

    /// A multiple of a quarter, so small that sums of products are exact in any order.
    pub fn quarter(&mut self) -> f64 {
        self.within(0..17) as f64 / 4.0 - 2.0
    }

    /// A new row-major tensor.
    pub fn tensor(&mut self, dtype: DType, shape: &[usize], mut value: impl FnMut(&mut Self) -> f64) -> View {
        let bytes = (0..shape.iter().product()).flat_map(|_: usize| encode(dtype, value(self))).collect();
        self.buffers.push(Data { dtype, bytes, tolerance: 0.0 });
        View::dense(BufferId(self.buffers.len() - 1), dtype, shape)
    }

    /// A new tensor for a result that may be off by a few roundings.
    pub fn inexact(&mut self, dtype: DType, shape: &[usize]) -> View {
        let view = self.tensor(dtype, shape, Self::real);
        self.buffers[view.buffer.0].tolerance = tolerance(dtype);
        view
    }

    pub fn finish(self, name: String, kernel: Kernel, guard: Option<BufferId>) -> Case {
        self.finish_all(name, vec![kernel], guard)
    }

    /// A case whose kernels run in turn.
    pub fn finish_all(self, name: String, kernels: Vec<Kernel>, guard: Option<BufferId>) -> Case {
        let dispatch = |kernel| Dispatch { kernel, guard, label: name.clone() };
        Case { dispatches: kernels.into_iter().map(dispatch).collect(), name, buffers: self.buffers }
    }
}

fn tolerance(dtype: DType) -> f64 {
    match dtype {
        DType::Bf16 => 8e-3,
        DType::Fp16 => 1e-3,
        DType::Fp32 => 4e-6,
        _ => 1e-13,
    }
}
