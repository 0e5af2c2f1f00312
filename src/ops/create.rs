//! Ops that make tensors of given values.

use super::rules::product;
use super::{Call, Form, Holds, Infer, Makes, OpDef, OpResult, Slot};
use crate::ir::{Attr, DType, Number, Tensor, TensorType};
use crate::kernel::{Emitter, Expr, Scalar, View};

pub(super) fn defs() -> Vec<OpDef> {
    let defs = [fill_constant(), fill_for_batch(), fill_any_like(), fill_zeros_like(), assign_value(), eye()];
    defs.map(|def| def.form(Form::Constant)).into()
}

/// The value of a `fill_constant`. `str_value` holds every int64 and fp64 exactly.
fn fill_value(cx: &Call) -> OpResult<Scalar> {
    let text = cx.text("str_value").trim();
    match (text.parse(), text.parse(), cx.op.attrs.get("value")) {
        (Ok(whole), _, _) if whole != 0 => Ok(Scalar::Int(whole)),
        (_, Ok(real), _) => Ok(Scalar::F64(real)),
        _ if text.eq_ignore_ascii_case("true") => Ok(Scalar::Bool(true)),
        _ if text.eq_ignore_ascii_case("false") => Ok(Scalar::Bool(false)),
        _ if !text.is_empty() => {
            Err(format!("`str_value` cannot be {text:?}; give a number, or leave it empty"))
        }
        (_, _, Some(Attr::Scalar(Number::Long(whole)))) => Ok(Scalar::Int(*whole)),
        (_, _, Some(Attr::Scalar(Number::Double(real)))) => Ok(Scalar::F64(*real)),
        _ => Ok(Scalar::F64(cx.float("value"))),
    }
}

fn fill_constant() -> OpDef {
    OpDef::new(
        "fill_constant",
        "A tensor full of `value`, or of `str_value`, which holds int64 and fp64 exactly.",
    )
    .output("Out")
    .attr("dtype", DType::Fp32)
    .attr("shape", Vec::<i64>::new())
    .sized_by("shape", "ShapeTensor", "ShapeTensorList")
    .attr("value", 0.0f32)
    .attr("str_value", "")
    .attr("force_cpu", false)
    .attr("place_type", -1)
    .constants(|cx| fill_value(cx).into_iter().map(Scalar::to_f64).collect())
    .shape_rule(|cx| {
        fill_value(cx)?;
        let out = TensorType::new(cx.dtype("dtype")?, cx.fixed_shape()?);
        cx.set("Out", out);
        Ok(())
    })
    .lowering(|cx| fill_value(cx).and_then(|value| cx.fill("Out", Expr::constant(value))))
}

/// Gives an op that makes a tensor of some `shape` an input, from which one axis takes its size.
pub(super) fn sized_by_batch(def: OpDef) -> OpDef {
    def.input(Slot::new("Input").holds(Holds::Nothing)).attr("input_dim_idx", 0).attr("output_dim_idx", 0)
}

/// The type of the result of such an op.
pub(super) fn batch_sized_type(cx: &Infer) -> OpResult<TensorType> {
    let mut shape = cx.ints("shape");
    let rows = cx.input("Input")?.shape.get(cx.axis_of("Input", "input_dim_idx")?);
    let axis = cx.axis("output_dim_idx", shape.len())?;
    let fits = (0..shape.len()).all(|other| other == axis || shape[other] >= 0);
    match (rows, shape.get_mut(axis)) {
        (Some(&rows), Some(size)) if fits => *size = rows,
        _ => {
            return Err(
                cx.about("Input", "it and `shape` need a batch axis, and `shape` a size for each other")
            );
        }
    }
    product(&shape)?;
    Ok(TensorType::new(cx.dtype("dtype")?, shape))
}

fn fill_for_batch() -> OpDef {
    let summary = "`fill_constant`, with the size of one axis taken from `Input`.";
    sized_by_batch(OpDef::new("fill_constant_batch_size_like", summary))
        .output("Out")
        .attr("shape", Vec::<i32>::new())
        .attr("dtype", DType::Fp32)
        .attr("value", 0.0f32)
        .attr("str_value", "")
        .attr("force_cpu", false)
        .constants(|cx| fill_value(cx).into_iter().map(Scalar::to_f64).collect())
        .shape_rule(|cx| fill_value(cx).and(batch_sized_type(cx)).map(|out| cx.set("Out", out)))
        .lowering(|cx| fill_value(cx).and_then(|value| cx.fill("Out", Expr::constant(value))))
}

