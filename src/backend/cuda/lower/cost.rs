//! What a launch asks of the GPU. Every kernel gets it as its last two arguments, where tools can read it.

use crate::collections::{HashMap, HashSet};
use crate::kernel::{BufferId, Loop, Node};

#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Cost {
    /// Of global memory. What is read twice counts once, and what is read and written twice.
    pub bytes: usize,
    /// On tensor cores, if no mask lets the kernel skip any.
    pub flops: usize,
}

/// The bytes that a loop reads and writes in the buffers that are `counted`, which is told of a store.
pub(super) fn bytes_of(body: &Loop, counted: impl Fn(BufferId, bool) -> bool) -> usize {
    let varying = Vec::from_iter((0..body.shape.len()).map(|axis| body.varying(axis)));
    let points = |moves: &dyn Fn(usize) -> bool| -> usize {
        body.shape.iter().enumerate().filter(|(axis, _)| moves(*axis)).map(|(_, size)| size).product()
    };
    let loads = body.nodes.iter().enumerate().filter_map(|(id, node)| {
        let jumps =
            if let Node::Lookup { stride, count, .. } = node { stride * count.saturating_sub(1) } else { 0 };
        Some((false, node.source()?, points(&|axis| varying[axis][id]), jumps))
    });
    let stores = body.stores.iter().map(|it| (true, &it.to, points(&|axis| it.to.at.strides[axis] != 0), 0));
    // Accesses that overlap take no more than the stretch that holds them all.
    let mut spans: HashMap<(bool, BufferId), [usize; 3]> = HashMap::default();
    for (writes, access, elements, jumps) in HashSet::from_iter(loads.chain(stores)) {
        let (size, first) = (access.dtype.size(), access.at.offset);
        let last = first + super::stages::reach(body, &access.at) + jumps;
        let [bytes, start, end] = spans.entry((writes, access.buffer)).or_insert([0, usize::MAX, 0]);
        (*bytes, *start, *end) =
            (*bytes + elements * size, (*start).min(first * size), (*end).max((last + 1) * size));
    }
    let spans = spans.into_iter().filter(|&((writes, buffer), _)| counted(buffer, writes));
    spans.map(|(_, [bytes, start, end])| bytes.min(end - start)).sum()
}
