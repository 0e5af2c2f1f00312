//! One definition per op: slots, attributes, shape rule, gradient, precision class, traits and lowering.

mod activation;
mod average;
mod call;
mod collective;
mod compare;
mod control;
mod conv;
mod convert;
mod create;
mod custom;
mod def;
mod elementwise;
mod emitting;
mod extras;
mod gradient;
mod index;
mod infer;
mod join;
mod loss;
mod lower;
mod matmul;
mod norm;
mod optimizer;
mod outline;
mod pool;
mod position;
mod random;
mod rearrange;
mod recurrent;
mod reduce;
mod resize;
mod rounding;
mod rows;
mod rules;
mod scaler;
mod scatter;
mod shape;
mod sizes;
mod softmax;
mod sort;
#[cfg(all(test, feature = "run"))]
mod tests;
mod traits;
mod window;

use std::sync::{LazyLock, PoisonError, RwLock};

use crate::collections::HashMap;
use crate::ir::Op;
pub(crate) use call::Call;
pub use custom::{CustomOp, SlotPrecision};
pub use def::Precision;
pub(crate) use def::{Holds, OpDef, Slot};
pub(crate) use extras::EDGES;
pub(crate) use gradient::{Gradient, Grads};
pub(crate) use infer::{Infer, types_at};
pub(crate) use lower::Lower;
#[cfg(feature = "run")]
pub(crate) use lower::RandomStream;
pub(crate) use matmul::LayerRecipe;
pub(crate) use outline::{KEPT, MEASURED, TIED};
pub(crate) use rearrange::PYTHON_BOUNDS;
use traits::Traits;
pub(crate) use traits::{Form, Labels, Linear, Makes, Usage, linearity};

/// The attribute in which the unknown op that stands for an ONNX node or a PIR op says why it was not translated.
/// It is empty if that only follows from another such node.
pub(crate) const UNTRANSLATED: &str = "untranslated";

/// Why an op does not fit its definition. The caller adds which op it is.
pub(crate) type OpResult<T = ()> = Result<T, String>;

/// A title for the manual, and the definitions under it.
type Family = (&'static str, fn() -> Vec<OpDef>);

const FAMILIES: &[Family] = &[
    ("Copies and conversions", convert::defs),
    ("Arithmetic", elementwise::defs),
    ("Functions of one tensor", activation::defs),
    ("Comparisons and logic", compare::defs),
    ("Reductions", reduce::defs),
    ("Shapes", shape::defs),
    ("Sizes", sizes::defs),
    ("Joining and slicing", join::defs),
    ("Padding and reordering", rearrange::defs),
    ("Indexing", index::defs),
    ("Scattering", scatter::defs),
    ("Positions", position::defs),
    ("Sorting", sort::defs),
    ("Constants", create::defs),
    ("Random numbers", random::defs),
    ("Matrix products", matmul::defs),
    ("Convolution", conv::defs),
    ("Pooling", pool::defs),
    ("Resizing and sampling", resize::defs),
    ("Normalisation", norm::defs),
    ("Softmax", softmax::defs),
    ("Recurrent layers", recurrent::defs),
    ("Losses", loss::defs),
    ("Optimizers", optimizer::defs),
    ("Averaged weights", average::defs),
    ("Loss scaling", scaler::defs),
    ("Collectives", collective::defs),
    ("Control flow", control::defs),
];

/// Every family's definitions, without the `_grad` ops that follow from them.
fn builtin() -> Vec<OpDef> {
    FAMILIES.iter().flat_map(|(_, defs)| defs()).collect()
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

/// An op with its definition, or else with its outline: for asking what it means, not for running it.
pub(crate) fn describe(op: &Op) -> Option<Call<'_>> {
    meaning(&op.kind).map(|def| Call { op, def })
}

fn meaning(kind: &str) -> Option<&'static OpDef> {
    find(kind).or_else(|| outline::outline(kind))
}

/// The form of an op type, which is [`Form::Other`] for one that we know nothing of.
pub(crate) fn form(kind: &str) -> Form {
    meaning(kind).map_or(Form::Other, |def| def.traits.form)
}

pub(crate) fn is_collective(kind: &str) -> bool {
    form(kind) == Form::Collective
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
