//! Where and how to run.

use clap::{Args, ValueEnum};

use crate::cli::console::Console;
use crate::train::{DeviceChoice, SessionOptions};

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
    pub seed: Option<u64>,
    /// Run every kernel on its own
    #[arg(long)]
    no_fusion: bool,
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
    pub fn options(&self) -> SessionOptions {
        SessionOptions {
            device: self.device.into(),
            threads: self.threads.map_or(0, usize::from),
            seed: self.seed.unwrap_or(0),
            fusion: !self.no_fusion,
            ..SessionOptions::default()
        }
    }
}

/// Says so if the automatic choice fell back to the CPU.
pub(in crate::cli) fn note_fallback(console: &Console, fallback: Option<&str>) {
    if fallback.is_some() {
        console
            .note("running on the CPU, since CUDA is not available; `halfpass doctor` says what is missing");
    }
}
