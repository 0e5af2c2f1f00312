//! Runs a warp. Of lanes that have diverged, those furthest behind go first, so they soon meet again.

use super::Block;
use super::async_copy::Copies;
use super::lanes::{Row, WARP, each, truth};
use super::program::{Kernel, Op, Reg, ZERO};
use crate::status::Fault;

#[derive(Default)]
pub struct Storage {
    pub rows: Vec<Row>,
    /// The local memory of each lane in turn.
    pub local: Vec<u8>,
}

impl Storage {
    pub fn prepared_for(mut self, kernel: &Kernel) -> Self {
        self.rows.resize(self.rows.len().max(kernel.registers as usize), [0; WARP]);
        self.rows[ZERO as usize].fill(0);
        for &(register, value) in &kernel.constants {
            self.rows[register as usize].fill(value);
        }
        self.local.resize(kernel.local_bytes * WARP, 0);
        self
    }
}

pub struct Warp {
    pub storage: Storage,
    pub first_thread: usize,
    pub pcs: [u32; WARP],
    pub live: u32,
    pub at_barrier: u32,
    /// Lanes that wait for others at a shuffle, vote, warp barrier or matrix instruction.
    pub gathering: u32,
    pub copies: Copies,
}

impl Warp {
    pub fn new(mut storage: Storage, first_thread: usize, lanes: usize) -> Self {
        // Compilers read unwritten local memory on purpose, so it holds NaNs instead of being checked.
        storage.local.fill(0xff);
        let live = u32::MAX >> (WARP - lanes);
        Self {
            storage,
            first_thread,
            pcs: [0; WARP],
            live,
            at_barrier: 0,
            gathering: 0,
            copies: Copies::default(),
        }
    }

    #[inline(always)]
    pub fn row(&self, register: Reg) -> &Row {
        &self.storage.rows[register as usize]
    }

    #[inline(always)]
    pub fn row_mut(&mut self, register: Reg) -> &mut Row {
        &mut self.storage.rows[register as usize]
    }

    pub fn lanes_at(&self, pc: u32) -> u32 {
        self.pcs.iter().enumerate().fold(0, |mask, (lane, &at)| mask | u32::from(at == pc) << lane)
    }

    pub fn move_to(&mut self, lanes: u32, pc: u32) {
        for (lane, at) in self.pcs.iter_mut().enumerate() {
            *at = if lanes & 1 << lane != 0 { pc } else { *at };
        }
    }

    fn earliest(&self, lanes: u32) -> u32 {
        let pcs = self.pcs.iter().enumerate();
        pcs.fold(u32::MAX, |least, (lane, &pc)| least.min(if lanes & 1 << lane != 0 { pc } else { u32::MAX }))
    }
}

impl Block<'_> {
    /// Runs until every lane has exited or waits at a block barrier.
    pub(super) fn run_warp(&mut self, warp: &mut Warp) -> Result<(), Fault> {
        loop {
            let runnable = warp.live & !warp.at_barrier & !warp.gathering;
            if runnable != 0 {
                let pc = warp.earliest(runnable);
                let group = warp.lanes_at(pc) & runnable;
                let others = if group == runnable { u32::MAX } else { warp.earliest(runnable & !group) };
                self.run_group(warp, group, pc, others)?;
            } else if warp.gathering != 0 {
                self.release_gathered(warp)?;
            } else {
                return Ok(());
            }
        }
    }

    /// Runs lanes that share a program counter until they split, wait or catch up with the `others`.
    fn run_group(&mut self, warp: &mut Warp, group: u32, mut pc: u32, others: u32) -> Result<(), Fault> {
        let code = &self.launch.kernel.code[..];
        while pc < others {
            let step = &code[pc as usize];
            let active = match step.guard {
                None => group,
                Some((predicate, true)) => group & truth(warp.row(predicate)),
                Some((predicate, false)) => group & !truth(warp.row(predicate)),
            };
            let stop = |warp: &mut Warp, target: u32| {
                warp.move_to(group, pc + 1);
                warp.move_to(active, target);
                Ok(())
            };
            match &step.op {
                _ if active == 0 => {}
                Op::Lanes(apply) => apply(&mut warp.storage.rows, step, active),
                Op::Access(access) => {
                    let outcome = self.access(warp, step, access, active);
                    outcome.map_err(|(lane, fault)| self.blame(fault, warp, lane, pc))?;
                }
                Op::AsyncCopy(action) => {
                    let outcome = self.async_copy(warp, step, action, active);
                    outcome.map_err(|(lane, fault)| self.blame(fault, warp, lane, pc))?;
                }
                &Op::Branch(target) if active == group => {
                    pc = target as u32;
                    continue;
                }
                &Op::Branch(target) => return stop(warp, target as u32),
                Op::BranchTable(targets) => {
                    warp.move_to(group, pc + 1);
                    for lane in each(active) {
                        let target = targets.get(warp.row(step.sources[0])[lane] as u32 as usize);
                        let fault =
                            || self.blame(Fault::undefined("branch index out of range"), warp, lane, pc);
                        warp.pcs[lane] = *target.ok_or_else(fault)? as u32;
                    }
                    return Ok(());
                }
                Op::ActiveMask => {
                    each(active).for_each(|lane| warp.row_mut(step.destination)[lane] = active.into())
                }
                Op::Barrier(_) => {
                    warp.at_barrier |= active;
                    return stop(warp, pc);
                }
                Op::Collective { .. } | Op::Matrix(_) if active == warp.live => {
                    self.exchange(warp, pc, active)?
                }
                Op::Collective { .. } | Op::Matrix(_) => {
                    warp.gathering |= active;
                    return stop(warp, pc);
                }
                Op::Exit => {
                    warp.live &= !active;
                    return if warp.live == 0 { Ok(()) } else { stop(warp, pc) };
                }
                Op::Trap => {
                    return Err(self.blame(
                        Fault::undefined("trap"),
                        warp,
                        active.trailing_zeros() as usize,
                        pc,
                    ));
                }
            }
            pc += 1;
        }
        warp.move_to(group, pc);
        Ok(())
    }
}
