//! A node of a half model rounds only its outputs, however many ops it becomes.

use crate::formats::import::Outcome;
use crate::formats::import::graph::Graph;
use crate::formats::import::value::Value;
use crate::formats::onnx::import::nodes::Node;
use crate::ir::{DType, Op};
use crate::ops::{Form, form};

/// Applies a node's rule. If that would round on the way, the rule gets fp32 inputs, and its results are cast back.
pub(super) fn round_once(
    graph: &mut Graph,
    node: &Node,
    rule: impl Fn(&mut Graph, &Node) -> Outcome<Vec<Value>>,
) -> Outcome<Vec<Value>> {
    let start = graph.mark();
    let plain = rule(graph, node)?;
    if !node.inputs.iter().flatten().any(|input| input.dtype.is_half()) || !rounds_early(graph, node, &plain)
    {
        return Ok(plain);
    }
    graph.rewind(&start);
    let widened = |graph: &mut Graph| {
        let mut inputs = node.inputs.clone();
        for input in inputs.iter_mut().flatten().filter(|input| input.dtype.is_half()) {
            *input = graph.cast(input, DType::Fp32)?;
        }
        let wide = rule(graph, &Node { inputs, ..*node })?;
        wide.iter().zip(&plain).map(|(wide, plain)| graph.cast(wide, plain.dtype)).collect::<Outcome<_>>()
    };
    // A rule may need an input as it is stored, and a cast hides that.
    widened(graph).or_else(|_| {
        graph.rewind(&start);
        rule(graph, node)
    })
}

/// Whether the node's ops compute a half value and then compute on, or may have done so while they were folded.
fn rounds_early(graph: &Graph, node: &Node, results: &[Value]) -> bool {
    let inputs = || node.inputs.iter().flatten();
    if inputs().all(Value::is_known) && results.iter().any(|it| it.is_known() && it.dtype.is_half()) {
        return true;
    }
    let makes = |op: &&Op| {
        let is_input = op.outputs.names().any(|name| inputs().any(|input| input.name == name));
        !is_input && (form(&op.kind) == Form::Cast || !form(&op.kind).moves())
    };
    let is_half =
        |op: &Op| op.outputs.names().filter_map(|name| graph.pending_dtype(name)).any(DType::is_half);
    let mut later = graph.pending().iter().filter(makes).skip_while(|op| !is_half(op)).skip(1);
    later.any(|op| !matches!(form(&op.kind), Form::Constant | Form::Cast))
}
