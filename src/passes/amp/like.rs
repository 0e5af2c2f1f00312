//! The precisions that PyTorch would give a model's ops, for an audit to imitate.

use std::fmt;
use std::str::FromStr;

use super::Reason;
use super::flow::Flow;
use super::rules::Verdict;
use crate::collections::{HashMap, HashSet};
use crate::error::{Error, Result};
use crate::ir::graph::{OpId, Use, ValueId};
use crate::ir::{DType, Op, VarKind};
use crate::ops::{Form, Makes, Precision};

/// Whose half precision an audit judges.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Like {
    /// Our own rewrite.
    #[default]
    Halfpass,
    /// `torch.autocast` on CUDA: fp32 weights, precisions by its lists of ops, and a gradient scaler for fp16.
    Autocast,
    /// `model.half()`: every op, constant, weight and optimizer moment is half, and nothing is scaled.
    Half,
}

/// Our ops for those that CUDA's autocast runs in fp32, as `ATen/autocast_mode.h` lists them.
const AUTOCAST_FP32: &str = "acos asin cosh exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow square \
    elementwise_pow softplus layer_norm rms_norm_v2 group_norm frobenius_norm p_norm norm squared_l2_norm logsumexp \
    nll_loss kldiv_loss huber_loss sigmoid_cross_entropy_with_logits bce_loss cross_entropy warpctc softmax log_softmax \
    softmax_with_cross_entropy reduce_prod reduce_sum cumprod cumsum nearest_interp_v2 linear_interp_v2 \
    bilinear_interp_v2 trilinear_interp_v2 bicubic_interp_v2";

/// It runs matmuls, convolutions and recurrent layers in half, and this too.
const AUTOCAST_HALF: &str = "prelu";

/// Replaces every verdict that the user has not chosen. Gradient ops follow their forward ops.
pub(super) fn impose(like: Like, flow: &Flow, half: DType, verdicts: &mut [Verdict]) {
    let inside = inside_kernels(flow, half);
    // A model that was exported after `.half()` shows the casts that its author wrote.
    let is_given_half =
        |value| flow.graph.writer(value).is_none() && flow.dtype(value).is_some_and(DType::is_half);
    let keeps_dtypes = flow.graph.values().any(is_given_half);
    let mut halves: HashSet<ValueId> = flow.graph.values().filter(|&value| is_given_half(value)).collect();
    for (index, site) in flow.sites.iter().enumerate().filter(|(_, site)| site.precision.is_some()) {
        let (op, verdict) = (OpId(index), &mut verdicts[index]);
        let is_half = match like {
            _ if matches!(verdict.reason, Reason::Policy { .. }) || flow.phases.seed == Some(index) => {
                verdict.class == Precision::Half
            }
            Like::Autocast if !flow.is_forward(op) => continue,
            Like::Half => !keeps_dtypes || site.precision.is_some_and(DType::is_half),
            _ => autocast(flow, op, &halves),
        };
        if !matches!(verdict.reason, Reason::Policy { .. }) {
            *verdict = match is_half && !inside.contains(&op) {
                true => Verdict { class: Precision::Half, reason: Reason::HalfClass },
                false => Verdict { class: Precision::Fp32, reason: Reason::Fp32Class },
            };
        }
        halves.extend(site.writes.iter().filter(|_| is_half).map(|write| write.value));
    }
    // A number in the code takes the dtype of the tensor that it meets.
    for op in flow.forward_ops().filter(|&op| flow.form(op) == Form::Constant && like == Like::Autocast) {
        let writes = flow.sites[op.0].writes.iter().filter(|write| is_number(flow, write.value));
        let mut readers = writes.flat_map(|write| flow.graph.readers(write.value)).peekable();
        let is_half = |op: OpId| verdicts.get(op.0).is_some_and(|it| it.class == Precision::Half);
        if readers.peek().is_some() && readers.all(|read| !flow.is_forward(read.op) || is_half(read.op)) {
            verdicts[op.0].class = Precision::Half;
        }
    }
}

/// Whether autocast runs a forward op in half. One that it does not list takes the widest dtype of its tensors.
fn autocast(flow: &Flow, op: OpId, halves: &HashSet<ValueId>) -> bool {
    let site = &flow.sites[op.0];
    let is_in = |list: &str| list.split_whitespace().any(|kind| kind == site.op.kind);
    if site.op.origin.without_autocast {
        return false;
    }
    if is_product(flow, op) || is_in(AUTOCAST_HALF) {
        return true;
    }
    if is_in(AUTOCAST_FP32) || flow.form(op) == Form::Constant {
        return false;
    }
    if flow.form(op) == Form::Cast && !flow.is_inner_cast(op) {
        return site.precision.is_some_and(DType::is_half);
    }
    let tensors = Vec::from_iter(flow.operands(op).filter(|&value| !is_number(flow, value)));
    let (narrow, wide): (Vec<ValueId>, Vec<ValueId>) =
        tensors.iter().partition(|value| halves.contains(value));
    // A layer is one op in PyTorch, which casts the bias with the weight.
    let adds_bias = flow.form(op) == Form::Add
        && narrow
            .iter()
            .all(|&value| flow.graph.writer(unmoved(flow, value)).is_some_and(|it| is_product(flow, it.op)))
        && wide.iter().all(|&value| is_bias(flow, unmoved(flow, value)));
    !narrow.is_empty() && (wide.is_empty() || adds_bias)
}

