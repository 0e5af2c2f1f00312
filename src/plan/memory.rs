//! Gives every buffer a place, reusing the memory of those that are dead.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::ops::RangeInclusive;

use super::work::{Storage, Work};
use crate::kernel::{BufferId, Collective, Kernel, Loop, Node, Store};

pub(super) const VECTOR_ALIGNMENT: usize = 64;
pub(super) const MATMUL_ALIGNMENT: usize = 256;

/// Packing is quadratic, so only this many blocks share one stretch of the arena.
const BLOCKS_PACKED_TOGETHER: usize = 2048;

/// Where a buffer lies. Offsets are in bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Place {
    /// Nothing touches it.
    Nowhere,
    /// The state variable with this index.
    State(usize),
    /// Among the plan's constants.
    Constant(usize),
    /// In the arena, which holds nothing between steps.
    Arena(usize),
}

#[derive(Debug, Clone)]
pub(crate) struct Memory {
    /// For each buffer.
    pub places: Vec<Place>,
    pub constant_bytes: usize,
    pub arena_bytes: usize,
}

/// Buffers that take turns in one piece of the arena, each written over the one before.
struct Block {
    buffers: Vec<BufferId>,
    bytes: usize,
    alignment: usize,
    life: RangeInclusive<usize>,
}

/// Sizes saturate, so that a sum too big for 64 bits is still too big for any device.
pub(super) fn aligned(bytes: usize, alignment: usize) -> usize {
    bytes.checked_next_multiple_of(alignment).unwrap_or(usize::MAX)
}

impl Memory {
    /// Without `reuse`, no two buffers of the arena overlap.
    pub fn plan(work: &Work, reuse: bool) -> Self {
        let mut memory =
            Self { places: vec![Place::Nowhere; work.buffers.len()], constant_bytes: 0, arena_bytes: 0 };
        let lives = lives(work);
        let overwritten = if reuse { in_place(work, &lives) } else { HashMap::new() };
        let mut alignments = vec![VECTOR_ALIGNMENT; work.buffers.len()];
        for (inputs, output) in work.tasks.iter().map(|task| task.kernel.operands()) {
            inputs.into_iter().chain(output).for_each(|view| alignments[view.buffer.0] = MATMUL_ALIGNMENT);
        }
        let mut used: Vec<_> =
            lives.iter().enumerate().filter_map(|(id, life)| Some((BufferId(id), life.clone()?))).collect();
        used.sort_by_key(|(_, life)| (*life.start(), *life.end()));
        let (mut blocks, mut block_of) = (Vec::<Block>::new(), HashMap::new());
        // A matmul output that its epilogue overwrites starts at the same dispatch as its heir, so it sorts first
        // by its end, or at worst is met second and keeps a block of its own.
        for (buffer, life) in used {
            let (bytes, alignment) = (work.bytes(buffer), alignments[buffer.0]);
            match work.storage[buffer.0] {
                Storage::Old(var) | Storage::New(var) => memory.places[buffer.0] = Place::State(var),
                Storage::Constant => {
                    let offset = aligned(memory.constant_bytes, alignment);
                    memory.places[buffer.0] = Place::Constant(offset);
                    memory.constant_bytes = offset.saturating_add(bytes.max(1));
                }
                Storage::Scratch => {
                    let inherited = overwritten.get(&buffer).and_then(|input| block_of.get(input)).copied();
                    let index = inherited.unwrap_or_else(|| {
                        blocks.push(Block { buffers: Vec::new(), bytes: 1, alignment, life: life.clone() });
                        blocks.len() - 1
                    });
                    let block = &mut blocks[index];
                    block.buffers.push(buffer);
                    block.bytes = block.bytes.max(bytes);
                    block.alignment = block.alignment.max(alignment);
                    block.life = *block.life.start()..=*life.end();
                    block_of.insert(buffer, index);
                }
            }
        }
        blocks.sort_by_key(|block| Reverse(block.bytes));
        for stretch in blocks.chunks(if reuse { BLOCKS_PACKED_TOGETHER } else { 1 }) {
            memory.pack(stretch);
        }
        memory
    }

    /// Adds a stretch to the arena, and puts each block at the lowest offset in it that is free all its life.
    fn pack(&mut self, blocks: &[Block]) {
        let base = self.arena_bytes;
        let mut placed: Vec<(usize, &Block)> = Vec::with_capacity(blocks.len());
        for block in blocks {
            let mut offset = aligned(base, block.alignment);
            for &(start, other) in &placed {
                if other.life.start() <= block.life.end() && block.life.start() <= other.life.end() {
                    if offset.saturating_add(block.bytes) <= start {
                        break;
                    }
                    offset = offset.max(aligned(start.saturating_add(other.bytes), block.alignment));
                }
            }
            placed.insert(placed.partition_point(|(start, _)| *start <= offset), (offset, block));
            block.buffers.iter().for_each(|buffer| self.places[buffer.0] = Place::Arena(offset));
            self.arena_bytes = self.arena_bytes.max(offset.saturating_add(block.bytes));
        }
    }
}

