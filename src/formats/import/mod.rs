//! What every front end shares: a typed builder of ops, which folds all that is known before a step runs.
//!
//! A front end is a table of translations. Each takes the values of a foreign op's inputs, and asks the graph
//! for its results. Shapes are followed as linear functions of the batch size, so that shape arithmetic folds away
//! while the batch axis stays open.

mod arithmetic;
mod attention;
pub(crate) mod graph;
mod layout;
pub(crate) mod size;
mod state;
pub(crate) mod value;

/// A result, or why an op cannot be translated.
pub(crate) type Outcome<T> = Result<T, String>;
