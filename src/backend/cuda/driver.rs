//! The CUDA driver: finding it, its GPUs, and owners of the memory and code on them.

use std::ffi::{CStr, CString};
use std::fmt::Display;
use std::ptr::{null, null_mut};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use super::library::{Version, open_driver};
use super::sys::{self, CUdevice_attribute, CUfunction_attribute, CUresult};
use crate::error::{Error, Result};

/// How the errors begin that tell of a machine without a driver, and of one without a GPU.
pub(super) const NO_DRIVER: &str = "no NVIDIA driver was found";
pub(super) const NO_GPU: &str = "the NVIDIA driver sees no GPU";
const UPGRADE: &str = "install NVIDIA driver 525 or later";

/// Proof that the driver is loaded and started.
#[derive(Debug, Clone, Copy)]
pub(super) struct Driver {
    /// The newest CUDA that it supports.
    pub version: Version,
}

pub(super) struct Gpu {
    device: sys::CUdevice,
    pub name: String,
    /// Compute capability: 90 for 9.0.
    pub sm: u32,
    pub multiprocessors: usize,
    pub memory_bytes: usize,
}

impl Driver {
    pub fn get() -> Result<Self> {
        static DRIVER: OnceLock<Result<Driver>> = OnceLock::new();
        DRIVER.get_or_init(Self::start).clone()
    }

    fn start() -> Result<Self> {
        let file = open_driver().map_err(|stub| {
            let stub = stub.map_or_else(String::new, |stub| {
                format!(", only the CUDA toolkit's stub ({})", stub.display())
            });
            Error::device(format!(
                "{NO_DRIVER} (libcuda.so.1){stub}; {UPGRADE}, or start the container with `--gpus all`"
            ))
        })?;
        sys::bind(file)
            .map_err(|lack| Error::device(format!("the NVIDIA driver is too old: {lack}; {UPGRADE}")))?;
        // SAFETY: it takes no pointers.
        match unsafe { sys::cuInit(0) } {
            CUresult::CUDA_ERROR_NO_DEVICE => return Err(no_such_gpu(0, 0)),
            status => check(status, "start the NVIDIA driver (does `nvidia-smi` work?)")?,
        }
        let mut number = 0;
        // SAFETY: it writes one integer.
        check(unsafe { sys::cuDriverGetVersion(&mut number) }, "read the driver's version")?;
        let version = Version { major: number / 1000, minor: number % 1000 / 10 };
        if version.major < Version::OLDEST_MAJOR {
            return Err(Error::device(format!("the NVIDIA driver supports only CUDA {version}; {UPGRADE}")));
        }
        Ok(Self { version })
    }

    pub fn gpu_count(self) -> Result<usize> {
        let mut count = 0;
        // SAFETY: it writes one integer.
        check(unsafe { sys::cuDeviceGetCount(&mut count) }, "count the GPUs")?;
        Ok(count as usize)
    }

    pub fn gpu(self, ordinal: usize) -> Result<Gpu> {
        let count = self.gpu_count()?;
        if ordinal >= count {
            return Err(no_such_gpu(ordinal, count));
        }
        let (mut device, mut name, mut memory_bytes) = (0, [0u8; 256], 0);
        let action = format_args!("describe GPU {ordinal}");
        // SAFETY: each call writes one local, and the name is given its length.
        unsafe {
            check(sys::cuDeviceGet(&mut device, ordinal as i32), action)?;
            check(sys::cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32, device), action)?;
            check(sys::cuDeviceTotalMem_v2(&mut memory_bytes, device), action)?;
        }
        let attribute = |which| {
            let mut value = 0;
            // SAFETY: it writes one integer.
            check(unsafe { sys::cuDeviceGetAttribute(&mut value, which, device) }, action)
                .map(|()| value as u32)
        };
        let major = attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        let multiprocessors =
            attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize;
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned();
        Ok(Gpu { device, name, sm: major * 10 + minor, multiprocessors, memory_bytes })
    }
}

fn no_such_gpu(ordinal: usize, count: usize) -> Error {
    let problem = match count {
        0 => NO_GPU.to_owned(),
        _ => format!("there is no GPU {ordinal}: the NVIDIA driver sees {count}"),
    };
    Error::device(format!("{problem}; check `nvidia-smi` and CUDA_VISIBLE_DEVICES"))
}

/// `action` completes "CUDA failed to".
pub(super) fn check(status: CUresult, action: impl Display) -> Result<()> {
    if status == CUresult::CUDA_SUCCESS {
        return Ok(());
    }
    let [name, meaning] = [sys::cuGetErrorName, sys::cuGetErrorString].map(|describe| {
        let mut text = null();
        // SAFETY: the driver leaves the pointer null or points it at a static string.
        unsafe {
            describe(status, &mut text);
            if text.is_null() { "unknown".into() } else { CStr::from_ptr(text).to_string_lossy() }
        }
    });
    Err(Error::device(format!("CUDA failed to {action}: {meaning} ({name}, code {})", status as u32)))
}

/// A share in a GPU's primary context, which all threads and libraries of the process use together.
pub(super) struct Context {
    device: sys::CUdevice,
    handle: sys::CUcontext,
}

