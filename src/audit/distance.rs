//! How far a whole tensor of the rewrite is from fp32's.

use half::f16;
use half::slice::HalfFloatSliceExt;

use crate::ir::{DType, Tensor, non_float};

/// A tensor's dtype and bytes.
pub(super) type Raw<'a> = (DType, &'a [u8]);

/// A logit so far below its row's largest is a mask.
const MASKED: f32 = 500.0;

/// The KL divergence is averaged over as many rows as have this many elements.
const KL_SAMPLE: usize = 1 << 22;

/// Sums of squares for a relative L2 error, and counts for a share.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Distance {
    pub difference: f64,
    pub norm: f64,
    /// As `norm`, of the rewrite's side.
    pub found_norm: f64,
    /// The rewrite has an infinity or a NaN where fp32 has none.
    pub broken: bool,
    /// fp32 has a NaN or +inf. A -inf may be a mask.
    pub reference_broken: bool,
    pub has_mask: bool,
    /// Elements, or rows of logits, and how many of them differ: in value, or in their top class.
    pub count: f64,
    pub differing: f64,
    /// Of logits: those that are not masked.
    pub open: f64,
    /// Of logits: the KL divergence from fp32's probabilities, summed over the rows.
    pub divergence: f64,
}

impl Distance {
    /// Compares two tensors, of which `rewritten` was multiplied by `scale`.
    pub fn between(reference: Raw, rewritten: Raw, scale: f64) -> Self {
        const LANES: usize = 8;
        let (mut total, unscale) = (Self::default(), scale.recip());
        in_blocks(reference, rewritten, 4096, |wide, narrow| {
            [&mut *wide, &mut *narrow]
                .into_iter()
                .for_each(|block| block.resize(block.len().next_multiple_of(LANES), 0.0));
            let mut sums = [[0.0; LANES]; 3];
            for (a, b) in wide.as_chunks::<LANES>().0.iter().zip(narrow.as_chunks::<LANES>().0) {
                for lane in 0..LANES {
                    let (a, b) = (f64::from(a[lane]), f64::from(b[lane]) * unscale);
                    sums[0][lane] += (a - b) * (a - b);
                    sums[1][lane] += a * a;
                    sums[2][lane] += b * b;
                }
            }
            let [difference, norm, found_norm] = sums.map(|lanes| lanes.iter().sum::<f64>());
            if difference.is_finite() {
                total.merge(&Self { difference, norm, found_norm, ..Self::default() });
            } else {
                wide.iter().zip(&*narrow).for_each(|(&a, &b)| total.add(a.into(), f64::from(b) * unscale));
            }
        });
        total
    }

    /// Counts the elements that differ, in two tensors of one integer or boolean dtype.
    pub fn of_exact((dtype, reference): Raw, (_, rewritten): Raw) -> Self {
        let pairs = reference.chunks(dtype.size()).zip(rewritten.chunks(dtype.size()));
        let (count, differing) = (pairs.len() as f64, pairs.filter(|(a, b)| a != b).count() as f64);
        Self { count, differing, ..Self::default() }
    }

    /// Compares logits whose class axis has `classes` elements, `stride` apart.
    pub fn of_logits(reference: Raw, rewritten: Raw, classes: usize, stride: usize) -> Self {
        let mut total = Self::default();
        if classes < 2 || stride == 0 {
            return total;
        }
        let every = (reference.1.len() / reference.0.size()).div_ceil(KL_SAMPLE).max(1);
        let (mut rows, mut sampled) = (0, 0.0);
        let (mut expected, mut found) = (Vec::new(), Vec::new());
        in_blocks(reference, rewritten, classes * stride, |wide, narrow| {
            for start in 0..stride {
                for (row, slab) in [(&mut expected, &*wide), (&mut found, &*narrow)] {
                    row.clear();
                    row.extend(slab[start..].iter().step_by(stride));
                }
                let is_sampled = rows % every == 0;
                total.add_logits(&mut expected, &mut found, is_sampled);
                (rows, sampled) = (rows + 1, sampled + f64::from(is_sampled));
            }
        });
        total.divergence *= ratio(total.count, sampled);
        total
    }

