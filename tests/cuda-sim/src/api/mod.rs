//! The exported C functions. Each `unsafe` one has the contract of its namesake in the real library.

mod cublas;
mod cublaslt;
mod cudnn;
mod device;
mod kernel;
mod memory;
mod nccl;
mod stream;

use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::status::{Result, Status};

/// A pointer through which a function gives a result.
type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

static INITIALISED: AtomicBool = AtomicBool::new(false);

fn put<T>(out: Out<T>, value: T) -> Result {
    out.ok_or(Status::InvalidValue)?.write(value);
    Ok(())
}

fn require(condition: bool) -> Result {
    if condition { Ok(()) } else { Err(Status::InvalidValue) }
}

fn code(result: Result) -> u32 {
    result.map_or_else(|status| status as u32, |()| 0)
}

/// Runs the body of a function that needs `cuInit` to have succeeded.
fn call(body: impl FnOnce() -> Result) -> u32 {
    code(if INITIALISED.load(Ordering::Relaxed) { body() } else { Err(Status::NotInitialized) })
}
