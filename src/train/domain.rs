//! Which values a data variable may hold, found by following it to the ops that use it.

use std::collections::HashMap;

use crate::ir::graph::{DefUse, Use, ValueId};
use crate::ir::{Block, VarKind};
use crate::ops::{self, Form, Holds, Labels, Usage};

/// What the program asks of one data variable.
#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Domain {
    /// One for each op that indexes with it.
    pub ranges: Vec<IndexRange>,
    pub floats: Floats,
    /// If it holds lengths, one that fits: that of the shortest axis they are of, or 1 if that is open.
    pub length: Option<usize>,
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
    let call = |used: Use| ops::describe(&block.ops[used.op.0]);
    let form = |used: Use| call(used).map_or(Form::Other, |call| call.form());
    let is_data = |read: Use| call(read).is_some_and(|call| call.holds(read.slot) == Holds::Data);
    let keeps_all = |used: Use| matches!(form(used), Form::Copy | Form::Cast);
    let is_result = |write: Use| write.slot != "XShape";
    let unchanged = graph.walk_forward([start], |read| is_data(read) && keeps_all(read), is_result);
    // Sums of floats leave the data behind at once; those of ids, such as offsets, do not.
    let near = graph.walk_forward(
        [start],
        |read| is_data(read) && (form(read).moves() || form(read).is_arithmetic()),
        |write| is_result(write) && (keeps_all(write) || !is_float(block, graph.name(write.value))),
    );

    let mut domain = Domain::default();
    for read in near.values.iter().flat_map(|&value| graph.readers(value)) {
        let Some(call) = call(read) else { continue };
        let range = |table: &str, axis: i64, what: &str, ignored: Option<i64>| {
            let name = call.op.inputs.first(table)?;
            let shape = &block.ty(name)?.shape;
            let size = *shape.get(axis.checked_rem_euclid(shape.len() as i64)? as usize)?;
            let (limit, of) = (usize::try_from(size).ok()?, format!("{what} of `{name}`"));
            Some(IndexRange { limit, ignored, of, binding: unchanged.has(read.value) })
        };
        match call.usage(read.slot) {
            Some(Usage::Index { table, axis }) => {
                domain.ranges.extend(range(table, axis, if table == "W" { "rows" } else { "entries" }, None));
            }
            Some(Usage::Label { logits, labels }) => match labels {
                Labels::Classes(axis) => {
                    domain.ranges.extend(range(logits, axis, "classes", Some(call.int("ignore_index"))));
                }
                Labels::Distribution(axis) => domain.floats = Floats::Distribution(axis),
                Labels::Binary => domain.floats = Floats::Binary,
            },
            Some(Usage::Positive | Usage::Probability) => domain.floats = Floats::Positive,
            Some(Usage::Length { table, axis }) => {
                let size =
                    call.op.inputs.first(table).and_then(|name| block.ty(name)?.shape.get(axis).copied());
                let size = size.and_then(|size| usize::try_from(size).ok()).unwrap_or(1);
                domain.length = Some(domain.length.map_or(size, |other| other.min(size)));
            }
            Some(Usage::Exact | Usage::Angle) | None => {}
        }
    }
    domain
}

fn is_float(block: &Block, name: &str) -> bool {
    block.ty(name).is_some_and(|ty| ty.dtype.is_float())
}
