//! Finds a chain: all that touches the tensors around one softmax.

use indexmap::{IndexMap, IndexSet};

use super::Tasks;
use crate::ir::{DType, Tensor};
use crate::kernel::{Access, Affine, BufferId, Expr, Kernel, Loop, Matmul, Node, Reduce, View};

/// More than these, and the walk has left the softmax for the rest of the model.
const MOST_LOOPS: usize = 96;
const MOST_SOURCES: usize = 3;

pub(super) struct Chain {
    /// Of its *wide* tensors, whose last axis is that of the softmax.
    pub shape: [usize; 3],
    /// The task of the first source.
    pub first: usize,
    /// The matmuls that make wide tensors, by their tasks.
    pub sources: IndexMap<usize, Matmul>,
    /// The loops that read wide tensors.
    members: IndexSet<usize>,
    /// For what those store, and for what maps make of their results for each row: the task, and its loop.
    pub recipes: IndexMap<BufferId, (usize, Loop)>,
    pub exits: Vec<Exit>,
}

/// Something that the rest of the step needs from a chain.
#[derive(Clone)]
pub(super) struct Exit {
    /// The task that computes it so far.
    pub task: usize,
    pub kind: ExitKind,
    /// What else that task does, with the exit's result.
    pub rest: Option<Loop>,
}

#[derive(Clone)]
pub(super) enum ExitKind {
    /// A matmul, and which of its operands is wide.
    Product(Box<Matmul>, BufferId),
    /// One value for each row.
    Rows(BufferId, DType),
}

/// If a task takes the largest of each row, as a softmax does: the matmul whose result those are.
pub(super) fn source_of_softmax(tasks: &Tasks, id: usize) -> Option<usize> {
    let body = tasks.all[id].as_ref()?.body()?;
    body.nodes.iter().find(|node| matches!(node, Node::Reduce(Reduce::Max, _)))?;
    let keys = *body.shape.last().filter(|_| body.reduced.last() == Some(&true))?;
    let suits = |out: &View| out.len() == body.len() && out.shape[2] == keys && out.shape[1] > 1;
    body.loads().find_map(|load| source_behind(tasks, load.buffer, body.len(), &suits, &mut IndexSet::new()))
}

/// The matmul whose result becomes `buffer`, by way of loops and buffers of `len` elements.
fn source_behind(
    tasks: &Tasks,
    buffer: BufferId,
    len: usize,
    suits: &dyn Fn(&View) -> bool,
    seen: &mut IndexSet<BufferId>,
) -> Option<usize> {
    if tasks.len(buffer) != len || !seen.insert(buffer) || seen.len() > MOST_LOOPS {
        return None;
    }
    let (id, task) = tasks.writer(buffer)?;
    match &task.kernel {
        Kernel::Matmul(Matmul { out, epilogue: None, .. }) => suits(out).then_some(id),
        Kernel::Loop(body) => {
            body.loads().find_map(|load| source_behind(tasks, load.buffer, len, suits, seen))
        }
        _ => None,
    }
}

impl Chain {
    /// `None` if something needs a wide tensor whole.
    pub fn from_source(tasks: &mut Tasks, source: usize) -> Option<Self> {
        let Kernel::Matmul(Matmul { out, .. }) = &tasks.all[source].as_ref()?.kernel else { return None };
        let (sources, members, recipes, exits) = Default::default();
        let shape = [0, 1, 2].map(|axis| out.shape[axis]);
        let mut chain = Self { shape, first: source, sources, members, recipes, exits };
        let mut pending = Vec::new();
        chain.add_source(tasks, source, &mut pending)?;
        while let Some(wide) = pending.pop() {
            if tasks.is_result(wide) || tasks.writer(wide).is_none() {
                return None;
            }
            for id in IndexSet::<usize>::from_iter(tasks.readers(wide).map(|(id, _)| id)) {
                chain.add_reader(tasks, id, wide, &mut pending)?;
            }
        }
        chain.add_rows(tasks);
        let is_wide = |view: &View| {
            chain.recipes.get(&view.buffer).is_some_and(|_| tasks.len(view.buffer) == chain.len())
                || chain.sources.values().any(|source| source.out.buffer == view.buffer)
        };
        let has_one = chain.products().all(|matmul| is_wide(&matmul.a) != is_wide(&matmul.b));
        (has_one && !chain.sources.values().any(|it| is_wide(&it.a) || is_wide(&it.b))).then_some(chain)
    }

    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// The tasks that its exits replace.
    pub fn tasks(&self) -> impl Iterator<Item = usize> {
        let exits = self.exits.iter().map(|exit| exit.task);
        let mut ids = Vec::from_iter(self.sources.keys().chain(&self.members).copied().chain(exits));
        ids.sort_unstable();
        ids.into_iter()
    }

