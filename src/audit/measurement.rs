//! A rewrite's errors on all batches, and whether they are within the tolerance.

use super::distance::{Distance, ratio};
use super::judged::{ALLOWANCE, Judged, Measure};
use crate::ir::DType;

/// A gradient's error within this many times that of fp32 on rounded weights and inputs is the model's own sensitivity.
const GRADIENT_SENSITIVITY: f64 = 3.0;
/// The same in the forward pass, where errors add up and each layer rounds several results beside its weight.
const FORWARD_SENSITIVITY: f64 = 6.0;

/// The errors of one batch.
#[derive(Debug, Clone)]
pub(crate) struct Step {
    pub number: u64,
    pub loss: Option<f64>,
    pub reference_loss: Option<f64>,
    pub scale: Option<f64>,
    /// One for each of the model's judged values, then the whole gradient's if there is one.
    pub(super) parts: Vec<(Measure, Distance)>,
    /// One for each weight.
    pub(super) gradients: Vec<Distance>,
    /// For each part, the error of fp32 on rounded weights; the gradient's may be with rounded inputs too.
    /// Empty unless an error called for it.
    pub(super) sensitivities: Vec<f64>,
}

#[derive(Debug, Clone)]
pub(crate) struct Measurement {
    pub dtype: DType,
    pub tolerance: f64,
    /// The multiple of that for the gradient and for changes of state.
    pub(super) allowance: f64,
    pub half_flops: f64,
    pub narrow_flops: Option<f64>,
    pub steps: Vec<Step>,
    /// A measurement may stop before it has this many steps.
    pub(super) planned: usize,
}

/// One part of the steps, over all batches.
#[derive(Debug, Clone, Copy)]
pub(super) struct Grade {
    pub part: usize,
    pub measure: Measure,
    /// In the worst batch, or for a share that differs, over all.
    pub error: f64,
    pub total: Distance,
    /// What the tolerance allows.
    pub limit: f64,
    pub sensitivity: f64,
    /// The limit, or what the model's own sensitivity accounts for.
    allowed: f64,
}

/// The error of a part in one batch.
pub(super) fn error_of((measure, distance): &(Measure, Distance)) -> f64 {
    match measure {
        Measure::Exact => distance.share(),
        // Only their probabilities are used, and an error that is small beside 1 changes those as little.
        _ if measure.is_inner_logits() => {
            Distance { norm: distance.norm.max(distance.open), ..*distance }.error()
        }
        _ => distance.error(),
    }
}

impl Step {
    /// The worst error of an output or the loss.
    pub fn result_error(&self) -> f64 {
        self.parts.iter().filter(|(measure, _)| measure.is_result()).map(error_of).fold(0.0, f64::max)
    }

    /// The error of all gradients, taken as one vector.
    pub fn gradient_error(&self) -> Option<f64> {
        (!self.gradients.is_empty()).then(|| self.gradient().error())
    }

    pub(super) fn gradient(&self) -> Distance {
        Distance::total(&self.gradients)
    }

    /// Whether the model's own sensitivity might excuse an error above `tolerance`.
    pub(super) fn may_be_excused(&self, tolerance: f64) -> bool {
        let is_over = |part: &(Measure, Distance)| error_of(part) > tolerance * part.0.allowance(ALLOWANCE);
        self.parts.iter().all(|(_, it)| it.is_finite())
            && self.parts.iter().any(|it| !it.0.is_result() && is_over(it))
    }
}

impl Grade {
    /// Whether an error of its kind may be the model's own sensitivity.
    pub fn is_excusable(&self) -> bool {
        self.total.is_finite()
            && match self.measure {
                // A sensitive model turns its gradient. One of another length has been flushed or blown up.
                Measure::Gradient => (0.25..=4.0).contains(&ratio(self.total.found_norm, self.total.norm)),
                Measure::State => true,
                measure => measure.is_inner_logits() && self.error <= ALLOWANCE * self.limit,
            }
    }

    fn excused(self) -> Self {
        let accounted = match self.measure {
            _ if !self.is_excusable() => 0.0,
            // The change is noise in fp32 too, as that of an average which has settled.
            Measure::State if self.sensitivity > self.limit => f64::MAX,
            _ if !self.sensitivity.is_finite() => 0.0,
            Measure::Gradient => GRADIENT_SENSITIVITY * self.sensitivity,
            _ => FORWARD_SENSITIVITY * self.sensitivity,
        };
        Self { allowed: self.limit.max(accounted), ..self }
    }

    /// Above 1, it fails.
    pub fn used(&self) -> f64 {
        if self.limit.is_finite() { ratio(self.error, self.allowed) } else { 0.0 }
    }

