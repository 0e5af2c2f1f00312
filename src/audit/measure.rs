//! Runs fp32 and a rewrite batch by batch, and compares them.

use super::model::{Rewrite, Subject};
use super::reading::{Distance, Reading};
use super::trace::{Probes, Trace, half_types};
use crate::error::Result;
use crate::ir::DType;
use crate::passes::{Amp, DynamicScale, LossScale};
use crate::train::data::Batch;
use crate::train::{Batches, Session};

/// The gradient's tolerance is this many times that of an output.
pub(super) const GRADIENT_ALLOWANCE: f64 = 10.0;

/// Holds the fp32 weights and the batches that every rewrite is measured on. The weights never change.
pub(crate) struct Auditor<'s> {
    pub subject: Subject,
    /// Where a dynamic scale starts if the settings do not say: at a checkpoint's.
    pub first_scale: Option<f64>,
    pub(super) session: &'s mut Session,
    data: Batches,
    /// The steps whose batches and random numbers are measured.
    pub(super) steps: Vec<u64>,
    tolerance: Option<f64>,
    reference: Trace,
    /// The step whose fp32 results are at hand.
    reference_step: Option<u64>,
}

/// The errors of one batch.
#[derive(Debug, Clone)]
pub(crate) struct Step {
    pub number: u64,
    pub loss: Option<f64>,
    pub reference_loss: Option<f64>,
    pub scale: Option<f64>,
    pub(super) results: Vec<Distance>,
    pub(super) gradients: Vec<Distance>,
}

/// A rewrite's errors on all batches.
#[derive(Debug, Clone)]
pub(crate) struct Measurement {
    pub dtype: DType,
    pub tolerance: f64,
    pub half_flops: f64,
    pub steps: Vec<Step>,
}

/// A measurement with a reading of every tensor.
pub(super) struct Examination {
    pub rewrite: Rewrite,
    pub measurement: Measurement,
    /// For each value, over all batches.
    pub readings: Vec<Option<Reading>>,
    /// The index of the worst step, and the readings of that step alone.
    pub worst: (usize, Vec<Option<Reading>>),
    pub half_types: Vec<Option<DType>>,
    pub scaled: Vec<bool>,
}

/// The loss scale of a run of batches. A dynamic one halves until the gradients are finite.
struct Scaler {
    scale: f64,
    floor: f64,
}

impl<'s> Auditor<'s> {
    /// `session` runs `subject.reference`. The batches and random numbers are those of its next `steps` steps.
    pub fn new(
        subject: Subject,
        session: &'s mut Session,
        data: Batches,
        steps: u64,
        tolerance: Option<f64>,
    ) -> Result<Self> {
        let plain = subject.rewrite(&Amp::new(DType::Fp32))?;
        let reference = Trace::new(session, &subject.model, &plain, Probes::All, &batch_of(&data, 0)?)?;
        let steps = (session.step..session.step.saturating_add(steps)).collect();
        Ok(Self {
            subject,
            first_scale: None,
            session,
            data,
            steps,
            tolerance,
            reference,
            reference_step: None,
        })
    }

    pub(super) fn batch(&self, step: u64) -> Result<Batch> {
        batch_of(&self.data, step)
    }

    /// Measures results and gradients only, and stops at the first batch that uses more than `limit` of the tolerance.
    pub(super) fn measure(&mut self, amp: &Amp, limit: f64) -> Result<Measurement> {
        let rewrite = self.subject.rewrite(amp)?;
        self.with_trace(&rewrite, Probes::None, |this, trace| {
            this.measure_trace(&rewrite, trace, this.scaler(amp, &rewrite), limit)
        })
    }

    /// Calls `search` with a function that measures `amp` at any static scale.
    pub(super) fn at_scales<T>(
        &mut self,
        amp: &Amp,
        search: impl FnOnce(&mut dyn FnMut(f64) -> Result<Measurement>) -> Result<T>,
    ) -> Result<T> {
        let rewrite =
            self.subject.rewrite(&Amp { loss_scale: Some(LossScale::Static(1.0)), ..amp.clone() })?;
        self.with_trace(&rewrite, Probes::None, |this, trace| {
            search(&mut |scale| this.measure_trace(&rewrite, trace, Scaler { scale, floor: scale }, f64::MAX))
        })
    }

