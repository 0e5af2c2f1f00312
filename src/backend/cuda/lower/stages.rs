//! Rewrites a loop into stages that each fit one launch, in which blocks cannot wait for each other.

use std::ops::Range;

use super::layout::{Layout, MAX_WIDTH};
use super::{Lowering, common_power_of_two};
use crate::backend::RegionId;
use crate::ir::DType;
use crate::kernel::{Access, Affine, Loop, Node, NodeId, Store, Ty};

/// A row shorter than this many trips is quicker in one block than in several launches.
const MIN_STAGED_TRIPS: usize = 32;

/// When each part of a loop is computed. Pass `p` walks the row with the results of `p` reductions known.
pub(super) struct Passes {
    pub phases: Vec<usize>,
    /// For each node, whether it varies within a row.
    pub pointwise: Vec<bool>,
    /// The pass of each store, or none if it takes one value a row and comes at the end.
    pub stores: Vec<Option<usize>>,
    /// How many passes end in a reduction.
    pub folds: usize,
    pub count: usize,
}

impl Passes {
    /// The reductions that a pass computes, each with its operand.
    pub fn reductions(&self, body: &Loop, pass: usize) -> Vec<(NodeId, NodeId)> {
        let nodes = body.nodes.iter().enumerate().filter(|(id, _)| self.phases[*id] == pass + 1);
        nodes
            .filter_map(|(id, node)| if let Node::Reduce(_, a) = *node { Some((id, a)) } else { None })
            .collect()
    }

    pub fn stores<'a>(&self, body: &'a Loop, pass: Option<usize>) -> Vec<&'a Store> {
        body.stores.iter().zip(&self.stores).filter(|(_, at)| **at == pass).map(|(store, _)| store).collect()
    }
}

impl Lowering {
    /// The loops of each launch, which together do what `body` does.
    pub(super) fn stages(&mut self, body: &Loop) -> Vec<Vec<(Loop, Layout)>> {
        let mut body = tidied(body.clone());
        let copies = self.divert_contested_stores(&mut body);
        let (layout, passes) = (Layout::new(&body, self.target), self.passes(&body));
        let planned = |body: Loop, target| {
            let layout = Layout::new(&body, target);
            (body, layout)
        };
        let long =
            layout.chunks / layout.lanes >= MIN_STAGED_TRIPS && layout.tiles() < self.target.multiprocessors;
        let target = self.target;
        let mut stages: Vec<Vec<_>> = if passes.count <= 1 {
            vec![vec![planned(tiled(body), target)]]
        } else if long {
            self.one_loop_per_pass(body, &passes)
                .into_iter()
                .map(|part| vec![planned(part, target)])
                .collect()
        } else {
            vec![vec![(body, Layout { splits: 1, ..layout })]]
        };
        if !copies.is_empty() {
            stages.push(copies.into_iter().map(|copy| planned(copy, target)).collect());
        }
        stages
    }

    pub(super) fn passes(&self, body: &Loop) -> Passes {
        let reduced = || (0..body.shape.len()).filter(|&axis| body.reduced[axis]);
        let mut pointwise = vec![false; body.nodes.len()];
        for axis in reduced() {
            pointwise.iter_mut().zip(body.varying(axis)).for_each(|(any, varies)| *any |= varies);
        }
        let phases = body.phases();
        let folds = phases.iter().copied().max().unwrap_or(0);
        let earliest = |store: &Store| {
            let spread = reduced().any(|axis| store.to.at.strides[axis] != 0);
            (spread || pointwise[store.value]).then_some(phases[store.value])
        };
        let count = body.stores.iter().filter_map(earliest).map(|pass| pass + 1).fold(folds, usize::max);
        // A store in place waits for the last pass, since the others may load the old value again.
        let in_place = |store: &Store| self.loads_from(body, &store.to).next().is_some();
        let pass = |store| earliest(store).map(|pass| if in_place(store) { count - 1 } else { pass });
        let stores = body.stores.iter().map(pass).collect();
        Passes { phases, pointwise, stores, folds, count }
    }

    /// The nodes that may read what `to` writes.
    fn loads_from(&self, body: &Loop, to: &Access) -> impl Iterator<Item = NodeId> {
        let (region, written) = self.bytes(body, to, 0);
        (0..body.nodes.len()).filter(move |&id| {
            let (other, read) = match &body.nodes[id] {
                Node::Load(from) => self.bytes(body, from, 0),
                Node::Lookup { from, stride, count, .. } => {
                    self.bytes(body, from, stride * count.saturating_sub(1))
                }
                _ => return false,
            };
            other == region && read.start < written.end && written.start < read.end
        })
    }

    fn bytes(&self, body: &Loop, access: &Access, extra: usize) -> (RegionId, Range<usize>) {
        let start = self.address(access.buffer, access.dtype, access.at.offset);
        let len = (reach(body, &access.at) + extra + 1) * access.dtype.size();
        (start.region, start.offset..start.offset + len)
    }

