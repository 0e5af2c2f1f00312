//! `LSTM`, `GRU` and `RNN`. A node becomes Paddle's `rnn` unless it needs what only `general_rnn` has.

use super::{Node, Rule, many};
use crate::formats::import::Outcome;
use crate::formats::import::graph::Graph;
use crate::formats::import::size::Size;
use crate::formats::import::value::{Contents, Value};
use crate::ir::{Attr, Op};

pub(super) const RULES: &[Rule] = &[
    many(
        "LSTM",
        "activation_alpha activation_beta activations clip direction hidden_size layout input_forget",
        |graph, node| {
            layer(
                graph,
                node,
                &Cell { mode: "LSTM", order: &[0, 2, 3, 1], activations: &["sigmoid", "tanh", "tanh"] },
            )
        },
    ),
    many(
        "GRU",
        "activation_alpha activation_beta activations clip direction hidden_size layout linear_before_reset",
        |graph, node| {
            layer(graph, node, &Cell { mode: "GRU", order: &[1, 0, 2], activations: &["sigmoid", "tanh"] })
        },
    ),
    many(
        "RNN",
        "activation_alpha activation_beta activations clip direction hidden_size layout",
        |graph, node| {
            let is_relu = activations(node).first().is_some_and(|name| name == "relu");
            let (mode, usual) = if is_relu { ("RNN_RELU", "relu") } else { ("RNN_TANH", "tanh") };
            layer(graph, node, &Cell { mode, order: &[0], activations: &[usual] })
        },
    ),
];

struct Cell<'a> {
    mode: &'a str,
    /// For each of the op's gates, its place among the node's.
    order: &'a [i64],
    /// Those that the mode stands for.
    activations: &'a [&'a str],
}

/// The same for the peepholes: ONNX has input, output, forget.
const PEEPHOLE_ORDER: [i64; 3] = [0, 2, 1];

fn activations(node: &Node) -> Vec<String> {
    let names = node.proto.attr("activations").into_iter().flat_map(|attr| &attr.strings);
    names.map(|name| String::from_utf8_lossy(name).to_ascii_lowercase()).collect()
}

/// The blocks of `size` cells along the first axis, in another order.
fn reordered(graph: &mut Graph, x: &Value, order: &[i64], size: i64) -> Outcome<Value> {
    if x.shape.first() != Some(&Size::from(size.saturating_mul(order.len() as i64))) {
        return Err(format!("its weights must have {} gates of {size} cells", order.len()));
    }
    let blocks = order.iter().map(|&block| graph.slice(x, 0, (block * size).into(), size.into()));
    let blocks: Vec<Value> = blocks.collect::<Outcome<_>>()?;
    graph.concat(&blocks, 0)
}

/// The op, without its slots.
fn configured(node: &Node, cell: &Cell, directions: usize) -> Outcome<Op> {
    let mut names = activations(node);
    // `RNN` lists two by default, however many directions it has.
    names.truncate(cell.activations.len() * directions);
    let (clip, reverse) = (node.float("clip", f32::INFINITY), node.text("direction", "") == "reverse");
    let resets_first = cell.mode == "GRU" && !node.flag("linear_before_reset");
    let is_usual = names.is_empty() || names == cell.activations.repeat(directions);
    let has_more = node.optional(7).is_some() || node.flag("input_forget") || clip != f32::INFINITY;
    if is_usual && !has_more && !reverse && !resets_first {
        return Ok(Op::new("rnn"));
    }
    if clip <= 0.0 {
        return Err("its `clip` must be positive".to_owned());
    }
    let numbers = |name: &str| node.proto.attr(name).map_or(Vec::new(), |attr| attr.floats.clone());
    Ok(Op::new("general_rnn")
        .attr("activations", Attr::Strs(names))
        .attr("activation_alpha", numbers("activation_alpha"))
        .attr("activation_beta", numbers("activation_beta"))
        .attr("clip", if clip == f32::INFINITY { 0.0 } else { clip })
        .attr("input_forget", node.flag("input_forget"))
        .attr("linear_before_reset", !resets_first)
        .attr("reverse", reverse))
}

