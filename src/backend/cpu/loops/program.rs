//! A compiled loop, and how one worker runs a share of it.

use std::cell::{Cell, UnsafeCell};
use std::ops::Range;

use super::super::memory::Pointer;
use super::instruction::{Frame, Instruction};
use super::reduce::{RUN, Totals};
use super::space::{Space, Sweep, Tile};

pub(super) struct Program {
    pub space: Space,
    pub once: Vec<Instruction>,
    pub once_cost: usize,
    pub phases: Vec<Phase>,
    /// Where each slot's register lies in scratch memory.
    pub offsets: Vec<u32>,
    /// The 64-bit totals of a unit.
    pub cells: usize,
    pub scratch_bytes: usize,
    pub snapshots: Vec<Snapshot>,
}

/// One sweep over a unit. Its head may use the reductions that earlier sweeps fed.
pub(super) struct Phase {
    pub head: Vec<Instruction>,
    pub body: Vec<Instruction>,
    pub flush: Vec<Instruction>,
    /// They lie side by side, after those of earlier phases.
    pub totals: Vec<Totals>,
    /// Rough cycles for a job.
    pub cost: usize,
}

/// A copy of elements from before the loop.
pub(super) struct Snapshot {
    from: Pointer,
    bytes: usize,
    copy: Vec<UnsafeCell<u64>>,
}

// SAFETY: the copy is written only before a loop's tasks start, and read only by them.
unsafe impl Sync for Snapshot {}

impl Snapshot {
    pub fn new(from: Pointer, bytes: usize) -> Self {
        Self { from, bytes, copy: (0..bytes.div_ceil(8)).map(|_| UnsafeCell::new(0)).collect() }
    }

    pub fn start(&self) -> Pointer {
        Pointer::new(UnsafeCell::raw_get(self.copy.as_ptr()))
    }
}

/// The methods that run it need the program's regions to be alive, and `scratch` to be `scratch_bytes` of the
/// worker's own, aligned to a cache line. No two workers may run the same points.
impl Program {
    /// Where threads share a sweep, each phase is a stage, and all must finish one before any starts the next.
    pub fn stages(&self) -> usize {
        if self.space.parts > 1 { self.phases.len() } else { 1 }
    }

    pub fn jobs(&self) -> usize {
        self.space.units * self.space.parts
    }

    pub fn job_cost(&self, stage: usize) -> usize {
        match self.space.parts {
            1 => self.phases.iter().map(|phase| phase.cost).sum(),
            _ if self.phases[stage].body.is_empty() => self.phases[stage].cost.div_ceil(self.space.parts),
            _ => self.phases[stage].cost,
        }
    }

    /// The room for each job's totals between stages.
    pub fn partial_bytes(&self) -> usize {
        if self.space.parts > 1 { self.jobs() * self.cells * size_of::<u64>() } else { 0 }
    }

    /// Must come before all else in each run.
    pub unsafe fn take_snapshots(&self) {
        for snapshot in &self.snapshots {
            // SAFETY: the elements were checked to lie in a region, and the copy is as long.
            unsafe {
                snapshot.start().at::<u8>(0).copy_from_nonoverlapping(snapshot.from.at(0), snapshot.bytes)
            };
        }
    }

    /// `partials` has `partial_bytes`, which are left alone between stages.
    pub unsafe fn run(&self, stage: usize, jobs: Range<usize>, scratch: Pointer, partials: Pointer) {
        let space = &self.space;
        let (mut unit, mut part) = (jobs.start / space.parts, jobs.start % space.parts);
        // SAFETY: the caller's conditions are those of the primitives, and jobs have partials of their own.
        unsafe {
            let mut worker = self.worker(scratch, space.tile_height, space.tile_width);
            for job in jobs.clone() {
                let area = space.rectangle(unit, part);
                if job == jobs.start {
                    worker.run(&self.once, worker.first_tile(area));
                }
                if space.parts == 1 {
                    self.run_unit(&mut worker, area);
                } else if part == 0 || !self.phases[stage].body.is_empty() {
                    let cells = self.phases[stage].cells().unwrap_or(self.cells..self.cells);
                    if part == 0 || job == jobs.start {
                        let merged = partials.at::<u64>((job - part) * self.cells);
                        scratch.at::<u64>(0).copy_from_nonoverlapping(merged, cells.start);
                        self.phases[..=stage]
                            .iter()
                            .for_each(|phase| worker.run(&phase.head, worker.first_tile(area)));
                    }
                    worker.sweep(&self.phases[stage], area);
                    let own = partials.at::<u64>(job * self.cells + cells.start);
                    own.copy_from_nonoverlapping(scratch.at(cells.start), cells.len());
                }
                (unit, part) = if part + 1 == space.parts { (unit + 1, 0) } else { (unit, part + 1) };
            }
        }
    }

