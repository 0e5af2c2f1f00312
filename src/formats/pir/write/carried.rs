//! Restores the ops that had no translation.

use serde_json::Value as Json;

use super::super::extras::{BlockExtras, Carried, unpack};
use super::super::slots::Side;
use super::super::{types, wire};
use super::Writer;
use crate::formats::import::Outcome;
use crate::ir::Op;

impl<'a> Writer<'a> {
    pub(super) fn restore(&mut self, op: &'a Op, form: &Carried, attrs: &[Json]) -> Outcome<()> {
        let inputs = |position: usize| Side::Operands.names(&op.inputs, &form.name, position);
        let mut operands = Vec::new();
        for (position, &is_list) in form.operands.iter().enumerate() {
            operands.push(self.values(op, inputs(position), is_list)?);
        }
        let (mut blocks, mut regions) = (op.blocks.iter(), Vec::new());
        for &count in &form.regions {
            let mut region = self.new_region();
            for block in blocks.by_ref().take(count) {
                let args = unpack::<BlockExtras>(&block.paddle)?.args;
                let args: Vec<&str> =
                    args.iter().map(|name| Ok(&*self.var(name)?.name)).collect::<Outcome<_>>()?;
                // Nothing says how such a region passes values on, so it overwrites those outside in place.
                let stored = std::mem::replace(&mut self.stored, self.ids.keys().copied().collect());
                let written = self.block(&args, |writer| writer.write_all(block.ops.iter().collect()));
                self.stored = stored;
                region.blocks.push(written?);
            }
            regions.push(region);
        }
        let (mut results, mut stops, mut lists) = (Vec::new(), Vec::new(), Vec::new());
        for (position, &is_list) in form.results.iter().enumerate() {
            let names = Side::Results.names(&op.outputs, &form.name, position);
            let is_in_place =
                position == 0 && (0..form.operands.len()).any(|operand| inputs(operand) == names);
            let stop_gradient = self.stops_gradient(op, names);
            results.push(match is_list {
                true => {
                    self.list_result(names, &types::list(Vec::new()), is_in_place, stop_gradient, &mut lists)?
                }
                false => self.result(names.first(), types::null(), None, is_in_place)?,
            });
            stops.push(stop_gradient);
        }
        self.push(
            wire::Op { regions, ..wire::Op::new(&form.name, &operands, attrs.to_vec(), results) },
            stops,
        );
        self.unpack(lists);
        Ok(())
    }
}
