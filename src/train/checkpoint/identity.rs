//! What must be the same in the program that wrote a checkpoint and the one that resumes it.
//!
//! It leaves out all that the rewrite adds or changes, so a checkpoint moves between dtypes and levels.
//! An ONNX model is known by its own nodes too, so a checkpoint outlasts a change in how they are translated.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::first_release::{self, Expected};
use crate::ir::{Attr, DType, Dialect, Op, Program, Role};
use crate::ops;
use crate::train::Session;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Identity {
    /// The shape of each persistable other than the masters, the compensations and the scaler's.
    shapes: BTreeMap<String, Vec<i64>>,
    /// The forward ops, each with the attributes that differ from their defaults.
    forward: Vec<String>,
    /// For an ONNX model: its nodes, then the forward ops that were added to it. The first release did not say.
    #[serde(default)]
    nodes: Option<Vec<String>>,
    /// The types of the ops that update parameters.
    optimizers: BTreeSet<String>,
    /// The half dtype that the program computes in, or `fp32`.
    pub precision: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub recipe: Option<String>,
    /// Each parameter that has a master, with that master.
    pub masters: BTreeMap<String, String>,
    /// The state of Kahan's summation.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub compensations: BTreeSet<String>,
    /// The loss scale and its counters.
    pub scaler: BTreeSet<String>,
    /// The state that the rate's schedule writes. The first release's checkpoints do not say.
    #[serde(default = "our_schedule")]
    pub schedule: BTreeSet<String>,
    /// Only a session's identity has it, and only if its program comes from an ONNX model.
    #[serde(skip)]
    translation: Option<Translation>,
}

#[derive(Debug, Clone)]
struct Translation {
    nodes: Vec<Expected>,
    /// The values that the model stores, if it is at hand.
    stored: BTreeSet<String>,
    /// The persistables that nothing writes or could train.
    fixed: BTreeSet<String>,
}

