//! The number of a step, for the loops of an unrolled sequence.

use crate::ir::{DType, Tensor};
use crate::kernel::{Emitter, Expr, View};
use crate::ops::OpResult;
use crate::ops::emitting::scalar;

/// Unrolling more steps than this would take a plan minutes.
const MOST_STEPS: usize = 1 << 18;

/// The numbers lie in memory. As constants they would make each step's loop another one for a GPU to compile.
pub(in crate::ops) struct Clock(View);

impl Clock {
    /// Counts from 0 to `steps`, for an op that goes through them this many `times`.
    pub fn new(emit: &mut Emitter, steps: usize, times: usize) -> OpResult<Self> {
        if steps.saturating_mul(times) > MOST_STEPS {
            return Err(format!(
                "it takes more than {MOST_STEPS} steps in all; cut the sequences into pieces"
            ));
        }
        let numbers = Tensor::from_values(DType::Int32, &[steps + 1], (0..=steps).map(|step| step as f64));
        Ok(Self(emit.constant(&numbers.map_err(|error| error.to_string())?)))
    }

    pub fn at(&self, step: usize) -> Expr {
        scalar(&self.0.sliced(0, step, 1, 1))
    }
}
