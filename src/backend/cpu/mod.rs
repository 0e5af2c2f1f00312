//! The CPU device.

mod conv;
mod isa;
mod matmul;
mod threads;

pub(crate) use isa::Isa;
use threads::Threads;
