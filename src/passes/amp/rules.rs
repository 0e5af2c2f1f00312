//! Decides which ops have no choice of precision, and why.

use super::flow::{Flow, Need, Site};
use super::options::Settings;
use super::{Amp, Reason, policy};
use crate::collections::HashMap;
use crate::error::{Error, Result, suggest};
use crate::ir::graph::ValueId;
use crate::ir::{DType, Role, Tensor};
use crate::ops::{self, Call, Precision};

/// The precision class of an op once all rules have spoken.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct Verdict {
    pub class: Precision,
    pub reason: Reason,
}

/// One verdict for each op of the model. Only those of leaders count.
pub(super) fn verdicts(flow: &Flow, amp: &Amp, settings: &Settings) -> Result<Vec<Verdict>> {
    let mut verdicts: Vec<Verdict> = flow.sites.iter().map(|site| by_class(flow, site)).collect();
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
    let classes: Vec<Precision> = flow.sites.iter().map(|site| verdicts[site.leader].class).collect();
    let mut rules = Rules { flow, classes, verdicts };
    rules.protect_constants(settings.dtype);
    rules.protect_squared_errors();
    rules.protect_loss();
    rules.protect_angles();
    rules.protect_weight_gradients();
    Ok(rules.verdicts)
}

fn by_class(flow: &Flow, site: &Site) -> Verdict {
    let verdict = |class, reason| Verdict { class, reason };
    let (Some(call), Some(precision)) = (site.call, site.precision) else {
        return verdict(
            Precision::Fp32,
            if site.call.is_some() { Reason::Untouched } else { Reason::Unknown },
        );
    };
    if site.op.kind == "cast" {
        let from = site.reads.first().and_then(|read| flow.ty(read.value)).map(|ty| ty.dtype);
        // A mask is exact in any dtype, and the gradient of a cast that changed nothing asks for nothing.
        let indifferent =
            from == Some(DType::Bool) || from == Some(precision) && site.op.role == Role::Backward;
        if !indifferent {
            return verdict(
                if precision.is_half() { Precision::Half } else { Precision::Fp32 },
                Reason::ExistingCast,
            );
        }
    }
    match call.def.precision {
        _ if ops::is_collective(&site.op.kind) => verdict(Precision::Fp32, Reason::Fp32Class),
        _ if site.op.role == Role::Backward && call.def.forward.is_none() => {
            verdict(Precision::Free, Reason::FewestBytes)
        }
        Precision::Half => verdict(Precision::Half, Reason::HalfClass),
        Precision::Fp32 => verdict(Precision::Fp32, Reason::Fp32Class),
        Precision::Free => verdict(Precision::Free, Reason::FewestBytes),
    }
}

/// Whether the op multiplies a value by itself.
fn is_square(site: &Site) -> bool {
    site.op.kind == "elementwise_mul" && matches!(&site.reads[..], [x, y] if x.value == y.value)
}

