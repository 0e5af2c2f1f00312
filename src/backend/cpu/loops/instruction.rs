//! Instructions, each of which works on a whole tile.
//!
//! An fp32 takes a 32-bit lane, a bool a 32-bit mask, and the other types 64 bits. A register has room for a tile
//! and one more vector, so that primitives need no special code for the last lanes.

use std::cell::Cell;

use super::super::memory::Pointer;
use super::super::simd::{Ahead, WIDEST};
use super::space::{Place, Tile};
use crate::kernel::{Node, Ty};

pub(super) const INPUTS: usize = 5;
/// The 32-bit lanes in a scalar's register, which one turn of an unrolled loop reads.
pub(super) const SCALAR_LANES: usize = 4 * WIDEST;

/// The code of an instruction.
///
/// Its safety conditions are those of every primitive: the instruction was compiled for this processor, the frame's
/// slots are those of its program, earlier instructions have run, and the tile lies in the loop and fits a register.
pub(super) type Primitive = unsafe fn(&Instruction, &Frame);

pub(super) struct Instruction {
    pub run: Primitive,
    /// The slot of the result.
    pub out: u32,
    pub inputs: [Input; INPUTS],
    /// Where the result's own register, or a reduction's totals, lie in scratch memory.
    pub offset: u32,
    /// The result is the same all over a tile, so only its first lane is computed.
    pub scalar: bool,
    pub detail: Detail,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Input {
    pub slot: u32,
    /// Masks lane numbers: 0 where the slot is a scalar, else -1.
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
    /// The first element; or, for a local tensor, its offset as an address.
    pub start: Pointer,
    pub is_local: bool,
    pub place: Place,
    /// Added to positions.
    pub origin: usize,
    /// The stride and the largest index of a lookup.
    pub lookup: (usize, usize),
    /// The size of an element if the tensor is walked through once and is too large for the near caches, else 0.
    pub stream_bytes: usize,
}

impl Access {
    /// The first element.
    #[inline(always)]
    pub fn first(&self, frame: &Frame) -> Pointer {
        if self.is_local { frame.origin.plus(self.start.at::<u8>(0).addr()) } else { self.start }
    }
}

/// What one worker is working on.
pub(super) struct Frame {
    /// The worker's memory: totals, slots, then registers.
    pub scratch: Pointer,
    /// A pointer for each value: to its register, or to where it lies in a tensor.
    pub slots: Pointer,
    /// What the offsets of local tensors count from.
    pub origin: Pointer,
    pub tile: Tile,
    pub len: usize,
    /// Running sums start afresh with this tile.
    pub fresh: bool,
    /// The start and the length of a later tile's memory that instructions have yet to ask for.
    pub wanted: Cell<(Pointer, usize)>,
}

impl Frame {
    /// An instruction's share of `wanted`.
    #[inline(always)]
    pub fn ahead(&self) -> Ahead {
        let ((next, left), share) = (self.wanted.get(), self.len.wrapping_mul(Ahead::BYTES_PER_LANE));
        self.wanted.set((next.plus(share), left.saturating_sub(share)));
        if left > 0 { Ahead::starting_at(next.at(0)) } else { Ahead::idle(self.slots.at(0)) }
    }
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
    pub fn scratch<T>(&self, frame: &Frame) -> *mut T {
        frame.scratch.plus(self.offset as usize).at(0)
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

/// A [`Primitive`] for `$isa`, whose body may name the vector type `V`; or, for rare work, just a `portable` one.
macro_rules! primitive {
    (portable, |$instruction:ident, $frame:ident| $body:expr) => {
        $crate::backend::cpu::simd::dispatch!(@one (), |$instruction: &Instruction, $frame: &Frame| $body)
    };
    ($isa:expr, |$instruction:ident, $frame:ident| $body:expr) => {
        $crate::backend::cpu::simd::dispatch!($isa, |$instruction: &Instruction, $frame: &Frame| $body)
    };
}

pub(super) use primitive;