impl Translation {
    fn of(session: &Session) -> Option<Self> {
        let program = &session.program;
        program.main.ops.iter().find(|op| op.is_from(Dialect::Onnx))?;
        let written = session.written_by_main();
        let fixed = session.persistables().filter(|var| !var.is_trainable() && !written.contains(&*var.name));
        Some(Self {
            nodes: Expected::all(&Vec::from_iter(forward_ops(program))),
            stored: program.graph_limits.iter().flat_map(|limits| &limits.stored).cloned().collect(),
            fixed: fixed.map(|var| var.name.clone()).collect(),
        })
    }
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
        let compensations: BTreeSet<String> = training.compensations.iter().map(|it| it.1.clone()).collect();
        let added: BTreeSet<&String> = masters.values().chain(&scaler).chain(&compensations).collect();
        let own = session.persistables().filter(|var| !added.contains(&var.name));
        let added_ops = forward_ops(program).filter(|op| op.node.is_none()).map(signature);
        let nodes =
            program.graph_limits.as_ref().map(|it| it.outline.iter().cloned().chain(added_ops).collect());
        // Its ops change with the batch and the mode. Like its `state_dict`, it is known by names and shapes.
        let nodes =
            nodes.or_else(|| program.is_from(Dialect::Torch).then(|| vec!["a PyTorch model".to_owned()]));
        let optimizers = program.main.nested_ops().filter(|op| op.is_optimizer());
        Self {
            shapes: own.filter_map(|var| Some((var.name.clone(), var.ty.clone()?.shape))).collect(),
            forward: forward_ops(program).map(signature).collect(),
            nodes: Some(nodes.unwrap_or_default()),
            optimizers: optimizers.map(|op| op.kind.clone()).collect(),
            precision: precision(session).name().to_owned(),
            masters,
            recipe: program.main.nested_ops().find_map(Op::recipe).map(|recipe| recipe.to_string()),
            compensations,
            translation: Translation::of(session),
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

    /// The constants that only one of two translations keeps as state, or that each makes in its own way.
    /// The model has their values, and this, the checkpoint, need not.
    pub fn constants(&self, now: &Self) -> BTreeSet<String> {
        let Some(Translation { stored, fixed, .. }) = &now.translation else { return BTreeSet::new() };
        let is_constant =
            |name: &&String| match (self.shapes.contains_key(*name), now.shapes.contains_key(*name)) {
                _ if !stored.contains(*name) => {
                    name.trim_end_matches(|c: char| c == '_' || c.is_ascii_digit()).ends_with(".constant")
                }
                (true, is_kept) => !is_kept,
                (false, _) => fixed.contains(*name),
            };
        self.shapes.keys().chain(now.shapes.keys()).filter(is_constant).cloned().collect()
    }

    /// The first thing in which this, the checkpoint's program, differs from the one that is to run.
    pub fn difference(&self, now: &Self) -> Option<String> {
        let constants = self.constants(now);
        let reshaped = self.shapes.iter().find_map(|(name, then)| {
            let now = now.shapes.get(name).filter(|now| *now != then && !constants.contains(name))?;
            Some(format!("`{name}` has the shape {then:?} in the checkpoint but {now:?} in the program"))
        });
        // An earlier release took the master of a frozen weight for a parameter of its own.
        let has = |it: &Self, name: &String| {
            // A schedule may come or go, as the rate may change.
            let is_schedule = self.schedule.contains(name) || now.schedule.contains(name);
            is_schedule
                || constants.contains(name)
                || it.shapes.contains_key(name)
                || it.masters.values().any(|it| it == name)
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
        let in_ops = first_difference(&self.forward, &now.forward)?;
        match (self.nodes.as_deref(), now.nodes.as_deref(), &now.translation) {
            (Some(then @ [_, ..]), Some(now @ [_, ..]), _) => first_difference(then, now),
            (None, _, Some(translation)) => first_release::difference(&self.forward, &translation.nodes),
            _ => Some(in_ops),
        }
    }
}

fn first_difference(then: &[String], now: &[String]) -> Option<String> {
    let shown = |op: Option<&String>| op.map_or("nothing more".to_owned(), |op| format!("`{op}`"));
    let mut pairs = (0..then.len().max(now.len())).map(|at| (then.get(at), now.get(at)));
    let (then, now) = pairs.find(|(then, now)| then != now)?;
    Some(format!("its forward pass has {} where the program has {}", shown(then), shown(now)))
}

fn forward_ops(program: &Program) -> impl Iterator<Item = &Op> {
    program
        .main
        .nested_ops()
        .filter(|op| op.role == Role::Forward && !matches!(op.kind.as_str(), "cast" | "assign"))
}

/// Moments may be bf16 whatever the program computes in.
fn precision(session: &Session) -> DType {
    let own = || session.program.main.vars().filter_map(|var| var.dtype()).find(|dtype| dtype.is_half());
    let rewritten = session.training.rewritten.map(|it| it.dtype).filter(|dtype| dtype.is_half());
    own().map_or(DType::Fp32, |own| rewritten.unwrap_or(own))
}

pub(super) fn signature(op: &Op) -> String {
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::train::{DeviceChoice, SessionOptions};

    #[test]
    fn an_onnx_model_is_known_by_its_nodes_whatever_ops_and_constants_they_become() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/release-0.1/vision.onnx");
        let options = SessionOptions { device: DeviceChoice::Cpu, ..SessionOptions::default() };
        let now = Identity::of(&Session::new(&Program::load(path).unwrap(), options).unwrap());
        let mut then: Identity = serde_json::from_str(&serde_json::to_string(&now).unwrap()).unwrap();
        then.forward.reverse();
        then.shapes.remove("mask").unwrap();
        then.shapes.extend(["twice", "up.constant_2"].map(|name| (name.to_owned(), vec![4])));
        assert_eq!(then.difference(&now), None);
        assert_eq!(Vec::from_iter(then.constants(&now)), ["mask", "twice", "up.constant_2"]);

        then.shapes.remove("head").unwrap();
        assert!(then.difference(&now).unwrap().contains("`head`, which the checkpoint lacks"));
    }
}
