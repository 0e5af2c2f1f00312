//! ONNX models.

mod model;
mod tensor;
mod wire;

pub(crate) use model::Model;
pub(super) use wire::is_model;
