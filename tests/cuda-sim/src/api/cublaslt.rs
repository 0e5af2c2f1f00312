//! As much of cuBLASLt as a product of fp8 matrices needs. The numbers are those of `cublasLt.h`.

use std::ffi::c_void;
use std::sync::{LazyLock, Mutex};

use super::Out;
use super::cublas::{Error, Result, code, give, require};
use crate::context::{self, Handle, Registry};
use crate::float::Format;
use crate::gemm::{Gemm, Matrix, Scalar};
use crate::memory;
use crate::settings::SETTINGS;
use crate::stream::{Stream, refuse_during_capture};
use crate::work::Work;

static HANDLES: Registry<()> = Registry::new();
static OPERATIONS: Registry<Mutex<Operation>> = Registry::new();
static LAYOUTS: Registry<Matrix> = Registry::new();
static PREFERENCES: Registry<Mutex<Preference>> = Registry::new();

/// What its one kernel needs, if the preference allows that.
const WORKSPACE_BYTES: u64 = 4096;
const REDUCTION_IN_COMPUTE_TYPE: u64 = 2;

#[derive(Clone, Copy, Default)]
struct Operation {
    transposed: [bool; 2],
    scales: [u64; 2],
}

#[derive(Clone, Copy)]
struct Preference {
    workspace_bytes: u64,
    reductions: u64,
}

/// Here an algorithm is only the bytes of workspace that it needs.
type Algorithm = [u64; 8];

#[repr(C)]
struct Heuristic {
    algorithm: Algorithm,
    workspace_bytes: usize,
    state: u32,
    waves: f32,
    reserved: [i32; 4],
}

/// What `CUDA_SIM_CUBLASLT` asks to be wrong with the library.
#[derive(PartialEq)]
enum Flaw {
    FailsToStart,
    HasNoKernel,
    IgnoresScales,
}

static FLAW: LazyLock<Option<Flaw>> = LazyLock::new(|| {
    Some(match std::env::var("CUDA_SIM_CUBLASLT").ok()?.as_str() {
        "" => return None,
        "no-handle" => Flaw::FailsToStart,
        "no-kernel" => Flaw::HasNoKernel,
        "no-scales" => Flaw::IgnoresScales,
        other => {
            eprintln!(
                "cuda-sim: CUDA_SIM_CUBLASLT cannot be `{other}`; tests/cuda-sim/README.md lists its values"
            );
            std::process::exit(2)
        }
    })
});

