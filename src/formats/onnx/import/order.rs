//! The order in which nodes can be translated. ONNX asks for a sorted graph, but some tools write others.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap, HashSet};

use crate::formats::limits::excerpt;
use crate::formats::onnx::Model;
use crate::formats::onnx::wire::{GraphProto, NodeProto};

/// The values that a graph has before any node runs.
pub(super) fn given(graph: &GraphProto) -> impl Iterator<Item = &str> {
    let sparse = graph.sparse_initializer.iter().filter_map(|sparse| sparse.values.as_ref());
    let initializers = graph.initializer.iter().chain(sparse).map(|tensor| tensor.name());
    initializers.chain(graph.input.iter().map(|input| input.name()))
}

/// What a node reads: its inputs, then what its subgraphs take from the graph around them.
pub(super) fn reads(node: &NodeProto) -> Vec<&str> {
    node.input.iter().map(String::as_str).filter(|name| !name.is_empty()).chain(captured(node)).collect()
}

pub(super) fn captured(node: &NodeProto) -> Vec<&str> {
    let mut names = Vec::new();
    for graph in node.subgraphs() {
        let written = graph.node.iter().flat_map(|node| &node.output).map(String::as_str);
        let mut seen: HashSet<&str> = given(graph).chain(written).collect();
        let read = graph.node.iter().flat_map(reads).chain(graph.output.iter().map(|output| output.name()));
        names.extend(read.filter(|name| seen.insert(name)));
    }
    names
}

/// The nodes' positions, in the file's order as far as each node follows those that it reads from.
pub(in crate::formats::onnx) fn sorted(model: &Model) -> Result<Vec<usize>, String> {
    let mut writers: HashMap<&str, Option<usize>> = given(&model.graph).map(|name| (name, None)).collect();
    for (index, (name, node)) in model.nodes().enumerate() {
        for output in node.output.iter().filter(|output| !output.is_empty()) {
            if writers.insert(output, Some(index)).is_some() {
                let (name, output) = (excerpt(name), excerpt(output));
                return Err(format!("node `{name}` writes `{output}`, which has a value already"));
            }
        }
    }
    if let Some(output) = model.graph.output.iter().find(|output| !writers.contains_key(output.name())) {
        return Err(format!("nothing computes the output `{}`", excerpt(output.name())));
    }
    let count = model.graph.node.len();
    let (mut readers, mut waits_for) = (vec![Vec::new(); count], vec![0usize; count]);
    for (index, (name, node)) in model.nodes().enumerate() {
        for input in reads(node) {
            let missing =
                || format!("node `{}` reads `{}`, which nothing computes", excerpt(name), excerpt(input));
            if let Some(writer) = *writers.get(input).ok_or_else(missing)? {
                readers[writer].push(index);
                waits_for[index] += 1;
            }
        }
    }
    let mut ready: BinaryHeap<_> = (0..count).filter(|&index| waits_for[index] == 0).map(Reverse).collect();
    let mut order = Vec::new();
    while let Some(Reverse(index)) = ready.pop() {
        order.push(index);
        for &reader in &readers[index] {
            waits_for[reader] -= 1;
            ready.extend((waits_for[reader] == 0).then_some(Reverse(reader)));
        }
    }
    match waits_for.iter().position(|&count| count > 0) {
        Some(stuck) => Err(format!("node `{}` depends on a cycle", excerpt(&model.node_names[stuck]))),
        None => Ok(order),
    }
}
