//! Says what a machine has for running programs, and tests it.

use super::{DeviceChoice, World};
use crate::backend::cpu::Isa;
use crate::backend::{self, cuda};
use crate::error::{Error, Result};

/// Gives `report` a name and a finding for the CPU, the driver and each library, and opens the device.
///
/// With `self_test`, it also checks every kind of kernel on that device against a plain reference.
///
/// # Errors
/// If the device cannot be used, or gives wrong results.
pub fn doctor(device: DeviceChoice, self_test: bool, mut report: impl FnMut(&str, &str)) -> Result<()> {
    report("halfpass", env!("CARGO_PKG_VERSION"));
    let (isa, cores) = (Isa::detect(), std::thread::available_parallelism().map_or(1, usize::from));
    report("CPU", &format!("{}, {cores} threads, kernels for {}", std::env::consts::ARCH, isa.name()));
    if isa != Isa::Avx512Bf16 {
        report(
            "",
            "it has no AVX-512 bf16 dot products, so half precision saves memory here but little time",
        );
    }
    if device != DeviceChoice::Cpu {
        for finding in cuda::probe() {
            report(&finding.name, &finding.outcome.unwrap_or_else(|missing| format!("missing: {missing}")));
        }
    }
    let (mut device, _) = device.open(0, &World::default())?;
    report("device", device.name());
    if self_test {
        let outcomes = backend::self_test(device.as_mut())?;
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
        report("self-test", &format!("all {total} kernels agree with the reference"));
    }
    Ok(())
}
