//! Nodes that write elements by position.

use std::collections::HashMap;

use super::indexing::merged_rows;
use super::{Node, Rule, one};
use crate::formats::import::Outcome;
use crate::formats::import::graph::Graph;
use crate::formats::import::size::{Size, replaced};
use crate::formats::import::value::Value;
use crate::ir::{DType, Op};

pub(super) const RULES: &[Rule] = &[
    one("Scatter", "axis", scatter_elements),
    one("ScatterElements", "axis reduction", scatter_elements),
    one("ScatterND", "reduction", |graph, node| {
        scatter_rows(graph, [node.input(0)?, node.input(1)?, node.input(2)?], 0, reduction(node)?)
    }),
    one("TensorScatter", "axis mode", update_cache),
];

/// As `put_along_axis` names it.
fn reduction(node: &Node) -> Outcome<&'static str> {
    let names = [
        ("none", "assign"),
        ("add", "add"),
        ("mean", "mean"),
        ("mul", "mul"),
        ("max", "amax"),
        ("min", "amin"),
    ];
    let found = names.into_iter().find(|(name, _)| *name == node.text("reduction", "none"));
    found.map(|(_, ours)| ours).ok_or_else(|| node.unsupported("reduction"))
}

fn put(
    graph: &mut Graph,
    [x, indices, updates]: [&Value; 3],
    axis: usize,
    reduction: &str,
) -> Outcome<Value> {
    if reduction == "mean" && !x.dtype.is_float() {
        // A mean of integers rounds down.
        let (terms, more) = (graph.cast(x, DType::Int64)?, graph.cast(updates, DType::Int64)?);
        let sums = put(graph, [&terms, indices, &more], axis, "add")?;
        let (ones, more) =
            (graph.filled_like(x, DType::Int64, 1.0)?, graph.filled_like(updates, DType::Int64, 1.0)?);
        let counts = put(graph, [&ones, indices, &more], axis, "add")?;
        let means = graph.binary("elementwise_floordiv", &sums, &counts)?;
        return graph.cast(&means, x.dtype);
    }
    let op = Op::new("put_along_axis").attr("Axis", axis as i64).attr("Reduce", reduction);
    graph.emit(op, &[("Input", x), ("Index", indices), ("Value", updates)])
}

fn scatter_elements(graph: &mut Graph, node: &Node) -> Outcome<Value> {
    let x = node.input(0)?;
    let axis = x.axis(node.int("axis", 0))?;
    let indices = graph.wrap(node.input(1)?, x.shape[axis])?;
    put(graph, [x, &indices, node.input(2)?], axis, reduction(node)?)
}

/// Updates the slices that tuples of indices name. The first `shared` axes need no index.
fn scatter_rows(
    graph: &mut Graph,
    [x, tuples, updates]: [&Value; 3],
    shared: usize,
    reduction: &str,
) -> Outcome<Value> {
    let (rows, positions) = merged_rows(graph, x, tuples, shared)?;
    let count = Size::product(&positions.shape)?;
    let positions = graph.reshape(&positions, &[count])?;
    let updates = graph.reshape(updates, &replaced(&rows.shape, 0, &[count]))?;
    let result = match reduction {
        "assign" => match folded(graph, &rows, &positions, &updates) {
            Some(result) => result,
            None => {
                graph.emit(Op::new("scatter"), &[("X", &rows), ("Ids", &positions), ("Updates", &updates)])?
            }
        },
        "add" => graph
            .emit(Op::new("index_add"), &[("X", &rows), ("Index", &positions), ("AddValue", &updates)])?,
        _ => {
            let column = graph.along(&positions, 0, rows.rank())?;
            let indices = graph.expand(&column, &updates.shape)?;
            put(graph, [&rows, &indices, &updates], 0, reduction)?
        }
    };
    graph.reshape(&result, &x.shape)
}

/// Exporters also assign to shapes and masks, which must stay known.
fn folded(graph: &mut Graph, rows: &Value, positions: &Value, updates: &Value) -> Option<Value> {
    let count = positions.shape[0].fixed().filter(|_| rows.is_known() && updates.is_known())?;
    let target = |update: usize| {
        let row = positions.element(update)?.size()?.fixed()?;
        (0..rows.shape[0].base).contains(&row).then_some((row as usize, update))
    };
    let sources: HashMap<usize, usize> = (0..count as usize).map(target).collect::<Option<_>>()?;
    graph.fold(rows.dtype, &rows.shape, |place| match sources.get(&place[0]) {
        Some(&update) => updates.at(&[&[update], &place[1..]].concat()),
        None => rows.at(place),
    })
}

/// Writes each row's new entries into its cache, from the place that the row has reached.
fn update_cache(graph: &mut Graph, node: &Node) -> Outcome<Value> {
    let (cache, update) = (node.input(0)?, node.input(1)?);
    let axis = cache.axis(node.int("axis", -2))?;
    if axis == 0 || update.rank() != cache.rank() {
        return Err(format!("`{}` needs the axes of `{}`, with the batch first", update.name, cache.name));
    }
    let order = Vec::from_iter([0, axis].into_iter().chain((1..cache.rank()).filter(|&other| other != axis)));
    let (cache, update) = (graph.transpose(cache, &order)?, graph.transpose(update, &order)?);
    let shape = [cache.shape[0], update.shape[1], Size::ONE];
    let mut places = graph.places(&shape, 1)?;
    if let Some(starts) = node.optional(2) {
        let starts = graph.cast(starts, DType::Int64)?;
        let starts = graph.along(&starts, 0, 3)?;
        places = graph.add(&places, &starts)?;
    }
    match node.text("mode", "linear") {
        "linear" => {}
        "circular" => {
            let size = graph.size(cache.shape[1])?;
            places = graph.binary("elementwise_mod", &places, &size)?;
        }
        _ => return Err(node.unsupported("mode")),
    }
    let places = graph.expand(&places, &shape)?;
    let result = scatter_rows(graph, [&cache, &places, &update], 1, "assign")?;
    let back = [0].into_iter().chain(2..=axis).chain([1]).chain(axis + 1..cache.rank());
    graph.transpose(&result, &Vec::from_iter(back))
}
