//! Turns the precisions of nodes into a dtype for each value and each use of it.

use super::signature::{Signature, Slot};
use super::{nested_graphs, value_names};
use crate::collections::{HashMap, HashSet};
use crate::error::Result;
use crate::formats::onnx::Model;
use crate::formats::onnx::tensor::dtype_of;
use crate::formats::onnx::wire::NodeProto;
use crate::ir::{DType, Program, Tensor};

/// The dtype that a node reads a value in.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Need {
    /// Whatever the value has.
    Any,
    Exactly(DType),
    /// The second input of a `CastLike`, which gives only this type.
    Like(DType),
}

pub(super) struct Plan<'a> {
    model: &'a Model,
    /// The dtype that each fp32 or half value came with.
    pub old: HashMap<&'a str, DType>,
    /// The values that are now stored or written in another dtype.
    pub new: HashMap<&'a str, DType>,
    /// The initializers and constants among those, converted.
    pub tensors: HashMap<&'a str, Tensor>,
    /// Values that keep their name and dtype: the model's inputs and outputs, and what opaque nodes read.
    pub bound: HashSet<&'a str>,
    /// What each node computes in, if that is fp32 or half.
    pub precisions: Vec<Option<DType>>,
}

impl<'a> Plan<'a> {
    pub fn new(
        model: &'a Model,
        program: &'a Program,
        chosen: &HashMap<&str, DType>,
        half_weights: bool,
    ) -> Result<Self> {
        let (old, bound) = (declared_dtypes(model, program), bound_values(model));
        let (new, tensors, precisions) = Default::default();
        let mut plan = Self { model, old, new, tensors, bound, precisions };
        for (name, node) in model.nodes() {
            let precision = plan.settle(node, chosen.get(name).copied());
            plan.precisions.push(precision);
        }
        plan.convert_constants(half_weights)?;
        for (node, precision) in model.graph.node.iter().zip(&mut plan.precisions) {
            let held = node.output.first().and_then(|value| plan.tensors.get(value.as_str()));
            *precision = held.map(Tensor::dtype).or(*precision);
        }
        Ok(plan)
    }

    /// The dtype that a value is stored or written in from now on.
    pub fn dtype(&self, value: &str) -> Option<DType> {
        self.new.get(value).or_else(|| self.old.get(value)).copied()
    }

    /// The inputs of the node at `index`, each with its need.
    pub fn reads(&self, index: usize) -> impl Iterator<Item = (&'a str, Need)> {
        let node = &self.model.graph.node[index];
        let (signature, precision) = (Signature::of(node, self.model.opset), self.precisions[index]);
        node.input.iter().enumerate().map(move |(position, value)| {
            let slot = signature.map_or(Slot::Kept, |signature| signature.input(position));
            let need = match (self.old.get(value.as_str()), slot, precision) {
                (None, ..) | (_, Slot::AnyFloat, _) => Need::Any,
                (_, Slot::Tied, Some(dtype)) if node.op_type() == "CastLike" => Need::Like(dtype),
                (_, Slot::Tied | Slot::TiedIfFloat, Some(dtype)) => Need::Exactly(dtype),
                (Some(&dtype), ..) => Need::Exactly(dtype),
            };
            (value.as_str(), need)
        })
    }

    /// Gives a node its precision, and its results their dtypes.
    fn settle(&mut self, node: &'a NodeProto, chosen: Option<DType>) -> Option<DType> {
        let opset = self.model.opset;
        let signature = Signature::of(node, opset)?;
        let tied = || signature.tied_inputs(node).chain(signature.tied_outputs(node));
        let own = tied().find_map(|value| self.old.get(value).copied())?;
        // A few ops let these differ. Such a node is left as it is.
        if tied().any(|value| self.old.get(value).is_some_and(|&dtype| dtype != own)) {
            return None;
        }
        self.old.extend(tied().map(|value| (value, own)));
        // A constant's dtype follows from its readers.
        if matches!(node.op_type(), "Constant" | "ConstantOfShape") {
            return Some(own);
        }
        // A cast to another dtype would only have to be cast back.
        if node.op_type() == "Cast" && node.output.iter().any(|value| self.bound.contains(value.as_str())) {
            return Some(own);
        }
        let precision = chosen.filter(|&dtype| signature.allows(dtype, opset)).unwrap_or(own);
        if precision != own {
            self.new.extend(signature.tied_outputs(node).map(|value| (value, precision)));
        }
        Some(precision)
    }

