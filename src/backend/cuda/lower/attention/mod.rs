//! Attention on tensor cores, in up to two launches.
//!
//! In the first a block owns some queries: it finds their reductions, and the products that sum over keys. In the
//! second a block owns some keys, and finds the products that sum over queries. So no result needs an atomic.

mod element;
mod online;
mod sweep;
mod writer;

use self::writer::Writer;
use super::{Lowering, VECTOR_BYTES, int};
use crate::error::Result;
use crate::ir::DType;
use crate::kernel::{
    Access, Affine, Attention, BufferId, Extent, Loop, Matmul, Node, NodeId, Store, Ty, View,
};

/// As in `attention.cu`.
const OWN: usize = 64;
const THREADS: usize = 128;
/// The results of one launch may have this many features together, which take 128 registers.
const MOST_SUMS: usize = 256;
/// What every GPU from sm_80 on lets a block have, less the kernels' static share.
const MOST_SHARED_BYTES: usize = 96 << 10;

/// Which positions a block owns.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Side {
    Queries = 0,
    Keys = 1,
}

/// An attention's matmuls, with every matrix as `[batch, positions, features]`.
struct Parts<'a> {
    attention: &'a Attention,
    /// For each matmul before the loop, its factors on the two sides.
    factors: Vec<[View; 2]>,
    outputs: Vec<Output>,
    /// The nodes that have one value a row, follow from reductions, and are needed on the keys' side.
    row_values: Vec<NodeId>,
    /// The positions in a tile of the side that a block does not own.
    step: usize,
}

/// A matmul after the loop.
struct Output {
    side: Side,
    /// The node that weighs the rows of `values`, which belong to the other side.
    weight: NodeId,
    values: View,
    /// Loads the sums from the buffer `result`, and stores them. Its last axes are the positions and the features.
    epilogue: Loop,
    result: BufferId,
}

/// Whether the kernels can run this attention.
pub(in super::super) fn runs_attention(attention: &Attention) -> bool {
    let (parts, types) = (Parts::new(attention), attention.body.types());
    let fits = |side: Side| {
        let sums: usize = parts.outputs_on(side).map(|output| width(&output.values)).sum();
        sums <= MOST_SUMS && parts.shared_bytes(side) <= MOST_SHARED_BYTES
    };
    attention.matmuls().all(|matmul| matmul.a.dtype.is_half() && width_of(attention, matmul) <= MOST_SUMS / 2)
        && parts.row_values.iter().all(|&id| matches!(types[id], Ty::F32 | Ty::Bool))
        && !types.contains(&Ty::F64)
        && [Side::Queries, Side::Keys].into_iter().all(fits)
}

/// Whether the reductions and, if nothing sums over queries, the products are found in one sweep.
#[cfg(test)]
pub(crate) fn takes_one_pass(attention: &Attention) -> bool {
    let parts = Parts::new(attention);
    let is_forward = parts.outputs_on(Side::Keys).next().is_none();
    let sums_all = |online: online::Online| parts.outputs.iter().all(|output| online.can_sum(output.weight));
    online::Online::of(&attention.body).is_some_and(|online| !is_forward || sums_all(online))
}

fn width_of(attention: &Attention, Matmul { a, out, .. }: &Matmul) -> usize {
    let [_, queries, keys] = attention.shape();
    a.shape[1] * a.shape[2] * out.shape[2] / (queries * keys)
}

/// The features of a matrix, padded for `mma`.
fn width(matrices: &View) -> usize {
    matrices.shape[2].next_multiple_of(16)
}

/// The size of a `Tile`.
fn tile_bytes(rows: usize, matrices: &View) -> usize {
    rows * (2 * width(matrices) + 16)
}

impl<'a> Parts<'a> {
    fn new(attention: &'a Attention) -> Self {
        let turned = |view: &View| view.permuted(&[0, 2, 1]);
        let factors = Vec::from_iter(attention.before.iter().map(|it| [it.a.clone(), turned(&it.b)]));
        let output = |matmul @ Matmul { a, b, out, .. }: &Matmul| {
            let side = if attention.extents(matmul)[1] == Extent::Keys { Side::Queries } else { Side::Keys };
            let mut epilogue = matmul.epilogue.clone().unwrap_or_else(|| copy_of(out));
            let (inner, values) = if attention.is_inner(a.buffer) {
                (a.buffer, b.clone())
            } else {
                let rank = epilogue.shape.len();
                epilogue.permute(&Vec::from_iter((0..rank - 2).chain([rank - 1, rank - 2])));
                (b.buffer, turned(a))
            };
            let store = attention.body.stores.iter().find(|store| store.to.buffer == inner);
            let weight = store.expect("the loop stores each inner operand").value;
            Output { side, weight, values, epilogue, result: out.buffer }
        };
        let outputs = Vec::from_iter(attention.after.iter().map(output));
        let widest = attention.matmuls().map(|matmul| width_of(attention, matmul)).max();
        let step = if widest > Some(OWN) { OWN / 2 } else { OWN };
        let weights = outputs.iter().filter(|output| output.side == Side::Keys).map(|output| output.weight);
        Self { attention, factors, row_values: row_values(&attention.body, weights), outputs, step }
    }

