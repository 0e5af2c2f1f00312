//! Primitives that compute each lane from the same lane of their inputs, so a result may overwrite an input.

use super::super::Isa;
use super::super::memory::Pointer;
use super::super::simd::{SIGN, Vector, WIDEST, math, narrow, unroll};
use super::functions;
use super::instruction::{Detail, Frame, INPUTS, Instruction, Lanes, Primitive, SCALAR_LANES, primitive};
use crate::ir::{DType, NarrowFormat};
use crate::kernel::scalar::{derive_key, random};
use crate::kernel::{Binary, Node, Scalar, Ty, Unary};

/// A primitive from an expression of vectors. Only a short one is worth unrolling.
macro_rules! vectors {
    ($isa:expr, |$($input:ident),*| $value:expr) => {
        vectors!($isa, unrolled: true, |$($input),*| $value)
    };
    ($isa:expr, unrolled: $unrolled:literal, |$($input:ident),*| $value:expr) => {
        primitive!($isa, |instruction, frame| vectors!(@body instruction, frame, $unrolled, |$($input),*| $value))
    };
    (@body $instruction:ident, $frame:ident, $unrolled:literal, |$($input:ident),*| $value:expr) => {
        {
            let [$($input,)* ..] = inputs::<u32>($instruction, $frame);
            let (out, len, mut lane) = ($instruction.output::<u32>($frame), $frame.len, 0_usize);
            let mut ahead = $frame.ahead();
            if const { $unrolled && V::LANES > 4 } {
                while lane.wrapping_add(4 * V::LANES) <= len {
                    $(let $input = $input.at(lane);)*
                    let to = out.wrapping_add(lane);
                    unroll!(AT in [0 1 2 3] < 4, {
                        $(let $input = V::read($input.wrapping_add(AT * V::LANES));)*
                        V::write($value, to.wrapping_add(AT * V::LANES));
                    });
                    ahead.pass(32);
                    if 4 * V::LANES > 32 {
                        ahead.pass(32);
                    }
                    lane = lane.wrapping_add(4 * V::LANES);
                }
            }
            while lane < len {
                $(let $input = V::read($input.at(lane));)*
                V::write($value, out.wrapping_add(lane));
                ahead.pass(V::LANES);
                lane = lane.wrapping_add(V::LANES);
            }
        }
    };
}

/// A primitive from an expression of numbers, in blocks that the compiler can turn into vectors.
macro_rules! numbers {
    ($isa:tt, |$($input:ident: $ty:ty),*| $value:expr) => {
        primitive!($isa, |instruction, frame| {
            let mut index = 0..;
            $(let $input = instruction.input::<$ty>(index.next().unwrap_or(0), frame);)*
            let (out, len, mut lane) = (Pointer::new(instruction.output::<u8>(frame)), frame.len, 0);
            while lane < len {
                $(let $input = *$input.at(lane).cast::<[$ty; BLOCK]>();)*
                for index in 0..BLOCK {
                    $(let $input = $input[index];)*
                    write(out, lane + index, $value);
                }
                lane += BLOCK;
            }
        })
    };
}

pub(super) use vectors;

/// A primitive from a function of a narrow format and a vector.
macro_rules! in_format {
    ($isa:expr, $format:expr, $function:path) => {
        in_format!($isa, $format, $function, E4M3, E5M2, E2M1, E8M0)
    };
    ($isa:expr, $format:expr, $function:path, $($name:ident),*) => {
        match $format {
            $(NarrowFormat::$name => vectors!($isa, unrolled: false, |x| $function(NarrowFormat::$name, x)),)*
        }
    };
}

const BLOCK: usize = 8;

#[inline(always)]
pub(super) unsafe fn inputs<T>(instruction: &Instruction, frame: &Frame) -> [Lanes<T>; INPUTS] {
    // SAFETY: an input that the instruction lacks names the first slot.
    unsafe {
        [
            instruction.input(0, frame),
            instruction.input(1, frame),
            instruction.input(2, frame),
            instruction.input(3, frame),
            instruction.input(4, frame),
        ]
    }
}

#[inline(always)]
unsafe fn write<T>(out: Pointer, lane: usize, value: T) {
    // SAFETY: the caller vouches for the lane.
    unsafe { *out.at(lane) = value }
}

#[inline(always)]
fn mask(holds: bool) -> u32 {
    u32::from(holds).wrapping_neg()
}

