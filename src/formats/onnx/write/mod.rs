//! Changes a model's own graph and writes it, so that all that halfpass does not understand survives.
//!
//! `plan` spells the rewrite's decisions out for each value, `retype` edits the graph to match,
//! `weights` replaces stored values, and `file` writes the result.

mod file;
mod plan;
mod retype;
mod weights;

pub(crate) use plan::Precisions;

use super::wire::{GraphProto, NodeProto};

/// The bodies of a node, at any depth.
fn nested_graphs(node: &NodeProto) -> Vec<&GraphProto> {
    let mut graphs: Vec<&GraphProto> = node.subgraphs().collect();
    let mut next = 0;
    while let Some(&graph) = graphs.get(next) {
        graphs.extend(graph.node.iter().flat_map(NodeProto::subgraphs));
        next += 1;
    }
    graphs
}

/// Every value name that a graph mentions outside its nodes' bodies.
fn value_names(graph: &GraphProto) -> impl Iterator<Item = &str> {
    let declared = graph.input.iter().chain(&graph.output).chain(&graph.value_info).map(|value| value.name());
    let sparse = graph.sparse_initializer.iter().filter_map(|sparse| sparse.values.as_ref());
    let stored = graph.initializer.iter().chain(sparse).map(|tensor| tensor.name());
    let used = graph.node.iter().flat_map(|node| node.input.iter().chain(&node.output)).map(String::as_str);
    declared.chain(stored).chain(used)
}
