//! The log of host-visible events that `CUDA_SIM_STATS` asks for.

use std::fmt::Arguments;
use std::fs::File;
use std::io::Write;
use std::sync::LazyLock;

static LOG: LazyLock<Option<File>> = LazyLock::new(|| {
    let path = std::env::var_os("CUDA_SIM_STATS")?;
    Some(File::options().create(true).append(true).open(&path).unwrap_or_else(|error| {
        eprintln!("cuda-sim: cannot open CUDA_SIM_STATS file {}: {error}", path.display());
        std::process::exit(2)
    }))
});

/// Appends a JSON object. `fields` holds its other members, with no braces.
pub fn record(event: &str, fields: Arguments) {
    let Some(mut log) = LOG.as_ref() else { return };
    // One write per line keeps the lines of different threads and processes apart.
    if let Err(error) = log.write_all(format!("{{\"event\":\"{event}\",{fields}}}\n").as_bytes()) {
        eprintln!("cuda-sim: cannot write to the CUDA_SIM_STATS file: {error}");
    }
}