/// The primitive for an arithmetic node whose last operand has type `ty`, if there is a fast one.
pub(super) fn fast(isa: Isa, node: &Node, ty: Ty) -> Option<Primitive> {
    Some(match (node, ty) {
        (&Node::Unary(op, _), Ty::F32 | Ty::Bool) => unary(isa, op),
        (&Node::Binary(op, ..), Ty::F32) => return binary(isa, op),
        (&Node::Binary(op, ..), _) => return other_binary(isa, op, ty),
        (Node::Select(..), Ty::F32 | Ty::Bool) => vectors!(isa, |holds, yes, no| holds.select(yes, no)),
        (Node::Select(..), _) => {
            numbers!(isa, |holds: i32, yes: i64, no: i64| no ^ (holds as i64 & (yes ^ no)))
        }
        (Node::Round(DType::Bf16, _), Ty::F32) => vectors!(isa, |x| round_bf16(x)),
        (Node::Round(DType::Fp16, _), Ty::F32) => vectors!(isa, |x| x.narrow_fp16().widen_fp16()),
        (Node::Round(DType::Int32, _), Ty::Int) => numbers!(portable, |x: i64| i64::from(x as i32)),
        (Node::Round(DType::Uint8, _), Ty::Int) => numbers!(portable, |x: i64| x & 0xff),
        (Node::Convert(Ty::F32, _), Ty::Bool) => vectors!(isa, |x| x & V::splat(1.0)),
        (Node::Convert(Ty::Bool, _), Ty::F32) => vectors!(isa, |x| x.ne(V::splat(0.0))),
        (Node::Convert(Ty::Int, _), Ty::Bool) => numbers!(isa, |x: u32| i64::from(x & 1)),
        (Node::Convert(Ty::Bool, _), Ty::Int) => numbers!(isa, |x: i64| mask(x != 0)),
        (Node::Convert(Ty::F32, _), Ty::Int) => numbers!(isa, |x: i64| x as f32),
        (Node::Convert(Ty::Int, _), Ty::F32) => numbers!(portable, |x: f32| x as i64),
        (Node::Convert(Ty::F64, _), Ty::F32) => numbers!(isa, |x: f32| f64::from(x)),
        (Node::Convert(Ty::F32, _), Ty::F64) => numbers!(portable, |x: f64| x as f32),
        _ => return None,
    })
}

fn unary(isa: Isa, op: Unary) -> Primitive {
    match op {
        Unary::Neg => vectors!(isa, |x| x ^ V::bits(SIGN)),
        Unary::Abs => vectors!(isa, |x| x.abs()),
        Unary::Not => vectors!(isa, |x| x ^ V::bits(u32::MAX)),
        Unary::Floor => vectors!(isa, unrolled: false, |x| x.floor()),
        Unary::Sqrt => vectors!(isa, unrolled: false, |x| x.sqrt()),
        Unary::Exp => vectors!(isa, unrolled: false, |x| math::exp(x)),
        Unary::Log => vectors!(isa, unrolled: false, |x| math::log(x)),
        Unary::Log1p => vectors!(isa, unrolled: false, |x| math::log1p(x)),
        Unary::Tanh => vectors!(isa, unrolled: false, |x| math::tanh(x)),
        Unary::Erf => vectors!(isa, unrolled: false, |x| math::erf(x)),
        Unary::Sin => functions::sin(isa),
        Unary::Cos => functions::cos(isa),
        Unary::Narrow(format) => in_format!(isa, format, narrow::round),
        Unary::Encode(format) => in_format!(isa, format, narrow::encode),
        Unary::Decode(format) => in_format!(isa, format, narrow::decode),
    }
}

fn binary(isa: Isa, op: Binary) -> Option<Primitive> {
    Some(match op {
        Binary::Add => vectors!(isa, |a, b| a + b),
        Binary::Sub => vectors!(isa, |a, b| a - b),
        Binary::Mul => vectors!(isa, |a, b| a * b),
        Binary::Div => primitive!(isa, |instruction, frame| divide::<V>(instruction, frame)),
        Binary::Max => vectors!(isa, |a, b| a.max(b)),
        Binary::Min => vectors!(isa, |a, b| a.min(b)),
        Binary::Eq => vectors!(isa, |a, b| a.eq(b)),
        Binary::Ne => vectors!(isa, |a, b| a.ne(b)),
        Binary::Lt => vectors!(isa, |a, b| a.lt(b)),
        Binary::Le => vectors!(isa, |a, b| a.le(b)),
        Binary::Pow => functions::pow(isa),
        Binary::And | Binary::Or => return None,
    })
}

