//! Says why a run only skips, or has a loss that is not finite.

use crate::audit::explain_step;
use crate::error::{Error, ErrorKind, Result};
use crate::setting::setting_at;
use crate::train::Session;
use crate::train::health::{Health, MOST_BAD_STEPS, Progress};

/// Fails with a diagnosis after too many skips in a row or, once `finished`, if there were only skips.
pub(super) fn check_alive(health: &Health, session: &mut Session, finished: bool) -> Result<()> {
    let Progress { applied, skipped, skips_in_a_row, .. } = health.progress;
    let Some((batch, report)) = health.suspect.as_ref().filter(|(_, report)| report.skipped) else {
        return Ok(());
    };
    let symptom = match skipped {
        _ if skips_in_a_row >= MOST_BAD_STEPS => format!("{skips_in_a_row} steps in a row were skipped"),
        _ if applied > 0 || !finished => return Ok(()),
        1 => "the only step was skipped".to_owned(),
        _ => format!("all {skipped} steps were skipped"),
    };
    let own = explain_step(session, batch, report).unwrap_or_else(|error| {
        Some(format!("the step could not be audited to find the cause: {}", error.message))
    });
    let otherwise = || match session.world().size {
        1 => "the gradients are finite until they are divided by the loss scale; raise it".to_owned(),
        _ => format!(
            "the gradients are finite on each rank, but their sum is not; use {}",
            setting_at("reduce_dtype", "fp32")
        ),
    };
    let cause = first_finding(session, own)?.unwrap_or_else(otherwise);
    let message = format!("{symptom}. In step {}: {cause}", report.step);
    Err(Error::new(ErrorKind::Training, message).on_all_ranks())
}

/// Why the loss of the last step was not finite, as far as that shows after its update.
pub(super) fn explain_loss(health: &Health, session: &mut Session) -> Result<Option<String>> {
    let found =
        health.suspect.as_ref().and_then(|(batch, report)| explain_step(session, batch, report).ok()?);
    first_finding(session, found)
}

/// What the first rank that has found anything says.
fn first_finding(session: &Session, own: Option<String>) -> Result<Option<String>> {
    let world = session.world();
    let own = own.map(|text| if world.size > 1 { format!("on rank {}, {text}", world.rank) } else { text });
    Ok(world.gather(&own)?.into_iter().flatten().next())
}
