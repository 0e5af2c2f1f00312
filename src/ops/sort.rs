//! Ops that sort an axis, or take its largest or smallest elements.

pub(super) mod ranking;

use self::ranking::{Order, partition_point};
use super::index::{flat_positions, index_slot, scatter_add};
use super::position::along_axis;
use super::rules::{collapsed, merged, without};
use super::{Call, Gradient, Holds, Infer, OpDef, OpResult, Precision, Slot};
use crate::ir::{DType, TensorType};
use crate::kernel::{Expr, Reduce};

pub(super) fn defs() -> Vec<OpDef> {
    vec![
        ranking(
            "top_k_v2",
            "The `k` largest or smallest along `axis`, in order, and their places.",
            |cx, _| (if cx.flag("largest") { Order::Descending } else { Order::Ascending }, 0..cx.int("k")),
        )
        .attr("k", 1)
        .attr("axis", -1)
        .attr("largest", true)
        .attr("sorted", true),
        ranking("top_k", "`top_k_v2` for the largest along the last axis.", |cx, _| {
            (Order::Descending, 0..cx.int("k"))
        })
        .attr("k", 1),
        ranking("argsort", "Sorts along `axis`, and gives the place that each element had.", |cx, size| {
            (if cx.flag("descending") { Order::Descending } else { Order::Ascending }, 0..size)
        })
        .attr("axis", -1)
        .attr("descending", false)
        .tolerates("stable"),
        ranking("kthvalue", "The `k`th smallest along `axis`, and its place.", |cx, _| {
            (Order::Ascending, cx.int("k").saturating_sub(1)..cx.int("k"))
        })
        .attr("k", 1)
        .attr("axis", -1)
        .attr("keepdim", false),
        search_sorted(),
        accuracy(),
    ]
}

/// For an axis of some size: its order, and which ranks the op takes.
type Rule = fn(&Call, i64) -> (Order, std::ops::Range<i64>);

fn ranked_type(cx: &Infer, rule: Rule) -> OpResult<TensorType> {
    let mut out = cx.input("X")?.clone();
    let has = |attr| cx.def.default_attr(attr).is_some();
    let axis = if has("axis") { cx.axis_of("X", "axis")? } else { out.shape.len().saturating_sub(1) };
    let size = out.shape.get(axis).copied().unwrap_or(1);
    let (_, ranks) = rule(cx, size);
    if has("k")
        && (ranks.start < 0
            || ranks.end < 0
            || (0..ranks.end).contains(&size)
            || out.shape.is_empty() && ranks.is_empty())
    {
        return Err(cx.about("X", &format!("`k` cannot be {}; give a count that the axis has", ranks.end)));
    }
    if let Some(size) = out.shape.get_mut(axis) {
        *size = ranks.end - ranks.start;
    }
    if has("keepdim") && !cx.flag("keepdim") {
        out.shape = without(&out.shape, &[axis]);
    }
    Ok(out)
}

fn ranking(name: &str, summary: &str, rule: Rule) -> OpDef {
    OpDef::new(name, summary)
        .exact("X")
        .input("X")
        .output("Out")
        .output(Slot::new("Indices").holds(Holds::Other).side())
        .shape_rule(move |cx| {
            let out = ranked_type(cx, rule)?;
            cx.set("Indices", out.with_dtype(DType::Int64));
            cx.set("Out", out);
            Ok(())
        })
        .lowering(move |cx| {
            let (x, axis) = along_axis(cx, "X")?;
            let (order, ranks) = rule(cx, x.shape[axis] as i64);
            let (start, end) = (ranks.start as usize, ranks.end as usize);
            let (others, last) = (without(&x.shape, &[axis]), x.rank() - 1);
            let rows = x.permuted(&Vec::from_iter((0..=last).filter(|&other| other != axis).chain([axis])));
            let rows = cx.emit.reshape(&rows, &[others.iter().product(), x.shape[axis]]);
            let places = order.first_places(cx.emit, &rows, end).sliced(1, start, end - start, 1);
            let places = cx.emit.reshape(&places, &[&others[..], &[end - start]].concat());
            let places = places.permuted(&Vec::from_iter((0..axis).chain([last]).chain(axis..last)));
            if let Some(out) = cx.output_as("Out", &places.shape, &places)? {
                cx.emit.map(&out, Expr::lookup(&x, axis, &places));
            }
            cx.set_reshaped("Indices", &places)
        })
        .gradient(put_back())
}

