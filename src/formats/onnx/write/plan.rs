//! Spells the rewrite's decisions out as a dtype for each value and each use of it. It makes none of its own.

use crate::collections::{HashMap, HashSet};
use crate::error::Result;
use crate::formats::onnx::Model;
use crate::formats::onnx::dtypes::Dtypes;
use crate::formats::onnx::import::order;
use crate::formats::onnx::signature::{Signature, Slot};
use crate::formats::onnx::wire::{GraphProto, NodeProto};
use crate::ir::{DType, Tensor};

/// What the rewrite has decided.
pub(crate) struct Precisions<'a> {
    /// What each node computes in. The others stay as they are.
    pub nodes: &'a HashMap<String, DType>,
    /// The dtype of each weight, input and output.
    pub values: &'a HashMap<String, DType>,
    /// Whether a constant may be stored in half precision, in place of a cast.
    pub half_constants: bool,
}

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
    old: Dtypes<'a>,
    /// The values that are now stored or written in another dtype.
    pub new: HashMap<&'a str, DType>,
    /// The initializers and constants among those, converted.
    pub tensors: HashMap<&'a str, Tensor>,
    /// Values whose name must hold this dtype: the inputs and outputs of the model and of its bodies,
    /// and what opaque nodes read.
    pub bound: HashMap<&'a str, DType>,
    /// What each node computes in, if the rewrite has said.
    precisions: HashMap<&'a str, DType>,
    /// The nodes whose bodies are edited too.
    pub opened: HashSet<&'a str>,
}

impl<'a> Plan<'a> {
    pub fn new(model: &'a Model, decided: &Precisions) -> Result<Self> {
        let (new, tensors, bound, precisions, opened) = Default::default();
        let mut plan = Self { model, old: Dtypes::of(model), new, tensors, bound, precisions, opened };
        plan.opened = model.nodes().filter(|node| plan.opens(node, decided)).map(NodeProto::name).collect();
        plan.bound = plan.opaque_reads().filter_map(|value| Some((value, plan.old_dtype(value)?))).collect();
        for value in model.graph.input.iter().chain(&model.graph.output).map(|value| value.name()) {
            let dtype = decided.values.get(value).copied().or(plan.old_dtype(value));
            plan.bound.extend(dtype.map(|dtype| (value, dtype)));
        }
        let inputs = model.graph.input.iter().map(|input| input.name());
        plan.new.extend(inputs.filter_map(|input| Some((input, *plan.bound.get(input)?))));
        for node in model.nodes() {
            let precision = decided.nodes.get(node.name()).map(|&precision| plan.apply(node, precision));
            plan.precisions.extend(precision.map(|precision| (node.name(), precision)));
        }
        plan.convert_constants(decided)?;
        Ok(plan)
    }

    /// Whether a node in one of its bodies has a precision, or reads something that is stored in another dtype now.
    fn opens(&self, node: &NodeProto, decided: &Precisions) -> bool {
        let changes =
            |value: &str| decided.values.get(value).is_some_and(|&new| Some(new) != self.old_dtype(value));
        node.is_one_of("If Loop Scan")
            && (node.inner_nodes().any(|inner| decided.nodes.contains_key(inner.name()))
                || order::captured(node).into_iter().any(changes))
    }

    /// What the nodes that we know nothing of read. Of an opened body that is only its inputs and outputs.
    fn opaque_reads(&self) -> impl Iterator<Item = &'a str> {
        let opaque = self.model.nodes().filter(|node| Signature::of(node, self.model.opset).is_none());
        opaque.flat_map(|node| {
            let inner = |body: &'a GraphProto| match self.opened.contains(node.name()) {
                true => Vec::from_iter(body.input.iter().chain(&body.output).map(|value| value.name())),
                false => body.all_values().collect(),
            };
            node.input.iter().map(String::as_str).chain(node.subgraphs().flat_map(inner))
        })
    }

    pub fn precision(&self, node: &NodeProto) -> Option<DType> {
        self.precisions.get(node.name()).copied()
    }

    /// The dtype that a value came with, if that is fp32 or half.
    fn old_dtype(&self, value: &str) -> Option<DType> {
        self.old.get(value).filter(|dtype| dtype.is_half() || *dtype == DType::Fp32)
    }

    /// The dtype that a value is stored or written in from now on.
    pub fn dtype(&self, value: &str) -> Option<DType> {
        self.new.get(value).copied().or_else(|| self.old_dtype(value))
    }

    /// The inputs of a node, each with its need.
    pub fn reads(&self, node: &'a NodeProto) -> impl Iterator<Item = (&'a str, Need)> {
        let (signature, precision) = (Signature::of(node, self.model.opset), self.precision(node));
        node.input.iter().enumerate().map(move |(position, value)| {
            let slot = signature.map_or(Slot::Kept, |signature| signature.input(position));
            let need = match (self.old_dtype(value), slot, precision) {
                (None, ..) | (_, Slot::AnyFloat, _) => Need::Any,
                (Some(own), Slot::Tied, _) if node.op_type() == "CastLike" => {
                    Need::Like(precision.unwrap_or(own))
                }
                (_, Slot::Tied | Slot::TiedIfFloat, Some(dtype)) => Need::Exactly(dtype),
                (Some(dtype), ..) => Need::Exactly(dtype),
            };
            (value.as_str(), need)
        })
    }

    /// Gives a node's results their dtype, and returns that.
    fn apply(&mut self, node: &'a NodeProto, mut precision: DType) -> DType {
        // A cast that would change nothing stands in for the one that must follow it.
        if let ("Cast", [input], [output]) = (node.op_type(), &node.input[..], &node.output[..])
            && self.dtype(input) == Some(precision)
        {
            precision = self.bound.get(output.as_str()).copied().unwrap_or(precision);
        }
        // What a constant holds is converted with the weights.
        let signature =
            Signature::of(node, self.model.opset).filter(|_| !node.is_one_of("Constant ConstantOfShape"));
        for value in signature.iter().flat_map(|signature| signature.tied_outputs(node)) {
            self.new.extend(self.old_dtype(value).map(|_| (value, precision)));
        }
        precision
    }

    /// Converts the weights. A constant that the rewrite has folded into its ops is converted in place of a cast,
    /// if every reader would cast it alike.
    fn convert_constants(&mut self, decided: &Precisions) -> Result<()> {
        let (model, needs) = (self.model, self.unanimous_needs());
        let target = |value: &str, precision: Option<DType>| {
            let agreed = || needs.get(value).copied()?.filter(|it| decided.half_constants || !it.is_half());
            let dtype = precision.or(decided.values.get(value).copied()).or_else(agreed)?;
            (!self.bound.contains_key(value) && self.old_dtype(value)? != dtype).then_some(dtype)
        };
        let mut candidates = Vec::new();
        for proto in model.initializers() {
            if let Some(dtype) = target(proto.name(), None) {
                candidates.push((proto.name(), model.tensor(proto)?, dtype));
            }
        }
        for node in model.nodes() {
            if let ([value], Some(signature)) = (&node.output[..], Signature::of(node, model.opset))
                && let Some(dtype) =
                    target(value, self.precision(node)).filter(|&it| signature.allows(it, model.opset))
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
        for node in self.model.nodes() {
            for (value, need) in self.reads(node) {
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
