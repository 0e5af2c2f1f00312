//! The limits on what is read. They are far above real use; `docs/limits.md` states them.

use std::fmt::Display;

use crate::ir::TensorType;
use crate::memory;

/// A bound on one quantity.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Limit {
    pub most: u64,
    unit: &'static str,
}

const GIB: u64 = 1 << 30;

pub(crate) const PROGRAM_BYTES: Limit = Limit { most: GIB, unit: "bytes in a program or policy file" };
pub(crate) const PIR_BYTES: Limit = Limit { most: GIB / 4, unit: "bytes in a PIR file" };
pub(crate) const ONNX_BYTES: Limit = Limit { most: 2 * GIB, unit: "bytes in an ONNX file" };
pub(crate) const ONNX_FIELDS: Limit = Limit { most: 16_000_000, unit: "messages and texts in an ONNX file" };
pub(crate) const TENSOR_FILE_BYTES: Limit = Limit { most: 1024 * GIB, unit: "bytes in a tensor file" };
pub(crate) const COPIED_BYTES: Limit =
    Limit { most: 16 * GIB, unit: "bytes that are piped, unpacked or converted" };
pub(crate) const OPS: Limit = Limit { most: 2_000_000, unit: "ops" };
pub(crate) const VARS: Limit = Limit { most: 4_000_000, unit: "variables" };
pub(crate) const BLOCKS: Limit = Limit { most: 100_000, unit: "blocks" };
pub(crate) const NESTING: Limit = Limit { most: 24, unit: "levels of nested blocks" };
/// Each takes six of the 128 levels that serde_json reads.
pub(crate) const PIR_NESTING: Limit = Limit { most: 18, unit: "levels of nested blocks in a PIR file" };
pub(crate) const OP_FIELDS: Limit = Limit { most: 1_000, unit: "slots and attributes in one op" };
pub(crate) const RANK: Limit = Limit { most: TensorType::MOST_AXES, unit: "axes" };
pub(crate) const ELEMENTS: Limit = Limit { most: TensorType::MOST_ELEMENTS, unit: "elements in one tensor" };
pub(crate) const ARRAYS: Limit = Limit { most: 1_000_000, unit: "arrays in one archive" };
pub(crate) const COLUMNS: Limit = Limit { most: 4_000_000, unit: "columns" };

/// An archive may unpack to this size whatever its own size is.
const FREELY_UNPACKED_BYTES: u64 = GIB / 4;
/// Real data compresses less than this; a run of one value compresses a thousandfold.
const COMPRESSION_RATIO: u64 = 200;

impl Limit {
    pub fn check(self, count: usize) -> Result<(), String> {
        self.check_u64(count as u64)
    }

    pub fn check_u64(self, count: u64) -> Result<(), String> {
        if count <= self.most { Ok(()) } else { Err(self.exceeded()) }
    }

    pub fn exceeded(self) -> String {
        format!("it has more than the limit of {} {}", self.most, self.unit)
    }
}

/// Checks the rank and the element count.
pub(crate) fn check_shape<T: Copy + TryInto<u64>>(shape: &[T]) -> Result<(), String> {
    RANK.check(shape.len())?;
    ELEMENTS.check_u64(TensorType::bounded_elements(shape))
}

/// Refuses an archive that would unpack to far more than it could plausibly hold.
pub(crate) fn check_unpacked(archive_bytes: u64, unpacked_bytes: u64) -> Result<(), String> {
    let plausible = FREELY_UNPACKED_BYTES.max(archive_bytes.saturating_mul(COMPRESSION_RATIO));
    let most = plausible.min(COPIED_BYTES.most);
    if unpacked_bytes <= most {
        return Ok(());
    }
    Err(format!(
        "it unpacks to {unpacked_bytes} bytes, more than the limit of {most} for an archive of its size; \
         save it uncompressed, with numpy.savez"
    ))
}

/// Room for `count` more items, or an error where a plain allocation would abort the process.
pub(crate) fn reserve<T>(items: &mut Vec<T>, count: usize) -> Result<(), String> {
    let bytes = |count: usize| count.saturating_mul(size_of::<T>());
    // A vector that grows at least doubles.
    let growth = if count <= items.capacity() - items.len() { 0 } else { count.max(items.len()) };
    if memory::has_room(bytes(growth)) && items.try_reserve(count).is_ok() {
        return Ok(());
    }
    let total = bytes(items.len().saturating_add(count));
    Err(format!("there is not enough memory for its {total} bytes; free some, or use a smaller file"))
}

/// Text from a file, cut to a length that suits a message.
pub(crate) fn excerpt(text: impl Display) -> String {
    let mut text = text.to_string();
    if let Some((end, _)) = text.char_indices().nth(200) {
        text.replace_range(end.., "...");
    }
    text
}

/// Names from a file, quoted for a message.
pub(crate) fn listed(names: impl IntoIterator<Item: Display>) -> String {
    excerpt(Vec::from_iter(names.into_iter().map(|name| format!("`{name}`"))).join(", "))
}

/// Running totals of a program that is being read.
#[derive(Debug, Default, Clone, Copy)]
pub(crate) struct Census {
    pub ops: usize,
    pub vars: usize,
    pub blocks: usize,
}

impl Census {
    pub fn add(&mut self, other: Self) {
        self.ops += other.ops;
        self.vars += other.vars;
        self.blocks += other.blocks;
    }

    pub fn check(&self) -> Result<(), String> {
        OPS.check(self.ops)?;
        VARS.check(self.vars)?;
        BLOCKS.check(self.blocks)
    }
}
