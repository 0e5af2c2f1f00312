//! The values that initializers and constant nodes hold.

use crate::error::{Error, Result};
use crate::formats::Tensors;
use crate::formats::limits::excerpt;
use crate::formats::onnx::Model;
use crate::formats::onnx::tensor::{code_of, dtype_of, stored};
use crate::formats::onnx::wire::{AttributeProto, GraphProto, NodeProto, TensorProto};
use crate::ir::Tensor;

impl Model {
    /// Gives the floating initializers and `Constant` nodes the values of the same names, in their own dtypes.
    ///
    /// Other names are passed over, since a translation also keeps what it has folded among its weights.
    pub fn set_weights(&mut self, weights: &Tensors) -> Result<()> {
        let mut graph = self.graph.clone();
        let mut found = Ok(false);
        graph.visit_mut(&mut |graph| {
            if let Ok(earlier) = found {
                found = self.replace_weights(graph, weights).map(|here| earlier || here);
            }
        });
        if !found? && weights.values().any(|tensor| tensor.dtype().is_float()) {
            return Err(Error::file(&self.path, "it has none of these weights; give those of this model"));
        }
        self.graph = graph;
        Ok(())
    }

    /// Says whether the graph itself has any of them.
    fn replace_weights(&self, graph: &mut GraphProto, weights: &Tensors) -> Result<bool> {
        let mut found = false;
        for proto in &mut graph.initializer {
            if let Some(new) = weights.get(proto.name())
                && dtype_of(proto.data_type()).is_some_and(|dtype| dtype.is_float())
            {
                proto.hold(&self.in_place_of(&self.tensor(proto)?, proto.name(), new)?);
                found = true;
            }
        }
        for node in &mut graph.node {
            if let Some((name, new)) = node.output.first().and_then(|name| weights.get_key_value(name))
                && let Some(old) = self.constant(node)?.filter(|old| old.dtype().is_float())
            {
                node.hold(&self.in_place_of(&old, name, new)?);
                found = true;
            }
        }
        Ok(found)
    }

    /// The size of the initializers.
    pub fn weight_bytes(&self) -> u64 {
        let size = |proto: &TensorProto| match stored(proto.data_type()) {
            Some(stored) => stored.bytes_in(&proto.shape().ok()?).ok(),
            None => proto.raw_data.as_ref().map(|bytes| bytes.len()),
        };
        self.initializers().filter_map(size).fold(0, |sum, size| sum.saturating_add(size as u64))
    }

    /// The value of a `Constant`, or the one that a `ConstantOfShape` repeats.
    pub(in crate::formats::onnx) fn held_by(&self, node: &NodeProto) -> Result<Option<Tensor>> {
        match (node.op_type(), node.attr("value")) {
            ("ConstantOfShape", Some(attr)) => attr.t.as_deref().map(|proto| self.tensor(proto)).transpose(),
            ("ConstantOfShape", None) => Tensor::from_f32(&[1], &[0.0]).map(Some),
            _ => self.constant(node),
        }
    }

    fn in_place_of(&self, old: &Tensor, name: &str, new: &Tensor) -> Result<Tensor> {
        if old.shape() == new.shape() {
            return Ok(new.cast(old.dtype()));
        }
        let (name, old, new) = (excerpt(name), old.shape(), new.shape());
        Err(Error::file(&self.path, format!("`{name}` has shape {old:?}, but its new value has {new:?}")))
    }
}

impl TensorProto {
    pub(super) fn of(name: &str, tensor: &Tensor) -> Self {
        let mut proto = Self { name: Some(name.to_owned()), ..Self::default() };
        proto.hold(tensor);
        proto
    }

    /// Replaces the type and the elements, and keeps the name and the notes.
    pub(super) fn hold(&mut self, tensor: &Tensor) {
        let Self { name, doc_string, metadata_props, .. } = std::mem::take(self);
        *self = Self {
            name,
            doc_string,
            metadata_props,
            dims: tensor.shape().iter().map(|&size| size as i64).collect(),
            data_type: Some(code_of(tensor.dtype())),
            raw_data: Some(tensor.shared_bytes()),
            ..Self::default()
        };
    }
}

impl NodeProto {
    /// Replaces the value of a `Constant` or `ConstantOfShape`.
    pub(super) fn hold(&mut self, tensor: &Tensor) {
        let mut proto = self.attribute.pop().and_then(|attr| attr.t).unwrap_or_default();
        proto.hold(tensor);
        self.attribute = vec![AttributeProto::tensor("value", proto)];
    }
}
