//! Comparisons and selection.

use super::convert::sign_bit;
use super::{Decoder, Modifiers, Result, exactly, unsupported};
use crate::exec::lanes::{LaneOp, scalar, vector};
use crate::exec::program::{Op, SINK};
use crate::float::Format;
use crate::ptx::{Operand, Type};

/// The outcomes for which a comparison is true.
#[derive(Clone, Copy)]
struct Test {
    less: bool,
    equal: bool,
    greater: bool,
    unordered: bool,
}

impl Test {
    fn named(name: &str) -> Option<Self> {
        let (less, equal, greater) = match name.strip_suffix('u').unwrap_or(name) {
            "eq" => (false, true, false),
            "ne" => (true, false, true),
            "lt" | "lo" => (true, false, false),
            "le" | "ls" => (true, true, false),
            "gt" | "hi" => (false, false, true),
            "ge" | "hs" => (false, true, true),
            "num" => (true, true, true),
            "nan" => (false, false, false),
            _ => return None,
        };
        Some(Self { less, equal, greater, unordered: name.ends_with('u') || name == "nan" })
    }

    #[inline(always)]
    fn holds<T: PartialOrd>(self, a: T, b: T) -> bool {
        let (less, equal, greater) = (a < b, a == b, a > b);
        less & self.less
            | equal & self.equal
            | greater & self.greater
            | !(less | equal | greater) & self.unordered
    }

    fn lower(self, ty: Type, flush: bool) -> Result<LaneOp> {
        Ok(match ty {
            Type::Float(Format::F32) if !flush => vector(move |a: f32, b, _| self.holds(a, b)),
            Type::Float(Format::F64) => vector(move |a: f64, b, _| self.holds(a, b)),
            Type::Float(format) => {
                let read =
                    move |bits| if flush { format.flush(format.decode(bits)) } else { format.decode(bits) };
                scalar(move |a, b, _| self.holds(read(a), read(b)).into())
            }
            Type::Signed(bits) | Type::Unsigned(bits) => {
                // With the value in the top bits, flipping an unsigned one's first bit makes it order as signed.
                let flip = if sign_bit(ty) == 0 { i64::MIN } else { 0 };
                let key = move |value: i64| value << (64 - bits) ^ flip;
                vector(move |a, b, _| self.holds(key(a), key(b)))
            }
            Type::Packed(_) | Type::Predicate => return unsupported(),
        })
    }
}

impl<'a> Decoder<'a> {
    pub(super) fn compare(
        &mut self,
        numeric: bool,
        modifiers: &mut Modifiers,
        operands: &'a [Operand<'a>],
    ) -> Result {
        let result = if numeric { Some(modifiers.ty()?) } else { None };
        let ty = modifiers.ty()?;
        let test =
            modifiers.take(Test::named).ok_or("unsupported comparison")?.lower(ty, modifiers.has("ftz"))?;
        let logic = modifiers.choose::<fn(u64, u64) -> u64>(&[
            ("and", |a, b| a & b),
            ("or", |a, b| a | b),
            ("xor", |a, b| a ^ b),
        ]);
        let inputs = self.inputs(operands, if logic.is_some() { 3 } else { 2 }, ty)?;
        let [first, second] = self.destinations(&operands[0])?;
        if !numeric && logic.is_none() && second == SINK {
            self.emit(Op::Lanes(test), first, &inputs);
            return Ok(());
        }
        let truth = match result {
            Some(Type::Float(format)) => format.encode(1.0),
            Some(Type::Packed(_)) => return unsupported(),
            _ => u64::MAX,
        };
        let outcome = self.temporary(test, &inputs);
        // A copy, because the extra predicate may also be a destination.
        let extra = self.temporary(vector(|a: u64, _, _| a), &inputs[2..]);
        for (destination, flip) in [(first, 0), (second, 1)] {
            let combine =
                scalar(move |a, b, _| (logic.map_or(a ^ flip, |logic| logic(a ^ flip, b)) & 1) * truth);
            self.emit(Op::Lanes(combine), destination, &[outcome, extra]);
        }
        Ok(())
    }

    pub(super) fn select(
        &mut self,
        by_sign: bool,
        modifiers: &mut Modifiers,
        operands: &'a [Operand<'a>],
    ) -> Result {
        let [destination, a, b, condition] = exactly(operands)?;
        let ty = modifiers.ty()?;
        let condition_type = if by_sign { modifiers.ty()? } else { Type::Predicate };
        let mut condition = self.value(condition, condition_type)?;
        if by_sign {
            let at_least = Test { less: false, equal: true, greater: true, unordered: false };
            condition = self.temporary(at_least.lower(condition_type, modifiers.has("ftz"))?, &[condition]);
        }
        let sources = [self.value(a, ty)?, self.value(b, ty)?, condition];
        self.assign(destination, vector(|a: u64, b, c| b ^ (a ^ b) & (c & 1).wrapping_neg()), &sources)
    }
}
