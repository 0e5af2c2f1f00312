//! What an ONNX model's own graph allows of a rewrite of its translation.

use crate::collections::{HashMap, HashSet};

/// The importer fills it in, and the rewrite for the ONNX target obeys it. No file stores it.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct GraphLimits {
    /// Whether the model's opset has bf16 at all.
    pub has_bf16: bool,
    /// The nodes that can be given another precision, by name.
    pub nodes: HashMap<String, NodeLimits>,
    /// Values that keep their dtype, such as those that a subgraph reads.
    pub kept: HashSet<String>,
    /// Floats that the graph computes from integers, and the translation holds as constants.
    pub counts: HashSet<String>,
    /// A line for each node, which is the same in every release. A checkpoint knows its model by these.
    pub outline: Vec<String>,
    /// The values that the model stores or is given, and so that no translation has named.
    pub stored: HashSet<String>,
    /// The nodes in the bodies of untranslated nodes. Their ops lie in line, only to be given a precision.
    pub unguarded: HashSet<String>,
    /// The inputs that are not fed, since they have a default.
    pub defaults: HashSet<String>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct NodeLimits {
    pub takes_bf16: bool,
    /// Whether it is a product of two inputs in the main graph, which can be quantised on their way in.
    pub takes_fp8: bool,
    /// Whether all its floating inputs have one dtype, so that not even a norm's scale can stay fp32.
    pub ties_inputs: bool,
}
