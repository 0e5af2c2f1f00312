//! Switches off dropout that is spelled as several ops, which have no `is_test` to set.
//!
//! Uniform numbers are followed through the arithmetic that uses them. That is dropout if it ends in a tensor that
//! is, by chance, either `x / keep` or 0, or in one of Paddle's two other forms, and if nothing else reads the mask.
//! A mask that is not made up for may be the point of the model, so it stays.

use std::collections::{BTreeMap, BTreeSet};

use super::edit::{cast, copy, scale};
use crate::collections::{HashMap, HashSet};
use crate::ir::graph::{DefUse, OpId, ValueId};
use crate::ir::{Block, Op, Program};
use crate::ops::{self, Call, Form};
use crate::verify::declare_temporaries;

/// Constants are stored in fp32, and people write 1.4286 for 1 / 0.7.
const TOLERANCE: f64 = 1e-4;
/// How many ops may lie between a constant, or the tensor that is dropped, and its use.
const DEPTH: usize = 8;
/// What SELU tends to, and alpha dropout puts in place of an element.
const SATURATION: f64 = -1.758_099_340_847_376_6;

/// Replaces each such dropout by what it is in evaluation. `results` are read from outside the program.
pub(super) fn switch_off(program: &mut Program, results: &HashSet<String>) {
    if !program.main.ops.iter().any(is_draw) {
        return;
    }
    // A fault in the program is reported when it runs.
    declare_temporaries(program).ok();
    let block = &mut program.main;
    let mut search =
        Search { block, graph: DefUse::of(block), results, edits: Edits::new(), inputs: HashSet::default() };
    for (index, _) in block.ops.iter().enumerate().filter(|(_, op)| is_draw(op)) {
        let edits = search.dropouts_of(OpId(index)).unwrap_or_default();
        search.inputs.extend(edits.values().flatten().flat_map(|op| op.inputs.names()).map(str::to_owned));
        search.edits.extend(edits);
    }
    let mut edits = search.edits;
    let ops = std::mem::take(&mut block.ops).into_iter().enumerate();
    block.ops = ops.flat_map(|(index, op)| edits.remove(&OpId(index)).unwrap_or_else(|| vec![op])).collect();
}

fn is_draw(op: &Op) -> bool {
    op.kind == "uniform_random"
}

/// The ops that take the place of each op.
type Edits = BTreeMap<OpId, Vec<Op>>;

struct Search<'a> {
    block: &'a Block,
    graph: DefUse<'a>,
    results: &'a HashSet<String>,
    edits: Edits,
    /// What the new ops read.
    inputs: HashSet<String>,
}

/// What is known of one tensor of uniform numbers.
struct Draw {
    op: OpId,
    /// The tensors whose shapes give it its own.
    measured: Vec<ValueId>,
    /// The chance of the first outcome, once an op has made two outcomes of the numbers.
    chance: Option<f64>,
    terms: HashMap<ValueId, Term>,
}

