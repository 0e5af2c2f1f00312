//! Seeded sample kernels with their data, to hold a device against the reference.

mod kernels;
mod loops;

use std::ops::Range;

use half::{bf16, f16};

use super::reference::Reference;
use super::{Address, Device, ExecutableId};
use crate::error::Result;
use crate::ir::DType;
use crate::kernel::scalar::derive_key;
use crate::kernel::{BufferId, Dispatch, Kernel, Scalar, Ty, View};
pub(crate) use kernels::{conv, matmul, norms, pool, scatter_add};
pub(crate) use loops::{group, random_loop};

const FLOATS: [DType; 4] = [DType::Fp32, DType::Bf16, DType::Fp16, DType::Fp64];

/// How one case of the self-test went.
#[derive(Debug, Clone)]
pub(crate) struct Outcome {
    pub name: String,
    /// The first difference from the reference.
    pub mismatch: Option<String>,
}

/// Checks every kind of kernel against the reference. An error means that the device could not run one.
pub(crate) fn self_test(device: &mut dyn Device) -> Result<Vec<Outcome>> {
    let mut cases: Vec<Case> = (0..24).map(|seed| random_loop(seed, 1500)).collect();
    cases.extend((0..2).map(|seed| group(seed, 4, 300)));
    for (seed, dtype) in (0..).step_by(4).zip(FLOATS) {
        cases.push(norms(dtype, 5, 150));
        cases.extend((seed..seed + 4).map(|seed| matmul(seed, dtype, 24)));
        cases.extend((seed..seed + 3).map(|seed| conv(seed, dtype)));
        cases.extend((seed..seed + 4).map(|seed| pool(seed, dtype, 6)));
        cases.push(scatter_add(seed, dtype, 12));
    }
    let outcome = |case: Case| {
        let mismatch = case.mismatch(device).map_err(|error| error.context(&case.name))?;
        Ok(Outcome { name: case.name, mismatch })
    };
    cases.into_iter().map(outcome).collect()
}

/// Steps, and what their buffers hold before they run.
#[derive(Debug, Clone)]
pub(crate) struct Case {
    pub name: String,
    pub dispatches: Vec<Dispatch>,
    pub buffers: Vec<Data>,
}

#[derive(Debug, Clone)]
pub(crate) struct Data {
    pub dtype: DType,
    pub bytes: Vec<u8>,
    /// The error allowed in a result, as a share of its magnitude or of 1, whichever is more.
    pub tolerance: f64,
}

impl Case {
    /// Puts each buffer in a region of its own.
    pub fn load(&self, device: &mut dyn Device) -> Result<(ExecutableId, Vec<Address>)> {
        let mut addresses = Vec::new();
        for data in &self.buffers {
            addresses.push(Address { region: device.alloc(data.bytes.len())?, offset: 0 });
            device.write(addresses[addresses.len() - 1], &data.bytes)?;
        }
        Ok((device.load(&self.dispatches, &addresses)?, addresses))
    }

    /// What each buffer holds after one run.
    pub fn run(&self, device: &mut dyn Device) -> Result<Vec<Vec<u8>>> {
        let (executable, addresses) = self.load(device)?;
        device.run(executable)?;
        let mut results: Vec<Vec<u8>> = self.buffers.iter().map(|data| vec![0; data.bytes.len()]).collect();
        device.read(&mut Vec::from_iter(
            addresses.iter().copied().zip(results.iter_mut().map(Vec::as_mut_slice)),
        ))?;
        device.unload(executable);
        addresses.iter().for_each(|address| device.free(address.region));
        Ok(results)
    }

    /// The first element that the device gets wrong, in words.
    pub fn mismatch(&self, device: &mut dyn Device) -> Result<Option<String>> {
        Ok(self.compare(&self.run(device)?, &self.run(&mut Reference::default())?))
    }

    /// Compares the results of two runs.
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
        Case {
            dispatches: vec![Dispatch { kernel, guard, label: name.clone() }],
            name,
            buffers: self.buffers,
        }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wrong_element_is_reported() {
        let case = matmul(0, DType::Bf16, 8);
        let expected = case.run(&mut Reference::default()).unwrap();
        let mut found = expected.clone();
        assert_eq!(case.compare(&found, &expected), None);
        found[2][0] ^= 1;
        assert!(case.compare(&found, &expected).unwrap().starts_with("element 0 of buffer 2"));
    }
}
