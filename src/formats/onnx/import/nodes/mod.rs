//! How each type of node is translated.

mod attention;
mod control;
mod einsum;
mod indexing;
mod layers;
mod losses;
mod math;
mod random;
mod recurrent;
mod resize;
mod sampling;
mod scatter;
mod shapes;
mod sorting;
mod windows;

pub(super) use control::stack;

use crate::formats::import::Outcome;
use crate::formats::import::graph::Graph;
use crate::formats::import::value::Value;
use crate::formats::onnx::Model;
use crate::formats::onnx::wire::NodeProto;

const FAMILIES: &[&[Rule]] = &[
    math::RULES,
    shapes::RULES,
    indexing::RULES,
    layers::RULES,
    windows::RULES,
    resize::RULES,
    einsum::RULES,
    attention::RULES,
    control::RULES,
    recurrent::RULES,
    losses::RULES,
    sampling::RULES,
    random::RULES,
    sorting::RULES,
    scatter::RULES,
];

/// How a refusal starts that is about the node itself, and holds whatever the shapes of its inputs are.
pub(super) const LIMITATION: &str = "halfpass ";

type One = fn(&mut Graph, &Node) -> Outcome<Value>;
type Many = fn(&mut Graph, &Node) -> Outcome<Vec<Value>>;
type OnSequence = fn(&mut Graph, &Node, &[Value]) -> Outcome<Item>;

/// What a value of an ONNX graph can be.
#[derive(Clone)]
pub(super) enum Item {
    Tensor(Value),
    Sequence(Vec<Value>),
}

impl Item {
    pub fn tensors(&self) -> &[Value] {
        match self {
            Self::Tensor(tensor) => std::slice::from_ref(tensor),
            Self::Sequence(tensors) => tensors,
        }
    }
}

#[derive(Clone, Copy)]
pub(super) enum Translate {
    /// Gives the first output.
    One(One),
    /// Gives the first few outputs.
    Many(Many),
    /// Gives the tensors of a sequence, which exists only during the translation.
    ToSequence(Many),
    /// Works on such a sequence, which is the first input.
    OnSequence(OnSequence),
    /// The walk translates the node's bodies.
    Bodies,
}

struct Rule {
    kind: &'static str,
    /// The attributes that it knows, with spaces between. A node that has another is refused.
    attrs: &'static str,
    translate: Translate,
}

const fn one(kind: &'static str, attrs: &'static str, rule: One) -> Rule {
    Rule { kind, attrs, translate: Translate::One(rule) }
}

const fn many(kind: &'static str, attrs: &'static str, rule: Many) -> Rule {
    Rule { kind, attrs, translate: Translate::Many(rule) }
}

pub(super) fn find(node: &NodeProto) -> Outcome<Translate> {
    let rule =
        FAMILIES.iter().copied().flatten().find(|rule| node.is_standard() && rule.kind == node.op_type());
    let rule = rule.ok_or("halfpass does not translate this type of node")?;
    match node.attribute.iter().find(|attr| rule.attrs.split(' ').all(|known| known != attr.name())) {
        Some(attr) => Err(format!("halfpass does not know its attribute `{}`", attr.name())),
        None => Ok(rule.translate),
    }
}

/// A node with the values of its inputs.
pub(super) struct Node<'a> {
    pub model: &'a Model,
    pub proto: &'a NodeProto,
    /// `None` for one that is left out, or is a sequence.
    pub inputs: Vec<Option<Value>>,
}

impl Node<'_> {
    pub fn input(&self, position: usize) -> Outcome<&Value> {
        self.optional(position).ok_or_else(|| format!("it lacks input {position}"))
    }

    pub fn optional(&self, position: usize) -> Option<&Value> {
        self.inputs.get(position)?.as_ref()
    }

    fn int(&self, name: &str, default: i64) -> i64 {
        self.proto.attr(name).map_or(default, |attr| attr.i())
    }

    fn flag(&self, name: &str) -> bool {
        self.int(name, 0) != 0
    }

    fn float(&self, name: &str, default: f32) -> f32 {
        self.proto.attr(name).map_or(default, |attr| attr.f())
    }

    fn text<'t>(&'t self, name: &str, default: &'t str) -> &'t str {
        self.proto.attr(name).map_or(default, |attr| str::from_utf8(attr.s()).unwrap_or("?"))
    }

    fn ints(&self, name: &str) -> Option<Vec<i64>> {
        self.proto.attr(name).map(|attr| attr.ints.clone())
    }

    /// A list that early opsets have as an attribute, and later ones as an input.
    fn ints_or_input(&self, name: &str, position: usize) -> Outcome<Option<Vec<i64>>> {
        self.optional(position).map_or(Ok(self.ints(name)), |input| input.ints().map(Some))
    }

    /// The refusal of a text attribute's value.
    fn unsupported(&self, name: &str) -> String {
        format!("halfpass does not translate `{name}` = {:?}", self.text(name, ""))
    }
}

/// Distinct axes of `x`; the negative ones count from the end.
fn axes_of(x: &Value, axes: &[i64]) -> Outcome<Vec<usize>> {
    let axes: Vec<usize> = axes.iter().map(|&axis| x.axis(axis)).collect::<Outcome<_>>()?;
    if axes.len() > x.rank() || (1..axes.len()).any(|end| axes[..end].contains(&axes[end])) {
        return Err("it names an axis twice".to_owned());
    }
    Ok(axes)
}
