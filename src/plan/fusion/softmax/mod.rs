//! Keeps the large tensors around a softmax out of memory: attention's scores, and an output layer's logits.
//!
//! Both are a *chain*: matmuls, loops over the rows of their results, and matmuls of what the loops make. Chains are
//! found among kernels, so it does not matter which ops spelt them. Each use of a chain computes for itself what it
//! needs of it, and uses that can run together share that work.

mod blocks;
mod chain;
mod mask;
mod pull;

use self::chain::{Chain, Exit};
use crate::collections::{HashMap, HashSet};
use crate::kernel::{Attention, BufferId, Emitter, Kernel, Tuning};
use crate::plan::prune::prune;
use crate::plan::work::{Storage, Task, Work};

/// With fewer queries or keys than these, the scores are small, and setting up each block would cost more.
const FEWEST_QUERIES: usize = 16;
const FEWEST_KEYS: usize = 32;
/// Beyond this a head's keys and values would not stay in the cache from block to block.
const MOST_FEATURES: usize = 512;
/// Fewer logits than this are left whole.
const FEWEST_LOGITS: usize = 1 << 21;

pub(super) fn fuse_chains(work: &mut Work, tuning: Tuning) {
    let mut tasks = Tasks::take(work, tuning);
    let mut tried = HashSet::default();
    for id in 0..tasks.all.len() {
        let Some(source) = chain::source_of_softmax(&tasks, id).filter(|&source| tried.insert(source)) else {
            continue;
        };
        let Some(chain) = Chain::from_source(&mut tasks, source) else { continue };
        let [batch, queries, keys] = chain.shape;
        let suits = queries >= FEWEST_QUERIES && keys >= FEWEST_KEYS && chain.features() <= MOST_FEATURES;
        let is_fused = suits && chain.is_attention() && tasks.fuse(&chain, Form::Kernel).is_some();
        if !is_fused && batch == 1 && queries * keys >= FEWEST_LOGITS {
            tasks.fuse(&chain, Form::Blocks);
        }
    }
    tasks.put_back(work);
    prune(work);
    mask::add_masks(work);
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Form {
    /// One [`Attention`].
    Kernel,
    /// Plain kernels for each block of rows.
    Blocks,
}

/// A step's tasks, under ids that last while they are replaced and moved.
struct Tasks {
    all: Vec<Option<Task>>,
    order: Vec<usize>,
    /// For each buffer. They go on naming tasks that have been removed.
    readers: HashMap<BufferId, Vec<usize>>,
    writers: HashMap<BufferId, Vec<usize>>,
    /// For each buffer that was there at the start, whether the host or a later step needs it.
    results: Vec<bool>,
    emit: Emitter,
    tuning: Tuning,
}

/// Some exits of a chain, and the task that computes them.
struct Use {
    id: usize,
    exits: Vec<Exit>,
}

impl Tasks {
    fn take(work: &mut Work, tuning: Tuning) -> Self {
        let (all, order, readers, writers) = Default::default();
        let results = work.results();
        let emit = Emitter { buffers: std::mem::take(&mut work.buffers), ..Emitter::default() };
        let mut tasks = Self { all, order, readers, writers, results, emit, tuning };
        tasks.order = work.tasks.drain(..).map(|task| tasks.add(task)).collect();
        tasks
    }

    fn put_back(mut self, work: &mut Work) {
        work.tasks = self.order.iter().filter_map(|&id| self.all[id].take()).collect();
        let new = self.emit.buffers[work.storage.len()..].iter();
        work.storage.extend(new.map(Storage::of_temporary));
        work.buffers = self.emit.buffers;
    }

    /// The caller gives it its place in the order.
    fn add(&mut self, task: Task) -> usize {
        let id = self.all.len();
        task.reads().for_each(|buffer| self.readers.entry(buffer).or_default().push(id));
        task.kernel.writes().for_each(|buffer| self.writers.entry(buffer).or_default().push(id));
        self.all.push(Some(task));
        id
    }

    fn live<'a>(&'a self, ids: Option<&'a Vec<usize>>) -> impl Iterator<Item = (usize, &'a Task)> {
        ids.into_iter().flatten().filter_map(|&id| Some((id, self.all[id].as_ref()?)))
    }

    fn readers(&self, buffer: BufferId) -> impl Iterator<Item = (usize, &Task)> {
        self.live(self.readers.get(&buffer))
    }

    /// The task that writes all of a buffer, whatever happens.
    fn writer(&self, buffer: BufferId) -> Option<(usize, &Task)> {
        let mut writers = self.live(self.writers.get(&buffer));
        writers.next().filter(|(_, task)| task.guard.is_none() && writers.next().is_none())
    }

    fn is_result(&self, buffer: BufferId) -> bool {
        self.results.get(buffer.0) == Some(&true)
    }

    fn len(&self, buffer: BufferId) -> usize {
        self.emit.buffers[buffer.0].len
    }

    /// Replaces a chain's tasks, unless one of its exits cannot be computed a row at a time.
    fn fuse(&mut self, chain: &Chain, form: Form) -> Option<()> {
        let fits = if form == Form::Kernel { self.tuning.runs_attention } else { blocks::can_unroll };
        let alone = |exit: &Exit| pull::attention(self, chain, std::slice::from_ref(exit)).filter(fits);
        let kernels: Vec<Attention> = chain.exits.iter().map(alone).collect::<Option<_>>()?;
        let mut names = self.all[chain.first].clone()?;
        if form == Form::Kernel {
            names.ops.insert(0, "attention".to_owned());
        }
        let mut replacements: HashMap<usize, Vec<usize>> = HashMap::default();
        let mut uses = Vec::new();
        for (exit, kernel) in chain.exits.iter().zip(kernels) {
            let old = self.all[exit.task].clone()?;
            let id = self.add(Task { kernel: Kernel::Attention(Box::new(kernel)), ..old.clone() });
            let rest = exit.rest.clone().map(|rest| self.add(Task { kernel: Kernel::Loop(rest), ..old }));
            replacements.entry(exit.task).or_default().extend([id].into_iter().chain(rest));
            uses.push(Use { id, exits: vec![exit.clone()] });
        }
        for id in chain.tasks() {
            self.all[id].take().inspect(|task| names.absorb_names(&task.ops));
        }
        self.splice(replacements);
        uses.sort_by_cached_key(|it| self.position(it.id));

        let mut joined: Vec<Use> = Vec::new();
        for next in uses {
            if joined.last_mut().and_then(|last| self.join(chain, last, &next, fits)).is_none() {
                joined.push(next);
            }
        }
        for Use { id, .. } in joined {
            let task = self.all[id].as_mut()?;
            task.ops.clone_from(&names.ops);
            if let (Form::Blocks, Kernel::Attention(attention)) = (form, &task.kernel) {
                blocks::unroll(attention, self.tuning.fewest_block_bytes, &mut self.emit);
                let (task, kernels) = (self.all[id].take()?, std::mem::take(&mut self.emit.kernels));
                let parts = kernels.into_iter().map(|kernel| self.add(Task { kernel, ..task.clone() }));
                let parts = parts.collect();
                self.splice(HashMap::from_iter([(id, parts)]));
            }
        }
        Some(())
    }

    fn position(&self, id: usize) -> Option<usize> {
        self.order.iter().position(|&other| other == id)
    }

    /// Puts tasks in the places of others, and forgets the places of those that are gone.
    fn splice(&mut self, mut replacements: HashMap<usize, Vec<usize>>) {
        for id in std::mem::take(&mut self.order) {
            self.order.extend(self.all[id].is_some().then_some(id));
            self.order.extend(replacements.remove(&id).unwrap_or_default());
        }
    }

    /// Has `first` do the work of `second` too, unless `second` needs its results. What lies between the two and
    /// needs them then moves behind both.
    fn join(
        &mut self,
        chain: &Chain,
        first: &mut Use,
        second: &Use,
        fits: fn(&Attention) -> bool,
    ) -> Option<()> {
        let (start, end) = (self.position(first.id)?, self.position(second.id)?);
        let mut late: HashSet<BufferId> = self.all[first.id].as_ref()?.kernel.writes().collect();
        let (mut early, mut delayed, mut holds_collective) = (Vec::new(), Vec::new(), false);
        for &id in self.order.get(start + 1..=end)? {
            let task = self.all[id].as_ref()?;
            // Collectives keep the program's order, which all ranks have in common.
            let is_collective = task.collective().is_some();
            if task.reads().any(|buffer| late.contains(&buffer)) || (is_collective && holds_collective) {
                late.extend(task.kernel.writes());
                holds_collective |= is_collective;
                delayed.push(id);
            } else {
                early.push(id);
            }
        }
        early.pop_if(|last| *last == second.id)?;
        let exits = [&first.exits[..], &second.exits].concat();
        let kernel = Kernel::Attention(Box::new(pull::attention(self, chain, &exits).filter(fits)?));
        self.all[first.id] = None;
        let task = Task { kernel, ..self.all[second.id].take()? };
        *first = Use { id: self.add(task), exits };
        self.order.splice(start..=end, [early, vec![first.id], delayed].concat());
        Some(())
    }
}
