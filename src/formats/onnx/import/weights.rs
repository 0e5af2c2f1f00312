//! Which initializers are parameters.

use std::collections::HashSet;

use crate::error::Result;
use crate::formats::import::graph::Graph;
use crate::formats::import::value::{Contents, Value};
use crate::formats::onnx::Model;
use crate::formats::onnx::tensor::dtype_of;
use crate::formats::onnx::wire::NodeProto;
use crate::ir::{Tensor, VarKind};

/// No trained weight is this large; a table that is holds an attention mask.
const MASK_MAGNITUDE: f64 = 1e30;

/// Declares the floating initializers that have an axis, and returns the value of each whose dtype we have.
pub(super) fn declare(model: &Model, graph: &mut Graph) -> Result<Vec<Value>> {
    let read_by = |kinds: &str, first_input: usize| -> HashSet<&str> {
        let nodes = model.nodes().filter(|node| node.is_one_of(kinds));
        nodes.flat_map(|node| node.input.iter().skip(first_input)).map(String::as_str).collect()
    };
    let statistics = read_by("BatchNormalization", 3);
    // Only these can be masks, so the bulk of a model's weights need not be read.
    let possible_masks = read_by("Add Expand Identity Slice Where", 0);
    let mut values = Vec::new();
    for proto in model.initializers().filter(|proto| dtype_of(proto.data_type()).is_some()) {
        let (name, tensor) = (proto.name(), model.tensor(proto)?);
        if !tensor.dtype().is_float() || tensor.shape().is_empty() || tensor.len() == 0 {
            values.push(Value::of_tensor(name, tensor, Contents::Constant));
            continue;
        }
        let is_mask = possible_masks.contains(name) && tensor.values().any(|it| it.abs() >= MASK_MAGNITUDE);
        let kind = if statistics.contains(name) { VarKind::State } else { VarKind::Param };
        graph.declare_weight(name, tensor.clone(), kind, !is_mask);
        values.push(Value::of_tensor(name, tensor, Contents::Weight));
    }
    Ok(values)
}

/// Drops the weights that no op reads, such as the scales of a `Resize`.
pub(super) fn drop_unread(graph: &mut Graph) {
    let program = &mut graph.program;
    let read = program.main.nested_ops().flat_map(|op| op.inputs.names());
    let read: HashSet<&str> = read.chain(program.outputs.iter().map(String::as_str)).collect();
    program.weights.retain(|name, _| read.contains(name.as_str()));
    program.main.retain_vars(|var| !var.is_persistable() || program.weights.contains_key(&var.name));
}

impl Model {
    /// The value of a `Constant` node, unless its element type would have to be widened.
    pub(super) fn exact_constant(&self, node: &NodeProto) -> Result<Option<Tensor>> {
        let mut tensors = node.attribute.iter().filter_map(|attr| attr.t.as_ref());
        if tensors.all(|it| dtype_of(it.data_type()).is_some()) { self.constant(node) } else { Ok(None) }
    }
}
