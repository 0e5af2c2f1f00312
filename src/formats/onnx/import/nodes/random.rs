//! Random numbers.

use super::Rule;

pub(super) const RULES: &[Rule] = &[];
