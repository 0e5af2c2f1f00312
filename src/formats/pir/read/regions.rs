//! `if` and `while`, which become what Paddle 2 writes for them.

use super::super::extras::OpExtras;
use super::super::types::Type;
use super::super::wire;
use super::{Held, Misfit, Reader, flag};
use crate::formats::import::Outcome;
use crate::formats::limits;
use crate::ir::{Attr, Block, DType, Op};

const YIELD: &str = "2.yield";

/// The only block of each region, with its ops apart from the `yield` that ends it.
fn bodies<const N: usize>(
    op: &wire::Op,
    yields: usize,
) -> Outcome<[(&wire::Block, &[wire::Op], &wire::Op); N]> {
    let bodies = op.regions.iter().map(|region| {
        let [block] = &region.blocks[..] else { return None };
        let (end, ops) = block.ops.split_last()?;
        (end.name == YIELD && end.operands().len() == yields).then_some((block, ops, end))
    });
    let bodies = bodies.collect::<Option<Vec<_>>>().and_then(|bodies| bodies.try_into().ok());
    bodies.ok_or_else(|| {
        format!("it needs {N} regions, each of one block that ends in a `yield` of {yields} values")
    })
}

impl Reader<'_> {
    /// The block that `read` fills. What it defines goes out of scope after it.
    pub(super) fn region(&mut self, read: impl FnOnce(&mut Self) -> Outcome<()>) -> Outcome<Block> {
        limits::PIR_NESTING.check(self.depth + 1)?;
        let (outer, in_scope) = (std::mem::take(&mut self.graph.program.main), self.held.len());
        let (forward_ops, sharing) = (std::mem::take(&mut self.forward_ops), self.shared.len());
        self.depth += 1;
        let done = read(self);
        self.depth -= 1;
        self.held.truncate(in_scope);
        self.shared.truncate(sharing);
        self.forward_ops = forward_ops;
        let block = std::mem::replace(&mut self.graph.program.main, outer);
        done.map(|()| block)
    }

    /// Passes a value into or out of a region.
    fn alias(&mut self, from: usize, to: usize) {
        let (from, to) = (self.cells[from].name.clone(), self.cells[to].name.clone());
        let extras = OpExtras { is_alias: true, ..OpExtras::default() };
        self.push(Op::new("assign").input("X", from).output("Out", to), &extras);
    }

    /// A temporary with the type of an operand.
    fn like_operand(&mut self, op: &wire::Op, position: usize, stem: &str) -> Outcome<usize> {
        let id = op.operands()[position].id;
        let ty = self.types.get(&id).copied().ok_or_else(|| format!("it reads %{id}, which no op gives"))?;
        self.temporary(stem, ty, false)
    }

    /// Whether each of these ids is one value, and no list or nothing.
    fn are_single(&self, mut ids: impl Iterator<Item = i64>) -> Result<(), Misfit> {
        let is_single = |ty| matches!(Type::of(ty), Ok(Type::Tensor(_) | Type::Other));
        match ids.all(|id| self.types.get(&id).is_some_and(|ty| is_single(ty))) {
            true => Ok(()),
            false => Err(Misfit::Unsupported("it passes on a list, or a value that is not there".to_owned())),
        }
    }

    /// Each branch is a `conditional_block`, and a `select_input` picks each result.
    pub(super) fn branch(&mut self, op: &wire::Op) -> Result<(), Misfit> {
        let bodies = bodies::<2>(op, op.results().len())?;
        let passed = bodies.iter().flat_map(|(_, _, end)| end.operands()).map(|operand| operand.id);
        self.are_single(passed.chain(op.results().iter().map(|result| result.id)))?;
        let condition = self.computed(self.cell(op, 0)?)?;
        if condition.dtype != DType::Bool {
            return Err(Misfit::Unsupported(format!("its condition is {}", condition.dtype)));
        }
        self.forget_overwritten(op);
        let mut conditions = vec![("then", condition.name.clone())];
        if !op.results().is_empty() || !bodies[1].1.is_empty() {
            conditions.push(("else", self.graph.unary("logical_not", &condition)?.name));
        }
        let mask = op.results().first().map(|_| self.graph.cast(&condition, DType::Int32)).transpose()?;
        self.graph.commit(None);
        let mut choices = vec![Op::new("select_input"); op.results().len()];
        let mut sides = Vec::new();
        for ((side, condition), (_, ops, end)) in conditions.into_iter().zip(bodies) {
            let declare = |(position, result): (usize, &wire::Output)| {
                self.like_operand(end, position, &format!("{}.{side}", result.id))
            };
            let cells: Vec<usize> = op.results().iter().enumerate().map(declare).collect::<Outcome<_>>()?;
            let block = self.region(|reader| {
                reader.ops(ops)?;
                let pass =
                    |(position, &cell)| reader.cell(end, position).map(|from| reader.alias(from, cell));
                cells.iter().enumerate().try_for_each(pass)
            })?;
            let guarded =
                Op::new("conditional_block").input("Cond", condition).attr("is_scalar_condition", true);
            self.push_with_block(guarded, block, op);
            sides.insert(0, cells);
        }
        for (position, mut choice) in choices.drain(..).enumerate() {
            choice.inputs.set("X", sides.iter().map(|cells| &self.cells[cells[position]].name));
            choice.inputs.set("Mask", mask.iter().map(|mask| &mask.name));
            let result = self.result(op, position, Held::Nothing)?;
            self.fill(&mut choice.outputs, "Out", &result);
            self.push(choice, &OpExtras::default());
        }
        Ok(())
    }

    /// The condition and the loop's values become variables that the body overwrites as it ends.
    pub(super) fn repeat(&mut self, op: &wire::Op) -> Result<(), Misfit> {
        let count = op.results().len() + 1;
        let [(body, ops, end)] = bodies::<1>(op, count)?;
        if op.operands().len() != count || body.args.len() + 1 != count {
            return Err("its operands, arguments and results differ in number".to_owned().into());
        }
        self.are_single(op.operands().iter().chain(end.operands()).map(|operand| operand.id))?;
        let own = std::iter::once(op.operands()[0].id).chain(body.args.iter().map(|arg| arg.id));
        for ((own, first), next) in own.zip(op.operands()).zip(end.operands()) {
            let agrees = |other: i64| match (Type::of(self.types[&own]), Type::of(self.types[&other])) {
                (Ok(Type::Tensor(a)), Ok(Type::Tensor(b))) => a.dtype == b.dtype && a.shape_agrees(&b),
                (a, b) => matches!((a, b), (Ok(Type::Other), Ok(Type::Other))),
            };
            if !agrees(first.id) || !agrees(next.id) {
                return Err(Misfit::Unsupported("one of its values changes its type".to_owned()));
            }
        }
        self.forget_overwritten(op);
        let stem = op.results().first().map_or(op.operands()[0].id, |result| result.id);
        let mut cells = vec![self.like_operand(op, 0, &format!("{stem}.condition"))?];
        for (position, (arg, result)) in body.args.iter().zip(op.results()).enumerate() {
            let stop_gradient = flag(op, "stop_gradient", position);
            cells.push(self.temporary(&format!("{}.looping", result.id), &arg.ty, stop_gradient)?);
        }
        for (position, &cell) in cells.iter().enumerate() {
            self.alias(self.cell(op, position)?, cell);
        }
        let block = self.region(|reader| {
            body.args
                .iter()
                .zip(&cells[1..])
                .try_for_each(|(arg, &cell)| reader.bind(arg.id, Held::One(cell)))?;
            reader.ops(ops)?;
            let mut next: Vec<usize> = (0..count).map(|at| reader.cell(end, at)).collect::<Outcome<_>>()?;
            // All take their next values at once, and one may be the old value of another.
            for position in 0..count {
                if next[position] != cells[position] && cells.contains(&next[position]) {
                    let copy = reader.like_operand(end, position, &format!("{stem}.next"))?;
                    reader.alias(std::mem::replace(&mut next[position], copy), copy);
                }
            }
            let moves = next.into_iter().zip(&cells).filter(|(from, to)| from != *to);
            moves.for_each(|(from, &to)| reader.alias(from, to));
            Ok(())
        })?;
        self.push_with_block(Op::new("while").input("Condition", &self.cells[cells[0]].name), block, op);
        for (position, &cell) in cells[1..].iter().enumerate() {
            if let Held::One(result) = self.result(op, position, Held::Nothing)? {
                self.alias(cell, result);
            }
        }
        Ok(())
    }

    fn push_with_block(&mut self, op: Op, block: Block, source: &wire::Op) {
        let op = Op { blocks: vec![block], ..op.attr("sub_block", Attr::Block(0)) };
        self.push(op, &OpExtras { attrs: source.attrs.clone(), ..OpExtras::default() });
    }
}
