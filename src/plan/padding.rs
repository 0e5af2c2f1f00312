//! Pads the matrices of half-precision matmuls with zeros, since tensor cores want rows of whole 16-byte words.
//!
//! A temporary gets wider rows where it lies, if all that touch it can follow: so logits are never copied.
//! Any other operand, such as a weight, is copied.

use super::work::{Storage, Task, Work};
use crate::collections::{HashMap, HashSet};
use crate::kernel::{Access, Affine, BufferId, Emitter, Kernel, Loop, Matmul, Node, View};

/// The halves in 16 bytes.
const MULTIPLE: usize = 8;
/// A matmul that uses each element fewer times than this waits for memory, aligned or not.
const FEWEST_USES: usize = 16;

/// The length that each row of a buffer has before it is widened.
type Widths = HashMap<BufferId, usize>;

/// `work.tasks` are in their final order. Matmuls of fewer than `least` multiplications are left alone.
pub(super) fn pad(work: &mut Work, least: usize) {
    if !work.tasks.iter().any(|task| chosen(task, least).is_some()) {
        return;
    }
    work.tasks = std::mem::take(&mut work.tasks).into_iter().flat_map(without_epilogue).collect();
    let sizes = Vec::from_iter(work.tasks.iter().map(|task| chosen(task, least)));
    let mut is_free = Vec::from_iter(work.storage.iter().map(|storage| storage.is_scratch()));
    is_free.iter_mut().zip(work.results()).for_each(|(is_free, is_result)| *is_free &= !is_result);
    work.feeds.iter().for_each(|feed| is_free[feed.0] = false);
    let (widths, tasks) = widen(work, &sizes, &is_free);

    let emit = Emitter { buffers: std::mem::take(&mut work.buffers), ..Emitter::default() };
    let mut padder =
        Padder { emit, is_free, widths, cleared: HashSet::default(), copies: HashMap::default() };
    for (buffer, width) in &padder.widths {
        let len = &mut padder.emit.buffers[buffer.0].len;
        *len = *len / width * width.next_multiple_of(MULTIPLE);
    }
    work.tasks.clear();
    for (task, sizes) in tasks.into_iter().zip(sizes) {
        let (Kernel::Matmul(matmul), Some(sizes)) = (&task.kernel, sizes) else {
            work.tasks.push(task);
            continue;
        };
        padder.multiply(matmul, sizes);
        for kernel in padder.emit.kernels.drain(..) {
            let ops = if matches!(kernel, Kernel::Matmul(_)) { task.ops.clone() } else { vec!["pad".into()] };
            work.tasks.push(Task { kernel, ops, ..task.clone() });
        }
    }
    work.buffers = padder.emit.buffers;
    work.storage.resize(work.buffers.len(), Storage::Scratch);
}

/// The padded `[m, k, n]` of a matmul that needs padding and is worth it.
fn chosen(task: &Task, least: usize) -> Option<[usize; 3]> {
    let Kernel::Matmul(Matmul { a, b, out, .. }) = &task.kernel else { return None };
    let mut sizes @ [m, k, n] = [a.shape[1], a.shape[2], b.shape[2]];
    let products = m.saturating_mul(k).saturating_mul(n);
    let is_large =
        products.saturating_mul(a.shape[0]) >= least && products / FEWEST_USES >= m * k + k * n + m * n;
    if !a.dtype.is_half() || !is_large || [a, b, out].into_iter().all(|view| is_aligned(&upright(view))) {
        return None;
    }
    for side in [usize::from(a.strides[2] == 1), 1 + usize::from(b.strides[2] == 1), 2] {
        sizes[side] = sizes[side].next_multiple_of(MULTIPLE);
    }
    Some(sizes)
}

/// A matrix or its transpose, whichever has rows that lie in one piece.
fn upright(view: &View) -> View {
    view.permuted(&order(view))
}

fn order(view: &View) -> [usize; 3] {
    if view.strides[2] == 1 { [0, 1, 2] } else { [0, 2, 1] }
}

fn is_aligned(matrices: &View) -> bool {
    let between = if matrices.shape[0] > 1 { matrices.strides[0] } else { 0 };
    [matrices.offset, between, matrices.strides[1], matrices.shape[2]].iter().all(|it| it % MULTIPLE == 0)
}

