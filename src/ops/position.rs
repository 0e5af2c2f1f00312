//! Ops whose results depend on where each element lies along an axis.

pub(super) mod scan;

use super::emitting::switches::NEGATIVE_INDICES;
use super::index::{flat_positions, index_slot, scatter_add};
use super::rows::Rows;
use super::rules::{collapsed, without};
use super::{Call, Form, Gradient, Infer, Lower, Makes, OpDef, OpResult};
use crate::ir::{DType, TensorType, grad_name};
use crate::kernel::{Expr, Reduce, View};

pub(super) fn defs() -> Vec<OpDef> {
    [
        extreme_place("arg_max", "The place of the first largest element along `axis`.", Reduce::Max),
        extreme_place("arg_min", "The place of the first smallest element along `axis`.", Reduce::Min),
        one_hot(),
        take_along_axis(
            "take_along_axis",
            "For each place in `Index`, the element there with its `Axis` replaced by the index.",
            ["Input", "Result"],
        )
        .attr("Axis", 0)
        .tolerates(NEGATIVE_INDICES),
        take_along_axis("index_sample", "`take_along_axis` for the rows of a matrix.", ["X", "Out"]),
        triangle(),
    ]
    .into_iter()
    .chain(scan::defs())
    .collect()
}

/// An input, made 1-D if the op says `flatten` or it is 0-D, and the axis to work along: by default, the last.
pub(super) fn along_axis(cx: &mut Lower, slot: &str) -> OpResult<(View, usize)> {
    let view = cx.input(slot)?;
    if cx.switch("flatten") || view.rank() == 0 {
        return Ok((cx.emit.reshape(&view, &[view.len()]), 0));
    }
    working_axis(cx, view.rank()).map(|axis| (view, axis))
}

fn working_axis(cx: &Call, rank: usize) -> OpResult<usize> {
    let attr = ["axis", "Axis", "dim"].into_iter().find(|attr| cx.def.default_attr(attr).is_some());
    attr.map_or(Ok(rank.saturating_sub(1)), |attr| cx.axis(attr, rank))
}

fn extreme_place(name: &str, summary: &str, extreme: Reduce) -> OpDef {
    OpDef::new(name, summary)
        .exact("X")
        .input("X")
        .output("Out")
        .attr("axis", -1i64)
        .attr("keepdims", false)
        .attr("flatten", false)
        .attr("dtype", DType::Int64)
        .shape_rule(|cx| {
            let x = cx.input("X")?;
            let dtype = if cx.int("dtype") == -1 { DType::Int64 } else { cx.dtype("dtype")? };
            if !matches!(dtype, DType::Int32 | DType::Int64) {
                return Err(format!("`dtype` cannot be {dtype}; use int32 or int64"));
            }
            let axes = if cx.flag("flatten") {
                (0..x.shape.len()).collect()
            } else {
                vec![cx.axis_of("X", "axis")?]
            };
            if axes.iter().any(|&axis| x.shape.get(axis) == Some(&0)) {
                return Err(format!("{} has no element to choose; give that axis a size", cx.describe("X")));
            }
            let shape =
                if cx.flag("keepdims") { collapsed(&x.shape, &axes) } else { without(&x.shape, &axes) };
            cx.set("Out", TensorType::new(dtype, shape));
            Ok(())
        })
        .lowering(move |cx| {
            let (x, axis) = along_axis(cx, "X")?;
            let (rows, value) = (Rows::new(&x, [axis]), Expr::load(&x));
            // A row with a NaN has it as its extreme, which equals nothing.
            let wins = value.equals(rows.reduce(cx.emit, extreme, &value)).or(value.differs(&value));
            let place =
                rows.reduce(cx.emit, Reduce::Min, &wins.select(Expr::coordinate(axis, x.rank()), i64::MAX));
            if let Some(out) = cx.output_as("Out", &rows.shape(), &x)? {
                rows.store(cx.emit, &[(&out, place)], &[]);
            }
            Ok(())
        })
}

