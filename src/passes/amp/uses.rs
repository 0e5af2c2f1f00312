//! Precision follows use: finds the values that half precision would spoil for what they become.
//!
//! Each finding is a walk over the ops' traits. A walk back from a use ends at a layer, which stays half.

use super::Reason;
use super::flow::Flow;
use super::lineage::{Lineage, multiplies};
use super::options::Settings;
use crate::ir::graph::{OpId, Reached, Use, ValueId};
use crate::ir::{DType, Role};
use crate::ops::{Form, Linear, Makes, Usage, linearity};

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
            let takes_positions = || flow.operands(op).any(|value| lineage.is_position(value));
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
        let indices =
            self.reads_as(|usage| matches!(usage, Usage::Index { .. } | Usage::Length { .. } | Usage::Exact));
        // An arg-max may be written out, as a comparison with the maximum.
        let reductions = flow.forward_ops().filter(|&op| flow.form(op) == Form::Reduce);
        let extremes = flow.graph.walk_forward(reductions, |read| flow.form(read.op).moves(), |_| true);
        let chooses = |op: &OpId| {
            let gives_truths =
                flow.sites[op.0].writes.iter().all(|it| flow.dtype(it.value) == Some(DType::Bool));
            gives_truths && flow.operands(*op).count() == 2 && flow.operands(*op).any(|it| extremes.has(it))
        };
        let compared = flow.forward_ops().filter(chooses).flat_map(|op| flow.data_reads(op));
        self.behind(indices.chain(rounded).chain(compared), |_| true, |read| flow.reads_elements(read))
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
            is_alone || flow.sites[op.0].writes.iter().all(|write| !flow.is_float(write.value))
        };
        let enters = |read: Use| flow.is_forward(read.op) && flow.reads_floats(read) && joins(read.op);
        let starts = lineage.counts.iter().copied();
        flow.graph.walk_forward(starts, enters, |write| !lineage.is_after_layer(write.op)).ops
    }

    fn summed_squares(&self) -> Vec<OpId> {
        let flow = self.flow;
        let is_root = |op: OpId| flow.makes(op) == Some(Makes::Root);
        let is_end = |op: OpId| is_root(op) || flow.sums(op);
        let passes = |op: OpId| is_end(op) || flow.form(op).moves() || flow.form(op).is_arithmetic();
        let zone = |squares: Vec<OpId>| {
            flow.graph.walk_forward(
                squares,
                |read| flow.is_forward(read.op) && flow.is_operand(read) && passes(read.op),
                |write| !is_root(write.op),
            )
        };
        // A matrix product of a value with itself is a norm only if a root follows; else it is a similarity.
        let (matmuls, squares) = self.squares().partition(|&op| multiplies(flow, op));
        [self.leading_to(&zone(squares), is_end), self.leading_to(&zone(matmuls), is_root)].concat()
    }

    /// The ops that multiply a value by itself, or by a copy or a multiple of itself.
    fn squares(&self) -> impl Iterator<Item = OpId> {
        let (flow, originals) = (self.flow, self.originals());
        flow.forward_ops().filter(move |&op| {
            let is_product = || {
                flow.form(op) == Form::Matmul || matches!(linearity(flow.sites[op.0].op), Linear::InEach([_, _]))
            };
            flow.makes(op) == Some(Makes::Square)
                || matches!(self.activations(op)[..], [x, y] if originals[x.0] == originals[y.0] && is_product())
        })
    }

    /// For each value, the activation that it is a copy or a multiple of, or else itself.
    fn originals(&self) -> Vec<ValueId> {
        let flow = self.flow;
        let mut originals = Vec::from_iter(flow.graph.values());
        for op in flow.forward_ops() {
            let (site, form) = (&flow.sites[op.0], flow.form(op));
            let scales = form == Form::Arithmetic && linearity(site.op) != Linear::No;
            if (scales || matches!(form, Form::Copy | Form::Cast))
                && let [x] = self.activations(op)[..]
            {
                site.writes.iter().for_each(|write| originals[write.value.0] = originals[x.0]);
            }
        }
        originals
    }

    /// The op's operands that change with the data.
    fn activations(&self, op: OpId) -> Vec<ValueId> {
        self.flow.operands(op).filter(|&value| self.lineage.varying.has(value)).collect()
    }

    fn between_own_casts(&self) -> Vec<OpId> {
        let flow = self.flow;
        let is_half = |value: ValueId| flow.dtype(value).is_some_and(DType::is_half);
        let own_cast = |op: OpId| flow.cast_of(op).filter(|_| !flow.is_inner_cast(op));
        let widens = |op: &OpId| own_cast(*op).is_some_and(|(from, to)| is_half(from) && flow.is_wide(to));
        let zone = |enters: &dyn Fn(OpId) -> bool| {
            flow.graph.walk_forward(
                flow.forward_ops().filter(widens),
                |read| flow.is_forward(read.op) && flow.reads_elements(read) && enters(read.op),
                |write| flow.is_wide(write.value),
            )
        };
        let widened = zone(&|op| !self.lineage.is_layer(op));
        // Whoever widens a layer's weight as well as its input means the layer to run in fp32.
        let is_meant = |op: OpId| flow.operands(op).all(|value| widened.has(value));
        let zone = zone(&|op| !self.lineage.is_layer(op) || is_meant(op));
        let narrows = |op: OpId| flow.cast_of(op).is_some_and(|(_, to)| is_half(to));
        self.leading_to(&zone, narrows).into_iter().filter(|&op| !narrows(op)).collect()
    }

    /// A norm may be written out, as arithmetic on a statistic of the data or as a shift by a stored mean.
    fn data_into_norms(&self, settings: &Settings) -> Vec<OpId> {
        let (flow, graph, lineage) = (self.flow, &self.flow.graph, self.lineage);
        let is_wide =
            |value: &ValueId| flow.is_wide(*value) && !settings.half_io.contains(graph.name(*value));
        // Data may be joined with embeddings on its way. Adding a matmul's result makes it a residual stream.
        let matmuls = flow.forward_ops().filter(|&op| lineage.is_layer(op) && !flow.form(op).moves());
        let late = graph.walk_forward(matmuls, |read| flow.reads_floats(read), |_| true);
        let enters = |read: Use| {
            let form = flow.form(read.op);
            let passes = !late.has(read.op) || form == Form::Copy || form == Form::Norm;
            let weighs = lineage.is_layer(read.op) || multiplies(flow, read.op);
            flow.is_forward(read.op) && flow.reads_floats(read) && passes && !weighs
        };
        let zone =
            graph.walk_forward(flow.data().filter(is_wide), enters, |it| flow.form(it.op) != Form::Norm);
        let reductions = zone.ops.iter().copied().filter(|&op| flow.form(op).reduces() || flow.sums(op));
        let statistics = graph.walk_forward(reductions, enters, |_| true);
        let shifts = |op: OpId| {
            let adds = flow.form(op) == Form::Add || flow.makes(op) == Some(Makes::Shift);
            adds && !lineage.is_after_layer(op)
        };
        self.leading_to(&zone, |op| {
            flow.form(op) == Form::Norm || flow.form(op).is_arithmetic() && statistics.has(op) || shifts(op)
        })
    }

    /// The elementwise ops by which a persistable is computed from its own old value, if it is.
    fn update_of(&self, state: &str) -> Option<Vec<OpId>> {
        let (flow, graph) = (self.flow, &self.flow.graph);
        let new =
            graph.last_value(state).filter(|&new| flow.var(new).is_some_and(|it| it.is_persistable()))?;
        let is_step = |write: Use| {
            let form = flow.form(write.op);
            // The terms may be stacked and then summed.
            (form.is_elementwise() || form.moves() || matches!(form, Form::Sum | Form::Mean))
                && flow.program.main.ops[write.op.0].role != Role::Backward
        };
        graph.writer(new).filter(|&write| is_step(write))?;
        let formula = graph.walk_back([new], is_step, |read| flow.reads_floats(read));
        let old = formula.values.iter().copied().filter(|&value| value != new && graph.name(value) == state);
        let path = graph.walk_forward(old, |read| formula.has(read.op), |write| formula.has(write.value));
        path.ops.iter().find(|&&op| !flow.form(op).moves())?;
        // An activation that the rest of the model reads too is no part of the update.
        let is_own = |value: ValueId| !self.lineage.varying.has(value) || graph.readers(value).len() == 1;
        let enters =
            |write: Use| formula.has(write.op) && !self.lineage.is_layer(write.op) && is_own(write.value);
        Some(graph.walk_back(path.ops, enters, |read| formula.has(read.value)).ops)
    }
}
