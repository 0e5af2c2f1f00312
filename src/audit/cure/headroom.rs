//! The ops that batches which the audit has not seen may overflow.
//!
//! A running sum, such as a transformer's residual stream, needs more room than its measured range suggests. In
//! flan-t5-small, a term that peaks at 869 on four prompts reaches 64,000 on others. So once such a sum comes near
//! the limit anywhere, all of it stays in fp32 with the model's other cheap arithmetic, and the
//! matmuls that feed it are next.

use petgraph::unionfind::UnionFind;

use crate::audit::measure::Examination;
use crate::audit::model::{Model, Node};
use crate::audit::report::HEADROOM;
use crate::ir::Role;
use crate::ops::{self, Form};

/// The same for the matmuls that feed a running sum which is near the limit.
const FEEDER_HEADROOM: f64 = 256.0;

pub(super) struct Risks {
    /// For each op, whether it must stay in fp32.
    pub is_hot: Vec<bool>,
    /// Matmuls that had better stay in fp32 too, those with the largest results first.
    pub feeders: Vec<usize>,
}

pub(super) fn is_matmul_or_conv(node: &Node) -> bool {
    matches!(ops::form(&node.op.kind), Form::Matmul | Form::Convolution)
}

impl Risks {
    pub fn of(model: &Model, exam: &Examination) -> Self {
        let dtype = exam.measurement.dtype;
        let peak = |value: usize| exam.readings[value].as_ref().map_or(0.0, |reading| reading.peak);
        let largest = dtype.format_or_fp32().largest();
        let limit = if dtype.has_short_range() { largest / HEADROOM } else { largest };
        let is_near = |value: &usize| model.values[*value].is_float && peak(*value) > limit;
        let touches = |op: usize| model.nodes[op].operands.iter().chain(&model.writes(op)).any(is_near);
        let mut risks = Self { is_hot: (0..model.nodes.len()).map(touches).collect(), feeders: Vec::new() };
        if !dtype.has_short_range() {
            return risks;
        }
        // A mask that stays in fp32 makes a sum large, but not risky.
        let is_risky = |value: &usize| is_near(value) && exam.half_types[*value].is_some();
        let sums = running_sums(model, |op| model.writes(op).iter().any(is_risky));
        let terms = sums.iter().flat_map(|&sum| &model.nodes[sum].operands);
        let is_large = |op: &usize| model.output(*op).is_some_and(|it| peak(it) > largest / FEEDER_HEADROOM);
        risks.feeders = terms.filter_map(|&term| matmul_behind(model, term)).filter(is_large).collect();
        // The spikes come from a few steep features, which magnify every rounding on the way to them.
        let combines = |op: &usize| !sums.is_empty() && model.nodes[*op].operands.len() > 1;
        let around = between_matmuls(model, (0..model.nodes.len()).filter(combines).collect());
        risks.is_hot.iter_mut().zip(around).for_each(|(is_hot, is_around)| *is_hot |= is_around);
        let magnitude = |op: &usize| model.output(*op).map_or(0.0, peak);
        risks.feeders.sort_by(|a, b| magnitude(b).total_cmp(&magnitude(a)));
        risks
    }
}

/// The additions of every chain of forward additions that holds a `wanted` one.
fn running_sums(model: &Model, wanted: impl Fn(usize) -> bool) -> Vec<usize> {
    let adds = |op: &usize| {
        let op = &model.nodes[*op].op;
        op.role == Role::Forward && ops::form(&op.kind) == Form::Add
    };
    let is_in_chain = joined(model, adds, (0..model.nodes.len()).filter(|op| adds(op) && wanted(*op)));
    (0..model.nodes.len()).filter(|&op| is_in_chain[op]).collect()
}

/// The matmul whose result becomes `value`, through ops of one operand such as reshapes.
fn matmul_behind(model: &Model, mut value: usize) -> Option<usize> {
    loop {
        let op = model.writer(value)?;
        match model.nodes[op].operands[..] {
            _ if is_matmul_or_conv(&model.nodes[op]) => return Some(op),
            [only] => value = only,
            _ => return None,
        }
    }
}

/// For each op, whether forward ops other than matmuls join it to one of `starts`.
fn between_matmuls(model: &Model, starts: Vec<usize>) -> Vec<bool> {
    let is_cheap =
        |op: &usize| model.nodes[*op].op.role == Role::Forward && !is_matmul_or_conv(&model.nodes[*op]);
    joined(model, is_cheap, starts.into_iter().filter(is_cheap))
}

/// For each op, whether a chain of ops that `is_link` accepts joins it, through their operands, to one of `starts`.
fn joined(model: &Model, is_link: impl Fn(&usize) -> bool, starts: impl Iterator<Item = usize>) -> Vec<bool> {
    let ops = 0..model.nodes.len();
    let mut chains = UnionFind::new(ops.len());
    for op in ops.clone().filter(&is_link) {
        let writers = model.nodes[op].operands.iter().filter_map(|&value| model.writer(value));
        writers.filter(&is_link).for_each(|earlier| _ = chains.union(earlier, op));
    }
    let mut is_started = vec![false; ops.len()];
    starts.for_each(|op| is_started[chains.find(op)] = true);
    ops.map(|op| is_started[chains.find(op)]).collect()
}
