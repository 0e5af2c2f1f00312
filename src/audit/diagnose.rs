//! Follows the damage in the worst batch back from the results to the op where it starts.

use super::distance::Distance;
use super::judged::Measure;
use super::measure::Examination;
use super::measurement::{Grade, Step};
use super::model::{Model, Value};
use super::reading::Reading;
use crate::ir::graph::{OpId, Use, ValueId};
use crate::ir::{DType, Role, VarKind};
use crate::ops::{self, Call, Form};

/// An op makes an error its own by multiplying it by this much.
const JUMP: f64 = 4.0;

/// Where the damage starts, and how. Ops and values are indices into the model.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Origin {
    /// Data or state that `op` reads is not finite.
    Given { op: usize, value: usize },
    /// The op's result is not finite in fp32.
    Reference { op: usize, value: usize },
    /// A value that the op writes, or reads through a cast, is too large.
    Overflow { op: usize, value: usize },
    /// The same, too small.
    Underflow { op: usize, value: usize },
    /// The op holds or reads a constant that half precision flushes or overflows.
    Constant { op: usize, constant: f64 },
    /// The op's result is rounded, and `shows` is the op whose result that spoils.
    Rounding { op: usize, value: usize, shows: usize },
    /// The op works in half precision on the way from state's old value to its new one, which is `value`.
    State { op: usize, value: usize },
    /// Errors grow past the tolerance at this op, with no jump.
    Accumulation { op: usize, value: usize },
}

pub(super) struct Case<'a> {
    pub model: &'a Model,
    pub exam: &'a Examination,
    pub step: &'a Step,
    /// What is to be explained, worst first.
    pub failures: Vec<Grade>,
    readings: &'a [Option<Reading>],
}

impl<'a> Case<'a> {
    pub fn new(model: &'a Model, exam: &'a Examination) -> Self {
        let (step, failures) = (&exam.measurement.steps[exam.worst.0], exam.measurement.failures());
        let readings = if failures.is_empty() { &exam.readings } else { &exam.worst.1 };
        Self { model, exam, step, failures, readings }
    }

