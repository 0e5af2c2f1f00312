//! Tests of the library and the command line, in one binary because linking is slow.

#[cfg(feature = "cli")]
mod audit;
#[cfg(feature = "cli")]
mod backward;
#[cfg(feature = "cli")]
mod builder;
#[cfg(feature = "cli")]
mod cli;
#[cfg(feature = "cli")]
mod control_flow;
#[cfg(feature = "cli")]
mod cuda;
#[cfg(feature = "cli")]
mod cuda_record;
#[cfg(feature = "cli")]
mod custom_ops;
mod examples;
#[cfg(feature = "cli")]
mod faults;
mod ir_examples;
mod judge;
mod layers;
#[cfg(feature = "cli")]
mod manual;
#[cfg(feature = "cli")]
mod minimize;
#[cfg(feature = "cli")]
mod narrow;
#[cfg(feature = "cli")]
mod onnx;
mod onnx_output;
mod parallel;
#[cfg(feature = "cli")]
mod pir;
#[cfg(feature = "cli")]
mod pitfalls;
mod policy_file;
mod public_api;
mod random_programs;
mod rewrite_cases;
#[cfg(feature = "cli")]
mod rewrite_properties;
#[cfg(feature = "cli")]
mod sequences;
#[cfg(feature = "cli")]
mod session;
#[cfg(feature = "cli")]
mod slow_reference;
#[cfg_attr(not(feature = "cli"), allow(dead_code))]
mod support;
#[cfg(feature = "cli")]
mod targets;
#[cfg(feature = "cli")]
mod tensors;
#[cfg(feature = "cli")]
mod vision;
