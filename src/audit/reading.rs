//! What is known of one tensor after both runs.

use super::distance::{Distance, ratio};
use super::probe::Probed;
use crate::ir::DType;

/// The exponent of fp32's smallest subnormal, which the first bin of a histogram counts.
pub(crate) const LOWEST_EXPONENT: i32 = -149;
const BINS: usize = 277;

/// One tensor in both runs. Ranges and non-finite counts are exact; the rest comes from the sample.
#[derive(Debug, Clone)]
pub(crate) struct Reading {
    /// The largest finite magnitude in fp32, and the smallest above zero (infinite if there is none).
    pub peak: f64,
    pub least: f64,
    /// `peak` times the loss scale, if that multiplies the tensor.
    pub scaled_peak: f64,
    /// The largest finite magnitude in the rewrite.
    pub(super) found_peak: f64,
    /// The sample's counts by binary exponent, with the loss scale applied.
    pub(super) exponents: Vec<u32>,
    pub(super) distance: Distance,
    pub(super) reference_non_finite: f64,
    /// How many more elements are not finite in the rewrite than in fp32.
    pub(super) new_non_finite: f64,
    elements: f64,
    /// Elements that are finite until they are cast to half precision.
    overflows_in_cast: f64,
    /// Some element is too small for half precision, in the sample or not.
    pub(super) is_partly_flushed: bool,
    sampled: f64,
    nonzero: f64,
    subnormal: f64,
    /// Too small for half precision.
    flushed: f64,
    /// Zero in the rewrite, for whatever reason.
    zeroed: f64,
    /// The squared error that rounding below the normal range causes.
    underflow: f64,
}

impl Reading {
    /// `half` is the dtype that the rewrite writes or reads the tensor in, if that is a half type. Data and weights
    /// have no `rewritten` side: they are only rounded.
    pub(super) fn new(
        reference: &Probed,
        rewritten: Option<&Probed>,
        half: Option<DType>,
        scale: f64,
    ) -> Self {
        let stored = rewritten.unwrap_or(reference);
        let mut reading = Self {
            peak: reference.peak,
            least: reference.least,
            scaled_peak: reference.peak * scale,
            found_peak: stored.peak,
            exponents: vec![0; BINS],
            distance: Distance::default(),
            reference_non_finite: reference.non_finite,
            new_non_finite: (stored.non_finite - reference.non_finite).max(0.0),
            elements: reference.elements,
            overflows_in_cast: 0.0,
            is_partly_flushed: half
                .is_some_and(|half| reference.least > 0.0 && half.round(reference.least * scale) == 0.0),
            sampled: reference.sample.len() as f64,
            nonzero: 0.0,
            subnormal: 0.0,
            flushed: 0.0,
            zeroed: 0.0,
            underflow: 0.0,
        };
        let rounded = |value: f64| half.map_or(value, |half| half.round(value));
        let normal = half.map_or(0.0, |half| half.format_or_fp32().smallest_normal());
        let cast_overflows = rounded(stored.peak).is_infinite();
        let mut overflows = 0.0;
        for (&expected, &found) in reference.sample.iter().zip(&stored.sample) {
            let (expected, mut found) = (f64::from(expected), f64::from(found));
            if cast_overflows && found.is_finite() && rounded(found).is_infinite() {
                overflows += 1.0;
            } else if rewritten.is_none() {
                found = rounded(found);
            }
            reading.distance.add(expected, found / scale);
            let scaled = expected * scale;
            if scaled == 0.0 || !scaled.is_finite() {
                continue;
            }
            let exponent = ((scaled.to_bits() >> 52) & 0x7ff) as i32 - 1023;
            reading.exponents[(exponent - LOWEST_EXPONENT).clamp(0, BINS as i32 - 1) as usize] += 1;
            reading.nonzero += 1.0;
            reading.zeroed += f64::from(found == 0.0);
            if scaled.abs() < normal {
                let kept = rounded(scaled);
                *(if kept == 0.0 { &mut reading.flushed } else { &mut reading.subnormal }) += 1.0;
                reading.underflow += ((kept - scaled) / scale).powi(2);
            }
        }
        if cast_overflows {
            reading.overflows_in_cast = (overflows / reading.sampled * reading.elements).max(1.0);
        }
        reading
    }

    /// Adds another batch.
    pub(super) fn merge(&mut self, other: &Self) {
        self.peak = self.peak.max(other.peak);
        self.least = self.least.min(other.least);
        self.scaled_peak = self.scaled_peak.max(other.scaled_peak);
        self.found_peak = self.found_peak.max(other.found_peak);
        self.exponents.iter_mut().zip(&other.exponents).for_each(|(count, more)| *count += more);
        self.distance.merge(&other.distance);
        self.reference_non_finite += other.reference_non_finite;
        self.new_non_finite += other.new_non_finite;
        self.elements += other.elements;
        self.overflows_in_cast += other.overflows_in_cast;
        self.is_partly_flushed |= other.is_partly_flushed;
        self.sampled += other.sampled;
        self.nonzero += other.nonzero;
        self.subnormal += other.subnormal;
        self.flushed += other.flushed;
        self.zeroed += other.zeroed;
        self.underflow += other.underflow;
    }

    /// The relative L2 error against fp32; infinite if the rewrite broke any element.
    pub fn error(&self) -> f64 {
        if self.new_non_finite > 0.0 { f64::INFINITY } else { self.distance.error() }
    }

    /// The root mean square of the difference.
    pub(super) fn absolute_error(&self) -> f64 {
        ratio(self.distance.difference, self.sampled).sqrt()
    }

    /// The share of elements that the rewrite makes infinite or NaN, where it writes them or casts them.
    pub fn overflow(&self) -> f64 {
        ratio(self.new_non_finite + self.overflows_in_cast, self.elements)
    }

    pub(super) fn overflows_when_cast(&self) -> bool {
        self.overflows_in_cast > 0.0
    }

    /// The share of nonzero elements that are subnormal in half precision.
    pub fn subnormal(&self) -> f64 {
        ratio(self.subnormal, self.nonzero)
    }

    /// The share of nonzero elements that become zero.
    pub fn zero(&self) -> f64 {
        ratio(self.zeroed.max(self.flushed), self.nonzero)
    }

    /// The relative error that underflow alone accounts for.
    pub(super) fn underflow_error(&self) -> f64 {
        ratio(self.underflow, self.distance.norm).sqrt()
    }

    /// Each binary exponent that occurs in the sample, with its count.
    pub fn histogram(&self) -> impl Iterator<Item = (i32, u32)> {
        (LOWEST_EXPONENT..).zip(self.exponents.iter().copied()).filter(|(_, count)| *count > 0)
    }
}
