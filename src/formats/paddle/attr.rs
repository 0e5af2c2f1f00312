//! Attribute values, and which attributes are worth showing.

use bytes::Bytes;

use super::wire::{AttrDesc, ComplexDesc, ScalarDesc};
use crate::formats::names_dtype;
use crate::ir::{Attr, DType, Number};
use crate::ops::OpDef;

const INT: i32 = 0;
const FLOAT: i32 = 1;
const STRING: i32 = 2;
const INTS: i32 = 3;
const FLOATS: i32 = 4;
const STRINGS: i32 = 5;
const BOOLEAN: i32 = 6;
const BOOLEANS: i32 = 7;
const BLOCK: i32 = 8;
const LONG: i32 = 9;
const BLOCKS: i32 = 10;
const LONGS: i32 = 11;
const FLOAT64S: i32 = 12;
const VAR: i32 = 13;
const VARS: i32 = 14;
const FLOAT64: i32 = 15;
const SCALAR: i32 = 16;
const SCALARS: i32 = 17;

const SCALAR_BOOL: i32 = 1;
const SCALAR_LONG: i32 = 2;
const SCALAR_DOUBLE: i32 = 3;
const SCALAR_COMPLEX: i32 = 4;

/// Bookkeeping, and hints for choosing a kernel. No value of these changes what an op computes.
const BOOKKEEPING: [&str; 10] = [
    "op_role",
    "op_role_var",
    "op_namescope",
    "op_device",
    "op_callstack",
    "skip_eager_deletion_vars",
    "use_cudnn",
    "exhaustive_search",
    "workspace_size_MB",
    "place_type",
];

/// The value of an attribute; block indices are still the file's. `None` if the IR cannot hold it.
pub(super) fn value(desc: &AttrDesc) -> Option<Attr> {
    let text = |bytes: &Bytes| String::from_utf8(bytes.to_vec()).ok();
    let index = |index: &i32| usize::try_from(*index).ok();
    Some(match desc.kind? {
        INT => Attr::Int(desc.int?),
        FLOAT => Attr::Float(desc.float?),
        STRING => Attr::Str(text(desc.text.as_ref()?)?),
        INTS => Attr::Ints(desc.ints.clone()),
        FLOATS => Attr::Floats(desc.floats.clone()),
        STRINGS => Attr::Strs(desc.texts.iter().map(text).collect::<Option<_>>()?),
        BOOLEAN => Attr::Bool(desc.flag?),
        BOOLEANS => Attr::Bools(desc.flags.clone()),
        BLOCK => Attr::Block(index(&desc.block?)?),
        LONG => Attr::Long(desc.long?),
        BLOCKS => Attr::Blocks(desc.blocks.iter().map(index).collect::<Option<_>>()?),
        LONGS => Attr::Longs(desc.longs.clone()),
        FLOAT64S => Attr::Doubles(desc.doubles.clone()),
        VAR => Attr::Var(desc.var.clone()?),
        VARS => Attr::Vars(desc.vars.clone()),
        FLOAT64 => Attr::Double(desc.double?),
        SCALAR => Attr::Scalar(number(desc.scalar.as_ref()?)?),
        SCALARS => Attr::Scalars(desc.scalars.iter().map(number).collect::<Option<_>>()?),
        _ => return None,
    })
}

pub(super) fn names_blocks(desc: &AttrDesc) -> bool {
    matches!(desc.kind, Some(BLOCK | BLOCKS))
}

fn number(desc: &ScalarDesc) -> Option<Number> {
    Some(match desc.kind? {
        SCALAR_BOOL => Number::Bool(desc.flag?),
        SCALAR_LONG => Number::Long(desc.long?),
        SCALAR_DOUBLE => Number::Double(desc.double?),
        SCALAR_COMPLEX => Number::Complex(desc.complex?.real?, desc.complex?.imaginary?),
        _ => return None,
    })
}

/// Turns Paddle's number for a dtype into the dtype.
pub(super) fn with_named_dtype(name: &str, value: Attr, default: Option<&Attr>) -> Attr {
    let is_dtype = match default {
        Some(Attr::DType(_)) => true,
        Some(Attr::Int(_)) | None => names_dtype(name),
        Some(_) => false,
    };
    match value {
        Attr::Int(code) if is_dtype => DType::from_code(code.into()).map_or(value, Attr::DType),
        _ => value,
    }
}

