//! Orders stores among a loop's operations, and gives every value a register.

use std::collections::HashMap;
use std::ops::Index;

use super::super::memory::Pointer;
use super::super::simd::{Ahead, WIDEST};
use super::instruction::{Access, Detail, INPUTS, Input, Instruction, Primitive, SCALAR_LANES, lane_bytes};
use super::program::{Phase, Program, Snapshot};
use super::reduce::Totals;
use super::space::{Space, Sweep};
use super::transfer;
use crate::kernel::Ty;

const CACHE_LINE: usize = 64;
/// Rough cycles to start an instruction.
const START_COST: usize = 8;

pub(super) type OpId = usize;

/// When an operation runs. The number is the phase.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum List {
    /// Before a worker's first unit.
    Once,
    /// Before a sweep.
    Head(usize),
    /// For each tile.
    Body(usize),
    /// After a run of tiles.
    Flush(usize),
}

impl List {
    fn index(self) -> usize {
        match self {
            Self::Once => 0,
            Self::Head(phase) => 3 * phase + 1,
            Self::Body(phase) => 3 * phase + 2,
            Self::Flush(phase) => 3 * phase + 3,
        }
    }
}

/// Where an operation's result goes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Destination {
    Register,
    /// Straight to the tensor of this store if the tile allows it, else to a register.
    Tensor(OpId),
    /// To a register for the whole row.
    Row,
    /// It computes nothing, and is what this operation left in its row.
    Recalled(OpId),
    /// To the totals that start at this cell.
    Totals(usize),
}

/// An instruction before it has registers.
pub(super) struct Op {
    pub run: Primitive,
    pub ty: Option<Ty>,
    pub inputs: Vec<OpId>,
    pub detail: Detail,
    pub scalar: bool,
    /// It reads each lane before it writes the same, and writes no further than the end of a widest vector.
    pub lanewise: bool,
    /// It takes a share of the fetching of later tiles.
    pub fetches: bool,
    /// The first element that it loads.
    pub source: Pointer,
    /// Rough cycles for a vector of lanes.
    pub cost: usize,
    pub destination: Destination,
    pub list: List,
}

impl Op {
    pub fn new(run: Primitive, ty: Option<Ty>, inputs: Vec<OpId>) -> Self {
        let (detail, source, destination, list) =
            (Detail::None, Pointer::NULL, Destination::Register, List::Once);
        Self {
            run,
            ty,
            inputs,
            detail,
            scalar: false,
            lanewise: false,
            fetches: false,
            source,
            cost: 1,
            destination,
            list,
        }
    }

    pub fn can_be_kept(&self) -> bool {
        self.lanewise && !self.scalar && self.ty.is_some_and(|ty| lane_bytes(ty) == 4)
    }
}

pub(super) struct Ops {
    ops: Vec<Op>,
    lists: Vec<Vec<OpId>>,
}

impl Index<OpId> for Ops {
    type Output = Op;

    fn index(&self, id: OpId) -> &Op {
        &self.ops[id]
    }
}

impl Ops {
    pub fn new(phases: usize) -> Self {
        Self { ops: Vec::new(), lists: vec![Vec::new(); List::Head(phases).index()] }
    }

    pub fn push(&mut self, list: List, op: Op) -> OpId {
        self.insert(list, self.lists[list.index()].len(), op)
    }

    fn insert(&mut self, list: List, position: usize, op: Op) -> OpId {
        self.lists[list.index()].insert(position, self.ops.len());
        self.ops.push(Op { list, ..op });
        self.ops.len() - 1
    }

    /// Shares the fetching of large tensors evenly among the operations of some lists.
    ///
    /// Instructions take turns, so without this memory would be idle while most of them run.
    fn fetch_ahead(&mut self, lists: &[List], below: bool) {
        let (mut streams, mut fetchers): (Vec<Box<Access>>, _) = (Vec::new(), Vec::new());
        for &list in lists {
            for (position, op) in self.lists[list.index()].iter().map(|&id| &self[id]).enumerate() {
                fetchers.extend((op.fetches && !op.scalar).then_some((list, position)));
                let Detail::Access(access) = &op.detail else { continue };
                if access.stream_bytes > 0 && streams.iter().all(|known| known.start != access.start) {
                    streams.push(access.clone());
                }
            }
        }
        let shares = |access: &Access| access.stream_bytes.div_ceil(Ahead::BYTES_PER_LANE);
        let total: usize = streams.iter().map(|access| shares(access)).sum();
        let mut before = total;
        for access in streams.into_iter().rev() {
            before -= shares(&access);
            if let Some(&(list, position)) = fetchers.get(fetchers.len() * before / total) {
                let want = Op::new(transfer::want(below), None, Vec::new());
                self.insert(list, position, Op { detail: Detail::Access(access), cost: 0, ..want });
            }
        }
    }

    /// The value that `earlier` had at the same tile in its own sweep.
    pub fn recall(&mut self, list: List, earlier: OpId) -> OpId {
        let first =
            if let Destination::Recalled(first) = self.ops[earlier].destination { first } else { earlier };
        let cost = self.ops[first].cost;
        self.ops[first].destination = Destination::Row;
        let recall = Op::new(transfer::keep, self.ops[first].ty, Vec::new());
        self.push(list, Op { destination: Destination::Recalled(first), lanewise: true, cost, ..recall })
    }