impl Search<'_> {
    /// `None` if the numbers have any other use.
    fn dropouts_of(&self, op: OpId) -> Option<Edits> {
        let call = self.call(op).filter(|call| call.int("diag_num") == 0)?;
        let (low, high) = (call.float("min"), call.float("max"));
        let mut draw = Draw { op, measured: self.measured_by(op), chance: None, terms: HashMap::default() };
        let (mut edits, mut pending) = (Edits::new(), BTreeSet::from([op]));
        while let Some(id) = pending.pop_first() {
            let call = self.call(id).filter(|_| !self.edits.contains_key(&id))?;
            let out = self.graph.writes(id).first()?.value;
            let term = match id == op {
                true => {
                    Term { source: Source::Uniform, outcomes: [Line { slope: high - low, offset: low }; 2] }
                }
                false => {
                    let mut chance = draw.chance;
                    let term = self.apply(id, &|value| Some(self.term(&draw, value)), &mut chance)?;
                    draw.chance = chance;
                    term
                }
            };
            if let Some((x, factor)) = self.in_evaluation(&draw, id, term) {
                edits.insert(id, self.replacement(&draw, id, x, factor)?);
                continue;
            }
            let (name, readers) = (self.graph.name(out), self.graph.readers(out));
            let is_local = self.block.var(name).is_some_and(|var| !var.is_persistable())
                && !self.results.contains(name)
                && !self.inputs.contains(name);
            // The rewrite makes copies for the backward pass, which nothing reads here.
            if !is_local || readers.is_empty() && call.form() != Form::Cast {
                return None;
            }
            pending.extend(readers.iter().map(|read| read.op));
            draw.terms.insert(out, term);
            edits.insert(id, Vec::new());
        }
        edits.values().any(|ops| !ops.is_empty()).then_some(edits)
    }

    /// If the result of the op `id` is that of a dropout: its input, and what evaluation multiplies that by.
    fn in_evaluation(&self, draw: &Draw, id: OpId, term: Term) -> Option<(ValueId, f64)> {
        let (Source::Tensor(operand), chance) = (term.source, draw.chance?) else { return None };
        let (kept, dropped, keep) = match term.outcomes {
            [first, second] if first.slope == 0.0 || chance == 0.0 && second.slope != 0.0 => {
                (second, first.offset, 1.0 - chance)
            }
            [first, second] if second.slope == 0.0 => (first, second.offset, chance),
            _ => return None,
        };
        let near = |a: f64, b: f64| (a - b).abs() <= TOLERANCE;
        let mut origins = self.origins(draw, operand);
        if kept.offset == 0.0 && (dropped == 0.0 || keep == 1.0) {
            let upscaled = origins.find(|(_, factor)| near(kept.slope * factor * keep, 1.0));
            let downscaled =
                || (kept.slope == 1.0 && self.is_paddles(draw, id, operand)).then_some((operand, keep));
            return upscaled.map(|(x, _)| (x, 1.0)).or_else(downscaled);
        }
        // Alpha dropout restores a mean of 0 and a variance of 1.
        let slope = (keep * (1.0 + (1.0 - keep) * SATURATION * SATURATION)).sqrt().recip();
        let offset = -slope * SATURATION * (1.0 - keep);
        let is_alpha = near(kept.slope, slope)
            && near(kept.offset, offset)
            && near(dropped, slope * SATURATION + offset);
        is_alpha.then_some((operand, 1.0))
    }

    /// Whether the ops are just those of `paddle.nn.functional.dropout` with an axis. In the mode
    /// `downscale_in_infer`, nothing else tells it from a model's own mask.
    fn is_paddles(&self, draw: &Draw, product: OpId, operand: ValueId) -> bool {
        let op = |id: OpId| &self.block.ops[id.0];
        let mut writers = draw.terms.keys().filter_map(|&value| self.graph.writer(value));
        let has_threshold = writers.any(|write| {
            let threshold = op(write.op).inputs.first("Y").and_then(|name| self.block.ty(name));
            op(write.op).kind == "greater_equal" && threshold.is_some_and(|ty| ty.shape == [1])
        });
        let is_cast =
            self.graph.writer(operand).is_some_and(|write| ops::form(&op(write.op).kind) == Form::Cast);
        has_threshold
            && is_cast
            && op(product).kind == "elementwise_mul"
            && !op(draw.op).inputs.get("ShapeTensorList").is_empty()
            && draw.measured == [self.uncast(operand)]
    }

    /// Ops that write `x * factor` where the op `id` wrote.
    fn replacement(&self, draw: &Draw, id: OpId, x: ValueId, factor: f64) -> Option<Vec<Op>> {
        let (from, to) = (self.graph.name(x), self.graph.name(self.graph.writes(id).first()?.value));
        let (from_type, to_type) = (self.block.ty(from)?, self.block.ty(to)?);
        // A mask may also stretch the tensor, unless it was made to its measure.
        let is_measured = self.origins(draw, x).any(|(origin, _)| draw.measured == [self.uncast(origin)]);
        let mut sizes = from_type.shape.iter().zip(&to_type.shape);
        let keeps_shape = from_type.shape.len() == to_type.shape.len()
            && sizes.all(|(&from, &to)| from != 1 || to == 1 || to < 0 && is_measured);
        let since = self.graph.readers(x).first()?.op;
        let is_overwritten = self.graph.last_value(from) != Some(x)
            && (since.0..id.0)
                .flat_map(|op| self.graph.writes(OpId(op)))
                .any(|it| self.graph.name(it.value) == from);
        if !keeps_shape || is_overwritten {
            return None;
        }
        let mut ops = match (factor == 1.0, from_type.dtype == to_type.dtype) {
            (true, _) => vec![copy(from, from_type.dtype, to, to_type.dtype)],
            (false, true) => vec![scale(from, factor, 0.0).output("Out", to)],
            (false, false) => {
                vec![cast(from, from_type.dtype, to, to_type.dtype), scale(to, factor, 0.0).output("Out", to)]
            }
        };
        for op in &mut ops {
            op.inherit_origin(&self.block.ops[id.0]);
        }
        Some(ops)
    }

    /// `value`, and each tensor of which it is a multiple, with the factor.
    fn origins(&self, draw: &Draw, value: ValueId) -> impl Iterator<Item = (ValueId, f64)> {
        let earlier = move |&(value, factor): &(ValueId, f64)| {
            let write = self.graph.writer(value).filter(|write| !self.edits.contains_key(&write.op))?;
            let term = self.apply(write.op, &|value| Some(self.term(draw, value)), &mut None)?;
            let (Source::Tensor(source), [line, _]) = (term.source, term.outcomes) else { return None };
            // A factor ahead of the measured tensor is the model's own.
            let goes_on = line.offset == 0.0 && (line.slope == 1.0 || !draw.measured.contains(&value));
            goes_on.then_some((source, factor * line.slope))
        };
        std::iter::successors(Some((value, 1.0)), earlier).take(DEPTH)
    }

    fn measured_by(&self, draw: OpId) -> Vec<ValueId> {
        let measures = |op: OpId, slot: &str| self.call(op).is_some_and(|call| !call.reads_elements(slot));
        let sizing = self.graph.walk_back([draw], |_| true, |read| !measures(read.op, read.slot));
        let reads = sizing.ops.iter().flat_map(|&op| self.graph.reads(op));
        let measured = reads.filter(|read| measures(read.op, read.slot)).map(|read| self.uncast(read.value));
        BTreeSet::from_iter(measured).into_iter().collect()
    }

    fn uncast(&self, value: ValueId) -> ValueId {
        let earlier = |&value: &ValueId| {
            let op = self.graph.writer(value)?.op;
            let is_cast = self.call(op)?.form() == Form::Cast && !self.edits.contains_key(&op);
            Some(self.graph.reads(op).first().filter(|_| is_cast)?.value)
        };
        std::iter::successors(Some(value), earlier).take(DEPTH).last().unwrap_or(value)
    }

    fn term(&self, draw: &Draw, value: ValueId) -> Term {
        let known = draw.terms.get(&value).copied();
        // Dropout of a constant is dropout too.
        let constant =
            || self.constant(value, DEPTH).filter(|_| !draw.measured.contains(&self.uncast(value)));
        let tensor = Term { source: Source::Tensor(value), outcomes: [Line { slope: 1.0, offset: 0.0 }; 2] };
        known.or_else(constant).unwrap_or(tensor)
    }

    /// A tensor whose elements are all one known number.
    fn constant(&self, value: ValueId, depth: usize) -> Option<Term> {
        let (id, depth) = (self.graph.writer(value)?.op, depth.checked_sub(1)?);
        self.apply(id, &|value| self.constant(value, depth), &mut None)
    }

    /// The result of an op, given its operands. An op that splits uniform numbers in two sets `chance`.
    fn apply(
        &self,
        id: OpId,
        term: &dyn Fn(ValueId) -> Option<Term>,
        chance: &mut Option<f64>,
    ) -> Option<Term> {
        let (call, reads) = (self.call(id)?, self.graph.reads(id));
        if call.form() == Form::Constant {
            let numbers = (call.def.constants)(&call);
            let first = numbers.first().copied().unwrap_or(0.0);
            return numbers.iter().all(|&number| number == first).then_some(Term::numbers([first; 2]));
        }
        let operand = |slot: &str| match reads.iter().filter(|read| read.slot == slot).collect::<Vec<_>>()[..]
        {
            [read] => term(read.value),
            _ => None,
        };
        let (x, y) = (operand("X")?, || operand("Y"));
        let number = |name: &str| Term::numbers([call.float(name); 2]);
        let is_float = |name: Option<&str>| {
            name.and_then(|name| self.block.ty(name)).is_some_and(|ty| ty.dtype.is_float())
        };
        let gives_floats = is_float(call.op.outputs.first("Out"));
        let is_mask = x.as_numbers().is_some_and(|pair| pair.iter().all(|&it| it == 0.0 || it == 1.0));
        match (call.form(), call.op.kind.as_str()) {
            (Form::Cast, _) => (is_mask || gives_floats && is_float(call.op.inputs.first("X"))).then_some(x),
            (Form::Copy, kind) => (kind == "assign" || !matches!(x.source, Source::Tensor(_))).then_some(x),
            (_, "greater_than" | "greater_equal") => x.minus(y()?)?.is_positive(chance),
            (_, "less_than" | "less_equal") => y()?.minus(x)?.is_positive(chance),
            (_, "logical_not") if is_mask => Term::numbers([1.0; 2]).minus(x),
            _ if !gives_floats => None,
            (_, "floor") if x.outcomes.iter().all(|line| line.stays_within(0.0, 2.0)) => {
                x.minus(Term::numbers([1.0; 2]))?.is_positive(chance)
            }
            (_, "scale") if call.has_input("ScaleTensor") => None,
            (_, "scale") if call.flag("bias_after_scale") => x.times(number("scale"))?.plus(number("bias")),
            (_, "scale") => x.plus(number("bias"))?.times(number("scale")),
            (_, "elementwise_add") => x.plus(y()?),
            (_, "elementwise_sub") => x.minus(y()?),
            (_, "elementwise_mul") => x.times(y()?),
            (_, "elementwise_div") => x.times(Term::numbers(y()?.as_numbers()?.map(f64::recip))),
            (_, "where") => {
                let holds = operand("Condition")?;
                x.times(holds)?.plus(y()?.times(Term::numbers([1.0; 2]).minus(holds)?)?)
            }
            _ => None,
        }
    }

    fn call(&self, id: OpId) -> Option<Call<'_>> {
        let op = &self.block.ops[id.0];
        Some(Call { op, def: ops::find(&op.kind)? }).filter(|call| !call.is_dynamic())
    }
}

