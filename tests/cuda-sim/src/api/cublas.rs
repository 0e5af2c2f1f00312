//! cuBLAS handles and the two general matrix multiplications.

use std::ffi::{c_char, c_void};
use std::sync::Mutex;

use super::{Out, put};
use crate::context::{self, Handle, Registry};
use crate::float::Format;
use crate::gemm::{Gemm, Matrix, Scalar};
use crate::memory;
use crate::settings::SETTINGS;
use crate::stream::{Stream, refuse_during_capture};
use crate::work::Work;

static HANDLES: Registry<Mutex<State>> = Registry::new();

const TF32_MATH: u32 = 3;
const DISALLOW_REDUCED_PRECISION_REDUCTION: u32 = 16;

#[derive(Clone, Copy, Default)]
struct State {
    stream: Handle,
    math_mode: u32,
    scalars_on_device: bool,
}

#[derive(Clone, Copy)]
pub(super) enum Error {
    NotInitialized = 1,
    InvalidValue = 7,
    ExecutionFailed = 13,
    NotSupported = 15,
}

pub(super) type Result<T = ()> = std::result::Result<T, Error>;

pub(super) fn require(condition: bool, error: Error, rule: &str) -> Result {
    if !condition {
        eprintln!("cuda-sim: cuBLAS: {rule}");
    }
    condition.then_some(()).ok_or(error)
}

pub(super) fn give<T>(out: Out<T>, value: T) -> Result {
    put(out, value).map_err(|_| Error::InvalidValue)
}

pub(super) fn code(result: Result) -> u32 {
    result.map_or_else(|error| error as u32, |()| 0)
}

fn with_state(handle: Handle, body: impl FnOnce(&mut State) -> Result) -> u32 {
    code(
        HANDLES
            .get(handle)
            .map_err(|_| Error::NotInitialized)
            .and_then(|state| body(&mut state.lock().unwrap())),
    )
}

#[unsafe(no_mangle)]
extern "C" fn cublasCreate_v2(handle: Out<Handle>) -> u32 {
    let ready = context::current().and_then(|_| refuse_during_capture("cublasCreate"));
    code(
        ready
            .map_err(|_| Error::NotInitialized)
            .and_then(|()| give(handle, HANDLES.add(|_| Mutex::default()))),
    )
}

#[unsafe(no_mangle)]
extern "C" fn cublasDestroy_v2(handle: Handle) -> u32 {
    code(HANDLES.remove(handle).map(drop).map_err(|_| Error::NotInitialized))
}

#[unsafe(no_mangle)]
extern "C" fn cublasGetVersion_v2(_handle: Handle, version: Out<i32>) -> u32 {
    code(give(version, 130_000))
}

