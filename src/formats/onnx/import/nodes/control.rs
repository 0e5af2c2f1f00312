//! Nodes that have bodies, and the sequences and optionals that those pass around.
//!
//! A sequence exists only during the translation, so its length must follow from shapes and constants.

use super::{Item, Node, Rule, Translate, one};
use crate::formats::import::Outcome;
use crate::formats::import::graph::Graph;
use crate::formats::import::value::{Element, Value, wrap_axis};
use crate::ir::DType;

const LONGEST_SEQUENCE: usize = 1 << 13;

pub(super) const RULES: &[Rule] = &[
    with_bodies("If", "else_branch then_branch"),
    with_bodies("Loop", "body"),
    with_bodies(
        "Scan",
        "body num_scan_inputs scan_input_axes scan_input_directions scan_output_axes scan_output_directions",
    ),
    Rule { kind: "SequenceEmpty", attrs: "dtype", translate: Translate::ToSequence(|_, _| Ok(Vec::new())) },
    Rule {
        kind: "SequenceConstruct",
        attrs: "",
        translate: Translate::ToSequence(|_, node| Ok(node.inputs.iter().flatten().cloned().collect())),
    },
    on_sequence("SequenceLength", "", |graph, _, tensors| {
        graph.size((tensors.len() as i64).into()).map(Item::Tensor)
    }),
    on_sequence("SequenceAt", "", |_, node, tensors| {
        Ok(Item::Tensor(tensors[place_in(tensors, node.input(1)?.only(Value::ints)?)?].clone()))
    }),
    on_sequence("SequenceInsert", "", insert),
    on_sequence("SequenceErase", "", |_, node, tensors| {
        let mut tensors = tensors.to_vec();
        let place = node.optional(1).map_or(Ok(-1), |place| place.only(Value::ints))?;
        tensors.remove(place_in(&tensors, place)?);
        Ok(Item::Sequence(tensors))
    }),
    on_sequence("ConcatFromSequence", "axis new_axis", |graph, node, tensors| {
        let rank = tensors.first().ok_or("its sequence is empty")?.rank();
        let joined = match node.flag("new_axis") {
            true => stack(graph, tensors, node.int("axis", 0)),
            false => graph.concat(tensors, wrap_axis(node.int("axis", 0), rank)?),
        };
        joined.map(Item::Tensor)
    }),
    one("OptionalHasElement", "", |graph, node| {
        graph.constant(DType::Bool, &[], &[Element::int(node.optional(0).is_some())])
    }),
    one("OptionalGetElement", "", |_, node| node.input(0).cloned()),
];

const fn with_bodies(kind: &'static str, attrs: &'static str) -> Rule {
    Rule { kind, attrs, translate: Translate::Bodies }
}

const fn on_sequence(kind: &'static str, attrs: &'static str, rule: super::OnSequence) -> Rule {
    Rule { kind, attrs, translate: Translate::OnSequence(rule) }
}

/// A place that counts from the end if it is negative.
fn place_in(tensors: &[Value], place: i64) -> Outcome<usize> {
    let length = tensors.len();
    wrap_axis(place, length)
        .map_err(|_| format!("its sequence has {length} tensors, and so no place {place}"))
}

fn insert(_: &mut Graph, node: &Node, tensors: &[Value]) -> Outcome<Item> {
    let (mut tensors, end) = (tensors.to_vec(), tensors.len());
    if end >= LONGEST_SEQUENCE {
        return Err(format!("halfpass translates sequences of at most {LONGEST_SEQUENCE} tensors"));
    }
    let place = node.optional(2).map_or(Ok(end as i64), |place| place.only(Value::ints))?;
    tensors
        .insert(if place == end as i64 { end } else { place_in(&tensors, place)? }, node.input(1)?.clone());
    Ok(Item::Sequence(tensors))
}

/// Joins tensors of one shape along a new axis.
pub(in crate::formats::onnx::import) fn stack(
    graph: &mut Graph,
    tensors: &[Value],
    axis: i64,
) -> Outcome<Value> {
    let first = tensors.first().ok_or("it has nothing to stack")?;
    if tensors.iter().any(|tensor| tensor.shape != first.shape) {
        return Err("the tensors that it stacks differ in shape".to_owned());
    }
    let axis = wrap_axis(axis, first.rank() + 1)?;
    let layers: Vec<Value> = tensors.iter().map(|it| graph.unsqueeze(it, axis)).collect::<Outcome<_>>()?;
    graph.concat(&layers, axis)
}
