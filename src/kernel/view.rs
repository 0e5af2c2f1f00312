//! Buffers, and strided views into them.

use crate::ir::DType;

/// An index into an executable's buffers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct BufferId(pub usize);

/// A run of elements in device memory.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Buffer {
    pub dtype: DType,
    pub len: usize,
    /// The bytes of a constant, which are on the device before any step runs.
    pub constant: Option<Vec<u8>>,
}

/// A tensor inside a buffer. Offset and strides count elements; a stride of 0 repeats one.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct View {
    pub buffer: BufferId,
    /// The buffer's dtype, except that a mask of bytes may be seen as bools.
    pub dtype: DType,
    pub offset: usize,
    pub shape: Vec<usize>,
    pub strides: Vec<usize>,
}

/// The strides of a row-major tensor.
pub(crate) fn dense_strides(shape: &[usize]) -> Vec<usize> {
    let mut strides = vec![1usize; shape.len()];
    for axis in (1..shape.len()).rev() {
        strides[axis - 1] = strides[axis].saturating_mul(shape[axis].max(1));
    }
    strides
}

/// How far the element at a row-major position lies from the first.
pub(crate) fn offset_of(shape: &[usize], strides: &[usize], mut position: usize) -> usize {
    let mut offset = 0;
    for (size, stride) in shape.iter().zip(strides).rev() {
        offset += position % size * stride;
        position /= size;
    }
    offset
}

impl View {
    /// A whole buffer, row-major.
    pub fn dense(buffer: BufferId, dtype: DType, shape: &[usize]) -> Self {
        Self { buffer, dtype, offset: 0, shape: shape.to_vec(), strides: dense_strides(shape) }
    }

    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// Whether the elements lie side by side in row-major order.
    pub fn is_dense(&self) -> bool {
        let mut axes = self.shape.iter().zip(&self.strides).zip(dense_strides(&self.shape));
        self.len() == 0 || axes.all(|((&size, &stride), dense)| size == 1 || stride == dense)
    }

    /// Axis `i` of the result is axis `order[i]` of this view.
    pub fn permuted(&self, order: &[usize]) -> Self {
        let pick = |values: &[usize]| order.iter().map(|&axis| values[axis]).collect();
        Self { shape: pick(&self.shape), strides: pick(&self.strides), ..*self }
    }

    /// Undoes [`Self::permuted`] with the same order.
    pub fn unpermuted(&self, order: &[usize]) -> Self {
        let mut inverse = order.to_vec();
        inverse.sort_by_key(|&axis| order[axis]);
        self.permuted(&inverse)
    }

    /// Takes `len` cells of one axis, from `start`, every `step`.
    pub fn sliced(&self, axis: usize, start: usize, len: usize, step: usize) -> Self {
        let mut view = self.clone();
        view.offset += start * self.strides[axis];
        view.shape[axis] = len;
        view.strides[axis] *= step;
        view
    }

    /// Repeats the view to fill `shape`, aligning the last axes. The shapes must allow it.
    pub fn broadcast(&self, shape: &[usize]) -> Self {
        let mut strides = vec![0; shape.len() - self.rank()];
        strides
            .extend(self.shape.iter().zip(&self.strides).map(|(&size, &by)| if size == 1 { 0 } else { by }));
        debug_assert!(self.shape.iter().rev().zip(shape.iter().rev()).all(|(a, b)| a == b || *a == 1));
        Self { shape: shape.to_vec(), strides, ..*self }
    }

    /// The same elements in row-major order under another shape, unless that needs a copy.
    pub fn reshaped(&self, shape: &[usize]) -> Option<Self> {
        debug_assert_eq!(self.len(), shape.iter().product::<usize>());
        let mut strides = dense_strides(shape);
        if !self.is_dense() {
            let mut old = self.shape.iter().zip(&self.strides).rev().filter(|(size, _)| **size > 1);
            // A run of evenly spaced elements that new axes have yet to use up.
            let (mut left, mut stride) = (1, 1);
            for (axis, &size) in shape.iter().enumerate().rev() {
                while left % size != 0 {
                    let (&next_size, &next_stride) = old.next()?;
                    if left == 1 {
                        stride = next_stride;
                    } else if next_stride != stride * left {
                        return None;
                    }
                    left *= next_size;
                }
                strides[axis] = stride;
                (left, stride) = (left / size, stride * size);
            }
        }
        Some(Self { shape: shape.to_vec(), strides, ..*self })
    }

    /// The axes from the slowest in memory to the fastest. Repeated axes and those of size 1 keep their place.
    pub fn memory_order(&self) -> Vec<usize> {
        let moves = |axis: &usize| self.shape[*axis] > 1 && self.strides[*axis] > 0;
        let mut moving: Vec<usize> = (0..self.rank()).filter(moves).collect();
        moving.sort_by_key(|&axis| self.strides[axis]);
        (0..self.rank()).map(|axis| if moves(&axis) { moving.pop().unwrap_or(axis) } else { axis }).collect()
    }

    /// How many different elements it holds, leaving out repeats.
    pub fn distinct_len(&self) -> usize {
        self.shape.iter().zip(&self.strides).map(|(&size, &by)| if by == 0 { 1 } else { size }).product()
    }
}
