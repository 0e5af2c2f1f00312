//! Bands: the parts of an image that tasks copy into their workspace, as words and with zeros around them.

use std::ops::Range;

use super::Channels;
use crate::backend::cpu::matmul::ahead::Ahead;
use crate::backend::cpu::matmul::engine::even_share;
use crate::backend::cpu::matmul::pack::{Pairing, Panels, Source};
use crate::backend::cpu::matmul::workspace::{CACHE_LINE, piece};
use crate::kernel;

/// A band should leave room in the second-level cache for the other operand.
const BAND_BYTES: usize = 384 << 10;

/// How a grid of windows lies along one axis of an image.
#[derive(Debug, Clone, Copy)]
pub(super) struct Axis {
    /// The cells of the image.
    pub size: usize,
    pub windows: usize,
    /// The first cell of the first window, which may be outside the image.
    pub origin: isize,
    pub stride: usize,
    /// The cells from a window's first to its last.
    pub span: usize,
}

impl Axis {
    /// The windows of `x` that make `y`, along the height and the width.
    pub fn forward(kernel: &kernel::Conv) -> [Self; 2] {
        [0, 1].map(|axis| Self {
            size: kernel.x.shape[axis + 1],
            windows: kernel.y.shape[axis + 1],
            origin: -(kernel.padding[axis] as isize),
            stride: kernel.stride[axis],
            span: (kernel.filter.shape[axis + 2] - 1) * kernel.dilation[axis] + 1,
        })
    }

    /// The distance between the cells that are copied. Windows of one cell need none of those between them.
    fn pitch(&self) -> usize {
        if self.span == 1 { self.stride } else { 1 }
    }

    /// The copied cells from one window to the next.
    fn advance(&self) -> usize {
        self.stride / self.pitch()
    }

    fn copied(&self, windows: usize) -> usize {
        (windows - 1) * self.advance() + self.span
    }

    /// Which of the copied cells of `windows` are inside the image, and the image's cell for the first of them.
    fn inside(&self, windows: &Range<usize>) -> (Range<usize>, usize) {
        let start = self.origin + (windows.start * self.stride) as isize;
        let before = |cell: isize| {
            ((cell - start).max(0) as usize).div_ceil(self.pitch()).min(self.copied(windows.len()))
        };
        let cells = before(0)..before(self.size as isize);
        let first = (start + (cells.start * self.pitch()) as isize).max(0) as usize;
        (cells, first)
    }
}

/// Cuts a batch into bands, each some rows of windows of one image, or several whole images.
pub(super) struct Bands {
    channels: Channels,
    pub axes: [Axis; 2],
    batch: usize,
    /// The most images and rows of windows in a band.
    pub images: usize,
    pub rows: usize,
    /// The bytes of a pixel in the image.
    source_pixel: usize,
    /// The bytes of a pixel, a row and an image in the copy.
    pixel: usize,
    row: usize,
    image: usize,
}

impl Bands {
    /// Bands of about `windows` windows, whose pixels have `words` words, from pixels of `source_channels`.
    pub fn new(
        channels: Channels,
        axes: [Axis; 2],
        batch: usize,
        source_channels: usize,
        words: usize,
        windows: usize,
    ) -> Self {
        let [down, across] = axes;
        let mut pixel = words * channels.engine.word;
        if pixel.is_multiple_of(8 * CACHE_LINE) {
            // Otherwise one channel of many pixels would crowd into a few cache sets.
            pixel += CACHE_LINE;
        }
        let row = across.copied(across.windows) * pixel;
        let fitting_rows = (BAND_BYTES / row).saturating_sub(down.span) / down.advance() + 1;
        let rows =
            even_share(down.windows, windows.div_ceil(across.windows).min(fitting_rows.max(down.span)));
        let image = down.copied(rows) * row;
        let most_images = (windows / (rows * across.windows)).min(BAND_BYTES / image);
        let images = if rows == down.windows { even_share(batch, most_images) } else { 1 };
        let source_pixel = source_channels * channels.dtype.size();
        Self { channels, axes, batch, images, rows, source_pixel, pixel, row, image }
    }

    pub fn count(&self) -> usize {
        self.batch.div_ceil(self.images) * self.axes[0].windows.div_ceil(self.rows)
    }

    /// The images and the rows of windows of a band.
    pub fn get(&self, index: usize) -> (Range<usize>, Range<usize>) {
        let per_image = self.axes[0].windows.div_ceil(self.rows);
        (
            piece(index / per_image, self.images, self.batch),
            piece(index % per_image, self.rows, self.axes[0].windows),
        )
    }

    pub fn bytes(&self) -> usize {
        self.images * self.image
    }

    pub fn source_image_bytes(&self) -> usize {
        self.axes[0].size * self.axes[1].size * self.source_pixel
    }

    /// The pixels under `rows` of windows of `images`: `count` channels, from the one that `source` points to.
    pub fn ahead(&self, source: *const u8, count: usize, images: Range<usize>, rows: &Range<usize>) -> Ahead {
        let [down, across] = self.axes;
        let (inside, first_row) = down.inside(rows);
        let lines = inside.len() * down.pitch();
        let start =
            source.wrapping_add((images.start * down.size + first_row) * across.size * self.source_pixel);
        Ahead::new(start, lines * across.size, self.source_pixel, count * self.channels.dtype.size())
            .repeated(images.len(), self.source_image_bytes())
    }

    /// Where a window starts in the copy.
    pub fn window_offset(&self, image: usize, row: usize, column: usize) -> usize {
        image * self.image + self.cell_offset(row * self.axes[0].advance(), column * self.axes[1].advance())
    }

    /// Where a cell lies from the start of its window.
    pub fn cell_offset(&self, row: usize, column: usize) -> usize {
        row * self.row + column * self.pixel
    }

    /// Copies `count` channels, from the one that `image` points to, of the cells under some `rows` of windows.
    ///
    /// # Safety
    /// The image and its partner are valid, and `to` has room for one image of a band and a vector more.
    pub unsafe fn copy(
        &self,
        image: *const u8,
        count: usize,
        pairing: Pairing,
        rows: &Range<usize>,
        to: *mut u8,
    ) {
        let ([down, across], Channels { engine, dtype, .. }) = (self.axes, self.channels);
        let (inside_rows, first_row) = down.inside(rows);
        let (columns, first_column) = across.inside(&(0..across.windows));
        let stride = across.pitch() * self.source_pixel;
        let mut pixels = Source { start: image, dtype, rows: columns.len(), stride, count, pairing };
        for row in 0..down.copied(rows.len()) {
            // SAFETY: only cells inside the image are read. Whole vectors may spill past a row, but only into
            // what is written later.
            unsafe {
                let to = to.add(row * self.row);
                if columns.is_empty() || !inside_rows.contains(&row) {
                    to.write_bytes(0, self.row);
                    continue;
                }
                let source_row = first_row + (row - inside_rows.start) * down.pitch();
                pixels.start = image.add((source_row * across.size + first_column) * self.source_pixel);
                to.write_bytes(0, columns.start * self.pixel);
                (engine.copy)(&pixels, &Panels::plain(to.add(columns.start * self.pixel), self.pixel));
                to.add(columns.end * self.pixel).write_bytes(0, self.row - columns.end * self.pixel);
            }
        }
    }
}
