//! Finds the keys that a mask hides from each query, so that attention can skip them.
//!
//! A mask may come from positions, constants or data, so a loop of the step surveys it, once for all layers. What is
//! worked out here is that a hidden score adds nothing to any result.

use crate::collections::HashMap;
use crate::ir::DType;
use crate::kernel::{
    Access, Affine, Attention, Binary, Buffer, BufferId, Kernel, Loop, Mask, Node, NodeId, Reduce, Scalar,
    Store, Ty, Unary, View,
};
use crate::plan::fusion::nodes::Nodes;
use crate::plan::prune::tidy;
use crate::plan::work::{Storage, Task, Work};

/// A key is hidden if the mask takes a score of 0 down to this, which is the -10,000 of older models in bf16...
const HIDDEN: f64 = -9984.0;
/// ...and leaves another key of the row at least this. A row with no such key spreads its weight over all.
const SEEN: f64 = -64.0;
/// Paddle's clamp leaves a hidden key a weight of e^-64, which counts as 0.
const NEGLIGIBLE: f64 = 1e-27;
/// The survey counts keys in fp32.
const MOST_KEYS: usize = 1 << 24;

pub(super) fn add_masks(work: &mut Work) {
    let mut surveys: HashMap<Loop, BufferId> = HashMap::default();
    for mut task in std::mem::take(&mut work.tasks) {
        if let Kernel::Attention(attention) = &mut task.kernel
            && let Some(masking) = Masking::of(attention)
        {
            let (survey, mut keys) = masking.survey();
            let (plain, neutral) = (masking.plain(), masking.neutral());
            keys.buffer = *surveys.entry(survey).or_insert_with_key(|survey| {
                let (buffer, mut survey) = (BufferId(work.buffers.len()), survey.clone());
                work.buffers.push(Buffer { dtype: keys.dtype, len: keys.distinct_len(), constant: None });
                work.storage.push(Storage::Scratch);
                survey.stores.iter_mut().for_each(|store| store.to.buffer = buffer);
                let (ops, variable) = (vec!["attention_mask".to_owned()], task.variable.clone());
                let (kernel, role) = (Kernel::Loop(survey), task.role);
                work.tasks.push(Task { kernel, guard: None, ops, variable, role, in_update: false });
                buffer
            });
            attention.mask = Some(Mask { keys, plain, neutral });
        }
        work.tasks.push(task);
    }
}

struct Masking<'a> {
    attention: &'a Attention,
    /// The score with its mask, as the softmax takes it.
    score: NodeId,
    /// The masks, each with the value at which it changes no score.
    masks: HashMap<NodeId, Scalar>,
}

impl<'a> Masking<'a> {
    fn of(attention: &'a Attention) -> Option<Self> {
        let body = &attention.body;
        let (types, phases, along_keys) = (body.types(), body.phases(), body.varying(body.shape.len() - 1));
        let scored =
            depends(body, |_, node| node.source().is_some_and(|from| attention.is_inner(from.buffer)));
        let mut largest = body.nodes.iter().filter_map(|node| match *node {
            Node::Reduce(Reduce::Max, term) if types[term] >= Ty::F32 && scored[term] => Some(term),
            _ => None,
        });
        let mut score = largest.next().filter(|_| largest.next().is_none())?;
        // A guard against rows that see nothing may stand between the two.
        while phases[score] > 0 {
            score = match body.nodes[score] {
                Node::Round(_, value) => value,
                Node::Select(_, yes, no) if scored[yes] != scored[no] => [yes, no][usize::from(scored[no])],
                _ => return None,
            };
        }

        let (mut masks, mut feeds_score) = (HashMap::default(), vec![false; body.nodes.len()]);
        feeds_score[score] = true;
        for (id, node) in body.nodes.iter().enumerate().take(score + 1).rev() {
            if !feeds_score[id] {
                continue;
            }
            node.operands().for_each(|operand| feeds_score[operand] = true);
            let (mask, plain) = match *node {
                Node::Random { .. } => return None,
                _ if !scored[id] => continue,
                Node::Select(condition, yes, _) => (condition, Scalar::Bool(scored[yes])),
                Node::Binary(Binary::Add, a, b) => (if scored[a] { b } else { a }, Scalar::F64(-0.0)),
                Node::Binary(Binary::Mul, a, b) => (if scored[a] { b } else { a }, Scalar::F64(1.0)),
                Node::Binary(Binary::Sub, _, b) => (b, Scalar::F64(0.0)),
                _ => continue,
            };
            if !scored[mask] && along_keys[mask] {
                masks.entry(mask).or_insert(plain.convert(types[mask]));
            }
        }
        // A score of 0 stands for all only if nothing but scaling and shifting follows the mask.
        let masked = depends(body, |id, _| masks.contains_key(&id));
        let keeps_order = |(id, node): (usize, &Node)| match *node {
            _ if !(feeds_score[id] && scored[id] && masked[id]) => true,
            Node::Round(..) | Node::Convert(..) | Node::Binary(Binary::Add, ..) => true,
            Node::Binary(Binary::Sub | Binary::Div, _, b) | Node::Select(b, ..) => !scored[b],
            Node::Binary(Binary::Mul | Binary::Max | Binary::Min, a, b) => scored[a] != scored[b],
            _ => false,
        };
        let suits = !masks.is_empty() && attention.shape()[2] < MOST_KEYS;
        let suits = suits && body.nodes.iter().enumerate().all(keeps_order);
        Some(Self { attention, score, masks }).filter(|masking| suits && masking.hidden_keys_add_nothing())
    }

