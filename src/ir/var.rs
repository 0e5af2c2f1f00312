//! Variables.

use super::{DType, Opaque, TensorType};

/// Where a variable's value comes from, and how long it lasts.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum VarKind {
    /// Fed from outside on every step.
    Data,
    /// A weight; kept between steps.
    Param,
    /// Anything else kept between steps: statistics, optimizer state, the loss scale.
    State,
    /// Computed anew on every step.
    Temp,
}

impl VarKind {
    /// The name used in files, such as `param`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Data => "data",
            Self::Param => "param",
            Self::State => "state",
            Self::Temp => "temp",
        }
    }
}

/// A named tensor. Ops may write it more than once.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Var {
    /// The name that ops use.
    pub name: String,
    /// Where the value comes from.
    pub kind: VarKind,
    /// `None` for what is no dense tensor of a supported dtype, such as one of Paddle's scopes.
    pub ty: Option<TensorType>,
    /// The backward pass stops here. On a parameter it means "not trainable".
    pub stop_gradient: bool,
    pub(crate) paddle: Opaque,
}

impl Var {
    /// A tensor variable that gradients flow through.
    pub fn new(name: impl Into<String>, kind: VarKind, ty: TensorType) -> Self {
        Self { name: name.into(), kind, ty: Some(ty), stop_gradient: false, paddle: None }
    }

    /// The dtype, if the variable is a tensor.
    pub fn dtype(&self) -> Option<DType> {
        self.ty.as_ref().map(|ty| ty.dtype)
    }

    /// Whether the value is kept between steps.
    pub fn is_persistable(&self) -> bool {
        matches!(self.kind, VarKind::Param | VarKind::State)
    }

    /// Whether an optimizer should update it.
    pub fn is_trainable(&self) -> bool {
        self.kind == VarKind::Param && !self.stop_gradient && self.dtype().is_some_and(DType::is_float)
    }
}
