//! Multi-head self-attention.

use super::draft::{binary, int, unary};
use super::{Draft, Value};
use crate::ir::{DType, Op};
use crate::ops::OpResult;

/// Added to a hidden position's score. Its exponential is 0, and fp16 holds it.
const HIDDEN: f32 = -1e4;

impl Value<'_> {
    /// Self-attention over a `[batch, length, width]` value. It has the linear layers `NAME.query`,
    /// `NAME.key`, `NAME.value` and `NAME.out`.
    pub fn attention(self, name: &str, heads: usize) -> Self {
        self.then(&format!("attention `{name}`"), |draft, x| draft.attention(name, x, int(heads)?, false))
    }

    /// As [`Self::attention`], but no position sees a later one. The length must be fixed.
    pub fn causal_attention(self, name: &str, heads: usize) -> Self {
        self.then(&format!("attention `{name}`"), |draft, x| draft.attention(name, x, int(heads)?, true))
    }
}

impl Draft {
    fn attention(&mut self, name: &str, x: &str, heads: i32, causal: bool) -> OpResult<String> {
        let (ty, width) = (self.floating(x)?, int(self.fixed_size(x, -1)?)?);
        if ty.shape.len() != 3 || width.checked_rem(heads) != Some(0) {
            return Err(format!(
                "`{x}` is {ty}, but must be [batch, length, width] with a width that {heads} heads divide"
            ));
        }
        let part = |suffix: &str| format!("{name}.{suffix}");
        let swap_heads = |x: &str| unary("transpose2", x).attr("axis", vec![0, 2, 1, 3]);
        let mut project = |layer: String| {
            let flat = self.linear(&layer, x, width.into())?;
            let split = unary("reshape2", &flat).attr("shape", vec![0, 0, heads, width / heads]);
            let split = self.compute(&format!("{layer}.split"), split)?;
            self.compute(&format!("{layer}.heads"), swap_heads(&split))
        };
        let (query, key, value) = (project(part("query"))?, project(part("key"))?, project(part("value"))?);

        // Scaling comes before the product, which could otherwise overflow fp16.
        let factor = f64::from(width / heads).sqrt().recip() as f32;
        let query = self.compute(&part("query.scaled"), unary("scale", &query).attr("scale", factor))?;
        let mut scores =
            self.compute(&part("scores"), binary("matmul_v2", &query, &key).attr("trans_y", true))?;
        if causal {
            let mask = self.causal_mask(&part("mask"), int(self.fixed_size(x, 1)?)?, ty.dtype)?;
            scores = self.compute(&part("masked"), binary("elementwise_add", &scores, &mask))?;
        }
        let shares = self.compute(&part("shares"), unary("softmax", &scores))?;
        let mixed = self.compute(&part("mixed"), binary("matmul_v2", &shares, &value))?;
        let rows = self.compute(&part("rows"), swap_heads(&mixed))?;
        let joined =
            self.compute(&part("joined"), unary("reshape2", &rows).attr("shape", vec![0, 0, width]))?;
        self.linear(&part("out"), &joined, width.into())
    }

    /// Compares positions at run time, so that the program lists `length` numbers and not their square.
    fn causal_mask(&mut self, stem: &str, length: i32, dtype: DType) -> OpResult<String> {
        let positions = Op::new("assign_value").attr("shape", vec![length]).attr("dtype", DType::Int32);
        let keys = positions.attr("int32_values", Vec::from_iter(0..length));
        let keys = self.compute(&format!("{stem}.keys"), keys)?;
        let queries = unary("reshape2", &keys).attr("shape", vec![length, 1]);
        let queries = self.compute(&format!("{stem}.queries"), queries)?;
        let later = self.compute(&format!("{stem}.later"), binary("less_than", &queries, &keys))?;
        let later = self.converted(&later, dtype)?;
        self.compute(stem, unary("scale", &later).attr("scale", HIDDEN))
    }
}
