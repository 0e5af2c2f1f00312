//! Gives every op of the model its precision, moving as few bytes as the rules allow.

use super::cut::{self, Side, Tie};
use super::flow::{ASSUMED_SIZE, Flow, Need};
use super::narrow::{self, Layer};
use super::options::Settings;
use super::rules::{self, Verdict};
use super::storage::Storage;
use super::{Amp, AmpReport, Reason};
use crate::collections::HashMap;
use crate::error::Result;
use crate::ir::graph::{OpId, ValueId};
use crate::ir::{DType, Names, Program};
use crate::ops::Precision;
use crate::passes::phases::Phases;

/// A cast reads an element in one dtype and writes it in the other.
pub(super) const CAST_BYTES: u64 = 2 + 4;

/// What storing an element in fp32 costs over half precision.
const WIDER_BYTES: u64 = 2;

/// Every decision of a rewrite, for any target. Nothing has been edited yet.
pub(super) struct Placement<'a> {
    pub flow: Flow<'a>,
    /// The dtype that each op computes in; `None` for one that keeps the dtypes it came with.
    pub precisions: Vec<Option<DType>>,
    pub storage: Storage,
    verdicts: Vec<Verdict>,
    /// With a recipe, each layer by its site.
    pub layers: Vec<(usize, Layer)>,
    pub report: AmpReport,
}

/// A placement in the terms of an ONNX graph.
pub(crate) struct NodePlacement {
    /// What each node computes in, of those that have a choice.
    pub nodes: HashMap<String, DType>,
    verdicts: HashMap<String, Verdict>,
    /// The dtype of each weight, input and output.
    pub values: HashMap<String, DType>,
    /// Whether the graph's other constants may be stored in half precision too.
    pub half_constants: bool,
    pub report: AmpReport,
}

impl<'a> Placement<'a> {
    /// With `shipped`, which is the placement of another translation of the same ONNX model, each node follows that.
    pub fn new(
        program: &'a Program,
        phases: &'a Phases,
        amp: &Amp,
        settings: &Settings,
        shipped: Option<&NodePlacement>,
        names: &mut Names,
    ) -> Result<Self> {
        let mut flow = Flow::new(program, phases, settings.target);
        let mut verdicts = rules::verdicts(&flow, amp, settings)?;
        settings.target.limit(&mut flow, &mut verdicts.ops, settings.dtype);
        let followed = shipped.map(|shipped| shipped.impose(&flow, &mut verdicts.ops)).unwrap_or_default();
        let mut storage = Storage::before_placement(&flow, &verdicts, amp, settings)?;
        let mut precisions = cheapest(&flow, &verdicts.ops, &storage, settings.dtype);
        followed.into_iter().for_each(|(op, dtype)| precisions[op] = dtype);
        follow_readers(&flow, &verdicts.ops, &storage, &mut precisions, settings.dtype);
        storage.settle_weights(&flow, &precisions, settings, names);
        let layers = narrow::choose(&flow, &verdicts.ops, &precisions, amp, settings.dtype)?;
        let report = AmpReport::begin(&flow, &verdicts.ops, &precisions, &layers, settings);
        Ok(Self { flow, precisions, storage, verdicts: verdicts.ops, layers, report })
    }

    pub fn by_node(self) -> NodePlacement {
        let Self { flow, precisions, storage, verdicts, report, .. } = self;
        let leaders = Vec::from_iter(
            flow.nodes().into_iter().filter_map(|ops| Some((flow.sites[ops[0]].op.node.clone()?, ops[0]))),
        );
        NodePlacement {
            nodes: leaders.iter().filter_map(|(node, op)| Some((node.clone(), precisions[*op]?))).collect(),
            verdicts: leaders.into_iter().map(|(node, op)| (node, verdicts[op].clone())).collect(),
            half_constants: storage.weights_may_be_half,
            values: storage.into_pinned(),
            report,
        }
    }
}

