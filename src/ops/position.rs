//! Ops whose results depend on where each element lies along an axis.

use super::index::{index_slot, scatter_add};
use super::rows::Rows;
use super::rules::{collapsed, product, without};
use super::{Call, Form, Gradient, Linear, Lower, Makes, OpDef, OpResult, Precision};
use crate::ir::{DType, TensorType};
use crate::kernel::{Expr, Reduce, View};

/// How many partial sums each pass of a cumulative sum adds up.
const SCAN_RADIX: usize = 8;

pub(super) fn defs() -> Vec<OpDef> {
    vec![
        extreme_place("arg_max", "The place of the first largest element along `axis`.", Reduce::Max),
        extreme_place("arg_min", "The place of the first smallest element along `axis`.", Reduce::Min),
        cumsum(),
        one_hot(),
        take_along_axis(),
        triangle(),
    ]
}

/// An input, made 1-D if the op says `flatten` or it is 0-D, and the axis to work along.
fn along_axis(cx: &mut Lower, slot: &str) -> OpResult<(View, usize)> {
    let view = cx.input(slot)?;
    if cx.flag("flatten") || view.rank() == 0 {
        return Ok((cx.emit.reshape(&view, &[view.len()]), 0));
    }
    cx.axis("axis", view.rank()).map(|axis| (view, axis))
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

fn cumsum() -> OpDef {
    OpDef::new("cumsum", "Running sums along `axis`; `exclusive` leaves each element out of its own.")
        .linear(|_| Linear::InData)
        .makes(|_| Some(Makes::WindowSum))
        .input("X")
        .output("Out")
        .attr("axis", -1)
        .attr("flatten", false)
        .attr("exclusive", false)
        .attr("reverse", false)
        .precision(Precision::Fp32)
        .shape_rule(|cx| {
            let mut out = cx.input("X")?.clone();
            if cx.flag("flatten") {
                out.shape = vec![product(&out.shape)?];
            } else {
                cx.axis_of("X", "axis")?;
            }
            cx.set("Out", out);
            Ok(())
        })
        .lowering(|cx| scan(cx, "X", "Out", cx.flag("reverse")))
        .gradient(
            Gradient::op(&["X"], &["Out"], &["X"])
                .lowering(|cx| scan(cx, "Out@GRAD", "X@GRAD", !cx.flag("reverse"))),
        )
}

/// Each pass adds up sums of the spans before, so the spans grow by a factor until they cover the axis.
fn scan(cx: &mut Lower, input: &str, output: &str, reverse: bool) -> OpResult {
    let (x, axis) = along_axis(cx, input)?;
    let (size, place) = (x.shape[axis], Expr::coordinate(axis, x.rank()));
    let earlier = |sums: &View, distance: usize| {
        let index = &place + if reverse { distance as i64 } else { -(distance as i64) };
        let inside = if reverse { index.lt(size as i64) } else { index.ge(0) };
        if distance == 0 { Expr::load(sums) } else { inside.select(Expr::lookup(sums, axis, &index), 0) }
    };
    let (mut sums, mut span, mut skipped) = (x.clone(), 1, usize::from(cx.flag("exclusive")));
    loop {
        let distances = (1..SCAN_RADIX).map(|term| term * span).take_while(|&distance| distance < size);
        let total = distances.fold(earlier(&sums, skipped), |total, by| total + earlier(&sums, skipped + by));
        (span, skipped) = (span * SCAN_RADIX, 0);
        sums = cx.emit.alloc_like(if span < size { x.dtype.widened() } else { x.dtype }, &x.shape, &x);
        cx.emit.map(&sums, total);
        if span >= size {
            return cx.set_reshaped(output, &sums);
        }
    }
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

fn take_along_axis() -> OpDef {
    OpDef::new(
        "take_along_axis",
        "For each place in `Index`, the element there with its `Axis` replaced by the index.",
    )
    .input("Input")
    .input(index_slot("Index"))
    .output("Result")
    .linear_form(Form::Lookup)
    .exact("Index")
    .attr("Axis", 0)
    .shape_rule(|cx| {
        let (input, index, axis) = (cx.input("Input")?, cx.indices("Index")?, cx.axis_of("Input", "Axis")?);
        let overhangs = |other: usize| other != axis && (0..index.shape[other]).contains(&input.shape[other]);
        if input.shape.is_empty()
            || index.shape.len() != input.shape.len()
            || (0..index.shape.len()).any(overhangs)
        {
            let (index, input) = (cx.describe("Index"), cx.describe("Input"));
            return Err(format!(
                "{index} needs the axes of {input}, none but `Axis` longer; expand one of them"
            ));
        }
        cx.set("Result", index.with_dtype(input.dtype));
        Ok(())
    })
    .lowering(|cx| {
        let (input, index) = (cx.input("Input")?, cx.input("Index")?);
        let axis = cx.axis("Axis", input.rank())?;
        cx.check_indices("Index", input.shape[axis], None)?;
        cx.map("Result", &index, if input.len() == 0 { 0.into() } else { Expr::lookup(&input, axis, &index) })
    })
    .gradient(Gradient::op(&["Input", "Index"], &["Result"], &["Input"]).lowering(|cx| {
        let (input, index, grad) = (cx.input("Input")?, cx.input("Index")?, cx.input("Result@GRAD")?);
        let (axis, rank) = (cx.axis("Axis", input.rank())?, input.rank());
        let place = |other| if other == axis { Expr::load(&index) } else { Expr::coordinate(other, rank) };
        let position =
            (1..rank).fold(place(0), |outer, other| outer * input.shape[other] as i64 + place(other));
        let positions = cx.emit.alloc(DType::Int64, &index.shape);
        cx.emit.map(&positions, position);
        scatter_add(cx, "Input@GRAD", &positions, &grad, [1, input.len(), 1])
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