/// The attribute on the wire. Block indices must be the file's already.
pub(super) fn desc(name: &str, value: &Attr) -> AttrDesc {
    let text = |text: &String| Bytes::copy_from_slice(text.as_bytes());
    let of = |kind| AttrDesc { name: Some(name.to_owned()), kind: Some(kind), ..AttrDesc::default() };
    match value {
        Attr::Int(value) => AttrDesc { int: Some(*value), ..of(INT) },
        Attr::DType(dtype) => AttrDesc { int: Some(dtype.code() as i32), ..of(INT) },
        Attr::Float(value) => AttrDesc { float: Some(*value), ..of(FLOAT) },
        Attr::Str(value) => AttrDesc { text: Some(text(value)), ..of(STRING) },
        Attr::Ints(values) => AttrDesc { ints: values.clone(), ..of(INTS) },
        Attr::Floats(values) => AttrDesc { floats: values.clone(), ..of(FLOATS) },
        Attr::Strs(values) => AttrDesc { texts: values.iter().map(text).collect(), ..of(STRINGS) },
        Attr::Bool(value) => AttrDesc { flag: Some(*value), ..of(BOOLEAN) },
        Attr::Bools(values) => AttrDesc { flags: values.clone(), ..of(BOOLEANS) },
        Attr::Block(index) => AttrDesc { block: Some(*index as i32), ..of(BLOCK) },
        Attr::Long(value) => AttrDesc { long: Some(*value), ..of(LONG) },
        Attr::Blocks(indices) => {
            AttrDesc { blocks: indices.iter().map(|&index| index as i32).collect(), ..of(BLOCKS) }
        }
        Attr::Longs(values) => AttrDesc { longs: values.clone(), ..of(LONGS) },
        Attr::Doubles(values) => AttrDesc { doubles: values.clone(), ..of(FLOAT64S) },
        Attr::Var(name) => AttrDesc { var: Some(name.clone()), ..of(VAR) },
        Attr::Vars(names) => AttrDesc { vars: names.clone(), ..of(VARS) },
        Attr::Double(value) => AttrDesc { double: Some(*value), ..of(FLOAT64) },
        Attr::Scalar(number) => AttrDesc { scalar: Some(scalar(number)), ..of(SCALAR) },
        Attr::Scalars(numbers) => AttrDesc { scalars: numbers.iter().map(scalar).collect(), ..of(SCALARS) },
    }
}

fn scalar(number: &Number) -> ScalarDesc {
    let of = |kind| ScalarDesc { kind: Some(kind), ..ScalarDesc::default() };
    match *number {
        Number::Bool(value) => ScalarDesc { flag: Some(value), ..of(SCALAR_BOOL) },
        Number::Long(value) => ScalarDesc { long: Some(value), ..of(SCALAR_LONG) },
        Number::Double(value) => ScalarDesc { double: Some(value), ..of(SCALAR_DOUBLE) },
        Number::Complex(real, imaginary) => {
            let complex = Some(ComplexDesc { real: Some(real), imaginary: Some(imaginary) });
            ScalarDesc { complex, ..of(SCALAR_COMPLEX) }
        }
    }
}

pub(super) fn is_bookkeeping(name: &str) -> bool {
    BOOKKEEPING.contains(&name)
}

/// Whether the attribute tells a reader of the program anything. `def` is the op's definition.
pub(super) fn is_notable(name: &str, value: &Attr, def: Option<&OpDef>) -> bool {
    match (value, def.and_then(|def| def.default_attr(name))) {
        // A cast to fp32 is no less notable than a cast to fp16.
        (Attr::DType(_) | Attr::Block(_) | Attr::Blocks(_), _) => true,
        (_, Some(default)) => !is_default(value, default),
        (_, None) if def.is_some() && is_unset(value) => false,
        _ => !is_idle_hint(name, value),
    }
}

/// Whether an attribute that the op's definition has no use for is switched off or empty.
fn is_unset(value: &Attr) -> bool {
    match value {
        Attr::Bool(false) | Attr::Int(0) => true,
        Attr::Str(text) => text.is_empty() || text == "AnyLayout",
        _ => value.as_ints().is_some_and(|list| list.is_empty()),
    }
}

fn is_default(value: &Attr, default: &Attr) -> bool {
    // Converting the default, not the value, keeps 1 + 2^-40 apart from a 32-bit default of 1.
    let same_sign =
        value.as_float().map(f64::is_sign_negative) == default.as_float().map(f64::is_sign_negative);
    same_sign
        && default.converted_like(value).as_ref() == Some(value)
        && value.converted_like(default).as_ref() == Some(default)
}

/// Whether this is a setting of oneDNN, quantisation or fusion at the value that turns it off.
fn is_idle_hint(name: &str, value: &Attr) -> bool {
    match value {
        Attr::Bool(false) => matches!(
            name,
            "use_mkldnn"
                | "use_onednn"
                | "use_quantizer"
                | "with_quant_attr"
                | "force_fp32_output"
                | "use_addto"
                | "fuse_with_relu"
        ),
        Attr::Str(text) if matches!(name, "mkldnn_data_type" | "onednn_data_type") => {
            text.is_empty() || text == "float32"
        }
        Attr::Float(1.0) => matches!(name, "Scale_x" | "Scale_y" | "Scale_out" | "scale_x" | "scale_out"),
        Attr::Floats(values) => name == "scale_y" && values == &[1.0],
        _ => false,
    }
}