    fn products(&self) -> impl Iterator<Item = &Matmul> {
        self.exits.iter().filter_map(|exit| match &exit.kind {
            ExitKind::Product(matmul, _) => Some(&**matmul),
            ExitKind::Rows(..) => None,
        })
    }

    /// An output layer has one matrix, and multiplies its rows by nothing but the weight that made them.
    pub fn is_attention(&self) -> bool {
        let keys = &self.sources[&self.first].b;
        let weighs_values = |Matmul { a, b, .. }: &Matmul| {
            a.strides[2] == 1 && a.shape == self.shape && (b.buffer, b.offset) != (keys.buffer, keys.offset)
        };
        self.shape[0] > 1 || self.products().any(weighs_values)
    }

    /// The longest axis of a matmul that is neither the queries nor the keys.
    pub fn features(&self) -> usize {
        let features = |Matmul { a, out, .. }: &Matmul| a.len() * out.shape[2] / self.len();
        self.sources.values().chain(self.products()).map(features).max().unwrap_or(0)
    }

    fn add_source(&mut self, tasks: &Tasks, id: usize, pending: &mut Vec<BufferId>) -> Option<()> {
        let Kernel::Matmul(matmul) = &tasks.all[id].as_ref()?.kernel else { return None };
        if self.sources.insert(id, matmul.clone()).is_none() {
            pending.push(matmul.out.buffer);
        }
        (self.sources.len() <= MOST_SOURCES).then_some(())
    }

    fn add_reader(
        &mut self,
        tasks: &mut Tasks,
        id: usize,
        wide: BufferId,
        pending: &mut Vec<BufferId>,
    ) -> Option<()> {
        let task = tasks.all[id].clone().filter(|task| task.guard.is_none())?;
        let (matmul, rest) = match task.kernel {
            Kernel::Matmul(matmul @ Matmul { epilogue: None, .. }) => self.product(tasks, matmul, wide)?,
            Kernel::Loop(body) => match self.column_sums(tasks, &body, wide) {
                Some(matmul) => (matmul, None),
                None => return self.add_member(tasks, id, &body, pending),
            },
            _ => return None,
        };
        self.exits.push(Exit { task: id, kind: ExitKind::Product(Box::new(matmul), wide), rest });
        Some(())
    }

    fn add_member(
        &mut self,
        tasks: &Tasks,
        id: usize,
        body: &Loop,
        pending: &mut Vec<BufferId>,
    ) -> Option<()> {
        if !self.members.insert(id) {
            return Some(());
        }
        for buffer in body.stores.iter().map(|store| store.to.buffer) {
            match tasks.len(buffer) {
                len if len == self.len() => pending.push(buffer),
                len if len * self.shape[2] == self.len() && tasks.writer(buffer).is_some() => {}
                _ => return None,
            }
            self.recipes.insert(buffer, (id, body.clone()));
        }
        let shape = self.shape;
        for load in body.loads() {
            let suits = |out: &View| out.shape == shape;
            if let Some(source) = source_behind(tasks, load.buffer, self.len(), &suits, &mut IndexSet::new())
            {
                self.add_source(tasks, source, pending)?;
            }
        }
        (self.members.len() <= MOST_LOOPS).then_some(())
    }

