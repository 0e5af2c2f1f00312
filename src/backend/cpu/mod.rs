//! The CPU device.

mod isa;
mod threads;

pub(crate) use isa::Isa;
use threads::Threads;
