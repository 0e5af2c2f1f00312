//! What a policy can keep in fp32, and which of that plays the same part in repeated blocks.

use indexmap::IndexMap;

use crate::audit::measure::Examination;
use crate::audit::model::{Model, Subject, Value};
use crate::audit::report::HEADROOM;
use crate::ir::{DType, Dialect, Op, Role, VarKind};
use crate::ops::{self, Infer};
use crate::passes::Reason;

/// Values of one part that are this close are of a size.
const ALIKE: f64 = 2.0;
/// A part with at most this share of the FLOPs or of the weights is not worth a risk.
pub(super) const NEGLIGIBLE: f64 = 0.01;

/// An ONNX node, or else one forward op. Gradients follow it.
#[derive(Default)]
pub(super) struct Unit {
    /// The pattern that selects it alone.
    pub name: String,
    pub ops: Vec<usize>,
    /// Some for a matmul, a convolution or an attention.
    pub flops: Option<f64>,
    /// It runs in half precision, or may come to once its neighbours move.
    pub may_be_half: bool,
    /// The largest magnitude that it reads or writes.
    peak: f64,
    /// The same of the values that half precision rounds.
    half_peak: f64,
}

pub(super) struct Units {
    pub all: Vec<Unit>,
    /// Those that may be half, in groups that play the same part.
    pub parts: Vec<Vec<usize>>,
    /// Above this, a value leaves too little room for other batches.
    limit: f64,
}

/// The furthest that a value's sources have come.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Source {
    Weights,
    Data,
    Layer,
}

impl Unit {
    pub fn last_op(&self) -> usize {
        self.ops[self.ops.len() - 1]
    }
}

impl Units {
    pub fn of(subject: &Subject, exam: &Examination) -> Self {
        let model = &subject.model;
        let sized = ops::types_at(&subject.reference.main, 1);
        let types = |name: &str| sized.get(name).or(subject.reference.main.ty(name));
        let mut units: IndexMap<&str, Unit> = IndexMap::new();
        for (index, decision) in exam.rewrite.report.decisions.iter().enumerate() {
            if decision.role == Role::Backward || !subject.own_outputs.contains(&decision.output) {
                continue;
            }
            let name = decision.node.as_deref().filter(|name| !name.is_empty()).unwrap_or(&decision.output);
            let unit = units.entry(name).or_insert_with(|| Unit { name: name.to_owned(), ..Unit::default() });
            let node = &model.nodes[index];
            unit.ops.push(index);
            if let Some((call, count)) = ops::describe(&node.op).and_then(|it| Some((it, it.def.flops?))) {
                *unit.flops.get_or_insert(0.0) += count(&Infer::new(call, &types), 1).unwrap_or(0.0);
            }
            if decision.precision.is_some_and(DType::is_half) || decision.reason == Reason::FewestBytes {
                unit.may_be_half = true;
                for &value in node.operands.iter().chain(&model.writes(index)) {
                    let reading = exam.readings[value].as_ref().filter(|_| model.values[value].is_float);
                    let peak = reading.map_or(0.0, |reading| reading.peak);
                    unit.peak = unit.peak.max(peak);
                    unit.half_peak = unit.half_peak.max(exam.half_types[value].map_or(0.0, |_| peak));
                }
            }
        }
        let all = Vec::from_iter(units.into_values());
        let mut parts: IndexMap<String, Vec<usize>> = IndexMap::new();
        for (index, unit) in all.iter().enumerate().filter(|(_, unit)| unit.may_be_half) {
            parts.entry(part(subject, unit)).or_default().push(index);
        }
        let dtype = exam.rewrite.report.dtype;
        let limit = dtype.format_or_fp32().largest() / if dtype.has_short_range() { HEADROOM } else { 1.0 };
        Self { all, parts: parts.into_values().collect(), limit }
    }

    /// The members of a part that stay in fp32 whatever the measured error, since other batches may overflow them.
    ///
    /// What comes near the limit in one block may do so in any, on inputs that set that block off. A part that
    /// costs next to no FLOPs is therefore kept in all blocks, and any other in all but those where it is quietest.
    pub fn at_risk(&self, part: &[usize]) -> Vec<usize> {
        let members = || part.iter().map(|&unit| &self.all[unit]);
        // A mask that stays in fp32 is large, but says nothing of other blocks.
        let spreads = members().any(|unit| unit.half_peak > self.limit);
        let quietest = members().map(|unit| unit.peak).fold(f64::INFINITY, f64::min);
        let is_cheap = self.are_negligible(part);
        let is_at_risk =
            |unit: &Unit| unit.peak > self.limit || spreads && (is_cheap || unit.peak > ALIKE * quietest);
        part.iter().copied().filter(|&unit| is_at_risk(&self.all[unit])).collect()
    }

