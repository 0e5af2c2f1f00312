//! Turns a forward pass with a loss into a training program.

use wildmatch::WildMatch;

use super::{Optimizer, Pass, append_backward, append_optimizer};
use crate::error::{Error, Result, suggest};
use crate::ir::{Program, Role};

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
}

impl Minimize {
    /// Minimises the program's loss over all trainable parameters.
    pub fn new(optimizer: Optimizer) -> Self {
        Self { optimizer, loss: None, freeze: Vec::new() }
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
            Error::program("the program names no loss; name one with --loss, or add one with --add-loss")
        })?;
        for pattern in &self.freeze {
            freeze(program, pattern)?;
        }
        let pairs = append_backward(program, &loss)?;
        append_optimizer(program, &pairs, &self.optimizer)
    }
}

fn freeze(program: &mut Program, pattern: &str) -> Result<()> {
    let glob = WildMatch::new(pattern);
    let matched: Vec<String> =
        program.params().map(|var| var.name.clone()).filter(|name| glob.matches(name)).collect();
    if matched.is_empty() {
        let hint = suggest(pattern, program.params().map(|var| var.name.as_str()));
        return Err(Error::program(format!(
            "the freeze pattern `{pattern}` matches no parameter (`show --params` lists them){hint}"
        )));
    }
    for name in &matched {
        for var in [program.main.var_mut(name), program.startup.var_mut(name)].into_iter().flatten() {
            var.stop_gradient = true;
        }
    }
    Ok(())
}
