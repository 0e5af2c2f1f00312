//! The syntax of PTX. Names borrow from the module's text.

mod lex;
mod parse;

pub use parse::parse;

use crate::float::Format;

#[derive(Default)]
pub struct Source<'a> {
    pub target: u32,
    pub variables: Vec<Variable<'a>>,
    pub functions: Vec<Function<'a>>,
}

pub struct Function<'a> {
    pub name: &'a str,
    pub is_kernel: bool,
    pub results: Vec<Variable<'a>>,
    pub parameters: Vec<Variable<'a>>,
    pub max_threads: Option<u32>,
    /// The one shape of block that the kernel accepts.
    pub required_block: Option<[u32; 3]>,
    pub body: Vec<Statement<'a>>,
}

pub struct Variable<'a> {
    pub name: &'a str,
    pub space: Space,
    pub element: Type,
    pub align: usize,
    /// Zero for an array of unknown size, which is dynamic shared memory.
    pub bytes: usize,
    pub initialiser: Vec<Operand<'a>>,
}

pub enum Statement<'a> {
    Block(Vec<Statement<'a>>),
    Register(&'a str, Type),
    /// `%r<4>` declares `%r0` to `%r3`.
    Registers(&'a str, u64, Type),
    Variable(Variable<'a>),
    Label(&'a str),
    BranchTargets(&'a str, Vec<Operand<'a>>),
    Instruction(Instruction<'a>),
}

pub struct Instruction<'a> {
    pub guard: Option<Operand<'a>>,
    pub opcode: &'a str,
    pub operands: Vec<Operand<'a>>,
    pub text: &'a str,
}

#[derive(Debug)]
pub enum Operand<'a> {
    /// A register, label or variable, and a byte offset.
    Name(&'a str, i64),
    Not(&'a str),
    Integer(i64),
    Float(Format, u64),
    /// `a|b`, two destinations.
    Pair(Box<[Operand<'a>; 2]>),
    Address(Box<Operand<'a>>),
    List(Vec<Operand<'a>>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Space {
    Generic,
    /// Also holds `.const` variables.
    Global,
    Shared,
    Local,
    Param,
}

impl Space {
    pub fn named(name: &str) -> Option<Self> {
        Some(match name {
            "global" | "const" => Self::Global,
            "shared" | "shared::cta" => Self::Shared,
            "local" => Self::Local,
            "param" | "param::entry" | "param::func" => Self::Param,
            _ => return None,
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Type {
    Predicate,
    /// Both `.u` and `.b` types, by their width in bits.
    Unsigned(u32),
    Signed(u32),
    Float(Format),
    /// Two 16-bit numbers in one register.
    Packed(Format),
}

impl Type {
    pub fn named(name: &str) -> Option<Self> {
        Some(match name {
            "pred" => Self::Predicate,
            "f16" => Self::Float(Format::F16),
            "bf16" => Self::Float(Format::Bf16),
            "f32" => Self::Float(Format::F32),
            "f64" => Self::Float(Format::F64),
            "f16x2" => Self::Packed(Format::F16),
            "bf16x2" => Self::Packed(Format::Bf16),
            _ => match name.split_at_checked(1)? {
                ("u" | "b", bits @ ("8" | "16" | "32" | "64")) => Self::Unsigned(bits.parse().ok()?),
                ("s", bits @ ("8" | "16" | "32" | "64")) => Self::Signed(bits.parse().ok()?),
                _ => return None,
            },
        })
    }

    pub fn bits(self) -> u32 {
        match self {
            Self::Predicate => 1,
            Self::Unsigned(bits) | Self::Signed(bits) => bits,
            Self::Float(format) => format.bytes() as u32 * 8,
            Self::Packed(_) => 32,
        }
    }

    pub fn bytes(self) -> usize {
        self.bits().div_ceil(8) as usize
    }

    pub fn is_signed(self) -> bool {
        matches!(self, Self::Signed(_))
    }

    pub fn is_float(self) -> bool {
        matches!(self, Self::Float(_) | Self::Packed(_))
    }

    /// Extends the low bits of a register, whose other bits mean nothing, to 64.
    #[inline(always)]
    pub fn extend(self, value: u64) -> u64 {
        let spare = 64 - self.bits();
        if self.is_signed() { ((value << spare) as i64 >> spare) as u64 } else { value << spare >> spare }
    }

    /// The integer that a register of this type holds.
    #[inline(always)]
    pub fn integer(self, value: u64) -> i128 {
        if self.is_signed() { (self.extend(value) as i64).into() } else { self.extend(value).into() }
    }

    pub fn saturate(self, value: i128) -> u64 {
        let limit = 1i128 << (self.bits() - u32::from(self.is_signed()));
        value.clamp(if self.is_signed() { -limit } else { 0 }, limit - 1) as u64
    }
}

impl Operand<'_> {
    /// The bits of a literal, when it is used as a value of type `ty`.
    pub fn literal(&self, ty: Type) -> Option<u64> {
        match (self, ty) {
            (&Self::Integer(value), Type::Predicate) => Some((value != 0).into()),
            (&Self::Integer(value), _) => Some(value as u64),
            (&Self::Float(from, bits), Type::Float(to)) if from != to => {
                Some(to.nearest_bits(from.decode(bits)))
            }
            (&Self::Float(_, bits), _) => Some(bits),
            _ => None,
        }
    }
}
