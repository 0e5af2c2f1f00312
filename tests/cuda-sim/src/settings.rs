//! What kind of machine to imitate, read once from the environment.

use std::num::NonZero;
use std::sync::LazyLock;

pub struct Settings {
    /// Compute capability, as ten times the major version plus the minor one.
    pub sm: u32,
    pub memory: usize,
    pub devices: i32,
    pub driver_version: i32,
    pub multiprocessors: u32,
    /// Chooses the orders in which blocks run.
    pub seed: u64,
    /// Whether work is only checked and logged. Device memory then holds nothing.
    pub records: bool,
    /// The collectives, counted from 1, at which this process dies or stops answering.
    pub nccl_die: u64,
    pub nccl_stall: u64,
}

pub static SETTINGS: LazyLock<Settings> = LazyLock::new(|| {
    let records = number("CUDA_SIM_RECORD", 0) != 0;
    Settings {
        sm: number("CUDA_SIM_SM", 90),
        memory: number("CUDA_SIM_MEMORY", if records { 80 << 30 } else { 16 << 30 }),
        devices: number("CUDA_SIM_DEVICES", 1),
        driver_version: number("CUDA_SIM_DRIVER", 13000),
        multiprocessors: number("CUDA_SIM_MULTIPROCESSORS", NonZero::new(132).unwrap()).get(),
        seed: number("CUDA_SIM_SEED", 0),
        records,
        nccl_die: number("CUDA_SIM_NCCL_DIE", u64::MAX),
        nccl_stall: number("CUDA_SIM_NCCL_STALL", u64::MAX),
    }
});

/// Shared memory that a block may use without opting in to more.
pub const DEFAULT_SHARED_BYTES: usize = 48 << 10;
pub const MAX_PARAMETER_BYTES: usize = 4096;
pub const MAX_THREADS: u32 = 1024;
pub const MAX_BLOCK: [u32; 3] = [1024, 1024, 64];
pub const MAX_GRID: [u32; 3] = [i32::MAX as u32, 65535, 65535];
pub const REGISTERS_PER_BLOCK: u32 = 65536;

impl Settings {
    pub fn max_shared_bytes(&self) -> usize {
        match self.sm {
            ..80 => 64 << 10,
            80 | 87 => 163 << 10,
            90..120 => 227 << 10,
            _ => 99 << 10,
        }
    }
}

fn number<T: std::str::FromStr>(name: &str, default: T) -> T {
    let Ok(text) = std::env::var(name) else { return default };
    text.parse().unwrap_or_else(|_| {
        eprintln!("cuda-sim: {name} must be a whole number in its range, not `{text}`");
        std::process::exit(2)
    })
}
