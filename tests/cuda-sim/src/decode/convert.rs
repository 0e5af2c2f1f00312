//! `cvt`, between any two numeric types.

use super::float::Finish;
use super::{Decoder, Modifiers, Result, unsupported};
use crate::exec::lanes::{LaneOp, scalar, vector};
use crate::float::{Exact, Format, Rounding};
use crate::ptx::{Operand, Type};

impl<'a> Decoder<'a> {
    pub(super) fn convert(&mut self, modifiers: &mut Modifiers, operands: &[Operand<'a>]) -> Result {
        let (to, from) = (modifiers.ty()?, modifiers.ty()?);
        let op = match (to, from) {
            (Type::Packed(format), Type::Float(Format::F32)) => {
                return self.simple(operands, 2, from, pack(Finish::take(format, modifiers)));
            }
            (Type::Packed(_) | Type::Predicate, _) | (_, Type::Packed(_) | Type::Predicate) => {
                return unsupported();
            }
            (Type::Float(to), Type::Float(from)) => between_floats(to, from, modifiers),
            (Type::Float(format), _) => from_integer(Finish::take(format, modifiers), from),
            (_, Type::Float(format)) => to_integer(to, format, modifiers)?,
            _ if modifiers.has("sat") => scalar(move |a, _, _| to.saturate(from.integer(a))),
            _ => {
                let (spare, signs) = ([from, to].map(|ty| 64 - ty.bits()), [from, to].map(sign_bit));
                let extend = move |a: u64, at: usize| {
                    ((a << spare[at] >> spare[at]) ^ signs[at]).wrapping_sub(signs[at])
                };
                vector(move |a, _, _| extend(extend(a, 0), 1))
            }
        };
        self.simple(operands, 1, from, op)
    }
}

/// Zero for an unsigned type.
pub fn sign_bit(ty: Type) -> u64 {
    u64::from(ty.is_signed()) << (ty.bits() - 1)
}

/// Rounds two f32 into the high and the low half of one register.
fn pack(finish: Finish) -> LaneOp {
    macro_rules! nearest {
        ($format:expr) => {
            vector(|high: f32, low, _| {
                $format.nearest_bits(high.into()) << 16 | $format.nearest_bits(low.into())
            })
        };
    }
    let half = move |bits| finish.write(Exact(Format::F32.decode(bits), 0.0));
    match finish.format {
        Format::F16 if finish.is_plain() => nearest!(Format::F16),
        Format::Bf16 if finish.is_plain() => nearest!(Format::Bf16),
        _ => scalar(move |high, low, _| half(high) << 16 | half(low)),
    }
}

fn between_floats(to: Format, from: Format, modifiers: &mut Modifiers) -> LaneOp {
    use Format::*;
    let whole = modifiers.integer_rounding();
    let mut finish = Finish::take(to, modifiers);
    match (to, from) {
        (F32, F32) if whole.is_none() && finish.only_saturates() => {
            return vector(|a: f32, _, _| if a > 0.0 { a.min(1.0) } else { 0.0 });
        }
        _ if whole.is_some() || !finish.is_plain() => {}
        (F32, F16) => return vector(|a, _, _| F16.decode(a) as f32),
        (F32, Bf16) => return vector(|a: u32, _, _| a << 16),
        (F32, F64) => return vector(|a: f64, _, _| a as f32),
        (F64, F32) => return vector(|a: f32, _, _| f64::from(a)),
        (F16, F32) => return vector(|a: f32, _, _| F16.nearest_bits(a.into())),
        (Bf16, F32) => return vector(|a: f32, _, _| Bf16.nearest_bits(a.into())),
        _ => {}
    }
    // `.ftz` concerns only the f32 side of a conversion.
    let flush_input = finish.flush && from == F32;
    finish.flush &= to == F32;
    scalar(move |a, _, _| {
        let value = if flush_input { from.flush(from.decode(a)) } else { from.decode(a) };
        finish.write(Exact(whole.map_or(value, |rounding| rounding.to_integer(value)), 0.0))
    })
}

fn from_integer(finish: Finish, from: Type) -> LaneOp {
    match (finish.format, from) {
        (Format::F32, Type::Signed(32)) if finish.is_plain() => vector(|a: i32, _, _| a as f32),
        (Format::F32, Type::Unsigned(32)) if finish.is_plain() => vector(|a: u32, _, _| a as f32),
        _ => scalar(move |a, _, _| finish.write(Exact::integer(from.integer(a)))),
    }
}

fn to_integer(to: Type, from: Format, modifiers: &mut Modifiers) -> Result<LaneOp> {
    let rounding: Rounding = modifiers.integer_rounding().ok_or("needs an integer rounding mode")?;
    let flush = modifiers.has("ftz");
    // These conversions always saturate.
    modifiers.has("sat");
    let nan = if from == Format::F64 || to.bits() == 64 { to.extend(1 << (to.bits() - 1)) } else { 0 };
    Ok(scalar(move |a, _, _| {
        let value = if flush { from.flush(from.decode(a)) } else { from.decode(a) };
        if value.is_nan() { nan } else { to.saturate(rounding.to_integer(value) as i128) }
    }))
}
