//! Measures a rewrite against fp32, finds the op at fault, and searches for a policy that cures it.
//!
//! One session holds the fp32 state. The fp32 program and each rewrite run over it as blocks (`trace`), so all
//! see the same weights and share one arena. A `probe` after each op reduces its result to a few numbers and
//! a sample on the device. Only outputs, the loss and the weights' gradients reach the host whole.

mod charts;
mod cure;
mod diagnose;
mod drawing;
mod findings;
mod headroom;
mod html;
mod measure;
mod model;
mod probe;
mod reading;
mod report;
mod svg;
mod trace;
mod updates;

pub(crate) use cure::{Cure, Search};
pub(crate) use drawing::draw;
pub(crate) use findings::Finding;
pub(crate) use html::page;
pub(crate) use measure::{Auditor, Measurement};
pub(crate) use model::{Model, Subject};
pub(crate) use report::{Report, Row};
