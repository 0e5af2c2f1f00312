//! Adds rows of updates into the rows that their indices name.

use std::ops::Range;
use std::slice;

use super::memory::{Buffers, Pointer};
use super::rows::{Rows, Wide, add};
use super::{Context, Isa};
use crate::error::Result;
use crate::kernel;

/// Elements of a row that are summed at a time.
const BLOCK: usize = 512;
const END: usize = usize::MAX;

pub(super) struct ScatterAdd {
    index: Pointer,
    updates: Rows,
    out: Rows,
    outer: usize,
    count: usize,
    rows: usize,
    inner: usize,
}

impl ScatterAdd {
    pub fn new(kernel: &kernel::ScatterAdd, isa: Isa, buffers: &Buffers) -> Result<Self> {
        let kernel::ScatterAdd { index, updates, out } = kernel;
        Ok(Self {
            index: buffers.dense(index)?,
            updates: Rows::new(buffers.dense(updates)?, out.dtype, isa)?,
            out: Rows::new(buffers.dense(out)?, out.dtype, isa)?,
            outer: out.shape[0],
            count: index.len(),
            rows: out.shape[1],
            inner: out.shape[2],
        })
    }

    pub fn workspace_bytes(&self) -> usize {
        (self.rows + self.count) * size_of::<usize>()
    }

    /// The regions must be alive, and the context must have the workspace asked for.
    pub unsafe fn run(&self, context: &Context) {
        // SAFETY: the caller's conditions; the indices were checked to lie in their region.
        let (links, indices) = unsafe {
            let links = slice::from_raw_parts_mut(context.workspace.at::<usize>(0), self.rows + self.count);
            (links, slice::from_raw_parts(self.index.at::<i64>(0), self.count))
        };
        // Chains the updates of each row in order, so that one task writes the row, once.
        let (firsts, nexts) = links.split_at_mut(self.rows);
        firsts.fill(END);
        for (update, &index) in indices.iter().enumerate().rev() {
            if let Some(first) = usize::try_from(index).ok().and_then(|row| firsts.get_mut(row)) {
                nexts[update] = std::mem::replace(first, update);
            }
        }
        let elements = self.outer * (self.rows + self.count) * self.inner;
        context.share(self.outer * self.rows, elements, &|lines, _| {
            // SAFETY: the types suit the tensors, and tasks have lines of their own.
            unsafe {
                match self.out.is_double() {
                    true => self.sum::<f64>(lines, firsts, nexts),
                    false => self.sum::<f32>(lines, firsts, nexts),
                }
            }
        });
    }

    /// Writes some of the `outer * rows` lines of the result.
    unsafe fn sum<W: Wide>(&self, lines: Range<usize>, firsts: &[usize], nexts: &[usize]) {
        let [mut sums, mut terms] = [[W::default(); BLOCK]; 2];
        for line in lines {
            let (outer, first) = (line / self.rows, firsts[line % self.rows]);
            if first == END {
                // SAFETY: the line lies in the result.
                unsafe { self.out.clear(line * self.inner, self.inner) };
                continue;
            }
            for start in (0..self.inner).step_by(BLOCK) {
                let len = BLOCK.min(self.inner - start);
                let (sums, terms, mut update) = (&mut sums[..len], &mut terms[..len], first);
                sums.fill(W::default());
                while update != END {
                    // SAFETY: links are below `count`, so the block lies in the updates.
                    unsafe { self.updates.read((outer * self.count + update) * self.inner + start, terms) };
                    add(sums, terms);
                    update = nexts[update];
                }
                // SAFETY: the block lies in the line.
                unsafe { self.out.write(line * self.inner + start, sums) };
            }
        }
    }
}
