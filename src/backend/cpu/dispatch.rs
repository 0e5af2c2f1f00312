//! One dispatch of an executable, compiled, and what it runs with.

use std::ops::Range;

use super::attention::Attention;
use super::collectives::Transfer;
use super::conv::Conv;
use super::loops::{Epilogue, Loops};
use super::matmul::Matmul;
use super::memory::{Buffers, Pointer};
use super::pooling::Pool;
use super::scatter::ScatterAdd;
use super::{Isa, ThreadPool};
use crate::error::{Error, Result};
use crate::ir::DType;
use crate::kernel::{Dispatch, Kernel};

/// Elements that a simple kernel must touch before they are worth a task.
const SMALLEST_TASK: usize = 1 << 16;
const TASKS_PER_THREAD: usize = 8;

pub(super) struct Context<'a> {
    pub threads: &'a ThreadPool,
    pub workspace: Pointer,
    pub scratch: Pointer,
    pub scratch_stride: usize,
}

impl Context<'_> {
    pub fn scratch(&self, worker: usize) -> Pointer {
        self.scratch.plus(worker * self.scratch_stride)
    }

    /// Calls `run(jobs, worker)` for runs of `0..jobs`, which together touch about `elements`.
    pub fn share(&self, jobs: usize, elements: usize, run: &(dyn Fn(Range<usize>, usize) + Sync)) {
        let tasks = (elements / SMALLEST_TASK).clamp(1, self.threads.count() * TASKS_PER_THREAD).min(jobs);
        self.threads.run(tasks, &|task, worker| run(jobs * task / tasks..jobs * (task + 1) / tasks, worker));
    }
}

pub(super) struct Compiled {
    guard: Option<Pointer>,
    code: Code,
}

enum Code {
    Loops(Loops),
    Matmul(Box<Matmul>, [Pointer; 3], Option<Box<Epilogue>>),
    Attention(Box<Attention>),
    Conv(Box<Conv>, [Pointer; 3]),
    Pool(Box<Pool>),
    ScatterAdd(ScatterAdd),
    Collective(Transfer),
}

impl Compiled {
    pub fn new(dispatch: &Dispatch, isa: Isa, threads: usize, buffers: &Buffers) -> Result<Self> {
        let code = match &dispatch.kernel {
            Kernel::Loop(_) | Kernel::Group(_) => {
                Code::Loops(Loops::new(dispatch.kernel.loops(), isa, threads, buffers)?)
            }
            Kernel::Matmul(matmul) => {
                let operands =
                    [buffers.view(&matmul.a)?, buffers.view(&matmul.b)?, buffers.dense(&matmul.out)?];
                let epilogue =
                    matmul.epilogue.as_ref().map(|body| Epilogue::new(body, isa, buffers).map(Box::new));
                Code::Matmul(Box::new(Matmul::new(matmul, isa, threads)), operands, epilogue.transpose()?)
            }
            Kernel::Attention(attention) => {
                Code::Attention(Box::new(Attention::new(attention, isa, threads, buffers)?))
            }
            Kernel::Fp8Matmul(_) => {
                return Err(Error::device("the plan is for a device that multiplies fp8"));
            }
            Kernel::Conv(conv) => {
                let operands =
                    [buffers.dense(&conv.x)?, buffers.dense(&conv.filter)?, buffers.dense(&conv.y)?];
                Code::Conv(Box::new(Conv::new(conv, isa, threads)), operands)
            }
            Kernel::Pool(pool) => Code::Pool(Box::new(Pool::new(pool, isa, buffers)?)),
            Kernel::ScatterAdd(scatter) => Code::ScatterAdd(ScatterAdd::new(scatter, isa, buffers)?),
            Kernel::Collective(collective) => Code::Collective(Transfer::new(collective, buffers)?),
        };
        let guard = dispatch.guard.map(|guard| buffers.elements(guard, DType::Bool, 0, 1)).transpose()?;
        Ok(Self { guard, code })
    }

    /// Whether it is so short that moving its data to another core would cost more than it saves.
    pub fn is_short(&self) -> bool {
        match &self.code {
            Code::Loops(loops) => !loops.is_long(),
            Code::Matmul(matmul, ..) => !matmul.is_long(),
            Code::Attention(attention) => !attention.is_long(),
            Code::Collective(_) => true,
            Code::Conv(..) | Code::Pool(_) | Code::ScatterAdd(_) => false,
        }
    }

    pub fn workspace_bytes(&self) -> usize {
        match &self.code {
            Code::Loops(loops) => loops.workspace_bytes(),
            Code::Matmul(matmul, ..) => matmul.workspace_bytes(),
            Code::Attention(attention) => attention.workspace_bytes(),
            Code::Conv(conv, _) => conv.workspace_bytes(),
            Code::Pool(_) | Code::Collective(_) => 0,
            Code::ScatterAdd(scatter) => scatter.workspace_bytes(),
        }
    }

    /// For each worker.
    pub fn scratch_bytes(&self) -> usize {
        match &self.code {
            Code::Loops(loops) => loops.scratch_bytes(),
            Code::Matmul(.., Some(epilogue)) => epilogue.scratch_bytes(),
            Code::Attention(attention) => attention.scratch_bytes(),
            Code::Pool(pool) => pool.scratch_bytes(),
            Code::Matmul(..) | Code::Conv(..) | Code::ScatterAdd(_) | Code::Collective(_) => 0,
        }
    }

    /// The dispatch's regions must be alive and in no other use, and the context must have the memory asked for.
    ///
    /// A collective returns the exchange that is then to be started.
    pub unsafe fn run(&self, context: &Context) -> Option<Transfer> {
        let transfer = if let Code::Collective(transfer) = self.code { Some(transfer) } else { None };
        let (workspace, threads) = (context.workspace.at(0), context.threads);
        // SAFETY: the caller's conditions; every pointer was checked when the dispatch was compiled.
        unsafe {
            if self.guard.is_some_and(|guard| *guard.at::<u8>(0) == 0) {
                return transfer.map(Transfer::skipped);
            }
            match &self.code {
                Code::Loops(loops) => loops.run(context),
                Code::Matmul(matmul, [a, b, out], epilogue) => {
                    epilogue.iter().for_each(|epilogue| epilogue.start());
                    matmul.run(a.at(0), b.at(0), out.at(0), workspace, threads, &|worker, rows, columns| {
                        if let Some(epilogue) = epilogue {
                            epilogue.run(context, worker, rows, columns);
                        }
                    });
                }
                Code::Conv(conv, [x, filter, y]) => {
                    conv.run(x.at(0), filter.at(0), y.at(0), workspace, threads)
                }
                Code::Attention(attention) => attention.run(context),
                Code::Pool(pool) => pool.run(context),
                Code::ScatterAdd(scatter) => scatter.run(context),
                Code::Collective(transfer) => transfer.stage(),
            }
        }
        transfer
    }
}
