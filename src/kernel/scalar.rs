//! The values inside a loop, and the definition of every operation on them.

use std::hash::{Hash, Hasher};

use super::{Binary, Reduce, Unary};
use crate::ir::DType;

/// The type that a loop computes in.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) enum Ty {
    Bool,
    /// 64 bits, wrapping.
    Int,
    F32,
    F64,
}

impl Ty {
    /// What an element of `dtype` is loaded as.
    pub fn of(dtype: DType) -> Self {
        match dtype {
            DType::Bool => Self::Bool,
            DType::Uint8 | DType::Int32 | DType::Int64 => Self::Int,
            DType::Fp16 | DType::Bf16 | DType::Fp32 => Self::F32,
            DType::Fp64 => Self::F64,
        }
    }
}

/// Equal only if the bits are, so that nodes can be hashed.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Scalar {
    Bool(bool),
    Int(i64),
    F32(f32),
    F64(f64),
}

impl Scalar {
    pub fn ty(self) -> Ty {
        match self {
            Self::Bool(_) => Ty::Bool,
            Self::Int(_) => Ty::Int,
            Self::F32(_) => Ty::F32,
            Self::F64(_) => Ty::F64,
        }
    }

    pub fn bits(self) -> u64 {
        match self {
            Self::Bool(value) => value.into(),
            Self::Int(value) => value as u64,
            Self::F32(value) => value.to_bits().into(),
            Self::F64(value) => value.to_bits(),
        }
    }

    pub fn to_f64(self) -> f64 {
        match self {
            Self::Bool(value) => value.into(),
            Self::Int(value) => value as f64,
            Self::F32(value) => value.into(),
            Self::F64(value) => value,
        }
    }

    /// Floats truncate and saturate, and NaN gives 0.
    pub fn to_int(self) -> i64 {
        if let Self::Int(value) = self { value } else { self.to_f64() as i64 }
    }

    /// Anything but zero is true, NaN too.
    pub fn is_true(self) -> bool {
        self.to_f64() != 0.0
    }

    pub fn convert(self, ty: Ty) -> Self {
        match (self, ty) {
            (_, Ty::Bool) => Self::Bool(self.is_true()),
            (_, Ty::Int) => Self::Int(self.to_int()),
            (Self::Int(value), Ty::F32) => Self::F32(value as f32),
            (_, Ty::F32) => Self::F32(self.to_f64() as f32),
            (_, Ty::F64) => Self::F64(self.to_f64()),
        }
    }

    /// Halves round to nearest even and overflow to infinity; narrow integers wrap.
    pub fn round(self, dtype: DType) -> Self {
        match dtype {
            DType::Fp16 | DType::Bf16 => Self::F32(dtype.round(self.to_f64()) as f32),
            DType::Int32 => Self::Int((self.to_int() as i32).into()),
            DType::Uint8 => Self::Int((self.to_int() as u8).into()),
            DType::Fp32 | DType::Fp64 | DType::Int64 | DType::Bool => self,
        }
    }

    pub fn unary(self, op: Unary) -> Self {
        let x = self.to_f64();
        let result = match (op, self) {
            (Unary::Not, _) => return Self::Bool(!self.is_true()),
            (Unary::Neg, Self::Int(value)) => return Self::Int(value.wrapping_neg()),
            (Unary::Abs, Self::Int(value)) => return Self::Int(value.wrapping_abs()),
            (Unary::Neg, _) => -x,
            (Unary::Abs, _) => x.abs(),
            (Unary::Floor, _) => x.floor(),
            (Unary::Sqrt, _) => x.sqrt(),
            (Unary::Exp, _) => x.exp(),
            (Unary::Log, _) => x.ln(),
            (Unary::Log1p, _) => x.ln_1p(),
            (Unary::Tanh, _) => x.tanh(),
            (Unary::Erf, _) => libm::erf(x),
            (Unary::Sin, _) => x.sin(),
            (Unary::Cos, _) => x.cos(),
            (Unary::Narrow(format), _) => format.round(x as f32).into(),
            (Unary::Encode(format), _) => format.encode(x as f32).into(),
            (Unary::Decode(format), _) => format.decode(x as u8).into(),
        };
        Self::F64(result).convert(self.ty())
    }

