//! The driver's functions, with cudarc's types.
//!
//! cudarc's own functions come from the first `libcuda.so` that the system offers, which may be a toolkit's stub, and
//! panic if it lacks one. These come from the copy that [`bind`] is given, and it looks for all of them at once.

#![expect(non_snake_case, reason = "the driver's own names")]

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;

pub(super) use cudarc::driver::sys::{
    CUcontext, CUdevice, CUdevice_attribute, CUevent, CUfunction, CUfunction_attribute, CUgraph, CUgraphExec,
    CUmodule, CUresult, CUstream, CUstream_flags, CUstreamCaptureMode,
};

use super::library::Opened;

static BOUND: OnceLock<(Functions, Opened)> = OnceLock::new();

macro_rules! functions {
    ($($(#[$in_cudarc:meta])? fn $name:ident($($argument:ident: $ty:ty),*);)*) => {
        struct Functions {
            $($name: unsafe extern "C" fn($($ty),*) -> CUresult,)*
        }

        /// Only the first library that has every function counts.
        pub(super) fn bind(file: Opened) -> Result<(), String> {
            // SAFETY: the types are held against cudarc's below, and the functions are kept beside their library.
            let functions = unsafe { Functions { $($name: file.function(stringify!($name))?,)* } };
            BOUND.get_or_init(|| (functions, file));
            Ok(())
        }

        $(
            $(#[$in_cudarc])?
            const _: unsafe fn($($ty),*) -> CUresult = cudarc::driver::sys::$name;

            /// # Safety
            /// As cuda.h says.
            #[allow(clippy::too_many_arguments, reason = "the driver's own signature")]
            pub(super) unsafe fn $name($($argument: $ty),*) -> CUresult {
                let Some((functions, _)) = BOUND.get() else { return CUresult::CUDA_ERROR_NOT_INITIALIZED };
                // SAFETY: the caller's conditions.
                unsafe { (functions.$name)($($argument),*) }
            }
        )*
    };
}

functions! {
    fn cuInit(flags: c_uint);
    fn cuDriverGetVersion(version: *mut c_int);
    fn cuGetErrorName(status: CUresult, text: *mut *const c_char);
    fn cuGetErrorString(status: CUresult, text: *mut *const c_char);

    fn cuDeviceGetCount(count: *mut c_int);
    fn cuDeviceGet(device: *mut CUdevice, ordinal: c_int);
    fn cuDeviceGetName(name: *mut c_char, len: c_int, device: CUdevice);
    fn cuDeviceGetAttribute(value: *mut c_int, which: CUdevice_attribute, device: CUdevice);
    fn cuDeviceTotalMem_v2(bytes: *mut usize, device: CUdevice);
    fn cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: CUdevice);
    fn cuDevicePrimaryCtxRelease_v2(device: CUdevice);
    fn cuCtxSetCurrent(context: CUcontext);

    fn cuMemGetInfo_v2(free: *mut usize, total: *mut usize);
    fn cuMemAlloc_v2(pointer: *mut u64, bytes: usize);
    fn cuMemFree_v2(pointer: u64);
    fn cuMemHostAlloc(pointer: *mut *mut c_void, bytes: usize, flags: c_uint);
    fn cuMemFreeHost(pointer: *mut c_void);
    fn cuMemcpyHtoDAsync_v2(to: u64, from: *const c_void, bytes: usize, stream: CUstream);
    fn cuMemcpyDtoHAsync_v2(to: *mut c_void, from: u64, bytes: usize, stream: CUstream);
    fn cuMemcpyDtoDAsync_v2(to: u64, from: u64, bytes: usize, stream: CUstream);
    fn cuMemsetD8Async(to: u64, value: u8, bytes: usize, stream: CUstream);

    fn cuModuleLoadData(module: *mut CUmodule, image: *const c_void);
    fn cuModuleGetFunction(function: *mut CUfunction, module: CUmodule, name: *const c_char);
    fn cuModuleUnload(module: CUmodule);
    fn cuFuncGetAttribute(value: *mut c_int, which: CUfunction_attribute, function: CUfunction);
    fn cuFuncSetAttribute(function: CUfunction, which: CUfunction_attribute, value: c_int);
    fn cuLaunchKernel(
        function: CUfunction, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint,
        block_x: c_uint, block_y: c_uint, block_z: c_uint, shared_bytes: c_uint,
        stream: CUstream, parameters: *mut *mut c_void, extra: *mut *mut c_void
    );

    fn cuStreamCreate(stream: *mut CUstream, flags: c_uint);
    fn cuStreamQuery(stream: CUstream);
    fn cuStreamSynchronize(stream: CUstream);
    fn cuStreamWaitEvent(stream: CUstream, event: CUevent, flags: c_uint);
    fn cuStreamDestroy_v2(stream: CUstream);
    fn cuStreamBeginCapture_v2(stream: CUstream, mode: CUstreamCaptureMode);
    fn cuStreamEndCapture(stream: CUstream, graph: *mut CUgraph);
    fn cuGraphInstantiateWithFlags(executable: *mut CUgraphExec, graph: CUgraph, flags: u64);
    fn cuGraphLaunch(executable: CUgraphExec, stream: CUstream);
    fn cuGraphDestroy(graph: CUgraph);
    fn cuGraphExecDestroy(executable: CUgraphExec);

    fn cuEventCreate(event: *mut CUevent, flags: c_uint);
    fn cuEventRecord(event: CUevent, stream: CUstream);
    // cudarc has only its successor, which drivers before CUDA 12.8 lack.
    #[cfg(false)]
    fn cuEventElapsedTime(milliseconds: *mut f32, start: CUevent, end: CUevent);
    fn cuEventDestroy_v2(event: CUevent);
}
