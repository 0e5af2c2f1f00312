//! The def-use graph of a block, and the one way to walk it.
//!
//! Programs are not SSA, so its nodes are ops and *values*: a variable between two writes.
//! An op that owns sub-blocks also reads and writes whatever they do.

use petgraph::Direction::{self, Incoming, Outgoing};
use petgraph::graph::{DiGraph, EdgeReference, NodeIndex};
use petgraph::visit::{Dfs, EdgeFiltered, EdgeRef, Reversed, VisitMap, Visitable};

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

/// Ops come first, then values; an edge holds its slot.
type Graph<'a> = DiGraph<(), &'a str, usize>;
type Visited = <Graph<'static> as Visitable>::Map;

pub(crate) struct DefUse<'a> {
    graph: Graph<'a>,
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

    /// The graph alone, to keep beside its block: it has no variables' names, and every slot is empty.
    #[cfg(feature = "run")]
    pub fn without_names(&self) -> DefUse<'static> {
        DefUse {
            graph: self.graph.map(|_, ()| (), |_, _| ""),
            op_count: self.op_count,
            names: vec![""; self.names.len()],
            latest: HashMap::default(),
        }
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
        self.graph.edges_directed(self.node(value), Incoming).last().map(|edge| self.describe(edge))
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
        let reached = self.walk_back(values, |_| true, |_| true);
        (0..self.op_count).map(|op| reached.has(OpId(op))).collect()
    }

    /// All that `starts` depend on, themselves included, along the reads and the writes that are accepted.
    ///
    /// An op is reached through an accepted write, and left through its accepted reads.
    pub fn walk_back<N: Into<Node>>(
        &self,
        starts: impl IntoIterator<Item = N>,
        write: impl Fn(Use<'a>) -> bool,
        read: impl Fn(Use<'a>) -> bool,
    ) -> Reached {
        self.walk(starts, Incoming, [&read, &write])
    }

    /// All that depends on `starts`, themselves included, along the reads and the writes that are accepted.
    ///
    /// An op is reached through an accepted read, and left through its accepted writes.
    pub fn walk_forward<N: Into<Node>>(
        &self,
        starts: impl IntoIterator<Item = N>,
        read: impl Fn(Use<'a>) -> bool,
        write: impl Fn(Use<'a>) -> bool,
    ) -> Reached {
        self.walk(starts, Outgoing, [&read, &write])
    }

    fn walk<N: Into<Node>>(
        &self,
        starts: impl IntoIterator<Item = N>,
        direction: Direction,
        [read, write]: [&dyn Fn(Use<'a>) -> bool; 2],
    ) -> Reached {
        let accepted = EdgeFiltered::from_fn(&self.graph, |edge| {
            let accepts = if edge.target().index() < self.op_count { read } else { write };
            accepts(self.describe(edge))
        });
        let mut search = Dfs::empty(&self.graph);
        search.stack.extend(starts.into_iter().map(|start| start.into().index(self.op_count)));
        let (mut ops, mut values) = (Vec::new(), Vec::new());
        while let Some(node) = match direction {
            Outgoing => search.next(&accepted),
            Incoming => search.next(Reversed(&accepted)),
        } {
            match node.index().checked_sub(self.op_count) {
                Some(value) => values.push(ValueId(value)),
                None => ops.push(OpId(node.index())),
            }
        }
        Reached { ops, values, visited: search.discovered, op_count: self.op_count }
    }

    fn add_value(&mut self, name: &'a str) -> ValueId {
        let value = ValueId(self.names.len());
        self.graph.add_node(());
        self.names.push(name);
        self.latest.insert(name, value);
        value
    }

    fn node(&self, value: ValueId) -> NodeIndex<usize> {
        Node::Value(value).index(self.op_count)
    }

    fn describe(&self, edge: EdgeReference<'_, &'a str, usize>) -> Use<'a> {
        let (source, target) = (edge.source().index(), edge.target().index());
        let value = ValueId(source.max(target) - self.op_count);
        Use { op: OpId(source.min(target)), slot: edge.weight(), value }
    }

    fn uses(&self, node: NodeIndex<usize>, direction: Direction) -> Vec<Use<'a>> {
        let edges = self.graph.edges_directed(node, direction);
        let mut uses: Vec<_> = edges.map(|edge| self.describe(edge)).collect();
        // petgraph lists the newest edge first.
        uses.reverse();
        uses
    }
}

/// An op or a value.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Node {
    Op(OpId),
    Value(ValueId),
}

impl Node {
    fn index(self, op_count: usize) -> NodeIndex<usize> {
        NodeIndex::new(match self {
            Self::Op(op) => op.0,
            Self::Value(value) => op_count + value.0,
        })
    }
}

impl From<OpId> for Node {
    fn from(op: OpId) -> Self {
        Self::Op(op)
    }
}

impl From<ValueId> for Node {
    fn from(value: ValueId) -> Self {
        Self::Value(value)
    }
}

/// What a walk came to, depth first.
pub(crate) struct Reached {
    pub ops: Vec<OpId>,
    pub values: Vec<ValueId>,
    visited: Visited,
    op_count: usize,
}

impl Reached {
    pub fn has(&self, node: impl Into<Node>) -> bool {
        self.visited.is_visited(&node.into().index(self.op_count))
    }
}