    /// Follows a hidden score of minus infinity through the loop, beside the row's largest, taken to be 0.
    fn hidden_keys_add_nothing(&self) -> bool {
        let body = &self.attention.body;
        let (mut hidden, mut largest): (Vec<Option<Scalar>>, Vec<Option<Scalar>>) = Default::default();
        for ((id, node), ty) in body.nodes.iter().enumerate().zip(body.types()) {
            let values = match *node {
                _ if id == self.score => [f64::NEG_INFINITY, 0.0].map(|it| Some(Scalar::F64(it).convert(ty))),
                Node::Reduce(Reduce::Sum, term) if is_zero(hidden[term]) => [None; 2],
                Node::Reduce(op @ (Reduce::Max | Reduce::Min), term) => match (hidden[term], largest[term]) {
                    (Some(hidden), Some(largest)) if largest.binary(op.binary(), hidden) == largest => {
                        [Some(largest); 2]
                    }
                    _ => return false,
                },
                Node::Reduce(..) => return false,
                _ => [&hidden, &largest].map(|values| evaluate(node, ty, values)),
            };
            hidden.push(values[0]);
            largest.push(values[1]);
        }
        body.stores
            .iter()
            .all(|store| self.attention.is_inner(store.to.buffer) && is_zero(hidden[store.value]))
    }

    /// The loop that writes [`Mask::keys`], and that view. Both still lack their buffer.
    fn survey(&self) -> (Loop, View) {
        let body = &self.attention.body;
        let (mut nodes, mut ids) = (Nodes::default(), Vec::new());
        nodes.copy(body, |nodes, node| {
            let product = node.source().filter(|from| self.attention.is_inner(from.buffer));
            let zero = product.map(|from| Node::Const(Scalar::Int(0).convert(Ty::of(from.dtype))));
            ids.push(nodes.add(zero.unwrap_or(node)));
            ids.last().copied()
        });
        let mut add = |node: Node| nodes.add(node);
        let (rank, keys) = (body.shape.len(), self.attention.shape()[2]);
        let [lowest, seen, zero, one, all] =
            [HIDDEN, SEEN, 0.0, 1.0, keys as f64].map(|value| add(Node::Const(Scalar::F32(value as f32))));
        let score = add(Node::Convert(Ty::F32, ids[self.score]));
        let is_hidden = add(Node::Binary(Binary::Le, score, lowest));
        let mut is_plain = add(Node::Unary(Unary::Not, is_hidden));
        for (mask, plain) in self.neutral() {
            let plain = add(Node::Const(plain));
            let same = add(Node::Binary(Binary::Eq, ids[mask], plain));
            is_plain = add(Node::Binary(Binary::And, is_plain, same));
        }
        let strides = (0..rank).map(|axis| usize::from(axis + 1 == rank)).collect();
        let key = add(Node::Position(Affine { offset: 0, strides }));
        let key = add(Node::Convert(Ty::F32, key));
        let next = add(Node::Binary(Binary::Add, key, one));
        let terms = [
            (Reduce::Min, Node::Select(is_hidden, all, key)),
            (Reduce::Max, Node::Select(is_hidden, zero, next)),
            (Reduce::Sum, Node::Convert(Ty::F32, is_plain)),
            (Reduce::Max, Node::Convert(Ty::F32, score)),
        ];
        let [start, end, plain, top] = terms.map(|(op, term)| {
            let term = add(term);
            add(Node::Reduce(op, term))
        });
        let sees = add(Node::Binary(Binary::Le, seen, top));
        let (start, end) = (add(Node::Select(sees, start, zero)), add(Node::Select(sees, end, all)));
        let count = add(Node::Binary(Binary::Sub, end, start));
        let is_plain = add(Node::Binary(Binary::Eq, plain, count));
        let results = [start, end, is_plain].map(|result| add(Node::Convert(Ty::Int, result)));

        let store = |(offset, value): (usize, NodeId)| {
            let at = Affine { offset, strides: vec![0; rank] };
            Store { to: Access { buffer: BufferId(0), dtype: DType::Int32, at }, value }
        };
        let mut survey = nodes.into_loop(body, results.into_iter().enumerate().map(store).collect());
        survey.drop_unused_nodes();
        // Heads that share a mask share its survey.
        for axis in 0..rank - 1 {
            if survey.affines().all(|at| at.strides[axis] == 0) {
                survey.shape[axis] = 1;
            }
        }
        let with_three = |shape: &[usize]| [&shape[..rank - 1], &[3]].concat();
        let view = View::dense(BufferId(0), DType::Int32, &with_three(&survey.shape))
            .broadcast(&with_three(&body.shape));
        survey
            .stores
            .iter_mut()
            .for_each(|it| it.to.at.strides[..rank - 1].copy_from_slice(&view.strides[..rank - 1]));
        tidy(&mut survey);
        (survey, view)
    }