/// The inputs for the slots `WeightList` and `Peephole`.
fn weights(
    graph: &mut Graph,
    node: &Node,
    cell: &Cell,
    directions: i64,
    hidden: i64,
) -> Outcome<Vec<(&'static str, Value)>> {
    let (mut matrices, mut biases, mut peepholes) = (Vec::new(), Vec::new(), Vec::new());
    let rows = hidden.saturating_mul(cell.order.len() as i64);
    for direction in 0..directions {
        let own = |graph: &mut Graph, all: &Value| match all.fixed_size(0)? == directions {
            true => graph.cell(all, 0, direction.into()),
            false => Err(format!("`{}` needs one entry for each direction", all.name)),
        };
        for position in [1, 2] {
            let matrix = own(graph, node.input(position)?)?;
            matrices.push(("WeightList", reordered(graph, &matrix, cell.order, hidden)?));
        }
        for side in 0..2 {
            let bias = match node.optional(3) {
                Some(all) => {
                    let both = own(graph, all)?;
                    let both = graph.reshape(&both, &[2.into(), rows.into()])?;
                    let bias = graph.cell(&both, 0, side.into())?;
                    reordered(graph, &bias, cell.order, hidden)?
                }
                None => zeros(graph, node, &[rows.into()])?,
            };
            biases.push(("WeightList", bias));
        }
        if let Some(all) = node.optional(7) {
            let flat = own(graph, all)?;
            let flat = reordered(graph, &flat, &PEEPHOLE_ORDER, hidden)?;
            peepholes.push(("Peephole", graph.reshape(&flat, &[3.into(), hidden.into()])?));
        }
    }
    Ok([matrices, biases, peepholes].concat())
}

fn zeros(graph: &mut Graph, node: &Node, shape: &[Size]) -> Outcome<Value> {
    let zero = graph.number(node.input(0)?.dtype, 0.0)?;
    graph.expand(&zero, shape)
}

fn layer(graph: &mut Graph, node: &Node, cell: &Cell) -> Outcome<Vec<Value>> {
    let directions = match node.text("direction", "forward") {
        "forward" | "reverse" => 1,
        "bidirectional" => 2,
        _ => return Err(node.unsupported("direction")),
    };
    let batch_first = node.flag("layout");
    let swap = if batch_first { [1, 0, 2] } else { [0, 1, 2] };
    let (x, hidden) = (graph.transpose(node.input(0)?, &swap)?, node.input(2)?.fixed_size(2)?);
    if node.int("hidden_size", hidden) != hidden {
        return Err(format!("its `hidden_size` must be {hidden}, as in its weights"));
    }
    let mut inputs = weights(graph, node, cell, directions, hidden)?;
    let (state_shape, mut states) = ([directions.into(), x.shape[1], hidden.into()], Vec::new());
    for position in if cell.mode == "LSTM" { 5..7 } else { 5..6 } {
        let initial = match node.optional(position) {
            Some(given) => graph.transpose(given, &swap)?,
            None => zeros(graph, node, &state_shape)?,
        };
        states.push(Value { name: graph.fresh("state"), contents: Contents::Computed, ..initial.clone() });
        inputs.push(("PreState", initial));
    }
    inputs.extend(node.optional(4).map(|lengths| ("SequenceLength", lengths.clone())));
    let op = configured(node, cell, directions as usize)?
        .attr("mode", cell.mode)
        .attr("input_size", x.fixed_size(2)?)
        .attr("hidden_size", hidden)
        .attr("is_bidirec", directions == 2);
    let op = states.iter().fold(op, |op, state| op.output("State", &state.name));
    let inputs =
        Vec::from_iter([("Input", &x)].into_iter().chain(inputs.iter().map(|(slot, value)| (*slot, value))));
    let out = graph.emit(op, &inputs)?;

    let out = graph.reshape(&out, &[x.shape[0], x.shape[1], directions.into(), hidden.into()])?;
    let mut outputs = vec![graph.transpose(&out, &if batch_first { [1, 0, 2, 3] } else { [0, 2, 1, 3] })?];
    for state in states.iter().take(node.proto.output.len().saturating_sub(1)) {
        outputs.push(graph.transpose(state, &swap)?);
    }
    Ok(outputs)
}
