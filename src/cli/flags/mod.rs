//! The groups of flags that commands share. Each turns itself into the library's options.

mod amp;
mod data;
mod device;
mod files;
mod minimize;
mod parallel;
mod pipeline;
mod state;
mod update;

use std::path::{Path, PathBuf};

use halfpass::{Error, ErrorKind, Result};

pub(super) use amp::{AmpFlags, AmpTuning, Mode, TargetFlag, float_dtype};
pub(super) use data::DataFlags;
pub(super) use device::{DeviceFlags, DeviceName};
pub(super) use files::{OutputFlags, ProgramFlags};
pub(super) use parallel::ParallelFlags;
pub(super) use pipeline::PipelineFlags;
pub(super) use state::StateFlags;

/// Spells one of the library's settings as our flag for it.
pub(super) fn as_flag(name: &str, value: Option<&str>) -> String {
    let flag = match name {
        "cure" => "policy-out FILE".to_owned(),
        _ => name.replace('_', "-"),
    };
    match value {
        None => format!("--{flag}"),
        // A shell would expand it.
        Some(pattern) if pattern.contains(['*', '?']) => format!("--{flag} '{pattern}'"),
        Some(value) => format!("--{flag} {value}"),
    }
}

/// An error that gives exit status 2.
pub(super) fn usage(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Setting, message)
}

pub(super) fn paths<'a>(paths: impl IntoIterator<Item = &'a PathBuf>) -> Vec<&'a Path> {
    paths.into_iter().map(PathBuf::as_path).collect()
}

/// A usage error about the first of `flags` that was given, if any was.
pub(super) fn refuse(flags: &[(&str, bool)], reason: &str) -> Result<()> {
    match flags.iter().find(|(_, given)| *given) {
        Some((flag, _)) => Err(usage(format!("{flag} {reason}"))),
        None => Ok(()),
    }
}

/// Parses a count that must be at least 1.
pub(super) fn at_least_one<T: TryFrom<u64>>(text: &str) -> Result<T, String> {
    let number = text.parse::<u64>().ok().filter(|&number| number > 0);
    let number = number.ok_or("give a whole number of at least 1")?;
    T::try_from(number).map_err(|_| "the number is too large".to_owned())
}
