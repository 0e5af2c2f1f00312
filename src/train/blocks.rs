//! Runs blocks other than the program's own over a session's state.

use super::data::{Batch, FeedTypes};
use super::engine::PlanId;
use super::session::{Plan, Purpose};
use super::{Session, Stage, StepReport};
use crate::error::Result;
use crate::ir::{Block, DType, Op, Program, Role};
use crate::passes::Opened;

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

    /// The memory that a step of another program would take on this device, with its outputs and its loss.
    pub(crate) fn planned_bytes(&self, program: &Program, feeds: &FeedTypes) -> Result<usize> {
        let outputs = program.outputs.iter().filter(|_| !program.trains());
        self.engine.planned_bytes(program, feeds, &Vec::from_iter(outputs.chain(&program.loss).cloned()))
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

    pub(crate) fn fetched_shape(&self, id: PlanId, index: usize) -> Vec<usize> {
        self.engine.fetched(id, index).0.dims().unwrap_or_default()
    }

    pub(crate) fn unload_block(&mut self, id: PlanId) {
        self.engine.unload(id);
    }

    /// The ops of a step up to its last gradient.
    pub(crate) fn model_ops(&self) -> &[Op] {
        let ops = &self.program.main.ops;
        let check = ops.iter().position(|op| op.kind == "check_finite_and_unscale");
        let last_gradient = || ops.iter().rposition(|op| matches!(op.role, Role::Forward | Role::Backward));
        &ops[..check.or_else(|| Some(last_gradient()? + 1)).unwrap_or(0)]
    }

    /// The gradients that are not finite in the step that gave `report`, which was skipped.
    pub(super) fn bad_gradients(&mut self, batch: &Batch, report: &StepReport) -> Result<Vec<String>> {
        let (checked, known_as): (Vec<_>, Vec<_>) = self.training.gradients.iter().cloned().unzip();
        let finite = self.are_finite(checked, batch, report.step, report.scale_used)?;
        Ok(known_as
            .into_iter()
            .zip(finite)
            .filter(|(_, is_finite)| !is_finite)
            .map(|(name, _)| name)
            .collect())
    }

    /// Whether `step` would have a finite loss on `batch`, with the state as it is now.
    pub(super) fn has_finite_loss(&mut self, batch: &Batch, step: u64) -> Result<bool> {
        self.sized_for(batch, |session| {
            let loss = Vec::from_iter(session.program.loss.clone());
            Ok(!session.are_finite(loss, batch, step, None)?.contains(&false))
        })
    }

    fn are_finite(
        &mut self,
        names: Vec<String>,
        batch: &Batch,
        step: u64,
        scale: Option<f64>,
    ) -> Result<Vec<bool>> {
        let batch = batch.with_scale(self.training.loss_scale.as_ref().map(|_| scale.unwrap_or(1.0)))?;
        let plan = self.plan(Purpose::Inspect, batch.types(), names)?;
        Ok(self.run(&plan, step, &batch)?.iter().map(|flag| flag.values().all(|it| it != 0.0)).collect())
    }

    /// The block of [`Purpose::Inspect`], and a flag to fetch for each name.
    pub(super) fn inspection(&self, names: &[String]) -> (Block, Vec<String>) {
        let closed = Opened::default();
        let mut stage = Stage::new(self, (&self.program, &closed), &[], self.training.loss_scale.as_deref());
        self.model_ops().iter().for_each(|op| stage.push(op));
        let flag = |name: &String| {
            let each = stage.apply(Op::new("isfinite_v2"), name);
            stage.apply(Op::new("reduce_all").attr("reduce_all", true), &each)
        };
        let flags = names.iter().map(flag).collect();
        (stage.finish(), flags)
    }
}