    fn neutral(&self) -> Vec<(NodeId, Scalar)> {
        let mut masks = Vec::from_iter(self.masks.clone());
        masks.sort_by_key(|(mask, _)| *mask);
        masks
    }

    fn plain(&self) -> Loop {
        let (body, mut nodes, mut next) = (&self.attention.body, Nodes::default(), 0..);
        let stores = nodes.copy(body, |nodes, node| {
            let plain = self.masks.get(&next.next()?);
            Some(nodes.add(plain.map_or(node, |&plain| Node::Const(plain))))
        });
        let mut plain = nodes.into_loop(body, stores.unwrap_or_default());
        plain.drop_unused_nodes();
        plain
    }
}

/// For each node, whether it or one that it is computed from is `marked`.
fn depends(body: &Loop, marked: impl Fn(NodeId, &Node) -> bool) -> Vec<bool> {
    let mut found: Vec<bool> = Vec::with_capacity(body.nodes.len());
    for (id, node) in body.nodes.iter().enumerate() {
        found.push(marked(id, node) || node.operands().any(|operand| found[operand]));
    }
    found
}

fn is_zero(value: Option<Scalar>) -> bool {
    value.is_some_and(|value| value.to_f64() == 0.0)
}

/// A node's value, if what is known of its operands settles it. What is not known is taken to be finite.
fn evaluate(node: &Node, ty: Ty, values: &[Option<Scalar>]) -> Option<Scalar> {
    let zero = Scalar::Int(0).convert(ty);
    Some(match *node {
        Node::Const(value) => value,
        Node::Unary(Unary::Exp, a) if values[a]?.unary(Unary::Exp).to_f64() < NEGLIGIBLE => zero,
        Node::Unary(op, a) => values[a]?.unary(op),
        Node::Binary(op, a, b) => match (op, values[a], values[b]) {
            (_, Some(a), Some(b)) => a.binary(op, b),
            (Binary::Mul | Binary::And, a, b) if is_zero(a) || is_zero(b) => zero,
            (Binary::Div, a, _) if is_zero(a) => zero,
            _ => return None,
        },
        Node::Select(condition, yes, no) => match values[condition] {
            Some(holds) => values[if holds.is_true() { yes } else { no }]?,
            None => (is_zero(values[yes]) && is_zero(values[no])).then_some(zero)?,
        },
        Node::Convert(ty, a) => values[a]?.convert(ty),
        Node::Round(dtype, a) => values[a]?.round(dtype),
        Node::Load(_) | Node::Lookup { .. } | Node::Position(_) | Node::Random { .. } | Node::Reduce(..) => {
            return None;
        }
    })
}
