//! Sparse linear maps along one axis. A gradient is the transposed map, so it gathers too and needs no scatter.

use super::scratch;
use crate::ir::{DType, Tensor};
use crate::kernel::{Emitter, Expr, View};
use crate::ops::OpResult;

/// The tables are made on the host, and stay on the device.
const MOST_CELLS: usize = 1 << 22;
const MOST_TAPS: usize = 1 << 25;
/// Longer sums are reductions.
const MOST_UNROLLED: usize = 8;

/// For each cell of the result, the cells of the input that it adds up, with their weights.
pub(in crate::ops) struct Taps {
    inputs: usize,
    rows: Vec<Vec<(usize, f64)>>,
}

fn too_long(cells: usize) -> String {
    format!("an axis of {cells} cells is too long for this op; split it")
}

impl Taps {
    pub fn new<Row: IntoIterator<Item = (usize, f64)>>(
        inputs: usize,
        outputs: usize,
        row: impl Fn(usize) -> Row,
    ) -> OpResult<Self> {
        if inputs.max(outputs) > MOST_CELLS {
            return Err(too_long(inputs.max(outputs)));
        }
        let (mut rows, mut count) = (Vec::new(), 0);
        for place in 0..outputs {
            count += rows.push_mut(Vec::from_iter(row(place).into_iter().filter(|tap| tap.1 != 0.0))).len();
            if count > MOST_TAPS {
                return Err(too_long(outputs));
            }
        }
        Ok(Self { inputs, rows })
    }

    pub fn transposed(&self) -> Self {
        let mut rows = vec![Vec::new(); self.inputs];
        for (place, row) in self.rows.iter().enumerate() {
            row.iter().for_each(|&(cell, weight)| rows[cell].push((place, weight)));
        }
        Self { inputs: self.rows.len(), rows }
    }

    pub fn has_empty_row(&self) -> bool {
        self.rows.iter().any(Vec::is_empty)
    }

    fn is_identity(&self) -> bool {
        self.inputs == self.rows.len()
            && self.rows.iter().enumerate().all(|(place, row)| *row == [(place, 1.0)])
    }

    /// A constant that broadcasts to `[tap, shape..]`, where `shape` is that of the result.
    fn table(
        &self,
        emit: &mut Emitter,
        dtype: DType,
        [axis, rank]: [usize; 2],
        entry: fn(Option<&(usize, f64)>) -> f64,
    ) -> OpResult<View> {
        let mut shape = vec![1; rank + 1];
        (shape[0], shape[axis + 1]) = (self.rows.iter().map(Vec::len).fold(1, usize::max), self.rows.len());
        if shape[0] * self.rows.len() > MOST_TAPS {
            return Err(too_long(self.rows.len()));
        }
        let entries = (0..shape[0]).flat_map(|tap| self.rows.iter().map(move |row| entry(row.get(tap))));
        Ok(emit.constant(&Tensor::from_values(dtype, &shape, entries).map_err(|error| error.to_string())?))
    }

    /// The cell of each tap along `axis`, or -1 past the end of a row; the taps are a new first axis.
    pub fn cells(&self, emit: &mut Emitter, axis: usize, rank: usize) -> OpResult<View> {
        self.table(emit, DType::Int32, [axis, rank], |tap| tap.map_or(-1.0, |tap| tap.0 as f64))
    }

    /// A tensor for the result, laid out like `x`.
    pub fn temporary(&self, emit: &mut Emitter, dtype: DType, x: &View, axis: usize) -> OpResult<View> {
        let order = x.memory_order();
        let stored = order.iter().map(|&other| if other == axis { self.rows.len() } else { x.shape[other] });
        Ok(scratch(emit, dtype, &Vec::from_iter(stored))?.unpermuted(&order))
    }

    fn apply(&self, emit: &mut Emitter, x: &View, axis: usize, out: &View) -> OpResult {
        let cells = self.cells(emit, axis, x.rank())?;
        let weights =
            self.table(emit, x.dtype.widened(), [axis, x.rank()], |tap| tap.map_or(0.0, |tap| tap.1))?;
        let (width, is_ragged) = (cells.shape[0], self.rows.iter().any(|row| row.len() < cells.shape[0]));
        let is_weighted = self.rows.iter().flatten().any(|tap| tap.1 != 1.0);
        let term = |cells: &View, weights: &View| {
            let (value, is_there) = (Expr::lookup(x, axis, cells), Expr::load(cells).ge(0));
            let value = if is_weighted { value * weights } else { value };
            // A weight of 0 would not do: it turns an infinite neighbour into NaN.
            if is_ragged { is_there.select(value, 0.0) } else { value }
        };
        if width > MOST_UNROLLED {
            emit.run(&[&[width], &out.shape[..]].concat(), &[0], &[(out, term(&cells, &weights).sum())]);
        } else {
            let tap = |tap| term(&cells.sliced(0, tap, 1, 1), &weights.sliced(0, tap, 1, 1));
            let sum = (1..width).fold(tap(0), |sum, next| sum + tap(next));
            emit.run(&[&[1], &out.shape[..]].concat(), &[], &[(out, sum)]);
        }
        Ok(())
    }
}

/// Writes `x` to `out` through one map for each axis from `first_axis` on. Only the last sum is rounded.
pub(in crate::ops) fn resample(
    emit: &mut Emitter,
    x: &View,
    first_axis: usize,
    maps: &[Taps],
    out: &View,
) -> OpResult {
    let steps = Vec::from_iter((first_axis..).zip(maps).filter(|(_, taps)| !taps.is_identity()));
    let Some((&(last_axis, last), before)) = steps.split_last().filter(|_| x.len() > 0) else {
        emit.map(out, if x.len() > 0 { Expr::load(x) } else { 0.0.into() });
        return Ok(());
    };
    let mut view = x.clone();
    for &(axis, taps) in before {
        let next = taps.temporary(emit, x.dtype.widened(), &view, axis)?;
        taps.apply(emit, &view, axis, &next)?;
        view = next;
    }
    last.apply(emit, &view, last_axis, out)
}