/// For each buffer that is used, the first and last dispatch that need it; the host's read counts as one more.
pub(super) fn lives(work: &Work) -> Vec<Option<RangeInclusive<usize>>> {
    let mut lives: Vec<Option<RangeInclusive<usize>>> = vec![None; work.buffers.len()];
    let mut touch = |buffer: BufferId, dispatch: usize| {
        lives[buffer.0] = Some(lives[buffer.0].as_ref().map_or(dispatch, |life| *life.start())..=dispatch);
    };
    for (dispatch, task) in work.tasks.iter().enumerate() {
        task.reads().chain(task.kernel.writes()).for_each(|buffer| touch(buffer, dispatch));
    }
    for (id, _) in work.results().into_iter().enumerate().filter(|(_, kept)| *kept) {
        touch(BufferId(id), work.tasks.len());
    }
    // A collective goes on until a dispatch reads its result, or else until the end.
    for out in work.tasks.iter().filter_map(|task| Some(task.collective()?.out.buffer)) {
        let unread = lives[out.0].as_ref().filter(|life| life.start() == life.end());
        if let Some(start) = unread.map(|life| *life.start()) {
            lives[out.0] = Some(start..=work.tasks.len());
        }
    }
    for buffer in work.feeds.iter().chain(&work.keys) {
        lives[buffer.0] = lives[buffer.0].as_ref().map(|life| 0..=*life.end());
    }
    lives
}

/// Maps outputs of loops and collectives to the dying inputs that they may overwrite.
fn in_place(work: &Work, lives: &[Option<RangeInclusive<usize>>]) -> HashMap<BufferId, BufferId> {
    let is_scratch = |buffer: BufferId| work.storage[buffer.0].is_scratch();
    let mut overwritten = HashMap::new();
    for (dispatch, task) in work.tasks.iter().enumerate() {
        let mut reads: HashMap<BufferId, usize> = HashMap::new();
        task.reads().for_each(|buffer| *reads.entry(buffer).or_default() += 1);
        let mut writes: HashMap<BufferId, usize> = HashMap::new();
        task.kernel.writes().for_each(|buffer| *writes.entry(buffer).or_default() += 1);
        if let Some(Collective { input, out, .. }) = task.collective() {
            let last_use = lives[input.buffer.0].as_ref().map(|life| *life.end());
            if is_scratch(input.buffer) && last_use == Some(dispatch) && input.offset == 0 {
                overwritten.insert(out.buffer, input.buffer);
            }
        }
        let matmul_out =
            if let Kernel::Matmul(matmul) = &task.kernel { Some(matmul.out.buffer) } else { None };
        for body in task.kernel.loops() {
            let stores = body.stores.iter().filter(|store| is_scratch(store.to.buffer));
            let is_first = |buffer: BufferId| {
                lives[buffer.0].as_ref().is_some_and(|life| *life.start() == dispatch) && writes[&buffer] == 1
            };
            for store in stores.filter(|store| is_first(store.to.buffer)) {
                // One read in the whole dispatch means that no other load, loop or operand sees the buffer.
                let dies = |input: &BufferId| {
                    let last_use = lives[input.0].as_ref().map(|life| *life.end());
                    is_scratch(*input) && last_use == Some(dispatch) && reads.get(input) == Some(&1)
                };
                let candidates = aligned_loads(body, store).filter(dies);
                if let Some(input) = candidates.max_by_key(|&input| Some(input) == matmul_out) {
                    overwritten.insert(store.to.buffer, input);
                    reads.remove(&input);
                }
            }
        }
    }
    overwritten
}

/// The buffers from which each point loads exactly the bytes that `store` would write if it shared them.
fn aligned_loads<'a>(body: &'a Loop, store: &'a Store) -> impl Iterator<Item = BufferId> + 'a {
    let one_point_each = !body.shape.is_empty() && !store.to.at.strides.contains(&0);
    body.nodes.iter().take_while(move |_| one_point_each).filter_map(move |node| match node {
        Node::Load(from) if from.at == store.to.at && from.dtype.size() == store.to.dtype.size() => {
            Some(from.buffer)
        }
        _ => None,
    })
}