fn matched_leaders(flow: &Flow, pattern: &str, class: Precision) -> Result<Vec<usize>> {
    let matches = policy::matcher(pattern);
    let matched: Vec<(usize, &Site)> =
        flow.sites.iter().enumerate().filter(|(_, site)| matches(site.op)).collect();
    if matched.is_empty() {
        let hint = suggest(pattern, flow.sites.iter().flat_map(|site| policy::labels(site.op)));
        let what = "the type or an output of no forward or backward op (`show` lists them)";
        return Err(Error::program(format!("the pattern `{pattern}` matches {what}{hint}")));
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

struct Rules<'a> {
    flow: &'a Flow<'a>,
    /// Each op's class before these rules narrow it.
    classes: Vec<Precision>,
    verdicts: Vec<Verdict>,
}

impl Rules<'_> {
    fn keep_fp32(&mut self, index: usize, reason: Reason) {
        let verdict = &mut self.verdicts[self.flow.sites[index].leader];
        if verdict.class == Precision::Free {
            *verdict = Verdict { class: Precision::Fp32, reason };
        }
    }

    /// Keeps a constant that half cannot hold in fp32, with all that it reaches before a half op.
    fn protect_constants(&mut self, half: DType) {
        let flow = self.flow;
        // For each value: the variable where its trouble began, and whether that was in the backward pass.
        let mut sources: Vec<Option<(&str, bool)>> = vec![None; flow.graph.values().len()];
        for value in self.unfit_weights(half) {
            sources[value.0] = Some((flow.graph.name(value), false));
        }
        for (index, site) in
            flow.sites.iter().enumerate().filter(|(index, _)| flow.phases.seed != Some(*index))
        {
            let backward = site.op.role == Role::Backward;
            let own = site.call.filter(|_| site.leader == index).and_then(|call| {
                (call.def.constants)(&call).into_iter().find(|&constant| half.loses(constant))
            });
            let data = site.reads.iter().filter(|read| {
                site.call
                    .and_then(|call| call.def.input_slot(read.slot))
                    .is_none_or(|slot| slot.holds == ops::Holds::Data)
            });
            let inherited = data
                .filter_map(|read| sources[read.value.0])
                .find(|(_, began_backward)| *began_backward == backward);
            let (source, reason) = match (own, inherited) {
                _ if self.classes[index] == Precision::Half => continue,
                (Some(value), _) => {
                    (site.op.outputs.names().next().unwrap_or_default(), Reason::Constant { value })
                }
                (None, Some((source, _))) => (source, Reason::AfterConstant { source: source.to_owned() }),
                (None, None) => continue,
            };
            self.keep_fp32(index, reason);
            for write in site.writes.iter().filter(|write| flow.movable_dtype(write.value).is_some()) {
                sources[write.value.0] = Some((source, backward));
            }
        }
    }

    /// `error * error` on the way to the loss needs the range of `square`, unless a half op follows.
    fn protect_squared_errors(&mut self) {
        let flow = self.flow;
        let mut seen = vec![false; flow.sites.len()];
        let mut pending =
            Vec::from_iter(flow.program.loss.as_deref().and_then(|loss| flow.graph.last_value(loss)));
        while let Some(value) = pending.pop() {
            let Some(write) = flow.graph.writer(value).filter(|write| flow.in_model(write.op)) else {
                continue;
            };
            let (index, site) = (write.op.0, &flow.sites[write.op.0]);
            if self.classes[index] == Precision::Half || std::mem::replace(&mut seen[index], true) {
                continue;
            }
            if is_square(site) {
                self.keep_fp32(index, Reason::Fp32Class);
                self.classes[index] = Precision::Fp32;
            } else {
                pending.extend(site.reads.iter().map(|read| read.value));
            }
        }
    }

    /// Weights and state that no update changes are constants too.
    fn unfit_weights(&self, half: DType) -> Vec<ValueId> {
        let (flow, fills) = (self.flow, startup_fills(self.flow));
        let is_constant = |value: ValueId| {
            let unchanged = flow.graph.writer(value).is_none()
                && flow.graph.last_value(flow.graph.name(value)) == Some(value);
            unchanged && flow.var(value).is_some_and(|var| var.is_persistable())
        };
        // Looking through a weight takes time, and a half op would not heed the answer.
        let matters = |value: ValueId| {
            flow.graph
                .readers(value)
                .iter()
                .any(|read| self.classes.get(read.op.0).is_some_and(|&class| class != Precision::Half))
        };
        let is_unfit = |value: ValueId| {
            let name = flow.graph.name(value);
            let largest = flow
                .program
                .weights
                .get(name)
                .map(Tensor::largest_finite)
                .or_else(|| fills.get(name).copied());
            largest.is_some_and(|largest| half.loses(largest))
        };
        flow.graph.values().filter(|&value| is_constant(value) && matters(value) && is_unfit(value)).collect()
    }

    /// Keeps the free ops between the last fp32-class op and the loss in fp32.
    fn protect_loss(&mut self) {
        let flow = self.flow;
        let mut reaches_loss = vec![false; flow.sites.len()];
        let writer = |value: ValueId| {
            flow.graph.writer(value).map(|write| write.op.0).filter(|&op| op < flow.sites.len())
        };
        let mut pending = Vec::from_iter(
            flow.program.loss.as_deref().and_then(|loss| writer(flow.graph.last_value(loss)?)),
        );
        while let Some(index) = pending.pop() {
            if self.classes[index] == Precision::Free && !std::mem::replace(&mut reaches_loss[index], true) {
                pending.extend(flow.sites[index].reads.iter().filter_map(|read| writer(read.value)));
            }
        }
        let mut wide: Vec<bool> = (0..flow.sites.len())
            .map(|index| self.classes[index] == Precision::Fp32 && flow.sites[index].precision.is_some())
            .collect();
        for index in (0..flow.sites.len()).filter(|&index| reaches_loss[index]) {
            let floating =
                flow.sites[index].reads.iter().filter(|read| flow.movable_dtype(read.value).is_some());
            wide[index] = floating.filter_map(|read| writer(read.value)).any(|op| wide[op]);
            if wide[index] {
                self.keep_fp32(index, Reason::LossPath);
            }
        }
    }

    /// Position encodings take sines of thousands of radians, where half precision's steps are whole radians.
    fn protect_angles(&mut self) {
        let flow = self.flow;
        let is_periodic = |index: &usize| matches!(flow.sites[*index].op.kind.as_str(), "sin" | "cos");
        let mut pending: Vec<usize> = (0..flow.sites.len()).filter(is_periodic).collect();
        let mut seen = vec![false; flow.sites.len()];
        while let Some(index) = pending.pop() {
            if self.classes[index] == Precision::Half || std::mem::replace(&mut seen[index], true) {
                continue;
            }
            self.keep_fp32(index, Reason::Angle);
            let floating = flow.sites[index]
                .reads
                .iter()
                .filter(|read| flow.movable_dtype(read.value).is_some() && flow.read_need(read) != Need::Any);
            let writers = floating.filter_map(|read| flow.graph.writer(read.value));
            pending.extend(writers.filter(|write| flow.in_model(write.op)).map(|write| write.op.0));
        }
    }

    /// The parts of a shared weight's gradient may each fit half precision while their sum does not.
    fn protect_weight_gradients(&mut self) {
        let flow = self.flow;
        let handed_over = flow.update_ops().flat_map(|op| flow.graph.reads(op)).map(|read| read.value);
        let mut pending: Vec<ValueId> = handed_over.collect();
        let mut seen = vec![false; flow.sites.len()];
        while let Some(value) = pending.pop() {
            let Some(index) =
                flow.graph.writer(value).map(|write| write.op).filter(|&op| flow.in_model(op)).map(|op| op.0)
            else {
                continue;
            };
            let site = &flow.sites[index];
            if site.op.role != Role::Backward || std::mem::replace(&mut seen[index], true) {
                continue;
            }
            let is_grad_op = site.call.is_some_and(|call| call.def.forward.is_some());
            let data: Vec<ValueId> =
                site.reads.iter().filter(|read| read.slot != "XShape").map(|read| read.value).collect();
            let adds = matches!(site.op.kind.as_str(), "sum" | "elementwise_add" | "grad_add");
            if !is_grad_op {
                self.keep_fp32(index, Reason::WeightGradient);
            }
            // Follow only what still has the weight's own elements: sums, and ops such as a reshape's gradient.
            if adds || data.len() == 1 {
                pending.extend(data);
            }
        }
    }
}

/// The largest constant in each variable's initialiser.
fn startup_fills<'a>(flow: &Flow<'a>) -> HashMap<&'a str, f64> {
    let largest = |op| {
        let call = Call { op, def: ops::find(&op.kind).filter(|def| !def.random)? };
        let constants = (call.def.constants)(&call).into_iter().filter(|value| value.is_finite());
        Some((op.outputs.first("Out")?, constants.map(f64::abs).reduce(f64::max)?))
    };
    flow.program
        .startup
        .ops
        .iter()
        .filter(|op| op.inputs.names().next().is_none())
        .filter_map(largest)
        .collect()
}
