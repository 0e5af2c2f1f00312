//! Floating-point arithmetic.

use super::{Decoder, Modifiers, Result, unsupported};
use crate::exec::lanes::{Lane, LaneOp, scalar, vector};
use crate::float::{Exact, Format, Rounding};
use crate::ptx::{Operand, Type};

/// How an instruction turns an exact result into bits.
#[derive(Clone, Copy, PartialEq)]
pub struct Finish {
    pub format: Format,
    pub rounding: Rounding,
    pub flush: bool,
    saturate: bool,
    relu: bool,
    keep_finite: bool,
}

impl Finish {
    fn plain(format: Format) -> Self {
        Self {
            format,
            rounding: Rounding::Nearest,
            flush: false,
            saturate: false,
            relu: false,
            keep_finite: false,
        }
    }

    pub fn take(format: Format, modifiers: &mut Modifiers) -> Self {
        Self {
            format,
            rounding: modifiers.rounding().unwrap_or(Rounding::Nearest),
            flush: modifiers.has("ftz"),
            saturate: modifiers.has("sat"),
            relu: modifiers.has("relu"),
            keep_finite: modifiers.has("satfinite"),
        }
    }

    pub fn is_plain(self) -> bool {
        self == Self::plain(self.format)
    }

    pub fn only_saturates(self) -> bool {
        self == Self { saturate: true, ..Self::plain(self.format) }
    }

    #[inline(always)]
    fn read(self, bits: u64) -> f64 {
        let value = self.format.decode(bits);
        if self.flush { self.format.flush(value) } else { value }
    }

    #[inline(always)]
    pub fn write(self, exact: Exact) -> u64 {
        let mut value = self.format.round(exact, self.rounding);
        if self.flush {
            value = self.format.flush(value);
        }
        if self.saturate {
            value = if value > 0.0 { value.min(1.0) } else { 0.0 };
        }
        if self.relu && value <= 0.0 {
            value = 0.0;
        }
        if self.keep_finite && value.is_infinite() {
            value = self.format.largest().copysign(value);
        }
        self.format.encode(value)
    }
}

