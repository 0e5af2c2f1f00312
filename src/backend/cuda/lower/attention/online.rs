//! Finds how a softmax can be taken in one pass over the keys, with a running maximum.
//!
//! In that pass the row's total counts as 1. A sum over the keys whose terms are all in proportion to their
//! exponentials can be rescaled whenever the maximum grows, and divided by the total at the end.

use crate::kernel::{Binary, Loop, Node, NodeId, Reduce, Scalar, Ty, Unary};

/// A clamp below this changes no sum, wherever the maximum stands when it applies.
const HARMLESS_CLAMP: f64 = -30.0;

pub(super) struct Online {
    /// The loop for that pass, with the same node ids. It leaves out the roundings of weights.
    pub body: Loop,
    pub score: NodeId,
    /// The reductions: the largest score, the total of the exponentials, and the other sums.
    pub peak: NodeId,
    pub total: NodeId,
    pub sums: Vec<NodeId>,
    /// The reductions that ask whether a row sees nothing, which are taken to be 0.
    pub guards: Vec<NodeId>,
    /// Whether the pass is right only for rows with a finite maximum and total. Without guards, others are NaN anyway.
    pub is_guarded: bool,
    forms: Vec<Form>,
}

/// How a node depends on the row's reductions.
#[derive(Clone, Copy, PartialEq)]
enum Form {
    Free,
    Peak,
    /// The score less the maximum.
    Shifted,
    /// In proportion to these powers of the exponential and of the total. It is `bounded` if nothing else goes into it.
    Weight {
        powers: [i32; 2],
        bounded: bool,
    },
    Other,
}

impl Online {
    pub fn of(original: &Loop) -> Option<Self> {
        let (mut body, types) = (original.clone(), original.types());
        let (mut forms, mut sums, mut guards) = (Vec::<Form>::new(), Vec::new(), Vec::new());
        let (mut peak, mut total, mut is_guarded) = (None, None, false);
        for (id, node) in original.nodes.iter().enumerate() {
            let constant = |id: NodeId| constant(&body, id).map(Scalar::to_f64);
            let weight = |id: NodeId| match forms[id] {
                Form::Free => Some(([0, 0], constant(id).is_some_and(f64::is_normal))),
                Form::Weight { powers, bounded } => Some((powers, bounded)),
                _ => None,
            };
            let is_exponential = |id: NodeId| weight(id) == Some(([1, 0], true));
            let mut replacement = None;
            let form = match *node {
                Node::Reduce(Reduce::Min, term) if peak.is_none() && hidden_score(&body, term).is_some() => {
                    guards.push((id, term));
                    replacement = Some(Node::Const(Scalar::Int(0).convert(types[id])));
                    Form::Free
                }
                Node::Reduce(Reduce::Max, score) if peak.is_none() && types[id] == Ty::F32 => {
                    (forms[score] == Form::Free).then_some(())?;
                    peak = Some((id, score));
                    Form::Peak
                }
                Node::Reduce(Reduce::Sum, term) if total.is_none() && is_exponential(term) => {
                    total = Some(id);
                    Form::Weight { powers: [0, 1], bounded: true }
                }
                Node::Reduce(Reduce::Sum, term) if types[id] == Ty::F32 => {
                    (weight(term)?.0 == [1, -1]).then(|| sums.push(id))?;
                    Form::Other
                }
                Node::Reduce(..) => return None,
                _ if node.operands().all(|operand| forms[operand] == Form::Free) => Form::Free,
                Node::Binary(Binary::Sub, a, b) if peak == Some((b, a)) => Form::Shifted,
                Node::Binary(Binary::Max, a, b)
                    if forms[a] == Form::Shifted && constant(b).is_some_and(|low| low <= HARMLESS_CLAMP) =>
                {
                    Form::Shifted
                }
                Node::Unary(Unary::Exp, a) if forms[a] == Form::Shifted => {
                    Form::Weight { powers: [1, 0], bounded: true }
                }
                Node::Binary(Binary::Ne, a, b) if a == b && weight(a) == Some(([1, -1], true)) => {
                    is_guarded = true;
                    replacement = Some(Node::Const(Scalar::Bool(false)));
                    Form::Free
                }
                Node::Round(_, a) if weight(a).is_some() => {
                    replacement = Some(Node::Convert(types[a], a));
                    forms[a]
                }
                Node::Binary(op @ (Binary::Mul | Binary::Div), a, b) => {
                    weight(a).zip(weight(b)).map_or(Form::Other, |((a, first), (b, second))| {
                        let sign = if op == Binary::Mul { 1 } else { -1 };
                        Form::Weight {
                            powers: [0, 1].map(|at| a[at] + sign * b[at]),
                            bounded: first && second,
                        }
                    })
                }
                Node::Select(test, yes, no) if forms[test] == Form::Free => {
                    let other =
                        [(yes, no), (no, yes)].into_iter().find(|&(zero, _)| constant(zero) == Some(0.0));
                    let powers = other.and_then(|(_, other)| weight(other));
                    powers.map_or(Form::Other, |(powers, _)| Form::Weight { powers, bounded: false })
                }
                _ => Form::Other,
            };
            forms.push(form);
            body.nodes[id] = replacement.unwrap_or_else(|| node.clone());
        }
        let ((peak, score), total) = (peak?, total?);
        // A guard holds only if it looks at the very scores whose maximum is taken.
        let guards_score = |&(_, term): &(NodeId, NodeId)| {
            hidden_score(&body, term).is_some_and(|seen| source(&body, seen) == source(&body, score))
        };
        guards.iter().all(guards_score).then_some(())?;
        let guards = Vec::from_iter(guards.into_iter().map(|(id, _)| id));
        is_guarded |= !guards.is_empty();
        Some(Self { body, score, peak, total, sums, guards, is_guarded, forms })
    }

