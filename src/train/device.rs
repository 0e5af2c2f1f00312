//! Choosing and opening a device.

use crate::backend::Device;
use crate::backend::cpu::Cpu;
use crate::backend::cuda::Cuda;
use crate::error::Result;

/// Where a session runs.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeviceChoice {
    /// The first CUDA device if one works, else the CPU.
    #[default]
    Auto,
    /// The CPU.
    Cpu,
    /// The first CUDA device. It is an error if there is none.
    Cuda,
}

impl DeviceChoice {
    /// The device and, if `Auto` fell back to the CPU, what CUDA lacks. 0 threads stands for all cores.
    pub(crate) fn open(self, threads: usize) -> Result<(Box<dyn Device>, Option<String>)> {
        let cores = || std::thread::available_parallelism().map_or(1, usize::from);
        let cpu = || Cpu::new(if threads == 0 { cores() } else { threads });
        Ok(match self {
            Self::Cpu => (Box::new(cpu()?), None),
            Self::Cuda => {
                (Box::new(Cuda::new(0).map_err(|error| error.context("cannot run on CUDA"))?), None)
            }
            Self::Auto => match Cuda::new(0) {
                Ok(cuda) => (Box::new(cuda), None),
                Err(missing) => (Box::new(cpu()?), Some(missing.to_string())),
            },
        })
    }
}