    /// Puts a store as early as it can go: after its value, and after all that needs what it overwrites.
    pub fn push_store(&mut self, list: List, store: Op, target: Pointer, may_bind: bool) {
        let (value, order) = (store.inputs[0], &self.lists[list.index()]);
        let reads_target = |id: &OpId| self.ops[*id].source == target;
        let blocks =
            |id: &OpId| *id == value || reads_target(id) || self.ops[*id].inputs.iter().any(reads_target);
        let position = order.iter().rposition(blocks).map_or(0, |last| last + 1);
        let follows = position > 0 && order[position - 1] == value;
        let store = self.insert(list, position, store);
        let producer = &mut self.ops[value];
        if may_bind && follows && producer.can_be_kept() && producer.destination == Destination::Register {
            producer.destination = Destination::Tensor(store);
        }
    }

    pub fn finish(mut self, space: Space, totals: Vec<Vec<Totals>>, snapshots: Vec<Snapshot>) -> Program {
        let bodies: Vec<List> = (0..totals.len()).map(List::Body).collect();
        if space.sweep == Sweep::Across && space.parts == 1 {
            // Only the first sweep of a row waits for memory, so all sweeps fetch a later row.
            self.fetch_ahead(&bodies, true);
        } else {
            bodies.chunks(1).for_each(|body| self.fetch_ahead(body, space.sweep == Sweep::Down));
        }
        let cells = totals.iter().flatten().map(|totals| totals.cells.len()).sum::<usize>();
        let (offsets, scratch_bytes) = self.allocate(&space, (cells + self.ops.len()) * size_of::<u64>());
        let vectors = space.lanes().div_ceil(WIDEST);
        let op_cost = |&id: &OpId| START_COST + self[id].cost * if self[id].scalar { 1 } else { vectors };
        let cost = |list: List| self.lists[list.index()].iter().map(op_cost).sum::<usize>();
        let phase = |(phase, totals)| Phase {
            head: self.assemble(List::Head(phase), &offsets),
            body: self.assemble(List::Body(phase), &offsets),
            flush: self.assemble(List::Flush(phase), &offsets),
            cost: cost(List::Head(phase)) + cost(List::Body(phase)) * space.part_steps,
            totals,
        };
        Program {
            once: self.assemble(List::Once, &offsets),
            once_cost: cost(List::Once),
            phases: totals.into_iter().enumerate().map(phase).collect(),
            offsets,
            cells,
            scratch_bytes,
            snapshots,
            space,
        }
    }

    /// Each operation's offset in scratch memory, of which `reserved` bytes are taken, and the size of it all.
    fn allocate(&self, space: &Space, reserved: usize) -> (Vec<u32>, usize) {
        let bytes = |op: &Op| match (op.ty.map_or(0, lane_bytes), op.destination) {
            (lane, Destination::Row) => lane * (space.columns.next_multiple_of(WIDEST) + WIDEST),
            _ if op.scalar => SCALAR_LANES * size_of::<u32>(),
            (lane, _) => lane * (space.lanes().next_multiple_of(WIDEST) + WIDEST),
        };
        // A value that another list uses holds its register for good, since lists repeat.
        let mut uses_left = vec![0_usize; self.ops.len()];
        let mut pinned: Vec<bool> = self
            .ops
            .iter()
            .map(|op| matches!(op.destination, Destination::Row | Destination::Recalled(_)))
            .collect();
        for op in &self.ops {
            for &input in &op.inputs {
                uses_left[input] += 1;
                pinned[input] |= self[input].list != op.list;
            }
        }
        let mut offsets = vec![0; self.ops.len()];
        let mut end = reserved.next_multiple_of(CACHE_LINE);
        let mut free: HashMap<usize, Vec<u32>> = HashMap::new();
        for &id in self.lists.iter().flatten() {
            let op = &self[id];
            let mut released = Vec::new();
            for &input in &op.inputs {
                uses_left[input] -= 1;
                if uses_left[input] > 0 || pinned[input] {
                    continue;
                }
                if op.lanewise && self.same_lanes(input, id) {
                    free.entry(bytes(&self[input])).or_default().push(offsets[input]);
                } else {
                    released.push(input);
                }
            }
            // What must last from tile to tile in a body cannot share with that body's other values.
            let lasting =
                op.destination == Destination::Row || (pinned[id] && matches!(op.list, List::Body(_)));
            offsets[id] = match op.destination {
                Destination::Totals(cell) => (cell * size_of::<u64>()) as u32,
                Destination::Recalled(first) => offsets[first],
                _ => free.get_mut(&bytes(op)).filter(|_| !lasting).and_then(Vec::pop).unwrap_or_else(|| {
                    end += bytes(op);
                    (end - bytes(op)) as u32
                }),
            };
            released
                .into_iter()
                .for_each(|input| free.entry(bytes(&self[input])).or_default().push(offsets[input]));
        }
        (offsets, end)
    }

    fn same_lanes(&self, a: OpId, b: OpId) -> bool {
        self[a].scalar == self[b].scalar && self[a].ty.map(lane_bytes) == self[b].ty.map(lane_bytes)
    }

    fn assemble(&self, list: List, offsets: &[u32]) -> Vec<Instruction> {
        let mut code = Vec::new();
        for &id in &self.lists[list.index()] {
            let op = &self[id];
            let mut inputs = [Input::default(); INPUTS];
            for (input, &value) in inputs.iter_mut().zip(&op.inputs) {
                *input = Input { slot: value as u32, mask: if self[value].scalar { 0 } else { -1 } };
            }
            let instruction = |run: Primitive, detail: &Detail| Instruction {
                run,
                out: id as u32,
                inputs,
                offset: offsets[id],
                scalar: op.scalar,
                detail: detail.clone(),
            };
            match op.destination {
                Destination::Tensor(store) => code.push(instruction(transfer::bind, &self[store].detail)),
                Destination::Row => code.push(instruction(transfer::keep, &Detail::None)),
                _ => {}
            }
            code.push(instruction(op.run, &op.detail));
        }
        code
    }
}
