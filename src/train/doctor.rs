//! Says what a machine has for running programs, and tests it.

use super::{DeviceChoice, World};
use crate::backend::cpu::Isa;
use crate::backend::{self, Device, Outcome, Verdict, cuda};
use crate::error::{Error, Result};
use crate::setting::setting_at;
use crate::text;

/// Gives `report` a name and a finding for the CPU, the driver and each library, and opens the device.
///
/// With `self_test`, it also checks every kind of kernel on that device against a plain reference, and reports each
/// topic and then a verdict that names the device. `Auto` then tests the CPU only on a machine that has no GPU.
///
/// # Errors
/// If the device cannot be used, refuses a kernel or gives wrong results. The error lists every failure.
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
    let mut gpu = String::new();
    if device != DeviceChoice::Cpu {
        for finding in cuda::probe() {
            let text = finding.outcome.unwrap_or_else(|missing| format!("missing: {missing}"));
            report(&finding.name, &text);
            if finding.name == "GPU 0" {
                gpu = text;
            }
        }
    }
    // A pass on the CPU would hide that the GPU cannot be used.
    let insists = self_test && device == DeviceChoice::Auto && cuda::has_gpu();
    let choice = if insists { DeviceChoice::Cuda } else { device };
    let (mut opened, fell_back) = choice.open(0, &World::default()).map_err(|error| match insists {
        true => Error::device(format!(
            "this machine has a GPU, but halfpass {error}\nTo test the CPU instead, use {}",
            setting_at("device", "cpu")
        )),
        false => error,
    })?;
    report("device", opened.name());
    if !self_test {
        opened.take_notes().iter().for_each(|note| report("note", note));
        return Ok(());
    }
    let (choice, tested) = match opened.name() {
        "cuda" => (DeviceChoice::Cuda, format!("the GPU ({gpu})")),
        _ => (DeviceChoice::Cpu, format!("the CPU ({}, kernels for {})", cpu_name(), isa.name())),
    };
    let verdict = test(opened, choice, &tested, &mut report)?;
    let caveat = if fell_back { "; only the CPU was tested, not CUDA, since no GPU was found" } else { "" };
    report("self-test", &format!("{verdict}{caveat}"));
    Ok(())
}

/// The verdict, or an error that lists every failure.
fn test(
    device: Box<dyn Device>,
    choice: DeviceChoice,
    tested: &str,
    report: &mut impl FnMut(&str, &str),
) -> Result<String> {
    let (mut passed, mut left_out, mut failures) = (0, Vec::new(), Vec::new());
    let reopen = || Ok(choice.open(0, &World::default())?.0);
    let notes = backend::self_test(device, &reopen, |topic, outcomes| {
        let (earlier, mut lack) = (failures.len(), None);
        for Outcome { name, verdict } in outcomes {
            match verdict {
                Verdict::Passed => passed += 1,
                Verdict::Failed(why) => failures.push(format!("\n  {name}: {why}")),
                Verdict::LeftOut(why) => lack = Some(why),
            }
        }
        match lack {
            _ if failures.len() > earlier => report("failed", topic),
            Some(lack) => {
                report("left out", &format!("{topic}: {lack}"));
                left_out.push(topic.to_owned());
            }
            None => report("passed", topic),
        }
    });
    notes.iter().for_each(|note| report("note", note));
    if !failures.is_empty() {
        let count = text::count(failures.len() as u64, "failure");
        return Err(Error::device(format!(
            "{count} on {tested}, so do not train on it:{}",
            failures.concat()
        )));
    }
    let left_out =
        if left_out.is_empty() { String::new() } else { format!("; left out: {}", left_out.join(", ")) };
    Ok(format!("all {passed} kernels agree with the reference on {tested}{left_out}"))
}

/// Linux names only some kinds of processor.
fn cpu_name() -> String {
    let facts = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let name = facts.lines().find_map(|line| line.strip_prefix("model name")?.split_once(':'));
    name.map_or(std::env::consts::ARCH, |(_, name)| name.trim()).to_owned()
}
