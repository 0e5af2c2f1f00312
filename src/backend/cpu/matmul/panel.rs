//! The microkernel: some rows of A times one panel of B, a register tile at a time.
//!
//! A word of A lies at a row's offset plus a step's offset, both from tables. That one form covers a matrix
//! in place, a packed one, and the windows of a convolution, which therefore need no copy each.

use super::ahead::Lookahead;
use super::words::{Words, wrong_engine};
#[cfg(target_arch = "x86_64")]
use crate::backend::cpu::simd::Avx512;
use crate::backend::cpu::simd::{get, put, unroll};
use crate::ir::{DType, non_float};

const MAX_HEIGHT: usize = 8;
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
pub(crate) struct Gemm<'a> {
    pub a: *const u8,
    pub rows: &'a [Row],
    /// Offsets into A, in bytes.
    pub steps: &'a [usize],
    pub adjacent: Adjacent,
    /// For each step, `columns` words and the rest of their last vector.
    pub b: *const u8,
    pub b_stride: usize,
    pub columns: usize,
    /// Unrounded sums, in whole vectors, which carry a matmul from one run of steps to the next.
    pub sums: *mut u8,
    /// Whether `sums` holds the result of earlier steps.
    pub resume: bool,
    /// Where the rounded result goes. Without it, the result stays in `sums`.
    pub out: Option<(*mut u8, DType)>,
    /// What to fetch meanwhile, and the steps from one line to the next.
    pub ahead: Option<(&'a Lookahead, usize)>,
}

impl Gemm<'_> {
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

/// Which neighbours in a matmul's tables lie side by side in A, taken two by two from the first.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Adjacent {
    Neither,
    Steps,
    Rows,
}

/// The sums of a tile. Only constants index it, so it lives in registers, and the part not in use vanishes.
type Tile<S> = [[<S as Words>::Vector; MAX_VECTORS]; MAX_HEIGHT];

/// Runs a matmul in tiles of `HEIGHT` rows by `VECTORS` vectors; a last tile of up to `SHORT` rows is cheaper.
#[inline(always)]
pub(super) unsafe fn multiply<S: Words, const HEIGHT: usize, const SHORT: usize, const VECTORS: usize>(
    gemm: &Gemm,
) {
    let mut padded;
    for rows in gemm.rows.chunks(HEIGHT) {
        let full: &[Row; HEIGHT] = match rows.try_into() {
            Ok(full) => full,
            Err(_) => {
                // A tile that is not full computes its first row again, and drops the result.
                padded = [rows[0]; HEIGHT];
                padded[..rows.len()].copy_from_slice(rows);
                &padded
            }
        };
        let mut tile = [[S::zero(); MAX_VECTORS]; MAX_HEIGHT];
        // SAFETY: the caller vouches for the matmul's pointers.
        unsafe {
            if rows.len() > SHORT {
                accumulate::<S, HEIGHT, VECTORS>(gemm, full, &mut tile);
            } else {
                accumulate::<S, SHORT, VECTORS>(gemm, full, &mut tile);
            }
            finish::<S, HEIGHT, VECTORS>(gemm, rows, &mut tile);
        }
    }
}

/// Runs the whole tiles of a matmul of one vector of columns, and returns how many rows they had.
///
/// One load for each multiplication would hold such a matmul back. So a load here fetches two adjacent words,
/// of two rows with `ROWS` and otherwise of two steps, and serves two vectors of half the columns each.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub(super) unsafe fn multiply_narrow<S: Words<Vector = Avx512>, const ROWS: bool>(gemm: &Gemm) -> usize {
    const LOADS: usize = 8;
    let (rows_at_once, steps_at_once) = if ROWS { (2, 1) } else { (1, 2) };
    // A step takes longer with more rows, and a run must not part two steps that are loaded together.
    let period = gemm.period().div_ceil(rows_at_once).next_multiple_of(steps_at_once);
    for rows in gemm.rows.chunks_exact(LOADS * rows_at_once) {
        let mut starts = [gemm.a; LOADS];
        unroll!(LOAD in [0 1 2 3 4 5 6 7] < LOADS, {
            starts[LOAD] = gemm.a.wrapping_add(rows[LOAD * rows_at_once].a);
        });
        let (mut sums, mut b) = ([[S::zero(); 2]; LOADS], gemm.b);
        // SAFETY: as for `multiply`; the second word of each load is that of the next row or step.
        unsafe {
            for run in gemm.steps.chunks(period) {
                gemm.fetch();
                for steps in run.chunks_exact(steps_at_once) {
                    let second = if ROWS { b } else { b.wrapping_add(gemm.b_stride) };
                    let right = Avx512::interleave(get(b), get(second));
                    unroll!(LOAD in [0 1 2 3 4 5 6 7] < LOADS, {
                        let left = Avx512::splat_two(starts[LOAD].wrapping_add(steps[0]));
                        sums[LOAD][0] = S::multiply_add(left, right[0], sums[LOAD][0]);
                        sums[LOAD][1] = S::multiply_add(left, right[1], sums[LOAD][1]);
                    });
                    b = second.wrapping_add(gemm.b_stride);
                }
            }
            let mut tiles = [[[S::zero(); MAX_VECTORS]; MAX_HEIGHT]; 2];
            unroll!(LOAD in [0 1 2 3 4 5 6 7] < LOADS, {
                let [first, second] = Avx512::deinterleave(sums[LOAD]);
                if ROWS {
                    tiles[2 * LOAD / LOADS][2 * LOAD % LOADS][0] = first;
                    tiles[2 * LOAD / LOADS][2 * LOAD % LOADS + 1][0] = second;
                } else {
                    tiles[0][LOAD][0] = S::add(first, second);
                }
            });
            finish::<S, LOADS, 1>(gemm, &rows[..LOADS], &mut tiles[0]);
            if ROWS {
                finish::<S, LOADS, 1>(gemm, &rows[LOADS..], &mut tiles[1]);
            }
        }
    }
    gemm.rows.len() - gemm.rows.len() % (LOADS * rows_at_once)
}