    pub(super) fn examine(
        &mut self,
        amp: &Amp,
        on_batch: &mut dyn FnMut() -> Result<()>,
    ) -> Result<Examination> {
        let rewrite = self.subject.rewrite(amp)?;
        let half_types = half_types(&self.subject.model, &rewrite);
        let (mut measurement, mut scaler) = (self.empty_measurement(&rewrite), self.scaler(amp, &rewrite));
        let (mut readings, mut worst) = (Vec::<Option<Reading>>::new(), (0, Vec::new()));
        let scaled = self.with_trace(&rewrite, Probes::Computed, |this, trace| {
            for number in this.steps.clone() {
                let step = this.run_step(trace, number, &mut scaler)?;
                let latest = this.read(trace, &half_types, step.scale.unwrap_or(1.0));
                if readings.is_empty() {
                    readings.clone_from(&latest);
                } else {
                    readings
                        .iter_mut()
                        .flatten()
                        .zip(latest.iter().flatten())
                        .for_each(|(all, one)| all.merge(one));
                }
                if measurement
                    .steps
                    .get(worst.0)
                    .is_none_or(|other| step.least_tolerance() > other.least_tolerance())
                {
                    worst = (measurement.steps.len(), latest);
                }
                measurement.steps.push(step);
                on_batch()?;
            }
            Ok(trace.scaled.clone())
        })?;
        Ok(Examination { rewrite, measurement, readings, worst, half_types, scaled })
    }

    fn with_trace<T>(
        &mut self,
        rewrite: &Rewrite,
        probes: Probes,
        work: impl FnOnce(&mut Self, &Trace) -> Result<T>,
    ) -> Result<T> {
        let batch = self.batch(self.session.step)?;
        let trace = Trace::new(self.session, &self.subject.model, rewrite, probes, &batch)?;
        let outcome = work(self, &trace);
        self.session.unload_block(trace.plan);
        outcome
    }

    fn measure_trace(
        &mut self,
        rewrite: &Rewrite,
        trace: &Trace,
        mut scaler: Scaler,
        limit: f64,
    ) -> Result<Measurement> {
        let mut measurement = self.empty_measurement(rewrite);
        for number in self.steps.clone() {
            measurement.steps.push(self.run_step(trace, number, &mut scaler)?);
            if measurement.tolerance_used() > limit {
                break;
            }
        }
        Ok(measurement)
    }

    fn empty_measurement(&self, rewrite: &Rewrite) -> Measurement {
        let dtype = rewrite.report.dtype;
        let tolerance = self.tolerance.unwrap_or(if dtype == DType::Bf16 { 5e-2 } else { 1e-2 });
        Measurement { dtype, tolerance, half_flops: rewrite.report.half_flops, steps: Vec::new() }
    }

    fn scaler(&self, amp: &Amp, rewrite: &Rewrite) -> Scaler {
        let dynamic = match amp.loss_scale {
            _ if rewrite.report.loss_scale.is_none() => return Scaler { scale: 1.0, floor: 1.0 },
            Some(LossScale::Static(scale)) => return Scaler { scale, floor: scale },
            Some(LossScale::Dynamic(dynamic)) => dynamic,
            _ => DynamicScale::default(),
        };
        let [floor, scale, _] = DynamicScale { init: dynamic.init.or(self.first_scale), ..dynamic }.range();
        Scaler { scale, floor }
    }

    fn run_step(&mut self, trace: &Trace, number: u64, scaler: &mut Scaler) -> Result<Step> {
        let batch = self.batch(number)?;
        if self.reference_step != Some(number) {
            self.reference_step = None;
            self.reference.run(self.session, number, &batch, 1.0)?;
            self.reference_step = Some(number);
        }
        let mut scale = scaler.scale;
        loop {
            trace.run(self.session, number, &batch, scale)?;
            let step = self.compare(trace, number, scale);
            let gradient = step.gradient();
            let may_help = !gradient.reference_broken && !step.results.iter().any(|result| result.broken);
            if !gradient.broken {
                scaler.scale = scale;
            } else if may_help && scale > scaler.floor {
                scale = (scale / 2.0).max(scaler.floor);
                continue;
            } else if may_help {
                // No scale is low enough, and later batches need not find that out again.
                scaler.floor = scaler.scale;
            }
            return Ok(step);
        }
    }

