//! Puts a diagnosis into words, with the measured range of loss scales where that is the cure.

use std::fmt;

use super::cause::Cause;
use super::diagnose::{Case, Origin};
use super::judged::Measure;
use super::measure::{Auditor, Examination};
use super::measurement::Measurement;
use super::model::Model;
use super::reading::Reading;
use super::report::{figure, percent};
use super::torch;
use crate::error::Result;
use crate::ir::{Role, VarKind};
use crate::ops::Form;
use crate::passes::{Amp, Like};
use crate::setting::setting_at;
use crate::train::data::Batch;

/// Scales are searched among the powers of two with these exponents.
const EXPONENTS: (i32, i32) = (-40, 60);

const USUAL_SCALE: f64 = 32768.0;

/// The first op at fault, and why. Its `Display` is the whole diagnosis.
#[derive(Debug, Clone)]
pub(crate) struct Finding {
    pub cause: Cause,
    /// The op's type and output, and its ONNX node.
    pub first_bad_op: String,
    /// The op in the model.
    pub op: Option<usize>,
    /// The type of the op, which may also be an optimizer.
    pub kind: Option<String>,
    /// The value whose range tells the story.
    pub value: Option<usize>,
    /// The constant at fault is one of fp32's limits, or near one.
    pub is_of_finfo: bool,
    pub detail: String,
    pub remedy: String,
    /// The lowest and the highest loss scale that meet the tolerance.
    pub scales: Option<(f64, f64)>,
    /// For lost updates, the cheapest way to keep them.
    pub cheapest: Option<&'static str>,
}

impl Finding {
    /// One that names no op of the model, and has no remedy yet.
    pub(super) fn new(cause: Cause, first_bad_op: String, detail: String) -> Self {
        let (op, kind, value, remedy, scales, is_of_finfo, cheapest) = Default::default();
        Self { cause, first_bad_op, op, kind, value, detail, remedy, scales, is_of_finfo, cheapest }
    }
}

impl Auditor<'_> {
    /// Explains an examination that failed.
    pub(super) fn explain(&mut self, amp: &Amp, exam: &Examination) -> Result<Option<Finding>> {
        let case = Case::new(&self.subject.model, exam);
        let Some(origin) = case.origin() else { return Ok(None) };
        let origin = as_written(case.model, origin, self.subject.is_of_run());
        let is_backward = case.model.nodes[origin.op()].op.role == Role::Backward;
        let about_scale = match origin {
            Origin::Given { .. } | Origin::Reference { .. } => false,
            Origin::Overflow { .. } | Origin::Underflow { .. } => is_backward,
            // Subnormal gradients may lose a little at each of many ops.
            _ => is_backward && exam.measurement.dtype.has_short_range(),
        };
        let used = case.step.scale.unwrap_or(1.0);
        let batch = self.batch(case.step.number)?;
        // A backward pass with no seed cannot be scaled, and then there is no range to give.
        let scales = if about_scale { self.working_scales(amp).unwrap_or_default() } else { None };
        let scales = scales.filter(|(lowest, highest)| !(*lowest..=*highest).contains(&used));
        Ok(Some(word(&Case::new(&self.subject.model, exam), origin, scales, &batch, amp.like)))
    }

    /// Bisects for the highest scale with finite gradients, then for the lowest that meets the tolerance.
    fn working_scales(&mut self, amp: &Amp) -> Result<Option<(f64, f64)>> {
        self.at_scales(amp, |measure| {
            let mut at = |exponent: i32| measure(2f64.powi(exponent));
            let overflows = first_where(EXPONENTS, |exponent| {
                Ok(at(exponent)?.steps.iter().any(|it| it.gradient().broken))
            })?;
            let works =
                |it: Measurement| it.grades().all(|it| it.measure != Measure::Gradient || it.used() <= 1.0);
            // An infinity may be hidden at the very top of the range, leaving a finite but wrong gradient.
            for highest in (overflows - 3..overflows).rev().filter(|exponent| *exponent >= EXPONENTS.0) {
                if works(at(highest)?) {
                    let lowest = first_where((EXPONENTS.0, highest), |exponent| Ok(works(at(exponent)?)))?;
                    return Ok(Some((2f64.powi(lowest), 2f64.powi(highest))));
                }
            }
            Ok(None)
        })
    }
}

