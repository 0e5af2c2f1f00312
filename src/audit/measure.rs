//! Runs fp32 and a rewrite batch by batch, and compares them.

use std::collections::HashMap;

use indexmap::IndexMap;

use super::distance::{Distance, Raw};
use super::judged::{Judged, Measure, usual_limits};
use super::measurement::{Grade, Measurement, Step, error_of};
use super::model::{Rewrite, Subject};
use super::reading::Reading;
use super::survey::Surveyed;
use super::trace::{Probes, Trace, half_types, rounded_inputs};
use crate::error::Result;
use crate::ir::{DType, Tensor};
use crate::passes::{Amp, AmpReport, DynamicScale, LossScale};
use crate::train::data::Batch;
use crate::train::{Batches, Session};

/// Holds the fp32 weights and the batches that every rewrite is measured on. The weights never change.
pub(crate) struct Auditor<'s> {
    pub subject: Subject,
    /// Where a dynamic scale starts if the settings do not say: at a checkpoint's.
    pub first_scale: Option<f64>,
    /// Whether the batches are random numbers.
    pub is_synthetic: bool,
    pub(super) session: &'s mut Session,
    data: Batches,
    /// The steps whose batches and random numbers are measured.
    pub(super) steps: Vec<u64>,
    tolerance: Option<f64>,
    reference: Trace,
    /// The step whose fp32 results are at hand.
    reference_step: Option<u64>,
    /// What each judged value of the state holds before a step.
    before: HashMap<usize, Tensor>,
}

/// A measurement with a reading of every tensor.
pub(super) struct Examination {
    pub rewrite: Rewrite,
    pub measurement: Measurement,
    /// For each value, over all batches.
    pub readings: Vec<Option<Reading>>,
    /// If it fails: the index of the worst step, and the readings of that step alone.
    pub worst: (usize, Vec<Option<Reading>>),
    pub half_types: Vec<Option<DType>>,
    pub scaled: Vec<bool>,
    /// Each product that follows a recipe, over all batches.
    pub surveys: Vec<Surveyed>,
}

