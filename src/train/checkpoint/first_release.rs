//! Tells whether a checkpoint of release 0.1 is of a given ONNX model.
//!
//! That release recorded the ops of its own translation, which later ones have changed. What it made of each type of
//! node is a fixed fact, though, so its list can be read against the model's nodes without translating them again.

use std::collections::BTreeSet;

use super::identity::signature;
use crate::ir::Op;
use crate::ops::{Form, form};

/// A node always had one of these ops.
const ALWAYS: &[(&str, &str)] = &[
    ("Add Sum", "elementwise_add scale"),
    ("Sub", "elementwise_sub scale"),
    ("Mul Neg", "elementwise_mul scale"),
    ("Div Mean", "elementwise_div"),
    ("Max", "elementwise_max"),
    ("Min", "elementwise_min"),
    ("Pow", "pow elementwise_pow"),
    ("Abs ReduceL1", "abs"),
    ("Sqrt ReduceL2", "sqrt"),
    ("ReduceSumSquare LRN", "square"),
    ("Reciprocal", "reciprocal"),
    ("ReduceSum", "reduce_sum"),
    ("ReduceMean", "reduce_mean"),
    ("ReduceMax", "reduce_max reduce_any"),
    ("ReduceMin", "reduce_min reduce_all"),
    ("Clip", "clip elementwise_max elementwise_min"),
    ("PRelu", "greater_than"),
    ("Cos", "cos"),
    ("Sin", "sin"),
    ("Erf", "erf"),
    ("Exp", "exp"),
    ("Log", "log"),
    ("Relu", "relu"),
    ("LeakyRelu", "leaky_relu"),
    ("Elu Selu", "elu"),
    ("Gelu", "gelu"),
    ("Sigmoid Swish", "sigmoid"),
    ("HardSigmoid", "hard_sigmoid"),
    ("HardSwish", "hard_swish"),
    ("Softplus Mish", "softplus"),
    ("Tanh", "tanh"),
    ("Softmax Attention", "softmax"),
    ("LogSoftmax", "log_softmax"),
    ("Dropout", "dropout"),
    ("MatMul Gemm", "matmul_v2"),
    ("Conv ConvTranspose", "conv2d"),
    ("MaxPool AveragePool", "pool2d"),
    ("GlobalMaxPool", "pool2d reduce_max"),
    ("GlobalAveragePool", "pool2d reduce_mean"),
    ("BatchNormalization", "batch_norm"),
    ("LayerNormalization InstanceNormalization GroupNormalization", "layer_norm"),
    ("RMSNormalization", "rsqrt"),
];

/// A node might also have any number of these.
const SOMETIMES: &[(&str, &str)] =
    &[("Mish", "tanh"), ("LRN", "pow"), ("Einsum", "matmul_v2"), ("Attention", "matmul_v2")];

/// The ops that only those nodes made. Any node might make others, to move its data or to work out sizes.
const TELLING: &str = "batch_norm conv2d cos dropout elu erf exp gelu hard_sigmoid hard_swish layer_norm leaky_relu \
                       log log_softmax matmul_v2 pool2d pow relu rsqrt sigmoid sin softmax \
                       softmax_with_cross_entropy softplus sqrt tanh";

/// The attributes of those ops that repeat one of their node's, and so are the same in any translation to that op.
const RESTATED: &str =
    "alpha approximate dilations dropout_prob factor groups offset pooling_type slope strides";

/// What one node, or one op that a pass has added, must account for.
#[derive(Debug, Clone)]
pub(super) struct Expected {
    name: String,
    always: Vec<String>,
    sometimes: Vec<String>,
    /// The ops that it has now.
    ops: Vec<String>,
}

fn has(words: &str, word: &str) -> bool {
    words.split_whitespace().any(|it| it == word)
}

fn kind(signature: &str) -> &str {
    signature.split(' ').next().unwrap_or_default()
}

/// A value may have spaces, so each attribute runs up to the next.
fn restated(signature: &str) -> Vec<String> {
    let mut attrs: Vec<String> = Vec::new();
    for word in signature.split(' ').skip(1) {
        match attrs.last_mut() {
            Some(attr) if !word.contains('=') => attr.push_str(word),
            _ => attrs.push(word.to_owned()),
        }
    }
    attrs.retain(|attr| attr.split_once('=').is_some_and(|(name, _)| has(RESTATED, name)));
    attrs
}

impl Expected {
    /// For each node among these forward ops.
    pub fn all(ops: &[&Op]) -> Vec<Self> {
        ops.chunk_by(|one, other| one.node.is_some() && one.node == other.node).map(Self::of).collect()
    }

    fn of(ops: &[&Op]) -> Self {
        let name = ops[0].node_type.clone().unwrap_or_else(|| ops[0].kind.clone());
        let listed = |table: &[(&str, &str)]| {
            let rows = table.iter().filter(|(nodes, _)| has(nodes, &name));
            Vec::from_iter(rows.flat_map(|(_, ops)| ops.split(' ')).map(str::to_owned))
        };
        let (mut always, mut sometimes) = (listed(ALWAYS), listed(SOMETIMES));
        if ops[0].node_type.is_none() {
            always.push(name.clone());
        } else if ops.iter().all(|op| matches!(form(&op.kind), Form::Constant | Form::Copy)) {
            // A sum with 0, or a reduction over no axis, computes nothing in any release.
            sometimes.append(&mut always);
        }
        Self { name, always, sometimes, ops: ops.iter().map(|op| signature(op)).collect() }
    }

    fn is_met_by(&self, then: &str) -> bool {
        let mut now = self.ops.iter().filter(|op| kind(op) == kind(then)).peekable();
        self.always.iter().any(|op| op == kind(then))
            && (now.peek().is_none() || now.any(|op| restated(op) == restated(then)))
    }
}

/// How the forward ops that release 0.1 recorded differ from those of a model with these nodes.
pub(super) fn difference(then: &[String], nodes: &[Expected]) -> Option<String> {
    // Each way of reading the list so far ends at one of these places.
    let mut places = BTreeSet::from([0]);
    let is_idle = |place: usize, sometimes: &[String]| {
        then.get(place).is_some_and(|op| !has(TELLING, kind(op)) || sometimes.iter().any(|it| it == kind(op)))
    };
    let pass_over = |places: &mut BTreeSet<usize>, sometimes: &[String]| {
        for mut place in places.clone() {
            while is_idle(place, sometimes) && places.insert(place + 1) {
                place += 1;
            }
        }
    };
    let shown = |places: &BTreeSet<usize>| match places.last().and_then(|&place| then.get(place)) {
        Some(op) => format!("`{op}`"),
        None => "nothing more".to_owned(),
    };
    for node in nodes {
        pass_over(&mut places, &node.sometimes);
        if !node.always.is_empty() {
            let is_met = |place: &&usize| then.get(**place).is_some_and(|op| node.is_met_by(op));
            let next: BTreeSet<usize> = places.iter().filter(is_met).map(|place| place + 1).collect();
            if next.is_empty() {
                return Some(format!(
                    "its forward pass has {} where the model has `{}`",
                    shown(&places),
                    node.name
                ));
            }
            places = next;
            pass_over(&mut places, &node.sometimes);
        }
    }
    (!places.contains(&then.len()))
        .then(|| format!("its forward pass has {} where the model has nothing more", shown(&places)))
}
