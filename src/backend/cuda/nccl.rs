//! Exchanges GPU memory through NCCL, which is loaded only when it is needed.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null_mut;
use std::sync::{Arc, OnceLock};

use super::driver::Context;
use super::library::{Opened, Wanted};
use super::stream::Stream;
use super::sys::CUstream;
use super::watchdog::{self, Watchdog, Watched};
use crate::backend::{Communicator, World};
use crate::error::{Error, Result};
use crate::ir::DType;
use crate::kernel::Exchange;

const WANTED: Wanted = Wanted { title: "NCCL", stem: "libnccl", companion: "libnccl-net", package: "nccl" };

/// The status of a communicator that is still at work.
const IN_PROGRESS: c_int = 7;

type Comm = *mut c_void;
/// `ncclAllReduce` and `ncclBroadcast`: source, target, count, type, and then the reduction or the root.
type Call = unsafe extern "C" fn(*const c_void, *mut c_void, usize, c_int, c_int, Comm, CUstream) -> c_int;

#[repr(C)]
struct UniqueId([u8; 128]);

struct Library {
    unique_id: unsafe extern "C" fn(*mut UniqueId) -> c_int,
    init_rank: unsafe extern "C" fn(*mut Comm, c_int, UniqueId, c_int) -> c_int,
    all_reduce: Call,
    broadcast: Call,
    async_error: unsafe extern "C" fn(Comm, *mut c_int) -> c_int,
    abort: unsafe extern "C" fn(Comm) -> c_int,
    describe: unsafe extern "C" fn(c_int) -> *const c_char,
    _file: Opened,
}

/// Why NCCL cannot be loaded, if it cannot.
pub(super) fn absence() -> Option<String> {
    Library::get().err().map(|error| error.to_string())
}

impl Library {
    fn get() -> Result<&'static Self> {
        static LIBRARY: OnceLock<Result<Library>> = OnceLock::new();
        let find = || {
            WANTED.find_version(2, Self::bind).map_err(|reasons| {
                let reason = if reasons.is_empty() { "libnccl.so.2 was not found" } else { &reasons };
                Error::device(format!(
                    "several ranks need NCCL, but {reason}; run `pip install nvidia-nccl-cu13` (or -cu12) with the \
                     Python that is on PATH, or add its folder to LD_LIBRARY_PATH"
                ))
            })
        };
        LIBRARY.get_or_init(find).as_ref().map_err(Error::clone)
    }

    fn bind(file: Opened) -> Result<Self, String> {
        // SAFETY: the types are those of nccl.h, and the functions are kept beside their library.
        unsafe {
            Ok(Self {
                unique_id: file.function("ncclGetUniqueId")?,
                init_rank: file.function("ncclCommInitRank")?,
                all_reduce: file.function("ncclAllReduce")?,
                broadcast: file.function("ncclBroadcast")?,
                async_error: file.function("ncclCommGetAsyncError")?,
                abort: file.function("ncclCommAbort")?,
                describe: file.function("ncclGetErrorString")?,
                _file: file,
            })
        }
    }

    fn meaning(&self, status: c_int) -> String {
        // SAFETY: it returns a static string for any status.
        unsafe { CStr::from_ptr((self.describe)(status)) }.to_string_lossy().into_owned()
    }

    /// `action` completes "NCCL failed to".
    fn check(&self, status: c_int, action: &str) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        let meaning = self.meaning(status);
        Err(Error::device(format!("NCCL failed to {action}: {meaning}; NCCL_DEBUG=WARN shows more")))
    }
}

/// This rank's end of a communicator.
pub(super) struct Nccl {
    watchdog: Watchdog,
    link: Arc<Link>,
}

struct Link {
    library: &'static Library,
    comm: Comm,
    stream: Stream,
    context: Arc<Context>,
}

// SAFETY: any thread may use a communicator.
unsafe impl Send for Link {}
// SAFETY: the watchdog keeps calls apart, but for the abort of one that is stuck past the deadline. NCCL makes no
// promise for that, but the only other way out is to hang.
unsafe impl Sync for Link {}

impl Nccl {
    /// All ranks call this, each with its own GPU's context bound, and all fail if one does.
    pub fn connect(context: &Arc<Context>, world: &World) -> Result<Self> {
        let mut id = UniqueId([0; 128]);
        let prepared = Library::get().and_then(|library| {
            if world.is_first() {
                // SAFETY: it writes one id.
                library.check(unsafe { (library.unique_id)(&mut id) }, "start")?;
            }
            Ok((library, Stream::new(context)?, watchdog::timeout()?))
        });
        let (library, stream, timeout) = world.agree(prepared)?;
        world.broadcast(0, &mut id.0)?;
        let mut comm = null_mut();
        // SAFETY: it writes one handle.
        let status = unsafe { (library.init_rank)(&mut comm, world.size as c_int, id, world.rank as c_int) };
        let connected = library.check(status, "connect the ranks (has each a GPU of its own?)");
        let link = Arc::new(Link { library, comm, stream, context: context.clone() });
        let watchdog = connected.and_then(|()| Watchdog::start(link.clone(), timeout));
        world.agree(watchdog.map(|watchdog| Self { watchdog, link }))
    }

    /// The one that its exchanges run on.
    pub fn stream(&self) -> &Stream {
        &self.link.stream
    }

    /// Fails if a collective was given up on, so that nothing computed since can be trusted.
    pub fn check(&self) -> Result<()> {
        self.watchdog.check()
    }
}

impl Communicator for Nccl {
    unsafe fn exchange(&self, exchange: Exchange, dtype: DType, data: *mut u8, len: usize) -> Result<()> {
        let Link { library, comm, stream, .. } = &*self.link;
        let element = match dtype {
            DType::Uint8 | DType::Bool => 1,
            DType::Int32 => 2,
            DType::Int64 => 4,
            DType::Fp16 => 6,
            DType::Fp32 => 7,
            DType::Fp64 => 8,
            DType::Bf16 => 9,
        };
        let (call, argument) = match exchange {
            Exchange::Sum => (library.all_reduce, 0),
            Exchange::Max => (library.all_reduce, 2),
            Exchange::Min => (library.all_reduce, 3),
            Exchange::Broadcast(root) => (library.broadcast, root as c_int),
        };
        let data = data.cast::<c_void>();
        self.watchdog.queue(|| {
            // SAFETY: the caller's conditions; both calls may work in place.
            let status = unsafe { call(data, data, len, element, argument, *comm, stream.handle()) };
            library.check(status, "queue a collective (has another rank died?)")
        })
    }
}

impl Watched for Link {
    fn fault(&self) -> Option<String> {
        let mut status = 0;
        // SAFETY: the communicator has not been aborted, and it writes one status.
        unsafe { (self.library.async_error)(self.comm, &mut status) };
        (status != 0 && status != IN_PROGRESS).then(|| self.library.meaning(status))
    }

    fn is_busy(&self) -> bool {
        self.stream.is_busy()
    }

    /// `ncclCommDestroy` would wait for ranks that may be waiting for this one.
    fn abort(&self) {
        let _ = self.context.bind();
        // SAFETY: `connect` created it, and this is its last use.
        unsafe { (self.library.abort)(self.comm) };
    }
}
