//! Element types, and the elements of a `TensorProto` that holds them itself.

use bytes::Bytes;

use super::wire::TensorProto;
use crate::formats::elements::Stored;
use crate::formats::limits;
use crate::ir::DType;

/// ONNX's number for each element type that we read.
const TYPES: [(i32, Stored); 13] = [
    (1, Stored::Native(DType::Fp32)),
    (2, Stored::Native(DType::Uint8)),
    (3, Stored::Int8),
    (4, Stored::Uint16),
    (5, Stored::Int16),
    (6, Stored::Native(DType::Int32)),
    (7, Stored::Native(DType::Int64)),
    (9, Stored::Native(DType::Bool)),
    (10, Stored::Native(DType::Fp16)),
    (11, Stored::Native(DType::Fp64)),
    (12, Stored::Uint32),
    (13, Stored::Uint64),
    (16, Stored::Native(DType::Bf16)),
];

pub(super) fn stored(code: i32) -> Option<Stored> {
    TYPES.iter().find(|row| row.0 == code).map(|row| row.1)
}

/// The dtype that ONNX's number stands for, if we have it.
pub(super) fn dtype_of(code: i32) -> Option<DType> {
    if let Stored::Native(dtype) = stored(code)? { Some(dtype) } else { None }
}

/// ONNX's number for a dtype.
pub(super) fn code_of(dtype: DType) -> i32 {
    TYPES.iter().find(|row| row.1 == Stored::Native(dtype)).map_or(0, |row| row.0)
}

impl TensorProto {
    pub fn is_external(&self) -> bool {
        self.data_location() == 1
    }

    /// An entry of `external_data`, such as `location`.
    pub fn external(&self, key: &str) -> Option<&str> {
        self.external_data.iter().rfind(|entry| entry.key() == key).map(|entry| entry.value())
    }

    pub fn shape(&self) -> Result<Vec<usize>, String> {
        limits::check_shape(&self.dims)?;
        let sizes: Option<_> = self.dims.iter().map(|&size| usize::try_from(size).ok()).collect();
        sizes.ok_or_else(|| format!("its shape {:?} has a negative size", self.dims))
    }

    /// The little-endian bytes of elements that are in `raw_data` or in a list of numbers.
    pub(super) fn inline_bytes(&self, stored: Stored) -> Bytes {
        if let Some(raw) = self.raw_data.as_ref().filter(|raw| !raw.is_empty()) {
            return raw.clone();
        }
        let size = stored.size();
        match stored {
            Stored::Native(DType::Fp32) => self.float_data.iter().flat_map(|x| x.to_le_bytes()).collect(),
            Stored::Native(DType::Fp64) => self.double_data.iter().flat_map(|x| x.to_le_bytes()).collect(),
            Stored::Native(DType::Int64) => self.int64_data.iter().flat_map(|x| x.to_le_bytes()).collect(),
            Stored::Uint32 | Stored::Uint64 => {
                self.uint64_data.iter().flat_map(|x| x.to_le_bytes().into_iter().take(size)).collect()
            }
            _ => self.int32_data.iter().flat_map(|x| x.to_le_bytes().into_iter().take(size)).collect(),
        }
    }
}
