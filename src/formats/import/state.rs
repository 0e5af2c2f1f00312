//! Gives a translation its weights, or fits it to those that a session holds.

use super::graph::constant_op;
use super::value::{Contents, Value};
use crate::ir::{Program, State, VarKind};

impl Program {
    pub(in crate::formats) fn take_state(&mut self, state: State) {
        let held = match state {
            State::Weights(weights) => {
                let declared = weights.iter().filter(|(name, _)| self.main.var(name).is_some());
                return self.weights.extend(declared.map(|(name, tensor)| (name.clone(), tensor.clone())));
            }
            State::Held(held) => held,
        };
        // A session cannot gain state, so a constant that only these sizes need becomes an op.
        for (name, tensor) in std::mem::take(&mut self.weights) {
            let is_new = |name: &str| !held.dtypes.contains_key(name);
            let Some(var) = self.main.var_mut(&name).filter(|var| is_new(&name) && !var.is_trainable())
            else {
                continue;
            };
            let value = Value::of_tensor(&name, tensor.clone(), Contents::Constant);
            if let Some(op) = constant_op(&value, &tensor, usize::MAX) {
                var.kind = VarKind::Temp;
                self.main.ops.insert(0, op.output("Out", name));
            }
        }
        self.sizing.held = Some(held.clone());
    }
}
