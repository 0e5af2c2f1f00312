//! Keeps signals from ending the process before its work is saved.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use halfpass::{Error, ErrorKind, Result};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

/// From now on Ctrl-C, SIGTERM and the loss of the terminal only raise `stop`.
///
/// So does a second one, since supervisors such as `timeout` send one to the process and one to its group.
pub(super) fn catch_stops(stop: &Arc<AtomicBool>) -> Result<()> {
    let mut signals = [SIGINT, SIGTERM].into_iter().chain(hangup());
    signals.try_for_each(|signal| flag::register(signal, stop.clone()).map(drop)).map_err(|error| {
        Error::new(ErrorKind::Training, format!("cannot catch signals: {error}")).with_source(error)
    })
}

/// SIGHUP, unless the process was started to outlive its terminal, as by `nohup`.
#[cfg(unix)]
fn hangup() -> Option<i32> {
    use std::io::IsTerminal;

    use signal_hook::consts::SIGHUP;

    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let ignored =
        status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    // Only Linux tells. Elsewhere the sign is that `nohup` has taken stderr off the terminal.
    let is_ignored =
        ignored.map_or_else(|| !std::io::stderr().is_terminal(), |mask| mask >> (SIGHUP - 1) & 1 == 1);
    (!is_ignored).then_some(SIGHUP)
}

#[cfg(not(unix))]
fn hangup() -> Option<i32> {
    None
}

/// Makes a write past `ulimit -f` an error like that of a full disk, so that other outputs are still tried.
pub(super) fn survive_file_size_limit() {
    #[cfg(unix)]
    flag::register(signal_hook::consts::SIGXFSZ, Arc::default()).ok();
}
