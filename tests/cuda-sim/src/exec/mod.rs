//! The interpreter. Blocks run one at a time, and each warp runs in lockstep to its next barrier.

mod access;
mod async_copy;
mod collective;
mod global;
pub mod lanes;
mod matrix;
mod order;
pub mod program;
mod shared;
mod warp;

use std::cell::RefCell;
use std::ops::Range;
use std::sync::Arc;

use global::GlobalMemory;
use lanes::{WARP, each, truth};
use program::{Kernel, Op, Special};
use shared::SharedMemory;
use warp::{Storage, Warp};

use crate::cubin::Resources;
use crate::stats;
use crate::status::Fault;

pub struct Launch {
    pub kernel: Arc<Kernel>,
    pub resources: Resources,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub dynamic_shared_bytes: usize,
    pub parameters: Vec<u8>,
}

thread_local! {
    /// Registers kept between launches, because fresh pages cost more than a small kernel does.
    static SPARE: RefCell<Vec<Storage>> = const { RefCell::new(Vec::new()) };
}

fn coordinates(index: u64, size: [u32; 3]) -> [u64; 3] {
    let [x, y, _] = size.map(u64::from);
    [index % x, index / x % y, index / (x * y)]
}

impl Launch {
    pub fn run(&self) -> Result<(), Fault> {
        let threads = self.block.iter().product::<u32>().into();
        let blocks = self.grid.iter().map(|&size| u64::from(size)).product();
        let mut block = Block {
            launch: self,
            index: [0; 3],
            threads: (0..threads).map(|thread| coordinates(thread, self.block)).collect(),
            global: GlobalMemory::new(blocks, !self.kernel.has_fence),
            shared: SharedMemory::new(&self.kernel, self.dynamic_shared_bytes),
            idle: Vec::new(),
            mma_flops: 0,
        };
        let outcome = order::shuffled(blocks).try_for_each(|index| block.run(index));
        // A stream may be drained while its thread is shutting down, when there is nothing left to keep.
        let _ = SPARE.try_with(|spare| spare.borrow_mut().append(&mut block.idle));
        outcome?;
        let (identity, [read, written], mma) =
            (self.identity(), block.global.distinct_bytes(), block.mma_flops);
        stats::record(
            "kernel_ran",
            format_args!("{identity},\"read\":{read},\"written\":{written},\"mma\":{mma}"),
        );
        Ok(())
    }

    /// The name and the parameters, as members of a JSON object.
    fn identity(&self) -> String {
        let word = |bytes: &[u8]| bytes.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte));
        let words = |range: &Range<usize>| self.parameters[range.clone()].chunks(8).map(word).collect();
        let parameters: Vec<Vec<_>> = self.kernel.parameters.iter().map(words).collect();
        format!("\"name\":\"{}\",\"parameters\":{parameters:?}", self.kernel.name)
    }

    /// The members of this launch's line in the log.
    pub fn details(&self) -> String {
        let Self { grid, block, resources: Resources { registers, stack_bytes }, .. } = self;
        let shared_bytes = self.kernel.shared_bytes + self.dynamic_shared_bytes;
        format!(
            "{},\"grid\":{grid:?},\"block\":{block:?},\"registers\":{registers},\
             \"local_bytes\":{stack_bytes},\"shared_bytes\":{shared_bytes}",
            self.identity()
        )
    }
}

/// The block that is running.
struct Block<'a> {
    launch: &'a Launch,
    index: [u64; 3],
    threads: Vec<[u64; 3]>,
    global: GlobalMemory,
    shared: SharedMemory,
    /// Storage of finished warps, which already holds this kernel's constants.
    idle: Vec<Storage>,
    /// Counted over the whole launch.
    mma_flops: u64,
}

