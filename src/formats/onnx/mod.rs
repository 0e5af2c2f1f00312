//! ONNX models.

mod dtypes;
mod functions;
mod import;
mod model;
mod places;
mod scopes;
mod signature;
mod tensor;
mod wire;
mod write;

pub(crate) use import::Dims;
pub(crate) use model::Model;
pub(super) use wire::is_model;
pub(crate) use write::{Fp8Layer, Precisions};
