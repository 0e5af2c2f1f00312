//! Matrix products by cuBLAS, summed in fp32 (fp64 for fp64) and rounded once.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::{from_ref, null_mut};
use std::sync::{Arc, OnceLock};

use cudarc::cublas::sys::{
    cublasComputeType_t as Compute, cublasGemmAlgo_t as Algorithm, cublasHandle_t as Handle,
    cublasMath_t as Math, cublasOperation_t as Operation, cudaDataType_t as Type,
};

use super::driver::{Context, Memory};
use super::library::{Opened, Version, Wanted};
use super::lower::{Gemm, Operand};
use super::stream::Stream;
use super::sys::CUstream;
use crate::error::{Error, Result};
use crate::ir::{DType, non_float};

const WANTED: Wanted =
    Wanted { title: "cuBLAS", stem: "libcublas", companion: "libcublasLt", package: "cublas" };

type Status = c_int;
type Factor = *const c_void;

#[rustfmt::skip]
type GemmEx = unsafe extern "C" fn(
    Handle, Operation, Operation, c_int, c_int, c_int,
    Factor, u64, Type, c_int, u64, Type, c_int,
    Factor, u64, Type, c_int,
    Compute, Algorithm,
) -> Status;

#[rustfmt::skip]
type GemmStridedBatchedEx = unsafe extern "C" fn(
    Handle, Operation, Operation, c_int, c_int, c_int,
    Factor, u64, Type, c_int, i64, u64, Type, c_int, i64,
    Factor, u64, Type, c_int, i64,
    c_int, Compute, Algorithm,
) -> Status;

/// The library.
pub(super) struct Cublas {
    pub version: Version,
    pub file: Opened,
    create: unsafe extern "C" fn(*mut Handle) -> Status,
    destroy: unsafe extern "C" fn(Handle) -> Status,
    set_stream: unsafe extern "C" fn(Handle, CUstream) -> Status,
    set_workspace: unsafe extern "C" fn(Handle, u64, usize) -> Status,
    set_math_mode: unsafe extern "C" fn(Handle, Math) -> Status,
    describe: unsafe extern "C" fn(Status) -> *const c_char,
    gemm: GemmEx,
    gemm_batched: GemmStridedBatchedEx,
}

impl Cublas {
    pub fn get(driver: Version) -> Result<&'static Self> {
        static CUBLAS: OnceLock<Result<Cublas>> = OnceLock::new();
        CUBLAS.get_or_init(|| WANTED.find(driver, Self::bind)).as_ref().map_err(Clone::clone)
    }

    fn bind(file: Opened) -> Result<(Self, Version), String> {
        type GetVersion = unsafe extern "C" fn(Handle, *mut c_int) -> Status;
        let mut number = 0;
        // SAFETY: the types are those of cublas_api.h, the version needs no handle, and `file` is kept.
        unsafe {
            file.function::<GetVersion>("cublasGetVersion_v2")?(null_mut(), &mut number);
            // Older releases count the major version in thousands.
            let scale = if number < 100_000 { 1000 } else { 10_000 };
            let version = Version { major: number / scale, minor: number % scale / 100 };
            let cublas = Self {
                version,
                create: file.function("cublasCreate_v2")?,
                destroy: file.function("cublasDestroy_v2")?,
                set_stream: file.function("cublasSetStream_v2")?,
                set_workspace: file.function("cublasSetWorkspace_v2")?,
                set_math_mode: file.function("cublasSetMathMode")?,
                describe: file.function("cublasGetStatusString")?,
                gemm: file.function("cublasGemmEx")?,
                gemm_batched: file.function("cublasGemmStridedBatchedEx")?,
                file,
            };
            Ok((cublas, version))
        }
    }

    pub fn check(&self, status: Status, action: impl std::fmt::Display) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: it returns a static string for any status.
        let meaning = unsafe { CStr::from_ptr((self.describe)(status)) }.to_string_lossy();
        Err(Error::device(format!("cuBLAS {} failed to {action}: {meaning} (code {status})", self.version)))
    }
}

