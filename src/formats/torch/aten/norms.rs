//! Normalisation.

use super::creation::spread;
use super::layers::computed_like;
use super::{Call, Rule, many, one};
use crate::formats::import::Outcome;
use crate::formats::import::graph::Graph;
use crate::formats::import::size::Size;
use crate::formats::import::value::Value;
use crate::ir::{DType, Op, Var, VarKind};

pub(super) const RULES: &[Rule] = &[
    one("native_layer_norm", |graph, call| {
        let x = call.x()?;
        let first = x.rank().saturating_sub(call.ints("normalized_shape")?.len());
        let op = Op::new("layer_norm").attr("begin_norm_axis", first as i64);
        // The op needs an axis before those that it normalises.
        let rows = if first == 0 { graph.unsqueeze(x, 0)? } else { x.clone() };
        let op = if first == 0 { op.attr("begin_norm_axis", 1) } else { op };
        normalise(graph, call, op, &rows, x.dtype, &[]).and_then(|result| graph.reshape(&result, &x.shape))
    }),
    one("native_group_norm", |graph, call| {
        // They repeat the shape.
        call.ignore(&["N", "C", "HxW"]);
        let x = call.x()?;
        let planes =
            graph.reshape(x, &[&x.shape[..2], &[Size::product(&x.shape[2..])?, Size::ONE]].concat())?;
        let op = Op::new("group_norm").attr("groups", call.int("group")?);
        let image = if x.rank() == 4 { x } else { &planes };
        normalise(graph, call, op, image, x.dtype, &[]).and_then(|result| graph.reshape(&result, &x.shape))
    }),
    many(
        "_native_batch_norm_legit_functional _native_batch_norm_legit_no_training _native_batch_norm_legit.no_stats \
         _native_batch_norm_legit native_batch_norm",
        batch_norm,
    ),
];

/// `dtype` is the one in which the op takes its scale and bias.
fn normalise(
    graph: &mut Graph,
    call: &Call,
    op: Op,
    x: &Value,
    dtype: DType,
    more: &[(&str, &Value)],
) -> Outcome<Value> {
    let mut own = Vec::new();
    for (slot, given) in [("Scale", call.optional("weight")), ("Bias", call.optional("bias"))] {
        if let Some(given) = given {
            let flat = graph.reshape(given, &[Size::product(&given.shape)?])?;
            own.push((slot, graph.cast(&flat, dtype)?));
        }
    }
    let inputs = [("X", x)].into_iter().chain(own.iter().map(|(slot, value)| (*slot, value)));
    graph.emit(
        op.attr("epsilon", call.float("eps")? as f32),
        &Vec::from_iter(inputs.chain(more.iter().copied())),
    )
}

/// The functional form also gives the new running statistics, as its fourth and fifth results.
fn batch_norm(graph: &mut Graph, call: &Call) -> Outcome<Vec<Value>> {
    let (x, trains) = (call.x()?, call.flag("training"));
    let (wide, channels) = (x.dtype.widened(), [Size::from(x.fixed_size(1)?)]);
    if trains && Size::product(&x.shape)? == channels[0] {
        return Err("it needs more than one value a channel to train; drop the last batch".to_owned());
    }
    let mut statistic = |name: &str, usual: f64| match call.optional(name) {
        Some(running) => graph.cast(running, wide),
        None => graph.number(wide, usual).and_then(|number| spread(graph, &number, &channels)),
    };
    let (mean, variance) = (statistic("running_mean", 0.0)?, statistic("running_var", 1.0)?);
    let mut op = Op::new("batch_norm").attr("momentum", (1.0 - call.float("momentum")?) as f32);
    op = if trains { op.attr("unbiased", true) } else { op.attr("use_global_stats", true) };
    let mut moved = Vec::new();
    for (slot, old) in [("MeanOut", &mean), ("VarianceOut", &variance)] {
        let new = Value { name: graph.fresh(&slot.to_lowercase()), ..computed_like(old) };
        graph
            .program
            .main
            .declare(Var { stop_gradient: true, ..Var::new(&new.name, VarKind::Temp, new.ty()) });
        op = op.output(slot, &new.name);
        moved.push(new);
    }
    let mut results = vec![normalise(graph, call, op, x, wide, &[("Mean", &mean), ("Variance", &variance)])?];
    if call.name().ends_with("functional") {
        // What it saves for its gradient has no other reader.
        let left_out = Value { name: String::new(), ..mean };
        results.extend([left_out.clone(), left_out]);
        for new in &moved {
            results.push(graph.cast(new, call.dtype_of(results.len())?)?);
        }
    }
    Ok(results)
}
