//! Where in its author's code an op was made.

/// What a model's file records of the code behind an op. It is a label, and changes no result.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub(crate) struct Place {
    /// The path of the innermost module or layer, such as `encoder.block.0.attention`.
    pub module: Option<String>,
    /// Such as `model.py:12: scores = q @ k`.
    pub source: Option<String>,
    /// The ATen operator that an ONNX node was exported from, such as `scaled_dot_product_attention`.
    pub aten: Option<String>,
}
