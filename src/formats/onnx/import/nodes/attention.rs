//! `Attention` and `RotaryEmbedding`, spelled out.

use super::{Node, Rule, many, one};
use crate::formats::import::Outcome;
use crate::formats::import::graph::Graph;
use crate::formats::import::size::{Size, replaced};
use crate::formats::import::value::Value;
use crate::formats::onnx::tensor::dtype_of;
use crate::ir::DType;

const ATTENTION_ATTRS: &str = "is_causal kv_num_heads left_window_size q_num_heads qk_matmul_output_mode \
 right_window_size scale softcap softmax_precision";
const SWAP_HEADS: [usize; 4] = [0, 2, 1, 3];

pub(super) const RULES: &[Rule] = &[
    many("Attention", ATTENTION_ATTRS, attention),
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

fn attention(graph: &mut Graph, node: &Node) -> Outcome<Vec<Value>> {
    let queries = split_heads(graph, node.input(0)?, node.int("q_num_heads", 0))?;
    let mut present = |position: usize| {
        let new = split_heads(graph, node.input(position)?, node.int("kv_num_heads", 0))?;
        match node.optional(position + 3) {
            Some(past) => graph.concat(&[past.clone(), new], 2),
            None => Ok(new),
        }
    };
    let (keys, values, heads) = (present(1)?, present(2)?, queries.fixed_size(1)?);
    let (shared_keys, shared_values) = (graph.share_heads(&keys, heads)?, graph.share_heads(&values, heads)?);
    let scale = node.float("scale", 1.0 / (queries.fixed_size(3)? as f32).sqrt());
    let queries = graph.affine(&queries, scale, 0.0)?;
    let scores = graph.matmul(&queries, &shared_keys, true)?;
    let capped = capped(graph, &scores, node.float("softcap", 0.0))?;
    let masked = masked(graph, node, &capped)?;
    let weights = weights(graph, node, &masked)?;
    let operand = graph.cast(&weights, values.dtype)?;
    let mixed = graph.matmul(&operand, &shared_values, false)?;
    let mixed = graph.cast(&mixed, queries.dtype)?;

    let mode = usize::try_from(node.int("qk_matmul_output_mode", 0)).ok();
    let stage = mode.and_then(|mode| [scores, capped, masked, weights].into_iter().nth(mode));
    Ok(vec![
        join_heads(graph, node, &mixed)?,
        keys,
        values,
        stage.ok_or("its `qk_matmul_output_mode` must be 0 to 3")?,
    ])
}

fn capped(graph: &mut Graph, scores: &Value, cap: f32) -> Outcome<Value> {
    if cap <= 0.0 {
        return Ok(scores.clone());
    }
    let shrunk = graph.affine(scores, cap.recip(), 0.0)?;
    let bounded = graph.unary("tanh", &shrunk)?;
    graph.affine(&bounded, cap, 0.0)
}

/// The scores with the mask applied, and minus infinity for each key that its query may not see.
fn masked(graph: &mut Graph, node: &Node, scores: &Value) -> Outcome<Value> {
    let (mut scores, mut conditions) =
        (scores.clone(), visible(graph, node, scores.shape[2], scores.shape[3])?);
    let hidden = graph.number(scores.dtype, f64::NEG_INFINITY)?;
    if let Some(mask) = node.optional(3) {
        let is_bool = mask.dtype == DType::Bool;
        let mut mask = if is_bool { mask.clone() } else { graph.cast(mask, scores.dtype)? };
        if mask.shape.last() != scores.shape.last() {
            let last = mask.axis(-1)?;
            let missing = (scores.fixed_size(3)? - mask.fixed_size(last)?).max(0);
            let filler = if is_bool { graph.number(DType::Bool, 0.0)? } else { hidden.clone() };
            let filler = graph.expand(&filler, &replaced(&mask.shape, last, &[missing.into()]))?;
            mask = graph.concat(&[mask, filler], last)?;
        }
        if is_bool {
            conditions.insert(0, mask);
        } else {
            scores = graph.add(&scores, &mask)?;
        }
    }
    conditions.iter().try_fold(scores, |scores, condition| graph.select(condition, &scores, &hidden))
}

/// What causality, windows and padding each ask of the places of a query and a key.
fn visible(graph: &mut Graph, node: &Node, queries: Size, keys: Size) -> Outcome<Vec<Value>> {
    let ahead = if node.flag("is_causal") { 0 } else { node.int("right_window_size", -1) };
    let behind = node.int("left_window_size", -1);
    if ahead < 0 && behind < 0 && node.optional(6).is_none() {
        return Ok(Vec::new());
    }
    let (columns, mut conditions) = (graph.range(Size::ZERO, keys, 1)?, Vec::new());
    // The queries are the last of the keys that a cache holds.
    let first = node.optional(4).and_then(|past| past.shape.get(2).copied()).unwrap_or(Size::ZERO);
    let rows = graph.range(first, queries, 1)?;
    let mut rows = graph.unsqueeze(&rows, 1)?;
    if let Some(lengths) = node.optional(6) {
        let (lengths, count) = (graph.along(lengths, 0, 4)?, graph.size(queries)?);
        conditions.push(graph.binary("less_than", &columns, &lengths)?);
        let first = graph.binary("elementwise_sub", &lengths, &count)?;
        rows = graph.add(&rows, &first)?;
    }
    for (reach, sign, kind) in [(ahead, 1, "less_equal"), (behind, -1, "greater_equal")] {
        let bound = match reach {
            ..0 => continue,
            0 => rows.clone(),
            _ => graph.with_number("elementwise_add", &rows, (sign * reach.min(1 << 40)) as f64)?,
        };
        conditions.push(graph.binary(kind, &columns, &bound)?);
    }
    Ok(conditions)
}

fn weights(graph: &mut Graph, node: &Node, scores: &Value) -> Outcome<Value> {
    // Softmax computes in fp32 whatever it is given.
    let precision = i32::try_from(node.int("softmax_precision", 0)).ok().and_then(dtype_of);
    let given = graph.cast(scores, precision.filter(|&it| it != DType::Fp32).unwrap_or(scores.dtype))?;
    let may_be_blind =
        node.optional(3).or(node.optional(6)).is_some() || node.int("left_window_size", -1) >= 0;
    let weights =
        if may_be_blind { graph.masked_softmax(&given, 3)? } else { graph.unary("softmax", &given)? };
    graph.cast(&weights, scores.dtype)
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
