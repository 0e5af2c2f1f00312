//! One definition per op: slots, attributes, shape rule, gradient, precision class and lowering.

mod call;
mod convert;
mod def;
mod gradient;
mod infer;
mod lower;

use std::collections::HashMap;
use std::sync::{LazyLock, PoisonError, RwLock};

pub(crate) use call::Call;
pub use def::Precision;
pub(crate) use def::{Holds, OpDef, Slot};
pub(crate) use gradient::{Gradient, Grads};
pub(crate) use infer::Infer;
pub(crate) use lower::{Lower, RandomStream};

/// Why an op does not fit its definition. The caller adds which op it is.
pub(crate) type OpResult<T = ()> = Result<T, String>;

/// Every family's definitions, without the `_grad` ops that follow from them.
fn builtin() -> Vec<OpDef> {
    [convert::defs].into_iter().flat_map(|family| family()).collect()
}

/// Definitions are never removed, so they are leaked and handed out as `'static`.
static REGISTRY: LazyLock<RwLock<HashMap<&'static str, &'static OpDef>>> = LazyLock::new(|| {
    let defs = builtin().into_iter().flat_map(OpDef::with_grad_op);
    RwLock::new(defs.map(leak).collect())
});

fn leak(def: OpDef) -> (&'static str, &'static OpDef) {
    let def: &'static OpDef = Box::leak(Box::new(def));
    (&def.name, def)
}

/// The definition of an op type, if there is one.
pub(crate) fn find(kind: &str) -> Option<&'static OpDef> {
    REGISTRY.read().unwrap_or_else(PoisonError::into_inner).get(kind).copied()
}

/// Every definition, by name.
pub(crate) fn all() -> Vec<&'static OpDef> {
    let mut defs: Vec<_> =
        REGISTRY.read().unwrap_or_else(PoisonError::into_inner).values().copied().collect();
    defs.sort_by_key(|def| &def.name);
    defs
}

/// Adds a definition and its `_grad` op, unless either name is taken.
pub(crate) fn register(def: OpDef) -> OpResult {
    let defs = def.with_grad_op();
    let mut registry = REGISTRY.write().unwrap_or_else(PoisonError::into_inner);
    if let Some(taken) = defs.iter().find(|def| registry.contains_key(def.name.as_str())) {
        return Err(format!("the op type `{}` is already defined; choose another name", taken.name));
    }
    registry.extend(defs.into_iter().map(leak));
    Ok(())
}
