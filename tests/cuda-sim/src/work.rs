//! The units of work that streams and graphs hold. Device addresses are looked up when the work runs.

use std::sync::{Arc, OnceLock, Weak};
use std::time::Instant;

use crate::context::Handle;
use crate::convolution::Convolution;
use crate::exec::Launch;
use crate::gemm::Gemm;
use crate::memory::{self, Buffer};
use crate::ranks::Collective;
use crate::settings::SETTINGS;
use crate::stats;
use crate::status::{Fault, Status};

pub enum Work {
    Kernel(Launch),
    Gemm(Gemm),
    Convolution(Convolution),
    Collective(Collective),
    Fill {
        to: u64,
        len: usize,
        pattern: Vec<u8>,
    },
    /// An upload from pageable memory, which the driver copies aside before it returns.
    StagedUpload {
        to: u64,
        bytes: Vec<u8>,
    },
    Upload {
        to: u64,
        from: HostBytes,
    },
    Download {
        to: HostBytes,
        from: u64,
    },
    Copy {
        to: u64,
        from: u64,
        len: usize,
    },
    Unmap(u64),
    Timestamp(Arc<OnceLock<Instant>>),
}

/// Host memory that its owner has promised to keep valid until the work has run.
pub struct HostBytes {
    pub address: usize,
    pub len: usize,
    pub pinned: Option<Weak<Buffer>>,
}

impl HostBytes {
    fn start(&self) -> Result<*mut u8, Fault> {
        if self.pinned.as_ref().is_some_and(|buffer| buffer.strong_count() == 0) {
            return Err(Fault::new(Status::IllegalAddress, "the pinned host memory has been freed"));
        }
        Ok(std::ptr::with_exposed_provenance_mut(self.address))
    }
}

impl Work {
    pub fn run(&self) -> Result<(), Fault> {
        match self {
            _ if SETTINGS.records => self.pretend().map_err(|fault| fault.within(self.event())),
            Self::Kernel(launch) => launch.run(),
            _ => self.perform().map_err(|fault| fault.within(self.event())),
        }
    }

    /// What is left of the work when it is only recorded.
    fn pretend(&self) -> Result<(), Fault> {
        match self {
            Self::Gemm(gemm) => gemm.check_bounds(),
            // SAFETY: see `HostBytes`.
            Self::Download { to, .. } => to.start().map(|start| unsafe { start.write_bytes(0, to.len) }),
            Self::Unmap(_) | Self::Timestamp(_) => self.perform(),
            _ => Ok(()),
        }
    }

    fn perform(&self) -> Result<(), Fault> {
        match self {
            Self::Kernel(launch) => launch.run()?,
            Self::Gemm(gemm) => gemm.run()?,
            Self::Convolution(convolution) => convolution.run()?,
            Self::Collective(collective) => collective.run()?,
            Self::Fill { to, len, pattern } => memory::find(*to, *len)?.write(|bytes| match pattern[..] {
                [byte] => bytes.fill(byte),
                _ => bytes.chunks_mut(pattern.len()).for_each(|chunk| chunk.copy_from_slice(pattern)),
            }),
            Self::StagedUpload { to, bytes } => {
                memory::find(*to, bytes.len())?.write(|to| to.copy_from_slice(bytes))
            }
            Self::Upload { to, from } => {
                let start = from.start()?;
                // SAFETY: see `HostBytes`.
                memory::find(*to, from.len)?.write(|to| unsafe { start.copy_to(to.as_mut_ptr(), to.len()) });
            }
            Self::Download { to, from } => {
                let start = to.start()?;
                // SAFETY: see `HostBytes`.
                memory::find(*from, to.len)?
                    .read(|from| unsafe { start.copy_from(from.as_ptr(), from.len()) })?;
            }
            Self::Copy { to, from, len } => memory::find(*to, *len)?.copy_from(&memory::find(*from, *len)?),
            Self::Unmap(address) => memory::unmap(*address),
            Self::Timestamp(time) => _ = time.get_or_init(Instant::now),
        }
        Ok(())
    }

    fn event(&self) -> &'static str {
        match self {
            Self::Kernel(_) => "kernel",
            Self::Gemm(_) => "gemm",
            Self::Convolution(_) => "convolution",
            Self::Collective(_) => "collective",
            Self::Fill { .. } => "memset",
            Self::StagedUpload { .. } | Self::Upload { .. } => "h2d",
            Self::Download { .. } => "d2h",
            Self::Copy { .. } => "d2d",
            Self::Unmap(_) => "free",
            Self::Timestamp(_) => "event",
        }
    }

    pub fn log(&self, stream: Handle, in_graph: bool) {
        let details = match self {
            Self::Kernel(launch) => launch.details(),
            Self::Gemm(gemm) => gemm.details(),
            Self::Convolution(convolution) => convolution.details(),
            Self::Collective(Collective { member, action, element, count, .. }) => format!(
                "\"rank\":{},\"action\":\"{action:?}\",\"type\":\"{element:?}\",\"count\":{count}",
                member.rank
            ),
            Self::StagedUpload { bytes, .. } => format!("\"bytes\":{}", bytes.len()),
            Self::Upload { from: HostBytes { len, .. }, .. }
            | Self::Download { to: HostBytes { len, .. }, .. }
            | Self::Fill { len, .. }
            | Self::Copy { len, .. } => format!("\"bytes\":{len}"),
            Self::Unmap(_) | Self::Timestamp(_) => return,
        };
        stats::record(self.event(), format_args!("{details},\"in_graph\":{in_graph},\"stream\":{stream}"));
    }
}
