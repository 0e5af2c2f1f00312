//! The two loss nodes.

use super::{Node, Rule, many, one};
use crate::formats::import::Outcome;
use crate::formats::import::graph::Graph;
use crate::formats::import::size::Size;
use crate::formats::import::value::Value;
use crate::ir::{DType, Op};

const ATTRS: &str = "ignore_index reduction";

pub(super) const RULES: &[Rule] = &[
    one("NegativeLogLikelihoodLoss", ATTRS, |graph, node| likelihood(graph, node, node.input(0)?)),
    many("SoftmaxCrossEntropyLoss", ATTRS, |graph, node| {
        let scores = node.input(0)?;
        let wide = graph.cast(scores, scores.dtype.widened())?;
        let op = Op::new("log_softmax").attr("axis", scores.axis(1)? as i64);
        let logarithms = graph.emit(op, &[("X", &wide)])?;
        let mut outputs = vec![likelihood(graph, node, &logarithms)?];
        outputs.extend((node.proto.output.len() > 1).then_some(logarithms));
        outputs.iter().map(|output| graph.cast(output, scores.dtype)).collect()
    }),
];

fn likelihood(graph: &mut Graph, node: &Node, logarithms: &Value) -> Outcome<Value> {
    let (mut x, mut labels) = (logarithms.clone(), graph.cast(node.input(1)?, DType::Int64)?);
    // Paddle's own kernel takes only rows and images.
    if x.rank() == 3 || x.rank() > 4 {
        let image = [Size::product(&x.shape[2..])?, Size::ONE];
        labels = graph.reshape(&labels, &[&x.shape[..1], &image].concat())?;
        x = graph.reshape(&x, &[&x.shape[..2], &image].concat())?;
    }
    let weights = node.optional(2).map(|weights| graph.cast(weights, x.dtype)).transpose()?;
    let mut inputs = vec![("X", &x), ("Label", &labels)];
    inputs.extend(weights.as_ref().map(|weights| ("Weight", weights)));
    let reduction = node.text("reduction", "mean");
    let op = Op::new("nll_loss")
        .attr("reduction", reduction)
        .attr("ignore_index", node.int("ignore_index", i64::MIN));
    let loss = graph.emit(op.attr("nan_if_empty", true), &inputs)?;
    if reduction == "none" { graph.reshape(&loss, &node.input(1)?.shape) } else { Ok(loss) }
}