/// A loss scale is a power of two. Its inverse is exact, so multiplying by that gives the same bits sooner.
#[inline(always)]
unsafe fn divide<V: Vector>(instruction: &Instruction, frame: &Frame) {
    // SAFETY: the conditions of a primitive.
    unsafe {
        let divisor = *instruction.input::<f32>(1, frame).at(0);
        let is_power_of_two = divisor.is_normal() && divisor.to_bits() << 9 == 0;
        if instruction.inputs[1].mask == 0 && is_power_of_two {
            let inverse = V::splat(1.0 / divisor);
            vectors!(@body instruction, frame, true, |a| a * inverse)
        } else {
            vectors!(@body instruction, frame, false, |a, b| a / b)
        }
    }
}

fn other_binary(isa: Isa, op: Binary, ty: Ty) -> Option<Primitive> {
    Some(match (op, ty) {
        (Binary::And, Ty::Bool) => vectors!(isa, |a, b| a & b),
        (Binary::Or, Ty::Bool) => vectors!(isa, |a, b| a | b),
        (Binary::Ne, Ty::Bool) => vectors!(isa, |a, b| a ^ b),
        (Binary::Eq, Ty::Bool) => vectors!(isa, |a, b| a ^ b ^ V::bits(u32::MAX)),
        (Binary::Eq, Ty::Int) => numbers!(isa, |a: i64, b: i64| mask(a == b)),
        (Binary::Ne, Ty::Int) => numbers!(isa, |a: i64, b: i64| mask(a != b)),
        (Binary::Lt, Ty::Int) => numbers!(isa, |a: i64, b: i64| mask(a < b)),
        (Binary::Le, Ty::Int) => numbers!(isa, |a: i64, b: i64| mask(a <= b)),
        (Binary::Add, Ty::Int) => numbers!(portable, |a: i64, b: i64| a.wrapping_add(b)),
        (Binary::Sub, Ty::Int) => numbers!(portable, |a: i64, b: i64| a.wrapping_sub(b)),
        (Binary::Mul, Ty::Int) => numbers!(portable, |a: i64, b: i64| a.wrapping_mul(b)),
        (Binary::Max, Ty::Int) => numbers!(portable, |a: i64, b: i64| a.max(b)),
        (Binary::Min, Ty::Int) => numbers!(portable, |a: i64, b: i64| a.min(b)),
        (Binary::Add, Ty::F64) => numbers!(isa, |a: f64, b: f64| a + b),
        (Binary::Sub, Ty::F64) => numbers!(portable, |a: f64, b: f64| a - b),
        (Binary::Mul, Ty::F64) => numbers!(isa, |a: f64, b: f64| a * b),
        (Binary::Div, Ty::F64) => numbers!(portable, |a: f64, b: f64| a / b),
        _ => return None,
    })
}

/// Two fp32 nodes in one pass, each still rounded: `inner` is operand number `position` of `outer`.
///
/// It takes the operands of `inner`, then the others of `outer`.
pub(super) fn pair(isa: Isa, inner: Binary, outer: &Node, position: usize) -> Option<Primitive> {
    use Binary::{Add, Eq, Le, Lt, Mul, Sub};
    Some(match (inner, outer, position) {
        (Mul, Node::Binary(Add, ..), _) => vectors!(isa, |a, b, c| a * b + c),
        (Mul, Node::Binary(Sub, ..), 0) => vectors!(isa, |a, b, c| a * b - c),
        (Mul, Node::Binary(Sub, ..), _) => vectors!(isa, |a, b, c| c - a * b),
        (Mul, Node::Binary(Mul, ..), _) => vectors!(isa, |a, b, c| a * b * c),
        (Sub, Node::Binary(Mul, ..), _) => vectors!(isa, |a, b, c| (a - b) * c),
        (Add, Node::Round(DType::Bf16, _), _) => vectors!(isa, |a, b| round_bf16(a + b)),
        (Mul, Node::Round(DType::Bf16, _), _) => vectors!(isa, |a, b| round_bf16(a * b)),
        (Eq, Node::Select(..), 0) => vectors!(isa, |a, b, yes, no| a.eq(b).select(yes, no)),
        (Lt, Node::Select(..), 0) => vectors!(isa, |a, b, yes, no| a.lt(b).select(yes, no)),
        (Le, Node::Select(..), 0) => vectors!(isa, |a, b, yes, no| a.le(b).select(yes, no)),
        _ => return None,
    })
}

