//! ONNX models.

mod import;
mod model;
mod tensor;
mod wire;
mod write;

pub(crate) use import::Dims;
pub(crate) use model::Model;
pub(super) use wire::is_model;