/// An epilogue is tied to its matmul's shape.
fn without_epilogue(mut task: Task) -> Vec<Task> {
    let Kernel::Matmul(matmul) = &mut task.kernel else { return vec![task] };
    let epilogue = matmul.epilogue.take().map(|body| Task { kernel: Kernel::Loop(body), ..task.clone() });
    [task].into_iter().chain(epilogue).collect()
}

/// The buffers that can have wider rows, and the tasks as they then are.
fn widen(work: &Work, sizes: &[Option<[usize; 3]>], is_free: &[bool]) -> (Widths, Vec<Task>) {
    let mut widths = Widths::default();
    for (task, _) in work.tasks.iter().zip(sizes).filter(|(_, sizes)| sizes.is_some()) {
        let (inputs, output) = task.kernel.operands();
        for View { buffer, shape, .. } in inputs.into_iter().chain(output).map(upright) {
            let has_rows = work.buffers[buffer.0].len.is_multiple_of(shape[2]);
            if is_free[buffer.0] && has_rows && shape[2] % MULTIPLE != 0 {
                widths.entry(buffer).or_insert(shape[2]);
            }
        }
    }
    loop {
        let (mut tasks, mut refused) = (work.tasks.clone(), Vec::new());
        for (task, sizes) in tasks.iter_mut().zip(sizes) {
            let mut touched = Vec::from_iter(task.kernel.reads().chain(task.kernel.writes()));
            touched.sort();
            touched.dedup();
            for buffer in touched {
                let follows = |&width| follow(&mut task.kernel, buffer, width, sizes.is_some()).is_some();
                if !widths.get(&buffer).is_none_or(follows) {
                    refused.push(buffer);
                }
            }
        }
        if refused.is_empty() {
            return (widths, tasks);
        }
        refused.iter().for_each(|buffer| _ = widths.remove(buffer));
    }
}

/// Makes a kernel find the elements of a buffer whose rows of `width` have been widened.
fn follow(kernel: &mut Kernel, buffer: BufferId, width: usize, is_padded: bool) -> Option<()> {
    match kernel {
        Kernel::Loop(body) => follow_in_loop(body, buffer, width),
        Kernel::Group(bodies) => bodies.iter_mut().try_for_each(|body| follow_in_loop(body, buffer, width)),
        // A result is dense, so only padding makes its rows wider.
        Kernel::Matmul(Matmul { a, b, out, .. }) if is_padded || out.buffer != buffer => {
            [a, b, out].into_iter().filter(|view| view.buffer == buffer).try_for_each(|view| {
                (upright(view).shape[2] == width).then_some(())?;
                move_rows(&view.shape, &mut view.strides, &mut view.offset, width)
            })
        }
        _ => None,
    }
}

fn follow_in_loop(body: &mut Loop, buffer: BufferId, width: usize) -> Option<()> {
    // An axis that runs on through several rows becomes two.
    for axis in (0..body.shape.len()).rev() {
        let accesses = body.loads().chain(body.stores.iter().map(|store| &store.to));
        let strides = accesses.filter(|access| access.buffer == buffer).map(|access| access.at.strides[axis]);
        let per_row =
            strides.filter(|&stride| width.is_multiple_of(stride)).map(|stride| width / stride).max();
        let size = body.shape[axis];
        if let Some(inner) = per_row.filter(|&inner| 1 < inner && inner < size && size.is_multiple_of(inner))
        {
            body.split(axis, inner);
        }
    }
    let moved = |at: &mut Affine| move_rows(&body.shape, &mut at.strides, &mut at.offset, width);
    for node in &mut body.nodes {
        match node {
            Node::Load(from) if from.buffer == buffer => moved(&mut from.at)?,
            Node::Lookup { from: Access { buffer: own, at, .. }, stride, count, .. } if *own == buffer => {
                at.strides.push(*stride);
                let shape = [&body.shape[..], &[*count]].concat();
                let fits = move_rows(&shape, &mut at.strides, &mut at.offset, width);
                *stride = at.strides.pop()?;
                fits?;
            }
            _ => {}
        }
    }
    body.stores.iter_mut().filter(|store| store.to.buffer == buffer).try_for_each(|it| moved(&mut it.to.at))
}