    /// `Max` and `Min` pass a NaN on, so that it is noticed. Integer division truncates, and by 0 gives 0.
    pub fn binary(self, op: Binary, other: Self) -> Self {
        let (x, y) = (self.to_f64(), other.to_f64());
        let integers = self.ty() == Ty::Int;
        let (i, j) = (self.to_int(), other.to_int());
        let order = if integers { Some(i.cmp(&j)) } else { x.partial_cmp(&y) };
        let number = |int: i64, float: f64| {
            if integers { Self::Int(int) } else { Self::F64(float).convert(self.ty()) }
        };
        match op {
            Binary::Add => number(i.wrapping_add(j), x + y),
            Binary::Sub => number(i.wrapping_sub(j), x - y),
            Binary::Mul => number(i.wrapping_mul(j), x * y),
            Binary::Div => number(if j == 0 { 0 } else { i.wrapping_div(j) }, x / y),
            Binary::Max => number(i.max(j), if x > y || x.is_nan() { x } else { y }),
            Binary::Min => number(i.min(j), if x < y || x.is_nan() { x } else { y }),
            Binary::Pow => Self::F64(x.powf(y)).convert(self.ty()),
            Binary::Eq => Self::Bool(order.is_some_and(|order| order.is_eq())),
            Binary::Ne => Self::Bool(order.is_none_or(|order| order.is_ne())),
            Binary::Lt => Self::Bool(order.is_some_and(|order| order.is_lt())),
            Binary::Le => Self::Bool(order.is_some_and(|order| order.is_le())),
            Binary::And => Self::Bool(self.is_true() && other.is_true()),
            Binary::Or => Self::Bool(self.is_true() || other.is_true()),
        }
    }
}

impl PartialEq for Scalar {
    fn eq(&self, other: &Self) -> bool {
        (self.ty(), self.bits()) == (other.ty(), other.bits())
    }
}

impl Eq for Scalar {}

impl Hash for Scalar {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.ty(), self.bits()).hash(state);
    }
}

impl Reduce {
    /// The operation that joins two partial results.
    pub fn binary(self) -> Binary {
        match self {
            Self::Sum => Binary::Add,
            Self::Max => Binary::Max,
            Self::Min => Binary::Min,
        }
    }

    /// The result for an empty row.
    pub fn identity(self, ty: Ty) -> Scalar {
        let value = match self {
            Self::Sum => 0.0,
            Self::Max => f64::NEG_INFINITY,
            Self::Min => f64::INFINITY,
        };
        Scalar::F64(value).convert(ty)
    }
}

/// The finaliser of SplitMix64: every bit of the input affects every bit of the result.
pub(crate) fn mix64(value: u64) -> u64 {
    let value = (value ^ (value >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ (value >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ (value >> 31)
}

/// Joins a key with a number, such as a seed with a step, into a new key.
pub(crate) fn derive_key(key: u64, number: u64) -> u64 {
    mix64(key.wrapping_add(number.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15)))
}

/// A uniform number in `[0, 1)` that depends on nothing but its arguments, on every device.
///
/// The work per position is 32-bit, which vector units and GPUs do quickly.
pub(crate) fn random(key: i64, stream: u32, position: u64) -> f32 {
    let key = derive_key(key as u64, stream.into());
    let first = mix32((position as u32).wrapping_add(key as u32));
    let second = mix32(first ^ ((key >> 32) as u32).wrapping_add((position >> 32) as u32));
    (second >> 8) as f32 / (1 << 24) as f32
}

/// The finaliser of MurmurHash3.
#[inline(always)]
pub(crate) fn mix32(value: u32) -> u32 {
    let value = (value ^ (value >> 16)).wrapping_mul(0x85eb_ca6b);
    let value = (value ^ (value >> 13)).wrapping_mul(0xc2b2_ae35);
    value ^ (value >> 16)
}
