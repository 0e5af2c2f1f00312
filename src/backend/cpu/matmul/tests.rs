//! Holds the kernels against the reference device.
//!
//! Inputs are small integers, so every sum is exact in any order and results must agree to the bit. A sum that
//! was rounded to half on the way would not.

use std::ops::Range;
use std::sync::Mutex;

use half::{bf16, f16};

use super::Matmul;
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::thread_pool::ThreadPool;
use crate::backend::reference::Reference;
use crate::backend::{Address, Device};
use crate::ir::DType;
use crate::kernel::{self, BufferId, Dispatch, Kernel, View};

pub(crate) const FLOATS: [DType; 4] = [DType::Fp16, DType::Bf16, DType::Fp32, DType::Fp64];

/// Surrounds whatever is written. It is NaN in every dtype, so a stray read shows as well as a stray write.
const POISON: u8 = 0xff;
const MARGIN: usize = 256;

pub(crate) struct Random(pub u64);

impl Random {
    pub fn up_to(&mut self, most: usize) -> usize {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        1 + (self.0 >> 33) as usize % most
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.up_to(choices.len()) - 1]
    }

    pub fn integers(&mut self, count: usize) -> Vec<f64> {
        (0..count).map(|_| self.up_to(15) as f64 - 8.0).collect()
    }
}

pub(crate) fn encode(dtype: DType, values: &[f64]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for &value in values {
        match dtype {
            DType::Fp16 => bytes.extend(f16::from_f64(value).to_ne_bytes()),
            DType::Bf16 => bytes.extend(bf16::from_f64(value).to_ne_bytes()),
            DType::Fp32 => bytes.extend((value as f32).to_ne_bytes()),
            _ => bytes.extend(value.to_ne_bytes()),
        }
    }
    bytes
}

/// Bytes between two margins.
pub(crate) struct Guarded(Vec<u8>);

impl Guarded {
    pub fn poisoned(bytes: usize) -> Self {
        Self(vec![POISON; bytes + 2 * MARGIN])
    }

    pub fn new(dtype: DType, values: &[f64]) -> Self {
        Self([&[POISON; MARGIN], &encode(dtype, values)[..], &[POISON; MARGIN]].concat())
    }

    pub fn start(&mut self) -> *mut u8 {
        self.0.as_mut_ptr().wrapping_add(MARGIN)
    }

    pub fn checked(&self) -> &[u8] {
        let (before, rest) = self.0.split_at(MARGIN);
        let (inside, after) = rest.split_at(rest.len() - MARGIN);
        assert!(before.iter().chain(after).all(|&byte| byte == POISON), "written out of bounds");
        inside
    }
}

/// What the reference device leaves in buffer `target`. The kernel's views are fp64.
pub(crate) fn reference(kernel: Kernel, buffers: &[Vec<f64>], target: usize) -> Vec<f64> {
    let mut device = Reference::default();
    let upload = |values: &Vec<f64>| {
        let address = Address { region: device.alloc(8 * values.len()).unwrap(), offset: 0 };
        device.write(address, bytemuck::cast_slice(values)).unwrap();
        address
    };
    let addresses: Vec<Address> = buffers.iter().map(upload).collect();
    let executable =
        device.load(&[Dispatch { kernel, guard: None, label: String::new() }], &addresses).unwrap();
    device.run(executable).unwrap();
    let mut result = vec![0.0; buffers[target].len()];
    device.read(&mut [(addresses[target], bytemuck::cast_slice_mut(&mut result))]).unwrap();
    // The kernels' sums start from positive zero, so they never give a negative one.
    result.into_iter().map(|sum: f64| sum + 0.0).collect()
}

