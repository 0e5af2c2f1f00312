//! How a loop's points are cut into tiles, and where an access finds the elements of a tile.
//!
//! The axes are flattened into rows and columns. With reductions, every cut follows from the sizes of the runs of
//! kept and reduced axes alone, and so does the order of each sum.

use super::super::simd::WIDEST;
use crate::kernel::{Affine, Loop, Node};

/// Lanes in a tile: enough to hide the cost of an instruction, few enough that registers stay in the first cache.
pub(super) const TILE: usize = 512;
/// A reduced row up to this long is one tile, so that all its values stay in registers between phases.
const LONGEST_WHOLE_ROW: usize = 2 * TILE;
/// With fewer units than this, threads share each unit's sweep.
const FEW_UNITS: usize = 16;
const MOST_PARTS: usize = 256;

/// A rectangle of points. Its lanes are packed row after row.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Tile {
    pub row: usize,
    pub column: usize,
    pub height: usize,
    pub width: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Sweep {
    /// A unit is some rows, and its tiles step along them. Reductions fold the columns.
    Across,
    /// A unit is some columns of one band of rows, and its tiles step down them. Reductions fold the band's rows.
    Down,
}

/// A loop is independent *units*, each a sweep of tiles. A *job* is one *part* of a unit's sweep.
#[derive(Debug)]
pub(super) struct Space {
    pub sweep: Sweep,
    pub row_axes: Vec<usize>,
    pub column_axes: Vec<usize>,
    /// The axes along which a sweep moves.
    pub swept_axes: Vec<usize>,
    pub bands: usize,
    /// In each band.
    pub rows: usize,
    pub columns: usize,
    pub tile_height: usize,
    pub tile_width: usize,
    pub units: usize,
    /// The tiles in a sweep, and in a part.
    pub steps: usize,
    pub part_steps: usize,
    pub parts: usize,
}

impl Space {
    /// `body` has no axis of size 1, and has reduced axes only if it has reductions.
    pub fn new(body: &Loop) -> Self {
        let rank = body.shape.len();
        let (reduced, kept): (Vec<usize>, Vec<usize>) = (0..rank).partition(|&axis| body.reduced[axis]);
        let mut space = match reduced.last() {
            None => return Self::elementwise(body),
            Some(&last) if last + 1 == rank => Self::across(body, kept, reduced),
            Some(&last) => {
                let (outer, inner) = kept.iter().partition(|&&axis| axis < last);
                Self::tiled(body, Sweep::Down, [outer, reduced, inner], TILE)
            }
        };
        if space.units < FEW_UNITS {
            space.split(32.max(space.steps.div_ceil(MOST_PARTS / space.units)));
        }
        space
    }

    /// Rows along the last axis, of which no two threads share one.
    pub fn rows(body: &Loop) -> Self {
        let last = body.shape.len() - 1;
        Self::across(body, (0..last).collect(), vec![last])
    }

    fn across(body: &Loop, rows: Vec<usize>, columns: Vec<usize>) -> Self {
        let len = size(body, &columns);
        Self::tiled(
            body,
            Sweep::Across,
            [vec![], rows, columns],
            if len <= LONGEST_WHOLE_ROW { len } else { TILE },
        )
    }

    /// The rows and columns of a matrix, to be run in any rectangles.
    pub fn matrix(body: &Loop) -> Self {
        let space = Self::tiled(body, Sweep::Down, [vec![], vec![0], vec![1]], TILE);
        // A rectangle may be narrower than the matrix, and its tiles then higher.
        Self { tile_height: space.rows.min(TILE), ..space }
    }

    fn elementwise(body: &Loop) -> Self {
        let mut rows: Vec<usize> = (0..body.shape.len()).collect();
        let columns = Vec::from_iter(rows.pop());
        let transposed = |at: &Affine| {
            let jumps = columns.iter().any(|&axis| at.strides[axis] >= WIDEST);
            rows.iter().position(|&axis| jumps && at.strides[axis] == 1)
        };
        let loads = body.nodes.iter().filter(|node| matches!(node, Node::Load(_))).filter_map(Node::affine);
        let mut space = match loads.chain(body.stores.iter().map(|store| &store.to.at)).find_map(transposed) {
            // Nearly square tiles use whole cache lines on both sides.
            Some(axis) => {
                let inner = vec![rows.remove(axis)];
                let width = (TILE / size(body, &inner)).next_multiple_of(WIDEST).max(2 * WIDEST);
                Self::tiled(body, Sweep::Across, [vec![], [rows, inner].concat(), columns], width)
            }
            None if size(body, &columns) > TILE => {
                Self::tiled(body, Sweep::Across, [vec![], rows, columns], TILE)
            }
            None => Self::tiled(body, Sweep::Down, [vec![], rows, columns], TILE),
        };
        space.split(8);
        space
    }

    fn tiled(body: &Loop, sweep: Sweep, axes: [Vec<usize>; 3], widest: usize) -> Self {
        let [bands, rows, columns] = axes.each_ref().map(|axes| size(body, axes));
        let [band_axes, row_axes, column_axes] = axes;
        let tile_width = columns.min(widest);
        // Tiles of whole vectors can be used where they lie in memory.
        let most = (TILE / tile_width).max(1);
        let whole = (1..=most).rev().find(|height| (height * tile_width) % WIDEST == 0);
        let tile_height = if rows <= most { rows } else { whole.unwrap_or(most) };
        let (down, across) = (rows.div_ceil(tile_height), columns.div_ceil(tile_width));
        let (units, steps, swept_axes) = match sweep {
            Sweep::Across => (down, across, column_axes.clone()),
            Sweep::Down => (bands * across, down, row_axes.clone()),
        };
        Self {
            sweep,
            row_axes: [band_axes, row_axes].concat(),
            column_axes,
            swept_axes,
            bands,
            rows,
            columns,
            tile_height,
            tile_width,
            units,
            steps,
            part_steps: steps,
            parts: 1,
        }
    }