#[unsafe(no_mangle)]
extern "C" fn cublasGetStatusString(status: u32) -> *const c_char {
    match status {
        0 => c"success",
        1 => c"the library was not initialized",
        7 => c"an unsupported value or parameter was passed to the function",
        13 => c"the function failed to launch on the GPU",
        15 => c"the requested functionality is not supported",
        _ => c"<unknown>",
    }
    .as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn cublasSetStream_v2(handle: Handle, stream: Handle) -> u32 {
    with_state(handle, |state| {
        state.stream = stream;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cublasGetStream_v2(handle: Handle, stream: Out<Handle>) -> u32 {
    with_state(handle, |state| give(stream, state.stream))
}

#[unsafe(no_mangle)]
extern "C" fn cublasSetMathMode(handle: Handle, mode: u32) -> u32 {
    with_state(handle, |state| {
        require(
            mode & !DISALLOW_REDUCED_PRECISION_REDUCTION <= TF32_MATH,
            Error::InvalidValue,
            "unknown math mode",
        )?;
        state.math_mode = mode;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cublasGetMathMode(handle: Handle, mode: Out<u32>) -> u32 {
    with_state(handle, |state| give(mode, state.math_mode))
}

#[unsafe(no_mangle)]
extern "C" fn cublasSetPointerMode_v2(handle: Handle, mode: u32) -> u32 {
    with_state(handle, |state| {
        require(mode <= 1, Error::InvalidValue, "unknown pointer mode")?;
        state.scalars_on_device = mode == 1;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cublasGetPointerMode_v2(handle: Handle, mode: Out<u32>) -> u32 {
    with_state(handle, |state| give(mode, state.scalars_on_device.into()))
}

#[unsafe(no_mangle)]
extern "C" fn cublasSetWorkspace_v2(handle: Handle, address: u64, bytes: usize) -> u32 {
    with_state(handle, |_| {
        let usable = address.is_multiple_of(256) && (bytes == 0 || memory::find(address, bytes).is_ok());
        require(usable, Error::InvalidValue, "the workspace must be device memory aligned to 256 bytes")
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cublasGemmEx(
    handle: Handle,
    transpose_a: u32,
    transpose_b: u32,
    m: i32,
    n: i32,
    k: i32,
    alpha: *const c_void,
    a: u64,
    a_type: u32,
    lda: i32,
    b: u64,
    b_type: u32,
    ldb: i32,
    beta: *const c_void,
    c: u64,
    c_type: u32,
    ldc: i32,
    compute_type: u32,
    algorithm: i32,
) -> u32 {
    // SAFETY: the caller's promise is passed on.
    unsafe {
        cublasGemmStridedBatchedEx(
            handle,
            transpose_a,
            transpose_b,
            m,
            n,
            k,
            alpha,
            a,
            a_type,
            lda,
            0,
            b,
            b_type,
            ldb,
            0,
            beta,
            c,
            c_type,
            ldc,
            0,
            1,
            compute_type,
            algorithm,
        )
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cublasGemmStridedBatchedEx(
    handle: Handle,
    transpose_a: u32,
    transpose_b: u32,
    m: i32,
    n: i32,
    k: i32,
    alpha: *const c_void,
    a: u64,
    a_type: u32,
    lda: i32,
    stride_a: i64,
    b: u64,
    b_type: u32,
    ldb: i32,
    stride_b: i64,
    beta: *const c_void,
    c: u64,
    c_type: u32,
    ldc: i32,
    stride_c: i64,
    batches: i32,
    compute_type: u32,
    algorithm: i32,
) -> u32 {
    with_state(handle, |state| {
        require(m.min(n).min(k).min(batches) >= 0, Error::InvalidValue, "sizes must not be negative")?;
        require(matches!(algorithm, -1..=23 | 99..=115), Error::InvalidValue, "unknown algorithm")?;
        let [m, n, k, batches] = [m, n, k, batches].map(|size| size as usize);
        let a = matrix(a, a_type, [m, k], transpose_a, lda, stride_a)?;
        let b = matrix(b, b_type, [k, n], transpose_b, ldb, stride_b)?;
        let c = matrix(c, c_type, [m, n], 0, ldc, stride_c)?;
        let (compute, tf32) = precision(state, compute_type, [a.format, b.format, c.format])?;
        if m == 0 || n == 0 || batches == 0 {
            return Ok(());
        }
        // SAFETY: the caller gives scalars of the compute type.
        let (alpha, beta) = unsafe { (scalar(state, alpha, compute)?, scalar(state, beta, compute)?) };
        let gemm = Gemm { m, n, k, batches, a, b, c, alpha, beta, scales: Vec::new(), compute, tf32 };
        Stream::get(state.stream)
            .and_then(|stream| stream.submit(Work::Gemm(gemm)))
            .map_err(|_| Error::ExecutionFailed)
    })
}

/// `shape` is that of `op(X)`.
fn matrix(
    address: u64,
    ty: u32,
    shape: [usize; 2],
    operation: u32,
    leading: i32,
    batch_stride: i64,
) -> Result<Matrix> {
    let formats = [(0, Format::F32), (1, Format::F64), (2, Format::F16), (14, Format::Bf16)];
    let format = formats.iter().find(|entry| entry.0 == ty).ok_or(Error::NotSupported)?.1;
    require(operation <= 2, Error::InvalidValue, "unknown transpose operation")?;
    let transposed = operation != 0;
    let [rows, columns] = if transposed { [shape[1], shape[0]] } else { shape };
    let rule = format!("a leading dimension of {leading} is too small for {rows} stored rows");
    require(leading >= rows.max(1) as i32, Error::InvalidValue, &rule)?;
    Ok(Matrix { address, format, rows, columns, transposed, leading: leading as usize, batch_stride })
}

/// The type of the sums, and whether the inputs are cut to TF32.
fn precision(state: &State, compute_type: u32, [a, b, c]: [Format; 3]) -> Result<(Format, bool)> {
    const COMPUTE_32F: u32 = 68;
    const COMPUTE_32F_PEDANTIC: u32 = 69;
    const COMPUTE_64F: u32 = 70;
    const COMPUTE_64F_PEDANTIC: u32 = 71;
    const COMPUTE_32F_FAST_TF32: u32 = 77;
    let supported = |condition, rule| require(condition, Error::NotSupported, rule);
    supported(a == b, "A and B must have the same type")?;
    supported(
        c == a || c == Format::F32 && a.bytes() == 2,
        "C must have the type of A, or fp32 for 16-bit inputs",
    )?;
    supported(a != Format::Bf16 || SETTINGS.sm >= 80, "bf16 needs sm_80")?;
    supported(
        c.bytes() > 2 || state.math_mode & DISALLOW_REDUCED_PRECISION_REDUCTION != 0,
        "a 16-bit C may be summed in 16 bits; set CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION",
    )?;
    let (compute, allowed) = match a {
        Format::F64 => (a, matches!(compute_type, COMPUTE_64F | COMPUTE_64F_PEDANTIC)),
        Format::F32 => {
            (a, matches!(compute_type, COMPUTE_32F | COMPUTE_32F_PEDANTIC | COMPUTE_32F_FAST_TF32))
        }
        _ => (Format::F32, matches!(compute_type, COMPUTE_32F | COMPUTE_32F_PEDANTIC)),
    };
    supported(allowed, "the compute type must be 64F for fp64 and 32F for the other types")?;
    let by_mode = compute_type == COMPUTE_32F && state.math_mode & TF32_MATH == TF32_MATH;
    Ok((compute, a == Format::F32 && SETTINGS.sm >= 80 && (by_mode || compute_type == COMPUTE_32F_FAST_TF32)))
}

/// A host scalar is read now, so a graph keeps the value it had when it was captured.
unsafe fn scalar(state: &State, pointer: *const c_void, format: Format) -> Result<Scalar> {
    let address = pointer.addr() as u64;
    if state.scalars_on_device {
        return Ok(Scalar::Device(address));
    }
    let on_host = !pointer.is_null() && memory::find(address, 1).is_err();
    require(on_host, Error::InvalidValue, "in the host pointer mode, alpha and beta must be in host memory")?;
    // SAFETY: the caller gives a host value of this format.
    Ok(Scalar::Host(unsafe {
        if format == Format::F64 { pointer.cast::<f64>().read() } else { pointer.cast::<f32>().read().into() }
    }))
}
