//! Turns a forward pass with a loss into a training program.

use wildmatch::WildMatch;

use super::{Optimizer, Pass, append_backward, append_optimizer};
use crate::collections::HashSet;
use crate::error::{Error, Result, suggest};
use crate::ir::{Program, Role, Var};
use crate::setting::setting;

/// The pass that appends a backward pass and an optimizer.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Minimize {
    /// How parameters are updated.
    pub optimizer: Optimizer,
    /// The variable to minimise, if it is not the program's own loss.
    pub loss: Option<String>,
    /// Patterns of the names of parameters to leave untrained; `*` and `?` are wildcards.
    pub freeze: Vec<String>,
    /// If there are any such patterns, every parameter that matches none of them is left untrained.
    pub train_only: Vec<String>,
}

impl Minimize {
    /// Minimises the program's loss over all trainable parameters.
    pub fn new(optimizer: Optimizer) -> Self {
        Self { optimizer, loss: None, freeze: Vec::new(), train_only: Vec::new() }
    }
}

impl Pass for Minimize {
    fn name(&self) -> &str {
        "minimize"
    }

    fn run(&mut self, program: &mut Program) -> Result<()> {
        self.optimizer.check()?;
        if program.has_role(Role::Optimize) {
            return Err(Error::setting(
                "the program already has an optimizer; leave ours out, or start from its forward pass",
            ));
        }
        let loss = self.loss.clone().or_else(|| program.loss.clone());
        let loss = loss.ok_or_else(|| {
            let [name, add] = ["loss", "add_loss"].map(setting);
            Error::program(format!("the program names no loss; name one with {name}, or add one with {add}"))
        })?;
        self.freeze(program)?;
        let pairs = append_backward(program, &loss)?;
        append_optimizer(program, &pairs, &self.optimizer)
    }
}

impl Minimize {
    fn freeze(&self, program: &mut Program) -> Result<()> {
        let all: Vec<&Var> = program.params().collect();
        let mut frozen = matching(&all, &self.freeze, "freeze", "parameter")?;
        if !self.train_only.is_empty() {
            let trainable: Vec<&Var> = all.iter().copied().filter(|var| var.is_trainable()).collect();
            let chosen = matching(&trainable, &self.train_only, "train_only", "trainable parameter")?;
            frozen.extend(all.iter().map(|var| var.name.clone()).filter(|name| !chosen.contains(name)));
        }
        for name in &frozen {
            for var in [program.main.var_mut(name), program.startup.var_mut(name)].into_iter().flatten() {
                var.stop_gradient = true;
            }
        }
        Ok(())
    }
}

/// The names of the variables that the patterns of a setting match. Each pattern must match one.
fn matching(vars: &[&Var], patterns: &[String], name: &str, noun: &str) -> Result<HashSet<String>> {
    let names = || vars.iter().map(|var| var.name.as_str());
    let mut matched = HashSet::default();
    for pattern in patterns {
        let glob = WildMatch::new(pattern);
        let found: Vec<&str> = names().filter(|name| glob.matches(name)).collect();
        if found.is_empty() {
            let (name, hint) = (setting(name), suggest(pattern, names()));
            return Err(Error::program(format!(
                "the {name} pattern `{pattern}` matches no {noun} (`halfpass show --params` lists them){hint}"
            )));
        }
        matched.extend(found.into_iter().map(str::to_owned));
    }
    Ok(matched)
}
