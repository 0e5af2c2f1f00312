//! Turns a loop's nodes into operations, each placed where it runs least often.

use std::ops::Range;

use super::super::Isa;
use super::super::memory::{Buffers, Pointer, extent};
use super::formulas::{self, Formula};
use super::instruction::{Access, Detail, Primitive, lane_bytes};
use super::program::{Program, Snapshot};
use super::reduce::{self, Totals};
use super::registers::{Destination, List, Op, OpId, Ops};
use super::simplify::end;
use super::space::{Space, Sweep};
use super::{arithmetic, transfer};
use crate::collections::HashMap;
use crate::error::Result;
use crate::ir::DType;
use crate::kernel::{self, Affine, BufferId, Loop, Node, NodeId, Reduce, Ty, Unary};

/// Rough cycles for a vector of lanes, where that is not about one.
const FUNCTION_COST: usize = 6;
const GATHER_COST: usize = 16;
const SLOW_COST: usize = 300;
/// A value that costs this much is kept for later phases rather than computed again.
const WORTH_KEEPING: usize = 5;
/// Longer rows of kept values would not stay in the second cache.
const LONGEST_KEPT_ROW: usize = 1 << 17;

/// A smaller tensor is likely to be in a near cache.
const SMALLEST_STREAM: usize = 1 << 20;
/// In bytes a point. A loop that streams more needs all its instructions, since each fetches only a little ahead.
const MOST_STREAMED_BY_FORMULAS: usize = 8;

/// Along which axes a value may vary.
#[derive(Clone, Copy, Default)]
struct Variation {
    in_tile: bool,
    in_sweep: bool,
    between_units: bool,
    along_row: bool,
}

struct Compiler<'a> {
    body: &'a Loop,
    space: &'a Space,
    isa: Isa,
    types: Vec<Ty>,
    phases: Vec<usize>,
    variations: Vec<Variation>,
    /// The first element of each load and lookup, then of each store.
    sources: Vec<Pointer>,
    targets: Vec<Pointer>,
    locals: &'a HashMap<BufferId, usize>,
    ops: Ops,
    /// The operation that holds each node's value.
    values: Vec<Option<OpId>>,
    spreads: HashMap<OpId, OpId>,
    /// The first cell of each reduction's totals.
    cells: HashMap<NodeId, usize>,
    /// Whether a node is computed by the one instruction that uses it.
    absorbed: Vec<bool>,
    /// By the node that each computes.
    formulas: HashMap<NodeId, Formula>,
}

/// `body` has been simplified, and `space` is its own.
pub(super) fn compile(
    body: &Loop,
    space: Space,
    isa: Isa,
    buffers: &Buffers,
    locals: &HashMap<BufferId, usize>,
) -> Result<Program> {
    let (sources, targets, snapshots) = resolve(body, buffers, locals)?;
    let phases = body.phases();
    let phase_count = phases.iter().max().map_or(1, |last| last + 1);
    let mut compiler = Compiler {
        body,
        space: &space,
        isa,
        types: body.types(),
        phases,
        variations: variations(body, &space),
        sources,
        targets,
        locals,
        ops: Ops::new(phase_count),
        values: vec![None; body.nodes.len()],
        spreads: HashMap::default(),
        cells: HashMap::default(),
        absorbed: vec![false; body.nodes.len()],
        formulas: HashMap::default(),
    };
    let totals = compiler.emit_all(phase_count);
    Ok(compiler.ops.finish(space, totals, snapshots))
}

/// Checks every access, and gives the first element of each node's and each store's.
fn resolve(
    body: &Loop,
    buffers: &Buffers,
    locals: &HashMap<BufferId, usize>,
) -> Result<(Vec<Pointer>, Vec<Pointer>, Vec<Snapshot>)> {
    let locate = |access: &kernel::Access, beyond: usize| {
        if let Some(&offset) = locals.get(&access.buffer) {
            return Ok(Pointer::NULL.plus(offset));
        }
        let count = extent(&body.shape, &access.at.strides).saturating_add(beyond);
        buffers.elements(access.buffer, access.dtype, access.at.offset, count)
    };
    let targets = body.stores.iter().map(|store| locate(&store.to, 0)).collect::<Result<Vec<_>>>()?;
    let (mut sources, mut snapshots) = (Vec::new(), Vec::new());
    for node in &body.nodes {
        sources.push(match node {
            Node::Lookup { from, stride, count, .. } => locate(from, extent(&[*count], &[*stride]) - 1)?,
            Node::Load(from) => {
                let start = locate(from, 0)?;
                let repeats = body.shape.iter().zip(&from.at.strides).any(|(&size, &by)| size > 1 && by == 0);
                // Many tiles read such an element, and one overwrites it, so they all read a copy.
                if repeats && targets.contains(&start) {
                    let snapshot =
                        Snapshot::new(start, extent(&body.shape, &from.at.strides) * from.dtype.size());
                    let copy = snapshot.start();
                    snapshots.push(snapshot);
                    copy
                } else {
                    start
                }
            }
            _ => Pointer::NULL,
        });
    }
    Ok((sources, targets, snapshots))
}

