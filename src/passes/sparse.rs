//! Makes the gradients of Paddle's sparse embeddings dense, since no op unscales, checks or casts sparse rows.

use crate::collections::HashMap;
use crate::error::{Error, Result};
use crate::ir::{Attr, Block, Op, TensorType};
use crate::setting::setting_at;

fn is_set(op: &Op, attr: &str) -> bool {
    op.attrs.get(attr).and_then(Attr::as_bool) == Some(true)
}

/// Changes no result. So it does nothing beside a lazy optimizer, which passes over the rows that have no gradient.
pub(super) fn make_gradients_dense(block: &mut Block) {
    if block.ops.iter().any(|op| is_set(op, "lazy_mode")) {
        return;
    }
    let mut dense: HashMap<String, TensorType> = HashMap::default();
    let mut ops = std::mem::take(&mut block.ops);
    for op in &mut ops {
        let ty = if op.kind.starts_with("lookup_table") && is_set(op, "is_sparse") {
            op.attrs.set("is_sparse", false);
            op.attrs.set("remote_prefetch", false);
            op.inputs.first("W").and_then(|table| block.ty(table))
        } else {
            op.inputs.get("X").iter().find_map(|name| dense.get(name))
        };
        let Some(ty) = ty.cloned() else { continue };
        if matches!(op.kind.as_str(), "merge_selected_rows" | "get_tensor_from_selected_rows") {
            "assign".clone_into(&mut op.kind);
        }
        for name in op.outputs.names() {
            if let Some(var) = block.var_mut(name).filter(|var| var.ty.is_none()) {
                var.ty = Some(ty.clone());
                dense.insert(name.to_owned(), ty.clone());
            }
        }
    }
    block.ops = ops;
}

/// Refuses a gradient that an optimizer reads, that is still no dense tensor, and that would be unscaled or widened.
pub(super) fn refuse_remaining(
    block: &Block,
    is_scaled: bool,
    has_master: impl Fn(&str) -> bool,
) -> Result<()> {
    let pairs = block.nested_ops().filter_map(|op| op.inputs.first("Grad").zip(op.inputs.first("Param")));
    for (name, param) in pairs.filter(|(name, _)| block.var(name).is_some_and(|var| var.ty.is_none())) {
        let (edit, fix) = if is_scaled {
            ("unscaled".to_owned(), setting_at("loss_scale", "none"))
        } else if has_master(param) {
            (format!("widened for a master of `{param}`"), setting_at("level", "o1"))
        } else {
            continue;
        };
        return Err(Error::program(format!(
            "the gradient `{name}` is sparse, so it cannot be {edit}; \
             build the model without `sparse=True`, or use {fix}"
        )));
    }
    Ok(())
}
