//! The slots of carried ops, which are named after their positions unless a pass or a plan must know them.

use crate::ir::{Slots, grad_name};

pub(super) const PARAM: &str = "Param";
pub(super) const GRADIENT: &str = "Grad";
pub(super) const PARAM_OUT: &str = "ParamOut";
/// The persistables that an op may overwrite besides its first operand.
pub(super) const UPDATED: &str = "Updated";

/// The ops on Python's lists, which a plan runs itself: PIR's name, our type, and the slots of operands and results.
const ARRAY_OPS: [(&str, &str, [&[&str]; 2]); 8] = [
    ("1.create_array", "create_array", [&[], &["Out"]]),
    ("1.assign_array", "assign", [&["X"], &["Out"]]),
    ("1.array_write_", "write_to_array", [&["Array", "X", "I"], &["Out"]]),
    ("1.array_read", "read_from_array", [&["X", "I"], &["Out"]]),
    ("1.array_length", "lod_array_length", [&["X"], &["Out"]]),
    ("1.array_to_tensor", "tensor_array_to_tensor", [&["X"], &["Out", "OutIndex"]]),
    ("1.slice_array", "slice", [&["Input", "StartsTensor", "EndsTensor"], &["Out"]]),
    ("1.slice_array_dense", "slice", [&["Input", "StartsTensor"], &["Out"]]),
];

/// Our type for an op on arrays.
pub(super) fn array_kind(name: &str) -> Option<&'static str> {
    ARRAY_OPS.iter().find(|row| row.0 == name).map(|row| row.1)
}

#[derive(Clone, Copy)]
pub(super) enum Side {
    Operands,
    Results,
}

impl Side {
    /// The slot that the reader gives a position of the op that PIR calls `name`.
    pub fn slot(self, name: &str, position: usize) -> String {
        let known =
            ARRAY_OPS.iter().find(|row| row.0 == name).and_then(|row| row.2[self as usize].get(position));
        known.map_or_else(|| format!("{}{position}", ["X", "Out"][self as usize]), |slot| (*slot).to_owned())
    }

    /// The variables there, also if the slot has since been found to belong to a gradient or an optimizer.
    pub fn names<'a>(self, slots: &'a Slots, name: &str, position: usize) -> &'a [String] {
        let plain = self.slot(name, position);
        let of_optimizer = [&[PARAM, GRADIENT][..], &[PARAM_OUT]][self as usize].get(position).copied();
        let candidates = [Some(&*plain), Some(&*grad_name(&plain)), of_optimizer];
        candidates
            .into_iter()
            .flatten()
            .map(|slot| slots.get(slot))
            .find(|it| !it.is_empty())
            .unwrap_or_default()
    }
}
