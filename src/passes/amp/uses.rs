//! Precision follows use: finds the values that half precision would spoil for what they become.
//!
//! Each finding is a walk over the ops' traits. A walk back from a use ends at a layer, which stays half.

use super::Reason;
use super::flow::Flow;
use super::lineage::{Lineage, multiplies};
use super::options::Settings;
use crate::ir::graph::{OpId, Reached, Use, ValueId};
use crate::ir::{DType, Role};
use crate::ops::{Form, Makes, Usage};

#[derive(Default)]
pub(super) struct Findings<'a> {
    /// Ops to keep in fp32, in groups that share a reason.
    pub ops: Vec<(Reason, Vec<OpId>)>,
    /// Persistables that are updated from their own old values.
    pub running: Vec<&'a str>,
}

pub(super) fn find<'a>(flow: &Flow<'a>, lineage: &Lineage, settings: &Settings) -> Findings<'a> {
    let uses = Uses { flow, lineage };
    let mut findings = Findings::default();
    for (state, ops) in
        flow.program.main.vars().filter_map(|var| Some((&*var.name, uses.update_of(&var.name)?)))
    {
        findings.ops.push((Reason::StateUpdate { state: state.to_owned() }, ops));
        findings.running.push(state);
    }
    findings.ops.extend([
        (Reason::OwnCast, uses.between_own_casts()),
        (Reason::Angle, uses.angles()),
        (Reason::Exact, uses.exact()),
        (Reason::Probability, uses.probabilities()),
        (Reason::FromIntegers, uses.made_of_integers()),
        (Reason::DataIntoNorm, uses.data_into_norms(settings)),
    ]);
    findings.ops.extend(settings.dtype.has_short_range().then(|| (Reason::Square, uses.summed_squares())));
    for (_, ops) in &mut findings.ops {
        ops.retain(|&op| flow.is_forward(op));
    }
    findings
}

struct Uses<'a, 'f> {
    flow: &'f Flow<'a>,
    lineage: &'f Lineage,
}

