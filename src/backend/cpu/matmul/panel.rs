//! The microkernel: some rows of A times one panel of B, a register tile at a time.
//!
//! A word of A lies at a row's offset plus a step's offset, both from tables. That one form covers a matrix
//! in place, a packed one, and the windows of a convolution, which therefore need no copy each.

use std::mem::MaybeUninit;

use super::ahead::Lookahead;
use super::simd::{Interleave, Simd, get, put, unroll};
use crate::ir::DType;

const MAX_HEIGHT: usize = 9;
const MAX_VECTORS: usize = 4;

/// Where one row lies in each operand, in bytes.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Row {
    pub a: usize,
    pub sums: usize,
    pub out: usize,
}

/// `out[row, column] = sum over steps of a[row + step] * b[step, column]`, for at most one panel of columns.
#[derive(Clone, Copy)]
pub(crate) struct Product<'a> {
    pub a: *const u8,
    pub rows: &'a [Row],
    /// Offsets into A, in bytes.
    pub steps: &'a [usize],
    pub adjacent: Adjacent,
    /// For each step, `columns` words and the rest of their last vector.
    pub b: *const u8,
    pub b_stride: usize,
    pub columns: usize,
    /// Unrounded sums, in whole vectors, which carry a product from one run of steps to the next.
    pub sums: *mut u8,
    /// Whether `sums` holds the result of earlier steps.
    pub resume: bool,
    /// Where the rounded result goes. Without it, the result stays in `sums`.
    pub out: Option<(*mut u8, DType)>,
    /// What to fetch meanwhile, and the steps from one line to the next.
    pub ahead: Option<(&'a Lookahead, usize)>,
}

impl Product<'_> {
    /// The steps between calls of `fetch`.
    #[inline(always)]
    fn period(&self) -> usize {
        self.ahead.map_or(self.steps.len().max(1), |(_, period)| period)
    }

    #[inline(always)]
    fn fetch(&self) {
        if let Some((ahead, _)) = self.ahead {
            ahead.advance();
        }
    }
}

/// Which neighbours in a product's tables lie side by side in A, taken two by two from the first.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Adjacent {
    Neither,
    Steps,
    Rows,
}

/// Runs a product in tiles of `HEIGHT` rows by `VECTORS` vectors; a last tile of up to `SHORT` rows is cheaper.
///
/// With `LANEWISE`, each column has an A of its own: they lie side by side, as B's columns do.
#[inline(always)]
pub(super) unsafe fn multiply<
    S: Simd,
    const HEIGHT: usize,
    const SHORT: usize,
    const VECTORS: usize,
    const LANEWISE: bool,
>(
    product: &Product,
) {
    let mut tile = MaybeUninit::<[[S::Vector; VECTORS]; HEIGHT]>::uninit();
    let tile = tile.as_mut_ptr().cast::<u8>();
    let mut padded;
    for rows in product.rows.chunks(HEIGHT) {
        let full: &[Row; HEIGHT] = match rows.try_into() {
            Ok(full) => full,
            Err(_) => {
                // A tile that is not full computes its first row again, and drops the result.
                padded = [rows[0]; HEIGHT];
                padded[..rows.len()].copy_from_slice(rows);
                &padded
            }
        };
        // SAFETY: the caller vouches for the product's pointers, and `tile` has room for `HEIGHT` rows.
        unsafe {
            if rows.len() > SHORT {
                accumulate::<S, HEIGHT, VECTORS, LANEWISE>(product, full, tile);
            } else {
                accumulate::<S, SHORT, VECTORS, LANEWISE>(product, full, tile);
            }
            finish::<S, VECTORS>(product, rows, tile);
        }
    }
}