/// An operand that may be transposed, have gaps between its rows, and repeat over the batch. Gaps hold NaN.
fn operand(random: &mut Random, buffer: usize, shape: [usize; 3], transposed: bool) -> (View, Vec<f64>) {
    let [outer, inner] = if transposed { [shape[2], shape[1]] } else { [shape[1], shape[2]] };
    let leading = inner + random.pick(&[0, 0, 3]);
    let matrices = random.pick(&[1, shape[0], shape[0]]);
    let matrix = if matrices == 1 { 0 } else { outer * leading };
    let strides = if transposed { vec![matrix, 1, leading] } else { vec![matrix, leading, 1] };
    let row = |_| [random.integers(inner), vec![f64::NAN; leading - inner]].concat();
    let values = (0..matrices * outer).flat_map(row).collect();
    (View { strides, ..View::dense(BufferId(buffer), DType::Fp64, &shape) }, values)
}

/// Runs a matmul, and checks that each output is reported once, and only when it has its final bits.
fn multiply(kernel: &kernel::Matmul, inputs: [&[f64]; 2], isa: Isa, threads: &ThreadPool) -> Vec<u8> {
    let matmul = Matmul::new(kernel, isa, threads.count());
    let [mut a, mut b] = inputs.map(|values| Guarded::new(kernel.a.dtype, values));
    let (size, n) = (kernel.out.dtype.size(), kernel.out.shape[2]);
    let mut out = Guarded::poisoned(kernel.out.len() * size);
    let mut workspace = Guarded::poisoned(matmul.workspace_bytes());
    let (start, reported) = (out.start(), Mutex::new((0, vec![POISON; kernel.out.len() * size])));
    let address = start.expose_provenance();
    let tile_done = |worker: usize, rows: Range<usize>, columns: Range<usize>| {
        assert!(worker < threads.count());
        let (count, seen) = &mut *reported.lock().unwrap();
        *count += rows.len() * columns.len();
        for first in rows.map(|row| (row * n + columns.start) * size) {
            let from = std::ptr::with_exposed_provenance(address + first);
            // SAFETY: a reported block is the caller's to read.
            let row = unsafe { std::slice::from_raw_parts(from, columns.len() * size) };
            seen[first..][..row.len()].copy_from_slice(row);
        }
    };
    // SAFETY: the buffers have the sizes that the views and the plan ask for.
    unsafe { matmul.run(a.start(), b.start(), start, workspace.start(), threads, &tile_done) };
    workspace.checked();
    let (count, seen) = reported.into_inner().unwrap();
    assert!(count == kernel.out.len() && seen == out.checked(), "wrong reports for {kernel:?}");
    seen
}

fn with_dtypes(kernel: &kernel::Matmul, inputs: DType, out: DType) -> kernel::Matmul {
    let mut kernel = kernel.clone();
    (kernel.a.dtype, kernel.b.dtype, kernel.out.dtype) = (inputs, inputs, out);
    kernel
}

fn check(random: &mut Random, [batch, m, k, n]: [usize; 4], transposed: [bool; 2], pools: &[ThreadPool]) {
    let (a, left) = operand(random, 0, [batch, m, k], transposed[0]);
    let (b, right) = operand(random, 1, [batch, k, n], transposed[1]);
    let out = View::dense(BufferId(2), DType::Fp64, &[batch, m, n]);
    let kernel = kernel::Matmul { a, b, out, epilogue: None };
    let buffers = [left, right, vec![0.0; kernel.out.len()]];
    let exact = reference(Kernel::Matmul(kernel.clone()), &buffers, 2);
    for isa in Isa::available() {
        for dtype in FLOATS {
            let kernel = with_dtypes(&kernel, dtype, random.pick(&[dtype, dtype, dtype.widened()]));
            let threads = &pools[random.up_to(pools.len()) - 1];
            let result = multiply(&kernel, [&buffers[0], &buffers[1]], isa, threads);
            assert!(
                result == encode(kernel.out.dtype, &exact),
                "{isa:?}, {} threads: {kernel:?}",
                threads.count()
            );
        }
    }
}

pub(crate) fn pools() -> [ThreadPool; 3] {
    [1, 2, 3].map(ThreadPool::new)
}

