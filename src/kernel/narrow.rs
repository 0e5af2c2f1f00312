//! Matmuls below 16 bits: the kernel of a device that has them, and what lowering tells of each.

use super::{Expr, Matmul, View};
use crate::ir::{Factor, NarrowFormat, Product};

/// `out[i, j]` is the sum over `k` of `a[i, k] * b[j, k]`, times both scales.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Fp8Matmul {
    /// The bytes of `a` and `b`: dense `[1, m, k]` and `[1, n, k]`.
    pub codes: [View; 2],
    pub formats: [NarrowFormat; 2],
    /// One fp32 each.
    pub scales: [View; 2],
    /// Dense `[1, m, n]`, in fp32 or a half type.
    pub out: View,
}

impl Fp8Matmul {
    /// Whether it can stand for this matmul: tensor cores want rows of whole 16-byte words.
    pub fn suits(matmul: &Matmul) -> bool {
        matmul.b.shape[0] == 1 && matmul.b.shape[1..].iter().all(|size| size % 16 == 0)
    }
}

/// A matmul whose operands were quantised, for an audit to look into.
#[derive(Debug)]
pub(crate) struct QuantisedProduct {
    pub product: Product,
    /// The operands before that, and the result after it.
    pub wide: Matmul,
    pub operands: [QuantisedOperand; 2],
}

#[derive(Debug)]
pub(crate) struct QuantisedOperand {
    pub factor: Factor,
    pub format: NarrowFormat,
    /// What is quantised. A loop over it that folds the axes `in_block` can compute the two expressions.
    pub blocks: View,
    pub in_block: [usize; 2],
    /// An element under its scale.
    pub scaled: Expr,
    /// That in the format.
    pub rounded: Expr,
}
