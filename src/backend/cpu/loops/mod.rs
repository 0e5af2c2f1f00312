//! Loops, compiled to short programs of vector instructions that each work on a tile in the first cache.
//!
//! Every node is its own rounding step, computed alike in every lane, so fusing loops changes no bit.

mod arithmetic;
mod compile;
mod formulas;
mod functions;
mod instruction;
mod program;
mod reduce;
mod registers;
mod simplify;
mod space;
#[cfg(test)]
mod tests;
mod transfer;

use std::ops::Range;

use super::memory::{Buffers, Pointer};
use super::{Context, Isa};
use crate::collections::HashMap;
use crate::error::Result;
use crate::kernel::{BufferId, Loop};
use compile::compile;
use program::Program;
use simplify::simplified;
use space::Space;
pub(super) use space::Tile;

/// Rough cycles below which a task gains less than its hand-off and its cold cache cost.
const SMALLEST_TASK: usize = 12_000;
const TASKS_PER_THREAD: usize = 16;
/// Rough cycles from which a stage is worth sharing even if all its data lies in one core's cache.
const LONG_STAGE: usize = 200_000;

/// Independent loops that share their parallel regions.
pub(super) struct Loops {
    members: Vec<Member>,
    stages: Vec<Stage>,
    workspace_bytes: usize,
}

struct Member {
    program: Program,
    /// Where its partial totals lie in the workspace.
    partials: usize,
}

#[derive(Default)]
struct Stage {
    /// Members, and some of their jobs.
    pieces: Vec<(usize, Range<usize>)>,
    /// Runs of pieces.
    tasks: Vec<Range<usize>>,
    /// The members that go on to another stage.
    unfinished: Vec<usize>,
    /// Rough cycles.
    cost: usize,
}

impl Loops {
    pub fn new(bodies: &[Loop], isa: Isa, threads: usize, buffers: &Buffers) -> Result<Self> {
        let (mut members, mut workspace_bytes) = (Vec::new(), 0);
        for body in bodies.iter().filter(|body| body.len() > 0) {
            let mut body = simplified(body);
            body.coalesce();
            let program = compile(&body, Space::new(&body), isa, buffers, &HashMap::default())?;
            let partials = workspace_bytes;
            workspace_bytes += program.partial_bytes();
            members.push(Member { program, partials });
        }
        let stages = members.iter().map(|member| member.program.stages()).max().unwrap_or(0);
        let stages = (0..stages).map(|stage| Stage::new(&members, stage, threads)).collect();
        Ok(Self { members, stages, workspace_bytes })
    }

    pub fn is_long(&self) -> bool {
        self.stages.iter().any(|stage| stage.cost >= LONG_STAGE)
    }

    pub fn workspace_bytes(&self) -> usize {
        self.workspace_bytes
    }

    pub fn scratch_bytes(&self) -> usize {
        self.members.iter().map(|member| member.program.scratch_bytes).max().unwrap_or(0)
    }

    /// The regions must be alive, and the context must have the workspace and scratch memory asked for.
    pub unsafe fn run(&self, context: &Context) {
        // SAFETY: the caller's conditions; tasks are disjoint, and each worker has scratch memory of its own.
        unsafe {
            self.members.iter().for_each(|member| member.program.take_snapshots());
            for (number, stage) in self.stages.iter().enumerate() {
                context.threads.run(stage.tasks.len(), &|task, worker| {
                    for (member, jobs) in &stage.pieces[stage.tasks[task].clone()] {
                        let Member { program, partials } = &self.members[*member];
                        program.run(
                            number,
                            jobs.clone(),
                            context.scratch(worker),
                            context.workspace.plus(*partials),
                        );
                    }
                });
                for member in stage.unfinished.iter().map(|&member| &self.members[member]) {
                    member.program.merge(number, context.workspace.plus(member.partials));
                }
            }
        }
    }
}