impl Block<'_> {
    fn run(&mut self, index: u64) -> Result<(), Fault> {
        self.index = coordinates(index, self.launch.grid);
        self.global.start_block();
        self.shared.start_block();
        let mut waiting = Vec::new();
        for first_thread in (0..self.threads.len()).step_by(WARP) {
            let warp = self.start_warp(first_thread);
            self.advance(warp, &mut waiting)?;
        }
        while !waiting.is_empty() {
            self.release_barrier(&mut waiting)?;
            for warp in std::mem::take(&mut waiting) {
                self.advance(warp, &mut waiting)?;
            }
        }
        Ok(())
    }

    fn start_warp(&mut self, first_thread: usize) -> Warp {
        let Launch { kernel, grid, block, dynamic_shared_bytes, .. } = self.launch;
        let mut storage = self.idle.pop().unwrap_or_else(|| {
            let spare = SPARE.try_with(|spare| spare.borrow_mut().pop());
            spare.ok().flatten().unwrap_or_default().prepared_for(kernel)
        });
        let threads = &self.threads[first_thread..self.threads.len().min(first_thread + WARP)];
        for &(register, special) in &kernel.specials {
            let row = &mut storage.rows[register as usize];
            match special {
                Special::Thread(axis) => row.iter_mut().zip(threads).for_each(|(lane, at)| *lane = at[axis]),
                Special::Linear(value) => {
                    *row = std::array::from_fn(|lane| value((first_thread + lane) as u64))
                }
                Special::BlockSize(axis) => row.fill(block[axis].into()),
                Special::Block(axis) => row.fill(self.index[axis]),
                Special::GridSize(axis) => row.fill(grid[axis].into()),
                Special::DynamicSharedBytes => row.fill(*dynamic_shared_bytes as u64),
            }
        }
        Warp::new(storage, first_thread, threads.len())
    }

    fn advance(&mut self, mut warp: Warp, waiting: &mut Vec<Warp>) -> Result<(), Fault> {
        self.run_warp(&mut warp)?;
        if warp.live == 0 {
            self.idle.push(warp.storage);
        } else {
            waiting.push(warp);
        }
        Ok(())
    }

    /// Every thread has reached a barrier or exited, which counts as arriving.
    fn release_barrier(&mut self, warps: &mut [Warp]) -> Result<(), Fault> {
        let pc = warps[0].pcs[warps[0].live.trailing_zeros() as usize];
        let step = &self.launch.kernel.code[pc as usize];
        let (mut ayes, mut voters) = (0, 0);
        for warp in warps.iter() {
            if let Some(lane) = each(warp.live & !warp.lanes_at(pc)).next() {
                let fault =
                    Fault::undefined("divergent barrier: other threads of the block wait at another one");
                return Err(self.blame(fault, warp, lane, warp.pcs[lane]));
            }
            ayes += (truth(warp.row(step.sources[0])) & warp.live).count_ones();
            voters += warp.live.count_ones();
        }
        for warp in warps {
            if let Op::Barrier(Some(vote)) = step.op {
                warp.row_mut(step.destination).fill(vote.result(ayes, voters));
            }
            warp.pcs.fill(pc + 1);
            warp.at_barrier = 0;
        }
        self.shared.order_block();
        self.global.order();
        Ok(())
    }

    #[cold]
    fn blame(&self, fault: Fault, warp: &Warp, lane: usize, pc: u32) -> Fault {
        let Kernel { name, text, origins, .. } = &*self.launch.kernel;
        let origin = origins[pc as usize].clone();
        let line = text[..origin.start].matches('\n').count() + 1;
        let instruction = text[origin].split_whitespace().collect::<Vec<_>>().join(" ");
        let triple = |[x, y, z]: [u64; 3]| format!("({x},{y},{z})");
        let (block, thread) = (triple(self.index), triple(self.threads[warp.first_thread + lane]));
        fault.within(format_args!(
            "kernel `{name}`, block {block}, thread {thread}, PTX line {line} `{instruction}`"
        ))
    }
}
