//! Gives every op of the model its precision, moving as few bytes as the rules allow.

use super::cut::{self, Side, Tie};
use super::flow::{ASSUMED_SIZE, Flow, Need};
use super::rules::Verdict;
use super::storage::Storage;
use crate::ir::DType;
use crate::ir::graph::{OpId, ValueId};
use crate::ops::Precision;

/// A cast reads an element in one dtype and writes it in the other.
pub(super) const CAST_BYTES: u64 = 2 + 4;

/// What storing an element in fp32 costs over half precision.
const WIDER_BYTES: u64 = 2;

/// The dtype that each op computes in; `None` for one that keeps the dtypes it came with.
pub(super) fn place(flow: &Flow, verdicts: &[Verdict], storage: &Storage, half: DType) -> Vec<Option<DType>> {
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
    // A weight that may become half is there in both dtypes at no cost to the model.
    if storage.is_undecided(name) || write.is_some_and(|write| !flow.in_model(write.op)) {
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
