//! Runs blocks other than the program's own over a session's state.

use super::Session;
use super::data::{Batch, FeedTypes};
use super::engine::PlanId;
use super::session::Plan;
use crate::error::Result;
use crate::ir::{Block, DType};

impl Session {
    /// The dtype in which a variable is stored or fed.
    pub(crate) fn held_dtype(&self, name: &str) -> Option<DType> {
        let fed = || self.inputs.iter().find(|input| input.name == name).map(|input| input.ty.dtype);
        self.engine.state().vars.get(name).map(|var| var.dtype).or_else(fed)
    }

    pub(crate) fn compile_block(
        &mut self,
        block: &Block,
        feeds: &FeedTypes,
        fetch: &[String],
    ) -> Result<PlanId> {
        self.engine.compile(block, feeds, fetch)
    }

    /// Runs with the random numbers of `step`, and leaves the results for [`Self::fetched`].
    pub(crate) fn run_block(&mut self, id: PlanId, step: u64, batch: &Batch) -> Result<()> {
        self.run(&Plan { id, fetches: 0 }, step, batch).map(drop)
    }

    /// What the block's last run gave one of its fetches, without a copy.
    pub(crate) fn fetched(&self, id: PlanId, index: usize) -> (DType, &[u8]) {
        let (ty, bytes) = self.engine.fetched(id, index);
        (ty.dtype, bytes)
    }

    pub(crate) fn unload_block(&mut self, id: PlanId) {
        self.engine.unload(id);
    }
}
