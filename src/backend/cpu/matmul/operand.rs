//! The two inputs of a matmul, seen alike: as lines of `k` elements. A line is a row of A or a column of B.

use std::ops::Range;

use super::ahead::Ahead;
use super::engine::Engine;
use super::pack::{Pairing, Panels, Source};
use crate::ir::DType;
use crate::kernel::View;

/// An input's layout, with strides in bytes.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Operand {
    pub dtype: DType,
    pub matrix: usize,
    pub line: usize,
    pub k: usize,
    /// Whether the elements of a line are adjacent. If not, the lines are.
    pub along_k: bool,
}

/// Some elements of some lines of one matrix.
pub(crate) struct Part {
    operand: Operand,
    pub start: *const u8,
    lines: usize,
    k: usize,
}

impl Operand {
    pub fn new(view: &View, line_axis: usize, k_axis: usize) -> Self {
        let size = view.dtype.size();
        let adjacent = |axis: usize| view.strides[axis] == 1 || view.shape[axis] == 1;
        let longer_across = adjacent(line_axis) && view.shape[line_axis] > view.shape[k_axis];
        let along_k = adjacent(k_axis) && !longer_across;
        let [line, k] = [view.strides[line_axis], if along_k { 1 } else { view.strides[k_axis] }];
        Self { dtype: view.dtype, matrix: view.strides[0] * size, line: line * size, k: k * size, along_k }
    }

    pub fn part(self, matrix: *const u8, lines: &Range<usize>, k: &Range<usize>) -> Part {
        let start = matrix.wrapping_add(lines.start * self.line + k.start * self.k);
        Part { operand: self, start, lines: lines.len(), k: k.len() }
    }
}

impl Part {
    /// The part as it lies in memory.
    pub fn source(&self) -> Source {
        let Operand { dtype, line, k, along_k, .. } = self.operand;
        let (rows, stride, count) =
            if along_k { (self.lines, line, self.k) } else { (self.k, k, self.lines) };
        Source { start: self.start, dtype, rows, stride, count, pairing: Pairing::Along }
    }

    pub fn ahead(&self) -> Ahead {
        let Source { start, dtype, rows, stride, count, .. } = self.source();
        Ahead::new(start, rows, stride, count * dtype.size())
    }

    /// Packs the part with a row for each step, and in it a word for each line.
    ///
    /// # Safety
    /// The part is valid, and the panels have room for it.
    pub unsafe fn pack_by_step(&self, engine: &Engine, to: &Panels) {
        let source = self.source();
        // SAFETY: the sources below cover the part and no more.
        unsafe {
            if self.operand.along_k {
                return (engine.transpose)(&source, to);
            }
            if engine.per_word == 1 {
                return (engine.copy)(&source, to);
            }
            let (rows, stride) = (self.k / 2, 2 * source.stride);
            (engine.copy)(&Source { rows, stride, pairing: Pairing::With(source.stride), ..source }, to);
            if 2 * rows < self.k {
                let odd = Source {
                    start: self.start.add(rows * stride),
                    rows: 1,
                    pairing: Pairing::Alone,
                    ..source
                };
                (engine.copy)(&odd, &Panels { start: to.start.add(rows * to.stride), ..*to });
            }
        }
    }
}
