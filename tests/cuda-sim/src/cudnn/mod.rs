//! The part of cuDNN's graph API that a lone convolution needs. The numbers are those of `cudnn_graph.h`.

pub mod descriptor;
pub mod engines;
pub mod graph;

use std::fmt::Display;
use std::sync::LazyLock;

use crate::context::{Handle, Registry};

/// The stream of each cuDNN handle.
pub static HANDLES: Registry<std::sync::Mutex<Handle>> = Registry::new();

#[derive(Clone, Copy)]
pub enum Error {
    NotInitialized = 1001,
    BadParam = 2000,
    NotSupported = 3000,
    ExecutionFailed = 5000,
}

pub type Result<T = ()> = std::result::Result<T, Error>;

impl Error {
    /// Prints the rule that was broken, which a bare status code cannot carry.
    pub fn because(self, rule: impl Display) -> Self {
        eprintln!("cuda-sim: cuDNN: {rule}");
        self
    }

    pub fn unless(self, condition: bool, rule: impl Display) -> Result {
        if condition { Ok(()) } else { Err(self.because(rule)) }
    }
}

/// What `CUDA_SIM_CUDNN` asks to be wrong with the library.
#[derive(Clone, Copy, PartialEq)]
pub enum Flaw {
    Absent,
    OtherCuda,
    NoHandle,
    NoEngine,
    NoRun,
    NoCapture,
    WrongElement,
    WrongLayout,
    SkipsElement,
    WritesNothing,
}

pub static FLAW: LazyLock<Option<Flaw>> = LazyLock::new(|| {
    Some(match std::env::var("CUDA_SIM_CUDNN").ok()?.as_str() {
        "absent" => Flaw::Absent,
        "other-cuda" => Flaw::OtherCuda,
        "no-handle" => Flaw::NoHandle,
        "no-engine" => Flaw::NoEngine,
        "no-run" => Flaw::NoRun,
        "no-capture" => Flaw::NoCapture,
        "wrong-element" => Flaw::WrongElement,
        "wrong-layout" => Flaw::WrongLayout,
        "skips-element" => Flaw::SkipsElement,
        "writes-nothing" => Flaw::WritesNothing,
        other => {
            eprintln!(
                "cuda-sim: CUDA_SIM_CUDNN cannot be `{other}`; tests/cuda-sim/README.md lists its values"
            );
            std::process::exit(2)
        }
    })
});