#[inline(always)]
fn round_bf16<V: Vector>(value: V) -> V {
    value.nearest_bf16() & V::bits(0xffff_0000)
}

/// From 32-bit positions to fp32.
pub(super) fn float_positions(isa: Isa) -> Primitive {
    vectors!(isa, |position| position.int_to_float())
}

/// Takes the key, then 32-bit positions; the instruction's number is the stream.
pub(super) fn random_numbers(isa: Isa) -> Primitive {
    primitive!(isa, |instruction, frame| {
        let key = derive_key(*instruction.input(0, frame).at(0), instruction.number());
        let (positions, out) = (instruction.input::<u32>(1, frame), instruction.output::<u32>(frame));
        let mut ahead = frame.ahead();
        for lane in (0..frame.len).step_by(V::LANES) {
            math::random(key, V::read(positions.at(lane))).write(out.add(lane));
            ahead.pass(V::LANES);
        }
    })
}

/// Evaluates any node by its definition, a lane at a time. A random node takes 64-bit positions as a second input.
pub(super) unsafe fn slow(instruction: &Instruction, frame: &Frame) {
    let Detail::Node(detail) = &instruction.detail else { unreachable!("compiled without its node") };
    let (node, types) = &**detail;
    // SAFETY: the conditions of a primitive; lanes have the size of their types.
    unsafe {
        let out = Pointer::new(instruction.output::<u8>(frame));
        for lane in 0..frame.len {
            let input = |index: usize| match types[index] {
                Ty::Bool => Scalar::Bool(*instruction.input::<u32>(index, frame).at(lane) != 0),
                Ty::Int => Scalar::Int(*instruction.input(index, frame).at(lane)),
                Ty::F32 => Scalar::F32(*instruction.input(index, frame).at(lane)),
                Ty::F64 => Scalar::F64(*instruction.input(index, frame).at(lane)),
            };
            let value = match *node {
                Node::Unary(op, _) => input(0).unary(op),
                Node::Binary(op, ..) => input(0).binary(op, input(1)),
                Node::Convert(ty, _) => input(0).convert(ty),
                Node::Round(dtype, _) => input(0).round(dtype),
                Node::Random { stream, .. } => {
                    Scalar::F32(random(input(0).to_int(), stream, input(1).bits()))
                }
                _ => unreachable!("{node:?} has a primitive of its own"),
            };
            match value {
                Scalar::Bool(holds) => write(out, lane, mask(holds)),
                Scalar::F32(value) => write(out, lane, value),
                _ => write(out, lane, value.bits()),
            }
        }
    }
}

/// Fills a scalar's register with a constant, whose bits are the instruction's number.
pub(super) fn constant(isa: Isa, ty: Ty) -> Primitive {
    match ty {
        Ty::Bool => primitive!(isa, |instruction, frame| {
            *instruction.output(frame) = [mask(instruction.number() != 0); SCALAR_LANES]
        }),
        Ty::F32 => primitive!(isa, |instruction, frame| {
            *instruction.output(frame) = [instruction.number() as u32; SCALAR_LANES]
        }),
        _ => {
            primitive!(isa, |instruction, frame| *instruction.output(frame) = [instruction.number(); WIDEST])
        }
    }
}

/// Copies the first lane to all lanes of the tile, or of its register if the result is scalar.
pub(super) fn spread(isa: Isa, lane_bytes: usize) -> Primitive {
    #[inline(always)]
    unsafe fn fill<T: Copy>(instruction: &Instruction, frame: &Frame) {
        // SAFETY: the conditions of a primitive.
        unsafe {
            let (value, out) =
                (*instruction.input::<T>(0, frame).at(0), instruction.output::<[T; WIDEST]>(frame));
            let len = if instruction.scalar { SCALAR_LANES * 4 / size_of::<T>() } else { frame.len };
            (0..len.div_ceil(WIDEST)).for_each(|block| *out.add(block) = [value; WIDEST]);
        }
    }
    match lane_bytes {
        4 => primitive!(isa, |instruction, frame| fill::<u32>(instruction, frame)),
        _ => primitive!(isa, |instruction, frame| fill::<u64>(instruction, frame)),
    }
}
