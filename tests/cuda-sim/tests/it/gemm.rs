//! cuBLAS's matrix multiplication and its refusals.

use cudarc::cublas::sys::cublasComputeType_t::{CUBLAS_COMPUTE_32F, CUBLAS_COMPUTE_64F};
use cudarc::cublas::sys::cublasOperation_t::{CUBLAS_OP_N, CUBLAS_OP_T};
use cudarc::cublas::sys::cudaDataType_t::{self, CUDA_R_16BF, CUDA_R_16F, CUDA_R_32F, CUDA_R_64F};
use cudarc::cublas::{CudaBlas, sys};
use cudarc::driver::{CudaSlice, DevicePtr};
use half::{bf16, f16};
use serde_json::json;

use crate::driver::capture;
use crate::support::{Gpu, isolated, logged, members, random, status};

fn encode(ty: cudaDataType_t, values: &[f64]) -> Vec<u8> {
    let bytes = |&value: &f64| match ty {
        CUDA_R_16F => f16::from_f64(value).to_le_bytes().to_vec(),
        CUDA_R_16BF => bf16::from_f64(value).to_le_bytes().to_vec(),
        CUDA_R_32F => (value as f32).to_le_bytes().to_vec(),
        _ => value.to_le_bytes().to_vec(),
    };
    values.iter().flat_map(bytes).collect()
}

#[derive(Clone, Copy)]
struct Call {
    types: [cudaDataType_t; 3],
    transposed: [bool; 2],
    mnk: [i32; 3],
    leading: i32,
    stride: i64,
    batches: i32,
    scalars: [f64; 2],
}

const SMALL: Call = Call {
    types: [CUDA_R_32F; 3],
    transposed: [false; 2],
    mnk: [2, 2, 2],
    leading: 2,
    stride: 4,
    batches: 1,
    scalars: [1.0, 0.0],
};

impl Call {
    /// Gives the cuBLAS status.
    #[rustfmt::skip]
    fn run(self, gpu: &Gpu, blas: &CudaBlas, buffers: [&CudaSlice<u8>; 3]) -> u32 {
        let [a, b, c] = buffers.map(|buffer| buffer.device_ptr(&gpu.stream).0 as *mut _);
        let [op_a, op_b] = self.transposed.map(|transposed| if transposed { CUBLAS_OP_T } else { CUBLAS_OP_N });
        let Self { types: [a_type, b_type, c_type], mnk: [m, n, k], leading, stride, batches, .. } = self;
        let (compute, scalar_type) =
            if a_type == CUDA_R_64F { (CUBLAS_COMPUTE_64F, CUDA_R_64F) } else { (CUBLAS_COMPUTE_32F, CUDA_R_32F) };
        let scalars = self.scalars.map(|scalar| encode(scalar_type, &[scalar]));
        let [alpha, beta] = scalars.each_ref().map(|bytes| bytes.as_ptr().cast());
        let (handle, algorithm) = (*blas.handle(), sys::cublasGemmAlgo_t::CUBLAS_GEMM_DFALT);
        // SAFETY: the scalars have the compute type, and the stand-in checks the device addresses.
        unsafe {
            if batches == 1 {
                return sys::cublasGemmEx(
                    handle, op_a, op_b, m, n, k, alpha, a, a_type, leading, b, b_type, leading,
                    beta, c, c_type, leading, compute, algorithm,
                ) as u32;
            }
            sys::cublasGemmStridedBatchedEx(
                handle, op_a, op_b, m, n, k, alpha, a, a_type, leading, stride, b, b_type, leading, stride,
                beta, c, c_type, leading, stride, batches, compute, algorithm,
            ) as u32
        }
    }
}

#[test]
#[ignore = "needs CUDA"]
fn a_captured_product_is_column_major() {
    let gpu = Gpu::new();
    let blas = CudaBlas::new(gpu.stream.clone()).unwrap();
    // [1 2; 3 4] times [5 6; 7 8] is [19 22; 43 50].
    let [a, b] =
        [[1.0, 3.0, 2.0, 4.0], [5.0, 7.0, 6.0, 8.0]].map(|values| gpu.upload(&encode(CUDA_R_32F, &values)));
    let c = gpu.unwritten(16);
    capture(&gpu, || assert_eq!(SMALL.run(&gpu, &blas, [&a, &b, &c]), 0)).unwrap().launch().unwrap();
    assert_eq!(gpu.download(&c), encode(CUDA_R_32F, &[19.0, 43.0, 22.0, 50.0]));
}

