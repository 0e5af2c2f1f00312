//! fp8 matmuls by cuBLASLt, where they pass their trial. `lower/matmul.rs` emulates the others.

use std::ffi::{c_int, c_void};
use std::fmt;
use std::mem::MaybeUninit;
use std::ptr::{from_ref, null_mut};
use std::sync::Arc;

use cudarc::cublas::sys::cublasOperation_t as Operation;
use cudarc::cublaslt::sys::{
    cublasComputeType_t as Compute, cublasLtMatmulAlgo_t as Algorithm,
    cublasLtMatmulDescAttributes_t as Attribute, cublasLtMatmulHeuristicResult_t as Heuristic,
    cublasLtMatmulPreferenceAttributes_t as Preference, cublasLtReductionScheme_t as Reduction,
    cudaDataType_t as Type,
};

use super::Cuda;
use super::cublas::Cublas;
use super::driver::{Context, Memory};
use super::stream::Stream;
use super::sys::CUstream;
use super::trial::{Element, Library, Trial};
use crate::collections::HashMap;
use crate::error::{Error, Result};
use crate::ir::{DType, NarrowFormat};
use crate::kernel::{Dispatch, Fp8Matmul, Kernel};

/// What NVIDIA recommends for Hopper.
const MOST_WORKSPACE_BYTES: u64 = 32 << 20;

type Status = c_int;
type Raw = *mut c_void;
type Create = unsafe extern "C" fn(*mut Raw) -> Status;
type Destroy = unsafe extern "C" fn(Raw) -> Status;
type Set<Name> = unsafe extern "C" fn(Raw, Name, *const c_void, usize) -> Status;
type GetHeuristic =
    unsafe extern "C" fn(Raw, Raw, Raw, Raw, Raw, Raw, Raw, c_int, *mut Heuristic, *mut c_int) -> Status;

#[rustfmt::skip]
type Multiply = unsafe extern "C" fn(
    Raw, Raw,
    *const f32, u64, Raw, u64, Raw,
    *const f32, u64, Raw, u64, Raw,
    *const Algorithm, u64, usize, CUstream,
) -> Status;

/// All of an [`Fp8Matmul`] but its addresses.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Problem {
    /// `m`, `n` and `k`.
    sides: [usize; 3],
    formats: [NarrowFormat; 2],
    out: DType,
}

/// The problems that cuBLASLt runs, each with the bytes of workspace that it needs.
pub(super) type Workspaces = HashMap<Problem, usize>;

impl Problem {
    pub fn of(Fp8Matmul { codes, formats, out, .. }: &Fp8Matmul) -> Self {
        Self { sides: [out.shape[1], out.shape[2], codes[0].shape[2]], formats: *formats, out: out.dtype }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { sides: [m, n, k], formats: [a, b], out } = self;
        write!(f, "the product of {a} [{m}, {k}] and {b} [{k}, {n}] in {out}")
    }
}

/// Something that the library has made.
struct Owned(Raw, Destroy);

// SAFETY: handles and descriptors may move between threads, as long as only one uses them at a time.
unsafe impl Send for Owned {}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: it is destroyed once, by the function that goes with the one that made it.
        unsafe { (self.1)(self.0) };
    }
}

pub(super) struct Plan {
    operation: Owned,
    /// Those of `b`, `a` and `out`: a row-major product is the column-major one of its factors, swapped.
    layouts: [Owned; 3],
    algorithm: Algorithm,
    workspace_bytes: usize,
}

/// cuBLASLt, set up for one stream.
pub(super) struct BlasLt {
    cublas: &'static Cublas,
    /// Taken only when it is dropped.
    handle: Option<Owned>,
    operation: (unsafe extern "C" fn(*mut Raw, Compute, Type) -> Status, Set<Attribute>, Destroy),
    layout: (unsafe extern "C" fn(*mut Raw, Type, u64, u64, i64) -> Status, Destroy),
    preference: (Create, Set<Preference>, Destroy),
    get_heuristic: GetHeuristic,
    multiply: Multiply,
    /// The heuristic is told that there are scales, and wants an address for them.
    spare_scale: Memory,
    stream: CUstream,
    context: Arc<Context>,
}

