//! A step's forward and backward pass as a block that changes no state, for looking inside a step.

use std::collections::HashMap;

use crate::ir::{Attrs, Block, Names, Op, Program, Role, TensorType, Var, VarKind};

/// The ops of a step up to the last gradient, with the same random numbers as the step itself.
pub(crate) struct Replay {
    /// The ops as the program has them, for naming them and for finding out what they read.
    pub original: Block,
    /// Copies the state that those ops write.
    prologue: Vec<Op>,
    aliases: HashMap<String, String>,
    /// The data variable that stands in for the loss scale, and its type.
    pub scale: Option<(String, TensorType)>,
    pub names: Names,
}

impl Replay {
    /// `program` has its temporaries declared, and `scale` is its loss scale.
    pub fn of(program: &Program, scale: Option<&str>) -> Self {
        let ops = &program.main.ops;
        let check = ops.iter().position(|op| op.kind == "check_finite_and_unscale");
        let last_gradient = || ops.iter().rposition(|op| matches!(op.role, Role::Forward | Role::Backward));
        let mut original = program.main.clone();
        original.ops.truncate(check.or_else(|| Some(last_gradient()? + 1)).unwrap_or(0));
        original.ops.iter_mut().for_each(|op| op.visit_mut(&mut keep_on_this_rank));

        let (mut names, mut aliases, mut prologue) = (Names::of(program), HashMap::new(), Vec::new());
        let scale = scale.and_then(|name| original.var(name)).filter(|var| var.is_persistable());
        let scale = scale.and_then(|var| {
            let alias = names.fresh(&var.name);
            aliases.insert(var.name.clone(), alias.clone());
            Some((alias, var.ty.clone()?))
        });
        for name in original.nested_ops().flat_map(|op| op.outputs.names()) {
            if original.var(name).is_some_and(Var::is_persistable) && !aliases.contains_key(name) {
                let alias = names.fresh(name);
                prologue.push(Op::new("assign").input("X", name).output("Out", &alias));
                aliases.insert(name.to_owned(), alias);
            }
        }
        Self { original, prologue, aliases, scale, names }
    }

    /// What the replayed block calls a variable of the program.
    pub fn alias<'a>(&'a self, name: &'a str) -> &'a str {
        self.aliases.get(name).map_or(name, String::as_str)
    }

    /// The block to run. `probes[i]` are further ops that follow op `i` of [`Self::original`].
    pub fn block(&self, probes: Vec<Vec<Op>>) -> Block {
        let mut block = self.original.clone();
        for (name, alias) in &self.aliases {
            let is_fed = self.scale.as_ref().is_some_and(|(scale, _)| scale == alias);
            if let Some(ty) = self.original.ty(name) {
                block.declare(Var::new(
                    alias,
                    if is_fed { VarKind::Data } else { VarKind::Temp },
                    ty.clone(),
                ));
            }
        }
        let mut probes = probes.into_iter();
        for mut op in std::mem::replace(&mut block.ops, self.prologue.clone()) {
            op.rename_all(&self.aliases);
            block.ops.push(op);
            block.ops.extend(probes.next().into_iter().flatten());
        }
        block
    }
}

/// Each rank replays on its own, as often as it needs to.
fn keep_on_this_rank(op: &mut Op) {
    if op.kind.starts_with("c_allreduce_") || op.kind == "c_broadcast" {
        "assign".clone_into(&mut op.kind);
        op.attrs = Attrs::default();
    }
}