#[test]
#[ignore = "needs CUDA"]
fn every_type_and_transpose_matches_the_definition() {
    let gpu = Gpu::new();
    let blas = CudaBlas::new(gpu.stream.clone()).unwrap();
    let mode = sys::cublasMath_t::CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
    // SAFETY: the handle is alive.
    unsafe { sys::cublasSetMathMode(*blas.handle(), mode) }.result().unwrap();
    let (m, n, k, leading, stride) = (5usize, 3, 11, 13, 150);
    // Small integers keep every sum exact.
    let [a, b, c] =
        [1, 2, 3].map(|seed| random(seed).take(300).map(|bits| (bits % 9) as f64 - 4.0).collect::<Vec<_>>());
    let same = [CUDA_R_16F, CUDA_R_16BF, CUDA_R_32F, CUDA_R_64F].map(|ty| [ty; 3]);
    for types in same.into_iter().chain([CUDA_R_16F, CUDA_R_16BF].map(|ty| [ty, ty, CUDA_R_32F])) {
        for transposed in [[false, false], [false, true], [true, false], [true, true]] {
            let at = |batch: usize, row, column, flip| {
                batch * stride + if flip { row * leading + column } else { column * leading + row }
            };
            let mut expected = c.clone();
            for (batch, row, column) in
                (0..2 * m * n).map(|index| (index / (m * n), index % m, index / m % n))
            {
                let term = |p| a[at(batch, row, p, transposed[0])] * b[at(batch, p, column, transposed[1])];
                let entry = &mut expected[at(batch, row, column, false)];
                *entry = 0.5 * (0..k).map(term).sum::<f64>() + 2.0 * *entry;
            }
            let buffers =
                [(0, &a), (1, &b), (2, &c)].map(|(index, values)| gpu.upload(&encode(types[index], values)));
            let (mnk, leading, stride) = ([m, n, k].map(|size| size as i32), leading as i32, stride as i64);
            let call = Call { types, transposed, mnk, leading, stride, batches: 2, scalars: [0.5, 2.0] };
            assert_eq!(call.run(&gpu, &blas, buffers.each_ref()), 0);
            assert_eq!(gpu.download(&buffers[2]), encode(types[2], &expected), "{types:?} {transposed:?}");
        }
    }
}

#[test]
#[ignore = "needs CUDA"]
fn bad_arguments_are_refused() {
    isolated(&[("CUDA_SIM_SM", "75")], || {
        let gpu = Gpu::new();
        let blas = CudaBlas::new(gpu.stream.clone()).unwrap();
        let buffers = [0; 3].map(|_| gpu.upload(&[0u8; 64]));
        let refused = [
            (Call { leading: 1, ..SMALL }, 7),
            (Call { mnk: [2, -1, 2], ..SMALL }, 7),
            (Call { types: [CUDA_R_16F, CUDA_R_32F, CUDA_R_32F], ..SMALL }, 15),
            (Call { types: [CUDA_R_32F, CUDA_R_32F, CUDA_R_16F], ..SMALL }, 15),
            (Call { types: [CUDA_R_16BF, CUDA_R_16BF, CUDA_R_32F], ..SMALL }, 15),
            (Call { types: [CUDA_R_16F; 3], ..SMALL }, 15),
        ];
        for (call, expected) in refused {
            assert_eq!(call.run(&gpu, &blas, buffers.each_ref()), expected);
        }
    });
}

#[test]
#[ignore = "needs CUDA"]
fn bad_memory_faults_at_the_next_sync() {
    let report = isolated(&[], || {
        let calls = [
            (Call { mnk: [2, 5, 2], ..SMALL }, [0, 0, 1], 700),
            (Call { scalars: [1.0, 1.0], ..SMALL }, [0, 0, 1], 719),
            (SMALL, [0, 1, 2], 719),
            (SMALL, [0, 2, 0], 719),
            (Call { batches: 2, stride: 3, ..SMALL }, [0, 0, 1], 719),
        ];
        for (call, choice, expected) in calls {
            let gpu = Gpu::new();
            let blas = CudaBlas::new(gpu.stream.clone()).unwrap();
            let buffers = [gpu.upload(&[0u8; 32]), gpu.unwritten(32), gpu.upload(&[0u8; 32])];
            assert_eq!(call.run(&gpu, &blas, choice.map(|index| &buffers[index])), 0);
            assert_eq!(status(gpu.stream.synchronize()), expected);
        }
    });
    for part in
        ["C: out-of-bounds", "C: uninitialised", "B: uninitialised", "C overlaps A", "batches of C overlap"]
    {
        assert!(report.contains(part), "no `{part}` in: {report}");
    }
}

#[test]
#[ignore = "needs CUDA"]
fn a_recorded_product_gives_its_layout_and_is_held_to_its_buffers() {
    let events = logged(&[("CUDA_SIM_RECORD", "1")], || {
        let gpu = Gpu::new();
        let blas = CudaBlas::new(gpu.stream.clone()).unwrap();
        let [a, b, c] = [(); 3].map(|()| gpu.unwritten(2048));
        let types = [CUDA_R_16BF, CUDA_R_16BF, CUDA_R_32F];
        let aligned = Call { types, mnk: [8, 3, 8], leading: 16, stride: 128, batches: 2, ..SMALL };
        let calls = [
            aligned,
            Call { transposed: [false, true], scalars: [1.0, 0.5], ..aligned },
            Call { mnk: [8, 3, 4], ..aligned },
            Call { leading: 10, ..aligned },
            Call { stride: 129, ..aligned },
        ];
        calls.iter().for_each(|call| assert_eq!(call.run(&gpu, &blas, [&a, &b, &c]), 0));
        gpu.stream.synchronize().unwrap();
        // SAFETY: the slice is forgotten, not freed.
        let shifted = unsafe { gpu.stream.upgrade_device_ptr(a.device_ptr(&gpu.stream).0 + 8, 1) };
        assert_eq!(aligned.run(&gpu, &blas, [&shifted, &b, &c]), 0);
        shifted.leak();
        assert_eq!(aligned.run(&gpu, &blas, [&a, &gpu.unwritten(256), &c]), 0);
        assert_eq!(status(gpu.stream.synchronize()), 700);
    });
    assert_eq!(members(&events, "gemm", &["alignment"]), json!([[16], [2], [8], [4], [2], [8], [16]]));
    let layouts = members(&events, "gemm", &["transposes", "leading", "strides", "beta"]);
    assert_eq!(layouts[1], json!([[false, true], [16, 16, 16], [128, 128, 128], 0.5]));
}
