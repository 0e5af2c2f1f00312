//! How types, constants and operations are spelt in CUDA C++.

use crate::ir::DType;
use crate::kernel::{Binary, Node, NodeId, Scalar, Ty, Unary};

/// The type of an element in memory.
pub(in super::super) fn element(dtype: DType) -> &'static str {
    match dtype {
        DType::Fp16 => "f16",
        DType::Bf16 => "bf16",
        DType::Fp32 => "float",
        DType::Fp64 => "double",
        DType::Int32 => "int",
        DType::Int64 => "i64",
        DType::Uint8 => "u8",
        DType::Bool => "flag",
    }
}

pub(super) fn value_type(ty: Ty) -> &'static str {
    match ty {
        Ty::Bool => "bool",
        Ty::Int => "i64",
        Ty::F32 => "float",
        Ty::F64 => "double",
    }
}

/// 32-bit arithmetic is much cheaper. The spare bit lets an index run a little past its end.
pub(super) fn index_type(largest: usize) -> &'static str {
    if largest < 1 << 31 { "u32" } else { "u64" }
}

/// Floats go by their bits, which is exact and covers infinities and NaN.
pub(super) fn constant(value: Scalar) -> String {
    let bits = value.bits();
    match value {
        Scalar::Bool(value) => value.to_string(),
        Scalar::Int(value) if value >= 0 => format!("{value}ll"),
        Scalar::Int(value) => format!("(i64){bits:#x}ull /* {value} */"),
        Scalar::F32(value) => format!("__uint_as_float({bits:#x}u) /* {value:?} */"),
        Scalar::F64(value) => format!("__longlong_as_double({bits:#x}ull) /* {value:?} */"),
    }
}

/// A node that depends on nothing but its operands, which have these names.
pub(super) fn operation(node: &Node, name: impl Fn(NodeId) -> String) -> String {
    match *node {
        Node::Const(value) => constant(value),
        Node::Unary(op, a) => unary(op, &name(a)),
        Node::Binary(op, a, b) => binary(op, &name(a), &name(b)),
        Node::Select(test, yes, no) => format!("{} ? {} : {}", name(test), name(yes), name(no)),
        Node::Convert(ty, a) => convert(ty, &name(a)),
        Node::Round(dtype, a) => round(dtype, &name(a)),
        Node::Reduce(..) => unreachable!("an earlier pass computes each reduction"),
        Node::Load(_) | Node::Lookup { .. } | Node::Position(_) | Node::Random { .. } => {
            unreachable!("the caller knows the point")
        }
    }
}

fn unary(op: Unary, a: &str) -> String {
    let function = match op {
        Unary::Not => "!",
        Unary::Neg => "negate",
        Unary::Abs => "magnitude",
        Unary::Floor => "floor",
        Unary::Sqrt => "sqrt",
        Unary::Exp => "exp",
        Unary::Log => "log",
        Unary::Log1p => "log1p",
        Unary::Tanh => "tanh",
        Unary::Erf => "erf",
        Unary::Sin => "sin",
        Unary::Cos => "cos",
        Unary::Narrow(format) => return format!("{format}::round({a})"),
        Unary::Encode(format) => return format!("{format}::encode({a})"),
        Unary::Decode(format) => return format!("{format}::decode({a})"),
    };
    format!("{function}({a})")
}

fn binary(op: Binary, a: &str, b: &str) -> String {
    let call = |function| format!("{function}({a}, {b})");
    let infix = |operator| format!("{a} {operator} {b}");
    match op {
        Binary::Add => call("add"),
        Binary::Sub => call("subtract"),
        Binary::Mul => call("multiply"),
        Binary::Div => call("divide"),
        Binary::Max => call("maximum"),
        Binary::Min => call("minimum"),
        Binary::Pow => call("pow"),
        Binary::Eq => infix("=="),
        Binary::Ne => infix("!="),
        Binary::Lt => infix("<"),
        Binary::Le => infix("<="),
        Binary::And => infix("&&"),
        Binary::Or => infix("||"),
    }
}

fn convert(ty: Ty, a: &str) -> String {
    match ty {
        Ty::Bool => format!("{a} != 0"),
        Ty::Int => format!("to_integer({a})"),
        Ty::F32 | Ty::F64 => format!("({}){a}", value_type(ty)),
    }
}

pub(super) fn round(dtype: DType, a: &str) -> String {
    if dtype.rounds_on_store() { format!("widen(narrow<{}>({a}))", element(dtype)) } else { a.to_owned() }
}
