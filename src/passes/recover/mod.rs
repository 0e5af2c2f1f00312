//! Recovers the training record of a program that has none: one of Paddle's, one written by hand or by an
//! earlier release, or one that was edited after a pass. No other module infers meaning from ops or names.

mod reduction;
mod rewrite;
mod roles;
#[cfg(test)]
mod tests;
mod update;

use crate::collections::HashMap;
use crate::ir::{Op, Program, Role, Training};

impl Program {
    /// Whether running the main program does more than evaluate it: it has a backward pass or an optimizer.
    pub fn trains(&self) -> bool {
        self.has_role(Role::Backward) || self.has_optimizer()
    }

    /// Also true of an optimizer whose ops do not say so in their role.
    pub(crate) fn has_optimizer(&self) -> bool {
        self.main.nested_ops().any(|op| op.role == Role::Optimize || op.is_optimizer())
    }
}

/// The program's own record if that still fits it, else what its ops show.
pub(crate) fn training_of(program: &Program) -> Training {
    program.recorded().map_or_else(|| recover(program), |record| record.training.clone())
}

/// As [`training_of`], for a pass that goes by roles: those that a hand-written program left out are filled in.
pub(super) fn training_with_roles(program: &mut Program) -> Training {
    roles::complete(program);
    training_of(program)
}

fn recover(program: &Program) -> Training {
    let ops = Ops::of(program);
    let seed = roles::seed(program);
    let mut training = Training {
        reduction: reduction::of_loss(program),
        seed: seed.and_then(|index| program.main.ops[index].outputs.names().next()).map(str::to_owned),
        learning_rate: update::learning_rate(&ops),
        grad_norm: update::grad_norm(&ops),
        accumulation: update::accumulation(&ops),
        data_parallel: update::ranks(&ops, seed),
        ..Training::default()
    };
    rewrite::recover(&ops, &mut training);
    training
}

/// Main's ops, those of sub-blocks included.
struct Ops<'a> {
    program: &'a Program,
    all: Vec<&'a Op>,
    /// The last op that writes each variable.
    writers: HashMap<&'a str, &'a Op>,
}

impl<'a> Ops<'a> {
    fn of(program: &'a Program) -> Self {
        let all: Vec<&Op> = program.main.nested_ops().collect();
        let plain = all.iter().filter(|op| op.blocks.is_empty());
        let writers = plain.flat_map(|&op| op.outputs.names().map(move |name| (name, op))).collect();
        Self { program, all, writers }
    }

    fn iter(&self) -> impl DoubleEndedIterator<Item = &'a Op> {
        self.all.iter().copied()
    }

    fn of_kind(&self, kind: &str) -> impl DoubleEndedIterator<Item = &'a Op> {
        self.iter().filter(move |op| op.kind == kind)
    }

    /// What `name` is computed from, if its writer is of this kind.
    fn source(&self, name: &str, kind: &str) -> Option<&'a str> {
        self.writers.get(name).filter(|op| op.kind == kind)?.inputs.first("X")
    }

    fn is_persistable(&self, name: &str) -> bool {
        self.program.main.var(name).is_some_and(|var| var.is_persistable())
    }
}

/// `name` without the number that [`crate::ir::Names`] adds when a name is taken.
fn stem(name: &str) -> &str {
    let numbered = name.rsplit_once('_').filter(|(_, number)| number.parse::<usize>().is_ok());
    numbered.map_or(name, |(stem, _)| stem)
}