    /// Stores each initializer and constant in the one dtype that all its readers need, if that can hold it.
    fn convert_constants(&mut self, half_weights: bool) -> Result<()> {
        let (model, needs) = (self.model, self.unanimous_needs());
        let target = |value: &str| {
            let dtype = needs.get(value).copied().flatten()?;
            let may_change = !self.bound.contains(value) && (half_weights || !dtype.is_half());
            (may_change && self.old.get(value) != Some(&dtype)).then_some(dtype)
        };
        let mut candidates = Vec::new();
        for proto in &model.graph.initializer {
            if let Some(dtype) = target(proto.name()) {
                candidates.push((proto.name(), model.tensor(proto)?, dtype));
            }
        }
        for node in &model.graph.node {
            if let ([value], Some(signature)) = (&node.output[..], Signature::of(node, model.opset))
                && let Some(dtype) = target(value).filter(|&dtype| signature.allows(dtype, model.opset))
                && let Some(tensor) = model.held_by(node)?
            {
                candidates.push((value, tensor, dtype));
            }
        }
        for (value, tensor, dtype) in candidates.into_iter().filter(|(_, tensor, dtype)| fits(tensor, *dtype))
        {
            self.new.insert(value, dtype);
            self.tensors.insert(value, tensor.cast(dtype));
        }
        Ok(())
    }

    /// For each value whose elements are read: the dtype that all readers need, or `None` if they differ.
    fn unanimous_needs(&self) -> HashMap<&'a str, Option<DType>> {
        let mut needs = HashMap::default();
        for (index, node) in self.model.graph.node.iter().enumerate() {
            for (value, need) in self.reads(index) {
                let dtype = match need {
                    Need::Exactly(dtype) => Some(dtype),
                    Need::Like(_) => continue,
                    Need::Any if matches!(node.op_type(), "Shape" | "Size") => continue,
                    // A cast must see the unrounded value.
                    Need::Any => None,
                };
                let agreed = needs.entry(value).or_insert(dtype);
                *agreed = dtype.filter(|_| *agreed == dtype);
            }
        }
        needs
    }
}

/// Whether the tensor's largest finite element would neither overflow nor become zero.
fn fits(tensor: &Tensor, dtype: DType) -> bool {
    !dtype.loses(tensor.largest_finite())
}

/// The fp32 and half values whose dtype the model states or its translation has inferred.
fn declared_dtypes<'a>(model: &'a Model, program: &'a Program) -> HashMap<&'a str, DType> {
    let graph = &model.graph;
    let inferred = program.main.vars().map(|var| (var.name.as_str(), var.dtype()));
    let infos = graph.value_info.iter().chain(&graph.input).chain(&graph.output);
    let stated = infos.filter_map(|info| Some((info.name(), dtype_of(info.tensor_type()?.elem_type?))));
    let stored = graph.initializer.iter().map(|tensor| (tensor.name(), dtype_of(tensor.data_type())));
    let made =
        graph.node.iter().filter_map(|node| Some((node.output.first()?.as_str(), Some(made_dtype(node)?))));
    let all = inferred.chain(stated).chain(stored).chain(made);
    let is_movable = |dtype: &DType| dtype.is_half() || *dtype == DType::Fp32;
    all.filter_map(|(value, dtype)| Some((value, dtype.filter(is_movable)?))).collect()
}

/// The dtype of a result that a node's attribute decides.
fn made_dtype(node: &NodeProto) -> Option<DType> {
    match (node.op_type(), node.attribute.first()) {
        _ if !node.is_standard() => None,
        ("Cast", _) => dtype_of(node.attr("to")?.i().try_into().ok()?),
        ("ConstantOfShape", None) => Some(DType::Fp32),
        ("Constant", Some(attr)) if attr.name().starts_with("value_float") => Some(DType::Fp32),
        ("Constant" | "ConstantOfShape", Some(attr)) => dtype_of(attr.t.as_ref()?.data_type()),
        _ => None,
    }
}

fn bound_values(model: &Model) -> HashSet<&str> {
    let graph = &model.graph;
    let mut bound: HashSet<&str> =
        graph.input.iter().chain(&graph.output).map(|value| value.name()).collect();
    for node in graph.node.iter().filter(|node| Signature::of(node, model.opset).is_none()) {
        bound.extend(node.input.iter().map(String::as_str));
        bound.extend(nested_graphs(node).into_iter().flat_map(value_names));
    }
    bound
}
