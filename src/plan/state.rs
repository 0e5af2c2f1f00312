//! Where the variables that outlast a step lie.

use indexmap::IndexMap;

use super::memory::{MATMUL_ALIGNMENT, VECTOR_ALIGNMENT, aligned};
use crate::error::{Error, Result};
use crate::ir::{DType, Program, TensorType, Var, VarKind};

/// The layout of every persistable tensor of a program: one flat run for each kind of variable and dtype.
#[derive(Debug, Clone, Default)]
pub(crate) struct State {
    pub vars: IndexMap<String, StateVar>,
    pub bytes: usize,
}

/// The place of one persistable tensor, which is row-major.
#[derive(Debug, Clone)]
pub(crate) struct StateVar {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub offset: usize,
    pub bytes: usize,
}

impl State {
    /// Where main and startup both declare a variable, main's type wins.
    pub fn of(program: &Program) -> Result<Self> {
        let mut vars: IndexMap<&str, (&Var, &TensorType)> = IndexMap::new();
        for var in program.main.vars().chain(program.startup.vars()).filter(|var| var.is_persistable()) {
            if let Some(ty) = var.ty.as_ref().filter(|ty| ty.dims().is_some()) {
                vars.entry(&var.name).or_insert((var, ty));
            }
        }
        vars.sort_by_key(|_, (var, ty)| (var.kind != VarKind::Param, ty.dtype));
        let mut state = Self::default();
        for (name, (_, ty)) in vars {
            let shape = sized(name, ty)?;
            let bytes = shape.iter().product::<usize>() * ty.dtype.size();
            let alignment = if shape.len() > 1 { MATMUL_ALIGNMENT } else { VECTOR_ALIGNMENT };
            let offset = aligned(state.bytes, alignment);
            state.bytes = offset.saturating_add(bytes);
            state.vars.insert(name.to_owned(), StateVar { dtype: ty.dtype, shape, offset, bytes });
        }
        Ok(state)
    }
}

/// The sizes of a tensor's axes, if they are all known and its size in bytes is far from overflowing.
pub(super) fn sized(name: &str, ty: &TensorType) -> Result<Vec<usize>> {
    let dims = ty.dims().ok_or_else(|| Error::data(format!("`{name}` is {ty}; give every axis a size")))?;
    match dims.iter().try_fold(1usize, |len, &size| len.checked_mul(size.max(1))) {
        Some(len) if len <= 1 << 56 => Ok(dims),
        _ => Err(Error::program(format!("`{name}` would be {ty}, which no machine can hold"))),
    }
}