/// An element, as a function of one source, in each of the two outcomes of a draw.
#[derive(Clone, Copy)]
struct Term {
    source: Source,
    outcomes: [Line; 2],
}

#[derive(Clone, Copy, PartialEq)]
enum Source {
    None,
    /// The drawn number, taken from 0 to 1.
    Uniform,
    Tensor(ValueId),
}

#[derive(Clone, Copy, PartialEq)]
struct Line {
    slope: f64,
    offset: f64,
}

impl Line {
    /// For a source from 0 to 1.
    fn stays_within(self, low: f64, high: f64) -> bool {
        [self.offset, self.offset + self.slope].iter().all(|end| (low..=high).contains(end))
    }
}

impl Term {
    fn numbers(numbers: [f64; 2]) -> Self {
        Self { source: Source::None, outcomes: numbers.map(|offset| Line { slope: 0.0, offset }) }
    }

    fn as_numbers(self) -> Option<[f64; 2]> {
        (self.source == Source::None).then(|| self.outcomes.map(|line| line.offset))
    }

    fn plus(self, other: Self) -> Option<Self> {
        let (term, numbers) = self.and_numbers(other)?;
        let sum = |i: usize| Line { offset: term.outcomes[i].offset + numbers[i], ..term.outcomes[i] };
        Some(Self { outcomes: [0, 1].map(sum), ..term })
    }

