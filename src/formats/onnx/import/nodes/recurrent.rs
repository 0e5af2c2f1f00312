//! Recurrent layers.

use super::Rule;

pub(super) const RULES: &[Rule] = &[];
