//! Element types that files have and tensors lack, and their exact conversion.

use bytes::Bytes;

use super::limits;
use crate::ir::{DType, Tensor};

/// The type of the elements in a file.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Stored {
    Native(DType),
    Int8,
    Int16,
    Uint16,
    Uint32,
    Uint64,
}

impl Stored {
    pub fn size(self) -> usize {
        match self {
            Self::Native(dtype) => dtype.size(),
            Self::Int8 => 1,
            Self::Int16 | Self::Uint16 => 2,
            Self::Uint32 => 4,
            Self::Uint64 => 8,
        }
    }

    /// The dtype that holds its values.
    pub fn dtype(self) -> DType {
        match self {
            Self::Native(dtype) => dtype,
            Self::Int8 | Self::Int16 | Self::Uint16 => DType::Int32,
            Self::Uint32 | Self::Uint64 => DType::Int64,
        }
    }

    /// The size in bytes of a tensor of this type, if its shape is within the limits.
    pub fn bytes_in(self, shape: &[usize]) -> Result<usize, String> {
        limits::check_shape(shape)?;
        let bytes = shape.iter().try_fold(self.size(), |bytes, &size| bytes.checked_mul(size));
        bytes.ok_or_else(|| limits::ELEMENTS.exceeded())
    }

    /// A tensor with the values of the little-endian `bytes`, which it shares if no conversion is needed.
    pub fn tensor(self, shape: &[usize], bytes: Bytes) -> Result<Tensor, String> {
        limits::check_shape(shape)?;
        let bytes = match self {
            Self::Native(DType::Bool) if bytes.iter().any(|&byte| byte > 1) => {
                widen(&bytes, |[byte]| [u8::from(byte != 0)])?
            }
            Self::Native(_) => bytes,
            Self::Int8 => widen(&bytes, |raw| i32::from(i8::from_le_bytes(raw)).to_le_bytes())?,
            Self::Int16 => widen(&bytes, |raw| i32::from(i16::from_le_bytes(raw)).to_le_bytes())?,
            Self::Uint16 => widen(&bytes, |[low, high]| [low, high, 0, 0])?,
            Self::Uint32 => widen(&bytes, |raw| i64::from(u32::from_le_bytes(raw)).to_le_bytes())?,
            Self::Uint64 => {
                let mut values = bytes.as_chunks().0.iter().map(|&raw| u64::from_le_bytes(raw));
                if let Some(value) = values.find(|&value| i64::try_from(value).is_err()) {
                    return Err(format!("it holds {value}, which does not fit int64"));
                }
                bytes
            }
        };
        Tensor::from_shared(self.dtype(), shape, bytes).map_err(|error| error.to_string())
    }
}

fn widen<const FROM: usize, const TO: usize>(
    bytes: &[u8],
    convert: impl Fn([u8; FROM]) -> [u8; TO],
) -> Result<Bytes, String> {
    let elements = bytes.as_chunks().0;
    let mut wide = buffer(elements.len().saturating_mul(TO))?;
    wide.extend(elements.iter().flat_map(|&raw| convert(raw)));
    Ok(wide.into())
}

/// An empty vector with room for a converted copy of `bytes` bytes.
pub(super) fn buffer(bytes: usize) -> Result<Vec<u8>, String> {
    limits::COPIED_BYTES.check(bytes)?;
    let mut buffer = Vec::new();
    limits::reserve(&mut buffer, bytes)?;
    Ok(buffer)
}
