//! The safetensors format: a JSON header, then the tensors' bytes.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::Path;

use bytes::Bytes;
use safetensors::{Dtype, SafeTensors};
use serde_json::json;

use super::elements::Stored;
use super::input::read_bytes;
use super::limits::{self, excerpt};
use super::output::write_atomic_with;
use super::{Tensors, foreign};
use crate::error::{Error, Result};
use crate::ir::DType;

/// The strings that a file carries beside its tensors.
pub(crate) type Metadata = BTreeMap<String, String>;

const METADATA_KEY: &str = "__metadata__";
/// The header's length comes first, as a `u64`.
const LENGTH_BYTES: usize = 8;

/// Reads a safetensors file. The tensors of a large one borrow from a mapping of it.
pub(crate) fn read_safetensors(path: &Path) -> Result<(Tensors, Metadata)> {
    let bytes = read_bytes(path, limits::TENSOR_FILE_BYTES)?;
    parse(&bytes, &mut |_| true).map_err(|message| Error::file(path, message))
}

/// Writes a safetensors file atomically, with no copy of the tensors in memory.
pub(crate) fn write_safetensors(path: &Path, tensors: &Tensors, metadata: &Metadata) -> Result<()> {
    write_atomic_with(path, |out| write(out, tensors, metadata))
}

pub(super) fn is_safetensors(bytes: &[u8]) -> bool {
    matches!(bytes, [_, _, _, _, 0, 0, 0, 0, b'{', ..])
}

/// The tensors whose names are `wanted`, and the metadata.
pub(super) fn parse(
    bytes: &Bytes,
    wanted: &mut dyn FnMut(&str) -> bool,
) -> Result<(Tensors, Metadata), String> {
    let (header_bytes, header) = SafeTensors::read_metadata(bytes).map_err(|error| {
        if is_safetensors(bytes) {
            format!("this safetensors file is truncated or damaged ({})", excerpt(error))
        } else {
            foreign::explain(bytes).unwrap_or_else(|| "this is not a safetensors file".to_owned())
        }
    })?;
    let data = bytes.slice(LENGTH_BYTES + header_bytes..);
    let mut tensors = Tensors::new();
    for (name, info) in BTreeMap::from_iter(header.tensors()).into_iter().filter(|(name, _)| wanted(name)) {
        let (start, end) = info.data_offsets;
        let tensor = stored(info.dtype).and_then(|stored| stored.tensor(&info.shape, data.slice(start..end)));
        let tensor = tensor.map_err(|message| format!("tensor `{name}`: {message}"))?;
        tensors.insert(name, tensor);
    }
    Ok((tensors, header.metadata().clone().into_iter().flatten().collect()))
}

pub(super) fn write(out: &mut dyn Write, tensors: &Tensors, metadata: &Metadata) -> io::Result<()> {
    if tensors.contains_key(METADATA_KEY) {
        return Err(io::Error::other(format!("safetensors reserves the name `{METADATA_KEY}`; rename it")));
    }
    // With the widest elements first, every tensor is aligned without padding, which the format forbids.
    let mut ordered: Vec<_> = tensors.iter().collect();
    ordered.sort_by_key(|(_, tensor)| Reverse(tensor.dtype().size()));
    let mut header = serde_json::Map::new();
    if !metadata.is_empty() {
        header.insert(METADATA_KEY.to_owned(), json!(metadata));
    }
    let mut start = 0;
    for (name, tensor) in &ordered {
        let end = start + tensor.bytes().len();
        let info =
            json!({"dtype": dtype(tensor.dtype()), "shape": tensor.shape(), "data_offsets": [start, end]});
        header.insert((*name).clone(), info);
        start = end;
    }
    let mut header = serde_json::to_vec(&header)?;
    header.resize(header.len().next_multiple_of(LENGTH_BYTES), b' ');
    out.write_all(&(header.len() as u64).to_le_bytes())?;
    out.write_all(&header)?;
    ordered.iter().try_for_each(|(_, tensor)| out.write_all(tensor.bytes()))
}

fn dtype(dtype: DType) -> Dtype {
    match dtype {
        DType::Fp16 => Dtype::F16,
        DType::Bf16 => Dtype::BF16,
        DType::Fp32 => Dtype::F32,
        DType::Fp64 => Dtype::F64,
        DType::Int32 => Dtype::I32,
        DType::Int64 => Dtype::I64,
        DType::Uint8 => Dtype::U8,
        DType::Bool => Dtype::BOOL,
    }
}

fn stored(dtype: Dtype) -> Result<Stored, String> {
    Ok(match dtype {
        Dtype::F16 => Stored::Native(DType::Fp16),
        Dtype::BF16 => Stored::Native(DType::Bf16),
        Dtype::F32 => Stored::Native(DType::Fp32),
        Dtype::F64 => Stored::Native(DType::Fp64),
        Dtype::I32 => Stored::Native(DType::Int32),
        Dtype::I64 => Stored::Native(DType::Int64),
        Dtype::U8 => Stored::Native(DType::Uint8),
        Dtype::BOOL => Stored::Native(DType::Bool),
        Dtype::I8 => Stored::Int8,
        Dtype::I16 => Stored::Int16,
        Dtype::U16 => Stored::Uint16,
        Dtype::U32 => Stored::Uint32,
        Dtype::U64 => Stored::Uint64,
        other => return Err(format!("its dtype {other:?} is not supported; save it as float32")),
    })
}
