//! What a model computes, in its own terms, so that it is known again whatever it is translated to.

use prost::Message;

use crate::collections::HashMap;
use crate::formats::onnx::Model;
use crate::formats::onnx::wire::{AttributeProto, NodeProto, TensorProto};
use crate::ir::Tensor;

/// The elements of a larger tensor do not count.
const MOST_ELEMENTS: usize = 256;

/// Each node's name and type, with a checksum of its wiring, its attributes and the small constants that it reads.
pub(super) fn of(model: &Model) -> Vec<String> {
    // Training changes the floats that have an axis.
    let is_fixed = |tensor: &Tensor| !tensor.dtype().is_float() || tensor.shape().is_empty();
    let read = |proto: &TensorProto| {
        proto.shape().ok().filter(|shape| shape.iter().product::<usize>() <= MOST_ELEMENTS)?;
        model.tensor(proto).ok().filter(is_fixed)
    };
    let fixed: HashMap<&str, Tensor> =
        model.initializers().filter_map(|it| Some((it.name(), read(it)?))).collect();
    let describe = |node: &NodeProto| {
        let mut hasher = crc32fast::Hasher::new();
        hasher.update(format!("{}{:?}{:?}", node.domain(), node.input, node.output).as_bytes());
        let constant = model.exact_constant(node).ok().flatten();
        for tensor in node.input.iter().filter_map(|name| fixed.get(name.as_str())).chain(&constant) {
            hasher.update(tensor.ty().to_string().as_bytes());
            hasher.update(if tensor.len() <= MOST_ELEMENTS { tensor.bytes() } else { &[] });
        }
        // The nodes of a body have entries of their own.
        for attr in node.attribute.iter().filter(|attr| constant.is_none() && attr.g.is_none()) {
            hasher.update(&AttributeProto { doc_string: None, ..attr.clone() }.encode_to_vec());
        }
        format!("{} ({}, {:08x})", node.name(), node.op_type(), hasher.finalize())
    };
    model.nodes().map(describe).collect()
}