/// One for each node, then one for each store.
fn variations(body: &Loop, space: &Space) -> Vec<Variation> {
    let mut variations = vec![Variation::default(); body.nodes.len() + body.stores.len()];
    for axis in (0..body.shape.len()).filter(|&axis| body.shape[axis] > 1) {
        let (swept, along_row) = (space.swept_axes.contains(&axis), space.column_axes.contains(&axis));
        let in_tile = along_row || (space.tile_height > 1 && (swept || space.sweep == Sweep::Across));
        let nodes = body.varying(axis);
        let stores = body.stores.iter().map(|store| nodes[store.value] || store.to.at.strides[axis] != 0);
        for (variation, varies) in variations.iter_mut().zip(nodes.iter().copied().chain(stores)) {
            variation.in_tile |= varies && in_tile;
            variation.in_sweep |= varies && swept;
            variation.between_units |= varies && !swept;
            variation.along_row |= varies && along_row;
        }
    }
    variations
}

impl Compiler<'_> {
    /// Emits every list, and gives the totals of the reductions that each phase's sweep feeds.
    fn emit_all(&mut self, phase_count: usize) -> Vec<Vec<Totals>> {
        let body = self.body;
        let lists: Vec<List> = (0..body.nodes.len()).map(|id| self.list_of(id)).collect();
        self.absorb(&lists);
        let store_lists = self.store_lists(phase_count);
        let stores_in =
            |list: List| (0..body.stores.len()).filter(|&store| store_lists[store] == list).collect();
        let mut totals = Vec::new();
        for phase in 0..phase_count {
            for (id, &list) in lists.iter().enumerate() {
                if self.phases[id] == phase && list != List::Body(phase) && !self.absorbed[id] {
                    self.values[id] = Some(self.emit(id, list));
                }
            }
            self.emit_stores(List::Head(phase), stores_in(List::Head(phase)));
            totals.push(self.emit_body(phase, &lists, stores_in(List::Body(phase))));
        }
        totals
    }

    /// Finds the bytes that can stay in 32-bit lanes, then the formulas, then the pairs among what is left.
    fn absorb(&mut self, lists: &[List]) {
        let nodes = &self.body.nodes;
        let mut uses = vec![0; nodes.len()];
        let stored = self.body.stores.iter().map(|store| store.value);
        nodes.iter().flat_map(Node::operands).chain(stored).for_each(|id| uses[id] += 1);
        let joins = |outer: NodeId, inner: NodeId| {
            uses[inner] == 1 && lists[inner] == lists[outer] && self.variations[inner].in_tile
        };
        let is_row_of_bytes = |at: &kernel::Access, least: usize| {
            at.dtype == DType::Uint8
                && (least..=1).contains(&self.space.place(self.body, &at.at.strides).columns.stride)
        };
        for (id, node) in nodes.iter().enumerate() {
            if let Node::Convert(Ty::F32, load) = *node
                && matches!(&nodes[load], Node::Load(from) if is_row_of_bytes(from, 0))
            {
                self.absorbed[load] = joins(id, load);
            }
        }
        for kernel::Store { to, value } in &self.body.stores {
            if let Node::Convert(Ty::Int, float) = nodes[*value] {
                self.absorbed[*value] =
                    uses[*value] == 1 && self.types[float] == Ty::F32 && is_row_of_bytes(to, 1);
            }
        }
        let few_streams = self.streamed_bytes() <= MOST_STREAMED_BY_FORMULAS;
        for id in (0..nodes.len()).rev().filter(|&id| self.types[id] == Ty::F32 && few_streams) {
            if !self.absorbed[id]
                && let Some(formula) = formulas::find(self.isa, nodes, id, |inner| joins(id, inner))
            {
                formula.inner.iter().for_each(|&inner| self.absorbed[inner] = true);
                self.formulas.insert(id, formula);
            }
        }
        for (id, node) in nodes.iter().enumerate() {
            if self.absorbed[id] || self.formulas.contains_key(&id) {
                continue;
            }
            let is_free = |&(position, inner): &(usize, NodeId)| {
                let alone = nodes[inner].operands().all(|operand| !self.absorbed[operand]);
                joins(id, inner) && alone && self.pair(id, position, inner).is_some()
            };
            if let Some((_, inner)) = node.operands().enumerate().find(is_free) {
                self.absorbed[inner] = true;
            }
        }
    }

    /// How much of large tensors each point loads.
    fn streamed_bytes(&self) -> usize {
        let bytes = |node: &Node| match node {
            Node::Load(from) => self.access(Pointer::NULL, from).stream_bytes,
            _ => 0,
        };
        self.body.nodes.iter().map(bytes).sum()
    }

    fn pair(&self, outer: NodeId, position: usize, inner: NodeId) -> Option<Primitive> {
        if let (Node::Position(at), Node::Convert(Ty::F32, _)) =
            (&self.body.nodes[inner], &self.body.nodes[outer])
        {
            return i32::try_from(end(self.body, at)).is_ok().then(|| arithmetic::float_positions(self.isa));
        }
        let Node::Binary(op, operand, _) = self.body.nodes[inner] else { return None };
        let floats = self.types[operand] == Ty::F32 && self.types[outer] == Ty::F32;
        arithmetic::pair(self.isa, op, &self.body.nodes[outer], position).filter(|_| floats)
    }

    fn list_of(&self, id: NodeId) -> List {
        let (variation, phase) = (self.variations[id], self.phases[id]);
        let whole_rows = self.space.sweep == Sweep::Across && self.space.steps == 1;
        if phase == 0 && !variation.between_units && (!variation.in_sweep || whole_rows) {
            List::Once
        } else if self.changes_in_sweep(variation) {
            List::Body(phase)
        } else {
            List::Head(phase)
        }
    }

    fn changes_in_sweep(&self, variation: Variation) -> bool {
        // The last tile across may be narrower, which moves every row but the first to other lanes.
        let repacked = self.space.sweep == Sweep::Across && self.space.steps > 1 && variation.in_tile;
        variation.in_sweep || repacked
    }

    fn store_lists(&self, phase_count: usize) -> Vec<List> {
        let phase = |store: usize| self.phases[self.body.stores[store].value];
        let in_body = |store: usize| self.changes_in_sweep(self.variations[self.body.nodes.len() + store]);
        let stores = 0..self.body.stores.len();
        let last_sweep = stores.clone().filter(|&store| in_body(store)).map(phase);
        let last_sweep = last_sweep.fold(phase_count.saturating_sub(2), usize::max);
        let list = |store: usize| match in_body(store) {
            true if self.sources.contains(&self.targets[store]) => List::Body(last_sweep),
            true => List::Body(phase(store)),
            false => List::Head(phase(store)),
        };
        stores.map(list).collect()
    }

    fn emit_body(&mut self, phase: usize, lists: &[List], stores: Vec<usize>) -> Vec<Totals> {
        let (nodes, list) = (&self.body.nodes, List::Body(phase));
        let mut folds: Vec<(NodeId, Reduce, NodeId)> = Vec::new();
        for (id, node) in nodes.iter().enumerate() {
            if let (&Node::Reduce(op, term), true) = (node, self.phases[id] == phase + 1) {
                folds.push((id, op, term));
            }
        }
        let mut totals = Vec::new();
        folds.retain(|&(result, op, term)| {
            let direct = if op == Reduce::Max { self.emit_largest_magnitude(result, term) } else { None };
            let remains = direct.is_none();
            totals.extend(direct);
            remains
        });
        let mut needed = vec![false; nodes.len()];
        folds.iter().for_each(|fold| needed[fold.2] = true);
        stores.iter().for_each(|&store| needed[self.body.stores[store].value] = true);
        let kept = self.worth_keeping(lists);
        for id in (0..nodes.len()).rev() {
            // A sweep of one tile still has the values of earlier phases in their registers.
            let at_hand =
                self.values[id].is_some() && (!matches!(lists[id], List::Body(_)) || self.space.steps == 1);
            needed[id] &= !at_hand;
            if needed[id] && !kept[id] {
                nodes[id].operands().for_each(|operand| needed[operand] = true);
            }
        }
        for id in 0..nodes.len() {
            if needed[id] && !self.absorbed[id] {
                self.values[id] = Some(match self.values[id] {
                    Some(earlier) if kept[id] => self.ops.recall(list, earlier),
                    _ => self.emit(id, list),
                });
            }
            for &(result, op, term) in folds.iter().filter(|fold| fold.2 == id) {
                totals.push(self.emit_fold(phase, result, op, term));
            }
        }
        self.emit_stores(list, stores);

        totals
    }

    /// Which values of earlier sweeps to fetch from a copy of their whole row.
    fn worth_keeping(&self, lists: &[List]) -> Vec<bool> {
        let space = self.space;
        let possible = space.sweep == Sweep::Across && space.parts == 1 && space.columns <= LONGEST_KEPT_ROW;
        let mut costs: Vec<usize> = Vec::new();
        let mut kept = Vec::new();
        for (id, node) in self.body.nodes.iter().enumerate() {
            let earlier = self.values[id].filter(|_| matches!(lists[id], List::Body(_)));
            let own = earlier.map(|op| self.ops[op].cost).or(self.absorbed[id].then_some(0));
            costs.push(
                own.map_or(0, |own| node.operands().fold(own, |sum, at| sum.saturating_add(costs[at]))),
            );
            let can_move = earlier.is_some_and(|op| self.ops[op].can_be_kept());
            kept.push(possible && can_move && costs[id] >= WORTH_KEEPING);
        }
        kept
    }

    fn emit_fold(&mut self, phase: usize, result: NodeId, op: Reduce, term: NodeId) -> Totals {
        let (ty, sweep, mut list) = (self.types[term], self.space.sweep, List::Body(phase));
        let cells = self.reserve_cells(result);
        let mut terms = self.full(term, list);
        if (ty, sweep) == (Ty::F32, Sweep::Down) {
            terms = self.ops.push(list, Op::new(reduce::accumulate(self.isa, op), Some(ty), vec![terms]));
            list = List::Flush(phase);
        }
        let cost = if ty == Ty::F32 { 1 } else { GATHER_COST };
        let fold = Op::new(reduce::fold(self.isa, op, ty, sweep), None, vec![terms]);
        self.ops.push(list, Op { destination: Destination::Totals(cells.start), cost, ..fold });
        Totals::new(op, ty, cells)
    }

    /// Takes the maximum of `term` straight from memory, if it is the magnitude of halves along a row.
    fn emit_largest_magnitude(&mut self, result: NodeId, term: NodeId) -> Option<Totals> {
        let Node::Unary(Unary::Abs, load) = self.body.nodes[term] else { return None };
        let Node::Load(from) = &self.body.nodes[load] else { return None };
        let (run, source) = (reduce::largest_magnitude(self.isa, from.dtype)?, self.sources[load]);
        let access = self.access(source, from);
        if self.space.sweep != Sweep::Across || access.place.columns.stride != 1 {
            return None;
        }
        let cells = self.reserve_cells(result);
        let (destination, detail) = (Destination::Totals(cells.start), Detail::Access(access));
        self.ops.push(List::Body(0), Op { destination, detail, source, ..Op::new(run, None, Vec::new()) });
        Some(Totals::new(Reduce::Max, Ty::F32, cells))
    }

    fn reserve_cells(&mut self, result: NodeId) -> Range<usize> {
        let first = self.cells.len() * self.space.results();
        self.cells.insert(result, first);
        first..first + self.space.results()
    }

    fn value(&self, id: NodeId) -> OpId {
        self.values[id].expect("operands are emitted first")
    }

    /// A value in every lane of the tile.
    fn full(&mut self, id: NodeId, list: List) -> OpId {
        let (value, ty) = (self.value(id), self.types[id]);
        if !self.ops[value].scalar {
            return value;
        }
        let spread = Op::new(arithmetic::spread(self.isa, lane_bytes(ty)), Some(ty), vec![value]);
        self.ops.push(list, Op { lanewise: true, ..spread })
    }

    /// A value in every lane of the tile, or of one vector.
    fn operand(&mut self, id: NodeId) -> OpId {
        let (value, ty) = (self.value(id), self.types[id]);
        if !self.ops[value].scalar || matches!(self.body.nodes[id], Node::Const(_)) {
            return value;
        }
        *self.spreads.entry(value).or_insert_with(|| {
            let spread = Op::new(arithmetic::spread(self.isa, lane_bytes(ty)), Some(ty), vec![value]);
            self.ops.push(self.ops[value].list, Op { scalar: true, lanewise: true, ..spread })
        })
    }

    fn positions(&self, at: &Affine) -> Access {
        let (place, start) = (self.space.place(self.body, &at.strides), Pointer::NULL);
        Access { start, is_local: false, place, origin: at.offset, lookup: (0, 0), stream_bytes: 0 }
    }

    fn access(&self, start: Pointer, to: &kernel::Access) -> Box<Access> {
        let (access, size, is_local) =
            (self.positions(&to.at), to.dtype.size(), self.locals.contains_key(&to.buffer));
        let large = extent(&self.body.shape, &to.at.strides).saturating_mul(size) >= SMALLEST_STREAM;
        let stream_bytes = if large && !is_local && access.place.columns.stride == 1 { size } else { 0 };
        Box::new(Access { start, is_local, stream_bytes, ..access })
    }

    fn emit(&mut self, id: NodeId, list: List) -> OpId {
        let (node, ty, isa) = (&self.body.nodes[id], self.types[id], self.isa);
        let scalar = !self.variations[id].in_tile;
        if let Some(Formula { run, operands, inner }) = self.formulas.get(&id).cloned() {
            let inputs = operands.into_iter().map(|at| self.operand(at)).collect();
            let cost = inner.into_iter().chain([id]).map(|at| cost(&self.body.nodes[at])).sum();
            return self
                .ops
                .push(list, Op { cost, lanewise: true, fetches: true, ..Op::new(run, Some(ty), inputs) });
        }
        if let Some((position, inner)) = node.operands().enumerate().find(|&(_, at)| self.absorbed[at]) {
            if let Node::Load(from) = &self.body.nodes[inner] {
                let (source, load) =
                    (self.sources[inner], Op::new(transfer::load_bytes(isa), Some(ty), vec![]));
                let detail = Detail::Access(self.access(source, from));
                return self.ops.push(list, Op { cost: 2, detail, source, fetches: true, ..load });
            }
            let operands = self.body.nodes[inner].operands().chain(node.operands().filter(|&at| at != inner));
            let mut inputs: Vec<OpId> = operands.map(|at| self.operand(at)).collect();
            if let Node::Position(at) = &self.body.nodes[inner] {
                let detail = Detail::Access(Box::new(self.positions(at)));
                inputs.push(
                    self.ops.push(
                        list,
                        Op { detail, ..Op::new(transfer::short_positions(isa), Some(ty), vec![]) },
                    ),
                );
            }
            let run = self.pair(id, position, inner).expect("only pairs with a primitive are absorbed");
            return self
                .ops
                .push(list, Op { cost: 2, lanewise: true, fetches: true, ..Op::new(run, Some(ty), inputs) });
        }
        let operands = node.operands().filter(|_| !matches!(node, Node::Reduce(..)));
        let mut inputs: Vec<OpId> =
            operands.map(|at| if scalar { self.value(at) } else { self.operand(at) }).collect();
        let op =
            |run: Primitive, detail: Detail, inputs| Op { scalar, detail, ..Op::new(run, Some(ty), inputs) };
        let positions = |at: &Affine| Detail::Access(Box::new(self.positions(at)));
        let slow = |types: Vec<Ty>, inputs| {
            let detail = Detail::Node(Box::new((node.clone(), types)));
            Op { cost: SLOW_COST, lanewise: true, ..op(arithmetic::slow, detail, inputs) }
        };
        let op = match *node {
            Node::Const(value) => op(arithmetic::constant(isa, ty), Detail::Number(value.bits()), inputs),
            Node::Load(ref from) | Node::Lookup { ref from, .. } => {
                return self.emit_load(id, list, from, inputs);
            }
            Node::Position(ref at) => op(transfer::positions(isa), positions(at), inputs),
            Node::Random { stream, ref position, .. } => {
                let detail = positions(position);
                if u32::try_from(end(self.body, position)).is_ok() {
                    inputs.push(self.ops.push(list, op(transfer::short_positions(isa), detail, vec![])));
                    let random = op(arithmetic::random_numbers(isa), Detail::Number(stream.into()), inputs);
                    Op { cost: FUNCTION_COST, lanewise: true, fetches: true, ..random }
                } else {
                    let wide = Op { ty: Some(Ty::Int), ..op(transfer::positions(isa), detail, vec![]) };
                    inputs.push(self.ops.push(list, wide));
                    slow(vec![Ty::Int; 2], inputs)
                }
            }
            Node::Reduce(..) => {
                let offset = Detail::Number((self.cells[&id] * size_of::<u64>()) as u64);
                op(reduce::result(isa, ty, self.space.sweep), offset, inputs)
            }
            _ => {
                let types: Vec<Ty> = node.operands().map(|operand| self.types[operand]).collect();
                match arithmetic::fast(isa, node, types[types.len() - 1]) {
                    Some(run) => {
                        let fetches = types.iter().chain([&ty]).all(|&ty| lane_bytes(ty) == 4);
                        Op { cost: cost(node), lanewise: true, fetches, ..op(run, Detail::None, inputs) }
                    }
                    None => slow(types, inputs),
                }
            }
        };
        self.ops.push(list, op)
    }

    fn emit_load(&mut self, id: NodeId, list: List, from: &kernel::Access, inputs: Vec<OpId>) -> OpId {
        let (isa, dtype, start, scalar) =
            (self.isa, from.dtype, self.sources[id], !self.variations[id].in_tile);
        let mut access = self.access(start, from);
        let step = access.place.columns.stride;
        // An element that is overwritten, and also stored elsewhere, has to be set aside first.
        let moved = self.targets.contains(&start) && self.body.stores.iter().any(|store| store.value == id);
        let (fast, general) = if let Node::Lookup { index, stride, count, .. } = self.body.nodes[id] {
            (access.lookup, access.stream_bytes) = ((stride, count.saturating_sub(1)), 0);
            let by_row = step == 1 && !self.variations[index].along_row;
            (transfer::look_up_rows(isa, dtype).filter(|_| by_row), transfer::look_up(dtype))
        } else if dtype == DType::Fp32 && step == 1 && !moved {
            (Some(transfer::borrow(isa)), transfer::gather(dtype))
        } else {
            (transfer::load(isa, dtype).filter(|_| step <= 1), transfer::gather(dtype))
        };
        let fetches = fast.is_some() && inputs.is_empty() && dtype != DType::Fp32;
        let load = Op::new(fast.unwrap_or(general), Some(self.types[id]), inputs);
        let cost = if fast.is_some() { 2 } else { GATHER_COST };
        let load = self
            .ops
            .push(list, Op { scalar, cost, detail: Detail::Access(access), source: start, fetches, ..load });
        match transfer::decode(isa, dtype).filter(|_| fast.is_none()) {
            Some(run) => {
                self.ops.push(list, Op { scalar, lanewise: true, ..Op::new(run, Some(Ty::F32), vec![load]) })
            }
            None => load,
        }
    }

    fn emit_stores(&mut self, list: List, stores: Vec<usize>) {
        for index in stores {
            let kernel::Store { to, value } = &self.body.stores[index];
            let scalar = !self.variations[self.body.nodes.len() + index].in_tile;
            let access = self.access(self.targets[index], to);
            let (fast, value) = match self.body.nodes[*value] {
                Node::Convert(_, float) if self.absorbed[*value] => {
                    (Some(transfer::store_bytes(self.isa)), float)
                }
                _ => {
                    (transfer::store(self.isa, to.dtype).filter(|_| access.place.columns.stride == 1), *value)
                }
            };
            let mut value = if scalar { self.value(value) } else { self.full(value, list) };
            if let (Some(run), None) = (transfer::encode(self.isa, to.dtype), fast) {
                value = self.ops.push(list, Op { scalar, ..Op::new(run, Some(Ty::F32), vec![value]) });
            }
            let store = Op::new(fast.unwrap_or(transfer::scatter(to.dtype)), None, vec![value]);
            let cost = if fast.is_some() { 2 } else { GATHER_COST };
            let fetches = fast.is_some() && to.dtype != DType::Fp32;
            let store = Op { scalar, cost, fetches, detail: Detail::Access(access), ..store };
            self.ops.push_store(list, store, self.targets[index], fast.is_some() && to.dtype == DType::Fp32);
        }
    }
}

fn cost(node: &Node) -> usize {
    match node {
        Node::Unary(Unary::Neg | Unary::Abs | Unary::Not | Unary::Floor, _) => 1,
        Node::Unary(Unary::Narrow(_) | Unary::Encode(_) | Unary::Decode(_), _) => 3,
        Node::Unary(Unary::Sin | Unary::Cos, _) | Node::Binary(kernel::Binary::Pow, ..) => 6 * FUNCTION_COST,
        Node::Unary(..) | Node::Binary(kernel::Binary::Div, ..) => FUNCTION_COST,
        _ => 1,
    }
}
