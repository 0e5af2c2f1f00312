//! How the microkernel finds the rows of A: where they lie, or packed a strip at a time.

use super::blocking::STRIP;
use super::engine::Engine;
use super::operand::{Operand, Part};
use super::pack::Panels;
use super::panel::{Adjacent, Row};
use super::workspace::{CACHE_LINE, Workspace};

pub(crate) struct Strips {
    engine: &'static Engine,
    along_k: bool,
    /// The offset of a packed strip in a worker's part of the workspace.
    packed: Option<usize>,
    /// The tables of one strip.
    pub rows: Vec<Row>,
    pub steps: Vec<usize>,
}

impl Strips {
    /// Strips of up to `depth` steps, whose rows of sums and of results lie these many bytes apart.
    pub fn new(
        engine: &'static Engine,
        a: Operand,
        packs: bool,
        depth: usize,
        [sums_stride, out_stride]: [usize; 2],
        workspace: &mut Workspace,
    ) -> Self {
        let word = engine.word;
        // An odd number of cache lines, so that the rows of a tile fall into different cache sets.
        let packed_row = (depth * word).next_multiple_of(2 * CACHE_LINE) + CACHE_LINE;
        let (row_stride, step_stride) = match (packs, a.along_k) {
            (false, _) => (a.line, a.k * engine.per_word),
            (true, true) => (packed_row, word),
            (true, false) => (word, engine.vector_bytes()),
        };
        // Across k, each vector of rows is packed on its own, so that a tile reads its steps in one stream.
        let (together, apart) =
            (if packs && !a.along_k { engine.lanes } else { STRIP }, engine.lanes * packed_row);
        let row = |row: usize| Row {
            a: row / together * apart + row % together * row_stride,
            sums: row * sums_stride,
            out: row * out_stride,
        };
        Self {
            engine,
            along_k: a.along_k,
            packed: packs.then(|| workspace.reserve(STRIP * packed_row)),
            rows: (0..STRIP).map(row).collect(),
            steps: (0..depth).map(|step| step * step_stride).collect(),
        }
    }

    pub fn adjacent(&self) -> Adjacent {
        if self.along_k { Adjacent::Steps } else { Adjacent::Rows }
    }

    /// Where the tables find a part of A. It must be valid and fit a strip, and `scratch` must be the worker's.
    pub unsafe fn get(&self, part: &Part, scratch: *mut u8) -> *const u8 {
        let Some(offset) = self.packed else { return part.start };
        // SAFETY: the caller vouches for the part, and a strip is reserved.
        unsafe {
            let packed = scratch.add(offset);
            if self.along_k {
                (self.engine.copy)(&part.source(), &Panels::plain(packed, self.rows[1].a));
            } else {
                let (stride, panel_stride) = (self.engine.vector_bytes(), self.rows[self.engine.lanes].a);
                part.pack_by_step(self.engine, &Panels { start: packed, stride, vectors: 1, panel_stride });
            }
            packed
        }
    }
}