impl NodePlacement {
    /// Gives the nodes of `flow` their verdicts here, and returns the precision of each of their ops.
    fn impose(&self, flow: &Flow, verdicts: &mut [Verdict]) -> Vec<(usize, Option<DType>)> {
        let mut precisions = Vec::new();
        for ops in flow.nodes() {
            let node = flow.sites[ops[0]].op.node.as_deref().unwrap_or_default();
            // A node that is folded here is left as it is.
            let folded = Verdict { class: Precision::Fp32, reason: Reason::Untouched };
            verdicts[ops[0]] = self.verdicts.get(node).cloned().unwrap_or(folded);
            precisions.extend(
                ops.into_iter().map(|op| (op, self.nodes.get(node).copied().or(flow.sites[op].precision))),
            );
        }
        precisions
    }
}

/// An ONNX graph stores a constant once, so it is half only if every node reads it so.
fn follow_readers(
    flow: &Flow,
    verdicts: &[Verdict],
    storage: &Storage,
    precisions: &mut [Option<DType>],
    half: DType,
) {
    for op in flow.forward_ops().filter(|&op| flow.is_shared(op)) {
        let site = &flow.sites[op.0];
        let mut reads = site.writes.iter().flat_map(|write| flow.graph.readers(write.value));
        let is_free = verdicts[op.0].class != Precision::Fp32 && storage.weights_may_be_half;
        let is_half = is_free
            && site.op.outputs.names().all(|name| storage.pinned(name).is_none())
            && reads
                .all(|read| flow.read_need(&read) == Need::Precision && precisions[read.op.0] == Some(half));
        precisions[op.0] = site.precision.map(|own| if is_half { half } else { own });
    }
}

fn cheapest(flow: &Flow, verdicts: &[Verdict], storage: &Storage, half: DType) -> Vec<Option<DType>> {
    let op_side = |op: OpId| {
        let leader = flow.sites[op.0].leader;
        match verdicts[leader].class {
            Precision::Half => Side::Half,
            Precision::Fp32 => Side::Fp32,
            Precision::Free => Side::Free(leader),
        }
    };
    let ties: Vec<Tie> =
        flow.graph.values().flat_map(|value| ties_of(flow, storage, value, op_side)).collect();
    let chosen = cut::solve(flow.sites.len(), &ties);
    let dtype = |side| match side {
        Side::Half => half,
        Side::Free(leader) if chosen[leader] => half,
        _ => DType::Fp32,
    };
    flow.sites
        .iter()
        .enumerate()
        .map(|(index, site)| site.precision.map(|_| dtype(op_side(OpId(index)))))
        .collect()
}

/// A value costs a cast if its writer and readers disagree, and more room if it is written in fp32.
fn ties_of(flow: &Flow, storage: &Storage, value: ValueId, op_side: impl Fn(OpId) -> Side) -> Vec<Tie> {
    let name = flow.graph.name(value);
    let (Some(ty), Some(_)) = (flow.ty(value), flow.movable_dtype(value)) else { return Vec::new() };
    let write = flow.graph.writer(value);
    // A weight that may become half, like a constant of an ONNX graph, is there in both dtypes at no cost to the model.
    if storage.is_undecided(name)
        || write.is_some_and(|write| !flow.in_model(write.op) || flow.is_shared(write.op))
    {
        return Vec::new();
    }
    let fixed = |dtype: DType| if dtype.is_half() { Side::Half } else { Side::Fp32 };
    let side = |need, op| match need {
        Need::Any => None,
        Need::Precision => Some(op_side(op)),
        Need::Exactly(dtype) => Some(fixed(dtype)),
    };
    let writer = write.and_then(|write| side(flow.write_need(&write), write.op));
    // Widening the gradient of such a weight is part of its update.
    let readers = flow
        .graph
        .readers(value)
        .into_iter()
        .filter(|read| flow.in_model(read.op) || !storage.weights_may_be_half);
    let mut members: Vec<Side> =
        readers.filter_map(|read| side(flow.read_need(&read), read.op)).chain(writer).collect();
    members.extend(storage.pinned(name).map(fixed));

    let elements = ty.elements_given(ASSUMED_SIZE);
    let cast = Tie { members, cost: elements.saturating_mul(CAST_BYTES) };
    let room = writer
        .map(|writer| Tie { members: vec![Side::Half, writer], cost: elements.saturating_mul(WIDER_BYTES) });
    room.into_iter().chain([cast]).collect()
}