    /// The matmul before the loop whose result this is.
    fn product_of(&self, access: &Access) -> Option<usize> {
        self.attention.before.iter().position(|matmul| matmul.out.buffer == access.buffer)
    }

    fn outputs_on(&self, side: Side) -> impl Iterator<Item = &Output> {
        self.outputs.iter().filter(move |output| output.side == side)
    }

    /// The distinct matrices that a block keeps, and those that it walks over.
    fn matrices(&self, side: Side) -> [Vec<&View>; 2] {
        let mut lists: [Vec<&View>; 2] = Default::default();
        let factors =
            self.factors.iter().flat_map(|pair| [(0, &pair[side as usize]), (1, &pair[1 - side as usize])]);
        for (list, view) in factors.chain(self.outputs_on(side).map(|output| (1, &output.values))) {
            if !lists[list].contains(&view) {
                lists[list].push(view);
            }
        }
        lists
    }

    /// The row values are followed by the first key that each query sees, and one more than the last.
    fn values_per_row(&self) -> usize {
        self.row_values.len() + 2
    }

    /// One of the two sets of tiles that take turns.
    fn stage_bytes(&self, side: Side) -> usize {
        let rows = if side == Side::Keys { self.values_per_row() * self.step * size_of::<f32>() } else { 0 };
        rows + self.matrices(side)[1].iter().map(|view| tile_bytes(self.step, view)).sum::<usize>()
    }

    fn shared_bytes(&self, side: Side) -> usize {
        let own: usize = self.matrices(side)[0].iter().map(|view| tile_bytes(OWN, view)).sum();
        own + 2 * self.stage_bytes(side)
    }
}

/// The epilogue that stores a result as it is.
fn copy_of(out: &View) -> Loop {
    let at = Affine { offset: out.offset, strides: out.strides.clone() };
    let to = Access { buffer: out.buffer, dtype: out.dtype, at };
    let (nodes, stores) = (vec![Node::Load(to.clone())], vec![Store { to, value: 0 }]);
    Loop { shape: out.shape.clone(), reduced: vec![false; 3], nodes, stores }
}

fn row_values(body: &Loop, roots: impl Iterator<Item = NodeId>) -> Vec<NodeId> {
    let (phases, per_key) = (body.phases(), body.varying(body.shape.len() - 1));
    let is_row_value = |id: NodeId| phases[id] > 0 && !per_key[id];
    let roots = Vec::from_iter(roots);
    let needed = super::stages::needed(body, roots.iter().copied(), is_row_value);
    let operands =
        body.nodes.iter().zip(needed).filter(|(_, needed)| *needed).flat_map(|(it, _)| Node::operands(it));
    let mut ids = Vec::from_iter(operands.chain(roots).filter(|&id| is_row_value(id)));
    ids.sort_unstable();
    ids.dedup();
    ids
}

impl Lowering {
    pub(super) fn attention(&mut self, attention: &Attention) -> Result<()> {
        self.files.insert(include_str!("../../kernels/attention.cu"));
        let (mut parts, [batch, queries, keys]) = (Parts::new(attention), attention.shape());
        int(queries.max(keys) + OWN, "the length of a sequence")?;
        let mut copies: Vec<(View, View)> = Vec::new();
        for view in
            parts.factors.iter_mut().flatten().chain(parts.outputs.iter_mut().map(|it| &mut it.values))
        {
            let known = copies.iter().find(|(original, _)| original == view).map(|(_, copy)| copy.clone());
            let aligned = known.map_or_else(|| self.with_aligned_rows(view), Ok)?;
            copies.push((std::mem::replace(view, aligned.clone()), aligned));
        }
        let blocks = queries.div_ceil(OWN);
        let handover = parts.outputs_on(Side::Keys).next().map(|_| {
            let values = self.scratch(DType::Fp32, &[batch, parts.values_per_row(), blocks * OWN]);
            [values, self.scratch(DType::Int32, &[batch, blocks, 4])]
        });
        Writer::new(self, &parts, Side::Queries).queries(handover.as_ref())?;
        handover.map_or(Ok(()), |handover| Writer::new(self, &parts, Side::Keys).keys(&handover))
    }

    /// The matrices, or a copy padded with zeros, with rows that `cp.async` can fetch.
    fn with_aligned_rows(&mut self, view: &View) -> Result<View> {
        let (multiple, features) = (VECTOR_BYTES / view.dtype.size(), view.shape[2]);
        let start = self.start(view).offset / view.dtype.size();
        let steps = [start, view.strides[0], view.strides[1], features];
        if view.strides[2] == 1 && steps.iter().all(|step| step % multiple == 0) {
            return Ok(view.clone());
        }
        let copy =
            self.scratch(view.dtype, &[view.shape[0], view.shape[1], features.next_multiple_of(multiple)]);
        self.map(&copy.sliced(2, 0, features, 1), view)?;
        self.map(&copy.sliced(2, features, copy.shape[2] - features, 1), 0.0)?;
        Ok(copy)
    }
}
