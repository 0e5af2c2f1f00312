//! Which values a data variable may hold, found by following it to the ops that use it.

use std::collections::{HashMap, HashSet};

use crate::ir::graph::{DefUse, Use, ValueId};
use crate::ir::{Block, Op, VarKind};
use crate::ops::{self, Call};

/// What the program asks of one data variable.
#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Domain {
    /// One for each op that indexes with it.
    pub ranges: Vec<IndexRange>,
    pub floats: Floats,
}

/// Indices must lie in `0..limit`.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct IndexRange {
    pub limit: usize,
    /// A value outside the range that the op passes over.
    pub ignored: Option<i64>,
    /// What is indexed, such as "classes of `logits`".
    pub of: String,
    /// Every element reaches the op unchanged, so any one outside the range is an error.
    pub binding: bool,
}

/// The floating values that give the program a finite, meaningful loss.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(crate) enum Floats {
    #[default]
    Any,
    Positive,
    /// 0 or 1.
    Binary,
    /// Shares that add up to 1 along this axis, which counts from the end if negative.
    Distribution(i64),
}

/// Ops whose output holds every element of their input.
const KEEP_ALL: &[&str] = &[
    "assign",
    "cast",
    "concat",
    "expand_v2",
    "flatten_contiguous_range",
    "reshape2",
    "squeeze2",
    "stack",
    "tile",
    "transpose2",
    "unsqueeze2",
];

/// Ops whose output holds some of the elements of their input, or ones near them.
const KEEP_SOME: &[&str] =
    &["clip", "elementwise_add", "elementwise_mul", "gather", "slice", "split", "strided_slice", "where"];

/// The domain of every data variable that `block` reads. Its temporaries must be declared.
pub(crate) fn domains(block: &Block) -> HashMap<String, Domain> {
    let graph = DefUse::of(block);
    let is_fed = |value: &ValueId| {
        graph.writer(*value).is_none()
            && block.var(graph.name(*value)).is_some_and(|var| var.kind == VarKind::Data)
    };
    let traced = |value| (graph.name(value).to_owned(), trace(block, &graph, value));
    graph.values().filter(is_fed).map(traced).collect()
}

fn trace(block: &Block, graph: &DefUse, start: ValueId) -> Domain {
    let mut domain = Domain::default();
    let mut seen = HashSet::new();
    let mut pending = vec![(start, true)];
    while let Some((value, binding)) = pending.pop() {
        if !seen.insert((value, binding)) {
            continue;
        }
        for Use { op: id, slot, .. } in graph.readers(value) {
            let op = &block.ops[id.0];
            let Some(call) = ops::find(&op.kind).map(|def| Call { op, def }) else { continue };
            if let Some(range) = index_range(block, call, slot) {
                domain.ranges.push(IndexRange { binding: binding && range.binding, ..range });
            } else if let Some(floats) = float_domain(call, slot) {
                domain.floats = floats;
            } else if let Some(keeps_all) = passes_on(op, slot) {
                let results = graph.writes(id).into_iter().filter(|write| write.slot != "XShape");
                // Sums of floats leave the data behind at once; those of ids, such as offsets, do not.
                let follows = |write: &Use| keeps_all || !is_float(block, graph.name(write.value));
                pending.extend(results.filter(follows).map(|write| (write.value, binding && keeps_all)));
            }
        }
    }
    domain
}

fn is_float(block: &Block, name: &str) -> bool {
    block.ty(name).is_some_and(|ty| ty.dtype.is_float())
}

/// Whether the op hands on all (`true`) or some of the elements in `slot`.
fn passes_on(op: &Op, slot: &str) -> Option<bool> {
    let kind = op.kind.as_str();
    let handed_on = KEEP_ALL.contains(&kind) || KEEP_SOME.contains(&kind);
    (handed_on && matches!(slot, "X" | "Y" | "Input")).then(|| KEEP_ALL.contains(&kind))
}

fn index_range(block: &Block, call: Call, slot: &str) -> Option<IndexRange> {
    let along = |table: &str, axis: i64, what: &str| {
        let name = call.op.inputs.first(table)?;
        let shape = &block.ty(name)?.shape;
        let size = *shape.get(axis.checked_rem_euclid(shape.len() as i64)? as usize)?;
        let (limit, of) = (usize::try_from(size).ok()?, format!("{what} of `{name}`"));
        Some(IndexRange { limit, ignored: None, of, binding: true })
    };
    match (call.op.kind.as_str(), slot) {
        ("lookup_table_v2", "Ids") => along("W", 0, "rows"),
        ("softmax_with_cross_entropy", "Label") if !call.flag("soft_label") => Some(IndexRange {
            ignored: Some(call.int("ignore_index")),
            ..along("Logits", call.int("axis"), "classes")?
        }),
        ("gather", "Index") => along("X", call.int("axis"), "entries"),
        _ => None,
    }
}

fn float_domain(call: Call, slot: &str) -> Option<Floats> {
    match (call.op.kind.as_str(), slot) {
        ("softmax_with_cross_entropy", "Label") => Some(Floats::Distribution(call.int("axis"))),
        ("sigmoid_cross_entropy_with_logits", "Label") => Some(Floats::Binary),
        ("log" | "sqrt" | "rsqrt" | "pow", "X") | ("elementwise_div", "Y") => Some(Floats::Positive),
        _ => None,
    }
}