fn known<T>(found: crate::status::Result<T>) -> Result<T> {
    found.map_err(|_| Error::InvalidValue)
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtCreate(handle: Out<Handle>) -> u32 {
    let ready = context::current().and_then(|_| refuse_during_capture("cublasLtCreate"));
    let ready = ready.is_ok() && *FLAW != Some(Flaw::FailsToStart);
    code(ready.then_some(()).ok_or(Error::NotInitialized).and_then(|()| give(handle, HANDLES.add(|_| ()))))
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtDestroy(handle: Handle) -> u32 {
    code(known(HANDLES.remove(handle)).map(drop))
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtMatmulDescCreate(operation: Out<Handle>, compute_type: u32, scale_type: u32) -> u32 {
    let rule = "fp8 needs the compute type 32F and the scale type R_32F";
    let allowed = require((compute_type, scale_type) == (68, 0), Error::NotSupported, rule);
    code(allowed.and_then(|()| give(operation, OPERATIONS.add(|_| Mutex::default()))))
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtMatmulDescDestroy(operation: Handle) -> u32 {
    code(known(OPERATIONS.remove(operation)).map(drop))
}

/// Reads an attribute's value, which must have `expected` bytes.
unsafe fn attribute(value: *const c_void, bytes: usize, expected: usize) -> Result<u64> {
    require(bytes == expected && !value.is_null(), Error::InvalidValue, "an attribute has the wrong size")?;
    let mut word = [0; 8];
    // SAFETY: the caller gives `bytes` bytes, and no attribute has more than 8.
    unsafe { value.cast::<u8>().copy_to(word.as_mut_ptr(), bytes) };
    Ok(u64::from_le_bytes(word))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cublasLtMatmulDescSetAttribute(
    operation: Handle,
    name: u32,
    value: *const c_void,
    bytes: usize,
) -> u32 {
    // SAFETY: the caller's promise is passed on.
    let read = |expected| unsafe { attribute(value, bytes, expected) };
    code(known(OPERATIONS.get(operation)).and_then(|operation| {
        let mut operation = operation.lock().unwrap();
        match name {
            3 | 4 => operation.transposed[name as usize - 3] = read(4)? != 0,
            17 | 18 => operation.scales[name as usize - 17] = read(8)?,
            _ => {
                require(false, Error::NotSupported, "only transposes and the scales of A and B are imitated")?
            }
        }
        Ok(())
    }))
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtMatrixLayoutCreate(
    layout: Out<Handle>,
    ty: u32,
    rows: u64,
    columns: u64,
    leading: i64,
) -> u32 {
    let formats =
        [(0, Format::F32), (2, Format::F16), (14, Format::Bf16), (28, Format::E4M3), (29, Format::E5M2)];
    let format = formats.iter().find(|entry| entry.0 == ty).ok_or(Error::NotSupported);
    code(format.and_then(|&(_, format)| {
        let [rows, columns, leading] = [rows as usize, columns as usize, leading as usize];
        let matrix =
            Matrix { address: 0, format, rows, columns, transposed: false, leading, batch_stride: 0 };
        give(layout, LAYOUTS.add(|_| matrix))
    }))
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtMatrixLayoutDestroy(layout: Handle) -> u32 {
    code(known(LAYOUTS.remove(layout)).map(drop))
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtMatmulPreferenceCreate(preference: Out<Handle>) -> u32 {
    code(give(preference, PREFERENCES.add(|_| Mutex::new(Preference { workspace_bytes: 0, reductions: 7 }))))
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtMatmulPreferenceDestroy(preference: Handle) -> u32 {
    code(known(PREFERENCES.remove(preference)).map(drop))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cublasLtMatmulPreferenceSetAttribute(
    preference: Handle,
    name: u32,
    value: *const c_void,
    bytes: usize,
) -> u32 {
    // SAFETY: the caller's promise is passed on.
    let read = |expected| unsafe { attribute(value, bytes, expected) };
    code(known(PREFERENCES.get(preference)).and_then(|preference| {
        let mut preference = preference.lock().unwrap();
        match name {
            1 => preference.workspace_bytes = read(8)?,
            3 => preference.reductions = read(4)?,
            _ => require(false, Error::NotSupported, "only the workspace and the reductions are imitated")?,
        }
        Ok(())
    }))
}

/// The product without its addresses, if it keeps the documented rules for fp8. `layouts` are those of A, B, C and D.
fn product(handle: Handle, operation: Handle, layouts: [Handle; 4]) -> Result<Gemm> {
    HANDLES.get(handle).map_err(|_| Error::NotInitialized)?;
    let Operation { transposed, scales } = *known(OPERATIONS.get(operation))?.lock().unwrap();
    let [a, b, c, d] = layouts.map(|layout| known(LAYOUTS.get(layout)).map(|matrix| *matrix));
    let (a, b, c, d) = (Matrix { transposed: true, ..a? }, b?, c?, d?);
    let supported = |condition, rule| require(condition, Error::NotSupported, rule);
    supported(a.format.bytes() == 1 && b.format.bytes() == 1, "only fp8 factors are imitated")?;
    supported(SETTINGS.sm >= 89, "fp8 needs sm_89")?;
    supported([a.format, b.format] != [Format::E5M2; 2], "E5M2 cannot be multiplied by E5M2")?;
    supported(transposed == [true, false], "fp8 needs A transposed and B not")?;
    supported(c.format == d.format && d.format.bytes() > 1, "C and D must both be fp16, bf16 or fp32")?;
    let (m, n, k) = (a.columns, b.columns, a.rows);
    let fits = b.rows == k && [c, d].iter().all(|it| (it.rows, it.columns) == (m, n)) && m.min(n).min(k) > 0;
    require(fits, Error::InvalidValue, "the sizes of the matrices do not agree")?;
    for matrix in [a, b, c, d] {
        require(matrix.leading >= matrix.rows, Error::InvalidValue, "a leading dimension is too small")?;
        let is_aligned = ((matrix.rows | matrix.leading) * matrix.format.bytes()).is_multiple_of(16);
        supported(is_aligned, "with fp8, each column and leading dimension must be whole 16-byte words")?;
    }
    let scales =
        Vec::from_iter(scales.into_iter().filter(|&it| it != 0 && *FLAW != Some(Flaw::IgnoresScales)));
    supported(scales.iter().all(|it| it.is_multiple_of(16)), "a scale must be aligned to 16 bytes")?;
    let (alpha, beta) = (Scalar::Host(1.0), Scalar::Host(0.0));
    Ok(Gemm { m, n, k, batches: 1, a, b, c: d, alpha, beta, scales, compute: Format::F32, tf32: false })
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtMatmulAlgoGetHeuristic(
    handle: Handle,
    operation: Handle,
    a: Handle,
    b: Handle,
    c: Handle,
    d: Handle,
    preference: Handle,
    wanted: i32,
    results: Out<Heuristic>,
    count: Out<i32>,
) -> u32 {
    code(product(handle, operation, [a, b, c, d]).and_then(|_| {
        let Preference { workspace_bytes, reductions } = *known(PREFERENCES.get(preference))?.lock().unwrap();
        require(wanted > 0, Error::InvalidValue, "at least one algorithm must be asked for")?;
        let rule = "a split sum may be rounded to the result's type; allow only CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE";
        require(reductions & !REDUCTION_IN_COMPUTE_TYPE == 0, Error::NotSupported, rule)?;
        let bytes = if workspace_bytes >= WORKSPACE_BYTES { WORKSPACE_BYTES } else { 0 };
        let algorithm = [bytes; 8];
        give(results, Heuristic { algorithm, workspace_bytes: bytes as usize, state: 0, waves: 1.0, reserved: [0; 4] })?;
        give(count, (*FLAW != Some(Flaw::HasNoKernel)).into())
    }))
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtMatmul(
    handle: Handle,
    operation: Handle,
    alpha: Option<&f32>,
    a: u64,
    a_layout: Handle,
    b: u64,
    b_layout: Handle,
    beta: Option<&f32>,
    c: u64,
    c_layout: Handle,
    d: u64,
    d_layout: Handle,
    algorithm: Option<&Algorithm>,
    workspace: u64,
    workspace_bytes: usize,
    stream: Handle,
) -> u32 {
    code(product(handle, operation, [a_layout, b_layout, c_layout, d_layout]).and_then(|mut gemm| {
        let (alpha, beta) = alpha.zip(beta).ok_or(Error::InvalidValue)?;
        require(*beta == 0.0 || c == d, Error::NotSupported, "only a C in the place of D is imitated")?;
        // The heuristic counts on this, unless the preference says otherwise.
        require(
            (a | b | d).is_multiple_of(256),
            Error::NotSupported,
            "the matrices must be aligned to 256 bytes",
        )?;
        let is_usable = workspace.is_multiple_of(256) && memory::find(workspace, workspace_bytes).is_ok();
        let suffices =
            algorithm.is_none_or(|it| it[0] <= workspace_bytes as u64) && (workspace_bytes == 0 || is_usable);
        require(
            suffices,
            Error::InvalidValue,
            "the workspace must be enough device memory, aligned to 256 bytes",
        )?;
        (gemm.a.address, gemm.b.address, gemm.c.address) = (a, b, d);
        (gemm.alpha, gemm.beta) = (Scalar::Host((*alpha).into()), Scalar::Host((*beta).into()));
        Stream::get(stream)
            .and_then(|stream| stream.submit(Work::Gemm(gemm)))
            .map_err(|_| Error::ExecutionFailed)
    }))
}
