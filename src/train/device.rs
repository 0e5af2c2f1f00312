//! Choosing and opening a device.

use crate::backend::cpu::Cpu;
use crate::backend::cuda::Cuda;
use crate::backend::{Device, World};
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
    /// The device, and whether `Auto` fell back to the CPU. 0 threads stands for all of this rank's cores.
    pub(crate) fn open(self, threads: usize, world: &World) -> Result<(Box<dyn Device>, bool)> {
        let cpu = || -> Result<Cpu> {
            let mut cpu = Cpu::new(if threads == 0 { world.cores() } else { threads })?;
            cpu.join(world);
            Ok(cpu)
        };
        Ok(match self {
            Self::Cpu => (Box::new(cpu()?), false),
            Self::Cuda => {
                (Box::new(Cuda::for_rank(world).map_err(|error| error.context("cannot run on CUDA"))?), false)
            }
            Self::Auto => match Cuda::for_rank(world) {
                Ok(cuda) => (Box::new(cuda), false),
                Err(_) => (Box::new(cpu()?), true),
            },
        })
    }
}
