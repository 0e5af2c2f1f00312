//! Gives nested blocks their indices in a ProgramDesc's flat list.

use super::wire::{BlockExtras, FileExtras, unpack};
use crate::collections::HashMap;
use crate::ir::Block;

pub(super) struct Numbering<'a> {
    /// In program order, starting with the top block.
    blocks: Vec<Entry<'a>>,
    by_address: HashMap<*const Block, usize>,
    by_old_index: HashMap<i32, usize>,
    /// Whether every block still has the index that it was read with.
    pub is_original: bool,
}

struct Entry<'a> {
    block: &'a Block,
    /// The position in `blocks` of the block whose op owns this one.
    owner: Option<usize>,
    extras: BlockExtras,
}

/// Where a block goes, and how it refers to others.
pub(super) struct Position {
    pub index: usize,
    pub parent: i32,
    pub forward_block: Option<i32>,
}

impl<'a> Numbering<'a> {
    pub fn new(top: &'a Block, file: &FileExtras) -> Result<Self, String> {
        let mut blocks = Vec::new();
        let mut pending = vec![(top, None)];
        while let Some((block, owner)) = pending.pop() {
            let extras = if owner.is_none() { file.top } else { unpack(&block.paddle)? };
            let inner = block.ops.iter().flat_map(|op| &op.blocks);
            pending.extend(inner.rev().map(|inner| (inner, Some(blocks.len()))));
            blocks.push(Entry { block, owner, extras: extras.unwrap_or_default() });
        }
        let mut by_old_index = HashMap::default();
        for (position, entry) in blocks.iter().enumerate() {
            by_old_index.extend(
                entry.extras.index.filter(|old| !by_old_index.contains_key(old)).map(|old| (old, position)),
            );
        }
        let by_address =
            blocks.iter().enumerate().map(|(position, entry)| (entry.block as *const _, position)).collect();
        let mut numbering = Self { blocks, by_address, by_old_index, is_original: false };
        numbering.is_original = numbering.old_indices_hold(file);
        Ok(numbering)
    }

    /// They do if no block has come or gone, and the copies of a block that several ops shared are still equal.
    fn old_indices_hold(&self, file: &FileExtras) -> bool {
        let mut indices: Vec<i64> = self.by_old_index.keys().map(|&index| index.into()).collect();
        indices.extend(file.unused_blocks.iter().map(|unused| unused.position as i64));
        indices.sort_unstable();
        let is_known = |entry: &Entry| {
            let first = entry.extras.index.map(|old| self.blocks[self.by_old_index[&old]].block);
            first.is_some_and(|first| std::ptr::eq(first, entry.block) || first == entry.block)
        };
        let in_range =
            |other: Option<i32>| other.is_none_or(|other| (-1..indices.len() as i32).contains(&other));
        let refers_well =
            |entry: &Entry| in_range(entry.extras.parent) && in_range(entry.extras.forward_block);
        self.blocks[0].extras.index == Some(0)
            && indices.iter().copied().eq(0..indices.len() as i64)
            && self.blocks.iter().all(|entry| is_known(entry) && refers_well(entry))
    }

    /// `block` must be one of those that were numbered.
    pub fn index(&self, block: &Block) -> usize {
        self.index_at(self.by_address[&(block as *const _)])
    }

    fn index_at(&self, position: usize) -> usize {
        if self.is_original { self.blocks[position].extras.index() as usize } else { position }
    }

    /// Each block to write, in the order of their indices.
    pub fn blocks(&self) -> Vec<(&'a Block, Position)> {
        let renumbered = |old: i32| match self.is_original || old < 0 {
            true => Some(old),
            false => self.by_old_index.get(&old).map(|&position| position as i32),
        };
        let place = |(position, entry): (usize, &Entry<'a>)| {
            let owner = entry.owner.map_or(-1, |owner| self.index_at(owner) as i32);
            let parent = entry.extras.parent.and_then(renumbered).unwrap_or(owner);
            let forward_block = entry.extras.forward_block.and_then(renumbered);
            (entry.block, Position { index: self.index_at(position), parent, forward_block })
        };
        let mut blocks: Vec<_> = self.blocks.iter().enumerate().map(place).collect();
        blocks.sort_by_key(|(_, position)| position.index);
        blocks.dedup_by_key(|(_, position)| position.index);
        blocks
    }
}
