//! cuBLASLt's fp8 product, and the rules of its manual.

use cudarc::cublas::sys::cublasOperation_t::{CUBLAS_OP_N, CUBLAS_OP_T};
use cudarc::cublaslt::result::{self, CublasError};
use cudarc::cublaslt::sys::cublasLtMatmulDescAttributes_t::*;
use cudarc::cublaslt::sys::cudaDataType_t::{self, CUDA_R_8F_E4M3, CUDA_R_8F_E5M2, CUDA_R_32F};
use cudarc::cublaslt::sys::{cublasComputeType_t, cublasStatus_t};
use cudarc::driver::DevicePtr;

use crate::support::{Gpu, isolated};

#[derive(Clone, Copy)]
struct Call {
    types: [cudaDataType_t; 2],
    transposed: [bool; 2],
    mnk: [u64; 3],
    /// Bytes by which A is moved off its alignment.
    shift: u64,
}

const GOOD: Call =
    Call { types: [CUDA_R_8F_E4M3, CUDA_R_8F_E5M2], transposed: [true, false], mnk: [4, 1, 16], shift: 0 };

impl Call {
    /// Column `i` of A is all `2^i` in E4M3, B is all 1 in E5M2, and the scales are 0.5 and 3.
    fn run(self, gpu: &Gpu) -> Result<Vec<f32>, CublasError> {
        let a = gpu.upload(&Vec::from_iter((0..128).map(|index: u8| 0x38 + index / 16 * 8)));
        let (b, d) = (gpu.upload(&[0x3cu8; 16]), gpu.upload(&[0f32; 4]));
        let scales = [0.5f32, 3.0].map(|scale| gpu.upload(&[scale]));
        let [m, n, k] = self.mnk;
        let operation = result::create_matmul_desc(cublasComputeType_t::CUBLAS_COMPUTE_32F, CUDA_R_32F)?;
        let a_layout = result::create_matrix_layout(self.types[0], k, m, k as i64)?;
        let b_layout = result::create_matrix_layout(self.types[1], k, n, k as i64)?;
        let d_layout = result::create_matrix_layout(CUDA_R_32F, m, n, m as i64)?;
        let (handle, stream) = (result::create_handle()?, &gpu.stream);
        let (a_at, b_at, d_at) =
            (a.device_ptr(stream).0 + self.shift, b.device_ptr(stream).0, d.device_ptr(stream).0);
        // SAFETY: each value has its attribute's size, and the stand-in checks the device addresses.
        #[rustfmt::skip]
        unsafe {
            for (name, transposed) in [CUBLASLT_MATMUL_DESC_TRANSA, CUBLASLT_MATMUL_DESC_TRANSB].into_iter().zip(self.transposed) {
                let value = if transposed { CUBLAS_OP_T } else { CUBLAS_OP_N };
                result::set_matmul_desc_attribute(operation, name, (&raw const value).cast(), 4)?;
            }
            for (name, scale) in [CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER].into_iter().zip(&scales) {
                let address = scale.device_ptr(stream).0;
                result::set_matmul_desc_attribute(operation, name, (&raw const address).cast(), 8)?;
            }
            let (alpha, beta) = (1f32, 0f32);
            result::matmul(
                handle, operation, (&raw const alpha).cast(), (&raw const beta).cast(),
                a_at as _, a_layout, b_at as _, b_layout, d_at as _, d_layout, d_at as _, d_layout,
                std::ptr::null(), std::ptr::null_mut(), 0, stream.cu_stream().cast(),
            )?;
        };
        Ok(gpu.download(&d))
    }
}

const REFUSED: Result<Vec<f32>, CublasError> = Err(CublasError(cublasStatus_t::CUBLAS_STATUS_NOT_SUPPORTED));

#[test]
#[ignore = "needs CUDA"]
fn a_product_is_scaled_and_must_keep_the_rules() {
    let gpu = Gpu::new();
    assert_eq!(GOOD.run(&gpu), Ok(vec![24.0, 48.0, 96.0, 192.0]));
    for call in [
        Call { types: [CUDA_R_8F_E5M2; 2], ..GOOD },
        Call { transposed: [false, false], ..GOOD },
        Call { transposed: [true, true], ..GOOD },
        Call { mnk: [4, 1, 8], ..GOOD },
        Call { mnk: [3, 1, 16], ..GOOD },
        Call { shift: 8, ..GOOD },
    ] {
        assert_eq!(call.run(&gpu), REFUSED);
    }
}

#[test]
#[ignore = "needs CUDA"]
fn fp8_needs_sm_89() {
    let stderr = isolated(&[("CUDA_SIM_SM", "86")], || assert_eq!(GOOD.run(&Gpu::new()), REFUSED));
    assert!(stderr.contains("fp8 needs sm_89"), "{stderr}");
}