/// cuBLAS, set up for one stream.
pub(super) struct Blas {
    library: &'static Cublas,
    handle: Handle,
    /// Without its own, cuBLAS would allocate inside the graph.
    workspace: Memory,
    context: Arc<Context>,
}

// SAFETY: a handle may move between threads, as long as only one uses it at a time.
unsafe impl Send for Blas {}

impl Blas {
    pub fn new(library: &'static Cublas, context: &Arc<Context>, stream: &Stream, sm: u32) -> Result<Self> {
        // These are the sizes that NVIDIA recommends.
        let workspace = Memory::new(context, if sm >= 90 { 32 << 20 } else { 4 << 20 })?;
        let (mut handle, action) = (null_mut(), "start");
        let no_capture = context.exclusive();
        // SAFETY: it writes one handle.
        let status = unsafe { (library.create)(&mut handle) };
        drop(no_capture);
        library.check(status, action)?;
        let blas = Self { library, handle, workspace, context: context.clone() };
        // The default mode, which has no TF32, with this one flag added.
        let mode = Math::CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
        // SAFETY: the handle is alive and owns the workspace. Setting the stream resets that, so it comes first.
        unsafe {
            library.check((library.set_stream)(handle, stream.handle()), action)?;
            library.check(
                (library.set_workspace)(handle, blas.workspace.pointer(), blas.workspace.len()),
                action,
            )?;
            library.check((library.set_math_mode)(handle, mode), action)?;
        }
        Ok(blas)
    }

    pub fn multiply(&self, gemm: &Gemm<u64>) -> Result<()> {
        let Gemm { m, n, k, batches, operands: [a, b, c], pointers: [at_a, at_b, at_c], accumulate } = *gemm;
        let [(op_a, type_a), (op_b, type_b), (_, type_c)] = [a, b, c].map(codes);
        let (singles, doubles) = ([1.0, f32::from(accumulate)], [1.0, f64::from(accumulate)]);
        let (compute, [alpha, beta]): (_, [Factor; 2]) = if c.dtype == DType::Fp64 {
            (Compute::CUBLAS_COMPUTE_64F, doubles.each_ref().map(|factor| from_ref(factor).cast()))
        } else {
            (Compute::CUBLAS_COMPUTE_32F, singles.each_ref().map(|factor| from_ref(factor).cast()))
        };
        let algorithm = Algorithm::CUBLAS_GEMM_DFALT;
        // SAFETY: the factors have the compute type and are read before the call returns; the rest is on the GPU.
        #[rustfmt::skip]
        let status = unsafe {
            if batches == 1 {
                (self.library.gemm)(
                    self.handle, op_a, op_b, m, n, k,
                    alpha, at_a, type_a, a.leading, at_b, type_b, b.leading,
                    beta, at_c, type_c, c.leading,
                    compute, algorithm,
                )
            } else {
                (self.library.gemm_batched)(
                    self.handle, op_a, op_b, m, n, k,
                    alpha, at_a, type_a, a.leading, a.batch_stride, at_b, type_b, b.leading, b.batch_stride,
                    beta, at_c, type_c, c.leading, c.batch_stride,
                    batches, compute, algorithm,
                )
            }
        };
        self.library.check(
            status,
            format_args!("multiply {} [{batches}, {n}, {k}] by [{batches}, {k}, {m}]", a.dtype),
        )
    }
}

fn codes(operand: Operand) -> (Operation, Type) {
    let ty = match operand.dtype {
        DType::Fp16 => Type::CUDA_R_16F,
        DType::Bf16 => Type::CUDA_R_16BF,
        DType::Fp32 => Type::CUDA_R_32F,
        DType::Fp64 => Type::CUDA_R_64F,
        non_float!() => unreachable!("shape rules let only floats be multiplied"),
    };
    (if operand.transposed { Operation::CUBLAS_OP_T } else { Operation::CUBLAS_OP_N }, ty)
}

impl Drop for Blas {
    fn drop(&mut self) {
        // SAFETY: `new` created it.
        self.context.release(|| unsafe { (self.library.destroy)(self.handle) });
    }
}
