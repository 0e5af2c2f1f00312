//! Programs, blocks, variables and ops. Nothing here knows an op by name.

mod attr;
mod block;
mod display;
mod dtype;
mod float;
pub(crate) mod graph;
mod limits;
mod narrow;
mod op;
mod place;
mod program;
mod template;
mod tensor;
mod training;
mod var;

pub use attr::{Attr, Attrs, Number};
pub use block::Block;
pub use dtype::{DType, TensorType};
#[cfg(feature = "run")]
pub(crate) use float::{FloatFormat, non_float};
pub(crate) use limits::{GraphLimits, NodeLimits};
pub use narrow::Recipe;
pub(crate) use narrow::{Factor, NarrowFormat, Product};
pub(crate) use op::{Dialect, Origin};
pub use op::{Op, Role, Slots};
pub(crate) use place::{Place, common_module, enclosing};
pub(crate) use program::Names;
pub use program::Program;
#[cfg(feature = "run")]
pub(crate) use template::Held;
pub use template::Template;
pub(crate) use template::{Shapes, Sizing, Specialise, State, shapes_of};
pub use tensor::Tensor;
pub(crate) use training::{Accumulation, Ranks, Record, Reduction, Rewritten, Training};
pub use var::{Var, VarKind};

/// What a foreign format stores beyond this IR. Only that format's reader and writer look inside.
pub(crate) type Opaque = Option<std::sync::Arc<serde_json::Value>>;

/// Stands for "no variable" at one position of a slot that holds a list.
pub(crate) const EMPTY: &str = "@EMPTY@";

/// Ends the name of a gradient variable or slot.
pub(crate) const GRAD: &str = "@GRAD";

pub(crate) fn grad_name(name: &str) -> String {
    format!("{name}{GRAD}")
}
