//! Writes to chosen places.

use super::Rule;

pub(super) const RULES: &[Rule] = &[];
