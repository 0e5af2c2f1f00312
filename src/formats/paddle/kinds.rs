//! Tells data, parameters, state and temporaries apart. Exports and old files do not flag them all.

use super::wire::VarDesc;
use crate::collections::HashSet;
use crate::ir::{Op, Role, TensorType, VarKind};

/// The first release whose files flag their data variables.
const FLAGS_DATA: i64 = 1_006_000;

/// The kind that a variable's own flags give it.
pub(super) fn flagged(desc: &VarDesc) -> VarKind {
    if desc.need_check_feed() {
        VarKind::Data
    } else if desc.is_parameter() {
        VarKind::Param
    } else if desc.persistable() {
        VarKind::State
    } else {
        VarKind::Temp
    }
}

/// Whether a file may have parameters without the flag: exporting drops it, and old releases lack it.
pub(super) fn params_may_be_unflagged(is_export: bool, vars: &[VarDesc]) -> bool {
    is_export || !vars.iter().any(VarDesc::is_parameter)
}

/// What the ops of a file say about the variables of its top block.
#[derive(Default)]
pub(super) struct Evidence<'a> {
    fed: HashSet<&'a str>,
    written: HashSet<&'a str>,
    optimized: HashSet<&'a str>,
    statistics: HashSet<&'a str>,
    read_by_model: HashSet<&'a str>,
    read_by_update: HashSet<&'a str>,
    unflagged_params: bool,
    unflagged_data: bool,
}

impl<'a> Evidence<'a> {
    pub fn new(ops: &'a [Op], fed: &'a [String], vars: &[VarDesc], version: i64) -> Self {
        let mut evidence = Self {
            fed: fed.iter().map(String::as_str).collect(),
            unflagged_params: params_may_be_unflagged(!fed.is_empty(), vars),
            unflagged_data: version < FLAGS_DATA
                && fed.is_empty()
                && !vars.iter().any(VarDesc::need_check_feed),
            ..Self::default()
        };
        if evidence.unflagged_params || evidence.unflagged_data {
            ops.iter().flat_map(Op::nested).for_each(|op| evidence.note(op));
        }
        evidence
    }

    fn note(&mut self, op: &'a Op) {
        self.written.extend(op.outputs.names());
        if matches!(op.role, Role::Forward | Role::Backward) {
            self.read_by_model.extend(op.inputs.names());
        } else {
            self.read_by_update.extend(op.inputs.names());
        }
        if op.inputs.first("Grad").is_some() {
            self.optimized.extend(op.inputs.get("Param").iter().map(String::as_str));
        }
        let statistics = op.inputs.entries().filter(|(slot, _)| matches!(*slot, "Mean" | "Variance"));
        self.statistics.extend(statistics.map(|(_, name)| name));
    }

    pub fn kind(&self, desc: &VarDesc, ty: Option<&TensorType>) -> VarKind {
        let name = desc.name();
        let is_constant = !self.written.contains(name);
        match (flagged(desc), ty) {
            _ if self.fed.contains(name) => VarKind::Data,
            (VarKind::Temp, Some(_))
                if self.unflagged_data && is_constant && self.read_by_model.contains(name) =>
            {
                VarKind::Data
            }
            (VarKind::State, Some(ty)) if self.unflagged_params && desc.is_parameter.is_none() => {
                // The learning rate is a constant too, but only the update reads it.
                let serves_update = self.read_by_update.contains(name) && !self.read_by_model.contains(name);
                let is_weight = is_constant && !self.statistics.contains(name) && !serves_update;
                let could_be = ty.dtype.is_float() && ty.dims().is_some();
                if could_be && (is_weight || self.optimized.contains(name)) {
                    VarKind::Param
                } else {
                    VarKind::State
                }
            }
            (kind, _) => kind,
        }
    }
}
