//! The element type of each value of a graph, which follows from the graph without any size.

use super::Model;
use super::signature::{Signature, Slot};
use super::tensor::{code_of, dtype_of};
use super::wire::{NodeProto, ValueInfoProto};
use crate::collections::HashMap;
use crate::ir::DType;

/// Types by value, as ONNX numbers them. A value is absent unless its type is certain.
pub(super) struct Dtypes<'a>(HashMap<&'a str, i32>);

impl<'a> Dtypes<'a> {
    /// Takes what the model states, and spreads it among the values that nodes tie, in both directions.
    /// So the result of a node that we know nothing of gets its type from the nodes that read it.
    pub fn of(model: &'a Model) -> Self {
        let graphs = model.graph.all_graphs();
        let infos =
            graphs.iter().flat_map(|graph| graph.value_info.iter().chain(&graph.input).chain(&graph.output));
        let mut codes: HashMap<&str, i32> = infos.filter_map(|it| Some((it.name(), stated(it)?))).collect();
        codes.extend(model.initializers().map(|tensor| (tensor.name(), tensor.data_type())));
        let mut ties: HashMap<&str, Vec<usize>> = HashMap::default();
        let mut groups: Vec<Vec<&str>> = Vec::new();
        for node in model.nodes() {
            let signature = Signature::of(node, model.opset);
            let outputs = node.output.iter().enumerate().filter(|(_, name)| !name.is_empty());
            codes.extend(outputs.filter_map(|(at, name)| Some((name.as_str(), made(node, signature, at)?))));
            let tied = signature.filter(|_| named_type(node).is_none()).map(|it| it.tied(node).collect());
            for group in tied.into_iter().chain(passed_on(node)) {
                group.iter().for_each(|value| ties.entry(value).or_default().push(groups.len()));
                groups.push(group);
            }
        }
        let mut known: Vec<&str> =
            groups.iter().flatten().copied().filter(|it| codes.contains_key(it)).collect();
        while let Some(value) = known.pop() {
            let code = codes[value];
            for group in ties.remove(value).unwrap_or_default() {
                for other in std::mem::take(&mut groups[group]) {
                    codes.entry(other).or_insert_with(|| {
                        known.push(other);
                        code
                    });
                }
            }
        }
        Self(codes)
    }

    /// `None` for a type that is unknown, or that halfpass lacks.
    pub fn get(&self, value: &str) -> Option<DType> {
        dtype_of(*self.0.get(value)?)
    }

    /// Whether all the values that a node ties have one dtype that we know. A few ops let them differ.
    pub fn agree(&self, node: &NodeProto, signature: Signature) -> bool {
        let first = signature.tied(node).next().and_then(|value| self.get(value));
        signature.tied(node).all(|value| first.is_some() && self.get(value) == first)
    }
}

fn stated(info: &ValueInfoProto) -> Option<i32> {
    info.tensor_type()?.elem_type.filter(|&code| code != 0)
}

/// The values that an `If`, `Loop` or `Scan` hands to its bodies or takes from them, in groups of one element type.
fn passed_on(node: &NodeProto) -> Vec<Vec<&str>> {
    // A loop's body gives its condition first.
    let skipped = usize::from(node.op_type() == "Loop");
    let mut groups = Vec::new();
    for body in node.subgraphs().filter(|_| node.is_one_of("If Loop Scan")) {
        let pairs = node
            .input
            .iter()
            .zip(&body.input)
            .chain(node.output.iter().zip(body.output.iter().skip(skipped)));
        groups.extend(
            pairs.filter(|(own, _)| !own.is_empty()).map(|(own, inner)| vec![own.as_str(), inner.name()]),
        );
    }
    groups
}

/// The type that an attribute gives a node's result.
fn named_type(node: &NodeProto) -> Option<i32> {
    let attr = ["to", "dtype", "output_dtype"].into_iter().find_map(|name| node.attr(name));
    attr.filter(|_| node.is_standard())?.i().try_into().ok().filter(|&code| code != 0)
}

/// The type of an output that follows from the node alone.
fn made(node: &NodeProto, signature: Option<Signature>, position: usize) -> Option<i32> {
    if let Some(Slot::Always(dtype)) = signature.map(|signature| signature.output(position)) {
        return Some(code_of(dtype));
    }
    match (node.op_type(), node.attribute.first()) {
        _ if !node.is_standard() => None,
        ("RandomNormal" | "RandomUniform", _) => named_type(node).or(Some(code_of(DType::Fp32))),
        ("ConstantOfShape", None) => Some(code_of(DType::Fp32)),
        ("Constant", Some(attr)) if attr.name().starts_with("value_float") => Some(code_of(DType::Fp32)),
        ("Constant", Some(attr)) if attr.name().starts_with("value_int") => Some(code_of(DType::Int64)),
        ("Constant" | "ConstantOfShape", Some(attr)) => Some(attr.t.as_ref()?.data_type()),
        ("SequenceEmpty", _) => None,
        _ => named_type(node).filter(|_| position == 0),
    }
}
