//! Attributes: the constants that configure an op.

use super::DType;

/// The value of an attribute. The variants are Paddle's, which tells `Int` from `Long`.
///
/// An op accepts any variant that converts to the one it declares, so `1.into()` serves for a float.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum Attr {
    /// A truth value.
    Bool(bool),
    /// A 32-bit integer.
    Int(i32),
    /// A 64-bit integer.
    Long(i64),
    /// A 32-bit float.
    Float(f32),
    /// A 64-bit float.
    Double(f64),
    /// Text.
    Str(String),
    /// A dtype.
    DType(DType),
    /// Truth values.
    Bools(Vec<bool>),
    /// 32-bit integers.
    Ints(Vec<i32>),
    /// 64-bit integers.
    Longs(Vec<i64>),
    /// 32-bit floats.
    Floats(Vec<f32>),
    /// 64-bit floats.
    Doubles(Vec<f64>),
    /// Texts.
    Strs(Vec<String>),
    /// The name of a variable that holds the value at run time.
    Var(String),
    /// Names of variables that hold the values at run time.
    Vars(Vec<String>),
    /// A number that carries its own type.
    Scalar(Number),
    /// Numbers that carry their own types.
    Scalars(Vec<Number>),
    /// An index into the op's own `blocks`.
    Block(usize),
    /// Indices into the op's own `blocks`.
    Blocks(Vec<usize>),
}

/// The value of an [`Attr::Scalar`].
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub enum Number {
    /// A truth value.
    Bool(bool),
    /// An integer.
    Long(i64),
    /// A real number.
    Double(f64),
    /// Real and imaginary parts.
    Complex(f64, f64),
}

impl Number {
    fn plain(self) -> Option<Attr> {
        match self {
            Self::Bool(value) => Some(Attr::Bool(value)),
            Self::Long(value) => Some(Attr::Long(value)),
            Self::Double(value) => Some(Attr::Double(value)),
            Self::Complex(..) => None,
        }
    }
}

impl Attr {
    /// The value as a truth value; 0 and 1 count.
    pub fn as_bool(&self) -> Option<bool> {
        self.as_int().filter(|value| (0..=1).contains(value)).map(|value| value == 1)
    }

    /// The value as an integer, if it is one exactly.
    pub fn as_int(&self) -> Option<i64> {
        match self {
            Self::Bool(value) => Some((*value).into()),
            Self::Int(value) => Some((*value).into()),
            Self::Long(value) => Some(*value),
            Self::DType(dtype) => Some(dtype.code()),
            Self::Float(value) => whole((*value).into()),
            Self::Double(value) => whole(*value),
            Self::Scalar(number) => number.plain()?.as_int(),
            _ => None,
        }
    }

    /// The value as a real number.
    pub fn as_float(&self) -> Option<f64> {
        match self {
            Self::Float(value) => Some((*value).into()),
            Self::Double(value) => Some(*value),
            Self::Scalar(number) => number.plain()?.as_float(),
            _ => self.as_int().map(|value| value as f64),
        }
    }

    /// The value as text.
    pub fn as_str(&self) -> Option<&str> {
        if let Self::Str(text) = self { Some(text) } else { None }
    }

    /// The value as a dtype: given as one, by name, or by Paddle's number.
    pub fn as_dtype(&self) -> Option<DType> {
        match self {
            Self::Str(name) => name.parse().ok(),
            _ => DType::from_code(self.as_int()?),
        }
    }

    /// The value as a list of integers.
    pub fn as_ints(&self) -> Option<Vec<i64>> {
        self.elements()?.iter().map(Self::as_int).collect()
    }

    /// The value as a list of real numbers.
    pub fn as_floats(&self) -> Option<Vec<f64>> {
        self.elements()?.iter().map(Self::as_float).collect()
    }

    pub(crate) fn elements(&self) -> Option<Vec<Self>> {
        Some(match self {
            Self::Bools(values) => values.iter().map(|&value| value.into()).collect(),
            Self::Ints(values) => values.iter().map(|&value| value.into()).collect(),
            Self::Longs(values) => values.iter().map(|&value| value.into()).collect(),
            Self::Floats(values) => values.iter().map(|&value| value.into()).collect(),
            Self::Doubles(values) => values.iter().map(|&value| value.into()).collect(),
            Self::Strs(values) => values.iter().map(|value| value.as_str().into()).collect(),
            Self::Scalars(values) => values.iter().map(|value| value.plain()).collect::<Option<_>>()?,
            _ => return None,
        })
    }