/// Adds the products of all steps to the first `HEIGHT` rows of a tile.
#[inline(always)]
unsafe fn accumulate<S: Words, const HEIGHT: usize, const VECTORS: usize>(
    gemm: &Gemm,
    rows: &[Row],
    tile: &mut Tile<S>,
) {
    let mut starts = [gemm.a; MAX_HEIGHT];
    unroll!(ROW in [0 1 2 3 4 5 6 7] < HEIGHT, { starts[ROW] = gemm.a.wrapping_add(rows[ROW].a) });
    let mut b = gemm.b;
    for run in gemm.steps.chunks(gemm.period()) {
        gemm.fetch();
        for &step in run {
            let mut right = [S::zero(); MAX_VECTORS];
            // SAFETY: every row plus every step is a word of A, and B has `VECTORS` vectors for each step.
            unsafe {
                unroll!(COLUMN in [0 1 2 3] < VECTORS, {
                    right[COLUMN] = get(b.wrapping_add(COLUMN * size_of::<S::Vector>()));
                });
                unroll!(ROW in [0 1 2 3 4 5 6 7] < HEIGHT, {
                    let left = S::splat(starts[ROW].wrapping_add(step));
                    unroll!(COLUMN in [0 1 2 3] < VECTORS, {
                        tile[ROW][COLUMN] = S::multiply_add(left, right[COLUMN], tile[ROW][COLUMN]);
                    });
                });
            }
            b = b.wrapping_add(gemm.b_stride);
        }
    }
}

/// Adds the earlier sums to a tile, and stores it.
#[inline(always)]
unsafe fn finish<S: Words, const HEIGHT: usize, const VECTORS: usize>(
    gemm: &Gemm,
    rows: &[Row],
    tile: &mut Tile<S>,
) {
    macro_rules! each_vector {
        ($row:ident, $column:ident, $sum:ident, $body:expr) => {
            unroll!(ROW in [0 1 2 3 4 5 6 7] < HEIGHT, {
                if ROW < rows.len() {
                    let $row = rows[ROW];
                    unroll!(COLUMN in [0 1 2 3] < VECTORS, {
                        let ($column, $sum) = (COLUMN, &mut tile[ROW][COLUMN]);
                        $body;
                    });
                }
            })
        };
    }
    let Gemm { sums, resume, out, columns, .. } = *gemm;
    let carried = |row: Row, column: usize| sums.wrapping_add(row.sums + column * size_of::<S::Vector>());
    macro_rules! write_as {
        ($out:ident, $dtype:expr, $size:expr) => {{
            each_vector!(row, column, sum, {
                let count = if column + 1 < VECTORS { S::LANES } else { columns - column * S::LANES };
                S::write($dtype, $out.wrapping_add(row.out + column * S::LANES * $size), *sum, count)
            });
        }};
    }
    let single = S::BYTES == 4;
    // SAFETY: `sums` holds whole vectors for each row, and `out` has `columns` elements in each.
    unsafe {
        if resume {
            each_vector!(row, column, sum, *sum = S::add(*sum, get(carried(row, column))));
        }
        match out {
            Some((out, DType::Bf16)) if single => write_as!(out, DType::Bf16, 2),
            Some((out, DType::Fp16)) if single && !S::PAIRED => write_as!(out, DType::Fp16, 2),
            Some((out, DType::Fp32 | DType::Fp64)) => write_as!(out, DType::Fp32, S::BYTES),
            Some((_, DType::Fp16 | DType::Bf16 | non_float!())) => wrong_engine(),
            None => {
                each_vector!(row, column, sum, put(carried(row, column), *sum));
            }
        }
    }
}