    fn add_logits(&mut self, expected: &mut Vec<f32>, found: &mut Vec<f32>, with_divergence: bool) {
        let top = |row: &[f32]| {
            let largest = row.iter().copied().fold(f32::NEG_INFINITY, f32::max);
            (largest, row.iter().position(|&it| it == largest))
        };
        let ((largest, choice), (found_largest, found_choice)) = (top(expected), top(found));
        self.count += 1.0;
        self.differing += f64::from(choice != found_choice);
        let is_open = |logit: &f32| *logit > largest - MASKED || *logit == largest;
        if !expected.iter().all(is_open) {
            let mut open = expected.iter().map(is_open);
            found.retain(|_| open.next() == Some(true));
            expected.retain(is_open);
        }
        let pairs = || expected.iter().zip(&*found).map(|(&a, &b)| (f64::from(a), f64::from(b)));
        // Sums about the row's largest element, so that a large offset cancels no digits.
        let [mut gaps, mut gap_squares, mut logits, mut squares] = [0.0; 4];
        for (a, b) in pairs() {
            let (gap, logit) = (b - a, a - f64::from(largest));
            (gaps, gap_squares) = (gaps + gap, gap_squares + gap * gap);
            (logits, squares) = (logits + logit, squares + logit * logit);
        }
        // What is not finite in fp32 shows in the outputs and the loss.
        if !squares.is_finite() || expected.is_empty() {
            return;
        }
        let size = expected.len() as f64;
        self.norm += (squares - logits * logits / size).max(0.0);
        self.open += size;
        if !gap_squares.is_finite() {
            self.broken = true;
            return;
        }
        self.difference += (gap_squares - gaps * gaps / size).max(0.0);
        if with_divergence {
            let [mut total, mut found_total, mut weighted] = [0.0; 3];
            for (a, b) in pairs() {
                let (a, b) = (a - f64::from(largest), b - f64::from(found_largest));
                let weight = a.exp();
                (total, found_total, weighted) =
                    (total + weight, found_total + b.exp(), weighted + weight * (a - b));
            }
            self.divergence += (weighted / total + (found_total / total).ln()).max(0.0);
        }
    }

    pub fn add(&mut self, expected: f64, found: f64) {
        self.count += 1.0;
        self.differing += f64::from(expected != found);
        if !expected.is_finite() {
            self.reference_broken |= expected != f64::NEG_INFINITY;
            self.has_mask |= expected == f64::NEG_INFINITY;
            self.broken |= expected == f64::NEG_INFINITY && found != expected;
            return;
        }
        self.norm += expected * expected;
        if found.is_finite() {
            self.difference += (expected - found) * (expected - found);
            self.found_norm += found * found;
        } else {
            self.broken = true;
        }
    }

    pub fn merge(&mut self, other: &Self) {
        self.difference += other.difference;
        self.norm += other.norm;
        self.found_norm += other.found_norm;
        self.broken |= other.broken;
        self.reference_broken |= other.reference_broken;
        self.has_mask |= other.has_mask;
        self.count += other.count;
        self.differing += other.differing;
        self.open += other.open;
        self.divergence += other.divergence;
    }

    pub fn total<'a>(parts: impl IntoIterator<Item = &'a Self>) -> Self {
        let mut total = Self::default();
        parts.into_iter().for_each(|part| total.merge(part));
        total
    }

    pub fn is_finite(&self) -> bool {
        !self.broken && !self.reference_broken
    }

    /// The relative L2 error; infinite if either side is broken.
    pub fn error(&self) -> f64 {
        if self.is_finite() { ratio(self.difference, self.norm).sqrt() } else { f64::INFINITY }
    }

    pub fn share(&self) -> f64 {
        ratio(self.differing, self.count)
    }
}

/// Decodes two tensors side by side, `size` elements at a time.
fn in_blocks(
    reference: Raw,
    rewritten: Raw,
    size: usize,
    mut each: impl FnMut(&mut Vec<f32>, &mut Vec<f32>),
) {
    let (mut wide, mut narrow) = (Vec::new(), Vec::new());
    let blocks =
        reference.1.chunks(size * reference.0.size()).zip(rewritten.1.chunks(size * rewritten.0.size()));
    for (expected, found) in blocks {
        decode(reference.0, expected, &mut wide);
        decode(rewritten.0, found, &mut narrow);
        each(&mut wide, &mut narrow);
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