    /// Whether some value in half precision leaves too little room for other batches.
    pub fn come_near_limit(&self) -> bool {
        self.all.iter().any(|unit| unit.half_peak > self.limit)
    }

    /// The matmuls that read floating data before any other does, if they cost next to nothing.
    ///
    /// Their error is the one that depends most on the batch: a filter that rejects a tone or an offset still passes
    /// the rounding of it, and a norm then magnifies that.
    pub fn first_layer(&self, model: &Model) -> Vec<usize> {
        let source = |value: &Value| if value.kind == VarKind::Data { Source::Data } else { Source::Weights };
        let (mut sources, mut first) = (Vec::from_iter(model.values.iter().map(source)), Vec::new());
        for (index, unit) in self.all.iter().enumerate() {
            for &op in &unit.ops {
                let node = &model.nodes[op];
                let mut source = node.operands.iter().map(|&it| sources[it]).max().unwrap_or(Source::Weights);
                if ops::describe(&node.op).is_some_and(|call| call.def.flops.is_some()) {
                    first.extend((source == Source::Data && unit.may_be_half).then_some(index));
                    source = Source::Layer;
                }
                model.writes(op).into_iter().for_each(|value| sources[value] = source);
            }
        }
        if self.are_negligible(&first) { first } else { Vec::new() }
    }

    pub fn flops(&self, units: &[usize]) -> f64 {
        units.iter().filter_map(|&unit| self.all[unit].flops).sum()
    }

    pub fn are_negligible(&self, units: &[usize]) -> bool {
        self.flops(units) <= NEGLIGIBLE * self.all.iter().filter_map(|unit| unit.flops).sum::<f64>()
    }
}

/// What units have in common if they play the same part: their type, and their module but for its indices.
/// Where the file names no modules, the ops that come next stand in for that. So they do for Paddle, whose paths
/// number a block's layers as they do the blocks (`Block_1.Linear_2`), or are scopes of any size.
fn part(subject: &Subject, unit: &Unit) -> String {
    let model = &subject.model;
    let op = &model.nodes[unit.last_op()].op;
    let mut key = vec![kind(op).to_owned()];
    match op.module().filter(|_| !op.is_from(Dialect::Paddle)) {
        Some(module) => key.push(any_index(module)),
        None => {
            let next = readers(model, &[unit.last_op()]);
            let after = readers(model, &next);
            key.extend([next, after].map(|ops| ops.iter().map(|&op| kind(&model.nodes[op].op)).collect()));
        }
    }
    if unit.flops.is_some() {
        let operands = unit.ops.iter().flat_map(|&op| &model.nodes[op].operands);
        let types = operands.filter_map(|&value| subject.reference.main.ty(&model.values[value].name));
        key.extend(types.map(ToString::to_string));
    }
    key.join(" ")
}

fn readers(model: &Model, ops: &[usize]) -> Vec<usize> {
    let values = ops.iter().flat_map(|&op| model.writes(op));
    let readers = values.flat_map(|value| model.readers(value));
    readers.filter(|&op| model.nodes[op].op.role != Role::Backward).collect()
}

/// The op's type in its own file.
pub(super) fn kind(op: &Op) -> &str {
    op.node_type.as_deref().unwrap_or(&op.kind)
}

/// `block.*.wi_0` for `block.11.wi_0`. A path with no such index may count in its names, as `Block_3.Linear` does.
pub(super) fn any_index(path: &str) -> String {
    let is_index = |name: &str| name.parse::<u64>().is_ok();
    if !path.split('.').any(is_index) {
        return any_number(path);
    }
    Vec::from_iter(path.split('.').map(|name| if is_index(name) { "*" } else { name })).join(".")
}

/// `linear_*.tmp_*` for `linear_12.tmp_0`.
pub(super) fn any_number(name: &str) -> String {
    let mut glob = Vec::from_iter(name.chars().map(|it| if it.is_ascii_digit() { '*' } else { it }));
    glob.dedup_by(|a, b| *a == '*' && *b == '*');
    String::from_iter(glob)
}
