//! Attributes in JSON: a plain value where the op's definition gives the type, else `{"type", "value"}`.

use std::fmt;
use std::mem::discriminant;

use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{Error, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

use crate::error::suggest;
use crate::formats::names_dtype;
use crate::ir::{Attr, DType, Number};

/// An attribute's value. A non-finite number is the string `inf`, `-inf` or `nan`.
#[derive(Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema), schemars(rename = "value"))]
#[serde(untagged)]
pub(super) enum Literal {
    Bool(bool),
    Int(i64),
    Float(f64),
    Text(String),
    List(Vec<Literal>),
    Typed(Box<Typed>),
}

/// A value with its type, for where the op's definition gives none.
#[derive(Deserialize, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema), schemars(rename = "typed"))]
#[serde(deny_unknown_fields)]
pub(super) struct Typed {
    #[serde(rename = "type")]
    #[cfg_attr(test, schemars(extend("enum" = TYPES.each_ref().map(|row| row.0))))]
    kind: String,
    value: Literal,
}

/// Each type's name, with a value of that type.
static TYPES: [(&str, Attr); 19] = [
    ("bool", Attr::Bool(false)),
    ("int", Attr::Int(0)),
    ("long", Attr::Long(0)),
    ("float", Attr::Float(0.0)),
    ("double", Attr::Double(0.0)),
    ("string", Attr::Str(String::new())),
    ("dtype", Attr::DType(DType::Fp32)),
    ("bools", Attr::Bools(Vec::new())),
    ("ints", Attr::Ints(Vec::new())),
    ("longs", Attr::Longs(Vec::new())),
    ("floats", Attr::Floats(Vec::new())),
    ("doubles", Attr::Doubles(Vec::new())),
    ("strings", Attr::Strs(Vec::new())),
    ("var", Attr::Var(String::new())),
    ("vars", Attr::Vars(Vec::new())),
    ("scalar", Attr::Scalar(Number::Long(0))),
    ("scalars", Attr::Scalars(Vec::new())),
    ("block", Attr::Block(0)),
    ("blocks", Attr::Blocks(Vec::new())),
];

impl Literal {
    /// How to write `value`, given the attribute's default. With `exact`, its own type is kept as well.
    pub fn of(name: &str, value: &Attr, default: Option<&Attr>, exact: bool) -> Self {
        let is_dtype = matches!(value, Attr::DType(_)) && names_dtype(name);
        match default.and_then(|default| value.converted_like(default)) {
            Some(Attr::Int(_)) if is_dtype => Self::plain(value),
            Some(converted) if !exact || discriminant(&converted) == discriminant(value) => {
                Self::plain(&converted)
            }
            _ => {
                let row = TYPES.iter().find(|(_, model)| discriminant(model) == discriminant(value));
                let kind = row.map_or("", |(kind, _)| kind).to_owned();
                Self::Typed(Box::new(Typed { kind, value: Self::plain(value) }))
            }
        }
    }

    fn plain(value: &Attr) -> Self {
        fn list<T>(values: &[T], each: impl Fn(&T) -> Literal) -> Literal {
            Literal::List(values.iter().map(each).collect())
        }
        match value {
            Attr::Bool(value) => Self::Bool(*value),
            Attr::Int(value) => Self::Int((*value).into()),
            Attr::Long(value) => Self::Int(*value),
            Attr::Float(value) => Self::single(*value),
            Attr::Double(value) => Self::double(*value),
            Attr::Str(text) | Attr::Var(text) => Self::Text(text.clone()),
            Attr::DType(dtype) => Self::Text(dtype.name().to_owned()),
            Attr::Bools(values) => list(values, |&value| Self::Bool(value)),
            Attr::Ints(values) => list(values, |&value| Self::Int(value.into())),
            Attr::Longs(values) => list(values, |&value| Self::Int(value)),
            Attr::Floats(values) => list(values, |&value| Self::single(value)),
            Attr::Doubles(values) => list(values, |&value| Self::double(value)),
            Attr::Strs(texts) | Attr::Vars(texts) => list(texts, |text| Self::Text(text.clone())),
            Attr::Scalar(number) => Self::number(number),
            Attr::Scalars(numbers) => list(numbers, Self::number),
            Attr::Block(index) => Self::Int(*index as i64),
            Attr::Blocks(indices) => list(indices, |&index| Self::Int(index as i64)),
        }
    }

    /// The shortest decimal that reads back as `value`. Reading rounds twice, which very rarely needs more digits.
    fn single(value: f32) -> Self {
        let short = format!("{value:e}").parse::<f64>().ok().filter(|short| *short as f32 == value);
        Self::double(short.unwrap_or(value.into()))
    }

    fn double(value: f64) -> Self {
        if value.is_finite() {
            return Self::Float(value);
        }
        let sign = if value.is_sign_negative() { "-" } else { "" };
        Self::Text(format!("{sign}{}", if value.is_nan() { "nan" } else { "inf" }))
    }

    fn number(number: &Number) -> Self {
        match *number {
            Number::Bool(value) => Self::Bool(value),
            Number::Long(value) => Self::Int(value),
            Number::Double(value) => Self::double(value),
            Number::Complex(real, imaginary) => Self::List(vec![Self::double(real), Self::double(imaginary)]),
        }
    }

    /// The attribute `name`, in the type of its default if it fits. Any other mismatch is left to the verifier.
    pub fn into_attr(self, name: &str, default: Option<&Attr>) -> Result<Attr, String> {
        if let Self::Typed(typed) = &self {
            return typed.to_attr();
        }
        let takes_dtype = match default {
            Some(Attr::DType(_)) => true,
            Some(Attr::Int(_)) => names_dtype(name),
            _ => false,
        };
        if let Self::Text(text) = &self {
            match text.parse::<DType>() {
                Ok(dtype) if takes_dtype || (default.is_none() && names_dtype(name)) => {
                    return Ok(dtype.into());
                }
                Err(error) if takes_dtype => return Err(error.to_string()),
                _ => {}
            }
        }
        default
            .and_then(|default| self.like(default))
            .or_else(|| self.natural())
            .ok_or_else(|| "a list must hold only numbers, only strings or only truth values".to_owned())
    }

    /// The type that a value has when nothing says otherwise: Paddle's 32-bit ones, where they can hold it.
    fn natural(&self) -> Option<Attr> {
        fn all(items: &[Literal], test: fn(&Literal) -> bool) -> bool {
            items.iter().all(test)
        }
        let models = match self {
            Self::Bool(value) => return Some(Attr::Bool(*value)),
            Self::Text(text) => return Some(Attr::Str(text.clone())),
            Self::Int(_) => [Attr::Int(0), Attr::Long(0)],
            Self::Float(_) => [Attr::Float(0.0), Attr::Double(0.0)],
            Self::List(items) if all(items, |item| matches!(item, Self::Int(_))) => {
                [Attr::Ints(Vec::new()), Attr::Longs(Vec::new())]
            }
            Self::List(items) if all(items, |item| matches!(item, Self::Bool(_))) => {
                return self.like(&Attr::Bools(Vec::new()));
            }
            Self::List(items) if all(items, |item| matches!(item, Self::Text(_))) => {
                return self.like(&Attr::Strs(Vec::new()));
            }
            Self::List(_) => [Attr::Floats(Vec::new()), Attr::Doubles(Vec::new())],
            Self::Typed(_) => return None,
        };
        models.iter().find_map(|model| self.like(model))
    }

    /// This value in the variant of `model`, if it fits there.
    fn like(&self, model: &Attr) -> Option<Attr> {
        Some(match model {
            Attr::Bool(_) => Attr::Bool(self.as_bool()?),
            Attr::Int(_) => Attr::Int(self.as_int()?),
            Attr::Long(_) => Attr::Long(self.as_int()?),
            Attr::Float(_) => Attr::Float(self.as_single()?),
            Attr::Double(_) => Attr::Double(self.as_double()?),
            Attr::Str(_) => Attr::Str(self.as_text()?),
            Attr::DType(_) => self.natural()?.converted_like(model)?,
            Attr::Bools(_) => Attr::Bools(self.each(Self::as_bool)?),
            Attr::Ints(_) => Attr::Ints(self.each(Self::as_int)?),
            Attr::Longs(_) => Attr::Longs(self.each(Self::as_int)?),
            Attr::Floats(_) => Attr::Floats(self.each(Self::as_single)?),
            Attr::Doubles(_) => Attr::Doubles(self.each(Self::as_double)?),
            Attr::Strs(_) => Attr::Strs(self.each(Self::as_text)?),
            Attr::Var(_) => Attr::Var(self.as_text()?),
            Attr::Vars(_) => Attr::Vars(self.each(Self::as_text)?),
            Attr::Scalar(_) => Attr::Scalar(self.as_number()?),
            Attr::Scalars(_) => Attr::Scalars(self.each(Self::as_number)?),
            Attr::Block(_) => Attr::Block(self.as_int()?),
            Attr::Blocks(_) => Attr::Blocks(self.each(Self::as_int)?),
        })
    }

    fn each<T>(&self, convert: fn(&Self) -> Option<T>) -> Option<Vec<T>> {
        if let Self::List(items) = self { items.iter().map(convert).collect() } else { None }
    }

    fn as_bool(&self) -> Option<bool> {
        match self {
            Self::Bool(value) => Some(*value),
            _ => Attr::Long(self.as_int()?).as_bool(),
        }
    }

    fn as_int<T: TryFrom<i64>>(&self) -> Option<T> {
        match self {
            Self::Int(value) => (*value).try_into().ok(),
            Self::Float(value) => Attr::Double(*value).as_int()?.try_into().ok(),
            _ => None,
        }
    }

    fn as_double(&self) -> Option<f64> {
        match self {
            Self::Int(value) => Some(*value as f64),
            Self::Float(value) => Some(*value),
            Self::Text(text) if !text.contains(|c: char| c.is_ascii_digit()) => text.parse().ok(),
            _ => None,
        }
    }

    /// `None` for a finite number that fp32 would turn into infinity.
    fn as_single(&self) -> Option<f32> {
        let wide = self.as_double()?;
        Some(wide as f32).filter(|narrow| narrow.is_finite() == wide.is_finite())
    }

    fn as_text(&self) -> Option<String> {
        if let Self::Text(text) = self { Some(text.clone()) } else { None }
    }

    fn as_number(&self) -> Option<Number> {
        match self {
            Self::Bool(value) => Some(Number::Bool(*value)),
            Self::Int(value) => Some(Number::Long(*value)),
            Self::List(parts) => match parts.as_slice() {
                [real, imaginary] => Some(Number::Complex(real.as_double()?, imaginary.as_double()?)),
                _ => None,
            },
            _ => self.as_double().map(Number::Double),
        }
    }
}

impl Typed {
    fn to_attr(&self) -> Result<Attr, String> {
        let kind = &self.kind;
        let Some((_, model)) = TYPES.iter().find(|(name, _)| name.eq_ignore_ascii_case(kind)) else {
            let names: Vec<&str> = TYPES.iter().map(|(name, _)| *name).collect();
            let (all, hint) = (names.join(", "), suggest(kind, names.iter().copied()));
            return Err(format!("unknown attribute type `{kind}` (the types are: {all}){hint}"));
        };
        self.value.like(model).ok_or_else(|| format!("the value does not fit the type `{kind}`"))
    }
}

impl<'de> Deserialize<'de> for Literal {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(LiteralVisitor)
    }
}

struct LiteralVisitor;

impl<'de> Visitor<'de> for LiteralVisitor {
    type Value = Literal;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a number, string, truth value or list, or an object with `type` and `value`")
    }

    fn visit_bool<E: Error>(self, value: bool) -> Result<Literal, E> {
        Ok(Literal::Bool(value))
    }

    fn visit_i64<E: Error>(self, value: i64) -> Result<Literal, E> {
        Ok(Literal::Int(value))
    }

    fn visit_u64<E: Error>(self, value: u64) -> Result<Literal, E> {
        Ok(i64::try_from(value).map_or(Literal::Float(value as f64), Literal::Int))
    }

    fn visit_f64<E: Error>(self, value: f64) -> Result<Literal, E> {
        Ok(Literal::Float(value))
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Literal, E> {
        Ok(Literal::Text(text.to_owned()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Literal, A::Error> {
        Vec::deserialize(SeqAccessDeserializer::new(items)).map(Literal::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, entries: A) -> Result<Literal, A::Error> {
        Box::deserialize(MapAccessDeserializer::new(entries)).map(Literal::Typed)
    }
}
