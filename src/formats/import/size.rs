//! Integers that may depend on the batch size.

use std::fmt;

/// The batch sizes that a formula is tried at. Formulas of sizes are linear, periodic (a division that rounds)
/// or bent (a minimum); the small probes catch the second kind, and the large one the third.
pub(crate) const PROBES: [i64; 4] = [1, 2, 3, 4_000_037];

/// `per_row * batch + base`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Size {
    pub per_row: i64,
    pub base: i64,
}

impl Size {
    pub const BATCH: Self = Self { per_row: 1, base: 0 };
    pub const ZERO: Self = Self { per_row: 0, base: 0 };
    pub const ONE: Self = Self { per_row: 0, base: 1 };

    /// The value, if it is the same for every batch size.
    pub fn fixed(self) -> Option<i64> {
        (self.per_row == 0).then_some(self.base)
    }

    pub fn is_open(self) -> bool {
        self.per_row != 0
    }

    /// As a [`TensorType`](crate::TensorType) has it.
    pub fn declared(self) -> i64 {
        self.fixed().unwrap_or(-1)
    }

    pub fn at(self, batch: i64) -> i64 {
        self.per_row.saturating_mul(batch).saturating_add(self.base)
    }

    /// The size that `formula` gives for each batch size, if that is linear.
    pub fn fit(formula: impl Fn(i64) -> Option<i64>) -> Option<Self> {
        let first = formula(1)?;
        let per_row = formula(2)?.checked_sub(first)?;
        let size = Self { per_row, base: first.checked_sub(per_row)? };
        PROBES[2..].iter().all(|&batch| formula(batch) == Some(size.at(batch))).then_some(size)
    }

    /// As [`Size::fit`], for a size that a node cannot do without.
    pub fn of(formula: impl Fn(i64) -> Option<i64>) -> Result<Self, String> {
        Self::fit(formula).ok_or_else(|| "its sizes do not work out for every batch size".to_owned())
    }

    pub fn product(sizes: &[Self]) -> Result<Self, String> {
        Self::of(|batch| product_at(sizes, batch))
    }
}

pub(crate) fn product_at(sizes: &[Size], batch: i64) -> Option<i64> {
    sizes.iter().try_fold(1i64, |product, size| product.checked_mul(size.at(batch)))
}

/// The shape that two shapes broadcast to.
pub(crate) fn broadcast(a: &[Size], b: &[Size]) -> Result<Vec<Size>, String> {
    let rank = a.len().max(b.len());
    let merged = |sizes| match sizes {
        (Size::ONE, size) | (size, Size::ONE) => Ok(size),
        (first, second) if first == second => Ok(first),
        _ => Err(format!("the shapes {} and {} do not broadcast", listed(a), listed(b))),
    };
    with_rank(a, rank).into_iter().zip(with_rank(b, rank)).map(merged).collect()
}

/// `shape` with axes of size 1 put before it.
pub(crate) fn with_rank(shape: &[Size], rank: usize) -> Vec<Size> {
    [&vec![Size::ONE; rank.saturating_sub(shape.len())], shape].concat()
}

/// `shape` with `sizes` in place of one axis.
pub(crate) fn replaced(shape: &[Size], axis: usize, sizes: &[Size]) -> Vec<Size> {
    [&shape[..axis], sizes, &shape[axis + 1..]].concat()
}

pub(crate) fn listed(shape: &[Size]) -> String {
    format!("[{}]", shape.iter().map(Size::to_string).collect::<Vec<_>>().join(", "))
}

impl From<i64> for Size {
    fn from(base: i64) -> Self {
        Self { per_row: 0, base }
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.per_row, self.base) {
            (0, base) => write!(f, "{base}"),
            (1, 0) => write!(f, "batch"),
            (per_row, 0) => write!(f, "{per_row}*batch"),
            (per_row, base) => write!(f, "{per_row}*batch{base:+}"),
        }
    }
}
