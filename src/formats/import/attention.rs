//! The parts of attention that every front end spells in the same way.

use super::Outcome;
use super::graph::Graph;
use super::size::replaced;
use super::value::Value;
use crate::ir::Op;

impl Graph {
    /// Repeats each head of keys or values for the query heads that share it. Heads are the third axis from the end.
    pub fn share_heads(&mut self, x: &Value, heads: i64) -> Outcome<Value> {
        let axis = x.axis(-3)?;
        let own = x.fixed_size(axis)?;
        if own == heads {
            return Ok(x.clone());
        }
        let single = self.unsqueeze(x, axis + 1)?;
        let copies =
            self.expand(&single, &replaced(&single.shape, axis + 1, &[(heads / own.max(1)).into()]))?;
        self.reshape(&copies, &replaced(&x.shape, axis, &[heads.into()]))
    }

    /// A row that sees no key gives zeros, and no NaN in either pass.
    pub fn masked_softmax(&mut self, scores: &Value, axis: usize) -> Outcome<Value> {
        let is_hidden = self.with_number("equal", scores, f64::NEG_INFINITY)?;
        let is_blind = self.reduce("reduce_all", &is_hidden, &[axis], true)?;
        let zero = self.number(scores.dtype, 0.0)?;
        let finite = self.select(&is_blind, &zero, scores)?;
        let op = Op::new("softmax");
        let op = if axis + 1 == scores.rank() { op } else { op.attr("axis", axis as i64) };
        let weights = self.emit(op, &[("X", &finite)])?;
        self.select(&is_blind, &zero, &weights)
    }
}
