//! What is known about a tensor while a graph is translated.

use std::rc::Rc;

use half::{bf16, f16};

use super::Outcome;
use super::size::Size;
use crate::ir::{DType, Tensor, TensorType};

#[derive(Debug, Clone)]
pub(crate) struct Value {
    /// Its variable. A known value gets that only once an op reads it.
    pub name: String,
    pub dtype: DType,
    pub shape: Vec<Size>,
    pub contents: Contents,
}

#[derive(Debug, Clone)]
pub(crate) enum Contents {
    /// Only a step knows them.
    Computed,
    /// A parameter or statistic. Training changes it, so nothing is folded from it.
    Weight(Tensor),
    Constant(Tensor),
    /// Integers of which some depend on the batch size.
    Sizes(Rc<[Size]>),
}

/// One element of a known value. Truth values are the integers 0 and 1.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Element {
    Int(Size),
    Float(f64),
}

impl Element {
    pub fn int(value: impl Into<i64>) -> Self {
        Self::Int(value.into().into())
    }

    pub fn size(self) -> Option<Size> {
        if let Self::Int(size) = self { Some(size) } else { None }
    }

    /// The value, unless it depends on the batch size.
    pub fn real(self) -> Option<f64> {
        match self {
            Self::Int(size) => size.fixed().map(|value| value as f64),
            Self::Float(value) => Some(value),
        }
    }

    pub fn of(tensor: &Tensor, index: usize) -> Option<Self> {
        let bytes = tensor.bytes().get(index * tensor.dtype().size()..)?;
        Some(match tensor.dtype() {
            DType::Fp16 => Self::Float(f16::from_le_bytes(*bytes.first_chunk()?).to_f64()),
            DType::Bf16 => Self::Float(bf16::from_le_bytes(*bytes.first_chunk()?).to_f64()),
            DType::Fp32 => Self::Float(f32::from_le_bytes(*bytes.first_chunk()?).into()),
            DType::Fp64 => Self::Float(f64::from_le_bytes(*bytes.first_chunk()?)),
            DType::Int32 => Self::int(i32::from_le_bytes(*bytes.first_chunk()?)),
            DType::Int64 => Self::int(i64::from_le_bytes(*bytes.first_chunk()?)),
            DType::Uint8 | DType::Bool => Self::int(*bytes.first()?),
        })
    }
}

impl Contents {
    /// Converts the elements to `dtype` as a cast does. Only a wide integer can depend on the batch size.
    pub fn of(dtype: DType, shape: &[usize], elements: &[Element]) -> Option<Self> {
        if elements.iter().any(|element| element.real().is_none()) {
            let sizes = elements.iter().map(|element| element.size()).collect::<Option<_>>()?;
            return matches!(dtype, DType::Int32 | DType::Int64).then_some(Self::Sizes(sizes));
        }
        let whole = |element: &Element| match *element {
            Element::Int(size) => size.base,
            Element::Float(value) => value as i64,
        };
        let tensor = if dtype.is_float() || dtype == DType::Bool {
            Tensor::from_values(dtype, shape, elements.iter().filter_map(|element| element.real()))
        } else {
            let low_bytes = |element| whole(element).to_le_bytes().into_iter().take(dtype.size());
            Tensor::from_bytes(dtype, shape, elements.iter().flat_map(low_bytes).collect())
        };
        tensor.ok().map(Self::Constant)
    }
}

impl Value {
    pub fn of_tensor(name: &str, tensor: Tensor, contents: fn(Tensor) -> Contents) -> Self {
        let shape = tensor.shape().iter().map(|&size| Size::from(size as i64)).collect();
        Self { name: name.to_owned(), dtype: tensor.dtype(), shape, contents: contents(tensor) }
    }

    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    pub fn ty(&self) -> TensorType {
        TensorType::new(self.dtype, Vec::from_iter(self.shape.iter().map(|size| size.declared())))
    }

