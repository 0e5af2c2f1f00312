//! Chooses how a matmul is cut into tasks and cache blocks.

use super::engine::{Engine, even_share};
use crate::backend::cpu::Isa;

/// The rows of A that are packed, and multiplied by a block of B, at a time. Every tile height divides it.
pub(crate) const STRIP: usize = 48;
/// The most steps in a block.
pub(crate) const MAX_DEPTH: usize = 384;
/// The most where both operands are packed for a single use, which then finds them in the first-level cache.
const SINGLE_USE_DEPTH: usize = 64;
/// The most bytes in a packed block of B, which stays in the second-level cache.
const BLOCK_BYTES: usize = 384 << 10;
const MAX_COLUMNS: usize = 1024;
/// The most rows in a task; it bounds the sums that are carried between blocks.
const MAX_ROWS: usize = 22 * STRIP;
/// Fetching and packing a row or column of an operand costs about as much as this many more of them to multiply.
const PACKING_COST: usize = 16;
/// A batch of small matrices is handed out in runs of about this many outputs.
const RUN_OUTPUTS: usize = 16 << 10;

/// The sizes of one task, and of the blocks in it.
#[derive(Debug, Clone, Copy)]
pub(super) struct Blocking {
    /// More than one only where a block is a whole matrix.
    pub task_blocks: usize,
    pub rows: usize,
    pub columns: usize,
    /// The steps of one task. Fewer than all of them only where the output is too small to share out.
    pub span: usize,
    /// The steps of one block.
    pub depth: usize,
    /// The columns of one panel.
    pub width: usize,
    /// The steps between requests for lines that are needed next, where such requests pay.
    pub fetch_period: Option<usize>,
}

impl Blocking {
    pub fn new(
        engine: &Engine,
        isa: Isa,
        [batch, m, n, steps]: [usize; 4],
        a_along_k: bool,
        workers: usize,
    ) -> Self {
        // Threads that share a long sum read each operand once, where with blocks of the output they read one twice.
        let splits_steps = batch < workers && m * n <= 256 * 256 && steps >= 2 * m.max(n).max(128);
        let span = if splits_steps { steps.div_ceil(workers) } else { steps };
        let workers = if splits_steps { 1 } else { workers };
        let width = engine.panel_width(n);
        let max_depth = if m <= STRIP && n <= width && !a_along_k { SINGLE_USE_DEPTH } else { MAX_DEPTH };
        let depth = even_share(span, max_depth).next_multiple_of(engine.lanes).min(span);
        let panels = n.div_ceil(width);
        let most_panels = ((BLOCK_BYTES / (depth * engine.word)).min(MAX_COLUMNS) / width).max(1);

        // More blocks than the caches demand may share out more evenly.
        let counts = |fewest: usize| fewest..fewest + 2 * workers - 1;
        let sizes = counts(m.div_ceil(MAX_ROWS)).flat_map(|row_blocks| {
            counts(panels.div_ceil(most_panels)).map(move |column_blocks| {
                (m.div_ceil(row_blocks).next_multiple_of(12).min(m), panels.div_ceil(column_blocks) * width)
            })
        });
        let time = |&(rows, columns): &(usize, usize)| {
            let tasks = batch * m.div_ceil(rows) * n.div_ceil(columns);
            tasks.div_ceil(workers) * (rows + PACKING_COST) * (columns + PACKING_COST)
        };
        let (rows, columns) = sizes.min_by_key(time).unwrap_or((m, width));
        let whole = rows >= m && columns >= n && !splits_steps;
        let task_blocks = if whole { (RUN_OUTPUTS / (m * n)).min(batch / workers).max(1) } else { 1 };

        // The less an operand or a sum is reused, the less time there is to fetch the next.
        let period = (2 * columns / width).min(rows / 24).min(depth / 24).clamp(2, 8);
        let bytes = batch * (steps * (m + n) + m * n) * engine.word;
        let outgrows_cache = bytes > 2 * BLOCK_BYTES;
        // Skylake decodes four instructions a cycle, and the microkernel leaves too few to pay for fetching.
        let fetch_period = (outgrows_cache && isa != Isa::Avx512).then_some(period);
        Self { task_blocks, rows, columns, span, depth, width, fetch_period }
    }

    /// The bytes between packed panels of B. The spare step keeps them from sharing cache sets.
    pub fn panel_bytes(&self, word: usize) -> usize {
        (self.depth + 1) * self.width * word
    }
}