    pub fn is_excused(&self) -> bool {
        self.error > self.limit && self.used() <= 1.0
    }

    pub fn value(&self, judged: &[Judged]) -> Option<usize> {
        judged.get(self.part).map(|it| it.value)
    }
}

impl Measurement {
    pub(super) fn grades(&self) -> impl Iterator<Item = Grade> {
        let parts = self.steps.first().into_iter().flat_map(|step| &step.parts);
        let mut grades = Vec::from_iter(parts.enumerate().map(|(part, &(measure, _))| {
            let total = Distance::total(self.steps.iter().map(|step| &step.parts[part].1));
            let sensitivities = self.steps.iter().filter_map(|step| step.sensitivities.get(part).copied());
            Grade {
                part,
                measure,
                error: match measure {
                    // One flipped choice may be a large share of a small batch.
                    Measure::Exact => total.share() * self.steps.len() as f64 / self.planned as f64,
                    _ => self.steps.iter().map(|step| error_of(&step.parts[part])).fold(0.0, f64::max),
                },
                total,
                limit: self.tolerance * measure.allowance(self.allowance),
                sensitivity: sensitivities.fold(0.0, f64::max),
                allowed: 0.0,
            }
            .excused()
        }));
        // A loss is one number, whose own sensitivity may be small by chance. It inherits that of its logits.
        let excused = grades.iter().filter(|it| it.measure.is_inner_logits() && it.is_excused());
        let inherited = excused.map(|it| it.error).fold(0.0, f64::max);
        let losses = grades.iter_mut().filter(|it| it.measure == Measure::Loss);
        losses.for_each(|loss| loss.allowed = loss.allowed.max(inherited));
        grades.into_iter()
    }

    /// The failures to explain, worst first: those of the forward pass, or else the gradient's.
    pub(super) fn failures(&self) -> Vec<Grade> {
        let (gradient, mut forward): (Vec<Grade>, Vec<Grade>) =
            self.grades().filter(|it| it.used() > 1.0).partition(|it| it.measure == Measure::Gradient);
        forward.sort_by(|a, b| b.used().total_cmp(&a.used()));
        // A gradient that is not finite ends a run, and a result that is a little off does not explain that.
        let is_dead = gradient.iter().any(|it| !it.total.is_finite());
        match forward.first() {
            Some(worst) if !is_dead || worst.used() > ALLOWANCE => forward,
            _ => gradient,
        }
    }

    /// The index of the batch in which the first of those failures is worst; of equals, that with the most `damage`.
    pub(super) fn worst_step(&self, damage: &[usize]) -> usize {
        let Some(&Grade { part, .. }) = self.failures().first() else { return 0 };
        let error = |index: usize| error_of(&self.steps[index].parts[part]);
        let order = |&a: &usize, &b: &usize| error(b).total_cmp(&error(a)).then(damage[b].cmp(&damage[a]));
        (0..self.steps.len()).min_by(order).unwrap_or(0)
    }

    /// How much of the tolerance the worst part uses; above 1, the rewrite fails.
    pub(super) fn tolerance_used(&self) -> f64 {
        self.grades().map(|grade| grade.used()).fold(0.0, f64::max)
    }

    pub fn passes(&self) -> bool {
        self.tolerance_used() <= 1.0
    }

    pub fn result_error(&self) -> f64 {
        self.grades().filter(|it| it.measure.is_result()).map(|it| it.error).fold(0.0, f64::max)
    }

    pub fn gradient_error(&self) -> Option<f64> {
        self.steps.iter().filter_map(Step::gradient_error).reduce(f64::max)
    }

    /// The worst error in a change of state, of those that the model's own sensitivity does not account for.
    pub fn state_error(&self) -> Option<f64> {
        let state = self.grades().filter(|it| it.measure == Measure::State && !it.is_excused());
        state.map(|it| it.error).reduce(f64::max)
    }

    pub fn gradient_tolerance(&self) -> f64 {
        self.tolerance * self.allowance
    }

    /// The worst error of a result, or of whatever fails in its stead.
    pub fn error(&self) -> f64 {
        let results_pass = self.grades().all(|it| !it.measure.is_result() || it.used() <= 1.0);
        let counts = |it: &Grade| {
            it.measure.is_result() || it.used() > 1.0 && (results_pass || it.measure == Measure::Gradient)
        };
        self.grades().filter(counts).map(|grade| grade.error).fold(0.0, f64::max)
    }

    /// The lowest loss scale that any batch ran with.
    pub fn scale(&self) -> Option<f64> {
        self.steps.iter().filter_map(|step| step.scale).reduce(f64::min)
    }
}
