//! What must be the same in the program that wrote a checkpoint and the one that resumes it.
//!
//! It leaves out all that the rewrite adds or changes, so a checkpoint moves between dtypes and levels.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::ir::{Attr, DType, Op, Program, Role};
use crate::ops;
use crate::train::Session;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Identity {
    /// The shape of each persistable other than the masters and the scaler's.
    shapes: BTreeMap<String, Vec<i64>>,
    /// The forward ops, each with the attributes that differ from their defaults.
    forward: Vec<String>,
    /// The types of the ops that update parameters.
    optimizers: BTreeSet<String>,
    /// The half dtype that the program computes in, or `fp32`.
    pub precision: String,
    /// Each parameter that has a master, with that master.
    pub masters: BTreeMap<String, String>,
    /// The loss scale and its counters.
    pub scaler: BTreeSet<String>,
    /// The state that the rate's schedule writes. The first release's checkpoints do not say.
    #[serde(default = "our_schedule")]
    pub schedule: BTreeSet<String>,
}

fn our_schedule() -> BTreeSet<String> {
    ["lr_step_0".to_owned()].into()
}

impl Identity {
    pub fn of(session: &Session) -> Self {
        let Session { program, training, .. } = session;
        let masters: BTreeMap<String, String> = training.masters.iter().cloned().collect();
        let scaler: BTreeSet<String> =
            training.scale_counters.iter().chain(&training.loss_scale).cloned().collect();
        let added: BTreeSet<&String> = masters.values().chain(&scaler).collect();
        let own = session.persistables().filter(|var| !added.contains(&var.name));
        let forward = program.main.nested_ops().filter(|op| op.role == Role::Forward);
        let optimizers = program.main.nested_ops().filter(|op| op.outputs.first("ParamOut").is_some());
        Self {
            shapes: own.filter_map(|var| Some((var.name.clone(), var.ty.clone()?.shape))).collect(),
            forward: forward
                .filter(|op| !matches!(op.kind.as_str(), "cast" | "assign"))
                .map(signature)
                .collect(),
            optimizers: optimizers.map(|op| op.kind.clone()).collect(),
            precision: precision(program).name().to_owned(),
            masters,
            scaler,
            schedule: session.schedule_state().map(str::to_owned).collect(),
        }
    }

    pub fn describe_precision(&self) -> String {
        match self.masters.len() {
            0 => self.precision.clone(),
            _ => format!("{} with masters", self.precision),
        }
    }

    /// The first thing in which this, the checkpoint's program, differs from the one that is to run.
    pub fn difference(&self, now: &Self) -> Option<String> {
        let reshaped = self.shapes.iter().find_map(|(name, then)| {
            let now = now.shapes.get(name).filter(|now| *now != then)?;
            Some(format!("`{name}` has the shape {then:?} in the checkpoint but {now:?} in the program"))
        });
        // An earlier release took the master of a frozen weight for a parameter of its own.
        let has = |it: &Self, name: &String| {
            // A schedule may come or go, as the rate may change.
            let is_schedule = self.schedule.contains(name) || now.schedule.contains(name);
            is_schedule || it.shapes.contains_key(name) || it.masters.values().any(|it| it == name)
        };
        let lacking = |one: &Self, other: &Self| one.shapes.keys().find(|name| !has(other, name)).cloned();
        let only_then =
            lacking(self, now).map(|name| format!("the checkpoint has `{name}`, which the program lacks"));
        let only_now =
            lacking(now, self).map(|name| format!("the program has `{name}`, which the checkpoint lacks"));
        let listed = |kinds: &BTreeSet<String>| match kinds.len() {
            0 => "none".to_owned(),
            _ => Vec::from_iter(kinds.iter().cloned()).join(" and "),
        };
        let optimizer = (self.optimizers != now.optimizers).then(|| {
            format!(
                "its optimizer is {}, but the program's is {}",
                listed(&self.optimizers),
                listed(&now.optimizers)
            )
        });
        let differences: Vec<String> =
            [optimizer, reshaped, only_then, only_now].into_iter().flatten().collect();
        if !differences.is_empty() {
            return Some(differences.join("; "));
        }
        let shown = |op: Option<&String>| op.map_or("nothing more".to_owned(), |op| format!("`{op}`"));
        let pairs = (0..self.forward.len().max(now.forward.len()))
            .map(|at| (self.forward.get(at), now.forward.get(at)));
        let (then, now) = pairs.into_iter().find(|(then, now)| then != now)?;
        Some(format!("its forward pass has {} where the program has {}", shown(then), shown(now)))
    }
}

fn precision(program: &Program) -> DType {
    program.main.vars().filter_map(|var| var.dtype()).find(|dtype| dtype.is_half()).unwrap_or(DType::Fp32)
}

fn signature(op: &Op) -> String {
    let defaults = ops::find(&op.kind).map_or(&[][..], |def| &def.attrs);
    let changed = defaults.iter().filter(|(_, default)| !matches!(default, Attr::DType(_)));
    let mut changed: Vec<String> = changed
        .filter_map(|(name, default)| {
            let value = op.attrs.get(name)?.converted_like(default).filter(|value| value != default)?;
            Some(format!(" {name}={value}"))
        })
        .collect();
    changed.sort();
    format!("{}{}", op.kind, changed.concat())
}