/// Runs the whole tiles of a product of one vector of columns, and returns how many rows they had.
///
/// One load for each multiplication would hold such a product back. So a load here fetches two adjacent words,
/// of two rows with `ROWS` and otherwise of two steps, and serves two vectors of half the columns each.
#[inline(always)]
pub(super) unsafe fn multiply_narrow<S: Interleave, const ROWS: bool>(product: &Product) -> usize {
    const LOADS: usize = 8;
    let (rows_at_once, steps_at_once) = if ROWS { (2, 1) } else { (1, 2) };
    let mut tile = MaybeUninit::<[S::Vector; 2 * LOADS]>::uninit();
    let (tile, vector) = (tile.as_mut_ptr().cast::<u8>(), size_of::<S::Vector>());
    for rows in product.rows.chunks_exact(LOADS * rows_at_once) {
        let mut starts = [product.a; LOADS];
        unroll!(LOAD in [0 1 2 3 4 5 6 7] < LOADS, {
            starts[LOAD] = product.a.wrapping_add(rows[LOAD * rows_at_once].a);
        });
        let (mut sums, mut b) = ([[S::zero(); 2]; LOADS], product.b);
        // SAFETY: as for `multiply`; the second word of each load is that of the next row or step.
        unsafe {
            for run in product.steps.chunks(product.period().next_multiple_of(2)) {
                product.fetch();
                for steps in run.chunks_exact(steps_at_once) {
                    let second = if ROWS { b } else { b.wrapping_add(product.b_stride) };
                    let right = S::interleave(get(b), get(second));
                    unroll!(LOAD in [0 1 2 3 4 5 6 7] < LOADS, {
                        let left = S::splat_two(starts[LOAD].wrapping_add(steps[0]));
                        sums[LOAD][0] = S::multiply_add(left, right[0], sums[LOAD][0]);
                        sums[LOAD][1] = S::multiply_add(left, right[1], sums[LOAD][1]);
                    });
                    b = second.wrapping_add(product.b_stride);
                }
            }
            unroll!(LOAD in [0 1 2 3 4 5 6 7] < LOADS, {
                let [first, second] = S::deinterleave(sums[LOAD]);
                if ROWS {
                    put(tile.wrapping_add(2 * LOAD * vector), [first, second]);
                } else {
                    put(tile.wrapping_add(LOAD * vector), S::add(first, second));
                }
            });
            finish::<S, 1>(product, rows, tile);
        }
    }
    product.rows.len() - product.rows.len() % (LOADS * rows_at_once)
}

/// Sums over all steps in registers, and leaves the result in `tile`.
#[inline(always)]
unsafe fn accumulate<S: Simd, const HEIGHT: usize, const VECTORS: usize, const LANEWISE: bool>(
    product: &Product,
    rows: &[Row],
    tile: *mut u8,
) {
    let vector = size_of::<S::Vector>();
    let mut starts = [product.a; MAX_HEIGHT];
    unroll!(ROW in [0 1 2 3 4 5 6 7 8] < HEIGHT, {
        starts[ROW] = product.a.wrapping_add(rows[ROW].a);
    });
    let mut sums = [[S::zero(); MAX_VECTORS]; MAX_HEIGHT];
    let mut b = product.b;
    // SAFETY: every row plus every step is a word of A, and B has `VECTORS` vectors for each step.
    unsafe {
        for run in product.steps.chunks(product.period()) {
            product.fetch();
            for &step in run {
                let mut right = [S::zero(); MAX_VECTORS];
                unroll!(COLUMN in [0 1 2 3] < VECTORS, { right[COLUMN] = get(b.wrapping_add(COLUMN * vector)) });
                unroll!(ROW in [0 1 2 3 4 5 6 7 8] < HEIGHT, {
                    let at = starts[ROW].wrapping_add(step);
                    let left = if LANEWISE { get(at) } else { S::splat(get(at)) };
                    unroll!(COLUMN in [0 1 2 3] < VECTORS, {
                        sums[ROW][COLUMN] = S::multiply_add(left, right[COLUMN], sums[ROW][COLUMN]);
                    });
                });
                b = b.wrapping_add(product.b_stride);
            }
        }
        unroll!(ROW in [0 1 2 3 4 5 6 7 8] < HEIGHT, {
            unroll!(COLUMN in [0 1 2 3] < VECTORS, {
                put(tile.wrapping_add((ROW * VECTORS + COLUMN) * vector), sums[ROW][COLUMN]);
            });
        });
    }
}

/// Adds the earlier sums to a tile, and stores it.
#[inline(always)]
unsafe fn finish<S: Simd, const VECTORS: usize>(product: &Product, rows: &[Row], tile: *const u8) {
    let vector = size_of::<S::Vector>();
    let Product { sums, resume, out, columns, .. } = *product;
    let out_vector = out.map_or(0, |(_, dtype)| dtype.size() * S::LANES);
    for (index, row) in rows.iter().enumerate() {
        for column in 0..VECTORS {
            let carried = sums.wrapping_add(row.sums + column * vector);
            // SAFETY: `sums` holds whole vectors for each row, and `out` has `columns` elements in each.
            unsafe {
                let mut total = get(tile.wrapping_add((index * VECTORS + column) * vector));
                if resume {
                    total = S::add(total, get(carried));
                }
                match out {
                    Some((out, dtype)) => {
                        let count = if column + 1 < VECTORS { S::LANES } else { columns - column * S::LANES };
                        S::write(dtype, out.wrapping_add(row.out + column * out_vector), total, count);
                    }
                    None => put(carried, total),
                }
            }
        }
    }
}