// SAFETY: the driver lets any thread use a context, and several at once.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    /// It is bound on return.
    pub fn new(gpu: &Gpu) -> Result<Arc<Self>> {
        let mut handle = null_mut();
        // SAFETY: it writes one handle.
        let status = unsafe { sys::cuDevicePrimaryCtxRetain(&mut handle, gpu.device) };
        check(status, format_args!("open the {}", gpu.name))?;
        let context = Arc::new(Self { device: gpu.device, handle });
        context.bind().map(|()| context)
    }

    /// Makes this the calling thread's context, as every other call needs.
    pub fn bind(&self) -> Result<()> {
        // SAFETY: the context lives as long as `self`.
        check(unsafe { sys::cuCtxSetCurrent(self.handle) }, "select the GPU")
    }

    pub fn free_bytes(&self) -> Option<u64> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: it writes two sizes.
        let status = unsafe { sys::cuMemGetInfo_v2(&mut free, &mut total) };
        (status == CUresult::CUDA_SUCCESS).then_some(free as u64)
    }

    /// Keeps graph capture apart from calls that wait for the whole GPU, which break a capture on any thread.
    pub fn exclusive(&self) -> MutexGuard<'static, ()> {
        static LOCK: Mutex<()> = Mutex::new(());
        LOCK.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Runs a destructor, whose failure nobody could act on.
    pub fn release<T>(&self, destroy: impl FnOnce() -> T) {
        let _no_capture = self.exclusive();
        if self.bind().is_ok() {
            destroy();
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: this undoes the retain in `new`, and everything made in the context held on to it.
        self.release(|| unsafe { sys::cuDevicePrimaryCtxRelease_v2(self.device) });
    }
}

/// Device memory, aligned to 256 bytes.
pub(super) struct Memory {
    pointer: u64,
    len: usize,
    context: Arc<Context>,
}

impl Memory {
    pub fn new(context: &Arc<Context>, len: usize) -> Result<Self> {
        let mut pointer = 0;
        let status = match len {
            // The driver refuses a size of 0.
            0 => CUresult::CUDA_SUCCESS,
            // SAFETY: it writes one address.
            _ => unsafe { sys::cuMemAlloc_v2(&mut pointer, len) },
        };
        if status == CUresult::CUDA_ERROR_OUT_OF_MEMORY {
            let free = context.free_bytes().unwrap_or(0);
            return Err(Error::device(format!(
                "the GPU is out of memory: {len} more bytes are needed and {free} are free; use a smaller batch"
            )));
        }
        check(status, format_args!("allocate {len} bytes"))?;
        Ok(Self { pointer, len, context: context.clone() })
    }

    pub fn pointer(&self) -> u64 {
        self.pointer
    }

    pub fn len(&self) -> usize {
        self.len
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        if self.len > 0 {
            // SAFETY: `new` allocated it.
            self.context.release(|| unsafe { sys::cuMemFree_v2(self.pointer) });
        }
    }
}

/// Compiled kernels on a GPU.
pub(super) struct Module {
    handle: sys::CUmodule,
    context: Arc<Context>,
}

/// A kernel, which lives as long as its module.
#[derive(Clone, Copy)]
pub(super) struct Function {
    pub handle: sys::CUfunction,
    /// The dynamic shared memory that each launch gets.
    pub shared_bytes: u32,
}

// SAFETY: the driver's handles belong to a context, not to a thread.
unsafe impl Send for Module {}
// SAFETY: as above.
unsafe impl Send for Function {}

impl Module {
    /// `cubin` must be whole, as NVRTC wrote it.
    pub fn new(context: &Arc<Context>, cubin: &[u8]) -> Result<Self> {
        let mut handle = null_mut();
        let no_capture = context.exclusive();
        // SAFETY: the image holds its own length, and the driver copies it.
        let status = unsafe { sys::cuModuleLoadData(&mut handle, cubin.as_ptr().cast()) };
        drop(no_capture);
        check(status, "load the compiled kernels")?;
        Ok(Self { handle, context: context.clone() })
    }

    pub fn function(&self, name: &str) -> Result<Function> {
        let (mut handle, text) = (null_mut(), CString::new(name).unwrap_or_default());
        // The driver may load a kernel only now.
        let _no_capture = self.context.exclusive();
        // SAFETY: the module is loaded, and the name ends in a NUL.
        let status = unsafe { sys::cuModuleGetFunction(&mut handle, self.handle, text.as_ptr()) };
        check(status, format_args!("find the kernel {name}")).map(|()| Function { handle, shared_bytes: 0 })
    }
}

impl Function {
    pub fn with_shared_bytes(self, bytes: usize) -> Result<Self> {
        if bytes > 0 {
            let limit = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            // SAFETY: it takes no pointers, and a stale handle is an error.
            let status = unsafe { sys::cuFuncSetAttribute(self.handle, limit, bytes as i32) };
            check(status, format_args!("give a kernel {bytes} bytes of shared memory"))?;
        }
        Ok(Self { shared_bytes: bytes as u32, ..self })
    }

    /// Of each thread's stack, which is where registers spill.
    pub fn local_bytes(self) -> Result<i32> {
        let (mut bytes, which) = (0, CUfunction_attribute::CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES);
        // SAFETY: it writes one integer.
        check(unsafe { sys::cuFuncGetAttribute(&mut bytes, which, self.handle) }, "describe a kernel")
            .map(|()| bytes)
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: `new` loaded it.
        self.context.release(|| unsafe { sys::cuModuleUnload(self.handle) });
    }
}
