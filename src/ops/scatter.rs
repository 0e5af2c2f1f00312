//! Scattering.

use super::OpDef;

pub(super) fn defs() -> Vec<OpDef> {
    Vec::new()
}
