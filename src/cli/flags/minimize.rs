//! The loss and the optimizer to add to a forward pass.

use clap::Args;
use halfpass::{
    AddLoss, LearningRate, LossKind, Minimize, Optimizer, OptimizerKind, Pipeline, Result, Schedule,
};

use super::refuse;

#[derive(Debug, Args)]
#[command(next_help_heading = "Loss and optimizer")]
pub(in crate::cli) struct MinimizeFlags {
    /// Add a backward pass and an optimizer: sgd, momentum, adam, adamw, amsgrad, adamax, lamb, rmsprop, adagrad or adadelta
    #[arg(long, value_name = "NAME")]
    optimizer: Option<OptimizerKind>,
    /// The learning rate, also for a program's own optimizer [default: 0.001; 0.01 for sgd, momentum and adagrad; 1 for adadelta]
    #[arg(long, value_name = "RATE")]
    lr: Option<f64>,
    /// For momentum and rmsprop: how much of the velocity is kept [default: 0.9, and 0 for rmsprop]
    #[arg(long, value_name = "N")]
    momentum: Option<f64>,
    /// L2 decay; for adamw and lamb, decoupled decay [default: 0, and 0.01 for those two]
    #[arg(long, value_name = "N")]
    weight_decay: Option<f64>,
    /// For adam, adamw, amsgrad, adamax and lamb: the decay of the two moments [default: 0.9,0.999]
    #[arg(long, value_name = "A,B", value_parser = betas, allow_hyphen_values = true)]
    betas: Option<(f64, f64)>,
    /// Keeps the divisor from 0 [default: 1e-8, and 1e-6 for lamb, rmsprop, adagrad and adadelta]
    #[arg(long, value_name = "N")]
    epsilon: Option<f64>,
    /// For rmsprop and adadelta: how much of each moving average is kept [default: 0.95]
    #[arg(long, value_name = "N")]
    rho: Option<f64>,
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
    /// Train only the parameters whose names match; repeatable
    #[arg(long, value_name = "GLOB")]
    train_only: Vec<String>,
    /// Give no weight decay to the parameters whose names match; repeatable
    #[arg(long, value_name = "GLOB")]
    no_decay: Vec<String>,
    /// Multiply the rate of the parameters whose names match by N; repeatable, and the first match counts
    #[arg(long, value_name = "GLOB=N", value_parser = scaled_pattern)]
    lr_scale: Vec<(String, f64)>,
}

impl MinimizeFlags {
    fn check(&self) -> Result<()> {
        let adds_cross_entropy =
            self.add_loss.as_ref().is_some_and(|loss| loss.kind == LossKind::CrossEntropy);
        let ignores = self.ignore_index.is_some() && !adds_cross_entropy;
        refuse(&[("--ignore-index", ignores)], "does nothing without --add-loss cross-entropy")?;
        let (momentum, betas) = (("--momentum", self.momentum.is_some()), ("--betas", self.betas.is_some()));
        let (epsilon, rho) = (("--epsilon", self.epsilon.is_some()), ("--rho", self.rho.is_some()));
        let Some(optimizer) = self.optimizer() else {
            let any = [
                ("--weight-decay", self.weight_decay.is_some()),
                ("--freeze", !self.freeze.is_empty()),
                ("--train-only", !self.train_only.is_empty()),
                ("--no-decay", !self.no_decay.is_empty()),
                ("--lr-scale", !self.lr_scale.is_empty()),
            ];
            let reason = "does nothing without --optimizer; a program's own optimizer keeps its settings";
            return refuse(&[&any[..], &[momentum, betas, epsilon, rho]].concat(), reason);
        };
        let reason = format!("does nothing with --optimizer {}", optimizer.kind.name());
        let unused: &[_] = match optimizer.kind {
            OptimizerKind::Sgd => &[momentum, betas, epsilon, rho],
            OptimizerKind::Momentum => &[betas, epsilon, rho],
            OptimizerKind::RmsProp => &[betas],
            OptimizerKind::Adagrad => &[momentum, betas, rho],
            OptimizerKind::Adadelta => &[momentum, betas],
            _ => &[momentum, rho],
        };
        refuse(unused, &reason)?;
        let has_decay = self.weight_decay.is_some() || optimizer.weight_decay != 0.0;
        refuse(
            &[("--no-decay", !self.no_decay.is_empty() && !has_decay)],
            "does nothing without --weight-decay",
        )
    }

