//! Element types and tensor types.

use std::fmt;
use std::str::FromStr;

use crate::error::{Error, suggest};

/// The type of a tensor's elements.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum DType {
    /// IEEE half precision: 11 significant bits, finite up to 65504.
    Fp16,
    /// bfloat16: 8 significant bits, with the range of fp32.
    Bf16,
    /// IEEE single precision.
    Fp32,
    /// IEEE double precision.
    Fp64,
    /// A signed 32-bit integer.
    Int32,
    /// A signed 64-bit integer.
    Int64,
    /// An unsigned byte.
    Uint8,
    /// One byte, 0 or 1.
    Bool,
}

/// Each dtype with its name, the other spelling we accept, its size and its number in Paddle's attributes.
const TABLE: [(DType, &str, &str, usize, i64); 8] = [
    (DType::Fp16, "fp16", "float16", 2, 4),
    (DType::Bf16, "bf16", "bfloat16", 2, 22),
    (DType::Fp32, "fp32", "float32", 4, 5),
    (DType::Fp64, "fp64", "float64", 8, 6),
    (DType::Int32, "int32", "i32", 4, 2),
    (DType::Int64, "int64", "i64", 8, 3),
    (DType::Uint8, "uint8", "u8", 1, 20),
    (DType::Bool, "bool", "boolean", 1, 0),
];

impl DType {
    /// The name used in files and flags, such as `fp16`.
    pub fn name(self) -> &'static str {
        TABLE[self as usize].1
    }

    /// The size of one element in bytes.
    pub fn size(self) -> usize {
        TABLE[self as usize].3
    }

    /// Whether this is fp16 or bf16.
    pub fn is_half(self) -> bool {
        self.is_float() && self.size() == 2
    }

    /// Whether this is a floating type.
    pub fn is_float(self) -> bool {
        self.float_format().is_some()
    }

    pub(crate) fn code(self) -> i64 {
        TABLE[self as usize].4
    }

    pub(crate) fn from_code(code: i64) -> Option<Self> {
        TABLE.iter().find(|row| row.4 == code).map(|row| row.0)
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for DType {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let lower = text.to_ascii_lowercase();
        TABLE.iter().find(|row| row.1 == lower || row.2 == lower).map(|row| row.0).ok_or_else(|| {
            let names = TABLE.map(|row| row.1);
            let hint = suggest(text, names);
            Error::setting(format!("unknown dtype `{text}`: use one of {}{hint}", names.join(", ")))
        })
    }
}

#[cfg(test)]
impl schemars::JsonSchema for DType {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "dtype".into()
    }

    fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
        schemars::json_schema!({"anyOf": [{"enum": TABLE.map(|row| row.1)}, {"enum": TABLE.map(|row| row.2)}]})
    }
}

/// A dtype and a shape.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct TensorType {
    /// The type of the elements.
    pub dtype: DType,
    /// The size of each axis; -1 where it depends on the data. Empty for a 0-D tensor.
    pub shape: Vec<i64>,
}

impl TensorType {
    pub(crate) const MOST_AXES: u64 = 16;
    pub(crate) const MOST_ELEMENTS: u64 = 1 << 40;

    /// Pairs a dtype with a shape.
    pub fn new(dtype: DType, shape: impl Into<Vec<i64>>) -> Self {
        Self { dtype, shape: shape.into() }
    }

    /// The same shape with another dtype.
    pub fn with_dtype(&self, dtype: DType) -> Self {
        Self::new(dtype, self.shape.clone())
    }

    /// The sizes of the axes, if all are known.
    pub(crate) fn dims(&self) -> Option<Vec<usize>> {
        self.shape.iter().map(|&size| usize::try_from(size).ok()).collect()
    }

    /// The number of elements if every unknown axis has size `unknown`; saturates.
    pub(crate) fn elements_given(&self, unknown: u64) -> u64 {
        self.shape.iter().map(|&size| u64::try_from(size).unwrap_or(unknown)).fold(1, u64::saturating_mul)
    }

    /// What [`Self::MOST_ELEMENTS`] bounds. Unknown and empty axes count as 1, so that they hide nothing.
    pub(crate) fn bounded_elements<T: Copy + TryInto<u64>>(shape: &[T]) -> u64 {
        shape.iter().map(|&size| size.try_into().unwrap_or(1).max(1)).fold(1, u64::saturating_mul)
    }

    /// Whether a file may declare it.
    pub(crate) fn is_within_limits(&self) -> bool {
        self.shape.len() as u64 <= Self::MOST_AXES
            && Self::bounded_elements(&self.shape) <= Self::MOST_ELEMENTS
    }

    /// Whether some data gives both types the same shape.
    pub(crate) fn shape_agrees(&self, other: &Self) -> bool {
        self.shape.len() == other.shape.len()
            && self.shape.iter().zip(&other.shape).all(|(a, b)| a == b || *a < 0 || *b < 0)
    }
}

impl fmt::Display for TensorType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype, self.shape)
    }
}