/// A rewrite that is ready to run.
struct Trial<'a> {
    rewrite: &'a Rewrite,
    trace: Trace,
    /// fp32 on the weights as the rewrite rounds them, and on the inputs too; each compiled when first needed.
    rounded: [Option<Trace>; 2],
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
        let reference =
            Trace::new(session, &subject.model, (&plain, HashMap::new()), Probes::All, &batch_of(&data, 0)?)?;
        let state = subject.model.judged.iter().filter(|it| it.measure == Measure::State);
        let old = |it: &Judged| Some((it.value, session.get(&subject.model.values[it.value].name).ok()?));
        let before = state.filter_map(old).collect();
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
            before,
            is_synthetic: false,
        })
    }

    /// Leaves the session as it was.
    pub fn close(self) -> Subject {
        self.session.unload_block(self.reference.plan);
        self.subject
    }

    /// The names of the results that have no elements.
    pub(super) fn empty_results(&self) -> impl Iterator<Item = &str> {
        let model = &self.subject.model;
        let empty = model.results.iter().filter(|&&it| self.reference.shape(self.session, it).contains(&0));
        empty.map(|&it| model.values[it].name.as_str())
    }

    pub(super) fn batch(&self, step: u64) -> Result<Batch> {
        batch_of(&self.data, step)
    }

    /// Measures only what is judged, and stops at the first batch that uses more than `limit` of the tolerance.
    pub(super) fn measure(&mut self, amp: &Amp, limit: f64) -> Result<Measurement> {
        let rewrite = self.subject.rewrite(amp)?;
        self.with_trial(&rewrite, Probes::None, |this, trial| {
            this.measure_trial(trial, this.scaler(amp, &rewrite), limit)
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
        self.with_trial(&rewrite, Probes::None, |this, trial| {
            search(&mut |scale| this.measure_trial(trial, Scaler { scale, floor: scale }, f64::MAX))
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
        let mut surveys: IndexMap<_, Surveyed> = IndexMap::new();
        let scaled = self.with_trial(&rewrite, Probes::Computed, |this, trial| {
            let mut broken = Vec::new();
            for number in this.steps.clone() {
                let step = this.run_step(trial, number, &mut scaler, measurement.tolerance)?;
                let latest = this.read(&trial.trace, &half_types, step.scale.unwrap_or(1.0));
                if readings.is_empty() {
                    readings.clone_from(&latest);
                } else {
                    let pairs = readings.iter_mut().flatten().zip(latest.iter().flatten());
                    pairs.for_each(|(all, one)| all.merge(one));
                }
                for one in trial.trace.surveyed(this.session) {
                    surveys.entry((one.op, one.product)).and_modify(|all| all.merge(&one)).or_insert(one);
                }
                broken.push(latest.iter().flatten().filter(|it| it.new_non_finite > 0.0).count());
                worst = (measurement.steps.len(), latest);
                measurement.steps.push(step);
                on_batch()?;
            }
            this.weigh_sensitivity(trial, &mut measurement)?;
            // Which batch is the worst depends on what fails, and that on all of them.
            let index = measurement.worst_step(&broken);
            if !measurement.passes() && index != worst.0 {
                let Step { number, scale, .. } = measurement.steps[index];
                let scale = scale.unwrap_or(1.0);
                this.run_step(trial, number, &mut Scaler { scale, floor: scale }, f64::INFINITY)?;
                worst = (index, this.read(&trial.trace, &half_types, scale));
            }
            Ok(trial.trace.scaled.clone())
        })?;
        surveys.sort_keys();
        Ok(Examination {
            rewrite,
            measurement,
            readings,
            worst,
            half_types,
            scaled,
            surveys: surveys.into_values().collect(),
        })
    }

    fn with_trial<T>(
        &mut self,
        rewrite: &Rewrite,
        probes: Probes,
        work: impl FnOnce(&mut Self, &mut Trial) -> Result<T>,
    ) -> Result<T> {
        let batch = self.batch(self.session.step)?;
        let trace = Trace::new(self.session, &self.subject.model, (rewrite, HashMap::new()), probes, &batch)?;
        let mut trial = Trial { rewrite, trace, rounded: [None, None] };
        let outcome = work(self, &mut trial);
        trial
            .rounded
            .into_iter()
            .flatten()
            .chain([trial.trace])
            .for_each(|trace| self.session.unload_block(trace.plan));
        outcome
    }

    fn measure_trial(&mut self, trial: &mut Trial, mut scaler: Scaler, limit: f64) -> Result<Measurement> {
        let mut measurement = self.empty_measurement(trial.rewrite);
        for number in self.steps.clone() {
            let tolerance = measurement.tolerance * limit.min(1.0);
            measurement.steps.push(self.run_step(trial, number, &mut scaler, tolerance)?);
            if measurement.tolerance_used() > limit {
                return Ok(measurement);
            }
        }
        self.weigh_sensitivity(trial, &mut measurement)?;
        Ok(measurement)
    }

    fn empty_measurement(&self, rewrite: &Rewrite) -> Measurement {
        let AmpReport { dtype, half_flops, recipe, narrow_flops, .. } = rewrite.report;
        let (usual, allowance) = usual_limits(dtype, recipe);
        let (tolerance, planned) = (self.tolerance.unwrap_or(usual), self.steps.len());
        Measurement { dtype, tolerance, allowance, half_flops, narrow_flops, steps: Vec::new(), planned }
    }

    /// The largest finite magnitude that a value has in fp32 in one step.
    pub(super) fn peak(&mut self, step: u64, value: usize) -> Result<f64> {
        self.run_reference(step)?;
        Ok(self.reference.probed(self.session, value).map_or(0.0, |probed| probed.peak))
    }

    /// The memory of a whole step in this mode.
    pub(super) fn planned_bytes(&self, amp: &Amp) -> Result<usize> {
        self.session.planned_bytes(&self.subject.as_run(amp)?, &self.batch(self.steps[0])?.types())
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

    /// Also measures the model's own sensitivity, if that might excuse an error above `tolerance`.
    fn run_step(
        &mut self,
        trial: &mut Trial,
        number: u64,
        scaler: &mut Scaler,
        tolerance: f64,
    ) -> Result<Step> {
        let batch = self.run_reference(number)?;
        let mut step = self.run_scaled(&trial.trace, number, &batch, scaler)?;
        if step.may_be_excused(tolerance) {
            step.sensitivities = self.sensitivities(trial, number, false)?;
        }
        Ok(step)
    }

    fn run_reference(&mut self, number: u64) -> Result<Batch> {
        let batch = self.batch(number)?;
        if self.reference_step != Some(number) {
            self.reference_step = None;
            self.reference.run(self.session, number, &batch, 1.0)?;
            self.reference_step = Some(number);
        }
        Ok(batch)
    }

    /// Looks further for what would excuse the failures: in every batch, since a ReLU that flips is a rare event, and
    /// then with rounded inputs. Those excuse only the gradient, since data that half precision ruins can be cured.
    fn weigh_sensitivity(&mut self, trial: &mut Trial, measurement: &mut Measurement) -> Result<()> {
        for with_inputs in [false, true] {
            for index in 0..measurement.steps.len() {
                let failures = measurement.failures();
                let may_help =
                    |it: &Grade| it.is_excusable() && (!with_inputs || it.measure == Measure::Gradient);
                if failures.is_empty() || !failures.iter().all(may_help) {
                    break;
                }
                let step = &mut measurement.steps[index];
                if step.sensitivities.is_empty() {
                    step.sensitivities = self.sensitivities(trial, step.number, false)?;
                }
                if with_inputs && let Some(own) = step.sensitivities.last_mut() {
                    *own = own.max(self.sensitivities(trial, step.number, true)?.pop().unwrap_or(0.0));
                }
            }
        }
        Ok(())
    }

    /// The error of each part in fp32, once what the rewrite rounds of its weights, and perhaps inputs, is rounded.
    fn sensitivities(&mut self, trial: &mut Trial, number: u64, with_inputs: bool) -> Result<Vec<f64>> {
        let batch = self.run_reference(number)?;
        let rounded = match &mut trial.rounded[usize::from(with_inputs)] {
            Some(trace) => trace,
            none => {
                let (model, plain) = (&self.subject.model, self.subject.rewrite(&Amp::new(DType::Fp32))?);
                let mut rounded = rounded_inputs(model, trial.rewrite);
                rounded.retain(|name, _| with_inputs || !batch.tensors.contains_key(*name));
                none.insert(Trace::new(self.session, model, (&plain, rounded), Probes::None, &batch)?)
            }
        };
        rounded.run(self.session, number, &batch, 1.0)?;
        Ok(self.compare(rounded, number, 1.0).parts.iter().map(error_of).collect())
    }

    fn run_scaled(&mut self, trace: &Trace, number: u64, batch: &Batch, scaler: &mut Scaler) -> Result<Step> {
        let mut scale = scaler.scale;
        loop {
            trace.run(self.session, number, batch, scale)?;
            let step = self.compare(trace, number, scale);
            let gradient = step.gradient();
            let is_broken = |(measure, it): &(Measure, Distance)| measure.is_result() && it.broken;
            let may_help = !gradient.reference_broken && !step.parts.iter().any(is_broken);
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
        let sides = |value| (self.reference.whole(session, value), trace.whole(session, value));
        let between = |value: usize| {
            let (expected, found) = sides(value);
            let mut distance =
                Distance::between(expected, found, if trace.scaled[value] { scale } else { 1.0 });
            // A loss or a gradient holds no mask.
            let is_maskless = Some(value) == model.loss || model.gradients.binary_search(&value).is_ok();
            distance.reference_broken |= distance.has_mask && is_maskless;
            distance
        };
        let distance = |&Judged { value, measure }: &Judged| {
            let (expected, found) = sides(value);
            match measure {
                Measure::Exact => Distance::of_exact(expected, found),
                Measure::Logits { axis, .. } => {
                    let (classes, stride) = class_axis(&self.reference.shape(session, value), axis);
                    Distance::of_logits(expected, found, classes, stride)
                }
                _ => between(value),
            }
        };
        let mut parts = Vec::from_iter(model.judged.iter().map(|it| (it.measure, distance(it))));
        // What one op writes is one change: a norm's mean may rest at zero while its variance moves.
        let state = || model.judged.iter().enumerate().filter(|(_, it)| it.measure == Measure::State);
        let mut changes: HashMap<Option<usize>, f64> = HashMap::new();
        for (part, &Judged { value, .. }) in state() {
            let change =
                |old: &Tensor| Distance::between(sides(value).0, (old.dtype(), old.bytes()), 1.0).difference;
            *changes.entry(model.writer(value)).or_default() +=
                self.before.get(&value).map_or(parts[part].1.norm, change);
        }
        state().for_each(|(part, it)| parts[part].1.norm = changes[&model.writer(it.value)]);

        let gradients = Vec::from_iter(model.gradients.iter().copied().map(between));
        parts.extend((!gradients.is_empty()).then(|| (Measure::Gradient, Distance::total(&gradients))));
        let (reference_loss, loss) = model.loss.map(sides).map(|(a, b)| (mean(a), mean(b))).unzip();
        let scale = trace.has_scale.then_some(scale);
        Step { number, loss, reference_loss, scale, parts, gradients, sensitivities: Vec::new() }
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

/// The size and the stride of the class axis. Where no op names one, it is the last, or an image's channels.
fn class_axis(shape: &[usize], axis: Option<i64>) -> (usize, usize) {
    let rank = shape.len() as i64;
    let axis = axis.unwrap_or(if rank > 3 { 1 } else { -1 }).rem_euclid(rank.max(1)) as usize;
    shape.get(axis).map_or((0, 0), |&classes| (classes, shape[axis + 1..].iter().product()))
}

fn mean((dtype, bytes): Raw) -> f64 {
    let count = bytes.len() / dtype.size();
    let tensor = Tensor::from_bytes(dtype, &[count], bytes.to_vec());
    tensor.iter().flat_map(|tensor| tensor.values()).sum::<f64>() / count as f64
}