    /// The flags that change a program. All others need one of these.
    pub fn given(&self) -> Vec<(&'static str, bool)> {
        let additions = [
            ("--optimizer", self.optimizer.is_some()),
            ("--add-loss", self.add_loss.is_some()),
            ("--loss", self.loss.is_some()),
        ];
        [additions, self.rate_flags()].concat()
    }

    fn rate_flags(&self) -> [(&'static str, bool); 3] {
        [
            ("--lr", self.lr.is_some()),
            ("--lr-warmup", self.lr_warmup.is_some()),
            ("--lr-schedule", self.lr_schedule.is_some()),
        ]
    }

    /// `--lr`, unless a schedule moves it.
    pub fn constant_rate(&self) -> Option<f64> {
        self.lr.filter(|_| {
            self.lr_warmup.unwrap_or(0) == 0 && self.lr_schedule.unwrap_or_default() == Schedule::Constant
        })
    }

    pub fn fill(&self, pipeline: &mut Pipeline) -> Result<()> {
        self.check()?;
        pipeline.loss.clone_from(&self.loss);
        pipeline.add_loss = self.add_loss.clone().map(|mut add_loss| {
            add_loss.ignore_index = self.ignore_index.unwrap_or(add_loss.ignore_index);
            add_loss
        });
        pipeline.minimize = self.optimizer().map(|optimizer| {
            let mut minimize = Minimize::new(optimizer);
            minimize.freeze = self.freeze.clone();
            minimize.train_only = self.train_only.clone();
            minimize
        });
        let drives = self.optimizer.is_none() && self.rate_flags().iter().any(|(_, given)| *given);
        pipeline.learning_rate = drives.then(|| {
            let mut rate = LearningRate::default();
            rate.lr = self.lr;
            rate.warmup = self.lr_warmup.unwrap_or(0);
            rate.schedule = self.lr_schedule.unwrap_or_default();
            rate
        });
        Ok(())
    }

    fn optimizer(&self) -> Option<Optimizer> {
        let kind = self.optimizer?;
        let usual_lr = match kind {
            OptimizerKind::Sgd | OptimizerKind::Momentum | OptimizerKind::Adagrad => 1e-2,
            OptimizerKind::Adadelta => 1.0,
            _ => 1e-3,
        };
        let mut it = Optimizer::new(kind, self.lr.unwrap_or(usual_lr));
        it.momentum = self.momentum.unwrap_or(it.momentum);
        it.weight_decay = self.weight_decay.unwrap_or(it.weight_decay);
        it.betas = self.betas.unwrap_or(it.betas);
        it.epsilon = self.epsilon.unwrap_or(it.epsilon);
        it.rho = self.rho.unwrap_or(it.rho);
        it.warmup = self.lr_warmup.unwrap_or(it.warmup);
        it.schedule = self.lr_schedule.unwrap_or(it.schedule);
        it.no_decay = self.no_decay.clone();
        it.lr_factors = self.lr_scale.clone();
        Some(it)
    }
}

fn scaled_pattern(text: &str) -> Result<(String, f64), &'static str> {
    let pair = text
        .rsplit_once('=')
        .and_then(|(pattern, factor)| Some((pattern.to_owned(), factor.trim().parse().ok()?)));
    pair.ok_or("give a pattern and a factor, as in 'encoder.*=0.1'")
}

fn betas(text: &str) -> Result<(f64, f64), &'static str> {
    let pair = text.split_once(',').and_then(|(a, b)| Some((a.trim().parse().ok()?, b.trim().parse().ok()?)));
    pair.ok_or("give two numbers with a comma between them, such as 0.9,0.999")
}
