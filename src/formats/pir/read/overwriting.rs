//! Ops that work in place, and the values that share memory with what they write.

use serde_json::Value as Json;

use super::super::extras::OpExtras;
use super::super::{types, wire};
use super::{Held, Reader};
use crate::formats::import::Outcome;
use crate::formats::import::value::Contents;
use crate::ir::Op;

/// The operand that an op overwrites with its first result.
pub(super) fn overwritten(op: &wire::Op) -> Option<usize> {
    match op.name.as_str() {
        "1.assign_out_" | "1.where_" => Some(1),
        // Only a pass that knows the operand to be dead makes a gradient work in place.
        name if name.ends_with("_grad_") => None,
        name => (name.ends_with('_') && !op.operands().is_empty()).then_some(0),
    }
}

impl Reader<'_> {
    /// Whether a write may give the cell another variable. A region may not run, or run again, so it writes the very
    /// variable that it finds. So does what adds to an array.
    pub(super) fn is_own(&self, cell: usize) -> bool {
        let cell = &self.cells[cell];
        !cell.is_pinned && cell.depth == self.depth && cell.ty.is_some()
    }

    pub(super) fn overwrite(
        &mut self,
        cell: usize,
        stem: &str,
        ty: &Json,
        stop_gradient: bool,
    ) -> Outcome<usize> {
        if self.is_own(cell) {
            let new = self.temporary(stem, ty, stop_gradient)?;
            self.cells.swap(cell, new);
        } else {
            // In a loop, an earlier op may read what this one writes.
            self.dispensable.remove(&self.cells[cell].name);
        }
        self.cells[cell].contents = Contents::Computed;
        self.overwritten.push(cell);
        Ok(cell)
    }

    /// A constant that a region overwrites is none, not even earlier in that region, which may run again.
    pub(super) fn forget_overwritten(&mut self, op: &wire::Op) {
        for block in op.blocks() {
            block.visit(&mut |inner| {
                let target = overwritten(inner).and_then(|position| self.operand(inner, position).ok());
                for cell in target.iter().flat_map(Held::cells).flatten() {
                    self.cells[cell].contents = Contents::Computed;
                }
            });
        }
    }

    /// Notes that the result of a `detach` is its operand's memory, which an op may overwrite under either id.
    pub(super) fn share_memory(&mut self, op: &wire::Op) -> Outcome<()> {
        let source = self.cell(op, 0)?;
        let Some(&Held::One(result)) = op.results().first().and_then(|result| self.held.get(&result.id))
        else {
            return Ok(());
        };
        let known = self.shared.iter().find(|(cell, _)| *cell == source).map(|(_, first)| *first);
        self.shared.extend(known.is_none().then_some((source, source)));
        self.shared.push((result, known.unwrap_or(source)));
        self.cells[source].contents = Contents::Computed;
        Ok(())
    }

    /// Copies what the last op has overwritten to the variables that share its memory.
    pub(super) fn update_sharers(&mut self) -> Outcome<()> {
        for written in std::mem::take(&mut self.overwritten) {
            let Some(&(_, first)) = self.shared.iter().find(|(cell, _)| *cell == written) else { continue };
            let sharers = self.shared.iter().filter(|&&(cell, own)| own == first && cell != written);
            for cell in Vec::from_iter(sharers.map(|(cell, _)| *cell)) {
                let Some(ty) = self.cells[cell].ty.as_ref().map(types::tensor) else { continue };
                let is_own = self.is_own(cell);
                self.overwrite(cell, "shared", &ty, true)?;
                let (from, to) = (self.cells[written].name.clone(), self.cells[cell].name.clone());
                self.dispensable.extend(is_own.then(|| to.clone()));
                self.push(Op::new("assign").input("X", from).output("Out", to), &OpExtras::default());
            }
        }
        self.overwritten.clear();
        Ok(())
    }
}