fn put_back() -> Gradient {
    Gradient::op(&["X", "Indices"], &["Out"], &["X"]).lowering(|cx| {
        let ((x, axis), places, grad) = (along_axis(cx, "X")?, cx.input("Indices")?, cx.input("Out@GRAD")?);
        let mut shape = collapsed(&x.shape, &[axis]);
        shape[axis] = if places.rank() == x.rank() { places.shape[axis] } else { 1 };
        let places = cx.emit.reshape(&places, &shape);
        let positions = flat_positions(cx.emit, &x.shape, axis, &places.shape, Expr::load(&places));
        scatter_add(cx, "X@GRAD", &positions, &grad, [1, x.len(), 1])
    })
}

fn search_sorted() -> OpDef {
    OpDef::new(
        "searchsorted",
        "How many of a sorted last axis lie below each value, or with `right` not above it.",
    )
    .input("SortedSequence")
    .input("Values")
    .output("Out")
    .exact("SortedSequence")
    .exact("Values")
    .attr("out_int32", false)
    .attr("right", false)
    .shape_rule(|cx| {
        let (sorted, values) = (cx.input("SortedSequence")?, cx.input("Values")?);
        let fits = sorted.shape.split_last().is_some_and(|(_, rows)| {
            let agree = rows.iter().zip(&values.shape).all(|(&a, &b)| merged(a, b).is_some());
            rows.is_empty() || agree && sorted.shape.len() == values.shape.len()
        });
        if !fits {
            let (sorted, values) = (cx.describe("SortedSequence"), cx.describe("Values"));
            return Err(format!("{sorted} must be a list, or have a row for each of {values}; reshape it"));
        }
        let dtype = if cx.flag("out_int32") { DType::Int32 } else { DType::Int64 };
        cx.set("Out", values.with_dtype(dtype));
        Ok(())
    })
    .lowering(|cx| {
        let (sorted, values, right) = (cx.input("SortedSequence")?, cx.input("Values")?, cx.flag("right"));
        let lies_before = |bound: Expr| if right { bound.gt(&values).not() } else { bound.ge(&values).not() };
        let count = partition_point(&sorted, sorted.rank() - 1, lies_before);
        let shape = if values.rank() == 0 { vec![1] } else { values.shape.clone() };
        if let Some(out) = cx.output_as("Out", &shape, &values.broadcast(&shape))? {
            cx.emit.map(&out, count);
        }
        Ok(())
    })
}

fn accuracy() -> OpDef {
    OpDef::new("accuracy", "The share of rows of `Indices` that hold their `Label`, with both counts.")
        .precision(Precision::Fp32)
        .input(Slot::new("Out").holds(Holds::Nothing))
        .input(index_slot("Indices"))
        .input(index_slot("Label"))
        .output(Slot::new("Accuracy").holds(Holds::Wide))
        .output(Slot::new("Correct").holds(Holds::Other).side())
        .output(Slot::new("Total").holds(Holds::Other).side())
        .shape_rule(|cx| {
            let (guesses, labels) = (cx.indices("Indices")?, cx.indices("Label")?);
            let fits = match (&guesses.shape[..], &labels.shape[..]) {
                (&[rows, _], &[count] | &[count, 1 | -1]) => merged(rows, count).is_some(),
                _ => false,
            };
            if !fits {
                let (labels, guesses) = (cx.describe("Label"), cx.describe("Indices"));
                return Err(format!(
                    "{labels} needs one label for each row of the matrix {guesses}; reshape it"
                ));
            }
            cx.set("Accuracy", TensorType::new(DType::Fp32, []));
            cx.set("Correct", TensorType::new(DType::Int32, []));
            cx.set("Total", TensorType::new(DType::Int32, []));
            Ok(())
        })
        .lowering(|cx| {
            let (guesses, labels) = (cx.input("Indices")?, cx.input("Label")?);
            let rows = guesses.shape[0];
            let (labels, hits) =
                (cx.emit.reshape(&labels, &[rows, 1]), cx.emit.alloc(DType::Bool, &[rows, 1]));
            cx.emit.run(
                &guesses.shape,
                &[1],
                &[(&hits, Expr::load(&guesses).equals(&labels).reduce(Reduce::Max).gt(0))],
            );
            let correct = cx.emit.alloc(DType::Int32, &[]);
            cx.emit.run(&hits.shape, &[0, 1], &[(&correct, Expr::load(&hits).sum())]);
            cx.fill("Accuracy", Expr::load(&correct) / rows.max(1) as f64)?;
            cx.set("Correct", correct);
            cx.fill("Total", rows as i64)
        })
}