    fn split(&mut self, part_steps: usize) {
        self.parts = (self.steps / part_steps).max(1);
        self.part_steps = self.steps.div_ceil(self.parts);
        self.parts = self.steps.div_ceil(self.part_steps);
    }

    /// The most lanes in a tile.
    pub fn lanes(&self) -> usize {
        (self.tile_height * self.tile_width).min(TILE.max(self.tile_width))
    }

    /// How many results a reduction has in a unit.
    pub fn results(&self) -> usize {
        if self.sweep == Sweep::Across { self.tile_height } else { self.tile_width }
    }

    /// The points of a job.
    #[inline]
    pub fn rectangle(&self, unit: usize, part: usize) -> Tile {
        let (height, width) = (self.tile_height, self.tile_width);
        let (band, row, column, height, width) = match self.sweep {
            Sweep::Across => {
                (0, unit * height, part * self.part_steps * width, height, self.part_steps * width)
            }
            Sweep::Down => {
                let (band, block) = (unit % self.bands, unit / self.bands);
                (band, part * self.part_steps * height, block * width, self.part_steps * height, width)
            }
        };
        let (height, width) = (height.min(self.rows - row), width.min(self.columns - column));
        Tile { row: band * self.rows + row, column, height, width }
    }

    pub fn place(&self, body: &Loop, strides: &[usize]) -> Place {
        let walk = |axes: &[usize]| Walk::new(axes.iter().map(|&axis| (body.shape[axis], strides[axis])));
        Place { rows: walk(&self.row_axes), columns: walk(&self.column_axes) }
    }
}

fn size(body: &Loop, axes: &[usize]) -> usize {
    axes.iter().map(|&axis| body.shape[axis]).product()
}

/// Maps an index over some flattened axes to an offset.
#[derive(Debug, Clone)]
pub(super) struct Walk {
    /// Of the innermost run of evenly spaced elements.
    pub stride: usize,
    size: usize,
    /// The size and stride of each further run, from the inside out.
    outer: Box<[(usize, usize)]>,
}

impl Walk {
    fn new(axes: impl DoubleEndedIterator<Item = (usize, usize)>) -> Self {
        let mut runs: Vec<(usize, usize)> = Vec::new();
        for (size, stride) in axes.rev().filter(|axis| axis.0 > 1) {
            match runs.last_mut() {
                Some(inner) if stride == inner.0 * inner.1 => inner.0 *= size,
                _ => runs.push((size, stride)),
            }
        }
        let (&(size, stride), outer) = runs.split_first().unwrap_or((&(1, 0), &[]));
        Self { stride, size, outer: outer.into() }
    }

    pub fn is_constant(&self) -> bool {
        self.stride == 0 && self.outer.is_empty()
    }

    /// The offset, and how many elements from there on are evenly spaced.
    #[inline(always)]
    fn locate(&self, index: usize) -> (usize, usize) {
        if index < self.size { (index * self.stride, self.size - index) } else { self.locate_far(index) }
    }

    fn locate_far(&self, index: usize) -> (usize, usize) {
        let (mut rest, within) = (index / self.size, index % self.size);
        let mut offset = within * self.stride;
        for &(size, stride) in &self.outer {
            offset += rest % size * stride;
            rest /= size;
        }
        (offset, self.size - within)
    }
}

/// Where an access finds each row and column. Offsets count elements from its first.
#[derive(Debug, Clone)]
pub(super) struct Place {
    pub rows: Walk,
    pub columns: Walk,
}

impl Place {
    /// The tile's offset, if its elements lie side by side and fill whole vectors.
    #[inline(always)]
    pub fn whole(&self, tile: Tile) -> Option<usize> {
        let (row, rows) = self.rows.locate(tile.row);
        let (column, columns) = self.columns.locate(tile.column);
        let joined = tile.height == 1 || (rows >= tile.height && self.rows.stride == tile.width);
        let dense = joined && self.columns.stride == 1 && columns >= tile.width;
        (dense && (tile.height * tile.width).is_multiple_of(WIDEST)).then_some(row + column)
    }

    /// Calls `visit(lane, offset, count)`, in order of lanes, for runs of elements that are `columns.stride` apart.
    ///
    /// With `join`, a run may cover several rows.
    #[inline(always)]
    pub fn segments(&self, tile: Tile, join: bool, mut visit: impl FnMut(usize, usize, usize)) {
        let (first_column, first_count) = self.columns.locate(tile.column);
        let join = join && first_count >= tile.width && self.rows.stride == tile.width * self.columns.stride;
        let mut row = 0;
        while row < tile.height {
            let (mut offset, even) = self.rows.locate(tile.row + row);
            let even = even.min(tile.height - row);
            let (height, width, first_count) = match join {
                true => (1, even * tile.width, even * tile.width),
                false => (even, tile.width, first_count.min(tile.width)),
            };
            let mut lane = row * tile.width;
            for _ in 0..height {
                let (mut column, mut count, mut done) = (first_column, first_count, 0);
                loop {
                    visit(lane + done, offset + column, count);
                    done += count;
                    if done == width {
                        break;
                    }
                    (column, count) = self.columns.locate_far(tile.column + done);
                    count = count.min(width - done);
                }
                lane += width;
                offset += self.rows.stride;
            }
            row += even;
        }
    }
}
