//! `if` and `while`, whose regions pass on what they compute as results.

use std::collections::VecDeque;

use indexmap::IndexSet;

use super::super::extras::{OpExtras, unpack};
use super::super::wire::{self, Argument};
use super::Writer;
use super::branches::{Branches, Sources};
use crate::collections::HashMap;
use crate::formats::import::Outcome;
use crate::ir::{Attr, Block, Op};

/// Tells whether a variable is read after an op.
pub(super) struct Liveness<'a> {
    /// The place of each op's last inner op in the order of the program.
    ends: HashMap<*const Op, usize>,
    last_reads: HashMap<&'a str, usize>,
    /// How many loops are around the op that is being written. In one, an earlier read is also a later one.
    loops: usize,
}

impl<'a> Liveness<'a> {
    pub fn of(top: &'a Block, results: impl Iterator<Item = &'a String>) -> Self {
        let mut this = Self { ends: HashMap::default(), last_reads: HashMap::default(), loops: 0 };
        for (place, op) in top.nested_ops().enumerate() {
            this.ends.insert(op, place + op.nested().count() - 1);
            this.last_reads.extend(op.inputs.names().map(|name| (name, place)));
        }
        this.last_reads.extend(results.map(|name| (name.as_str(), usize::MAX)));
        this
    }

    fn is_read_after(&self, name: &str, op: &Op) -> bool {
        self.loops > 0 || self.last_reads.get(name) > self.ends.get(&std::ptr::from_ref(op))
    }
}

impl<'a> Writer<'a> {
    pub(super) fn write_all(&mut self, ops: Vec<&'a Op>) -> Outcome<()> {
        let sources = Sources::of(&ops);
        let mut rest = VecDeque::from(ops);
        while let Some(op) = rest.pop_front() {
            if !op.is_branch() {
                self.write(op)?;
                continue;
            }
            let done = self.branch(op, Branches::take(op, &mut rest, &sources));
            done.map_err(|why| format!("in a `conditional_block`, {why}"))?;
        }
        Ok(())
    }

    pub(super) fn new_region(&mut self) -> wire::Region {
        self.last_region += 1;
        wire::Region { name: format!("region_{}", self.last_region), blocks: Vec::new() }
    }

    /// The block that `write` fills, with an argument for each of `args`. Its values go out of scope after it.
    pub(super) fn block(
        &mut self,
        args: &[&'a str],
        write: impl FnOnce(&mut Self) -> Outcome<()>,
    ) -> Outcome<wire::Block> {
        let mut block = wire::Block { name: format!("block_{}", self.last_region), ..wire::Block::default() };
        let (outer, ids) = (std::mem::take(&mut self.ops), self.ids.clone());
        for name in args {
            self.last_argument -= 1;
            let argument = Argument { id: self.last_argument, ty: self.type_of(name)? };
            self.ids.insert(name, argument.id);
            self.types.insert(argument.id, argument.ty.clone());
            block.args.push(argument);
        }
        write(self)?;
        (block.ops, self.ids) = (std::mem::replace(&mut self.ops, outer), ids);
        Ok(block)
    }

    /// A region of one block, which yields the variables in `passed`.
    fn region(&mut self, args: &[&'a str], ops: Vec<&'a Op>, passed: &[&str]) -> Outcome<wire::Region> {
        let mut region = self.new_region();
        region.blocks.push(self.block(args, |writer| {
            writer.write_all(ops)?;
            let values: Vec<i64> = passed.iter().map(|name| writer.id(name)).collect::<Outcome<_>>()?;
            writer.ops.push(wire::Op::new("2.yield", &values, Vec::new(), Vec::new()));
            Ok(())
        })?);
        Ok(region)
    }

    /// The temporaries that have a value now, and that `ops` may give another.
    fn changed_by(&self, ops: impl Iterator<Item = &'a Op>) -> IndexSet<&'a str> {
        // An array grows in place.
        let plain = ops.flat_map(Op::nested).filter(|op| op.blocks.is_empty() && op.kind != "write_to_array");
        let written = plain.flat_map(|op| op.outputs.names());
        written.filter(|name| self.ids.contains_key(name) && !self.stored.contains(name)).collect()
    }

    /// Ends an op with regions, whose results are these variables.
    fn push_with_regions(&mut self, source: &Op, mut op: wire::Op, results: &[&'a str]) -> Outcome<()> {
        let (mut outputs, mut stops) = (Vec::new(), Vec::new());
        for &name in results {
            outputs.push(self.define(name, self.type_of(name)?));
            stops.push(self.stops_gradient(source, &[name.to_owned()]));
        }
        op.results = wire::Results::Many(outputs);
        self.push(op, stops);
        self.store();
        Ok(())
    }

    fn branch(&mut self, first: &'a Op, branches: Branches<'a>) -> Outcome<()> {
        let Branches { before, sides, mut choices, spare, last } = branches;
        let is_scalar = first.attrs.get("is_scalar_condition").and_then(Attr::as_bool) != Some(false);
        let (true, [condition]) = (is_scalar, first.inputs.get("Cond")) else {
            return Err("the condition must be one truth value".to_owned());
        };
        let condition = self.id(condition)?;
        before.into_iter().try_for_each(|op| self.write(op))?;
        self.spare.extend(spare.into_iter().filter_map(|name| self.ids.get(name)));
        let changed = self.changed_by(sides.iter().flatten().copied()).into_iter();
        let live = changed.filter(|name| self.liveness.is_read_after(name, last.unwrap_or(first)));
        choices.extend(live.map(|name| (name, [name; 2])));
        let mut op =
            wire::Op::new("1.if", &[condition], unpack::<OpExtras>(&first.paddle)?.attrs, Vec::new());
        for (side, ops) in sides.into_iter().enumerate() {
            let passed = Vec::from_iter(choices.iter().map(|(_, sources)| sources[side]));
            op.regions.push(self.region(&[], ops, &passed)?);
        }
        self.push_with_regions(first, op, &Vec::from_iter(choices.into_iter().map(|(name, _)| name)))
    }

    pub(super) fn repeat(&mut self, source: &'a Op, extras: OpExtras) -> Outcome<()> {
        let (Some(condition), [body]) = (source.inputs.first("Condition"), &source.blocks[..]) else {
            return Err("it needs a `Condition` and one block".to_owned());
        };
        let is_read = |name: &str| {
            self.liveness.last_reads.get(name) > self.liveness.ends.get(&std::ptr::from_ref(source))
                || body.nested_ops().any(|op| op.inputs.names().any(|input| input == name))
        };
        let changed = self.changed_by(body.ops.iter()).into_iter();
        let values = Vec::from_iter(changed.filter(|&name| name != condition || is_read(name)));
        let passed = [&[condition], &values[..]].concat();
        let operands: Vec<i64> = passed.iter().map(|name| self.id(name)).collect::<Outcome<_>>()?;
        let mut op = wire::Op::new("1.while", &operands, extras.attrs, Vec::new());
        self.liveness.loops += 1;
        op.regions.push(self.region(&values, body.ops.iter().collect(), &passed)?);
        self.liveness.loops -= 1;
        self.push_with_regions(source, op, &values)
    }
}