    /// Whether a product with this node can be summed in the pass.
    pub fn can_sum(&self, id: NodeId) -> bool {
        matches!(self.forms[id], Form::Weight { powers: [1, -1], .. })
    }
}

/// The node that `term` compares with minus infinity.
fn hidden_score(body: &Loop, term: NodeId) -> Option<NodeId> {
    match body.nodes[term] {
        Node::Convert(_, a) => hidden_score(body, a),
        Node::Binary(Binary::Eq, a, b) if constant(body, b)?.to_f64() == f64::NEG_INFINITY => Some(a),
        _ => None,
    }
}

fn constant(body: &Loop, id: NodeId) -> Option<Scalar> {
    match body.nodes[id] {
        Node::Const(value) => Some(value),
        Node::Convert(ty, a) => Some(constant(body, a)?.convert(ty)),
        Node::Round(dtype, a) => Some(constant(body, a)?.round(dtype)),
        Node::Binary(op, a, b) if op.compares() => Some(constant(body, a)?.binary(op, constant(body, b)?)),
        _ => None,
    }
}

/// The earliest node that has the same value, as far as constants among the operands show.
pub(super) fn source(body: &Loop, id: NodeId) -> NodeId {
    let is = |id: NodeId, value: f64| {
        constant(body, id).is_some_and(|it| it.to_f64().to_bits() == value.to_bits())
    };
    match body.nodes[id] {
        Node::Select(test, yes, no) => {
            constant(body, test).map_or(id, |test| source(body, if test.is_true() { yes } else { no }))
        }
        Node::Binary(Binary::Add, a, b) | Node::Binary(Binary::Add, b, a) if is(b, -0.0) => source(body, a),
        Node::Binary(Binary::Mul, a, b) | Node::Binary(Binary::Mul, b, a) if is(b, 1.0) => source(body, a),
        Node::Round(dtype, a) => {
            let first = source(body, a);
            match &body.nodes[first] {
                Node::Round(earlier, _) if *earlier == dtype => first,
                Node::Load(from) if from.dtype == dtype => first,
                _ => id,
            }
        }
        _ => id,
    }
}
