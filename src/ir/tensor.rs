//! Tensors in host memory: weights, batches and fetched values.

use std::fmt;

use bytes::Bytes;
use half::{bf16, f16};

use super::{DType, TensorType};
use crate::error::{Error, Result};

/// An immutable row-major tensor. Clones share the data.
#[derive(Clone, PartialEq)]
pub struct Tensor {
    dtype: DType,
    shape: Vec<usize>,
    bytes: Bytes,
}

impl Tensor {
    /// An fp32 tensor. Fails unless `values` fills `shape` exactly.
    pub fn from_f32(shape: &[usize], values: &[f32]) -> Result<Self> {
        Self::from_bytes(DType::Fp32, shape, values.iter().flat_map(|value| value.to_le_bytes()).collect())
    }

    /// An int64 tensor. Fails unless `values` fills `shape` exactly.
    pub fn from_i64(shape: &[usize], values: &[i64]) -> Result<Self> {
        Self::from_bytes(DType::Int64, shape, values.iter().flat_map(|value| value.to_le_bytes()).collect())
    }

    /// A tensor of any dtype, from its little-endian bytes. Fails unless they fill `shape` exactly.
    pub fn from_bytes(dtype: DType, shape: &[usize], bytes: Vec<u8>) -> Result<Self> {
        Self::from_shared(dtype, shape, bytes.into())
    }

    /// Borrows from a larger buffer, such as a file's contents.
    pub(crate) fn from_shared(dtype: DType, shape: &[usize], bytes: Bytes) -> Result<Self> {
        let needed = shape.iter().try_fold(dtype.size(), |size, &axis| size.checked_mul(axis));
        if needed != Some(bytes.len()) {
            let given = bytes.len();
            return Err(Error::data(format!("{given} bytes do not fill a {dtype}{shape:?} tensor exactly")));
        }
        Ok(Self { dtype, shape: shape.to_vec(), bytes })
    }

    /// Rounds each value to `dtype`.
    pub(crate) fn from_values(
        dtype: DType,
        shape: &[usize],
        values: impl Iterator<Item = f64>,
    ) -> Result<Self> {
        Self::from_bytes(dtype, shape, encode(dtype, values))
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The elements' little-endian bytes.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// The elements, converted to `f64`.
    pub fn to_f64(&self) -> Vec<f64> {
        self.values().collect()
    }

    /// The same values in another dtype: floats round to nearest even, and integers truncate.
    pub fn cast(&self, dtype: DType) -> Self {
        // A model's weights go between fp32 and half whole, so those ways avoid `f64`.
        let bytes = match (self.dtype, dtype) {
            (from, to) if from == to => self.bytes.clone(),
            (DType::Fp32, DType::Bf16) => {
                self.each(|it| bf16::from_f32(f32::from_le_bytes(it)).to_le_bytes())
            }
            (DType::Fp32, DType::Fp16) => self.each(|it| f16::from_f32(f32::from_le_bytes(it)).to_le_bytes()),
            (DType::Bf16, DType::Fp32) => self.each(|it| bf16::from_le_bytes(it).to_f32().to_le_bytes()),
            _ => encode(dtype, self.values()).into(),
        };
        Self { dtype, shape: self.shape.clone(), bytes }
    }

    fn each<const FROM: usize, const TO: usize>(&self, convert: impl Fn([u8; FROM]) -> [u8; TO]) -> Bytes {
        Vec::from_iter(self.bytes.as_chunks().0.iter().map(|&element| convert(element)))
            .into_flattened()
            .into()
    }

    pub(crate) fn len(&self) -> usize {
        self.bytes.len() / self.dtype.size()
    }

    pub(crate) fn shared_bytes(&self) -> Bytes {
        self.bytes.clone()
    }

    /// The largest magnitude among the finite elements.
    pub(crate) fn largest_finite(&self) -> f64 {
        self.values().filter(|value| value.is_finite()).fold(0.0, |largest, value| value.abs().max(largest))
    }

    pub(crate) fn ty(&self) -> TensorType {
        TensorType::new(self.dtype, self.shape.iter().map(|&size| size as i64).collect::<Vec<_>>())
    }

    pub(crate) fn reshaped(&self, shape: &[usize]) -> Result<Self> {
        Self::from_shared(self.dtype, shape, self.bytes.clone())
    }

    pub(crate) fn values(&self) -> impl ExactSizeIterator<Item = f64> + '_ {
        self.bytes.chunks_exact(self.dtype.size()).map(|element| match self.dtype {
            DType::Fp16 => f16::from_le_bytes(array(element)).to_f64(),
            DType::Bf16 => bf16::from_le_bytes(array(element)).to_f64(),
            DType::Fp32 => f32::from_le_bytes(array(element)).into(),
            DType::Fp64 => f64::from_le_bytes(array(element)),
            DType::Int32 => i32::from_le_bytes(array(element)).into(),
            DType::Int64 => i64::from_le_bytes(array(element)) as f64,
            DType::Uint8 => element[0].into(),
            DType::Bool => (element[0] != 0).into(),
        })
    }
}

fn array<const N: usize>(bytes: &[u8]) -> [u8; N] {
    std::array::from_fn(|index| bytes[index])
}

fn encode(dtype: DType, values: impl Iterator<Item = f64>) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(values.size_hint().0 * dtype.size());
    for value in values {
        match dtype {
            DType::Fp16 => bytes.extend(f16::from_f32(value as f32).to_le_bytes()),
            DType::Bf16 => bytes.extend(bf16::from_f32(value as f32).to_le_bytes()),
            DType::Fp32 => bytes.extend((value as f32).to_le_bytes()),
            DType::Fp64 => bytes.extend(value.to_le_bytes()),
            DType::Int32 => bytes.extend((value as i32).to_le_bytes()),
            DType::Int64 => bytes.extend((value as i64).to_le_bytes()),
            DType::Uint8 => bytes.push(value as u8),
            DType::Bool => bytes.push((value != 0.0).into()),
        }
    }
    bytes
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let first: Vec<f64> = self.values().take(8).collect();
        write!(f, "{} {first:?}{}", self.ty(), if self.len() > 8 { "..." } else { "" })
    }
}
