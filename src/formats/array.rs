//! Tensors that stay in their file until their rows are needed.

use std::collections::BTreeMap;

use super::Tensors;
use super::elements::Stored;
use super::input::Region;
#[cfg(feature = "run")]
use crate::ir::DType;
use crate::ir::Tensor;

/// Arrays by name.
pub(crate) type Arrays = BTreeMap<String, Array>;

/// A row-major tensor as a file stores it. Errors do not name the file.
#[derive(Debug, Clone)]
pub(crate) struct Array {
    stored: Stored,
    shape: Vec<usize>,
    bytes: Region,
}

impl Array {
    /// `bytes` are little-endian.
    pub(super) fn new(stored: Stored, shape: &[usize], bytes: Region) -> Result<Self, String> {
        let (needed, found) = (stored.bytes_in(shape)?, bytes.len());
        if found != needed {
            let cause = if found < needed { "it is truncated" } else { "save one array in each file" };
            return Err(format!("its shape {shape:?} takes {needed} bytes, but it has {found}; {cause}"));
        }
        Ok(Self { stored, shape: shape.to_vec(), bytes })
    }

    /// The dtype of the tensors that it gives.
    #[cfg(feature = "run")]
    pub fn dtype(&self) -> DType {
        self.stored.dtype()
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// `shape` must have as many elements.
    #[cfg(feature = "run")]
    pub fn reshaped(&self, shape: Vec<usize>) -> Self {
        Self { shape, ..self.clone() }
    }

    pub fn read(&self) -> Result<Tensor, String> {
        self.stored.tensor(&self.shape, self.bytes.read()?)
    }

    /// These entries of the first axis. Adjacent ones are read together.
    #[cfg(feature = "run")]
    pub fn read_rows(&self, rows: &[usize]) -> Result<Tensor, String> {
        if rows.iter().copied().eq(0..self.shape[0]) {
            return self.read();
        }
        let width = self.stored.bytes_in(&self.shape[1..])?;
        let runs = rows.chunk_by(|row, next| row + 1 == *next);
        let runs = runs.map(|run| run[0] * width..(run[0] + run.len()) * width);
        let bytes = self.bytes.gather(rows.len().saturating_mul(width), runs)?;
        self.stored.tensor(&[&[rows.len()], &self.shape[1..]].concat(), bytes)
    }
}

impl From<&Tensor> for Array {
    fn from(tensor: &Tensor) -> Self {
        let bytes = Region::Memory(tensor.shared_bytes());
        Self { stored: Stored::Native(tensor.dtype()), shape: tensor.shape().to_vec(), bytes }
    }
}

/// Reads each array into memory.
pub(super) fn read_all(arrays: Arrays) -> Result<Tensors, String> {
    let read = |(name, array): (String, Array)| match array.read() {
        Ok(tensor) => Ok((name, tensor)),
        Err(message) => Err(format!("tensor `{name}`: {message}")),
    };
    arrays.into_iter().map(read).collect()
}