impl Stage {
    /// Cuts large members up, and packs small ones together, into tasks of about equal cost.
    fn new(members: &[Member], number: usize, threads: usize) -> Self {
        let programs = members.iter().map(|member| &member.program).enumerate();
        let programs = programs.filter(|(_, program)| number < program.stages());
        let cost = |program: &Program| program.once_cost + program.jobs() * program.job_cost(number);
        let total: usize = programs.clone().map(|(_, program)| cost(program)).sum();
        let tasks =
            (total / SMALLEST_TASK).clamp(1, if threads == 1 { 1 } else { threads * TASKS_PER_THREAD });
        let share = total.div_ceil(if tasks > threads { tasks - tasks % threads } else { tasks }).max(1);
        let (mut stage, mut spent, mut first_piece) = (Self { cost: total, ..Self::default() }, 0, 0);
        for (member, program) in programs {
            stage.unfinished.extend((number + 1 < program.stages()).then_some(member));
            spent += program.once_cost;
            let (mut job, job_cost) = (0, program.job_cost(number).max(1));
            while job < program.jobs() {
                let task_end = (spent / share + 1) * share;
                let count = (task_end - spent).div_ceil(job_cost).min(program.jobs() - job);
                stage.pieces.push((member, job..job + count));
                (job, spent) = (job + count, spent + count * job_cost);
                if spent >= task_end {
                    stage.tasks.push(first_piece..stage.pieces.len());
                    first_piece = stage.pieces.len();
                }
            }
        }
        stage.tasks.extend((first_piece < stage.pieces.len()).then_some(first_piece..stage.pieces.len()));
        stage
    }
}

/// A loop over a matrix that runs a rectangle at a time, as a matmul finishes them.
pub(super) struct Epilogue(Program);

impl Epilogue {
    pub fn new(body: &Loop, isa: Isa, buffers: &Buffers) -> Result<Self> {
        let body = simplified(body);
        compile(&body, Space::matrix(&body), isa, buffers, &HashMap::default()).map(Self)
    }

    pub fn scratch_bytes(&self) -> usize {
        self.0.scratch_bytes
    }

    /// Comes before the first rectangle of each run. The regions must be alive.
    pub unsafe fn start(&self) {
        // SAFETY: the caller's condition.
        unsafe { self.0.take_snapshots() }
    }

    /// The conditions are those of [`Loops::run`]; also, no other worker may have any of these points.
    pub unsafe fn run(&self, context: &Context, worker: usize, rows: Range<usize>, columns: Range<usize>) {
        assert!(rows.end <= self.0.space.rows && columns.end <= self.0.space.columns);
        if !rows.is_empty() && !columns.is_empty() {
            let area =
                Tile { row: rows.start, column: columns.start, height: rows.len(), width: columns.len() };
            // SAFETY: the caller's conditions, and the rectangle lies in the matrix.
            unsafe { self.0.run_rectangle(area, context.scratch(worker)) }
        }
    }
}

/// A loop over rows that runs some keys of some rows at a time, on *local* tensors that only the worker has.
pub(super) struct BlockLoop(Program);

impl BlockLoop {
    /// `locals` has the offset of each local tensor, which is not 0. The loop overwrites nothing else that it loads.
    pub fn new(body: &Loop, isa: Isa, buffers: &Buffers, locals: &HashMap<BufferId, usize>) -> Result<Self> {
        let body = simplified(body);
        compile(&body, Space::rows(&body), isa, buffers, locals).map(Self)
    }

    pub fn scratch_bytes(&self) -> usize {
        self.0.scratch_bytes
    }

    /// Takes each area for whole rows. The offsets of local tensors count from `origin`.
    ///
    /// The regions must be alive, the areas must lie in the loop and in the local tensors, and `scratch` is the worker's.
    pub unsafe fn run(&self, areas: impl Iterator<Item = Tile>, origin: Pointer, scratch: Pointer) {
        // SAFETY: the caller's conditions.
        unsafe { self.0.run_rows(areas, origin, scratch) }
    }
}
