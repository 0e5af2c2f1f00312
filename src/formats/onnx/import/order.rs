//! The order in which nodes can be translated. ONNX asks for a sorted graph, but some tools write others.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap, HashSet};

use crate::formats::limits::excerpt;
use crate::formats::onnx::wire::{GraphProto, NodeProto};

/// What a node reads: its inputs, then what its subgraphs take from the graph around them.
pub(super) fn reads(node: &NodeProto) -> Vec<&str> {
    node.input.iter().map(String::as_str).filter(|name| !name.is_empty()).chain(captured(node)).collect()
}

pub(in crate::formats::onnx) fn captured(node: &NodeProto) -> Vec<&str> {
    let mut names = Vec::new();
    for graph in node.subgraphs() {
        let mut seen: HashSet<&str> = graph.defined().collect();
        let read = graph.node.iter().flat_map(reads).chain(graph.output.iter().map(|output| output.name()));
        names.extend(read.filter(|name| seen.insert(name)));
    }
    names
}

/// The nodes' positions, in the file's order as far as each node follows those that it reads from.
///
/// A body may read values that it does not define.
pub(in crate::formats::onnx) fn sorted(graph: &GraphProto, is_body: bool) -> Result<Vec<usize>, String> {
    let mut writers: HashMap<&str, Option<usize>> = graph.given().map(|name| (name, None)).collect();
    for (index, node) in graph.node.iter().enumerate() {
        for output in node.output.iter().filter(|output| !output.is_empty()) {
            if writers.insert(output, Some(index)).is_some() {
                let (name, output) = (excerpt(node.name()), excerpt(output));
                return Err(format!("node `{name}` writes `{output}`, which has a value already"));
            }
        }
    }
    if let Some(output) = graph.output.iter().find(|output| !is_body && !writers.contains_key(output.name()))
    {
        return Err(format!("nothing computes the output `{}`", excerpt(output.name())));
    }
    let count = graph.node.len();
    let (mut readers, mut waits_for) = (vec![Vec::new(); count], vec![0usize; count]);
    for (index, node) in graph.node.iter().enumerate() {
        for input in reads(node) {
            let missing = || {
                format!("node `{}` reads `{}`, which nothing computes", excerpt(node.name()), excerpt(input))
            };
            if let Some(writer) =
                writers.get(input).copied().or(is_body.then_some(None)).ok_or_else(missing)?
            {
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
        Some(stuck) => Err(format!("node `{}` depends on a cycle", excerpt(graph.node[stuck].name()))),
        None => Ok(order),
    }
}
