//! Instructions, each of which works on a whole tile.
//!
//! An fp32 takes a 32-bit lane, a bool a 32-bit mask, and the other types 64 bits. A register has room for a tile
//! and one more vector, so that primitives need no special code for the last lanes.

use super::super::memory::Pointer;
use super::space::{Place, Tile};
use crate::kernel::{Node, Ty};

/// The code of an instruction.
///
/// Its safety conditions are those of every primitive: the instruction was compiled for this processor, the frame's
/// slots are those of its program, earlier instructions have run, and the tile lies in the loop and fits a register.
pub(super) type Primitive = unsafe fn(&Instruction, &Frame);

pub(super) struct Instruction {
    pub run: Primitive,
    /// The slot of the result.
    pub out: u32,
    pub inputs: [Input; 3],
    /// Where the result's own register, or a reduction's totals, lie in scratch memory.
    pub home: u32,
    /// The result is the same all over a tile, so only its first lane is computed.
    pub scalar: bool,
    pub detail: Detail,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Input {
    pub slot: u32,
    /// Masks lane numbers: 0 where the slot is one vector that stands for all, else -1.
    pub mask: i32,
}

#[derive(Clone)]
pub(super) enum Detail {
    None,
    Number(u64),
    Access(Box<Access>),
    /// For the slow primitive that can do anything: the node and the types of its operands.
    Node(Box<(Node, Vec<Ty>)>),
}

#[derive(Clone)]
pub(super) struct Access {
    pub place: Place,
    /// Added to positions.
    pub origin: usize,
    /// The stride and the largest index of a lookup.
    pub lookup: (usize, usize),
}

/// What one worker is working on.
#[derive(Clone, Copy)]
pub(super) struct Frame {
    /// The worker's memory: totals, slots, then registers.
    pub scratch: Pointer,
    /// A pointer for each value: to its register, or to where it lies in a tensor.
    pub slots: Pointer,
    pub tile: Tile,
    pub len: usize,
    /// Running sums start afresh with this tile.
    pub fresh: bool,
}

/// The lanes of an input.
#[derive(Clone, Copy)]
pub(super) struct Lanes<T>(*const T, usize);

impl<T> Lanes<T> {
    #[inline(always)]
    pub fn at(self, lane: usize) -> *const T {
        self.0.wrapping_add(lane & self.1)
    }
}

pub(super) fn lane_bytes(ty: Ty) -> usize {
    if matches!(ty, Ty::Bool | Ty::F32) { 4 } else { 8 }
}

impl Instruction {
    #[inline(always)]
    pub unsafe fn input<T>(&self, index: usize, frame: &Frame) -> Lanes<T> {
        let Input { slot, mask } = self.inputs[index];
        // SAFETY: the frame has the slots of this instruction's program.
        Lanes(unsafe { *frame.slots.at(slot as usize) }, mask as usize)
    }

    #[inline(always)]
    pub unsafe fn output<T>(&self, frame: &Frame) -> *mut T {
        // SAFETY: as for `input`.
        unsafe { *frame.slots.at(self.out as usize) }
    }

    /// Makes the result's slot point somewhere else.
    #[inline(always)]
    pub unsafe fn redirect<T>(&self, frame: &Frame, to: *mut T) {
        // SAFETY: as for `input`.
        unsafe { *frame.slots.at(self.out as usize) = to }
    }

    #[inline(always)]
    pub fn home<T>(&self, frame: &Frame) -> *mut T {
        frame.scratch.plus(self.home as usize).at(0)
    }

    #[inline(always)]
    pub fn number(&self) -> u64 {
        let Detail::Number(number) = self.detail else { unreachable!("compiled without its number") };
        number
    }

    #[inline(always)]
    pub fn access(&self) -> &Access {
        let Detail::Access(access) = &self.detail else { unreachable!("compiled without its access") };
        access
    }
}

/// A [`Primitive`] for `$isa`, whose body may name the vector type `V`.
macro_rules! primitive {
    ($isa:expr, |$instruction:ident, $frame:ident| $body:expr) => {
        $crate::backend::cpu::simd::dispatch!($isa, |$instruction: &Instruction, $frame: &Frame| $body)
    };
}

pub(super) use primitive;