    /// One thread may not overwrite an element that others still have to load. Such stores go to scratch memory,
    /// and the loops returned copy them to their targets afterwards.
    fn divert_contested_stores(&mut self, body: &mut Loop) -> Vec<Loop> {
        let passes = self.passes(body);
        let walks = (0..passes.count).flat_map(|pass| {
            let stored = passes.stores(body, Some(pass)).into_iter().map(|store| store.value);
            stored.chain(passes.reductions(body, pass).into_iter().map(|(id, _)| id))
        });
        let loaded_by_all = needed(body, walks, |_| false);
        let mut copies = Vec::new();
        for index in 0..body.stores.len() {
            let target = body.stores[index].to.clone();
            let moves: Vec<bool> = target.at.strides.iter().map(|&stride| stride != 0).collect();
            let once_a_row = passes.stores[index].is_none();
            let shared =
                moves.iter().zip(&body.reduced).any(|(moves, reduced)| !(*moves || once_a_row && *reduced));
            let contested = |load: NodeId| shared || moves.contains(&false) && loaded_by_all[load];
            if self.loads_from(body, &target).any(contested) {
                let (shape, parked) = self.scratch_along(body, &moves, target.dtype);
                body.stores[index].to = parked.clone();
                let (nodes, stores) = (vec![Node::Load(parked)], vec![Store { to: target, value: 0 }]);
                copies.push(tidied(Loop { shape, reduced: body.reduced.clone(), nodes, stores }));
            }
        }
        copies
    }

    /// Makes each pass a loop of its own, which leaves what later ones need of each row in scratch memory.
    fn one_loop_per_pass(&mut self, mut body: Loop, passes: &Passes) -> Vec<Loop> {
        let kept: Vec<bool> = body.reduced.iter().map(|reduced| !reduced).collect();
        let types = body.types();
        let mut stages = Vec::new();
        for pass in 0..passes.count {
            let mut stores = passes.stores(&body, Some(pass));
            if pass + 1 == passes.folds {
                stores.extend(passes.stores(&body, None));
            }
            let stage = Loop { stores: stores.into_iter().cloned().collect(), ..body.clone() };
            let mut results = Vec::new();
            for id in (0..types.len()).filter(|&id| passes.phases[id] == pass + 1 && !passes.pointwise[id]) {
                let (_, to) = self.scratch_along(&body, &kept, exact_dtype(types[id]));
                body.nodes[id] = Node::Load(to.clone());
                results.push(Store { to, value: id });
            }
            stages.push((stage, results));
        }
        let mut loops: Vec<Loop> = Vec::new();
        for (mut stage, results) in stages.into_iter().rev() {
            let read_later = |result: &Store| {
                loops.iter().flat_map(Loop::loads).any(|from| from.buffer == result.to.buffer)
            };
            stage.stores.extend(results.into_iter().filter(read_later));
            loops.insert(0, tidied(stage));
        }
        loops
    }

    /// Scratch memory with an element for each point of the chosen axes, and its shape.
    fn scratch_along(&mut self, body: &Loop, chosen: &[bool], dtype: DType) -> (Vec<usize>, Access) {
        let sizes = body.shape.iter().zip(chosen).map(|(&size, &chosen)| if chosen { size } else { 1 });
        let shape: Vec<usize> = sizes.collect();
        let view = self.scratch(dtype, &shape).broadcast(&body.shape);
        (shape, Access { buffer: view.buffer, dtype, at: Affine { offset: 0, strides: view.strides } })
    }
}

/// The dtype that holds a value unchanged.
pub(super) fn exact_dtype(ty: Ty) -> DType {
    match ty {
        Ty::Bool => DType::Bool,
        Ty::Int => DType::Int64,
        Ty::F32 => DType::Fp32,
        Ty::F64 => DType::Fp64,
    }
}

/// How far the last point lies beyond the first.
pub(super) fn reach(body: &Loop, at: &Affine) -> usize {
    body.shape.iter().zip(&at.strides).map(|(size, stride)| (size - 1) * stride).sum()
}

/// For each node, whether it must be computed to get `roots` when the `known` nodes are at hand.
pub(super) fn needed(
    body: &Loop,
    roots: impl IntoIterator<Item = NodeId>,
    known: impl Fn(NodeId) -> bool,
) -> Vec<bool> {
    let mut needed = vec![false; body.nodes.len()];
    roots.into_iter().for_each(|root| needed[root] = true);
    for id in (0..body.nodes.len()).rev() {
        needed[id] &= !known(id);
        if needed[id] {
            body.nodes[id].operands().for_each(|operand| needed[operand] = true);
        }
    }
    needed
}

/// Without unused nodes, with as few axes as can be, and with reduced axes only if something folds them.
fn tidied(mut body: Loop) -> Loop {
    body.drop_unused_nodes();
    if !body.nodes.iter().any(|node| matches!(node, Node::Reduce(..))) {
        body.reduced.fill(false);
    }
    body.coalesce();
    body
}

/// Walks a transposition in tiles, so that a block uses the whole of each cache line that it touches on both sides.
fn tiled(mut body: Loop) -> Loop {
    let Some(last) = body.shape.len().checked_sub(1) else { return body };
    let across = body.loads().chain(body.stores.iter().map(|store| &store.to)).find_map(|access| {
        let (&stride, outer) = access.at.strides.split_last()?;
        outer.iter().position(|&stride| stride == 1).filter(|_| stride > 1)
    });
    let Some(across) = across else { return body };
    let cuts =
        [(across, 64), (last, 32)].map(|(axis, most)| (axis, common_power_of_two(most, [body.shape[axis]])));
    if body.reduced.contains(&true) || cuts.iter().any(|&(_, side)| side < MAX_WIDTH) {
        return body;
    }
    for (axis, side) in cuts {
        body.shape[axis] /= side;
        body.shape.push(side);
        body.reduced.push(false);
        for at in body.affines_mut() {
            at.strides.push(at.strides[axis]);
            at.strides[axis] *= side;
        }
    }
    body.coalesce();
    body
}
