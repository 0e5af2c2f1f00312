//! Instructions in which the lanes of a warp wait for each other and exchange values.

use super::Block;
use super::lanes::{WARP, each, truth};
use super::program::{Collective, Op, Shuffle};
use super::warp::Warp;
use crate::status::Fault;

impl Block<'_> {
    fn op_at(&self, pc: u32) -> &Op {
        &self.launch.kernel.code[pc as usize].op
    }

    /// No lane can run, so those whose partners have all arrived or exited go ahead.
    pub(super) fn release_gathered(&mut self, warp: &mut Warp) -> Result<(), Fault> {
        let is_sync = |lane: &usize| {
            matches!(self.op_at(warp.pcs[*lane]), Op::Collective { kind: Collective::Sync, .. })
        };
        // Warp barriers match each other wherever they are.
        let syncing = each(warp.gathering).filter(is_sync).fold(0, |mask, lane| mask | 1 << lane);
        let mut ready = 0;
        for lane in each(warp.gathering) {
            let pc = warp.pcs[lane];
            let arrived = if syncing >> lane & 1 == 1 { syncing } else { warp.lanes_at(pc) & warp.gathering };
            let members = match *self.op_at(pc) {
                Op::Collective { members, .. } => warp.row(members)[lane] as u32,
                _ => u32::MAX,
            };
            ready |= u32::from(members & warp.live & !arrived == 0) << lane;
        }
        if ready == 0 {
            let lane = warp.gathering.trailing_zeros() as usize;
            let fault = Fault::undefined("deadlock: a lane that must take part waits somewhere else");
            return Err(self.blame(fault, warp, lane, warp.pcs[lane]));
        }
        warp.gathering &= !ready;
        while ready != 0 {
            let pc = warp.pcs[ready.trailing_zeros() as usize];
            let lanes = warp.lanes_at(pc) & ready;
            self.exchange(warp, pc, lanes)?;
            warp.move_to(lanes, pc + 1);
            ready &= !lanes;
        }
        Ok(())
    }

    pub(super) fn exchange(&mut self, warp: &mut Warp, pc: u32, lanes: u32) -> Result<(), Fault> {
        let step = &self.launch.kernel.code[pc as usize];
        let (kind, members, flag) = match &step.op {
            &Op::Collective { kind, members, flag } => (kind, members, flag),
            Op::Matrix(matrix) => {
                let outcome = self.matrix(warp, step, matrix, lanes);
                return outcome.map_err(|(lane, fault)| self.blame(fault, warp, lane, pc));
            }
            _ => unreachable!("lanes gather nowhere else"),
        };
        let values = *warp.row(step.sources[0]);
        let ayes = truth(&values);
        for lane in each(lanes) {
            let partners = warp.row(members)[lane] as u32 & lanes;
            if partners >> lane & 1 == 0 {
                return Err(self.blame(Fault::undefined("the lane is not in its own mask"), warp, lane, pc));
            }
            warp.row_mut(step.destination)[lane] = match kind {
                Collective::Sync => 0,
                Collective::Ballot => (ayes & partners).into(),
                Collective::Vote(vote) => vote.result((ayes & partners).count_ones(), partners.count_ones()),
                Collective::MatchAny(ty) => {
                    let equal = each(partners).filter(|&other| ty.extend(values[other] ^ values[lane]) == 0);
                    equal.fold(0, |mask, other| mask | 1 << other)
                }
                Collective::Reduce(ty, combine) => {
                    each(partners).map(|other| ty.integer(values[other])).reduce(combine).unwrap_or(0) as u64
                }
                Collective::Shuffle(mode) => {
                    let (operand, control) =
                        (warp.row(step.sources[1])[lane], warp.row(step.sources[2])[lane]);
                    let source = shuffle_source(mode, lane as i32, operand as i32, control as i32);
                    warp.row_mut(flag)[lane] = source.is_some().into();
                    let source = source.unwrap_or(lane);
                    if partners >> source & 1 == 0 {
                        let state = if warp.live >> source & 1 == 0 { "has exited" } else { "takes no part" };
                        let fault =
                            Fault::undefined(format_args!("shuffle from lane {source}, which {state}"));
                        return Err(self.blame(fault, warp, lane, pc));
                    }
                    values[source]
                }
            };
        }
        if let Collective::Sync = kind {
            self.shared.order_warp(warp.first_thread / WARP);
            self.global.order();
        }
        Ok(())
    }
}

/// The lane to read from, unless it lies outside the segment.
fn shuffle_source(mode: Shuffle, lane: i32, operand: i32, control: i32) -> Option<usize> {
    let (operand, segment) = (operand & 31, control >> 8 & 31);
    let bound = lane & segment | control & 31 & !segment;
    let source = match mode {
        Shuffle::Up => lane - operand,
        Shuffle::Down => lane + operand,
        Shuffle::Butterfly => lane ^ operand,
        Shuffle::Index => lane & segment | operand & !segment,
    };
    let inside = if let Shuffle::Up = mode { source >= bound } else { source <= bound };
    inside.then_some(source as usize)
}