    pub fn is_known(&self) -> bool {
        matches!(self.contents, Contents::Constant(_) | Contents::Sizes(_))
    }

    /// The size of an axis that must not depend on the batch size.
    pub fn fixed_size(&self, axis: usize) -> Outcome<i64> {
        let size = self.shape.get(axis).ok_or_else(|| format!("`{}` has no axis {axis}", self.name))?;
        size.fixed().ok_or_else(|| format!("axis {axis} of `{}` depends on the batch size", self.name))
    }

    /// An axis that counts from the end if it is negative.
    pub fn axis(&self, axis: i64) -> Outcome<usize> {
        wrap_axis(axis, self.rank())
    }

    /// The element at a row-major position, if it is known.
    pub fn element(&self, index: usize) -> Option<Element> {
        match &self.contents {
            Contents::Constant(tensor) => Element::of(tensor, index),
            Contents::Sizes(sizes) => sizes.get(index).copied().map(Element::Int),
            _ => None,
        }
    }

    /// The element at a place in a shape that this value broadcasts to.
    pub fn at(&self, place: &[usize]) -> Option<Element> {
        let own = place.get(place.len().checked_sub(self.rank())?..)?;
        let step = |index: usize, (size, &cell): (&Size, &usize)| match size.base {
            1 => index,
            size => index * size as usize + cell,
        };
        self.element(self.shape.iter().zip(own).fold(0, step))
    }

    pub fn has_one_element(&self) -> bool {
        self.shape.iter().all(|&size| size == Size::ONE)
    }

    /// The only element, if it is known and an fp32 attribute holds it exactly.
    pub fn as_attr(&self) -> Option<f32> {
        let value = self.element(0).filter(|_| self.has_one_element())?.real()?;
        let is_exact = f64::from(value as f32) == value && (self.dtype.is_float() || value.abs() < 1e7);
        is_exact.then_some(value as f32)
    }

    /// The elements of an input that configures a node, such as a shape. A weight counts with its first value.
    fn settings(&self) -> Outcome<Vec<Element>> {
        const MOST: usize = 1 << 16;
        match &self.contents {
            Contents::Computed => Err(format!("`{}` is only known at run time", self.name)),
            Contents::Sizes(sizes) => Ok(sizes.iter().copied().map(Element::Int).collect()),
            Contents::Weight(tensor) | Contents::Constant(tensor) if tensor.len() <= MOST => {
                Ok((0..tensor.len()).filter_map(|index| Element::of(tensor, index)).collect())
            }
            _ => Err(format!("`{}` has too many elements", self.name)),
        }
    }

    pub fn sizes(&self) -> Outcome<Vec<Size>> {
        let sizes: Option<_> = self.settings()?.into_iter().map(Element::size).collect();
        sizes.ok_or_else(|| format!("`{}` must hold integers", self.name))
    }

    pub fn ints(&self) -> Outcome<Vec<i64>> {
        let values: Option<_> = self.sizes()?.into_iter().map(Size::fixed).collect();
        values.ok_or_else(|| format!("`{}` depends on the batch size", self.name))
    }

    pub fn reals(&self) -> Outcome<Vec<f64>> {
        let values: Option<_> = self.settings()?.into_iter().map(Element::real).collect();
        values.ok_or_else(|| format!("`{}` depends on the batch size", self.name))
    }

    /// The only entry of one of the lists above.
    pub fn only<T: Copy>(&self, list: fn(&Self) -> Outcome<Vec<T>>) -> Outcome<T> {
        match list(self)?[..] {
            [entry] => Ok(entry),
            _ => Err(format!("`{}` must hold one number", self.name)),
        }
    }
}

pub(crate) fn wrap_axis(axis: i64, rank: usize) -> Outcome<usize> {
    let count = rank as i64;
    if !(-count..count).contains(&axis) {
        return Err(format!("it names axis {axis} of a tensor that has {rank}"));
    }
    Ok(axis.rem_euclid(count) as usize)
}