fn eye() -> OpDef {
    OpDef::new("eye", "Ones on the diagonal and zeros elsewhere; square if `num_columns` is -1.")
        .output("Out")
        .attr("num_rows", 0i64)
        .attr("num_columns", -1i64)
        .attr("dtype", DType::Fp32)
        .constants(|_| vec![1.0])
        .makes(|_| Some(Makes::Mask))
        .shape_rule(|cx| {
            let (rows, columns) = (cx.int("num_rows"), cx.int("num_columns"));
            if rows < 0 || columns < -1 {
                return Err(format!("it cannot have {rows} rows and {columns} columns; give 0 or more"));
            }
            let out = TensorType::new(cx.dtype("dtype")?, [rows, if columns < 0 { rows } else { columns }]);
            cx.set("Out", out);
            Ok(())
        })
        .lowering(|cx| cx.fill("Out", Expr::coordinate(0, 2).equals(Expr::coordinate(1, 2))))
}

fn fill_any_like() -> OpDef {
    OpDef::new("fill_any_like", "A tensor full of `value`, with the shape of `x` and by default its dtype.")
        .input("X")
        .output("Out")
        .attr("value", 0.0f32)
        .attr("dtype", -1)
        .constants(|cx| vec![cx.float("value")])
        .shape_rule(|cx| {
            let x = cx.input("X")?;
            let dtype = if cx.int("dtype") == -1 { x.dtype } else { cx.dtype("dtype")? };
            cx.set("Out", x.with_dtype(dtype));
            Ok(())
        })
        .lowering(|cx| {
            let (x, value) = (cx.input("X")?, cx.float("value"));
            cx.map("Out", &x, value)
        })
}

fn fill_zeros_like() -> OpDef {
    OpDef::new("fill_zeros_like", "Zeros of the type of `x`.")
        .input("X")
        .output("Out")
        .lowering(|cx| cx.input("X").and_then(|x| cx.map("Out", &x, 0.0)))
}

/// Paddle 3 keeps every dtype's values in `values`, which is the only one of these that 2.6 lacks.
const VALUE_LISTS: [&str; 6] =
    ["fp32_values", "fp64_values", "int32_values", "int64_values", "bool_values", "values"];

/// The first list that is filled. Any will do, so that changing `dtype` alone changes the result's type.
fn listed_values(cx: &Call) -> Vec<Scalar> {
    let values = |name: &str| -> Option<Vec<Scalar>> {
        let list = cx.op.attrs.get(name)?;
        let list =
            cx.def.default_attr(name).map_or(Some(list.clone()), |default| list.converted_like(default))?;
        match (&list, list.as_ints()) {
            (Attr::Floats(_) | Attr::Doubles(_), _) | (_, None) => {
                Some(list.as_floats()?.into_iter().map(Scalar::F64).collect())
            }
            (_, Some(whole)) => Some(whole.into_iter().map(Scalar::Int).collect()),
        }
    };
    VALUE_LISTS.into_iter().filter_map(values).find(|values| !values.is_empty()).unwrap_or_default()
}

fn assign_value() -> OpDef {
    OpDef::new("assign_value", "A tensor of listed values, in row-major order.")
        .output("Out")
        .attr("shape", Vec::<i32>::new())
        .attr("dtype", DType::Fp32)
        .attr("bool_values", Vec::<i32>::new())
        .attr("fp32_values", Vec::<f32>::new())
        .attr("fp64_values", Vec::<f64>::new())
        .attr("int32_values", Vec::<i32>::new())
        .attr("int64_values", Vec::<i64>::new())
        .tolerates("values")
        .constants(|cx| listed_values(cx).into_iter().map(Scalar::to_f64).collect())
        .shape_rule(|cx| {
            let (shape, given) = (cx.fixed_shape()?, listed_values(cx).len());
            let needed = product(&shape)?;
            if needed != given as i64 {
                return Err(format!("`shape` {shape:?} needs {needed} values, not {given}; list them in `fp32_values` or its like"));
            }
            cx.dtype("dtype").map(|dtype| cx.set("Out", TensorType::new(dtype, shape)))
        })
        .lowering(|cx| {
            let ((dtype, shape), values) = (cx.output_type("Out")?, listed_values(cx));
            listed(cx.emit, dtype, &shape, values).map(|view| cx.set("Out", view))
        })
}

/// A constant of these elements, in row-major order.
pub(super) fn listed(
    emit: &mut Emitter,
    dtype: DType,
    shape: &[usize],
    values: Vec<Scalar>,
) -> OpResult<View> {
    let tensor = if dtype == DType::Int64 {
        Tensor::from_i64(shape, &Vec::from_iter(values.into_iter().map(Scalar::to_int)))
    } else {
        Tensor::from_values(dtype, shape, values.into_iter().map(Scalar::to_f64))
    };
    Ok(emit.constant(&tensor.map_err(|error| error.to_string())?))
}
