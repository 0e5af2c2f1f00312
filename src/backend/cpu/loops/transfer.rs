//! Primitives that move a tile between a tensor and a register.

use super::super::Isa;
use super::super::simd::{self, Bf16, Bool, Byte, Format, Fp16, Fp32, Vector, unroll};
use super::arithmetic::{inputs, vectors};
use super::instruction::{Frame, Instruction, Primitive, primitive};
use super::space::{Place, Tile};
use crate::ir::DType;

const TILES_AHEAD: usize = 2;

/// A primitive whose body may also name `F`, the format of `$dtype`, if it has one.
macro_rules! for_format {
    ($dtype:expr, $primitive:expr) => {
        for_format!($dtype, $primitive, Fp32, Bf16, Fp16, Bool)
    };
    ($dtype:expr, $primitive:expr, $($format:ident),*) => {
        match $dtype {
            $(DType::$format => {
                type F = $format;
                Some($primitive)
            })*
            _ => None,
        }
    };
}

/// Loads elements that lie side by side, or repeat, along a row.
pub(super) fn load(isa: Isa, dtype: DType) -> Option<Primitive> {
    for_format!(dtype, primitive!(isa, |instruction, frame| load_rows::<V, F>(instruction, frame)))
}

/// Like [`load`] for fp32, but uses the elements where they lie if it can.
pub(super) fn borrow(isa: Isa) -> Primitive {
    primitive!(isa, |instruction, frame| {
        if !point_at_tensor(instruction, frame) {
            load_rows::<V, Fp32>(instruction, frame);
        }
    })
}

/// Lets the next instruction write straight to an fp32 tensor, if it can. The store then has nothing to do.
pub(super) unsafe fn bind(instruction: &Instruction, frame: &Frame) {
    // SAFETY: the conditions of a primitive.
    unsafe { point_at_tensor(instruction, frame) };
}

/// Has the instructions that follow fetch a later tile: the one below, or one further along the row.
pub(super) fn want(below: bool) -> Primitive {
    unsafe fn run<const BELOW: bool>(instruction: &Instruction, frame: &Frame) {
        let (place, size, tile) =
            (&instruction.access().place, instruction.access().stream_bytes, frame.tile);
        if let Some(offset) = place.whole(tile) {
            let step = if BELOW { tile.height * place.rows.stride } else { frame.len };
            frame.wanted.set((
                instruction.access().first(frame).plus((offset + TILES_AHEAD * step) * size),
                frame.len * size,
            ));
        }
    }
    if below { run::<true> } else { run::<false> }
}

/// Points a slot at the tile's share of a register that holds a whole row, to be used again in a later phase.
pub(super) unsafe fn keep(instruction: &Instruction, frame: &Frame) {
    // SAFETY: the conditions of a primitive.
    unsafe { instruction.redirect(frame, instruction.scratch::<u32>(frame).add(frame.tile.column)) };
}

#[inline(always)]
unsafe fn point_at_tensor(instruction: &Instruction, frame: &Frame) -> bool {
    let place = &instruction.access().place;
    let whole = place.whole(frame.tile).map(|offset| instruction.access().first(frame).at::<u32>(offset));
    // SAFETY: the conditions of a primitive.
    unsafe { instruction.redirect(frame, whole.unwrap_or(instruction.scratch(frame))) };
    whole.is_some()
}

#[inline(always)]
unsafe fn load_rows<V: Vector, F: Format>(instruction: &Instruction, frame: &Frame) {
    let place = &instruction.access().place;
    // SAFETY: the conditions of a primitive. What a segment spills, the next overwrites or the register has room for.
    unsafe {
        let (start, repeats, out) =
            (instruction.access().first(frame), place.columns.stride == 0, instruction.output::<u32>(frame));
        if let Some(offset) = place.whole(frame.tile) {
            return simd::recode::<V, F, Fp32>(start.at(offset), out, frame.len, frame.ahead());
        }
        place.segments(
            frame.tile,
            true,
            #[inline(always)]
            |lane, offset, count| {
                if repeats {
                    let value = F::decode(V::bits((*start.at::<F::Word>(offset)).into()));
                    let mut at = lane;
                    while at < lane + count {
                        value.write(out.add(at));
                        at += V::LANES;
                    }
                } else {
                    simd::decode::<V, F>(start.at(offset), out.add(lane), count, true);
                }
            },
        );
    }
}

