//! The definitions, against Paddle's registry and its gradient makers.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use serde_json::Value;

use super::table::{STORED, attr, cases, lines, report};
use crate::ir::{Attr, Op, Slots};
use crate::ops::{self, Call, OpDef, Slot};

/// By name: whether the slot is a list, and whether Paddle lets it be empty.
type PaddleSlots = BTreeMap<String, (bool, bool)>;

#[derive(Deserialize)]
struct Entry {
    op: String,
    inputs: PaddleSlots,
    outputs: PaddleSlots,
    /// Type and default.
    attrs: BTreeMap<String, (String, Value)>,
    extras: BTreeMap<String, Value>,
}

fn entries() -> Vec<Entry> {
    lines(STORED.as_ref(), "registry.jsonl")
}

fn paddle_type(value: &Attr) -> &'static str {
    match value {
        Attr::Bool(_) => "BOOLEAN",
        Attr::Int(_) | Attr::DType(_) => "INT",
        Attr::Long(_) => "LONG",
        Attr::Float(_) => "FLOAT",
        Attr::Str(_) => "STRING",
        Attr::Ints(_) => "INTS",
        Attr::Longs(_) => "LONGS",
        Attr::Floats(_) => "FLOATS",
        Attr::Doubles(_) => "FLOAT64S",
        Attr::Strs(_) => "STRINGS",
        Attr::Scalars(_) => "SCALARS",
        Attr::Block(_) => "BLOCK",
        other => panic!("no op of Paddle's has an attribute like {other}"),
    }
}

/// We may leave out only optional inputs, which make an op dynamic.
fn slot_faults(ours: &[Slot], theirs: &PaddleSlots, may_lack: bool) -> Vec<String> {
    let mut faults = Vec::new();
    // Paddle 3 added these to Adam.
    for slot in ours.iter().filter(|slot| !slot.name.starts_with("Moment2Max")) {
        match theirs.get(&slot.name) {
            Some(&(list, optional)) if list == slot.list && (optional || !slot.optional || slot.side) => {}
            other => faults.push(format!("{slot:?} is {other:?} in Paddle")),
        }
    }
    let lacking = theirs.iter().filter(|(name, _)| ours.iter().all(|slot| slot.name != **name));
    faults.extend(
        lacking.filter(|(_, (_, optional))| !(*optional && may_lack)).map(|(name, _)| format!("no {name}")),
    );
    faults
}

fn attr_faults(def: &OpDef, entry: &Entry) -> Vec<String> {
    let mut faults = Vec::new();
    for (name, ours) in &def.attrs {
        let agrees = |(ty, default): &(String, Value)| {
            ty == paddle_type(ours)
                && (default.is_null() || attr(default).converted_like(ours).as_ref() == Some(ours))
        };
        if !entry.attrs.get(*name).is_some_and(agrees) {
            faults.push(format!("{name} = {ours} is {:?} in Paddle", entry.attrs.get(*name)));
        }
    }
    let lacking = entry.attrs.keys().filter(|name| def.default_attr(name).is_none());
    faults.extend(lacking.map(|name| format!("no attribute {name}")));
    let op = entry.extras.iter().fold(Op::new(&def.name), |op, (name, value)| op.attr(name, attr(value)));
    faults.extend(Call { op: &op, def }.check_attrs_honoured().err());
    faults
}

#[test]
fn slots_and_attributes_are_paddles() {
    let mut failures = Vec::new();
    for entry in entries() {
        let def = ops::find(&entry.op).unwrap();
        let mut faults = attr_faults(def, &entry);
        // Paddle's own programs leave slots of a `conditional_block` empty that its registry calls required.
        if def.lowering.is_some() {
            faults.extend(slot_faults(&def.inputs, &entry.inputs, true));
            faults.extend(slot_faults(&def.outputs, &entry.outputs, false));
        }
        failures.extend(faults.iter().map(|fault| format!("{}: {fault}", entry.op)));
    }
    report(&failures);
}

#[test]
fn backward_ops_have_paddles_types_and_slots() {
    let filled =
        |slots: &Slots| Vec::from_iter(BTreeSet::from_iter(slots.entries().map(|(slot, _)| slot.to_owned())));
    for case in cases().iter().filter(|case| case.backward.is_some()) {
        let ours = case
            .backward_ops()
            .iter()
            .map(|op| (op.kind.clone(), filled(&op.inputs), filled(&op.outputs)))
            .collect();
        assert_eq!(Some(ours), case.backward, "{}", case.title());
    }
}

#[test]
fn every_op_has_every_piece() {
    let (cases, entries, mut failures) = (cases(), entries(), Vec::new());
    for def in ops::builtin().into_iter().flat_map(OpDef::with_grad_op) {
        let name = def.forward.as_ref().unwrap_or(&def.name);
        let mut own = cases.iter().filter(|case| case.op == *name);
        // Paddle cannot run collectives in one process, so `tests/it/parallel` has their cases.
        let planned = name == "conditional_block" || name.starts_with("c_");
        // Only Paddle's builds for CUDA register it.
        let is_registered = entries.iter().any(|entry| entry.op == *name) || name == "c_gen_nccl_id";
        // The table feeds every input as data, and the bounds of a range must be known beforehand.
        // Nothing outside draws the same random numbers, so `tests/it/narrow` holds a rounding to its statistics.
        let tested_in_programs =
            planned || ["range", "linspace", "stochastic_round"].contains(&name.as_str());
        let differentiable = def.gradient.is_some() || def.forward.is_some();
        let pieces = [
            ("a lowering", def.lowering.is_some() || planned),
            ("a summary", def.summary.ends_with('.')),
            ("an entry in Paddle's registry", is_registered || !def.is_in_paddle2),
            ("a case", own.clone().any(|case| case.smooth) || tested_in_programs),
            (
                "a case with gradients",
                !differentiable || own.any(|case| case.smooth && !case.grads.is_empty()),
            ),
        ];
        failures.extend(
            pieces.iter().filter(|(_, has)| !has).map(|(piece, _)| format!("{} lacks {piece}", def.name)),
        );
    }
    report(&failures);
}
