//! Blocks: variables and the ops that use them.

use indexmap::IndexMap;

use super::{Op, Opaque, TensorType, Var};

/// Declared variables and a list of ops. A sub-block also sees the variables around it.
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct Block {
    /// The ops, in the order they run.
    pub ops: Vec<Op>,
    vars: IndexMap<String, Var, foldhash::fast::RandomState>,
    pub(crate) paddle: Opaque,
}

impl Block {
    /// The variables declared here, in order.
    pub fn vars(&self) -> impl ExactSizeIterator<Item = &Var> {
        self.vars.values()
    }

    /// The variable of that name, if it is declared here.
    pub fn var(&self, name: &str) -> Option<&Var> {
        self.vars.get(name)
    }

    /// Declares a variable, replacing any of the same name.
    pub fn declare(&mut self, var: Var) {
        self.vars.insert(var.name.clone(), var);
    }

    /// Keeps only the declarations that `keep` accepts.
    pub fn retain_vars(&mut self, mut keep: impl FnMut(&Var) -> bool) {
        self.vars.retain(|_, var| keep(var));
    }

    /// For changing anything but the name.
    pub(crate) fn var_mut(&mut self, name: &str) -> Option<&mut Var> {
        self.vars.get_mut(name)
    }

    pub(crate) fn vars_mut(&mut self) -> impl Iterator<Item = &mut Var> {
        self.vars.values_mut()
    }

    pub(crate) fn ty(&self, name: &str) -> Option<&TensorType> {
        self.var(name)?.ty.as_ref()
    }

    /// Every op, those of sub-blocks included, in program order.
    pub(crate) fn nested_ops(&self) -> impl Iterator<Item = &Op> {
        self.ops.iter().flat_map(Op::nested)
    }

    /// This block and every block inside it.
    pub(crate) fn nested_blocks(&self) -> impl Iterator<Item = &Block> {
        std::iter::once(self).chain(self.nested_ops().flat_map(|op| &op.blocks))
    }
}