#[test]
fn random_small_matmuls_match_the_reference() {
    let (mut random, pools) = (Random(1), pools());
    for _ in 0..200 {
        let mut size = || {
            let most = random.pick(&[1, 4, 20, 70]);
            random.up_to(most)
        };
        let [m, k, n] = [size(), size(), size()];
        let shape = [random.pick(&[1, 1, 2, 5]), m, k, random.pick(&[n, n, n.next_multiple_of(16)])];
        let transposed = [random.pick(&[false, true]), random.pick(&[false, true])];
        check(&mut random, shape, transposed, &pools);
    }
}

#[test]
fn matmuls_of_many_blocks_and_tasks_match_the_reference() {
    let (mut random, pools) = (Random(2), pools());
    let deep_and_wide = [1, 50, 1061, 210];
    let (tall, wide, huge_k, many_small) =
        ([1, 1100, 40, 70], [1, 7, 130, 2100], [1, 9, 40_001, 5], [90, 24, 32, 40]);
    for shape in [deep_and_wide, tall, wide, huge_k, many_small] {
        for transposed in [[false, false], [true, true]] {
            check(&mut random, shape, transposed, &pools);
        }
    }
}

#[test]
fn results_round_to_even_overflow_to_infinity_and_keep_nan() {
    let sums = [[256.0, 1.0], [256.0, 3.0], [2048.0, 1.0], [65280.0, 240.0], [f64::INFINITY, 1.0]];
    let left = [sums.as_flattened(), &[f64::INFINITY, f64::NEG_INFINITY]].concat();
    let view = |buffer, shape: [usize; 3]| View::dense(BufferId(buffer), DType::Fp64, &shape);
    let (a, b, out) = (view(0, [1, 6, 2]), view(1, [1, 2, 1]), view(2, [1, 6, 1]));
    let kernel = kernel::Matmul { a, b, out, epilogue: None };
    let expected = [
        (DType::Fp16, [257.0, 259.0, 2048.0, f64::INFINITY, f64::INFINITY]),
        (DType::Bf16, [256.0, 260.0, 2048.0, 65536.0, f64::INFINITY]),
    ];
    for isa in Isa::available() {
        for (dtype, values) in expected {
            let result =
                multiply(&with_dtypes(&kernel, dtype, dtype), [&left, &[1.0; 2]], isa, &ThreadPool::new(1));
            assert_eq!(result[..10], encode(dtype, &values), "{isa:?} {dtype}");
            let last = u16::from_ne_bytes([result[10], result[11]]);
            assert!(if dtype == DType::Fp16 {
                f16::from_bits(last).is_nan()
            } else {
                bf16::from_bits(last).is_nan()
            });
        }
    }
}

#[test]
fn inexact_sums_repeat_to_the_bit() {
    let (mut random, threads) = (Random(3), ThreadPool::new(3));
    for [m, k, n] in [[100, 700, 300], [8, 50_000, 8]] {
        let [left, right] = [m * k, k * n]
            .map(|count| -> Vec<f64> { (0..count).map(|_| 1.0 / random.up_to(99) as f64).collect() });
        let view = |buffer, shape: [usize; 3]| View::dense(BufferId(buffer), DType::Fp32, &shape);
        let (a, b, out) = (view(0, [1, m, k]), view(1, [1, k, n]), view(2, [1, m, n]));
        let kernel = kernel::Matmul { a, b, out, epilogue: None };
        let run = || multiply(&kernel, [&left, &right], Isa::detect(), &threads);
        let first = run();
        assert!((0..4).all(|_| run() == first));
    }
}

#[test]
fn each_instruction_set_gets_its_vectors_and_pairs_bf16_if_it_can() {
    for isa in Isa::available() {
        let (bytes, pairs) = match isa {
            Isa::Avx512Bf16 => (64, 2),
            Isa::Avx512 => (64, 1),
            Isa::Avx2 => (32, 1),
            _ => (16, 1),
        };
        for dtype in FLOATS {
            let engine = super::Engine::new(isa, dtype);
            let per_word = if dtype == DType::Bf16 { pairs } else { 1 };
            assert_eq!((engine.vector_bytes(), engine.per_word), (bytes, per_word), "{isa:?} {dtype}");
        }
    }
}