    fn minus(self, other: Self) -> Option<Self> {
        self.plus(other.times(Self::numbers([-1.0; 2]))?)
    }

    fn times(self, other: Self) -> Option<Self> {
        let (term, numbers) = self.and_numbers(other)?;
        let product = |i: usize| {
            let Line { slope, offset } = term.outcomes[i];
            Line { slope: slope * numbers[i], offset: offset * numbers[i] }
        };
        Some(Self { outcomes: [0, 1].map(product), ..term })
    }

    /// The two in that order, if one of them has no source.
    fn and_numbers(self, other: Self) -> Option<(Self, [f64; 2])> {
        other.as_numbers().map(|numbers| (self, numbers)).or_else(|| Some((other, self.as_numbers()?)))
    }

    /// The mask of where a function of the drawn number is positive. A draw may be split in one place only.
    fn is_positive(self, chance: &mut Option<f64>) -> Option<Self> {
        let [line, other] = self.outcomes;
        if self.source != Source::Uniform || line != other || line.slope == 0.0 {
            return None;
        }
        let root = (-line.offset / line.slope).clamp(0.0, 1.0);
        let mask = if line.slope > 0.0 { [0.0, 1.0] } else { [1.0, 0.0] };
        (*chance.get_or_insert(root) == root).then_some(Self::numbers(mask))
    }
}