/// Moves the blame from an op that the author never wrote to the one that it serves: from a constant of an ONNX
/// node, and in a program that is `rewritten` from a cast.
fn as_written(model: &Model, origin: Origin, rewritten: bool) -> Origin {
    let is_cast = |op: &usize| rewritten && model.form(*op) == Form::Cast;
    let served = |op: usize| {
        let reader = *model.readers(model.output(op)?).first()?;
        let node = |op: usize| model.nodes[op].op.node.as_ref();
        let is_part = model.form(op) == Form::Constant && node(op).is_some() && node(op) == node(reader);
        (is_part || is_cast(&op)).then_some(reader)
    };
    let uncast = |value: usize| model.reads(model.writer(value).filter(is_cast)?).first().copied();
    origin.moved(|op| served(op).unwrap_or(op), |value| uncast(value).unwrap_or(value))
}

/// The first number from `low` on for which `holds` is true, taking it to be true from there up and at `high`.
fn first_where((mut low, mut high): (i32, i32), mut holds: impl FnMut(i32) -> Result<bool>) -> Result<i32> {
    while low < high {
        let middle = (low + high).div_euclid(2);
        if holds(middle)? { high = middle } else { low = middle + 1 }
    }
    Ok(high)
}

fn word(case: &Case, origin: Origin, scales: Option<(f64, f64)>, batch: &Batch, like: Like) -> Finding {
    let (model, op) = (case.model, origin.op());
    let dtype = case.exam.measurement.dtype;
    let value = origin.value().or(model.output(op));
    let is_backward = model.nodes[op].op.role == Role::Backward;
    let is_too_low = scales.is_some_and(|(lowest, _)| case.step.scale.unwrap_or(1.0) < lowest);
    let cause = match origin {
        _ if is_too_low => Cause::GradientsLost,
        _ if scales.is_some() => Cause::ScaleTooHigh,
        Origin::Given { value, .. } if model.values[value].kind == VarKind::Data => Cause::BadData,
        Origin::Given { .. } => Cause::BadWeights,
        Origin::Reference { .. } => Cause::NotFiniteInFp32,
        Origin::Overflow { .. } if !is_backward => Cause::ForwardOverflow,
        Origin::Overflow { .. } => Cause::BackwardOverflow,
        Origin::Underflow { value, .. } if is_backward && is_gradient(model, value) => Cause::GradientsLost,
        Origin::Constant { .. } => Cause::Constant,
        Origin::State { .. } => Cause::StateLost,
        _ => Cause::PrecisionLost,
    };
    let mut detail = value.map_or_else(String::new, |value| describe(case, origin, value, batch));
    let mut remedy = cause.remedy(model.kind(op), Some(dtype));
    if let Some((lowest, highest)) = scales {
        detail += &format!(". Loss scales from {} to {} work", power(lowest), power(highest));
        let middle = ((lowest.log2() + highest.log2()) / 2.0).ceil().exp2();
        // The usual scale, if that leaves room for both larger and smaller gradients.
        let advised = USUAL_SCALE.clamp(middle.min(lowest * 1024.0), middle.max(highest / 16.0));
        remedy = format!("Use {}", setting_at("loss_scale", advised));
    }
    let remedy = torch::remedy(like, dtype, cause, origin, model.form(op)).unwrap_or(remedy);
    let remedy = match origin {
        Origin::Reference { .. } if model.came_in_half => {
            "Check the op's inputs. The file is in half precision and may have lost an epsilon, so audit one in fp32 too".to_owned()
        }
        _ => remedy,
    };
    let (first_bad_op, kind) = (name_op(model, origin), Some(model.kind(op).to_owned()));
    let is_of_finfo =
        matches!(origin, Origin::Constant { constant, .. } if !(1e-37..1e38).contains(&constant.abs()));
    Finding {
        is_of_finfo,
        op: Some(op),
        kind,
        value,
        remedy,
        scales,
        ..Finding::new(cause, first_bad_op, detail)
    }
}

/// The op, with the other op or the input that shares the blame.
fn name_op(model: &Model, origin: Origin) -> String {
    let op = model.describe(origin.op(), origin.value());
    let read = origin.value().filter(|value| !model.writes(origin.op()).contains(value));
    match (origin, read.map(|value| (value, model.writer(value)))) {
        (Origin::State { value, .. }, _) => format!("{op}, which updates {}", model.values[value].name),
        (Origin::Rounding { shows, .. }, _) if shows != origin.op() => {
            format!("{op}, ahead of {}", model.describe(shows, None))
        }
        (_, Some((value, Some(writer)))) => {
            format!("{op}, on the result of {}", model.describe(writer, Some(value)))
        }
        (_, Some((value, None))) => format!("{op}, on {}", model.values[value].name),
        (_, None) => op,
    }
}

fn is_gradient(model: &Model, value: usize) -> bool {
    model.writer(value).is_some_and(|op| model.nodes[op].op.role == Role::Backward)
}

