//! Decides which ops have no choice of precision, and why.

use super::flow::{Flow, Site};
use super::lineage::Lineage;
use super::options::Settings;
use super::{Amp, Like, Policy, Reason, like, policy, uses};
use crate::collections::{HashMap, HashSet};
use crate::error::{Error, Result};
use crate::ir::graph::{OpId, Use, ValueId};
use crate::ir::{DType, Role, Tensor};
use crate::ops::{self, Call, Form, Makes, Precision};

/// The precision class of an op once all rules have spoken.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct Verdict {
    pub class: Precision,
    pub reason: Reason,
}

impl Verdict {
    /// An op that is fp32 already keeps its reason.
    pub fn forbid_half(&mut self, reason: Reason) {
        if self.class != Precision::Fp32 {
            *self = Self { class: Precision::Fp32, reason };
        }
    }
}

pub(super) struct Verdicts<'a> {
    /// One for each op of the model. Only those of leaders count.
    pub ops: Vec<Verdict>,
    /// Persistables that are updated from their own old values.
    pub running: HashSet<&'a str>,
    /// Untrained weights whose values the half type cannot hold.
    pub unfit: HashSet<&'a str>,
}

pub(super) fn verdicts<'a>(flow: &Flow<'a>, amp: &Amp, settings: &Settings) -> Result<Verdicts<'a>> {
    let mut verdicts: Vec<Verdict> = (0..flow.sites.len()).map(|op| by_class(flow, OpId(op))).collect();
    let policies = [&amp.policy, &amp.keep];
    for (patterns, class) in
        policies.iter().flat_map(|policy| [(&policy.half, Precision::Half), (&policy.fp32, Precision::Fp32)])
    {
        for pattern in patterns {
            for leader in matched_leaders(flow, pattern, class)? {
                verdicts[leader] = Verdict { class, reason: Reason::Policy { pattern: pattern.clone() } };
            }
        }
    }
    if let Some(seed) = flow.phases.seed {
        verdicts[seed] = Verdict { class: Precision::Fp32, reason: Reason::LossPath };
    }
    if amp.like != Like::Halfpass {
        like::impose(amp.like, flow, settings.dtype, &mut verdicts);
        return Ok(Verdicts { ops: verdicts, running: HashSet::default(), unfit: HashSet::default() });
    }
    let classes: Vec<Precision> = flow.sites.iter().map(|site| verdicts[site.leader].class).collect();
    let mut rules = Rules { flow, classes, verdicts };
    let unfit = rules.protect_from_unfit(settings.dtype);
    let lineage = Lineage::of(flow);
    rules.protect_constants(&unfit, &lineage, settings.dtype);
    rules.protect_loss();
    let findings = uses::find(flow, &lineage, settings);
    findings.ops.iter().for_each(|(reason, ops)| rules.protect_use(ops, reason));
    let is_exempt = |op: &OpId| flow.sites[op.0].op.origin.without_autocast;
    rules.protect_use(&Vec::from_iter(flow.forward_ops().filter(is_exempt)), &Reason::WithoutAutocast);
    rules.protect_weight_gradients();
    let unfit = unfit.into_iter().map(|value| flow.graph.name(value)).collect();
    Ok(Verdicts { ops: rules.verdicts, running: findings.running.into_iter().collect(), unfit })
}

