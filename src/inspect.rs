//! What can be asked of a program without running it.

use crate::collections::HashSet;
use crate::error::Result;
use crate::ir::{Program, Var, VarKind};
use crate::passes::training_of;
use crate::text;
use crate::verify::declare_temporaries;

impl Program {
    /// Whether the program sums its gradients over several ranks.
    pub fn is_data_parallel(&self) -> bool {
        training_of(self).data_parallel.is_some()
    }

    /// Declares every temporary with its inferred type, so that the listing shows it.
    ///
    /// # Errors
    /// If the program is invalid.
    pub fn infer_types(&mut self) -> Result<()> {
        declare_temporaries(self)
    }

    /// A table of the parameters and other state, with their sizes.
    pub fn state_table(&self) -> String {
        let elements = |var: &Var| var.ty.as_ref().map_or(0, |ty| ty.elements_given(1));
        let bytes =
            |var: &Var| elements(var).saturating_mul(var.dtype().map_or(0, |dtype| dtype.size() as u64));
        let masters: HashSet<String> =
            training_of(self).masters.into_iter().map(|(_, master)| master).collect();
        let kind = |var: &Var| match var.kind {
            _ if masters.contains(&var.name) => "master",
            VarKind::Param if var.stop_gradient => "frozen",
            kind => kind.name(),
        };
        let state = || self.main.vars().filter(|var| var.is_persistable() && var.ty.is_some());
        let rows = state().map(|var| {
            let ty = var.ty.iter().map(ToString::to_string).collect();
            vec![
                var.name.clone(),
                kind(var).to_owned(),
                ty,
                elements(var).to_string(),
                bytes(var).to_string(),
            ]
        });
        let trainable = state().filter(|var| kind(var) == "param").map(elements).fold(0, u64::saturating_add);
        let total = text::bytes(state().map(bytes).fold(0, u64::saturating_add));
        let table = text::table(&["name", "kind", "type", "elements", "bytes"], 3, rows);
        format!("{table}{}; {total} in all\n", text::count(trainable, "trainable element"))
    }
}
