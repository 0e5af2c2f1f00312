//! Integer arithmetic, logic and bit manipulation.

use super::control::reduction;
use super::{Decoder, Modifiers, Result, unsupported};
use crate::exec::lanes::{Lane, LaneOp, scalar, vector};
use crate::exec::program::{CARRY, Op, ZERO};
use crate::ptx::{Operand, Type};

/// Makes a vector operation from one expression, for whichever of the common types `$ty` is.
macro_rules! typed {
    ($ty:expr, |$a:ident, $b:ident| $body:expr) => {
        match $ty {
            Type::Signed(32) => vector(|$a: i32, $b: i32, _| $body),
            Type::Unsigned(32) => vector(|$a: u32, $b: u32, _| $body),
            Type::Signed(64) => vector(|$a: i64, $b: i64, _| $body),
            Type::Unsigned(64) => vector(|$a: u64, $b: u64, _| $body),
            ty => scalar(move |a, b, _| {
                let ($a, $b) = (ty.extend(a) as i64, ty.extend(b) as i64);
                Lane::bits($body)
            }),
        }
    };
}

impl<'a> Decoder<'a> {
    pub(super) fn integer(
        &mut self,
        name: &str,
        ty: Type,
        modifiers: &mut Modifiers,
        operands: &[Operand<'a>],
    ) -> Result {
        let sets_carry = modifiers.has("cc");
        if sets_carry || matches!(name, "addc" | "subc" | "madc") {
            return self.with_carry(name, ty, sets_carry, modifiers, operands);
        }
        let (count, op) = match name {
            "bfi" => return self.insert_field(ty, operands),
            "lop3" => {
                let [ref operands @ .., Operand::Integer(table)] = *operands else { return unsupported() };
                return self.simple(operands, 3, ty, scalar(move |a, b, c| look_up(table, [c, b, a])));
            }
            "mul" => (2, multiply(ty, modifiers)?),
            "mad" => (3, multiply(ty, modifiers)?),
            "dp2a" | "dp4a" => (3, dot_product(name, ty, modifiers)?),
            _ => match arithmetic(name, ty, modifiers) {
                Some(found) => found,
                None => bitwise(name, ty, modifiers)?,
            },
        };
        self.simple(operands, count, ty, op)
    }

    /// Two 16-bit integers in one register.
    pub(super) fn integer_pair(
        &mut self,
        name: &str,
        modifiers: &mut Modifiers,
        operands: &[Operand<'a>],
    ) -> Result {
        let ty = modifiers.choose(&[("u16x2", Type::Unsigned(16)), ("s16x2", Type::Signed(16))]);
        let (Some(ty), Some(combine)) = (ty, reduction(name)) else { return unsupported() };
        let half = move |a, b| combine(ty.integer(a), ty.integer(b)) as u64 & 0xffff;
        self.simple(operands, 2, ty, scalar(move |a, b, _| half(a >> 16, b >> 16) << 16 | half(a, b)))
    }

    fn insert_field(&mut self, ty: Type, operands: &[Operand<'a>]) -> Result {
        let inputs = self.inputs(operands, 4, ty)?;
        let field =
            self.temporary(vector(|start: u64, len, _| start & 0xff | (len & 0xff) << 8), &inputs[2..]);
        let insert = scalar(|bits, base, field| {
            let (start, len) = (field as u32 & 0xff, field as u32 >> 8);
            let mask = low_bits(len).unbounded_shl(start);
            base & !mask | bits.unbounded_shl(start) & mask
        });
        self.assign(&operands[0], insert, &[inputs[0], inputs[1], field])
    }

    fn with_carry(
        &mut self,
        name: &str,
        ty: Type,
        sets_carry: bool,
        modifiers: &mut Modifiers,
        operands: &[Operand<'a>],
    ) -> Result {
        let mut terms = self.inputs(operands, if name.starts_with("mad") { 3 } else { 2 }, ty)?;
        let sign = match name {
            "add" | "addc" => 1,
            "sub" | "subc" => -1,
            "mad" | "madc" => {
                terms = vec![self.temporary(multiply(ty, modifiers)?, &terms[..2]), terms[2]];
                1
            }
            _ => return unsupported(),
        };
        terms.push(if name.ends_with('c') { CARRY } else { ZERO });
        let word = Type::Unsigned(ty.bits());
        let total =
            move |a, b, carry: u64| word.integer(a) + sign * (word.integer(b) + i128::from(carry & 1));
        let result = self.temporary(scalar(move |a, b, carry| total(a, b, carry) as u64), &terms);
        if sets_carry {
            let carry_out = scalar(move |a, b, carry| (total(a, b, carry) >> word.bits()) as u64 & 1);
            self.emit(Op::Lanes(carry_out), CARRY, &terms);
        }
        self.assign(&operands[0], vector(|a: u64, _, _| a), &[result])
    }
}

/// Adds the third source, which is zero for `mul`.
fn multiply(ty: Type, modifiers: &mut Modifiers) -> Result<LaneOp> {
    let bits = ty.bits();
    Ok(match (modifiers.one_of(&["lo", "hi", "wide"]), ty) {
        (Some("lo"), _) if bits <= 32 => vector(|a: u32, b, c| a.wrapping_mul(b).wrapping_add(c)),
        (Some("lo"), _) => vector(|a: u64, b, c| a.wrapping_mul(b).wrapping_add(c)),
        (Some("wide"), Type::Signed(32)) => {
            vector(|a: i64, b, c| (a as i32 as i64 * b as i32 as i64).wrapping_add(c))
        }
        (Some("wide"), Type::Unsigned(32)) => {
            vector(|a: u64, b, c| (a as u32 as u64 * b as u32 as u64).wrapping_add(c))
        }
        (Some("wide"), _) => scalar(move |a, b, c| ty.extend(a).wrapping_mul(ty.extend(b)).wrapping_add(c)),
        (Some(_), _) if bits <= 32 => {
            vector(move |a, b, c| (ty.extend(a).wrapping_mul(ty.extend(b)) >> bits).wrapping_add(c))
        }
        (Some(_), _) => {
            scalar(move |a, b, c| ((ty.integer(a).wrapping_mul(ty.integer(b)) >> 64) as u64).wrapping_add(c))
        }
        (None, _) => return unsupported(),
    })
}

fn narrowed(ty: Type, bits: u32) -> Type {
    if ty.is_signed() { Type::Signed(bits) } else { Type::Unsigned(bits) }
}

/// Multiplies the parts of the first source by bytes of the second, and adds all to the third.
fn dot_product(name: &str, first: Type, modifiers: &mut Modifiers) -> Result<LaneOp> {
    let bits = if name == "dp2a" { 16 } else { 8 };
    let (left, right) = (narrowed(first, bits), narrowed(modifiers.ty()?, 8));
    let skipped = modifiers.choose(&[("lo", 0), ("hi", 16)]).unwrap_or(0);
    Ok(scalar(move |a, b, c| {
        let term = |at: u32| left.integer(a >> (at * left.bits())) * right.integer(b >> (skipped + at * 8));
        ((0..32 / left.bits()).map(term).sum::<i128>() as u64).wrapping_add(c)
    }))
}

/// The number of sources, and the operation.
fn arithmetic(name: &str, ty: Type, modifiers: &mut Modifiers) -> Option<(usize, LaneOp)> {
    Some(match name {
        "add" if modifiers.has("sat") => {
            (2, scalar(move |a, b, _| ty.saturate(ty.integer(a) + ty.integer(b))))
        }
        "sub" if modifiers.has("sat") => {
            (2, scalar(move |a, b, _| ty.saturate(ty.integer(a) - ty.integer(b))))
        }
        "add" => (2, vector(|a: u64, b, _| a.wrapping_add(b))),
        "sub" => (2, vector(|a: u64, b, _| a.wrapping_sub(b))),
        "neg" => (1, vector(|a: u64, _, _| a.wrapping_neg())),
        "abs" => (1, vector(move |a, _, _| (ty.extend(a) as i64).unsigned_abs())),
        "min" | "max" if modifiers.has("relu") => {
            let pick = if name == "min" { i128::min } else { i128::max };
            (2, scalar(move |a, b, _| pick(ty.integer(a), ty.integer(b)).max(0) as u64))
        }
        "min" => (2, typed!(ty, |a, b| a.min(b))),
        "max" => (2, typed!(ty, |a, b| a.max(b))),
        // Hardware does not trap on a zero divisor; it gives all ones.
        "div" => (2, typed!(ty, |a, b| if b == 0 { !0 } else { a.wrapping_div(b) })),
        "rem" => (2, typed!(ty, |a, b| if b == 0 { !0 } else { a.wrapping_rem(b) })),
        "sad" => (3, scalar(move |a, b, c| (ty.integer(a).abs_diff(ty.integer(b)) as u64).wrapping_add(c))),
        "mul24" | "mad24" => {
            let shift = modifiers.choose(&[("lo", 0), ("hi", 16)])?;
            let part = narrowed(ty, 24);
            let op = scalar(move |a, b, c| {
                (((part.integer(a) * part.integer(b)) >> shift) as u64).wrapping_add(c)
            });
            (if name == "mul24" { 2 } else { 3 }, op)
        }
        _ => return None,
    })
}

fn bitwise(name: &str, ty: Type, modifiers: &mut Modifiers) -> Result<(usize, LaneOp)> {
    let spare = 64 - ty.bits();
    Ok(match name {
        "and" => (2, vector(|a: u64, b, _| a & b)),
        "or" => (2, vector(|a: u64, b, _| a | b)),
        "xor" => (2, vector(|a: u64, b, _| a ^ b)),
        "not" => (1, vector(|a: u64, _, _| !a)),
        "cnot" => (1, scalar(move |a, _, _| (ty.extend(a) == 0).into())),
        "shl" => (2, vector(|a: u64, b, _| a.unbounded_shl(b as u32))),
        "shr" if ty.is_signed() => (2, vector(move |a: i64, b, _| a << spare >> spare >> (b as u32).min(63))),
        "shr" => (2, vector(move |a: u64, b, _| (a << spare >> spare).unbounded_shr(b as u32))),
        "popc" => (1, scalar(move |a, _, _| (a << spare).count_ones().into())),
        "clz" => (1, scalar(move |a, _, _| (ty.extend(a).leading_zeros() - spare).into())),
        "brev" => (1, scalar(move |a, _, _| a.reverse_bits() >> spare)),
        "bfe" => {
            (3, scalar(move |a, start, len| extract_field(ty, a, start as u32 & 0xff, len as u32 & 0xff)))
        }
        "prmt" => (3, scalar(permute)),
        "bfind" => {
            let as_shift = modifiers.has("shiftamt");
            let find = move |a, _, _| {
                let value = ty.integer(a);
                let position = if value < 0 { !value } else { value }.checked_ilog2();
                position.map_or(u32::MAX, |bit| if as_shift { ty.bits() - 1 - bit } else { bit }).into()
            };
            (1, scalar(find))
        }
        "shf" | "bmsk" | "szext" => {
            let clamps =
                modifiers.choose(&[("clamp", true), ("wrap", false)]).ok_or("needs .clamp or .wrap")?;
            let amount = move |n: u64| if clamps { (n as u32).min(32) } else { n as u32 & 31 };
            let join = |low: u64, high: u64| high << 32 | low & 0xffff_ffff;
            match name {
                "bmsk" => (2, scalar(move |start, len, _| low_bits(amount(len)) << amount(start))),
                "szext" => (2, scalar(move |a, len, _| extract_field(ty, a, 0, amount(len)))),
                _ if modifiers.has("l") => {
                    (3, vector(move |low, high, n| join(low, high) << amount(n) >> 32))
                }
                _ if modifiers.has("r") => (3, vector(move |low, high, n| join(low, high) >> amount(n))),
                _ => return unsupported(),
            }
        }
        _ => return unsupported(),
    })
}

fn low_bits(count: u32) -> u64 {
    !u64::MAX.unbounded_shl(count)
}

fn extract_field(ty: Type, value: u64, start: u32, len: u32) -> u64 {
    let shifted = (ty.integer(value) >> start.min(64)) as u64;
    let negative = ty.is_signed() && len > 0 && shifted >> (len - 1).min(63) & 1 == 1;
    if negative { shifted | !low_bits(len) } else { shifted & low_bits(len) }
}

fn permute(low: u64, high: u64, selectors: u64) -> u64 {
    let bytes = (high << 32 | low & 0xffff_ffff).to_le_bytes();
    let pick = |index: usize| {
        let selector = (selectors >> (4 * index)) as usize;
        let byte = bytes[selector & 7];
        if selector & 8 == 0 { byte } else { (byte as i8 >> 7) as u8 }
    };
    u32::from_le_bytes(std::array::from_fn(pick)).into()
}

/// Evaluates a truth table whose row number has one bit from each input, lowest first.
fn look_up(table: i64, inputs: [u64; 3]) -> u64 {
    let literal = |row: usize, bit: usize| if row >> bit & 1 == 1 { inputs[bit] } else { !inputs[bit] };
    let true_rows = (0..8).filter(|row| table >> row & 1 == 1);
    true_rows.fold(0, |result, row| result | literal(row, 0) & literal(row, 1) & literal(row, 2))
}