/// What happens to the value, in figures.
fn describe(case: &Case, origin: Origin, value: usize, batch: &Batch) -> String {
    let (model, dtype) = (case.model, case.exam.measurement.dtype);
    let name = &model.values[value].name;
    let Some(reading) = case.reading(value) else { return format!("`{name}` differs from fp32") };
    let scale = case.step.scale.filter(|_| case.exam.scaled[value]);
    let scaled =
        scale.map_or_else(String::new, |scale| format!(" before the loss scale of {}", power(scale)));
    let range = format!("`{name}` {} in fp32{scaled}", span(reading));
    let digits = f64::from(dtype.format_or_fp32().mantissa_bits);
    let spacing = figure((reading.peak.log2().floor() - digits).exp2());
    let steps = format!("{range}, where {dtype} has steps of up to {spacing}");
    match origin {
        Origin::Given { .. } => bad_element(batch, name).unwrap_or_else(|| format!("`{name}` is not finite")),
        Origin::Reference { .. } => format!("`{name}` is not finite, although the op's inputs are"),
        Origin::Overflow { .. } => {
            let (limit, share) = (figure(dtype.format_or_fp32().largest()), percent(reading.overflow()));
            let hidden = match case.step.result_error().is_finite() && case.fails_forward() {
                true => ". The infinities vanish later on, so the results are finite but wrong",
                false => "",
            };
            format!("{range}, and {dtype} ends at {limit}: {share} of it overflows{hidden}")
        }
        Origin::Underflow { .. } => {
            let (zero, subnormal) = (percent(reading.zero()), percent(reading.subnormal()));
            let normal = figure(dtype.format_or_fp32().smallest_normal());
            format!(
                "{range}, and {dtype} fades out below {normal}: {zero} of it is lost to zero and {subnormal} is subnormal"
            )
        }
        Origin::Constant { constant, .. } if constant == 0.0 || constant.is_infinite() => {
            format!(
                "a constant is {constant} in the file, as saving in half precision leaves an epsilon or a mask; {range}"
            )
        }
        Origin::Constant { constant, .. } => {
            format!(
                "a constant of magnitude {} becomes {} in {dtype}; {range}",
                figure(constant.abs()),
                figure(dtype.round(constant).abs())
            )
        }
        Origin::Rounding { shows, .. } => {
            let result = model.output(shows);
            let failure = case.failures.iter().find(|it| it.value(&model.judged) == result);
            let effect = match failure.map(|it| (it.measure, it.error)) {
                Some((Measure::Exact, share)) => {
                    format!("another result in {} of its elements", percent(share))
                }
                Some((Measure::Logits { .. }, error)) => {
                    format!("an error of {} once centred", figure(error))
                }
                _ => format!("an error of {}", figure(result.map_or(0.0, |value| case.error(value)))),
            };
            format!("{steps}. That gives {} {effect}", model.describe(shows, None))
        }
        Origin::State { .. } => {
            let failure = case
                .failures
                .iter()
                .find(|it| it.measure == Measure::State && it.value(&model.judged) == Some(value));
            format!(
                "{steps}. Its change in a step has an error of {}",
                figure(failure.map_or(0.0, |it| it.error))
            )
        }
        Origin::Accumulation { .. } => {
            let failure = case.failures.iter().find(|it| it.value(&model.judged) == Some(value));
            let error = figure(failure.map_or(reading.error(), |it| it.error));
            format!("{range}. Its error of {error} is the sum of many roundings, of which none stands out")
        }
    }
}

/// Such as `spans 0.5 to 90000`.
pub(super) fn span(reading: &Reading) -> String {
    match figure(reading.least.min(reading.peak)) {
        least if least == figure(reading.peak) => format!("has the magnitude {least}"),
        least => format!("spans {least} to {}", figure(reading.peak)),
    }
}

/// A loss scale, as a power of two where the plain number would be hard to read.
fn power(scale: f64) -> String {
    let exponent = scale.log2();
    if exponent.fract() == 0.0 && !(0.0..=16.0).contains(&exponent) {
        format!("2^{exponent}")
    } else {
        scale.to_string()
    }
}

fn bad_element(batch: &Batch, name: &str) -> Option<String> {
    let tensor = batch.tensors.get(name)?;
    let (position, value) = tensor.values().enumerate().find(|(_, value)| !value.is_finite())?;
    Some(format!("row {} of `{name}` holds {value}", batch.rows[position * batch.rows.len() / tensor.len()]))
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { cause, first_bad_op, detail, remedy, .. } = self;
        write!(f, "{cause}: the first op at fault is {first_bad_op}; {detail}. {remedy}")
    }
}
