//! Range checks on indices, and what the host says when one fails.

use std::fmt;

use crate::ir::{DType, Tensor};
use crate::kernel::{BufferId, View, offset_of};

/// A range check, with what is known of where its indices came from.
#[derive(Debug, Clone)]
pub(crate) struct IndexCheck {
    /// As in [`crate::kernel::RangeCheck`].
    pub first_bad: BufferId,
    pub variable: String,
    pub shape: Vec<usize>,
    pub limit: usize,
    pub source: Option<Source>,
}

/// The data variable that some indices are a view or a cast of.
#[derive(Debug, Clone)]
pub(crate) struct Source {
    /// Its position among the feeds.
    pub feed: usize,
    pub name: String,
    pub dtype: DType,
    /// The elements in one of its rows.
    pub row_len: usize,
    /// Where each index lies in it.
    pub view: View,
}

/// The first index of a step that was out of range.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct BadIndex {
    /// The data variable that it came from, if that is known; else the variable that held it.
    pub variable: String,
    /// Along the first axis of `variable`.
    pub row: usize,
    /// Known exactly when `variable` is a data variable, so that `row` is a row of the batch.
    pub value: Option<f64>,
    pub limit: usize,
}

impl IndexCheck {
    /// Reads the check's result, given the bytes that the step was fed.
    pub fn failure(&self, first_bad: i64, feed: &[&[u8]]) -> Option<BadIndex> {
        let left = usize::try_from(first_bad).ok().filter(|&left| left > 0)?;
        let position = self.shape.iter().product::<usize>().checked_sub(left)?;
        let Some(source) = &self.source else {
            let row = position / self.shape.iter().skip(1).product::<usize>().max(1);
            return Some(BadIndex { variable: self.variable.clone(), row, value: None, limit: self.limit });
        };
        let element = source.view.offset + offset_of(&source.view.shape, &source.view.strides, position);
        let bytes = feed[source.feed].chunks_exact(source.dtype.size()).nth(element).unwrap_or_default();
        let value = Tensor::from_bytes(source.dtype, &[], bytes.to_vec()).ok().map(|one| one.to_f64()[0]);
        let row = element / source.row_len.max(1);
        Some(BadIndex { variable: source.name.clone(), row, value, limit: self.limit })
    }
}

impl fmt::Display for BadIndex {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { variable, row, value, limit } = self;
        let index = value.map_or("an index".to_owned(), |value| format!("the index {value}"));
        write!(
            f,
            "`{variable}` has {index} out of range in row {row}: it must be at least 0 and below {limit}; \
             correct the data, or enlarge the axis that it indexes"
        )
    }
}
