//! Sampling at coordinates.

use super::Rule;

pub(super) const RULES: &[Rule] = &[];
