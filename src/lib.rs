//! A mixed-precision compiler for training programs.

#![warn(missing_docs, unnameable_types)]
// Lowerings, data readers and the like are part of every build, but only sessions and commands call them.
#![cfg_attr(not(feature = "cli"), allow(dead_code, unused_imports))]

#[cfg(feature = "cli")]
mod audit;
#[cfg(feature = "run")]
mod backend;
mod build;
#[cfg(feature = "cli")]
mod cli;
mod collections;
mod concurrent;
mod error;
mod formats;
#[cfg(all(test, feature = "run"))]
mod fuzz_tests;
mod ir;
mod kernel;
mod memory;
mod onnx;
mod ops;
mod passes;
#[cfg(feature = "run")]
mod plan;
#[cfg(test)]
mod schema_tests;
#[cfg(feature = "run")]
mod train;
mod verify;

pub use build::{Builder, Conv2d, Init, Value};
#[cfg(feature = "cli")]
pub use cli::command_line;
pub use error::{Error, ErrorKind, Fault, Result};
pub use formats::{read_tensors, write_tensors};
pub use ir::{Attr, Attrs, Block, DType, Number, Op, Program, Role, Slots, Tensor, TensorType, Var, VarKind};
pub use onnx::OnnxModel;
pub use ops::{CustomOp, Precision, SlotPrecision};
pub use passes::{
    AddLoss, Amp, AmpReport, Average, DataParallel, Decision, DynamicScale, Level, LossKind, LossScale,
    Minimize, Optimizer, OptimizerKind, ParamGrad, Pass, PassManager, Policy, Reason, Schedule, Target,
    UpdateRule, append_backward, append_cast_op, append_optimizer, copy_to_master_param,
    create_master_params_grads, master_param_to_train_param,
};
#[cfg(feature = "run")]
pub use train::{DeviceChoice, Evaluation, Session, SessionOptions, StepReport};
pub use verify::verify;
