//! What is known of one tensor after both runs, and the distance between two whole tensors.

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::probe::Probed;
use crate::ir::{DType, Tensor, non_float};

/// The exponent of fp32's smallest subnormal, which the first bin of a histogram counts.
pub(crate) const LOWEST_EXPONENT: i32 = -149;
const BINS: usize = 277;

/// Sums of squares for a relative L2 error.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Distance {
    pub difference: f64,
    pub norm: f64,
    /// The rewrite has an infinity or a NaN where fp32 has none.
    pub broken: bool,
    /// fp32 has a NaN or +inf. A -inf may be a mask.
    pub reference_broken: bool,
    pub has_mask: bool,
}

impl Distance {
    /// Compares the bytes of two tensors, of which `rewritten` was multiplied by `scale`.
    pub fn between(reference: (DType, &[u8]), rewritten: (DType, &[u8]), scale: f64) -> Self {
        const BLOCK: usize = 4096;
        const LANES: usize = 8;
        let (mut total, unscale) = (Self::default(), scale.recip());
        let (mut wide, mut narrow) = (Vec::with_capacity(BLOCK), Vec::with_capacity(BLOCK));
        let blocks = reference
            .1
            .chunks(BLOCK * reference.0.size())
            .zip(rewritten.1.chunks(BLOCK * rewritten.0.size()));
        for (expected, found) in blocks {
            decode(reference.0, expected, &mut wide);
            decode(rewritten.0, found, &mut narrow);
            [&mut wide, &mut narrow]
                .into_iter()
                .for_each(|block| block.resize(block.len().next_multiple_of(LANES), 0.0));
            let (mut differences, mut norms) = ([0.0; LANES], [0.0; LANES]);
            for (a, b) in wide.as_chunks::<LANES>().0.iter().zip(narrow.as_chunks::<LANES>().0) {
                for lane in 0..LANES {
                    let (a, b) = (f64::from(a[lane]), f64::from(b[lane]) * unscale);
                    differences[lane] += (a - b) * (a - b);
                    norms[lane] += a * a;
                }
            }
            let difference: f64 = differences.iter().sum();
            if difference.is_finite() {
                total.difference += difference;
                total.norm += norms.iter().sum::<f64>();
            } else {
                wide.iter().zip(&narrow).for_each(|(&a, &b)| total.add(a.into(), f64::from(b) * unscale));
            }
        }
        total
    }

    fn add(&mut self, expected: f64, found: f64) {
        if !expected.is_finite() {
            self.reference_broken |= expected != f64::NEG_INFINITY;
            self.has_mask |= expected == f64::NEG_INFINITY;
            self.broken |= expected == f64::NEG_INFINITY && found != expected;
            return;
        }
        self.norm += expected * expected;
        if found.is_finite() {
            self.difference += (expected - found) * (expected - found);
        } else {
            self.broken = true;
        }
    }

    pub fn merge(&mut self, other: &Self) {
        self.difference += other.difference;
        self.norm += other.norm;
        self.broken |= other.broken;
        self.reference_broken |= other.reference_broken;
        self.has_mask |= other.has_mask;
    }

    /// Infinite if either side is broken.
    pub fn error(&self) -> f64 {
        if self.broken || self.reference_broken {
            f64::INFINITY
        } else {
            ratio(self.difference, self.norm).sqrt()
        }
    }
}

fn decode(dtype: DType, bytes: &[u8], into: &mut Vec<f32>) {
    into.clear();
    match dtype {
        DType::Fp32 => into.extend(bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes)),
        DType::Bf16 => {
            into.extend(bytes.as_chunks().0.iter().map(|&[low, high]| f32::from_le_bytes([0, 0, low, high])))
        }
        DType::Fp16 => {
            let halves = Vec::from_iter(bytes.as_chunks().0.iter().copied().map(f16::from_le_bytes));
            into.resize(halves.len(), 0.0);
            halves.convert_to_f32_slice(into);
        }
        DType::Fp64 | non_float!() => {
            let tensor = Tensor::from_bytes(dtype, &[bytes.len() / dtype.size()], bytes.to_vec());
            into.extend(tensor.iter().flat_map(Tensor::values).map(|value| value as f32));
        }
    }
}

/// A share in which nothing out of nothing is 0.
pub(super) fn ratio(part: f64, whole: f64) -> f64 {
    if part == 0.0 { 0.0 } else { part / whole }
}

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

    pub(super) fn is_partly_flushed(&self) -> bool {
        self.flushed > 0.0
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
