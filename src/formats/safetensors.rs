//! The safetensors format: a JSON header, then the tensors' bytes.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt::Display;
use std::io::{self, Write};
use std::path::Path;

use safetensors::Dtype;
use serde_json::json;

use super::array::{Array, Arrays};
use super::elements::Stored;
use super::input::Region;
use super::limits::excerpt;
use super::output::write_atomic_with;
#[cfg(feature = "run")]
use super::{Error, array::read_all, input::read_bytes, limits};
use super::{Tensors, foreign};
use crate::error::Result;
use crate::ir::DType;

/// The strings that a file carries beside its tensors.
pub(crate) type Metadata = BTreeMap<String, String>;

const METADATA_KEY: &str = "__metadata__";
/// The header's length comes first, as a `u64`.
const LENGTH_BYTES: usize = 8;
/// The format sets this limit.
const MOST_HEADER_BYTES: u64 = 100_000_000;

/// Reads a safetensors file into memory.
#[cfg(feature = "run")]
pub(crate) fn read_safetensors(path: &Path) -> Result<(Tensors, Metadata)> {
    let file = Region::Memory(read_bytes(path, limits::TENSOR_FILE_BYTES)?);
    let read = |(arrays, metadata)| Ok((read_all(arrays)?, metadata));
    parse(&file, &mut |_| true).and_then(read).map_err(|message| Error::file(path, message))
}

/// Reads only the header of a safetensors file, and checks that the file is as long as that says.
#[cfg(feature = "run")]
pub(crate) fn read_safetensors_metadata(path: &Path) -> Result<Metadata> {
    let file = Region::open(path, limits::TENSOR_FILE_BYTES)?;
    parse(&file, &mut |_| false).map(|(_, metadata)| metadata).map_err(|message| Error::file(path, message))
}

/// Writes a safetensors file atomically, with no copy of the tensors in memory.
pub(crate) fn write_safetensors(path: &Path, tensors: &Tensors, metadata: &Metadata) -> Result<()> {
    write_atomic_with(path, |out| write(out, tensors, metadata))
}

pub(super) fn is_safetensors(bytes: &[u8]) -> bool {
    matches!(bytes, [_, _, _, _, 0, 0, 0, 0, b'{', ..])
}

/// The arrays whose names are `wanted`, and the metadata.
pub(super) fn parse(
    file: &Region,
    wanted: &mut dyn FnMut(&str) -> bool,
) -> Result<(Arrays, Metadata), String> {
    let head = file.head()?;
    let damaged = |why: &dyn Display| {
        if is_safetensors(&head) {
            format!("this safetensors file is truncated or damaged ({})", excerpt(why))
        } else {
            foreign::explain(&head).unwrap_or_else(|| "this is not a safetensors file".to_owned())
        }
    };
    let length = head.first_chunk().map(|&length| u64::from_le_bytes(length));
    let length = length.filter(|&length| length <= MOST_HEADER_BYTES);
    let start = LENGTH_BYTES + length.ok_or_else(|| damaged(&"its header is too long"))? as usize;
    let header: safetensors::tensor::Metadata =
        serde_json::from_slice(&file.slice(LENGTH_BYTES..start).read()?).map_err(|error| damaged(&error))?;
    let (expected, found) = (start.saturating_add(header.data_len()), file.len());
    if expected != found {
        return Err(damaged(&format_args!("it has {found} bytes, and its header describes {expected}")));
    }
    let mut arrays = Arrays::new();
    for (name, info) in BTreeMap::from_iter(header.tensors()).into_iter().filter(|(name, _)| wanted(name)) {
        let bytes = file.slice(start + info.data_offsets.0..start + info.data_offsets.1);
        let array = stored(info.dtype).and_then(|stored| Array::new(stored, &info.shape, bytes));
        let array = array.map_err(|message| format!("tensor `{name}`: {message}"))?;
        arrays.insert(name, array);
    }
    Ok((arrays, header.metadata().clone().into_iter().flatten().collect()))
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
