//! `doctor`: says what this machine has for running programs, and tests it.

use clap::Args;

use super::console::Console;
use super::flags::DeviceName;
use crate::backend::cpu::Isa;
use crate::backend::{cuda, self_test};
use crate::error::{Error, Result};
use crate::train::{DeviceChoice, World};

/// Say which CPU features, driver and libraries are there, and what is missing
#[derive(Debug, Args)]
#[command(after_help = "\
Examples:
  halfpass doctor
  halfpass doctor --device cuda --self-test")]
pub(super) struct Doctor {
    /// Also check every kind of kernel on the device against a plain reference
    #[arg(long)]
    self_test: bool,
    /// The device to test; with cuda, it is an error if CUDA cannot be used
    #[arg(long, value_enum, ignore_case = true, default_value = "auto")]
    device: DeviceName,
}

impl Doctor {
    pub fn execute(self, console: &mut Console) -> Result<()> {
        let mut row = |name: &str, text: &str| console.line(format_args!("{name:<12} {text}"));
        row("halfpass", env!("CARGO_PKG_VERSION"));
        let (isa, cores) = (Isa::detect(), std::thread::available_parallelism().map_or(1, usize::from));
        row("CPU", &format!("{}, {cores} threads, kernels for {}", std::env::consts::ARCH, isa.name()));
        if isa != Isa::Avx512Bf16 {
            row(
                "",
                "it has no AVX-512 bf16 dot products, so half precision saves memory here but little time",
            );
        }
        if self.device != DeviceName::Cpu {
            for finding in cuda::probe() {
                row(&finding.name, &finding.outcome.unwrap_or_else(|missing| format!("missing: {missing}")));
            }
        }
        let (mut device, _) = DeviceChoice::from(self.device).open(0, &World::default())?;
        row("device", device.name());
        if self.self_test {
            let outcomes = self_test(device.as_mut())?;
            let failed =
                outcomes.iter().filter_map(|it| Some(format!("\n  {}: {}", it.name, it.mismatch.as_ref()?)));
            let (failed, total): (Vec<String>, _) = (failed.collect(), outcomes.len());
            if !failed.is_empty() {
                let (count, name) = (failed.len(), device.name());
                return Err(Error::device(format!(
                    "{count} of {total} kernels give wrong results on the {name}, so do not train on it:{}",
                    failed.concat()
                )));
            }
            row("self-test", &format!("all {total} kernels agree with the reference"));
        }
        Ok(())
    }
}
