//! Names a set of units in few patterns.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};

use super::units::{Unit, any_index, any_number, kind};
use crate::audit::model::Model;
use crate::passes::Policy;

pub(super) type Set = BTreeSet<usize>;

pub(super) struct Namer {
    /// For each unit, the patterns that select it, the narrowest last.
    choices: Vec<Vec<String>>,
    /// The units that each of those selects.
    selected: HashMap<String, Set>,
}

impl Namer {
    pub fn new(model: &Model, units: &[Unit]) -> Self {
        let owned =
            units.iter().enumerate().flat_map(|(index, unit)| unit.ops.iter().map(move |&op| (index, op)));
        let (owners, ops): (Vec<_>, Vec<_>) = owned.map(|(unit, op)| (unit, &model.nodes[op].op)).unzip();
        let mut namer = Self { choices: Vec::new(), selected: HashMap::new() };
        for (index, unit) in units.iter().enumerate() {
            let op = &model.nodes[unit.last_op()].op;
            let modules = op.module().into_iter().flat_map(|path| [any_index(path), path.to_owned()]);
            let mut choices = vec![any_number(&unit.name), kind(op).to_owned()];
            choices.extend(modules.map(|path| format!("{}{path}", Policy::MODULE)));
            choices.retain(|pattern| {
                let select = || Policy::select(pattern, &ops).into_iter().map(|op| owners[op]).collect();
                namer.selected.entry(pattern.clone()).or_insert_with(select).contains(&index)
            });
            namer.selected.entry(unit.name.clone()).or_default().insert(index);
            choices.push(unit.name.clone());
            namer.choices.push(choices);
        }
        namer
    }

    /// Patterns that select all of `wanted`, and besides only units that `may_join`.
    ///
    /// Each is the one that takes in most of what is left, and then the least else. A lone unit goes by its module if
    /// that holds nothing more, since such a pattern outlasts a new export.
    pub fn cover(&self, wanted: &Set, may_join: impl Fn(usize) -> bool) -> Vec<String> {
        let (mut left, mut patterns) = (wanted.clone(), Vec::<&String>::new());
        while let Some(&unit) = left.first() {
            let fits =
                |it: &&String| self.selected[*it].iter().all(|&it| wanted.contains(&it) || may_join(it));
            let worth = |pattern: &&String| {
                let selected = &self.selected[*pattern];
                let others = selected.difference(wanted).count();
                (selected.intersection(&left).count(), Reverse(others), pattern.starts_with(Policy::MODULE))
            };
            let choices = &self.choices[unit];
            let best = choices.iter().filter(fits).max_by_key(worth).unwrap_or(&choices[choices.len() - 1]);
            left.retain(|unit| !self.selected[best].contains(unit));
            patterns.retain(|&earlier| !self.selected[earlier].is_subset(&self.selected[best]));
            patterns.push(best);
        }
        patterns.into_iter().cloned().collect()
    }
}
