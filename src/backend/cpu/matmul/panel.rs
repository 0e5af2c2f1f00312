//! The microkernel: some rows of A times one panel of B, a register tile at a time.
//!
//! A word of A lies at a row's offset plus a step's offset, both from tables. That one form covers a matrix
//! in place, a packed one, and the windows of a convolution, which therefore need no copy each.

use std::mem::MaybeUninit;

use super::simd::{Simd, get, prefetch, put, unroll};
use crate::ir::DType;

const MAX_HEIGHT: usize = 12;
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
    for rows in product.rows.chunks(HEIGHT) {
        // SAFETY: the caller vouches for the product's pointers, and `tile` has room for `HEIGHT` rows.
        unsafe {
            if rows.len() > SHORT {
                accumulate::<S, HEIGHT, VECTORS, LANEWISE>(product, rows, tile);
            } else {
                accumulate::<S, SHORT, VECTORS, LANEWISE>(product, rows, tile);
            }
            finish::<S, VECTORS>(product, rows, tile);
        }
    }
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
    unroll!(ROW in [0 1 2 3 4 5 6 7 8 9 10 11] < HEIGHT, {
        // A tile that is not full repeats its last row.
        starts[ROW] = product.a.wrapping_add(rows[ROW.min(rows.len() - 1)].a);
    });
    let mut sums = [[S::zero(); MAX_VECTORS]; MAX_HEIGHT];
    let mut b = product.b;
    // SAFETY: every row plus every step is a word of A, and B has `VECTORS` vectors for each step.
    unsafe {
        for &step in product.steps {
            let mut right = [S::zero(); MAX_VECTORS];
            unroll!(COLUMN in [0 1 2 3] < VECTORS, { right[COLUMN] = get(b.wrapping_add(COLUMN * vector)) });
            unroll!(ROW in [0 1 2 3 4 5 6 7 8 9 10 11] < HEIGHT, {
                let at = starts[ROW].wrapping_add(step);
                let left = if LANEWISE { get(at) } else { S::splat(get(at)) };
                unroll!(COLUMN in [0 1 2 3] < VECTORS, {
                    sums[ROW][COLUMN] = S::multiply_add(left, right[COLUMN], sums[ROW][COLUMN]);
                });
            });
            b = b.wrapping_add(product.b_stride);
        }
        unroll!(ROW in [0 1 2 3 4 5 6 7 8 9 10 11] < HEIGHT, {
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
