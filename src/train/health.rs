//! Watches a run for the two ways in which it can fail: every step is skipped, or its state diverges.

use std::collections::HashSet;
use std::fmt;

use super::data::Batch;
use super::{Session, StepReport};
use crate::error::Result;
use crate::formats::Tensors;
use crate::ir::graph::DefUse;
use crate::ir::{Tensor, VarKind};

/// After this many bad steps in a row, a run is dead.
pub(crate) const MOST_BAD_STEPS: u64 = 100;

/// How a run has gone, counting the steps before a resume.
#[derive(Debug, Clone, Copy, Default, serde::Serialize, serde::Deserialize)]
pub(crate) struct Progress {
    pub applied: u64,
    pub skipped: u64,
    pub skips_in_a_row: u64,
    /// The first release's checkpoints lack it.
    #[serde(default)]
    pub updates: u64,
}

/// Why a state is no use to go on from.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Divergence {
    Weights(String),
    /// Other state, such as a moment or an accumulator.
    State(String),
    Loss,
}

#[derive(Default)]
pub(crate) struct Health {
    pub progress: Progress,
    /// The state that steps carry on, weights first, each with whether it began with an infinity, as a mask does.
    watched: Vec<(String, bool)>,
    /// The batch and the step by which the loss is judged: the last whose loss was finite, else the last applied.
    witness: Option<(Batch, u64)>,
    has_seen_finite_loss: bool,
    /// The run was resumed from a state that had diverged.
    began_diverged: bool,
    pub bad_losses_in_a_row: u64,
    /// The last step, if it was skipped or its loss was not finite.
    pub suspect: Option<(Batch, StepReport)>,
}

impl Health {
    pub fn resumed(progress: Progress, began_diverged: bool) -> Self {
        Self { progress, began_diverged, ..Self::default() }
    }

    /// Notes the state that the first run begins with.
    pub fn begin(&mut self, session: &mut Session) -> Result<()> {
        if !self.watched.is_empty() {
            return Ok(());
        }
        let graph = DefUse::of(&session.program.main);
        let read: HashSet<&str> =
            graph.values().filter(|value| graph.writer(*value).is_none()).map(|it| graph.name(it)).collect();
        let written = session.written_by_main();
        let mut carried: Vec<_> = (session.initialised())
            .filter(|var| written.contains(var.name.as_str()) && read.contains(var.name.as_str()))
            .map(|var| (var.kind != VarKind::Param, var.name.clone()))
            .collect();
        carried.sort_by_key(|(is_state, _)| *is_state);
        for (_, name) in carried {
            let is_mask = !self.began_diverged && !is_finite(&session.get(&name)?);
            self.watched.push((name, is_mask));
        }
        Ok(())
    }

    pub fn record(&mut self, batch: Batch, report: &StepReport) {
        let progress = &mut self.progress;
        progress.applied += u64::from(!report.skipped);
        progress.skipped += u64::from(report.skipped);
        progress.skips_in_a_row = if report.skipped { progress.skips_in_a_row + 1 } else { 0 };
        progress.updates += u64::from(report.updated);
        let is_finite = report.loss.is_none_or(f64::is_finite);
        self.bad_losses_in_a_row = if is_finite { 0 } else { self.bad_losses_in_a_row + 1 };
        self.suspect = (report.skipped || !is_finite).then(|| (batch.clone(), report.clone()));
        self.has_seen_finite_loss |= is_finite;
        if is_finite || (!report.skipped && !self.has_seen_finite_loss) {
            self.witness = Some((batch, report.step));
        }
    }

    /// The first variable that is not finite on any rank. `captured` saves reading the state again.
    pub fn check_state(
        &self,
        session: &mut Session,
        captured: Option<&Tensors>,
    ) -> Result<Option<Divergence>> {
        let mut first = None;
        for (name, is_mask) in &self.watched {
            let tensor =
                captured.and_then(|it| it.get(name)).cloned().map_or_else(|| session.get(name), Ok)?;
            if !is_finite(&tensor) && (!is_mask || tensor.values().any(f64::is_nan)) {
                first = Some(name.clone());
                break;
            }
        }
        let first = session.world().gather(&first)?.into_iter().flatten().next();
        Ok(first.map(|name| match session.program.main.var(&name).map(|var| var.kind) {
            Some(VarKind::Param) => Divergence::Weights(name),
            _ => Divergence::State(name),
        }))
    }

    /// As [`Self::check_state`], and also runs a forward pass: weights blow up long before they overflow.
    pub fn check(&self, session: &mut Session, captured: Option<&Tensors>) -> Result<Option<Divergence>> {
        if let Some(divergence) = self.check_state(session, captured)? {
            return Ok(Some(divergence));
        }
        let Some((batch, step)) = &self.witness else {
            return Ok(self.began_diverged.then_some(Divergence::Loss));
        };
        // A state is not condemned for want of the memory to test it.
        let is_finite = session.has_finite_loss(batch, *step).unwrap_or(true);
        // A rank whose slice has nothing to count may have 0 / 0 for a loss.
        Ok((!session.world().any(is_finite)?).then_some(Divergence::Loss))
    }
}

/// Reads only the exponents, since this goes over all the state of a large model.
fn is_finite(tensor: &Tensor) -> bool {
    fn none_is_full<const SIZE: usize>(bytes: &[u8], mantissa_bits: i32) -> bool {
        let exponent = 0x7FFF & (u16::MAX << (mantissa_bits + 16 - 8 * SIZE as i32));
        let tops =
            bytes.as_chunks::<SIZE>().0.iter().map(|it| u16::from_le_bytes([it[SIZE - 2], it[SIZE - 1]]));
        tops.fold(true, |all, top| all & (top & exponent != exponent))
    }
    let (dtype, mantissa_bits) = (tensor.dtype(), tensor.dtype().format_or_fp32().mantissa_bits);
    match dtype.size() {
        2 if dtype.is_float() => none_is_full::<2>(tensor.bytes(), mantissa_bits),
        4 if dtype.is_float() => none_is_full::<4>(tensor.bytes(), mantissa_bits),
        _ => tensor.values().all(f64::is_finite),
    }
}

impl fmt::Display for Divergence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Weights(name) => write!(f, "the weights are not finite, first `{name}`"),
            Self::State(name) => write!(f, "the state `{name}` is not finite"),
            Self::Loss => write!(f, "the weights give a loss that is not finite"),
        }
    }
}

#[test]
fn finiteness_agrees_with_the_values() {
    use crate::ir::DType::{Bf16, Fp16, Fp32, Fp64};

    for dtype in [Fp16, Bf16, Fp32, Fp64] {
        for value in [0.0, -1e-30, 65504.0, -65536.0, 3.3e38, 1e300, f64::NEG_INFINITY, f64::NAN] {
            let tensor = Tensor::from_values(dtype, &[3], [1.0, value, 2.0].into_iter()).unwrap();
            assert_eq!(is_finite(&tensor), tensor.values().all(f64::is_finite), "{value} in {dtype}");
        }
    }
}