    fn compare(&self, trace: &Trace, number: u64, scale: f64) -> Step {
        let (model, session) = (&self.subject.model, &*self.session);
        let distance = |(index, &value): (usize, &usize)| {
            let factor = if trace.scaled[value] { scale } else { 1.0 };
            let (expected, found) =
                (session.fetched(self.reference.plan, index), session.fetched(trace.plan, index));
            let mut distance = Distance::between(expected, found, factor);
            // Only an output can hold a mask.
            distance.reference_broken |=
                distance.has_mask && (index >= model.results.len() || Some(value) == model.loss);
            distance
        };
        let mut results: Vec<Distance> =
            model.results.iter().chain(&model.gradients).enumerate().map(distance).collect();
        let gradients = results.split_off(model.results.len());
        let loss_index = model.results.iter().position(|&value| Some(value) == model.loss);
        let loss = |trace: &Trace| loss_index.map(|index| mean(session.fetched(trace.plan, index)));
        let scale = trace.has_scale().then_some(scale);
        Step { number, loss: loss(trace), reference_loss: loss(&self.reference), scale, results, gradients }
    }

    fn read(&self, trace: &Trace, half_types: &[Option<DType>], scale: f64) -> Vec<Option<Reading>> {
        let read = |(value, &half): (usize, &Option<DType>)| {
            let (reference, rewritten) =
                (self.reference.probed(self.session, value)?, trace.probed(self.session, value));
            Some(Reading::new(
                &reference,
                rewritten.as_ref(),
                half,
                if trace.scaled[value] { scale } else { 1.0 },
            ))
        };
        half_types.iter().enumerate().map(read).collect()
    }
}

/// The rows that an unshuffled run takes in this step.
fn batch_of(data: &Batches, step: u64) -> Result<Batch> {
    data.get((step % data.count_full() as u64) as usize)
}

fn mean((dtype, bytes): (DType, &[u8])) -> f64 {
    let count = bytes.len() / dtype.size();
    let tensor = crate::ir::Tensor::from_bytes(dtype, &[count], bytes.to_vec());
    tensor.iter().flat_map(|tensor| tensor.values()).sum::<f64>() / count as f64
}

impl Step {
    /// The worst error of an output or the loss.
    pub fn result_error(&self) -> f64 {
        self.results.iter().map(Distance::error).fold(0.0, f64::max)
    }

    /// The error of all gradients, taken as one vector.
    pub fn gradient_error(&self) -> Option<f64> {
        (!self.gradients.is_empty()).then(|| self.gradient().error())
    }

    pub(super) fn gradient(&self) -> Distance {
        let mut all = Distance::default();
        self.gradients.iter().for_each(|one| all.merge(one));
        all
    }

    /// The smallest tolerance that the step meets.
    fn least_tolerance(&self) -> f64 {
        self.result_error().max(self.gradient().error() / GRADIENT_ALLOWANCE)
    }
}

impl Measurement {
    /// How much of the tolerance the worst batch uses; above 1, the rewrite fails.
    pub(super) fn tolerance_used(&self) -> f64 {
        super::reading::ratio(
            self.steps.iter().map(Step::least_tolerance).fold(0.0, f64::max),
            self.tolerance,
        )
    }

    pub fn passes(&self) -> bool {
        self.tolerance_used() <= 1.0
    }

    pub fn result_error(&self) -> f64 {
        self.steps.iter().map(Step::result_error).fold(0.0, f64::max)
    }

    pub fn gradient_error(&self) -> Option<f64> {
        self.steps.iter().filter_map(Step::gradient_error).reduce(f64::max)
    }

    pub fn gradient_tolerance(&self) -> f64 {
        self.tolerance * GRADIENT_ALLOWANCE
    }

    /// The worst error of a result, or of the gradient if that fails. So it is within the tolerance just if all is.
    pub fn error(&self) -> f64 {
        let gradient = self.gradient_error().filter(|&error| error > self.gradient_tolerance());
        self.result_error().max(gradient.unwrap_or(0.0))
    }

    /// The lowest loss scale that any batch ran with.
    pub fn scale(&self) -> Option<f64> {
        self.steps.iter().filter_map(|step| step.scale).reduce(f64::min)
    }
}