impl<'a> Uses<'a, '_> {
    /// The forward pass's reads that have one of these usages.
    fn reads_as(&self, wanted: fn(Usage) -> bool) -> impl Iterator<Item = Use<'a>> {
        let flow = self.flow;
        let reads = flow.forward_ops().flat_map(|op| flow.sites[op.0].reads.iter().copied());
        reads.filter(move |read| flow.meaning(read.op).and_then(|it| it.usage(read.slot)).is_some_and(wanted))
    }

    /// The ops that make these reads in their own precision, and those behind them up to a layer.
    fn behind(
        &self,
        reads: impl Iterator<Item = Use<'a>>,
        enters: impl Fn(OpId) -> bool,
        follows: impl Fn(Use) -> bool,
    ) -> Vec<OpId> {
        let (flow, lineage) = (self.flow, self.lineage);
        let reads = Vec::from_iter(reads);
        // Positions that were scaled on the way to their frequencies do not make a layer either.
        let ends_walk = |op: OpId| {
            let takes_positions = || flow.operands(op).any(|value| lineage.is_scaled_integer(value));
            lineage.is_layer(op) && !(multiplies(flow, op) && takes_positions())
        };
        let enters = |write: Use| flow.is_forward(write.op) && !ends_walk(write.op) && enters(write.op);
        let mut ops = flow.graph.walk_back(reads.iter().map(|read| read.value), enters, follows).ops;
        ops.extend(reads.iter().filter(|read| flow.is_operand(**read)).map(|read| read.op));
        ops
    }

    /// The ops of `zone` that lead, within it, to one that `is_end` accepts.
    fn leading_to(&self, zone: &Reached, is_end: impl Fn(OpId) -> bool) -> Vec<OpId> {
        let ends = zone.ops.iter().copied().filter(|&op| is_end(op));
        self.flow.graph.walk_back(ends, |write| zone.has(write.op), |read| zone.has(read.value)).ops
    }

    fn angles(&self) -> Vec<OpId> {
        self.behind(
            self.reads_as(|usage| usage == Usage::Angle),
            |_| true,
            |read| self.flow.reads_floats(read),
        )
    }

    /// The walk crosses integers and truth values too, since a comparison may well decide an index.
    fn exact(&self) -> Vec<OpId> {
        let flow = self.flow;
        let is_integer = |dtype: DType| !dtype.is_float() && dtype != DType::Bool;
        let rounds = |op: &OpId| flow.cast_of(*op).and_then(|(_, to)| flow.dtype(to)).is_some_and(is_integer);
        let rounded = flow.forward_ops().filter(rounds).flat_map(|op| flow.data_reads(op));
        let indices = self.reads_as(|usage| matches!(usage, Usage::Index { .. } | Usage::Exact));
        self.behind(indices.chain(rounded), |_| true, |read| flow.reads_elements(read))
    }

    fn probabilities(&self) -> Vec<OpId> {
        let flow = self.flow;
        self.behind(
            self.reads_as(|usage| usage == Usage::Probability),
            |op| flow.form(op) != Form::Norm,
            |read| flow.reads_floats(read) && flow.makes(read.op) != Some(Makes::Probability),
        )
    }

    /// Up to where they meet an activation, so that a position's cosine is fp32 and the query that it turns is not.
    fn made_of_integers(&self) -> Vec<OpId> {
        let (flow, lineage) = (self.flow, self.lineage);
        let joins = |op: OpId| {
            let is_alone = !lineage.is_after_layer(op);
            if multiplies(flow, op) {
                let counts =
                    |value| lineage.is_integer(value) || is_alone && lineage.is_scaled_integer(value);
                return !lineage.is_layer(op) && flow.operands(op).any(counts);
            }
            let compares = || flow.sites[op.0].writes.iter().all(|write| !flow.is_float(write.value));
            is_alone || compares()
        };
        let enters = |read: Use| flow.is_forward(read.op) && flow.reads_floats(read) && joins(read.op);
        let starts = lineage.counts.iter().copied();
        flow.graph.walk_forward(starts, enters, |write| !lineage.is_after_layer(write.op)).ops
    }

    fn summed_squares(&self) -> Vec<OpId> {
        let flow = self.flow;
        let is_root = |op: OpId| flow.makes(op) == Some(Makes::Root);
        let is_end = |op: OpId| is_root(op) || matches!(flow.form(op), Form::Sum | Form::Mean);
        let passes = |op: OpId| is_end(op) || flow.form(op).moves() || flow.form(op).is_arithmetic();
        let zone = flow.graph.walk_forward(
            flow.forward_ops().filter(|&op| flow.makes(op) == Some(Makes::Square)),
            |read| flow.is_forward(read.op) && flow.is_operand(read) && passes(read.op),
            |write| !is_root(write.op),
        );
        self.leading_to(&zone, is_end)
    }

    fn between_own_casts(&self) -> Vec<OpId> {
        let flow = self.flow;
        let is_wide = |value: ValueId| flow.dtype(value) == Some(DType::Fp32);
        let is_half = |value: ValueId| flow.dtype(value).is_some_and(DType::is_half);
        let widens = |op: &OpId| flow.cast_of(*op).is_some_and(|(from, to)| is_half(from) && is_wide(to));
        let zone = |enters: &dyn Fn(OpId) -> bool| {
            flow.graph.walk_forward(
                flow.forward_ops().filter(widens),
                |read| flow.is_forward(read.op) && flow.reads_elements(read) && enters(read.op),
                |write| is_wide(write.value),
            )
        };
        let widened = zone(&|op| !self.lineage.is_layer(op));
        // Whoever widens a layer's weight as well as its input means the layer to run in fp32.
        let is_meant = |op: OpId| flow.operands(op).all(|value| widened.has(value));
        let zone = zone(&|op| !self.lineage.is_layer(op) || is_meant(op));
        self.leading_to(&zone, |op| flow.cast_of(op).is_some_and(|(_, to)| is_half(to)))
    }

    /// A norm may be written out, as arithmetic on a statistic of the data.
    fn data_into_norms(&self, settings: &Settings) -> Vec<OpId> {
        let (flow, graph) = (self.flow, &self.flow.graph);
        let is_wide = |value: &ValueId| {
            flow.dtype(*value) == Some(DType::Fp32) && !settings.half_io.contains(graph.name(*value))
        };
        let enters = |read: Use| {
            let is_early = !self.lineage.is_after_layer(read.op) && !multiplies(flow, read.op);
            flow.is_forward(read.op) && flow.reads_floats(read) && is_early
        };
        let zone = graph.walk_forward(flow.data().filter(is_wide), enters, |_| true);
        let reductions = zone.ops.iter().copied().filter(|&op| flow.form(op).reduces());
        let statistics = graph.walk_forward(reductions, enters, |_| true);
        self.leading_to(&zone, |op| {
            flow.form(op) == Form::Norm || flow.form(op).is_arithmetic() && statistics.has(op)
        })
    }

    /// The elementwise ops by which a persistable is computed from its own old value, if it is.
    fn update_of(&self, state: &str) -> Option<Vec<OpId>> {
        let (flow, graph) = (self.flow, &self.flow.graph);
        let new =
            graph.last_value(state).filter(|&new| flow.var(new).is_some_and(|it| it.is_persistable()))?;
        let is_elementwise = |write: Use| {
            let form = flow.form(write.op);
            (form.is_elementwise() || form.moves())
                && flow.program.main.ops[write.op.0].role != Role::Backward
        };
        graph.writer(new).filter(|&write| is_elementwise(write))?;
        let formula = graph.walk_back([new], is_elementwise, |read| flow.reads_floats(read));
        let old = formula.values.iter().copied().filter(|&value| value != new && graph.name(value) == state);
        let path = graph.walk_forward(old, |read| formula.has(read.op), |write| formula.has(write.value));
        path.ops.iter().find(|&&op| flow.form(op).is_elementwise())?;
        // An activation that the rest of the model reads too is no part of the update.
        let is_own = |value: ValueId| !self.lineage.varying.has(value) || graph.readers(value).len() == 1;
        let enters =
            |write: Use| formula.has(write.op) && !self.lineage.is_layer(write.op) && is_own(write.value);
        Some(graph.walk_back(path.ops, enters, |read| formula.has(read.value)).ops)
    }
}
