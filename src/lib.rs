//! A mixed-precision compiler for training programs.

#![warn(missing_docs)]
#![allow(dead_code, unused_imports)]

#[cfg(feature = "run")]
mod backend;
mod error;
mod ir;
mod kernel;
mod ops;
#[cfg(feature = "run")]
mod plan;
#[cfg(feature = "run")]
mod train;
mod verify;

pub use error::{Error, ErrorKind, Fault, Result};
pub use ir::{Attr, Attrs, Block, DType, Number, Op, Program, Role, Slots, Tensor, TensorType, Var, VarKind};
pub use ops::Precision;
pub use verify::verify;
