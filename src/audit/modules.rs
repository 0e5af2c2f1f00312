//! The model's ops as a tree of modules, by which the page groups them.

use indexmap::IndexMap;

use super::model::Model;
use super::report::Row;
use crate::ir::{Op, VarKind};

/// Below this depth, a module's parts count as the module.
const DEEPEST: usize = 16;
/// More ops than this, directly in one module, are divided into stretches.
const STRETCH: usize = 128;

/// The whole model, a module, or a stretch of consecutive ops.
pub(super) struct Group<'a> {
    /// The module's path; for a stretch that of the module around it, and empty for the model.
    pub path: &'a str,
    /// What tells it from the other parts of its parent.
    pub name: String,
    /// All of its ops, in program order.
    pub ops: Vec<usize>,
    /// Those that are in none of its parts.
    pub own: Vec<usize>,
    pub parts: Vec<Group<'a>>,
}

impl<'a> Group<'a> {
    pub fn of(model: &'a Model) -> Self {
        Self::new(model, "", "the model".to_owned(), Vec::from_iter(0..model.nodes.len()), 0)
    }

    fn new(model: &'a Model, path: &'a str, name: String, ops: Vec<usize>, depth: usize) -> Self {
        let start = if path.is_empty() { 0 } else { path.len() + 1 };
        let (mut own, mut inner) = (Vec::new(), IndexMap::<&str, Vec<usize>>::new());
        for &op in &ops {
            let module = model.nodes[op].op.module().unwrap_or_default();
            let atom = module.get(start..).and_then(|rest| rest.split('.').next());
            match atom.filter(|atom| !atom.is_empty() && depth < DEEPEST) {
                Some(atom) => inner.entry(&module[..start + atom.len()]).or_default().push(op),
                None => own.push(op),
            }
        }
        let part = |(path, ops): (&'a str, _)| {
            let mut part = Self::new(model, path, String::new(), ops, depth + 1);
            // A module that only holds another takes no row of its own.
            if part.own.is_empty() && part.parts.len() == 1 {
                part = part.parts.remove(0);
            }
            Self { name: part.path[start..].to_owned(), ..part }
        };
        let mut parts = Vec::from_iter(inner.into_iter().map(part));
        if own.len() > STRETCH {
            let role = |op: &usize| model.nodes[*op].op.role;
            for ops in own.chunk_by(|a, b| role(a) == role(b)).flat_map(|ops| ops.chunks(STRETCH)) {
                let last = ops[ops.len() - 1];
                let result = model.output(last).map_or("", |value| &model.values[value].name);
                let name = format!("{} ops {}–{}, to {result}", role(&last).name(), ops[0] + 1, last + 1);
                parts.push(Self { path, name, ops: ops.to_vec(), own: ops.to_vec(), parts: Vec::new() });
            }
            own.clear();
        }
        Self { path, name, ops, own, parts }
    }

    pub fn has(&self, op: Option<usize>) -> bool {
        op.is_some_and(|op| self.ops.binary_search(&op).is_ok())
    }

    /// Its parts, without the stretches.
    pub fn modules(&self) -> impl Iterator<Item = &Self> {
        self.parts.iter().filter(|part| part.path != self.path)
    }

    /// This group, then each part inside it that has the op.
    pub fn way_to(&self, op: usize) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), move |group| group.parts.iter().find(|part| part.has(Some(op))))
    }

    /// What to call it on its own.
    pub fn title(&self) -> &str {
        if self.path.ends_with(&self.name) { self.path } else { &self.name }
    }
}

/// The op whose place stands for a tensor's: its writer, or a weight's first reader.
pub(super) fn owner<'a>(model: &'a Model, row: &Row<'a>) -> Option<&'a Op> {
    let reader = || model.readers(row.value).first().map(|&op| &model.nodes[op].op);
    row.op.or_else(|| reader().filter(|_| model.values[row.value].kind != VarKind::Data))
}
