//! Variables to and from VarDesc.

use std::sync::Arc;

use super::wire::{DenseDesc, Packer, TensorDesc, VarDesc, VarExtras, VarType, damaged, pack, unpack};
use crate::formats::limits;
use crate::ir::{DType, TensorType, Var, VarKind};

pub(super) const DENSE: i32 = 7;
pub(super) const FEED_HOLDER: i32 = 9;
pub(super) const FETCH_HOLDER: i32 = 10;
const STEP_SCOPES: i32 = 11;

/// Checks what Paddle requires of a variable, and returns its type if it is a tensor that the IR can describe.
pub(super) fn tensor_type(desc: &VarDesc) -> Result<Option<TensorType>, String> {
    let name = desc.name.as_ref().ok_or_else(|| damaged("a variable has no name"))?;
    let untyped = || damaged(format_args!("the variable `{name}` has no type"));
    let ty = desc.ty.as_ref().filter(|ty| ty.kind.is_some()).ok_or_else(untyped)?;
    let Some(dense) = ty.dense.as_ref().filter(|_| ty.kind() == DENSE) else { return Ok(None) };
    let tensor = dense.tensor.as_ref().filter(|tensor| tensor.dtype.is_some()).ok_or_else(untyped)?;
    limits::check_shape(&tensor.dims).map_err(|why| format!("the variable `{name}`: {why}"))?;
    Ok(DType::from_code(tensor.dtype().into()).map(|dtype| TensorType::new(dtype, shape(tensor))))
}

/// Paddle multiplies unknown sizes like any others, so every negative size is an unknown one.
fn shape(tensor: &TensorDesc) -> Vec<i64> {
    tensor.dims.iter().map(|&size| size.max(-1)).collect()
}

/// The variable has extras only if writing it without them would give other bytes.
pub(super) fn split(mut desc: VarDesc, kind: VarKind, packer: &mut Packer) -> Result<Var, String> {
    let ty = tensor_type(&desc)?;
    let name = desc.name().to_owned();
    let mut var = Var { name, kind, ty, stop_gradient: desc.stop_gradient(), paddle: None };
    if var.ty.is_some() && join(&var)? == desc {
        return Ok(var);
    }
    desc.name = None;
    desc.stop_gradient = desc.stop_gradient.map(|_| false);
    if let Some(dense) = desc.ty.as_mut().and_then(|ty| ty.dense.as_mut()).filter(|_| var.ty.is_some()) {
        dense.tensor.take_if(|tensor| shape(tensor) == tensor.dims);
    }
    var.paddle = packer.pack(&VarExtras { rest: Some(desc), kind: Some(kind.name().to_owned()) });
    Ok(var)
}

pub(super) fn join(var: &Var) -> Result<VarDesc, String> {
    let extras = unpack::<VarExtras>(&var.paddle)?.unwrap_or_default();
    let has_same_kind = extras.kind() == var.kind.name();
    let mut desc =
        extras.rest.unwrap_or_else(|| VarDesc { stop_gradient: Some(false), ..VarDesc::default() });
    desc.name = Some(var.name.clone());
    desc.stop_gradient = if var.stop_gradient { Some(true) } else { desc.stop_gradient };
    if !has_same_kind {
        desc.persistable = Some(var.is_persistable());
        desc.need_check_feed = (var.kind == VarKind::Data).then_some(true);
        // Saying so keeps a constant from being taken for a parameter in an inference export.
        desc.is_parameter = var.is_persistable().then_some(var.kind == VarKind::Param);
    }
    let stored = desc.ty.take();
    desc.ty = Some(match &var.ty {
        Some(ty) => {
            let stored = stored.filter(|stored| stored.kind() == DENSE);
            let as_read = stored.as_ref().and_then(|stored| stored.dense.as_ref()?.tensor.as_ref());
            let dims =
                as_read.filter(|tensor| shape(tensor) == ty.shape).map_or(&ty.shape, |tensor| &tensor.dims);
            let tensor = Some(TensorDesc { dtype: Some(ty.dtype.code() as i32), dims: dims.clone() });
            let usual_level = (!var.is_persistable()).then_some(0);
            let lod_level = stored
                .as_ref()
                .and_then(|stored| stored.dense.as_ref())
                .map_or(usual_level, |dense| dense.lod_level);
            VarType {
                kind: Some(DENSE),
                dense: Some(DenseDesc { tensor, lod_level }),
                ..stored.unwrap_or_default()
            }
        }
        None => stored.unwrap_or_else(|| of_kind(STEP_SCOPES)),
    });
    Ok(desc)
}

/// The extras of a variable that holds the scopes of a control-flow op.
pub(in crate::formats) fn scope_extras() -> Arc<serde_json::Value> {
    pack(&VarExtras {
        rest: Some(VarDesc { ty: Some(of_kind(STEP_SCOPES)), ..VarDesc::default() }),
        kind: None,
    })
}

pub(super) fn of_kind(kind: i32) -> VarType {
    VarType { kind: Some(kind), ..VarType::default() }
}
