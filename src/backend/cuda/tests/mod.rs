//! The CUDA back end against the reference device, at the sizes where it changes strategy.

mod device;
mod loops;
mod matmuls;
mod samples;
mod spills;

use std::ops::{Deref, DerefMut};

use half::{bf16, f16};

use super::Cuda;
use super::lower::{Lowered, Target, lower};
use crate::backend::reference::Reference;
use crate::backend::{Address, Device, RegionId};
use crate::ir::DType;
use crate::kernel::scalar::random;
use crate::kernel::{Buffer, BufferId, Dispatch, Emitter, Expr, Kernel, View};

const H100: Target = Target { sm: 90, multiprocessors: 132, patch_bytes: super::PATCH_BYTES };

/// Kernels with their inputs. Each buffer gets an allocation of its own, so that an overrun is caught.
#[derive(Default)]
struct Case {
    emitter: Emitter,
    guard: Option<BufferId>,
}

impl Deref for Case {
    type Target = Emitter;

    fn deref(&self) -> &Emitter {
        &self.emitter
    }
}

impl DerefMut for Case {
    fn deref_mut(&mut self) -> &mut Emitter {
        &mut self.emitter
    }
}

impl Case {
    fn given(&mut self, dtype: DType, shape: &[usize], value: impl Fn(usize) -> f64) -> View {
        let view = self.alloc(dtype, shape);
        self.buffers[view.buffer.0].constant =
            Some((0..view.len()).flat_map(|i| encode(dtype, value(i))).collect());
        view
    }

    /// Multiples of 1/8 in `[-2, 2)`, whose sums and products are exact in any order.
    fn input(&mut self, dtype: DType, shape: &[usize]) -> View {
        let stream = self.buffers.len() as u32;
        self.given(dtype, shape, |i| (f64::from(random(1, stream, i as u64)) * 32.0).floor() / 8.0 - 2.0)
    }

    fn output(&mut self, dtype: DType, shape: &[usize], value: impl Into<Expr>) -> View {
        let out = self.alloc(dtype, shape);
        self.map(&out, value);
        out
    }

    /// Makes one group of all the loops so far.
    fn group(&mut self) {
        let loops = self.kernels.iter().flat_map(Kernel::loops).cloned().collect();
        self.kernels = vec![Kernel::Group(loops)];
    }

    fn dispatches(&self) -> Vec<Dispatch> {
        let dispatch = |(index, kernel): (usize, &Kernel)| Dispatch {
            kernel: kernel.clone(),
            guard: self.guard,
            label: format!("dispatch {index}"),
        };
        self.kernels.iter().enumerate().map(dispatch).collect()
    }

    fn lowered(&self, target: Target) -> crate::Result<Lowered> {
        let buffers = (0..self.buffers.len()).map(|index| Address { region: RegionId(index), offset: 0 });
        lower(&self.dispatches(), &Vec::from_iter(buffers), target, Default::default())
    }

    /// Every buffer after two runs, of which CUDA's second is a graph.
    fn results(&self, device: &mut dyn Device) -> Vec<Vec<u8>> {
        let size = |buffer: &Buffer| buffer.len * buffer.dtype.size();
        let mut addresses = Vec::new();
        for buffer in &self.buffers {
            let address = Address { region: device.alloc(size(buffer)).unwrap(), offset: 0 };
            device
                .write(address, &buffer.constant.clone().unwrap_or_else(|| vec![0x55; size(buffer)]))
                .unwrap();
            addresses.push(address);
        }
        let executable =
            device.load(&self.dispatches(), &addresses).unwrap_or_else(|error| panic!("{error}"));
        (0..2).for_each(|_| device.run(executable).unwrap());
        let mut results: Vec<Vec<u8>> = self.buffers.iter().map(|buffer| vec![0; size(buffer)]).collect();
        let mut reads: Vec<_> =
            addresses.into_iter().zip(results.iter_mut().map(Vec::as_mut_slice)).collect();
        device.read(&mut reads).unwrap();
        results
    }

    /// Results may differ by `roundings` units in the last place of their dtype, taken at a size of at least 1.
    #[track_caller]
    fn check_on(&self, mut cuda: Cuda, roundings: f64) {
        let (found, expected) = (self.results(&mut cuda), self.results(&mut Reference::default()));
        for (id, Buffer { dtype, .. }) in self.buffers.iter().enumerate() {
            let pairs = found[id].chunks(dtype.size()).zip(expected[id].chunks(dtype.size()));
            for (index, (found, expected)) in
                pairs.enumerate().filter(|(_, (found, expected))| found != expected)
            {
                let place = format!("{dtype} buffer {id}, element {index}");
                assert!(dtype.is_float(), "{place}: {found:?}, not {expected:?}");
                let ((found, epsilon), (expected, _)) = (decode(*dtype, found), decode(*dtype, expected));
                let close = expected.is_finite()
                    && (found - expected).abs() <= roundings * epsilon * expected.abs().max(1.0);
                assert!(close || found.is_nan() && expected.is_nan(), "{place}: {found}, not {expected}");
            }
        }
    }

    #[track_caller]
    fn check(&self, roundings: f64) {
        self.check_on(cuda(), roundings);
    }
}

fn cuda() -> Cuda {
    Cuda::new(0).unwrap_or_else(|error| panic!("{error}"))
}

fn encode(dtype: DType, value: f64) -> Vec<u8> {
    let bits = match dtype {
        DType::Fp16 => f16::from_f64(value).to_bits().into(),
        DType::Bf16 => bf16::from_f64(value).to_bits().into(),
        DType::Fp32 => (value as f32).to_bits().into(),
        DType::Fp64 => value.to_bits(),
        DType::Bool => u64::from(value > 0.0),
        DType::Int32 | DType::Int64 | DType::Uint8 => value as i64 as u64,
    };
    bits.to_le_bytes()[..dtype.size()].to_vec()
}

/// A float and its dtype's epsilon.
fn decode(dtype: DType, bytes: &[u8]) -> (f64, f64) {
    match dtype {
        DType::Fp16 => (bytemuck::pod_read_unaligned::<f16>(bytes).into(), f16::EPSILON.into()),
        DType::Bf16 => (bytemuck::pod_read_unaligned::<bf16>(bytes).into(), bf16::EPSILON.into()),
        DType::Fp32 => (bytemuck::pod_read_unaligned::<f32>(bytes).into(), f32::EPSILON.into()),
        _ => (bytemuck::pod_read_unaligned(bytes), f64::EPSILON),
    }
}
