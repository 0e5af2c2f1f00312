//! A mixed-precision compiler for training programs.

#![warn(missing_docs, unnameable_types)]

// The command line names the library as any other user does.
#[cfg(feature = "cli")]
extern crate self as halfpass;

#[cfg(feature = "run")]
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
mod inspect;
mod ir;
mod kernel;
mod load;
mod memory;
mod onnx;
mod ops;
mod passes;
#[cfg(feature = "run")]
mod plan;
#[cfg(test)]
mod schema_tests;
mod setting;
mod text;
mod torch;
#[cfg(feature = "run")]
mod train;
#[cfg(feature = "run")]
mod trainer;
mod verify;

#[cfg(feature = "run")]
pub use audit::{AuditOptions, AuditReport, ModeReport, audit, audit_each};
pub use build::{Builder, Conv2d, Init, Value};
#[cfg(feature = "cli")]
pub use cli::{Flags, command_line, command_line_with};
pub use error::{Error, ErrorKind, Fault, Result};
pub use formats::{read_tensors, write_tensors};
pub use ir::{
    Attr, Attrs, Block, DType, Number, Op, Program, Recipe, Role, Slots, Template, Tensor, TensorType, Var,
    VarKind,
};
pub use load::{LoadOptions, ProgramFile};
pub use onnx::OnnxModel;
pub use ops::{CustomOp, Precision, SlotPrecision};
pub use passes::{
    AddLoss, Amp, AmpReport, Average, DataParallel, Decision, DynamicScale, LearningRate, Level, Like,
    LossKind, LossScale, Minimize, Optimizer, OptimizerKind, ParamGrad, Pass, PassManager, Pipeline, Policy,
    Reason, Rounding, Schedule, Target, UpdateRule, append_backward, append_cast_op, append_optimizer,
    copy_to_master_param, create_master_params_grads, master_param_to_train_param,
};
pub use setting::Spelling;
pub use text::escape_controls;
#[cfg(feature = "run")]
pub use train::{
    BenchOptions, BenchReport, Checkpoint, Data, DeviceChoice, Evaluation, Event, LoadReport, Session,
    SessionOptions, StepReport, TrainReport, World, bench, doctor,
};
#[cfg(feature = "run")]
pub use trainer::{TrainOptions, Trainer, check_outputs};
pub use verify::verify;