    /// This value in the variant of `model`, if it fits there.
    ///
    /// A dtype attribute stays an `Int` when its number is none of our dtypes, such as -1 for "unset".
    pub(crate) fn converted_like(&self, model: &Self) -> Option<Self> {
        let narrow = |value: i64| i32::try_from(value).ok();
        Some(match model {
            _ if std::mem::discriminant(self) == std::mem::discriminant(model) => self.clone(),
            Self::Bool(_) => Self::Bool(self.as_bool()?),
            Self::Int(_) => Self::Int(narrow(self.as_int()?)?),
            Self::Long(_) => Self::Long(self.as_int()?),
            Self::Float(_) => Self::Float(self.as_float()? as f32),
            Self::Double(_) => Self::Double(self.as_float()?),
            Self::DType(_) => {
                self.as_dtype().map(Self::DType).or_else(|| self.converted_like(&Self::Int(0)))?
            }
            Self::Bools(_) => Self::Bools(self.elements()?.iter().map(Self::as_bool).collect::<Option<_>>()?),
            Self::Ints(_) => Self::Ints(self.as_ints()?.into_iter().map(narrow).collect::<Option<_>>()?),
            Self::Longs(_) => Self::Longs(self.as_ints()?),
            Self::Floats(_) => {
                Self::Floats(self.as_floats()?.into_iter().map(|value| value as f32).collect())
            }
            Self::Doubles(_) => Self::Doubles(self.as_floats()?),
            Self::Strs(_) if self.elements()?.is_empty() => Self::Strs(Vec::new()),
            Self::Scalar(_) => Self::Scalar(self.as_number()?),
            Self::Scalars(_) => {
                Self::Scalars(self.elements()?.iter().map(Self::as_number).collect::<Option<_>>()?)
            }
            _ => return None,
        })
    }

    fn as_number(&self) -> Option<Number> {
        match self {
            Self::Bool(value) => Some(Number::Bool(*value)),
            Self::Int(_) | Self::Long(_) => self.as_int().map(Number::Long),
            _ => self.as_float().map(Number::Double),
        }
    }
}

fn whole(value: f64) -> Option<i64> {
    (value.fract() == 0.0 && value.abs() < 2f64.powi(63)).then_some(value as i64)
}

macro_rules! attr_from {
    ($($variant:ident: $source:ty),*) => {$(
        impl From<$source> for Attr {
            fn from(value: $source) -> Self {
                Self::$variant(value.into())
            }
        }
    )*};
}

attr_from!(Bool: bool, Int: i32, Long: i64, Float: f32, Double: f64, Str: &str, Str: String, DType: DType);
attr_from!(Bools: Vec<bool>, Ints: Vec<i32>, Longs: Vec<i64>, Floats: Vec<f32>, Doubles: Vec<f64>);
attr_from!(Strs: Vec<String>);

/// An op's attributes, in order. Paddle may repeat a name; the last one counts.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Attrs(pub(crate) Vec<(String, Attr)>);

impl Attrs {
    /// The attribute called `name`, if the op sets it.
    pub fn get(&self, name: &str) -> Option<&Attr> {
        self.0.iter().rev().find(|(key, _)| key == name).map(|(_, value)| value)
    }

    /// Sets an attribute, keeping its position if it exists.
    pub fn set(&mut self, name: &str, value: impl Into<Attr>) {
        match self.0.iter_mut().rev().find(|(key, _)| key == name) {
            Some((_, old)) => *old = value.into(),
            None => self.0.push((name.to_owned(), value.into())),
        }
    }

    /// Unsets an attribute.
    pub fn remove(&mut self, name: &str) {
        self.0.retain(|(key, _)| key != name);
    }

    /// Names and values, in order.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &Attr)> {
        self.0.iter().map(|(name, value)| (name.as_str(), value))
    }
}
