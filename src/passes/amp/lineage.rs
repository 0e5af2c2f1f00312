//! Where the values of a forward pass come from: which ops are layers, and which floats are really integers.

use super::flow::Flow;
use crate::ir::graph::{Node, OpId, Reached, Use, ValueId};
use crate::ir::{DType, VarKind};
use crate::ops::{Form, Makes};

pub(super) struct Lineage {
    /// What changes with the data: activations, as opposed to weights and constants.
    pub varying: Reached,
    /// Where integers become floats.
    pub counts: Vec<Node>,
    /// Those floats, moved about at most.
    integers: Reached,
    /// All that follows from them before a matmul or a layer.
    from_integers: Reached,
    /// What floating data, a lookup or a matmul has gone into.
    mixed: Reached,
    layers: Vec<bool>,
    /// The layers, and the ops that compute on what follows from them.
    after_layer: Vec<bool>,
}

impl Lineage {
    pub fn of(flow: &Flow) -> Self {
        let graph = &flow.graph;
        let is_source = |op: &OpId| match flow.meaning(*op) {
            Some(call) => call.def.random,
            None => flow.sites[op.0].reads.is_empty(),
        };
        let sources =
            || flow.data().map(Node::from).chain(flow.forward_ops().filter(is_source).map(Node::from));
        let varying = graph.walk_forward(sources(), |read| flow.reads_elements(read), |_| true);

        let has_weight = |op: OpId| flow.operands(op).any(|value| !varying.has(value));
        let is_plain_layer = |op: OpId| match flow.meaning(op).map(|call| call.form()) {
            Some(Form::Convolution) => true,
            Some(Form::Lookup) => varying.has(op) && has_weight(op),
            Some(_) => false,
            // Whatever an unknown op does with a weight, its result is an activation.
            None => {
                flow.operands(op).any(|value| flow.var(value).is_some_and(|it| it.kind == VarKind::Param))
            }
        };
        let mixers = || flow.forward_ops().filter(|&op| is_plain_layer(op) || multiplies(flow, op));
        let through_floats = |read: Use| flow.reads_floats(read);
        let learnt = graph.walk_forward(mixers(), through_floats, |_| true);
        let mixed = graph.walk_forward(sources().chain(mixers().map(Node::from)), through_floats, |_| true);

        let counts = counts(flow);
        let from_counts = |passes: &dyn Fn(OpId) -> bool| {
            let follows = |read: Use| flow.is_operand(read) && passes(read.op);
            graph.walk_forward(counts.iter().copied(), follows, |_| true)
        };
        let integers = from_counts(&|op| flow.form(op).moves());
        let from_integers = from_counts(&|op| !learnt.has(op));

        let is_layer = |op: OpId| {
            let is_integer = |value: ValueId| integers.has(value) && !mixed.has(value);
            let weighs = multiplies(flow, op) && varying.has(op) && has_weight(op);
            flow.is_forward(op) && (is_plain_layer(op) || weighs && !flow.operands(op).any(is_integer))
        };
        let layers = by_node(flow, is_layer);
        let starts = flow.forward_ops().filter(|op| layers[op.0]);
        let after_layer = graph.walk_forward(starts, through_floats, |_| true);
        let after_layer = by_node(flow, |op| after_layer.has(op));
        Self { varying, counts, integers, from_integers, mixed, layers, after_layer }
    }

    /// A convolution, an embedding lookup, or a matmul of an activation with a weight.
    pub fn is_layer(&self, op: OpId) -> bool {
        self.layers.get(op.0) == Some(&true)
    }

    pub fn is_after_layer(&self, op: OpId) -> bool {
        self.after_layer.get(op.0) == Some(&true)
    }

    /// An integer that was cast to a float.
    pub fn is_integer(&self, value: ValueId) -> bool {
        self.integers.has(value) && !self.mixed.has(value)
    }

    /// Computed from such integers and from constants, as a position divided by a factor is.
    pub fn is_scaled_integer(&self, value: ValueId) -> bool {
        self.from_integers.has(value) && !self.mixed.has(value)
    }

    /// Computed from integers that change with the data, and from no layer. A quantised weight is none.
    pub fn is_position(&self, value: ValueId) -> bool {
        self.from_integers.has(value) && self.varying.has(value)
    }
}

/// For each op, whether `holds` of it or of any op that the target cannot part it from, as a bias from its matmul.
fn by_node(flow: &Flow, holds: impl Fn(OpId) -> bool) -> Vec<bool> {
    let mut flags: Vec<bool> = (0..flow.sites.len()).map(OpId).map(holds).collect();
    for ops in flow.nodes() {
        let any = ops.iter().any(|&op| flags[op]);
        ops.iter().for_each(|&op| flags[op] = any);
    }
    flags
}

pub(super) fn multiplies(flow: &Flow, op: OpId) -> bool {
    matches!(flow.form(op), Form::Matmul | Form::Attention)
}

/// The ops that make wide floats of integers which half precision may not hold, and the constants folded from such ops.
fn counts(flow: &Flow) -> Vec<Node> {
    let graph = &flow.graph;
    let truths = graph.values().filter(|&value| flow.dtype(value) == Some(DType::Bool)).map(Node::from);
    let encoders = flow.forward_ops().filter(|&op| flow.makes(op) == Some(Makes::Mask)).map(Node::from);
    let moves_alone = |read: Use| flow.form(read.op).moves() && flow.data_reads(read.op).take(2).count() == 1;
    let masks =
        graph.walk_forward(truths.chain(encoders), |it| flow.is_data(it) && moves_alone(it), |_| true);

    let is_count =
        |value: ValueId| matches!(flow.dtype(value), Some(DType::Int32 | DType::Int64)) && !masks.has(value);
    let makes_counts = |op: &OpId| {
        let converts = flow.cast_of(*op).is_some_and(|(from, _)| is_count(from));
        let counts_truths = flow.sums(*op) && flow.data_reads(*op).any(|read| masks.has(read.value));
        flow.sites[op.0].writes.iter().any(|write| flow.is_wide(write.value))
            && (converts || counts_truths || flow.makes(*op) == Some(Makes::Count))
    };
    let folded = flow.program.graph_limits.iter().flat_map(|limits| &limits.counts);
    let folded = folded.filter_map(|name| graph.last_value(name));
    let folded = folded.map(|value| graph.writer(value).map_or(value.into(), |write| write.op.into()));
    flow.forward_ops().filter(makes_counts).map(Node::from).chain(folded).collect()
}
