//! PIR's attributes, which are JSON objects with a tag for their kind.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::types::{dtype_name, dtype_named};
use crate::ir::{Attr, DType};

/// How PIR spells a dtype that is not set.
const UNSET_DTYPE: &str = "Undefined(ALL_DTYPE)";

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Element {
    Bool,
    I32,
    I64,
    F32,
    F64,
    Str,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Kind {
    One(Element),
    /// Its elements have tags of their own.
    List(Element),
    /// Bare integers.
    Ints,
    DType,
}

impl Element {
    const NAMES: [(Self, &str); 6] = [
        (Self::Bool, "bool"),
        (Self::I32, "i32"),
        (Self::I64, "i64"),
        (Self::F32, "f32"),
        (Self::F64, "f64"),
        (Self::Str, "str"),
    ];

    fn named(name: &str) -> Option<Self> {
        Self::NAMES.iter().find(|(_, own)| *own == name).map(|(element, _)| *element)
    }

    /// That of a tensor of such elements.
    pub fn dtype(self) -> Option<DType> {
        [DType::Bool, DType::Int32, DType::Int64, DType::Fp32, DType::Fp64].get(self as usize).copied()
    }

    fn encode(self, value: &Attr) -> Option<Value> {
        let tag = format!("0.a_{}", Self::NAMES[self as usize].1);
        let data = match self {
            Self::Bool => value.as_bool()?.into(),
            Self::I32 => i32::try_from(value.as_int()?).ok()?.into(),
            Self::I64 => value.as_int()?.into(),
            Self::Str => value.as_str()?.into(),
            Self::F32 | Self::F64 => {
                let real = value.as_float()?;
                let real = if self == Self::F32 { f64::from(real as f32) } else { real };
                if !real.is_finite() {
                    let name = if real.is_nan() {
                        "NaN"
                    } else if real > 0.0 {
                        "INF"
                    } else {
                        "-INF"
                    };
                    return Some(json!({"#": tag, "VD": name}));
                }
                real.into()
            }
        };
        Some(tagged(&tag, data))
    }

    fn decode(tagged: &Value) -> Option<(Attr, Self)> {
        let (element, data) = (Self::named(tagged["#"].as_str()?.strip_prefix("0.a_")?)?, &tagged["D"]);
        let real = || data.as_f64().or_else(|| tagged["VD"].as_str()?.parse().ok());
        let value = match element {
            Self::Bool => data.as_bool()?.into(),
            Self::I32 => i32::try_from(data.as_i64()?).ok()?.into(),
            Self::I64 => data.as_i64()?.into(),
            Self::F32 => (real()? as f32).into(),
            Self::F64 => real()?.into(),
            Self::Str => data.as_str()?.into(),
        };
        Some((value, element))
    }
}

impl Kind {
    /// As the table of ops spells it.
    pub fn named(name: &str) -> Option<Self> {
        match name.strip_prefix('[').and_then(|name| name.strip_suffix(']')) {
            Some(element) => Element::named(element).map(Self::List),
            None if name == "ints" => Some(Self::Ints),
            None if name == "dtype" => Some(Self::DType),
            None => Element::named(name).map(Self::One),
        }
    }

    /// Whether a value is of this kind, in any width.
    pub fn holds(self, value: &Attr) -> bool {
        match self {
            Self::One(Element::Str) => value.as_str().is_some(),
            Self::One(Element::Bool) => value.as_bool().is_some(),
            Self::One(_) => value.as_float().is_some(),
            Self::List(_) | Self::Ints => value.as_floats().is_some(),
            Self::DType => matches!(value, Attr::DType(_) | Attr::Int(-1)),
        }
    }

    pub fn of(value: &Attr) -> Option<Self> {
        Some(match value {
            Attr::Bool(_) => Self::One(Element::Bool),
            Attr::Int(_) => Self::One(Element::I32),
            Attr::Long(_) => Self::One(Element::I64),
            Attr::Float(_) => Self::One(Element::F32),
            Attr::Double(_) => Self::One(Element::F64),
            Attr::Str(_) => Self::One(Element::Str),
            Attr::DType(_) => Self::DType,
            Attr::Ints(_) => Self::List(Element::I32),
            Attr::Longs(_) => Self::List(Element::I64),
            Attr::Floats(_) => Self::List(Element::F32),
            Attr::Doubles(_) => Self::List(Element::F64),
            _ => return None,
        })
    }

    /// `None` if the value does not fit this kind.
    pub fn encode(self, value: &Attr) -> Option<Value> {
        Some(match self {
            Self::One(element) => element.encode(value)?,
            Self::List(element) => {
                let elements = value.elements()?;
                tagged("0.a_array", elements.iter().map(|it| element.encode(it)).collect::<Option<_>>()?)
            }
            Self::Ints => tagged("1.a_intarray", value.as_ints()?.into()),
            Self::DType if value.as_int() == Some(-1) => tagged("1.a_dtype", UNSET_DTYPE.into()),
            Self::DType => tagged("1.a_dtype", dtype_name(value.as_dtype()?).into()),
        })
    }
}

/// The value and its kind, which an empty list does not show. `None` if the IR has no such attribute.
pub(super) fn decode(tagged: &Value) -> Option<(Attr, Option<Kind>)> {
    let data = &tagged["D"];
    Some(match tagged["#"].as_str()? {
        "1.a_dtype" if data == UNSET_DTYPE => (Attr::Int(-1), Some(Kind::DType)),
        "1.a_dtype" => (dtype_named(data.as_str()?)?.into(), Some(Kind::DType)),
        "1.a_intarray" => {
            let values: Vec<i64> = data.as_array()?.iter().map(Value::as_i64).collect::<Option<_>>()?;
            (values.into(), Some(Kind::Ints))
        }
        "0.a_array" => {
            let (values, kinds): (Vec<Attr>, Vec<Element>) =
                data.as_array()?.iter().map(Element::decode).collect::<Option<_>>()?;
            let list = match kinds.first() {
                None => Attr::Ints(Vec::new()),
                Some(Element::Str) => Attr::Strs(collect(&values, |it| it.as_str().map(str::to_owned))?),
                Some(Element::Bool) => Attr::Bools(collect(&values, Attr::as_bool)?),
                Some(Element::I32 | Element::I64) => Attr::Longs(collect(&values, Attr::as_int)?),
                Some(Element::F32 | Element::F64) => Attr::Doubles(collect(&values, Attr::as_float)?),
            };
            (list, kinds.first().copied().map(Kind::List))
        }
        _ => Element::decode(tagged).map(|(value, element)| (value, Some(Kind::One(element))))?,
    })
}

fn collect<T>(values: &[Attr], convert: impl Fn(&Attr) -> Option<T>) -> Option<Vec<T>> {
    values.iter().map(convert).collect()
}

fn tagged(tag: &str, data: Value) -> Value {
    json!({"#": tag, "D": data})
}

/// An entry of an op's list of attributes.
pub(super) fn entry(name: &str, tagged: Value) -> Value {
    json!({"AT": tagged, "N": name})
}

pub(super) fn text(name: &str, text: &str) -> Value {
    entry(name, tagged("0.a_str", text.into()))
}

/// One truth value for each result.
pub(super) fn flags(name: &str, flags: impl Iterator<Item = bool>) -> Value {
    entry(name, tagged("0.a_array", flags.map(|flag| tagged("0.a_bool", flag.into())).collect()))
}

/// The CPU, where kernels look for their settings, or else wherever the program runs.
pub(super) fn place(is_cpu: bool) -> Value {
    entry("place", tagged("1.a_place", json!([u8::from(is_cpu), 0, ""])))
}

/// The text of the entry with this name, or those of its list.
pub(super) fn texts<'a>(entries: &'a [Value], name: &str) -> Vec<&'a str> {
    match find(entries, name).map(|tagged| &tagged["D"]) {
        Some(Value::Array(items)) => items.iter().filter_map(|item| item["D"].as_str()).collect(),
        text => Vec::from_iter(text.and_then(Value::as_str)),
    }
}

/// The tagged value of the entry with this name.
pub(super) fn find<'a>(entries: &'a [Value], name: &str) -> Option<&'a Value> {
    entries.iter().find(|entry| entry["N"] == name).map(|entry| &entry["AT"])
}
