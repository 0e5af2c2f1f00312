//! One batch of random data that a program accepts.

use std::collections::BTreeMap;

use super::Stream;
use super::data::{DEFAULT_BATCH_SIZE, Dataset, FeedTypes, Input, check_batch_fits};
use super::domain::Floats;
use crate::error::Result;
use crate::ir::{Tensor, TensorType};
use crate::kernel::scalar::random;

/// The size of an axis other than the first that the program leaves open.
const OPEN_AXIS: usize = 16;

impl Dataset {
    /// Exactly one batch, which every step reads again, so that the data costs neither time nor memory.
    pub fn synthetic(inputs: &[Input], batch_size: Option<usize>, seed: u64) -> Result<Self> {
        // The size asked for counts only if some input takes it; else `new` explains what fixes it.
        let shapes = inputs.iter().map(|input| (input.ty.dtype, shape(input, batch_size)));
        let is_open = inputs.iter().any(|input| input.ty.shape.first() == Some(&-1));
        check_batch_fits(batch_size.filter(|_| is_open).unwrap_or(1), shapes)?;
        let key = Stream::Synthetic.key(seed) as i64;
        let mut tensors = BTreeMap::new();
        for (stream, input) in inputs.iter().enumerate() {
            let uniform = |position: usize| f64::from(random(key, stream as u32, position as u64));
            tensors.insert(input.name.clone(), generate(input, &shape(input, batch_size), uniform)?);
        }
        Self::new("synthetic data", &tensors, inputs, batch_size)
    }
}

/// The types of the slice that each of `ranks` takes of a synthetic batch.
pub(super) fn synthetic_types(inputs: &[Input], batch_size: Option<usize>, ranks: usize) -> FeedTypes {
    let rows = Some(batch_size.unwrap_or(DEFAULT_BATCH_SIZE).div_ceil(ranks));
    let typed = |input: &Input| {
        let sizes = shape(input, rows).into_iter().map(|size| i64::try_from(size).unwrap_or(i64::MAX));
        (input.name.clone(), TensorType::new(input.ty.dtype, Vec::from_iter(sizes)))
    };
    inputs.iter().map(typed).collect()
}

fn shape(input: &Input, batch_size: Option<usize>) -> Vec<usize> {
    let open = |axis| if axis == 0 { batch_size.unwrap_or(DEFAULT_BATCH_SIZE) } else { OPEN_AXIS };
    let sizes = input.ty.shape.iter().enumerate();
    sizes.map(|(axis, &size)| usize::try_from(size).unwrap_or_else(|_| open(axis))).collect()
}

fn generate(input: &Input, shape: &[usize], uniform: impl Fn(usize) -> f64) -> Result<Tensor> {
    let dtype = input.ty.dtype;
    let limit = input.domain.ranges.iter().map(|range| range.limit).min();
    let element = |position: usize| match (limit, input.domain.floats) {
        _ if let Some(length) = input.domain.length => length as f64,
        (Some(limit), _) => (uniform(position) * limit as f64).floor(),
        (_, floats) if floats == Floats::Binary || !dtype.is_float() => (uniform(position) * 2.0).floor(),
        (_, Floats::Positive) => 0.5 + uniform(position),
        (_, Floats::Distribution(axis)) if !shape.is_empty() => {
            let axis = axis.rem_euclid(shape.len() as i64) as usize;
            let stride: usize = shape[axis + 1..].iter().product();
            let class = position / stride % shape[axis];
            let chosen = uniform(position - class * stride) * shape[axis] as f64;
            f64::from(class == chosen as usize)
        }
        // Mean 0 and variance 1, as normalised inputs have.
        _ => (uniform(position) - 0.5) * 12f64.sqrt(),
    };
    Tensor::from_values(dtype, shape, (0..shape.iter().product()).map(element))
}
