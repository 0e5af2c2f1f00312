//! `Attention` and `RotaryEmbedding`, spelled out.

use super::{Node, Rule, one};
use crate::formats::import::Outcome;
use crate::formats::import::graph::Graph;
use crate::formats::import::size::{Size, replaced};
use crate::formats::import::value::Value;
use crate::ir::DType;

const ATTENTION_ATTRS: &str =
    "is_causal kv_num_heads q_num_heads qk_matmul_output_mode scale softcap softmax_precision";
const SWAP_HEADS: [usize; 4] = [0, 2, 1, 3];

pub(super) const RULES: &[Rule] = &[
    one("Attention", ATTENTION_ATTRS, attention),
    one("RotaryEmbedding", "interleaved num_heads rotary_embedding_dim", rotary),
];

/// `[batch, heads, positions, width]`, also from `[batch, positions, heads * width]`.
fn split_heads(graph: &mut Graph, x: &Value, heads: i64) -> Outcome<Value> {
    match x.rank() {
        4 => Ok(x.clone()),
        3 if heads > 0 => {
            let split = graph
                .reshape(x, &replaced(&x.shape, 2, &[heads.into(), (x.fixed_size(2)? / heads).into()]))?;
            graph.transpose(&split, &SWAP_HEADS)
        }
        _ => Err(format!("`{}` needs 4 axes, or 3 and a number of heads", x.name)),
    }
}

/// The inverse of [`split_heads`] for the node's first input.
fn join_heads(graph: &mut Graph, node: &Node, x: &Value) -> Outcome<Value> {
    if node.input(0)?.rank() == 4 {
        return Ok(x.clone());
    }
    let moved = graph.transpose(x, &SWAP_HEADS)?;
    graph.reshape(&moved, &[moved.shape[0], moved.shape[1], Size::product(&moved.shape[2..])?])
}

/// Repeats each head of keys or values for the query heads that share it.
fn share_heads(graph: &mut Graph, x: &Value, heads: i64) -> Outcome<Value> {
    let own = x.fixed_size(1)?;
    if own == heads {
        return Ok(x.clone());
    }
    let single = graph.unsqueeze(x, 2)?;
    let copies = graph.expand(&single, &replaced(&single.shape, 2, &[(heads / own.max(1)).into()]))?;
    graph.reshape(&copies, &replaced(&x.shape, 1, &[heads.into()]))
}

fn attention(graph: &mut Graph, node: &Node) -> Outcome<Value> {
    if node.inputs.iter().skip(4).any(Option::is_some) || node.float("softcap", 0.0) != 0.0 {
        return Err("halfpass does not translate a cache of past keys, or `softcap`".to_owned());
    }
    let queries = split_heads(graph, node.input(0)?, node.int("q_num_heads", 0))?;
    let mut shared = |position: usize| {
        let split = split_heads(graph, node.input(position)?, node.int("kv_num_heads", 0))?;
        share_heads(graph, &split, queries.fixed_size(1)?)
    };
    let (keys, values) = (shared(1)?, shared(2)?);
    let scale = node.float("scale", 1.0 / (queries.fixed_size(3)? as f32).sqrt());
    let queries = graph.affine(&queries, scale, 0.0)?;
    let mut scores = graph.matmul(&queries, &keys, true)?;
    let hidden = graph.number(scores.dtype, f64::NEG_INFINITY)?;
    match node.optional(3) {
        Some(mask) if mask.shape.last() != scores.shape.last() => {
            return Err("halfpass does not translate a mask that is shorter than the keys".to_owned());
        }
        Some(mask) if mask.dtype == DType::Bool => scores = graph.select(mask, &scores, &hidden)?,
        Some(mask) => scores = graph.add(&scores, mask)?,
        None => {}
    }
    if node.flag("is_causal") {
        let rows = graph.range(Size::ZERO, scores.shape[2], 1)?;
        let (rows, columns) = (graph.unsqueeze(&rows, 1)?, graph.range(Size::ZERO, scores.shape[3], 1)?);
        let visible = graph.binary("less_equal", &columns, &rows)?;
        scores = graph.select(&visible, &scores, &hidden)?;
    }
    let weights = if node.optional(3).is_some() {
        masked_softmax(graph, &scores)?
    } else {
        graph.unary("softmax", &scores)?
    };
    let mixed = graph.matmul(&weights, &values, false)?;
    join_heads(graph, node, &mixed)
}

/// A row that sees no key gives zeros, and no NaN in either pass.
fn masked_softmax(graph: &mut Graph, scores: &Value) -> Outcome<Value> {
    let is_hidden = graph.with_number("equal", scores, f64::NEG_INFINITY)?;
    let is_blind = graph.reduce("reduce_all", &is_hidden, &[3], true)?;
    let zero = graph.number(scores.dtype, 0.0)?;
    let finite = graph.select(&is_blind, &zero, scores)?;
    let weights = graph.unary("softmax", &finite)?;
    graph.select(&is_blind, &zero, &weights)
}

fn rotary(graph: &mut Graph, node: &Node) -> Outcome<Value> {
    let x = split_heads(graph, node.input(0)?, node.int("num_heads", 0))?;
    let width = x.fixed_size(3)?;
    let rotated = Some(node.int("rotary_embedding_dim", 0)).filter(|&count| count != 0).unwrap_or(width);
    if !(2..=width).contains(&rotated) || rotated % 2 == 1 {
        return Err(format!("it cannot rotate {rotated} of {width} cells in pairs"));
    }
    let half = Size::from(rotated / 2);
    let mut table = |position: usize| {
        let mut table = node.input(position)?.clone();
        if let Some(places) = node.optional(3).filter(|_| table.rank() == 2) {
            table = graph.gather(&table, 0, places)?;
        }
        if table.rank() != 3 {
            return Err("its tables need a row for each position".to_owned());
        }
        graph.unsqueeze(&table, 1)
    };
    let (cos, sin) = (table(1)?, table(2)?);
    // The two cells of a pair lie side by side, or half the rotated width apart.
    let (pairs, axis) = if node.flag("interleaved") { ([half, 2.into()], 4) } else { ([2.into(), half], 3) };
    let turning = graph.slice(&x, 3, Size::ZERO, rotated.into())?;
    let paired = graph.reshape(&turning, &replaced(&x.shape, 3, &pairs))?;
    let (first, second) = (graph.cell(&paired, axis, Size::ZERO)?, graph.cell(&paired, axis, Size::ONE)?);
    let mut mix = |kind: &str, own: &Value, other: &Value| {
        let (kept, taken) = (graph.mul(own, &cos)?, graph.mul(other, &sin)?);
        let mixed = graph.binary(kind, &kept, &taken)?;
        graph.unsqueeze(&mixed, axis)
    };
    let turned = [mix("elementwise_sub", &first, &second)?, mix("elementwise_add", &second, &first)?];
    let turned = graph.concat(&turned, axis)?;
    let mut parts = vec![graph.reshape(&turned, &turning.shape)?];
    if rotated < width {
        parts.push(graph.slice(&x, 3, rotated.into(), (width - rotated).into())?);
    }
    let whole = graph.concat(&parts, 3)?;
    join_heads(graph, node, &whole)
}
