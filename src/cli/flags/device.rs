//! Where and how to run.

use clap::{Args, ValueEnum};
use halfpass::{Checkpoint, DeviceChoice, SessionOptions, World};

use super::as_flag;

#[derive(Debug, Args)]
#[command(next_help_heading = "Device")]
pub(in crate::cli) struct DeviceFlags {
    /// Where to run; auto takes CUDA if it works, and cuda never falls back
    #[arg(long, value_enum, ignore_case = true, default_value = "auto")]
    device: DeviceName,
    /// CPU threads [default: one for each core]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,
    /// Decides initial weights, dropout, shuffling and synthetic data [default: 0]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Run every kernel on its own
    #[arg(long)]
    no_fusion: bool,
    /// Save memory by computing activations again in the backward pass; results stay the same
    #[arg(long)]
    recompute: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(in crate::cli) enum DeviceName {
    Auto,
    Cpu,
    Cuda,
}

impl From<DeviceName> for DeviceChoice {
    fn from(name: DeviceName) -> Self {
        match name {
            DeviceName::Auto => Self::Auto,
            DeviceName::Cpu => Self::Cpu,
            DeviceName::Cuda => Self::Cuda,
        }
    }
}

impl DeviceFlags {
    /// Without `--seed`, a resumed run takes that of its checkpoint.
    pub fn options(&self, world: World, resumed: Option<&Checkpoint>) -> SessionOptions {
        let mut options = SessionOptions::default();
        options.device = self.device.into();
        options.threads = self.threads.map_or(0, usize::from);
        options.seed = self.seed.or(resumed.map(Checkpoint::seed)).unwrap_or(0);
        options.fusion = !self.no_fusion;
        options.recompute = self.recompute;
        options.world = world;
        options.spelling = as_flag;
        options
    }
}