    pub fn reading(&self, value: usize) -> Option<&'a Reading> {
        self.readings[value].as_ref()
    }

    /// Whether more than the gradient fails.
    pub fn fails_forward(&self) -> bool {
        self.failures.iter().any(|it| it.measure != Measure::Gradient)
    }

    pub fn origin(&self) -> Option<Origin> {
        let (failing, limit) = self.failing();
        if let Some(origin) = self.in_reference(&failing) {
            return Some(origin);
        }
        let behind = self.model.graph.ops_behind(failing.iter().copied().map(ValueId));
        let breaks: Vec<usize> =
            (0..behind.len()).filter(|&op| behind[op] && self.starts_break(op)).collect();
        // Where two infinities meet, neither is to blame alone, so the second round lets them pass.
        let harmful =
            |alone| breaks.iter().copied().find(|&op| self.does_harm(op, &failing, &behind, limit, alone));
        let Some(op) = harmful(true).or_else(|| harmful(false)) else {
            let state = self.failures.iter().filter(|it| it.measure == Measure::State);
            let frozen = state.filter_map(|it| it.value(&self.model.judged)).find_map(|value| {
                let path = self.half_update(value);
                let add = path.iter().find(|&&op| self.model.form(op) == Form::Add);
                Some(Origin::State { op: *add.or(path.first())?, value })
            });
            return frozen
                .or_else(|| Some(self.loss_of_precision(self.entry(*failing.first()?, limit)?, limit)));
        };
        Some(match self.overflowing(op) {
            Some(value) => match self.unfit_constant(op) {
                Some(constant) if constant.abs() > 1.0 => Origin::Constant { op, constant },
                _ => Origin::Overflow { op, value },
            },
            // A NaN from values in range, such as 0 / 0, comes of what was lost earlier.
            None => {
                let broken = self.model.writes(op).into_iter().find(|&value| self.is_broken(value))?;
                self.loss_of_precision(self.entry(broken, limit)?, limit)
            }
        })
    }

    /// The ops that round state on its way from its old value to `value`, its new one.
    pub fn half_update(&self, value: usize) -> Vec<usize> {
        let (graph, values) = (&self.model.graph, &self.model.values);
        let old = values.iter().position(|it| it.name == values[value].name).filter(|&old| old != value);
        let after = graph.walk_forward(old.map(ValueId), |_| true, |_| true);
        let between = graph.walk_back([ValueId(value)], |write| after.has(write.op), |_| true);
        let rounded =
            between.values.iter().map(|value| value.0).filter(|&value| self.exam.half_types[value].is_some());
        let is_on_the_way = |&op: &usize| between.has(OpId(op)) && self.half_precision(op).is_some();
        let mut ops =
            Vec::from_iter(rounded.filter_map(|value| self.model.writer(value)).filter(is_on_the_way));
        ops.sort_unstable();
        ops
    }

    /// Every op at which a value overflows, harmful or not, with that value.
    pub fn overflows(&self) -> impl Iterator<Item = (usize, usize)> {
        (0..self.model.nodes.len())
            .filter(|&op| self.starts_break(op))
            .filter_map(|op| Some((op, self.overflowing(op)?)))
    }

    /// The values that fail, worst first, and the error that they may have.
    fn failing(&self) -> (Vec<usize>, f64) {
        if self.fails_forward() {
            let values = self.failures.iter().filter_map(|it| it.value(&self.model.judged));
            return (values.collect(), self.exam.measurement.tolerance);
        }
        let is_finite = self.step.gradient().is_finite();
        let gradients = self.model.gradients.iter().copied().zip(&self.step.gradients);
        let mut blamed: Vec<(usize, &Distance)> =
            gradients.filter(|(_, it)| it.is_finite() == is_finite).collect();
        blamed.sort_by(|a, b| b.1.difference.total_cmp(&a.1.difference));
        // What a sensitive model does by itself is no damage to follow.
        let own = self.failures.first().map_or(0.0, |it| it.sensitivity.min(1.0));
        (
            blamed.into_iter().map(|(value, _)| value).collect(),
            own.max(self.exam.measurement.gradient_tolerance()),
        )
    }

    /// The start of an unbroken chain of values that are not finite in fp32 and end in a failing one.
    fn in_reference(&self, failing: &[usize]) -> Option<Origin> {
        if !self.step.parts.iter().any(|(_, it)| it.reference_broken) {
            return None;
        }
        let is_bad = |value: &usize| self.reading(*value).is_some_and(|it| it.reference_non_finite > 0.0);
        let ends = failing.iter().chain(&self.model.gradients).copied().filter(is_bad).map(ValueId);
        let chain = self.model.graph.walk_back(ends, |_| true, |read| is_bad(&read.value.0));
        let starts = chain.values.iter().map(|value| value.0);
        let starts = starts.filter(|&value| !self.model.sources(value).iter().any(is_bad));
        // A -inf that is given or constant is a mask, and only at fault if nothing else is.
        let is_mask = |value: usize| {
            let reading = self.reading(value);
            self.model.sources(value).is_empty() && reading.is_some_and(|it| !it.distance.reference_broken)
        };
        let is_data = |value: usize| self.model.values[value].kind == VarKind::Data;
        let value = starts.min_by_key(|&value| {
            (is_mask(value), self.model.writer(value).is_some(), !is_data(value), value)
        })?;
        Some(match self.model.writer(value) {
            Some(op) => self.rounded_on_export(op).unwrap_or(Origin::Reference { op, value }),
            None => Origin::Given { op: *self.model.readers(value).first()?, value },
        })
    }

    /// A model that was saved in half precision has its masks and epsilons rounded already, for fp32 too.
    fn rounded_on_export(&self, op: usize) -> Option<Origin> {
        let model = Some(self.model).filter(|model| model.came_in_half)?;
        if model.form(op) == Form::Constant {
            return Some(Origin::Constant { op, constant: f64::INFINITY });
        }
        let divisor =
            model.nodes[op].operands.get(1).filter(|_| model.nodes[op].op.kind == "elementwise_div")?;
        let is_guard = |op: usize| model.form(op).is_arithmetic();
        let behind = model.graph.walk_back(
            [ValueId(*divisor)],
            |_| true,
            |read| !is_guard(read.op.0) && !model.form(read.op.0).reduces(),
        );
        let is_zero =
            |&value: &usize| self.is_fixed(value) && self.reading(value).is_some_and(|it| it.peak == 0.0);
        let mut guards = behind.ops.iter().map(|op| op.0).filter(|&op| is_guard(op));
        guards
            .find(|&op| model.nodes[op].operands.iter().any(is_zero))
            .map(|op| Origin::Constant { op, constant: 0.0 })
    }

    /// Whether the value is a constant, or is stored as an ONNX model's constants and weights alike are.
    fn is_fixed(&self, value: usize) -> bool {
        let Value { is_constant, kind, .. } = self.model.values[value];
        is_constant || kind == VarKind::Param && self.model.writer(value).is_none()
    }

    fn half_precision(&self, op: usize) -> Option<DType> {
        self.exam.rewrite.half_precision(op)
    }

    fn is_broken(&self, value: usize) -> bool {
        let shows = |value: usize| self.reading(value).is_some_and(|it| it.new_non_finite > 0.0);
        // What a closed block writes has no reading, nor has a tensor array. It passes on what goes into it.
        let is_opaque =
            |op: usize| ops::find(&self.model.nodes[op].op.kind).is_none_or(|def| def.lowering.is_none());
        let passes_on = self.reading(value).is_none() && self.model.writer(value).is_some_and(is_opaque);
        shows(value) || passes_on && self.model.sources(value).into_iter().any(shows)
    }

    /// Relative; for integers, the share that differs.
    pub fn error(&self, value: usize) -> f64 {
        // What is not finite in fp32 too, such as a mask, is no damage.
        let counts = |it: &&Reading| !it.distance.reference_broken;
        let error =
            |it: &Reading| if self.model.values[value].is_float { it.error() } else { it.distance.share() };
        self.reading(value).filter(counts).map_or(0.0, error)
    }

    /// Whether the op is the first on its path to see or make an infinity or a NaN that fp32 does not have.
    fn starts_break(&self, op: usize) -> bool {
        let writes_broken = self.model.writes(op).iter().any(|&value| self.is_broken(value));
        !self.model.reads(op).iter().any(|&value| self.is_broken(value))
            && (writes_broken || self.overflowing_operand(op).is_some())
    }

    fn overflowing_operand(&self, op: usize) -> Option<usize> {
        self.half_precision(op)?;
        let overflows = |value: &usize| self.reading(*value).is_some_and(Reading::overflows_when_cast);
        self.model.nodes[op].operands.iter().copied().find(overflows)
    }

    /// The operand or result whose fp32 range explains an infinity.
    fn overflowing(&self, op: usize) -> Option<usize> {
        // The rewrite's value is a little off, so it may pass the limit where fp32's only comes close.
        const NEAR: f64 = 0.8;
        let limit = self.half_precision(op).unwrap_or(DType::Fp32).format_or_fp32().largest();
        let too_large = |value: &usize| {
            self.is_broken(*value) && self.reading(*value).is_some_and(|it| it.scaled_peak >= NEAR * limit)
        };
        self.overflowing_operand(op).or_else(|| self.model.writes(op).into_iter().find(too_large))
    }

    /// Whether the op's infinities reach a failing value, or spoil the finite results in which they end.
    fn does_harm(&self, op: usize, failing: &[usize], behind: &[bool], limit: f64, alone: bool) -> bool {
        let (graph, is_broken) = (&self.model.graph, |used: Use| self.is_broken(used.value.0));
        let spread = graph.walk_forward([OpId(op)], |read| behind[read.op.0], is_broken);
        // With `alone`, an op is not this one's victim if the infinities of another reach it too.
        let reads = spread.ops.iter().flat_map(|&op| graph.reads(op));
        let foreign = reads.filter(|read| alone && is_broken(*read) && !spread.has(read.value));
        let shared =
            graph.walk_forward(foreign.map(|read| read.value), |read| spread.has(read.op), is_broken);
        spread.ops.iter().filter(|&&op| !shared.has(op)).any(|&op| {
            let finite = graph.reads(op).into_iter().filter(|read| !is_broken(*read));
            let inherited = finite.map(|read| self.error(read.value.0)).fold(0.0, f64::max);
            graph.writes(op).into_iter().any(|write| match is_broken(write) {
                true => failing.contains(&write.value.0),
                false => self.error(write.value.0) > (limit / 2.0).max(JUMP * inherited),
            })
        })
    }

    /// Walks back through damaged values to the first, and returns it with its writer.
    fn entry(&self, mut value: usize, limit: f64) -> Option<(usize, usize)> {
        loop {
            let op = self.model.writer(value)?;
            let computed = self.model.reads(op).into_iter().filter(|&read| self.model.writer(read).is_some());
            match computed.max_by(|&a, &b| self.error(a).total_cmp(&self.error(b))) {
                Some(read) if self.error(read) > limit / 2.0 => value = read,
                _ => return Some((op, value)),
            }
        }
    }

    /// Explains finite damage that first shows in `value`, which `shows` writes.
    fn loss_of_precision(&self, (shows, value): (usize, usize), limit: f64) -> Origin {
        let reads = self.model.reads(shows);
        let writers = reads.iter().filter_map(|&read| self.model.writer(read));
        let (rounder, rounded) = self.rounding_behind(shows).unwrap_or((shows, value));
        // An epsilon that has become zero may pass through other ops before anything is divided by it.
        let is_flushed = |read: Use| self.reading(read.value.0).is_some_and(|it| it.is_partly_flushed);
        let flushed = self.model.graph.walk_back([OpId(shows)], |_| true, is_flushed).ops;
        let flushed = flushed.iter().map(|op| op.0).filter(|_| self.is_broken(value));
        for op in writers.chain([rounder, shows]).chain(flushed) {
            if let Some(constant) = self.unfit_constant(op).filter(|constant| constant.abs() < 1.0) {
                return Origin::Constant { op, constant };
            }
        }
        let underflows = |candidate: &usize| {
            self.reading(*candidate).is_some_and(|it| {
                it.underflow_error() > limit / JUMP || it.is_partly_flushed && self.is_broken(value)
            })
        };
        if let Some(value) = reads.iter().copied().chain([value]).find(underflows) {
            let writer = self.model.writer(value).filter(|&op| self.half_precision(op).is_some());
            return Origin::Underflow { op: writer.unwrap_or(shows), value };
        }
        let inherited = reads.iter().map(|&read| self.error(read)).fold(0.0, f64::max);
        // A value that fails with little error fails once centred, or as a choice: one rounding is enough for that.
        if (limit / 2.0..JUMP * inherited).contains(&self.error(value)) {
            return Origin::Accumulation { op: shows, value };
        }
        Origin::Rounding { op: rounder, value: rounded, shows }
    }

    /// The op whose rounding gave `shows` the input with the largest absolute error, and what it rounded.
    fn rounding_behind(&self, shows: usize) -> Option<(usize, usize)> {
        let absolute = |value: usize| self.reading(value).map_or(0.0, Reading::absolute_error);
        let noisiest = |op: usize| {
            let reads = self.model.reads(op).into_iter().filter(|&read| absolute(read) > 0.0);
            reads.max_by(|&a, &b| absolute(a).total_cmp(&absolute(b)))
        };
        let (mut reader, mut value) = (shows, noisiest(shows)?);
        while let Some(op) = self.model.writer(value) {
            let call = ops::describe(&self.model.nodes[op].op).filter(|call| call.op.kind == "scale");
            let gain = call.map_or(1.0, |call| call.float("scale").abs().min(1.0));
            match noisiest(op).filter(|&read| JUMP * gain * absolute(read) > absolute(value)) {
                Some(read) => (reader, value) = (op, read),
                None => return Some((op, value)),
            }
        }
        Some((reader, value))
    }

    /// A constant that the op, running in half precision, turns into zero or infinity.
    fn unfit_constant(&self, op: usize) -> Option<f64> {
        let (half, node) = (self.half_precision(op)?, &self.model.nodes[op]);
        let def = ops::find(&node.op.kind).filter(|_| node.op.role != Role::Backward)?;
        let touched = node.operands.iter().copied().chain(self.model.writes(op));
        let is_layer = self.model.is_layer(op);
        let fixed = touched
            .filter(|&value| self.model.values[value].is_constant || !is_layer && self.is_fixed(value));
        let peaks = fixed.filter_map(|value| self.reading(value)).map(|it| it.peak);
        let mut constants = (def.constants)(&Call { op: &node.op, def }).into_iter().chain(peaks);
        constants.find(|&it| {
            it != 0.0 && it.is_finite() && (half.round(it) == 0.0 || half.round(it).is_infinite())
        })
    }
}

