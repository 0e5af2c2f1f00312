//! Placement for a translated ONNX model, where all the ops of a node must share one precision.

use super::flow::{ASSUMED_SIZE, Flow, Site};
use super::placement::{self, CAST_BYTES};
use super::rules::{self, Verdict};
use super::storage::Storage;
use super::{Amp, AmpReport, Reason, refuse_rewritten};
use crate::collections::{HashMap, HashSet};
use crate::error::Result;
use crate::ir::{DType, Program, Tensor};
use crate::ops::Precision;
use crate::passes::phases;
use crate::verify::declare_temporaries;

impl Amp {
    /// Chooses a precision for each node, and inserts nothing. `takers` names the nodes that can take a dtype.
    pub(crate) fn place_nodes<'a>(
        &self,
        program: &mut Program,
        takers: impl FnOnce(DType) -> HashSet<&'a str>,
    ) -> Result<AmpReport> {
        let settings = self.settle(program)?;
        declare_temporaries(program)?;
        let training = crate::passes::training_of(program);
        refuse_rewritten(&training)?;
        // Nothing is trained here, so every weight is protected as a constant is.
        for name in program.weights.keys() {
            program.main.var_mut(name).into_iter().for_each(|var| var.stop_gradient = true);
        }
        let phases = phases::separate(program, &training)?;
        let flow = Flow::new(program, &phases);
        let mut verdicts = rules::verdicts(&flow, self, &settings)?;
        let (nodes, takers) = (ops_by_node(&flow), takers(settings.dtype));
        // Even a node that has no translation owns the ops that make its constants.
        let unknown = flow.sites.iter().filter(|site| site.call.is_none());
        let carried: HashSet<&str> = unknown.filter_map(|site| site.op.node.as_deref()).collect();
        for (node, ops) in &nodes {
            let own =
                ops.iter().map(|&op| with_weights(&flow, &flow.sites[op], &verdicts[op], settings.dtype));
            let Some(mut verdict) = own.max_by_key(firmness) else { continue };
            if carried.contains(node) {
                verdict = Verdict { class: Precision::Fp32, reason: Reason::Unknown };
            } else if verdict.class != Precision::Fp32 && !takers.contains(node) {
                verdict = Verdict { class: Precision::Fp32, reason: Reason::Opset };
            }
            ops.iter().for_each(|&op| verdicts[op] = verdict.clone());
        }
        let storage = Storage::before_placement(&flow, &settings)?;
        let mut precisions = placement::place(&flow, &verdicts, &storage, settings.dtype);
        // The cut can only split a node whose ops are all free, so either side is safe.
        for ops in nodes.values() {
            let last = ops.last().and_then(|&op| precisions[op]);
            ops.iter().for_each(|&op| precisions[op] = last);
        }
        Ok(AmpReport::begin(&flow, &verdicts, &precisions, &settings))
    }
}

impl AmpReport {
    /// What each ONNX node computes in, of those that have a choice.
    pub(crate) fn node_precisions(&self) -> HashMap<&str, DType> {
        let placed =
            self.decisions.iter().filter(|it| !matches!(it.reason, Reason::Untouched | Reason::Unknown));
        placed.filter_map(|decision| decision.node.as_deref().zip(decision.precision)).collect()
    }

    /// Gives the ops that only make a node's constants the precision that the node was written in.
    pub(crate) fn follow_nodes(&mut self, precisions: &HashMap<String, DType>) {
        for decision in self.decisions.iter_mut().filter(|decision| decision.precision.is_some()) {
            let written = decision.node.as_ref().and_then(|node| precisions.get(node));
            decision.precision = written.copied().or(decision.precision);
        }
    }

    /// Counts one cast of each of `values`. Those that the program has folded into its ops are scalars.
    pub(crate) fn count_casts_of(&mut self, values: &[String], program: &Program) {
        let elements =
            |value: &String| program.main.ty(value).map_or(1, |ty| ty.elements_given(ASSUMED_SIZE));
        self.casts = values.len();
        self.cast_bytes = values.iter().map(elements).fold(0, u64::saturating_add).saturating_mul(CAST_BYTES);
    }
}

/// The ops of each node that can be given another precision.
fn ops_by_node<'a>(flow: &Flow<'a>) -> HashMap<&'a str, Vec<usize>> {
    let mut nodes: HashMap<_, Vec<_>> = HashMap::default();
    for (index, site) in flow.sites.iter().enumerate().filter(|(_, site)| site.precision.is_some()) {
        site.op.node.as_deref().into_iter().for_each(|node| nodes.entry(node).or_default().push(index));
    }
    nodes
}

/// Keeps even a matmul or convolution in fp32 if half precision cannot hold its weight.
fn with_weights(flow: &Flow, site: &Site, verdict: &Verdict, half: DType) -> Verdict {
    let weights = site.op.inputs.names().filter_map(|name| flow.program.weights.get(name));
    let weights = weights.filter(|_| verdict.reason == Reason::HalfClass);
    match weights.map(Tensor::largest_finite).find(|&value| half.loses(value)) {
        Some(value) => Verdict { class: Precision::Fp32, reason: Reason::Constant { value } },
        None => verdict.clone(),
    }
}

/// Of a node's ops, the one with the firmest verdict decides: the user's beats ours, and fp32 beats half.
fn firmness(verdict: &Verdict) -> (bool, bool, bool) {
    let is_chosen = matches!(verdict.reason, Reason::Policy { .. });
    (is_chosen, verdict.class == Precision::Fp32, verdict.class == Precision::Half)
}