impl<'a> Decoder<'a> {
    pub(super) fn float(
        &mut self,
        name: &str,
        ty: Type,
        modifiers: &mut Modifiers,
        operands: &[Operand<'a>],
    ) -> Result {
        let (Type::Float(format) | Type::Packed(format)) = ty else { return unsupported() };
        if name == "testp" {
            return self.simple(operands, 1, ty, classify(format, modifiers)?);
        }
        let count = match name {
            "fma" | "mad" => 3,
            "add" | "sub" | "mul" | "div" | "copysign" => 2,
            "min" | "max" if operands.len() == 4 => 3,
            "min" | "max" => 2,
            _ => 1,
        };
        let finish = Finish::take(format, modifiers);
        let op = if modifiers.one_of(&["approx", "full"]).is_some() {
            approximate(name, ty, finish)?
        } else if let "min" | "max" = name {
            extreme(name == "max", count, modifiers.has("NaN"), ty, finish)
        } else {
            native(name, ty, finish).map_or_else(|| rounded(name, ty, finish), Ok)?
        };
        self.simple(operands, count, ty, op)
    }
}

/// The common forms, which the host's own instructions compute.
fn native(name: &str, ty: Type, finish: Finish) -> Option<LaneOp> {
    macro_rules! operations {
        ($float:ty) => {
            match name {
                "add" => vector(|a: $float, b, _| a + b),
                "sub" => vector(|a: $float, b, _| a - b),
                "mul" => vector(|a: $float, b, _| a * b),
                "div" => vector(|a: $float, b, _| a / b),
                "fma" | "mad" => vector(|a: $float, b, c| a.mul_add(b, c)),
                "rcp" => vector(|a: $float, _, _| 1.0 / a),
                "sqrt" => vector(|a: $float, _, _| a.sqrt()),
                _ => return None,
            }
        };
    }
    let sign: u64 = if let Type::Packed(_) = ty { 0x8000_8000 } else { 1 << (ty.bits() - 1) };
    Some(match (name, ty) {
        ("fma", Type::Float(Format::F32))
            if Finish { rounding: Rounding::Down, ..Finish::plain(Format::F32) } == finish =>
        {
            // Every `expf` has one of these. The product of two f32 is exact in f64.
            vector(|a: f32, b, c| {
                let Exact(sum, residue) = Exact::sum(-f64::from(a) * f64::from(b), (-c).into());
                let nearest = -sum as f32;
                if (-sum - f64::from(nearest)) - residue < 0.0 { nearest.next_down() } else { nearest }
            })
        }
        _ if !finish.is_plain() => return None,
        ("neg", _) => vector(move |a: u64, _, _| a ^ sign),
        ("abs", _) => vector(move |a: u64, _, _| a & !sign),
        ("copysign", _) => vector(move |a: u64, b, _| a & sign | b & !sign),
        (_, Type::Float(Format::F32)) => operations!(f32),
        (_, Type::Float(Format::F64)) => operations!(f64),
        _ => return None,
    })
}

/// Applies a function of real numbers to one value, or to both halves of a packed pair.
fn general(
    ty: Type,
    finish: Finish,
    function: impl Fn(f64, f64, f64) -> Exact + Send + Sync + 'static,
) -> LaneOp {
    let halves = if let Type::Packed(_) = ty { 2 } else { 1 };
    scalar(move |a, b, c| {
        (0..halves).fold(0, |result, half| {
            let read = |bits: u64| finish.read(bits >> (16 * half));
            result | finish.write(function(read(a), read(b), read(c))) << (16 * half)
        })
    })
}

fn rounded(name: &str, ty: Type, finish: Finish) -> Result<LaneOp> {
    let function: fn(f64, f64, f64) -> Exact = match name {
        // Terms that cancel give -0 when rounding down, which negating twice reproduces.
        "add" if finish.rounding == Rounding::Down => |a, b, _| negated(Exact::sum(-a, -b)),
        "sub" if finish.rounding == Rounding::Down => |a, b, _| negated(Exact::sum(-a, b)),
        "fma" | "mad" if finish.rounding == Rounding::Down => |a, b, c| negated(Exact::fused(-a, b, -c)),
        "add" => |a, b, _| Exact::sum(a, b),
        "sub" => |a, b, _| Exact::sum(a, -b),
        "fma" | "mad" => Exact::fused,
        "mul" => |a, b, _| Exact::product(a, b),
        "div" => |a, b, _| Exact::quotient(a, b),
        "rcp" => |a, _, _| Exact::quotient(1.0, a),
        "sqrt" => |a, _, _| Exact::root(a),
        "neg" => |a, _, _| Exact(-a, 0.0),
        "abs" => |a, _, _| Exact(a.abs(), 0.0),
        _ => return unsupported(),
    };
    Ok(general(ty, finish, function))
}

fn negated(Exact(nearest, residue): Exact) -> Exact {
    Exact(-nearest, -residue)
}

fn extreme(largest: bool, count: usize, keeps_nan: bool, ty: Type, finish: Finish) -> LaneOp {
    let pick = move |a: f64, b: f64| {
        // Unlike the host's minimum and maximum, this puts -0 below +0.
        let prefers_a = if a.is_nan() || b.is_nan() {
            a.is_nan() == keeps_nan
        } else {
            a.total_cmp(&b).is_gt() == largest
        };
        if prefers_a { a } else { b }
    };
    if ty == Type::Float(Format::F32) && finish.is_plain() && count == 2 {
        return vector(move |a: f32, b, _| pick(a.into(), b.into()) as f32);
    }
    general(ty, finish, move |a, b, c| Exact(if count == 3 { pick(pick(a, b), c) } else { pick(a, b) }, 0.0))
}

fn approximate(name: &str, ty: Type, finish: Finish) -> Result<LaneOp> {
    let function: fn(f64, f64) -> f64 = match name {
        "div" => |a, b| a / b,
        "rcp" => |a, _| 1.0 / a,
        "sqrt" => |a, _| a.sqrt(),
        "rsqrt" => |a, _| 1.0 / a.sqrt(),
        "ex2" => |a, _| a.exp2(),
        "lg2" => |a, _| a.log2(),
        "sin" => |a, _| a.sin(),
        "cos" => |a, _| a.cos(),
        "tanh" => |a, _| a.tanh(),
        _ => return unsupported(),
    };
    let upper_word = |value: f64| f64::from_bits(value.to_bits() & !0xffff_ffff);
    Ok(match finish.format {
        Format::F32 => {
            let flush =
                move |value: f32| if finish.flush && value.is_subnormal() { value * 0.0 } else { value };
            let read = move |bits| flush(f32::read(bits)).into();
            scalar(move |a, b, _| flush(misrounded(function(read(a), read(b)))).bits())
        }
        Format::F64 if finish.flush => {
            general(ty, finish, move |a, b, _| Exact(upper_word(function(upper_word(a), b)), 0.0))
        }
        _ => general(ty, finish, move |a, b, _| Exact(function(a, b), 0.0)),
    })
}

/// Rounds to the farther neighbour, so that no test can rely on an approximation's last bit.
/// Results that are all but exact, such as `ex2(0)`, stay as they are.
fn misrounded(value: f64) -> f32 {
    let nearest = value as f32;
    let error = value - f64::from(nearest);
    if !nearest.is_normal() || error.abs() <= value.abs() * 1e-8 {
        nearest
    } else if error > 0.0 {
        nearest.next_up()
    } else {
        nearest.next_down()
    }
}

fn classify(format: Format, modifiers: &mut Modifiers) -> Result<LaneOp> {
    let test = modifiers.take(|word| -> Option<fn(f64, bool) -> bool> {
        Some(match word {
            "finite" => |value, _| value.is_finite(),
            "infinite" => |value, _| value.is_infinite(),
            "number" => |value, _| !value.is_nan(),
            "notanumber" => |value, _| value.is_nan(),
            "normal" => |value, tiny| value.is_finite() && !tiny,
            "subnormal" => |_, tiny| tiny,
            _ => return None,
        })
    });
    let test = test.ok_or("unsupported class")?;
    Ok(scalar(move |bits, _, _| {
        let value = format.decode(bits);
        test(value, value != 0.0 && format.flush(value) == 0.0).into()
    }))
}