impl Origin {
    pub fn op(self) -> usize {
        match self {
            Self::Given { op, .. }
            | Self::Reference { op, .. }
            | Self::Overflow { op, .. }
            | Self::Underflow { op, .. }
            | Self::Constant { op, .. }
            | Self::Rounding { op, .. }
            | Self::State { op, .. }
            | Self::Accumulation { op, .. } => op,
        }
    }

    /// The same, of another op and value.
    pub fn moved(mut self, to_op: impl Fn(usize) -> usize, to_value: impl Fn(usize) -> usize) -> Self {
        match &mut self {
            Self::Given { op, value }
            | Self::Reference { op, value }
            | Self::Overflow { op, value }
            | Self::Underflow { op, value }
            | Self::State { op, value }
            | Self::Accumulation { op, value } => (*op, *value) = (to_op(*op), to_value(*value)),
            Self::Rounding { op, value, shows } => {
                (*op, *value, *shows) = (to_op(*op), to_value(*value), to_op(*shows))
            }
            Self::Constant { op, .. } => *op = to_op(*op),
        }
        self
    }

    /// The value whose range tells the story.
    pub fn value(self) -> Option<usize> {
        match self {
            Self::Given { value, .. }
            | Self::Reference { value, .. }
            | Self::Overflow { value, .. }
            | Self::Underflow { value, .. }
            | Self::Rounding { value, .. }
            | Self::State { value, .. }
            | Self::Accumulation { value, .. } => Some(value),
            Self::Constant { .. } => None,
        }
    }
}