// SAFETY: the stream belongs to the device that owns this, and moves with it.
unsafe impl Send for BlasLt {}

impl BlasLt {
    /// cuBLAS depends on cuBLASLt, so its file leads to the functions of the copy that goes with it.
    fn new(cublas: &'static Cublas, context: &Arc<Context>, stream: &Stream) -> Result<Self> {
        macro_rules! function {
            ($name:literal) => {
                // SAFETY: the types are those of cublasLt.h, and the file stays open.
                unsafe { cublas.file.function(concat!("cublasLt", $name)) }
                    .map_err(|reason| Error::device(format!("cuBLAS {}: {reason}", cublas.version)))?
            };
        }
        let (create, destroy): (Create, Destroy) = (function!("Create"), function!("Destroy"));
        let mut library = Self {
            cublas,
            handle: None,
            operation: (
                function!("MatmulDescCreate"),
                function!("MatmulDescSetAttribute"),
                function!("MatmulDescDestroy"),
            ),
            layout: (function!("MatrixLayoutCreate"), function!("MatrixLayoutDestroy")),
            preference: (
                function!("MatmulPreferenceCreate"),
                function!("MatmulPreferenceSetAttribute"),
                function!("MatmulPreferenceDestroy"),
            ),
            get_heuristic: function!("MatmulAlgoGetHeuristic"),
            multiply: function!("Matmul"),
            spare_scale: Memory::new(context, size_of::<f32>())?,
            stream: stream.handle(),
            context: context.clone(),
        };
        let no_capture = context.exclusive();
        // SAFETY: it writes one handle.
        let handle = library.make(|raw| unsafe { create(raw) }, destroy, "start cuBLASLt");
        drop(no_capture);
        library.handle = Some(handle?);
        Ok(library)
    }

    fn handle(&self) -> Raw {
        self.handle.as_ref().map_or(null_mut(), |handle| handle.0)
    }

    fn make(&self, create: impl FnOnce(*mut Raw) -> Status, destroy: Destroy, action: &str) -> Result<Owned> {
        let mut raw = null_mut();
        self.cublas.check(create(&mut raw), action).map(|()| Owned(raw, destroy))
    }

    fn set<Name, T>(&self, set: Set<Name>, target: &Owned, name: Name, value: T) -> Result<()> {
        // SAFETY: the descriptor is alive, and the value is copied before the call returns.
        let status = unsafe { set(target.0, name, from_ref(&value).cast(), size_of::<T>()) };
        self.cublas.check(status, "describe an fp8 product")
    }

    /// The addresses are those of our `a` and `b`.
    fn set_scales(&self, operation: &Owned, [of_a, of_b]: [u64; 2]) -> Result<()> {
        self.set(self.operation.1, operation, Attribute::CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, of_b)?;
        self.set(self.operation.1, operation, Attribute::CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, of_a)
    }
}

impl Library for BlasLt {
    type Problem = Problem;
    type Plan = Plan;

    const FAST_PATH: &str = "fp8";

    fn title(&self) -> String {
        format!("cuBLASLt {}", self.cublas.version)
    }

