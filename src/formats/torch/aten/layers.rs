//! Matrix products, attention and recurrent layers.

use super::arithmetic::scaled;
use super::creation::{counting, dropout, spread};
use super::{Call, Rule, apply, many, one};
use crate::formats::import::Outcome;
use crate::formats::import::graph::Graph;
use crate::formats::import::size::Size;
use crate::formats::import::value::{Contents, Value};
use crate::ir::{DType, Op, Var, VarKind};

pub(super) const RULES: &[Rule] = &[
    one("mm bmm", |graph, call| graph.matmul(call.x()?, call.tensor("mat2")?, false)),
    one("matmul", |graph, call| graph.matmul(call.x()?, call.tensor("other")?, false)),
    one("linear", |graph, call| {
        let weight = call.tensor("weight")?;
        let product = graph.matmul(call.x()?, weight, weight.rank() > 1)?;
        call.optional("bias").map_or(Ok(product.clone()), |bias| graph.add(&product, bias))
    }),
    one("addmm", |graph, call| add_product(graph, call, ["mat1", "mat2"])),
    one("baddbmm", |graph, call| add_product(graph, call, ["batch1", "batch2"])),
    one("scaled_dot_product_attention", attention),
    many("lstm.input gru.input rnn_tanh.input rnn_relu.input", recurrent),
];

fn add_product(graph: &mut Graph, call: &Call, [left, right]: [&str; 2]) -> Outcome<Value> {
    let product = graph.matmul(call.tensor(left)?, call.tensor(right)?, false)?;
    let (product, term) = (scaled(graph, &product, call.float("alpha")?)?, call.x()?);
    match call.float("beta")? {
        0.0 => Ok(product),
        beta => scaled(graph, term, beta).and_then(|term| graph.add(&product, &term)),
    }
}

/// Spelt as ONNX's `Attention` is: scaled queries, scores, masks, softmax, dropout, and the product with the values.
fn attention(graph: &mut Graph, call: &Call) -> Outcome<Value> {
    let (queries, mut keys, mut values) =
        (call.x()?, call.tensor("key")?.clone(), call.tensor("value")?.clone());
    if call.flag("enable_gqa") {
        let heads = queries.fixed_size(queries.axis(-3)?)?;
        (keys, values) = (graph.share_heads(&keys, heads)?, graph.share_heads(&values, heads)?);
    }
    let width = queries.fixed_size(queries.axis(-1)?)?;
    let queries = scaled(graph, queries, call.float_or("scale", (width as f64).sqrt().recip())?)?;
    let mut scores = graph.matmul(&queries, &keys, true)?;
    let (hidden, last) = (graph.number(scores.dtype, f64::NEG_INFINITY)?, scores.axis(-1)?);
    match call.optional("attn_mask") {
        Some(mask) if mask.dtype == DType::Bool => scores = graph.select(mask, &scores, &hidden)?,
        Some(mask) => scores = graph.cast(mask, scores.dtype).and_then(|mask| graph.add(&scores, &mask))?,
        None => {}
    }
    if call.flag("is_causal") {
        let rows =
            counting(graph, 0, scores.fixed_size(last - 1)?, 1).and_then(|rows| graph.unsqueeze(&rows, 1))?;
        let columns = counting(graph, 0, scores.fixed_size(last)?, 1)?;
        let is_past = graph.binary("less_equal", &columns, &rows)?;
        scores = graph.select(&is_past, &scores, &hidden)?;
    }
    let mut weights = if call.has("attn_mask") {
        graph.masked_softmax(&scores, last)?
    } else {
        graph.unary("softmax", &scores)?
    };
    let chance = call.float("dropout_p")?;
    if chance > 0.0 {
        weights = apply(graph, dropout(Op::new("dropout").attr("dropout_prob", chance as f32)), &weights)?;
    }
    graph.matmul(&weights, &values, false)
}

fn recurrent(graph: &mut Graph, call: &Call) -> Outcome<Vec<Value>> {
    let order = if call.flag("batch_first") { [1, 0, 2] } else { [0, 1, 2] };
    let x = graph.transpose(call.x()?, &order)?;
    let states = call.tensors("hx").or_else(|_| call.tensor("hx").map(|only| vec![only]))?;
    let (layers, is_twofold, given) =
        (call.int("num_layers")?, call.flag("bidirectional"), call.tensors("params")?);
    let each = if call.flag("has_biases") { 4 } else { 2 };
    if given.len() as i64 != each as i64 * layers * (1 + i64::from(is_twofold)) || states.is_empty() {
        return Err("halfpass does not translate `proj_size`; use a `Linear` after the layer".to_owned());
    }
    // The op takes all matrices, and then all biases.
    let mut weights = Vec::from_iter(given.chunks(each).flat_map(|sweep| &sweep[..2]).map(|&it| it.clone()));
    for sweep in given.chunks(each) {
        let zero = graph.number(x.dtype, 0.0)?;
        for place in [2, 3] {
            let zeros = || spread(graph, &zero, &sweep[0].shape[..1]);
            weights.push(sweep.get(place).map_or_else(zeros, |&bias| Ok(bias.clone()))?);
        }
    }
    let (chance, trains) = (call.float("dropout")?, call.flag("train"));
    let hidden = states[0].shape.last().map_or(0, |size: &Size| size.base);
    let mut op = Op::new("rnn").attr("mode", call.name().to_uppercase().as_str()).attr("num_layers", layers);
    op = op.attr("input_size", x.fixed_size(2)?).attr("hidden_size", hidden).attr("is_bidirec", is_twofold);
    op = op.attr("dropout_prob", if trains { chance as f32 } else { 0.0 });
    let last = Vec::from_iter(
        states.iter().map(|&state| Value { name: graph.fresh("state"), ..computed_like(state) }),
    );
    for state in &last {
        graph.program.main.declare(Var::new(&state.name, VarKind::Temp, state.ty()));
        op = op.output("State", &state.name);
    }
    let mut inputs = vec![("Input", &x)];
    inputs.extend(
        states.iter().map(|&state| ("PreState", state)).chain(weights.iter().map(|it| ("WeightList", it))),
    );
    let out = graph.emit(op, &inputs)?;
    Ok([vec![graph.transpose(&out, &order)?], last].concat())
}

pub(super) fn computed_like(model: &Value) -> Value {
    Value { contents: Contents::Computed, ..model.clone() }
}
