//! The loss and the optimizer to add to a forward pass.

use clap::Args;

use super::refuse;
use crate::error::{Error, Result, suggest};
use crate::ir::Program;
use crate::passes::{AddLoss, LossKind, Minimize, Optimizer, OptimizerKind, Pass, Schedule};
use crate::train;

#[derive(Debug, Args)]
#[command(next_help_heading = "Loss and optimizer")]
pub(in crate::cli) struct MinimizeFlags {
    /// Add a backward pass and an optimizer: sgd, momentum, adam or adamw
    #[arg(long, value_name = "NAME")]
    optimizer: Option<OptimizerKind>,
    /// The learning rate [default: 0.01, and 0.001 for adam and adamw]
    #[arg(long, value_name = "RATE")]
    lr: Option<f64>,
    /// For momentum: how much of the velocity is kept [default: 0.9]
    #[arg(long, value_name = "N")]
    momentum: Option<f64>,
    /// L2 decay; for adamw, decoupled decay [default: 0, and 0.01 for adamw]
    #[arg(long, value_name = "N")]
    weight_decay: Option<f64>,
    /// For adam and adamw: the decay of the two moments [default: 0.9,0.999]
    #[arg(long, value_name = "A,B", value_parser = betas, allow_hyphen_values = true)]
    betas: Option<(f64, f64)>,
    /// For adam and adamw: added to the divisor [default: 1e-8]
    #[arg(long, value_name = "N")]
    epsilon: Option<f64>,
    /// Raise the learning rate to its peak over N updates
    #[arg(long, value_name = "N")]
    lr_warmup: Option<u64>,
    /// constant, or linear:N or cosine:N to reach 0 after N updates [default: constant]
    #[arg(long, value_name = "SCHEDULE")]
    lr_schedule: Option<Schedule>,
    /// The variable that is the loss [default: the program's own]
    #[arg(long, value_name = "NAME", conflicts_with = "add_loss")]
    loss: Option<String>,
    /// Add cross-entropy or mse between an output (by default the first) and a new input, `label`
    #[arg(long, value_name = "KIND[:OUTPUT]")]
    add_loss: Option<AddLoss>,
    /// For an added cross entropy: labels with this value do not count [default: -100]
    #[arg(long, value_name = "N")]
    ignore_index: Option<i64>,
    /// Leave the parameters whose names match untrained; repeatable
    #[arg(long, value_name = "GLOB")]
    freeze: Vec<String>,
}

impl MinimizeFlags {
    pub fn check(&self) -> Result<()> {
        let adds_cross_entropy =
            self.add_loss.as_ref().is_some_and(|loss| loss.kind == LossKind::CrossEntropy);
        let ignores = self.ignore_index.is_some() && !adds_cross_entropy;
        refuse(&[("--ignore-index", ignores)], "does nothing without --add-loss cross-entropy")?;
        let momentum = [("--momentum", self.momentum.is_some())];
        let adam = [("--betas", self.betas.is_some()), ("--epsilon", self.epsilon.is_some())];
        let Some(optimizer) = self.optimizer() else {
            let any = [
                ("--lr", self.lr.is_some()),
                ("--weight-decay", self.weight_decay.is_some()),
                ("--lr-warmup", self.lr_warmup.is_some()),
                ("--lr-schedule", self.lr_schedule.is_some()),
                ("--freeze", !self.freeze.is_empty()),
            ];
            let reason = "does nothing without --optimizer; a program's own optimizer keeps its settings";
            return refuse(&[&any[..], &momentum, &adam].concat(), reason);
        };
        let reason = format!("does nothing with --optimizer {}", optimizer.kind.name());
        match optimizer.kind {
            OptimizerKind::Sgd => refuse(&[&momentum[..], &adam].concat(), &reason)?,
            OptimizerKind::Momentum => refuse(&adam, &reason)?,
            OptimizerKind::Adam | OptimizerKind::AdamW => refuse(&momentum, &reason)?,
        }
        optimizer.check()
    }

    /// The flags that add to a program. All others need one of these.
    pub fn additions(&self) -> [(&'static str, bool); 3] {
        [
            ("--optimizer", self.optimizer.is_some()),
            ("--add-loss", self.add_loss.is_some()),
            ("--loss", self.loss.is_some()),
        ]
    }

    pub fn apply(&self, program: &mut Program) -> Result<()> {
        let additions = [("--optimizer", self.optimizer.is_some()), ("--add-loss", self.add_loss.is_some())];
        if train::updates_parameters(program) {
            refuse(&additions, "is for a forward pass, but the program already has an optimizer")?;
        }
        if let Some(loss) = &self.loss {
            choose_loss(program, loss)?;
        }
        if let Some(mut add_loss) = self.add_loss.clone() {
            add_loss.ignore_index = self.ignore_index.unwrap_or(add_loss.ignore_index);
            add_loss.run(program)?;
        }
        let minimize =
            self.optimizer().map(|it| Minimize { freeze: self.freeze.clone(), ..Minimize::new(it) });
        minimize.map_or(Ok(()), |mut minimize| minimize.run(program))
    }

    fn optimizer(&self) -> Option<Optimizer> {
        let kind = self.optimizer?;
        let usual_lr = if matches!(kind, OptimizerKind::Adam | OptimizerKind::AdamW) { 1e-3 } else { 1e-2 };
        let usual = Optimizer::new(kind, self.lr.unwrap_or(usual_lr));
        Some(Optimizer {
            momentum: self.momentum.unwrap_or(usual.momentum),
            weight_decay: self.weight_decay.unwrap_or(usual.weight_decay),
            betas: self.betas.unwrap_or(usual.betas),
            epsilon: self.epsilon.unwrap_or(usual.epsilon),
            warmup: self.lr_warmup.unwrap_or(usual.warmup),
            schedule: self.lr_schedule.unwrap_or(usual.schedule),
            ..usual
        })
    }
}

fn choose_loss(program: &mut Program, loss: &str) -> Result<()> {
    let written = || program.main.ops.iter().flat_map(|op| op.outputs.names());
    if !written().any(|name| name == loss) {
        return Err(Error::program(format!("--loss: no op writes `{loss}`{}", suggest(loss, written()))));
    }
    program.loss = Some(loss.to_owned());
    Ok(())
}

fn betas(text: &str) -> Result<(f64, f64), &'static str> {
    let pair = text.split_once(',').and_then(|(a, b)| Some((a.trim().parse().ok()?, b.trim().parse().ok()?)));
    pair.ok_or("give two numbers with a comma between them, such as 0.9,0.999")
}
