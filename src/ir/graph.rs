//! The def-use graph of a block.
//!
//! Programs are not SSA, so its nodes are ops and *values*: a variable between two writes.
//! An op that owns sub-blocks also reads and writes whatever they do.

use petgraph::Direction::{Incoming, Outgoing};
use petgraph::graph::{DiGraph, NodeIndex};
use petgraph::visit::EdgeRef;

use super::Block;
use crate::collections::HashMap;

/// The position of an op in its block.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct OpId(pub usize);

/// A value; ids are dense, so side tables are vectors.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct ValueId(pub usize);

/// One read or write of a value.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Use<'a> {
    pub op: OpId,
    /// Empty for a use inside one of the op's sub-blocks.
    pub slot: &'a str,
    pub value: ValueId,
}

pub(crate) struct DefUse<'a> {
    /// Ops come first, then values; an edge holds its slot.
    graph: DiGraph<(), &'a str, usize>,
    op_count: usize,
    names: Vec<&'a str>,
    latest: HashMap<&'a str, ValueId>,
}

impl<'a> DefUse<'a> {
    pub fn of(block: &'a Block) -> Self {
        let op_count = block.ops.len();
        let mut this =
            Self { graph: DiGraph::default(), op_count, names: Vec::new(), latest: HashMap::default() };
        for _ in 0..op_count {
            this.graph.add_node(());
        }
        for (index, op) in block.ops.iter().enumerate() {
            let inner = || op.nested().skip(1);
            let outer = |name: &'a str| block.var(name).map(|_| ("", name));
            let inner_reads = inner().flat_map(|op| op.inputs.names()).filter_map(outer);
            let inner_writes = || inner().flat_map(|op| op.outputs.names()).filter_map(outer);
            // A sub-block may not run, so what it writes may keep its old value.
            for (slot, name) in op.inputs.entries().chain(inner_reads).chain(inner_writes()) {
                let value = this.latest.get(name).copied().unwrap_or_else(|| this.add_value(name));
                this.graph.add_edge(this.node(value), NodeIndex::new(index), slot);
            }
            let first_written = this.names.len();
            for (slot, name) in op.outputs.entries().chain(inner_writes()) {
                let again = this.latest.get(name).copied().filter(|value| value.0 >= first_written);
                let value = again.unwrap_or_else(|| this.add_value(name));
                this.graph.add_edge(NodeIndex::new(index), this.node(value), slot);
            }
        }
        this
    }

    pub fn values(&self) -> impl ExactSizeIterator<Item = ValueId> + use<> {
        (0..self.names.len()).map(ValueId)
    }

    /// The variable that holds the value.
    pub fn name(&self, value: ValueId) -> &'a str {
        self.names[value.0]
    }

    /// What a variable holds when the block ends, if any op uses it.
    pub fn last_value(&self, name: &str) -> Option<ValueId> {
        self.latest.get(name).copied()
    }

    /// `None` for a value that exists before the block starts.
    pub fn writer(&self, value: ValueId) -> Option<Use<'a>> {
        self.uses(self.node(value), Incoming).first().copied()
    }

    /// In program order.
    pub fn readers(&self, value: ValueId) -> Vec<Use<'a>> {
        self.uses(self.node(value), Outgoing)
    }

    /// In the order of the op's input slots, followed by uses in its sub-blocks.
    pub fn reads(&self, op: OpId) -> Vec<Use<'a>> {
        self.uses(NodeIndex::new(op.0), Incoming)
    }

    /// In the order of the op's output slots, followed by uses in its sub-blocks.
    pub fn writes(&self, op: OpId) -> Vec<Use<'a>> {
        self.uses(NodeIndex::new(op.0), Outgoing)
    }

    /// For each op, whether any of `values` depends on it.
    pub fn ops_behind(&self, values: impl IntoIterator<Item = ValueId>) -> Vec<bool> {
        let mut reached = vec![false; self.graph.node_count()];
        let mut pending: Vec<_> = values.into_iter().map(|value| self.node(value)).collect();
        while let Some(node) = pending.pop() {
            if !std::mem::replace(&mut reached[node.index()], true) {
                pending.extend(self.graph.neighbors_directed(node, Incoming));
            }
        }
        reached.truncate(self.op_count);
        reached
    }

    fn add_value(&mut self, name: &'a str) -> ValueId {
        let value = ValueId(self.names.len());
        self.graph.add_node(());
        self.names.push(name);
        self.latest.insert(name, value);
        value
    }

    fn node(&self, value: ValueId) -> NodeIndex<usize> {
        NodeIndex::new(self.op_count + value.0)
    }

    fn uses(&self, node: NodeIndex<usize>, direction: petgraph::Direction) -> Vec<Use<'a>> {
        let describe = |edge: petgraph::graph::EdgeReference<'_, &'a str, usize>| {
            let (source, target) = (edge.source().index(), edge.target().index());
            let value = ValueId(source.max(target) - self.op_count);
            Use { op: OpId(source.min(target)), slot: edge.weight(), value }
        };
        let mut uses: Vec<_> = self.graph.edges_directed(node, direction).map(describe).collect();
        // petgraph lists the newest edge first.
        uses.reverse();
        uses
    }
}
