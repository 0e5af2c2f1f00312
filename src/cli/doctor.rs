//! `doctor`: says what this machine has for running programs, and tests it.

use clap::Args;
use halfpass::Result;

use super::console::Console;
use super::flags::DeviceName;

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
    /// The device to test; with cuda, or a self-test beside a GPU, it is an error if CUDA cannot be used
    #[arg(long, value_enum, ignore_case = true, default_value = "auto")]
    device: DeviceName,
}

impl Doctor {
    pub fn execute(self, console: &mut Console) -> Result<()> {
        halfpass::doctor(self.device.into(), self.self_test, |name, text| {
            // A missing library is followed by a line for each place that was tried.
            console.print(format_args!("{name:<12} {text}\n"));
        })
    }
}