fn one_hot() -> OpDef {
    OpDef::new("one_hot_v2", "Adds a last axis of size `depth`, with a 1 at each index.")
        .input(index_slot("X"))
        .exact("X")
        .makes(|_| Some(Makes::Mask))
        .output("Out")
        .attr("depth", -1)
        .attr("dtype", DType::Fp32)
        .attr("allow_out_of_range", false)
        .shape_rule(|cx| {
            let depth = cx.int("depth");
            if depth < 1 {
                return Err(format!("`depth` cannot be {depth}; give the number of classes"));
            }
            let out = TensorType::new(cx.dtype("dtype")?, [&cx.indices("X")?.shape[..], &[depth]].concat());
            cx.set("Out", out);
            Ok(())
        })
        .lowering(|cx| {
            if !cx.flag("allow_out_of_range") {
                cx.check_indices("X", cx.int("depth") as usize, None)?;
            }
            let x = cx.input("X")?;
            let column = cx.emit.reshape(&x, &[&x.shape[..], &[1]].concat());
            cx.fill("Out", Expr::coordinate(x.rank(), column.rank()).equals(&column))
        })
}

/// The type of `Index`, if it has a place along `axis` for some or all of the elements of an input.
pub(super) fn check_along_axis<'a>(cx: &Infer<'a>, slot: &str, axis: usize) -> OpResult<&'a TensorType> {
    let (input, index) = (cx.input(slot)?, cx.indices("Index")?);
    let overhangs = |other: usize| other != axis && (0..index.shape[other]).contains(&input.shape[other]);
    if input.shape.is_empty()
        || index.shape.len() != input.shape.len()
        || (0..index.shape.len()).any(overhangs)
    {
        let (index, input) = (cx.describe("Index"), cx.describe(slot));
        return Err(format!("{index} needs the axes of {input}, none but `Axis` longer; expand one of them"));
    }
    Ok(index)
}

fn take_along_axis(name: &str, summary: &str, [source, result]: [&'static str; 2]) -> OpDef {
    OpDef::new(name, summary)
        .input(source)
        .input(index_slot("Index"))
        .output(result)
        .linear_form(Form::Lookup)
        .exact("Index")
        .shape_rule(move |cx| {
            let input = cx.input(source)?;
            let axis = working_axis(cx, input.shape.len()).map_err(|why| cx.about(source, &why))?;
            check_along_axis(cx, source, axis).map(|index| cx.set(result, index.with_dtype(input.dtype)))
        })
        .lowering(move |cx| {
            let ((input, axis), index) = (along_axis(cx, source)?, cx.input("Index")?);
            let place = cx.places("Index", &index, input.shape[axis], None);
            cx.map(
                result,
                &index,
                if input.len() == 0 { 0.into() } else { Expr::lookup(&input, axis, place) },
            )
        })
        .gradient(Gradient::op(&[source, "Index"], &[result], &[source]).lowering(move |cx| {
            let ((input, axis), index, grad) =
                (along_axis(cx, source)?, cx.input("Index")?, cx.input(&grad_name(result))?);
            let place = cx.places("Index", &index, input.shape[axis], None);
            let positions = flat_positions(cx.emit, &input.shape, axis, &index.shape, place);
            scatter_add(cx, &grad_name(source), &positions, &grad, [1, input.len(), 1])
        }))
}

fn triangle() -> OpDef {
    fn keep(cx: &mut Lower, input: &str, output: &str) -> OpResult {
        let view = cx.input(input)?;
        let inside = in_triangle(cx, view.rank());
        cx.map(output, &view, inside.select(&view, 0))
    }
    OpDef::new(
        "tril_triu",
        "Keeps what lies on and above `diagonal`, or with `lower` below it, and zeroes the rest.",
    )
    .input("X")
    .output("Out")
    .linear_form(Form::Select)
    .attr("diagonal", 0)
    .attr("lower", false)
    .shape_rule(|cx| match cx.input("X")? {
        x if x.shape.len() < 2 => Err(format!("{} needs two axes or more; reshape it", cx.describe("X"))),
        x => {
            cx.set("Out", x.clone());
            Ok(())
        }
    })
    .lowering(|cx| keep(cx, "X", "Out"))
    .gradient(Gradient::op(&[], &["Out"], &["X"]).lowering(|cx| keep(cx, "Out@GRAD", "X@GRAD")))
}

fn in_triangle(cx: &Call, rank: usize) -> Expr {
    let (column, edge) =
        (Expr::coordinate(rank - 1, rank), Expr::coordinate(rank - 2, rank) + cx.int("diagonal"));
    if cx.flag("lower") { column.le(edge) } else { column.ge(edge) }
}
