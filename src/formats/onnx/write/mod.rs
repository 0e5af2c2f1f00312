//! Changes a model's own graph and writes it, so that all that halfpass does not understand survives.
//!
//! `plan` spells the rewrite's decisions out for each value, `retype` edits the graph to match, `fp8`
//! quantises matmuls after `opset` has made room for that, `weights` replaces stored values, and `file` writes the result.

mod file;
mod fp8;
mod opset;
mod plan;
mod retype;
mod weights;

pub(crate) use fp8::Fp8Layer;
pub(crate) use plan::Precisions;
