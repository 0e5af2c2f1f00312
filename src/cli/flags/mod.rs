//! The groups of flags that commands share. Each turns itself into the library's options.

mod amp;
mod data;
mod device;
mod files;
mod minimize;
mod parallel;
mod state;
mod update;

pub(super) use amp::{AmpFlags, AmpTuning, Mode, TargetFlag, float_dtype};
pub(super) use data::DataFlags;
pub(super) use device::{DeviceFlags, DeviceName, note_fallback};
pub(super) use files::{OutputFlags, ProgramFlags};
pub(super) use minimize::MinimizeFlags;
pub(super) use parallel::ParallelFlags;
pub(super) use state::{StateFlags, check_distinct};
pub(super) use update::UpdateFlags;

use crate::error::{Error, Result};

/// A usage error about the first of `flags` that was given, if any was.
pub(super) fn refuse(flags: &[(&str, bool)], reason: &str) -> Result<()> {
    match flags.iter().find(|(_, given)| *given) {
        Some((flag, _)) => Err(Error::setting(format!("{flag} {reason}"))),
        None => Ok(()),
    }
}

/// Parses a count that must be at least 1.
pub(super) fn at_least_one<T: TryFrom<u64>>(text: &str) -> Result<T, String> {
    let number = text.parse::<u64>().ok().filter(|&number| number > 0);
    let number = number.ok_or("give a whole number of at least 1")?;
    T::try_from(number).map_err(|_| "the number is too large".to_owned())
}
