//! Tells the rewrite what the model's own graph allows, so that the writer has nothing left to decide.

use super::{order, outline};
use crate::collections::HashSet;
use crate::formats::onnx::Model;
use crate::formats::onnx::dtypes::Dtypes;
use crate::formats::onnx::signature::{Signature, measures};
use crate::formats::onnx::wire::{AttributeProto, NodeProto};
use crate::ir::{DType, GraphLimits, NodeLimits, Program};
use crate::ops::UNTRANSLATED;

pub(super) fn of(model: &Model, dtypes: &Dtypes, program: &Program, counts: HashSet<String>) -> GraphLimits {
    let is_product = |node: &&NodeProto| {
        node.is_one_of("MatMul Gemm") || node.is_one_of("Einsum") && node.input.len() == 2
    };
    let products = HashSet::from_iter(model.graph.node.iter().filter(is_product).map(NodeProto::name));
    let limits = |node: &NodeProto| {
        let signature =
            Signature::of(node, model.opset).filter(|&it| it.may_change && dtypes.agree(node, it))?;
        if accumulates(node) {
            return None;
        }
        let takes_bf16 = signature.allows(DType::Bf16, model.opset);
        Some(NodeLimits {
            takes_bf16,
            takes_fp8: products.contains(node.name()),
            ties_inputs: signature.ties_all_inputs(),
        })
    };
    let fed = HashSet::from_iter(model.fed_inputs().map(|input| input.name()));
    GraphLimits {
        has_bf16: Signature::of_kind("Cast", model.opset)
            .is_some_and(|it| it.allows(DType::Bf16, model.opset)),
        nodes: model.nodes().filter_map(|node| Some((node.name().to_owned(), limits(node)?))).collect(),
        kept: kept(model, program),
        counts,
        outline: outline::of(model),
        stored: model.stored().map(str::to_owned).collect(),
        unguarded: unguarded(model, program),
        defaults: model
            .graph
            .input
            .iter()
            .map(|it| it.name().to_owned())
            .filter(|it| !fed.contains(it.as_str()))
            .collect(),
    }
}

fn unguarded(model: &Model, program: &Program) -> HashSet<String> {
    let carried = program.main.nested_ops().filter(|op| op.attrs.get(UNTRANSLATED).is_some());
    let carried: HashSet<&str> = carried.filter_map(|op| op.node.as_deref()).collect();
    let owners = model.nodes().filter(|node| carried.contains(node.name()));
    owners.flat_map(NodeProto::inner_nodes).map(|node| node.name().to_owned()).collect()
}

/// onnxruntime loads a half scatter that combines its updates, and then fails to run it.
fn accumulates(node: &NodeProto) -> bool {
    let combines = |attr: &AttributeProto| attr.name() == "reduction" && attr.s() != b"none";
    node.op_type().starts_with("Scatter") && node.attribute.iter().any(combines)
}

fn kept(model: &Model, program: &Program) -> HashSet<String> {
    let stored: HashSet<&str> = model.initializers().map(|tensor| tensor.name()).collect();
    let io = model.graph.all_graphs().into_iter().flat_map(|graph| graph.input.iter().chain(&graph.output));
    let mut kept: HashSet<&str> = io.map(|value| value.name()).filter(|name| stored.contains(name)).collect();
    let translated: HashSet<&str> = program.main.nested_ops().filter_map(|op| op.node.as_deref()).collect();
    for node in model.nodes() {
        if !node.inner_nodes().any(|inner| translated.contains(inner.name())) {
            kept.extend(order::captured(node));
        }
        // The rewrite does not see that a folded node reads a weight.
        if !translated.contains(node.name()) {
            let read = node.input.iter().enumerate().filter(|(position, _)| !measures(node, *position));
            kept.extend(read.map(|(_, input)| input.as_str()).filter(|&it| program.weights.contains_key(it)));
        }
    }
    kept.into_iter().map(str::to_owned).collect()
}