    /// Makes exits of the results for each row that others need, and follows those through maps, since a softmax
    /// that is written out does some arithmetic on them and comes back.
    fn add_rows(&mut self, tasks: &Tasks) {
        let (rows, mut next) = (self.shape[0] * self.shape[1], 0);
        while let Some((&buffer, &(task, ref body))) = self.recipes.get_index(next) {
            next += 1;
            let stored = body.stores.iter().find(|store| store.to.buffer == buffer);
            let Some(dtype) = stored.filter(|_| tasks.len(buffer) == rows).map(|store| store.to.dtype) else {
                continue;
            };
            let others = Vec::from_iter(tasks.readers(buffer).filter(|(id, _)| !self.members.contains(id)));
            if self.members.contains(&task) && (tasks.is_result(buffer) || !others.is_empty()) {
                self.exits.push(Exit { task, kind: ExitKind::Rows(buffer, dtype), rest: None });
            }
            for (id, other) in others {
                let is_map = |body: &&Loop| body.len() == rows && !body.reduced.contains(&true);
                let Some(body) = other.body().filter(is_map).filter(|_| next < 2 * MOST_LOOPS) else {
                    continue;
                };
                for store in body.stores.iter().filter(|store| tasks.writer(store.to.buffer).is_some()) {
                    self.recipes.insert(store.to.buffer, (id, body.clone()));
                }
            }
        }
    }

    /// A matmul that takes all of `wide`, as it lies or transposed. If it also sums over heads that share their keys,
    /// that sum becomes a loop of its own.
    fn product(
        &self,
        tasks: &mut Tasks,
        mut matmul: Matmul,
        wide: BufferId,
    ) -> Option<(Matmul, Option<Loop>)> {
        let [batch, queries, keys] = self.shape;
        let (heads, mut rest) = (batch / matmul.out.shape[0], None);
        if heads > 1 && matmul.a.shape[2] == heads * queries && batch == heads * matmul.out.shape[0] {
            let by_head = |view: &View| view.reshaped(&[batch, queries, view.shape[2]]);
            matmul.a = by_head(&matmul.a.permuted(&[0, 2, 1]))?.permuted(&[0, 2, 1]);
            matmul.b = by_head(&matmul.b)?;
            let [groups, rows, columns] = [0, 1, 2].map(|axis| matmul.out.shape[axis]);
            let parts = tasks.emit.alloc(matmul.a.dtype.widened(), &[groups, heads, rows * columns]);
            let total = matmul.out.reshaped(&[groups, 1, rows * columns])?;
            tasks.emit.run(&parts.shape, &[1], &[(&total, Expr::load(&parts).sum())]);
            let Kernel::Loop(sum) = tasks.emit.kernels.pop()? else { return None };
            (matmul.out, rest) = (parts.reshaped(&[batch, rows, columns])?, Some(sum));
        }
        let view = if matmul.a.buffer == wide { &matmul.a } else { &matmul.b };
        let upright = if view.strides[2] == 1 { view.clone() } else { view.permuted(&[0, 2, 1]) };
        (upright.shape == [batch, queries, keys] && upright.is_dense() && upright.offset == 0)
            .then_some((matmul, rest))
    }

    /// The sums of the columns, which are a bias's gradient, as a product with ones.
    fn column_sums(&self, tasks: &mut Tasks, body: &Loop, wide: BufferId) -> Option<Matmul> {
        let [1, rows, columns] = self.shape else { return None };
        let ([Node::Load(from), Node::Reduce(Reduce::Sum, 0)], [store]) = (&body.nodes[..], &body.stores[..])
        else {
            return None;
        };
        let is_whole = from.at == Affine { offset: 0, strides: vec![columns, 1] } && store.value == 1;
        let Access { buffer, dtype, ref at } = store.to;
        let can_hold = from.dtype.is_float() && [from.dtype, from.dtype.widened()].contains(&dtype);
        let sums_columns =
            body.shape == [rows, columns] && body.reduced == [true, false] && at.strides[1] == 1;
        if !(is_whole && can_hold && sums_columns) {
            return None;
        }
        let ones = Tensor::from_values(from.dtype, &[1, 1, rows], std::iter::repeat_n(1.0, rows)).ok()?;
        let (a, b) = (tasks.emit.constant(&ones), View::dense(wide, from.dtype, &self.shape));
        let out = View { offset: at.offset, ..View::dense(buffer, dtype, &[1, 1, columns]) };
        Some(Matmul { a, b, out, epilogue: None })
    }
}