/// A lookup whose index is the same along each row, of elements that lie side by side there.
pub(super) fn look_up_rows(isa: Isa, dtype: DType) -> Option<Primitive> {
    #[inline(always)]
    unsafe fn run<V: Vector, F: Format>(instruction: &Instruction, frame: &Frame) {
        let (place, (stride, last)) = (&instruction.access().place, instruction.access().lookup);
        let start = instruction.access().first(frame);
        // SAFETY: as for `load_rows`; the index is clamped to the table that was checked.
        unsafe {
            let (indices, out) = (instruction.input::<i64>(0, frame), instruction.output::<u32>(frame));
            place.segments(
                frame.tile,
                false,
                #[inline(always)]
                |lane, offset, count| {
                    let index = (*indices.at(lane)).max(0).min(last as i64) as usize;
                    simd::decode::<V, F>(start.at(offset + index * stride), out.add(lane), count, true);
                },
            );
        }
    }
    for_format!(dtype, primitive!(isa, |instruction, frame| run::<V, F>(instruction, frame)))
}

/// Stores elements that lie side by side along a row.
pub(super) fn store(isa: Isa, dtype: DType) -> Option<Primitive> {
    for_format!(dtype, primitive!(isa, |instruction, frame| store_rows::<V, F>(instruction, frame)))
}

/// As [`load`], for bytes that become fp32 without passing through 64-bit lanes.
pub(super) fn load_bytes(isa: Isa) -> Primitive {
    primitive!(isa, |instruction, frame| load_rows::<V, Byte>(instruction, frame))
}

/// As [`store`], for fp32 that becomes bytes.
pub(super) fn store_bytes(isa: Isa) -> Primitive {
    primitive!(isa, |instruction, frame| store_rows::<V, Byte>(instruction, frame))
}

#[inline(always)]
unsafe fn store_rows<V: Vector, F: Format>(instruction: &Instruction, frame: &Frame) {
    let place = &instruction.access().place;
    let Some(tile) = distinct(place, frame.tile) else { return };
    // SAFETY: the conditions of a primitive.
    unsafe {
        let (start, value) = (instruction.access().first(frame), instruction.input::<u32>(0, frame).at(0));
        if let Some(offset) = place.whole(tile) {
            let to = start.at::<F::Word>(offset);
            if size_of::<F::Word>() != 4 || !std::ptr::addr_eq(value, to) {
                simd::recode::<V, Fp32, F>(value, to, tile.height * tile.width, frame.ahead());
            }
            return;
        }
        place.segments(
            tile,
            true,
            #[inline(always)]
            |lane, offset, count| simd::encode::<V, F>(value.add(lane), start.at(offset), count),
        );
    }
}

/// What is left of a tile to store once plain repeats are left to the first row and column.
#[inline(always)]
fn distinct(place: &Place, tile: Tile) -> Option<Tile> {
    let (same_rows, same_columns) = (place.rows.is_constant(), place.columns.is_constant());
    let repeats = (same_rows && tile.row > 0) || (same_columns && tile.column > 0);
    (!repeats).then_some(Tile { height: if same_rows { 1 } else { tile.height }, ..tile })
}

/// An element as it lies in memory, and in a lane before [`decode`] or after [`encode`].
trait Element: Copy {
    type Lane: Copy;

    fn widen(self) -> Self::Lane;
    fn narrow(lane: Self::Lane) -> Self;
}

macro_rules! elements {
    ($($element:ty => $lane:ty),*) => {$(
        impl Element for $element {
            type Lane = $lane;

            #[inline(always)]
            fn widen(self) -> $lane {
                self as $lane
            }

            #[inline(always)]
            fn narrow(lane: $lane) -> Self {
                lane as Self
            }
        }
    )*};
}

elements!(u8 => i64, i32 => i64, i64 => i64, u16 => u32, u32 => u32);

#[derive(Clone, Copy)]
struct BoolByte(u8);

impl Element for BoolByte {
    type Lane = u32;

    #[inline(always)]
    fn widen(self) -> u32 {
        u32::from(self.0 != 0).wrapping_neg()
    }

    #[inline(always)]
    fn narrow(lane: u32) -> Self {
        Self(lane as u8 & 1)
    }
}

macro_rules! for_element {
    ($dtype:expr, $function:ident) => {
        match $dtype {
            DType::Bool => $function::<BoolByte>,
            DType::Uint8 => $function::<u8>,
            DType::Int32 => $function::<i32>,
            DType::Int64 | DType::Fp64 => $function::<i64>,
            DType::Fp16 | DType::Bf16 => $function::<u16>,
            DType::Fp32 => $function::<u32>,
        }
    };
}