/// `None` if the axes that move within a row could leave it.
fn move_rows(shape: &[usize], strides: &mut [usize], offset: &mut usize, width: usize) -> Option<()> {
    let reach: usize = shape.iter().zip(&*strides).map(|(size, stride)| (size - 1) * (stride % width)).sum();
    (*offset % width + reach < width).then(|| {
        for distance in strides.iter_mut().chain([offset]) {
            *distance = *distance / width * width.next_multiple_of(MULTIPLE) + *distance % width;
        }
    })
}

struct Padder {
    emit: Emitter,
    /// For each buffer that was there at the start, whether only kernels touch it.
    is_free: Vec<bool>,
    widths: Widths,
    /// The widened buffers whose padding has been set to zero.
    cleared: HashSet<BufferId>,
    /// By what they are copies of, and their shape.
    copies: HashMap<(View, [usize; 3]), View>,
}

impl Padder {
    fn multiply(&mut self, Matmul { a, b, out, .. }: &Matmul, [m, k, n]: [usize; 3]) {
        let batch = out.shape[0];
        let (a, b) = (self.operand(a, [batch, m, k]), self.operand(b, [batch, k, n]));
        let mut padded = View { offset: out.offset, ..View::dense(out.buffer, out.dtype, &[batch, m, n]) };
        let fits = out.strides[1] == n && is_aligned(&padded);
        let len = &mut self.emit.buffers[out.buffer.0].len;
        // Extra rows can simply follow the last.
        let can_grow = self.is_free[out.buffer.0] && batch == 1 && *len == out.offset + out.shape[1] * n;
        if fits && (m == out.shape[1] || can_grow) {
            *len = (*len).max(padded.offset + padded.len());
        } else {
            padded = self.emit.alloc(out.dtype, &padded.shape);
        }
        self.emit.kernels.push(Kernel::Matmul(Matmul { a, b, out: padded.clone(), epilogue: None }));
        if padded.buffer != out.buffer {
            self.emit.map(out, &View { shape: out.shape.clone(), ..padded });
        }
    }

    /// The matrices of `view` with zeros around them, up to `shape`.
    fn operand(&mut self, view: &View, shape: [usize; 3]) -> View {
        let (order, mut from) = (order(view), upright(view));
        from.shape[0] = if from.strides[0] == 0 { 1 } else { from.shape[0] };
        let sizes = [from.shape[0], shape[order[1]], shape[order[2]]];
        let mut padded = View { shape: sizes.to_vec(), ..from.clone() };
        let width = self.widths.get(&from.buffer).copied();
        if sizes[1] > from.shape[1] || (sizes[2] > from.shape[2] && width.is_none()) || !is_aligned(&padded) {
            padded = self.copy(from, sizes);
        } else if let Some(width) = width.filter(|_| self.cleared.insert(from.buffer)) {
            let rows = self.emit.buffers[from.buffer.0].len / sizes[2];
            let whole = View::dense(from.buffer, from.dtype, &[rows, sizes[2]]);
            self.emit.map(&whole.sliced(1, width, sizes[2] - width, 1), 0.0);
        }
        padded.strides[0] *= usize::from(sizes[0] > 1);
        padded.shape[0] = shape[0];
        padded.permuted(&order)
    }

    fn copy(&mut self, mut from: View, sizes: [usize; 3]) -> View {
        from.strides[0] *= usize::from(sizes[0] > 1);
        let emit = &mut self.emit;
        let copy = self.copies.entry((from, sizes)).or_insert_with_key(|(from, _)| {
            let (copy, [rows, columns]) = (emit.alloc(from.dtype, &sizes), [from.shape[1], from.shape[2]]);
            let top = copy.sliced(1, 0, rows, 1);
            emit.map(&top.sliced(2, 0, columns, 1), from);
            emit.map(&top.sliced(2, columns, sizes[2] - columns, 1), 0.0);
            emit.map(&copy.sliced(1, rows, sizes[1] - rows, 1), 0.0);
            copy
        });
        copy.clone()
    }
}
