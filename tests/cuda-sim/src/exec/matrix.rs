//! `ldmatrix` and `mma`, in which a whole warp holds matrices.
//!
//! One register across the warp is an 8 by 8 tile of 16-bit numbers: lane `l` has row `l / 4`, at columns
//! `2 * (l % 4)` and the next. A tile of fp32 sums has the same layout, in two registers.

use super::Block;
use super::access::{Touch, alone};
use super::lanes::{Lane, Row, WARP};
use super::program::{Matrix, Mma, Reg, Step};
use super::warp::Warp;
use crate::float::Format;
use crate::ptx::Space;
use crate::status::Fault;

type Tile = [[f32; 8]; 8];

impl Block<'_> {
    /// An error names the lane at fault.
    pub(super) fn matrix(
        &mut self,
        warp: &mut Warp,
        step: &Step,
        matrix: &Matrix,
        lanes: u32,
    ) -> Result<(), (usize, Fault)> {
        if lanes != u32::MAX {
            let message = format!("it needs a whole warp, and lane {} takes no part", lanes.trailing_ones());
            return Err((lanes.trailing_zeros() as usize, Fault::undefined(message)));
        }
        match matrix {
            Matrix::Multiply(mma) => {
                multiply(&mut warp.storage.rows, mma);
                self.mma_flops += 2 * 16 * 8 * 8 * mma.b.len() as u64;
                Ok(())
            }
            Matrix::Load { offset, tiles, transposes } => {
                let addresses = warp.row(step.sources[0]).map(|base| base.wrapping_add(*offset));
                self.load_tiles(warp, &addresses, tiles, *transposes)
            }
        }
    }

    /// Each eight lanes give the addresses of one tile's rows.
    fn load_tiles(
        &mut self,
        warp: &mut Warp,
        addresses: &Row,
        tiles: &[Reg],
        transposes: bool,
    ) -> Result<(), (usize, Fault)> {
        for (first_lane, &register) in (0..).step_by(8).zip(tiles) {
            let mut tile = [[0u16; 8]; 8];
            for (lane, row) in (first_lane..).zip(&mut tile) {
                let touch = Touch::plain(warp.first_thread + lane, 16, false);
                let start = self.locate(warp, Space::Shared, addresses[lane], touch).and_then(alone);
                // SAFETY: `locate` found 16 bytes there.
                *row = unsafe { start.map_err(|fault| (lane, fault))?.cast::<[u16; 8]>().read_unaligned() };
            }
            if transposes {
                tile = transposed(&tile);
            }
            let pairs = tile.as_flattened().as_chunks().0;
            for (value, &[low, high]) in warp.row_mut(register).iter_mut().zip(pairs) {
                *value = u64::from(high) << 16 | u64::from(low);
            }
        }
        Ok(())
    }
}

#[inline(always)]
fn transposed<T: Copy>(tile: &[[T; 8]; 8]) -> [[T; 8]; 8] {
    let mut result = *tile;
    for row in 0..8 {
        for column in 0..8 {
            result[row][column] = tile[column][row];
        }
    }
    result
}

fn multiply(rows: &mut [Row], mma: &Mma) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn with_simd(rows: &mut [Row], mma: &Mma) {
            accumulate(rows, mma)
        }
        // SAFETY: the host has the feature.
        return unsafe { with_simd(rows, mma) };
    }
    accumulate(rows, mma)
}

#[inline(always)]
fn widened(row: &Row, format: Format) -> Tile {
    let mut halves = [0u32; 2 * WARP];
    for (pair, &bits) in halves.as_chunks_mut().0.iter_mut().zip(row) {
        *pair = [bits as u32 & 0xffff, bits as u32 >> 16];
    }
    let mut tile = Tile::default();
    for (value, bits) in tile.as_flattened_mut().iter_mut().zip(halves) {
        *value = match format {
            Format::Bf16 => f32::from_bits(bits << 16),
            _ => Format::F16.decode(bits.into()) as f32,
        };
    }
    tile
}

/// PTX leaves the order and the rounding of the sums open. These are in fp32, in the order of `k`.
#[inline(always)]
fn accumulate(rows: &mut [Row], mma: &Mma) {
    let mut sums = [Tile::default(); 2];
    for (tile, c) in sums.iter_mut().zip(mma.c.as_chunks::<2>().0) {
        let (even, odd) = (&rows[c[0] as usize], &rows[c[1] as usize]);
        for (lane, pair) in tile.as_flattened_mut().as_chunks_mut().0.iter_mut().enumerate() {
            *pair = [f32::read(even[lane]), f32::read(odd[lane])];
        }
    }
    for (a, &b) in mma.a.as_chunks::<2>().0.iter().zip(&mma.b) {
        // A row of B's tile is a column of the product.
        let b = transposed(&widened(&rows[b as usize], mma.format));
        for (tile, &a) in sums.iter_mut().zip(a) {
            for (sums, a) in tile.iter_mut().zip(&widened(&rows[a as usize], mma.format)) {
                let mut row = *sums;
                for (&a, b) in a.iter().zip(&b) {
                    for column in 0..8 {
                        row[column] += a * b[column];
                    }
                }
                *sums = row;
            }
        }
    }
    for (index, &d) in mma.d.iter().enumerate() {
        let pairs = sums[index / 2].as_flattened().as_chunks::<2>().0;
        for (value, pair) in rows[d as usize].iter_mut().zip(pairs) {
            *value = pair[index % 2].bits();
        }
    }
}
