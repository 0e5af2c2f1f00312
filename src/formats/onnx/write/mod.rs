//! Changes a model's own graph and writes it, so that all that halfpass does not understand survives.
//!
//! `plan` spells the rewrite's decisions out for each value, `retype` edits the graph to match,
//! `weights` replaces stored values, and `file` writes the result.

mod file;
mod plan;
mod retype;
mod weights;

pub(crate) use plan::Precisions;