    /// After a stage, joins the totals of each unit's parts, in order, into those of its first.
    pub unsafe fn merge(&self, stage: usize, partials: Pointer) {
        let of_job = |job: usize| partials.plus(job * self.cells * size_of::<u64>());
        for first in (0..self.jobs()).step_by(self.space.parts) {
            for totals in &self.phases[stage].totals {
                // SAFETY: each job has room for a unit's totals.
                (1..self.space.parts)
                    .for_each(|part| unsafe { totals.merge(of_job(first), of_job(first + part)) });
            }
        }
    }

    /// Runs any rectangle within a [`Space::matrix`].
    pub unsafe fn run_rectangle(&self, area: Tile, scratch: Pointer) {
        let (phase, width) = (&self.phases[0], area.width.min(self.space.tile_width));
        // SAFETY: the caller's conditions are those of the primitives, and the tiles fit the registers.
        unsafe {
            let mut worker = self.worker(scratch, self.space.lanes() / width, width);
            worker.run(&self.once, worker.first_tile(area));
            for done in (0..area.width).step_by(width) {
                let strip = Tile { column: area.column + done, width: width.min(area.width - done), ..area };
                worker.run(&phase.head, worker.first_tile(strip));
                worker.sweep(phase, strip);
            }
        }
    }

    /// Runs any rectangles within [`Space::rows`], each as if its rows were whole.
    pub unsafe fn run_rows(&self, areas: impl Iterator<Item = Tile>, origin: Pointer, scratch: Pointer) {
        let Space { tile_height, tile_width, .. } = self.space;
        // SAFETY: the caller's conditions are those of the primitives, and the tiles fit the registers.
        unsafe {
            let mut worker = Worker { origin, ..self.worker(scratch, tile_height, tile_width) };
            for area in areas {
                worker.run(&self.once, worker.first_tile(area));
                for done in (0..area.height).step_by(tile_height) {
                    let unit =
                        Tile { row: area.row + done, height: tile_height.min(area.height - done), ..area };
                    self.run_unit(&mut worker, unit);
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn run_unit(&self, worker: &mut Worker, area: Tile) {
        for phase in &self.phases {
            // SAFETY: the caller's conditions are those of the primitives.
            unsafe {
                worker.run(&phase.head, worker.first_tile(area));
                worker.sweep(phase, area);
            }
        }
    }

    unsafe fn worker(&self, scratch: Pointer, height: usize, width: usize) -> Worker {
        let slots = scratch.plus(self.cells * size_of::<u64>());
        for (slot, &offset) in self.offsets.iter().enumerate() {
            // SAFETY: scratch memory has room for the slots after the totals.
            unsafe { *slots.at(slot) = scratch.plus(offset as usize) };
        }
        Worker { scratch, slots, origin: Pointer::NULL, height, width, sweep: self.space.sweep, fresh: true }
    }
}

impl Phase {
    fn cells(&self) -> Option<Range<usize>> {
        Some(self.totals.first()?.cells.start..self.totals.last()?.cells.end)
    }
}

struct Worker {
    scratch: Pointer,
    slots: Pointer,
    origin: Pointer,
    /// Of a full tile.
    height: usize,
    width: usize,
    sweep: Sweep,
    fresh: bool,
}

impl Worker {
    /// No later tile of the area is larger.
    #[inline(always)]
    fn first_tile(&self, area: Tile) -> Tile {
        Tile { height: area.height.min(self.height), width: area.width.min(self.width), ..area }
    }

    #[inline(always)]
    unsafe fn run(&self, code: &[Instruction], tile: Tile) {
        let Self { scratch, slots, origin, fresh, .. } = *self;
        let nothing = || Cell::new((scratch, 0));
        let full =
            Frame { scratch, slots, origin, tile, len: tile.height * tile.width, fresh, wanted: nothing() };
        let scalar = Frame { tile: Tile { height: 1, width: 1, ..tile }, len: 1, wanted: nothing(), ..full };
        for instruction in code {
            // SAFETY: the caller meets the conditions of primitives.
            unsafe { (instruction.run)(instruction, if instruction.scalar { &scalar } else { &full }) };
        }
    }

    unsafe fn sweep(&mut self, phase: &Phase, mut left: Tile) {
        if phase.body.is_empty() {
            return;
        }
        // SAFETY: the caller meets the conditions of primitives, and scratch memory starts with the totals.
        unsafe {
            phase.totals.iter().for_each(|totals| totals.reset(self.scratch));
            while left.height > 0 && left.width > 0 {
                let first = self.first_tile(left);
                for step in 0..RUN {
                    let tile = self.first_tile(left);
                    self.fresh = step == 0;
                    self.run(&phase.body, tile);
                    match self.sweep {
                        Sweep::Across => {
                            (left.column, left.width) = (left.column + tile.width, left.width - tile.width)
                        }
                        Sweep::Down => {
                            (left.row, left.height) = (left.row + tile.height, left.height - tile.height)
                        }
                    }
                    if left.height == 0 || left.width == 0 {
                        break;
                    }
                }
                self.run(&phase.flush, first);
            }
        }
    }
}
