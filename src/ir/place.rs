//! Where in its author's code an op was made.

use std::sync::Arc;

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

impl Place {
    /// `None` if nothing is known.
    pub fn shared(self) -> Option<Arc<Self>> {
        (self != Self::default()).then(|| Arc::new(self))
    }
}

/// A module's path and those of the modules around it, the outermost first.
pub(crate) fn enclosing(module: &str) -> impl Iterator<Item = &str> {
    module.match_indices('.').map(|(end, _)| &module[..end]).chain([module])
}

/// The innermost module that holds both.
pub(crate) fn common_module<'a>(one: &'a str, other: &str) -> Option<&'a str> {
    enclosing(one).zip(enclosing(other)).take_while(|(one, other)| one == other).last().map(|(one, _)| one)
}
