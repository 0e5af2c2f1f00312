//! cuDNN's library, and the descriptors of which its graph API builds everything.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::fmt::Display;
use std::ptr::null_mut;
use std::sync::OnceLock;

use cudarc::cudnn::sys::{
    cudnnBackendAttributeName_t as Name, cudnnBackendAttributeType_t as Type,
    cudnnBackendDescriptor_t as Raw, cudnnBackendDescriptorType_t as Kind, cudnnBackendHeurMode_t,
    cudnnConvolutionMode_t, cudnnDataType_t, cudnnHandle_t as Handle,
};

use super::super::library::{Opened, Version, Wanted};
use super::super::sys::CUstream;
use crate::error::{Error, Result};

const WANTED: Wanted =
    Wanted { title: "cuDNN", stem: "libcudnn", companion: "libcudnn_graph", package: "cudnn" };
const MAJOR: i32 = 9;

type Status = c_int;

pub(in super::super) struct Cudnn {
    pub version: Version,
    pub file: Opened,
    pub(super) create: unsafe extern "C" fn(*mut Handle) -> Status,
    pub(super) destroy: unsafe extern "C" fn(Handle) -> Status,
    pub(super) set_stream: unsafe extern "C" fn(Handle, CUstream) -> Status,
    pub(super) execute: unsafe extern "C" fn(Handle, Raw, Raw) -> Status,
    create_descriptor: unsafe extern "C" fn(Kind, *mut Raw) -> Status,
    destroy_descriptor: unsafe extern "C" fn(Raw) -> Status,
    set: unsafe extern "C" fn(Raw, Name, Type, i64, *const c_void) -> Status,
    get: unsafe extern "C" fn(Raw, Name, Type, i64, *mut i64, *mut c_void) -> Status,
    finalize: unsafe extern "C" fn(Raw) -> Status,
    describe: unsafe extern "C" fn(Status) -> *const c_char,
}

impl Cudnn {
    /// A copy for the same CUDA as `cublas`, which suits the driver. One for another CUDA would look for its own
    /// cuBLAS, and end the process if there is none.
    pub fn get(cublas: Version) -> Result<&'static Self> {
        static CUDNN: OnceLock<Result<Cudnn>> = OnceLock::new();
        let cuda = cublas.major.min(Version::NEWEST.major);
        let find = || {
            let refused = match WANTED.find_version(MAJOR as u32, |file| Self::bind(file, cuda)) {
                Ok(library) => return Ok(library),
                Err(reasons) if reasons.is_empty() => reasons,
                Err(reasons) => format!(" ({reasons})"),
            };
            Err(Error::device(format!(
                "no usable cuDNN {MAJOR} was found{refused}; `pip install 'nvidia-cudnn-cu{cuda}=={MAJOR}.*'` \
                 makes convolutions faster"
            )))
        };
        CUDNN.get_or_init(find).as_ref().map_err(Clone::clone)
    }

    fn bind(file: Opened, cuda: i32) -> Result<Self, String> {
        type Query = unsafe extern "C" fn() -> usize;
        // SAFETY: the types are those of cudnn_graph.h, and `file` is kept.
        unsafe {
            let number = file.function::<Query>("cudnnGetVersion")?() as i32;
            let version = Version { major: number / 10_000, minor: number % 10_000 / 100 };
            if version.major != MAJOR {
                return Err(format!("{} has the version number {number}", file.path.display()));
            }
            let built_for = file.function::<Query>("cudnnGetCudartVersion")?() as i32 / 1000;
            if built_for != cuda {
                return Err(format!("{} is for CUDA {built_for}, not {cuda}", file.path.display()));
            }
            Ok(Self {
                version,
                create: file.function("cudnnCreate")?,
                destroy: file.function("cudnnDestroy")?,
                set_stream: file.function("cudnnSetStream")?,
                execute: file.function("cudnnBackendExecute")?,
                create_descriptor: file.function("cudnnBackendCreateDescriptor")?,
                destroy_descriptor: file.function("cudnnBackendDestroyDescriptor")?,
                set: file.function("cudnnBackendSetAttribute")?,
                get: file.function("cudnnBackendGetAttribute")?,
                finalize: file.function("cudnnBackendFinalize")?,
                describe: file.function("cudnnGetErrorString")?,
                file,
            })
        }
    }

    /// `action` completes "cuDNN failed to".
    pub(super) fn check(&self, status: Status, action: impl Display) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: it returns a static string for any status.
        let meaning = unsafe { CStr::from_ptr((self.describe)(status)) }.to_string_lossy();
        Err(Error::device(format!("cuDNN failed to {action}: {meaning} (code {status})")))
    }
}

