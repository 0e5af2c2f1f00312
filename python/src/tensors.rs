//! Tensors between Python and Rust: a dtype's name, a shape, and the bytes as a NumPy array.

use std::collections::BTreeMap;
use std::path::PathBuf;

use halfpass::{DType, Tensor};
use numpy::{PyArray1, PyReadonlyArray1};
use pyo3::prelude::*;

use crate::failure::{Error, work};

pub type Tensors = BTreeMap<String, Tensor>;
pub type Given<'py> = BTreeMap<String, (String, Vec<usize>, PyReadonlyArray1<'py, u8>)>;
pub type Returned<'py> = BTreeMap<String, (&'static str, Vec<usize>, Bound<'py, PyArray1<u8>>)>;

/// Copies them, since Python may change its arrays once the GIL is released.
pub fn take(given: Given) -> PyResult<Tensors> {
    let tensor = |(name, (dtype, shape, bytes)): (String, (String, Vec<usize>, PyReadonlyArray1<u8>))| {
        let bytes = bytes.as_slice()?;
        let mut copy = Vec::new();
        copy.try_reserve_exact(bytes.len())
            .map_err(|_| Error::new_err(format!("`{name}` does not fit in memory")))?;
        copy.extend_from_slice(bytes);
        match dtype.parse::<DType>().and_then(|dtype| Tensor::from_bytes(dtype, &shape, copy)) {
            Ok(tensor) => Ok((name, tensor)),
            Err(error) => Err(Error::new_err(error.context(format_args!("`{name}`")).to_string())),
        }
    };
    given.into_iter().map(tensor).collect()
}

pub fn give(py: Python, tensors: impl IntoIterator<Item = (String, Tensor)>) -> Returned {
    let array = |tensor: Tensor| {
        (tensor.dtype().name(), tensor.shape().to_vec(), PyArray1::from_slice(py, tensor.bytes()))
    };
    tensors.into_iter().map(|(name, tensor)| (name, array(tensor))).collect()
}

#[pyfunction]
pub fn read_tensors(py: Python, path: PathBuf) -> PyResult<Returned> {
    Ok(give(py, work(py, || halfpass::read_tensors(path))?))
}

#[pyfunction]
pub fn write_tensors(py: Python, path: PathBuf, tensors: Given) -> PyResult<()> {
    let tensors = take(tensors)?;
    work(py, || halfpass::write_tensors(path, &tensors))
}