/// Loads with any strides. Halves are left as bits for [`decode`].
pub(super) fn gather(dtype: DType) -> Primitive {
    unsafe fn run<E: Element>(instruction: &Instruction, frame: &Frame) {
        let place = &instruction.access().place;
        // SAFETY: the conditions of a primitive.
        unsafe {
            let (start, stride, out) = (
                instruction.access().first(frame),
                place.columns.stride,
                instruction.output::<E::Lane>(frame),
            );
            place.segments(frame.tile, true, |lane, offset, count| {
                (0..count)
                    .for_each(|at| *out.add(lane + at) = (*start.at::<E>(offset + at * stride)).widen());
            });
        }
    }
    for_element!(dtype, run)
}

/// Any lookup. Halves are left as bits for [`decode`].
pub(super) fn look_up(dtype: DType) -> Primitive {
    unsafe fn run<E: Element>(instruction: &Instruction, frame: &Frame) {
        let (place, (stride, last)) = (&instruction.access().place, instruction.access().lookup);
        let start = instruction.access().first(frame);
        // SAFETY: the conditions of a primitive; the index is clamped to the table that was checked.
        unsafe {
            let (indices, out) = (instruction.input::<i64>(0, frame), instruction.output::<E::Lane>(frame));
            place.segments(frame.tile, true, |lane, offset, count| {
                for at in 0..count {
                    let index = (*indices.at(lane + at)).max(0).min(last as i64) as usize;
                    let element = start.at::<E>(offset + at * place.columns.stride + index * stride);
                    *out.add(lane + at) = (*element).widen();
                }
            });
        }
    }
    for_element!(dtype, run)
}

/// Stores with any strides. Halves come as bits from [`encode`].
pub(super) fn scatter(dtype: DType) -> Primitive {
    unsafe fn run<E: Element>(instruction: &Instruction, frame: &Frame) {
        let place = &instruction.access().place;
        let Some(tile) = distinct(place, frame.tile) else { return };
        // SAFETY: the conditions of a primitive.
        unsafe {
            let (start, stride) = (instruction.access().first(frame), place.columns.stride);
            let value = instruction.input::<E::Lane>(0, frame).at(0);
            place.segments(tile, true, |lane, offset, count| {
                for at in 0..if stride == 0 { 1 } else { count } {
                    *start.at(offset + at * stride) = E::narrow(*value.add(lane + at));
                }
            });
        }
    }
    for_element!(dtype, run)
}

pub(super) fn decode(isa: Isa, dtype: DType) -> Option<Primitive> {
    for_format!(dtype, vectors!(isa, |bits| F::decode(bits)), Bf16, Fp16)
}

pub(super) fn encode(isa: Isa, dtype: DType) -> Option<Primitive> {
    for_format!(dtype, vectors!(isa, |value| F::encode(value)), Bf16, Fp16)
}

/// The offsets themselves, as 64-bit integers.
pub(super) fn positions(isa: Isa) -> Primitive {
    primitive!(isa, |instruction, frame| {
        let (access, out) = (instruction.access(), instruction.output::<u64>(frame));
        let stride = access.place.columns.stride as u64;
        access.place.segments(frame.tile, true, |lane, offset, count| {
            let first = (access.origin + offset) as u64;
            let mut block =
                [0, 1, 2, 3, 4, 5, 6, 7].map(|at: u64| first.wrapping_add(at.wrapping_mul(stride)));
            for at in (lane..lane + count).step_by(block.len()) {
                *out.add(at).cast() = block;
                block.iter_mut().for_each(|position| *position = position.wrapping_add(stride << 3));
            }
        });
    })
}

/// The offsets themselves, where all are below 2^32.
pub(super) fn short_positions(isa: Isa) -> Primitive {
    primitive!(isa, |instruction, frame| {
        let (access, out) = (instruction.access(), instruction.output::<u32>(frame));
        let stride = V::bits(access.place.columns.stride as u32);
        let (within, between) = (V::iota().int_mul(stride), V::bits(V::LANES as u32).int_mul(stride));
        access.place.segments(frame.tile, true, |lane, offset, count| {
            let mut vector = V::bits((access.origin + offset) as u32).int_add(within);
            for at in (lane..lane + count).step_by(V::LANES) {
                vector.write(out.add(at));
                vector = vector.int_add(between);
            }
        });
    })
}
