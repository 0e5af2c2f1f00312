//! PIR's types, which are JSON objects with a tag.

use serde_json::{Value, json};

use crate::formats::limits;
use crate::ir::{DType, TensorType};

/// Each dtype's name in an attribute, and its tag in a type.
const DTYPES: [(DType, &str, &str); 8] = [
    (DType::Fp16, "float16", "0.t_f16"),
    (DType::Bf16, "bfloat16", "0.t_bf16"),
    (DType::Fp32, "float32", "0.t_f32"),
    (DType::Fp64, "float64", "0.t_f64"),
    (DType::Int32, "int32", "0.t_i32"),
    (DType::Int64, "int64", "0.t_i64"),
    (DType::Uint8, "uint8", "0.t_ui8"),
    (DType::Bool, "bool", "0.t_bool"),
];
/// The same for those that only carried ops can have.
const OTHER_DTYPES: [(&str, &str); 6] = [
    ("int8", "0.t_i8"),
    ("int16", "0.t_i16"),
    ("complex64", "0.t_c64"),
    ("complex128", "0.t_c128"),
    ("float8_e4m3fn", "0.t_f8e4m3fn"),
    ("float8_e5m2", "0.t_f8e5m2"),
];
const TENSOR: &str = "0.t_dtensor";
const LIST: &str = "0.t_vec";
const NULL: &str = "NULL";

pub(super) fn dtype_name(dtype: DType) -> &'static str {
    DTYPES.iter().find(|row| row.0 == dtype).map_or("", |row| row.1)
}

pub(super) fn dtype_named(name: &str) -> Option<DType> {
    DTYPES.iter().find(|row| row.1 == name).map(|row| row.0)
}

pub(super) enum Type<'a> {
    /// That of a result which nobody wants.
    Null,
    Tensor(TensorType),
    List(&'a [Value]),
    /// An array of tensors, or a tensor of a dtype that we lack.
    Other,
}

impl<'a> Type<'a> {
    pub fn of(tagged: &'a Value) -> Result<Self, String> {
        let data = &tagged["D"];
        Ok(match tagged["#"].as_str().ok_or("a type has no tag")? {
            NULL => Self::Null,
            LIST => Self::List(data.as_array().ok_or("a list's type has no elements")?),
            TENSOR => {
                // Paddle multiplies unknown sizes like any others, so every negative size is an unknown one.
                let sizes = data[1].as_array().map(|sizes| sizes.iter().map(|it| Some(it.as_i64()?.max(-1))));
                let shape: Vec<i64> =
                    sizes.and_then(Iterator::collect).ok_or("a tensor's type has no shape")?;
                limits::check_shape(&shape)?;
                let element = data[0]["#"].as_str().ok_or("a tensor's type has no dtype")?;
                let dtype = DTYPES.iter().find(|row| row.2 == element);
                dtype.map_or(Self::Other, |row| Self::Tensor(TensorType::new(row.0, shape)))
            }
            _ => Self::Other,
        })
    }
}

pub(super) fn tensor(ty: &TensorType) -> Value {
    let element = DTYPES.iter().find(|row| row.0 == ty.dtype).map(|row| row.2);
    json!({"#": TENSOR, "D": [{"#": element}, ty.shape, "NCHW", [], 0]})
}

/// Those of a tensor's type, as the attributes of `data` spell them.
pub(super) fn shape_and_dtype(tagged: &Value) -> (Value, Value) {
    let tag = tagged["D"][0]["#"].as_str().unwrap_or_default();
    let ours = DTYPES.iter().map(|row| (row.1, row.2));
    let name = ours.chain(OTHER_DTYPES).find(|row| row.1 == tag).map(|row| row.0);
    (json!({"#": "1.a_intarray", "D": tagged["D"][1]}), json!({"#": "1.a_dtype", "D": name}))
}

/// Makes a half tensor, or those of a list, fp32.
pub(super) fn widen(tagged: &mut Value) {
    match Type::of(tagged) {
        Ok(Type::Tensor(ty)) if ty.dtype.is_half() => *tagged = tensor(&ty.with_dtype(DType::Fp32)),
        Ok(Type::List(_)) => tagged["D"].as_array_mut().into_iter().flatten().for_each(widen),
        _ => {}
    }
}

pub(super) fn list(elements: Vec<Value>) -> Value {
    json!({"#": LIST, "D": elements})
}

pub(super) fn null() -> Value {
    json!({"#": NULL})
}