fn by_class(flow: &Flow, op: OpId) -> Verdict {
    let site = &flow.sites[op.0];
    let verdict = |class, reason| Verdict { class, reason };
    let (Some(call), Some(precision)) = (site.call, site.precision) else {
        return verdict(
            Precision::Fp32,
            if site.call.is_some() { Reason::Untouched } else { Reason::Unknown },
        );
    };
    if call.form() == Form::Cast {
        let from = site.reads.first().and_then(|read| flow.dtype(read.value));
        // A mask is exact in any dtype. A cast that changes nothing asks for nothing if no author wrote it:
        // it is a gradient, or an exporter's.
        let is_idle = from == Some(precision) && (site.op.role == Role::Backward || call.def.is_outline);
        let indifferent = from == Some(DType::Bool) || is_idle || flow.is_inner_cast(op);
        if !indifferent {
            return verdict(
                if precision.is_half() { Precision::Half } else { Precision::Fp32 },
                Reason::ExistingCast,
            );
        }
    }
    match call.def.precision {
        _ if call.form() == Form::Collective => verdict(Precision::Fp32, Reason::Fp32Class),
        _ if site.op.role == Role::Backward && call.def.forward.is_none() => {
            verdict(Precision::Free, Reason::FewestBytes)
        }
        Precision::Half => verdict(Precision::Half, Reason::HalfClass),
        Precision::Fp32 => verdict(Precision::Fp32, Reason::Fp32Class),
        Precision::Free => verdict(Precision::Free, Reason::FewestBytes),
    }
}

pub(super) fn matched_leaders(flow: &Flow, pattern: &str, class: Precision) -> Result<Vec<usize>> {
    let ops = Vec::from_iter(flow.sites.iter().map(|site| site.op));
    let matched: Vec<(usize, &Site)> =
        Policy::select(pattern, &ops).into_iter().map(|op| (op, &flow.sites[op])).collect();
    let is_for_others = pattern.starts_with(Policy::WEIGHT)
        || class == Precision::Half && Policy::of_product(pattern).is_some();
    // The session's own program has vouched for the pattern, and this one may lack its ops, as evaluation lacks dropout.
    if matched.is_empty() && (is_for_others || flow.program.sizing.held.is_some()) {
        return Ok(Vec::new());
    }
    if matched.is_empty() {
        return Err(policy::unmatched(pattern, &ops));
    }
    if class == Precision::Half && matched.iter().all(|(_, site)| site.precision.is_none()) {
        return Err(Error::program(format!(
            "the pattern `{pattern}` matches only ops that cannot run in half precision; remove it"
        )));
    }
    // `fc_1*` means a layer's forward ops, not whichever gradient op happens to write `fc_1.out@GRAD`.
    let names_leaders = matched.iter().any(|(index, site)| site.leader == *index);
    let chosen = matched
        .into_iter()
        .filter(|(index, site)| site.precision.is_some() && (site.leader == *index || !names_leaders));
    Ok(chosen.map(|(_, site)| site.leader).collect())
}

/// A value that depends on a constant which half precision cannot hold.
#[derive(Clone, Copy)]
struct Trouble<'a> {
    /// The variable where the constant enters, and whether that is in the backward pass.
    source: &'a str,
    backward: bool,
    /// A square root has been taken since.
    is_root: bool,
}

struct Rules<'a> {
    flow: &'a Flow<'a>,
    /// Each op's class before these rules narrow it.
    classes: Vec<Precision>,
    verdicts: Vec<Verdict>,
}