fn is_product(flow: &Flow, op: OpId) -> bool {
    flow.meaning(op).is_some_and(|call| call.def.precision == Precision::Half)
}

/// The value of which this one is a reshaped copy, or itself.
fn unmoved(flow: &Flow, mut value: ValueId) -> ValueId {
    while let Some(write) = flow.graph.writer(value).filter(|write| flow.form(write.op) == Form::Copy)
        && let Some(source) = flow.operands(write.op).next()
    {
        value = source;
    }
    value
}

fn is_bias(flow: &Flow, value: ValueId) -> bool {
    let is_stored = flow.var(value).is_some_and(|var| var.is_persistable());
    is_stored && flow.ty(value).is_some_and(|ty| ty.shape.iter().filter(|&&size| size != 1).count() <= 1)
}

/// Whether the value is one fixed number, which decides no dtype.
fn is_number(flow: &Flow, value: ValueId) -> bool {
    let value = unmoved(flow, value);
    let is_single = flow.ty(value).is_some_and(|ty| ty.shape.iter().all(|&size| size == 1));
    let Some(write) = flow.graph.writer(value) else {
        return is_single
            && flow.var(value).is_some_and(|var| var.kind != VarKind::Data && !var.is_trainable());
    };
    // The translation of an ONNX node may spread a number over the shape of its other inputs.
    let op = |op: OpId| &flow.program.main.ops[op.0];
    let is_own = |read: &Use| op(read.op).node.is_some() && op(read.op).node == op(write.op).node;
    let is_spread = op(write.op).kind == "fill_any_like" && flow.graph.readers(value).iter().all(is_own);
    flow.form(write.op) == Form::Constant && (is_single || is_spread)
}

/// The ops that spell out what one of PyTorch's kernels computes in fp32, rounding only its result.
fn inside_kernels(flow: &Flow, half: DType) -> HashSet<OpId> {
    let mut kernels: HashMap<_, Vec<OpId>> = HashMap::default();
    let mut inside = HashSet::default();
    for op in flow.forward_ops().filter(|op| flow.sites[op.0].precision.is_some()) {
        let Op { place, node, kind, .. } = flow.sites[op.0].op;
        let call = place.as_ref().filter(|place| place.aten.is_some());
        if call.is_some() || node.is_some() {
            kernels.entry((call, node.as_ref().filter(|_| call.is_none()))).or_default().push(op);
        }
        // A factor or divisor in the code is never rounded.
        for value in
            flow.operands(op).filter(|_| matches!(kind.as_str(), "elementwise_mul" | "elementwise_div"))
        {
            let number = flow.graph.writer(value).filter(|_| is_number(flow, value)).map(|write| write.op);
            let constants = number.and_then(|op| flow.meaning(op)).map(|call| (call.def.constants)(&call));
            if constants.is_some_and(|constants| constants.into_iter().any(|it| half.loses(it))) {
                inside.extend(number.into_iter().chain([op]));
            }
        }
    }
    for ops in kernels.into_values() {
        let softmax = ops.iter().position(|&op| flow.makes(op) == Some(Makes::Probability));
        let has_product = ops.iter().any(|&op| is_product(flow, op));
        // Two calls of one operator on one line look like one call, but for their having one kind of op.
        let computing = ops.iter().filter(|&&op| !flow.form(op).moves() && flow.form(op) != Form::Constant);
        let kinds: HashSet<&str> = computing.map(|op| flow.sites[op.0].op.kind.as_str()).collect();
        let is_composite = kinds.len() > 1
            && !has_product
            && ops.iter().any(|&op| flow.sums(op) || flow.form(op) == Form::Function);
        match softmax.filter(|_| has_product) {
            // Fused attention rounds nothing before its product with the values.
            Some(softmax) => inside.extend(&ops[..=softmax]),
            // `std` is exported as `var` and a root, on one line.
            None if is_composite => {
                let source = |op: OpId| flow.program.main.ops[op.0].source();
                let is_part = |Use { op, .. }| {
                    let passes_on = flow.form(op) == Form::Copy || flow.makes(op) == Some(Makes::Root);
                    passes_on && flow.is_forward(op) && source(op).is_some() && source(op) == source(ops[0])
                };
                inside.extend(flow.graph.walk_forward(ops.iter().copied(), is_part, |_| true).ops);
            }
            None => {}
        }
    }
    inside
}

impl fmt::Display for Like {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Halfpass => "halfpass",
            Self::Autocast => "autocast",
            Self::Half => "half",
        })
    }
}

impl FromStr for Like {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let known = [Self::Halfpass, Self::Autocast, Self::Half]
            .into_iter()
            .find(|like| like.to_string().eq_ignore_ascii_case(text));
        known
            .ok_or_else(|| Error::setting(format!("cannot imitate `{text}`: use halfpass, autocast or half")))
    }
}

#[test]
fn the_lists_name_ops() {
    for kind in AUTOCAST_FP32.split_whitespace().chain([AUTOCAST_HALF]) {
        assert!(crate::ops::find(kind).is_some(), "{kind}");
    }
}