/// What an attribute's array holds.
///
/// # Safety
/// `Self` has the layout of the C type that `TYPE` stands for.
pub(super) unsafe trait Element: Copy {
    const TYPE: Type;
}

macro_rules! elements {
    ($($element:ty => $ty:ident,)*) => {
        // SAFETY: the pairs are those that cuDNN's reference gives for cudnnBackendAttributeType_t.
        $(unsafe impl Element for $element {
            const TYPE: Type = Type::$ty;
        })*
    };
}

elements! {
    i64 => CUDNN_TYPE_INT64,
    f32 => CUDNN_TYPE_FLOAT,
    DevicePointer => CUDNN_TYPE_VOID_PTR,
    Handle => CUDNN_TYPE_HANDLE,
    Raw => CUDNN_TYPE_BACKEND_DESCRIPTOR,
    NumericalNote => CUDNN_TYPE_NUMERICAL_NOTE,
    cudnnDataType_t => CUDNN_TYPE_DATA_TYPE,
    cudnnConvolutionMode_t => CUDNN_TYPE_CONVOLUTION_MODE,
    cudnnBackendHeurMode_t => CUDNN_TYPE_HEUR_MODE,
}

#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct DevicePointer(pub u64);

/// Not the enum, to which a later release may add.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
#[repr(transparent)]
pub(super) struct NumericalNote(pub u32);

/// It must not outlive the handle and the descriptors that its attributes name.
pub(super) struct Descriptor {
    library: &'static Cudnn,
    pub kind: Kind,
    pub raw: Raw,
}

impl Descriptor {
    pub fn new(library: &'static Cudnn, kind: Kind) -> Result<Self> {
        let mut raw = null_mut();
        // SAFETY: it writes one pointer.
        let status = unsafe { (library.create_descriptor)(kind, &mut raw) };
        library.check(status, format_args!("create a {kind:?}")).map(|()| Self { library, kind, raw })
    }

    pub fn with<T: Element>(self, name: Name, values: &[T]) -> Result<Self> {
        // SAFETY: the array has the type and the length that are given with it.
        let status = unsafe {
            (self.library.set)(self.raw, name, T::TYPE, values.len() as i64, values.as_ptr().cast())
        };
        self.library.check(status, format_args!("set {name:?}")).map(|()| self)
    }

    pub fn finalized(self) -> Result<Self> {
        // SAFETY: the descriptor is alive, and so are those that it names.
        let status = unsafe { (self.library.finalize)(self.raw) };
        self.library.check(status, format_args!("finalize a {:?}", self.kind)).map(|()| self)
    }

    pub fn values<T: Element + Default>(&self, name: Name) -> Result<Vec<T>> {
        let mut values = vec![T::default(); self.read::<T>(name, &mut [])?];
        let count = self.read(name, &mut values)?;
        values.truncate(count);
        Ok(values)
    }

    /// An attribute that holds descriptors, which the caller has to create for it.
    pub fn descriptors(&self, name: Name, kind: Kind) -> Result<Vec<Self>> {
        let blanks = (0..self.read::<Raw>(name, &mut [])?).map(|_| Self::new(self.library, kind));
        let mut descriptors = blanks.collect::<Result<Vec<_>>>()?;
        let count = self.read(name, &mut Vec::from_iter(descriptors.iter().map(|blank| blank.raw)))?;
        descriptors.truncate(count);
        Ok(descriptors)
    }

    /// Returns the number of elements, which is all that an empty slice asks for.
    fn read<T: Element>(&self, name: Name, values: &mut [T]) -> Result<usize> {
        let (mut count, room) = (0, values.len() as i64);
        let values = if values.is_empty() { null_mut() } else { values.as_mut_ptr().cast() };
        // SAFETY: it writes the count, and at most `room` elements of their own type.
        let status = unsafe { (self.library.get)(self.raw, name, T::TYPE, room, &mut count, values) };
        self.library.check(status, format_args!("read {name:?}")).map(|()| count as usize)
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: `new` created it.
        unsafe { (self.library.destroy_descriptor)(self.raw) };
    }
}
