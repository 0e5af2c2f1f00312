//! `If` with a condition that folds, as PyTorch writes around a `squeeze` of a symbolic shape.

use std::collections::HashMap;

use super::{Node, Rule, Translate, find, many};
use crate::formats::import::Outcome;
use crate::formats::import::graph::Graph;
use crate::formats::import::value::{Contents, Value};
use crate::formats::onnx::import::order;
use crate::formats::onnx::wire::NodeProto;

pub(super) const RULES: &[Rule] = &[many("If", "else_branch then_branch", branch)];

fn branch(graph: &mut Graph, node: &Node) -> Outcome<Vec<Value>> {
    let taken = if node.input(0)?.only(Value::ints)? == 0 { "else_branch" } else { "then_branch" };
    let body = node.proto.attr(taken).and_then(|attr| attr.g.as_ref()).ok_or("it lacks a branch")?;
    let mut scope: HashMap<&str, Value> = node.captured.clone();
    let look_up = |scope: &HashMap<&str, Value>, name: &str| {
        scope.get(name).cloned().ok_or_else(|| format!("its branch reads `{name}`, whose type is not known"))
    };
    for proto in &body.node {
        let results = if let Some(tensor) = node.model.exact_constant(proto).map_err(|it| it.to_string())? {
            vec![Value::of_tensor(&graph.fresh("constant"), tensor, Contents::Constant)]
        } else {
            let input = |name: &String| (!name.is_empty()).then(|| look_up(&scope, name)).transpose();
            let inputs = proto.input.iter().map(input).collect::<Outcome<_>>()?;
            let captured = captured(proto, |name| scope.get(name));
            let inner = Node { model: node.model, proto, inputs, captured };
            match find(proto).map_err(|why| format!("{why}, in its branch's {}", proto.op_type()))? {
                Translate::One(rule) => vec![rule(graph, &inner)?],
                Translate::Many(rule) => rule(graph, &inner)?,
                _ => return Err("halfpass does not translate sequences in a branch".to_owned()),
            }
        };
        scope.extend(proto.output.iter().map(String::as_str).zip(results));
    }
    body.output.iter().map(|output| look_up(&scope, output.name())).collect()
}

/// The values that a node's subgraphs may read.
pub(in crate::formats::onnx::import) fn captured<'a, 'v>(
    node: &'a NodeProto,
    look_up: impl Fn(&str) -> Option<&'v Value>,
) -> HashMap<&'a str, Value> {
    let names = if node.subgraphs().next().is_some() { order::reads(node) } else { Vec::new() };
    names.into_iter().filter_map(|name| Some((name, look_up(name)?.clone()))).collect()
}
