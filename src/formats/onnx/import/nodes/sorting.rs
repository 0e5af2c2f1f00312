//! Sorting and choosing.

use super::Rule;

pub(super) const RULES: &[Rule] = &[];
