//! Compiles CUDA C++ to machine code.

use std::ffi::{CStr, CString, c_char, c_int};
use std::ptr::{null, null_mut};
use std::sync::OnceLock;

use cudarc::nvrtc::sys::nvrtcProgram as Program;

use super::driver::Gpu;
use super::library::{Opened, Version, Wanted};
use crate::error::{Error, Result};

const WANTED: Wanted =
    Wanted { title: "NVRTC", stem: "libnvrtc", companion: "libnvrtc-builtins", package: "cuda_nvrtc" };

type Status = c_int;
type Strings = *const *const c_char;
/// The functions that give the size of one of a program's outputs, and its bytes.
type Output =
    (unsafe extern "C" fn(Program, *mut usize) -> Status, unsafe extern "C" fn(Program, *mut u8) -> Status);

pub(super) struct Nvrtc {
    pub version: Version,
    pub file: Opened,
    /// The compute capabilities that it compiles for.
    architectures: Vec<c_int>,
    create:
        unsafe extern "C" fn(*mut Program, *const c_char, *const c_char, c_int, Strings, Strings) -> Status,
    compile: unsafe extern "C" fn(Program, c_int, Strings) -> Status,
    destroy: unsafe extern "C" fn(*mut Program) -> Status,
    describe: unsafe extern "C" fn(Status) -> *const c_char,
    log: Output,
    cubin: Output,
}

/// Division and square roots are IEEE's and subnormals are kept, as by default. A multiplication is never fused
/// with an addition, which would drop a rounding that the program declares.
pub(super) fn options(sm: u32) -> Vec<String> {
    vec![
        format!("--gpu-architecture=sm_{sm}"),
        "--std=c++17".into(),
        "--fmad=false".into(),
        "-lineinfo".into(),
    ]
}

impl Nvrtc {
    pub fn get(driver: Version) -> Result<&'static Self> {
        static NVRTC: OnceLock<Result<Nvrtc>> = OnceLock::new();
        NVRTC.get_or_init(|| WANTED.find(driver, Self::bind)).as_ref().map_err(Clone::clone)
    }

    fn bind(file: Opened) -> Result<(Self, Version), String> {
        type Query = unsafe extern "C" fn(*mut c_int) -> Status;
        type QueryPair = unsafe extern "C" fn(*mut c_int, *mut c_int) -> Status;
        let (mut version, mut count) = (Version { major: 0, minor: 0 }, 0);
        // SAFETY: the types are those of nvrtc.h, the list has the length asked for, and `file` is kept.
        unsafe {
            file.function::<QueryPair>("nvrtcVersion")?(&mut version.major, &mut version.minor);
            file.function::<Query>("nvrtcGetNumSupportedArchs")?(&mut count);
            let mut architectures = vec![0; count as usize];
            file.function::<Query>("nvrtcGetSupportedArchs")?(architectures.as_mut_ptr());
            let nvrtc = Self {
                version,
                architectures,
                create: file.function("nvrtcCreateProgram")?,
                compile: file.function("nvrtcCompileProgram")?,
                destroy: file.function("nvrtcDestroyProgram")?,
                describe: file.function("nvrtcGetErrorString")?,
                log: (file.function("nvrtcGetProgramLogSize")?, file.function("nvrtcGetProgramLog")?),
                cubin: (file.function("nvrtcGetCUBINSize")?, file.function("nvrtcGetCUBIN")?),
                file,
            };
            Ok((nvrtc, version))
        }
    }

    /// Machine code also runs on later GPUs of its own major version.
    pub fn architecture_for(&self, gpu: &Gpu) -> Result<u32> {
        let known = || self.architectures.iter().map(|&sm| sm as u32);
        known().filter(|&sm| sm / 10 == gpu.sm / 10 && sm <= gpu.sm).max().ok_or_else(|| {
            let fix = if known().all(|sm| sm > gpu.sm) {
                format!("use CUDA 12's instead (`pip install {}`)", WANTED.requirement(12))
            } else {
                "install a newer one".to_owned()
            };
            let (version, name, sm) = (self.version, &gpu.name, gpu.sm);
            Error::device(format!("NVRTC {version} cannot compile for the {name} (sm_{sm}); {fix}"))
        })
    }

    /// Returns a cubin, which unlike PTX loads on any driver of the same major version.
    pub fn compile(&self, source: &str, options: &[String]) -> Result<Vec<u8>> {
        let text = |text: &str| CString::new(text).expect("generated text holds no NUL");
        let (source, options) = (text(source), Vec::from_iter(options.iter().map(|option| text(option))));
        let options: Vec<*const c_char> = options.iter().map(|option| option.as_ptr()).collect();
        let mut program = null_mut();
        // SAFETY: the strings outlive the calls, and the program is destroyed once, after its last use.
        unsafe {
            let status =
                (self.create)(&mut program, source.as_ptr(), c"halfpass.cu".as_ptr(), 0, null(), null());
            self.check(status)?;
            let compiled = self.check((self.compile)(program, options.len() as c_int, options.as_ptr()));
            let cubin = compiled.and_then(|()| self.output(program, self.cubin)).map_err(|error| {
                let log = self.output(program, self.log).unwrap_or_default();
                Error::device(format!(
                    "{error}\n{}",
                    String::from_utf8_lossy(&log).trim_end_matches(['\0', '\n'])
                ))
            });
            (self.destroy)(&mut program);
            cubin
        }
    }

    /// # Safety
    /// The program exists.
    unsafe fn output(&self, program: Program, (size, bytes): Output) -> Result<Vec<u8>> {
        let mut len = 0;
        // SAFETY: the buffer has the size that NVRTC asks for.
        unsafe {
            self.check(size(program, &mut len))?;
            let mut buffer = vec![0; len];
            self.check(bytes(program, buffer.as_mut_ptr())).map(|()| buffer)
        }
    }

    fn check(&self, status: Status) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: it returns a static string for any status.
        let meaning = unsafe { CStr::from_ptr((self.describe)(status)) }.to_string_lossy();
        Err(Error::device(format!("NVRTC {} failed to compile the kernels: {meaning}", self.version)))
    }
}
