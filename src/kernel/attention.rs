//! Attention and its gradient as one kernel, whose scores never reach memory.

use super::{Access, BufferId, Loop, Matmul, NodeId, Scalar, View};

/// Matmuls, a loop over the rows of their results, and matmuls of what that loop stores.
///
/// The tensors between the three are *inner*: dense `[batch, queries, keys]`, with no place in memory. A back end
/// makes and uses them a block of queries at a time.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Attention {
    /// Each gives an inner tensor, such as the scores. There is at least one.
    pub before: Vec<Matmul>,
    /// Its last axis is the keys, and the only one that it reduces. It stores inner tensors, or one value a row.
    pub body: Loop,
    /// Each has one inner operand, which may be transposed. Only these may have an epilogue, if the device asks for
    /// that. Its batch may be several axes, before `[m, n]`, and the result is stored by nothing else.
    pub after: Vec<Matmul>,
    pub mask: Option<Mask>,
}

/// Lets a back end leave out the keys that a mask hides: there it may take all that the body stores to be 0.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Mask {
    /// Three int32 for each row of the body: the first key that it sees, one more than the last, and whether
    /// the row is *plain*, which means that the mask changes no score between the two.
    pub keys: View,
    /// The body without its mask, for the keys that a plain row sees.
    pub plain: Loop,
    /// The body's masks, each with the value that it has there.
    pub neutral: Vec<(NodeId, Scalar)>,
}

/// What an axis of one of the matmuls runs over.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Extent {
    Queries,
    Keys,
    Features,
}

impl Attention {
    /// The batch, the queries and the keys.
    pub fn shape(&self) -> [usize; 3] {
        [0, 1, 2].map(|axis| self.before[0].out.shape[axis])
    }

    pub fn matmuls(&self) -> impl Iterator<Item = &Matmul> {
        self.before.iter().chain(&self.after)
    }

    /// The body's stores that have a value for each key.
    pub fn inner_stores(&self) -> impl Iterator<Item = &Access> {
        self.body.stores.iter().map(|store| &store.to).filter(|to| to.at.strides.last() != Some(&0))
    }

    pub fn is_inner(&self, buffer: BufferId) -> bool {
        self.before.iter().any(|matmul| matmul.out.buffer == buffer)
            || self.inner_stores().any(|to| to.buffer == buffer)
    }

    /// The rows, the sum and the columns of one of its matmuls.
    pub fn extents(&self, Matmul { a, b, out, .. }: &Matmul) -> [Extent; 3] {
        use Extent::{Features, Keys, Queries};
        let axes = |inner: &View| if inner.strides[2] == 1 { (Queries, Keys) } else { (Keys, Queries) };
        if self.is_inner(out.buffer) {
            [Queries, Features, Keys]
        } else if self.is_inner(a.buffer) {
            [axes(a).0, axes(a).1, Features]
        } else {
            [Features, axes(b).0, axes(b).1]
        }
    }

    /// The buffers in memory that it reads, with repeats.
    pub fn reads(&self) -> impl Iterator<Item = BufferId> {
        let operands = self.matmuls().flat_map(|matmul| [matmul.a.buffer, matmul.b.buffer]);
        let loads = self.body.loads().map(|load| load.buffer);
        let keys = self.mask.iter().map(|mask| mask.keys.buffer);
        let later = self.after.iter().flat_map(|matmul| {
            let loads = matmul.epilogue.iter().flat_map(Loop::loads).map(|load| load.buffer);
            loads.filter(|&buffer| buffer != matmul.out.buffer)
        });
        operands.chain(loads).chain(keys).chain(later).filter(|&buffer| !self.is_inner(buffer))
    }

    /// The buffers in memory that it writes.
    pub fn writes(&self) -> impl Iterator<Item = BufferId> {
        let loops = [&self.body].into_iter().chain(self.after.iter().flat_map(|matmul| &matmul.epilogue));
        let stores = loops.flat_map(|body| &body.stores).map(|store| store.to.buffer);
        let results = self.after.iter().filter(|matmul| matmul.epilogue.is_none()).map(|it| it.out.buffer);
        stores.chain(results).filter(|&buffer| !self.is_inner(buffer))
    }
}
