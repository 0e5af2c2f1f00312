//! A step of a run that is not finite, as an audit of its batch.

use super::cause::Cause;
use super::measure::Auditor;
use super::model::Subject;
use crate::error::Result;
use crate::ir::Role;
use crate::passes::{Amp, LossScale};
use crate::train::data::Batch;
use crate::train::{Batches, Session, StepReport};

/// Why the step that gave `report` was skipped, or else had a loss that is not finite. `None` if all is finite now.
pub(crate) fn explain_step(
    session: &mut Session,
    batch: &Batch,
    report: &StepReport,
) -> Result<Option<String>> {
    session.sized_for(batch, |session| explain(session, batch, report))
}

fn explain(session: &mut Session, batch: &Batch, report: &StepReport) -> Result<Option<String>> {
    let (subject, dtype) = Subject::of_run(session);
    let amp = Amp { loss_scale: report.scale_used.map(LossScale::Static), ..Amp::new(dtype) };
    let mut auditor = Auditor::new(subject, session, Batches::List(vec![batch.clone()]), 1, None)?;
    auditor.steps = vec![report.step];
    let finding = auditor.examine(&amp, &mut || Ok(())).and_then(|exam| {
        match exam.measurement.grades().all(|grade| grade.total.is_finite()) {
            true => Ok(None),
            false => auditor.explain(&amp, &exam),
        }
    });
    let model = auditor.close().model;
    let Some(finding) = finding? else { return Ok(None) };
    let op = finding.op.map(|op| &model.nodes[op].op);
    // A step that was not skipped has changed the weights since, so only a fault of the forward pass is sure to be its own.
    let is_forward = finding.cause != Cause::BadWeights && op.is_some_and(|op| op.role != Role::Backward);
    let place =
        Vec::from_iter(op.iter().flat_map(|op| op.module().into_iter().chain(op.source()))).join(", ");
    let place = if place.is_empty() { place } else { format!(". The op comes from {place}") };
    Ok((report.skipped || is_forward).then(|| format!("{finding}{place}")))
}
