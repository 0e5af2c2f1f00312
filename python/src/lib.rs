//! `halfpass._native`: the library's public API with Python's types. `halfpass/_native.pyi` describes it.

mod audit;
mod failure;
mod program;
mod session;
mod template;
mod tensors;

use pyo3::prelude::*;

/// A program is many small strings and lists; with the system's allocator a rewrite takes half as long again.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[pyfunction]
fn command_line(py: Python, arguments: Vec<std::ffi::OsString>) -> u8 {
    py.detach(|| halfpass::command_line_with(arguments))
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::{
        audit::{AuditReport, audit, audit_each},
        command_line,
        failure::Error,
        program::{Program, Report, policy_json},
        session::{Checkpoint, Session},
        template::{Pipeline, Template, torch_operators},
        tensors::{read_tensors, write_tensors},
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