impl Rules<'_> {
    /// Narrows the choice of a free op.
    fn keep_fp32(&mut self, op: OpId, reason: Reason) {
        let verdict = &mut self.verdicts[self.flow.sites[op.0].leader];
        if verdict.class == Precision::Free {
            verdict.forbid_half(reason);
        }
    }

    /// Keeps even a matmul or convolution in fp32, unless the user chose otherwise.
    fn insist_on_fp32(&mut self, op: OpId, reason: Reason) {
        let verdict = &mut self.verdicts[self.flow.sites[op.0].leader];
        if !matches!(verdict.reason, Reason::Policy { .. }) {
            verdict.forbid_half(reason);
        }
    }

    fn class(&self, op: OpId) -> Option<Precision> {
        self.classes.get(op.0).copied()
    }

    /// Keeps `ops` in fp32, and with them the plain backward ops between their gradient ops.
    fn protect_use(&mut self, ops: &[OpId], reason: &Reason) {
        let flow = self.flow;
        ops.iter().for_each(|&op| self.insist_on_fp32(op, reason.clone()));
        let gradient_ops = || ops.iter().flat_map(|op| &flow.sites[op.0].followers).copied();
        if gradient_ops().next().is_none() {
            return;
        }
        let is_plain = |used: Use| {
            let is_own_leader = flow.sites.get(used.op.0).is_some_and(|site| site.leader == used.op.0);
            is_own_leader && !flow.is_forward(used.op)
        };
        let after = flow.graph.walk_forward(gradient_ops(), is_plain, |_| true);
        let between =
            flow.graph.walk_back(gradient_ops(), |write| is_plain(write) && after.has(write.op), |_| true);
        between.ops.into_iter().for_each(|op| self.keep_fp32(op, reason.clone()));
    }

    /// Keeps a matmul or convolution in fp32 if half precision cannot hold even the largest element of its weight.
    ///
    /// Returns the persistables that are so, of those that no update changes.
    fn protect_from_unfit(&mut self, half: DType) -> Vec<ValueId> {
        let (flow, fills) = (self.flow, startup_fills(self.flow));
        let largest = |value: ValueId| match flow.graph.writer(value) {
            Some(write) => largest_constant(flow.meaning(write.op).filter(|it| it.form() == Form::Constant)?),
            None => {
                let name = flow.graph.name(value);
                let is_unchanged = flow.graph.last_value(name) == Some(value);
                flow.var(value).filter(|var| var.is_persistable() && is_unchanged)?;
                flow.program
                    .weights
                    .get(name)
                    .map(Tensor::largest_finite)
                    .or_else(|| flow.program.sizing.held.as_ref()?.unfit.get(name).copied())
                    .or_else(|| fills.get(name).copied())
            }
        };
        let floats = flow.graph.values().filter(|&value| flow.movable_dtype(value).is_some());
        let unfit =
            Vec::from_iter(floats.filter_map(|it| Some((it, largest(it).filter(|&it| half.loses(it))?))));
        let mut taken = vec![false; flow.graph.values().len()];
        for &(source, value) in &unfit {
            let moves = |write: Use| flow.form(write.op).moves() && !taken[write.value.0];
            let reached =
                flow.graph.walk_forward([source], |it| flow.is_forward(it.op) && flow.is_operand(it), moves);
            reached.values.iter().for_each(|value| taken[value.0] = true);
            for op in reached.ops {
                if self.class(op) == Some(Precision::Half) {
                    self.insist_on_fp32(op, Reason::Constant { value });
                }
            }
        }
        unfit
            .into_iter()
            .map(|(value, _)| value)
            .filter(|&value| flow.graph.writer(value).is_none())
            .collect()
    }

    /// Keeps a constant that half cannot hold in fp32, with all that it reaches before a half op.
    fn protect_constants(&mut self, unfit_weights: &[ValueId], lineage: &Lineage, half: DType) {
        let flow = self.flow;
        let mut sources: Vec<Option<Trouble>> = vec![None; flow.graph.values().len()];
        for &value in unfit_weights {
            sources[value.0] =
                Some(Trouble { source: flow.graph.name(value), backward: false, is_root: false });
        }
        for (index, site) in
            flow.sites.iter().enumerate().filter(|(index, _)| flow.phases.seed != Some(*index))
        {
            let (op, backward) = (OpId(index), site.op.role == Role::Backward);
            let own = site.call.filter(|_| site.leader == index).and_then(|call| {
                (call.def.constants)(&call).into_iter().find(|&constant| half.loses(constant))
            });
            let inherited = flow
                .data_reads(op)
                .filter_map(|read| sources[read.value.0])
                .find(|trouble| trouble.backward == backward);
            let (source, reason) = match (own, inherited) {
                (Some(value), _) => {
                    (site.op.outputs.names().next().unwrap_or_default(), Reason::Constant { value })
                }
                (None, Some(Trouble { source, .. })) => {
                    (source, Reason::AfterConstant { source: source.to_owned() })
                }
                (None, None) => continue,
            };
            if self.classes[index] == Precision::Half {
                // Attention adds its mask before any matmul ends the trouble.
                if flow.form(op) == Form::Attention
                    && masks_with(flow, op, |value| sources[value.0].is_some())
                {
                    self.insist_on_fp32(op, reason);
                }
                continue;
            }
            self.keep_fp32(op, reason);
            // A norm's epsilon has done its work once the data is divided by the root.
            let is_root = flow.makes(op) == Some(Makes::Root) || inherited.is_some_and(|it| it.is_root);
            let is_data = |value: ValueId| sources[value.0].is_none() && lineage.varying.has(value);
            if own.is_none() && is_root && flow.form(op) == Form::Arithmetic && flow.operands(op).any(is_data)
            {
                continue;
            }
            for write in site.writes.iter().filter(|write| flow.movable_dtype(write.value).is_some()) {
                sources[write.value.0] = Some(Trouble { source, backward, is_root });
            }
        }
    }

    /// Keeps in fp32 a square on the way to the loss, and the free ops between the last fp32 op and the loss.
    fn protect_loss(&mut self) {
        let flow = self.flow;
        let loss = flow.program.loss.as_deref().and_then(|loss| flow.graph.last_value(loss));
        let is_free = |this: &Self, op: OpId| this.class(op) == Some(Precision::Free);
        let is_square = |this: &Self, op: OpId| is_free(this, op) && flow.makes(op) == Some(Makes::Square);
        let is_no_matmul = |write: Use| self.class(write.op).is_some_and(|class| class != Precision::Half);
        for op in flow.graph.walk_back(loss, is_no_matmul, |read| !is_square(self, read.op)).ops {
            if is_square(self, op) {
                self.keep_fp32(op, Reason::Fp32Class);
                self.classes[op.0] = Precision::Fp32;
            }
        }
        let tail = flow.graph.walk_back(loss, |write| is_free(self, write.op), |_| true);
        let is_wide =
            |op: &OpId| self.classes[op.0] == Precision::Fp32 && flow.sites[op.0].precision.is_some();
        let enters = |read: Use| tail.has(read.op) && flow.movable_dtype(read.value).is_some();
        for op in
            flow.graph.walk_forward((0..flow.sites.len()).map(OpId).filter(is_wide), enters, |_| true).ops
        {
            self.keep_fp32(op, Reason::LossPath);
        }
    }

    /// The parts of a shared weight's gradient may each fit half precision while their sum does not.
    fn protect_weight_gradients(&mut self) {
        let flow = self.flow;
        let handed_over = flow.update_ops().flat_map(|op| flow.graph.reads(op)).map(|read| read.value);
        // Follow only what still has the weight's own elements: sums, and ops such as a reshape's gradient.
        let follows = |read: Use| {
            let mut data = flow.sites[read.op.0].reads.iter().filter(|read| flow.reads_elements(**read));
            flow.reads_elements(read) && (flow.form(read.op) == Form::Add || data.nth(1).is_none())
        };
        let is_backward = |write: Use| flow.in_model(write.op) && !flow.is_forward(write.op);
        for op in flow.graph.walk_back(handed_over, is_backward, follows).ops {
            if flow.sites[op.0].call.is_none_or(|call| call.def.forward.is_none()) {
                self.keep_fp32(op, Reason::WeightGradient);
            }
        }
    }
}

/// Whether an attention's mask is among the values that `wanted` accepts. It comes after queries, keys and values.
fn masks_with(flow: &Flow, op: OpId, wanted: impl Fn(ValueId) -> bool) -> bool {
    flow.operands(op).skip(3).any(wanted)
}

fn largest_constant(call: Call) -> Option<f64> {
    (call.def.constants)(&call).into_iter().filter(|value| value.is_finite()).map(f64::abs).reduce(f64::max)
}

/// The largest constant in each variable's initialiser.
fn startup_fills<'a>(flow: &Flow<'a>) -> HashMap<&'a str, f64> {
    let largest = |op| {
        let call = Call { op, def: ops::find(&op.kind).filter(|def| !def.random)? };
        Some((op.outputs.first("Out")?, largest_constant(call)?))
    };
    flow.program
        .startup
        .ops
        .iter()
        .filter(|op| op.inputs.names().next().is_none())
        .filter_map(largest)
        .collect()
}