    fn plan(&self, &Problem { sides: [m, n, k], formats, out }: &Problem) -> Result<(Plan, usize)> {
        let (action, (create, set, destroy)) = ("describe an fp8 product", self.operation);
        // SAFETY: it writes one descriptor.
        let operation = self.make(
            |raw| unsafe { create(raw, Compute::CUBLAS_COMPUTE_32F, Type::CUDA_R_32F) },
            destroy,
            action,
        )?;
        self.set(set, &operation, Attribute::CUBLASLT_MATMUL_DESC_TRANSA, Operation::CUBLAS_OP_T)?;
        self.set_scales(&operation, [self.spare_scale.pointer(); 2])?;

        let [a, b] = formats
            .map(|it| if it == NarrowFormat::E5M2 { Type::CUDA_R_8F_E5M2 } else { Type::CUDA_R_8F_E4M3 });
        let halves = [(DType::Fp16, Type::CUDA_R_16F), (DType::Bf16, Type::CUDA_R_16BF)];
        let out = halves.into_iter().find(|(dtype, _)| *dtype == out).map_or(Type::CUDA_R_32F, |(_, ty)| ty);
        let layout = |ty, rows: usize, columns: usize| {
            // SAFETY: it writes one descriptor.
            self.make(
                |raw| unsafe { (self.layout.0)(raw, ty, rows as u64, columns as u64, rows as i64) },
                self.layout.1,
                action,
            )
        };
        let layouts = [layout(b, k, n)?, layout(a, k, m)?, layout(out, n, m)?];

        let (create, set, destroy) = self.preference;
        // SAFETY: it writes one descriptor.
        let preference = self.make(|raw| unsafe { create(raw) }, destroy, action)?;
        self.set(
            set,
            &preference,
            Preference::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
            MOST_WORKSPACE_BYTES,
        )?;
        // The other ways to split a sum round its parts to the result's type.
        let in_fp32 = Reduction::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
        self.set(set, &preference, Preference::CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, in_fp32)?;

        let ([b, a, out], mut best, mut count) =
            (layouts.each_ref().map(|it| it.0), MaybeUninit::zeroed(), 0);
        // Choosing may load kernels.
        let _no_capture = self.context.exclusive();
        // SAFETY: all descriptors are alive, and it writes at most one result and its count.
        let status = unsafe {
            (self.get_heuristic)(
                self.handle(),
                operation.0,
                b,
                a,
                out,
                out,
                preference.0,
                1,
                best.as_mut_ptr(),
                &mut count,
            )
        };
        self.cublas.check(status, "choose a kernel")?;
        if count == 0 {
            return Err(Error::device("it has no kernel for that"));
        }
        // SAFETY: zeros are a valid result, and so is what the library wrote.
        let Heuristic { algo: algorithm, workspaceSize: workspace_bytes, .. } = unsafe { best.assume_init() };
        Ok((Plan { operation, layouts, algorithm, workspace_bytes }, workspace_bytes))
    }

    fn trial(&Problem { sides: [m, n, k], formats: [a, b], out }: &Problem) -> Trial {
        Trial {
            tensors: [
                (Element::Code(a), vec![m, k]),
                (Element::Code(b), vec![n, k]),
                (Element::Float(out), vec![m, n]),
            ],
            written: 2,
            // `Fp8Reference` has their product.
            scalars: vec![0.5, 4.0],
            file: include_str!("kernels/narrow.cu"),
            reference: "Fp8Reference",
            numbers: vec![n, k],
        }
    }

    fn enqueue(&self, plan: &Plan, pointers: &[u64]) -> Result<()> {
        let &[a, b, out, workspace, of_a, of_b] = pointers else { unreachable!("a product has two scales") };
        self.set_scales(&plan.operation, [of_a, of_b])?;
        let [layout_b, layout_a, layout_out] = plan.layouts.each_ref().map(|it| it.0);
        // SAFETY: the handle and the descriptors are alive, the factors are read before the call returns, and the rest
        // is on the GPU.
        #[rustfmt::skip]
        let status = unsafe {
            (self.multiply)(
                self.handle(), plan.operation.0,
                &1.0, b, layout_b, a, layout_a,
                &0.0, out, layout_out, out, layout_out,
                &plan.algorithm, workspace, plan.workspace_bytes, self.stream,
            )
        };
        self.cublas.check(status, "multiply in fp8")
    }

    fn discard(&self, plan: Plan) {
        drop(plan);
    }
}

impl Drop for BlasLt {
    fn drop(&mut self) {
        let handle = self.handle.take();
        self.context.release(|| drop(handle));
    }
}

impl Cuda {
    /// Plans and checks those of the fp8 matmuls in `dispatches` that are new.
    pub(super) fn plan_fp8_matmuls(&mut self, dispatches: &[Dispatch]) -> Result<Workspaces> {
        let problems = dispatches.iter().filter_map(|dispatch| match &dispatch.kernel {
            Kernel::Fp8Matmul(matmul) => Some(Problem::of(matmul)),
            _ => None,
        });
        let open = |cuda: &Self| BlasLt::new(cuda.cublas, &cuda.context, &cuda.stream);
        self.vet(|cuda| &mut cuda.blas_lt, open, "fp8 matmuls", &Vec::from_iter(problems))
    }
}
